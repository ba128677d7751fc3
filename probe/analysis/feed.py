"""What a run was fed and what it sent backward, in a few rows."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from trainprobe.analysis.tables import RunTables
from trainprobe.core.schema.data import TRAINING
from trainprobe.core.schema.tables import decoded

_FIELD = ["phase", "name", "field"]
_STEP_OF_FIELD = ["field", "optimizer", "step"]
_FIGURES = ["shape", "dtype", "numel", "min", "max", "mean", "norm", "nans", "infs"]


@dataclass(frozen=True)
class FieldSummary:
    """Over all its batches and ranks. `shape` is that of the first."""

    phase: str
    name: str
    field: str
    batches: int
    shape: list[int]
    dtype: str
    min: float | None
    max: float | None
    mean: float | None
    deviation: float | None
    nonfinite: int


@dataclass(frozen=True)
class LossSummary:
    """Of one optimizer's passes with one kind of loss. `counted` and `chance` are means."""

    optimizer: str
    kind: str | None
    reduction: str | None
    passes: int
    counted: float | None
    chance: float | None


def _known(value: Any) -> Any:
    return None if pd.isna(value) else value


def _moments(rows: pd.DataFrame) -> pd.DataFrame:
    finite = (rows["numel"] - rows["nans"] - rows["infs"]).where(rows["mean"].notna(), 0)
    return rows.assign(batches=1, finite=finite, total=rows["mean"] * finite, squares=rows["norm"] ** 2)


def fields(run: RunTables) -> list[FieldSummary]:
    return field_summaries(field_totals(run))


def losses(run: RunTables) -> list[LossSummary]:
    return loss_summaries(loss_totals(run))


def field_totals(run: RunTables, table: pd.DataFrame | None = None) -> pd.DataFrame | None:
    """Return sums over the batches, with a row for each field, added to the earlier sums in `table`."""
    sums = dict.fromkeys(["batches", "finite", "total", "squares", "nans", "infs"], "sum")
    how = {"shape": "first", "dtype": "first", "min": "min", "max": "max", **sums}
    for chunk in run._coded("batches", [*_FIELD, *_FIGURES]):
        rows = _moments(decoded(chunk).to_pandas())
        table = pd.concat([table, rows]).groupby(_FIELD, sort=False, as_index=False).agg(how)
    return table


def field_summaries(table: pd.DataFrame | None) -> list[FieldSummary]:
    found = []
    for row in [] if table is None else table.sort_values("phase", kind="stable").to_dict("records"):
        mean = row["total"] / row["finite"] if row["finite"] else None
        deviation = None if mean is None else math.sqrt(max(row["squares"] / row["finite"] - mean * mean, 0))
        what = row["phase"], row["name"], row["field"], row["batches"]
        extent = [int(size) for size in row["shape"]], row["dtype"], _known(row["min"]), _known(row["max"])
        found.append(FieldSummary(*what, *extent, mean, deviation, int(row["nans"] + row["infs"])))
    return found


def loss_totals(run: RunTables, table: pd.DataFrame | None = None) -> pd.DataFrame | None:
    """Return sums over the backward passes, with a row for each kind of loss, added to the earlier sums in `table`."""
    keys = ["optimizer", "kind", "reduction"]
    for chunk in run._coded("losses", [*keys, "counted", "chance"]):
        rows = decoded(chunk).to_pandas()[[*keys, "counted", "chance"]]
        rows = rows.assign(passes=1, labelled=rows["counted"].notna() * 1, guessed=rows["chance"].notna() * 1)
        table = pd.concat([table, rows]).groupby(keys, sort=False, as_index=False, dropna=False).sum()
    return table


def loss_summaries(table: pd.DataFrame | None) -> list[LossSummary]:
    return [
        LossSummary(
            row["optimizer"],
            _known(row["kind"]),
            _known(row["reduction"]),
            row["passes"],
            row["counted"] / row["labelled"] if row["labelled"] else None,
            row["chance"] / row["guessed"] if row["guessed"] else None,
        )
        for row in ([] if table is None else table.to_dict("records"))
    ]


def step_totals(run: RunTables, chosen: list[str], rank: int, attempt: int) -> list[pd.DataFrame]:
    """Return the sums of each training batch of the `chosen` fields, in chunks."""
    chunks = run._coded("batches", _FIGURES[2:], None, rank, attempt, field=chosen, phase=TRAINING)
    return [_moments(decoded(chunk).to_pandas())[[*_STEP_OF_FIELD, "finite", "total", "squares"]] for chunk in chunks]


def curves(totals: pd.DataFrame) -> pd.DataFrame:
    """Return the `mean` and `deviation` for each `field`, `optimizer` and `step` of what `step_totals` gives."""
    rows = totals.groupby(_STEP_OF_FIELD, as_index=False).sum()
    mean = rows["total"] / rows["finite"]
    deviation = (rows["squares"] / rows["finite"] - mean**2).clip(lower=0) ** 0.5
    return rows[_STEP_OF_FIELD].assign(mean=mean, deviation=deviation)
