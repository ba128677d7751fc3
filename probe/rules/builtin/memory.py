"""The rule on memory leaks: host or device memory that rises from step to step."""

import statistics
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from trainprobe.core.schema.findings import Finding
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import StepView

_WINDOWS = 7
_WINDOW_LENGTHS = (10, 100, 1000, 10_000)


def _memory_bytes(step: StepView, kind: str) -> int | None:
    """Return the step's memory use on the "host" or the "device"."""
    return step.row.host_memory_bytes if kind == "host" else step.row.device_memory_bytes


class _Floors:
    """The lowest memory use in each recent window of steps. A leak raises these floors, and a peak does not."""

    def __init__(self, length: int) -> None:
        self.floors: deque[tuple[int, int]] = deque(maxlen=_WINDOWS)
        self._length, self._count, self._lowest = length, 0, 0

    def add(self, step: int, value: int) -> bool:
        """Record a step's memory use, and return True if it ends a window and the windows' minima rise steadily."""
        self._lowest = min(self._lowest, value) if self._count % self._length else value
        self._count += 1
        if self._count % self._length or self._count == self._length:  # the first window is the warm-up
            return False
        self.floors.append((step, self._lowest))
        rises = [after[1] - before[1] for before, after in pairwise(self.floors)]
        return len(self.floors) == _WINDOWS and min(rises) > 0.4 * statistics.mean(rises) > 0


@dataclass
class MemoryGrowth(Rule):
    id = "memory_growth"
    order = 960
    advice = "Look for tensors that are kept with their graphs, such as `total += loss`: use item() or detach()."
    least_steps = 10 * (_WINDOWS + 1)
    sees_skipped = of_process = provisional = True

    megabytes: float = 32.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._floors = {(kind, length): _Floors(length) for kind in ("device", "host") for length in _WINDOW_LENGTHS}
        self._plateau = 0, 0  # a step, and a level that memory has not clearly exceeded since

    def disproof(self, step: StepView, finding: Finding) -> str | None:
        """Return a reason to withdraw the finding once memory levels off, as when a cache or replay buffer is full.

        It must stay level for as long as the leak would need to add ten times `megabytes`.
        """
        value = _memory_bytes(step, "device" if finding.figures["on_device"] else "host") or 0
        if self._plateau[0] < finding.step or value > self._plateau[1] + self.megabytes * 1e6:
            self._plateau = step.row.step, value
        steps = step.row.step - self._plateau[0]
        if steps * finding.figures["bytes_per_step"] < 10 * self.megabytes * 1e6:
            return None
        return f"memory has not risen for {steps} steps"

    def check(self, step: StepView) -> Finding | None:
        """Report host or device memory whose minimum has risen steadily, by more than `megabytes` in all."""
        for (kind, _), floors in self._floors.items():
            value = _memory_bytes(step, kind)
            if value is not None and floors.add(step.row.step, value):
                (start, low), (end, high) = floors.floors[0], floors.floors[-1]
                if high - low > self.megabytes * 1e6:
                    rate = (high - low) / (end - start)
                    message = f"{kind} memory has risen steadily by {rate / 1e6:.3g} MB a step for {end - start} steps"
                    figures: Any = {"bytes_per_step": rate, "bytes": high, "on_device": kind == "device"}
                    return self.finding(step, f"{message}, to {high / 1e6:,.0f} MB", **figures)
        return None
