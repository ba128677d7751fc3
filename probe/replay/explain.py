"""Finding the operation and the sample behind a bad step, by running its passes again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainprobe.core.lazy import now
from trainprobe.replay.passes import Outcome, Pass
from trainprobe.replay.trace import Origin, Site, Trace, place_of

LOSS, GRADIENT = "loss", "gradient norm"
_STANDS_OUT = 4  # an operation stands out if its peak is this many times its peak without the sample
_SAME_LOSS = 0.01

Run = Callable[[Pass, Trace | None, Sequence[int] | None], Outcome]


class Symptom(NamedTuple):
    """What makes a step bad: a loss or a gradient norm that is NaN or Inf, or that has spiked."""

    what: str  # LOSS or GRADIENT
    value: float
    usual: float | None = None  # the recent level, set only for a spike

    @property
    def is_spike(self) -> bool:
        return self.usual is not None

    def __str__(self) -> str:
        if self.usual is not None:
            return f"the {self.what} jumped to {self.value:.4g} from about {self.usual:.4g}"
        return f"the {self.what} is {'NaN' if math.isnan(self.value) else 'Inf'}"

    def value_in(self, outcome: Outcome) -> float:
        """Return the replay's value of this symptom's quantity: its loss or its gradient norm."""
        return (outcome.loss or 0.0) if self.what == LOSS else outcome.norm


@dataclass
class Explanation:
    """One rank's account of a bad step. Among the ranks, the one with the highest `weight` is nearest the cause."""

    words: str = ""
    repeats: bool | None = None  # whether a replay shows the symptom too, or None if that is unknown
    weight: float = 0.0
    name: str | None = None
    vpp_stage: int | None = None
    figures: dict[str, float] = field(default_factory=dict)
    doubt: str | None = None


def explain(symptom: Symptom, passes: Sequence[Pass], scale: float, run: Run, has_own_gradient: bool) -> Explanation:
    """Replay a bad step's passes to find whether the symptom repeats, and which operation and sample cause it.

    Without `has_own_gradient`, as when it is sharded, a rank cannot see what a sample does to the gradient norm.
    """
    if not symptom.is_spike:
        return _explain_nonfinite(passes, scale, run)
    return _explain_spike(symptom, passes, scale, run, searches=has_own_gradient or symptom.what == LOSS)


def weight_without_replay(symptom: Symptom, passes: Sequence[Pass], scale: float, failed_elsewhere: bool) -> float:
    """Score how near a rank that could not replay is to the cause, from its loss alone.

    A rank whose loss is NaN or Inf is outscored only by one whose replay has found the cause.
    """
    loss = sum(now(step_pass.loss) or 0.0 for step_pass in passes) / scale
    if symptom.is_spike and symptom.what == LOSS:
        return loss
    return 2.5 * (not math.isfinite(loss)) + 0.25 * (not failed_elsewhere)


def _explain_nonfinite(passes: Sequence[Pass], scale: float, run: Run) -> Explanation:
    """Trace the passes to the operation that made the NaN or Inf, and bisect the batch to find the sample."""
    nonfinite_passes = [step_pass for step_pass in passes if not math.isfinite(now(step_pass.loss) or 0.0)]
    outcomes = {}
    for step_pass in nonfinite_passes + [step_pass for step_pass in passes if step_pass not in nonfinite_passes]:
        outcomes[step_pass] = outcome = run(step_pass, Trace(), None)
        if (origin := outcome.origin) is not None and not origin.is_foreign:
            break
    else:
        step_pass, outcome = next((pair for pair in outcomes.items() if not pair[1].is_finite), (step_pass, outcome))
        if outcome.is_finite:
            return Explanation(
                repeats=False, weight=2.0 * bool(nonfinite_passes), doubt=_why_inexact(passes, outcomes, scale)
            )
        if (origin := outcome.origin) is None:
            return Explanation("It repeats, in code whose operations cannot be seen", True, 0.5)
    weight = 1.0 if origin.is_foreign else 3.0 + 1 / origin.order  # a gathered NaN reaches the other ranks later
    explanation = _located_at(origin.site, Explanation(_describe_origin(origin), True, weight))
    explanation.words += f". It repeats{_note_micro_step(step_pass, passes, explanation)}"

    def fails(rows: Sequence[int]) -> float:
        """Return 1.0 if a batch of only these rows makes NaN or Inf at the same operation, else 0.0."""
        replay_origin = run(step_pass, Trace(), _repeated_to_size(rows, step_pass.rows)).origin
        return float(replay_origin is not None and replay_origin.site == origin.site)

    if not origin.is_foreign and step_pass.rows:
        row = _bisect_rows(step_pass.rows, lambda first, second: first if fails(first) else second)
        rest = [other for other in range(step_pass.rows) if other != row]
        is_alone = not rest or not fails(rest)
        if not rest or (fails([row]) and (is_alone or row > 0 or not fails(rest[-1:]))):
            explanation.words += (
                f". {_note_sample(step_pass, row, explanation)} causes it{'' if is_alone else ', and so does another'}"
            )
        else:
            explanation.words += ". No single sample causes it"
    return explanation


def _explain_spike(symptom: Symptom, passes: Sequence[Pass], scale: float, run: Run, searches: bool) -> Explanation:
    """Replay the passes to see whether a spike repeats.

    With `searches`, also bisect the batch for the sample, and find the first operation whose values stand out.
    """
    outcomes = {step_pass: run(step_pass, None, None) for step_pass in passes}
    scores = {step_pass: symptom.value_in(outcome) for step_pass, outcome in outcomes.items()}
    worst_pass, total = max(scores, key=scores.__getitem__), sum(scores.values())
    excess, own_loss = (
        symptom.value - (symptom.usual or 0),
        sum(now(step_pass.loss) or 0.0 for step_pass in passes) / scale,
    )
    if symptom.what == LOSS and total < own_loss - excess / 2:
        return Explanation(repeats=False, weight=own_loss, doubt=_why_inexact(passes, {}, scale))
    if symptom.what == GRADIENT and total < symptom.value - excess / 2:
        return Explanation(repeats=False, weight=total, doubt=_why_inexact(passes, outcomes, scale))
    explanation = Explanation("It repeats", True, total if searches else own_loss)
    explanation.words += _note_micro_step(worst_pass, passes, explanation)
    if (largest := outcomes[worst_pass].largest) is not None:
        explanation.name, explanation.vpp_stage = largest.name, largest.vpp_stage
    if worst_pass.rows < 2 or not searches:
        return explanation

    def score(rows: Sequence[int]) -> float:
        """Return the loss or gradient norm of a replay on only these rows."""
        return symptom.value_in(run(worst_pass, None, _repeated_to_size(rows, worst_pass.rows)))

    row = _bisect_rows(worst_pass.rows, lambda *halves: max(halves, key=score))
    with_sample, without_sample = Trace(keeps_peaks=True), Trace(keeps_peaks=True)
    rest = run(
        worst_pass,
        without_sample,
        [other if other != row else (row + 1) % worst_pass.rows for other in range(worst_pass.rows)],
    )
    if not scores[worst_pass] - symptom.value_in(rest) >= excess / 2:
        explanation.words += ". No single sample causes it"
        return explanation
    explanation.words += f". {_note_sample(worst_pass, row, explanation)} causes it"
    run(worst_pass, with_sample, None)
    for (site, peak), (other_site, usual) in zip(with_sample.peaks, without_sample.peaks, strict=False):
        if site == other_site and peak > _STANDS_OUT * usual > 0:
            explanation.words += (
                f": values first stand out at {_describe_site(site)}, with {peak:.3g} against {usual:.3g} without it"
            )
            return _located_at(site, explanation)
    return explanation


def _bisect_rows(count: int, choose: Callable[[range, range], range]) -> int:
    """Halve `range(count)` until one row is left, and return it. `choose` picks the half to keep."""
    rows = range(count)
    while len(rows) > 1:
        rows = choose(rows[: len(rows) // 2], rows[len(rows) // 2 :])
    return rows[0]


def _repeated_to_size(rows: Sequence[int], count: int) -> list[int]:
    """Repeat the rows up to the batch size `count`, since a program may depend on that size."""
    return [rows[index % len(rows)] for index in range(count)]


def _why_inexact(passes: Sequence[Pass], outcomes: dict[Pass, Outcome], scale: float) -> str | None:
    """Return why the replay may not have been exact, or None if no reason is known."""
    if doubt := next((step_pass.doubt for step_pass in passes if step_pass.doubt), None):
        return doubt
    for step_pass, outcome in outcomes.items():
        loss = now(step_pass.loss)
        is_comparable = loss is not None and math.isfinite(loss) and outcome.loss is not None
        if is_comparable and not math.isclose((loss or 0.0) / scale, outcome.loss or 0.0, rel_tol=_SAME_LOSS):
            return "its loss came out differently"
    return None


def _note_micro_step(step_pass: Pass, passes: Sequence[Pass], explanation: Explanation) -> str:
    """Put the pass's index in the explanation's figures, and return a clause naming it if there are several passes."""
    explanation.figures["micro_step"] = index = passes.index(step_pass)
    return f", in micro-step {index}" if len(passes) > 1 else ""


def _note_sample(step_pass: Pass, row: int, explanation: Explanation) -> str:
    """Put the row and its index in the data set, if known, in the explanation's figures, and return words for them."""
    explanation.figures["row"] = row
    samples = None if (draw := now(step_pass.draw)) is None else draw.samples
    if step_pass.is_axis_guessed:
        return f"Index {row} along axis {step_pass.axis} of the input"
    fits = draw is not None and samples is not None and len(samples) == step_pass.rows
    if draw is None or not fits or (sample := draw.sample_in(row, step_pass.drawn_row(row))) is None:
        return f"Row {row} of the batch"
    explanation.figures["sample"] = sample
    return f"Sample {sample} of the data set, in row {row} of the batch,"


def _located_at(site: Site, explanation: Explanation) -> Explanation:
    """Set the explanation's module and source line to those of `site`, and return the explanation."""
    explanation.name, explanation.vpp_stage = (
        (None, None) if site.module is None else (site.module.name, site.module.vpp_stage)
    )
    explanation.figures.update({"line": site.lines[-1][1]} if site.lines else {})
    return explanation


def _describe_origin(origin: Origin) -> str:
    """Return a sentence that says where a NaN or Inf was made, or where it entered the pass."""
    if origin.holder is not None:
        return f"The {origin.made} was already in {origin.holder}, and entered at {_describe_site(origin.site)}"
    return f"The {origin.made} was made {origin.how} by {_describe_site(origin.site)}"


def _describe_site(site: Site) -> str:
    """Return words for an operation with its phase, module and source lines."""
    module = "outside the model" if site.module is None else f"of {site.module.name}"
    return f"{site.operation}, in the {site.phase} pass {module}{place_of(site.lines)}"
