"""Following backward passes: how many there are, which of them reach the step, and when a step's work begins.

A Python hook on every parameter would cost as much as the rest of the probe, so a few carry hooks. They run
around the accumulation of a gradient, outside any compiled graph, and are neither pickled nor copied.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from trainprobe.adapters.source import call_site
from trainprobe.core.batch import StepRow

if TYPE_CHECKING:
    from trainprobe.adapters.torch.source import TorchSource

_WATCHED = 8
_ELEMENTS = 32


def _nodes_made() -> int:
    """Grows by one for each operation that autograd records in this thread."""
    return int(torch._C._autograd._get_sequence_nr())


def _holds_something(gradient: torch.Tensor | None) -> bool:
    """Judged by a few elements. A parameter whose gradient is zero in those has no say."""
    if gradient is None:
        return False
    local = getattr(gradient, "_local_tensor", gradient)
    values = (local._values() if local.is_sparse else local).reshape(-1)
    return any(values[:: len(values) // _ELEMENTS | 1].tolist())


def remove_hooks(parameter: torch.Tensor, *handles: Any) -> None:
    for handle in handles:
        handle.remove()
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if not getattr(parameter, name):
            setattr(parameter, name, None)


class _Nodes(threading.local):
    at_mark = 0
    per_pass = 0.0


class _Sentinel:
    """One watched parameter's passes since the last step."""

    def __init__(self, watch: "BackwardWatch", parameter: torch.Tensor) -> None:
        self._watch, self.parameter = watch, parameter
        self.reset()
        self.passes = watch.passes
        before = torch.utils.hooks.unserializable_hook(lambda _: self._before())
        self._handles = parameter.register_hook(before), parameter.register_post_accumulate_grad_hook(self._after)

    def reset(self) -> None:
        self.passes = self.kept = self.discarded = 0
        self.carried = self.filled = self._adds = False
        self._site: object = None
        self._gradient: weakref.ref[torch.Tensor] | None = None

    def close(self) -> None:
        remove_hooks(self.parameter, *self._handles)

    def _before(self) -> None:
        if torch.compiler.is_compiling():  # compiled autograd traces hooks, and its passes go unseen
            return
        recorder = self._watch.source.recorder
        with recorder:
            self._adds = recorder.due and self._watch.can_judge and _holds_something(self.parameter.grad)

    def _after(self, parameter: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        watch = self._watch
        with watch.source.recorder:
            self.passes += 1
            if self.passes > watch.passes:
                watch.begin_pass(self.passes)
            watch.source.recorder.gradient_made()
            if not watch.source.recorder.due or not watch.can_judge:
                return
            if self._adds:
                self.carried |= self.passes == 1 and watch.has_stepped
            elif self.filled or self.carried:
                # A pass from elsewhere in the program has a purpose of its own: SAM, a GAN, an attack on the input.
                self.discarded += self.kept if watch.site is not None and watch.site == self._site else 0
                self.kept, self.carried = 0, False
            self.kept += 1
            self.filled = self._adds or _holds_something(parameter.grad)
            self._site, self._gradient = (
                watch.site,
                (parameter.grad is not None and weakref.ref(parameter.grad)) or None,
            )

    def outcome(self) -> tuple[int, int, bool] | None:
        """The passes kept and discarded, and whether older ones came along. None if the program set the gradient."""
        gradient = self.parameter.grad
        if self.filled and not _holds_something(gradient):
            return 0, self.kept + self.discarded, False
        if self._gradient is None or self._gradient() is not gradient:
            return None
        return self.kept, self.discarded, self.carried


class BackwardWatch:
    def __init__(self, source: "TorchSource") -> None:
        self.source = source
        self._sentinels: list[_Sentinel] = []
        self.passes = 0  # since the last step
        self.site: object = None  # where the latest pass came from
        self.has_stepped = False
        self.can_judge = True  # whether a parameter's `grad` is where its passes add up
        self._outcome: tuple[int, int, bool] | None = None
        self._marks = self._passes_at_mark = 0
        self._nodes = _Nodes()
        self._nodes.at_mark = _nodes_made()

    def watch(self, parameters: Sequence[Any]) -> None:
        self.close()
        able = [p for p in parameters if p.requires_grad and p.is_leaf and not torch.nn.parameter.is_lazy(p)]
        count = min(len(able), _WATCHED)
        self._sentinels = [_Sentinel(self, able[i * (len(able) - 1) // max(count - 1, 1)]) for i in range(count)]

    def close(self) -> None:
        for sentinel in self._sentinels:
            sentinel.close()
        self._sentinels = []

    def begin_pass(self, passes: int) -> None:
        self.passes = passes
        # A closure's passes are the optimizer's own affair. One before another optimizer's step was for that step.
        recorder = self.source.recorder
        self.site = None if self.source.updated and recorder.in_step else (self._marks, call_site(recorder.thread))
        self.source.on_backward()

    def before_update(self) -> None:
        """Ask the parameters that saw every pass. Most must agree, since one gradient can be zero by chance."""
        outcomes = [one.outcome() for one in self._sentinels if one.passes == self.passes > 0 and one.filled]
        self._outcome = max(outcomes, key=outcomes.count, default=None)

    def note(self, row: StepRow) -> None:
        row.backward_passes = (self.can_judge and self.passes) or None
        if self._outcome is not None:
            row.passes_kept, row.passes_discarded, row.grads_carried = self._outcome

    def reset(self) -> None:
        self.passes, self._passes_at_mark, self._outcome, self.has_stepped = 0, 0, None, True
        for sentinel in self._sentinels:
            sentinel.reset()

    def mark(self) -> None:
        nodes = _nodes_made()
        if nodes > self._nodes.at_mark:
            latest = (nodes - self._nodes.at_mark) / max(self.passes - self._passes_at_mark, 1)
            self._nodes.per_pass = min(latest, self._nodes.per_pass or latest)
        self._nodes.at_mark, self._passes_at_mark = nodes, self.passes
        self._marks += 1

    def busy(self) -> bool | None:
        """A forward pass shows in the operations recorded. A few may as well be a `loss.mean()` after the step."""
        if self.passes > self._passes_at_mark:
            return True
        made = _nodes_made() - self._nodes.at_mark
        return True if 0 < 0.75 * self._nodes.per_pass <= made else None if made else False
