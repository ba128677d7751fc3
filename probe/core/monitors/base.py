"""What a monitor is. The built-in ones and users' own have the same base."""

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
    is_paced: ClassVar[bool] = True  # if not, it is cheap, and `every="auto"` leaves it every step
    own_scopes: ClassVar[tuple[str, ...]] = ()  # the built-in scopes that it may measure
    settings_when_alone: tuple[str, ...] = ()  # those that it was given, and that count only without a probe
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
        self._own_selection = _checked(self, given)

    @staticmethod
    def obstacle() -> str | None:
        """Why it cannot work with this version of its framework."""
        return None

    def before_step(self, step: Step) -> None:
        """The update is about to be made."""

    def on_gradients(self, step: Step) -> None:
        """The gradients are as the optimizer takes them. With a closure or several inner optimizers, this recurs."""

    def after_step(self, step: Step) -> None:
        """The update has been made, or a loss scaler has skipped it."""


def selection_of(monitor: Monitor, shared: Selection) -> Selection:
    """`shared`, with the monitor's own filters and schedule: its keywords, or else attributes of those names."""
    attributes = {key: value for key in SELECTION_CHECKS if not callable(value := getattr(monitor, key, None))}
    shared = shared if type(monitor).filters_parameters else shared._replace(include=(), exclude=())
    return shared._replace(**{**_checked(monitor, attributes), **monitor._own_selection})


def _checked(monitor: Monitor, given: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for key, value in given.items():
        try:
            checked.update({} if value is None else {key: SELECTION_CHECKS[key](value)})
        except ValueError as error:
            name = monitor.kind or type(monitor).__name__
            raise SettingsError(f"monitor {name!r}, setting {key!r}: {error}") from None
    return checked


class Loop(Protocol):
    """The training loop, between its steps."""

    clocks: Sequence[Any]  # a `DeviceClock` for each optimizer on a device

    def passes(self) -> int:
        """Grows with each backward pass that is seen to reach an optimizer's parameters."""

    def passes_of_each(self) -> dict[str, int]:
        """The same by optimizer."""

    def threads_of(self, optimizer: str) -> Collection[int]:
        """Return the thread that steps it, and the latest in which its parameters have got gradients."""

    def in_step(self) -> bool: ...

    def store_without_step(self) -> None:
        """Have all monitors asked for `without_step`."""

    def omit(self, name: str, reason: str) -> None: ...
    def failed(self, kind: str, error: Exception) -> None: ...


@dataclass(frozen=True)
class MonitorContext:
    """What a monitor that works between the steps is given of its session."""

    sources: Callable[[], list[Source]]
    coming_step: Callable[[], tuple[str, int]]  # the first optimizer's label, and its next step
    sink: Sink
    passes: PassTracker
    loop: Loop
    latest: LatestBatch = field(default_factory=LatestBatch)
    batch_note: BatchNote = field(default_factory=BatchNote)


class ContinuousMonitor(Monitor):
    """One that also watches what happens between steps. Each session has a copy of its own."""

    needs_framework = True
    reads_gradients = False
    is_armed_each_step: ClassVar[bool] = True  # if not, only when its schedule or the optimizers have changed

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        """It has been switched on. Put what reverses this on `undo`."""
        raise NotImplementedError

    def arm(self, selection: Selection, due: bool) -> None:
        """Get ready for the work before the next step. This may be called again before that step."""
        raise NotImplementedError

    def step_ended(self, optimizer: str) -> None:
        """Its step has ended, recorded or not."""

    def without_step(self, optimizer: str, step: Callable[[], int], is_last: bool) -> Any:
        """Return what gives, by table, the rows that wait for that step, which is long in coming or will never come."""
        return None


class PassMonitor(ContinuousMonitor, PassListener):
    """One that listens to forward and backward passes. The session's one `PassTracker` follows them for all."""

    modules: set[TrackedModule]  # those that it records

    def autograd(self, reader: Any) -> Autograd:
        """The framework's means to follow a pass."""
        raise NotImplementedError

    def choose(self, selection: Selection, sources: Sequence[Source]) -> None:
        """Settle what to record. Called when the selection or the model has changed."""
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
