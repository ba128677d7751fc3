"""A resumed run that does not go on where the folder's earlier attempt left off."""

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

_RECENT = 50  # steps of the earlier attempt


class _OfResume(Rule):
    first_step = -1

    def check(self, step: StepView) -> Finding | None:
        if self.first_step < 0:
            self.first_step = step.step
            if step.run.earlier is None or not step.row.resumed:
                self.is_done = True
                return None if step.run.earlier is None else self.restarted(step, step.run.earlier)
        return None if step.run.earlier is None else self.resumed(step, step.run.earlier)

    def resumed(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Asked of each step until it `is_done`."""
        raise NotImplementedError

    def restarted(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        """Asked of the first step of a later attempt that begins anew."""
        return None


@dataclass
class WeightsDifferAtResume(_OfResume):
    id = "weights_differ_at_resume"
    order = 630
    severity = "error"
    advice = "Load the weights that were being trained, from the same checkpoint as the optimizer, with strict=True."
    needs = ("resume", "param")
    explains = SPIKES | {"preprocessing_changed"}
    explains_for = _RECENT

    def resumed(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        self.is_done, number = True, step.step
        rows = earlier.steps(step.optimizer, number - 2, number)
        last, again = rows.get(number - 1), rows.get(number)
        if last is None or step.row.checksum_pre in (last.checksum_post, again and again.checksum_pre):
            return None
        if number - 2 in rows and rows[number - 2].checksum_post != last.checksum_pre:
            return None  # the program edits its weights between steps
        known, differs, apart = self._compare(step, earlier, number - 1)
        if not differs.any():
            return None
        place, share = int(np.where(differs, apart, -1).argmax()), f"{differs.sum()} of {known.sum()} weights"
        if apart[place] < 2.0**-8 and _is_rounded(step, differs):
            message = f"{share} have been rounded to 16 bits since step {number - 1}"
            return replace(self.finding(step, message, place, schema.PARAM_PRE, "info"), advice="Save them in fp32.")
        message = f"the run resumes with other weights than step {number - 1} left: {share} differ, and this one most"
        return self.finding(step, message, place, schema.PARAM_PRE, tensors=differs.sum(), norm_change=apart[place])

    def restarted(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        if step.step or (number := earlier.last_step(step.optimizer) or 0) < 10:
            return None
        known, differs, _ = self._compare(step, earlier, number)
        same = known & ~differs & step.learning & step.pre.nonzero & (step.pre.min != step.pre.max)
        if not differs.any():
            return None
        if _has_momentum_of_old(step):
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

    def _compare(self, step: StepView, earlier: EarlierRun, number: int) -> tuple[Any, Any, Any]:
        """By place: which weights both have, which of those differ, and by what share of their norm."""
        pre, count = step.pre, len(step.tensors)
        known, differs, apart = np.zeros(count, bool), np.zeros(count, bool), np.zeros(count)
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
                known[place], differs[place] = True, row.checksum != pre.checksum[place]
                apart[place] = abs(pre.norm[place] - row.norm) / (max(pre.norm[place], row.norm) or 1.0)
        return known, differs, np.nan_to_num(apart, nan=1.0)


def _has_momentum_of_old(step: StepView) -> bool:
    """SGD counts no steps. After its first, its momentum is the gradient and the weight decay."""
    momentum, grad = step.scope("momentum_buffer"), step.grad
    if (
        not (step.row.optimizer_class or "").startswith("torch.optim.sgd.")
        or not (among := step.learning & momentum.present).any()
    ):
        return False
    slack = 1e-2 * grad.norm + np.nan_to_num(step.by_group(step.row.group_weight_decays)) * step.pre.norm
    return bool((np.abs(momentum.norm - grad.norm) > slack)[among].mean() >= 0.5)


def _is_rounded(step: StepView, among: Any) -> bool:
    """Whether the extremes of those weights have few bits."""
    fractions = np.frexp(np.concatenate([step.pre.min[among], step.pre.max[among]]))[0]
    return bool((fractions * 2**11 % 1 == 0).all())


@dataclass
class LrJumpAtResume(_OfResume):
    id = "lr_jump_at_resume"
    order = 640
    advice = "Save the scheduler's state with the checkpoint, and load it after the scheduler is made."
    needs = ("resume", "lr")
    explains = SPIKES
    explains_for = _RECENT

    factor: float = 1.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rates: dict[int, float] | None = None
        self._last, self._changes = 0.0, 0

    def resumed(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        if self._rates is None:
            rows = earlier.steps(step.optimizer, self.first_step - 2000, self.first_step + 2000)
            rows |= earlier.steps(step.optimizer, 0, 2000) if self.first_step > 2000 else {}
            self._rates = {number: row.lr for number, row in sorted(rows.items()) if row.lr is not None}
            self._last = self._rates.get(self.first_step - 1, math.nan)
        rate, last, rates = step.row.lr, self._last, self._rates
        if rate == last:
            return None
        # A loaded optimizer has the right rate until the scheduler next steps.
        self._last, self._changes = rate or 0.0, self._changes + 1
        self.is_done = self._changes > 1 or step.step > self.first_step
        if rate is None or math.isnan(last) or not self._are_apart(rate, rates.get(step.step, last)):
            return None
        past = [value for number, value in rates.items() if number < self.first_step]
        opening = list(dict.fromkeys(past))[:3]
        restarts = any(math.isclose(rate, value, rel_tol=1e-3) for value in opening)
        # A schedule may rise or fall at just this step. Warm restarts have done so before.
        has_cycled = any(
            abs(b - a) > 0.5 * abs(rate - last) and (b > a) == (rate > last) and b in opening and n > 3
            for n, (a, b) in enumerate(pairwise(past))
        )
        if step.step not in rates and (has_cycled or not (restarts or rate > 2 * last)):
            return None
        message = f"the learning rate jumps from {last:.3g} to {rate:.3g} at the resume"
        if not restarts:
            return self.finding(step, message, None, None, "info" if rate < last else None, lr=rate, before=last)
        return self.finding(step, f"{message}: the schedule has started over", lr=rate, before=last)

    def _are_apart(self, one: float, other: float) -> bool:
        return max(one, other) > self.factor * min(one, other)


def _first_in_training(rows: list[BatchRow]) -> ModelCall | None:
    return next((call for call in model_calls(rows) if call.trains), None) if rows else None


@dataclass
class BatchesReplayed(_OfResume):
    id = "batches_replayed"
    order = 670
    advice = "Save the place in the data with the checkpoint, or seed the order with the epoch and skip what was done."
    needs = ("resume", "batches")

    steps: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._calls: list[ModelCall] = []

    def resumed(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        call, start = _first_in_training(list(step.batches)), self.first_step
        self._calls += [call] if call is not None else []
        self.is_done = step.step + 1 >= start + self.steps
        now = [call.identity for call in self._calls]
        if not self.is_done or len(set(now)) < self.steps or not all(call.varies for call in self._calls):
            return None
        before = self._read(earlier, step, start - 1000, start)
        last = before.get(start - 1)
        for first in {0, start - 1 - ((last and last.first.position) or 0)}:  # of the run, and of the last epoch
            before |= self._read(earlier, step, first - 1, first + self.steps) if first < start - 1000 else {}
        was = {number: call.identity for number, call in before.items()}
        same = [n for n in was if n < start and [was.get(n + i) for i in range(self.steps)] == now]
        if not same or last is None or was.get(start) == now[0]:
            return None
        row = last.first
        # Without shuffling, each epoch is the same again.
        ends_epoch = row.position is not None and row.position + 1 == row.loader_length
        goes_on = any(was.get(number - 1) == was[start - 1] for number in same)
        if goes_on or (ends_epoch and not row.shuffled):
            return None
        message = f"the run resumed at step {start}, but is given the batches of step {max(same)} and on again"
        return self.finding(step, message, None, "batch", repeats_step=max(same))

    def _read(self, earlier: EarlierRun, step: StepView, first: int, last: int) -> dict[int, ModelCall]:
        rows = earlier.rows("batches", step.optimizer, first, last)
        return {number: call for number, some in rows.items() if (call := _first_in_training(some)) is not None}


@dataclass
class PreprocessingChanged(_OfResume):
    id = "preprocessing_changed"
    order = 650
    advice = "Save what the preprocessing has fitted, such as means and vocabularies, and load it with the weights."
    needs = ("resume", "batches")
    explains = SPIKES
    explains_for = _RECENT

    factor: float = 1.5
    steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rows: list[BatchRow] = []
        self._losses: list[float] = []

    def resumed(self, step: StepView, earlier: EarlierRun) -> Finding | None:
        self._rows += [row for row in step.batches if row.phase == TRAINING and "float" in row.dtype]
        self._losses += _plain_losses(step.losses) if step.batches else ()
        self.is_done = step.step + 1 >= self.first_step + self.steps
        if not self.is_done:
            return None
        span = step.optimizer, self.first_step - _RECENT, self.first_step - 1
        before = [row for rows in earlier.rows("batches", *span).values() for row in rows if row.phase == TRAINING]
        for name, field in dict.fromkeys((row.name, row.field) for row in self._rows):
            new, old = (
                [row for row in rows if (row.name, row.field) == (name, field)] for rows in (self._rows, before)
            )
            now, usual = Moments(new), Moments(old)
            is_enough = usual.batches >= 5 and min(now.count, usual.count) >= 256
            near = (1 + self.factor) / 2
            if (
                is_enough
                and now.differs_from(usual, self.factor)
                and sum(now.differs_from(Moments([row]), near) for row in old) >= 0.95 * len(old)
            ):
                message = f"since the resume this input has {now}, and before it had {usual}"
                return replace(
                    self.finding(step, message, None, "batch", mean=now.mean, deviation=now.deviation), name=field
                )
        losses = [value for rows in earlier.rows("losses", *span).values() for value in _plain_losses(rows)]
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


def _plain_losses(rows: Any) -> list[float]:
    """Whatever the accumulation, which may have changed."""
    return [row.value / (row.weight or 1.0) for row in rows if row.value is not None and math.isfinite(row.value)]
