"""Settings that change while a run is live: by `configure`, by an edit of the config file, or by escalation."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainprobe.core.config.settings import LIVE, Settings
from trainprobe.core.config.watch import ConfigWatch
from trainprobe.core.errors import SettingsError, warn
from trainprobe.core.runtime.pace import Pacer
from trainprobe.core.runtime.schedule import MonitorClasses, MonitorFactory, Schedule
from trainprobe.core.source import Source


@dataclass(frozen=True)
class _Escalation:
    optimizer: str
    last_step: int
    focus: tuple[str, ...]


class LiveSettings:
    """A change waits until `apply` is called between two steps, so that no step is recorded in two ways."""

    def __init__(self, settings: Settings, classes: MonitorClasses, sources: Callable[[], list[Source]]) -> None:
        self._factory, self._sources = MonitorFactory(classes), sources
        self.pacer = Pacer()
        self.schedule = self._wanted = Schedule(settings, self._factory, pace=self.pacer.pace)
        self.acts_on_findings = _acts_on_findings(settings)
        self.pending = False
        self.lock = threading.RLock()
        self._escalation: _Escalation | None = None
        self.is_restless = settings.config_file is not None or bool(settings.escalate)  # whether steps must ask
        self._file = None if settings.config_file is None else ConfigWatch(settings.config_file)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def request(self, keywords: Mapping[str, Any]) -> None:
        """Raises SettingsError, and then changes nothing."""
        wanted, sources = Schedule(self._wanted.settings.changed(keywords), self._factory), self._sources()
        wanted.check_filters(sources)
        self._wanted, self.pending, self.is_restless = wanted, True, True
        self.acts_on_findings = _acts_on_findings(wanted.settings)

    def read_file(self) -> bool:
        """Returns whether it has been edited."""
        if self._file is None:
            return False
        try:
            if edits := self._file.edits():
                self.request(edits)
        except SettingsError as error:
            warn(f"the edited config is not used, and the settings stay as they were: {error}")
            return False
        self._file.accept()
        return bool(edits)

    def has_edit_for_this_step(self) -> bool:
        """The passes of a step that begins are over, so it takes only an edit that leaves them and its timing alone."""
        was_pending = self.pending
        return self.read_file() and not was_pending and not self.schedule.differs_between_steps(self._wanted)

    def escalate(self, optimizer: str, step: int, suspects: Sequence[str | None]) -> None:
        """A step has ended. `suspects` has a name for each of its warnings and errors, or None for the whole model."""
        current, plan = self._escalation, self._wanted.settings.escalate
        if current is not None and (not plan or (current.optimizer == optimizer and step >= current.last_step)):
            self._escalation, self.pending = None, True
        for name in suspects if plan else ():
            focus = (*(self._escalation.focus if self._escalation else ()), *self._around(name))
            self._escalation, self.pending = _Escalation(optimizer, step + plan["steps"], focus), True

    def apply(self) -> dict[str, Any]:
        """Returns the settings that have changed, for the manifest."""
        old, new = self.schedule.settings, self._wanted.settings
        focus = self._escalation.focus if self._escalation and new.escalate else None
        self.schedule = Schedule(new, self._factory, focus, self.pacer.pace)
        self.pending = False
        changed = {
            key: value for key, value in new.as_json().items() if key in LIVE and getattr(old, key) != getattr(new, key)
        }
        return changed | (
            {"monitor_settings": own} if "monitors" in changed and (own := new.monitor_settings()) else {}
        )

    def _around(self, name: str | None) -> list[str]:
        """Prefixes of the names near a suspect: its block, or its neighbours where the block is the whole model."""
        modules = [module.fqn.name for source in self._sources() for module in source.model.modules()]
        owner = max((m for m in modules if f"{name}.".startswith(f"{m}.")), key=len, default=None)
        if name is None or owner is None or owner == modules[0]:
            return [""]
        if block := owner.rpartition(".")[0]:
            return [f"{block}."]
        peers = [module for module in dict.fromkeys(modules) if "." not in module]
        return [f"{peer}." for peer in peers[max(peers.index(owner) - 2, 0) : peers.index(owner) + 3]]


def _acts_on_findings(settings: Settings) -> bool:
    """Return whether the training thread needs each step's findings before the next, or runs the user's own rules."""
    return bool(settings.escalate) or settings.has_own_rules or settings.on_finding is not None
