"""Seeing an optimizer step that is compiled into a graph, under `ms.jit` or in graph mode.

No Python runs inside a graph. So while one is compiled, the optimizer carries a forward hook that copies its
gradients into side parameters and counts its calls. Each run of such a graph is then a step: the weights
are read before it, and the rest after it. The hook is there only during compiled calls, so that nothing of
ours is pickled or copied with the optimizer.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import mindspore as ms
from mindspore import ops
from mindspore.common.initializer import initializer

from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.step.optimizer import MindSporeOptimizer
from trainprobe.adapters.mindspore.step.scaling import Scaling
from trainprobe.core.pause import PAUSE
from trainprobe.core.runtime.recorder import Recorder

_TOO_EARLY = "the graph was compiled before attach(); attach before the first step"
_BYTECODE = "jit(capture_mode='bytecode') hides gradients; the default capture mode does not"
_SEVERAL = "one call of a graph made several updates, as in dataset sink mode"


@ms.jit_class
class _SideCopies:
    """What the hook writes to. It is made when a graph first needs it, since it is as large as the gradients."""

    def __init__(self, parameters: Any) -> None:
        self._parameters = parameters
        self._made: tuple[Any, ...] | None = None
        self.compiled_in = False

    @property
    def tensors(self) -> tuple[Any, ...]:
        """The count of calls, the count of gradients that could not be copied, and the copies."""
        self.compiled_in = True  # only the compiler comes here: `read` does not
        if self._made is None:
            shapes = [((), ms.int32)] * 2 + [(parameter.shape, parameter.dtype) for parameter in self._parameters]
            self._made = tuple(
                ms.Parameter(initializer("zeros", shape, dtype).init_data(), f"trainprobe.{id(self)}.{i}", False)
                for i, (shape, dtype) in enumerate(shapes)
            )
        return self._made

    def read(self) -> tuple[int, int, tuple[Any, ...]]:
        return (0, 0, ()) if self._made is None else (self._made[0].item(), self._made[1].item(), self._made[2:])


def _hook_for(side: _SideCopies, copies_gradients: bool) -> Callable[..., Any]:
    def hook(cell: Any, inputs: Any, output: Any) -> Any:
        tensors = side.tensors
        ops.assign(tensors[0], tensors[0] + 1)
        if copies_gradients:
            for index in range(len(tensors) - 2):
                copy = tensors[index + 2]
                gradient = inputs[0][index] if len(inputs) > 0 and len(inputs[0]) == len(tensors) - 2 else None
                if isinstance(gradient, ms.Tensor) and gradient.dtype == copy.dtype and gradient.shape == copy.shape:
                    ops.assign(copy, gradient)
                else:
                    ops.assign(tensors[1], tensors[1] + 1)
        return output

    return hook


class _Begun(NamedTuple):
    """How things stood before a graph ran."""

    graph: str
    progress: tuple[int, int]
    counter: int | None
    scales: list[float]
    calls: int  # of the optimizer, from Python


class _Call(threading.local):
    """The compiled call that this thread is in."""

    open = False
    compiling = False
    capture: Any = None
    is_fed = True  # by its arguments, and not by a data set that is sunk into the graph
    begun: _Begun | None = None


class _Hooks(Protocol):
    """The optimizer's `StepHooks`."""

    recorder: Recorder
    calls: int
    updated: bool
    skipped: bool

    def enter(self, gradients_come_late: bool = False) -> None: ...
    def leave(self) -> None: ...
    def read_gradients(self, gradients: Sequence[Any], late: bool) -> None: ...


class GraphWatch:
    def __init__(self, view: MindSporeOptimizer, hooks: _Hooks, scaling: Scaling) -> None:
        self._view, self._hooks, self._recorder, self._scaling = view, hooks, hooks.recorder, scaling
        self._side, self._copies_gradients = _SideCopies(view.inner.parameters), hooks.recorder.may_read_gradients
        self._hook = _hook_for(self._side, self._copies_gradients)
        self._key = f"trainprobe.{id(self)}"
        self._hooked: dict[str, bool] = {}  # the graphs that make a step, and whether the hook is in them
        self._idle: set[str] = (
            set()
        )  # those compiled in our sight without the optimizer; an older one may step any time
        self._call = _Call()

    def install(self, undo: ExitStack) -> None:
        undo.callback(patches.GRAPH_RUN.apply(self._around_call))
        undo.callback(patches.BYTECODE_CAPTURE.apply(self._around_capture, "__enter__"))
        undo.callback(patches.BYTECODE_CAPTURE.apply(self._around_capture_end, "__exit__"))
        undo.callback(patches.GRAPH_COMPILE.apply(self._around_compile))

    def _around_call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._open():
            return call(*args, **kwargs)
        finished, self._call.is_fed = False, len(args) + len(kwargs) > 1
        try:
            result = call(*args, **kwargs)
            finished = True
            return result
        finally:
            self._close(finished)

    def _around_capture(self, call: Callable[..., Any], context: Any) -> None:
        """Bytecode capture leaves hooks out of its graphs, so its steps show only in their effects."""
        if self._open():
            self._call.capture = context
            try:
                self._begin(f"{_BYTECODE}.{id(context)}")
            except BaseException:
                self._call.capture = None
                self._close(finished=False)
                raise
        call(context)

    def _around_capture_end(self, call: Callable[..., Any], context: Any, error: Any, *more: Any) -> None:
        call(context, error, *more)
        if self._call.capture is context:
            self._call.capture = None
            self._close(error is None)

    @property
    def capturing(self) -> bool:
        return self._call.capture is not None

    def _open(self) -> bool:
        """False inside a step or another compiled call."""
        if self._view.stepping or self._call.open or PAUSE.is_on:
            return False
        self._call.open = True
        return True

    def _begin(self, graph: str) -> None:
        if self._call.open and self._call.begun is None and graph not in self._idle:
            with self._recorder:
                scales = self._scaling.scales() if self._hooked.get(graph) else []
                begun = _Begun(graph, self._progress(graph), self._view.counter(), scales, self._hooks.calls)
                self._hooks.enter(gradients_come_late=True)
                self._call.begun = begun

    def _close(self, finished: bool) -> None:
        begun, self._call.open, self._call.begun = self._call.begun, False, None
        if begun is not None:
            try:
                with self._recorder:
                    if finished and begun.calls == self._hooks.calls:  # else Python has called the optimizer itself
                        self._after(begun)
            finally:
                self._hooks.leave()

    def _around_compile(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """MindSpore calls `compile` before each run of a graph, to find it in its cache."""
        state = self._call
        optimizer = self._view.instance
        if self._view.stepping or optimizer is None or state.compiling or self.capturing or PAUSE.is_on:
            return call(*args, **kwargs)
        self._side.compiled_in, state.compiling, cached = False, True, _compat.compiled_graphs()
        remove_hook = patches.GRAPH_HOOK.apply(optimizer, self._key, self._hook)
        try:
            result = call(*args, **kwargs)
        finally:
            state.compiling = False
            remove_hook()
        graph, is_new = (result, _compat.compiled_graphs() > cached) if isinstance(result, str) else result
        if self._side.compiled_in:
            self._hooked[graph] = True
            self._idle.discard(graph)
            with self._recorder:
                self._scaling.find_scalers()
        elif is_new:
            self._idle.add(graph)
        self._begin(graph)
        return result

    def _progress(self, graph: str) -> tuple[int, int]:
        """The updates so far, and the gradients missed. A graph without the hook shows only in its effects."""
        if self._hooked.get(graph):
            return self._side.read()[:2]
        counter = self._view.counter()
        return (0, self._recorder.weights.checksum()) if counter is None else (counter, 0)

    def _after(self, begun: _Begun) -> None:
        graph, before, now = begun.graph, begun.progress, self._progress(begun.graph)
        if begun.scales and self._scaling.graph_ran(begun.scales, updated=now != before):
            self._hooks.updated = self._hooks.skipped = True
        if now == before:
            return
        self._hooks.updated = True
        if not self._hooked.setdefault(graph, False):
            self._recorder.without_gradients(_BYTECODE if graph.startswith(_BYTECODE) else _TOO_EARLY)
        elif not self._copies_gradients:
            self._recorder.without_gradients("a graph shows gradients only if the grad monitor was on at attach()")
        elif now[1] != before[1]:
            self._recorder.without_gradients("in a graph, a gradient must be dense and of its parameter's type")
        else:
            self._hooks.read_gradients(self._side.read()[2], late=True)
        # The compiler repeats the hook for each other method of the optimizer that the graph calls, such as `get_lr`.
        counted = (self._view.counter() or 0) - (begun.counter or 0)
        updates = min(now[0] - before[0], counted) if counted or self._call.is_fed else now[0] - before[0]
        if updates > 1:
            self._recorder.miss(updates - 1, _SEVERAL)
            raise RuntimeError(_SEVERAL)
