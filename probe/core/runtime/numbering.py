"""The numbers of one optimizer's steps. Steps that were made unseen keep theirs, as gaps."""

from collections.abc import Callable
from functools import cache

from trainprobe.core import unseen
from trainprobe.core.lazy import Lazy, now, then
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.runtime.live_settings import LiveSettings
from trainprobe.core.runtime.weights import WeightReads
from trainprobe.core.schema.batch import Gap
from trainprobe.core.sink import Sink, StartingState
from trainprobe.core.source import Source


class StepNumbers:
    def __init__(self, source: Source, live: LiveSettings, sink: Sink, policy: FailurePolicy) -> None:
        self._label, self._optimizer, self._live, self._sink, self._policy = (
            source.label,
            source.optimizer,
            live,
            sink,
            policy,
        )
        self._given_first = live.schedule.settings.first_step
        self.next = self._given_first  # of the step under way or to come; if None, the first step settles it
        self.ended = self._idle_updates = 0
        self.is_ending = False  # whether the step has made its update, and has yet to be counted
        self.late_checks: list[tuple[Callable[[], int], int | None]] = []  # counts still on a device, and the steps
        self._missed: list[tuple[int, str]] = []
        self._count: unseen.Count | None = None  # as the last step left it

    def coming(self) -> int:
        """`next`, or before the first step what the optimizer's counter makes of it."""
        return (self._optimizer.counter() or 0) if self.next is None else self.next

    def latest(self) -> Lazy[int]:
        """Between steps, return the number of the last one that was made, seen or not."""
        known = (self.next or 0) - 1 + sum(count for count, _ in self._missed)
        return then(unseen.between(self._count, self._optimizer.quick_count()), lambda count: known + count)

    def note_count(self, is_settled: bool = True) -> None:
        """Between steps. A count is not settled while another thread's update may land at any moment."""
        self._count = None
        if is_settled and not self._missed:
            self._count = self._optimizer.quick_count()

    @property
    def has_counter(self) -> bool:
        return self._count is None or any(count is not None for count in self._count.updates)

    def note_idle_update(self) -> None:
        """The optimizer makes an update of nothing, only to create its state."""
        self._idle_updates, self._count = self._idle_updates + 1, None

    def begin(self, weights: WeightReads) -> bool:
        """Settle `next`. Return whether unseen steps have come since the last one that was seen."""
        if self.is_ending:  # an interrupt has come between
            self.end()
        if self.ended:
            return self._catch_up()
        if self._count is not None and self._count.shows_loads:
            self.catch_up_now()
        counter = self._optimizer.counter() if self.next is None else None
        if counter:
            counter -= now(unseen.between(self._count, self._optimizer.quick_count(), updating=False))
            counter *= counter != self._idle_updates
        elif counter is None and self.next is None and self._optimizer.will_count():
            counter = 0
        state = StartingState(counter, cache(weights.checksum), weights.mark, weights.has_state)
        self.next = self._sink.first_step(self._label, self.next, state)
        return False

    def abandon(self) -> None:
        if not self.ended:  # a checkpoint may yet be loaded
            self.next = self._given_first

    def end(self) -> None:
        self.next, self.is_ending = (self.next or 0) + 1, False
        if self._missed:
            self.next = self._pass_over_missed(self.next)
        self.ended += 1

    def miss(self, count: int, reason: str) -> None:
        """Steps have been made that could not be followed. They count once the step under way has ended."""
        self._missed.append((count, reason))
        self._policy.report(reason.partition(",")[0], f"steps are not recorded: {reason}. run.gaps() lists them")

    def check_late(self, checks: list[tuple[Callable[[], int], int | None]]) -> None:
        for count, number in checks:
            if missed := count():
                self.miss(missed, f"{unseen.REASON}, before step {number}")

    def catch_up_now(self) -> bool:
        """Waits for a count that is on a device."""
        if self.next is None and (count := now(unseen.between(self._count, self._optimizer.quick_count()))):
            self.next = max(self.coming() - count, 0)
        return self._catch_up(waits=True)

    def _catch_up(self, waits: bool = False) -> bool:
        """A count that is on a device is known late, and so is its gap."""
        earlier, self._count = self._count, self._optimizer.quick_count()
        count, number = unseen.between(earlier, self._count), self.next
        if count and callable(count) and not waits:
            self.late_checks += ((count, number),)
        elif count and now(count):
            self.miss(now(count), unseen.REASON)
        if not self._missed:
            return False
        self.next = self._pass_over_missed(number or 0)
        return True

    def _pass_over_missed(self, number: int) -> int:
        records = self._live.schedule.records
        while self._missed:
            count, reason = self._missed.pop(0)
            steps = range(number, number + count)
            if (first := next(filter(records, steps), None)) is not None:
                self._sink.note(Gap(self._label, first, next(filter(records, reversed(steps))), reason))
            number += count
        return number
