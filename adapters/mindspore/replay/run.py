"""Running one kept call of a function that was differentiated, eagerly."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import mindspore as ms

from trainprobe.adapters.common.lines import calling_lines
from trainprobe.adapters.common.replay import running_module
from trainprobe.adapters.mindspore import _compat
from trainprobe.adapters.mindspore.replay import operations
from trainprobe.adapters.mindspore.replay.operations import copy_of, put
from trainprobe.core.schema.details import FORWARD
from trainprobe.replay.passes import Pass
from trainprobe.replay.trace import Lines, Site
from trainprobe.replay.trees import leaves, mapped


@dataclass(eq=False)
class KeptCall(Pass):
    function: Any = None
    arguments: Any = ((), {})
    lines: Lines = ()
    random: dict[str, Any] = field(default_factory=dict)
    result: Any = None  # until its backward pass
    seeds: Any = None
    has_aux: bool = False


def kept_copy(tensor: Any) -> Any:
    return tensor if isinstance(tensor, ms.Parameter) or tensor.has_init else copy_of(tensor)


def losses_in(result: Any, has_aux: bool) -> list[Any]:
    return leaves(result[:1] if has_aux else result, ms.Tensor)


def _of_rows(tensor: Any, rows: Sequence[int] | None, count: int) -> Any:
    if rows is None or isinstance(tensor, ms.Parameter) or not tensor.ndim or tensor.shape[0] % count:
        return kept_copy(tensor)
    return tensor.reshape(count, -1)[ms.Tensor(rows, ms.int32)].reshape(tensor.shape)


class PassRun:
    def __init__(
        self,
        kept: KeptCall,
        cells: Sequence[Any],
        buffers: Sequence[tuple[Any, Any]],
        rows: Sequence[int] | None = None,
    ) -> None:
        """`buffers` have their values before the step. With `rows`, those samples stand in for the batch's."""
        self._kept, self._cells, self._buffers = kept, cells, buffers
        self.arguments = mapped(kept.arguments, ms.Tensor, lambda tensor: _of_rows(tensor, rows, kept.rows))
        self.losses: list[Any] = []

    @contextlib.contextmanager
    def sandbox(self, draws_anew: bool = False) -> Iterator[ExitStack]:
        function = self._kept.function
        with operations.sandbox(self._cells) as undo:
            for buffer, values in self._buffers:
                undo.callback(put, buffer, copy_of(buffer))
                put(buffer, values)
            if isinstance(function, ms.nn.Cell):  # else it would begin a graph of its own
                undo.callback(setattr, function, "requires_grad", function.requires_grad)
                function.requires_grad = False
            if not draws_anew:
                operations.set_random_state(self._kept.random)
            yield undo

    def __call__(
        self,
        scale: float,
        weights: list[Any] | None,
        before_backward: Callable[[list[Any]], None] = lambda losses: None,
    ) -> tuple[Any, Sequence[Any]]:
        """Return the loss over `scale`, and the gradients of the `weights` if any are given."""
        try:
            if weights is None:
                return self._loss(scale, before_backward), ()
            total, gradients = ms.value_and_grad(lambda: self._loss(scale, before_backward), None, weights)()
        except Exception:
            _compat.executor.clear_res()
            raise
        return total, gradients

    def _loss(self, scale: float, before_backward: Callable[[list[Any]], None]) -> Any:
        kept, (args, kwargs) = self._kept, self.arguments
        self.losses = losses_in(kept.function(*args, **kwargs), kept.has_aux)
        before_backward(self.losses)
        seeds = leaves(kept.seeds, ms.Tensor) or [1.0] * len(self.losses)
        return sum((loss * (seed / scale)).sum() for loss, seed in zip(self.losses, seeds, strict=True))

    def lines(self) -> Lines:
        return calling_lines(PassRun._loss.__code__, self._kept.lines)

    def site(self, names: Any, operation: str) -> Site:
        return Site(operation, FORWARD, running_module(names, PassRun._loss.__code__), self.lines())
