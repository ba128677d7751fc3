"""What the passes of one step have left, and the rows that it makes once its values are on the host."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.batch import Details, Int64s, Traced, Vocabulary
from trainprobe.core.details import Attention, Units
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.protocols import Slot

DEAD_AFTER = 10  # steps


@dataclass(slots=True, eq=False)
class Forward:
    """The call of an outermost module. Unless it `trains`, it counts only if a backward pass reaches it."""

    micro_step: int
    trains: bool
    reached: bool = False
    is_part: bool = False  # of a model that is training

    @property
    def counts(self) -> bool:
        return self.trains or self.reached


@dataclass(slots=True, eq=False)
class Call:
    """`index` is its place among the module's calls in the micro-step, which is known once the step has ended."""

    slot: Slot
    name: int
    forward: Forward
    index: int = 0


class Gathered:
    def __init__(self, vocabulary: Vocabulary, idle: dict[tuple[Any, ...], Int64s]) -> None:
        """`idle` lasts from step to step: for how many each unit has not fired."""
        self.vocabulary, self._idle = vocabulary, idle
        self.calls: list[Call] = []
        self.rows: list[tuple[Call, int, int, int, Lazy[Int64s]]] = []  # with micro-step (or -1), scope and item
        self.attention: list[tuple[Call, int, Sequence[Any]]] = []
        self.peaks: list[tuple[Call, str, str, Any]] = []

    def _count_feeders(self) -> None:
        """A call with no gradients is part of training if its result goes straight into a call that is."""
        given, made = self.vocabulary.scopes.code(schema.INPUT), self.vocabulary.scopes.code(schema.OUTPUT)
        taken: dict[int, Forward] = {}
        for call, _, scope, _, lazy in () if all(c.forward.counts for c in self.calls) else reversed(self.rows):
            stats = now(lazy)
            if scope == given and call.forward.counts:
                taken[int(stats[schema.CHECKSUM])] = call.forward
            elif scope == made and call.forward.is_part and not call.forward.counts and stats[schema.CHECKSUM] in taken:
                call.forward.reached, call.forward.micro_step = True, taken[stats[schema.CHECKSUM]].micro_step

    def drop_uncounted(self) -> None:
        self.calls = [call for call in self.calls if call.forward.counts]
        self.rows = [row for row in self.rows if row[0].forward.counts]
        self.attention = [row for row in self.attention if row[0].forward.counts]
        self.peaks = [row for row in self.peaks if row[0].forward.counts]

    def finish(self) -> tuple[Traced, Details]:
        self._count_feeders()
        self.drop_uncounted()
        counts: dict[tuple[int, int, int], int] = {}
        for call in self.calls:
            key = call.name, call.slot.vpp_stage, call.forward.micro_step
            call.index = counts[key] = counts.get(key, -1) + 1
        keys = [
            (call.slot.vpp_stage, call.name, scope, call.forward.micro_step if micro < 0 else micro, call.index, item)
            for call, micro, scope, item, _ in self.rows
        ]
        stats = np.array([now(row[4]) for row in self.rows], np.int64).reshape(-1, len(schema.STAT_VALUES))
        traced = Traced(np.array(keys, np.int32).reshape(-1, 6).T.copy(), stats.T.copy())
        details: dict[str, Sequence[Any]] = {"attention": self._attention_rows(), "units": self._unit_rows()}
        return traced, {table: rows for table, rows in details.items() if rows}

    def _attention_rows(self) -> list[Attention]:
        rows, counts = [], Counter[tuple[Slot, int]]()
        for call, keys, sums in self.attention:
            largest, entropy, queries = (now(value).item() for value in sums)
            slot, micro, queries = call.slot, call.forward.micro_step, int(queries)
            values = (float(largest), float(entropy) / queries) if queries else (None, None)
            rows.append(Attention(micro, slot.vpp_stage, slot.name, counts[slot, micro], queries, keys, *values))
            counts[slot, micro] += 1
        return rows

    def _unit_rows(self) -> list[Units]:
        fired: dict[tuple[Any, ...], Any] = {}
        for call, scope, item, flags in self.peaks:
            flags = now(flags)
            key = call.slot.vpp_stage, call.slot.name, scope, call.index, item, len(flags)
            fired[key] = fired.get(key, False) | flags
        rows = []
        for key, flags in fired.items():
            idle = np.where(flags, 0, self._idle.pop(key, 0) + 1)
            self._idle[key] = idle
            rows.append(Units._make([*key, int(np.count_nonzero(idle)), int(np.count_nonzero(idle >= DEAD_AFTER))]))
        while len(self._idle) > 10_000:  # the least lately used go first
            del self._idle[next(iter(self._idle))]
        return rows
