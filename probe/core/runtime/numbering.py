"""Numbers one optimizer's steps. Steps that no hook saw keep their numbers, and are recorded as gaps."""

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
    """The step counter of one optimizer, checked against the optimizer's own count of updates."""

    def __init__(self, source: Source, live: LiveSettings, sink: Sink, policy: FailurePolicy) -> None:
        self._label, self._optimizer, self._live, self._sink, self._policy = (
            source.label,
            source.optimizer,
            live,
            sink,
            policy,
        )
        self._given_first = live.schedule.settings.first_step
        self.next = self._given_first  # the number of the step under way or to come; if None, the first step decides it
        self.ended = self._idle_updates = 0
        self.is_ending = False  # whether the step has made its update, and has yet to be counted
        # counts of unseen updates that are still on a device, each with its step
        self.late_checks: list[tuple[Callable[[], int], int | None]] = []
        self._missed: list[tuple[int, str]] = []
        self._count: unseen.Count | None = None  # the optimizer's count after the last step

    def coming(self) -> int:
        """Return the number of the step under way or to come. Before the first, use the optimizer's own count."""
        return (self._optimizer.counter() or 0) if self.next is None else self.next

    def latest(self) -> Lazy[int]:
        """Return the number of the last step that was made, whether or not a hook saw it. Call this between steps."""
        last_known = (self.next or 0) - 1 + sum(count for count, _ in self._missed)
        return then(unseen.between(self._count, self._optimizer.quick_count()), lambda count: last_known + count)

    def note_count(self, is_settled: bool = True) -> None:
        """Take a snapshot of the optimizer's update count between steps, so that unseen updates can be detected.

        Pass `is_settled=False`, which takes none, if another thread's update may land at any moment.
        """
        self._count = None
        if is_settled and not self._missed:
            self._count = self._optimizer.quick_count()

    @property
    def has_counter(self) -> bool:
        """Whether the optimizer counts its own updates. True if that is not known."""
        return self._count is None or any(count is not None for count in self._count.updates)

    def note_idle_update(self) -> None:
        """Note an empty update that the optimizer makes only to create its state, which is not a step."""
        self._idle_updates, self._count = self._idle_updates + 1, None

    def begin(self, weights: WeightReads) -> bool:
        """Decide the number of the step that begins. Return whether unseen steps were made since the last seen one."""
        if self.is_ending:  # an interrupt came before the last step was counted
            self.end()
        if self.ended:
            return self._skip_unseen_steps()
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
        """Give up the step under way. If it was the first, leave the first step's number undecided again."""
        if not self.ended:  # a checkpoint may yet be loaded
            self.next = self._given_first

    def end(self) -> None:
        """Count the step that has ended, and advance past any steps that were missed during it."""
        self.next, self.is_ending = (self.next or 0) + 1, False
        if self._missed:
            self.next = self._record_missed_steps(self.next)
        self.ended += 1

    def miss(self, count: int, reason: str) -> None:
        """Note and warn that `count` steps were not recorded. They are numbered once the current step has ended."""
        self._missed.append((count, reason))
        self._policy.report(reason.partition(",")[0], f"steps are not recorded: {reason}. run.gaps() lists them")

    def check_late(self, checks: list[tuple[Callable[[], int], int | None]]) -> None:
        """Report as missed any unseen updates in these counts, which have now arrived from the device."""
        for count, number in checks:
            if missed := count():
                self.miss(missed, f"{unseen.REASON}, before step {number}")

    def catch_up_now(self) -> bool:
        """Record any unseen steps as gaps, and return whether there were any. This waits for a count on a device."""
        if self.next is None and (count := now(unseen.between(self._count, self._optimizer.quick_count()))):
            self.next = max(self.coming() - count, 0)
        return self._skip_unseen_steps(waits=True)

    def _skip_unseen_steps(self, waits: bool = False) -> bool:
        """Advance past the steps that no hook saw, recording them as gaps. Return whether there were any.

        Without `waits`, a count that is on a device is put in `late_checks`, and its gap is recorded later.
        """
        earlier, self._count = self._count, self._optimizer.quick_count()
        count, number = unseen.between(earlier, self._count), self.next
        if count and callable(count) and not waits:
            self.late_checks += ((count, number),)
        elif count and now(count):
            self.miss(now(count), unseen.REASON)
        if not self._missed:
            return False
        self.next = self._record_missed_steps(number or 0)
        return True

    def _record_missed_steps(self, number: int) -> int:
        """Store gaps for the missed steps, numbered from `number`, that were due. Return the next step number after
        them.
        """
        is_scheduled = self._live.schedule.records
        while self._missed:
            count, reason = self._missed.pop(0)
            steps = range(number, number + count)
            if (first := next(filter(is_scheduled, steps), None)) is not None:
                self._sink.note(Gap(self._label, first, next(filter(is_scheduled, reversed(steps))), reason))
            number += count
        return number
