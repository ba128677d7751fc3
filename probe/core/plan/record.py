"""What the training thread leaves of one step: results as the kernels gave them, with nothing worked out yet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.plan.names import RowKeys
from trainprobe.core.plan.reading import Reading, Recipe
from trainprobe.core.schema.batch import NO_CALL_STATS, CallStats, Details
from trainprobe.core.schema.steps import OpenRow
from trainprobe.core.schema.tensors import TensorRow
from trainprobe.core.source import Comparison

WHOLE = -1  # the part of an optimizer that is all of it
UNSTORED_GRAD = ""  # the scope of gradients that count in the global norm, and that filters have left without a row


@dataclass(eq=False, slots=True)
class GradientRead:
    """One look at the gradients of a part of the optimizer. A later look at the same part replaces it."""

    part: int
    late: bool  # the update is over
    is_of_all: bool  # the optimizer's gradients, and not only those of one inner optimizer
    stats: Lazy[Int64s] | None = None  # only if the program may have cleared them since an earlier look

    @property
    def cleared(self) -> bool:
        return self.stats is not None and bool((now(self.stats)[schema.ZEROS] == now(self.stats)[schema.NUMEL]).all())


def standing(reads: Sequence[GradientRead], waits: bool = True) -> list[GradientRead]:
    """Return the reads that no later one replaces. Without a wait, one that may yet prove cleared replaces none."""
    kept: list[GradientRead] = []
    replaced: set[int] = set()  # the parts
    for read in reversed(reads):
        if not (is_open := callable(read.stats) and not waits) and read.cleared:
            continue
        if read.part not in replaced:
            kept.append(read)
        if not is_open:
            replaced |= {WHOLE, read.part}
    return kept[::-1]


class StepRecord:
    """Each result comes with the `GradientRead` that it rests on, if any, and counts only if that one stands."""

    tensors: Sequence[TensorRow] | None = None  # the new rows of that table, if the step has looked for any
    passes: Lazy[tuple[CallStats, Details]] | None = None
    collective_stats: Lazy[CallStats] = NO_CALL_STATS
    fingerprint: object = None  # it changes when the parameters' layouts do
    resting_checksums = 0, 0  # the sums for the frozen weights that were not read, before and after the update
    on_arrival: Callable[[], None] | None = None  # for the training thread, once the results are on the host
    device_seconds: Callable[[], float | None] | None = None  # also for that thread
    has_replaced_reads = False
    is_last = False  # as in `StepBatch`

    def __init__(self, keys: RowKeys | None, optimizer: str, step: int) -> None:
        """Without `keys` it has only rows of passes that no step has followed yet."""
        self.keys, self.optimizer, self.step, self.row = keys, optimizer, step, OpenRow()
        self.columns: dict[str, Any] = {"optimizer": optimizer, "step": step}  # of `steps`
        # Each is a function and its arguments, which may be lazy. It returns more columns.
        self.later: list[tuple[Any, ...]] = []
        self.gradient_reads: list[GradientRead] = []
        self.stats: list[tuple[GradientRead | None, str, Recipe, Lazy[Int64s]]] = []  # with the scope
        self.signals: list[tuple[GradientRead | None, Comparison, Lazy[Floats]]] = []
        self.signal_rows: list[tuple[GradientRead | None, Recipe]] = []  # these tensors get a row in `signals`
        self.rows: list[tuple[GradientRead | None, str | None, Any, str]] = []  # a table or several, rows, monitor
        self.weights_before: Reading | None = None  # of those that train

    def results(self) -> tuple[list[Any], ...]:
        return self.stats, self.signals, self.signal_rows, self.rows

    def settle(self) -> Mapping[str, Any]:
        """Fill in the columns that were left for later. This waits for the device, unless the results have arrived."""
        for function, *values in self.later:
            self.columns.update(function(*[value() if callable(value) else value for value in values]))
        self.later = []
        return self.columns
