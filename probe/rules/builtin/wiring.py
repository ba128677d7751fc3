"""Rules on mistakes in how the training loop, the model and the optimizer are put together."""

from dataclasses import dataclass

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.rule import SPIKES, SYMPTOMS, Rule, and_others, first, has_restarted_adapters
from trainprobe.rules.view import StepView

_SCHEDULE_FREE_STATE = "z"


@dataclass
class ConcurrentStep(Rule):
    id = "concurrent_step"
    order = 10
    severity = "error"
    of_process = True
    advice = "Give each thread its own parameters, or hold a lock from the forward pass to the end of the step."
    explains = SYMPTOMS | {"changed_outside_step", "grads_not_cleared", "grads_discarded", "state_inconsistent"}

    def check(self, step: StepView) -> Finding | None:
        """Report that two threads stepped the same parameters at once."""
        return self.finding(step, "two threads stepped the same parameters at once") if step.row.concurrent else None


@dataclass
class NotInOptimizer(Rule):
    id = "not_in_optimizer"
    order = 560
    severity = "error"
    advice = "Make the optimizer after the model is final, or add_param_group. If it is meant to rest, freeze it."
    needs = ("param", "grad", "model")
    least_steps = 2
    explains = frozenset({"no_gradient", "not_updating", "grads_discarded", "accumulation_mismatch"})
    provisional = True

    def skim(self, block: StepBlock) -> bool:
        """Return True if no trainable parameter outside the optimizer has a gradient in the block."""
        return not ((block.tensors.group < 0) & block.tensors.trainable & block.grad.nonzero).any()

    def check(self, step: StepView) -> Finding | None:
        """Report a trainable parameter that gets gradients, but is in no optimizer and never changes."""
        tensors, grad, previous = step.tensors, step.grad, step.previous
        left_out = (tensors.group < 0) & grad.nonzero & tensors.trainable
        if previous is None or not step.row.group_lrs or not left_out.any():
            return None
        # It takes two steps to know that nothing else updates it, such as an optimizer that is not recorded.
        left_out &= previous.grad.nonzero & step.pre.present & (step.post.checksum == previous.pre.checksum)
        left_out &= ~np.isin(grad.numel, grad.numel[tensors.unnamed & grad.present])  # it has a master copy
        dropped = tensors.unnamed & step.pre.present & ~grad.nonzero
        if not dropped.any():
            left_out &= grad.checksum != previous.grad.checksum  # else the gradient is an old one
        if not left_out.any():
            return None
        message = f"it gets gradients, but no optimizer holds it and it does not change{and_others(left_out)}"
        if dropped.any():
            message += f"; the optimizer holds {dropped.sum()} tensors that are not the model's"
        return self.finding(step, message, first(left_out), schema.GRAD, tensors=left_out.sum(), dropped=dropped.sum())

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once the parameter has been added to the optimizer."""
        place = step.place_of(finding)
        return "the optimizer has been given it" if place is not None and step.tensors.group[place] >= 0 else None


@dataclass
class ChangedOutsideStep(Rule):
    id = "changed_outside_step"
    order = 680
    advice = "If this is not meant, look for a load_state_dict, an in-place edit, or swapped weights not put back."
    needs = ("param", "consecutive")
    least_steps = 2
    explains = SPIKES
    explains_for = 50
    sees_skipped = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._last: StepView | None = None
        self._steps_compared = 0

    def skim(self, block: StepBlock) -> bool:
        """Return True if no watched weight changes between one step of the block and the next."""
        old, new = block.earlier(schema.PARAM_POST), block.pre
        watched = block.tensors.held | (~block.tensors.trainable & ~self.memory(block, "habit", False))
        if self._steps_compared < 2 or (watched & (old.checksum != new.checksum)).any():
            return False
        self._last = None
        return True

    def check(self, step: StepView) -> Finding | None:
        """Report weights that changed between two optimizer steps. Pruning, clamping and the like are only `info`."""
        last, self._last = self._last, step
        if last is None or last.row.step + 1 != step.row.step or last.tensors is not step.tensors:
            return None
        self._steps_compared += not last.row.skipped
        old, new = last.post, step.pre
        changed = old.present & new.present & (old.checksum != new.checksum)
        routinely_changed = self.memory(step, "habit", False)
        routinely_changed |= changed & (self._steps_compared <= 1)
        if not (changed & step.tensors.held).any():
            frozen = changed & ~step.tensors.trainable & ~routinely_changed
            routinely_changed |= frozen  # it may be a teacher or a target network, which is copied now and then
            if not frozen.any():
                return None
            description = f"it is frozen, and changed {_describe_change_time(step, first(frozen))}"
            return self._change_finding(step, last, frozen, first(frozen), description, "info")
        changed &= step.tensors.held
        if harmless_reason := _describe_harmless_change(step, last, changed):
            return self._change_finding(step, last, changed, first(changed), harmless_reason, "info")
        # Pruning sets some elements to 0, and leaves the others and so the range as they were.
        pruned = (old.zeros < new.zeros) & new.nonzero & (new.norm <= old.norm)
        pruned &= changed & (new.max <= np.maximum(old.max, 0)) & (new.min >= np.minimum(old.min, 0))
        pruned &= old.norm**2 - new.norm**2 <= 1.001 * (new.zeros - old.zeros) * old.largest**2
        for place in np.flatnonzero(changed & ~routinely_changed & ~pruned):  # a clamp may begin to bind only later
            ends = ((new.max[place], old.max[place]), (-new.min[place], -old.min[place]))
            moved = [now for now, then in ends if now < then]
            is_round = all(
                end == 0 or abs(float(f"{end:.3g}") / end - 1) < step.tensors.precision[place] for end in moved
            )
            routinely_changed[place] = (
                bool(moved)
                and is_round
                and all(now <= then for now, then in ends)
                and new.norm[place] > 0.8 * old.norm[place]
            )
        sudden = changed & ~routinely_changed & ~pruned
        if sudden.any():
            return self._change_finding(
                step, last, changed, first(sudden), f"it changed {_describe_change_time(step, first(sudden))}", None
            )
        place = first(changed)
        zeroed = f"{new.zeros[place] - old.zeros[place]:,} of its elements were set to 0 between steps, as by pruning"
        description = zeroed if pruned[place] else "it is changed between steps, as by a clamp"
        return self._change_finding(step, last, changed, place, description, "info")

    def _change_finding(
        self, step: StepView, last: StepView, changed: Flags, place: int, description: str, severity: str | None
    ) -> Finding:
        """Build a finding about a weight that changed between steps, with its norm before and after."""
        before, after = last.post.norm[place], step.pre.norm[place]
        message = f"{description}: its norm went from {before:.6g} to {after:.6g}{and_others(changed)}"
        figures = {"norm_before": before, "norm_after": after, "tensors": changed.sum()}
        return self.finding(step, message, place, schema.PARAM_PRE, severity, **figures)


def _describe_harmless_change(step: StepView, last: StepView, changed: Flags) -> str | None:
    """Describe a harmless change of the weights between steps (merged adapters or mere rounding), or return None."""
    if has_restarted_adapters(step, last):
        return "it has started afresh between steps, as adapters do when they are merged"
    old, new, within = last.post, step.pre, 8 * np.minimum(step.tensors.precision, 1e-3)
    gaps = [
        np.abs(a - b) for a, b in ((old.min, new.min), (old.max, new.max), (old.mean, new.mean), (old.rms, new.rms))
    ]
    is_rounding = np.max(gaps, axis=0) <= within * old.largest
    is_explained = _SCHEDULE_FREE_STATE in step.scope_names or 2 * changed.sum() >= step.learning.sum()
    if is_explained and is_rounding[changed].all():
        return "only its last bits changed between steps, as when a schedule-free optimizer goes to eval() and back"
    return None


def _describe_change_time(step: StepView, place: int) -> str:
    """Return a phrase for when a weight changed: since the last step, or since the step that last read it."""
    since = step.last_read(place)
    return "between the last step and this one" if since == step.step - 1 else f"at some time since step {since}"


@dataclass
class GradsNotCleared(Rule):
    id = "grads_not_cleared"
    order = 580
    severity = "error"
    advice = "Call zero_grad() on this optimizer after each step, or reset the accumulator."
    needs = ("passes",)
    least_steps = 2
    explains = SYMPTOMS | {"accumulation_mismatch"}

    def check(self, step: StepView) -> Finding | None:
        """Report gradients that were added to the last step's, because `zero_grad()` was not called."""
        if not step.row.grads_carried:
            return None
        message = "this step's gradients were added to those that the last step used"
        return self.finding(step, message, None, schema.GRAD, grad_norm=step.row.grad_norm)


@dataclass
class GradsDiscarded(Rule):
    id = "grads_discarded"
    order = 590
    severity = "error"
    advice = "Clear gradients only after the step, not between its backward passes or just before it."
    needs = ("passes",)
    least_steps = 2
    explains = SYMPTOMS | {"accumulation_mismatch"}

    steps: int = 2  # a batch that is dropped now and then, after an error, is no mistake

    def check(self, step: StepView) -> Finding | None:
        """Report backward passes whose gradients were cleared before the optimizer step, in `steps` steps in a row."""
        passes, passes_kept, lost = (
            step.row.backward_passes or 0,
            step.row.passes_kept,
            step.row.passes_discarded or 0,
        )
        if passes_kept is not None and passes_kept < passes == self.accumulation_steps:
            lost = passes - passes_kept
        if self.streak(lost > 0) < self.steps:
            return None
        message = f"{lost} of its {passes} backward passes {'was' if lost == 1 else 'were'} wiped before the step"
        return self.finding(step, message, None, schema.GRAD, discarded=lost, backward_passes=passes)


@dataclass
class AccumulationMismatch(Rule):
    id = "accumulation_mismatch"
    order = 600
    advice = "Step when (index + 1) % accumulation_steps == 0, and step or clear at the end of an epoch."
    needs = ("accumulation", "passes")
    least_steps = 2

    def check(self, step: StepView) -> Finding | None:
        """Report steps that accumulate a different number of backward passes than `accumulation_steps`."""
        wanted, row, before = self.accumulation_steps, step.row, step.previous.row if step.previous else None
        if wanted is None or not row.passes_kept:
            return None
        short_steps = self.streak(row.passes_kept < wanted)
        count = row.passes_kept
        names = [call.first.name for call in step.calls if call.trains]
        if count > wanted and names and names.count(names[0]) == wanted:  # each batch's loss goes backward in chunks
            return None
        # An epoch's last window may be short, but not two in a row or five by chance, and not the run's very first.
        if before is not None and before.step == 0 and count == wanted and 0 < (before.passes_kept or 0) < wanted:
            count, which = before.passes_kept or 0, "the first step"
        elif short_steps >= (5 if step.unrecorded else 2) or (count > wanted and before is not None):
            which = "this step"
        else:
            return None
        message = f"{which} took the gradients of {count} backward pass{'es' * (count > 1)}, not of {wanted}"
        return self.finding(step, message, None, schema.GRAD, backward_passes=count, accumulation_steps=wanted)


@dataclass
class ClippedBetweenPasses(Rule):
    id = "clipped_between_passes"
    order = 610
    advice = "Clip once, after the last backward pass and just before the step."
    needs = ("passes",)
    least_steps = 3

    steps: int = 3

    def check(self, step: StepView) -> Finding | None:
        """Report gradients that are clipped between the backward passes of one step, in `steps` steps in a row."""
        row = step.row
        if self.streak(bool(row.clipped_between_passes) and (row.passes_kept or 0) > 1) < self.steps:
            return None
        message = (
            f"gradients are clipped between the {row.passes_kept} backward passes of a step, so the earlier count less"
        )
        return self.finding(step, message, None, schema.GRAD, backward_passes=row.passes_kept)


@dataclass
class SchedulerTooFast(Rule):
    id = "scheduler_too_fast"
    order = 700
    advice = "Call scheduler.step() once, and only where the optimizer steps."
    needs = ("copies",)
    least_steps = 5
    explains = frozenset({"lr_collapse", "lr_zero"})
    sees_skipped = True

    def __post_init__(self) -> None:
        self._last: tuple[int, int] | None = None  # a step, and the scheduler's count before it

    def check(self, step: StepView) -> Finding | None:
        """Report a learning-rate scheduler that is stepped more often than the optimizer."""
        if (count := step.row.scheduler_steps) is None:
            return None
        last, self._last = self._last, (step.step, count)
        rate = 0.0 if last is None else (count - last[1]) / (step.step - last[0])
        # Accelerate steps a scheduler once for each rank, on purpose.
        if self.streak(rate >= 1.5 and rate != step.run.world_size) < 3:
            return None
        message = f"the learning-rate scheduler moves {rate:.3g} times for each update, so its schedule runs out early"
        return self.finding(step, message, rate=rate)


@dataclass
class EvalModeTraining(Rule):
    id = "eval_mode_training"
    order = 470
    advice = "Call model.train() (set_train() on MindSpore) again after validation."
    needs = ("model",)
    least_steps = 3
    explains = SPIKES
    explains_for = 50

    steps: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._was_training = False

    def check(self, step: StepView) -> Finding | None:
        """Report a model with dropout or batch norm that was in training mode, and goes on training in eval mode."""
        self._was_training |= step.row.eval_mode is False
        steps = self.streak(self._was_training and bool(step.row.eval_mode))
        if steps < self.steps:
            return None
        message = f"the model has dropout or batch norm and was training, but has made {step.steps(steps)} in eval mode"
        return self.finding(step, message, steps=steps)
