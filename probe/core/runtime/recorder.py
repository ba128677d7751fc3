"""Records one optimizer's steps: asks the schedule, runs the monitors, and keeps errors out of the training loop."""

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
_ROWS_OF_A_PARAMETER = 6  # an estimate, for each recorded step
_MOST_THREADS = 64
_GRADIENT_SCOPES = schema.GRAD, UNSTORED_GRAD
_recorders_in_step: dict["Recorder", None] = {}  # an ordered set, shared by all sessions of the process


class StepEvents(Protocol):
    """The part of a session that its recorders call."""

    active: bool
    passes: PassTracker
    records: RecordQueue
    row_opened: Callable[["Recorder"], None]

    def step_begins(self) -> bool:
        """Return whether the step that is beginning is to be followed."""

    def take_edits(self) -> None:
        """Apply an edit of the config file, if it can take effect in the step that is beginning."""

    def continues_training(self, checksum: Callable[[], int]) -> bool:
        """Return whether weights with this checksum were left by an optimizer that the program has dropped."""

    def seal(self) -> list[Transfer]:
        """Start copying all pending results from the devices to the host, and return the transfers."""

    def before_checkpoint(self) -> None:
        """Write the finished steps, because the program is about to save a checkpoint."""

    def step_ended(self, recorder: "Recorder", step: int) -> None:
        """Do the session's work between steps, such as applying new settings."""


class Recorder:
    """Records the steps of one optimizer.

    An adapter calls `begin`, `gradients` and then `end` or `abandon`. None raises, unless the probe is strict. The
    adapter runs its own code under `with recorder:`, which gives that code the same protection. Code that runs in every
    step may instead catch the exception and pass it to `failed`.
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
        self.is_dropped = False  # whether its session has stopped following this optimizer
        self.clock: DeviceClock | None = None  # set if the optimizer trains on a device
        self.is_audited = False  # whether the step under way or to come is audited
        self.is_judged_before_update = False  # whether `bad_step` judges each step before its update, recorded or not
        self.overlapped = False  # whether another thread has stepped the same parameters during this step
        self.record: StepRecord | None = None  # the record of the step under way, if that step is recorded
        # `last_gradient` is when a backward pass last made a gradient, before any all-reduce.
        self.last_gradient = self._last_end = time.perf_counter()
        self.descriptions, self._logger = TensorDescriptions(), ValueLogger(backlog, policy)
        self.pass_threads: tuple[int, ...] = ()  # the threads in which the latest backward passes ran
        self._resumed = False  # whether the first update is yet to come, and follows those of an earlier optimizer
        self._scheduled = False  # whether the step under way is one to record
        # the schedule's `basis` at the last recorded step
        self._basis: object = None
        self._failure_reason: str | None = None
        self._stopwatch: Stopwatch | None = None  # set if the step under way or to come is timed
        self._make_plan(ParameterList([], []))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        """Suppress an exception from the block, other than an interrupt, and pass it to `failed`."""
        if error is None or not isinstance(error, Exception) or is_interrupt(error):
            return False
        self.failed(error)
        return True

    def failed(self, error: Exception) -> None:
        """Drop the record of the step under way after an error, and warn.

        This raises if the probe is strict, or if the error is meant for the training loop.
        """
        if error is self._policy.passing:
            raise error
        self.record, self._failure_reason = None, self._failure_reason or describe(error)
        if isinstance(error, RecordingError) and self._policy.strict:
            raise error
        step = "" if self.numbers.next is None else f" {self.numbers.next}"
        self._policy.report(type(error).__name__, NOT_RECORDED.format(step, describe(error)), error)

    @property
    def active(self) -> bool:
        """Whether the session is still recording."""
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
        """Whether gradients are read by any monitor that is on, or that a finding may switch on."""
        return any(type(monitor).reads_gradients for monitor in self._live.schedule.possible)

    @property
    def has_user_monitors(self) -> bool:
        """Whether a user-defined monitor is on, and the step under way or to come may be recorded."""
        return self._live.schedule.has_user_monitors and self.due

    @property
    def next_step(self) -> int | None:
        """The number of the step under way or to come. None until the first step has decided it."""
        return self.numbers.next

    @property
    def steps_ended(self) -> int:
        return self.numbers.ended

    def coming_step(self) -> int:
        """Return the number of the step under way or to come. Before the first, use the optimizer's own count."""
        return self.numbers.coming()

    def _make_plan(self, params: ParameterList) -> StepPlan:
        """Build and return a new step plan for these parameters. The recipes are kept if only the settings changed."""
        if not hasattr(self, "_plan") or self._plan.keys.params is not params:
            self._keys = RowKeys(params, self._sink.vocabulary, self.source.reader.kernels.exact)
            self._recipes = Recipes(params, self.source.reader)
        reporting, schedule = Reporting(self._log, self.omit), self._live.schedule
        self._plan = StepPlan(self.source, self._keys, self._recipes, schedule, reporting, self.monitor_failed)
        return self._plan

    def _current_plan(self) -> StepPlan:
        """Return the step plan, rebuilding it if the parameters or the settings have changed."""
        if self.record is not None:  # a step keeps the plan that it began with
            return self._plan
        params, plan = self.source.optimizer.recorded_parameters(), self._plan
        return plan if plan.keys.params is params and plan.schedule is self._live.schedule else self._make_plan(params)

    def begin(self, gradients_come_late: bool = False) -> None:
        """Begin a step: give it a number and, if it is due, start its record and run the monitors' `before_step`."""
        self.thread, self.in_step, self.record, self.overlapped = threading.get_ident(), True, None, False
        if self.is_dropped or not self._events.step_begins():
            return
        self._scheduled, numbers, stopwatch = self.due, self.numbers, self._stopwatch
        try:
            if self._backlog.entries:
                self._backlog.run()
            if self._live.may_change:
                self._events.take_edits()
            if _recorders_in_step:
                self._flag_concurrent_steps()
            _recorders_in_step[self] = None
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

    def _flag_concurrent_steps(self) -> None:
        """Set `overlapped` on this recorder and on any other whose thread is stepping the same parameters right now."""
        for other in list(_recorders_in_step):
            if (
                other.in_step
                and other.thread != self.thread
                and not _parameter_ids(self).isdisjoint(_parameter_ids(other))
            ):
                self.overlapped = other.overlapped = True

    def gradients(self, part: int = WHOLE, within: Flags | None = None, late: bool = False) -> None:
        """Have the due monitors read the gradients, if the step is recorded. See `StepPlan.gradients`."""
        if self.record is not None and self._plan.due.read_gradients:
            try:
                self._timed(self._plan.gradients, part, within, late)
            except own_faults() as error:
                self.failed(error)

    def _timed(self, work: Callable[..., T], *arguments: Any) -> T:
        """Return `work(*arguments)`, adding its time to the step's overhead if that is being measured."""
        if (stopwatch := self._stopwatch) is None:
            return work(*arguments)
        stopwatch.start()
        try:
            return work(*arguments)
        finally:
            stopwatch.stop()

    def without_gradients(self, reason: str) -> None:
        """Record a gap saying why this step's gradients cannot be read, if a due monitor wants them."""
        if self.record is not None and self._plan.due.read_gradients:
            self.omit("*", f"grad cannot be read: {reason}")

    def before_clip(
        self, parameters: Sequence[Any], gradients: Sequence[Any], named: ParameterList
    ) -> Unclipped | None:
        """Measure the gradients before they are clipped, if the step is judged, audited or recorded by `grad`.

        Return None otherwise, or if a gradient cannot be read.
        """
        if (
            not (self.is_judged_before_update or self.is_audited)
            and GradMonitor.kind not in self._live.schedule.due(self.numbers.next).kinds
        ):
            return None
        group = TensorGroup.present("unclipped", gradients)
        group.is_by_place = False
        reading = self._timed(self._recipes.read, group)
        return None if reading.recipe.unreadable else Unclipped(reading, parameters, named)

    def gradient_norm(self) -> tuple[float | None, int]:
        """Return the global norm of the optimizer's current gradients, and their count. This waits for the device."""
        record, keys = self.record, self._current_plan().keys
        full_reads = [] if record is None else [read for read in record.gradient_reads[-1:] if read.is_of_all]
        recipes_and_stats = [
            block[2:]
            for block in (record.stats if record and full_reads else ())
            if block[0] is full_reads[0] and block[1] in _GRADIENT_SCOPES
        ]
        if not recipes_and_stats:
            group = self.source.optimizer.gradients(keys.params)
            reading = self._recipes.read(group.where(keys.held[group.places]))
            recipes_and_stats = [(reading.recipe, reading.stats)]
        blocks = [now(stats)[:, keys.held[recipe.places]] for recipe, stats in recipes_and_stats]
        return global_norm(blocks), sum(block.shape[1] for block in blocks)

    def note_left_out(self) -> None:
        """Mark in the step's row that its update was skipped by `bad_step`."""
        if self.record is not None:
            self.record.columns["left_out"] = True

    def raise_into_loop(self, error: Exception) -> None:
        """Write all pending steps, and then raise `error` into the training loop, since it may end the program."""
        self._backlog.run(wait=True)
        self._events.records.catch_up()
        self._sink.flush()
        self._policy.passing = error
        raise error

    def read_learning_rates(self) -> None:
        """Add the learning rates to the step's record.

        A later call wins, since a wrapper or a closure may set them after the step began.
        """
        if self.record is not None:
            self.record.later += ((_rate_columns, self.source.optimizer.learning_rates()),)

    def pass_begins(self) -> None:
        """Count a backward pass that has reached this optimizer's parameters, and note its thread."""
        if self.pass_threads[-1:] != (thread := (threading.get_ident(),)):
            self.pass_threads = self.pass_threads[-_MOST_THREADS:] + thread
        self.passes_begun += 1

    def begun_elsewhere(self) -> bool:
        """Return whether work on the optimizer's first step is under way in another of the program's threads."""
        worker = self.thread or (None, *self.pass_threads)[-1]
        if self.numbers.ended or worker in (None, threading.get_ident()):
            return False
        # A device's backward pass runs in a thread of the framework's, which says nothing of who asked for it.
        return any(
            thread.ident == worker and not isinstance(thread, threading._DummyThread)
            for thread in threading.enumerate()
        )

    def abandon(self) -> None:
        """Discard the step under way, because it raised or turned out to be no step."""
        self.in_step, self.record = False, None
        self._events.records.owed.pop((self.source.label, self.numbers.next or 0), None)
        _recorders_in_step.pop(self, None)
        self._plan.release()
        self.numbers.abandon()

    def end(self, skipped: bool, describe_step: Describe) -> None:
        """End the step: complete and queue its record, or store a gap if that fails, and then deliver findings."""
        began, self.in_step = self.in_step, False
        _recorders_in_step.pop(self, None)
        if not began or not self._events.active or self.is_dropped:
            return
        number, ended, record = self.numbers.next or 0, time.perf_counter(), self.record
        self.numbers.is_ending = True
        transfers: Sequence[Transfer] | None = None  # set once the record is complete
        try:
            try:
                self.numbers.note_count(is_settled=not self.overlapped)
                if record is not None:
                    transfers = self._timed(self._complete_record, record, skipped, ended, describe_step)
            except BaseException as error:
                if is_interrupt(error) and self.active:  # the update is made, and may be the one that matters
                    self.numbers.note_count(is_settled=not self.overlapped)
                    transfers = None if record is None else self._complete_record(record, skipped, ended, describe_step)
                raise
        except own_faults() as error:
            self.failed(error)
        finally:
            if transfers is None and self._scheduled:
                self._events.records.give_up(self.source.label, number, self._failure_reason or "it was interrupted")
            self._queue_record_and_advance(None if transfers is None else record, transfers or (), skipped, ended)
        if self._findings.undelivered:
            self._findings.deliver()

    def _queue_record_and_advance(
        self, record: StepRecord | None, transfers: Sequence[Transfer], skipped: bool, ended: float
    ) -> None:
        """Queue the record of the step that has ended, advance the step number, and notify the session."""
        numbers, duration_s, self._last_end = self.numbers, ended - self._last_end, ended
        number, previous, self.last_row = numbers.next or 0, self.last_row, None if record is None else record.row
        numbers.end()
        self.record = self._failure_reason = None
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
                    self._backlog.add(partial(self._enqueue_arrived, record), transfers)
            if (record is None or record.weights_before is None) and not numbers.has_counter:
                self.unrecorded.mark(number, self.weights.lazy_mark())
            if numbers.late_checks:
                checks, numbers.late_checks = numbers.late_checks, []
                self._backlog.add(partial(numbers.check_late, checks), self._events.seal())
            self._report_overhead(record, duration_s)
        except own_faults() as error:
            self.failed(error)
        try:
            self._events.step_ended(self, (numbers.next or 1) - 1)
        except own_faults() as error:
            self.failed(error)

    def _report_overhead(self, record: StepRecord | None, duration_s: float) -> None:
        """Give the pacer the step's duration and overhead, and set up a stopwatch if the next step is timed."""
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
        """Report that `count` steps were made but could not be recorded, so that they become gaps."""
        self.numbers.miss(count, reason)

    def before_checkpoint(self) -> None:
        """Mark the step and weights that the program is about to checkpoint, and write the finished steps."""
        if self.numbers.ended and not self.in_step and self.active and not self.source.reader.capturing():
            with self:
                self.unrecorded.checkpoint(self.numbers.latest(), self.weights.lazy_mark())
                self._events.before_checkpoint()

    def finish(self) -> None:
        """Record as gaps any steps that were made unseen since the last seen one. Called as the probe stops."""
        if not self.in_step:
            self.numbers.catch_up_now()

    def close_row(self) -> None:
        """Mark the last step's row as taking no more logged values, once the pending ones have arrived."""
        if self.last_row is not None:
            self._backlog.add(self.last_row.close)

    def _complete_record(
        self, record: StepRecord, skipped: bool, ended: float, describe_step: Describe
    ) -> Sequence[Transfer]:
        """Fill in the step's timings and run the monitors' `after_step`. Return the transfers that the record waits
        for.
        """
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

    def _enqueue_arrived(self, record: StepRecord) -> None:
        """Add the last columns to a record whose results have reached the host, and queue it for decoding."""
        if record.device_seconds is not None:
            record.columns["device_s"] = record.device_seconds()
        if self._resumed:
            record.columns["resumed"], self._resumed = True, bool(record.settle()["skipped"])
        rows = _ROWS_OF_A_PARAMETER * self._keys.held.size if record.stats else 0
        self._events.records.put(record, rows, self._live.acts_on_findings or record.passes is not None)

    def _log(self, record: StepRecord, values: Mapping[str, Any]) -> None:
        """Add named values to the `logged` column of the record's row."""
        self._logger.put(record.row, self._logger.numbers(values, self.source.reader.kernels))

    def omit(self, name: str, reason: str) -> None:
        """Record a gap for a tensor that cannot be read in this step, and warn. The name `*` stands for all."""
        step = self.numbers.next or 0
        self._sink.note(Gap(self.source.label, step, step, reason, name))
        self._policy.report(reason.partition(": ")[2] or reason, f"{name}: {reason}. run.gaps() lists such tensors")

    def monitor_failed(self, kind: str, error: Exception) -> None:
        """Record a gap for a monitor that raised in this step, and warn."""
        step, (reason, message) = self.numbers.next or 0, monitor_fault(kind, error)
        self._sink.note(Gap(self.source.label, step, step, reason, "*"))
        self._policy.report((kind, type(error).__name__), message, error)


def _rate_columns(rates: list[float | None]) -> dict[str, Any]:
    """Return the columns `group_lrs` and `lr` for the parameter groups' learning rates."""
    return {"group_lrs": rates, "lr": rates[0] if rates else None}


def _parameter_ids(recorder: Recorder) -> set[int]:
    """Return the `id` of each parameter that the recorder's optimizer holds."""
    return {id(parameter) for group in recorder.source.optimizer.groups() for parameter in group}
