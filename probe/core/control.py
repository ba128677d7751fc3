"""Settings that change while a run is live: by `configure`, by an edit of the config file, or by escalation."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from trainprobe.core import schema
from trainprobe.core.batch import Finding
from trainprobe.core.config_watch import ConfigWatch
from trainprobe.core.errors import SettingsError, warn
from trainprobe.core.filters import check_filters
from trainprobe.core.settings import LIVE, PASS_MONITORS, Settings

if TYPE_CHECKING:
    from trainprobe.core.session import Session


@dataclass(frozen=True)
class _Escalation:
    optimizer: str
    last_step: int
    focus: tuple[str, ...]


class Control:
    """A change is made between two steps, so that no step is recorded in two ways."""

    def __init__(self, session: "Session", settings: Settings) -> None:
        self._session = session
        self._wanted = self._recorded = settings
        self._escalation: _Escalation | None = None
        self._pending = False
        self._file = None if settings.origin is None else ConfigWatch(settings.origin)
        self._lock = threading.RLock()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def configure(self, keywords: Mapping[str, Any]) -> None:
        with self._lock:
            self._want(self._wanted.changed(keywords))
            recorders = self._session.recorders
            if not self._session.trace.begun and not any(r.in_step or r.source.busy() for r in recorders):
                self._apply()

    def step_begins(self) -> None:
        """The passes of this step are over, so it takes only an edit that leaves them and the schedule alone."""
        if self._file is not None:
            with self._lock:
                was_pending, now = self._pending, self._session.settings
                if self._read_file() and not was_pending:
                    schedules = {(one.start, one.stop, one.every) for one in (now, self._wanted)}
                    if len(schedules) == 1 and {*PASS_MONITORS, "collective"}.isdisjoint(
                        now.monitors + self._wanted.monitors
                    ):
                        self._apply()

    def step_ended(self, optimizer: str, step: int, findings: Sequence[Finding]) -> None:
        with self._lock:
            self._read_file()
            current, plan = self._escalation, self._wanted.escalate
            if current is not None and (not plan or (current.optimizer == optimizer and step >= current.last_step)):
                self._escalation, self._pending = None, True
            for finding in findings if plan else ():
                if finding.severity != "info":
                    focus = (*(self._escalation.focus if self._escalation else ()), *self._around(finding))
                    self._escalation, self._pending = _Escalation(optimizer, step + plan["steps"], focus), True
            if self._pending:
                self._apply()
            else:
                self._session.arm()

    def _read_file(self) -> bool:
        try:
            edits = {} if self._file is None else self._file.edits()
            if edits:
                self._want(self._wanted.changed(edits))
        except SettingsError as error:
            warn(f"the edited config is not used, and the settings stay as they were: {error}")
            return False
        if self._file is not None:
            self._file.accept()
        return bool(edits)

    def _want(self, settings: Settings) -> None:
        sources = [recorder.source for recorder in self._session.recorders]
        check_filters(settings, sources)
        for source in sources:
            source.meter.prepare(settings.possible_monitors)
        self._wanted, self._pending = settings, True

    def _apply(self) -> None:
        session, wanted = self._session, self._wanted
        if changed := {key: value for key, value in wanted.as_json().items() if key in LIVE and self._differs(key)}:
            session.sink.changed({recorder.source.label: recorder.next for recorder in session.recorders}, changed)
        self._recorded, self._pending = wanted, False
        if self._escalation is not None and wanted.escalate:
            added = tuple(kind for kind in wanted.escalate["monitors"] if kind not in wanted.monitors)
            focus = dict.fromkeys(added, self._escalation.focus)
            wanted = replace(wanted, monitors=wanted.monitors + added, every=1, focus=focus)
        session.settings = wanted
        session.arm()

    def _differs(self, key: str) -> bool:
        return bool(getattr(self._wanted, key) != getattr(self._recorded, key))

    def _around(self, finding: Finding) -> list[str]:
        """Prefixes of the names near a suspect: its block, or its neighbours where the block is the whole model."""
        name = finding.name
        if finding.rule in ("nonfinite", "loss_scale_collapse") and finding.scope == schema.GRAD:
            return [""]  # a NaN anywhere in the forward pass spoils the last layer's gradient
        modules = [slot.name for r in self._session.recorders for slot in r.source.modules()]
        owner = max((m for m in modules if f"{name}.".startswith(f"{m}.")), key=len, default=None)
        if owner is None or owner == modules[0]:
            return [""]
        if block := owner.rpartition(".")[0]:
            return [f"{block}."]
        peers = [module for module in dict.fromkeys(modules) if "." not in module]
        return [f"{peer}." for peer in peers[max(peers.index(owner) - 2, 0) : peers.index(owner) + 3]]
