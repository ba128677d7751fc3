"""Follows the steps of one source: numbers them, asks the schedule, and keeps faults out of the loop."""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from trainprobe.core import process
from trainprobe.core.batch import Gap, StepBatch, StepRow, TensorRow
from trainprobe.core.errors import RecordingError, describe
from trainprobe.core.protocols import Source
from trainprobe.core.settings import Settings
from trainprobe.core.step import WHOLE, Flags, Plan, Step, global_norm, weights_checksum

if TYPE_CHECKING:
    from trainprobe.core.monitors import ParamMonitor
    from trainprobe.core.session import Session


class Recorder:
    """A source calls `begin`, `gradients` and then `end` or `abandon`. None raises, unless the probe is strict.

    The source runs its own code under `with recorder:`, which gives that code the same protection.
    """

    def __init__(self, session: "Session", source: Source) -> None:
        self.source = source
        self.undo = ExitStack()
        self.last_row: StepRow | None = None  # None also if the last step was not recorded
        self.thread: int | None = None
        self.in_step = False
        self.ended = 0
        self.overlapped = False  # whether another thread has stepped the same parameters during this step
        self._resumed = False  # whether the first update is yet to come, and follows those of an earlier optimizer
        self._missed: list[tuple[int, str]] = []
        self._session = session
        self._scheduled = False  # whether the step under way is one to record
        self._recorded_with: object = None
        self._next = session.settings.first_step
        self._plan: Plan | None = None
        self._step: Step | None = None
        self._fault: str | None = None
        self._fingerprint: object = None
        self._described: dict[tuple[int, str], TensorRow] = {}
        self._last_end = self._last_gradient = time.perf_counter()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or error is self._session.findings.raised:
            return False
        self._step = None
        self._fault = self._fault or describe(error)
        if isinstance(error, RecordingError) and self._settings.strict:
            return False
        step = "" if self._next is None else f" {self._next}"
        message = f"step{step} could not be recorded ({describe(error)}). Training goes on; run.gaps() lists such steps"
        self._session.complain(type(error).__name__, message, error)
        return True

    @property
    def _settings(self) -> Settings:
        return self._session.settings

    @property
    def next(self) -> int | None:
        """The number of the step under way or to come, which the first step settles."""
        return self._next

    def coming(self) -> int:
        """That number, or before the first step what the optimizer's counter makes of it."""
        return (self.source.counter() or 0) if self._next is None else self._next

    @property
    def due(self) -> bool:
        """Whether the step under way, or else the next, may be one that is recorded."""
        return self._session.active and (self._next is None or self._settings.records(self._next))

    @property
    def active(self) -> bool:
        return self._session.active

    @property
    def checksum_before(self) -> int | None:
        """Of the recorded parameters as the step under way began, if they were read."""
        return None if self._step is None else self._step.row.checksum_pre

    @property
    def reads_gradients(self) -> bool:
        return "grad" in self._settings.monitors or "histogram" in self._settings.monitors

    @property
    def recording(self) -> bool:
        return self._step is not None

    def begin(self, keep_momentum: bool = False) -> None:
        self.in_step, self._step, self.thread = True, None, threading.get_ident()
        if not self._session.check():
            return
        self._scheduled = self.due
        with self:
            self._session.control.step_begins()
            if self._next is None:
                self._next = self._first_number()
            if not self.ended:
                self._resumed = self._settings.records(self._next) and (self._next > 1 or self._takes_over())
            self._look_for_overlap()
            self._scheduled = self._settings.records(self._next)
            if self._scheduled:
                row = StepRow(self.source.label, self._next, monitors=self._settings.monitors)
                self._step = Step(self.source, self._current_plan(), row, self._omit)
                row.group_lrs = self.source.learning_rates()
                self._step.begin(keep_momentum)

    def gradients(self, part: int = WHOLE, within: Flags | None = None, late: bool = False) -> None:
        if self._step is not None:
            with self:
                self._step.gradients(part, within, late)

    def gradient_made(self) -> None:
        """A backward pass has come this far without yet waiting for other ranks to reduce it."""
        self._last_gradient = time.perf_counter()

    def read_learning_rates(self) -> None:
        """Again, since a wrapper or a closure may have set them after the step began."""
        if self._step is not None:
            self._step.row.group_lrs = self.source.learning_rates()

    def without_gradients(self, reason: str) -> None:
        if self._step is not None and self.reads_gradients:
            self._omit("*", f"grad cannot be read: {reason}")

    def norm_of(self, gradients: Sequence[Any]) -> float | None:
        """The global norm of some gradients as they are now, if the step that they are for is recorded."""
        if not self.due or "grad" not in self._settings.monitors:
            return None
        table, unreadable = self.source.table(gradients, 1.0)
        return None if unreadable else global_norm([self.source.meter.stats(table)])

    def abandon(self) -> None:
        """What began was no step after all, or it raised."""
        self.in_step, self._step = False, None
        if not self.ended:  # a checkpoint may yet be loaded
            self._next = self._settings.first_step

    def warn_of(self, message: str) -> None:
        self._session.complain(message, message)

    def miss(self, count: int, reason: str) -> None:
        """Steps have been made that could not be followed. They count once the step under way has ended."""
        self._missed.append((count, reason))
        self.warn_of(f"steps are not recorded: {reason}. run.gaps() lists them")

    def end(self, skipped: bool = False) -> None:
        began, self.in_step = self.in_step, False
        if not began or not self._session.active:
            return
        number, now, step, batch = self._next or 0, time.perf_counter(), self._step, None
        try:
            with self:
                if step is not None:
                    step.row.skipped, step.row.duration_s = skipped, now - self._last_end
                    try:
                        batch = self._write(step)
                    except (KeyboardInterrupt, SystemExit):  # the update is made, and may be the one that matters
                        batch = self._write(step)
                        raise
        finally:
            if batch is None and self._scheduled:
                self._session.sink.note(Gap(self.source.label, number, number, self._fault or "it was interrupted"))
            self.close_row()
            number += 1
            while self._missed:
                count, reason = self._missed.pop(0)
                if due := [step for step in range(number, number + count) if self._settings.records(step)]:
                    self._session.sink.note(Gap(self.source.label, due[0], due[-1], reason))
                number += count
            self._next, self._step, self._fault, self._last_end = number, None, None, now
            self.last_row = None if batch is None else batch.row
            self.ended += 1
            with self:
                self._session.step_ended(self, number - 1, batch)
        self._session.findings.deliver()

    def close_row(self) -> None:
        if self.last_row is not None:
            self.last_row.closed = True

    def _write(self, step: Step) -> StepBatch:
        step.row.time = time.time()
        step.row.compute_s = max(self._last_gradient - self._last_end, 0) or None
        step.row.host_memory_bytes = self._session.host_memory()
        step.row.values = self._session.logbook.numbers(self.source.note(step.row))
        step.row.concurrent, step.row.resumed = self.overlapped, self._resumed
        step.row.reconfigured = self._recorded_with not in (None, step.basis)
        if step.row.reconfigured:
            self._fingerprint, self._described = None, {}
        if step.passes is None:
            step.passes = self._session.trace.take(self.source)
            step.traffic = self._session.traffic.take(self._omit)
        batch = step.end([] if self._fingerprint == (step.fingerprint,) else self._changed_tensors(step))
        self._session.sink.write(batch)
        self._fingerprint, self._resumed = (step.fingerprint,), self._resumed and step.row.skipped
        self._recorded_with = step.basis
        self._described.update({(row.vpp_stage, row.name): row for row in batch.tensors})
        return batch

    def _takes_over(self) -> bool:
        """Whether the program has made this optimizer in place of one that it has dropped."""
        return bool(self._session.weights_left) and self.checksum() in self._session.weights_left

    def _look_for_overlap(self) -> None:
        self.overlapped = False
        for other in process.recorders():
            if other.in_step and other.thread != self.thread:
                ours, theirs = ({id(p) for group in one.source.groups() for p in group} for one in (self, other))
                if not ours.isdisjoint(theirs):
                    self.overlapped = other.overlapped = True

    def _first_number(self) -> int:
        counter = self.source.counter()
        resumed = self._session.sink.resumed_step(self.source.label, counter, self.checksum)
        return (counter or 0) if resumed is None else resumed

    def checksum(self) -> int:
        """Of the recorded parameters as they are now."""
        plan = self._current_plan()
        weights = cast("ParamMonitor", self.source.monitors["param"]).parameters(self.source, plan.roster)
        places = np.flatnonzero(plan.selected[: len(weights)])
        table, unreadable = self.source.table([weights[place] for place in places.tolist()], 1.0)
        table = plan.roster.placed(self.source.meter, table, np.delete(places, list(unreadable)))
        return weights_checksum(self.source.meter.stats(table))

    def _current_plan(self) -> Plan:
        roster = self.source.roster()
        if self._plan is None or self._plan.roster is not roster or self._plan.settings is not self._settings:
            self._plan = Plan(roster, self._settings, self._session.sink.vocabulary)
            self._fingerprint = None
        return self._plan

    def _changed_tensors(self, step: Step) -> list[TensorRow]:
        changed = []
        roster = step.plan.roster
        for tensor, slot, selected in zip(roster.parameters, roster.slots, step.plan.selected, strict=False):
            if selected:
                keys = (self.source.label, step.row.step, slot.vpp_stage, slot.name, slot.group, slot.aliases)
                row = TensorRow(*keys, **vars(self.source.layout(tensor)))
                if self._described.get((slot.vpp_stage, slot.name)) != row:
                    changed.append(row)
        return changed

    def _omit(self, name: str, reason: str) -> None:
        step = self._next or 0
        self._session.sink.note(Gap(self.source.label, step, step, reason, name))
        self._session.complain(reason.partition(": ")[2], f"{name}: {reason}. run.gaps() lists such tensors")
