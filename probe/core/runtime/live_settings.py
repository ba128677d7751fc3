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
    """A spell of closer recording after a finding: until `last_step`, for the names that start with `focus`."""

    optimizer: str
    last_step: int
    focus: tuple[str, ...]


class LiveSettings:
    """The current settings and schedule of a session, and any change that is pending.

    A change waits until `apply` is called between two steps, so that no step is recorded in two ways.
    """

    def __init__(self, settings: Settings, classes: MonitorClasses, sources: Callable[[], list[Source]]) -> None:
        self._factory, self._sources = MonitorFactory(classes), sources
        self.pacer = Pacer()
        self.schedule = self._requested = Schedule(settings, self._factory, pace=self.pacer.pace)
        self.acts_on_findings = _acts_on_findings(settings)
        self.pending = False
        self.lock = threading.RLock()
        self._escalation: _Escalation | None = None
        # if so, each step must look for changes
        self.may_change = settings.config_file is not None or bool(settings.escalate)
        self._file = None if settings.config_file is None else ConfigWatch(settings.config_file)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def request(self, keywords: Mapping[str, Any]) -> None:
        """Validate new settings and make them pending. If they are wrong, raise `SettingsError` and change nothing."""
        requested, sources = Schedule(self._requested.settings.changed(keywords), self._factory), self._sources()
        requested.check_filters(sources)
        self._requested, self.pending, self.may_change = requested, True, True
        self.acts_on_findings = _acts_on_findings(requested.settings)

    def read_file(self) -> bool:
        """Request the settings that were edited in the config file, and return whether there were any valid edits."""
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
        """Read the config file, and return whether it has a new edit that can apply to the step that is beginning.

        That step's passes are over, so the edit must change neither how passes are recorded nor which steps are.
        """
        was_pending = self.pending
        return self.read_file() and not was_pending and not self.schedule.differs_between_steps(self._requested)

    def escalate(self, optimizer: str, step: int, suspects: Sequence[str | None]) -> None:
        """After a step, start or extend closer recording around the suspects of its findings, or end it once it
        expires.

        `suspects` has a name for each warning and error, or None for the whole model.
        """
        current, escalate_setting = self._escalation, self._requested.settings.escalate
        if current is not None and (
            not escalate_setting or (current.optimizer == optimizer and step >= current.last_step)
        ):
            self._escalation, self.pending = None, True
        for name in suspects if escalate_setting else ():
            focus = (*(self._escalation.focus if self._escalation else ()), *self._prefixes_near(name))
            self._escalation, self.pending = _Escalation(optimizer, step + escalate_setting["steps"], focus), True

    def apply(self) -> dict[str, Any]:
        """Put the pending settings and escalation into effect. Return the settings that changed, for the manifest."""
        old, new = self.schedule.settings, self._requested.settings
        focus = self._escalation.focus if self._escalation and new.escalate else None
        self.schedule = Schedule(new, self._factory, focus, self.pacer.pace)
        self.pending = False
        changed = {
            key: value for key, value in new.as_json().items() if key in LIVE and getattr(old, key) != getattr(new, key)
        }
        return changed | (
            {"monitor_settings": monitor_settings}
            if "monitors" in changed and (monitor_settings := new.monitor_settings())
            else {}
        )

    def _prefixes_near(self, name: str | None) -> list[str]:
        """Return the name prefixes to record around a suspect: its parent module, or for a top-level module its
        neighbours.
        """
        modules = [module.fqn.name for source in self._sources() for module in source.model.modules()]
        owner = max(
            (module_name for module_name in modules if f"{name}.".startswith(f"{module_name}.")), key=len, default=None
        )
        if name is None or owner is None or owner == modules[0]:
            return [""]
        if block := owner.rpartition(".")[0]:
            return [f"{block}."]
        peers = [module for module in dict.fromkeys(modules) if "." not in module]
        return [f"{peer}." for peer in peers[max(peers.index(owner) - 2, 0) : peers.index(owner) + 3]]


def _acts_on_findings(settings: Settings) -> bool:
    """Return whether the training thread needs each step's findings before the next, or runs the user's own rules."""
    return bool(settings.escalate) or settings.has_own_rules or settings.on_finding is not None
