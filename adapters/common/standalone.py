"""The base class that lets a monitor record on its own, without `attach`."""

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
_ATTACH_ONLY_SETTINGS = {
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


class _StandaloneSettings(TypedDict, total=False):
    """The settings that a standalone monitor takes as keyword arguments."""

    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    start: int | None
    stop: int | None
    every: int | str | None
    first_step: int | None
    exact: bool | None
    strict: bool | None


class StandaloneMonitor(Monitor):
    """A monitor that, given a model or an optimizer, records without a probe and keeps its rows in memory."""

    def __init__(
        self,
        model: Any = None,
        optimizer: Any = None,
        *,
        config: Config = None,
        **keywords: Unpack[_StandaloneSettings],
    ) -> None:
        settings: dict[str, Any] = dict(keywords)
        for name in sorted(settings.keys() & _ATTACH_ONLY_SETTINGS):
            raise SettingsError(f"setting {name!r} belongs to attach(): a monitor alone keeps its rows in memory")
        self.settings_when_alone = tuple(
            sorted(key for key in settings.keys() - SELECTION_CHECKS if settings[key] is not None)
        )
        self._settings = replace(Settings.of(config, settings), config_file=None, escalate=False)
        defaults = Selection()
        chosen_keys = [
            key
            for key in SELECTION_CHECKS
            if settings.get(key) is not None or getattr(self._settings, key) != getattr(defaults, key)
        ]
        super().__init__(**{key: getattr(self._settings, key) for key in chosen_keys})
        self._model, self._optimizer = model, optimizer
        self._memory: MemorySink | None = None
        self._session: Session | None = None

    def start(self: M) -> M:
        """Start recording at the next step. Do nothing if the monitor is already running."""
        if self._session is None:
            adapter, settings = adapter_named(self.framework or ""), replace(self._settings, monitors=(self,))
            self._model, self._memory = settled(self._model), self._memory or MemorySink()
            all_hooks = adapter.follow(self._model, self._optimizer, settings.exact)
            check_monitors(settings, adapter.monitors, [hooks.source for hooks in all_hooks])
            session = Session(settings, adapter.monitors, self._memory, FailurePolicy(settings.strict))
            session.start(all_hooks)
            self._session = session
        return self

    def collect(self) -> "pd.DataFrame":
        """Return the rows that the monitor has recorded since the last call, as a DataFrame."""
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
