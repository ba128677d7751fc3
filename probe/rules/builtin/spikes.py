"""Rules on sudden jumps of the loss, of the gradient, or of the gradient relative to Adam's second moment."""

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
from trainprobe.rules.builtin.passes import batch_cause_suffix
from trainprobe.rules.rule import SPIKES, Rule, and_others, highest
from trainprobe.rules.view import StepView

_AFTERMATH_STEPS = 200
_MOST_REPORTS = 20
_PEAK_DECAY = 0.995


def _largest_gradients(step: StepView) -> tuple[int | None, str]:
    """Return the index of the tensor with the largest gradient norm, and a message suffix that lists the top three."""
    squares = np.where(step.learning, np.nan_to_num(step.grad.norm) ** 2, 0)
    if not 0 < squares.sum() < math.inf:
        return None, ""
    order = np.argsort(-squares, kind="stable")[:3]
    shares = [(step.tensors.names[i], squares[i] / squares.sum()) for i in order]
    return int(order[0]), "; the gradient is in " + ", ".join(
        f"{name} ({share:.0%})" for name, share in shares if share > 0.01
    )


@dataclass
class _SpikeRule(Rule):
    """A base for rules on spikes. Spikes that follow each other closely give one finding."""

    least_steps = HISTORY + 1
    explains = SPIKES | {"update_too_large"}
    explains_for = _AFTERMATH_STEPS
    repeats = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._series = Series()
        self._label: int | None = None

    def _is_a_new_class(self, step: StepView) -> bool:
        """Track the batches' class, and return whether this step ends a long run of batches of a single class.

        A spike is expected then, and the rules on labels report its cause.
        """
        were_alike = self._streak_counts.get("alike", 0) >= HISTORY // 2
        self.streak(
            bool(step.losses)
            and (step.losses[-1].counted or 0) > 1
            and step.losses[-1].distinct == 1
            and step.losses[-1].top_label == self._label,
            "alike",
        )
        self._label = step.losses[-1].top_label if step.losses else None
        return were_alike and not self._streak_counts["alike"]

    def _spike_finding(self, step: StepView, quantity: str, scope: str, value: float, jump: Jump) -> Finding:
        """Build a finding that `quantity` has jumped, naming the tensors with most of the gradient."""
        place, suffix = _largest_gradients(step)
        message = f"the {quantity} jumped to {value:.4g} from about {jump.usual:.4g} ({jump.sigmas:.0f} sigma){suffix}"
        message += batch_cause_suffix(step)
        return self.finding(step, message, place, scope, value=value, usual=jump.usual, sigmas=jump.sigmas)


@dataclass
class LossSpike(_SpikeRule):
    id = "loss_spike"
    order = 930
    advice = "Look at this step's batch and at any change of schedule. If it recurs, clip or lower the learning rate."
    needs = ("loss",)

    sigmas: float = SIGMAS
    factor: float = LOSS_FACTOR

    def __post_init__(self) -> None:
        super().__post_init__()
        self._backward_losses = Series()

    def check_logged(self, step: StepView) -> Finding | None:
        """Report a loss that jumps far above its recent values."""
        # A logged loss may be a sum or a running mean, so it is kept apart from losses taken from backward passes.
        loss, series = step.row.loss, self._backward_losses if step.row.loss_logged is False else self._series
        is_new_class = self._is_a_new_class(step)
        if loss is None or not math.isfinite(loss):
            return None
        jump = series.loss_spike(loss, self.sigmas, self.factor)
        series.add(loss)
        if jump is None or is_new_class:
            return None
        return self._spike_finding(step, "loss", "loss", loss, jump)


@dataclass
class GradSpike(_SpikeRule):
    id = "grad_spike"
    order = 940
    advice = "Look at this step's batch, and at the tensors that carry the gradient. Clipping limits the harm."
    needs = ("grad",)

    sigmas: float = SIGMAS
    factor: float = GRADIENT_FACTOR

    def check_logged(self, step: StepView) -> Finding | None:
        """Report a global gradient norm, before clipping, that jumps far above its recent values."""
        norm, is_new_class = step.raw_grad_norm, self._is_a_new_class(step)
        if not norm or not math.isfinite(norm):
            return None
        jump = self._series.gradient_spike(norm, self.sigmas, self.factor)
        self._series.add(norm)
        if jump is None or is_new_class:
            return None
        if (
            step.previous is not None
            and (step.grad.present & ~step.previous.grad.present)[_largest_gradients(step)[0] or 0]
        ):
            return None  # a layer that was frozen or idle has joined
        finding = self._spike_finding(step, "gradient norm", schema.GRAD, norm, jump)
        # Healthy runs with small batches sometimes have a spike that is just past the factor.
        return replace(finding, severity="info") if jump.over_usual < 2 * self.factor else finding


@dataclass
class TensorSpike(Rule):
    """A spike in one tensor's gradient, which the global norm of a large model would hide."""

    id = "tensor_spike"
    order = 950
    advice = "Look at what feeds this tensor in that step: a division by a small number, a rare token, a faulty kernel."
    needs = ("grad",)
    least_steps, explains_for, repeats = HISTORY + 1, 0, True

    factor: float = 1000.0

    def __post_init__(self) -> None:
        self._peak, self._reports = 0.0, 0
        self._unconfirmed: tuple[Finding, int] | None = None

    def forget_tensors(self) -> None:
        super().forget_tensors()
        self._unconfirmed = None

    def skim(self, block: StepBlock) -> bool:
        """Return True if no tensor's gradient in the block passes `factor` times its peak, and update the peaks."""
        global_norms = [row.raw_grad_norm or 0.0 for row in block.rows]
        unclip_factors = [
            [global_norm / (row.grad_norm or global_norm or 1.0)]
            for global_norm, row in zip(global_norms, block.rows, strict=True)
        ]
        norms, highest_so_far = block.grad.norm * np.array(unclip_factors), self.memory(block, "highest", 0.0)
        if self._unconfirmed or not math.isfinite(sum(global_norms)) or (norms > self.factor * highest_so_far).any():
            return False
        self._peak = max(self._peak, *global_norms)
        self.memory(block, "seen", 0)[:] += (norms[:-1] > 0).sum(axis=0)
        np.fmax(highest_so_far, np.fmax.reduce(norms), out=highest_so_far)
        return True

    def check_logged(self, step: StepView) -> Finding | None:
        """Report a jump in one tensor's gradient, or the last step's unconfirmed jump if the gradient fell back."""
        unconfirmed, self._unconfirmed = self._unconfirmed, None
        finding = self._find_jump(step)
        if (
            finding is None
            and unconfirmed
            and 0 < step.grad.norm[unconfirmed[1]] < 10 * unconfirmed[0].figures["usual"]
        ):
            finding = unconfirmed[0]
        self._reports += finding is not None
        self.is_done = self._reports >= _MOST_REPORTS
        return finding

    def _find_jump(self, step: StepView) -> Finding | None:
        """Update each tensor's peak gradient norm, and return a finding if one jumps to `factor` times its peak."""
        grad, global_norm, peak = step.grad, step.raw_grad_norm or 0.0, self._peak
        if not math.isfinite(global_norm):
            return None
        norms, self._peak = (
            grad.norm * (global_norm / (step.row.grad_norm or global_norm or 1.0)),
            max(peak, global_norm),
        )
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
        highest_so_far[jumped] *= 10  # so that a lasting rise soon counts as normal
        last_jumps = self.memory(step, "last_jump", -math.inf)
        jumped_recently = last_jumps[place] >= step.row.step - HISTORY
        last_jumps[jumped] = step.row.step  # of tensors that rise together, another may be the highest next time
        if jumped_recently or global_norm > 2 * peak or np.nanmedian(ratios) > 2:
            return None
        message = f"its gradient's norm jumped to {norms[place]:.4g}, {ratios[place]:,.0f} times its highest so far"
        finding = self.finding(
            step, message + and_others(jumped), place, schema.GRAD, value=norms[place], usual=usual[place]
        )
        # A tensor that has just become active, as behind a gate that opens, jumps to the others' size and stays there.
        # The next step shows whether it does.
        sizes = norms / np.sqrt(grad.numel)
        if usual[place] < 1e-5 * global_norm and sizes[place] < 10 * np.nanmedian(sizes):
            self._unconfirmed = finding, place
            return None
        return finding


@dataclass
class StaleSecondMoment(_SpikeRule):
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
        """Record this step's clipping factor, and return how many times milder it is than usual, at least 1.

        Milder clipping gives a layer a larger gradient with no change of its own.
        """
        before, after = row.grad_norm_before_clip, row.grad_norm
        if not before or not after or not math.isfinite(factor := min(after / before, 1.0)):
            return 1.0
        self._clip_factors.append(factor)
        return max(factor / statistics.median(self._clip_factors), 1.0)

    def skim(self, block: StepBlock) -> bool:
        """Return True if no gradient in the block is far above Adam's second moment, and update the running peaks."""
        rms, grad, rows = block.signal_values[schema.ADAM_GRAD_RMS], block.grad, block.rows[:-1]
        if (rms > self.rms).any():
            return False
        for row in rows[-HISTORY:] if all(row.grad_norm_before_clip for row in rows) else rows:
            self._clip_relief(row)
        self._series.peak = max(self._series.peak, *(row.raw_grad_norm or 0.0 for row in rows))
        self.skim_streaks(block, block.tensors.matrix & (2 * grad.zeros < grad.numel))
        usual, fading = self.memory(block, "usual", 0.0), _PEAK_DECAY ** np.arange(len(rows))[::-1, None]
        np.fmax(_PEAK_DECAY ** len(rows) * usual, np.fmax.reduce(fading * rms[:-1]), out=usual)
        return True

    def check_logged(self, step: StepView) -> Finding | None:
        """Report a gradient far above what Adam's second moment expects, which makes the update too large."""
        rms, grad = step.signal_values[schema.ADAM_GRAD_RMS], step.grad
        adjusted_rms = rms / self._clip_relief(step.row)
        usual = self.memory(step, "usual", 0.0)
        # Embedding rows and experts that are used only occasionally have a stale v as a matter of course.
        steady = self.streaks(step, step.tensors.matrix & (2 * grad.zeros < grad.numel)) > HISTORY
        jumped = steady & (adjusted_rms > self.rms) & (adjusted_rms > self.factor * usual)
        before = usual.copy()
        # One such gradient does no harm unless v is small beside it, which then shows in v or in the update.
        dominates_v = (1 - step.by_group(step.row.group_beta2s)) * rms**2 > 0.5 * step.second_moment_correction
        lasting = self.streaks(step, steady & (rms > self.rms), "high") > 1
        suspect = self.memory(step, "suspect", False)
        suspect[:] = jumped | (suspect & lasting)
        jumped = suspect & (dominates_v | lasting | (step.signal_values[schema.ADAM_UPDATE_RMS] > 1))
        np.fmax(_PEAK_DECAY * usual, rms, out=usual)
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
            step,
            message + and_others(jumped),
            place,
            schema.EXP_AVG_SQ,
            adam_grad_rms=rms[place],
            usual=before[place],
        )
