"""Works out which monitors are on, and the names and steps that each records."""

import copy
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from trainprobe.core.arrays import Flags
from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import SettingsError, nearest, warn
from trainprobe.core.launch import current_launch
from trainprobe.core.monitors.base import ContinuousMonitor, Monitor, PassMonitor, selection_of
from trainprobe.core.monitors.registry import MONITORS, TENSOR_MONITORS
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.plan.names import RowKeys
from trainprobe.core.selection import AUTO, Pace, Selection, matches
from trainprobe.core.source import Source

MonitorClasses = Mapping[str, type[Monitor]]  # one framework's monitor classes, by kind


class ScheduledMonitor(NamedTuple):
    """A monitor that is on, with the names and steps that it records."""

    monitor: Monitor
    selection: Selection
    is_built_in: bool


class DueMonitors:
    """The monitors that record one step."""

    def __init__(self, monitors: list[ScheduledMonitor]) -> None:
        self.monitors, self.kinds = monitors, tuple(scheduled.monitor.kind for scheduled in monitors)
        self.has_user_monitors = not all(scheduled.is_built_in for scheduled in monitors)
        self.read_gradients = any(type(scheduled.monitor).reads_gradients for scheduled in monitors)
        self.are_costly = any(type(scheduled.monitor).is_paced for scheduled in monitors)


class MonitorFactory:
    """Turns the entries of the setting `monitors` into monitors. The same entry always gives the same monitor."""

    def __init__(self, classes: MonitorClasses, warns: bool = True) -> None:
        self._classes, self._warns, self._warned_kinds = classes, warns, set[str]()
        self._cache: dict[object, tuple[object, Monitor]] = {}

    def get(self, entry: "str | Monitor") -> Monitor:
        """Return the monitor for one entry of the setting `monitors`, creating it on first use."""
        key = entry if isinstance(entry, str) else id(entry)
        if key not in self._cache:
            self._cache[key] = entry, self._make(entry)
        return self._cache[key][1]

    def usable(self, entries: "Sequence[str | Monitor]") -> list[Monitor]:
        """Return the monitors for these entries, without those that this framework version cannot run.

        Warn once of each monitor that is left out.
        """
        monitors = list(map(self.get, entries))
        for monitor in (
            candidate for candidate in monitors if self._warns and candidate.kind not in self._warned_kinds
        ):
            if (obstacle := type(monitor).obstacle()) is not None:
                self._warned_kinds.add(monitor.kind)
                warn(f"monitor {monitor.kind!r} is off: {obstacle}")
        return [monitor for monitor in monitors if type(monitor).obstacle() is None]

    def is_built_in(self, monitor: Monitor) -> bool:
        return type(monitor) is self._classes.get(monitor.kind)

    def _make(self, entry: "str | Monitor") -> Monitor:
        """Create the framework's monitor for a name or an instance. Raise `SettingsError` if it does not fit the
        framework.
        """
        if isinstance(entry, str):
            return self._classes[entry]()
        name, framework = type(entry).__name__, next(iter(self._classes.values())).framework
        if type(entry) is MONITORS.get(entry.kind):  # an abstract built-in monitor stands for the framework's own
            monitor = self._classes[entry.kind]()
            vars(monitor).update(vars(entry))
            return monitor
        if type(entry).framework not in (None, framework):
            raise SettingsError(
                f"setting 'monitors': a {name} is for {entry.framework}, and the model is of {framework}"
            )
        if entry.needs_framework and entry.framework is None:
            base = self._classes[entry.kind].__name__ if entry.kind in self._classes else "a framework's monitor"
            raise SettingsError(f"setting 'monitors': {name} must be a subclass of {base}")
        return copy.copy(entry) if isinstance(entry, ContinuousMonitor) else entry


class Schedule:
    """The monitors that are on, and the names and steps that each records.

    A schedule never changes: new settings make a new one. With a `focus`, escalation is under way around the names with
    those prefixes.
    """

    def __init__(
        self,
        settings: Settings,
        factory: MonitorFactory,
        focus: tuple[str, ...] | None = None,
        pace: Pace | None = None,
    ) -> None:
        self.settings, self.shared = settings, settings.selection
        shared = self.shared if focus is None else self.shared._replace(every=1)
        chosen = [(monitor, selection_of(monitor, shared)) for monitor in factory.usable(settings.monitors)]
        kinds = {monitor.kind for monitor, _ in chosen}
        escalation_monitors = factory.usable(
            [kind for kind in (settings.escalate["monitors"] if settings.escalate else ()) if kind not in kinds]
        )
        self.possible = [*(monitor for monitor, _ in chosen), *escalation_monitors]
        if focus is not None:
            chosen += [(monitor, shared._replace(focus=focus)) for monitor in escalation_monitors]
        # Under `auto` each step has its row, even one that no monitor records.
        self._step_selections = {selection for _, selection in chosen}
        self.is_paced = any(selection.every == AUTO for _, selection in chosen)
        self.spacing = min((selection.spacing for monitor, selection in chosen if type(monitor).is_paced), default=0)
        self.records_all = any(selection.records_all for selection in self._step_selections)
        chosen = [
            (
                monitor,
                selection._replace(pace=pace) if selection.every == AUTO and type(monitor).is_paced else selection,
            )
            for monitor, selection in chosen
        ]
        self.monitors = [ScheduledMonitor(*pair, factory.is_built_in(pair[0])) for pair in chosen]
        self.has_user_monitors = not all(scheduled.is_built_in for scheduled in self.monitors)
        self._due: dict[tuple[bool, ...], DueMonitors] = {}
        self._always_due = DueMonitors(self.monitors) if all(selection.records_all for _, selection in chosen) else None
        self._filters = {selection for monitor, selection in chosen if type(monitor).filters_parameters} or {shared}
        # The settings that the rules' history depends on. A step at which they change is marked `reconfigured`.
        self.basis = (
            {
                monitor.kind: (selection.include, selection.exclude)
                for monitor, selection in chosen
                if monitor.kind in TENSOR_MONITORS
            },
            self.shared[:2],
        )

    def records(self, step: int) -> bool:
        """Return whether this step is to be recorded."""
        return self.records_all or any(selection.records(step) for selection in self._step_selections)

    def due(self, step: int | None) -> DueMonitors:
        """Return the monitors that record this step; all of them if its number is not yet known."""
        if self._always_due is not None:
            return self._always_due
        flags = tuple([step is None or scheduled.selection.records(step) for scheduled in self.monitors])
        if flags not in self._due:
            self._due[flags] = DueMonitors(list(compress(self.monitors, flags)))
        return self._due[flags]

    def covers(self, step: int) -> bool:
        """Return whether the step is between some monitor's `start` and `stop`."""
        return any(
            selection.start <= step and (selection.stop is None or step < selection.stop)
            for selection in self._step_selections
        )

    def selection_of(self, kind: str) -> Selection:
        """Return the selection of the monitor of this kind, or the shared selection if that monitor is off."""
        return next((scheduled.selection for scheduled in self.monitors if scheduled.monitor.kind == kind), self.shared)

    def selected(self, keys: RowKeys) -> Flags:
        """Return a boolean mask over the parameter list that is true for the names that any monitor records."""
        selected: Flags = np.logical_or.reduce([keys.selected(selection) for selection in self._filters])
        return selected

    def differs_between_steps(self, other: "Schedule") -> bool:
        """Return whether switching to `other` would affect the work that is done before a step begins.

        That is so if the recorded steps or the continuous monitors differ, or if one of those monitors filters by name.
        """
        timings = (
            {(selection.start, selection.stop, selection.every) for selection in schedule._step_selections}
            for schedule in (self, other)
        )
        own_continuous, other_continuous = (
            {scheduled[:2] for scheduled in schedule.monitors if isinstance(scheduled.monitor, ContinuousMonitor)}
            for schedule in (self, other)
        )
        affects_continuous = own_continuous != other_continuous or any(
            type(monitor).filters_parameters for monitor, _ in own_continuous
        )
        return affects_continuous or next(timings) != next(timings)

    def check_filters(self, sources: Sequence[Source], may_raise: bool = True) -> None:
        """Raise `SettingsError` if the name filters leave nothing to record, and warn of a pattern that matches
        nothing.
        """
        # In a distributed job, a pattern may be meant for another pipeline stage's parameters.
        if not sources or not current_launch().alone:
            return
        monitors_by_filter: dict[Selection, list[Monitor]] = {}
        for monitor, selection, _ in (
            scheduled for scheduled in self.monitors if type(scheduled.monitor).filters_parameters
        ):
            monitors_by_filter.setdefault(Selection(selection.include, selection.exclude), []).append(monitor)
        for selection, monitors in monitors_by_filter.items():
            if selection.include or selection.exclude:
                fqns = [fqn for source in sources for fqn in source.optimizer.recorded_parameters().fqns]
                if any(isinstance(monitor, PassMonitor) for monitor in monitors):
                    fqns += [module.fqn for source in sources for module in source.model.modules()]
                message_prefix = "" if selection[:2] == self.shared[:2] else f"monitor {monitors[0].kind!r}, "
                _check_patterns(selection, fqns, message_prefix, may_raise)


def check_monitors(
    settings: Settings, classes: MonitorClasses, sources: Sequence[Source], may_raise: bool = True
) -> None:
    """Validate the monitors and their name filters against the model, before anything is installed or written."""
    Schedule(settings, MonitorFactory(classes, warns=False)).check_filters(sources, may_raise)


def _check_patterns(selection: Selection, fqns: list[QualifiedName], message_prefix: str, may_raise: bool) -> None:
    """Raise `SettingsError` if a selection matches no name, and warn of an `include` pattern that matches none.

    With `may_raise=False`, only warn.
    """
    names = [name for fqn in fqns for name in (fqn.name, *fqn.aliases)]
    unused = [pattern for pattern in selection.include if not matches(names, [pattern])]
    message = (
        f"setting 'include': {unused[0]!r} matches no parameter. {_pattern_hint(unused[0], names)}" if unused else ""
    )
    if not any(map(selection.selects, fqns)):
        message = message or "setting 'exclude' leaves no parameter to record"
        if may_raise:
            raise SettingsError(message_prefix + message)
    if message:
        warn(message_prefix + message)


def _pattern_hint(pattern: str, names: list[str]) -> str:
    """Return a sentence that suggests how to mend a pattern that matches no name."""
    if matches(names, [f"{pattern}.*"]):
        return f"A pattern matches whole names: try '{pattern}.*'."
    return nearest(pattern, names)
