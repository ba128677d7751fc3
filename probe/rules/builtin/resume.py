"""Rules on a resumed run that does not continue where the run folder's earlier attempt left off."""

import math
import statistics
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.earlier import EarlierRun
from trainprobe.core.monitors.rotation import LONGEST_PERIOD
from trainprobe.core.schema.data import TRAINING, BatchRow
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.calls import ModelCall, Moments, model_calls
from trainprobe.rules.rule import SPIKES, Rule
from trainprobe.rules.view import StepView

_RECENT_STEPS = 50  # how many steps around a resume are compared, or blamed on it


class _ResumeRule(Rule):
    """A base for rules that compare the first steps of an attempt with the earlier attempts."""

    first_step = -1

    def check(self, step: StepView) -> Finding | None:
        """Run `check_resume` if this attempt resumes an earlier one, or `check_restart` once if it begins anew."""
        if self.first_step < 0:
            self.first_step = step.step
            if step.run.earlier is None or not step.row.resumed:
                self.is_done = True
                return None if step.run.earlier is None else self.check_restart(step, step.run.earlier)
        return None if step.run.earlier is None else self.check_resume(step, step.run.earlier)

    def check_resume(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Check a step of a resumed attempt against the earlier ones. This is called at each step until `is_done`."""
        raise NotImplementedError

    def check_restart(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Check the first step of a later attempt that begins anew rather than resuming."""
        return None


@dataclass
class WeightsDifferAtResume(_ResumeRule):
    id = "weights_differ_at_resume"
    order = 630
    severity = "error"
    advice = "Load the weights that were being trained, from the same checkpoint as the optimizer, with strict=True."
    needs = ("resume", "param")
    explains = SPIKES | {"preprocessing_changed"}
    explains_for = _RECENT_STEPS

    def check_resume(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Report weights at the resume that differ from those that the earlier attempt's previous step left."""
        self.is_done, number = True, step.step
        rows = earlier.steps(step.optimizer, number - 2, number)
        last, same_step = rows.get(number - 1), rows.get(number)
        if last is None or step.row.checksum_pre in (last.checksum_post, same_step and same_step.checksum_pre):
            return None
        if number - 2 in rows and rows[number - 2].checksum_post != last.checksum_pre:
            return None  # the program edits its weights between steps
        comparable, differs, norm_change = self._compare_weights(step, earlier, number - 1)
        if not differs.any():
            return None
        place, share = (
            int(np.where(differs, norm_change, -1).argmax()),
            f"{differs.sum()} of {comparable.sum()} weights",
        )
        if norm_change[place] < 2.0**-8 and _look_rounded_to_16_bits(step, differs):
            message = f"{share} have been rounded to 16 bits since step {number - 1}"
            return replace(self.finding(step, message, place, schema.PARAM_PRE, "info"), advice="Save them in fp32.")
        message = f"the run resumes with other weights than step {number - 1} left: {share} differ, and this one most"
        return self.finding(
            step, message, place, schema.PARAM_PRE, tensors=differs.sum(), norm_change=norm_change[place]
        )

    def check_restart(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Report an attempt that starts at step 0 with other weights than the last one left, as after a failed load."""
        if step.step or (number := earlier.last_step(step.optimizer) or 0) < 10:
            return None
        comparable, differs, _ = self._compare_weights(step, earlier, number)
        same = comparable & ~differs & step.learning & step.pre.nonzero & (step.pre.min != step.pre.max)
        if not differs.any():
            return None
        if _has_loaded_momentum(step):
            message = (
                f"the optimizer's state has been loaded, but {differs.sum()} weights are not as step {number} left them"
            )
            return self.finding(step, message, int(differs.argmax()), schema.PARAM_PRE, tensors=differs.sum())
        if same.any():
            message = (
                f"{same.sum()} weights are as step {number} left them, but {differs.sum()} are not, and this is one"
            )
            return self.finding(
                step, message, int(differs.argmax()), schema.PARAM_PRE, "warning", tensors=differs.sum()
            )
        message = f"this attempt starts from other weights than step {number} of the last one left"
        advice = "If it was meant to resume, the checkpoint has not been loaded."
        return replace(self.finding(step, message, None, schema.PARAM_PRE, "info"), advice=advice)

    def _compare_weights(self, step: StepView, earlier: EarlierRun, number: int) -> tuple[Any, Any, Any]:
        """Compare the current weights with those after step `number` of the earlier attempt.

        Return three per-tensor arrays: whether both have the weight, whether it differs, and its relative change in
        norm.
        """
        pre, count = step.pre, len(step.tensors)
        comparable, differs, norm_change = np.zeros(count, bool), np.zeros(count, bool), np.zeros(count)
        # A frozen weight has its row in only some of the steps.
        first = number if step.tensors.trainable.all() else number - LONGEST_PERIOD
        for row in chain.from_iterable(earlier.rows("stats", step.optimizer, first, number).values()):
            place = step.tensors.place_of(row.vpp_stage, row.name) if row.scope == schema.PARAM_POST else None
            if (
                place is not None
                and (row.step == number or not step.tensors.trainable[place])
                and row.numel == pre.numel[place]
                and row.checksum is not None
                and row.norm is not None
            ):
                comparable[place], differs[place] = True, row.checksum != pre.checksum[place]
                norm_change[place] = abs(pre.norm[place] - row.norm) / (max(pre.norm[place], row.norm) or 1.0)
        return comparable, differs, np.nan_to_num(norm_change, nan=1.0)


def _has_loaded_momentum(step: StepView) -> bool:
    """Return whether SGD's momentum holds more than one step could give it, and so was loaded from a checkpoint.

    SGD counts no steps. After its first, its momentum is just the gradient plus the weight decay.
    """
    momentum, grad = step.scope("momentum_buffer"), step.grad
    if (
        not (step.row.optimizer_class or "").startswith("torch.optim.sgd.")
        or not (among := step.learning & momentum.present).any()
    ):
        return False
    slack = 1e-2 * grad.norm + np.nan_to_num(step.by_group(step.row.group_weight_decays)) * step.pre.norm
    return bool((np.abs(momentum.norm - grad.norm) > slack)[among].mean() >= 0.5)


def _look_rounded_to_16_bits(step: StepView, among: Any) -> bool:
    """Return whether the minima and maxima of the flagged weights have so few mantissa bits that they fit 16 bits."""
    fractions = np.frexp(np.concatenate([step.pre.min[among], step.pre.max[among]]))[0]
    return bool((fractions * 2**11 % 1 == 0).all())


@dataclass
class LrJumpAtResume(_ResumeRule):
    id = "lr_jump_at_resume"
    order = 640
    advice = "Save the scheduler's state with the checkpoint, and load it after the scheduler is made."
    needs = ("resume", "lr")
    explains = SPIKES
    explains_for = _RECENT_STEPS

    factor: float = 1.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rates: dict[int, float] | None = None
        self._last_rate, self._changes = 0.0, 0

    def check_resume(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Report a learning rate that jumps at the resume, as when the scheduler's state was not restored."""
        if self._rates is None:
            rows = earlier.steps(step.optimizer, self.first_step - 2000, self.first_step + 2000)
            rows |= earlier.steps(step.optimizer, 0, 2000) if self.first_step > 2000 else {}
            self._rates = {number: row.lr for number, row in sorted(rows.items()) if row.lr is not None}
            self._last_rate = self._rates.get(self.first_step - 1, math.nan)
        rate, last, rates = step.row.lr, self._last_rate, self._rates
        if rate == last:
            return None
        # A loaded optimizer has the right rate until the scheduler next steps.
        self._last_rate, self._changes = rate or 0.0, self._changes + 1
        self.is_done = self._changes > 1 or step.step > self.first_step
        if rate is None or math.isnan(last) or not self._are_apart(rate, rates.get(step.step, last)):
            return None
        past = [value for number, value in rates.items() if number < self.first_step]
        first_rates = list(dict.fromkeys(past))[:3]
        restarts = any(math.isclose(rate, value, rel_tol=1e-3) for value in first_rates)
        # A schedule may rise or fall at just this step. Warm restarts have done so before.
        has_cycled = any(
            abs(b - a) > 0.5 * abs(rate - last) and (b > a) == (rate > last) and b in first_rates and n > 3
            for n, (a, b) in enumerate(pairwise(past))
        )
        if step.step not in rates and (has_cycled or not (restarts or rate > 2 * last)):
            return None
        message = f"the learning rate jumps from {last:.3g} to {rate:.3g} at the resume"
        if not restarts:
            return self.finding(step, message, None, None, "info" if rate < last else None, lr=rate, before=last)
        return self.finding(step, f"{message}: the schedule has started over", lr=rate, before=last)

    def _are_apart(self, rate: float, other: float) -> bool:
        """Return whether one learning rate is more than `factor` times the other."""
        return max(rate, other) > self.factor * min(rate, other)


def _first_training_call(rows: list[BatchRow]) -> ModelCall | None:
    """Return the first training call of the model among these rows of `batches`, if any."""
    return next((call for call in model_calls(rows) if call.trains), None) if rows else None


@dataclass
class BatchesReplayed(_ResumeRule):
    id = "batches_replayed"
    order = 670
    advice = "Save the place in the data with the checkpoint, or seed the order with the epoch and skip what was done."
    needs = ("resume", "batches")

    steps: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._calls: list[ModelCall] = []

    def check_resume(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Report a resumed run whose first batches repeat ones that the earlier attempt had already trained on."""
        call, start = _first_training_call(list(step.batches)), self.first_step
        self._calls += [call] if call is not None else []
        self.is_done = step.step + 1 >= start + self.steps
        identities = [call.identity for call in self._calls]
        if not self.is_done or len(set(identities)) < self.steps or not all(call.varies for call in self._calls):
            return None
        earlier_calls = self._earlier_calls(earlier, step, start - 1000, start)
        last = earlier_calls.get(start - 1)
        for first in {0, start - 1 - ((last and last.first.position) or 0)}:  # of the run, and of the last epoch
            earlier_calls |= (
                self._earlier_calls(earlier, step, first - 1, first + self.steps) if first < start - 1000 else {}
            )
        earlier_identities = {number: call.identity for number, call in earlier_calls.items()}
        matching_steps = [
            n
            for n in earlier_identities
            if n < start and [earlier_identities.get(n + i) for i in range(self.steps)] == identities
        ]
        if not matching_steps or last is None or earlier_identities.get(start) == identities[0]:
            return None
        row = last.first
        # Without shuffling, each epoch is the same again.
        ends_epoch = row.position is not None and row.position + 1 == row.loader_length
        continues_in_order = any(
            earlier_identities.get(number - 1) == earlier_identities[start - 1] for number in matching_steps
        )
        if continues_in_order or (ends_epoch and not row.shuffled):
            return None
        message = (
            f"the run resumed at step {start}, but is given the batches of step {max(matching_steps)} and on again"
        )
        return self.finding(step, message, None, "batch", repeats_step=max(matching_steps))

    def _earlier_calls(self, earlier: EarlierRun, step: StepView, first: int, last: int) -> dict[int, ModelCall]:
        """Return the earlier attempts' first training call in each step from `first` to `last`, by step."""
        rows = earlier.rows("batches", step.optimizer, first, last)
        return {
            number: call for number, step_rows in rows.items() if (call := _first_training_call(step_rows)) is not None
        }


@dataclass
class PreprocessingChanged(_ResumeRule):
    id = "preprocessing_changed"
    order = 650
    advice = "Save what the preprocessing has fitted, such as means and vocabularies, and load it with the weights."
    needs = ("resume", "batches")
    explains = SPIKES
    explains_for = _RECENT_STEPS

    factor: float = 1.5
    steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rows: list[BatchRow] = []
        self._losses: list[float] = []

    def check_resume(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Report input statistics or a loss that jump at the resume, which suggests changed preprocessing."""
        self._rows += [row for row in step.batches if row.phase == TRAINING and "float" in row.dtype]
        self._losses += _unweighted_losses(step.losses) if step.batches else ()
        self.is_done = step.step + 1 >= self.first_step + self.steps
        if not self.is_done:
            return None
        span = step.optimizer, self.first_step - _RECENT_STEPS, self.first_step - 1
        before = [row for rows in earlier.rows("batches", *span).values() for row in rows if row.phase == TRAINING]
        for name, field in dict.fromkeys((row.name, row.field) for row in self._rows):
            new, old = (
                [row for row in rows if (row.name, row.field) == (name, field)] for rows in (self._rows, before)
            )
            current, usual = Moments(new), Moments(old)
            is_enough = usual.batches >= 5 and min(current.count, usual.count) >= 256
            batch_factor = (1 + self.factor) / 2
            if (
                is_enough
                and current.differs_from(usual, self.factor)
                and sum(current.differs_from(Moments([row]), batch_factor) for row in old) >= 0.95 * len(old)
            ):
                message = f"since the resume this input has {current}, and before it had {usual}"
                return replace(
                    self.finding(step, message, None, "batch", mean=current.mean, deviation=current.deviation),
                    name=field,
                )
        losses = [value for rows in earlier.rows("losses", *span).values() for value in _unweighted_losses(rows)]
        if len(losses) < 10 or not self._losses or min(losses) < 0 or step.run.has_several_optimizers:
            return None
        usual_loss, loss = statistics.median(losses[-20:]), statistics.median(self._losses)
        if not (loss > 2 * self.factor * usual_loss and min(self._losses) > max(losses[-20:])):
            return None
        message = (
            f"the loss has jumped from {usual_loss:.3g} to {loss:.3g} at the resume, with the same weights: "
            "the inputs or labels are prepared in another way"
        )
        return self.finding(step, message, None, "loss", loss=loss, usual=usual_loss)


def _unweighted_losses(rows: Any) -> list[float]:
    """Return the finite losses without the program's factor, which changes with gradient accumulation."""
    return [row.value / (row.weight or 1.0) for row in rows if row.value is not None and math.isfinite(row.value)]
