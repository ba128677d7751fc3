"""What happens between two steps: calls of modules and backward passes, in the order in which they ran.

A forward pass gets its `micro_step` from the first backward pass that reaches it. That is right for accumulation,
for a pipeline's schedule and for a model that is called twice. Validation is what no backward pass reaches.
"""

import time
from collections import Counter
from types import TracebackType
from typing import Any

from trainprobe.core.arrays import Int64s
from trainprobe.core.errors import RecordingError, describe
from trainprobe.core.lazy import Lazy
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.passes.rows import Call, Forward, MakeRows, PassRows
from trainprobe.core.schema.batch import Vocabulary

MOST_ROWS = 250_000


class PassLog:
    """One for each session. Its rows go to the next step that ends, of whichever optimizer.

    Code inside a pass runs under `with log:`. A fault there costs rows, and is reported when the step ends.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.seconds: float | None = None  # spent under `with log:`, while a step is timed
        self._entered = 0.0
        self.clear()

    def clear(self) -> None:
        self.rows = PassRows(self.vocabulary)
        self.omitted: dict[tuple[str, str], None] = {}
        self._passes: Counter[int] = Counter()  # that have ended, by stage
        self._stages_in_pass: set[int] = set()

    def __enter__(self) -> None:
        if self.seconds is not None:
            self._entered = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if self.seconds is not None and self._entered:
            self.seconds, self._entered = self.seconds + time.perf_counter() - self._entered, 0.0
        if error is None or not isinstance(error, Exception) or isinstance(error, RecordingError):
            return False
        self.omit("*", f"a pass cannot be read: {describe(error)}")
        return True

    @property
    def begun(self) -> bool:
        return any(call.forward.counts for call in self.rows.calls)

    def omit(self, name: str, reason: str) -> None:
        self.omitted[name, reason] = None

    def forward(self, stage: int, trains: bool) -> Forward:
        if not trains and len(self.rows.rows) > MOST_ROWS // 2:  # a long validation must not crowd the step out
            self.rows.drop_uncounted()
        return Forward(self._passes[stage], trains)

    def call(self, fqn: QualifiedName, name: int, forward: Forward) -> Call:
        call = Call(fqn, name, forward)
        if self._has_space(self.rows.calls):
            self.rows.calls.append(call)
        return call

    def reach(self, call: Call) -> int:
        """The backward pass under way has come to `call`. Returns the pass's number."""
        stage, forward = call.fqn.vpp_stage, call.forward
        self._stages_in_pass.add(stage)
        if not forward.reached:
            forward.reached, forward.micro_step = True, self._passes[stage]
        return self._passes[stage]

    def count_anew(self) -> None:
        self._passes.clear()

    def end_pass(self) -> None:
        self._passes.update(self._stages_in_pass)
        self._stages_in_pass.clear()

    def add(self, call: Call, micro_step: int, scope: int, item: int, stats: Lazy[Int64s]) -> None:
        """`micro_step` is -1 for a row of the forward pass."""
        if self._has_space(self.rows.rows):
            self.rows.rows.append((call, micro_step, scope, item, stats))

    def add_detail(self, table: str, make_rows: MakeRows, call: Call, *values: Any) -> None:
        """Once the step's results are on the host, `make_rows` gets all such entries whose calls count."""
        entries = self.rows.details.setdefault(table, (make_rows, []))[1]
        if self._has_space(entries):
            entries.append((call, *values))

    def _has_space(self, rows: list[Any]) -> bool:
        if len(rows) >= MOST_ROWS:
            self.omit("*", f"the later passes are left out: a step holds at most {MOST_ROWS:,} of their rows")
        return len(rows) < MOST_ROWS
