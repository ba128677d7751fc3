"""Summaries of a run's input batches and losses, from the tables `batches` and `losses`."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from trainprobe.analysis.tables import RunTables
from trainprobe.core.schema.data import TRAINING
from trainprobe.core.schema.tables import decoded

_FIELD_KEYS = ["phase", "name", "field"]
_FIELD_STEP_KEYS = ["field", "optimizer", "step"]
_STAT_COLUMNS = ["shape", "dtype", "numel", "min", "max", "mean", "norm", "nans", "infs"]


@dataclass(frozen=True)
class FieldSummary:
    """Statistics of one field of the model's input, over all batches and ranks. `shape` is that of the first batch."""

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
    """One optimizer's backward passes with one kind of loss.

    `counted` is the mean number of labels in a pass, and `chance` the mean loss of a uniform guess.
    """

    optimizer: str
    kind: str | None
    reduction: str | None
    passes: int
    counted: float | None
    chance: float | None


def _none_if_missing(value: Any) -> Any:
    return None if pd.isna(value) else value


def _with_moment_sums(rows: pd.DataFrame) -> pd.DataFrame:
    """Return rows of `batches` with added columns for the count, sum and sum of squares of finite elements."""
    finite = (rows["numel"] - rows["nans"] - rows["infs"]).where(rows["mean"].notna(), 0)
    return rows.assign(batches=1, finite=finite, total=rows["mean"] * finite, squares=rows["norm"] ** 2)


def fields(run: RunTables) -> list[FieldSummary]:
    """Return statistics of each field of the model's input, over the whole run."""
    return field_summaries(field_totals(run))


def losses(run: RunTables) -> list[LossSummary]:
    """Return a summary of each optimizer's kinds of loss, over the whole run."""
    return loss_summaries(loss_totals(run))


def field_totals(run: RunTables, totals: pd.DataFrame | None = None) -> pd.DataFrame | None:
    """Return each input field's counts, sums and extremes over the run's batches, added to the earlier `totals`."""
    sums = dict.fromkeys(["batches", "finite", "total", "squares", "nans", "infs"], "sum")
    aggregations = {"shape": "first", "dtype": "first", "min": "min", "max": "max", **sums}
    for chunk in run._scan_encoded("batches", [*_FIELD_KEYS, *_STAT_COLUMNS]):
        rows = _with_moment_sums(decoded(chunk).to_pandas())
        totals = pd.concat([totals, rows]).groupby(_FIELD_KEYS, sort=False, as_index=False).agg(aggregations)
    return totals


def field_summaries(totals: pd.DataFrame | None) -> list[FieldSummary]:
    """Turn the sums from `field_totals` into each input field's range, mean and standard deviation."""
    summaries = []
    for row in [] if totals is None else totals.sort_values("phase", kind="stable").to_dict("records"):
        mean = row["total"] / row["finite"] if row["finite"] else None
        deviation = None if mean is None else math.sqrt(max(row["squares"] / row["finite"] - mean * mean, 0))
        identity = row["phase"], row["name"], row["field"], row["batches"]
        extent = (
            [int(size) for size in row["shape"]],
            row["dtype"],
            _none_if_missing(row["min"]),
            _none_if_missing(row["max"]),
        )
        summaries.append(FieldSummary(*identity, *extent, mean, deviation, int(row["nans"] + row["infs"])))
    return summaries


def loss_totals(run: RunTables, totals: pd.DataFrame | None = None) -> pd.DataFrame | None:
    """Return sums over the backward passes, with a row for each kind of loss, added to the earlier `totals`."""
    keys = ["optimizer", "kind", "reduction"]
    for chunk in run._scan_encoded("losses", [*keys, "counted", "chance"]):
        rows = decoded(chunk).to_pandas()[[*keys, "counted", "chance"]]
        rows = rows.assign(passes=1, labelled=rows["counted"].notna() * 1, guessed=rows["chance"].notna() * 1)
        totals = pd.concat([totals, rows]).groupby(keys, sort=False, as_index=False, dropna=False).sum()
    return totals


def loss_summaries(totals: pd.DataFrame | None) -> list[LossSummary]:
    """Turn the sums from `loss_totals` into a summary of each optimizer and kind of loss."""
    return [
        LossSummary(
            row["optimizer"],
            _none_if_missing(row["kind"]),
            _none_if_missing(row["reduction"]),
            row["passes"],
            row["counted"] / row["labelled"] if row["labelled"] else None,
            row["chance"] / row["guessed"] if row["guessed"] else None,
        )
        for row in ([] if totals is None else totals.to_dict("records"))
    ]


def step_totals(run: RunTables, field_names: list[str], rank: int, attempt: int) -> list[pd.DataFrame]:
    """Return the count, sum and sum of squares of the named input fields in each training batch, as chunks of rows."""
    chunks = run._scan_encoded("batches", _STAT_COLUMNS[2:], None, rank, attempt, field=field_names, phase=TRAINING)
    return [
        _with_moment_sums(decoded(chunk).to_pandas())[[*_FIELD_STEP_KEYS, "finite", "total", "squares"]]
        for chunk in chunks
    ]


def curves(totals: pd.DataFrame) -> pd.DataFrame:
    """Return each input field's `mean` and standard `deviation` for each optimizer and step, from `step_totals`."""
    rows = totals.groupby(_FIELD_STEP_KEYS, as_index=False).sum()
    mean = rows["total"] / rows["finite"]
    deviation = (rows["squares"] / rows["finite"] - mean**2).clip(lower=0) ** 0.5
    return rows[_FIELD_STEP_KEYS].assign(mean=mean, deviation=deviation)
