"""A list of gaps that stays short however long the trouble lasts."""

import threading
from collections import deque
from dataclasses import replace

from trainprobe.core.schema.batch import Gap

MOST_GAPS = 2000


class GapList:
    """Neighbouring steps that are missing for one reason become one gap."""

    def __init__(self, every: int) -> None:
        self.every = every
        self._gaps: list[Gap] = []
        self._latest: dict[tuple[str, str | None, str], int] = {}
        self._lock, self._waiting = threading.Lock(), deque[Gap]()
        self.changes = 0

    def add(self, gap: Gap) -> None:
        """This never waits, since the thread that has the lock may be stopping the probe in a signal handler."""
        self._waiting.append(gap)
        if self._lock.acquire(blocking=False):
            try:
                while self._waiting:
                    self._merge(self._waiting[0])
                    self._waiting.popleft()
            finally:
                self._lock.release()
        self.changes += 1

    def _merge(self, gap: Gap) -> None:
        full = len(self._gaps) >= MOST_GAPS
        if full and (gap.optimizer, gap.name, gap.reason) not in self._latest:
            gap = replace(gap, name="*", reason="rows are missing, for too many reasons or tensors to list")
        key = gap.optimizer, gap.name, gap.reason
        last = self._gaps[self._latest[key]] if key in self._latest else None
        if last is not None and (self._touch(last, gap) or full):
            self._gaps[self._latest[key]] = replace(
                last,
                first_step=min(last.first_step, gap.first_step),
                last_step=max(last.last_step, gap.last_step),
                reason=last.reason if self._touch(last, gap) else f"in some of these steps, {gap.reason}",
            )
        else:
            self._gaps.append(gap)
            self._latest[key] = len(self._gaps) - 1

    def _touch(self, one: Gap, other: Gap) -> bool:
        return one.first_step <= other.last_step + self.every and other.first_step <= one.last_step + self.every

    def snapshot(self) -> list[Gap]:
        return [*self._gaps, *self._waiting]
