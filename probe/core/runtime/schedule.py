"""Which monitors are on, and the names and steps that each records."""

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

MonitorClasses = Mapping[str, type[Monitor]]  # a framework's, by kind


class ScheduledMonitor(NamedTuple):
    monitor: Monitor
    selection: Selection
    is_built_in: bool


class DueMonitors:
    """The monitors that record one step."""

    def __init__(self, monitors: list[ScheduledMonitor]) -> None:
        self.monitors, self.kinds = monitors, tuple(scheduled.monitor.kind for scheduled in monitors)
        self.has_users = not all(scheduled.is_built_in for scheduled in monitors)
        self.read_gradients = any(type(scheduled.monitor).reads_gradients for scheduled in monitors)
        self.are_costly = any(type(scheduled.monitor).is_paced for scheduled in monitors)


class MonitorFactory:
    """Turns the entries of the setting `monitors` into monitors. An entry gets the same one each time."""

    def __init__(self, classes: MonitorClasses, warns: bool = True) -> None:
        self._classes, self._warns, self._told = classes, warns, set[str]()
        self._made: dict[object, tuple[object, Monitor]] = {}

    def get(self, given: "str | Monitor") -> Monitor:
        key = given if isinstance(given, str) else id(given)
        if key not in self._made:
            self._made[key] = given, self._make(given)
        return self._made[key][1]

    def usable(self, given: "Sequence[str | Monitor]") -> list[Monitor]:
        """Less those that this version of the framework cannot run. Each of those is warned of once."""
        monitors = list(map(self.get, given))
        for monitor in (one for one in monitors if self._warns and one.kind not in self._told):
            if (obstacle := type(monitor).obstacle()) is not None:
                self._told.add(monitor.kind)
                warn(f"monitor {monitor.kind!r} is off: {obstacle}")
        return [monitor for monitor in monitors if type(monitor).obstacle() is None]

    def is_built_in(self, monitor: Monitor) -> bool:
        return type(monitor) is self._classes.get(monitor.kind)

    def _make(self, given: "str | Monitor") -> Monitor:
        if isinstance(given, str):
            return self._classes[given]()
        name, framework = type(given).__name__, next(iter(self._classes.values())).framework
        if type(given) is MONITORS.get(given.kind):  # an abstract one stands for the framework's
            monitor = self._classes[given.kind]()
            vars(monitor).update(vars(given))
            return monitor
        if type(given).framework not in (None, framework):
            raise SettingsError(
                f"setting 'monitors': a {name} is for {given.framework}, and the model is of {framework}"
            )
        if given.needs_framework and given.framework is None:
            base = self._classes[given.kind].__name__ if given.kind in self._classes else "a framework's monitor"
            raise SettingsError(f"setting 'monitors': {name} must be a subclass of {base}")
        return copy.copy(given) if isinstance(given, ContinuousMonitor) else given


class Schedule:
    """It never changes: new settings make a new one. With a `focus`, escalation is under way around those names."""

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
        waiting = factory.usable(
            [kind for kind in (settings.escalate["monitors"] if settings.escalate else ()) if kind not in kinds]
        )
        self.possible = [*(monitor for monitor, _ in chosen), *waiting]
        if focus is not None:
            chosen += [(monitor, shared._replace(focus=focus)) for monitor in waiting]
        # Under `auto` each step has its row, even one that no monitor records.
        self._of_steps = {selection for _, selection in chosen}
        self.is_paced = any(own.every == AUTO for _, own in chosen)
        self.spacing = min((own.spacing for monitor, own in chosen if type(monitor).is_paced), default=0)
        self.records_all = any(selection.records_all for selection in self._of_steps)
        chosen = [(m, own._replace(pace=pace) if own.every == AUTO and type(m).is_paced else own) for m, own in chosen]
        self.monitors = [ScheduledMonitor(*pair, factory.is_built_in(pair[0])) for pair in chosen]
        self.has_users = not all(scheduled.is_built_in for scheduled in self.monitors)
        self._due: dict[tuple[bool, ...], DueMonitors] = {}
        self._always = DueMonitors(self.monitors) if all(own.records_all for _, own in chosen) else None
        self._filters = {selection for m, selection in chosen if type(m).filters_parameters} or {shared}
        # What the rules' memory of earlier steps rests on.
        self.basis = {m.kind: (s.include, s.exclude) for m, s in chosen if m.kind in TENSOR_MONITORS}, self.shared[:2]

    def records(self, step: int) -> bool:
        return self.records_all or any(selection.records(step) for selection in self._of_steps)

    def due(self, step: int | None) -> DueMonitors:
        """Before the first step has settled its number, any monitor may be."""
        if self._always is not None:
            return self._always
        flags = tuple([step is None or scheduled.selection.records(step) for scheduled in self.monitors])
        if flags not in self._due:
            self._due[flags] = DueMonitors(list(compress(self.monitors, flags)))
        return self._due[flags]

    def covers(self, step: int) -> bool:
        """Return whether the step is between some monitor's `start` and `stop`."""
        return any(own.start <= step and (own.stop is None or step < own.stop) for own in self._of_steps)

    def selection_of(self, kind: str) -> Selection:
        return next((one.selection for one in self.monitors if one.monitor.kind == kind), self.shared)

    def selected(self, keys: RowKeys) -> Flags:
        """By place, what any monitor records."""
        selected: Flags = np.logical_or.reduce([keys.selected(selection) for selection in self._filters])
        return selected

    def differs_between_steps(self, other: "Schedule") -> bool:
        """Whether a change to `other` would bear on work that is done before a step begins."""
        timings = ({(s.start, s.stop, s.every) for s in one._of_steps} for one in (self, other))
        mine, others = (
            {one[:2] for one in s.monitors if isinstance(one.monitor, ContinuousMonitor)} for s in (self, other)
        )
        continuous = mine != others or any(type(monitor).filters_parameters for monitor, _ in mine)
        return continuous or next(timings) != next(timings)

    def check_filters(self, sources: Sequence[Source], may_raise: bool = True) -> None:
        """Raise if nothing is left to record, and warn of a pattern that includes nothing."""
        # Among ranks, the parameters that a pattern is for may be another pipeline stage's.
        if not sources or not current_launch().alone:
            return
        users: dict[Selection, list[Monitor]] = {}
        for monitor, selection, _ in (one for one in self.monitors if type(one.monitor).filters_parameters):
            users.setdefault(Selection(selection.include, selection.exclude), []).append(monitor)
        for selection, monitors in users.items():
            if selection.include or selection.exclude:
                fqns = [fqn for source in sources for fqn in source.optimizer.recorded_parameters().fqns]
                if any(isinstance(monitor, PassMonitor) for monitor in monitors):
                    fqns += [module.fqn for source in sources for module in source.model.modules()]
                where = "" if selection[:2] == self.shared[:2] else f"monitor {monitors[0].kind!r}, "
                _check(selection, fqns, where, may_raise)


def check_monitors(
    settings: Settings, classes: MonitorClasses, sources: Sequence[Source], may_raise: bool = True
) -> None:
    """Before anything is installed or written."""
    Schedule(settings, MonitorFactory(classes, warns=False)).check_filters(sources, may_raise)


def _check(selection: Selection, fqns: list[QualifiedName], where: str, may_raise: bool) -> None:
    names = [name for fqn in fqns for name in (fqn.name, *fqn.aliases)]
    unused = [pattern for pattern in selection.include if not matches(names, [pattern])]
    message = f"setting 'include': {unused[0]!r} matches no parameter. {_hint(unused[0], names)}" if unused else ""
    if not any(map(selection.selects, fqns)):
        message = message or "setting 'exclude' leaves no parameter to record"
        if may_raise:
            raise SettingsError(where + message)
    if message:
        warn(where + message)


def _hint(pattern: str, names: list[str]) -> str:
    if matches(names, [f"{pattern}.*"]):
        return f"A pattern matches whole names: try '{pattern}.*'."
    return nearest(pattern, names)
