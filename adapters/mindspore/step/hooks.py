"""Observes a MindSpore optimizer's steps. The optimizer is a cell with no step hooks, so its call is patched."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import mindspore as ms

from trainprobe.adapters.common.optimizer import class_name, count_column, diagnostics, group_columns, reference_to
from trainprobe.adapters.common.patch import Subscribers
from trainprobe.adapters.common.schedulers import SchedulerHold
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.step.backward import BackwardWatch
from trainprobe.adapters.mindspore.step.graphs import GraphWatch
from trainprobe.adapters.mindspore.step.optimizer import MindSporeOptimizer
from trainprobe.adapters.mindspore.step.scaling import Scaling
from trainprobe.core.monitors.grad import Unclipped
from trainprobe.core.pause import PAUSE
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.hooks import StepHooks, UpdateGate
from trainprobe.core.runtime.recorder import Recorder

_TRACE_WARNING = "after its first call, a step under jit(capture_mode='trace') is seen only inside `with probe.step():`"


def _count_backward_depth(call: Callable[..., Any], /, *args: Any) -> Any:
    """Run an intercepted backward pass, counting it in `_compat.backward_depth` while it lasts."""
    _compat.backward_depth[0] += 1
    try:
        return call(*args)
    finally:
        _compat.backward_depth[0] -= 1


# This is installed before the other patches of the backward pass, and so runs inside them all.
_backward_depth_patch = Subscribers[object](lambda undo: undo.callback(patches.BACKWARD.apply(_count_backward_depth)))


class MindSporeHooks(StepHooks):
    """The patches that tell a recorder of one MindSpore optimizer's steps."""

    def __init__(self, view: MindSporeOptimizer, wrapper: Any) -> None:
        super().__init__(view.source)
        self._view, self._wrapper = view, reference_to(wrapper)
        self.calls = 0  # how often Python has called the optimizer
        self._passes = BackwardWatch(view.reader.kernels)
        self._unclipped: Unclipped | None = None
        self._counter_at_start: int | None = None
        self._scheduler_hold = SchedulerHold(lambda optimizer: optimizer is view.instance)

    def install(self, recorder: Recorder, on_dropped: Callable[[], None]) -> None:
        """Patch the optimizer's call, backward passes, graphs and loss scalers, to tell `recorder` of each step."""
        view, undo = self._view, recorder.undo
        view.reader.warn, self._scaling = (
            recorder.warn,
            Scaling(view, recorder, self._passes, self._record_skipped_step),
        )
        if not _compat.engine_id:
            undo.callback(_backward_depth_patch.add(self))
        if view.instance is None:
            return
        self._counter_at_start = view.counter()
        undo.callback(patches.OPTIMIZER_CALL.apply(self._around_step, view.instance))
        undo.callback(patches.BACKWARD.apply(self._around_backward))
        if (wrapper := self._wrapper()) is not view.instance:
            undo.callback(patches.WRAPPER_STEP.apply(self._around_wrapper, wrapper))
        self._graphs = GraphWatch(view, self, self._scaling)
        self._graphs.install(undo)
        self._scaling.install(undo)
        view.when_dropped(on_dropped, undo)

    def _around_step(self, call: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record an intercepted optimizer call as a step, and run it unless the gate skips the update."""
        view = self._view
        if optimizer is not view.instance or view.stepping or PAUSE.is_on:
            return call(optimizer, *args, **kwargs)
        if _compat.is_tracing() and not self.depth:
            self.recorder.warn(_TRACE_WARNING)
        view.stepping, view.given = True, next(chain(args, kwargs.values()), ())
        self.calls += 1
        try:
            self.enter()
            try:
                self.read_gradients(view.given, late=False)
                is_bad = self._gate_skips_update(next(chain(args, kwargs.values()), ()))
                result = True if is_bad else call(optimizer, *args, **kwargs)
                self.updated = True
            finally:
                self.leave()
        finally:
            view.stepping, view.given = False, ()
        return result

    def _gate_skips_update(self, gradients: Sequence[Any]) -> bool:
        """Show the gradients to the update gate, and return whether it wants the update skipped."""
        if self.gate is None or _compat.is_tracing():
            return False
        view, optimizer_scale, scale = self._view, self._view.loss_scale(), self._scaling.scale
        unclipped = None if self._unclipped is None else partial(self._unclipped.norm, optimizer_scale)
        view.given = gradients
        try:
            return self.leaves_out(optimizer_scale if scale is None and optimizer_scale != 1 else scale, unclipped)
        finally:
            view.given = ()

    @property
    def gate_obstacle(self) -> str | None:
        """Return why an update gate cannot work with this optimizer, or None if it can."""
        if self._view.instance is None:
            return "there is no optimizer"
        return "a pass can run again only in PyNative mode" if ms.get_context("mode") == ms.GRAPH_MODE else None

    def set_gate(self, gate: UpdateGate) -> None:
        """Set the update gate. With `bad_step` on, also keep schedulers from advancing after a skipped update."""
        super().set_gate(gate)
        if self.recorder.is_judged_before_update:
            self.recorder.undo.callback(patches.SCHEDULER_STEP.apply(self._scheduler_hold.around_step))

    def _around_wrapper(self, call: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Treat a call of the optimizer's wrapper as the step, since it may change the weights after the optimizer."""
        if wrapper is not self._wrapper() or PAUSE.is_on:
            return call(wrapper, *args, **kwargs)
        self.enter(gradients_come_late=True)
        try:
            return call(wrapper, *args, **kwargs)
        finally:
            self.leave()

    def read_gradients(self, gradients: Sequence[Any], late: bool) -> None:
        """Have the recorder read the optimizer's gradients, and sample one to compare with the backward passes."""
        self._view.given = gradients
        try:
            self.recorder.gradients(late=late)
            with self.recorder:
                if self.recorder.record is not None and self._passes.count:
                    self._passes.before_update(gradients[self._view.watched_index])
        finally:
            self._view.given = ()

    def _around_backward(self, call: Callable[..., Any], /, *args: Any) -> Any:
        """Run an intercepted backward pass, and count it toward the step if it is for this optimizer's parameters.

        Also keep the gradients of any parameters that the optimizer does not hold.
        """
        result = call(*args)
        if PAUSE.is_on or _compat.in_backward():  # a recomputed cell's backward pass, inside the outer one
            return result
        with self.recorder:
            weights = args[3] if isinstance(args[3], tuple | list) else [args[3]]
            watched = self._view.inner.parameters[self._view.watched_index] if self._view.groups() else None
            index = next((index for index, weight in enumerate(weights) if weight is watched), None)
            if watched is not None and index is not None:
                # during bytecode capture, a patch would change the graph
                if not self._passes.seen_any and not self._graphs.capturing:
                    self.recorder.undo.callback(patches.CLIPPING.apply(self._around_clip))
                is_plain_result = (
                    isinstance(result, tuple) and len(result) == len(weights) and not self._graphs.capturing
                )
                self.recorder.pass_begins()
                self._passes.add(result[index] if is_plain_result and self.recorder.due else None)
                self.recorder.last_gradient = time.perf_counter()
                if self.recorder.clock is not None:
                    self.recorder.clock.gradient_made()
                self._unclipped, self._view.stray_gradients = None, {}
                if is_plain_result and self.recorder.due and len(weights) != len(self._view.inner.parameters):
                    held_ids = set(map(id, self._view.inner.parameters))
                    self._view.stray_gradients = {
                        id(weight): grad
                        for weight, grad in zip(weights, result, strict=True)
                        if id(weight) not in held_ids
                    }
        return result

    def _around_clip(self, call: Callable[..., Any], cell: Any, gradients: Any) -> Any:
        """Measure the step's gradients before an intercepted `clip_by_global_norm` clips them."""
        with self.recorder:
            is_due = (self.recorder.due or self.recorder.is_judged_before_update) and not PAUSE.is_on
            if is_due and self._unclipped is None and self._passes.count and self._view.fits(gradients):
                self._unclipped = self.recorder.before_clip(
                    self._view.inner.parameters, gradients, self._view.model.named
                )
        return call(cell, gradients)

    def _record_skipped_step(self, gradients: Sequence[Any] = ()) -> None:
        """Record a step that a loss scaler has skipped, with its gradients if they are known."""
        if self.depth and self.updated:  # inside `probe.step()`, a graph has already made or skipped the update
            return
        self.enter()
        try:
            self.updated = self.skipped = True
            if gradients:
                self.read_gradients(gradients, late=False)
                self._gate_skips_update(gradients)
        finally:
            self.leave()

    def open_by_hand(self) -> None:
        """Begin a step at the start of a `with probe.step():` block."""
        self.enter(gradients_come_late=True)

    def close_by_hand(self, counts: bool) -> None:
        """End a `with probe.step():` block. It is recorded as a step of this optimizer if `counts`."""
        try:
            if counts and not self.updated and self._view.instance is not None:
                self.recorder.without_gradients("the optimizer was not seen to be called")
        finally:
            self.updated = counts
            self.leave()

    def reset(self) -> None:
        """Clear what was kept for the step that has ended, and warn if `bad_step` could not judge its update."""
        if self.gate is not None:
            self._scheduler_hold.step_ended(self.gate.has_left_out)
            if self.recorder.is_judged_before_update and not self.gate.has_looked and not self.skipped:
                self.recorder.warn(
                    "bad_step cannot judge an update that is made in a graph: call the optimizer outside `jit`"
                )
        self._view.model.catalog.step_ended()
        self._passes.reset()
        self._scaling.reset()
        self._unclipped, self._view.stray_gradients = None, {}

    def mark(self) -> None:
        """Remember the present count of backward passes, for `busy` to compare with."""
        self._passes.mark()

    def busy(self) -> bool | None:
        """Return whether a backward pass has run since `mark`, or None if none has ever been seen."""
        return self._passes.busy()

    def why_unseen(self) -> str | None:
        """Return advice for a run with no recorded step, if the optimizer's own counter shows that it has stepped."""
        if self._view.instance is None or self._view.counter() == self._counter_at_start:
            return None
        return "its own counter has moved. If it steps in a mode that cannot be followed, use `with probe.step():`"

    def describe(self, record: StepRecord) -> Mapping[str, Any]:
        """Add the loss scale, backward passes and optimizer settings to a step's record. Return the diagnostics."""
        view, columns = self._view, record.columns
        record.later += ((_scale_columns, self._scaling.scale, view.loss_scale(), self._unclipped),)
        columns["eval_mode"] = view.model.in_eval_mode()
        self._passes.describe(record)
        if (inner := view.inner) is not None:
            columns["optimizer_class"] = class_name(inner)
            record.later += ((group_columns, view.group_constants()),)
        record.later += ((count_column, view.count()),)
        return diagnostics([self._wrapper()], self.recorder.warn)


def _scale_columns(scale: float | None, optimizer_scale: float, unclipped: Unclipped | None) -> dict[str, Any]:
    """Return a step's columns on loss scaling and clipping. The optimizer itself divides by `optimizer_scale`."""
    return {
        "loss_scale": scale or (None if optimizer_scale == 1 else optimizer_scale),
        "clipped_while_scaled": True if optimizer_scale != 1 and unclipped is not None else None,
        **({} if unclipped is None else unclipped.columns(optimizer_scale)),
    }
