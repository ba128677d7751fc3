"""Intercepts each PyTorch operation of a pass, for the monitor `op`."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from trainprobe.adapters.common.lines import flattened, library_and_program_lines
from trainprobe.adapters.common.patch import Undo
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.autograd import attention
from trainprobe.core.monitors.op import OpMonitor, Place

_FORWARDING_MODULES = "torch._", "trainprobe.adapters.torch.replay.watch", attention.__name__


def read_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the operator `name` reads, without those that it only overwrites."""
    read = args[1:] if name in _compat.OVERWRITING_OPERATORS else args
    return [*read, *(value for key, value in kwargs.items() if key != "out")]


class _ThreadState(threading.local):
    """Holds the function that removes this thread's dispatch mode, while the mode is installed."""

    undo: Undo | None = None


class OperationWatch:
    """Turns the dispatch mode of the `op` monitor on and off around forward and backward passes."""

    def __init__(self, monitor: OpMonitor, undo: ExitStack) -> None:
        self._monitor, self._thread, self._mode = monitor, _ThreadState(), _OperationMode(monitor)
        _compat.never_compile(self._around_backward)
        undo.callback(patches.BACKWARD.apply(self._around_backward))

    def enter(self) -> None:
        """Start intercepting this thread's operations, unless that could disturb compiled code."""
        may_compile = not _compat.MODES_SPARE_THE_COMPILER and _compat.compiled_graphs()
        if may_compile:
            self._monitor.met_compiled_code()
        elif self._thread.undo is None and not _compat.in_backward():
            self._thread.undo = patches.OPERATIONS_MODE.apply(self._mode)

    def leave(self) -> None:
        """Stop intercepting this thread's operations. If no pass is open, forget where forward operations ran."""
        if (undo := self._thread.undo) is not None and not _compat.in_backward():
            self._thread.undo = None
            undo()
        if not self._monitor.tracker.log.begun:
            self._mode.places.clear()

    def _around_backward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `torch.autograd.backward`, and intercept its operations if those of a forward pass were seen."""
        if _compat.is_compiling() or not self._monitor.is_watching:
            return call(*args, **kwargs)
        if _compat.compiled_graphs() and _has_compiled_node(flattened(args[:1] or [kwargs.get("tensors")])):
            self._monitor.met_compiled_code()
        if not self._mode.places:
            return call(*args, **kwargs)
        self.enter()
        try:
            return call(*args, **kwargs)
        finally:
            self.leave()


def _has_compiled_node(losses: Iterable[Any]) -> bool:
    """Return whether the autograd graph of any of the losses has a node from `torch.compile`."""
    queue = [node for loss in losses if (node := getattr(loss, "grad_fn", None)) is not None]
    visited = set(queue)
    for node in queue:
        queue += (
            unvisited := {input_node for input_node, _ in node.next_functions if input_node is not None} - visited
        )
        visited |= unvisited
    return any(node.name().startswith("CompiledFunction") for node in visited)


def _is_called_by_trainprobe() -> bool:
    """Return whether trainprobe itself, and not the program, called the operation being dispatched.

    Trainprobe's function modes are skipped on the stack, since they only pass the program's calls on.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (
        frame.f_code.co_name == "__torch_dispatch__"
        or str(frame.f_globals.get("__name__")).startswith(_FORWARDING_MODULES)
    ):
        frame = frame.f_back
    module = "" if frame is None else str(frame.f_globals.get("__name__"))
    return module.startswith("trainprobe.") and not module.endswith(".demo")


class _OperationMode(_compat.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that measures each operation's inputs and outputs for the `op` monitor."""

    supports_higher_order_operators = True

    def __init__(self, monitor: OpMonitor) -> None:
        super().__init__()
        self._monitor = monitor
        self.places: dict[int, Place] = {}  # where each forward operation ran, by its node's sequence number

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Tell `torch.compile` to compile under this mode. Otherwise it would run eagerly, with other results."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, and record its inputs and outputs if it is watched."""
        kwargs, monitor, pending = kwargs or {}, self._monitor, None
        if monitor.is_watching and hasattr(func, "overloadpacket") and not _is_called_by_trainprobe():
            with monitor.tracker.log, _compat.without_function_modes():
                pending = self._measure_inputs(func, args, kwargs)
        result = func(*args, **kwargs)
        if pending is not None:
            with monitor.tracker.log, _compat.without_function_modes():
                self._record_operation(func, args, kwargs, result, *pending)
        return result

    def _measure_inputs(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Place, str | None, Any] | None:
        """Return where an operation runs, its backward node's name and its inputs' statistics.

        Return None if the operation is not to be recorded. A view's inputs are not measured yet.
        """
        monitor, node, name = self._monitor, _compat.running_node(), func.overloadpacket.__name__
        if _compat.is_fake() or _compat.is_traced_or_transformed() or "c10d" in func.namespace:
            return None
        if node is not None:
            place = self.places.get(_compat.sequence_number(node)) or monitor.nowhere()
        elif monitor.tracker.depth or torch.is_grad_enabled() or monitor.tracker.autograd.may_be_recomputed():
            place = monitor.place(library_and_program_lines())
        else:
            return None
        if node is None or (monitor.tracker.depth and torch.is_grad_enabled()):  # a checkpoint may make its nodes late
            self.places.setdefault(_compat.next_sequence_number() - 1, monitor.place(library_and_program_lines()))
        if not place.is_chosen or name.startswith(_compat.UNINITIALISED_OPERATORS):
            return None
        inputs = None if func.is_view else monitor.measure(flattened(read_by(name, args, kwargs)))
        return place, node and node.name(), inputs

    def _record_operation(
        self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, place: Place, node: str | None, inputs: Any
    ) -> None:
        """Measure a finished operation's outputs, and give the operation to the monitor."""
        name, monitor = func.overloadpacket.__name__, self._monitor
        if name.startswith(_compat.OPERATORS_WITH_WORKSPACE) and isinstance(result, tuple) and "backward" not in name:
            result = result[0]
        outputs = list(flattened([result]))
        if inputs is None:  # a view is recorded only if its number of elements differs from its input's
            if all(output.numel() == args[0].numel() for output in outputs):
                return
            inputs = monitor.measure(args[:1])
        arguments = [*args, *kwargs.values()]
        monitor.add(place, f"{func.namespace}.{name}", arguments, inputs, monitor.measure(outputs), node)
