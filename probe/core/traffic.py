"""The collectives of a step. Each call is stored as it is made, since the step of a hang never ends."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.batch import NOTHING_TRACED, Collective, Traced
from trainprobe.core.errors import describe
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.protocols import CollectiveWatch
from trainprobe.core.trace import MOST_ROWS

if TYPE_CHECKING:
    from trainprobe.core.session import Session

_MOST_WAITS = 8  # in a step
_MOST_KNOWN = 100_000


class Traffic:
    """One for each session. Any thread may tell it of a call, and it never raises into one."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._watch: CollectiveWatch | None = None
        self._lock = threading.RLock()
        self._known: set[Hashable] = set()
        self._steps = 0
        self.due = False
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._rows: list[tuple[tuple[int, ...], Any]] = []
            self._omitted: dict[tuple[str, str], None] = {}
            self._began, self._waits, self.calls = time.perf_counter(), 0, 0
            self._steps += 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.omit("*", f"a collective cannot be read: {describe(error)}")
        return isinstance(error, Exception)

    def arm(self) -> None:
        session = self._session
        if not session.recorders or "collective" not in session.settings.monitors:
            self.close()
            return
        self._watch = self._watch or session.recorders[0].source.collective_watch(self)
        self.due = any(recorder.due for recorder in session.recorders)

    def close(self) -> None:
        watch, self._watch, self.due = self._watch, None, False
        if watch is not None:
            watch.close()

    def omit(self, name: str, reason: str) -> None:
        self._omitted[name, reason] = None

    def call(
        self, kind: str, group: str, ranks: str, detail: str | None, numel: int, dtype: str | None, site: str | None
    ) -> tuple[int, int, int]:
        """Returns what stands for the call in `add`."""
        session, recorder = self._session, self._session.recorders[0]
        with self._lock:
            number, self.calls = self.calls, self.calls + 1
            # A call that does not match its peers' may abort the process, so one of a new form is written first.
            form = kind, group, detail, numel, dtype, site
            urgent = form not in self._known and self._waits < _MOST_WAITS and len(self._known) < _MOST_KNOWN
            if urgent:
                self._known.add(form)
                self._waits += 1
        keys = recorder.source.label, recorder.coming(), number
        row = Collective(*keys, kind, group, ranks, detail, numel, dtype, time.perf_counter() - self._began, site)
        session.sink.called(row, urgent)
        return self._steps, session.sink.vocabulary.names.code(kind), number

    def add(self, call: tuple[int, int, int], scope: str, stats: Sequence[Any]) -> None:
        (step, name, number), vocabulary = call, self._session.sink.vocabulary
        with self._lock:
            if len(self._rows) + len(stats) > MOST_ROWS:
                self.omit("*", f"the later collectives are left out: a step holds at most {MOST_ROWS:,} of their rows")
            elif step == self._steps:
                keys = 0, name, vocabulary.scopes.code(scope), -1, number
                self._rows += [((*keys, vocabulary.items.code(str(item))), one) for item, one in enumerate(stats)]

    def take(self, omit: Callable[[str, str], None]) -> Lazy[Traced]:
        if self._watch is None:
            return NOTHING_TRACED
        with self:
            self._watch.end_step()
        with self._lock:
            rows, omitted = sorted(self._rows, key=lambda row: row[0][4]), list(self._omitted)
        for name, reason in omitted:
            omit(name, reason)
        keys = np.array([row[0] for row in rows], np.int32).reshape(-1, 6)
        size = len(schema.STAT_VALUES)
        return lambda: Traced(
            keys.T.copy(), np.array([now(row[1]) for row in rows], np.int64).reshape(-1, size).T.copy()
        )
