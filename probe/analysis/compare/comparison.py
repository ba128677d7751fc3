"""Compares two runs step by step, and finds where they diverge."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis import progress
from trainprobe.analysis.compare import distance
from trainprobe.analysis.compare.alignment import owner_of
from trainprobe.analysis.compare.compared_run import AFTER_PASS, BEFORE, GRADIENT, IN_PASS, STATE, ComparedRun
from trainprobe.analysis.compare.distance import STATISTICS
from trainprobe.analysis.compare.explanation import explain
from trainprobe.analysis.compare.matching import NameMap, read_map
from trainprobe.analysis.compare.pairs import Noise, Pair
from trainprobe.analysis.compare.result import Comparison, Difference, Spread
from trainprobe.analysis.run import Run, load
from trainprobe.core import schema
from trainprobe.core.errors import RunError

_ROWS_AT_ONCE = 500_000
_STEPS_FOLLOWED = 50  # after the first that differs
_ROUNDING = 2e-6
_TIGHT, _TIGHT_ON_DEVICES = 1e-6, 3e-5  # for the first forward pass in fp32
Given = Run | str | os.PathLike[str]


def compare(
    a: Given,
    b: Given,
    *,
    exact: bool = False,
    tolerance: float | None = None,
    baseline: Given | None = None,
    names: NameMap = None,
) -> Comparison:
    """Find the first step, tensor and scope at which two runs differ. Raise RunError if they have nothing in common.

    By default they may differ by what suits their types. `exact` compares checksums, `tolerance` is a relative limit of
    your own, and `baseline` is a second sound run like `a`, whose distance from `a` is taken as noise.
    """
    if exact + (tolerance is not None) + (baseline is not None) > 1:
        raise RunError("give only one of exact, tolerance and baseline")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise RunError(f"tolerance: expected a number above 0, got {tolerance}")
    sides = [ComparedRun(run if isinstance(run, Run) else load(run)) for run in (a, b, baseline) if run is not None]
    result = Comparison("exact" if exact else "tolerance" if baseline is None else "baseline", tolerance)
    pair, is_default = Pair(sides[0], sides[1], read_map(names)), result.mode == "tolerance" and tolerance is None
    noise = Noise(Pair(sides[0], sides[2], {})) if baseline is not None else None
    steps = pair.steps if noise is None else [step for step in pair.steps if step in noise.steps]
    pair.note_steps([step for step in pair.steps if noise and step not in noise.steps], "the baseline lacks them")
    if pair.steps and not steps:
        raise RunError("the baseline has none of the steps that the two runs share")
    with progress.stage("comparing", len(steps)) as advance:
        for window in _windows(steps if sides[0].has_stats and sides[1].has_stats else (), sides[0].rows_a_step):
            _compare_steps(result, pair, window, noise, is_default)
            advance(len(window))
            if len(result.spread) >= _STEPS_FOLLOWED:
                break
    pair.pairing.warn_of_unused()
    if steps and not any("imported" in side.run.manifest for side in sides):  # its settings are not known
        facts = [side.facts() for side in sides[:2]]
        both = {key: (facts[0].get(key), facts[1].get(key)) for key in facts[0] | facts[1]}
        passes_a, passes_b = (side.facts_of_passes(steps[0]) for side in sides[:2])
        both |= {
            key: (passes_a[key], passes_b[key])
            for key in passes_a
            if passes_a[key] is not None and passes_b[key] is not None
        }
        result.settings = {key: values for key, values in both.items() if values[0] != values[1]}
    if steps:
        explain(result, pair, steps, is_default)
    if not result.rows:
        raise RunError(f"the runs have nothing in common: {pair.why_nothing()}")
    result.paired, result.one_sided = {name_a: name_b for name_b, name_a in pair.inferred.items()}, pair.one_sided
    result.unmatched, result.spread = list(pair.unmatched), result.spread[:_STEPS_FOLLOWED]
    result.steps_left_out, result.rows_left_out = pair.steps_left_out, pair.rows_left_out
    result.problems = [f"{side.run.path}: {problem}" for side in sides for problem in side.run.problems]
    return result


def _windows(steps: Sequence[int], rows_a_step: int) -> Iterator[Sequence[int]]:
    """Yield the steps in windows that are compared at once. They are short at first, since most runs diverge early."""
    start, longest = 0, max(_ROWS_AT_ONCE // rows_a_step, 1)
    while start < len(steps):
        length = min(max(start, _STEPS_FOLLOWED + 14), longest)
        yield steps[start : start + length]
        start += length


def _compare_steps(result: Comparison, pair: Pair, steps: Sequence[int], noise: Noise | None, is_default: bool) -> None:
    """Compare the two runs' rows in these steps, and add the first difference and its spread to `result`."""
    pairs, exact = pair.rows(steps), result.mode == "exact"
    with np.errstate(all="ignore"):
        pairs = _comparable_rows(pair, pairs, exact)
        pair.count_moves(pairs)
        row_distances = distance.distances(pairs, pair.weight_precision, max(pair.a.resolution, pair.b.resolution))
        if noise is not None:
            limits = noise.allowed(pairs, steps)
            pair.leave_out(pairs, limits["norm"].isna(), "the baseline lacks it")
        elif exact:  # in exact mode, limits only choose which statistic to show
            limits = pd.DataFrame(_ROUNDING, row_distances.index, row_distances.columns)
        else:
            result.tolerance = result.tolerance or distance.tolerance_for(pair.precision)
            limits = _allowed_distances(pair, pairs, row_distances, result.tolerance, is_default)
        excess = (row_distances / limits).fillna(0).to_numpy(copy=True)
    # A gradient that differs only in how it was clipped comes after those that differ in themselves.
    in_itself = (excess[:, :-1] > 1).any(axis=1)
    only_clipped = ~in_itself & (row_distances["clip_factor"].to_numpy() > 0)
    excess[in_itself, -1] = 0
    differs = (pairs["checksum_a"] != pairs["checksum_b"]).to_numpy(bool) if exact else (excess > 1).any(axis=1)
    if result.mode == "tolerance":
        differs = differs & ~_harmless_rows(pair, pairs, differs)
    is_identical = (pairs["checksum_a"] == pairs["checksum_b"]).fillna(False).to_numpy(bool)
    distances, bounds, rounds, phases = (
        table.to_numpy() for table in (row_distances, limits, pairs["round"], pairs["phase"])
    )

    def difference(row: int) -> Difference:
        """Return the `Difference` of a row of `pairs`, for the statistic that exceeds its limit most."""
        values, column = pairs.iloc[row], int(excess[row].argmax())
        where = int(values["step"]), values["name"], values["scope"], values["optimizer"]
        micro_step, statistic = None if values["micro_step"] < 0 else int(values["micro_step"]), STATISTICS[column]
        if exact and not excess[row].any():
            return Difference(*where, micro_step, "checksum", None, None, None, None)
        a, b = (float(values[f"{statistic}_{side}"]) for side in "ab")
        if statistic in distance.COUNTS:
            return Difference(*where, micro_step, statistic, int(a), int(b), None, None)
        figures = float(distances[row, column]), None if exact else float(bounds[row, column])
        return Difference(*where, micro_step, statistic, a, b, *figures)

    result.rows += len(pairs)
    numbers, starts = np.unique(pairs["step"].to_numpy(), return_index=True)
    for step, rows in zip(numbers.tolist(), np.split(np.arange(len(pairs)), starts[1:]), strict=False):
        if is_identical[rows].all() and pair.identical_steps == result.steps:
            result.last_identical_step, pair.identical_steps = step, result.steps + 1
        result.steps += 1
        differing = rows[differs[rows]]
        if result.first is None and len(differing):
            differing = differing[np.lexsort((only_clipped[differing], phases[differing], rounds[differing]))]
            result.first_step = list(map(difference, differing))
            result.first = result.first_step[0]
        if result.first is not None and len(result.spread) < _STEPS_FOLLOWED:
            largest = difference(differing[excess[differing].max(axis=1).argmax()]) if len(differing) else None
            result.spread.append(Spread(step, len(rows), len(differing), largest))


def _allowed_distances(
    pair: Pair, pairs: pd.DataFrame, distances: pd.DataFrame, tolerance: float, is_default: bool
) -> pd.DataFrame:
    """Return the distance that a tolerance allows for each row and statistic.

    With the default tolerance and equal fp32 starting weights, the first forward pass gets tighter limits.
    """
    steps_made, tolerances = pairs["step"].to_numpy() - pair.steps[0], np.full(len(pairs), tolerance)
    if not pair.same_library and pairs["scope"].eq(schema.EXP_AVG_SQ).any():  # their Adams have ε in other places
        is_updated = (steps_made > 0) | (pairs["scope"] == schema.PARAM_POST)
        usual = distance.tolerance_for(pair.precision)
        tolerances[is_updated] = max(tolerance, usual)
        # Weights that are a little apart take a few elements across the kink of a ReLU or a max pool.
        is_kinked = (steps_made > 0) & pairs["phase"].between(IN_PASS, STATE)
        tolerances[is_kinked] = max(tolerance, usual, min(30 * usual, 0.03))
    limits = distance.allowed(pairs, tolerances, steps_made, pair.a.vectors, pair.same_library)
    if not is_default or not (is_first := steps_made == 0).any():
        return limits
    weights = distances.loc[is_first & (pairs["phase"] == BEFORE), distance.VALUES]
    pair.starts_alike = bool(weights.to_numpy().max() < _ROUNDING / 10) if len(weights) else pair.steps[0] == 0
    if not pair.starts_alike or pair.precision > 2.0**-23 or pair.a.resolution or pair.b.resolution:
        return limits
    forward = is_first & pairs["scope"].isin([schema.INPUT, schema.OUTPUT]) & (pairs["round"] == 0)
    judged, on_cpu = forward & (pairs["scope"] == schema.OUTPUT), pair.a.on_cpu and pair.b.on_cpu
    # A device's products may be rounded to TF32.
    matrix_modules = {owner_of(name) for name in pairs["name"].unique() if name not in pair.a.vectors}
    leaves = ~pairs["name"].isin(matrix_modules if not on_cpu else ())
    return distance.tightened(limits, distances, forward, judged & leaves, _TIGHT if on_cpu else _TIGHT_ON_DEVICES)


def _harmless_rows(pair: Pair, pairs: pd.DataFrame, differs: Any) -> Any:
    """Return a mask of the rows of passes that may differ between sound runs, because nothing later differs."""
    rows, call_keys = pairs.assign(differs=differs), ["step", "rank", "micro_step", "name", "call"]
    # A mask may be given in another form.
    outputs = rows["differs"].where(rows["scope"] == schema.OUTPUT).astype(float)
    output_agrees = (rows["scope"] == schema.INPUT) & (
        outputs.groupby([rows[key] for key in call_keys]).transform("max") == 0
    )
    # A bias before a norm or a softmax has no effect, so Adam moves it at random.
    later_differs = (
        rows["differs"].where(rows["phase"] >= GRADIENT).astype(float).groupby(rows["step"]).transform("max")
    )
    is_moved = (rows["phase"] == IN_PASS) | ((rows["phase"] == AFTER_PASS) & bool(pair.faint))
    is_noise = is_moved & (rows["step"] > pair.steps[0]) & (later_differs == 0)
    return ((output_agrees & ~rows["item"].isin(["0", ""])) | is_noise).to_numpy()


def _comparable_rows(pair: Pair, pairs: pd.DataFrame, exact: bool) -> pd.DataFrame:
    """Return the rows that can be compared, and note the others as left out.

    Those lack a checksum or shared statistics, or belong to a parameter whose gradient is only rounding noise.
    """
    if exact:
        return pair.leave_out(pairs, pairs["checksum_a"].isna() | pairs["checksum_b"].isna(), "it has no checksum")
    pairs = pair.leave_out(pairs, distance.have_nothing_alike(pairs), "the runs lack each other's statistics")
    pair.faint = distance.noise_gradients(pairs, pair.precision)
    faint = pairs["name"].isin(pair.faint)
    initial = (pairs["step"] == pair.steps[0]) & (pairs["phase"] == BEFORE)
    return pair.leave_out(pairs, faint & ~initial, "its gradient is only rounding noise")
