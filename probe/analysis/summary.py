"""The figures of `trainprobe summary`. The large tables are read in chunks, so memory stays small."""

import contextlib
import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trainprobe.analysis import feed, progress
from trainprobe.analysis.launch import last_ending, tags_of
from trainprobe.analysis.stored_findings import findings_in, first_of_each_cause
from trainprobe.analysis.tables import RunTables
from trainprobe.analysis.timing import Timing, timing_of
from trainprobe.core.schema import GRAD
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.tables import SCHEMAS

_SERIES = ("loss", "lr", "grad_norm", "grad_norm_before_clip", "loss_scale", "duration_s")
ENDING_WORDS = {
    "finished": "finished",
    "running": "still running",
    "exception": "ended by an exception",
    "signal": "ended by a signal",
    "killed": "killed",
}
_MOST_UPDATES = 5


@dataclass(frozen=True)
class CurveSummary:
    """The first, last and typical values of a curve, such as the loss. `min`, `median` and `max` skip NaN and Inf."""

    first: float
    last: float
    min: float | None
    median: float | None
    max: float | None


@dataclass(frozen=True)
class OptimizerSummary:
    """One optimizer's range of steps, its count of skipped steps, a summary of each curve, and its throughput."""

    optimizer: str
    first_step: int
    last_step: int
    skipped: int
    series: dict[str, CurveSummary]
    timing: Timing | None


@dataclass(frozen=True)
class NonfiniteRow:
    """A row of `stats` whose tensor had NaN or Inf."""

    attempt: int
    rank: int
    step: int
    name: str
    scope: str
    nans: int
    infs: int


@dataclass(frozen=True)
class Update:
    """A parameter and its update ratio in one step."""

    name: str
    vpp_stage: int
    update_ratio: float


@dataclass(frozen=True)
class Summary:
    """Everything that `trainprobe summary` shows of a run."""

    path: str
    attempts: int
    ranks: list[int]
    finished: bool
    ending: str  # how the last attempt ended; `finished` only if all its ranks did
    steps: int
    tensors: int
    elements: int
    scopes: list[str]
    rows: dict[str, int]
    bytes_on_disk: int
    optimizers: list[OptimizerSummary]
    largest_updates: list[Update]
    first_nonfinite: NonfiniteRow | None
    problems: list[str]
    fields: list[feed.FieldSummary]
    losses: list[feed.LossSummary]
    tags: dict[str, Any]
    findings: list[Finding]  # the first of each cause, among those that were stored during the run


def summarise(run: RunTables) -> Summary:
    """Summarise a run. Counts cover the whole folder, and curves cover the resumed history on its lowest rank."""
    steps, tensors, attempts = run.steps(), run.tensors(), run.attempts()
    history_steps = run.history().steps(rank=steps["rank"].nsmallest(1).tolist())
    with progress.reading("summarising", run._count("stats")):
        stat_rows, scopes, nonfinite = _scan_stats(run, steps)
    distinct_tensors = tensors.drop_duplicates(["model_part", "vpp_stage", "name"], keep="last")
    shapes = zip(distinct_tensors["shape"], distinct_tensors["full_shape"], strict=True)
    signal_rows = sum(chunk.num_rows for chunk in run._scan_encoded("signals", ()))
    last_attempt = attempts[attempts["attempt"] == attempts["attempt"].max()]
    return Summary(
        path=str(run.path),
        attempts=len({*attempts["attempt"], *steps["attempt"]}),
        ranks=sorted({*attempts["rank"].tolist(), *steps["rank"].tolist()}),
        finished=bool(len(last_attempt) and last_attempt["finished"].all()),
        ending=last_ending(run.path, run._folder.manifests()),
        steps=len(history_steps),
        tensors=len(distinct_tensors),
        elements=sum(math.prod(full_shape or shape) for shape, full_shape in shapes if shape is not None),
        scopes=scopes,
        rows={"stats": stat_rows, "signals": signal_rows, "steps": len(steps), "tensors": len(tensors)},
        bytes_on_disk=_bytes_on_disk(run),
        optimizers=[
            _summarise_optimizer(str(name), rows) for name, rows in history_steps.groupby("optimizer", sort=False)
        ],
        largest_updates=_largest_updates(run, history_steps),
        first_nonfinite=nonfinite,
        fields=feed.fields(run),
        losses=feed.losses(run),
        tags=tags_of(run._folder.manifests()),
        findings=first_of_each_cause(findings_in(run._scan("findings"))),
        problems=run.problems,
    )


def _scan_stats(run: RunTables, steps: pd.DataFrame) -> tuple[int, list[str], NonfiniteRow | None]:
    """Return the row count of `stats`, its scopes, and its first row with NaN or Inf outside skipped steps."""
    keys = ["attempt", "rank", "optimizer", "step"]
    skipped = set(steps.loc[steps["skipped"].astype(bool), keys].itertuples(index=False, name=None))
    count, scopes, first = 0, dict[str, None](), None
    for chunk in run._scan_encoded("stats", ["scope", "nans", "infs"]):
        count += chunk.num_rows
        scopes |= dict.fromkeys(pc.unique(chunk["scope"]).to_pylist())
        if not chunk.num_rows or not (pc.max(chunk["nans"]).as_py() or pc.max(chunk["infs"]).as_py()):
            continue
        attempt, rank, start = (chunk[key][0].as_py() for key in ("attempt", "rank", "step"))
        if first is not None and (attempt, start) >= (first.attempt, first.step):
            continue
        chunk = pa.concat_tables(run._scan("stats", pc.unique(chunk["step"]).to_pylist(), rank, attempt))
        infs = pc.if_else(pc.is_null(chunk["call"]), chunk["infs"], 0)  # in an activation, Inf may be a mask
        nonfinite_rows = chunk.filter(pc.greater(pc.add(chunk["nans"], infs), 0))
        rows = (row for batch in nonfinite_rows.to_batches(64) for row in batch.to_pylist())
        rows = (row for row in rows if tuple(row[key] for key in keys) not in skipped)
        row = next(rows, None)
        if row is not None and row["scope"] == GRAD:  # a backward pass reaches the last layer first
            same = [row[key] for key in (*keys, "scope")]
            row = [row, *takewhile(lambda other, same=same: [other[k] for k in (*keys, "scope")] == same, rows)][-1]  # type: ignore[misc]
        if row is not None and (first is None or (row["attempt"], row["step"]) < (first.attempt, first.step)):
            first = NonfiniteRow(**{key: row[key] for key in NonfiniteRow.__annotations__})
    return count, list(scopes), first


def _summarise_optimizer(name: str, rows: pd.DataFrame) -> OptimizerSummary:
    """Summarise one optimizer's rows of `steps`: their range, each built-in and logged curve, and the throughput."""
    logged = [column for column in rows if column not in (*SCHEMAS["steps"].names, "rank")]
    series = {}
    for column in (*_SERIES, *logged):
        values = rows[column].dropna().to_numpy(float)
        finite = values[np.isfinite(values)]
        if len(values):
            quantiles = np.quantile(finite, [0, 0.5, 1]).tolist() if len(finite) else [None] * 3
            series[str(column)] = CurveSummary(float(values[0]), float(values[-1]), *quantiles)
    return OptimizerSummary(
        name, int(rows["step"].min()), int(rows["step"].max()), int(rows["skipped"].sum()), series, timing_of(rows)
    )


def _largest_updates(run: RunTables, history_steps: pd.DataFrame) -> list[Update]:
    """Return the parameters with the largest update ratio in the last of the steps that was not skipped."""
    unskipped = history_steps[~history_steps["skipped"].astype(bool)]
    if unskipped.empty:
        return []
    last = unskipped.iloc[-1]
    signals = run.signals(steps=int(last["step"]), rank=int(last["rank"]), attempt=int(last["attempt"]))
    signals = signals[signals["optimizer"] == last["optimizer"]].dropna(subset="update_ratio")
    top = signals.nlargest(_MOST_UPDATES, "update_ratio")
    return [Update(*row) for row in zip(*(top[key].tolist() for key in Update.__annotations__), strict=True)]


def _bytes_on_disk(run: RunTables) -> int:
    total = 0
    for path in run.path.rglob("*"):
        with contextlib.suppress(OSError):  # a live run renames files
            total += path.stat().st_size if path.is_file() else 0
    return total
