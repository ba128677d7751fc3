"""The sink of a probe: a bounded queue, and the thread that empties it into the run folder.

The training thread only appends to the queue. When the disk is too slow or fails, steps wait in the queue. When the
queue is full, steps are dropped and recorded as a gap.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import describe, say, warn
from trainprobe.core.launch import Launch
from trainprobe.core.schema.audits import AuditRow
from trainprobe.core.schema.batch import Gap, StepBatch, Vocabulary
from trainprobe.core.schema.details import CollectiveRow
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.steps import MarkRow
from trainprobe.core.schema.tensors import TensorRow
from trainprobe.core.selection import Selection
from trainprobe.core.sink import Start, StartingState
from trainprobe.exporters.base import Destination, Exporter
from trainprobe.exporters.layout import stacks, unwritable
from trainprobe.exporters.notify import Notifier, Outbox
from trainprobe.exporters.registry import other_exporters
from trainprobe.exporters.store.export_queue import ExportQueue
from trainprobe.exporters.store.gaps import GapList
from trainprobe.exporters.store.recovery import seal_killed
from trainprobe.exporters.store.resume import find_start
from trainprobe.exporters.store.store import CALLS_LOST, REMOVED, Store
from trainprobe.exporters.webhook import NotDelivered

INTERVAL_S = 0.6
QUEUE_BYTES = 16 << 20
PATIENCE_S = 10.0  # how long `close` waits for a thread that makes no progress
_FRAME_BYTES = 2 << 20
_FLUSH_PATIENCE_S = 3.0
_COLLECTIVE_PATIENCE_S = 0.05
_MOST_QUEUED_COLLECTIVES = 100_000


class RunWriter:
    """The `Sink` that writes one rank's rows to the run folder in a background thread, and feeds the exporters."""

    def __init__(self, root: Path, settings: Settings, launch: Launch, more_exporters: Sequence[Exporter] = ()) -> None:
        self.root = root
        self.vocabulary = Vocabulary()
        try:
            self._store = Store(root, settings, launch, self.vocabulary, self._export)
        except OSError as error:
            raise unwritable(root, error) from error
        self._first_rank = min(settings.ranks or [0])
        self._strict, self.rank, self._notify = settings.strict, launch.rank, settings.notify
        self._batches: deque[StepBatch] = deque()
        self._tensors: deque[TensorRow] = deque()
        # Only the writer's thread adds to `_bytes_out`, so that it shares no lock with the training threads.
        self._bytes_in, self._bytes_out = 0, 0
        # A SimpleQueue may be used from a signal handler or a finaliser, whatever they interrupt.
        self._wakeups: queue.SimpleQueue[queue.SimpleQueue[None] | None] = queue.SimpleQueue()
        self._is_ending = self._closing = self._given_up = self._warned = False
        self._last_write_error: str | None = None
        self._failure: str | None = None
        self._last_progress = time.monotonic()
        self._exporters_warned_of: set[str] = set()
        self._before_writing: Callable[[bool], None] = lambda _: None
        destination = Destination(root, self.attempt, launch.rank, flush=self.flush)
        exporters = [*other_exporters(settings.format), *more_exporters]
        if settings.notify is not None:
            exporters.append(Notifier(settings.notify))
        self._export_queues = [ExportQueue(exporter, destination, self._export_failed) for exporter in exporters]
        self._thread = threading.Thread(target=self._write_until_closed, name="trainprobe-writer", daemon=True)
        self._thread.start()

    @property
    def attempt(self) -> int:
        return self._store.manifest.attempt

    @property
    def writing(self) -> bool:
        """Whether the writer's thread is still running, and `close` has not given up on it."""
        return self._thread.is_alive() and not self._given_up

    @property
    def identity(self) -> str:
        """The random id of this writer, as its manifest has it."""
        return self._store.manifest.identity

    @property
    def stacks_path(self) -> Path:
        return stacks(self.root, self.attempt, self.rank)

    def describe(self, facts: Mapping[str, Any]) -> None:
        """Add facts to the manifest's description of the environment."""
        self._store.manifest.describe(facts)
        self._store.manifest_is_stale = True

    def remember(self, **state: Any) -> None:
        """Have these entries on the run's ending saved in the manifest: by the writer's thread, or here if it has
        ended.
        """
        manifest = self._store.manifest
        manifest.notes, self._store.manifest_is_stale = manifest.notes | state, True
        if self._closing and threading.current_thread() is not self._thread:
            self._thread.join(_FLUSH_PATIENCE_S)
        if self._thread.is_alive():
            self._wakeups.put(None)
        elif manifest.path.exists() and manifest.is_ours():
            with contextlib.suppress(OSError):
                manifest.save()

    def report_final_finding(self, finding: Finding) -> None:
        """Store and flush the finding about a crash. If the writer is already closing, only post it to `notify`."""
        if not self._closing:
            self.found(finding)
            self.flush(is_ending=True)
        elif self._notify is not None:
            try:
                with contextlib.closing(Outbox(self._notify, self.root)) as outbox:
                    outbox.send(finding)
            except NotDelivered as error:
                say(f"notify: {error}")

    def write(self, batch: StepBatch) -> None:
        """Queue one step's rows, only once even if the call is repeated. If the queue is full, record a gap instead."""
        size, queued = batch.nbytes, self._bytes_in - self._bytes_out
        fits = queued + size <= QUEUE_BYTES or len(self._batches) < 2
        if batch.open_row.is_written:
            return
        batch.open_row.is_written = True  # nothing is called until it is queued, so no signal handler runs between
        self._tensors += batch.tensors
        if fits:
            self._bytes_in += size
            self._batches += (batch,)
        if not fits:
            reason = self._last_write_error or "the file system did not keep up"
            self.note(Gap(batch.row.optimizer, batch.row.step, batch.row.step, reason))
            self._report_failure(reason)
        elif queued < _FRAME_BYTES <= queued + size:
            self._wakeups.put(None)

    def note(self, gap: Gap) -> None:
        """Add a gap to the manifest."""
        self._store.manifest.gaps.add(gap)

    def found(self, finding: Finding) -> None:
        """Queue a finding for writing."""
        self._store.findings.append(finding)

    def audited(self, row: AuditRow) -> None:
        """Queue a row of the `audits` table for writing."""
        self._store.audits.append(row)

    def called(self, row: CollectiveRow, urgent: bool) -> None:
        """Queue a collective call's row, or record a gap if too many wait. If `urgent`, wait briefly for the write."""
        if len(self._store.calls) >= _MOST_QUEUED_COLLECTIVES:
            self.note(Gap(row.optimizer, row.step, row.step, CALLS_LOST, "*"))
            self._report_failure(CALLS_LOST)
            return
        self._store.calls.append(row)
        if urgent and self.writing and self._wakeups.empty():  # else the thread has not yet answered the last wakeup
            done: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._wakeups.put(done)
            with contextlib.suppress(queue.Empty):
                done.get(timeout=_COLLECTIVE_PATIENCE_S)

    def each_round(self, action: Callable[[bool], None]) -> None:
        """Set the callback that runs before each round of writing. It is told whether a caller waits for all rows."""
        self._before_writing = action

    def changed(self, steps: Mapping[str, int | None], settings: Mapping[str, Any]) -> None:
        """Record in the manifest that settings have changed, and from which step of each optimizer."""
        self._store.manifest.changes.append({"time": time.time(), "steps": dict(steps), "settings": dict(settings)})
        if "every" in settings:
            self._store.manifest.gaps.every = Selection(every=settings["every"]).spacing

    def take_failure(self) -> str | None:
        """Return the message of the latest failure to write or export, if there is one, and clear it."""
        failure, self._failure = self._failure, None
        return failure

    def marked(self, row: MarkRow) -> None:
        """Queue a row of the `marks` table: a checksum of a few weights, by which a resumed run finds its step."""
        self._store.marks.append(row)

    def first_step(self, optimizer: str, given: int | None, state: StartingState) -> int:
        """Return an optimizer's first step, `given` or found from earlier attempts, and note it in the manifest."""
        ranks = self._first_rank, self.rank
        start = find_start(self.root, self.attempt, ranks, optimizer, state) if given is None else Start(given)
        self._store.manifest.starts[optimizer] = start
        self._store.manifest_is_stale = True
        if not start.is_sure:
            say(f"nothing shows which step this resumes from, so it counts from {start.step}. Give first_step")
        return start.step

    def flush(self, is_ending: bool = False) -> None:
        """Wait up to 3 seconds until all rows so far are in the journal and exported. `is_ending` also syncs it to
        disk.
        """
        self._is_ending |= is_ending
        if self.writing and threading.current_thread() is not self._thread:
            done: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._wakeups.put(done)
            deadline = time.monotonic() + _FLUSH_PATIENCE_S
            try:
                done.get(timeout=_FLUSH_PATIENCE_S)
            except queue.Empty:
                self._report_failure("the file system does not answer")
            for export_queue in self._export_queues:
                export_queue.flush(deadline)

    def close(self, wait: bool = True) -> None:
        """Have the writer's thread finish the run. With `wait`, wait for as long as that thread makes progress."""
        self._closing = True
        self._wakeups.put(None)
        close_began = time.monotonic()
        while wait and self.writing and threading.current_thread() is not self._thread:
            self._thread.join(0.1)
            if time.monotonic() - max(close_began, self._last_progress) > PATIENCE_S:
                self._given_up, self._warned = True, False
                self._report_failure(
                    f"the file system has not answered for {PATIENCE_S:g} s; {len(self._batches)} steps are unwritten"
                )

    def _write_until_closed(self) -> None:
        """Write the queued rows in rounds until closed. This is the writer thread's loop.

        Then finish the files, close the exporters, and seal the journals that killed earlier attempts have left.
        """
        closing = False
        while not closing:
            try:
                waiter = self._wakeups.get(timeout=INTERVAL_S)
            except queue.Empty:
                waiter = None
            closing = self._closing
            self._try_call(partial(self._before_writing, closing or waiter is not None))
            self._note_unwritten(() if self._try_call(self._write_queued_batches) else list(self._batches))
            self._try_call(self._store.seal_parts_and_save_manifest)
            self._try_call(partial(self._store.sync, self._is_ending and waiter is not None))
            if waiter is not None:
                waiter.put(None)
        self._note_unwritten(())
        for row in (batch.row for batch in self._batches):
            self.note(Gap(row.optimizer, row.step, row.step, self._last_write_error or "the probe had stopped"))
        self._batches.clear()
        self.each_round(lambda _: None)
        self._try_call(lambda: self._store.append([], last=True))
        self._try_call(self._store.finish)
        for export_queue in self._export_queues:
            export_queue.close(PATIENCE_S, self._note_progress)
        if self._export_queues:
            self._try_call(self._store.seal_parts_and_save_manifest)  # for their gaps
        if self.attempt:  # a restart may be all that ever opens the run with trainprobe
            self._try_call(lambda: seal_killed(self.root, self.rank, self._note_progress))
        while not self._wakeups.empty():
            if (waiter := self._wakeups.get()) is not None:
                waiter.put(None)

    def _note_unwritten(self, batches: Sequence[StepBatch]) -> None:
        """List the steps that wait for the disk as gaps in the manifest, since the process may end before they are
        written.
        """
        gaps = GapList(self._store.manifest.gaps.every)
        for row in (batch.row for batch in batches):
            gaps.add(Gap(row.optimizer, row.step, row.step, self._last_write_error or ""))
        if gaps.snapshot() != self._store.manifest.unwritten:
            self._store.manifest.unwritten, self._store.manifest_is_stale = gaps.snapshot(), True

    def _export(self, tables: Mapping[str, pa.Table]) -> None:
        """Queue rows that are safe in the journal for each exporter."""
        for export_queue in self._export_queues:
            export_queue.put(tables)

    def _export_failed(self, name: str, message: str, gaps: list[Gap]) -> None:
        """Record the steps that an exporter has missed as gaps, and warn once for each exporter unless `strict`."""
        for gap in gaps:
            self.note(gap)
        self._failure = message
        if not self._strict and name not in self._exporters_warned_of:
            self._exporters_warned_of.add(name)
            warn(f"{message}. Training goes on" + ", and run.gaps() lists the steps that it has missed" * bool(gaps))

    def _try_call(self, action: Callable[[], None]) -> bool:
        """Call `action`, and return whether it succeeded. An exception is reported as a failure to write."""
        try:
            action()
        except Exception as error:  # noqa: BLE001 - reported, and tried again on the next round
            self._last_write_error = (error.strerror if isinstance(error, OSError) else None) or describe(error)
            self._report_failure(self._last_write_error)
            return False
        finally:
            self._note_progress()
        return True

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _write_queued_batches(self) -> None:
        """Write the batches that are queued now to the journal, in frames of about 2 MiB.

        After a disk error they stay queued. After any other error, that frame's steps are dropped and become gaps.
        """
        if self._store.recover_from_removal():
            self._report_failure(REMOVED)
        batches_left = len(self._batches)
        while True:
            self._store.add_tensor_rows([self._tensors.popleft() for _ in range(len(self._tensors))])
            batches, size = list[StepBatch](), 0
            while len(batches) < batches_left and size < _FRAME_BYTES:
                batches.append(self._batches[len(batches)])
                size += batches[-1].nbytes
            try:
                self._store.append(batches)
            except OSError:
                raise
            except Exception as error:  # not the disk, so the same rows would fail again
                for batch in batches:
                    self.note(Gap(batch.row.optimizer, batch.row.step, batch.row.step, describe(error)))
                self._dequeue(len(batches), size)
                raise
            self._dequeue(len(batches), size)
            self._last_write_error, batches_left = (
                None if batches else self._last_write_error,
                batches_left - len(batches),
            )
            if not batches_left:
                break
        if self._bytes_in - self._bytes_out >= _FRAME_BYTES:
            self._wakeups.put(None)

    def _dequeue(self, count: int, size: int) -> None:
        """Remove the oldest `count` batches, of `size` bytes in all, from the queue."""
        for _ in range(count):
            self._batches.popleft()
        self._bytes_out += size
        self._note_progress()

    def _report_failure(self, reason: str) -> None:
        """Keep a failure to write for `take_failure`, and warn about the first one unless `strict`."""
        message = f"cannot write all of the run to {self.root}: {reason}"
        self._failure = message
        if not self._strict and not self._warned:
            self._warned = True
            warn(f"{message}. Training goes on, writing resumes when it can, and run.gaps() lists lost steps")
