"""What happens between two steps: calls of modules and backward passes, in the order in which they ran.

A forward pass gets its `micro_step` from the first backward pass that reaches it. That is right for accumulation,
for a pipeline's schedule and for a model that is called twice. Validation is what no backward pass reaches.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trainprobe.core.batch import NOTHING_TRACED, Details, Int64s, Traced
from trainprobe.core.errors import RecordingError, describe
from trainprobe.core.gathered import Call, Forward, Gathered
from trainprobe.core.lazy import Lazy
from trainprobe.core.protocols import PassWatch, Slot, Source
from trainprobe.core.settings import PASS_MONITORS

if TYPE_CHECKING:
    from trainprobe.core.session import Session

MOST_ROWS = 250_000


class Trace:
    """One for each session. Its rows go to the next step that ends, of whichever optimizer."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.vocabulary = session.sink.vocabulary
        self._watch: PassWatch | None = None
        self._idle: dict[tuple[Any, ...], Int64s] = {}
        self._clear()

    def _clear(self) -> None:
        self._gathered = Gathered(self.vocabulary, self._idle)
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
        return any(call.forward.counts for call in self._gathered.calls)

    def omit(self, name: str, reason: str) -> None:
        self.omitted[name, reason] = None

    def forward(self, stage: int, trains: bool) -> Forward:
        if not trains and len(self._gathered.rows) > MOST_ROWS // 2:  # a long validation must not crowd the step out
            self._gathered.drop_uncounted()
        return Forward(self._passes[stage], trains)

    def call(self, slot: Slot, name: int, forward: Forward) -> Call:
        call = Call(slot, name, forward)
        if self._has_room(self._gathered.calls):
            self._gathered.calls.append(call)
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

    def add(self, call: Call, micro_step: int, scope: int, item: int, stats: Lazy[Int64s]) -> None:
        """`micro_step` is -1 for a row of the forward pass."""
        if self._has_room(self._gathered.rows):
            self._gathered.rows.append((call, micro_step, scope, item, stats))

    def add_attention(self, call: Call, keys: int, sums: Sequence[Any]) -> None:
        if self._has_room(self._gathered.attention):
            self._gathered.attention.append((call, keys, list(map(self._fetch, sums))))

    def add_peaks(self, call: Call, scope: str, item: str, fired: Any) -> None:
        if self._has_room(self._gathered.peaks):
            self._gathered.peaks.append((call, scope, item, self._fetch(fired)))

    def _fetch(self, tensor: Any) -> Lazy[Any]:
        return self._session.recorders[0].source.meter.fetch(tensor)

    def _has_room(self, rows: list[Any]) -> bool:
        if len(rows) >= MOST_ROWS:
            self.omit("*", f"the later passes are left out: a step holds at most {MOST_ROWS:,} of their rows")
        return len(rows) < MOST_ROWS

    def discard(self) -> None:
        if self._watch is not None:
            self._clear()

    def take(self, source: Source | None, omit: Callable[[str, str], None]) -> Lazy[tuple[Traced, Details]]:
        """The rows of a step of `source` that has ended. `omit` is told of each name that is missing, and why."""
        if self._watch is None:
            return NOTHING_TRACED, {}
        with self:
            self._watch.end_step(source)
        gathered, omitted = self._gathered, list(self.omitted)
        self._clear()
        for name, reason in omitted:
            omit(name, reason)
        return functools.cache(gathered.finish)
