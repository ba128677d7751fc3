"""The plan of one optimizer's steps: which monitor methods are called, and the recipes by which they read tensors.

A plan is made when the parameters or the settings change. A step only checks it, and leaves a raw record.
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
from trainprobe.core.plan.record import WHOLE, GradientRead, StepRecord, unreplaced_reads
from trainprobe.core.runtime.schedule import DueMonitors, Schedule
from trainprobe.core.source import Source

_get_part = attrgetter("part")
_MonitorCall = tuple[Callable[[Step], None], Step, Monitor, bool]  # the flag says whether the monitor is built in


class StepPlan:
    """Calls the due monitors at the start of a step, on its gradients, and at its end.

    An error in a built-in monitor loses the whole step, since the rules need all its rows. An error in a user's monitor
    loses only that monitor's rows.
    """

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
        self._calls_by_due: dict[DueMonitors, list[list[_MonitorCall]]] = {}
        self._calls: list[list[_MonitorCall]] = []  # for each of `MONITOR_METHODS`
        self._failed_monitors: list[Monitor] = []  # the user's monitors that have raised in this step
        self._kept_gradients: dict[
            GradientRead, TensorGroup
        ] = {}  # a user's `after_step` may ask for gradients that are gone
        self._result_counts_before_end: tuple[int, ...] | None = None

    def begin(self, record: StepRecord, due: DueMonitors, gradients_come_late: bool) -> None:
        """Start a step with this record, and call the due monitors' `before_step`."""
        if due not in self._calls_by_due:
            self._calls_by_due[due] = [self._calls_of(due, method) for method in MONITOR_METHODS]
        self.record, self.due, self._calls, self._failed_monitors = record, due, self._calls_by_due[due], []
        self._kept_gradients, self._result_counts_before_end = {}, None
        self._moment.record, self._moment.gradients_come_late = record, gradients_come_late
        for step in self._all_steps:
            step.step, step.scratch = record.step, {}
        self._call_monitors(0)

    def _calls_of(self, due: DueMonitors, method: str) -> list[_MonitorCall]:
        """Return the calls of one monitor method, in order, without built-in monitors that do not override it."""
        return [
            (getattr(monitor, method), self._steps[id(monitor)], monitor, is_built_in)
            for monitor, _, is_built_in in sorted(due.monitors, key=lambda scheduled: type(scheduled.monitor).order)
            if not is_built_in or getattr(type(monitor), method) is not getattr(Monitor, method)
        ]

    def gradients(self, part: int, within: Flags | None, late: bool) -> None:
        """Call the monitors' `on_gradients` for one part of the optimizer, replacing any earlier read of that part.

        `within` is a mask of the part's parameters. `late` says that the update is over: gradients that have been
        zeroed since then replace nothing.
        """
        record, group, read = (
            self.record,
            self._source.optimizer.gradients(self.keys.params),
            GradientRead(part, late, within is None),
        )
        group = group if within is None else group.where(within[group.places])
        if not record.gradient_reads:
            record.gradient_reads = [read]
        elif not late and {WHOLE, part}.isdisjoint(map(_get_part, record.gradient_reads)):
            record.gradient_reads.append(read)
        else:
            read.stats = self.recipes.read(group).stats if late else None
            if not callable(read.stats) and read.cleared:
                return
            record.gradient_reads = unreplaced_reads([*record.gradient_reads, read], waits=False)
            record.has_replaced_reads = True
        if self.due.has_user_monitors:
            self._kept_gradients = {
                kept_read: self._kept_gradients.get(kept_read, group) for kept_read in record.gradient_reads
            }
        self._call_monitors(1, group, read)

    def end(self) -> None:
        """Call the monitors' `after_step`. If called again after an interrupt, first drop what the first call added."""
        results = self.record.results()
        if self._result_counts_before_end is None:
            self._result_counts_before_end = (*map(len, results),)
        else:
            for result_list, length in zip(results, self._result_counts_before_end, strict=True):
                del result_list[length:]
        self._call_monitors(2, self._used_gradients() if self.due.has_user_monitors else None)

    def release(self) -> None:
        """Drop the gradients and the monitors' scratch data that were kept for the step."""
        self._kept_gradients, self._result_counts_before_end = {}, None
        for step in self._all_steps:
            step.scratch = {}

    def _used_gradients(self) -> TensorGroup:
        """Return the gradients that were kept during the step as one group, for the `after_step` of users' monitors."""
        groups = list(self._kept_gradients.values())
        tensors = {
            place: tensor
            for group in groups
            for place, tensor in zip(group.places.tolist(), group.tensors, strict=True)
        }
        is_scaled = groups and not self._source.optimizer.unscales_in_place
        places = np.array(list(tensors), np.int64)
        return TensorGroup(schema.GRAD, places, list(tensors.values()), groups[-1].divisor if is_scaled else 1.0)

    def _call_monitors(
        self, method: int, gradients: TensorGroup | None = None, read: GradientRead | None = None
    ) -> None:
        """Call one method on each due monitor. `method` is an index into `MONITOR_METHODS`."""
        moment = self._moment
        moment.gradients, moment.read = gradients, read
        try:
            for call, step, monitor, is_built_in in self._calls[method]:
                if is_built_in:
                    call(step)
                elif not any(monitor is failed for failed in self._failed_monitors):
                    self._call_user_monitor(call, step, monitor)
        finally:  # an engine such as DeepSpeed frees gradients as soon as it has used them, so keep no reference
            moment.weights = moment.gradients = moment.state = None

    def _call_user_monitor(self, call: Callable[[Step], None], step: Step, monitor: Monitor) -> None:
        """Call a method of a user's monitor without autograd. If it raises, report that and skip it for this step."""
        try:
            with self._source.reader.without_gradients():
                call(step)
        except RecordingError:
            raise
        except own_faults() as error:  # the monitor's rows become a gap
            self._failed_monitors.append(monitor)
            self._on_fault(monitor.kind, error)
