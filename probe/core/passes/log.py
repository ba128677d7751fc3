"""Logs the module calls and backward passes between two steps, in the order in which they ran.

A forward pass gets its `micro_step` from the first backward pass that reaches it. That is right for gradient
accumulation, for a pipeline's schedule and for a model that is called twice. Validation is what no backward pass
reaches.
"""

import time
from collections import Counter
from types import TracebackType
from typing import Any

from trainprobe.core.arrays import Int64s
from trainprobe.core.errors import RecordingError, describe
from trainprobe.core.lazy import Lazy
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.passes.rows import Forward, MakeRows, ModuleCall, PassRows
from trainprobe.core.schema.batch import Vocabulary

MOST_ROWS = 250_000


class PassLog:
    """Collects a session's rows from passes. They go to the next step that ends, of whichever optimizer.

    Code inside a pass runs under `with log:`. An error there costs rows, and is reported when the step ends.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.seconds: float | None = None  # spent under `with log:`, while a step is timed
        self._entered_at = 0.0
        self.clear()

    def clear(self) -> None:
        self.rows = PassRows(self.vocabulary)
        self.omitted: dict[tuple[str, str], None] = {}
        self._ended_passes: Counter[int] = Counter()  # by pipeline stage
        self._stages_in_pass: set[int] = set()

    def __enter__(self) -> None:
        if self.seconds is not None:
            self._entered_at = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if self.seconds is not None and self._entered_at:
            self.seconds, self._entered_at = self.seconds + time.perf_counter() - self._entered_at, 0.0
        if error is None or not isinstance(error, Exception) or isinstance(error, RecordingError):
            return False
        self.omit("*", f"a pass cannot be read: {describe(error)}")
        return True

    @property
    def begun(self) -> bool:
        """Whether the coming step already has a module call that counts as training."""
        return any(call.forward.counts for call in self.rows.calls)

    def omit(self, name: str, reason: str) -> None:
        """Note that rows for `name` are missing, and why."""
        self.omitted[name, reason] = None

    def forward(self, stage: int, trains: bool) -> Forward:
        """Return a new forward pass of a pipeline stage. If validation has half filled the log, drop its rows first."""
        if not trains and len(self.rows.rows) > MOST_ROWS // 2:  # a long validation must not crowd the step out
            self.rows.drop_uncounted()
        return Forward(self._ended_passes[stage], trains)

    def call(self, fqn: QualifiedName, name: int, forward: Forward) -> ModuleCall:
        """Log a new call of a module, and return it. `name` is the vocabulary's code for the module's name."""
        call = ModuleCall(fqn, name, forward)
        if self._has_space(self.rows.calls):
            self.rows.calls.append(call)
        return call

    def reach(self, call: ModuleCall) -> int:
        """Note that the running backward pass has reached `call`, and return that pass's micro-step number."""
        stage, forward = call.fqn.vpp_stage, call.forward
        self._stages_in_pass.add(stage)
        if not forward.reached:
            forward.reached, forward.micro_step = True, self._ended_passes[stage]
        return self._ended_passes[stage]

    def count_anew(self) -> None:
        """Restart the numbering of backward passes from 0."""
        self._ended_passes.clear()

    def end_pass(self) -> None:
        """Count a finished backward pass for each pipeline stage that it has reached."""
        self._ended_passes.update(self._stages_in_pass)
        self._stages_in_pass.clear()

    def add(self, call: ModuleCall, micro_step: int, scope: int, item: int, stats: Lazy[Int64s]) -> None:
        """Log one tensor's statistics for a module call. `micro_step` is -1 for a row of the forward pass."""
        if self._has_space(self.rows.rows):
            self.rows.rows.append((call, micro_step, scope, item, stats))

    def add_detail(self, table: str, make_rows: MakeRows, call: ModuleCall, *values: Any) -> None:
        """Log an entry for a table other than `stats`.

        Once the step's results are on the host, `make_rows` gets all the table's entries whose calls count as training.
        """
        entries = self.rows.details.setdefault(table, (make_rows, []))[1]
        if self._has_space(entries):
            entries.append((call, *values))

    def _has_space(self, rows: list[Any]) -> bool:
        """Return whether the list may take another row. If it is full, record an omission."""
        if len(rows) >= MOST_ROWS:
            self.omit("*", f"the later passes are left out: a step holds at most {MOST_ROWS:,} of their rows")
        return len(rows) < MOST_ROWS
