"""The monitor `collective`. Each call is stored as it is made, since the step of a hang never ends."""

import threading
import time
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any

from trainprobe.core.errors import describe
from trainprobe.core.lazy import now
from trainprobe.core.monitors.base import ContinuousMonitor, MonitorContext
from trainprobe.core.monitors.step import Step
from trainprobe.core.passes.log import MOST_ROWS
from trainprobe.core.schema.batch import CallStats
from trainprobe.core.schema.details import CollectiveRow
from trainprobe.core.selection import Selection

_MOST_URGENT_WRITES = 8  # in a step
_MOST_KNOWN_FORMS = 100_000
Ticket = tuple[int, int, int]  # stands for a call: its step, the code of its kind, and its number


class CollectiveMonitor(ContinuousMonitor):
    """Fills the table `collectives`, and the scopes `comm_in` and `comm_out`.

    A framework's subclass reports each collective, from any thread, under `with self:`, which keeps the monitor's
    errors from reaching the program.
    """

    kind = "collective"

    def read_results(self) -> None:
        """Pass to `add` the collectives' results that are still unread at the end of a step."""
        raise NotImplementedError

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        self._sink, self._coming_step, self.reader = context.sink, context.coming_step, context.sources()[0].reader
        self._lock = threading.RLock()
        self._known_forms: set[Hashable] = set()
        self._steps, self.due = 0, False
        self._begin_step()
        undo.callback(setattr, self, "due", False)

    def arm(self, selection: Selection, due: bool) -> None:
        self.due = due

    def step_ended(self, optimizer: str) -> None:
        self._begin_step()

    def _begin_step(self) -> None:
        """Clear the rows, omissions and counters for the next step."""
        with self._lock:
            self._rows: list[tuple[tuple[int, ...], Any]] = []
            self._omitted: dict[tuple[str, str], None] = {}
            self._step_began, self._urgent_writes, self.calls = time.perf_counter(), 0, 0
            self._steps += 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.omit("*", f"a collective cannot be read: {describe(error)}")
        return isinstance(error, Exception)

    def omit(self, name: str, reason: str) -> None:
        """Note that rows for `name` are missing, and why."""
        self._omitted[name, reason] = None

    def call(
        self, kind: str, group: str, ranks: str, detail: str | None, numel: int, dtype: str | None, site: str | None
    ) -> Ticket:
        """Store a collective's row at once, and return the ticket with which `add` records its tensors."""
        with self._lock:
            number, self.calls = self.calls, self.calls + 1
            # A call that does not match its peers' may abort the process, so one of a new form is written first.
            form = kind, group, detail, numel, dtype, site
            urgent = (
                form not in self._known_forms
                and self._urgent_writes < _MOST_URGENT_WRITES
                and len(self._known_forms) < _MOST_KNOWN_FORMS
            )
            if urgent:
                self._known_forms.add(form)
                self._urgent_writes += 1
        keys, called_s = (*self._coming_step(), number), time.perf_counter() - self._step_began
        self._sink.called(CollectiveRow(*keys, kind, group, ranks, detail, numel, dtype, called_s, site), urgent)
        return self._steps, self._sink.vocabulary.names.code(kind), number

    def add(self, ticket: Ticket, scope: str, tensors: Sequence[Any]) -> None:
        """Record the statistics of a collective's input or output tensors, unless its step has already ended."""
        (step, name, number), vocabulary = ticket, self._sink.vocabulary
        stats = list(map(self.reader.stats_of, tensors))
        with self._lock:
            if len(self._rows) + len(stats) > MOST_ROWS:
                self.omit("*", f"the later collectives are left out: a step holds at most {MOST_ROWS:,} of their rows")
            elif step == self._steps:
                keys = 0, name, vocabulary.scopes.code(scope), -1, number
                self._rows += [
                    ((*keys, vocabulary.items.code(str(item))), tensor_stats) for item, tensor_stats in enumerate(stats)
                ]

    def after_step(self, step: Step) -> None:
        """Add the statistics of the step's collectives to its record, in call order, and report the omissions."""
        with self:
            self.read_results()
        with self._lock:
            rows, omitted = sorted(self._rows, key=lambda row: row[0][4]), list(self._omitted)
        for name, reason in omitted:
            step.reporting.omit(name, reason)
        step.moment.record.collective_stats = lambda: CallStats.of(
            [row[0] for row in rows], [now(row[1]) for row in rows]
        )
