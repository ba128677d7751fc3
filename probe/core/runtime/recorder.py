"""Follows the steps of one optimizer: asks the schedule, runs the monitors, and keeps faults out of the loop."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any, Protocol

from trainprobe.core import schema
from trainprobe.core.arrays import Flags
from trainprobe.core.errors import RecordingError, describe
from trainprobe.core.interrupts import is_interrupt, own_faults
from trainprobe.core.lazy import Backlog, T, Transfer, now
from trainprobe.core.monitors.grad import GradMonitor, Unclipped
from trainprobe.core.monitors.step import Reporting
from trainprobe.core.parameters import ParameterList, TensorGroup
from trainprobe.core.passes.tracker import PassTracker
from trainprobe.core.plan.names import RowKeys
from trainprobe.core.plan.reading import Recipes
from trainprobe.core.plan.record import UNSTORED_GRAD, WHOLE, StepRecord
from trainprobe.core.runtime.descriptions import TensorDescriptions
from trainprobe.core.runtime.device_clock import DeviceClock
from trainprobe.core.runtime.failures import NOT_RECORDED, FailurePolicy, monitor_fault
from trainprobe.core.runtime.findings import LiveFindings
from trainprobe.core.runtime.live_settings import LiveSettings
from trainprobe.core.runtime.logged import ValueLogger
from trainprobe.core.runtime.memory import host_memory
from trainprobe.core.runtime.numbering import StepNumbers
from trainprobe.core.runtime.pace import NOTICED_STEP_S, Stopwatch
from trainprobe.core.runtime.records import RecordQueue
from trainprobe.core.runtime.step_plan import StepPlan
from trainprobe.core.runtime.unrecorded import UnrecordedSteps
from trainprobe.core.runtime.weights import WeightReads
from trainprobe.core.scalars import global_norm
from trainprobe.core.schema.batch import Gap
from trainprobe.core.schema.steps import OpenRow
from trainprobe.core.sink import Sink
from trainprobe.core.source import Source

Describe = Callable[[StepRecord], Mapping[str, Any]]  # adds what an adapter knows of a step, and returns values to log
_ROWS_OF_A_PARAMETER = 6  # about
_MOST_THREADS = 64
_OF_GRADIENTS = schema.GRAD, UNSTORED_GRAD
_stepping: dict["Recorder", None] = {}  # of the whole process


class StepEvents(Protocol):
    """What a recorder tells and asks its session."""

    active: bool
    passes: PassTracker
    records: RecordQueue
    row_opened: Callable[["Recorder"], None]

    def step_begins(self) -> bool: ...
    def take_edits(self) -> None: ...
    def continues_training(self, checksum: Callable[[], int]) -> bool: ...
    def seal(self) -> list[Transfer]: ...
    def before_checkpoint(self) -> None: ...
    def step_ended(self, recorder: "Recorder", step: int) -> None: ...


class Recorder:
    """An adapter calls `begin`, `gradients` and then `end` or `abandon`. None raises, unless the probe is strict.

    The adapter runs its own code under `with recorder:`, which gives that code the same protection. Code that runs in
    every step may instead catch the exception and pass it to `failed`.
    """

    _plan: StepPlan

    def __init__(
        self,
        source: Source,
        events: StepEvents,
        live: LiveSettings,
        sink: Sink,
        backlog: Backlog,
        policy: FailurePolicy,
        findings: LiveFindings,
    ) -> None:
        self.source, self._events, self._live, self._sink = source, events, live, sink
        self._backlog, self._policy, self._findings = backlog, policy, findings
        self.undo = ExitStack()
        self.numbers = StepNumbers(source, live, sink, policy)
        self.weights = WeightReads(source, self._current_plan)
        self.unrecorded = UnrecordedSteps(source, sink, backlog, events.records, events.seal)
        self.warn = policy.warn
        self.last_row: OpenRow | None = None  # None also if the last step is a gap, or is not to be stored
        self.thread: int | None = None
        self.in_step, self.passes_begun = False, 0
        self.is_dropped = False  # by its session
        self.clock: DeviceClock | None = None  # if it trains on a device
        self.is_audited = False  # whether the step under way or to come is
        self.is_guarded = False  # whether each step is judged before its update, recorded or not
        self.overlapped = False  # whether another thread has stepped the same parameters during this step
        self.record: StepRecord | None = None  # of the step under way, if that is recorded
        self.last_gradient = self._last_end = time.perf_counter()  # when a backward pass last made one, not yet reduced
        self.descriptions, self._logger = TensorDescriptions(), ValueLogger(backlog, policy)
        self.pass_threads: tuple[int, ...] = ()  # in which its latest backward passes have run
        self._resumed = False  # whether the first update is yet to come, and follows those of an earlier optimizer
        self._scheduled = False  # whether the step under way is one to record
        self._basis: object = None
        self._fault: str | None = None
        self._stopwatch: Stopwatch | None = None  # if the step under way or to come is timed
        self._plan_for(ParameterList([], []))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None or not isinstance(error, Exception) or is_interrupt(error):
            return False
        self.failed(error)
        return True

    def failed(self, error: Exception) -> None:
        """Give up the step under way. This raises if the probe is strict, or if the error is meant for the loop."""
        if error is self._policy.passing:
            raise error
        self.record, self._fault = None, self._fault or describe(error)
        if isinstance(error, RecordingError) and self._policy.strict:
            raise error
        step = "" if self.numbers.next is None else f" {self.numbers.next}"
        self._policy.report(type(error).__name__, NOT_RECORDED.format(step, describe(error)), error)

    @property
    def active(self) -> bool:
        return self._events.active

    @property
    def due(self) -> bool:
        """Whether the step under way, or else the next, may be one that is recorded."""
        schedule, number = self._live.schedule, self.numbers.next
        return self._events.active and (schedule.records_all or number is None or schedule.records(number))

    @property
    def keeps_values(self) -> bool:
        """Whether values that are logged for the step under way, or else the next, may be stored."""
        return self.due or (self._events.active and self._live.schedule.covers(self.numbers.next or 0))

    @property
    def may_read_gradients(self) -> bool:
        """Whether any monitor that is on, or that a finding may switch on, does."""
        return any(type(monitor).reads_gradients for monitor in self._live.schedule.possible)

    @property
    def has_users_monitors(self) -> bool:
        return self._live.schedule.has_users and self.due

    @property
    def next_step(self) -> int | None:
        """The number of the step under way or to come. None until the first step has settled it."""
        return self.numbers.next

    @property
    def steps_ended(self) -> int:
        return self.numbers.ended

    def coming_step(self) -> int:
        return self.numbers.coming()

    def _plan_for(self, params: ParameterList) -> StepPlan:
        """Make the plan anew. Recipes outlast a change of settings."""
        if not hasattr(self, "_plan") or self._plan.keys.params is not params:
            self._keys = RowKeys(params, self._sink.vocabulary, self.source.reader.kernels.exact)
            self._recipes = Recipes(params, self.source.reader)
        reporting, schedule = Reporting(self._log, self.omit), self._live.schedule
        self._plan = StepPlan(self.source, self._keys, self._recipes, schedule, reporting, self.monitor_failed)
        return self._plan

    def _current_plan(self) -> StepPlan:
        if self.record is not None:  # a step keeps the plan that it began with
            return self._plan
        params, plan = self.source.optimizer.recorded_parameters(), self._plan
        return plan if plan.keys.params is params and plan.schedule is self._live.schedule else self._plan_for(params)

    def begin(self, gradients_come_late: bool = False) -> None:
        self.thread, self.in_step, self.record, self.overlapped = threading.get_ident(), True, None, False
        if self.is_dropped or not self._events.step_begins():
            return
        self._scheduled, numbers, stopwatch = self.due, self.numbers, self._stopwatch
        try:
            if self._backlog.entries:
                self._backlog.run()
            if self._live.is_restless:
                self._events.take_edits()
            if _stepping:
                self._notice_overlap()
            _stepping[self] = None
            if numbers.begin(self.weights):
                self.close_row()
                self.last_row = None
            number, schedule = numbers.next or 0, self._live.schedule
            self._scheduled = schedule.records_all or schedule.records(number)
            if not numbers.ended:
                self._resumed = self._scheduled and (
                    number > 1 or self._events.continues_training(self.weights.checksum)
                )
            if self._scheduled:
                self._events.records.owed[self.source.label, number] = None
                if stopwatch is not None:
                    stopwatch.start()
                plan, due = self._current_plan(), schedule.due(number)
                self.record = StepRecord(plan.keys, self.source.label, number)
                self.record.columns["monitors"] = due.kinds
                self.read_learning_rates()
                plan.begin(self.record, due, gradients_come_late)
                if stopwatch is not None:
                    stopwatch.stop()
        except own_faults() as error:
            self.failed(error)

    def _notice_overlap(self) -> None:
        for other in list(_stepping):
            if other.in_step and other.thread != self.thread and not _held(self).isdisjoint(_held(other)):
                self.overlapped = other.overlapped = True

    def gradients(self, part: int = WHOLE, within: Flags | None = None, late: bool = False) -> None:
        if self.record is not None and self._plan.due.read_gradients:
            try:
                self._timed(self._plan.gradients, part, within, late)
            except own_faults() as error:
                self.failed(error)

    def _timed(self, work: Callable[..., T], *arguments: Any) -> T:
        if (stopwatch := self._stopwatch) is None:
            return work(*arguments)
        stopwatch.start()
        try:
            return work(*arguments)
        finally:
            stopwatch.stop()

    def without_gradients(self, reason: str) -> None:
        if self.record is not None and self._plan.due.read_gradients:
            self.omit("*", f"grad cannot be read: {reason}")

    def before_clip(
        self, parameters: Sequence[Any], gradients: Sequence[Any], named: ParameterList
    ) -> Unclipped | None:
        """Read the gradients of those parameters as they are now, if their step is judged, or `grad` records it."""
        if (
            not (self.is_guarded or self.is_audited)
            and GradMonitor.kind not in self._live.schedule.due(self.numbers.next).kinds
        ):
            return None
        group = TensorGroup.present("unclipped", gradients)
        group.is_by_place = False
        reading = self._timed(self._recipes.read, group)
        return None if reading.recipe.unreadable else Unclipped(reading, parameters, named)

    def gradient_norm(self) -> tuple[float | None, int]:
        """Return the norm of all gradients that the optimizer takes now, and their count. This waits for the device."""
        record, keys = self.record, self._current_plan().keys
        whole = [] if record is None else [read for read in record.gradient_reads[-1:] if read.is_of_all]
        found = [
            block[2:]
            for block in (record.stats if record and whole else ())
            if block[0] is whole[0] and block[1] in _OF_GRADIENTS
        ]
        if not found:
            group = self.source.optimizer.gradients(keys.params)
            reading = self._recipes.read(group.where(keys.held[group.places]))
            found = [(reading.recipe, reading.stats)]
        blocks = [now(stats)[:, keys.held[recipe.places]] for recipe, stats in found]
        return global_norm(blocks), sum(block.shape[1] for block in blocks)

    def note_left_out(self) -> None:
        if self.record is not None:
            self.record.columns["left_out"] = True

    def raise_into_loop(self, error: Exception) -> None:
        """It may well end the program, so the step is written first."""
        self._backlog.run(wait=True)
        self._events.records.catch_up()
        self._sink.flush()
        self._policy.passing = error
        raise error

    def read_learning_rates(self) -> None:
        """Note the rates. A later call wins, since a wrapper or a closure may set them after the step began."""
        if self.record is not None:
            self.record.later += ((_rate_columns, self.source.optimizer.learning_rates()),)

    def pass_begins(self) -> None:
        if self.pass_threads[-1:] != (thread := (threading.get_ident(),)):
            self.pass_threads = self.pass_threads[-_MOST_THREADS:] + thread
        self.passes_begun += 1

    def begun_elsewhere(self) -> bool:
        """Whether work on the first step is under way in another of the program's threads."""
        worker = self.thread or (None, *self.pass_threads)[-1]
        if self.numbers.ended or worker in (None, threading.get_ident()):
            return False
        # A device's backward pass runs in a thread of the framework's, which says nothing of who asked for it.
        return any(one.ident == worker and not isinstance(one, threading._DummyThread) for one in threading.enumerate())

    def abandon(self) -> None:
        """What began was no step after all, or it raised."""
        self.in_step, self.record = False, None
        self._events.records.owed.pop((self.source.label, self.numbers.next or 0), None)
        _stepping.pop(self, None)
        self._plan.release()
        self.numbers.abandon()

    def end(self, skipped: bool, describe_step: Describe) -> None:
        began, self.in_step = self.in_step, False
        _stepping.pop(self, None)
        if not began or not self._events.active or self.is_dropped:
            return
        number, ended, record = self.numbers.next or 0, time.perf_counter(), self.record
        self.numbers.is_ending = True
        transfers: Sequence[Transfer] | None = None  # once all has been read
        try:
            try:
                self.numbers.note_count(is_settled=not self.overlapped)
                if record is not None:
                    transfers = self._timed(self._capture, record, skipped, ended, describe_step)
            except BaseException as error:
                if is_interrupt(error) and self.active:  # the update is made, and may be the one that matters
                    self.numbers.note_count(is_settled=not self.overlapped)
                    transfers = None if record is None else self._capture(record, skipped, ended, describe_step)
                raise
        except own_faults() as error:
            self.failed(error)
        finally:
            if transfers is None and self._scheduled:
                self._events.records.give_up(self.source.label, number, self._fault or "it was interrupted")
            self._hand_over(None if transfers is None else record, transfers or (), skipped, ended)
        if self._findings.undelivered:
            self._findings.deliver()

    def _hand_over(self, record: StepRecord | None, transfers: Sequence[Transfer], skipped: bool, ended: float) -> None:
        """Queue the record of the step that has ended, and get ready for the next."""
        numbers, duration_s, self._last_end = self.numbers, ended - self._last_end, ended
        number, previous, self.last_row = numbers.next or 0, self.last_row, None if record is None else record.row
        numbers.end()
        self.record = self._fault = None
        self._plan.release()
        try:
            if not self._scheduled and self._live.schedule.covers(number):
                self.last_row = self.unrecorded.row(self._keys, number, skipped, duration_s)
            try:
                self._events.row_opened(self)
            finally:
                if previous is not None:
                    self._backlog.add(previous.close)
                if record is not None:
                    self._backlog.add(partial(self._publish, record), transfers)
            if (record is None or record.weights_before is None) and not numbers.has_counter:
                self.unrecorded.mark(number, self.weights.lazy_mark())
            if numbers.late_checks:
                checks, numbers.late_checks = numbers.late_checks, []
                self._backlog.add(partial(numbers.check_late, checks), self._events.seal())
            self._keep_pace(record, duration_s)
        except own_faults() as error:
            self.failed(error)
        try:
            self._events.step_ended(self, (numbers.next or 1) - 1)
        except own_faults() as error:
            self.failed(error)

    def _keep_pace(self, record: StepRecord | None, duration_s: float) -> None:
        schedule, stopwatch, reader, log = (
            self._live.schedule,
            self._stopwatch,
            self.source.reader,
            self._events.passes.log,
        )
        if stopwatch is None and duration_s < NOTICED_STEP_S and not schedule.is_paced:
            return
        if stopwatch is not None and record is not None and self._plan.due.are_costly:
            stopwatch.host_s += log.seconds or 0.0
            stopwatch.rows = _ROWS_OF_A_PARAMETER * len(self._keys.held) if record.stats else 0
        else:
            stopwatch = None
        is_compiling = reader.kernels.is_compiling
        spacing = None if schedule.is_paced else 0 if is_compiling else schedule.spacing
        conditions = schedule.settings, is_compiling
        is_timed = self._live.pacer.step_ended(self.source.label, duration_s, stopwatch, spacing, conditions)
        self._stopwatch, log.seconds = (Stopwatch(reader.timer()), 0.0) if is_timed else (None, None)

    def miss(self, count: int, reason: str) -> None:
        self.numbers.miss(count, reason)

    def before_checkpoint(self) -> None:
        if self.numbers.ended and not self.in_step and self.active and not self.source.reader.capturing():
            with self:
                self.unrecorded.checkpoint(self.numbers.latest(), self.weights.lazy_mark())
                self._events.before_checkpoint()

    def finish(self) -> None:
        """The probe stops, perhaps after steps that it has not seen."""
        if not self.in_step:
            self.numbers.catch_up_now()

    def close_row(self) -> None:
        if self.last_row is not None:
            self._backlog.add(self.last_row.close)

    def _capture(self, record: StepRecord, skipped: bool, ended: float, describe_step: Describe) -> Sequence[Transfer]:
        """Read all that the step has left, and return what its results have to wait for."""
        plan, schedule, passes = self._plan, self._live.schedule, self._events.passes
        if reconfigured := self._basis not in (None, schedule.basis):
            self.descriptions.forget()
        record.columns |= {
            "time": time.time(),
            "duration_s": ended - self._last_end,
            "compute_s": self.last_gradient - self._last_end if self.last_gradient > self._last_end else None,
            "skipped": skipped,
            "host_memory_bytes": host_memory(),
            "concurrent": self.overlapped,
            "reconfigured": reconfigured,
        }
        if self.clock is not None:
            record.device_seconds = self.clock.take()
        if values := describe_step(record):
            self._log(record, values)
        if passes.listeners and record.passes is None:
            record.passes = passes.take(self.source, [scheduled.monitor for scheduled in plan.due.monitors], self.omit)
        plan.end()
        seen = self.descriptions.seen
        if seen[:2] != (plan.keys, schedule) or record.fingerprint not in (None, seen[2]):
            self.descriptions.describe(record, self.source, plan.keys, schedule)
        self._basis = schedule.basis
        return self._events.seal()

    def _publish(self, record: StepRecord) -> None:
        if record.device_seconds is not None:
            record.columns["device_s"] = record.device_seconds()
        if self._resumed:
            record.columns["resumed"], self._resumed = True, bool(record.settle()["skipped"])
        rows = _ROWS_OF_A_PARAMETER * self._keys.held.size if record.stats else 0
        self._events.records.put(record, rows, self._live.acts_on_findings or record.passes is not None)

    def _log(self, record: StepRecord, values: Mapping[str, Any]) -> None:
        self._logger.put(record.row, self._logger.numbers(values, self.source.reader.kernels))

    def omit(self, name: str, reason: str) -> None:
        step = self.numbers.next or 0
        self._sink.note(Gap(self.source.label, step, step, reason, name))
        self._policy.report(reason.partition(": ")[2], f"{name}: {reason}. run.gaps() lists such tensors")

    def monitor_failed(self, kind: str, error: Exception) -> None:
        step, (reason, message) = self.numbers.next or 0, monitor_fault(kind, error)
        self._sink.note(Gap(self.source.label, step, step, reason, "*"))
        self._policy.report((kind, type(error).__name__), message, error)


def _rate_columns(rates: list[float | None]) -> dict[str, Any]:
    return {"group_lrs": rates, "lr": rates[0] if rates else None}


def _held(recorder: Recorder) -> set[int]:
    return {id(parameter) for group in recorder.source.optimizer.groups() for parameter in group}
