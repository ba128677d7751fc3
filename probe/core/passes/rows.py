"""The raw results of one step's passes, which become rows once their values are on the host."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.schema.batch import CallStats, Details, Vocabulary


@dataclass(slots=True, eq=False)
class Forward:
    """One call of an outermost module. Unless it `trains`, it is recorded only if a backward pass reaches it."""

    micro_step: int
    trains: bool
    reached: bool = False
    is_part: bool = False  # whether the module is a part of a model that is in training mode

    @property
    def counts(self) -> bool:
        """Whether this forward pass is part of training, so that its rows are kept."""
        return self.trains or self.reached


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module.

    `index` is its place among the module's calls in the micro-step, which is known once the step has ended.
    """

    fqn: QualifiedName
    name: int
    forward: Forward
    index: int = 0


RowTarget = tuple[ModuleCall, str, str]  # with a scope and an item
Entries = list[tuple[Any, ...]]  # each starts with its `ModuleCall`
MakeRows = Callable[[Entries], Sequence[Any]]


class PassRows:
    """Holds the module calls, statistics and other tables' entries of one step's passes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.calls: list[ModuleCall] = []
        self.rows: list[tuple[ModuleCall, int, int, int, Lazy[Int64s]]] = []  # with micro-step (or -1), scope and item
        self.details: dict[str, tuple[MakeRows, Entries]] = {}  # by table

    def _count_calls_that_feed_training(self) -> None:
        """Count a call without gradients as training if its output is, by checksum, the input of a training call."""
        input_scope, output_scope = (
            self.vocabulary.scopes.code(schema.INPUT),
            self.vocabulary.scopes.code(schema.OUTPUT),
        )
        forward_by_input: dict[int, Forward] = {}
        for call, _, scope, _, lazy in (
            () if all(logged.forward.counts for logged in self.calls) else reversed(self.rows)
        ):
            stats = now(lazy)
            if scope == input_scope and call.forward.counts:
                forward_by_input[int(stats[schema.CHECKSUM])] = call.forward
            elif (
                scope == output_scope
                and call.forward.is_part
                and not call.forward.counts
                and stats[schema.CHECKSUM] in forward_by_input
            ):
                call.forward.reached, call.forward.micro_step = (
                    True,
                    forward_by_input[stats[schema.CHECKSUM]].micro_step,
                )

    def drop_uncounted(self) -> None:
        """Drop the calls that are no part of training, with their rows."""
        self.calls = [call for call in self.calls if call.forward.counts]
        self.rows = [row for row in self.rows if row[0].forward.counts]
        for _, entries in self.details.values():
            entries[:] = [entry for entry in entries if entry[0].forward.counts]

    def finish(self, scopes: Iterable[str], tables: Collection[str]) -> tuple[CallStats, Details]:
        """Return the step's statistics in these scopes and its rows of these tables, for the training calls only."""
        self._count_calls_that_feed_training()
        self.drop_uncounted()
        counts: dict[tuple[int, int, int], int] = {}
        for call in self.calls:
            key = call.name, call.fqn.vpp_stage, call.forward.micro_step
            call.index = counts[key] = counts.get(key, -1) + 1
        codes = set(map(self.vocabulary.scopes.code, scopes))
        rows = [row for row in self.rows if row[2] in codes]
        keys = [
            (call.fqn.vpp_stage, call.name, scope, call.forward.micro_step if micro < 0 else micro, call.index, item)
            for call, micro, scope, item, _ in rows
        ]
        details = {
            table: make(entries) for table, (make, entries) in self.details.items() if entries and table in tables
        }
        return CallStats.of(keys, [now(row[4]) for row in rows]), details
