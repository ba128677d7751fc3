"""A session is one recording: it follows a set of optimizers from when they are attached until it stops."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from trainprobe.core import interrupts, schema
from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import RecordingError
from trainprobe.core.lazy import Backlog, Transfer, now
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.passes.tracker import PassTracker
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime import process
from trainprobe.core.runtime.between import BetweenSteps
from trainprobe.core.runtime.continuous import ContinuousMonitors
from trainprobe.core.runtime.device_clock import DeviceClock
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.runtime.findings import LiveFindings, RuleChecker
from trainprobe.core.runtime.hooks import StepHooks, in_this_thread
from trainprobe.core.runtime.live_settings import LiveSettings
from trainprobe.core.runtime.log_router import LogRouter
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.runtime.records import RecordQueue
from trainprobe.core.runtime.schedule import MonitorClasses
from trainprobe.core.schema.steps import OpenRow
from trainprobe.core.secrets import safe_settings
from trainprobe.core.sink import Sink
from trainprobe.core.source import Source

# Checkpoints that are fewer than this many steps apart may spend only this share of the run's time on flushes.
_CHECKPOINT_FLUSH_STEPS, _CHECKPOINT_FLUSH_SHARE = 10, 0.05
_DEVICE_DETECTION_STEPS = 2


class Extension(Protocol):
    """A feature from a higher layer, such as replaying steps, that is plugged into a session."""

    def join(self, hooks: StepHooks) -> None:
        """Start working on an optimizer that was added to the session."""

    def step_ended(self, recorder: Recorder, step: int, is_skipped: bool) -> None: ...
    def close(self) -> None: ...


class EndListener(Protocol):
    """An object that is told when a session ends."""

    def stopping(self) -> None:
        """Handle the session's stop, or the loss of its last optimizer."""

    def terminated(self) -> None:
        """Handle SIGTERM. This may be called from any thread."""


class Session:
    """One recording. It owns a recorder for each optimizer, and the settings, queues and sink that they share."""

    def __init__(
        self,
        settings: Settings,
        classes: MonitorClasses,
        sink: Sink,
        policy: FailurePolicy,
        checker: RuleChecker | None = None,
        stays_open: bool = False,
        extend: "Callable[[Session, MonitorContext], Extension] | None" = None,
    ) -> None:
        """Set up a session. Unless it `stays_open`, it ends when the program has dropped all its optimizers."""
        self.followed: list[StepHooks] = []  # replaced, never changed: other threads may be reading it
        self.active = False
        self.end_listener: EndListener | None = None
        self._sink, self._policy, self._stays_open = sink, policy, stays_open
        self._next_checkpoint_flush = 0, 0.0  # the count of steps, and the time, from which the next flush is due
        self._orphaned = False  # whether it has ended because the program dropped its optimizers
        self._pid, self._lock, self._backlog = os.getpid(), threading.RLock(), Backlog()
        self._last_rows: deque[OpenRow] = deque(maxlen=64)  # the last rows of the optimizers that were dropped
        self._live = LiveSettings(settings, classes, self.sources)
        self._router = LogRouter(lambda: self.followed, self._backlog, policy)
        self.row_opened: Callable[[Recorder], None] = self._router.step_ended
        self._findings = LiveFindings(checker, sink, policy, settings.on_finding)
        self.records = RecordQueue(sink, self._findings, policy, self._describe_again)
        self.passes = PassTracker(sink.vocabulary)
        self._between = BetweenSteps(self._backlog, self.records)
        context = MonitorContext(self.sources, self._coming_step, sink, self.passes, self._between)
        self.batch_note = context.batch_note
        self._continuous = ContinuousMonitors(context)
        self._between.monitors = self._continuous.installed
        self._extension = None if extend is None else extend(self, context)

    def sources(self) -> list[Source]:
        """Return the `Source` of each optimizer that the session follows."""
        return [hooks.source for hooks in self.followed]

    def start(self, followed: Sequence[StepHooks]) -> None:
        """Start recording these optimizers, and register the exit hooks. Undo everything if that fails."""
        self.active = True
        try:
            for hooks in followed:
                self.add(hooks)
            process.register(self)
        except BaseException:
            self._uninstall_all()
            self._sink.close()
            raise

    def add(self, hooks: StepHooks) -> None:
        """Start following an optimizer: create its recorder and install its hooks."""
        hooks.recorder = recorder = Recorder(
            hooks.source, self, self._live, self._sink, self._backlog, self._policy, self._findings
        )
        with self._lock:
            self._set_followed([*self.followed, hooks])
            recorder.undo.callback(hooks.source.reader.kernels.close)
            hooks.install(recorder, lambda: self.remove(hooks))
            recorder.numbers.note_count()
            if self._extension is not None:
                self._extension.join(hooks)
            self._arm_continuous_monitors()

    def _set_followed(self, followed: list[StepHooks]) -> None:
        """Replace the list of followed optimizers, and have the continuous monitors armed again."""
        self.followed, self._between.recorders = followed, [hooks.recorder for hooks in followed]
        self._continuous.is_settled = False

    def _describe_again(self, optimizer: str) -> None:
        """Have an optimizer's next recorded step write all its `tensors` and `modules` rows again."""
        for recorder in self._between.recorders:
            if recorder.source.label == optimizer:
                recorder.descriptions.forget()

    def remove(self, hooks: StepHooks, keeps_rows: bool = True) -> None:
        """Stop following an optimizer. If it was the last, end the session unless that stays open.

        The garbage collector may call this in any thread, so it waits for no other thread.
        """
        recorder = hooks.recorder
        if self._stays_open:
            recorder.close_row()
        with recorder:
            self._between.store([recorder] * keeps_rows, is_last=True)
        self._set_followed([other for other in self.followed if other is not hooks])
        recorder.is_dropped = True
        recorder.undo.close()
        if recorder.last_row is not None and recorder.steps_ended > 1:
            self._last_rows.append(recorder.last_row)
        if not self.followed:
            self._store_nonfinite_passes(recorder)
            self._close_monitors_and_extension()
        if not self.followed and not self._stays_open and self.active:
            self._live.close()
            if self.end_listener is not None:
                self.end_listener.stopping()
            self.active, self._orphaned = False, True
            with recorder:
                self._router.settle()
                self._router.forget()
                self.records.catch_up()
            self.records.when_stored(self._findings.finish)
            self.records.when_stored(partial(self._sink.close, wait=False))

    def stop(self) -> None:
        """End the recording: remove all hooks in reverse order, and wait for the rows to be written."""
        if self._forked:
            return
        if self.end_listener is not None:
            self.end_listener.stopping()
        failure: RecordingError | None = None
        with self._lock:
            recorders = [hooks.recorder for hooks in self.followed]
            unseen = [hooks for hooks in self.followed if not hooks.recorder.steps_ended]
            try:
                for hooks in self.followed:
                    with hooks.recorder:
                        hooks.close_failed_step()
                for recorder in recorders[:1]:
                    with recorder:
                        self._backlog.run(wait=True)
                        self._router.settle()
                    self._store_nonfinite_passes(recorder)
                    with recorder:
                        self._between.store(recorders, is_last=True)
                for recorder in recorders:
                    with recorder:
                        recorder.finish()
            except RecordingError as error:
                failure = error
            self._uninstall_all()
        try:
            self.records.close()
            self._findings.finish()
            self._router.close()
            for label, advice in ((hooks.source.label, hooks.why_unseen()) for hooks in unseen):
                if advice:
                    self._policy.report(("unseen", label), f"no step of optimizer {label!r} was seen: {advice}")
        finally:
            self._sink.close()
            process.unregister(self)
        self._findings.deliver()
        interrupts.raise_swallowed()
        if failure is not None:
            raise failure
        if self._policy.strict and (message := self._sink.take_failure()):
            raise RecordingError(message)

    def _store_nonfinite_passes(self, recorder: Recorder) -> None:
        """Store the statistics of passes that no step followed, if they hold a NaN or end in an Inf.

        A loop that meets a NaN often stops before the update, and its last passes are the ones that matter.
        """
        with self.passes.log:
            rows, details = now(self.passes.take(None, None, lambda *_: None))
            if len(rows) and (rows.stats[schema.NANS].any() or rows.stats[schema.INFS, -1]):
                record = StepRecord(None, recorder.source.label, recorder.next_step or 0)
                record.passes, record.is_last = (rows, details), True
                self.records.put(record, 0, is_urgent=True)

    def _uninstall_all(self) -> None:
        """Deactivate the session, and remove the config watch, the monitors and every optimizer's hooks."""
        self.active = False
        followed = self.followed
        self._set_followed([])
        with ExitStack() as undo:
            for hooks in followed:
                undo.push(hooks.recorder.undo)
            undo.callback(self._close_monitors_and_extension)
            undo.callback(self._live.close)

    def _close_monitors_and_extension(self) -> None:
        self._continuous.close()
        if self._extension is not None:
            self._extension.close()

    # Called by the probe.

    def log(self, values: Any, named: Mapping[str, Any]) -> None:
        """Log the values that `probe.log` was given as a mapping and as keywords. Warn if they cannot be stored."""
        if values is not None and not isinstance(values, Mapping):
            given = type(values).__name__
            self._policy.report("log", f"log() takes keywords or a dict, as in log(loss=loss), not a {given}")
            values = None
        if self.active:
            self._router.log({**(values or {}), **named})
            if interrupts.raised:
                interrupts.raise_swallowed()
        elif self._orphaned:
            self._policy.report(
                "orphaned", "recording ended when the program dropped its optimizer: attach the new one"
            )

    def configure(self, keywords: Mapping[str, Any]) -> None:
        """Change settings during the run: at once if no work on a step has begun, and otherwise after that step."""
        with self._live.lock:
            self._live.request(keywords)
            if not self.passes.log.begun and not any(hooks.recorder.in_step or hooks.busy() for hooks in self.followed):
                self._apply_settings()

    @contextlib.contextmanager
    def by_hand(self) -> Iterator[None]:
        """Treat the `with` block as one step of the optimizers that are seen to update within it, or else of all."""
        candidates = in_this_thread(self.followed) or self.followed
        counted: list[StepHooks] = []

        def close(hooks: StepHooks) -> None:
            with hooks.recorder:
                hooks.close_by_hand(hooks in counted)

        with ExitStack() as closing:  # each is closed even if `on_finding` raises from another
            for hooks in reversed(candidates):
                with hooks.recorder:
                    hooks.open_by_hand()
                    closing.callback(close, hooks)
            try:
                yield
                counted += candidates
            finally:
                counted[:] = [hooks for hooks in candidates if hooks.updated] or counted

    def flush(self) -> None:
        """Wait for the device, and then decode, check and write all finished steps."""
        self._backlog.run(wait=True)
        self.records.catch_up()
        self._sink.flush()

    # Called by a trainer's callback.

    @property
    def steps_ended(self) -> int:
        """The number of steps that have ended, summed over the optimizers."""
        return sum(hooks.recorder.steps_ended for hooks in self.followed)

    def report(self, trainer_step: int | None, values: Mapping[str, Any]) -> None:
        """Add a trainer's step number and values to the rows of the steps that have ended since its last report."""
        self._router.report(trainer_step, values)

    def describe_trainer(self, settings: Mapping[str, Any]) -> None:
        """Store a trainer's settings, without secrets, in the description of the run's environment."""
        with contextlib.suppress(Exception):  # the settings are only informative, and may be any objects
            self._sink.describe({"trainer": safe_settings(settings)})

    def supply(self, values_of: Callable[[str], Mapping[str, Any]]) -> None:
        """Register a function whose values are logged at the end of each step. It is given the optimizer's label."""
        self._router.supplier = values_of

    def undo_at_stop(self, undo: Callable[[], None]) -> None:
        """Run `undo` when the first optimizer stops being followed, or at once if there is none."""
        if self.followed:
            self.followed[0].recorder.undo.callback(undo)
        else:
            undo()

    # Called when the process ends.

    @property
    def writing(self) -> bool:
        """Whether the sink may hold unwritten rows."""
        return self._sink.writing

    def terminated(self, from_training_thread: bool) -> None:
        """Handle SIGTERM: tell the end listener, and write the steps that are finished."""
        if self.end_listener is not None and self.active:
            with contextlib.suppress(Exception):
                self.end_listener.terminated()
        self.flush_arrived(from_training_thread)

    def flush_arrived(self, asks_the_device: bool, is_ending: bool = True) -> None:
        """Write the steps whose results are on the host, without waiting for a device, which may hang in a later step.

        With `asks_the_device`, first check which further transfers have finished.
        """
        if asks_the_device:
            with contextlib.suppress(Exception):
                self._backlog.run(blocking=False)
        self._sink.flush(is_ending)

    # Called by the recorders.

    def step_begins(self) -> bool:
        """Return whether the step that is beginning is to be followed. If strict, raise any failure to write."""
        if not self.active:
            if self._forked and not self._stays_open:
                self._policy.report("fork", "steps in a forked process are not recorded: call attach() in that process")
            return False
        if self._policy.strict and (failure := self._sink.take_failure()):
            raise RecordingError(failure)
        return True

    def take_edits(self) -> None:
        """Apply an edit of the config file, if it can take effect in the step that is beginning."""
        with self._live.lock:
            if self._live.has_edit_for_this_step():
                self._apply_settings()

    def continues_training(self, checksum: Callable[[], int]) -> bool:
        """Return whether weights with this checksum were left by an optimizer that the program has dropped."""
        if not self._last_rows:
            return False
        self.records.catch_up()
        return checksum() in [row.row.checksum_post for row in list(self._last_rows) if row.is_decoded]

    def before_checkpoint(self) -> None:
        """Write the finished steps before a checkpoint, unless the program saves its state too often to afford that."""
        steps, seconds = self._next_checkpoint_flush
        if not self._forked and ((began := time.monotonic()) >= seconds or self.steps_ended >= steps):
            self._backlog.run(blocking=False)
            self._sink.flush()
            seconds = began + (time.monotonic() - began) / _CHECKPOINT_FLUSH_SHARE
            self._next_checkpoint_flush = self.steps_ended + _CHECKPOINT_FLUSH_STEPS, seconds

    def seal(self) -> list[Transfer]:
        """Start copying all pending results from the devices to the host, and return the transfers."""
        transfers: list[Transfer] = []
        for hooks in self.followed:
            transfers += hooks.source.reader.kernels.seal()
        return transfers

    def step_ended(self, recorder: Recorder, step: int) -> None:
        """Do the work between steps: collect device results, apply new settings, notify monitors and the extension."""
        self._continuous.step_ended(recorder.source.label)
        if recorder.clock is None and recorder.numbers.ended <= _DEVICE_DETECTION_STEPS:
            self._start_device_clock(recorder)
        if self._backlog.entries:
            self._backlog.run()
        if self._live.may_change or not self._continuous.is_settled:
            with self._live.lock:
                self._live.read_file()
                self._live.escalate(recorder.source.label, step, self._findings.take_suspects())
                self._apply_settings() if self._live.pending else self._arm_continuous_monitors()
        for hooks in in_this_thread(self.followed) if self.followed[1:] else self.followed:
            hooks.mark()
        process.SIGNALS.install()
        if interrupts.raised:
            interrupts.raise_swallowed()
        if self._extension is not None:
            is_skipped = any(hooks.skipped for hooks in self.followed if hooks.recorder is recorder)
            self._extension.step_ended(recorder, step, is_skipped)

    def _start_device_clock(self, recorder: Recorder) -> None:
        """Give the recorder a `DeviceClock` if its tensors are on a device."""
        if recorder.source.reader.timer() is not None:
            recorder.clock = DeviceClock(recorder.source.reader)
            self._between.clocks = [other.clock for other in self._between.recorders if other.clock is not None]

    def _apply_settings(self) -> None:
        """Put the pending settings into effect, record what changed, and arm the monitors again."""
        if changed := self._live.apply():
            self._sink.changed({hooks.source.label: hooks.recorder.next_step for hooks in self.followed}, changed)
        self._arm_continuous_monitors()

    def _arm_continuous_monitors(self) -> None:
        self._continuous.arm(self._live.schedule, [hooks.recorder.next_step for hooks in self.followed])

    def _coming_step(self) -> tuple[str, int]:
        """Return the first optimizer's label, and the number of its next step."""
        first = self.followed[0]
        return first.source.label, first.recorder.coming_step()

    @property
    def _forked(self) -> bool:
        """Whether this process is a fork of the one that created the session."""
        return os.getpid() != self._pid
