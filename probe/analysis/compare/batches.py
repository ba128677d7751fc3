"""Checks whether two runs were fed the same data.

The order within a step, and its split among passes and ranks, may differ.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trainprobe.analysis.compare.compared_run import PRECISIONS
from trainprobe.analysis.tables import RunTables
from trainprobe.core.schema.data import TRAINING

_STEPS_BACK = 200


@dataclass(frozen=True)
class BatchDifference:
    """The first step at which two runs' batches differ. `field` is run A's name for the input, or `labels`."""

    step: int
    field: str


def first_other_batch(a: RunTables, b: RunTables, steps: list[int], optimizer: str) -> BatchDifference | None:
    """Return the first difference in the two runs' training inputs or labels, over the last 200 of `steps`, or None."""
    wanted = range(steps[-_STEPS_BACK:][0], steps[-1] + 1)
    fields = [_field_statistics(run._frame("batches", wanted, None, None), optimizer) for run in (a, b)]
    both = fields[0].merge(fields[1], on=["step", "place"])
    # Rounding errors cancel as the elements' own differences do, and summing has an error of its own.
    slack = 4 * both[["precision_x", "precision_y"]].max(axis=1) / np.sqrt(both["numel_x"]) + 2e-5
    differs = both["nonfinite_x"] != both["nonfinite_y"]
    for column in ("mean", "rms"):
        differs |= (both[f"{column}_x"] - both[f"{column}_y"]).abs() > slack * both["rms_x"]
    differs &= both["fields_x"] == both["fields_y"]
    differences = [(step, 0, field) for step, field in both.loc[differs, ["step", "field_x"]].to_numpy()]
    losses = [run._frame("losses", wanted, None, None).dropna(subset=["counted", "entropy"]) for run in (a, b)]
    keys = ["rank", "optimizer", "step", "micro_step", "labels"]
    both = losses[0].merge(losses[1], on=keys)
    if len(both) == len(losses[0]) == len(losses[1]) and both["rank"].nunique() == 1 and not both["micro_step"].any():
        differs = ((both["entropy_x"] - both["entropy_y"]).abs() > 1e-9) | (both["counted_x"] != both["counted_y"])
        differences += [(step, 1, "labels") for step in both.loc[differs, "step"]]
    return BatchDifference(int(min(differences)[0]), min(differences)[2]) if differences else None


def _field_statistics(rows: pd.DataFrame, optimizer: str) -> pd.DataFrame:
    """Return the mean, RMS and count of NaN and Inf of each training input, for each step of an optimizer.

    Each input gets its `place` among the arguments, by which runs are paired, since the names may differ.
    """
    rows = rows[(rows["phase"] == TRAINING) & (rows["optimizer"] == optimizer)].dropna(subset=["mean", "norm"])
    nonfinite = rows["nans"] + rows["infs"]
    numel = (rows["numel"] - nonfinite).astype(float)
    rows = rows.assign(
        numel=numel, nonfinite=nonfinite.astype(float), total=rows["mean"] * numel, squares=rows["norm"] ** 2
    )
    aggregations = {"numel": "sum", "nonfinite": "sum", "total": "sum", "squares": "sum", "dtype": "first"}
    sums = rows.groupby(["step", "name", "field"], sort=False, as_index=False).agg(aggregations)
    return sums.assign(
        place=sums.groupby("step").cumcount(),
        fields=sums.groupby("step")["field"].transform("size"),
        mean=sums["total"] / sums["numel"],
        rms=(sums["squares"] / sums["numel"]) ** 0.5,
        precision=sums["dtype"].map(PRECISIONS).astype(float).fillna(0.0),
    )
