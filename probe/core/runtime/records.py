"""The queue of raw step records. They are decoded, stored and checked many at a time, which is far quicker."""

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

_MOST_ROWS, _ROWS_OF_A_STEP = 100_000, 100  # the rows that may wait, and how many rows a step itself counts as
_Fault = tuple[StepRecord, str | None, Exception]
_CHECK_WITHIN_S = 1.5  # checks are delayed because the rules check many steps in little more time than one


class RecordQueue:
    """The step records that wait to be decoded, stored and checked by the rules.

    The writer thread drains the queue on each of its rounds. The training thread does so if it needs the findings at
    once, or if too many records wait.
    """

    def __init__(self, sink: Sink, findings: LiveFindings, policy: FailurePolicy, lost: Callable[[str], None]) -> None:
        """Call `lost` with an optimizer's label whenever a step that held its `tensors` rows cannot be decoded."""
        self._sink, self._findings, self._policy, self._on_descriptions_lost = sink, findings, policy, lost
        self._records: deque[StepRecord] = deque()
        self.owed: dict[tuple[str, int], None] = {}  # the steps that have begun, and are neither written nor a gap
        self._rows, self._lock = 0, threading.RLock()
        self._unchecked: list[StepBatch] = []
        self._unchecked_rows, self._check_by = 0, 0.0
        # the depth counts nested `_drain` calls in the thread that has the lock
        self._drain_depth, self._deferred_actions = 0, list[Callable[[], None]]()
        sink.each_round(partial(self.catch_up, waits=False))

    def put(self, record: StepRecord, rows: int, is_urgent: bool) -> None:
        """Queue a record of about `rows` rows, whose results are on the host. Drain the queue if it is full or
        `is_urgent`.
        """
        if (on_arrival := record.on_arrival) is not None:
            record.on_arrival = None
            on_arrival()
        self._records += (record,)
        self._rows += rows + _ROWS_OF_A_STEP
        if is_urgent or self._rows > _MOST_ROWS:
            self.catch_up()

    def catch_up(self, checks_all: bool = True, waits: bool = True) -> None:
        """Decode and store the queued records. With `checks_all`, also run the rules on every unchecked step.

        With `waits=False`, return at once if another thread is draining the queue.
        """
        if waits:
            with self._lock:  # no signal handler can run between taking the lock and entering the block
                faults = self._drain(checks_all)
        elif self._lock.acquire(blocking=False):
            try:
                faults = self._drain(checks_all)
            finally:
                self._lock.release()
        else:
            return
        self._report_faults(faults)

    def when_stored(self, action: Callable[[], None]) -> None:
        """Call `action` now, or, if this thread is in the middle of draining the queue, once that ends.

        The second case arises when a finaliser calls this.
        """
        with self._lock:
            self._deferred_actions.append(action)
            while self._deferred_actions and not self._drain_depth:
                self._deferred_actions.pop(0)()

    def _drain(self, checks_all: bool) -> list[_Fault]:
        """Decode, store and check the queued records, run any deferred actions, and return the errors met.

        A signal handler or a finaliser may re-enter this method, and a handler may raise at any point.
        """
        depth = self._drain_depth
        try:
            self._drain_depth += 1
            return self._decode_and_check(checks_all)
        finally:
            self._drain_depth = depth
            if self._deferred_actions:
                self.when_stored(self._deferred_actions.pop())

    def _decode_and_check(self, checks_all: bool) -> list[_Fault]:
        """Decode the queued records and write them to the sink. Return the errors met in decoding.

        Run the rules if `checks_all`, if a check is due, or if a loss or gradient norm is not finite.
        """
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
        if checks_all or is_due or any(map(_has_nonfinite_loss_or_norm, batches)):
            batches, self._unchecked, self._unchecked_rows = self._unchecked, [], 0
            self._findings.check(batches)
        return faults

    def give_up(self, optimizer: str, step: int, reason: str) -> None:
        """Record a gap for a step that began but will never be written."""
        self._sink.note(Gap(optimizer, step, step, reason))
        self.owed.pop((optimizer, step), None)

    def close(self) -> None:
        """Drain the queue, and record a gap for each unfinished step: a signal handler may stop the probe mid-step."""
        self.catch_up()
        for optimizer, step in list(self.owed):
            self.give_up(optimizer, step, "it was interrupted")

    def tell(self, finding: Finding) -> None:
        """Publish a finding that no rule has made, after the findings of the earlier steps."""
        self.catch_up()
        self._findings.publish([finding])

    def _report_faults(self, faults: list[_Fault]) -> None:
        """Record a gap for each decoding error, and then warn of each, or raise if the probe is strict."""
        reports = []
        for record, monitor, error in faults:
            if monitor is None:
                if record.tensors is not None:
                    self._on_descriptions_lost(record.optimizer)
                reason, message = describe(error), NOT_RECORDED.format(f" {record.step}", describe(error))
                self.give_up(record.optimizer, record.step, reason)
            else:
                reason, message = monitor_fault(monitor, error)
                self._sink.note(Gap(record.optimizer, record.step, record.step, reason, "*"))
            reports.append(((monitor, type(error).__name__), message, error))
        for report in reports:
            self._policy.report(*report)


def _has_nonfinite_loss_or_norm(batch: StepBatch) -> bool:
    """Return whether a step's loss or gradient norm is NaN or Inf."""
    return not math.isfinite((batch.row.loss or 0.0) + (batch.row.grad_norm or 0.0))
