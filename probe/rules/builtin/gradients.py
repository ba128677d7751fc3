"""Gradients that are missing, or too small to do anything."""

from dataclasses import dataclass, replace

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats, Int64s
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import StepBlock
from trainprobe.rules.rule import Rule, first, highest, others
from trainprobe.rules.view import StepView

_ADVICE_FOR_ADAPTERS = (
    "Reentrant gradient checkpointing cuts off layers whose input needs no gradient: use use_reentrant=False, or "
    "enable_input_require_grads(). Else the adapter is switched off, or its layer is never called."
)


def _with_any(flags: Flags, groups: Int64s) -> Flags:
    """The tensors in whose group one has the flag."""
    return np.bincount(groups, flags)[groups] > 0


def _used(step: StepView) -> Flags:
    """Those that have a gradient, or may have had one in the unrecorded steps just before."""
    if step.previous is None or not step.unrecorded:
        return step.grad.nonzero
    v, old = (one.scope(schema.EXP_AVG_SQ) for one in (step, step.previous))
    gap = (step.row.optimizer_steps or 0) - (step.previous.row.optimizer_steps or 0)
    # A gradient of zeros moves a weight too, by momentum and decay. Adam's v then only fades.
    faded = v.mean <= 1.001 * old.mean * step.by_group(step.row.group_beta2s) ** gap
    # With no v, decay alone shows in that it shrinks all elements alike.
    now, then = step.pre, step.previous.post
    shrink = 1 - now.norm / then.norm
    ends = (1 - now.max / then.max, 1 - now.min / then.min, 1 - now.mean / then.mean)
    faded |= ~v.present & np.all([np.abs(end - shrink) < 0.1 * shrink for end in ends], axis=0)
    still = np.where(step.pre.present, ~step.moved_unseen, v.present & (v.checksum == old.checksum))
    used: Flags = step.grad.nonzero | ~(still | (faded & step.grad.present))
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
        used = block.grad.nonzero
        if (block.tensors.held & block.tensors.trainable & ~used).any():
            return False
        self.memory(block, "uses", 0)[:] += used[:-1].sum(axis=0)
        return True

    def check(self, step: StepView) -> Finding | None:
        tensors, grad, used = step.tensors, step.grad, _used(step)
        for term in () if step.previous else step.batch.details.get("terms", ()):
            self._reached.update(term.parameters or ())
        current = step.post.present if step.post.present.any() else True  # the model may have dropped some
        idle = self.streaks(step, tensors.held & tensors.trainable & current & ~used)
        rested, longest = self.memory(step, "rested", 0), self.memory(step, "longest", 0)
        np.maximum(longest, rested * used, out=longest)
        rested[:] = idle
        uses = self.memory(step, "uses", 0)
        uses += used
        by_hand = self.memory(step, "by_hand", 0)  # as a router's balancing bias is updated
        if step.previous is not None and step.follows_previous:
            then = step.previous.post
            by_hand[:] = (by_hand + (step.pre.present & then.present & (step.pre.checksum != then.checksum))) * (
                idle > 0
            )
        due = (idle >= self.steps) & (2 * by_hand < idle)
        if not due.any() or self._has_converged(step, uses):
            return None
        # What has rested and come back is used only sometimes, and so are the other experts or heads of its kind.
        sometimes = (longest > 1) | ((uses > 0) & (uses < np.where(longest > 0, self.steps // 2, 3)))
        patient = tensors.experts | _with_any(sometimes, tensors.kinds)
        due &= ~patient | (idle >= np.maximum(25 * self.steps, 10 * longest))
        # A bias before a softmax or a batch norm has a true gradient of 0, while its layer's weight learns.
        due &= ~(grad.present & ~tensors.matrix & _with_any(used & tensors.matrix, tensors.layers))
        if not due.any():
            return None
        place = first(due)
        what = "a gradient of only zeros" if grad.present[place] else "no gradient"
        message = f"it is trainable and has had {what} for {step.steps(idle[place])}{others(due)}"
        severity = None
        if not uses[due].any() and self._is_held_still(step, due, used):
            message, severity = f"{message}, though the loss depends on it: the program seems to hold it still", "info"
        terms = step.batch.details.get("terms", ())
        if uses[place] and grad.present[place] and any(term.has_gradient and term.value == 0 for term in terms[1:]):
            message, severity = f"{message}, while a term of the loss is 0: its weight may have faded out", "info"
        found = self.finding(step, message, place, schema.GRAD, severity, steps=idle[place], tensors=due.sum())
        if not self._reached or uses[place] or step.names[place] in self._reached:
            return found
        advice = _ADVICE_FOR_ADAPTERS if "lora" in step.names[place].lower() else self.advice
        return replace(found, message=f"{message}: the loss's graph does not reach it", advice=advice)

    def _is_held_still(self, step: StepView, due: Flags, used: Flags) -> bool:
        """Return whether the program takes their gradients away, or wipes those of a layer between two that learn."""
        tensors, places = step.tensors, np.flatnonzero(due)
        if not used.any() or not self._reached.issuperset(step.names[place] for place in places):
            return False
        if not step.grad.present[due].any():
            return True
        matrices = np.flatnonzero(tensors.matrix & tensors.held & tensors.trainable)
        around = [*matrices[matrices < places[0]][-1:], *matrices[matrices > places[-1]][:1]]
        is_one_layer = (due == (tensors.layers == tensors.layers[places[0]])).all()
        return bool(is_one_layer and around and used[around].all())

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """A stray gradient is not enough, such as a dead unit gets from an odd sample."""
        place = step.place_of(finding)
        if place is None:
            return None
        if _used(step)[place]:
            return "it gets gradients now" if self.streak(True, "revived") >= 3 else None
        if step.grad.present[place] or self.memory(step, "streaks", 0)[place] >= self.steps:
            self.streak(False, "revived")
        return None

    def _has_converged(self, step: StepView, uses: Floats) -> bool:
        """A hinge loss that has reached 0 leaves zeros everywhere."""
        loss = step.previous.row.loss if step.previous else None
        return step.row.grad_norm == 0 and bool(uses.any()) and (loss is None or abs(loss) < 1e-6)


@dataclass
class _Small(Rule):
    needs_whole = provisional = True
    least_steps = 20

    steps: int = 20

    def lasting(self, step: StepView, small: Flags, clear: Flags, size: Floats) -> Flags:
        """Small for long, and not on the way up, as a layer behind a zero-initialised one is.

        Those that are `clear` are far from small.
        """
        start = self.memory(step, "start", np.nan)
        streaks = self.streaks(step, small & ~(size > 3 * start))
        np.copyto(start, np.where(streaks == 0, np.nan, size), where=streaks <= 1)
        self.streaks(step, step.learning & clear, "recovered")
        return streaks >= self.steps

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        place = step.place_of(finding)
        if place is None or self.memory(step, "recovered", 0)[place] < self.steps:
            return None
        return "its gradient has grown to an ordinary size"


def _share_of_largest(step: StepView | StepBlock) -> Floats:
    rms = np.where(step.learning & step.tensors.matrix, step.grad.used_rms, np.nan)
    share: Floats = rms / np.fmax.reduce(rms, axis=-1, initial=0, keepdims=True)
    return share


@dataclass
class GradVanishing(_Small):
    id = "grad_vanishing"
    order = 890
    advice = (
        "Look for saturated activations or a tiny factor after this layer; add residual connections or normalisation."
    )
    needs = ("grad",)
    explains = frozenset({"grad_below_eps", "no_gradient", "not_updating", "update_lost_to_rounding"})

    ratio: float = 1e-5

    def skim(self, block: StepBlock) -> bool:
        return not (_share_of_largest(block) < self.ratio).any()

    def check(self, step: StepView) -> Finding | None:
        share = _share_of_largest(step)
        due = self.lasting(step, share < self.ratio, share > 100 * self.ratio, share)
        if not due.any():
            return None
        place = highest(-share, due)
        message = f"its gradient has been about {share[place]:.0e} of the largest layer's"
        message += f" for {step.steps(self.steps)}{others(due)}"
        return self.finding(step, message, place, schema.GRAD, ratio=share[place], rms=step.grad.used_rms[place])


@dataclass
class GradBelowEps(_Small):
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
        rms, rows = block.grad.used_rms, (block.previous.row, *block.rows)
        limit = self.ratio * block.by_group("group_epsilons")
        if (block.learning & block.tensors.matrix & (np.fmax(rms, 0) < limit)).any():
            return False
        peak = self.memory(block, "peak", 0.0)
        np.fmax(peak, np.fmax.reduce(rms), out=peak)
        self._first_loss = self._first_loss or next((row.loss for row in rows[:-1] if row.loss), None)
        return True

    def check(self, step: StepView) -> Finding | None:
        v, eps = step.scope(schema.EXP_AVG_SQ), step.by_group(step.row.group_epsilons)
        root = np.sqrt(v.mean * v.numel / np.maximum(v.numel - v.zeros, 1) / step.second_moment_correction)
        small = step.learning & step.tensors.matrix & (np.fmax(root, step.grad.used_rms) < self.ratio * eps)
        peak = self.memory(step, "peak", 0.0)
        np.fmax(peak, step.grad.used_rms, out=peak)
        # Gradients that have shrunk with the loss belong to a run that has converged.
        loss = step.previous.row.loss if step.previous else None
        self._first_loss = self._first_loss or loss
        if loss is None or not self._first_loss or abs(loss) < 0.1 * abs(self._first_loss):
            small &= step.grad.used_rms > 0.1 * peak
        due = self.lasting(step, small, root > 100 * self.ratio * eps, step.grad.used_rms)
        if not due.any():
            return None
        place = highest(-root / eps, due)
        message = (
            f"the root of Adam's v is {root[place]:.1e}, below its epsilon of "
            f"{eps[place]:.0e}, so updates collapse{others(due)}"
        )
        return self.finding(step, message, place, schema.EXP_AVG_SQ, root_v=root[place], epsilon=eps[place])
