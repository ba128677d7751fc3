"""Keeps the monitors that work between steps installed for as long as they are on."""

from collections.abc import Collection
from contextlib import ExitStack

from trainprobe.core.interrupts import own_faults
from trainprobe.core.monitors.base import ContinuousMonitor, MonitorContext
from trainprobe.core.runtime.schedule import Schedule
from trainprobe.core.selection import Selection


class ContinuousMonitors:
    """The installed monitors of a session that also watch what happens between steps."""

    def __init__(self, context: MonitorContext) -> None:
        self._context = context
        self._installed: dict[ContinuousMonitor, ExitStack] = {}
        self.is_settled = False  # whether `arm` would change nothing, until the optimizers or settings change
        self._schedule: Schedule | None = None
        self._wanted: list[tuple[ContinuousMonitor, Selection]] = []

    def installed(self) -> list[ContinuousMonitor]:
        """Return the monitors whose hooks are installed."""
        return list(self._installed)

    def arm(self, schedule: Schedule, next_steps: Collection[int | None]) -> None:
        """Install the schedule's continuous monitors, and tell each whether it records a coming step.

        `next_steps` has each optimizer's next step number, or None if that is not known before its first step.
        """
        self.is_settled = False
        if schedule is not self._schedule or bool(next_steps) != bool(self._wanted):
            self._install_scheduled(schedule, bool(next_steps))
        for monitor, selection in self._wanted:
            try:
                monitor.arm(selection, any(step is None or selection.records(step) for step in next_steps))
            except own_faults() as error:  # only this monitor's rows are lost
                self._context.loop.failed(monitor.kind, error)
        self.is_settled = all(
            selection.records_all and not monitor.is_armed_each_step for monitor, selection in self._wanted
        )

    def _install_scheduled(self, schedule: Schedule, has_optimizers: bool) -> None:
        """Install the schedule's continuous monitors and uninstall the rest. With no optimizer, uninstall all."""
        wanted = {
            monitor: selection
            for monitor, selection, _ in schedule.monitors
            if isinstance(monitor, ContinuousMonitor) and has_optimizers
        }
        for monitor in [monitor for monitor in self._installed if monitor not in wanted]:
            self._installed.pop(monitor).close()
        self._schedule, self._wanted = None, []
        for monitor, selection in sorted(wanted.items(), key=lambda pair: (type(pair[0]).order, pair[0].kind)):
            if monitor not in self._installed:
                with ExitStack() as undo:
                    monitor.install(self._context, undo)
                    self._installed[monitor] = undo.pop_all()
            self._wanted.append((monitor, selection))
        self._schedule = schedule

    def step_ended(self, optimizer: str) -> None:
        """Clear the log of passes, and tell the installed monitors that an optimizer's step has ended."""
        if self._context.passes.listeners:
            self._context.passes.log.clear()  # if the step was not recorded, the rows so far belong to no step
        for monitor in list(self._installed):
            if type(monitor).step_ended is not ContinuousMonitor.step_ended:
                monitor.step_ended(optimizer)

    def close(self) -> None:
        """Uninstall all the monitors, in reverse order."""
        self._schedule, self._wanted, self.is_settled = None, [], False
        while self._installed:
            self._installed.popitem()[1].close()
