"""Observes cell calls and backward passes in MindSpore's PyNative mode."""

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


class _CallDepths(threading.local):
    """How many compiled calls, optimizer calls and backward passes this thread is inside."""

    compiling = 0
    in_optimizer = 0
    in_backward = 0


class MindSporeAutograd(Autograd):
    """Access to MindSpore's cell calls and autograd graph, for the monitors that follow passes."""

    tensor_type, xp = ms.Tensor, np
    compiled_advice = "Set side_pass=True, or run the steps that matter in PyNative mode, without jit"

    def __init__(self, reader: MindSporeReader) -> None:
        self._reader, self._depths = reader, _CallDepths()
        self._highest_node_number = 0
        self._compiled_code_ran = False
        self._after_backward: list[Callable[[], None]] = []
        self.on_result: Callable[[Any, Any], None] | None = None  # called with a backward pass's weights and result

    @property
    def compiling(self) -> bool:
        """Return whether this thread is inside a compiled call, where cell calls are not observed."""
        # a side pass runs at the start of a compiled call
        return self._depths.compiling > 0 and not PAUSE.spares_modules

    def install(self, calls: CallObserver, undo: ExitStack) -> None:
        """Patch cell calls, backward passes and compiled calls, so that `calls` is told of each watched cell's call."""
        self._calls = calls
        undo.callback(patches.CELL_CALL.apply(self._around_cell))
        undo.callback(patches.BACKWARD.apply(self._around_backward))
        undo.callback(patches.GRAPH_RUN.apply(self._around_compiled))
        undo.callback(patches.BYTECODE_CAPTURE.apply(partial(self._around_capture, 1), "__enter__"))
        undo.callback(patches.BYTECODE_CAPTURE.apply(partial(self._around_capture, -1), "__exit__"))

    def _around_cell(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted cell call, and report its start and end to the observer if the cell is watched."""
        depths = self._depths
        if isinstance(cell, OPTIMIZERS):
            depths.in_optimizer += 1
            try:
                return call(cell, *args, **kwargs)
            finally:
                depths.in_optimizer -= 1
        tracked = None if self.compiling else self._calls.watched(cell)
        if tracked is None:
            return call(cell, *args, **kwargs)
        return around_call(self._enter, self._calls.leave, tracked, partial(call, cell), *args, **kwargs)

    def _enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Report the start of a cell call. While tracing or in graph mode, only note that compiled code ran."""
        if _compat.is_tracing() or ms.get_context("mode") == ms.GRAPH_MODE:
            self._compiled_code_ran = True
            return None
        return self._calls.enter(module, args, kwargs)

    def _around_compiled(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted compiled graph, and note that compiled code ran unless an optimizer called it."""
        self._compiled_code_ran |= not self._depths.in_optimizer
        self._depths.compiling += 1
        try:
            return call(*args, **kwargs)
        finally:
            self._depths.compiling -= 1

    def _around_capture(self, change: int, call: Callable[..., Any], /, *args: Any) -> Any:
        """Track the start (`change` is 1) or end (-1) of a bytecode capture as that of a compiled call."""
        self._compiled_code_ran = True
        self._depths.compiling = max(self._depths.compiling + change, 0)
        return call(*args)

    def _around_backward(self, call: Callable[..., Any], /, *args: Any) -> Any:
        """Run an intercepted backward pass. After the outermost, call `on_result` and the queued actions.

        Passes nest because a recomputed cell runs a backward pass of its own inside the outer one.
        """
        depths, weights = self._depths, args[3]
        depths.in_backward += 1
        try:
            result = call(*args)
            if depths.in_backward == 1 and self.on_result is not None and not depths.compiling and weights is not None:
                self.on_result(weights, result)
            return result
        finally:
            depths.in_backward -= 1
            while self._after_backward and not depths.in_backward:
                self._after_backward.pop()()

    def hook_node(self, node: Any, hook: Callable[..., None], before: bool) -> Callable[[], None]:
        """Register a hook that runs before or after an autograd node, and return a function that removes it."""
        return patches.NODE_HOOK.apply(node, hook, before)

    def number(self, node: Any) -> int:
        """Return an autograd node's sequence number."""
        return int(_compat.sequence_number(node))

    def fetch(self, tensor: Any) -> Lazy[Any]:
        """Return a small tensor as a NumPy array, lazily if it is on a device."""
        return self._reader.kernels.fetch(tensor)

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` unchanged: on MindSpore a hook need not be hidden from a compiler."""
        return function

    def recording(self) -> bool:
        """Return whether autograd is recording the operations that run now."""
        return bool(_compat.executor.requires_grad())

    def may_be_recomputed(self) -> bool:
        """Return whether this forward pass is being differentiated, and so may be recomputed in the backward pass."""
        return bool(_compat.executor.grad_flag())

    def trains(self, root: Any) -> bool:
        """Return True: in MindSpore, a forward pass that gets gradients is always training."""
        return True

    def in_backward(self) -> bool:
        return self._depths.in_backward > 0

    def when_pass_ends(self, action: Callable[[], None]) -> None:
        """Queue `action` to run when the outermost backward pass ends."""
        self._after_backward.append(action)

    def running_node(self) -> int | None:
        """Return None: MindSpore does not show which autograd node is running."""
        return None

    def next_number(self) -> int:
        """Return a lower bound for the sequence number of the next autograd node.

        MindSpore hides its counter, so the bound comes from the nodes seen so far.
        """
        return self._highest_node_number + 1 if self._highest_node_number else 0

    def node(self, tensor: Any) -> Any:
        """Return the autograd node that made the tensor, or None, and keep track of the highest sequence number."""
        node = _compat.grad_node(tensor)
        if node is not None and self._highest_node_number < (number := _compat.sequence_number(node)) < LEAF:
            self._highest_node_number = number
        return node

    def edge(self, tensor: Any) -> Edge | None:
        """Return the node that made the tensor and the tensor's output index, or None if it gets no gradient."""
        node = self.node(tensor)
        return None if node is None or not _compat.requires_grad(tensor) else (node, _compat.output_index(tensor))

    def key(self, node: Any) -> Hashable:
        """Return an autograd node's unique id."""
        return int(_compat.node_id(node))

    def measure(self, tensor: Any) -> Any:
        """Return the tensor's column of statistics."""
        return self._reader.stats_of(tensor)

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Hide the enclosed operations from autograd and dispatch modes, and silence NumPy's float warnings."""
        with _compat.no_grad(), _compat.without_dispatch_modes(), np.errstate(all="ignore"):
            yield

    def array(self, tensor: Any) -> Any:
        """Return the tensor as a NumPy array, with dtypes narrower than 32 bits widened to float32."""
        values = tensor.asnumpy()
        return values.astype(np.float32) if values.itemsize < 4 else values

    def compiled_code_ran(self, modules: Iterable[Any]) -> bool:
        """Return whether compiled code has run since the last call of this method."""
        compiled, self._compiled_code_ran = self._compiled_code_ran, False
        return compiled

    def has_gradient(self, parameter: Any) -> bool:
        """Return whether the parameter requires a gradient."""
        return bool(getattr(parameter, "requires_grad", False))
