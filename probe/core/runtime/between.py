"""What the monitors that work between steps may ask of the training loop."""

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

_passes, _in_step = attrgetter("passes_begun"), attrgetter("in_step")
_label_and_passes = attrgetter("source.label", "passes_begun")


class BetweenSteps:
    monitors: Callable[[], Sequence[ContinuousMonitor]]

    def __init__(self, backlog: Backlog, records: RecordQueue) -> None:
        self.recorders: list[Recorder] = []  # replaced, never changed: other threads may be reading it
        self.clocks: Sequence[Any] = []
        self._backlog, self._records = backlog, records

    def passes(self) -> int:
        return sum(map(_passes, self.recorders))

    def passes_of_each(self) -> dict[str, int]:
        return dict(map(_label_and_passes, self.recorders))

    def threads_of(self, optimizer: str) -> set[int]:
        own = [recorder for recorder in self.recorders if recorder.source.label == optimizer]
        return {thread for recorder in own for thread in (recorder.thread, *recorder.pass_threads) if thread}

    def in_step(self) -> bool:
        return True in map(_in_step, self.recorders)

    def omit(self, name: str, reason: str) -> None:
        for recorder in self.recorders[:1]:
            recorder.omit(name, reason)

    def failed(self, kind: str, error: Exception) -> None:
        if isinstance(error, RecordingError):
            raise error
        for recorder in self.recorders[:1]:
            recorder.monitor_failed(kind, error)

    def store_without_step(self) -> None:
        self.store(self.recorders, is_last=False)

    def store(self, recorders: Sequence[Recorder], is_last: bool) -> None:
        """Rows of passes that no step has followed yet. They have the number of the step to come."""
        for recorder in recorders:
            label, step = recorder.source.label, cache(recorder.coming_step)  # before the first, that may wait
            found = [(monitor.without_step(label, step, is_last), monitor.kind) for monitor in self.monitors()]
            if rows := [(None, None, tables, kind) for tables, kind in found if tables is not None]:
                record = StepRecord(None, label, step())
                record.rows, record.is_last = list(rows), is_last
                transfers = [
                    copy for other in (*self.recorders, recorder) for copy in other.source.reader.kernels.seal()
                ]
                self._backlog.add(partial(self._records.put, record, 0, True), transfers)
        self._backlog.run(wait=is_last, blocking=False)
