"""Rules on weight updates that are too large, are rounded away, or never happen."""

import re
from dataclasses import dataclass

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.builtin.passes import large_update_suffix
from trainprobe.rules.rule import SYMPTOMS, Rule, and_others, first, highest
from trainprobe.rules.view import StepView

_PLAIN_SCOPES = {schema.PARAM_PRE, schema.GRAD, schema.PARAM_POST, schema.EXP_AVG, schema.EXP_AVG_SQ}


def _intended_rms(step: StepView) -> Floats:
    """Return each update's RMS before rounding: Adam's where that is known, and otherwise plain gradient descent's."""
    adam = step.signal_values[schema.ADAM_UPDATE_RMS]
    size: Floats = np.where(adam > 0, adam, step.grad.rms)
    return step.lr * size


def _has_full_precision_state(step: StepView) -> Flags:
    """Return a mask of the weights whose optimizer state keeps what rounding drops: a master copy or Kahan's term."""
    is_covered = np.zeros(len(step.tensors), bool)
    for name in set(step.scope_names) - _PLAIN_SCOPES:
        state, weight = step.scope(name), step.post
        if re.search("master|kahan|compensation", name):
            is_covered |= state.present
        elif step.previous is not None:
            alike = (state.numel == weight.numel) & (np.abs(state.norm - weight.norm) < 1e-3 * weight.norm)
            moves = state.checksum != step.previous.scope(name).checksum
            is_covered |= alike & moves & (state.checksum != weight.checksum)
    return is_covered


@dataclass
class UpdateTooLarge(Rule):
    id = "update_too_large"
    order = 810
    advice = "Lower the learning rate, warm it up, or clip; check that the loss is a mean and not a sum."
    needs = ("param", "grad")
    least_steps = 10
    explains = SYMPTOMS | {"dead_units", "activation_growth", "attention_logit_growth"}

    ratio: float = 0.5
    steps: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._norm_before = self._growth = 0.0
        self._loss_before: float | None = None
        self._steps_above = 0

    def skim(self, block: StepBlock) -> bool:
        """Return True if the block has no new tensor or large update, and no streak of large updates is under way."""
        size = self.memory(block, "size", np.nan)
        is_new = np.isnan(size) & block.pre.present
        return not (
            is_new.any() or self.memory(block, "streaks", 0).any() or self._relative_updates(block, size)[1].any()
        )

    def _relative_updates(self, step: StepView | StepBlock, size: Floats) -> tuple[Floats, Flags]:
        """Return each update's RMS relative to the weight's initial `size`, and a mask of the large matrix updates."""
        ratio = step.signal_values[schema.UPDATE_NORM] / np.sqrt(step.pre.numel) / size
        is_gentle = step.signal_values[schema.UPDATE_RATIO] < 0.03
        return ratio, step.tensors.held & step.tensors.matrix & (ratio > self.ratio) & ~is_gentle

    def check(self, step: StepView) -> Finding | None:
        """Report updates that stay large relative to the initial weights, while the loss or the gradient norm grows."""
        # Updates are compared with the weights' first size, since too high a rate soon inflates the weights to match.
        # Layers that start at or near zero are taken to have the size of an ordinary initialisation.
        size = self.memory(step, "size", np.nan)
        np.copyto(size, np.maximum(step.pre.rms, 0.5 / np.sqrt(step.tensors.fan_in)), where=np.isnan(size))
        ratio, large = self._relative_updates(step, size)
        was_large = self.memory(step, "streaks", 0) > 0
        streaks, far_streaks = self.streaks(step, large), self.streaks(step, large & (ratio > 4 * self.ratio), "far")
        norm = step.raw_grad_norm or 0.0
        loss = step.previous.row.loss if step.previous else None
        if not was_large.any():
            self._norm_before, self._growth, self._loss_before = norm, 0.0, None
        elif self._norm_before:
            self._growth = max(self._growth, norm / self._norm_before)
            self._loss_before = loss if self._loss_before is None else self._loss_before
        # Large steps under a falling loss and gradient are a model on its way to a far target.
        above = loss is not None and self._loss_before is not None and loss > 1.2 * self._loss_before > 0
        self._steps_above = (self._steps_above + 1) * above
        loss_has_risen = self._steps_above >= 3  # one batch's loss may be high by chance
        flagged = (streaks >= self.steps) & (loss_has_risen or self._growth > 2)
        flagged |= (far_streaks >= 3) & (self._growth > 3) | (streaks >= 2) & (self._growth > 10)
        if not flagged.any():
            return None
        place = highest(ratio, flagged)
        message = (
            f"its update has been too large for {step.steps(streaks[place])}, now "
            f"{ratio[place]:.2g} times the weights' first size{and_others(flagged)}"
        )
        message += f"; the learning rate is {step.lr[place]:.3g}" * bool(step.lr[place] > 0)
        message += large_update_suffix(step)
        figures = {
            "ratio_to_first": ratio[place],
            "update_ratio": step.signal_values[schema.UPDATE_RATIO, place],
            "lr": step.lr[place],
        }
        return self.finding(step, message, place, schema.PARAM_POST, None, **figures)


@dataclass
class UpdateLostToRounding(Rule):
    id = "update_lost_to_rounding"
    order = 910
    advice = "Keep fp32 master weights (train under autocast), or use stochastic rounding or Kahan summation."
    needs = ("param", "grad")
    least_steps = 10
    explains = frozenset({"not_updating"})

    share: float = 0.85
    steps: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._peak_lr = self._peak_norm = 0.0

    def skim(self, block: StepBlock) -> bool:
        """Return True if the optimizer holds no 16-bit matrix."""
        return not (block.tensors.held & block.tensors.matrix & (block.tensors.precision > 1e-4)).any()

    def check(self, step: StepView) -> Finding | None:
        """Report 16-bit weights that lose most of their updates to rounding."""
        candidates = step.learning & step.tensors.matrix & (step.tensors.precision > 1e-4) & (step.lr > 0)
        if candidates.any():
            candidates &= ~_has_full_precision_state(step)
        if not candidates.any():
            self.streak(False)
            return None
        grad, lr, norm = step.grad, float(step.lr[candidates].max()), step.row.grad_norm or 0.0
        # Small updates are meant in a warm-up, at the end of a decay, and once gradients have died down.
        is_full_speed = 0.5 * self._peak_lr <= lr <= self._peak_lr and norm >= 0.2 * self._peak_norm
        self._peak_lr, self._peak_norm = max(self._peak_lr, lr), self._peak_norm or norm
        nonzero_grads = grad.numel - grad.zeros
        lost = np.clip(step.signal_values[schema.UNMOVED] * grad.numel - grad.zeros, 0, None)
        share = lost[candidates].sum() / nonzero_grads[candidates].sum()
        # Stochastic rounding also leaves most bits alone, but on the whole moves as far as it should.
        actual, intended = step.signal_values[schema.UPDATE_NORM], _intended_rms(step) * np.sqrt(grad.numel)
        falls_short = (
            np.isnan(step.signal_values[schema.ADAM_UPDATE_RMS][candidates]).all()
            or actual[candidates].sum() < intended[candidates].sum()
        )
        if self.streak(bool(is_full_speed and falls_short and share > self.share)) < self.steps:
            return None
        place = highest(lost, candidates)
        tensor_share, dtype = lost[place] / nonzero_grads[place], step.tensors.rows[place].dtype
        message = (
            f"{tensor_share:.0%} of its updates are lost to {dtype} rounding, "
            f"and {share:.0%} of those of all such weights"
        )
        return self.finding(
            step, message, place, schema.PARAM_POST, share=tensor_share, overall_share=share, lr=step.lr[place]
        )


@dataclass
class NotUpdating(Rule):
    id = "not_updating"
    order = 730
    severity = "error"
    advice = "The optimizer does not write to this tensor: look for a copy in its place, or try another implementation."
    needs = ("param", "grad", "lr")
    least_steps = 2
    explains = SYMPTOMS | {"state_inconsistent", "optimizer_state_reset"}

    steps: int = 2

    def skim(self, block: StepBlock) -> bool:
        """Return True if every learning weight, and its first moment, changes in each step of the block."""
        exp_avg = block.scope(schema.EXP_AVG)
        unchanged = block.pre.present & (block.pre.checksum == block.post.checksum)
        stuck = exp_avg.present & (~exp_avg.nonzero | (exp_avg.checksum == block.earlier(schema.EXP_AVG).checksum))
        return not (block.learning & (unchanged | stuck) & (block.by_group("group_lrs") > 0)).any()

    def check(self, step: StepView) -> Finding | None:
        """Report a weight, or its first moment, that does not change despite a gradient and a learning rate."""
        active, exp_avg = step.learning & (step.lr > 0), step.scope(schema.EXP_AVG)
        unchanged = active & step.pre.present & (step.pre.checksum == step.post.checksum) & ~step.moved_unseen
        if unchanged.any():  # an update below the weights' precision is another matter
            unchanged &= _intended_rms(step) > 4 * step.tensors.precision * step.pre.largest + 1e-30
        stuck = ~exp_avg.nonzero & (step.grad.largest > 1e-4 * step.tensors.precision)
        if step.previous is not None:
            new_gradient = np.abs(step.grad.norm - step.previous.grad.norm) > 0.01 * exp_avg.norm
            stuck |= (exp_avg.checksum == step.previous.scope(schema.EXP_AVG).checksum) & new_gradient
        stuck &= active & exp_avg.present & (step.tensors.precision < 1e-4)
        weight_streaks, state_streaks = self.streaks(step, unchanged), self.streaks(step, stuck, "state")
        # Some optimizers only gather statistics in their first steps, or between their updates.
        is_stock_optimizer = (step.row.optimizer_class or "").startswith(("torch.", "mindspore."))
        patience = np.where(exp_avg.present & ~stuck & (not is_stock_optimizer), 4 * self.steps, self.steps)
        for flagged, scope, subject in (
            (weight_streaks >= patience, schema.PARAM_POST, "it"),
            (state_streaks >= self.steps, schema.EXP_AVG, "its exp_avg"),
        ):
            if flagged.any():
                place = first(flagged)
                norm, lr = step.grad.norm[place], step.lr[place]
                message = (
                    f"{subject} keeps its bits, with a gradient of norm {norm:.3g} "
                    f"and a learning rate of {lr:.3g}{and_others(flagged)}"
                )
                return self.finding(step, message, place, scope, grad_norm=norm, lr=lr, tensors=flagged.sum())
        return None


@dataclass
class LrZero(Rule):
    id = "lr_zero"
    order = 710
    advice = "Check that the scheduler is stepped, and that its length is in the unit that it is stepped in."
    needs = ("lr", "between")
    least_steps = 20
    explains = SYMPTOMS

    steps: int = 20

    def check(self, step: StepView) -> Finding | None:
        """Report a learning rate that has been 0 for `steps` steps, in all parameter groups or (as `info`) in one."""
        zero = [rate == 0 for rate in step.row.group_lrs]
        if any(zero) and step.unrecorded:  # a cyclic schedule may be at 0 in just the recorded steps
            zero = [flag and not step.moved_unseen[step.tensors.group == i].any() for i, flag in enumerate(zero)]
        all_zero_steps, any_zero_steps = self.streak(bool(zero) and all(zero)), self.streak(any(zero), "some")
        if all_zero_steps >= self.steps:
            return self.finding(
                step, f"the learning rate has been 0 for {step.steps(all_zero_steps)}", steps=all_zero_steps
            )
        if any_zero_steps != self.steps or all_zero_steps:
            return None
        group = zero.index(True)  # a common way to freeze a layer
        members = step.tensors.group == group
        message = f"the learning rate of group {group} has been 0 for {step.steps(any_zero_steps)}"
        return self.finding(
            step, message, first(members) if members.any() else None, None, "info", steps=any_zero_steps, group=group
        )
