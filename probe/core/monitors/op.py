"""The monitor `op`."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.errors import describe
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.monitors.base import MonitorContext, PassMonitor
from trainprobe.core.monitors.step import Step
from trainprobe.core.passes.frames import Coverage, Frame
from trainprobe.core.passes.rows import ModuleCall
from trainprobe.core.pause import PAUSE
from trainprobe.core.schema.batch import stat_values
from trainprobe.core.schema.details import BACKWARD, FORWARD, OperationRow
from trainprobe.core.selection import Selection

STEPS_WITHOUT_STOP = 3
_LONGEST_SHOWN_LIST = 6

Measured = tuple[tuple[int, ...], str, Lazy[Int64s]]  # a tensor's shape, type and statistics


class Place(NamedTuple):
    """Where a forward operation ran."""

    call: ModuleCall | None  # of the innermost module around it
    site: str | None
    is_chosen: bool


class OpMonitor(PassMonitor):
    """Fills the table `ops` with the inputs and outputs of each operation, forward and backward.

    It is slow, so without a `stop` it records only its first three steps. A framework's subclass finds the operations,
    and gives them to `add`.
    """

    kind, table = "op", "ops"
    tables, sees_module_calls = (table,), False

    def leave(self) -> None:
        """Stop looking at this thread's operations, until its next pass."""
        raise NotImplementedError

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        self._recorded_steps: set[int] = set()
        self._outermost: ModuleCall | None = None
        self._has_no_include = True
        undo.callback(self.leave)

    def arm(self, selection: Selection, due: bool) -> None:
        self._has_no_include = not selection.include
        super().arm(selection, due and (selection.stop is not None or len(self._recorded_steps) < STEPS_WITHOUT_STOP))

    @property
    def is_watching(self) -> bool:
        return self in self.tracker.due and not PAUSE.is_on

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.tracker.depth == 1:
            self._outermost = frame.call

    def before_step(self, step: Step) -> None:
        self.leave()

    def after_step(self, step: Step) -> None:
        if self.is_watching:
            self._recorded_steps.add(step.step)

    def step_ended(self, optimizer: str) -> None:
        self._outermost = None
        self.leave()

    def check_seen(self, coverage: Coverage) -> None:
        if self.is_watching:
            coverage.report_uncalled(self.kind, self.modules)

    def met_compiled_code(self) -> None:
        """Record an omission, because operations in compiled code cannot be recorded."""
        self.tracker.omit("*", "op cannot be recorded in compiled code: run the steps that matter eagerly")

    def place(self, site: str | None) -> Place:
        """Return the place of the forward operation that is running: its innermost module call and source line."""
        frames = self.tracker.frames
        return Place(frames[-1].call, site, frames[-1].module in self.modules) if frames else self.nowhere(site)

    def nowhere(self, site: str | None = None) -> Place:
        """Return the place of an operation that belongs to no known module call."""
        return Place(None, site, self._has_no_include)

    def measure(self, values: Iterable[Any]) -> list[Measured]:
        """Return the shape, dtype and statistics of each readable tensor among the values."""
        autograd, measured = self.tracker.autograd, []
        for tensor in (value for value in values if isinstance(value, autograd.tensor_type)):
            try:
                dtype = str(tensor.dtype).rpartition(".")[2].lower()  # type: ignore[attr-defined]
                measured.append((tuple(tensor.shape), dtype, autograd.measure(tensor)))  # type: ignore[attr-defined]
            except (TypeError, ValueError, RuntimeError) as error:
                self.tracker.omit("*", f"an operation's tensor cannot be read: {describe(error).partition(': ')[2]}")
        return measured

    def add(
        self,
        place: Place,
        operation: str,
        arguments: Sequence[Any],
        inputs: list[Measured],
        outputs: list[Measured],
        node: str | None = None,
    ) -> None:
        """Log one operation with its measured inputs and outputs. `node` names the autograd node of a backward
        operation.
        """
        if outputs and (call := place.call or self._outermost) is not None:
            micro_step = None if node is None else self.tracker.reach(call)
            arguments_text = ", ".join(text for argument in arguments if (text := _argument_text(argument)) is not None)
            facts = FORWARD if node is None else BACKWARD, operation, arguments_text, node
            self.tracker.log.add_detail(self.table, _rows, call, micro_step, facts, place, inputs, outputs)


def _argument_text(value: Any) -> str | None:
    """Return a scalar, string or short list of integers as text, and otherwise None. A long list may be user data."""
    if (
        isinstance(value, list | tuple)
        and 0 < len(value) <= _LONGEST_SHOWN_LIST
        and all(type(element) is int for element in value)
    ):
        return str(list(value))
    return str(value) if isinstance(value, bool | int | float | str) else None


def _rows(entries: list[tuple[Any, ...]]) -> list[OperationRow]:
    """Turn the logged operations into rows of `ops`, one for each input and output tensor."""
    keys, stats = [], []
    for index, (call, micro_step, facts, place, inputs, outputs) in enumerate(entries):
        when = call.forward.micro_step if micro_step is None else micro_step, index
        where = call.fqn.vpp_stage, None if place.call is None else call.fqn.name, place.site
        for scope, tensors in ((schema.INPUT, inputs), (schema.OUTPUT, outputs)):
            for item, (shape, dtype, lazy) in enumerate(tensors):
                keys.append((*when, *facts, *where, scope, item, shape, dtype))
                stats.append(now(lazy))
    values = zip(*stat_values(np.array(stats, np.int64).T.copy()), strict=True)
    return [OperationRow._make((*key, *row)) for key, row in zip(keys, values, strict=True)]
