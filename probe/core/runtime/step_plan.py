"""The plan of one optimizer's steps: which monitors are asked what, and the recipes by which they read.

It is made when the parameters or the settings change. A step only checks it, and leaves a raw record.
"""

from collections.abc import Callable
from operator import attrgetter

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags
from trainprobe.core.errors import RecordingError
from trainprobe.core.interrupts import own_faults
from trainprobe.core.monitors.base import MONITOR_METHODS, Monitor
from trainprobe.core.monitors.step import Moment, Reporting, Step
from trainprobe.core.parameters import TensorGroup
from trainprobe.core.plan.names import RowKeys
from trainprobe.core.plan.reading import Recipes
from trainprobe.core.plan.record import WHOLE, GradientRead, StepRecord, standing
from trainprobe.core.runtime.schedule import DueMonitors, Schedule
from trainprobe.core.source import Source

_part = attrgetter("part")
_Call = tuple[Callable[[Step], None], Step, Monitor, bool]  # the last says whether the monitor is built in


class StepPlan:
    """A built-in monitor's fault costs the step, since the rules need all its rows. A user's costs its own rows."""

    record: StepRecord
    due: DueMonitors

    def __init__(
        self,
        source: Source,
        keys: RowKeys,
        recipes: Recipes,
        schedule: Schedule,
        reporting: Reporting,
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self.keys, self.schedule, self._source, self.recipes, self._on_fault = (
            keys,
            schedule,
            source,
            recipes,
            on_fault,
        )
        self._moment = Moment()
        self._steps = {
            id(monitor): Step(monitor, selection, source, keys, recipes, self._moment, reporting)
            for monitor, selection, _ in schedule.monitors
        }
        self._all_steps = list(self._steps.values())
        self._calls_by_due: dict[DueMonitors, list[list[_Call]]] = {}
        self._calls: list[list[_Call]] = []  # for each of `MONITOR_METHODS`
        self._failed: list[Monitor] = []  # in this step
        self._kept: dict[GradientRead, TensorGroup] = {}  # a user's `after_step` may ask for gradients that are gone
        self._before_end: tuple[int, ...] | None = None

    def begin(self, record: StepRecord, due: DueMonitors, gradients_come_late: bool) -> None:
        if due not in self._calls_by_due:
            self._calls_by_due[due] = [self._calls_of(due, method) for method in MONITOR_METHODS]
        self.record, self.due, self._calls, self._failed = record, due, self._calls_by_due[due], []
        self._kept, self._before_end = {}, None
        self._moment.record, self._moment.gradients_come_late = record, gradients_come_late
        for step in self._all_steps:
            step.step, step.scratch = record.step, {}
        self._ask(0)

    def _calls_of(self, due: DueMonitors, method: str) -> list[_Call]:
        return [
            (getattr(monitor, method), self._steps[id(monitor)], monitor, is_built_in)
            for monitor, _, is_built_in in sorted(due.monitors, key=lambda scheduled: type(scheduled.monitor).order)
            if not is_built_in or getattr(type(monitor), method) is not getattr(Monitor, method)
        ]

    def gradients(self, part: int, within: Flags | None, late: bool) -> None:
        """Look at the gradients of the parameters `within` a part of the optimizer, in place of earlier ones.

        `late` says that the update is over. Gradients that have been cleared since then replace nothing.
        """
        record, group, read = (
            self.record,
            self._source.optimizer.gradients(self.keys.params),
            GradientRead(part, late, within is None),
        )
        group = group if within is None else group.where(within[group.places])
        if not record.gradient_reads:
            record.gradient_reads = [read]
        elif not late and {WHOLE, part}.isdisjoint(map(_part, record.gradient_reads)):
            record.gradient_reads.append(read)
        else:
            read.stats = self.recipes.read(group).stats if late else None
            if not callable(read.stats) and read.cleared:
                return
            record.gradient_reads = standing([*record.gradient_reads, read], waits=False)
            record.has_replaced_reads = True
        if self.due.has_users:
            self._kept = {known: self._kept.get(known, group) for known in record.gradient_reads}
        self._ask(1, group, read)

    def end(self) -> None:
        """After an interrupt it is called again, and drops what the first call has added."""
        results = self.record.results()
        if self._before_end is None:
            self._before_end = (*map(len, results),)
        else:
            for own, length in zip(results, self._before_end, strict=True):
                del own[length:]
        self._ask(2, self._used_gradients() if self.due.has_users else None)

    def release(self) -> None:
        """Let go of all that the step has kept."""
        self._kept, self._before_end = {}, None
        for step in self._all_steps:
            step.scratch = {}

    def _used_gradients(self) -> TensorGroup:
        groups = list(self._kept.values())
        tensors = {place: tensor for g in groups for place, tensor in zip(g.places.tolist(), g.tensors, strict=True)}
        is_scaled = groups and not self._source.optimizer.unscales_in_place
        places = np.array(list(tensors), np.int64)
        return TensorGroup(schema.GRAD, places, list(tensors.values()), groups[-1].divisor if is_scaled else 1.0)

    def _ask(self, method: int, gradients: TensorGroup | None = None, read: GradientRead | None = None) -> None:
        moment = self._moment
        moment.gradients, moment.read = gradients, read
        try:
            for call, step, monitor, is_built_in in self._calls[method]:
                if is_built_in:
                    call(step)
                elif not any(monitor is failed for failed in self._failed):
                    self._ask_users(call, step, monitor)
        finally:  # an engine frees each part's gradients as soon as it has used them, which we must not hold up
            moment.weights = moment.gradients = moment.state = None

    def _ask_users(self, call: Callable[[Step], None], step: Step, monitor: Monitor) -> None:
        try:
            with self._source.reader.without_gradients():
                call(step)
        except RecordingError:
            raise
        except own_faults() as error:  # it becomes a gap
            self._failed.append(monitor)
            self._on_fault(monitor.kind, error)
