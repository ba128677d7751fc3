"""The monitor `activation`."""

from contextlib import ExitStack
from typing import Any

from trainprobe.core import schema
from trainprobe.core.monitors.base import MonitorContext, PassMonitor
from trainprobe.core.passes.edges import EdgeGradients
from trainprobe.core.passes.frames import Coverage, Frame
from trainprobe.core.passes.rows import RowTarget
from trainprobe.core.passes.units import UnitWatch


class ActivationMonitor(PassMonitor):
    """Records each module's `input`, `output`, `grad_input` and `grad_output`, and fills the table `units`."""

    kind = "activation"
    scopes, tables = (schema.INPUT, schema.OUTPUT, schema.GRAD_INPUT, schema.GRAD_OUTPUT), ("units",)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._autograd = self.tracker.autograd
        self._edges = EdgeGradients(self._autograd, self.tracker.log, self._on_gradient)
        self._units = UnitWatch(self._autograd, self.tracker.log)
        undo.callback(self._edges.end_pass)

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Measure a chosen module's inputs, and note their autograd edges for `after_call`."""
        if frame.module not in self.modules:
            return
        autograd = self._autograd
        tensors = autograd.tensors_in(args) + (autograd.tensors_in(kwargs) if kwargs else [])
        if not frame.again:
            self._measure_tensors(frame, schema.INPUT, tensors)
        if autograd.recording():
            frame.notes[self.kind] = self._edges.inputs(tensors), autograd.next_number()

    def after_call(self, frame: Frame, result: Any) -> None:
        """Measure a chosen module's outputs, and hook the gradients of its inputs and outputs."""
        self._units.after(frame.module.kind, result)
        if frame.module in self.modules:
            tensors = self._autograd.tensors_in(result)
            if not frame.again:
                self._measure_tensors(frame, schema.OUTPUT, tensors)
            if self.kind in frame.notes:
                inputs, since = frame.notes[self.kind]
                self._edges.follow(frame.call, inputs, tensors, since)
        if not self.tracker.depth:
            self._edges.end_forward()

    def end_pass(self) -> None:
        self._edges.end_pass()

    def check_seen(self, coverage: Coverage) -> None:
        coverage.report_uncalled(self.kind, self.modules)

    def _measure_tensors(self, frame: Frame, scope: str, tensors: list[tuple[str, Any]]) -> None:
        """Log the statistics of a module call's tensors under `scope`, and which units of an activation fired."""
        for item, tensor in tensors:
            if self.tracker.measure([(frame.call, scope, item)], tensor):
                self._units.look(frame.call, scope, item, tensor, frame.module.kind if scope == schema.OUTPUT else "")

    def _on_gradient(self, targets: list[RowTarget], gradient: Any) -> None:
        if self in self.tracker.due:
            self.tracker.measure_gradient(targets, gradient)
