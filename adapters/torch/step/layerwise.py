"""Making one step of many optimizers' updates, where the program and no wrapper calls each of them.

GaLore, APOLLO and torchtune give each parameter an optimizer, and step it inside the backward pass.
"""

import threading
from collections.abc import Callable
from typing import Any

from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer, gradients_of
from trainprobe.adapters.torch.step.wrappers import own_groups
from trainprobe.core.pause import PAUSE
from trainprobe.core.runtime.hooks import StepHooks


class LayerwiseStep:
    """Groups the updates of many per-layer optimizers into one step.

    The first update begins the step. It ends with its backward pass, or else with the last gradient's update.
    """

    def __init__(self, hooks: StepHooks, view: TorchOptimizer) -> None:
        self._hooks, self._view = hooks, view
        self.lock = threading.RLock()  # each device's backward pass has a thread of its own
        self.is_open = False
        self._backward_threads: set[int] = set()  # the threads that are in `backward`
        self._ending_thread: int | None = None  # the thread whose backward pass ends the step
        self._awaited: set[int] | None = None  # outside a pass, the ids of the optimizers that have yet to step
        self._has_no_step = not callable(getattr(view.instance, "step", None))
        self._end = _compat.disable(self.end)
        _compat.never_compile(self._around_backward)
        hooks.recorder.undo.callback(patches.BACKWARD.apply(self._around_backward))

    def groups_updates(self) -> bool:
        """Return whether an update at this moment is one of many: inside backward, or with no wrapper `step` at all."""
        return self._has_no_step or _compat.in_backward()

    def before_update(self, optimizer: Any) -> None:
        """Begin a step if this optimizer's update is the first of one. If it updates again, end the open step first."""
        if self._awaited is not None and id(optimizer) not in self._awaited:
            if not _has_gradient(optimizer):
                return
            self.end()
        if self.is_open or self._hooks.depth or not (_compat.in_backward() or _has_gradient(optimizer)):
            return
        recorder, thread = self._hooks.recorder, threading.get_ident()
        callers = [
            *(self._backward_threads & {thread}),
            *(self._backward_threads & {recorder.thread}),
            *self._backward_threads,
        ]
        self.is_open = True
        self._hooks.enter()
        self._hooks.updated = True
        if not _compat.in_backward():
            self._awaited = {id(inner) for inner in self._view.inner() if _has_gradient(inner)}
        elif callers:
            self._ending_thread = recorder.thread = callers[0]
        else:  # this pass began before the probe did, or by another way
            _compat.after_backward(self._end)

    def after_update(self, optimizer: Any) -> None:
        """Note that the optimizer has updated, and end the step if it was the last one awaited."""
        if self._awaited is not None:
            self._awaited.discard(id(optimizer))
            if not self._awaited:
                self.end()

    def end(self) -> None:
        """End the open step, if there is one.

        A pass that raises halfway has made a step too, since some weights have changed.
        """
        if self.is_open:
            self.is_open, self._ending_thread, self._awaited = False, None, None
            self._hooks.leave()

    def _around_backward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `torch.autograd.backward`, and then end the step that updates inside it have begun."""
        if _compat.is_compiling() or PAUSE.is_on or _compat.in_backward():
            return call(*args, **kwargs)
        thread = threading.get_ident()
        if self.is_open and self._hooks.recorder.thread == thread:
            self._end()
        try:
            self._backward_threads.add(thread)
            return call(*args, **kwargs)
        finally:
            self._backward_threads.discard(thread)
            if self._ending_thread == thread:
                self._end()


def _has_gradient(optimizer: Any) -> bool:
    """Return whether any of the optimizer's parameters has a gradient."""
    return any(grad is not None for group in own_groups(optimizer) for grad in gradients_of([*group["params"]]))
