"""Sudden jumps of the loss, of the gradient, or of the gradient against Adam's memory of it."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from trainprobe.core import schema
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.steps import StepRow
from trainprobe.core.spikes import GRADIENT_FACTOR, HISTORY, LOSS_FACTOR, SIGMAS, Jump, Series
from trainprobe.rules.block import StepBlock
from trainprobe.rules.builtin.passes import words_on_the_batch
from trainprobe.rules.rule import SPIKES, Rule, highest, others
from trainprobe.rules.view import StepView

_AFTERMATH = 200
_MOST_REPORTS = 20
_FADING = 0.995


def _carrier(step: StepView) -> tuple[int | None, str]:
    """The tensor that has most of the gradient, and words on the largest ones."""
    squares = np.where(step.learning, np.nan_to_num(step.grad.norm) ** 2, 0)
    if not 0 < squares.sum() < math.inf:
        return None, ""
    order = np.argsort(-squares, kind="stable")[:3]
    shares = [(step.tensors.names[i], squares[i] / squares.sum()) for i in order]
    return int(order[0]), "; the gradient is in " + ", ".join(
        f"{n} ({share:.0%})" for n, share in shares if share > 0.01
    )


@dataclass
class _Spike(Rule):
    least_steps = HISTORY + 1
    explains = SPIKES | {"update_too_large"}
    explains_for = _AFTERMATH
    repeats = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._series = Series()
        self._label: int | None = None

    def _is_a_new_class(self, step: StepView) -> bool:
        """After many batches of one class, the next is bound to surprise. The rules on labels say why."""
        were_alike = self._runs.get("alike", 0) >= HISTORY // 2
        self.streak(
            bool(step.losses)
            and (step.losses[-1].counted or 0) > 1
            and step.losses[-1].distinct == 1
            and step.losses[-1].top_label == self._label,
            "alike",
        )
        self._label = step.losses[-1].top_label if step.losses else None
        return were_alike and not self._runs["alike"]

    def _report(self, step: StepView, what: str, scope: str, value: float, jump: Jump) -> Finding:
        place, carriers = _carrier(step)
        message = f"the {what} jumped to {value:.4g} from about {jump.usual:.4g} ({jump.sigmas:.0f} sigma){carriers}"
        message += words_on_the_batch(step)
        return self.finding(step, message, place, scope, value=value, usual=jump.usual, sigmas=jump.sigmas)


@dataclass
class LossSpike(_Spike):
    id = "loss_spike"
    order = 930
    advice = "Look at this step's batch and at any change of schedule. If it recurs, clip or lower the learning rate."
    needs = ("loss",)

    sigmas: float = SIGMAS
    factor: float = LOSS_FACTOR

    def __post_init__(self) -> None:
        super().__post_init__()
        self._seen = Series()

    def check_logged(self, step: StepView) -> Finding | None:
        # A loss that is logged now and then may be a sum or a running mean, and is no part of the other's series.
        loss, series = step.row.loss, self._seen if step.row.loss_logged is False else self._series
        is_new_class = self._is_a_new_class(step)
        if loss is None or not math.isfinite(loss):
            return None
        jump = series.loss_spike(loss, self.sigmas, self.factor)
        series.add(loss)
        if jump is None or is_new_class:
            return None
        return self._report(step, "loss", "loss", loss, jump)


@dataclass
class GradSpike(_Spike):
    id = "grad_spike"
    order = 940
    advice = "Look at this step's batch, and at the tensors that carry the gradient. Clipping limits the harm."
    needs = ("grad",)

    sigmas: float = SIGMAS
    factor: float = GRADIENT_FACTOR

    def check_logged(self, step: StepView) -> Finding | None:
        norm, is_new_class = step.raw_grad_norm, self._is_a_new_class(step)
        if not norm or not math.isfinite(norm):
            return None
        jump = self._series.gradient_spike(norm, self.sigmas, self.factor)
        self._series.add(norm)
        if jump is None or is_new_class:
            return None
        if step.previous is not None and (step.grad.present & ~step.previous.grad.present)[_carrier(step)[0] or 0]:
            return None  # a layer that was frozen or idle has joined
        found = self._report(step, "gradient norm", schema.GRAD, norm, jump)
        # Sound runs with small batches now and then have one that is just past the factor.
        return replace(found, severity="info") if jump.over_usual < 2 * self.factor else found


@dataclass
class TensorSpike(Rule):
    """The norm of a large model hides what happens to one of its tensors."""

    id = "tensor_spike"
    order = 950
    advice = "Look at what feeds this tensor in that step: a division by a small number, a rare token, a faulty kernel."
    needs = ("grad",)
    least_steps, explains_for, repeats = HISTORY + 1, 0, True

    factor: float = 1000.0

    def __post_init__(self) -> None:
        self._peak, self._reports = 0.0, 0
        self._doubtful: tuple[Finding, int] | None = None

    def forget_tensors(self) -> None:
        super().forget_tensors()
        self._doubtful = None

    def skim(self, block: StepBlock) -> bool:
        wholes = [row.raw_grad_norm or 0.0 for row in block.rows]
        unclipped = [[whole / (row.grad_norm or whole or 1.0)] for whole, row in zip(wholes, block.rows, strict=True)]
        norms, highest_so_far = block.grad.norm * np.array(unclipped), self.memory(block, "highest", 0.0)
        if self._doubtful or not math.isfinite(sum(wholes)) or (norms > self.factor * highest_so_far).any():
            return False
        self._peak = max(self._peak, *wholes)
        self.memory(block, "seen", 0)[:] += (norms[:-1] > 0).sum(axis=0)
        np.fmax(highest_so_far, np.fmax.reduce(norms), out=highest_so_far)
        return True

    def check_logged(self, step: StepView) -> Finding | None:
        doubtful, self._doubtful = self._doubtful, None
        found = self._jump(step)
        if found is None and doubtful and 0 < step.grad.norm[doubtful[1]] < 10 * doubtful[0].figures["usual"]:
            found = doubtful[0]
        self._reports += found is not None
        self.is_done = self._reports >= _MOST_REPORTS
        return found

    def _jump(self, step: StepView) -> Finding | None:
        grad, whole, peak = step.grad, step.raw_grad_norm or 0.0, self._peak
        if not math.isfinite(whole):
            return None
        norms, self._peak = grad.norm * (whole / (step.row.grad_norm or whole or 1.0)), max(peak, whole)
        highest_so_far, seen = self.memory(step, "highest", 0.0), self.memory(step, "seen", 0)
        jumped = norms > self.factor * highest_so_far
        if jumped.any():
            jumped &= seen >= HISTORY
        seen += norms > 0
        np.fmax(highest_so_far, norms, out=highest_so_far, where=~jumped)
        if not jumped.any():
            return None
        ratios = norms / highest_so_far
        place, usual = highest(ratios, jumped), highest_so_far.copy()
        highest_so_far[jumped] *= 10  # so that a lasting rise is soon the rule
        is_known = self._runs.get(str(place), -math.inf) >= step.row.step - HISTORY
        self._runs[str(place)] = step.row.step
        if is_known or whole > 2 * peak or np.nanmedian(ratios) > 2:
            return None
        message = f"its gradient's norm jumped to {norms[place]:.4g}, {ratios[place]:,.0f} times its highest so far"
        found = self.finding(step, message + others(jumped), place, schema.GRAD, value=norms[place], usual=usual[place])
        # One that has just been woken, as behind a gate that opens, jumps to the others' size and stays there.
        sizes = norms / np.sqrt(grad.numel)
        if usual[place] < 1e-5 * whole and sizes[place] < 10 * np.nanmedian(sizes):
            self._doubtful = found, place
            return None
        return found


@dataclass
class StaleSecondMoment(_Spike):
    id = "stale_second_moment"
    order = 920
    advice = "Adam's v lags behind the gradient, so updates are too large: lower beta2 (to 0.95), or clip updates."
    needs = ("adam",)

    rms: float = 5.0
    factor: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._clip_factors: deque[float] = deque(maxlen=HISTORY)

    def _clip_relief(self, row: StepRow) -> float:
        """How much less than usual this step was clipped. A layer then gets more gradient with no change of its own."""
        before, after = row.grad_norm_before_clip, row.grad_norm
        if not before or not after or not math.isfinite(factor := min(after / before, 1.0)):
            return 1.0
        self._clip_factors.append(factor)
        return max(factor / statistics.median(self._clip_factors), 1.0)

    def skim(self, block: StepBlock) -> bool:
        rms, grad, rows = block.signal_values[schema.ADAM_GRAD_RMS], block.grad, block.rows[:-1]
        if (rms > self.rms).any():
            return False
        for row in rows[-HISTORY:] if all(row.grad_norm_before_clip for row in rows) else rows:
            self._clip_relief(row)
        self._series.peak = max(self._series.peak, *(row.raw_grad_norm or 0.0 for row in rows))
        self.skim_streaks(block, block.tensors.matrix & (2 * grad.zeros < grad.numel))
        usual, fading = self.memory(block, "usual", 0.0), _FADING ** np.arange(len(rows))[::-1, None]
        np.fmax(_FADING ** len(rows) * usual, np.fmax.reduce(fading * rms[:-1]), out=usual)
        return True

    def check_logged(self, step: StepView) -> Finding | None:
        rms, grad = step.signal_values[schema.ADAM_GRAD_RMS], step.grad
        own = rms / self._clip_relief(step.row)
        usual = self.memory(step, "usual", 0.0)
        # Embedding rows and experts that are used only now and then meet a stale v as a matter of course.
        steady = self.streaks(step, step.tensors.matrix & (2 * grad.zeros < grad.numel)) > HISTORY
        jumped = steady & (own > self.rms) & (own > self.factor * usual)
        before = usual.copy()
        # One such gradient does no harm unless v is small beside it, which then shows in v or in the update.
        fresh = (1 - step.by_group(step.row.group_beta2s)) * rms**2 > 0.5 * step.second_moment_correction
        lasting = self.streaks(step, steady & (rms > self.rms), "high") > 1
        suspect = self.memory(step, "suspect", False)
        suspect[:] = jumped | (suspect & lasting)
        jumped = suspect & (fresh | lasting | (step.signal_values[schema.ADAM_UPDATE_RMS] > 1))
        np.fmax(_FADING * usual, rms, out=usual)
        norm, peak = step.raw_grad_norm or 0.0, self._series.peak
        self._series.peak = max(peak, norm)
        if not jumped.any() or norm > 2 * peak:  # a gradient larger than ever is a spike, whatever v holds
            return None
        place = highest(rms, jumped)
        message = (
            f"the gradient is {rms[place]:.1f} times what Adam's second "
            f"moment expects, {'after' if lasting[place] else 'up from at most'} {before[place]:.1f}"
        )
        return self.finding(
            step, message + others(jumped), place, schema.EXP_AVG_SQ, adam_grad_rms=rms[place], usual=before[place]
        )
