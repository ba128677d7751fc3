"""What a framework's subclass adds to each abstract monitor: it can also work alone."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from typing_extensions import Unpack

from trainprobe.adapters.common.adapter import adapter_named, settled
from trainprobe.core.config.settings import Config, Settings
from trainprobe.core.errors import SettingsError
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.runtime.memory_sink import MemorySink
from trainprobe.core.runtime.schedule import check_monitors
from trainprobe.core.runtime.session import Session
from trainprobe.core.selection import SELECTION_CHECKS, Selection

if TYPE_CHECKING:
    import pandas as pd

M = TypeVar("M", bound="StandaloneMonitor")
_OF_ATTACH = {
    "out",
    "format",
    "monitors",
    "ranks",
    "rules",
    "on_finding",
    "escalate",
    "bad_step",
    "side_pass",
    "audit",
    "stall_s",
}


class _Keywords(TypedDict, total=False):
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    start: int | None
    stop: int | None
    every: int | str | None
    first_step: int | None
    exact: bool | None
    strict: bool | None


class StandaloneMonitor(Monitor):
    """Given a model or an optimizer, it records with no probe, and keeps its rows in memory."""

    def __init__(
        self, model: Any = None, optimizer: Any = None, *, config: Config = None, **keywords: Unpack[_Keywords]
    ) -> None:
        settings: dict[str, Any] = dict(keywords)
        for name in sorted(settings.keys() & _OF_ATTACH):
            raise SettingsError(f"setting {name!r} belongs to attach(): a monitor alone keeps its rows in memory")
        self.settings_when_alone = tuple(
            sorted(k for k in settings.keys() - SELECTION_CHECKS if settings[k] is not None)
        )
        self._settings = replace(Settings.of(config, settings), config_file=None, escalate=False)
        defaults = Selection()
        own = [
            key
            for key in SELECTION_CHECKS
            if settings.get(key) is not None or getattr(self._settings, key) != getattr(defaults, key)
        ]
        super().__init__(**{key: getattr(self._settings, key) for key in own})
        self._model, self._optimizer = model, optimizer
        self._memory: MemorySink | None = None
        self._session: Session | None = None

    def start(self: M) -> M:
        """Record from the next step on. Does nothing if the monitor is running."""
        if self._session is None:
            adapter, settings = adapter_named(self.framework or ""), replace(self._settings, monitors=(self,))
            self._model, self._memory = settled(self._model), self._memory or MemorySink()
            followed = adapter.follow(self._model, self._optimizer, settings.exact)
            check_monitors(settings, adapter.monitors, [hooks.source for hooks in followed])
            session = Session(settings, adapter.monitors, self._memory, FailurePolicy(settings.strict))
            session.start(followed)
            self._session = session
        return self

    def collect(self) -> "pd.DataFrame":
        """Its rows since the last call."""
        if self._session is not None:
            self._session.flush()
        return (self._memory or MemorySink()).take(getattr(self, "table", "stats"))

    def stop(self) -> None:
        """Remove the monitor from the optimizer. Its rows can still be collected."""
        session, self._session = self._session, None
        if session is not None:
            session.stop()

    def __enter__(self: M) -> M:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
