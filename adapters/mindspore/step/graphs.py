"""Observes an optimizer step that is compiled into a graph, under `ms.jit` or in graph mode.

No Python runs inside a graph. So while one is compiled, the optimizer carries a forward hook that copies its gradients
into side parameters and counts its calls. Each run of such a graph is then a step: the weights are read before it, and
the rest after it. The hook is there only during compiled calls, so that nothing of trainprobe's is pickled or copied
with the optimizer.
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

_COMPILED_BEFORE_ATTACH = "the graph was compiled before attach(); attach before the first step"
_BYTECODE = "jit(capture_mode='bytecode') hides gradients; the default capture mode does not"
_SEVERAL_UPDATES = "one call of a graph made several updates, as in dataset sink mode"


@ms.jit_class
class _SideCopies:
    """The side parameters that the compiled hook writes gradients and counts to.

    They are allocated when a graph first needs them, since they are as large as the gradients.
    """

    def __init__(self, parameters: Any) -> None:
        self._parameters = parameters
        self._side_parameters: tuple[Any, ...] | None = None
        self.compiled_in = False

    @property
    def tensors(self) -> tuple[Any, ...]:
        """Return the count of optimizer calls, the count of gradients that could not be copied, and the copies."""
        self.compiled_in = True  # only the graph compiler uses this property, and `read` does not
        if self._side_parameters is None:
            shapes = [((), ms.int32)] * 2 + [(parameter.shape, parameter.dtype) for parameter in self._parameters]
            self._side_parameters = tuple(
                ms.Parameter(initializer("zeros", shape, dtype).init_data(), f"trainprobe.{id(self)}.{i}", False)
                for i, (shape, dtype) in enumerate(shapes)
            )
        return self._side_parameters

    def read(self) -> tuple[int, int, tuple[Any, ...]]:
        """Return the counts of optimizer calls and of uncopied gradients, and the copies, without allocating them."""
        return (
            (0, 0, ())
            if self._side_parameters is None
            else (self._side_parameters[0].item(), self._side_parameters[1].item(), self._side_parameters[2:])
        )


def _make_forward_hook(side: _SideCopies, copies_gradients: bool) -> Callable[..., Any]:
    """Return an optimizer forward hook for graphs, which counts its calls and may copy the gradients to `side`."""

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


class _StateBeforeRun(NamedTuple):
    """The counters and loss scales as they were before a graph ran."""

    graph: str
    progress: tuple[int, int]
    counter: int | None
    scales: list[float]
    calls: int  # how often Python had called the optimizer


class _CompiledCall(threading.local):
    """The state of the compiled call that this thread is in."""

    open = False
    compiling = False
    capture: Any = None
    has_arguments = True  # False if a dataset that is sunk into the graph feeds it instead
    before_run: _StateBeforeRun | None = None


class _Hooks(Protocol):
    """The part of the optimizer's `StepHooks` that a `GraphWatch` uses."""

    recorder: Recorder
    calls: int
    updated: bool
    skipped: bool

    def enter(self, gradients_come_late: bool = False) -> None: ...
    def leave(self) -> None: ...
    def read_gradients(self, gradients: Sequence[Any], late: bool) -> None: ...


class GraphWatch:
    """Records each run of a compiled graph that calls one optimizer as a step of that optimizer."""

    def __init__(self, view: MindSporeOptimizer, hooks: _Hooks, scaling: Scaling) -> None:
        self._view, self._hooks, self._recorder, self._scaling = view, hooks, hooks.recorder, scaling
        self._side, self._copies_gradients = _SideCopies(view.inner.parameters), hooks.recorder.may_read_gradients
        self._hook = _make_forward_hook(self._side, self._copies_gradients)
        self._key = f"trainprobe.{id(self)}"
        self._stepping_graphs: dict[str, bool] = {}  # for each graph that makes a step, whether the hook is in it
        # The graphs that were seen being compiled without the optimizer. A graph from before `attach` may step at any
        # time.
        self._idle_graphs: set[str] = set()
        self._compiled_call = _CompiledCall()

    def install(self, undo: ExitStack) -> None:
        """Patch the compilation and running of graphs, and bytecode capture."""
        undo.callback(patches.GRAPH_RUN.apply(self._around_graph_run))
        undo.callback(patches.BYTECODE_CAPTURE.apply(self._around_capture_start, "__enter__"))
        undo.callback(patches.BYTECODE_CAPTURE.apply(self._around_capture_end, "__exit__"))
        undo.callback(patches.GRAPH_COMPILE.apply(self._around_compile))

    def _around_graph_run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted call of a compiled graph, and record a step if the graph made one."""
        if not self._open_call():
            return call(*args, **kwargs)
        finished, self._compiled_call.has_arguments = False, len(args) + len(kwargs) > 1
        try:
            result = call(*args, **kwargs)
            finished = True
            return result
        finally:
            self._close_call(finished)

    def _around_capture_start(self, call: Callable[..., Any], context: Any) -> None:
        """Begin a possible step as bytecode capture starts.

        Bytecode capture leaves hooks out of its graphs, so its steps show only in their effects.
        """
        if self._open_call():
            self._compiled_call.capture = context
            try:
                self._begin_step(f"{_BYTECODE}.{id(context)}")
            except BaseException:
                self._compiled_call.capture = None
                self._close_call(finished=False)
                raise
        call(context)

    def _around_capture_end(self, call: Callable[..., Any], context: Any, error: Any, *more: Any) -> None:
        """End the possible step that began with this bytecode capture."""
        call(context, error, *more)
        if self._compiled_call.capture is context:
            self._compiled_call.capture = None
            self._close_call(error is None)

    @property
    def capturing(self) -> bool:
        """Return whether this thread is inside a bytecode capture."""
        return self._compiled_call.capture is not None

    def _open_call(self) -> bool:
        """Mark this thread as in a compiled call and return True, unless it is in a step, such a call, or a pause."""
        if self._view.stepping or self._compiled_call.open or PAUSE.is_on:
            return False
        self._compiled_call.open = True
        return True

    def _begin_step(self, graph: str) -> None:
        """Begin a step before `graph` runs and save the counters, unless it is known not to call the optimizer."""
        if self._compiled_call.open and self._compiled_call.before_run is None and graph not in self._idle_graphs:
            with self._recorder:
                scales = self._scaling.scales() if self._stepping_graphs.get(graph) else []
                before_run = _StateBeforeRun(
                    graph, self._progress(graph), self._view.counter(), scales, self._hooks.calls
                )
                self._hooks.enter(gradients_come_late=True)
                self._compiled_call.before_run = before_run

    def _close_call(self, finished: bool) -> None:
        """End this thread's compiled call and its step, recording the graph's effects if the call finished."""
        before_run, self._compiled_call.open, self._compiled_call.before_run = (
            self._compiled_call.before_run,
            False,
            None,
        )
        if before_run is not None:
            try:
                with self._recorder:
                    # otherwise Python has called the optimizer itself
                    if finished and before_run.calls == self._hooks.calls:
                        self._record_graph_step(before_run)
            finally:
                self._hooks.leave()

    def _around_compile(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Compile a graph with the hook on the optimizer, and begin a step if the graph may call the optimizer.

        MindSpore calls `compile` before each run of a graph, to find the graph in its cache.
        """
        state = self._compiled_call
        optimizer = self._view.instance
        if self._view.stepping or optimizer is None or state.compiling or self.capturing or PAUSE.is_on:
            return call(*args, **kwargs)
        self._side.compiled_in, state.compiling, cached_count = False, True, _compat.compiled_graphs()
        remove_hook = patches.GRAPH_HOOK.apply(optimizer, self._key, self._hook)
        try:
            result = call(*args, **kwargs)
        finally:
            state.compiling = False
            remove_hook()
        graph, is_new = (result, _compat.compiled_graphs() > cached_count) if isinstance(result, str) else result
        if self._side.compiled_in:
            self._stepping_graphs[graph] = True
            self._idle_graphs.discard(graph)
            with self._recorder:
                self._scaling.find_scalers()
        elif is_new:
            self._idle_graphs.add(graph)
        self._begin_step(graph)
        return result

    def _progress(self, graph: str) -> tuple[int, int]:
        """Return the number of updates so far and of gradients missed, to compare before and after `graph` runs.

        A graph without the hook shows only in the optimizer's own counter, or else in a checksum of the weights.
        """
        if self._stepping_graphs.get(graph):
            return self._side.read()[:2]
        counter = self._view.counter()
        return (0, self._recorder.weights.checksum()) if counter is None else (counter, 0)

    def _record_graph_step(self, before_run: _StateBeforeRun) -> None:
        """Work out whether the graph that just ran made or skipped an update, and read its gradients or say why not.

        Raise RuntimeError if the one run made several updates.
        """
        graph, before, after = before_run.graph, before_run.progress, self._progress(before_run.graph)
        if before_run.scales and self._scaling.graph_ran(before_run.scales, updated=after != before):
            self._hooks.updated = self._hooks.skipped = True
        if after == before:
            return
        self._hooks.updated = True
        if not self._stepping_graphs.setdefault(graph, False):
            self._recorder.without_gradients(_BYTECODE if graph.startswith(_BYTECODE) else _COMPILED_BEFORE_ATTACH)
        elif not self._copies_gradients:
            self._recorder.without_gradients("a graph shows gradients only if the grad monitor was on at attach()")
        elif after[1] != before[1]:
            self._recorder.without_gradients("in a graph, a gradient must be dense and of its parameter's type")
        else:
            self._hooks.read_gradients(self._side.read()[2], late=True)
        # The compiler repeats the hook for each other method of the optimizer that the graph calls, such as `get_lr`.
        counted = (self._view.counter() or 0) - (before_run.counter or 0)
        updates = (
            min(after[0] - before[0], counted) if counted or self._compiled_call.has_arguments else after[0] - before[0]
        )
        if updates > 1:
            self._recorder.miss(updates - 1, _SEVERAL_UPDATES)
            raise RuntimeError(_SEVERAL_UPDATES)
