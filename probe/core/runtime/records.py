"""The queue of raw records. They are decoded, stored and checked many at a time, which is far quicker."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from trainprobe.core.errors import describe
from trainprobe.core.plan.decoding import decode
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.failures import NOT_RECORDED, FailurePolicy, monitor_fault
from trainprobe.core.runtime.findings import LiveFindings
from trainprobe.core.schema.batch import Gap, StepBatch
from trainprobe.core.schema.findings import Finding
from trainprobe.core.sink import Sink

_MOST_ROWS, _ROWS_OF_A_STEP = 100_000, 100  # that may wait. A step weighs as much as so many rows
_Fault = tuple[StepRecord, str | None, Exception]
_CHECK_WITHIN_S = 1.5  # the rules take many steps in little more time than one


class RecordQueue:
    """The writer's thread takes them on each of its rounds. The training thread does if it needs the findings at once,
    or if too many wait.
    """

    def __init__(self, sink: Sink, findings: LiveFindings, policy: FailurePolicy, lost: Callable[[str], None]) -> None:
        """`lost` is told the optimizer of a step that could not be decoded, if that step described the tensors."""
        self._sink, self._findings, self._policy, self._lost = sink, findings, policy, lost
        self._records: deque[StepRecord] = deque()
        self.owed: dict[tuple[str, int], None] = {}  # the steps that have begun, and are neither written nor a gap
        self._rows, self._lock = 0, threading.RLock()
        self._unchecked: list[StepBatch] = []
        self._unchecked_rows, self._check_by = 0, 0.0
        self._depth, self._afterwards = 0, list[Callable[[], None]]()  # of `_store` in the thread that has the lock
        sink.each_round(partial(self.catch_up, waits=False))

    def put(self, record: StepRecord, rows: int, is_urgent: bool) -> None:
        """Queue a record whose results have arrived. It has about so many `rows`."""
        if (on_arrival := record.on_arrival) is not None:
            record.on_arrival = None
            on_arrival()
        self._records += (record,)
        self._rows += rows + _ROWS_OF_A_STEP
        if is_urgent or self._rows > _MOST_ROWS:
            self.catch_up()

    def catch_up(self, checks_all: bool = True, waits: bool = True) -> None:
        """Decode and store all that wait. With `waits=False`, return at once if another thread is doing so."""
        if waits:
            with self._lock:  # no signal handler can come between this and the block
                faults = self._store(checks_all)
        elif self._lock.acquire(blocking=False):
            try:
                faults = self._store(checks_all)
            finally:
                self._lock.release()
        else:
            return
        self._report(faults)

    def when_stored(self, action: Callable[[], None]) -> None:
        """Call it now, or after the storing that this thread is in the middle of, as it is if a finaliser calls."""
        with self._lock:
            self._afterwards.append(action)
            while self._afterwards and not self._depth:
                self._afterwards.pop(0)()

    def _store(self, checks_all: bool) -> list[_Fault]:
        """A signal handler or a finaliser may run this again from within. A handler may raise at any point."""
        depth = self._depth
        try:
            self._depth += 1
            return self._decode_and_check(checks_all)
        finally:
            self._depth = depth
            if self._afterwards:
                self.when_stored(self._afterwards.pop())

    def _decode_and_check(self, checks_all: bool) -> list[_Fault]:
        records, rows, self._rows = list(self._records), self._rows, 0
        faults: list[_Fault] = []
        batches = decode(records, lambda *fault: faults.append(fault))
        for batch in batches:
            self._sink.write(batch)
        for record in records:
            if record.keys is not None and record.row.is_written:
                self.owed.pop((record.optimizer, record.step), None)
            if self._records and self._records[0] is record:
                del self._records[0]
        if not self._unchecked:
            self._check_by = time.monotonic() + _CHECK_WITHIN_S
        self._unchecked += batches
        self._unchecked_rows += rows
        is_due = time.monotonic() >= self._check_by or self._unchecked_rows > _MOST_ROWS / 4
        if checks_all or is_due or any(map(_is_alarming, batches)):
            batches, self._unchecked, self._unchecked_rows = self._unchecked, [], 0
            self._findings.check(batches)
        return faults

    def give_up(self, optimizer: str, step: int, reason: str) -> None:
        self._sink.note(Gap(optimizer, step, step, reason))
        self.owed.pop((optimizer, step), None)

    def close(self) -> None:
        """A signal handler may have stopped the probe in the middle of a step."""
        self.catch_up()
        for optimizer, step in list(self.owed):
            self.give_up(optimizer, step, "it was interrupted")

    def tell(self, finding: Finding) -> None:
        """Publish a finding that no rule has made, after those of the earlier steps."""
        self.catch_up()
        self._findings.publish([finding])

    def _report(self, faults: list[_Fault]) -> None:
        reports = []
        for record, monitor, error in faults:
            if monitor is None:
                if record.tensors is not None:
                    self._lost(record.optimizer)
                reason, message = describe(error), NOT_RECORDED.format(f" {record.step}", describe(error))
                self.give_up(record.optimizer, record.step, reason)
            else:
                reason, message = monitor_fault(monitor, error)
                self._sink.note(Gap(record.optimizer, record.step, record.step, reason, "*"))
            reports.append(((monitor, type(error).__name__), message, error))
        for report in reports:
            self._policy.report(*report)


def _is_alarming(batch: StepBatch) -> bool:
    return not math.isfinite((batch.row.loss or 0.0) + (batch.row.grad_norm or 0.0))
