"""Seeing a MindSpore optimizer's steps. It is a cell with no step hooks, so its call is patched."""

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

_TRACED = "after its first call, a step under jit(capture_mode='trace') is seen only inside `with probe.step():`"


def _count_depth(call: Callable[..., Any], /, *args: Any) -> Any:
    _compat.backward_depth[0] += 1
    try:
        return call(*args)
    finally:
        _compat.backward_depth[0] -= 1


# It is installed before the other patches of that call, and so is inside them all.
_counting = Subscribers[object](lambda undo: undo.callback(patches.BACKWARD.apply(_count_depth)))


class MindSporeHooks(StepHooks):
    def __init__(self, view: MindSporeOptimizer, wrapper: Any) -> None:
        super().__init__(view.source)
        self._view, self._wrapper = view, reference_to(wrapper)
        self.calls = 0  # of the optimizer, from Python
        self._passes = BackwardWatch(view.reader.kernels)
        self._unclipped: Unclipped | None = None
        self._counter_at_start: int | None = None
        self._hold = SchedulerHold(lambda optimizer: optimizer is view.instance)

    def install(self, recorder: Recorder, on_dropped: Callable[[], None]) -> None:
        view, undo = self._view, recorder.undo
        view.reader.warn, self._scaling = recorder.warn, Scaling(view, recorder, self._passes, self._skip)
        if not _compat.engine_id:
            undo.callback(_counting.add(self))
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
        view = self._view
        if optimizer is not view.instance or view.stepping or PAUSE.is_on:
            return call(optimizer, *args, **kwargs)
        if _compat.is_tracing() and not self.depth:
            self.recorder.warn(_TRACED)
        view.stepping, view.given = True, next(chain(args, kwargs.values()), ())
        self.calls += 1
        try:
            self.enter()
            try:
                self.read_gradients(view.given, late=False)
                is_bad = self._judge(next(chain(args, kwargs.values()), ()))
                result = True if is_bad else call(optimizer, *args, **kwargs)
                self.updated = True
            finally:
                self.leave()
        finally:
            view.stepping, view.given = False, ()
        return result

    def _judge(self, gradients: Sequence[Any]) -> bool:
        if self.gate is None or _compat.is_tracing():
            return False
        view, own, scale = self._view, self._view.loss_scale(), self._scaling.scale
        unclipped = None if self._unclipped is None else partial(self._unclipped.norm, own)
        view.given = gradients
        try:
            return self.leaves_out(own if scale is None and own != 1 else scale, unclipped)
        finally:
            view.given = ()

    @property
    def no_gate(self) -> str | None:
        if self._view.instance is None:
            return "there is no optimizer"
        return "a pass can run again only in PyNative mode" if ms.get_context("mode") == ms.GRAPH_MODE else None

    def set_gate(self, gate: UpdateGate) -> None:
        super().set_gate(gate)
        if self.recorder.is_guarded:
            self.recorder.undo.callback(patches.SCHEDULER_STEP.apply(self._hold.around_step))

    def _around_wrapper(self, call: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A wrapper may change the weights again after its optimizer has."""
        if wrapper is not self._wrapper() or PAUSE.is_on:
            return call(wrapper, *args, **kwargs)
        self.enter(gradients_come_late=True)
        try:
            return call(wrapper, *args, **kwargs)
        finally:
            self.leave()

    def read_gradients(self, gradients: Sequence[Any], late: bool) -> None:
        self._view.given = gradients
        try:
            self.recorder.gradients(late=late)
            with self.recorder:
                if self.recorder.record is not None and self._passes.count:
                    self._passes.before_update(gradients[self._view.watched])
        finally:
            self._view.given = ()

    def _around_backward(self, call: Callable[..., Any], /, *args: Any) -> Any:
        result = call(*args)
        if PAUSE.is_on or _compat.in_backward():  # a recomputed cell's, inside the real one
            return result
        with self.recorder:
            weights = args[3] if isinstance(args[3], tuple | list) else [args[3]]
            watched = self._view.inner.parameters[self._view.watched] if self._view.groups() else None
            index = next((index for index, weight in enumerate(weights) if weight is watched), None)
            if watched is not None and index is not None:
                if not self._passes.seen_any and not self._graphs.capturing:  # there a patch would change the graph
                    self.recorder.undo.callback(patches.CLIPPING.apply(self._around_clip))
                plain = isinstance(result, tuple) and len(result) == len(weights) and not self._graphs.capturing
                self.recorder.pass_begins()
                self._passes.add(result[index] if plain and self.recorder.due else None)
                self.recorder.last_gradient = time.perf_counter()
                if self.recorder.clock is not None:
                    self.recorder.clock.gradient_made()
                self._unclipped, self._view.strays = None, {}
                if plain and self.recorder.due and len(weights) != len(self._view.inner.parameters):
                    held = set(map(id, self._view.inner.parameters))
                    self._view.strays = {
                        id(w): grad for w, grad in zip(weights, result, strict=True) if id(w) not in held
                    }
        return result

    def _around_clip(self, call: Callable[..., Any], cell: Any, gradients: Any) -> Any:
        with self.recorder:
            is_due = (self.recorder.due or self.recorder.is_guarded) and not PAUSE.is_on
            if is_due and self._unclipped is None and self._passes.count and self._view.fits(gradients):
                self._unclipped = self.recorder.before_clip(
                    self._view.inner.parameters, gradients, self._view.model.named
                )
        return call(cell, gradients)

    def _skip(self, gradients: Sequence[Any] = ()) -> None:
        """A scaler has passed over the step."""
        if self.depth and self.updated:  # inside `probe.step()`, a graph has made or skipped it already
            return
        self.enter()
        try:
            self.updated = self.skipped = True
            if gradients:
                self.read_gradients(gradients, late=False)
                self._judge(gradients)
        finally:
            self.leave()

    def open_by_hand(self) -> None:
        self.enter(gradients_come_late=True)

    def close_by_hand(self, counts: bool) -> None:
        try:
            if counts and not self.updated and self._view.instance is not None:
                self.recorder.without_gradients("the optimizer was not seen to be called")
        finally:
            self.updated = counts
            self.leave()

    def reset(self) -> None:
        if self.gate is not None:
            self._hold.step_ended(self.gate.has_left_out)
            if self.recorder.is_guarded and not self.gate.has_looked and not self.skipped:
                self.recorder.warn(
                    "bad_step cannot judge an update that is made in a graph: call the optimizer outside `jit`"
                )
        self._view.model.catalog.step_ended()
        self._passes.reset()
        self._scaling.reset()
        self._unclipped, self._view.strays = None, {}

    def mark(self) -> None:
        self._passes.mark()

    def busy(self) -> bool | None:
        return self._passes.busy()

    def why_unseen(self) -> str | None:
        if self._view.instance is None or self._view.counter() == self._counter_at_start:
            return None
        return "its own counter has moved. If it steps in a mode that cannot be followed, use `with probe.step():`"

    def describe(self, record: StepRecord) -> Mapping[str, Any]:
        view, columns = self._view, record.columns
        record.later += ((_scale_columns, self._scaling.scale, view.loss_scale(), self._unclipped),)
        columns["eval_mode"] = view.model.in_eval_mode()
        self._passes.describe(record)
        if (inner := view.inner) is not None:
            columns["optimizer_class"] = class_name(inner)
            record.later += ((group_columns, view.group_constants()),)
        record.later += ((count_column, view.count()),)
        return diagnostics([self._wrapper()], self.recorder.warn)


def _scale_columns(scale: float | None, own_scale: float, unclipped: Unclipped | None) -> dict[str, Any]:
    """`own_scale` is what the optimizer itself divides by."""
    return {
        "loss_scale": scale or (None if own_scale == 1 else own_scale),
        "clipped_while_scaled": True if own_scale != 1 and unclipped is not None else None,
        **({} if unclipped is None else unclipped.columns(own_scale)),
    }
