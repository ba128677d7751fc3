"""Rules on optimizer state that has been reset, or that contradicts Adam's arithmetic."""

from dataclasses import dataclass

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.rule import SPIKES, SYMPTOMS, Rule, and_others, first, has_restarted_adapters
from trainprobe.rules.view import StepView

_MOMENTUM_SCOPES = ("momentum_buffer", "moments")
_STOCK_ADAM_PREFIXES = (
    "torch.optim.adam.",
    "torch.optim.adamw.",
    "mindspore.nn.optim.adam.",
    "mindspore.experimental.optim.adam",
)


def _second_moment_terms(step: StepView) -> tuple[Floats, Floats, Floats]:
    """Return each tensor's mean of Adam's v, and the terms that should add up to it: the gradient's and the old v's."""
    beta2, v = step.by_group(step.row.group_beta2s), step.scope(schema.EXP_AVG_SQ)
    new = np.where(step.learning & (v.numel == step.grad.numel), (1 - beta2) * step.grad.rms**2, np.nan)
    old = (
        beta2 * step.previous.scope(schema.EXP_AVG_SQ).mean if step.previous and step.follows_previous else np.nan * new
    )
    return v.mean, new, old


def _block_second_moment_terms(block: StepBlock) -> tuple[Floats, Floats, Floats]:
    """Return the mean of Adam's v and its two terms, the gradient's and the old v's, for each step of a block."""
    beta2, v = block.by_group("group_beta2s"), block.scope(schema.EXP_AVG_SQ)
    new = np.where(block.learning & (v.numel == block.grad.numel), (1 - beta2) * block.grad.rms**2, np.nan)
    return v.mean, new, beta2 * block.earlier(schema.EXP_AVG_SQ).mean


def _has_new_state(step: StepView, previous: StepView) -> bool:
    """Return whether any tensor has optimizer state that it lacked in the previous step."""
    names = set(step.scope_names) - {schema.PARAM_PRE, schema.GRAD, schema.PARAM_POST}
    return any((step.scope(name).present & ~previous.scope(name).present).any() for name in names)


@dataclass
class OptimizerStateReset(Rule):
    id = "optimizer_state_reset"
    least_steps = 2
    order = 660
    advice = "Save and load the optimizer's state with the weights, and make the optimizer only once."
    needs = ("state",)
    explains = SPIKES | {"state_inconsistent", "update_too_large", "changed_outside_step"}
    explains_for = 50

    def skim(self, block: StepBlock) -> bool:
        """Return True if neither the update count nor any tensor's state in the block looks freshly initialised."""
        if any(row.optimizer_steps is not None and row.optimizer_steps <= 1 for row in block.rows):
            return False
        v, new, old = _block_second_moment_terms(block)
        fresh = (np.abs(v - new) < 0.02 * new) & (old > 0.1 * new)
        for name in {*_MOMENTUM_SCOPES} & {*block.previous.scope_names}:
            fresh |= block.learning & (block.scope(name).checksum == block.grad.checksum)
        return not fresh.any()

    def check(self, step: StepView) -> Finding | None:
        """Report optimizer state that has started afresh in the middle of training, or at a resume."""
        row, previous = step.row, step.previous
        resumed = previous is None
        stateful = any(name not in (schema.PARAM_PRE, schema.GRAD, schema.PARAM_POST) for name in step.scope_names)
        count_restarted = row.optimizer_steps is not None and row.optimizer_steps <= 1 and stateful
        if previous is None:
            self._was_fresh = False
            if not row.resumed:
                self._was_fresh = self._is_fresh(step)
                return None
        else:
            moved = row.checksum_pre is None or row.checksum_pre != row.checksum_post  # else it had no gradient
            count_restarted &= moved and row.optimizer_steps == 1 and (previous.row.optimizer_steps or 0) >= 1
            # a head that trains for the first time starts its own count
            count_restarted = count_restarted and not _has_new_state(step, previous)
            count = row.optimizer_steps or 0  # after a gap, a restarted count may include unrecorded steps
            count_restarted |= (
                stateful and 0 < count <= step.unrecorded + 1 and count < (previous.row.optimizer_steps or 0) and moved
            )
        fresh = self._is_fresh(step)
        state_emptied, self._was_fresh = fresh and not self._was_fresh, fresh
        if not count_restarted and not state_emptied:
            return None
        evidence = (
            f"its count of updates is {row.optimizer_steps}"
            if count_restarted
            else "it holds only this step's gradient"
        )
        when = (
            "the run resumed with trained weights, but the optimizer's state starts afresh"
            if resumed
            else "the optimizer's state has started afresh"
        )
        when += f" since step {previous.row.step}" if previous and step.unrecorded else ""
        before = previous.row.optimizer_steps if previous else None
        severity = "info" if previous is not None and has_restarted_adapters(step, previous) else None
        figures = {"optimizer_steps": row.optimizer_steps, "optimizer_steps_before": before}
        return self.finding(step, f"{when}: {evidence}", None, None, severity, **figures)

    def _is_fresh(self, step: StepView) -> bool:
        """Return whether most of the optimizer's state is what a single step from empty state would leave."""
        v, new, old = _second_moment_terms(step)
        comparable: Flags = new > 1e-35
        if comparable.any():
            fresh = np.abs(v - new) < 0.02 * new
            if step.previous is not None:  # a gradient far above the old v would hide the old v too
                fresh &= old > 0.1 * new
        else:
            momentum = next((step.scope(name) for name in _MOMENTUM_SCOPES if name in step.scope_names), None)
            if momentum is None:
                return False
            comparable, fresh = step.learning & momentum.present, momentum.checksum == step.grad.checksum
        return bool(comparable.any() and fresh[comparable].mean() > 0.6)


@dataclass
class StateInconsistent(Rule):
    id = "state_inconsistent"
    least_steps = 2
    order = 770
    severity = "error"
    advice = (
        "Suspect the optimizer's kernel, the memory, or code that edits "
        "its state. Try it unfused, or on another device."
    )
    needs = ("adam",)
    explains = SYMPTOMS

    tolerance: float = 0.05

    def skim(self, block: StepBlock) -> bool:
        """Return True if Adam's v is consistent with the gradients throughout the block, and update the streaks."""
        state, (v, new, old) = block.scope(schema.EXP_AVG_SQ), _block_second_moment_terms(block)
        precise, error = (block.tensors.precision < 1e-4) & (new > 1e-35), np.abs(v / (new + old) - 1)
        holds, least = precise & (error < 1e-4), (1 - block.by_group("group_beta2s")) * block.grad.largest**2
        may_be_trusted = holds.any(axis=0) | (self.memory(block, "streaks", 0) > 0)
        is_amiss = (state.max < 0.25 * least) | (may_be_trusted & (error > self.tolerance))
        if (precise & is_amiss).any() or ((state.min < 0) & ~np.isnan(block.by_group("group_beta2s"))).any():
            return False
        self.skim_streaks(block, holds)
        return True

    def check(self, step: StepView) -> Finding | None:
        """Report an Adam second moment that is negative, too small for the gradient, or breaks the update formula."""
        state, grad = step.scope(schema.EXP_AVG_SQ), step.grad
        v, new, old = _second_moment_terms(step)
        precise = (step.tensors.precision < 1e-4) & (new > 1e-35)
        # Variants of Adam keep other things in v, so a tensor is tested against the formula only once it has followed
        # it.
        error = np.abs(v / (new + old) - 1)
        trusted = self.memory(step, "streaks", 0) >= 3
        self.streaks(step, precise & (error < 1e-4))
        broken = trusted & precise & (error > self.tolerance)
        if step.previous is not None and (step.row.optimizer_steps or 0) <= (step.previous.row.optimizer_steps or -1):
            broken[:] = False  # an earlier state has been loaded
        decays = step.by_group(step.row.group_weight_decays)  # Adam may add that much of the weight to the gradient
        least = np.maximum(grad.largest - np.where(decays == 0, 0, decays * step.pre.largest), 0) ** 2
        least *= 1 - step.by_group(step.row.group_beta2s)
        low = precise & (state.max < 0.25 * least) & (step.row.optimizer_class or "").startswith(_STOCK_ADAM_PREFIXES)
        negative = (state.min < 0) & ~np.isnan(step.by_group(step.row.group_beta2s))
        for wrong, got, wanted, template in (
            (negative, state.min, 0 * v, "a mean of squares, holds {:.3g}"),
            (low, state.max, least, "is at most {:.3g}, but this gradient alone adds {:.3g}"),
            (broken, v, new + old, "has a mean of {:.3g}, but Adam's arithmetic gives {:.3g}"),
        ):
            if wrong.any():
                place = first(wrong)
                message = (
                    f"its v{',' * (wrong is negative)} {template.format(got[place], wanted[place])}{and_others(wrong)}"
                )
                return self.finding(step, message, place, schema.EXP_AVG_SQ, found=got[place], expected=wanted[place])
        return None
