"""Seeing a PyTorch optimizer's steps: through its hooks, or a patch of `step` where it has none."""

import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trainprobe.adapters.common.optimizer import count_column, diagnostics, group_columns, reference_to
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.device.arrays import allocated_bytes
from trainprobe.adapters.torch.step.backward import BackwardWatch
from trainprobe.adapters.torch.step.layerwise import LayerwiseStep
from trainprobe.adapters.torch.step.no_training import HIDING_SHAPE_INFERENCE, is_idle_update
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer
from trainprobe.adapters.torch.step.scaling import Scaling
from trainprobe.adapters.torch.step.skipping import Skipping
from trainprobe.adapters.torch.step.wrappers import attributes, has_hooks
from trainprobe.core.interrupts import own_faults
from trainprobe.core.pause import PAUSE
from trainprobe.core.plan.reading import Reading
from trainprobe.core.plan.record import WHOLE, StepRecord
from trainprobe.core.runtime.hooks import StepHooks, UpdateGate
from trainprobe.core.runtime.recorder import Recorder

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Closure:
    """Stands in for a closure, attributes and all, and reads the gradients after each call."""

    def __init__(self, closure: Callable[..., Any], then: Callable[[], None]) -> None:
        self.__wrapped__, self._then = closure, torch.compiler.disable(then)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        self._then()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


@dataclass
class _Level:
    """One call within the step under way."""

    hooked: bool  # opened by a hook, so that nothing of ours runs if it raises
    part: int | None = None  # whose gradients a backward pass inside it changes
    awaits_closure: bool = False


class TorchHooks(StepHooks):
    """The gradient is read where the update takes it: at the innermost `step`, and after any backward pass in it."""

    def __init__(self, view: TorchOptimizer) -> None:
        super().__init__(view.source)
        self._view = view
        self.calls = 0
        self._thread: int | None = None
        self._followed: list[Callable[[], Any]] = []
        self._hooked: list[tuple[Callable[[], Any], int]] = []
        self._open: list[_Level] = []
        self._inner_steps = False  # whether the latest update was made by an inner optimizer's `step`
        self._wrapper_updates = False  # whether the wrapper made it by itself
        self._weights: Reading | None = None  # as a wrapper's step found them
        self._by_hand = 0
        self._skipping: Skipping | None = None
        self._layerwise: LayerwiseStep | None = None  # if it holds several optimizers
        self._is_layerwise = self._wrapper_is_idle = False  # what the latest step, and its `step` since, have shown

    def install(self, recorder: Recorder, on_dropped: Callable[[], None]) -> None:
        self._view.reader.warn = recorder.warn
        self._view.prepare()
        self._follow(recorder.undo)
        self._scaling = Scaling(self._view, recorder, self)
        self._backward = BackwardWatch(self._view, recorder, self._on_backward)
        recorder.undo.callback(self._backward.close)
        recorder.undo.callback(HIDING_SHAPE_INFERENCE.add(self))
        self._view.when_dropped(on_dropped, recorder.undo)

    @property
    def no_gate(self) -> str | None:
        if self._view.instance is None:
            return "there is no optimizer"
        if obstacle := _compat.no_passes() or _compat.no_function_modes() or _compat.no_operations():
            return obstacle
        return "FSDP1 is not supported; FSDP2 is" if any(map(_compat.is_fsdp1, self._view.held())) else None

    def set_gate(self, gate: UpdateGate) -> None:
        super().set_gate(gate)
        self._skipping = Skipping(self._view, self.recorder.undo) if self.recorder.is_guarded else None

    def describe(self, record: StepRecord) -> Mapping[str, Any]:
        view, columns = self._view, record.columns
        self._scaling.describe(record)
        self._backward.describe(record)
        columns["eval_mode"], columns["device_memory_bytes"] = (
            view.model.in_eval_mode(),
            allocated_bytes(view.held_devices),
        )
        if view.class_names:
            columns["optimizer_class"] = view.class_names
            record.later += ((group_columns, view.group_constants()),)
        record.later += ((count_column, view.count()),)
        return diagnostics(view.optimizers(), self.recorder.warn)

    def reset(self) -> None:
        try:
            if self._skipping is not None and self.gate is not None:
                self._skipping.step_ended(self.gate.has_left_out, wipes=not self.gate.stops)
            self._view.model.catalog.step_ended()
            self._scaling.reset()
            self._backward.reset()
        except own_faults() as error:
            self.recorder.failed(error)

    def mark(self) -> None:
        self._backward.mark()

    def busy(self) -> bool | None:
        return self._backward.busy()

    def doubt_of_forward_pass(self) -> Callable[[], bool] | None:
        return self._backward.doubt_of_forward_pass()

    def close_failed_step(self) -> None:
        if self._layerwise is not None:
            self._layerwise.end()
        self._depth()

    def _follow(self, undo: ExitStack) -> None:
        """May be called again, for the optimizers that a wrapper has made since."""
        if self._layerwise is None and len(self._view.parts) > 1 and not _compat.no_passes():
            self._layerwise = LayerwiseStep(self, self._view)
        for optimizer in (*self._view.inner(), self._view.instance):
            if optimizer is not None and not any(known() is optimizer for known in self._followed):
                self._followed = [*(known for known in self._followed if known() is not None), reference_to(optimizer)]
                if has_hooks(optimizer) and patches.calls_its_hooks(optimizer):
                    self._hook(optimizer, undo)
                elif hasattr(type(optimizer), "step") or "step" in attributes(optimizer):  # else it only passes it on
                    self._patch(optimizer, undo)

    def _hook(self, optimizer: Any, undo: ExitStack) -> None:
        before = _compat.disable(partial(self._before, hooked=True))
        after = _compat.disable(self._after_hook)
        undo.callback(patches.STEP_HOOKS.apply(optimizer, before, after))
        undo.callback(patches.STATE_DICT_HOOK.apply(optimizer, lambda _: self.recorder.before_checkpoint()))
        self._hooked.append((reference_to(optimizer), next(reversed(_compat.step_pre_hooks(optimizer)))))

    def _patch(self, optimizer: Any, undo: ExitStack) -> None:
        reference = reference_to(optimizer)
        own = "step" in getattr(optimizer, "__dict__", {})  # as after a scheduler has wrapped it
        depth, before = torch.compiler.disable(self._depth), torch.compiler.disable(self._before)
        after, unwind = torch.compiler.disable(self._after), torch.compiler.disable(self._unwind)

        def around(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not own and args[0] is not reference():
                return call(*args, **kwargs)
            level = depth()
            try:
                args, kwargs = before(reference(), (None, *args) if own else args, kwargs, hooked=False)
                result = call(*args[own:], **kwargs)
                after(reference(), level)
                return result
            finally:
                unwind(level)

        undo.callback(patches.WRAPPER_STEP.apply(around, optimizer if own else type(optimizer)))

    def _stay_last(self) -> None:
        """A pre-hook that the user adds later may change gradients, and must run before ours."""
        for reference, key in self._hooked:
            if (optimizer := reference()) is not None and key in (hooks := _compat.pre_hooks_of(optimizer)):
                hooks.move_to_end(key)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], hooked: bool) -> Arguments:
        recorder = self.recorder
        if PAUSE.is_on:
            return args, kwargs
        with recorder:
            if self._layerwise is not None and self._passes_as_layerwise(self._layerwise, optimizer):
                return args, kwargs
            if not recorder.numbers.ended and not (self._open or recorder.passes_begun) and is_idle_update(optimizer):
                recorder.numbers.note_idle_update()
                return args, kwargs
            if not self._open and recorder.has_users_monitors:  # its `before_step` may ask for gradients
                self._scaling.before_update(optimizer, kwargs.get("grad_scaler"))
            level = self._enter(hooked)
            if level is None or not recorder.active:
                return args, kwargs
            self.calls += 1
            part = self._view.parts.get(id(optimizer), WHOLE)
            if part != WHOLE:
                self.updated, self._inner_steps, self._wrapper_updates = True, True, False
                self._is_layerwise = self._wrapper_is_idle = False
            else:
                self._view.look_inside()
                self._follow(recorder.undo)
                self._weights = None if recorder.record is None else recorder.record.weights_before
                if self._inner_steps:
                    return args, kwargs
                if self._weights is None and not self._wrapper_updates:
                    self._weights = recorder.weights.read()
            scaler, closure = map(kwargs.get, ("grad_scaler", "closure"))
            if recorder.record is None:
                recorder.unrecorded.overflow_flags = self._scaling.overflow_flags(optimizer, scaler)
                if self.gate is None or not self.gate.is_needed:
                    return args, kwargs
            self._scaling.before_update(optimizer, scaler)
            by_position = args[1:] != () and callable(args[1]) and not isinstance(args[1], torch.nn.Module)
            level.part, level.awaits_closure = part, by_position or (closure is not None and callable(closure))
            if not level.awaits_closure:
                self._read(part)
                if self.gate is not None:
                    self._judge()
            elif by_position:
                args = (args[0], _Closure(args[1], partial(self._after_closure, level, part)), *args[2:])
            else:
                kwargs = {**kwargs, "closure": _Closure(kwargs["closure"], partial(self._after_closure, level, part))}
        return args, kwargs

    def _passes_as_layerwise(self, layerwise: LayerwiseStep, optimizer: Any) -> bool:
        """Follow an update that is one of many in a step. Return whether there is no more to do about this call."""
        if (part := self._view.parts.get(id(optimizer), WHOLE)) == WHOLE:
            layerwise.end()
            is_idle, self._wrapper_is_idle = self._wrapper_is_idle, self._is_layerwise
            return is_idle
        if not layerwise.takes_updates() or self._is_captured():
            return False
        with layerwise.lock:
            self.calls += 1
            layerwise.before_update(optimizer)
            if self.depth:
                self.updated = self._inner_steps = self._is_layerwise = True
                self._read_part(part, late=False)
                if self.gate is not None and self.gate.has_left_out and self._skipping is not None:
                    self._skipping.begin(None)
                self._judge()
        return True

    def _after_closure(self, level: _Level, part: int) -> None:
        level.part, level.awaits_closure = None, False
        self._read(part)
        self._judge()

    def _judge(self) -> None:
        if self.gate is not None and self.leaves_out(*self._scaling.scale_and_norm()) and self._skipping is not None:
            self._skipping.begin(self._scaling.scaler)

    def _after_layerwise(self, layerwise: LayerwiseStep, optimizer: Any) -> bool:
        """Return whether the update that has ended was one of many in a step."""
        if PAUSE.is_on or id(optimizer) not in self._view.parts or not layerwise.takes_updates():
            return False
        with layerwise.lock:
            if self._skipping is not None and self.gate is not None:
                self._skipping.hand_back(wipes=not self.gate.stops)
            layerwise.after_update(optimizer)
        return True

    def _after(self, optimizer: Any, depth: int) -> None:
        """The patched call that opened the level at `depth` has returned."""
        if self._layerwise is not None and self._after_layerwise(self._layerwise, optimizer):
            return
        if not PAUSE.is_on and self._thread == threading.get_ident() and depth < len(self._open):
            self._unwind(depth + 1)
            self._after_hook()

    def _after_hook(self, optimizer: Any = None, *_: Any) -> None:
        """The call that opened the innermost level has returned."""
        if self._layerwise is not None and self._after_layerwise(self._layerwise, optimizer):
            return
        if PAUSE.is_on or self._thread != threading.get_ident() or not self._open:
            return
        try:
            if self._open[-1].awaits_closure:
                self._read(self._open[-1].part or 0, late=True)
            if not self.updated and self.recorder.active and not self._by_hand:
                self._see_if_wrapper_updated()
        except own_faults() as error:
            self.recorder.failed(error)
        finally:
            self._leave()

    def _see_if_wrapper_updated(self) -> None:
        """A call that reaches no inner optimizer is a step only if it changes the weights."""
        if self._wrapper_updates or (self._weights is not None and self.recorder.weights.have_changed(self._weights)):
            if self._inner_steps:
                self._read(WHOLE, late=True)
            self.updated, self._inner_steps, self._wrapper_updates = True, False, True
            self._wrapper_is_idle = False

    def _depth(self, hooked: bool = False) -> int:
        """No hook runs when `step` raises, so see whether the levels that hooks opened are still on the stack."""
        if self._open and self._open[-1].hooked:
            here = self._thread == threading.get_ident()
            running = patches.hooked_steps(sys._current_frames().get(self._thread or 0)) - (hooked and here)
            while self._open and self._open[-1].hooked and running < sum(level.hooked for level in self._open):
                self.updated = False
                self._leave()
        return len(self._open)

    def _is_captured(self) -> bool:
        if is_captured := self._view.reader.capturing():
            self.recorder.warn("a step that is replayed from a graph is recorded only inside `with probe.step():`")
        return is_captured

    def _enter(self, hooked: bool, gradients_come_late: bool = False) -> _Level | None:
        """None if it is no step that runs now, or if another thread is inside a step of the same optimizer."""
        thread = threading.get_ident()
        if self._is_captured():
            return None
        if self._open and self._depth(hooked) and thread != self._thread:
            self.recorder.overlapped = True
            self.recorder.miss(1, "two threads stepped the same optimizer at once")
            return None
        self._thread, self.depth = thread, len(self._open)  # an interrupt may have come between the two counts
        self.enter(gradients_come_late)
        self._open += (level := _Level(hooked),)
        return level

    def _leave(self) -> None:
        self.depth = len(self._open)
        del self._open[-1]
        self.leave()

    def _unwind(self, depth: int) -> None:
        """Close the levels from `depth` on, which an exception has left open. Their update did not happen."""
        while len(self._open) > depth and self._thread == threading.get_ident():
            self.updated = False
            self._leave()

    def _read(self, part: int, late: bool = False) -> None:
        try:
            if not late and self.recorder.record is not None:
                self.recorder.read_learning_rates()
                if part <= 0:
                    self._backward.before_update()
            if part == WHOLE or self._view.is_single:
                self.recorder.gradients(part, None, late)
            else:
                self._read_part(part, late)
        except own_faults() as error:
            self.recorder.failed(error)

    def _read_part(self, part: int, late: bool) -> None:
        if (record := self.recorder.record) is not None and record.keys is not None:
            with self._view.one_part(part, record.keys.params) as within:
                self.recorder.gradients(part, within, late)

    def skip(self) -> None:
        """A scaler has passed over the step."""
        with self.recorder:
            if self._enter(hooked=False):
                try:
                    self.updated = self.skipped = True
                    for part in range(len(self._view.inner())):
                        self._read(part)
                    self._judge()
                finally:
                    self._leave()

    def open_by_hand(self) -> None:
        if self._enter(hooked=False, gradients_come_late=not self._inner_steps):
            self._by_hand += 1
            self.gradients_changed()

    def gradients_changed(self) -> None:
        """In a step by hand, the update may come at any moment, and clear the gradients after it."""
        if self._by_hand and not self._inner_steps:
            self._read(WHOLE, late=True)

    def _on_backward(self) -> bool:
        """Called as a pass begins. Returns whether the optimizer has asked for it, through a closure."""
        in_closure = self.updated and self.recorder.in_step
        self._scaling.pass_begins()
        if not self._open or not self._depth():
            self._stay_last()
        elif self.recorder.record is not None and _compat.after_backward:
            self._read_after_backward()
        return in_closure

    def _read_after_backward(self) -> None:
        level, queue = self._open[-1], _compat.after_backward
        if level.part is not None and not level.awaits_closure:  # a `step(loss)` that runs the pass itself
            queue(partial(self._read, level.part))
        elif self._by_hand:
            queue(self.gradients_changed)

    def close_by_hand(self, counts: bool) -> None:
        if not self._by_hand or self._thread != threading.get_ident():
            return
        try:
            self._depth()
            if counts and not self.updated:
                self._read(WHOLE, late=True)
        finally:
            self._by_hand -= 1
            self.updated = counts
            self._leave()
