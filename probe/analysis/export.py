"""Exporting a stored run as CSV, Parquet, TensorBoard events or msprobe files. Large tables are streamed in chunks."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pyarrow as pa

from trainprobe.analysis import progress
from trainprobe.analysis.diagnose.diagnosis import diagnose
from trainprobe.analysis.run import Run
from trainprobe.core.schema.table import STEP_KEYS
from trainprobe.core.schema.tables import SCHEMAS, empty_table
from trainprobe.exporters.archive import TableWriter
from trainprobe.exporters.csv import CsvWriter
from trainprobe.exporters.files import RawFile
from trainprobe.exporters.msprobe.writer import write_rows
from trainprobe.exporters.parquet import ParquetWriter


def export(run: Run, kind: str, out: Path) -> list[str]:
    """Write a run in the format `kind` into the empty folder `out`. Return notes on what the format cannot hold."""
    with progress.reading("exporting", run._count("stats") * (1 + (kind in ("csv", "parquet")))):
        return _FORMATS[kind](run, out)


def _chunks_to_export(run: Run, table: str, rank: int | None = None, attempt: int | None = None) -> Iterator[pa.Table]:
    """Yield the non-empty chunks of a table to export. Findings are diagnosed anew, and each step's row comes once."""
    empty = empty_table(table)
    if table == "findings":
        chunks = iter([pa.Table.from_pylist(list(map(asdict, diagnose(run).findings)), empty.schema)])
    elif table == "steps":  # a step's row is written again when logged values are added to it
        rows = pa.concat_tables([empty, *run._scan(table, None, rank, attempt)])
        chunks = iter(
            [rows.take(rows.select(list(STEP_KEYS)).to_pandas().drop_duplicates(keep="last").index.to_numpy(int))]
        )
    else:
        chunks = run._scan(table, None, rank, attempt)
    return (chunk for chunk in chunks if chunk.num_rows)


def _write_table_files(suffix: str, make_writer: Callable[[RawFile], TableWriter], run: Run, out: Path) -> list[str]:
    """Write each non-empty table to `<table>.<suffix>` in `out`. Return no notes, since nothing is left out."""
    for table in SCHEMAS:
        writer = make_writer(file := RawFile(out / f"{table}.{suffix}"))
        try:
            for chunk in _chunks_to_export(run, table):
                writer.write(chunk)
            writer.finish()
        finally:
            file.close() if file.size else file.discard()
    return []


def _write_tensorboard(run: Run, out: Path) -> list[str]:
    """Write the run's scalars as an event file for each attempt and rank. Return notes on the tables left out."""
    from trainprobe.exporters import tensorboard

    history = run.history()
    for attempt, rank in sorted({(part.attempt, part.rank) for part in run._folder.parts()}):
        steps = history.steps(rank=rank, attempt=attempt).dropna(subset="time")
        times = dict(zip(steps["step"].tolist(), steps["time"].tolist(), strict=True))
        events = tensorboard.EventFile(out, attempt, rank, min(times.values(), default=None))
        try:
            for table in tensorboard.TABLES:
                for chunk in _chunks_to_export(history, table, rank, attempt):
                    events.write(table, chunk, times)
        finally:
            events.file.close()
    return [
        f"{table} is not exported: only scalars are"
        for table in ("histograms", "units", "collectives")
        if run._count(table)
    ]


def _write_msprobe(run: Run, out: Path) -> list[str]:
    """Write the table `stats` in the CSV layout of msprobe's monitor. Return a note on what is left out."""
    history, tensors, left_out = run.history(), run.tensors(), set[str]()
    started = time.strftime("%b%d_%H-%M-%S", time.localtime(run.manifest.get("started")))
    labels = list(dict.fromkeys(tensors["optimizer"])) or ["0"]
    for number, optimizer in enumerate(labels):
        for rank in sorted({part.rank for part in run._folder.parts()}):
            rank_tensors = tensors[(tensors["rank"] == rank) & (tensors["optimizer"] == optimizer)]
            shapes_and_dtypes = {
                (row["vpp_stage"], row["name"]): (row["shape"], row["dtype"]) for row in rank_tensors.to_dict("records")
            }
            folder = out / f"optimizer{number}" if len(labels) > 1 else out
            for chunk in history._scan("stats", rank=rank, optimizer=optimizer):
                left_out |= write_rows(folder / f"{started}-rank{rank}-00000000", chunk.to_pylist(), shapes_and_dtypes)
    return [
        f"the layout holds only statistics of tensors{', and none of ' * bool(left_out)}{', '.join(sorted(left_out))}"
    ]


_FORMATS: dict[str, Callable[[Run, Path], list[str]]] = {
    "csv": partial(_write_table_files, "csv", lambda file: CsvWriter(file, None)),
    "parquet": partial(_write_table_files, "parquet", ParquetWriter),
    "tensorboard": _write_tensorboard,
    "msprobe": _write_msprobe,
}
