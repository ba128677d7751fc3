"""Rules on training that diverges, stays at chance or has stopped, judged by the loss and learning rate over time."""

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from trainprobe.core import schema
from trainprobe.core.schema.data import BINARY, CROSS_ENTROPY, MSE, REGRESSION, LossRow
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.builtin.passes import LossRule, PassRule, large_update_suffix, sums_over_batch
from trainprobe.rules.rule import SYMPTOMS, Rule, highest
from trainprobe.rules.view import StepView

_HIGH_LR_SYMPTOMS = SYMPTOMS | {"dead_units", "activation_growth", "attention_logit_growth"}
# The gradient's scale cancels out in these optimizers.
_ADAPTIVE_OPTIMIZERS = ("adam", "rmsprop", "adagrad", "lion", "lamb", "adafactor", "muon")


def _is_far_off(step: StepView, loss: LossRow) -> bool:
    """Return whether the loss is over ten times chance or, if that is unknown, an update is over 10% of its weight.

    A rise alone proves nothing: a trained model's loss on a small batch may grow a thousandfold and still be tiny.
    """
    if loss.per_label is not None and loss.chance:
        return loss.per_label > 10 * loss.chance
    return bool((step.signal_values[schema.UPDATE_RATIO] > 0.1).any())


class _DivergenceRule(Rule):
    """A base for rules that all detect a diverging loss, and each name a different cause."""

    needs = ("losses",)
    explains = _HIGH_LR_SYMPTOMS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_loss, self._second_last_loss, self._last_loss = 0.0, math.inf, math.inf

    def divergence(self, step: StepView) -> str | None:
        """Record the step's loss, and return a description if it is exploding or stays far above chance."""
        loss = step.losses[-1] if step.losses else None
        if loss is None or loss.value is None or not loss.value > 0:
            return None
        value, before, last = loss.value, self._second_last_loss, self._last_loss
        self._second_last_loss, self._last_loss, self._first_loss = last, value, self._first_loss or value
        if value <= self._first_loss:
            self._streak_counts.clear()
            return None
        # One hard batch makes a spike. Steps that overshoot make each loss larger than the last.
        if (
            value > 3 * last > 9 * before
            and last > 3 * self._first_loss
            and value > 100 * self._first_loss
            and _is_far_off(step, loss)
            and (loss.kind is not None or value > 1)  # a policy gradient's loss starts at 0
        ):
            return f"the loss diverges: {before:.3g}, {last:.3g}, {value:.3g} in the last three steps"
        is_plain = loss.per_label is not None and bool(loss.chance) and bool(loss.last_ops) and (loss.weight or 0) > 0
        far, above = (100, 10) if loss.kind == MSE else (3, 1.5)
        is_lost = is_plain and (loss.per_label or 0) > far * (loss.chance or 0) and value > above * self._first_loss
        if self.streak(is_lost and not step.run.has_several_optimizers) < 10:
            return None
        return f"the loss has risen from {self._first_loss:.3g} to {value:.3g}, far above chance, and stays there"


@dataclass
class TargetScale(_DivergenceRule):
    id = "target_scale"
    least_steps = 100
    order = 780
    advice = "Standardise the targets, and undo that on the predictions."

    largest: float = 100.0
    steps: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self._values: list[float] = []

    def check(self, step: StepView) -> Finding | None:
        """Report regression targets far above unit scale, if the loss diverges or hardly falls."""
        loss = step.losses[-1] if step.losses else None
        if loss is None or loss.kind not in REGRESSION or loss.label_max is None or loss.label_min is None:
            return None
        if (size := max(loss.label_max, -loss.label_min)) < self.largest:
            return None
        symptom, values, fifth = self.divergence(step), self._values, max(self.steps // 5, 1)
        if len(values) < self.steps:
            values.append(loss.value or 0.0)
            if len(values) == self.steps and sum(values[-fifth:]) > 0.9 * sum(values[:fifth]):
                symptom = (
                    symptom or f"the loss has hardly moved from {self._first_loss:.3g} in {step.steps(self.steps)}"
                )
        if symptom is None:
            return None
        return self.finding(
            step, f"the targets reach {size:.3g}, far above unit scale, and {symptom}", None, "loss", size=size
        )


@dataclass
class SummedLoss(_DivergenceRule):
    id = "summed_loss"
    least_steps = 10
    order = 790
    advice = "Take the mean over the batch, or divide the learning rate by the batch size."

    def check(self, step: StepView) -> Finding | None:
        """Report a diverging loss that is a sum over the batch, under an optimizer that is not adaptive."""
        if not step.losses or not sums_over_batch(loss := step.losses[-1]):
            return None
        symptom, optimizer = self.divergence(step), (step.row.optimizer_class or "").lower()
        if symptom is None or any(name in optimizer for name in _ADAPTIVE_OPTIMIZERS):
            return None
        count = f"its {loss.counted:,} labels" if loss.counted else "the batch"
        message = f"the loss is a sum over {count}, not a mean, which makes each step that much longer; {symptom}"
        return self.finding(step, message, None, "loss", labels=loss.counted, lr=step.row.lr)


@dataclass
class LrTooHigh(_DivergenceRule):
    id = "lr_too_high"
    least_steps = 10
    order = 820
    advice = "Lower the learning rate, tenfold to begin with, or warm it up."

    silent: float = 0.85
    steps: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count = 0

    def check(self, step: StepView) -> Finding | None:
        """Report too high a learning rate, if the loss diverges or large updates killed most of a layer's units."""
        rate = "the learning rate" if step.row.lr is None else f"a learning rate of {step.row.lr:.3g}"
        if (symptom := self.divergence(step)) is not None:
            return self.finding(
                step, f"{rate} is too high: {symptom}{large_update_suffix(step)}", None, "loss", lr=step.row.lr
            )
        self._count += 1
        if (self._count > 4 * self.steps and self._count % 10) or not step.losses:
            return None
        # A dead unit leaves an exact zero in the gradient of its bias.
        grad, tensors = step.grad, step.tensors
        dead_share, first_dead_share = grad.zeros / grad.numel, self.memory(step, "first", np.nan)
        np.copyto(first_dead_share, dead_share, where=np.isnan(first_dead_share))
        had_large_update = self.memory(step, "pushed", False)
        had_large_update |= tensors.matrix & (step.signal_values[schema.UPDATE_RATIO] > 0.25) & (step.pre.zeros == 0)
        mostly_dead = (
            (dead_share >= self.silent)
            & (first_dead_share < 0.6)
            & ~tensors.matrix
            & (grad.numel >= 16)
            & (step.lr > 0)
        )
        flagged = self.streaks(step, mostly_dead & (self._last_loss > 0.5 * self._first_loss), "silent") >= self.steps
        if not flagged.any() or not had_large_update.any():
            return None
        place = highest(dead_share, flagged)
        message = (
            f"{rate} is too high: after large updates, {dead_share[place]:.0%} of this layer's units are dead, "
            f"up from {first_dead_share[place]:.0%}"
        )
        return self.finding(step, message, place, schema.GRAD, lr=step.row.lr, silent=dead_share[place])


@dataclass
class LossAtChance(LossRule):
    id = "loss_at_chance"
    order = 970
    advice = "Check that inputs and labels belong together, as after a shuffle. Then try to overfit one batch."
    needs = ("losses", "labels")
    least_steps = 100
    provisional = True

    steps: int = 100
    margin: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        self._window: deque[tuple[float, float]] = deque(maxlen=self.steps)  # each step's loss, and its chance level
        self._steps_seen, self._last_step, self._ratio = 0, -1, 1.0
        self._peak_lr, self._peak_at = 0.0, 0
        self._moved = 0.0  # the length of the weights' path, as a share of their norm

    def check_loss(self, step: StepView, loss: LossRow) -> Finding | None:
        """Report a loss that stays, with no downward trend, at the level of a guess that ignores the input."""
        if not loss.kept or step.step == self._last_step or (chance := _chance_level_loss(loss)) is None:
            return None
        self._window.append((loss.per_label or 0.0, chance))
        self._steps_seen, self._last_step = self._steps_seen + 1, step.step
        if (step.row.lr or 0) > self._peak_lr:
            self._peak_lr, self._peak_at = step.row.lr or 0, self._steps_seen
        if self._steps_seen % 10 == 0:
            self._moved += 10 * np.fmax.reduce(
                step.signal_values[schema.UPDATE_RATIO][step.tensors.matrix], initial=0.0
            )
        if self._steps_seen < self.steps or self._steps_seen % 20:
            return None
        values, chances = np.array(self._window).T
        self._ratio, level = values.mean() / chances.mean(), chances.mean()
        if self._ratio < 1 - 3 * self.margin:
            self.is_done = True  # it has learnt, and a later collapse has rules of its own
        is_warming_up = self._steps_seen - self._peak_at < self.steps // 2
        if not 1 - self.margin < self._ratio < 1.25 or is_warming_up or step.run.has_several_optimizers:
            return None
        is_stuck = 0 < self._moved < 2e-5 * self._steps_seen
        # the weights have not moved enough to tell
        if not is_stuck and self._moved < 0.15 and self._steps_seen < 10 * self.steps:
            return None
        # Slow learning shows as a trend long before it shows as a level.
        gaps = (values - chances)[self.steps // 4 :]
        early, late = np.array_split(gaps, 2)
        error = math.sqrt(early.var() / len(early) + late.var() / len(late))
        if (
            early.mean() - late.mean() > 1.5 * error
            or late.mean() < -2 * error - 0.01 * level
            or error > self.margin * level
        ):
            return None
        message = (
            f"the loss stays at chance: {values.mean():.3g} over {step.steps(self.steps)}, "
            f"where a guess that ignores the input gets {level:.3g}"
        )
        finding = self.loss_finding(step, message, loss=values.mean(), chance=level)
        if not is_stuck:
            return finding
        message += (
            f"; the weights have moved by {self._moved:.2g} of their norm, at a learning rate of {step.row.lr or 0:.2g}"
        )
        return replace(finding, message=message, advice="Raise the learning rate.")

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once the loss has fallen clearly below chance."""
        return "the loss has fallen below chance" if self.is_done else None


def _chance_level_loss(loss: LossRow) -> float | None:
    """Return the loss per label of the best guess that ignores the input, or None if it cannot be estimated.

    A batch's own entropy and variance are biased low, the more so the smaller it is, and are corrected for that.
    """
    count = loss.counted or 0
    if loss.per_label is None or not math.isfinite(loss.per_label) or not loss.chance or not loss.last_ops or not count:
        return None
    if loss.kind == MSE:
        return loss.chance * count / (count - 1) if count >= 8 else None
    if loss.kind not in (CROSS_ENTROPY, *BINARY) or loss.entropy is None or loss.distinct is None:
        return None
    if count < 3 * (loss.classes or 2):
        return loss.chance
    return loss.entropy + (loss.distinct - 1) / (2 * count) if loss.distinct > 1 else None


@dataclass
class LrCollapse(Rule):
    id = "lr_collapse"
    order = 720
    advice = "Check that a schedule in epochs is not stepped after each batch, and that a decay is not applied twice."
    needs = ("lr",)
    least_steps = 20
    explains = SYMPTOMS

    share: float = 0.001
    within: int = 150
    steps: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self._peak, self._peak_at, self._fell_at = 0.0, 0, 0
        self._first_loss: float | None = None
        self._rate, self._falling_steps = 0.0, 0  # the last rate, and for how many steps in a row it has fallen

    def check(self, step: StepView) -> Finding | None:
        """Report a learning rate that has decayed to almost nothing too early, before the loss has converged."""
        row = step.row
        rate = max(filter(None, row.group_lrs), default=0.0)
        if rate > self._peak:
            self._peak, self._peak_at = rate, row.step
        loss = step.losses[-1].value if step.losses else None
        self._first_loss = self._first_loss or loss
        self._rate, self._falling_steps = rate, (self._falling_steps + 1) * (0 < rate < self._rate)
        # An intended decay ends the run, or comes once the loss has fallen.
        has_converged = loss is not None and 0 <= loss < 0.2 * (self._first_loss or 0)
        if not has_converged and self._has_decayed_in_one_epoch(step):
            message = (
                f"the learning rate has fallen from {self._peak:.3g} to {rate:.3g} in the first epoch, and falls on"
            )
            return self.finding(step, message, lr=rate, peak=self._peak, steps=self._falling_steps)
        if not (count := self.streak(0 < rate < self.share * self._peak)):
            return None
        self._fell_at = row.step if count == 1 else self._fell_at
        fall, length = self._fell_at - self._peak_at, step.batches[-1].loader_length if step.batches else None
        if (
            fall > max(self.within, 2 * (length or 0))
            or row.step - self._fell_at < max(self.steps, fall)
            or has_converged
        ):
            return None
        message = (
            f"the learning rate collapsed from {self._peak:.3g} to {self.share:g} of that within {fall} steps, "
            f"and is now {rate:.3g}"
        )
        return self.finding(step, message, lr=rate, peak=self._peak, steps=fall)

    def _has_decayed_in_one_epoch(self, step: StepView) -> bool:
        """Return whether a learning rate that falls at each step is almost gone early in the second epoch."""
        if self._falling_steps < self.steps or self._rate > 0.02 * self._peak:
            return False
        batch = next((call.first for call in step.calls if call.trains), None)
        if batch is None or batch.epoch != 1 or batch.position is None:
            return False
        return 0.1 <= batch.position / (batch.loader_length or math.inf) <= 0.25


@dataclass
class NoUpdate(PassRule):
    id = "no_update"
    order = 540
    severity = "error"
    advice = "Call optimizer.step(). With accumulation, check that its condition can be met within an epoch."
    needs = ("losses",)
    provisional = True

    passes: int = 2048
    passes_at_the_end: int = 20
    _reported_at = -1

    def check(self, step: StepView) -> Finding | None:
        """Report that many backward passes have run, and the optimizer has never stepped."""
        count = max((loss.micro_step + 1 for loss in step.losses if loss.kept is None), default=0)
        least = self.passes_at_the_end if step.batch.is_last else self.passes
        if count < (least := max(least, 2 * (self.accumulation_steps or 0))):
            self.is_done = not step.batch.unfinished and self._reported_at != step.step
            return None
        self._reported_at = step.step
        message = f"{least:,} backward passes or more have run, and the optimizer has never stepped"
        return self.finding(step, message)

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once the optimizer has stepped."""
        return "it has stepped since" if self.is_done else None


@dataclass
class AllFrozen(Rule):
    id = "all_frozen"
    order = 550
    severity = "error"
    advice = "Set requires_grad on the parameters that are to be trained, and give the optimizer those."
    needs = ("grad",)
    least_steps = 2
    explains = SYMPTOMS | {"not_in_optimizer", "grads_discarded", "grads_not_cleared", "accumulation_mismatch"}
    provisional = True

    def check(self, step: StepView) -> Finding | None:
        """Report an optimizer that holds only frozen parameters."""
        tensors = step.tensors
        if (
            not self.streak(tensors.holds_only_frozen and not step.learning.any()) >= 2
            or step.run.has_several_optimizers
        ):
            return None
        count = int(tensors.held.sum())
        message = f"all {count} parameters that the optimizer holds are frozen, so its steps change nothing"
        return self.finding(step, message, int(tensors.held.argmax()), tensors=count)

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once the optimizer holds a trainable parameter."""
        return None if step.tensors.holds_only_frozen else "some have been unfrozen"
