"""Numbers that leave their range: NaN, Inf, and the loss scale."""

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
    "guard": "Check this batch's labels. If they are right, guard that operation with a clamp, an epsilon or a mask.",
    "backward": (
        "Look for an operation whose slope is infinite where its value is finite: sqrt, norm or std at 0, acos at 1, "
        "or the unused side of a where. In fp16, use a loss scaler."
    ),
    "unrecorded": "Record each of those steps, with every=1 and start=, to see where it began.",
    "edited": "It was finite after the last step: check the code that edits or loads weights between steps.",
    "loss": "The gradients were finite: look for an empty batch, or a term of the loss that has no gradient.",
}
# NaN reaches every rank with the reduced gradient, so the rank that has it sooner in the step has made it.
_PHASES = (schema.PARAM_PRE, schema.OUTPUT, schema.INPUT, schema.GRAD_INPUT, schema.GRAD_OUTPUT, schema.LOCAL_GRAD)


class _OfNan(Rule):
    def suspect(self, finding: Finding) -> str | None:
        """A NaN anywhere in the forward pass spoils the last layer's gradient."""
        return None if finding.scope == schema.GRAD else finding.name


def _unrecorded(step: StepView) -> str:
    first, last = step.row.step - step.unrecorded, step.row.step - 1
    return (
        f"step {last}, which is not recorded" if first == last else f"steps {first} to {last}, which are not recorded"
    )


def _spread_by_clipping(step: StepView, count: int, named: bool) -> str:
    """Clipping by a norm that is NaN makes every gradient NaN, so the last layer's need not be the first."""
    before, norm, grad = step.row.nonfinite_before_clip, step.row.grad_norm_before_clip, step.grad
    if before == 0:
        return "; all of this rank's gradients were finite before clipping"
    if before is not None and named:
        which = "only it" if before == 1 else f"it is the first of {before} that"
        return f"; {which} had some before clipping spread it to {count}" * (before < count)
    if count < 2 or (grad.nans < grad.numel)[step.tensors.held].any():
        return ""
    if norm is not None and not math.isfinite(norm):
        return f"; clipping has spread it to all {count} gradients, so it may have begun in another"
    return f", as have all {count} gradients; if they were clipped, it may have begun in another"


def _first_clause(found: Finding) -> str:
    return re.sub(r"(?<= elements)[,;].*", "", found.message)


def _with_cause(step: StepView, found: Finding | None) -> Finding | None:
    if found is None:
        return None
    if (cause := nonfinite_cause(step, has_harmed=True)) is None:
        for operation in (loss.undefined for loss in step.losses if loss.undefined):
            return replace(
                found, message=f"the loss has {operation}; so {_first_clause(found)}", advice=_ADVICE["guard"]
            )
        losses = [loss.value for loss in step.losses]
        is_sound = bool(losses) and all(value is not None and abs(value) < 1e6 for value in losses)
        if found.advice == _ADVICE[schema.GRAD] and is_sound and step.row.nonfinite_before_clip != 0:
            return replace(found, message=f"{found.message}; this rank's loss was finite", advice=_ADVICE["backward"])
        return found
    figures = found.figures | {key: float(value) for key, value in cause.figures.items() if value is not None}
    message = f"{cause.message}; so {_first_clause(found)}"
    return replace(
        found, message=message, advice="Mend or drop that sample where the data is prepared.", figures=figures
    )


@dataclass
class Nonfinite(_OfNan):
    id = "nonfinite"
    order = 50
    severity = "error"
    advice = "The gradient was finite, so the state overflowed or was damaged: clip gradients, and keep state in fp32."
    sees_skipped = fatal = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tracker = NonfiniteTracker()

    def skim(self, block: StepBlock) -> bool:
        has_passes = any(len(batch.pass_stats) for batch in block.batches)
        return not (has_passes or block.stats[schema.NANS].any() or block.stats[schema.INFS].any())

    def check(self, step: StepView) -> Finding | None:
        found = self._among_parameters(step)
        if step.row.skipped or (found is not None and found.scope != schema.GRAD):
            return found
        if found is None and not self._tracker.shows_harm(step):
            return None
        return _with_cause(step, self._placed(step, self._tracker.origin(step)) or found)

    @classmethod
    def precedence(cls, finding: Finding) -> int:
        phase = _PHASES.index(finding.scope) if finding.scope in _PHASES else len(_PHASES) + (finding.scope != "grad")
        return 2 * phase + (finding.figures.get("before_clip") == 0)  # it came with the other ranks' norm

    @classmethod
    def where_it_began(cls, findings: list[Finding], ranks_with_nan: RanksWithNan) -> tuple[Finding, set[int]]:
        first = findings[0]
        soonest = [one for one in findings if (one.step, one.scope) == (first.step, first.scope)]
        soonest = [one for one in soonest if one.figures.get("before_clip") != 0] or soonest
        own = () if first.scope in _PHASES else ranks_with_nan(first)
        return next((one for one in soonest if one.rank in own), first), set(own) or {one.rank for one in soonest}

    def _placed(self, step: StepView, origin: NonfiniteSource | None) -> Finding | None:
        if origin is None:
            return None
        found = self.finding(step, origin.message, None, origin.scope, None, **origin.figures)
        return replace(found, vpp_stage=origin.vpp_stage, name=origin.name, advice=origin.advice)

    def _among_parameters(self, step: StepView) -> Finding | None:
        stats, (stages, names, scopes) = step.batch.stats, step.batch.stat_keys
        bad = np.flatnonzero(stats[schema.NANS] + stats[schema.INFS])
        if not len(bad):
            return None
        vocabulary, tensors = step.tensors.vocabulary, step.tensors
        idle = {(row.vpp_stage, row.name) for row, held in zip(tensors.rows, tensors.held, strict=True) if not held}
        rows = []
        for row in bad.tolist():
            scope, tensor = vocabulary.scopes.texts[scopes[row]], (int(stages[row]), vocabulary.names.texts[names[row]])
            unused = scope == schema.GRAD and (step.row.skipped or tensor in idle)
            unused |= bool(step.row.left_out) and tensor in idle  # a norm's statistics, which were put back
            mask = tensor in idle and not stats[schema.NANS, row]  # a frozen attention mask holds -inf
            if (
                not unused
                and not mask
                and not scope.startswith(schema.RAW)
                and scope not in (step.row.custom_scopes or ())
            ):
                rows.append((scope, tensor, row))
        if not rows:
            return None
        # Rows are in the order of the step, but a backward pass reaches the last layer first.
        same = [found for found in rows if found[0] == rows[0][0]]
        scope, (stage, name), row = same[-1] if same[0][0] == schema.GRAD else same[0]
        guilty = [found for found in same if found[1][1] == step.row.first_nonfinite_before_clip]
        if scope == schema.GRAD and guilty:
            _, (stage, name), row = guilty[-1]
        nans, infs, numel = (int(stats[key, row]) for key in (schema.NANS, schema.INFS, schema.NUMEL))
        more = f", the first of {len(same)} such tensors" if len(same) > 1 else ""
        more = _spread_by_clipping(step, len(same), bool(guilty)) or more if scope == schema.GRAD else more
        message, advice = f"{scope} has {nans:,} NaN and {infs:,} Inf among {numel:,} elements{more}", None
        may_be_older = scope != schema.PARAM_POST and (scope != schema.GRAD or not step.pre.present.any())
        if step.unrecorded and may_be_older and not step.row.resumed:
            message += f"; it may have begun in {_unrecorded(step)}"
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
        figures: Any = {"nans": nans, "infs": infs, "numel": numel, "tensors": len(same)}
        found = self.finding(step, message, None, scope, **figures, before_clip=step.row.nonfinite_before_clip)
        return replace(found, vpp_stage=stage, name=name, advice=advice or _ADVICE.get(scope, self.advice))

    def check_logged(self, step: StepView) -> Finding | None:
        loss = step.row.loss
        if step.row.skipped:
            return None
        if loss is None or math.isfinite(loss) or is_all_masked(step):  # `labels_masked` says that
            self._tracker.was_sound(step)
            return None
        found = replace(self.finding(step, f"the loss is {loss}", None, "loss", loss=loss), advice=_ADVICE["loss"])
        return _with_cause(step, self._placed(step, self._tracker.origin(step, forward_only=True)) or found)


@dataclass
class LossScaleCollapse(_OfNan):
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
        self._told = self._placed = False
        self._recent: deque[bool] = deque(maxlen=self.window)
        self._scales: deque[float | None] = deque(maxlen=self.skips)

    def check(self, step: StepView) -> Finding | None:
        row = step.row
        if row.skipped and row.left_out:
            return None
        run = self.streak(row.skipped)
        self._scales.append(row.loss_scale)
        if self._recent or not row.skipped:  # until its first success, a scaler is still looking for its scale
            self._recent.append(row.skipped)
        if not row.skipped:
            self._tracker.was_sound(step)
            return None
        spent = row.loss_scale is not None and row.loss_scale < 1 and run >= 3
        stuck = run >= self.skips and (bool(self._recent) or self._scales[0] == row.loss_scale)
        if not (spent or stuck or sum(self._recent) > 0.4 * self.window):
            return None
        bad = np.flatnonzero(step.grad.nans + step.grad.infs)
        count = (
            f"{step.steps(run)} in a row"
            if spent or stuck
            else f"{sum(self._recent)} of the last {step.steps(len(self._recent))}"
        )
        message = f"the scaler has skipped {count}" + (
            f", and its scale is {row.loss_scale:g}" if row.loss_scale else ""
        )
        guilty = [place for place in bad.tolist() if step.tensors.names[place] == row.first_nonfinite_before_clip]
        place = next(reversed(guilty or bad.tolist()), None)
        found = self.finding(step, message, place, schema.GRAD, skipped_in_a_row=run, loss_scale=row.loss_scale)
        told, self._told = self._told, True
        if self._placed or (origin := self._tracker.origin(step)) is None:
            return None if told else found
        self._placed = True
        where: Any = {"vpp_stage": origin.vpp_stage, "name": origin.name, "scope": origin.scope}
        return replace(
            found, message=f"{message}; {origin.message}", severity="info" if told else self.severity, **where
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
