"""What happens between two steps: calls of modules and backward passes, in the order in which they ran.

A forward pass gets its `micro_step` from the first backward pass that reaches it. That is right for accumulation,
for a pipeline's schedule and for a model that is called twice. Validation is what no backward pass reaches.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.batch import NOTHING_TRACED, Details, Int64s, Traced
from trainprobe.core.details import Attention, Units
from trainprobe.core.errors import RecordingError, describe
from trainprobe.core.protocols import PassWatch, Slot, Source
from trainprobe.core.settings import PASS_MONITORS

if TYPE_CHECKING:
    from trainprobe.core.session import Session

MOST_ROWS = 250_000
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


class Trace:
    """One for each session. Its rows go to the next step that ends, of whichever optimizer."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.vocabulary = session.sink.vocabulary
        self._watch: PassWatch | None = None
        self._idle: dict[tuple[Any, ...], Int64s] = {}
        self._clear()

    def _clear(self) -> None:
        self._calls: list[Call] = []
        self._rows: list[tuple[Call, int, int, int, Int64s]] = []  # with micro-step (or -1), scope and item
        self._attention: list[tuple[Call, int, Sequence[Any]]] = []
        self._peaks: list[tuple[Call, str, str, Any]] = []
        self._passes: Counter[int] = Counter()  # that have ended, by stage
        self._stages_in_pass: set[int] = set()
        self.omitted: dict[tuple[str, str], None] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        """A fault of ours inside a pass costs rows, and is reported when the step ends."""
        if not isinstance(error, Exception) or isinstance(error, RecordingError):
            return False
        self.omit("*", f"a pass cannot be read: {describe(error)}")
        return True

    def arm(self) -> None:
        """Follow the passes of the coming step, or stop following them, as the settings say."""
        session = self._session
        if not session.recorders or PASS_MONITORS.isdisjoint(session.settings.monitors):
            self.close()
            return
        sources = [recorder.source for recorder in session.recorders]
        self._watch = self._watch or sources[0].pass_watch(self)
        self._watch.arm(sources, session.settings, any(recorder.due for recorder in session.recorders))

    def close(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()
            self._idle.clear()
            self._clear()

    @property
    def begun(self) -> bool:
        return any(call.forward.counts for call in self._calls)

    def omit(self, name: str, reason: str) -> None:
        self.omitted[name, reason] = None

    def forward(self, stage: int, trains: bool) -> Forward:
        if not trains and len(self._rows) > MOST_ROWS // 2:  # a long validation must not crowd the step out
            self._drop_uncounted()
        return Forward(self._passes[stage], trains)

    def call(self, slot: Slot, name: int, forward: Forward) -> Call:
        call = Call(slot, name, forward)
        if self._has_room(self._calls):
            self._calls.append(call)
        return call

    def reach(self, call: Call) -> int:
        """The backward pass under way has come to `call`. Returns the pass's number."""
        stage, forward = call.slot.vpp_stage, call.forward
        self._stages_in_pass.add(stage)
        if not forward.reached:
            forward.reached, forward.micro_step = True, self._passes[stage]
        return self._passes[stage]

    def end_pass(self) -> None:
        self._passes.update(self._stages_in_pass)
        self._stages_in_pass.clear()

    def add(self, call: Call, micro_step: int, scope: int, item: int, stats: Int64s) -> None:
        """`micro_step` is -1 for a row of the forward pass."""
        if self._has_room(self._rows):
            self._rows.append((call, micro_step, scope, item, stats))

    def add_attention(self, call: Call, keys: int, sums: Sequence[Any]) -> None:
        if self._has_room(self._attention):
            self._attention.append((call, keys, sums))

    def add_peaks(self, call: Call, scope: str, item: str, fired: Any) -> None:
        if self._has_room(self._peaks):
            self._peaks.append((call, scope, item, fired))

    def _has_room(self, rows: list[Any]) -> bool:
        if len(rows) >= MOST_ROWS:
            self.omit("*", f"the later passes are left out: a step holds at most {MOST_ROWS:,} of their rows")
        return len(rows) < MOST_ROWS

    def _count_feeders(self) -> None:
        """A call with no gradients is part of training if its result goes straight into a call that is."""
        given, made = self.vocabulary.scopes.code(schema.INPUT), self.vocabulary.scopes.code(schema.OUTPUT)
        taken: dict[int, Forward] = {}
        for call, _, scope, _, stats in () if all(c.forward.counts for c in self._calls) else reversed(self._rows):
            if scope == given and call.forward.counts:
                taken[int(stats[schema.CHECKSUM])] = call.forward
            elif scope == made and call.forward.is_part and not call.forward.counts and stats[schema.CHECKSUM] in taken:
                call.forward.reached, call.forward.micro_step = True, taken[stats[schema.CHECKSUM]].micro_step

    def _drop_uncounted(self) -> None:
        self._calls = [call for call in self._calls if call.forward.counts]
        self._rows = [row for row in self._rows if row[0].forward.counts]
        self._attention = [row for row in self._attention if row[0].forward.counts]
        self._peaks = [row for row in self._peaks if row[0].forward.counts]

    def discard(self) -> None:
        if self._watch is not None:
            self._clear()

    def take(self, source: Source | None) -> tuple[Traced, Details, list[tuple[str, str]]]:
        """The rows of a step of `source` that has ended, and the names that are missing from them with the reason."""
        if self._watch is None:
            return NOTHING_TRACED, {}, []
        with self:
            self._watch.end_step(source)
        self._count_feeders()
        self._drop_uncounted()
        counts: dict[tuple[int, int, int], int] = {}
        for call in self._calls:
            key = call.name, call.slot.vpp_stage, call.forward.micro_step
            call.index = counts[key] = counts.get(key, -1) + 1
        keys = [
            (call.slot.vpp_stage, call.name, scope, call.forward.micro_step if micro < 0 else micro, call.index, item)
            for call, micro, scope, item, _ in self._rows
        ]
        stats = np.array([row[4] for row in self._rows], np.int64).reshape(-1, len(schema.STAT_VALUES))
        traced = Traced(np.array(keys, np.int32).reshape(-1, 6).T.copy(), stats.T.copy())
        details: dict[str, Sequence[Any]] = {"attention": self._attention_rows(), "units": self._unit_rows()}
        omitted = list(self.omitted)
        self._clear()
        return traced, {table: rows for table, rows in details.items() if rows}, omitted

    def _attention_rows(self) -> list[Attention]:
        rows, counts = [], Counter[tuple[Slot, int]]()
        for call, keys, (largest, entropy, queries) in self._attention:
            slot, micro, queries = call.slot, call.forward.micro_step, int(queries)
            values = (float(largest), float(entropy) / queries) if queries else (None, None)
            rows.append(Attention(micro, slot.vpp_stage, slot.name, counts[slot, micro], queries, keys, *values))
            counts[slot, micro] += 1
        return rows

    def _unit_rows(self) -> list[Units]:
        fired: dict[tuple[Any, ...], Any] = {}
        for call, scope, item, flags in self._peaks:
            flags = np.asarray(flags.cpu() if hasattr(flags, "cpu") else flags)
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
