"""Detects updates that an optimizer has counted, but that none of trainprobe's hooks saw."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainprobe.core.lazy import Lazy, now

REASON = "the optimizer has counted updates that were not seen, or was given a later checkpoint in place"


@dataclass(slots=True)
class Count:
    """A snapshot of an optimizer's own count of its updates.

    Some optimizers add more than 1 in a step, so only the change between two steps is used.
    """

    updates: Sequence[Lazy[float | None]]  # the count is the highest of these
    owners: Sequence[object] = ()  # objects that are replaced along with the state, or None for one not made yet
    weight: Lazy[int | None] = None  # a weight's checksum, if the count may also move without an update
    shows_loads: bool = False  # whether loading a checkpoint is sure to change `owners`


def highest(counts: Iterable[float | None]) -> int | None:
    """Return the highest finite count as an integer, or None if there is none."""
    largest = max((count for count in counts if count is not None and math.isfinite(count)), default=None)
    return None if largest is None else int(largest)


def between(earlier: Count | None, later: Count, updating: bool = True) -> Lazy[int]:
    """Return how many updates the optimizer counted between two snapshots; 0 if its state was replaced.

    With `updating=False`, return instead how far the count moved while the weights stayed the same.
    """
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
