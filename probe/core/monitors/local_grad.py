"""The monitor `local_grad`."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trainprobe.core import schema
from trainprobe.core.monitors.base import MonitorContext, PassMonitor
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.passes.frames import Coverage
from trainprobe.core.passes.rows import Forward
from trainprobe.core.pause import PAUSE
from trainprobe.core.selection import Selection
from trainprobe.core.source import Source


class LocalGradMonitor(PassMonitor):
    """Records each backward pass's own gradients, before accumulation and all-reduce, in the scope `local_grad`."""

    kind = "local_grad"
    scopes, sees_module_calls = (schema.LOCAL_GRAD,), False

    def watch(self, parameters: list[Any]) -> None:
        """Hook these parameters, and no others, so that each backward pass calls `on_gradient` for them."""
        raise NotImplementedError

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._chosen: dict[int, tuple[Any, QualifiedName, int]] = {}  # by id, with the code of its name
        undo.callback(self.watch, [])

    def choose(self, selection: Selection, sources: Sequence[Source]) -> None:
        names = self.tracker.log.vocabulary.names
        self._chosen = {
            id(parameter): (parameter, fqn, names.code(fqn.name))
            for params in (source.model.parameters() for source in sources)
            for parameter, fqn in zip(params.parameters, params.fqns, strict=False)
            if selection.selects(fqn)
        }
        self.watch([])

    def arm(self, selection: Selection, due: bool) -> None:
        super().arm(selection, due)
        if due:
            self.watch([parameter for parameter, _, _ in self._chosen.values() if parameter.requires_grad])

    def on_gradient(self, parameter_id: int, gradient: Any) -> None:
        """Log the statistics of one parameter's gradient from the running backward pass, if the monitor is due."""
        with (log := self.tracker.log):
            if self in self.tracker.due and gradient is not None and parameter_id in self._chosen and not PAUSE.is_on:
                _, fqn, name = self._chosen[parameter_id]
                call = log.call(fqn, name, Forward(0, True))
                self.tracker.measure_gradient([(call, schema.LOCAL_GRAD, "")], gradient)

    def check_seen(self, coverage: Coverage) -> None:
        """Record an omission if chosen parameters have gradients but no backward pass was seen."""
        if coverage.is_doubtful and not coverage.saw_backward and coverage.learning & self._chosen.keys():
            advice = self.tracker.autograd.compiled_advice * coverage.compiled
            self.tracker.log.omit("*", f"local_grad was not recorded: no backward pass was seen. {advice}")
