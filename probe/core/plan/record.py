"""The raw record that the training thread makes of one step: the kernels' results, not yet decoded into rows."""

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

WHOLE = -1  # the part number that stands for the whole optimizer
UNSTORED_GRAD = ""  # the scope of gradients that count in the global norm, and that filters have left without a row


@dataclass(eq=False, slots=True)
class GradientRead:
    """One read of the gradients of a part of the optimizer. A later read of the same part replaces it."""

    part: int
    late: bool  # whether it was made after the update
    is_of_all: bool  # whether it covers all the optimizer's gradients, and not only those of one inner optimizer
    stats: Lazy[Int64s] | None = None  # set only if the program may have zeroed the gradients since an earlier read

    @property
    def cleared(self) -> bool:
        """Whether the gradients are known to have been all zero, as after `zero_grad`. This may wait for a device."""
        return self.stats is not None and bool((now(self.stats)[schema.ZEROS] == now(self.stats)[schema.NUMEL]).all())


def unreplaced_reads(reads: Sequence[GradientRead], waits: bool = True) -> list[GradientRead]:
    """Return the gradient reads that no later read replaces, without those that found only zeroed gradients.

    With `waits=False`, a read whose statistics are still on the device is kept, and replaces no other.
    """
    survivors: list[GradientRead] = []
    replaced_parts: set[int] = set()
    for read in reversed(reads):
        if not (is_pending := callable(read.stats) and not waits) and read.cleared:
            continue
        if read.part not in replaced_parts:
            survivors.append(read)
        if not is_pending:
            replaced_parts |= {WHOLE, read.part}
    return survivors[::-1]


class StepRecord:
    """The raw results of one step, before they are decoded into rows.

    Each result is stored with the `GradientRead` that it came from, if any, and is dropped if that read is replaced.
    """

    tensors: Sequence[TensorRow] | None = None  # the new rows of the table `tensors`, if the step has looked for any
    passes: Lazy[tuple[CallStats, Details]] | None = None
    collective_stats: Lazy[CallStats] = NO_CALL_STATS
    fingerprint: object = None  # it changes when the parameters' layouts do
    resting_checksums = 0, 0  # the sums for the frozen weights that were not read, before and after the update
    on_arrival: Callable[[], None] | None = None  # called in the training thread, once the results are on the host
    device_seconds: Callable[[], float | None] | None = None  # also called in the training thread
    has_replaced_reads = False
    is_last = False  # whether these are rows of passes that no update will ever follow

    def __init__(self, keys: RowKeys | None, optimizer: str, step: int) -> None:
        """Start an empty record. Without `keys`, it holds only rows of passes that no step has followed yet."""
        self.keys, self.optimizer, self.step, self.row = keys, optimizer, step, OpenRow()
        self.columns: dict[str, Any] = {"optimizer": optimizer, "step": step}  # the step's row in the table `steps`
        # Deferred columns. Each entry is a function that returns more columns, and its arguments, which may be lazy.
        self.later: list[tuple[Any, ...]] = []
        self.gradient_reads: list[GradientRead] = []
        self.stats: list[tuple[GradientRead | None, str, Recipe, Lazy[Int64s]]] = []  # with the scope
        self.signals: list[tuple[GradientRead | None, Comparison, Lazy[Floats]]] = []
        self.signal_rows: list[tuple[GradientRead | None, Recipe]] = []  # these tensors get a row in `signals`
        # the table's name (None if the rows are by table), the rows, and the monitor
        self.rows: list[tuple[GradientRead | None, str | None, Any, str]] = []
        self.weights_before: Reading | None = None  # the trainable weights before the update

    def results(self) -> tuple[list[Any], ...]:
        """Return the four lists of results that monitors append to."""
        return self.stats, self.signals, self.signal_rows, self.rows

    def settle(self) -> Mapping[str, Any]:
        """Compute the deferred columns, and return all the step's columns. This may wait for the device."""
        for function, *values in self.later:
            self.columns.update(function(*[value() if callable(value) else value for value in values]))
        self.later = []
        return self.columns
