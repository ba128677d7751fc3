"""Gradients that are missing, or too small to do anything."""

import re
from dataclasses import dataclass

import numpy as np

from trainprobe.core import schema
from trainprobe.core.batch import Finding, Floats
from trainprobe.rules.rule import Rule, first, highest, others
from trainprobe.rules.view import Flags, StepView


@dataclass
class NoGradient(Rule):
    id = "no_gradient"
    advice = "Look for detach(), no_grad, an unused layer or dead units. If it is meant to rest, freeze it."
    needs = ("grad",)
    least_steps = 20
    explains = frozenset({"grad_vanishing", "grad_below_eps"})
    needs_whole = True

    steps: int = 20

    def check(self, step: StepView) -> Finding | None:
        tensors, grad = step.tensors, step.grad
        current = step.post.present if step.post.present.any() else True  # the model may have dropped some
        idle = self.streaks(step, tensors.held & tensors.trainable & current & ~grad.nonzero)
        rested, longest = self.memory(step, "rested", 0), self.memory(step, "longest", 0)
        np.maximum(longest, rested * grad.nonzero, out=longest)
        rested[:] = idle
        uses = self.memory(step, "uses", 0)
        uses += grad.nonzero
        due = idle >= self.steps
        if not due.any() or self._has_converged(step, uses):
            return None
        # What has rested and come back is used only sometimes, and so are the other experts or heads of its kind.
        sometimes = (longest > 1) | ((uses > 0) & (uses < np.where(longest > 0, self.steps // 2, 3)))
        kinds = [re.sub(r"\d+", "#", name) for name in tensors.names]
        fitful = {kind for kind, flag in zip(kinds, sometimes, strict=True) if flag}
        patient = np.array([kind in fitful or "expert" in kind.lower() for kind in kinds], bool)
        due &= ~patient | (idle >= np.maximum(25 * self.steps, 10 * longest))
        # A bias before a softmax or a batch norm has a true gradient of 0, while its layer's weight learns.
        layers = [name.rpartition(".")[0] for name in tensors.names]
        alive = {layer for layer, flag in zip(layers, grad.nonzero & tensors.matrix, strict=True) if flag}
        due &= ~(grad.present & ~tensors.matrix & np.array([layer in alive for layer in layers], bool))
        if not due.any():
            return None
        place = first(due)
        what = "a gradient of only zeros" if grad.present[place] else "no gradient"
        message = f"it is trainable and has had {what} for {idle[place]} steps{others(due)}"
        return self.finding(step, message, place, schema.GRAD, steps=idle[place], tensors=due.sum())

    def _has_converged(self, step: StepView, uses: Floats) -> bool:
        """A hinge loss that has reached 0 leaves zeros everywhere."""
        loss = step.previous.row.loss if step.previous else None
        return step.row.grad_norm == 0 and bool(uses.any()) and (loss is None or abs(loss) < 1e-6)


@dataclass
class _Small(Rule):
    needs_whole = True
    least_steps = 20

    steps: int = 20

    def lasting(self, step: StepView, small: Flags, size: Floats) -> Flags:
        """Small for long, and not on the way up, as a layer behind a zero-initialised one is."""
        start = self.memory(step, "start", np.nan)
        streaks = self.streaks(step, small & ~(size > 3 * start))
        np.copyto(start, np.where(streaks == 0, np.nan, size), where=streaks <= 1)
        return streaks >= self.steps


def _share_of_largest(step: StepView) -> Floats:
    rms = np.where(step.learning & step.tensors.matrix, step.grad.used_rms, np.nan)
    share: Floats = rms / np.fmax.reduce(rms, initial=0)
    return share


@dataclass
class GradVanishing(_Small):
    id = "grad_vanishing"
    advice = (
        "Look for saturated activations or a tiny factor after this layer; add residual connections or normalisation."
    )
    needs = ("grad",)
    explains = frozenset({"grad_below_eps", "no_gradient", "not_updating", "update_lost_to_rounding"})

    ratio: float = 1e-5

    def check(self, step: StepView) -> Finding | None:
        share = _share_of_largest(step)
        due = self.lasting(step, share < self.ratio, share)
        if not due.any():
            return None
        place = highest(-share, due)
        message = (
            f"its gradient has been about {share[place]:.0e} of the largest layer's for {self.steps} steps{others(due)}"
        )
        return self.finding(step, message, place, schema.GRAD, ratio=share[place], rms=step.grad.used_rms[place])


@dataclass
class GradBelowEps(_Small):
    id = "grad_below_eps"
    advice = "Lower Adam's epsilon, or scale the loss up."
    needs = ("adam",)
    explains = frozenset({"grad_vanishing", "not_updating", "update_lost_to_rounding"})

    ratio: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_loss: float | None = None

    def check(self, step: StepView) -> Finding | None:
        v, eps = step.scope(schema.EXP_AVG_SQ), step.by_group(step.row.group_epsilons)
        correction = step.by_group(
            [b and 1 - b ** (step.row.optimizer_steps or np.inf) for b in step.row.group_beta2s or ()]
        )
        root = np.sqrt(v.mean * v.numel / np.maximum(v.numel - v.zeros, 1) / correction)
        small = step.learning & step.tensors.matrix & (np.fmax(root, step.grad.used_rms) < self.ratio * eps)
        peak = self.memory(step, "peak", 0.0)
        np.fmax(peak, step.grad.used_rms, out=peak)
        # Gradients that have shrunk with the loss belong to a run that has converged.
        loss = step.previous.row.loss if step.previous else None
        self._first_loss = self._first_loss or loss
        if loss is None or not self._first_loss or abs(loss) < 0.1 * abs(self._first_loss):
            small &= step.grad.used_rms > 0.1 * peak
        due = self.lasting(step, small, step.grad.used_rms)
        if not due.any():
            return None
        place = highest(-root / eps, due)
        message = (
            f"the root of Adam's v is {root[place]:.1e}, below its epsilon of "
            f"{eps[place]:.0e}, so updates collapse{others(due)}"
        )
        return self.finding(step, message, place, schema.EXP_AVG_SQ, root_v=root[place], epsilon=eps[place])
