"""Writes rows of `stats` in the CSV layout of msprobe's monitor, version 1, which msprobe's own tools read."""

import csv
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainprobe.exporters.csv import marked
from trainprobe.exporters.msprobe.layout import READ_BEFORE_THE_STEP, SCOPES, SIDES

_KIND_BY_SCOPE = {scope: kind for kind, scope in reversed(SCOPES.items())}
_KIND_AND_SIDE_BY_SCOPE = {scope: kind_and_side for kind_and_side, scope in SIDES.items()}
_VALUES = ("min", "max", "mean", "norm")


def write_rows(
    folder: Path, rows: Iterable[dict[str, Any]], shapes_and_dtypes: Mapping[tuple[int, str], Any]
) -> set[str]:
    """Append rows of `stats` to one rank's msprobe CSV files, and return the scopes that msprobe has no file for.

    `shapes_and_dtypes` maps each parameter's pipeline stage and name to its shape and dtype.
    """
    lines_by_path: dict[Path, list[dict[str, Any]]] = {}
    skipped_scopes = set()
    for row in rows:
        scope, name, step = row["scope"], row["name"], row["step"] + (row["scope"] in READ_BEFORE_THE_STEP)
        kind, side = _KIND_AND_SIDE_BY_SCOPE.get(scope) or (_KIND_BY_SCOPE.get(scope), None)
        if kind is None:
            skipped_scopes.add(scope)
            continue
        shape, dtype = (None if side else shapes_and_dtypes.get((row["vpp_stage"], name))) or (None, None)
        name += "" if side is None else f".{side}" + f"_{row['item']}" * (row["item"] != "0")
        line = {"vpp_stage": row["vpp_stage"], "name": marked(name), "step": step}
        line |= {} if row["micro_step"] is None else {"micro_step": row["micro_step"]}
        # msprobe computes its statistics over all elements, not only the finite ones.
        nonfinite_values = (
            dict.fromkeys(_VALUES, math.nan)
            if row["nans"]
            else {"mean": math.nan, "norm": math.inf}
            if row["infs"]
            else {}
        )
        line |= {key: nonfinite_values.get(key, row[key]) for key in _VALUES} | {"nans": row["nans"]}
        line["zeros"] = row["zeros"] / row["numel"] if row["numel"] and row["zeros"] is not None else None
        line["shape"] = (
            None if row["numel"] is None else shape if shape and math.prod(shape) == row["numel"] else [row["numel"]]
        )
        lines_by_path.setdefault(folder / f"{kind}_{step}-{step}.csv", []).append(line | {"dtype": dtype})
    folder.mkdir(parents=True, exist_ok=True)
    for path, lines in lines_by_path.items():
        with path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(lines[0]), lineterminator="\n")
            if not file.tell():
                writer.writeheader()
            writer.writerows(lines)
    return skipped_scopes
