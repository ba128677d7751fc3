"""How each layer's update ratio and output scale with a tag, such as the model's width, across the runs of a sweep."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema
from trainprobe.core.errors import RunError

Tags = Mapping[str, Mapping[str, Any]]  # by the run's name
_MEDIAN_STEPS = 10  # the median over this many steps stands for a run
_MOST_LAYERS = 40  # with more layers than this, repeated blocks are pooled
_SEED_TAG = re.compile("seed|repeat|trial|fold", re.I)


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def scalable_tags(tags: Tags) -> list[str]:
    """Return the tags that have several positive values among the runs, with those that name a width first."""
    names = dict.fromkeys(name for run_tags in tags.values() for name in run_tags if not _SEED_TAG.search(name))
    varied = [
        name
        for name in names
        if len({run_tags[name] for run_tags in tags.values() if _is_positive_number(run_tags.get(name))}) > 1
    ]
    return sorted(varied, key=lambda name: not re.search("width|hidden|d_model|dim|embd", name, re.I))


def scaling(runs: Mapping[str, RunTables], tags: Tags, tag: str) -> pd.DataFrame:
    """Return a row for each layer's update ratio and output RMS, with a column for each value of `tag` and the
    `exponent` of a power-law fit.

    All runs are measured at the same steps, so a run that ended much earlier than the others is left out.
    """
    sizes = {name: run_tags[tag] for name, run_tags in tags.items() if _is_positive_number(run_tags.get(tag))}
    if len(set(sizes.values())) < 2:
        raise RunError(f"the tag {tag!r} does not have two different positive numbers among these runs")
    steps = {name: rows for name in sizes if len(rows := _updating_steps(runs[name]))}
    last_steps = sorted(int(rows["step"].max()) for rows in steps.values())
    horizon = next((last_step for last_step in last_steps if 2 * last_step >= last_steps[len(last_steps) // 2]), 0)
    other_tags = {
        name: repr(
            sorted((key, value) for key, value in tags[name].items() if key != tag and not _SEED_TAG.search(key))
        )
        for name in steps
    }
    parts = [
        _layer_medians(runs[name], rows[rows["step"] <= horizon]).assign(
            size=sizes[name], others=other_tags[name], run=name
        )
        for name, rows in steps.items()
        if rows["step"].max() >= horizon
    ]
    if not parts or (values := pd.concat(parts, ignore_index=True)).empty:
        return pd.DataFrame(columns=["measure", "name", "exponent"])
    if values.groupby("measure")["name"].nunique().max() > _MOST_LAYERS:
        values["name"] = values["name"].str.replace(r"(?<=\.)\d+(?=\.|$)", "*", n=1, regex=True)
    layers = []
    for (measure, name), layer_rows in values.groupby(["measure", "name"], sort=False):
        layer_rows = layer_rows.groupby(["run", "size", "others"], as_index=False)[["value"]].median()
        by_size = layer_rows.groupby("size")["value"].median()
        columns = {f"{tag}={size:.10g}": by_size.get(size, np.nan) for size in sorted(set(sizes.values()))}
        layers.append({"measure": measure, "name": name, "exponent": _fit_exponent(layer_rows), **columns})
    return pd.DataFrame(layers)


def _updating_steps(run: RunTables) -> pd.DataFrame:
    """Return the lowest rank's steps in the run's history that were not skipped and had a nonzero learning rate."""
    steps = run.history().steps(rank=run.attempts()["rank"].nsmallest(1).tolist())
    return steps.take(np.flatnonzero(~steps["skipped"].to_numpy(bool) & (steps["lr"].to_numpy(float, na_value=1) != 0)))


def _layer_medians(run: RunTables, steps: pd.DataFrame) -> pd.DataFrame:
    """Return each layer's median update ratio and output RMS, over the last few of `steps` that recorded them."""

    def last_steps(monitor: str) -> list[int]:
        """Return the numbers of the last few steps in which a monitor was on."""
        is_recorded = steps["monitors"].map(lambda kinds: monitor in (kinds or ())).astype(bool)
        return sorted(set(steps.loc[is_recorded, "step"].tolist()))[-_MEDIAN_STEPS:]

    history, rank = run.history()._without_filter_warnings(), steps["rank"].unique().tolist()
    signals = history.signals(steps=last_steps("param"), rank=rank)
    outputs = history.stats(schema.OUTPUT, steps=last_steps("activation"), rank=rank)
    measures = {
        "update_ratio": (signals["name"], signals["update_ratio"].to_numpy(float)),
        "output_rms": (outputs["name"], outputs["norm"].to_numpy(float) / np.sqrt(outputs["numel"].to_numpy(float))),
    }
    values = pd.concat(
        pd.DataFrame({"measure": key, "name": names, "value": numbers}) for key, (names, numbers) in measures.items()
    )
    values = values[np.isfinite(values["value"]) & (values["value"] > 0)]
    return pd.DataFrame(values.groupby(["measure", "name"], sort=False, as_index=False)[["value"]].median())


def _fit_exponent(runs: pd.DataFrame) -> float:
    """Return the least-squares slope of log `value` over log `size`.

    Where possible, only runs whose other tags are equal are compared with each other.
    """
    logs = pd.DataFrame({key: np.log(runs[key].to_numpy(float)) for key in ("size", "value")})
    for centred in (logs - logs.groupby(runs["others"].to_numpy()).transform("mean"), logs - logs.mean()):
        if (spread := (centred["size"] ** 2).sum()) > 1e-12:
            return round(float((centred["size"] * centred["value"]).sum() / spread), 4) + 0.0
    return np.nan
