"""Rules on numbers that leave their range: NaN, Inf, and the loss scale."""

import math
import re
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.builtin.nonfinite_source import NonfiniteSource, NonfiniteTracker
from trainprobe.rules.builtin.passes import is_all_masked, nonfinite_cause
from trainprobe.rules.rule import SYMPTOMS, RanksWithNan, Rule
from trainprobe.rules.view import StepView

_ADVICE = {
    schema.PARAM_PRE: (
        "It was so before the update: check the initialisation, the checkpoint, and code that edits weights."
    ),
    schema.GRAD: (
        "Check this batch, and the forward pass for log(0), 0/0, sqrt(0) or an overflow. In fp16, use a loss scaler."
    ),
    schema.PARAM_POST: "The gradient was finite, so the update made it: check the learning rate, and epsilon in fp16.",
    "unsafe": "Check this batch's labels. If they are right, guard that operation with a clamp, an epsilon or a mask.",
    "backward": (
        "Look for an operation whose slope is infinite where its value is finite: sqrt, norm or std at 0, acos at 1, "
        "or the unused side of a where. In fp16, use a loss scaler."
    ),
    "unrecorded": "Record each of those steps, with every=1 and start=, to see where it began.",
    "edited": "It was finite after the last step: check the code that edits or loads weights between steps.",
    "loss": "The gradients were finite: look for an empty batch, or a term of the loss that has no gradient.",
}
# The scopes in the order of a step. The all-reduce spreads NaN to every rank, so the rank that has it earliest made it.
_PHASES = (schema.PARAM_PRE, schema.OUTPUT, schema.INPUT, schema.GRAD_INPUT, schema.GRAD_OUTPUT, schema.LOCAL_GRAD)


class _NonfiniteRule(Rule):
    """A base for rules on NaN and Inf."""

    def suspect(self, finding: Finding) -> str | None:
        """Return the name to examine, or None for a gradient, which a NaN anywhere in the forward pass spoils."""
        return None if finding.scope == schema.GRAD else finding.name


def _describe_unrecorded_steps(step: StepView) -> str:
    """Return a phrase that names the unrecorded steps just before this one."""
    first, last = step.row.step - step.unrecorded, step.row.step - 1
    return (
        f"step {last}, which is not recorded" if first == last else f"steps {first} to {last}, which are not recorded"
    )


def _clipping_suffix(step: StepView, count: int, names_first: bool) -> str:
    """Return a message suffix on whether gradient clipping spread NaN to the `count` bad gradients, or "".

    Clipping by a NaN norm makes every gradient NaN, so the last layer's need not be the first. `names_first` says that
    the finding names the first gradient that was bad before clipping.
    """
    before, norm, grad = step.row.nonfinite_before_clip, step.row.grad_norm_before_clip, step.grad
    if before == 0:
        return "; all of this rank's gradients were finite before clipping"
    if before is not None and names_first:
        which = "only it" if before == 1 else f"it is the first of {before} that"
        return f"; {which} had some before clipping spread it to {count}" * (before < count)
    if count < 2 or (grad.nans < grad.numel)[step.tensors.held].any():
        return ""
    if norm is not None and not math.isfinite(norm):
        return f"; clipping has spread it to all {count} gradients, so it may have begun in another"
    return f", as have all {count} gradients; if they were clipped, it may have begun in another"


def _first_clause(finding: Finding) -> str:
    """Return a finding's message, cut off after its count of elements."""
    return re.sub(r"(?<= elements)[,;].*", "", finding.message)


def _add_root_cause(step: StepView, finding: Finding | None) -> Finding | None:
    """Reword a NaN finding to name its cause, if known: the data, an operation of the loss, or the backward pass."""
    if finding is None:
        return None
    if (cause := nonfinite_cause(step, has_harmed=True)) is None:
        for operation in (loss.undefined for loss in step.losses if loss.undefined):
            return replace(
                finding,
                message=f"the loss has {operation}; so {_first_clause(finding)}",
                advice=_ADVICE["unsafe"],
            )
        losses = [loss.value for loss in step.losses]
        is_sound = bool(losses) and all(value is not None and abs(value) < 1e6 for value in losses)
        if finding.advice == _ADVICE[schema.GRAD] and is_sound and step.row.nonfinite_before_clip != 0:
            return replace(
                finding, message=f"{finding.message}; this rank's loss was finite", advice=_ADVICE["backward"]
            )
        return finding
    figures = finding.figures | {key: float(value) for key, value in cause.figures.items() if value is not None}
    message = f"{cause.message}; so {_first_clause(finding)}"
    return replace(
        finding, message=message, advice="Mend or drop that sample where the data is prepared.", figures=figures
    )


@dataclass
class Nonfinite(_NonfiniteRule):
    id = "nonfinite"
    order = 50
    severity = "error"
    advice = "The gradient was finite, so the state overflowed or was damaged: clip gradients, and keep state in fp32."
    sees_skipped = fatal = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tracker = NonfiniteTracker()

    def skim(self, block: StepBlock) -> bool:
        """Return True if the block has no NaN or Inf in its statistics, and no per-call rows to examine."""
        has_passes = any(len(batch.pass_stats) for batch in block.batches)
        return not (has_passes or block.stats[schema.NANS].any() or block.stats[schema.INFS].any())

    def check(self, step: StepView) -> Finding | None:
        """Report the first NaN or Inf in a weight, gradient, optimizer state or module call, and its origin."""
        finding = self._check_parameters(step)
        if step.row.skipped or (finding is not None and finding.scope != schema.GRAD):
            return finding
        if finding is None and not self._tracker.shows_harm(step):
            return None
        return _add_root_cause(step, self._finding_at_origin(step, self._tracker.origin(step)) or finding)

    @classmethod
    def precedence(cls, finding: Finding) -> int:
        """Return a sort key that puts first the rank whose NaN appeared earliest within the step."""
        phase = _PHASES.index(finding.scope) if finding.scope in _PHASES else len(_PHASES) + (finding.scope != "grad")
        # Gradients that were finite before clipping got their NaN from the other ranks' norm.
        return 2 * phase + (finding.figures.get("before_clip") == 0)

    @classmethod
    def where_it_began(cls, findings: list[Finding], ranks_with_nan: RanksWithNan) -> tuple[Finding, set[int]]:
        """Return which rank's NaN finding to show, and the ranks that made the NaN rather than received it."""
        first = findings[0]
        earliest = [finding for finding in findings if (finding.step, finding.scope) == (first.step, first.scope)]
        earliest = [finding for finding in earliest if finding.figures.get("before_clip") != 0] or earliest
        source_ranks = () if first.scope in _PHASES else ranks_with_nan(first)
        return next((finding for finding in earliest if finding.rank in source_ranks), first), set(source_ranks) or {
            finding.rank for finding in earliest
        }

    def _finding_at_origin(self, step: StepView, origin: NonfiniteSource | None) -> Finding | None:
        """Build a finding about the module where NaN or Inf began, or return None if that is unknown."""
        if origin is None:
            return None
        finding = self.finding(step, origin.message, None, origin.scope, None, **origin.figures)
        return replace(finding, vpp_stage=origin.vpp_stage, name=origin.name, advice=origin.advice)

    def _check_parameters(self, step: StepView) -> Finding | None:
        """Return a finding for the first harmful NaN or Inf among the step's weights, gradients and optimizer state."""
        stats, (stages, names, scopes) = step.batch.stats, step.batch.stat_keys
        bad = np.flatnonzero(stats[schema.NANS] + stats[schema.INFS])
        if not len(bad):
            return None
        vocabulary, tensors = step.tensors.vocabulary, step.tensors
        not_held = {(row.vpp_stage, row.name) for row, held in zip(tensors.rows, tensors.held, strict=True) if not held}
        rows = []
        for row in bad.tolist():
            scope, tensor = vocabulary.scopes.texts[scopes[row]], (int(stages[row]), vocabulary.names.texts[names[row]])
            unused = scope == schema.GRAD and (step.row.skipped or tensor in not_held)
            unused |= bool(step.row.left_out) and tensor in not_held  # a norm's statistics, which were put back
            is_mask = tensor in not_held and not stats[schema.NANS, row]  # a frozen attention mask holds -inf
            if (
                not unused
                and not is_mask
                and not scope.startswith(schema.RAW)
                and scope not in (step.row.custom_scopes or ())
            ):
                rows.append((scope, tensor, row))
        if not rows:
            return None
        # Rows are in the order of the step, but a backward pass reaches the last layer first.
        in_scope = [entry for entry in rows if entry[0] == rows[0][0]]
        scope, (stage, name), row = in_scope[-1] if in_scope[0][0] == schema.GRAD else in_scope[0]
        first_before_clip = [entry for entry in in_scope if entry[1][1] == step.row.first_nonfinite_before_clip]
        if scope == schema.GRAD and first_before_clip:
            _, (stage, name), row = first_before_clip[-1]
        nans, infs, numel = (int(stats[key, row]) for key in (schema.NANS, schema.INFS, schema.NUMEL))
        suffix = f", the first of {len(in_scope)} such tensors" if len(in_scope) > 1 else ""
        suffix = (
            _clipping_suffix(step, len(in_scope), bool(first_before_clip)) or suffix if scope == schema.GRAD else suffix
        )
        message, advice = f"{scope} has {nans:,} NaN and {infs:,} Inf among {numel:,} elements{suffix}", None
        may_be_older = scope != schema.PARAM_POST and (scope != schema.GRAD or not step.pre.present.any())
        if step.unrecorded and may_be_older and not step.row.resumed:
            message += f"; it may have begun in {_describe_unrecorded_steps(step)}"
            advice = _ADVICE["unrecorded"] + " If the run resumed there, check the checkpoint." * (
                step.previous is None
            )
        elif (
            scope == schema.PARAM_PRE
            and step.previous is not None
            and step.previous.post.present.any()
            and not step.batch.tensors
        ):
            advice = _ADVICE["edited"]
        figures: Any = {"nans": nans, "infs": infs, "numel": numel, "tensors": len(in_scope)}
        finding = self.finding(step, message, None, scope, **figures, before_clip=step.row.nonfinite_before_clip)
        return replace(finding, vpp_stage=stage, name=name, advice=advice or _ADVICE.get(scope, self.advice))

    def check_logged(self, step: StepView) -> Finding | None:
        """Report a loss that is NaN or Inf. If it is finite, remember the step's non-finite places as harmless."""
        loss = step.row.loss
        if step.row.skipped:
            return None
        if loss is None or math.isfinite(loss) or is_all_masked(step):  # `labels_masked` says that
            self._tracker.note_healthy_step(step)
            return None
        finding = replace(self.finding(step, f"the loss is {loss}", None, "loss", loss=loss), advice=_ADVICE["loss"])
        return _add_root_cause(
            step, self._finding_at_origin(step, self._tracker.origin(step, forward_only=True)) or finding
        )


@dataclass
class LossScaleCollapse(_NonfiniteRule):
    id = "loss_scale_collapse"
    least_steps = 10
    order = 70
    severity = "error"
    advice = "The overflow is not the scale's doing: look for NaN or Inf in the forward pass, or use bf16."
    needs = ("scaler",)
    explains = SYMPTOMS
    sees_skipped = repeats = True  # once more, as `info`, if the module is found only after monitors have come on

    skips: int = 10
    window: int = 40

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tracker = NonfiniteTracker()
        self._has_reported = self._has_named_origin = False
        self._recent: deque[bool] = deque(maxlen=self.window)
        self._scales: deque[float | None] = deque(maxlen=self.skips)

    def check(self, step: StepView) -> Finding | None:
        """Report a loss scaler that keeps skipping steps or whose scale is below 1, and the overflow's origin."""
        row = step.row
        if row.skipped and row.left_out:
            return None
        skipped_in_a_row = self.streak(row.skipped)
        self._scales.append(row.loss_scale)
        if self._recent or not row.skipped:  # until its first success, a scaler is still looking for its scale
            self._recent.append(row.skipped)
        if not row.skipped:
            self._tracker.note_healthy_step(step)
            return None
        is_exhausted = row.loss_scale is not None and row.loss_scale < 1 and skipped_in_a_row >= 3
        is_stuck = skipped_in_a_row >= self.skips and (bool(self._recent) or self._scales[0] == row.loss_scale)
        if not (is_exhausted or is_stuck or sum(self._recent) > 0.4 * self.window):
            return None
        bad = np.flatnonzero(step.grad.nans + step.grad.infs)
        count = (
            f"{step.steps(skipped_in_a_row)} in a row"
            if is_exhausted or is_stuck
            else f"{sum(self._recent)} of the last {step.steps(len(self._recent))}"
        )
        message = f"the scaler has skipped {count}" + (
            f", and its scale is {row.loss_scale:g}" if row.loss_scale else ""
        )
        first_before_clip = [
            place for place in bad.tolist() if step.tensors.names[place] == row.first_nonfinite_before_clip
        ]
        place = next(reversed(first_before_clip or bad.tolist()), None)
        finding = self.finding(
            step, message, place, schema.GRAD, skipped_in_a_row=skipped_in_a_row, loss_scale=row.loss_scale
        )
        was_reported, self._has_reported = self._has_reported, True
        if self._has_named_origin or (origin := self._tracker.origin(step)) is None:
            return None if was_reported else finding
        self._has_named_origin = True
        where: Any = {"vpp_stage": origin.vpp_stage, "name": origin.name, "scope": origin.scope}
        return replace(
            finding, message=f"{message}; {origin.message}", severity="info" if was_reported else self.severity, **where
        )


@dataclass
class ClippedBeforeUnscale(Rule):
    id = "clipped_before_unscale"
    least_steps = 3
    order = 620
    severity = "error"
    advice = "Unscale before clipping: call scaler.unscale_(optimizer) first, or multiply the limit by the scale."
    needs = ("scaler", "grad")
    explains = SYMPTOMS

    largest_limit: float = 100.0  # a higher one was meant for scaled gradients
    steps: int = 3

    def check(self, step: StepView) -> Finding | None:
        """Report gradients that were clipped while still multiplied by the loss scale."""
        row, before = step.row, step.previous.row if step.previous else None
        if not row.grad_norm or not row.loss_scale or row.loss_scale < 8:
            return None
        limit = row.grad_norm * row.loss_scale
        if row.grad_norm_before_clip is not None:
            wrong = bool(row.clipped_while_scaled) and row.grad_norm < min(row.grad_norm_before_clip / 2, 0.1)
        else:  # clipping by hand shows only in a norm that does not move
            last = (before.grad_norm or 0) * (before.loss_scale or 0) if before else 0
            wrong = self.streak(abs(limit - last) < 1e-4 * limit and row.grad_norm < 0.005) >= self.steps - 1
        if not wrong or limit > self.largest_limit:
            return None
        message = (
            f"gradients were clipped to a norm of {limit:.3g} while scaled by "
            f"{row.loss_scale:g}, which leaves {row.grad_norm:.3g}"
        )
        return self.finding(step, message, None, schema.GRAD, grad_norm=row.grad_norm, loss_scale=row.loss_scale)
