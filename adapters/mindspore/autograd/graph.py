"""Seeing MindSpore's cells being called, and its backward passes, in PyNative mode."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.device.reader import MindSporeReader
from trainprobe.adapters.mindspore.step.families import OPTIMIZERS
from trainprobe.core.lazy import Lazy
from trainprobe.core.passes.autograd import LEAF, Autograd, CallObserver, Edge, around_call
from trainprobe.core.pause import PAUSE


class _State(threading.local):
    compiling = 0  # how many compiled calls this thread is in
    in_optimizer = 0
    in_backward = 0


class MindSporeAutograd(Autograd):
    tensor_type, xp = ms.Tensor, np
    compiled_advice = "Set side_pass=True, or run the steps that matter in PyNative mode, without jit"

    def __init__(self, reader: MindSporeReader) -> None:
        self._reader, self._state = reader, _State()
        self._newest = 0
        self._compiled = False
        self._when_ended: list[Callable[[], None]] = []
        self.on_result: Callable[[Any, Any], None] | None = None  # gets a backward pass's weights and result

    @property
    def compiling(self) -> bool:
        return self._state.compiling > 0 and not PAUSE.spares_modules  # which runs at the start of a compiled call

    def install(self, calls: CallObserver, undo: ExitStack) -> None:
        self._calls = calls
        undo.callback(patches.CELL_CALL.apply(self._around_cell))
        undo.callback(patches.BACKWARD.apply(self._around_backward))
        undo.callback(patches.GRAPH_RUN.apply(self._around_compiled))
        undo.callback(patches.BYTECODE_CAPTURE.apply(partial(self._around_capture, 1), "__enter__"))
        undo.callback(patches.BYTECODE_CAPTURE.apply(partial(self._around_capture, -1), "__exit__"))

    def _around_cell(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        if isinstance(cell, OPTIMIZERS):
            state.in_optimizer += 1
            try:
                return call(cell, *args, **kwargs)
            finally:
                state.in_optimizer -= 1
        tracked = None if self.compiling else self._calls.watched(cell)
        if tracked is None:
            return call(cell, *args, **kwargs)
        return around_call(self._enter, self._calls.leave, tracked, partial(call, cell), *args, **kwargs)

    def _enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _compat.is_tracing() or ms.get_context("mode") == ms.GRAPH_MODE:
            self._compiled = True
            return None
        return self._calls.enter(module, args, kwargs)

    def _around_compiled(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._compiled |= not self._state.in_optimizer
        self._state.compiling += 1
        try:
            return call(*args, **kwargs)
        finally:
            self._state.compiling -= 1

    def _around_capture(self, change: int, call: Callable[..., Any], /, *args: Any) -> Any:
        self._compiled = True
        self._state.compiling = max(self._state.compiling + change, 0)
        return call(*args)

    def _around_backward(self, call: Callable[..., Any], /, *args: Any) -> Any:
        """A recomputed cell runs a backward pass of its own inside the outer one."""
        state, weights = self._state, args[3]
        state.in_backward += 1
        try:
            result = call(*args)
            if state.in_backward == 1 and self.on_result is not None and not state.compiling and weights is not None:
                self.on_result(weights, result)
            return result
        finally:
            state.in_backward -= 1
            while self._when_ended and not state.in_backward:
                self._when_ended.pop()()

    def hook_node(self, node: Any, hook: Callable[..., None], before: bool) -> Callable[[], None]:
        return patches.NODE_HOOK.apply(node, hook, before)

    def number(self, node: Any) -> int:
        return int(_compat.sequence_number(node))

    def fetch(self, tensor: Any) -> Lazy[Any]:
        return self._reader.kernels.fetch(tensor)

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def recording(self) -> bool:
        return bool(_compat.executor.requires_grad())

    def may_be_recomputed(self) -> bool:
        return bool(_compat.executor.grad_flag())

    def trains(self, root: Any) -> bool:
        return True  # only a function that is being differentiated gets gradients

    def in_backward(self) -> bool:
        return self._state.in_backward > 0

    def when_pass_ends(self, action: Callable[[], None]) -> None:
        self._when_ended.append(action)

    def running_node(self) -> int | None:
        return None

    def next_number(self) -> int:
        """The counter itself is hidden, so this goes by the nodes that have been met."""
        return self._newest + 1 if self._newest else 0

    def node(self, tensor: Any) -> Any:
        node = _compat.grad_node(tensor)
        if node is not None and self._newest < (number := _compat.sequence_number(node)) < LEAF:
            self._newest = number
        return node

    def edge(self, tensor: Any) -> Edge | None:
        node = self.node(tensor)
        return None if node is None or not _compat.requires_grad(tensor) else (node, _compat.output_index(tensor))

    def key(self, node: Any) -> Hashable:
        return int(_compat.node_id(node))

    def measure(self, tensor: Any) -> Any:
        return self._reader.stats_of(tensor)

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        with _compat.no_grad(), _compat.without_dispatch_modes(), np.errstate(all="ignore"):
            yield

    def array(self, tensor: Any) -> Any:
        values = tensor.asnumpy()
        return values.astype(np.float32) if values.itemsize < 4 else values

    def compiled_code_ran(self, modules: Iterable[Any]) -> bool:
        compiled, self._compiled = self._compiled, False
        return compiled

    def has_gradient(self, parameter: Any) -> bool:
        return bool(getattr(parameter, "requires_grad", False))
