"""Seeing MindSpore's cells being called, and its backward passes, in PyNative mode.

Cell and parameter hooks would be pickled with the model and compiled into graphs, so the calls are patched instead.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import mindspore as ms
import numpy as np
from mindspore._c_expression import _DisableMsDispatchMode
from mindspore.graph._utils.pijit_context import PIJitCaptureContext
from mindspore.graph.api import _JitExecutor, _no_grad, _pynative_executor
from mindspore.graph.jit_context import jit_context

from trainprobe.adapters.autograd import LEAF, Autograd, Edge
from trainprobe.adapters.mindspore.optimizers import OPTIMIZERS
from trainprobe.adapters.passes import Frame, Passes, Place, around_call
from trainprobe.core.patch import intercept
from trainprobe.kernels.attention import sums

if TYPE_CHECKING:
    from trainprobe.adapters.source import HostSource


class _State(threading.local):
    compiling = 0  # how many compiled calls this thread is in
    in_optimizer = 0
    in_backward = 0


class _Softmaxes(ms.MsDispatchMode):  # type: ignore[misc]
    def __init__(self, autograd: "MindSporeAutograd") -> None:
        self._autograd = autograd

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        if func.name == "Softmax":
            self._autograd.on_softmax(*args)
        return func(*args, **kwargs or {})


class MindSporeAutograd(Autograd):
    tensor_type, xp = ms.Tensor, np
    compiled_advice = "Run the steps that matter in PyNative mode, without jit"

    def __init__(self, source: "HostSource") -> None:
        self._measure = source.measure
        self._state, self._mode = _State(), _Softmaxes(self)
        self._newest = 0
        self._compiled = self._reads_parameters = False
        self._when_ended: list[Callable[[], None]] = []

    def install(self, passes: Passes, undo: ExitStack) -> None:
        self._passes = passes
        undo.callback(intercept(ms.nn.Cell, "__call__", self._around_cell))
        undo.callback(intercept(type(_pynative_executor), "grad", self._around_backward))
        for owner, name in ((_JitExecutor, "__call__"), (ms.nn.Cell, "compile_and_run")):
            undo.callback(intercept(owner, name, self._around_compiled))
        undo.callback(intercept(PIJitCaptureContext, "__enter__", partial(self._around_capture, 1)))
        undo.callback(intercept(PIJitCaptureContext, "__exit__", partial(self._around_capture, -1)))

    def _around_cell(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        if isinstance(cell, OPTIMIZERS):
            state.in_optimizer += 1
            try:
                return call(cell, *args, **kwargs)
            finally:
                state.in_optimizer -= 1
        place = None if state.compiling else self._passes.place_of(cell)
        if place is None:
            return call(cell, *args, **kwargs)
        return around_call(self._enter, self._leave, place, partial(call, cell), *args, **kwargs)

    def _enter(self, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        if jit_context() or ms.get_context("mode") == ms.GRAPH_MODE:
            self._compiled = True
            return None
        frame = self._passes.enter(place, args, kwargs)
        if frame is not None and self._passes.watches_attention and self._passes.depth == 1 and not frame.again:
            frame.undo = partial(self._mode.__enter__().__exit__, None, None, None)
        return frame

    def _leave(self, frame: Frame, result: Any) -> None:
        if frame.undo is not None:
            frame.undo()
        self._passes.leave(frame, result)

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
            if state.in_backward == 1 and self._reads_parameters and not state.compiling and weights is not None:
                with self._passes.trace:
                    for weight, gradient in reversed(_paired(weights, result)):
                        self._passes.local_gradient(id(weight), gradient)
            return result
        finally:
            state.in_backward -= 1
            while self._when_ended and not state.in_backward:
                self._when_ended.pop()()

    def on_softmax(self, logits: Any, axes: Any, *_: Any) -> None:
        with self._passes.trace:
            last = (axes[0] if isinstance(axes, tuple | list) else axes) in (-1, logits.ndim - 1)
            if last and not self._state.compiling and (call := self._passes.attending(logits.ndim)) is not None:
                with self.quietly():
                    values = logits.asnumpy()
                    wide, masked = (
                        np.float64 if values.itemsize > 4 else np.float32,
                        -3e4 if logits.dtype == ms.float16 else -1e30,
                    )
                    found = sums(np, values.shape, lambda index: values[index].astype(wide, copy=False), masked)
                self._passes.trace.add_attention(call, values.shape[-1], found)

    def watch_parameters(self, passes: Passes, parameters: list[Any]) -> None:
        self._reads_parameters = bool(parameters)

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def recording(self) -> bool:
        return bool(_pynative_executor.requires_grad())

    def may_be_recomputed(self) -> bool:
        return bool(_pynative_executor.grad_flag())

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
        node = tensor._grad_node
        if node is not None and self._newest < (number := node._sequence_nr()) < LEAF:
            self._newest = number
        return node

    def edge(self, tensor: Any) -> Edge | None:
        node = self.node(tensor)
        return None if node is None or not tensor._requires_grad else (node, tensor._output_index)

    def key(self, node: Any) -> Hashable:
        return int(node._unique_id())

    def measure(self, tensor: Any) -> Any:
        return self._measure(tensor)

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        with _no_grad(), _DisableMsDispatchMode(), np.errstate(all="ignore"):
            yield

    def array(self, tensor: Any) -> Any:
        values = tensor.asnumpy()
        return values.astype(np.float32) if values.itemsize < 4 else values

    def compiled_code_ran(self) -> bool:
        compiled, self._compiled = self._compiled, False
        return compiled

    def has_gradient(self, parameter: Any) -> bool:
        return bool(getattr(parameter, "requires_grad", False))


def _paired(weights: Any, result: Any) -> list[tuple[Any, Any]]:
    """The result may start with the gradients of inputs, and with `return_ids` each gradient has a name before it."""
    if not isinstance(weights, tuple | list):
        weights, result = [weights], result[-1:] if isinstance(result, tuple) else [result]
    elif isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], tuple) and not _is_named(result[1]):
        result = result[1]
    gradients = (gradient[1] if _is_named(gradient) else gradient for gradient in result)
    return list(zip(weights, gradients, strict=True)) if len(weights) else []


def _is_named(gradient: Any) -> bool:
    return isinstance(gradient, tuple) and len(gradient) == 2 and isinstance(gradient[0], str)
