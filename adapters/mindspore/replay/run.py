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
from trainprobe.replay.trees import leaves, map_leaves


@dataclass(eq=False)
class KeptCall(Pass):
    """One call of a differentiated function, with what it takes to repeat it."""

    function: Any = None
    arguments: Any = ((), {})
    lines: Lines = ()
    random: dict[str, Any] = field(default_factory=dict)
    result: Any = None  # held only until its backward pass
    # the gradients that the backward pass starts from, if the program gave any
    seeds: Any = None
    has_aux: bool = False


def kept_copy(tensor: Any) -> Any:
    """Return a copy of a tensor argument. Parameters and uninitialised tensors are shared instead."""
    return tensor if isinstance(tensor, ms.Parameter) or tensor.has_init else copy_of(tensor)


def losses_in(result: Any, has_aux: bool) -> list[Any]:
    """Return the tensors of a function's result that are differentiated: with `has_aux`, only its first item."""
    return leaves(result[:1] if has_aux else result, ms.Tensor)


def _select_rows(tensor: Any, rows: Sequence[int] | None, count: int) -> Any:
    """Return a copy of a batch tensor of `count` samples, made of the samples in `rows` if those are given and fit."""
    if rows is None or isinstance(tensor, ms.Parameter) or not tensor.ndim or tensor.shape[0] % count:
        return kept_copy(tensor)
    return tensor.reshape(count, -1)[ms.Tensor(rows, ms.int32)].reshape(tensor.shape)


class PassRun:
    """One eager replay of a kept call."""

    def __init__(
        self,
        kept_call: KeptCall,
        cells: Sequence[Any],
        buffers: Sequence[tuple[Any, Any]],
        rows: Sequence[int] | None = None,
    ) -> None:
        """Prepare the arguments. `buffers` have their values before the step. `rows` picks the samples to use."""
        self._kept_call, self._cells, self._buffers = kept_call, cells, buffers
        self.arguments = map_leaves(
            kept_call.arguments, ms.Tensor, lambda tensor: _select_rows(tensor, rows, kept_call.rows)
        )
        self.losses: list[Any] = []

    @contextlib.contextmanager
    def sandbox(self, draws_anew: bool = False) -> Iterator[ExitStack]:
        """Within the block, put the buffers and, unless `draws_anew`, the random state back to before the pass."""
        function = self._kept_call.function
        with operations.sandbox(self._cells) as undo:
            for buffer, values in self._buffers:
                undo.callback(put, buffer, copy_of(buffer))
                put(buffer, values)
            if isinstance(function, ms.nn.Cell):  # else it would begin a graph of its own
                undo.callback(setattr, function, "requires_grad", function.requires_grad)
                function.requires_grad = False
            if not draws_anew:
                operations.set_random_state(self._kept_call.random)
            yield undo

    def __call__(
        self,
        scale: float,
        weights: list[Any] | None,
        before_backward: Callable[[list[Any]], None] = lambda losses: None,
    ) -> tuple[Any, Sequence[Any]]:
        """Run the pass, and return the loss divided by `scale` and the gradients of `weights`, if any are given."""
        try:
            if weights is None:
                return self._loss(scale, before_backward), ()
            total, gradients = ms.value_and_grad(lambda: self._loss(scale, before_backward), None, weights)()
        except Exception:
            _compat.executor.clear_res()
            raise
        return total, gradients

    def _loss(self, scale: float, before_backward: Callable[[list[Any]], None]) -> Any:
        """Run the forward pass, and return the sum of the losses times their seeds, divided by `scale`."""
        kept_call, (args, kwargs) = self._kept_call, self.arguments
        self.losses = losses_in(kept_call.function(*args, **kwargs), kept_call.has_aux)
        before_backward(self.losses)
        seeds = leaves(kept_call.seeds, ms.Tensor) or [1.0] * len(self.losses)
        return sum((loss * (seed / scale)).sum() for loss, seed in zip(self.losses, seeds, strict=True))

    def lines(self) -> Lines:
        """Return the program's source lines for the operation that is running."""
        return calling_lines(PassRun._loss.__code__, self._kept_call.lines)

    def site(self, names: Any, operation: str) -> Site:
        """Return the site of the forward operation that is running: its module and source lines."""
        return Site(operation, FORWARD, running_module(names, PassRun._loss.__code__), self.lines())
