"""Finding the operation and the sample behind a bad step, by running its passes again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainprobe.core.lazy import now
from trainprobe.replay.passes import Outcome, Pass
from trainprobe.replay.trace import Origin, Site, Trace, place_of

LOSS, GRADIENT = "loss", "gradient norm"
_STANDS_OUT = 4  # times the largest value without the sample
_SAME_LOSS = 0.01

Run = Callable[[Pass, Trace | None, Sequence[int] | None], Outcome]


class Symptom(NamedTuple):
    what: str  # LOSS or GRADIENT
    value: float
    usual: float | None = None  # of a spike

    @property
    def is_spike(self) -> bool:
        return self.usual is not None

    def __str__(self) -> str:
        if self.usual is not None:
            return f"the {self.what} jumped to {self.value:.4g} from about {self.usual:.4g}"
        return f"the {self.what} is {'NaN' if math.isnan(self.value) else 'Inf'}"

    def of(self, outcome: Outcome) -> float:
        return (outcome.loss or 0.0) if self.what == LOSS else outcome.norm


@dataclass
class Explanation:
    """One rank's. That with the highest `weight` is nearest the cause."""

    words: str = ""
    repeats: bool | None = None  # None if that cannot be told
    weight: float = 0.0
    name: str | None = None
    vpp_stage: int | None = None
    figures: dict[str, float] = field(default_factory=dict)
    doubt: str | None = None


def explain(symptom: Symptom, passes: Sequence[Pass], scale: float, run: Run, has_own_gradient: bool) -> Explanation:
    """Without its own gradient, a rank cannot see what a sample does to the norm."""
    if not symptom.is_spike:
        return _nonfinite(passes, scale, run)
    return _spike(symptom, passes, scale, run, searches=has_own_gradient or symptom.what == LOSS)


def weight_without_replay(symptom: Symptom, passes: Sequence[Pass], scale: float, failed_elsewhere: bool) -> float:
    """Tell from its loss alone how near a rank is to the cause. Only a rank that has found the cause is nearer."""
    loss = sum(now(kept.loss) or 0.0 for kept in passes) / scale
    if symptom.is_spike and symptom.what == LOSS:
        return loss
    return 2.5 * (not math.isfinite(loss)) + 0.25 * (not failed_elsewhere)


def _nonfinite(passes: Sequence[Pass], scale: float, run: Run) -> Explanation:
    spoilt = [one for one in passes if not math.isfinite(now(one.loss) or 0.0)]
    outcomes = {}
    for one in spoilt + [one for one in passes if one not in spoilt]:
        outcomes[one] = outcome = run(one, Trace(), None)
        if (origin := outcome.origin) is not None and not origin.is_foreign:
            break
    else:
        one, outcome = next((pair for pair in outcomes.items() if not pair[1].is_finite), (one, outcome))
        if outcome.is_finite:
            return Explanation(repeats=False, weight=2.0 * bool(spoilt), doubt=_doubt(passes, outcomes, scale))
        if (origin := outcome.origin) is None:
            return Explanation("It repeats, in code whose operations cannot be seen", True, 0.5)
    weight = 1.0 if origin.is_foreign else 3.0 + 1 / origin.order  # a gathered NaN reaches the other ranks later
    found = _at(origin.site, Explanation(_of_origin(origin), True, weight))
    found.words += f". It repeats{_which(one, passes, found)}"

    def fails(rows: Sequence[int]) -> float:
        again = run(one, Trace(), _filled(rows, one.rows)).origin
        return float(again is not None and again.site == origin.site)

    if not origin.is_foreign and one.rows:
        row = _bisected(one.rows, lambda first, second: first if fails(first) else second)
        rest = [other for other in range(one.rows) if other != row]
        is_alone = not rest or not fails(rest)
        if not rest or (fails([row]) and (is_alone or row > 0 or not fails(rest[-1:]))):
            found.words += f". {_sample(one, row, found)} causes it{'' if is_alone else ', and so does another'}"
        else:
            found.words += ". No single sample causes it"
    return found


def _spike(symptom: Symptom, passes: Sequence[Pass], scale: float, run: Run, searches: bool) -> Explanation:
    outcomes = {each: run(each, None, None) for each in passes}
    scores = {each: symptom.of(outcome) for each, outcome in outcomes.items()}
    one, total = max(scores, key=scores.__getitem__), sum(scores.values())
    excess, own_loss = symptom.value - (symptom.usual or 0), sum(now(each.loss) or 0.0 for each in passes) / scale
    if symptom.what == LOSS and total < own_loss - excess / 2:
        return Explanation(repeats=False, weight=own_loss, doubt=_doubt(passes, {}, scale))
    if symptom.what == GRADIENT and total < symptom.value - excess / 2:
        return Explanation(repeats=False, weight=total, doubt=_doubt(passes, outcomes, scale))
    found = Explanation("It repeats", True, total if searches else own_loss)
    found.words += _which(one, passes, found)
    if (largest := outcomes[one].largest) is not None:
        found.name, found.vpp_stage = largest.name, largest.vpp_stage
    if one.rows < 2 or not searches:
        return found

    def score(rows: Sequence[int]) -> float:
        return symptom.of(run(one, None, _filled(rows, one.rows)))

    row = _bisected(one.rows, lambda *halves: max(halves, key=score))
    with_it, without = Trace(keeps_peaks=True), Trace(keeps_peaks=True)
    rest = run(one, without, [other if other != row else (row + 1) % one.rows for other in range(one.rows)])
    if not scores[one] - symptom.of(rest) >= excess / 2:
        found.words += ". No single sample causes it"
        return found
    found.words += f". {_sample(one, row, found)} causes it"
    run(one, with_it, None)
    for (site, peak), (same, usual) in zip(with_it.peaks, without.peaks, strict=False):
        if site == same and peak > _STANDS_OUT * usual > 0:
            found.words += f": values first stand out at {_words(site)}, with {peak:.3g} against {usual:.3g} without it"
            return _at(site, found)
    return found


def _bisected(count: int, choose: Callable[[range, range], range]) -> int:
    rows = range(count)
    while len(rows) > 1:
        rows = choose(rows[: len(rows) // 2], rows[len(rows) // 2 :])
    return rows[0]


def _filled(rows: Sequence[int], count: int) -> list[int]:
    """Repeated up to the size of the batch: a program may depend on that."""
    return [rows[index % len(rows)] for index in range(count)]


def _doubt(passes: Sequence[Pass], outcomes: dict[Pass, Outcome], scale: float) -> str | None:
    if doubt := next((one.doubt for one in passes if one.doubt), None):
        return doubt
    for one, outcome in outcomes.items():
        loss = now(one.loss)
        is_comparable = loss is not None and math.isfinite(loss) and outcome.loss is not None
        if is_comparable and not math.isclose((loss or 0.0) / scale, outcome.loss or 0.0, rel_tol=_SAME_LOSS):
            return "its loss came out differently"
    return None


def _which(one: Pass, passes: Sequence[Pass], found: Explanation) -> str:
    found.figures["micro_step"] = index = passes.index(one)
    return f", in micro-step {index}" if len(passes) > 1 else ""


def _sample(one: Pass, row: int, found: Explanation) -> str:
    found.figures["row"] = row
    samples = None if (draw := now(one.draw)) is None else draw.samples
    if one.is_axis_guessed:
        return f"Index {row} along axis {one.axis} of the input"
    fits = draw is not None and samples is not None and len(samples) == one.rows
    if draw is None or not fits or (sample := draw.sample_in(row, one.drawn_row(row))) is None:
        return f"Row {row} of the batch"
    found.figures["sample"] = sample
    return f"Sample {sample} of the data set, in row {row} of the batch,"


def _at(site: Site, found: Explanation) -> Explanation:
    found.name, found.vpp_stage = (None, None) if site.module is None else (site.module.name, site.module.vpp_stage)
    found.figures.update({"line": site.lines[-1][1]} if site.lines else {})
    return found


def _of_origin(origin: Origin) -> str:
    if origin.holder is not None:
        return f"The {origin.made} was already in {origin.holder}, and entered at {_words(origin.site)}"
    return f"The {origin.made} was made {origin.how} by {_words(origin.site)}"


def _words(site: Site) -> str:
    module = "outside the model" if site.module is None else f"of {site.module.name}"
    return f"{site.operation}, in the {site.phase} pass {module}{place_of(site.lines)}"
