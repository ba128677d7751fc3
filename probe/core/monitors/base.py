"""The base classes of monitors, for the built-in ones and users' own."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Protocol

from trainprobe.core.data.batch_note import BatchNote
from trainprobe.core.data.latest import LatestBatch
from trainprobe.core.errors import SettingsError
from trainprobe.core.monitors.step import Step
from trainprobe.core.passes.autograd import Autograd
from trainprobe.core.passes.frames import PassListener, TrackedModule
from trainprobe.core.passes.tracker import PassTracker
from trainprobe.core.selection import SELECTION_CHECKS, Selection
from trainprobe.core.sink import Sink
from trainprobe.core.source import Source

MONITOR_METHODS = "before_step", "on_gradients", "after_step"


class Monitor:
    """Says what to measure in a step. Override any of `before_step`, `on_gradients` and `after_step`.

    Its own `include`, `exclude`, `start`, `stop` and `every` win over those of `attach`.
    """

    kind: str = ""  # its name in settings and in the manifest; by default, that of its class
    order: ClassVar[int] = 100  # monitors with a lower one are asked first
    framework: ClassVar[str | None] = None  # the only one that it works on
    needs_framework: ClassVar[bool] = False  # whether it is incomplete without a framework's subclass
    reads_gradients: ClassVar[bool] = True
    filters_parameters: ClassVar[bool] = True  # if not, the shared `include` and `exclude` are not for it
    is_paced: ClassVar[bool] = True  # if False, the monitor is cheap, and `every="auto"` runs it in every step
    own_scopes: ClassVar[tuple[str, ...]] = ()  # the built-in scopes that it may measure
    settings_when_alone: tuple[str, ...] = ()  # the settings that it was given which count only without a probe
    _own_selection: Mapping[str, Any] = {}

    def __init__(
        self,
        *,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        start: int | None = None,
        stop: int | None = None,
        every: int | str | None = None,
    ) -> None:
        given = {"include": include, "exclude": exclude, "start": start, "stop": stop, "every": every}
        self._own_selection = _validated_selection(self, given)

    @staticmethod
    def obstacle() -> str | None:
        """Return why the monitor cannot work with this version of its framework, or None if it can."""
        return None

    def before_step(self, step: Step) -> None:
        """Measure just before the optimizer's update."""

    def on_gradients(self, step: Step) -> None:
        """Measure the gradients as the optimizer takes them. This recurs with a closure or inner optimizers."""

    def after_step(self, step: Step) -> None:
        """Measure after the update, or after a loss scaler has skipped it."""


def selection_of(monitor: Monitor, shared: Selection) -> Selection:
    """Return the `shared` filters and schedule, overridden by the monitor's keywords or else its attributes."""
    attributes = {key: value for key in SELECTION_CHECKS if not callable(value := getattr(monitor, key, None))}
    shared = shared if type(monitor).filters_parameters else shared._replace(include=(), exclude=())
    return shared._replace(**{**_validated_selection(monitor, attributes), **monitor._own_selection})


def _validated_selection(monitor: Monitor, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated filter and schedule settings that are not None. Raise SettingsError for a bad one."""
    checked = {}
    for key, value in given.items():
        try:
            checked.update({} if value is None else {key: SELECTION_CHECKS[key](value)})
        except ValueError as error:
            name = monitor.kind or type(monitor).__name__
            raise SettingsError(f"monitor {name!r}, setting {key!r}: {error}") from None
    return checked


class Loop(Protocol):
    """The training loop, as a monitor sees it between steps."""

    clocks: Sequence[Any]  # a `DeviceClock` for each optimizer on a device

    def passes(self) -> int:
        """Return a count that grows with each backward pass that is seen to reach an optimizer's parameters."""

    def passes_of_each(self) -> dict[str, int]:
        """Return, by optimizer, the count of backward passes that were seen to reach its parameters."""

    def threads_of(self, optimizer: str) -> Collection[int]:
        """Return the thread that steps the optimizer, and the latest threads in which its parameters got gradients."""

    def in_step(self) -> bool: ...

    def store_without_step(self) -> None:
        """Store the rows that wait for a step now, by calling every monitor's `without_step`."""

    def omit(self, name: str, reason: str) -> None: ...
    def failed(self, kind: str, error: Exception) -> None: ...


@dataclass(frozen=True)
class MonitorContext:
    """The parts of a session that a monitor needs to work between steps."""

    sources: Callable[[], list[Source]]
    coming_step: Callable[[], tuple[str, int]]  # the first optimizer's label, and its next step
    sink: Sink
    passes: PassTracker
    loop: Loop
    latest: LatestBatch = field(default_factory=LatestBatch)
    batch_note: BatchNote = field(default_factory=BatchNote)


class ContinuousMonitor(Monitor):
    """A monitor that also watches what happens between steps. Each session has a copy of its own."""

    needs_framework = True
    reads_gradients = False
    is_armed_each_step: ClassVar[bool] = True  # if not, only when its schedule or the optimizers have changed

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """Set the monitor up when it is switched on, and put the cleanup on `undo`."""
        raise NotImplementedError

    def arm(self, selection: Selection, due: bool) -> None:
        """Set the filters for the next step, and whether the monitor is due in it. This may recur before that step."""
        raise NotImplementedError

    def step_ended(self, optimizer: str) -> None:
        """Handle the end of an optimizer's step, whether it was recorded or not."""

    def without_step(self, optimizer: str, step: Callable[[], int], is_last: bool) -> Any:
        """Return a function that gives, by table, the rows waiting for a step that is late or will never come."""
        return None


class PassMonitor(ContinuousMonitor, PassListener):
    """A monitor that listens to forward and backward passes. The session's one `PassTracker` follows them for all."""

    modules: set[TrackedModule]  # those that it records

    def autograd(self, reader: Any) -> Autograd:
        """Return the framework's `Autograd`, through which passes are followed."""
        raise NotImplementedError

    def choose(self, selection: Selection, sources: Sequence[Source]) -> None:
        """Choose the modules to record. This is called when the selection or the model has changed."""
        self.modules = {
            module
            for module in self.tracker.modules.values()
            if selection.selects_module(module.fqn.name, module.parameter_names)
        }

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        self.tracker, self._sources = context.passes, context.sources
        self.modules = set()
        self._chosen_for: tuple[Selection, object] | None = None
        undo.callback(self.tracker.subscribe(self, partial(self.autograd, context.sources()[0].reader)))

    def arm(self, selection: Selection, due: bool) -> None:
        self.tracker.set_due(self, due)
        if due:
            version = self.tracker.refresh(sources := self._sources())
            if self._chosen_for != (selection, version):
                self._chosen_for = selection, version
                self.choose(selection, sources)
