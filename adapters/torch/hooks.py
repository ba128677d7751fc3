"""Seeing a PyTorch optimizer's steps: through its hooks, or a patch of `step` where it has none."""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trainprobe.core.patch import intercept
from trainprobe.adapters.torch.optimizers import has_hooks, own_groups
from trainprobe.core.step import WHOLE, Flags

if TYPE_CHECKING:
    from trainprobe.adapters.torch.source import TorchSource

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_HOOK_CALLER = "wrapper", sys.modules[torch.optim.Optimizer.__module__].__file__


class StepHooks:
    """The gradient is read where the update takes it: at the innermost `step`, after its closure if it has one."""

    def __init__(self, source: "TorchSource") -> None:
        self._source = source
        self.calls = 0
        self._thread: int | None = None
        self._hooked: list[tuple[weakref.ref[Any], int]] = []
        self._open: list[bool] = []  # the levels of the step under way, True for those that hooks opened
        self._awaits_closure: int | None = None
        self._inner_steps = False  # whether an inner optimizer's `step` has ever been seen
        self._wrapper_updates = False  # whether the wrapper has been seen to change the weights by itself
        self._checksum: int | None = None
        self._by_hand = 0

    def install(self, undo: ExitStack) -> None:
        source = self._source
        levels = list(enumerate(source.inner()))
        if source.optimizer is not None and levels[0][1] is not source.optimizer:
            levels.append((WHOLE, source.optimizer))
        for part, optimizer in levels:
            if has_hooks(optimizer):
                self._hook(optimizer, part, undo)
            else:
                self._patch(optimizer, part, undo)

    def _hook(self, optimizer: Any, part: int, undo: ExitStack) -> None:
        def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            return self._before(optimizer, part, args, kwargs, hooked=True)

        handle = optimizer.register_step_pre_hook(torch.compiler.disable(before))
        undo.callback(handle.remove)
        self._hooked.append((weakref.ref(optimizer), handle.id))
        undo.callback(optimizer.register_step_post_hook(torch.compiler.disable(lambda *_: self._after(True))).remove)

    def _patch(self, optimizer: Any, part: int, undo: ExitStack) -> None:
        """The class is patched, since an attribute of the instance would be pickled and copied with it."""
        identity = id(optimizer)
        own = "step" in getattr(optimizer, "__dict__", {})  # as after a scheduler has wrapped it
        before, after = torch.compiler.disable(self._before), torch.compiler.disable(self._after)

        def around(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not own and id(args[0]) != identity:
                return call(*args, **kwargs)
            args, kwargs = before(None, part, (None, *args) if own else args, kwargs, hooked=False)
            finished = False
            try:
                result = call(*args[own:], **kwargs)
                finished = True
                return result
            finally:
                after(finished)

        undo.callback(intercept(optimizer if own else type(optimizer), "step", around))

    def stay_last(self) -> None:
        """A pre-hook that the user adds later may change gradients, and must run before ours."""
        for reference, key in self._hooked if not self._open else ():
            if (optimizer := reference()) is not None and key in optimizer._optimizer_step_pre_hooks:
                optimizer._optimizer_step_pre_hooks.move_to_end(key)

    def _before(
        self, optimizer: Any, part: int, args: tuple[Any, ...], kwargs: dict[str, Any], hooked: bool
    ) -> Arguments:
        source = self._source
        with source.recorder:
            if not self._enter(hooked):
                return args, kwargs
            self.calls += 1
            if part != WHOLE:
                source.updated = self._inner_steps = True
            elif self._inner_steps:
                return args, kwargs
            elif not self._wrapper_updates:
                self._checksum = source.recorder.checksum()
            if not source.recorder.recording:
                return args, kwargs
            source.scaling.before_update(optimizer or args[0])
            by_position = len(args) > 1 and callable(args[1]) and not isinstance(args[1], torch.nn.Module)
            if not by_position and not callable(kwargs.get("closure")):
                self._read(part)
            elif by_position:
                args = (args[0], self._reading_after(args[1], part), *args[2:])
            else:
                kwargs = {**kwargs, "closure": self._reading_after(kwargs["closure"], part)}
        return args, kwargs

    def _reading_after(self, closure: Callable[..., Any], part: int) -> Callable[..., Any]:
        read = torch.compiler.disable(self._read)
        self._awaits_closure = part

        def closure_then_read(*args: Any, **kwargs: Any) -> Any:
            result = closure(*args, **kwargs)
            read(part)
            return result

        return closure_then_read

    def _after(self, finished: bool) -> None:
        source = self._source
        if self._thread != threading.get_ident() or not self._open:
            return
        try:
            with source.recorder:
                if self._awaits_closure is not None and finished:
                    self._read(self._awaits_closure, late=True)
                if not finished:
                    self._unwind()
                    source.updated &= self._by_hand > 0
                elif not self._inner_steps:
                    self._wrapper_updates = self._wrapper_updates or self._checksum != source.recorder.checksum()
                    source.updated = self._wrapper_updates
        finally:
            self._leave()

    def _enter(self, hooked: bool, keep_momentum: bool = False) -> bool:
        """False if another thread is inside a step of the same optimizer."""
        source, thread = self._source, threading.get_ident()
        if self._open and self._open[-1]:
            # No hook runs when `step` raises, so see whether the levels that hooks opened are still on the stack.
            frame = sys._current_frames().get(self._thread or thread)
            if _hooked_calls(frame) - (hooked and thread == self._thread) < sum(self._open):
                self._unwind()
        if self._open and thread != self._thread:
            source.recorder.overlapped = True
            source.recorder.miss(1, "two threads stepped the same optimizer at once")
            return False
        self._thread = thread
        source.enter(keep_momentum)
        self._open.append(hooked)
        return True

    def _leave(self) -> None:
        self._open.pop()
        self._source.leave()

    def _unwind(self) -> None:
        """Close the levels that an exception has left open. Their update did not happen."""
        while self._open and self._open[-1]:
            self._source.updated, self._awaits_closure = False, None
            self._leave()

    def _read(self, part: int, late: bool = False) -> None:
        source = self._source
        self._awaits_closure = None
        with source.recorder:
            if not late:
                source.recorder.read_learning_rates()
                if source.recorder.recording and part <= 0:
                    source.backward.before_update()
            source.recorder.gradients(part, self._within(part), late)

    def _within(self, part: int) -> Flags | None:
        """The parameters of one inner optimizer among several. The first also stands for those that none holds."""
        inner = self._source.inner()
        if part == WHOLE or len(inner) == 1:
            return None
        owners = {id(p): i for i, one in reversed(list(enumerate(inner))) for g in own_groups(one) for p in g["params"]}
        return np.array([owners.get(id(tensor), 0) == part for tensor in self._source.roster().parameters], bool)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def skip(self) -> None:
        """A scaler has passed over the step."""
        with self._source.recorder:
            if self._enter(hooked=False):
                try:
                    self._source.updated = self._source.skipped = True
                    for part in range(len(self._source.inner())):
                        self._read(part)
                finally:
                    self._leave()

    def open_by_hand(self) -> None:
        if self._enter(hooked=False, keep_momentum=not self._inner_steps):
            self._by_hand += 1
            self.gradients_changed()

    def gradients_changed(self) -> None:
        """In a step by hand, the update may come at any moment, and clear the gradients after it."""
        if self._by_hand and not self._inner_steps:
            self._read(WHOLE, late=True)

    def after_backward(self) -> None:
        self.stay_last()
        if self._by_hand and not self._inner_steps and self._source.recorder.recording:
            torch.autograd.Variable._execution_engine.queue_callback(self.gradients_changed)

    def close_by_hand(self, counts: bool) -> None:
        if not self._by_hand or self._thread != threading.get_ident():
            return
        self._unwind()
        try:
            if counts and not self._source.updated:
                self._read(WHOLE, late=True)
        finally:
            self._by_hand -= 1
            self._source.updated = counts
            self._leave()


def _hooked_calls(frame: FrameType | None) -> int:
    count = 0
    while frame is not None:
        count += (frame.f_code.co_name, frame.f_code.co_filename) == _HOOK_CALLER
        frame = frame.f_back
    return count
