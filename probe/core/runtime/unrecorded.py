"""Stores the little that is kept of a step that the schedule leaves out: its logged values, and a mark to resume by."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from trainprobe.core.lazy import Backlog, Lazy, Transfer, now, then_all
from trainprobe.core.plan.names import RowKeys
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.records import RecordQueue
from trainprobe.core.schema.steps import MarkRow, OpenRow
from trainprobe.core.sink import Sink
from trainprobe.core.source import Source

OverflowFlags = Callable[[], Iterable[Any]]  # returns the overflow flags by which a fused optimizer skips its update


class UnrecordedSteps:
    """Stores logged values and resume marks for the steps whose tensors are not recorded."""

    def __init__(
        self, source: Source, sink: Sink, backlog: Backlog, records: RecordQueue, seal: Callable[[], Sequence[Transfer]]
    ) -> None:
        self._source, self._sink, self._backlog, self._records, self._seal = source, sink, backlog, records, seal
        self.overflow_flags: OverflowFlags = tuple  # for the step under way

    def row(self, keys: RowKeys, step: int, skipped: bool, duration_s: float) -> OpenRow:
        """Return a row for an unrecorded step that has ended. The row is stored only if a value is logged to it."""
        columns = {"time": time.time(), "duration_s": duration_s, "skipped": skipped, "monitors": ()}
        row, flags, self.overflow_flags = OpenRow(), self.overflow_flags, tuple
        row.store = partial(self._queue_row, keys, step, columns, flags)
        return row

    def _queue_row(self, keys: RowKeys, step: int, columns: dict[str, Any], flags: OverflowFlags, row: OpenRow) -> None:
        """Queue a record that holds only an unrecorded step's row, since a value has been logged to that row."""
        record = StepRecord(keys, self._source.label, step)
        record.row, record.columns = row, record.columns | columns
        if overflows := [self._source.reader.kernels.number(flag) for flag in flags()]:
            record.later.append((lambda *values: {"skipped": any(values)}, *overflows))
        self._backlog.add(partial(self._records.put, record, 0, False), self._seal())

    def mark(self, step: int, mark: Lazy[int] | None) -> None:
        """Store a step's checksum of a few weights, by which a resume finds its step if the optimizer counts no
        updates.
        """
        if mark is not None:
            self._backlog.add(lambda: self._sink.marked(MarkRow(self._source.label, step, now(mark))), self._seal())

    def checkpoint(self, step: Lazy[int], mark: Lazy[int] | None) -> None:
        """Store a mark that a checkpoint was saved after `step`, with the weights' checksum and the optimizer's count.

        Neither the weights nor the count alone show whether a checkpoint came before a skipped step or after it.
        """
        label, count = self._source.label, self._source.optimizer.count()
        row = then_all(lambda *values: MarkRow(label, values[0], values[1], True, values[2]), step, mark, count)
        self._backlog.add(lambda: self._sink.marked(now(row)), self._seal())
