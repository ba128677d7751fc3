"""The view of the training loop that is given to monitors which work between optimizer steps."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

from trainprobe.core.errors import RecordingError
from trainprobe.core.lazy import Backlog
from trainprobe.core.monitors.base import ContinuousMonitor
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.runtime.records import RecordQueue

_get_passes_begun, _get_in_step = attrgetter("passes_begun"), attrgetter("in_step")
_get_label_and_passes = attrgetter("source.label", "passes_begun")


class BetweenSteps:
    """A session's implementation of `Loop`, through which monitors ask about all its optimizers between steps."""

    monitors: Callable[[], Sequence[ContinuousMonitor]]

    def __init__(self, backlog: Backlog, records: RecordQueue) -> None:
        self.recorders: list[Recorder] = []  # replaced, never changed: other threads may be reading it
        self.clocks: Sequence[Any] = []
        self._backlog, self._records = backlog, records

    def passes(self) -> int:
        """Return the number of backward passes begun so far, summed over the optimizers."""
        return sum(map(_get_passes_begun, self.recorders))

    def passes_of_each(self) -> dict[str, int]:
        """Return the number of backward passes begun so far, by optimizer label."""
        return dict(map(_get_label_and_passes, self.recorders))

    def threads_of(self, optimizer: str) -> set[int]:
        """Return the ids of the threads that step an optimizer and that ran its latest backward passes."""
        recorders = [recorder for recorder in self.recorders if recorder.source.label == optimizer]
        return {thread for recorder in recorders for thread in (recorder.thread, *recorder.pass_threads) if thread}

    def in_step(self) -> bool:
        """Return whether any optimizer is in the middle of a step."""
        return True in map(_get_in_step, self.recorders)

    def omit(self, name: str, reason: str) -> None:
        """Record a gap for a tensor that could not be read, under the first optimizer, and warn."""
        for recorder in self.recorders[:1]:
            recorder.omit(name, reason)

    def failed(self, kind: str, error: Exception) -> None:
        """Report a monitor's exception as a gap of the first optimizer. Re-raise a `RecordingError`."""
        if isinstance(error, RecordingError):
            raise error
        for recorder in self.recorders[:1]:
            recorder.monitor_failed(kind, error)

    def store_without_step(self) -> None:
        """Store the rows that monitors hold for the next step, without waiting for that step."""
        self.store(self.recorders, is_last=False)

    def store(self, recorders: Sequence[Recorder], is_last: bool) -> None:
        """Queue the rows of passes that no step has followed yet, under the number of each optimizer's next step.

        `is_last` says that the step will never come. Then this waits for the device.
        """
        for recorder in recorders:
            # before the first step, this may wait for a device
            label, step = recorder.source.label, cache(recorder.coming_step)
            pending = [(monitor.without_step(label, step, is_last), monitor.kind) for monitor in self.monitors()]
            if rows := [(None, None, tables, kind) for tables, kind in pending if tables is not None]:
                record = StepRecord(None, label, step())
                record.rows, record.is_last = list(rows), is_last
                transfers = [
                    transfer for other in (*self.recorders, recorder) for transfer in other.source.reader.kernels.seal()
                ]
                self._backlog.add(partial(self._records.put, record, 0, True), transfers)
        self._backlog.run(wait=is_last, blocking=False)
