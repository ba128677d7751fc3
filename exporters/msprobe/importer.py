"""Converts a folder of msprobe's CSV files into a trainprobe run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainprobe.core import schema
from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import RunError
from trainprobe.core.launch import Launch
from trainprobe.core.schema.tables import SCHEMAS
from trainprobe.exporters import layout
from trainprobe.exporters.msprobe import reader
from trainprobe.exporters.msprobe.layout import File
from trainprobe.exporters.msprobe.reader import Row
from trainprobe.exporters.parquet import ParquetExporter
from trainprobe.exporters.store.manifest import Manifest
from trainprobe.exporters.store.part import Part

_RULES: dict[str, set[str]] = {  # the rules that can check an imported run, and the columns that each needs
    "nonfinite": set(),
    "grad_spike": {"norm"},
    "no_gradient": {"zeros"},
    "grad_vanishing": {"norm", "shape"},
    "activation_growth": {"norm", "shape"},
}
_MAX_ROUNDED_DIGITS = 12  # numbers with at most this many decimal places are taken to have been rounded
_PHASES = {schema.PARAM_PRE: 0, "grad_unreduced": 2, schema.GRAD: 3, schema.PARAM_POST: 5}
_MONITORS = {schema.PARAM_PRE: "param", schema.GRAD: "grad", schema.EXP_AVG: "optimizer", schema.OUTPUT: "activation"}
_ROWS_PER_WRITE = 50_000


def import_folder(source: Path, out: Path) -> tuple[int, list[Path]]:
    """Import the msprobe CSV files under `source` as a run in `out`, which must be a new, empty folder.

    Return the number of `stats` rows written, and the CSV files that were skipped as holding no tensor statistics.
    """
    if not source.is_dir():
        raise RunError(f"{source} is not a folder")
    paths = sorted(
        path for path in source.rglob("*") if path.suffix.lower() == ".csv" and not path.name.startswith(".")
    )
    file_by_path = {path: File.of(path) for path in paths}
    files = [file for file in file_by_path.values() if file is not None]
    if not files:
        raise RunError(f"{source} has no file of msprobe's monitor, such as grad_reduced_0-0.csv or param_step0-0.csv")
    files_by_rank: dict[int, dict[Path, list[File]]] = {}
    for file in files:
        files_by_rank.setdefault(file.rank, {}).setdefault(file.path.parent, []).append(file)
    if (repeats := next((list(folders) for folders in files_by_rank.values() if len(folders) > 1), None)) is not None:
        raise RunError(
            f"{repeats[0]} and {repeats[1]} are two starts of one rank: import each launch's folders on their own"
        )
    row_count = 0
    for rank, folders in sorted(files_by_rank.items()):
        launch = Launch(rank, len(files_by_rank) if max(files_by_rank) < len(files_by_rank) else None, "import")
        row_count += _RankImporter(out, launch, next(iter(folders.values()))).write()
    return row_count, [path for path, file in file_by_path.items() if file is None]


def _rows_by_step(files: Sequence[File]) -> Iterator[list[Row]]:
    """Read the files and yield the rows of each step, in step order.

    A step is complete only once the next files start two steps later, because version 1 writes a step's optimizer state
    in the following step's file.
    """
    open_steps: dict[int, list[Row]] = {}
    for first_step, same_start_files in groupby(
        sorted(files, key=lambda file: file.first_step), lambda file: file.first_step
    ):
        yield from (open_steps.pop(step) for step in sorted(open_steps) if step < first_step - 1)
        for row in (row for file in same_start_files for row in reader.read(file)):
            open_steps.setdefault(row["step"], []).append(row)
    yield from (open_steps[step] for step in sorted(open_steps))


def _order_within_step(row: Row) -> tuple[int, int, bool]:
    """Return the key that sorts one step's rows in the order of training: phase, micro-step, forward then backward."""
    in_pass = row["micro_step"] is not None
    return (
        1 if in_pass else _PHASES.get(row["scope"], 4),
        row["micro_step"] or 0,
        row["scope"] not in (schema.INPUT, schema.OUTPUT),
    )


class _RankImporter:
    """Converts the msprobe files of one rank into a Parquet part and a manifest."""

    def __init__(self, out: Path, launch: Launch, files: Sequence[File]) -> None:
        self._out, self._launch, self._files = out, launch, files
        self._tables: dict[str, list[Row]] = {"stats": [], "steps": [], "tensors": []}
        self._listed_tensors: set[tuple[int, str]] = set()
        self._filled_columns: set[str] = set()
        self._decimal_places = 0 if files[0].version == 1 else _MAX_ROUNDED_DIGITS + 1

    def write(self) -> int:
        """Write this rank's tables and manifest, and return the number of `stats` rows written."""
        settings = replace(Settings(), out=self._out)
        manifest = Manifest(self._out, settings, self._launch)
        part = Part(self._out, layout.PartId(manifest.attempt, self._launch.rank, 0), [ParquetExporter])
        try:
            for rows in _rows_by_step(self._files):
                self._add_step(sorted(rows, key=_order_within_step))
                if len(self._tables["stats"]) > _ROWS_PER_WRITE:
                    part.append(self._take_tables())
            part.append(self._take_tables())
            part.seal()
        finally:
            part.abandon()
        manifest.parts[0], manifest.finished = dict(part.rows), True
        is_rounded = self._decimal_places <= _MAX_ROUNDED_DIGITS
        available_columns = self._filled_columns | (
            {"zeros"} if "norm" in self._filled_columns and not is_rounded else set()
        )
        rules = [rule for rule, needed_columns in _RULES.items() if needed_columns <= available_columns]
        resolution = 10.0 ** -(self._decimal_places or 6) * is_rounded
        manifest.mark_imported(f"msprobe monitor V{self._files[0].version}", rules, resolution)
        return part.rows["stats"]

    def _add_step(self, rows: list[Row]) -> None:
        """Buffer one step's rows for the `stats`, `steps` and `tensors` tables, and note their columns and rounding."""
        keys = {"attempt": 0, "optimizer": "0", "step": rows[0]["step"]}
        gradients = [row for row in rows if row["scope"] == schema.GRAD]
        for row in rows:
            self._filled_columns.update(key for key in ("norm", "zeros", "shape") if row[key] is not None)
            for value in filter(None, (row[key] for key in ("min", "max", "mean", "norm"))):
                while self._decimal_places <= _MAX_ROUNDED_DIGITS and round(value, self._decimal_places) != value:
                    self._decimal_places += 1
            all_zero = row["zeros"] is not None and row["zeros"] == row["numel"]
            if row["norm"] == 0 and self._files[0].version == 1 and not all_zero:
                row["norm"] = None  # version 1 has rounded a small norm to 0
            if row["item"] is None and (row["vpp_stage"], row["name"]) not in self._listed_tensors:
                self._listed_tensors.add((row["vpp_stage"], row["name"]))
                self._tables["tensors"].append(keys | row | {"trainable": True, "group": 0})
        self._tables["stats"] += [keys | row for row in rows]
        monitors = [monitor for scope, monitor in _MONITORS.items() if any(row["scope"] == scope for row in rows)]
        flags = dict.fromkeys(["skipped", "concurrent", "resumed", "reconfigured"], False)
        self._tables["steps"].append(
            keys | flags | {"grad_norm": _global_grad_norm(gradients), "monitors": monitors, "logged": []}
        )

    def _take_tables(self) -> dict[str, pa.Table]:
        """Return the buffered rows as Arrow tables by name, and empty the buffers."""
        tables = {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in self._tables.items() if rows}
        self._tables = {name: [] for name in self._tables}
        return tables


def _global_grad_norm(gradients: list[Row]) -> Any:
    """Return the L2 norm over all gradient rows: NaN or Inf if any row has such values, and None if none has a norm."""
    if any(row["nans"] or row["infs"] for row in gradients):
        return math.nan if any(row["nans"] for row in gradients) else math.inf
    norms = [row["norm"] for row in gradients if row["norm"] is not None]
    return math.hypot(*norms) if norms else None
