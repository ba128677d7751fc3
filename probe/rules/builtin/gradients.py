"""Rules on gradients that are missing, or too small to have an effect."""

from dataclasses import dataclass, replace

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats, Int64s
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.rule import Rule, and_others, first, highest
from trainprobe.rules.view import StepView

_ADVICE_FOR_ADAPTERS = (
    "Reentrant gradient checkpointing cuts off layers whose input needs no gradient: use use_reentrant=False, or "
    "enable_input_require_grads(). Else the adapter is switched off, or its layer is never called."
)


def _any_in_group(flags: Flags, groups: Int64s) -> Flags:
    """Return a mask of the tensors whose group has at least one flagged member."""
    return np.bincount(groups, flags)[groups] > 0


def _may_have_gradient(step: StepView) -> Flags:
    """Return a mask of the tensors that have a nonzero gradient, or may have had one in preceding unrecorded steps."""
    if step.previous is None or not step.unrecorded:
        return step.grad.nonzero
    v, old_v = (view.scope(schema.EXP_AVG_SQ) for view in (step, step.previous))
    updates_between = (step.row.optimizer_steps or 0) - (step.previous.row.optimizer_steps or 0)
    # A gradient of zeros also moves a weight, by momentum and weight decay. Adam's v then only decays.
    only_decayed = v.mean <= 1.001 * old_v.mean * step.by_group(step.row.group_beta2s) ** updates_between
    # Without Adam's v, pure weight decay is recognised by its shrinking all elements by the same factor.
    now, then = step.pre, step.previous.post
    shrink = 1 - now.norm / then.norm
    ends = (1 - now.max / then.max, 1 - now.min / then.min, 1 - now.mean / then.mean)
    only_decayed |= ~v.present & np.all([np.abs(end - shrink) < 0.1 * shrink for end in ends], axis=0)
    unchanged = np.where(step.pre.present, ~step.moved_unseen, v.present & (v.checksum == old_v.checksum))
    used: Flags = step.grad.nonzero | ~(unchanged | (only_decayed & step.grad.present))
    return used


@dataclass
class NoGradient(Rule):
    id = "no_gradient"
    order = 880
    advice = "Look for detach(), no_grad, an unused layer or dead units. If it is meant to rest, freeze it."
    needs = ("grad", "between")
    least_steps = 20
    explains = frozenset({"grad_vanishing", "grad_below_eps"})
    needs_whole = provisional = True

    steps: int = 20

    def __post_init__(self) -> None:
        self._reached: set[str] = set()  # the parameters that the first loss was seen to depend on

    def skim(self, block: StepBlock) -> bool:
        """Return True if each trainable parameter has a nonzero gradient throughout the block, and count those uses."""
        used = block.grad.nonzero
        if (block.tensors.held & block.tensors.trainable & ~used).any():
            return False
        self.memory(block, "uses", 0)[:] += used[:-1].sum(axis=0)
        return True

    def check(self, step: StepView) -> Finding | None:
        """Report a trainable parameter that has had no gradient, or only zeros, for many steps."""
        tensors, grad, used = step.tensors, step.grad, _may_have_gradient(step)
        for term in () if step.previous else step.batch.details.get("terms", ()):
            self._reached.update(term.parameters or ())
        current = step.post.present if step.post.present.any() else True  # the model may have dropped some
        idle = self.streaks(step, tensors.held & tensors.trainable & current & ~used)
        idle_before, longest_pause = self.memory(step, "rested", 0), self.memory(step, "longest", 0)
        np.maximum(longest_pause, idle_before * used, out=longest_pause)
        idle_before[:] = idle
        uses = self.memory(step, "uses", 0)
        uses += used
        # updates outside the optimizer, as of a router's balancing bias
        manual_updates = self.memory(step, "by_hand", 0)
        if step.previous is not None and step.follows_previous:
            then = step.previous.post
            manual_updates[:] = (
                manual_updates + (step.pre.present & then.present & (step.pre.checksum != then.checksum))
            ) * (idle > 0)
        flagged = (idle >= self.steps) & (2 * manual_updates < idle)
        if not flagged.any() or self._has_converged(step, uses):
            return None
        # A tensor whose gradient has paused and returned is used intermittently, as are other experts or heads of its
        # kind.
        intermittent = (longest_pause > 1) | ((uses > 0) & (uses < np.where(longest_pause > 0, self.steps // 2, 3)))
        may_pause = tensors.experts | _any_in_group(intermittent, tensors.kinds)
        flagged &= ~may_pause | (idle >= np.maximum(25 * self.steps, 10 * longest_pause))
        # A bias before a softmax or a batch norm has a true gradient of 0, while its layer's weight learns.
        flagged &= ~(grad.present & ~tensors.matrix & _any_in_group(used & tensors.matrix, tensors.layers))
        if not flagged.any():
            return None
        place = first(flagged)
        symptom = "a gradient of only zeros" if grad.present[place] else "no gradient"
        message = f"it is trainable and has had {symptom} for {step.steps(idle[place])}{and_others(flagged)}"
        severity = None
        if not uses[flagged].any() and self._is_frozen_on_purpose(step, flagged, used):
            message, severity = f"{message}, though the loss depends on it: the program seems to hold it still", "info"
        terms = step.batch.details.get("terms", ())
        if uses[place] and grad.present[place] and any(term.has_gradient and term.value == 0 for term in terms[1:]):
            message, severity = f"{message}, while a term of the loss is 0: its weight may have faded out", "info"
        finding = self.finding(step, message, place, schema.GRAD, severity, steps=idle[place], tensors=flagged.sum())
        if not self._reached or uses[place] or step.names[place] in self._reached:
            return finding
        advice = _ADVICE_FOR_ADAPTERS if "lora" in step.names[place].lower() else self.advice
        return replace(finding, message=f"{message}: the loss's graph does not reach it", advice=advice)

    def _is_frozen_on_purpose(self, step: StepView, flagged: Flags, used: Flags) -> bool:
        """Return whether the program seems to freeze the flagged parameters on purpose, though the loss reaches them.

        It either removes their gradients, or zeroes those of one layer whose neighbours learn.
        """
        tensors, places = step.tensors, np.flatnonzero(flagged)
        if not used.any() or not self._reached.issuperset(step.names[place] for place in places):
            return False
        if not step.grad.present[flagged].any():
            return True
        matrices = np.flatnonzero(tensors.matrix & tensors.held & tensors.trainable)
        neighbours = [*matrices[matrices < places[0]][-1:], *matrices[matrices > places[-1]][:1]]
        is_one_layer = (flagged == (tensors.layers == tensors.layers[places[0]])).all()
        return bool(is_one_layer and neighbours and used[neighbours].all())

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding after three gradients. A dead unit may get a stray one by chance."""
        place = step.place_of(finding)
        if place is None:
            return None
        if _may_have_gradient(step)[place]:
            return "it gets gradients now" if self.streak(True, "revived") >= 3 else None
        if step.grad.present[place] or self.memory(step, "streaks", 0)[place] >= self.steps:
            self.streak(False, "revived")
        return None

    def _has_converged(self, step: StepView, uses: Floats) -> bool:
        """Return whether all gradients are zero because the loss has reached 0, as a hinge loss can."""
        loss = step.previous.row.loss if step.previous else None
        return step.row.grad_norm == 0 and bool(uses.any()) and (loss is None or abs(loss) < 1e-6)


@dataclass
class _SmallGradientRule(Rule):
    """A base for rules on gradients that stay too small."""

    needs_whole = provisional = True
    least_steps = 20

    steps: int = 20

    def persistently_small(self, step: StepView, small: Flags, clear: Flags, size: Floats) -> Flags:
        """Update the streaks, and return a mask of the tensors that have been `small` for `steps` steps.

        One whose `size` is rising, as behind a zero-initialised layer, does not count. `clear` marks the tensors that
        are far from small, whose streak `disproof` reads.
        """
        start = self.memory(step, "start", np.nan)
        streaks = self.streaks(step, small & ~(size > 3 * start))
        np.copyto(start, np.where(streaks == 0, np.nan, size), where=streaks <= 1)
        self.streaks(step, step.learning & clear, "recovered")
        return streaks >= self.steps

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once the gradient has been far from small for `steps` steps."""
        place = step.place_of(finding)
        if place is None or self.memory(step, "recovered", 0)[place] < self.steps:
            return None
        return "its gradient has grown to an ordinary size"


def _share_of_largest(step: StepView | StepBlock) -> Floats:
    """Return each learning matrix's gradient RMS as a fraction of the largest one's, with NaN for other tensors."""
    rms = np.where(step.learning & step.tensors.matrix, step.grad.used_rms, np.nan)
    share: Floats = rms / np.fmax.reduce(rms, axis=-1, initial=0, keepdims=True)
    return share


@dataclass
class GradVanishing(_SmallGradientRule):
    id = "grad_vanishing"
    order = 890
    advice = (
        "Look for saturated activations or a tiny factor after this layer; add residual connections or normalisation."
    )
    needs = ("grad",)
    explains = frozenset({"grad_below_eps", "no_gradient", "not_updating", "update_lost_to_rounding"})

    ratio: float = 1e-5

    def skim(self, block: StepBlock) -> bool:
        """Return True if no matrix's gradient in the block is below `ratio` of the largest layer's."""
        return not (_share_of_largest(block) < self.ratio).any()

    def check(self, step: StepView) -> Finding | None:
        """Report a matrix whose gradient has stayed below `ratio` of the largest layer's."""
        share = _share_of_largest(step)
        flagged = self.persistently_small(step, share < self.ratio, share > 100 * self.ratio, share)
        if not flagged.any():
            return None
        place = highest(-share, flagged)
        message = f"its gradient has been about {share[place]:.0e} of the largest layer's"
        message += f" for {step.steps(self.steps)}{and_others(flagged)}"
        return self.finding(step, message, place, schema.GRAD, ratio=share[place], rms=step.grad.used_rms[place])


@dataclass
class GradBelowEps(_SmallGradientRule):
    id = "grad_below_eps"
    order = 900
    advice = "Lower Adam's epsilon, or scale the loss up."
    needs = ("adam",)
    explains = frozenset({"grad_vanishing", "not_updating", "update_lost_to_rounding"})

    ratio: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_loss: float | None = None

    def skim(self, block: StepBlock) -> bool:
        """Return True if no matrix's gradient in the block is below Adam's epsilon. Note the peaks and first loss."""
        rms, rows = block.grad.used_rms, (block.previous.row, *block.rows)
        limit = self.ratio * block.by_group("group_epsilons")
        if (block.learning & block.tensors.matrix & (np.fmax(rms, 0) < limit)).any():
            return False
        peak = self.memory(block, "peak", 0.0)
        np.fmax(peak, np.fmax.reduce(rms), out=peak)
        self._first_loss = self._first_loss or next((row.loss for row in rows[:-1] if row.loss), None)
        return True

    def check(self, step: StepView) -> Finding | None:
        """Report a matrix whose gradient and root of Adam's v stay below epsilon, so that its updates collapse."""
        v, eps = step.scope(schema.EXP_AVG_SQ), step.by_group(step.row.group_epsilons)
        root_v = np.sqrt(v.mean * v.numel / np.maximum(v.numel - v.zeros, 1) / step.second_moment_correction)
        small = step.learning & step.tensors.matrix & (np.fmax(root_v, step.grad.used_rms) < self.ratio * eps)
        peak = self.memory(step, "peak", 0.0)
        np.fmax(peak, step.grad.used_rms, out=peak)
        # Gradients that have shrunk with the loss belong to a run that has converged.
        loss = step.previous.row.loss if step.previous else None
        self._first_loss = self._first_loss or loss
        if loss is None or not self._first_loss or abs(loss) < 0.1 * abs(self._first_loss):
            small &= step.grad.used_rms > 0.1 * peak
        flagged = self.persistently_small(step, small, root_v > 100 * self.ratio * eps, step.grad.used_rms)
        if not flagged.any():
            return None
        place = highest(-root_v / eps, flagged)
        message = (
            f"the root of Adam's v is {root_v[place]:.1e}, below its epsilon of "
            f"{eps[place]:.0e}, so updates collapse{and_others(flagged)}"
        )
        return self.finding(step, message, place, schema.EXP_AVG_SQ, root_v=root_v[place], epsilon=eps[place])
