"""A list of gaps that stays short however long the trouble lasts."""

import threading
from collections import deque
from dataclasses import replace

from trainprobe.core.schema.batch import Gap

MOST_GAPS = 2000


class GapList:
    """A rank's gaps, in which neighbouring steps that are missing for the same reason are merged into one gap."""

    def __init__(self, every: int) -> None:
        """Start an empty list. `every` is the interval of recorded steps, within which two gaps count as adjacent."""
        self.every = every
        self._gaps: list[Gap] = []
        self._latest_index: dict[tuple[str, str | None, str], int] = {}
        self._lock, self._waiting = threading.Lock(), deque[Gap]()
        self.changes = 0

    def add(self, gap: Gap) -> None:
        """Add a gap from any thread. This never blocks, since a signal handler may interrupt the lock's holder."""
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
        """Extend the latest gap with the same optimizer, name and reason if the two are adjacent, or else append `gap`.

        Once the list is full, gaps that are apart are merged too, and new names and reasons share a catch-all gap.
        """
        full = len(self._gaps) >= MOST_GAPS
        if full and (gap.optimizer, gap.name, gap.reason) not in self._latest_index:
            gap = replace(gap, name="*", reason="rows are missing, for too many reasons or tensors to list")
        key = gap.optimizer, gap.name, gap.reason
        last = self._gaps[self._latest_index[key]] if key in self._latest_index else None
        if last is not None and (self._are_adjacent(last, gap) or full):
            self._gaps[self._latest_index[key]] = replace(
                last,
                first_step=min(last.first_step, gap.first_step),
                last_step=max(last.last_step, gap.last_step),
                reason=last.reason if self._are_adjacent(last, gap) else f"in some of these steps, {gap.reason}",
            )
        else:
            self._gaps.append(gap)
            self._latest_index[key] = len(self._gaps) - 1

    def _are_adjacent(self, gap: Gap, other: Gap) -> bool:
        """Return whether two gaps overlap, or have no recorded step between them."""
        return gap.first_step <= other.last_step + self.every and other.first_step <= gap.last_step + self.every

    def snapshot(self) -> list[Gap]:
        """Return a copy of all gaps, including those that are not merged yet."""
        return [*self._gaps, *self._waiting]
