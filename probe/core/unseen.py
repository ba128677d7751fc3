"""Noticing updates that an optimizer has counted, and that no hook of ours saw."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainprobe.core.lazy import Lazy, now

REASON = "the optimizer has counted updates that were not seen, or was given a later checkpoint in place"


@dataclass(slots=True)
class Count:
    """An optimizer's own count of its updates. Some add more than 1 in a step, so it is compared only between steps."""

    updates: Sequence[Lazy[float | None]]  # the highest is the count
    owners: Sequence[object] = ()  # objects that are replaced along with the state, or None for one not made yet
    weight: Lazy[int | None] = None  # the checksum of one, where a count may also move without an update
    shows_loads: bool = False  # whether a checkpoint is sure to change `owners`


def highest(counts: Iterable[float | None]) -> int | None:
    known = max((count for count in counts if count is not None and math.isfinite(count)), default=None)
    return None if known is None else int(known)


def between(earlier: Count | None, later: Count, updating: bool = True) -> Lazy[int]:
    """Return how far the count has moved with updates, or else without any."""
    if earlier is None or earlier.updates == later.updates or len(earlier.owners) != len(later.owners):
        return 0
    for old, new in zip(earlier.owners, later.owners, strict=True):
        if old is not None and old is not new:
            return 0

    def difference() -> int:
        before, after = [*map(now, earlier.updates)], [*map(now, later.updates)]
        weights: list[int | None] = [now(earlier.weight), now(later.weight)]
        if before == after or (weights[0] is None or weights[0] != weights[1]) != updating:
            return 0
        return max((highest(after) or 0) - (highest(before) or 0), 0)

    is_lazy = True in map(callable, (*earlier.updates, earlier.weight, *later.updates, later.weight))
    return difference if is_lazy else difference()
