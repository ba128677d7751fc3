"""Detects a PyTorch optimizer's steps: through its hooks, or a patch of `step` where it has none."""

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
    """Wraps an optimizer's closure, attributes and all, so that the gradients are read after each call."""

    def __init__(self, closure: Callable[..., Any], after_call: Callable[[], None]) -> None:
        self.__wrapped__, self._after_call = closure, torch.compiler.disable(after_call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the closure, then the callback, and return the closure's result."""
        result = self.__wrapped__(*args, **kwargs)
        self._after_call()
        return result

    def __getattr__(self, name: str) -> Any:
        """Return the wrapped closure's attribute."""
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


@dataclass
class _StepCall:
    """One of the nested `step` calls that make up the step under way."""

    hooked: bool  # opened by a pre-hook, so that no trainprobe code runs if the call raises
    part: int | None = None  # the inner optimizer whose gradients a backward pass inside the call changes
    awaits_closure: bool = False


class TorchHooks(StepHooks):
    """Detects a PyTorch optimizer's steps, and tells the recorder when to read the gradients.

    They are read where the update takes them: at the innermost `step`, and after any backward pass inside it.
    """

    def __init__(self, view: TorchOptimizer) -> None:
        super().__init__(view.source)
        self._view = view
        self.calls = 0
        self._thread: int | None = None
        self._followed: list[Callable[[], Any]] = []
        self._hooked: list[tuple[Callable[[], Any], int]] = []
        self._open_calls: list[_StepCall] = []
        self._inner_steps = False  # whether the latest update was made by an inner optimizer's `step`
        self._wrapper_updates = False  # whether the wrapper made it by itself
        self._weights_before: Reading | None = None  # the weights as a wrapper's `step` found them
        self._manual_step_depth = 0
        self._skipping: Skipping | None = None
        self._layerwise: LayerwiseStep | None = None  # set if the optimizer holds several optimizers
        # Whether the latest step was made of per-layer updates, and whether a call of the wrapper's `step` has followed
        # it.
        self._is_layerwise = self._wrapper_is_idle = False

    def install(self, recorder: Recorder, on_dropped: Callable[[], None]) -> None:
        """Hook the optimizer, the loss scalers and backward passes for `recorder`.

        `on_dropped` is called once the program has dropped the optimizer.
        """
        self._view.reader.warn = recorder.warn
        self._view.prepare()
        self._hook_optimizers(recorder.undo)
        self._scaling = Scaling(self._view, recorder, self)
        self._backward = BackwardWatch(self._view, recorder, self._on_backward)
        recorder.undo.callback(self._backward.close)
        recorder.undo.callback(HIDING_SHAPE_INFERENCE.add(self))
        self._view.when_dropped(on_dropped, recorder.undo)

    @property
    def gate_obstacle(self) -> str | None:
        """Return why this optimizer's updates cannot be checked or skipped just before they happen, or None."""
        if self._view.instance is None:
            return "there is no optimizer"
        if obstacle := _compat.no_passes() or _compat.no_function_modes() or _compat.no_operations():
            return obstacle
        return "FSDP1 is not supported; FSDP2 is" if any(map(_compat.is_fsdp1, self._view.held())) else None

    def set_gate(self, gate: UpdateGate) -> None:
        """Set the gate that is asked before each update, and prepare to skip updates if steps are judged."""
        super().set_gate(gate)
        self._skipping = Skipping(self._view, self.recorder.undo) if self.recorder.is_judged_before_update else None

    def describe(self, record: StepRecord) -> Mapping[str, Any]:
        """Fill in a finished step's record: scaling, passes, memory, optimizer settings and update count.

        Return the optimizer's own diagnostics, to be logged.
        """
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
        """Clear what was noted for the step that has ended, and restore what a skipped update set aside."""
        try:
            if self._skipping is not None and self.gate is not None:
                self._skipping.step_ended(self.gate.has_left_out, wipes=not self.gate.stops)
            self._view.model.catalog.step_ended()
            self._scaling.reset()
            self._backward.reset()
        except own_faults() as error:
            self.recorder.failed(error)

    def mark(self) -> None:
        """Note that a step has ended, of this optimizer or of another in the same thread."""
        self._backward.mark()

    def busy(self) -> bool | None:
        """Return whether a forward or backward pass has run since the last step, or None if that is unclear."""
        return self._backward.busy()

    def validation_pass_test(self) -> Callable[[], bool] | None:
        """Return a later test of whether the forward pass seen so far was no part of the step, or None."""
        return self._backward.validation_pass_test()

    def close_failed_step(self) -> None:
        """Close a step that an exception has left open."""
        if self._layerwise is not None:
            self._layerwise.end()
        self._close_failed_calls()

    def _hook_optimizers(self, undo: ExitStack) -> None:
        """Hook or patch the `step` of the optimizer and of each one inside it.

        This may be called again, for the optimizers that a wrapper has created since.
        """
        if self._layerwise is None and len(self._view.parts) > 1 and not _compat.no_passes():
            self._layerwise = LayerwiseStep(self, self._view)
        for optimizer in (*self._view.inner(), self._view.instance):
            if optimizer is not None and not any(reference() is optimizer for reference in self._followed):
                self._followed = [
                    *(reference for reference in self._followed if reference() is not None),
                    reference_to(optimizer),
                ]
                if has_hooks(optimizer) and patches.calls_its_hooks(optimizer):
                    self._add_hooks(optimizer, undo)
                # Otherwise the wrapper only forwards `step` to the optimizer inside it.
                elif hasattr(type(optimizer), "step") or "step" in attributes(optimizer):
                    self._patch_step(optimizer, undo)

    def _add_hooks(self, optimizer: Any, undo: ExitStack) -> None:
        """Register the step hooks and the `state_dict` hook on an optimizer."""
        before = _compat.disable(partial(self._before, hooked=True))
        after = _compat.disable(self._after_hook)
        undo.callback(patches.STEP_HOOKS.apply(optimizer, before, after))
        undo.callback(patches.STATE_DICT_HOOK.apply(optimizer, lambda _: self.recorder.before_checkpoint()))
        self._hooked.append((reference_to(optimizer), next(reversed(_compat.step_pre_hooks(optimizer)))))

    def _patch_step(self, optimizer: Any, undo: ExitStack) -> None:
        """Wrap the `step` method of an optimizer that does not support hooks."""
        reference = reference_to(optimizer)
        is_on_instance = "step" in getattr(optimizer, "__dict__", {})  # as after a scheduler has wrapped it
        close_failed_calls, before = (
            torch.compiler.disable(self._close_failed_calls),
            torch.compiler.disable(self._before),
        )
        after, unwind = torch.compiler.disable(self._after_patched_step), torch.compiler.disable(self._unwind)

        def around(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            """Run the optimizer's `step` between the callbacks that hooks would have called."""
            if not is_on_instance and args[0] is not reference():
                return call(*args, **kwargs)
            depth = close_failed_calls()
            try:
                args, kwargs = before(reference(), (None, *args) if is_on_instance else args, kwargs, hooked=False)
                result = call(*args[is_on_instance:], **kwargs)
                after(reference(), depth)
                return result
            finally:
                unwind(depth)

        undo.callback(patches.WRAPPER_STEP.apply(around, optimizer if is_on_instance else type(optimizer)))

    def _move_pre_hooks_last(self) -> None:
        """Move trainprobe's pre-hooks to the end, since one that the user adds later may change the gradients."""
        for reference, key in self._hooked:
            if (optimizer := reference()) is not None and key in (hooks := _compat.pre_hooks_of(optimizer)):
                hooks.move_to_end(key)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], hooked: bool) -> Arguments:
        """Handle the start of a `step` call: begin the step, read the gradients, and ask the gate about the update.

        Return the call's arguments. A closure among them is wrapped, so that the gradients are read after it instead.
        """
        recorder = self.recorder
        if PAUSE.is_on:
            return args, kwargs
        with recorder:
            if self._layerwise is not None and self._before_layerwise(self._layerwise, optimizer):
                return args, kwargs
            if (
                not recorder.numbers.ended
                and not (self._open_calls or recorder.passes_begun)
                and is_idle_update(optimizer)
            ):
                recorder.numbers.note_idle_update()
                return args, kwargs
            if not self._open_calls and recorder.has_user_monitors:  # its `before_step` may ask for gradients
                self._scaling.before_update(optimizer, kwargs.get("grad_scaler"))
            step_call = self._enter_call(hooked)
            if step_call is None or not recorder.active:
                return args, kwargs
            self.calls += 1
            part = self._view.parts.get(id(optimizer), WHOLE)
            if part != WHOLE:
                self.updated, self._inner_steps, self._wrapper_updates = True, True, False
                self._is_layerwise = self._wrapper_is_idle = False
            else:
                self._view.find_inner_optimizers()
                self._hook_optimizers(recorder.undo)
                self._weights_before = None if recorder.record is None else recorder.record.weights_before
                if self._inner_steps:
                    return args, kwargs
                if self._weights_before is None and not self._wrapper_updates:
                    self._weights_before = recorder.weights.read()
            scaler, closure = map(kwargs.get, ("grad_scaler", "closure"))
            if recorder.record is None:
                recorder.unrecorded.overflow_flags = self._scaling.overflow_flags(optimizer, scaler)
                if self.gate is None or not self.gate.is_needed:
                    return args, kwargs
            self._scaling.before_update(optimizer, scaler)
            is_closure_positional = args[1:] != () and callable(args[1]) and not isinstance(args[1], torch.nn.Module)
            step_call.part, step_call.awaits_closure = (
                part,
                is_closure_positional or (closure is not None and callable(closure)),
            )
            if not step_call.awaits_closure:
                self._read_gradients(part)
                if self.gate is not None:
                    self._ask_gate()
            elif is_closure_positional:
                args = (args[0], _Closure(args[1], partial(self._after_closure, step_call, part)), *args[2:])
            else:
                kwargs = {
                    **kwargs,
                    "closure": _Closure(kwargs["closure"], partial(self._after_closure, step_call, part)),
                }
        return args, kwargs

    def _before_layerwise(self, layerwise: LayerwiseStep, optimizer: Any) -> bool:
        """Handle the start of an update if it is one of many per-layer updates in a step.

        Return whether there is no more to do about this call.
        """
        if (part := self._view.parts.get(id(optimizer), WHOLE)) == WHOLE:
            layerwise.end()
            is_idle, self._wrapper_is_idle = self._wrapper_is_idle, self._is_layerwise
            return is_idle
        if not layerwise.groups_updates() or self._is_captured():
            return False
        with layerwise.lock:
            self.calls += 1
            layerwise.before_update(optimizer)
            if self.depth:
                self.updated = self._inner_steps = self._is_layerwise = True
                self._read_inner_gradients(part, late=False)
                if self.gate is not None and self.gate.has_left_out and self._skipping is not None:
                    self._skipping.begin(None)
                self._ask_gate()
        return True

    def _after_closure(self, step_call: _StepCall, part: int) -> None:
        """Read the gradients that the closure has just computed, and ask the gate about the update."""
        step_call.part, step_call.awaits_closure = None, False
        self._read_gradients(part)
        self._ask_gate()

    def _ask_gate(self) -> None:
        """Ask the gate whether to skip the coming update, and if so hide the gradients from the optimizer."""
        if self.gate is not None and self.leaves_out(*self._scaling.scale_and_norm()) and self._skipping is not None:
            self._skipping.begin(self._scaling.scaler)

    def _after_layerwise(self, layerwise: LayerwiseStep, optimizer: Any) -> bool:
        """Handle the end of an update if it was one of many per-layer updates in a step, and return whether it was."""
        if PAUSE.is_on or id(optimizer) not in self._view.parts or not layerwise.groups_updates():
            return False
        with layerwise.lock:
            if self._skipping is not None and self.gate is not None:
                self._skipping.restore_gradients(wipes=not self.gate.stops)
            layerwise.after_update(optimizer)
        return True

    def _after_patched_step(self, optimizer: Any, depth: int) -> None:
        """Close the patched `step` call at nesting level `depth`, which has returned, and any left open inside it."""
        if self._layerwise is not None and self._after_layerwise(self._layerwise, optimizer):
            return
        if not PAUSE.is_on and self._thread == threading.get_ident() and depth < len(self._open_calls):
            self._unwind(depth + 1)
            self._after_hook()

    def _after_hook(self, optimizer: Any = None, *_: Any) -> None:
        """Close the innermost `step` call, which has returned. If it was the outermost too, the step ends."""
        if self._layerwise is not None and self._after_layerwise(self._layerwise, optimizer):
            return
        if PAUSE.is_on or self._thread != threading.get_ident() or not self._open_calls:
            return
        try:
            if self._open_calls[-1].awaits_closure:
                self._read_gradients(self._open_calls[-1].part or 0, late=True)
            if not self.updated and self.recorder.active and not self._manual_step_depth:
                self._detect_wrapper_update()
        except own_faults() as error:
            self.recorder.failed(error)
        finally:
            self._leave_call()

    def _detect_wrapper_update(self) -> None:
        """Count a wrapper's `step` that reached no inner optimizer as an update, if it changed the weights."""
        if self._wrapper_updates or (
            self._weights_before is not None and self.recorder.weights.have_changed(self._weights_before)
        ):
            if self._inner_steps:
                self._read_gradients(WHOLE, late=True)
            self.updated, self._inner_steps, self._wrapper_updates = True, False, True
            self._wrapper_is_idle = False

    def _close_failed_calls(self, hooked: bool = False) -> int:
        """Close the hooked `step` calls that have raised, and return how many calls are still open.

        No hook runs when `step` raises, so this looks at which calls are still on the stack.
        """
        if self._open_calls and self._open_calls[-1].hooked:
            is_this_thread = self._thread == threading.get_ident()
            running = patches.hooked_steps(sys._current_frames().get(self._thread or 0)) - (hooked and is_this_thread)
            while (
                self._open_calls
                and self._open_calls[-1].hooked
                and running < sum(step_call.hooked for step_call in self._open_calls)
            ):
                self.updated = False
                self._leave_call()
        return len(self._open_calls)

    def _is_captured(self) -> bool:
        """Return whether a device graph is being captured, and if so warn that its replays are not recorded."""
        if is_captured := self._view.reader.capturing():
            self.recorder.warn("a step that is replayed from a graph is recorded only inside `with probe.step():`")
        return is_captured

    def _enter_call(self, hooked: bool, gradients_come_late: bool = False) -> _StepCall | None:
        """Open a nested `step` call and return it. The outermost one begins the step.

        Return None during a graph capture, or if another thread is inside a step of the same optimizer.
        """
        thread = threading.get_ident()
        if self._is_captured():
            return None
        if self._open_calls and self._close_failed_calls(hooked) and thread != self._thread:
            self.recorder.overlapped = True
            self.recorder.miss(1, "two threads stepped the same optimizer at once")
            return None
        self._thread, self.depth = thread, len(self._open_calls)  # an interrupt may have come between the two counts
        self.enter(gradients_come_late)
        self._open_calls += (step_call := _StepCall(hooked),)
        return step_call

    def _leave_call(self) -> None:
        """Close the innermost open `step` call. Closing the outermost one ends the step."""
        self.depth = len(self._open_calls)
        del self._open_calls[-1]
        self.leave()

    def _unwind(self, depth: int) -> None:
        """Close the calls from nesting level `depth` on, which an exception has left open, as having made no update."""
        while len(self._open_calls) > depth and self._thread == threading.get_ident():
            self.updated = False
            self._leave_call()

    def _read_gradients(self, part: int, late: bool = False) -> None:
        """Have the recorder read the gradients of inner optimizer `part`, or all of them for `WHOLE`.

        `late` says that the update may already have happened. Otherwise the learning rates are read too.
        """
        try:
            if not late and self.recorder.record is not None:
                self.recorder.read_learning_rates()
                if part <= 0:
                    self._backward.before_update()
            if part == WHOLE or self._view.is_single:
                self.recorder.gradients(part, None, late)
            else:
                self._read_inner_gradients(part, late)
        except own_faults() as error:
            self.recorder.failed(error)

    def _read_inner_gradients(self, part: int, late: bool) -> None:
        """Have the recorder read the gradients of only the parameters that inner optimizer `part` holds."""
        if (record := self.recorder.record) is not None and record.keys is not None:
            with self._view.only_inner_optimizer(part, record.keys.params) as is_in_part:
                self.recorder.gradients(part, is_in_part, late)

    def skip(self) -> None:
        """Record a step that a loss scaler has skipped without calling the optimizer."""
        with self.recorder:
            if self._enter_call(hooked=False):
                try:
                    self.updated = self.skipped = True
                    for part in range(len(self._view.inner())):
                        self._read_gradients(part)
                    self._ask_gate()
                finally:
                    self._leave_call()

    def open_by_hand(self) -> None:
        """Begin the step of a `with probe.step():` block."""
        if self._enter_call(hooked=False, gradients_come_late=not self._inner_steps):
            self._manual_step_depth += 1
            self.gradients_changed()

    def gradients_changed(self) -> None:
        """Read the gradients again, if inside a `with probe.step():` block where no optimizer's `step` is expected.

        There the update may come at any moment, and clear the gradients after it.
        """
        if self._manual_step_depth and not self._inner_steps:
            self._read_gradients(WHOLE, late=True)

    def _on_backward(self) -> bool:
        """Handle the start of a backward pass, and return whether the optimizer runs it, through a closure."""
        in_closure = self.updated and self.recorder.in_step
        self._scaling.pass_begins()
        if not self._open_calls or not self._close_failed_calls():
            self._move_pre_hooks_last()
        elif self.recorder.record is not None and _compat.after_backward:
            self._read_after_backward()
        return in_closure

    def _read_after_backward(self) -> None:
        """Arrange for the gradients to be read when the running backward pass, which is inside a step, ends."""
        step_call, queue = self._open_calls[-1], _compat.after_backward
        if step_call.part is not None and not step_call.awaits_closure:  # a `step(loss)` that runs the pass itself
            queue(partial(self._read_gradients, step_call.part))
        elif self._manual_step_depth:
            queue(self.gradients_changed)

    def close_by_hand(self, counts: bool) -> None:
        """End a `with probe.step():` block, and record it as a step of this optimizer if it `counts`."""
        if not self._manual_step_depth or self._thread != threading.get_ident():
            return
        try:
            self._close_failed_calls()
            if counts and not self.updated:
                self._read_gradients(WHOLE, late=True)
        finally:
            self._manual_step_depth -= 1
            self.updated = counts
            self._leave_call()
