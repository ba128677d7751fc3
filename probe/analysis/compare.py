"""Where two runs part."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis import distance, progress
from trainprobe.analysis.distance import STATISTICS
from trainprobe.analysis.matching import NameMap, Pairing, read_map
from trainprobe.analysis.run import Run, load
from trainprobe.analysis.side import KEYS, Side
from trainprobe.core.errors import RunError, nearest

_ROWS_AT_ONCE = 500_000
_STEPS_FOLLOWED = 50  # after the first that differs
_NOISE_FACTOR = 5.0
_LEAST_NOISE = 2e-6  # stored values have 24 bits
_TENSOR = ["optimizer", "name", "scope"]
Given = Run | str | os.PathLike[str]


@dataclass(frozen=True)
class Difference:
    """`distance` and `allowed` are relative, and null for checksums and counts. `a` and `b` are the values."""

    step: int
    name: str
    scope: str
    optimizer: str
    micro_step: int | None
    statistic: str
    a: float | None
    b: float | None
    distance: float | None
    allowed: float | None


@dataclass(frozen=True)
class Spread:
    step: int
    compared: int
    differing: int
    largest: Difference | None


@dataclass(frozen=True)
class Unmatched:
    name: str | None
    scope: str | None
    reason: str


@dataclass
class Comparison:
    """`first` is None if the runs agree. `first_step` has all that differs in that step, in execution order."""

    mode: str
    tolerance: float | None = None
    first: Difference | None = None
    first_step: list[Difference] = field(default_factory=list)
    spread: list[Spread] = field(default_factory=list)
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    unmatched: list[Unmatched] = field(default_factory=list)
    steps: int = 0
    rows: int = 0
    problems: list[str] = field(default_factory=list)

    @property
    def agree(self) -> bool:
        return self.first is None

    @property
    def headline(self) -> str:
        ways = {"exact": "bit for bit", "baseline": "the baseline's noise"}
        how = ways.get(self.mode) or f"a tolerance of {self.tolerance:g}"
        if self.first is None:
            extent = f"{self.rows:,} rows of {self.steps:,} steps"
            return f"The runs agree {'within ' * (self.mode != 'exact')}{how}, in {extent}."
        beyond = "" if self.mode == "exact" else f", beyond {how}"
        return f"The runs part at step {self.first.step:,}, in {self.first.scope} of {self.first.name}{beyond}."


def compare(
    a: Given,
    b: Given,
    *,
    exact: bool = False,
    tolerance: float | None = None,
    baseline: Given | None = None,
    names: NameMap = None,
) -> Comparison:
    """The first step, tensor and scope at which two runs differ. Raises RunError if they have nothing in common.

    By default they may differ by what suits their types. `exact` compares checksums, `tolerance` is a relative limit
    of your own, and `baseline` is a second sound run like `a`, whose distance from `a` is taken as noise.
    """
    if exact + (tolerance is not None) + (baseline is not None) > 1:
        raise RunError("give only one of exact, tolerance and baseline")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise RunError(f"tolerance: expected a number above 0, got {tolerance}")
    sides = [Side(one if isinstance(one, Run) else load(one)) for one in (a, b, baseline) if one is not None]
    result = Comparison("exact" if exact else "tolerance" if baseline is None else "baseline", tolerance)
    pair = _Pair(sides[0], sides[1], read_map(names))
    noise = _Noise(_Pair(sides[0], sides[2], {})) if baseline is not None else None
    steps = pair.steps if noise is None else [step for step in pair.steps if step in noise.steps]
    pair.note_steps([step for step in pair.steps if noise and step not in noise.steps], "the baseline lacks them")
    with progress.stage("comparing", len(steps)) as advance:
        for window in _windows(steps, sides[0].rows_a_step):
            _look(result, pair, window, noise)
            advance(len(window))
            if len(result.spread) >= _STEPS_FOLLOWED:
                break
    pair.pairing.warn_of_unused()
    if not result.rows:
        raise RunError(f"the runs have nothing in common: {pair.why_nothing()}")
    facts = [side.facts() for side in sides[:2]]
    if not any("imported" in side.run.manifest for side in sides):  # its settings are not known
        both = {key: (facts[0].get(key), facts[1].get(key)) for key in facts[0] | facts[1]}
        result.settings = {key: values for key, values in both.items() if values[0] != values[1]}
    result.unmatched, result.spread = list(pair.unmatched), result.spread[:_STEPS_FOLLOWED]
    result.problems = [f"{side.run.path}: {problem}" for side in sides for problem in side.run.problems]
    return result


def _windows(steps: Sequence[int], rows_a_step: int) -> Iterator[Sequence[int]]:
    """Short at first, since most runs that part do so early."""
    start, most = 0, max(_ROWS_AT_ONCE // rows_a_step, 1)
    while start < len(steps):
        length = min(max(start, _STEPS_FOLLOWED + 14), most)
        yield steps[start : start + length]
        start += length


class _Pair:
    def __init__(self, a: Side, b: Side, names: dict[str, str]) -> None:
        self.a, self.b, self.pairing = a, b, Pairing(names, (a.aliases, b.aliases))
        self.unmatched: dict[Unmatched, None] = {}
        self.precision = max(a.precision, b.precision)
        labels = [list(side.steps.index.unique("optimizer")) for side in (a, b)]
        self._labels = {labels[1][0]: labels[0][0]} if list(map(len, labels)) == [1, 1] else {}
        ours, theirs = (set(side.steps.index.unique("step").tolist()) for side in (a, b))
        self.steps = sorted(ours & theirs)
        self.note_steps(sorted(ours - theirs), "only the first run has them")
        self.note_steps(sorted(theirs - ours), "only the second run has them")

    def note_steps(self, steps: Sequence[int], reason: str) -> None:
        if steps:
            self.unmatched[Unmatched(None, None, f"{len(steps):,} steps from {steps[0]} to {steps[-1]}: {reason}")] = (
                None
            )

    def leave_out(self, pairs: pd.DataFrame, which: Any, reason: str) -> pd.DataFrame:
        for name, scope in pairs.loc[which, ["name", "scope"]].drop_duplicates().itertuples(index=False):
            self.unmatched[Unmatched(name, scope, reason)] = None
        rest: pd.DataFrame = pairs[~which]
        return rest

    def rows(self, steps: Sequence[int]) -> pd.DataFrame:
        """The rows that both have, in the first run's order of execution."""
        a, b = self.a.rows(steps), self.b.rows(steps)
        self.precision = max(self.precision, distance.precision_shown(a), distance.precision_shown(b))
        found = self.pairing.pairs(a["name"].unique(), b["name"].unique())
        b = self.leave_out(b, ~b["name"].isin(found), "only the second run has it")
        b = b.assign(name=b["name"].map(found).astype(a["name"].dtype), optimizer=b["optimizer"].replace(self._labels))
        if self.a.ranks != self.b.ranks:
            a, b = (self.leave_out(x, x["rank"] >= 0, "it is each rank's own, and the ranks differ") for x in (a, b))
        pairs = a.merge(b, "outer", KEYS, suffixes=("_a", "_b"), indicator=True)
        for side, which in (("left_only", "first"), ("right_only", "second")):
            pairs = self.leave_out(pairs, pairs["_merge"] == side, f"only the {which} run has it, in some or all steps")
        pairs = self.leave_out(
            pairs, (pairs["partial_a"] | pairs["partial_b"]).astype(bool), "a shard of it is missing"
        )
        pairs = self.leave_out(pairs, (pairs["numel_a"] - pairs["numel_b"]).abs() > 0, "its sizes differ")
        return pairs.sort_values(["step", "optimizer", "phase_a", "order_a"], ignore_index=True)

    def why_nothing(self) -> str:
        ours, theirs = (list(side.aliases) for side in (self.a, self.b))
        if not self.steps:
            return "no step is in both"
        if ours and theirs and not self.pairing.pairs(ours, theirs):
            return f"no name is in both; give a map of names. The first has {ours[0]!r}. {nearest(ours[0], theirs)}"
        return next(
            (f"{one.scope} of {one.name}: {one.reason}" for one in self.unmatched if one.name), "they have no rows"
        )


class _Noise:
    """The largest distance so far between two sound runs: each tensor's own, or the usual one of its scope."""

    def __init__(self, pair: _Pair) -> None:
        self._pair, self.steps = pair, set(pair.steps)
        self._so_far = pd.DataFrame()

    def allowed(self, pairs: pd.DataFrame, steps: Sequence[int], precision: float) -> pd.DataFrame:
        sound, columns = self._pair.rows(steps), list(STATISTICS)
        if not len(sound):
            raise RunError(f"the baseline has nothing in common with the first run: {self._pair.why_nothing()}")
        noise = distance.distances(sound, precision, self._pair.a.resolution).assign(nans=0.0, infs=0.0)
        noise = noise.join(sound[["step", *_TENSOR]]).groupby(["step", *_TENSOR], as_index=False).max()
        by_scope = noise.groupby(["step", "optimizer", "scope"])[columns]
        noise[columns] = np.fmax(noise[columns], by_scope.transform("median") * 3)
        noise[columns[2:6]] = np.repeat(noise[columns[2:6]].max(axis=1).to_numpy()[:, None], 4, axis=1)
        noise = pd.concat([self._so_far, noise], ignore_index=True)
        noise[columns] = noise.groupby(_TENSOR)[columns].cummax()
        self._so_far = noise.drop_duplicates(_TENSOR, keep="last")
        found = pairs[["step", *_TENSOR]].merge(noise, "left", ["step", *_TENSOR]).set_index(pairs.index)
        return (_NOISE_FACTOR * found[columns]).clip(lower=_LEAST_NOISE)


def _look(result: Comparison, pair: _Pair, steps: Sequence[int], noise: _Noise | None) -> None:
    pairs, resolution = pair.rows(steps), max(pair.a.resolution, pair.b.resolution)
    with np.errstate(all="ignore"):
        if result.mode == "exact":
            pairs = pair.leave_out(pairs, pairs["checksum_a"].isna() | pairs["checksum_b"].isna(), "it has no checksum")
        else:
            pairs = pair.leave_out(pairs, distance.have_nothing_alike(pairs), "the runs lack each other's statistics")
            faint = pairs["name"].isin(distance.noise_gradients(pairs, pair.precision))
            initial = (pairs["step"] == pair.steps[0]) & (pairs["phase_a"] == 0)
            pairs = pair.leave_out(pairs, faint & ~initial, "its gradient is only rounding noise")
        apart = distance.distances(pairs, pair.precision, resolution)
        if noise is not None:
            limits = noise.allowed(pairs, steps, pair.precision)
            pair.leave_out(pairs, limits["norm"].isna(), "the baseline lacks it")
        else:
            if result.mode == "tolerance":
                result.tolerance = result.tolerance or distance.tolerance_for(pair.precision)
            limits = distance.allowed(
                pairs, result.tolerance or 1, pairs["step"].to_numpy() - pair.steps[0], pair.a.vectors
            )
        excess = (apart / limits).fillna(0).to_numpy()
    differs = (
        (pairs["checksum_a"] != pairs["checksum_b"]).to_numpy(bool)
        if result.mode == "exact"
        else (excess > 1).any(axis=1)
    )

    distances, bounds, exact = apart.to_numpy(), limits.to_numpy(), result.mode == "exact"

    def difference(row: int) -> Difference:
        one, column = pairs.iloc[row], int(excess[row].argmax())
        where = int(one["step"]), one["name"], one["scope"], one["optimizer"]
        micro_step, statistic = None if one["micro_step"] < 0 else int(one["micro_step"]), STATISTICS[column]
        if exact and not excess[row].any():
            return Difference(*where, micro_step, "checksum", None, None, None, None)
        a, b = (float(one[f"{statistic}_{side}"]) for side in "ab")
        if statistic in ("nans", "infs"):
            return Difference(*where, micro_step, statistic, int(a), int(b), None, None)
        figures = float(distances[row, column]), None if exact else float(bounds[row, column])
        return Difference(*where, micro_step, statistic, a, b, *figures)

    result.rows += len(pairs)
    numbers, starts = np.unique(pairs["step"].to_numpy(), return_index=True)
    for step, rows in zip(numbers.tolist(), np.split(np.arange(len(pairs)), starts[1:]), strict=False):
        result.steps += 1
        found = rows[differs[rows]]
        if result.first is None and len(found):
            result.first_step = list(map(difference, found))
            result.first = result.first_step[0]
        if result.first is not None and len(result.spread) < _STEPS_FOLLOWED:
            largest = difference(found[excess[found].max(axis=1).argmax()]) if len(found) else None
            result.spread.append(Spread(step, len(rows), len(found), largest))
