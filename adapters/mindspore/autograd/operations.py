"""Observes each operation of a PyNative pass, for the `op` monitor."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import mindspore as ms

from trainprobe.adapters.common.lines import flattened, library_and_program_lines
from trainprobe.adapters.common.patch import Undo
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.autograd.graph import MindSporeAutograd
from trainprobe.adapters.mindspore.autograd.nodes import NodeNotes, is_stored, memory_of
from trainprobe.core.monitors.op import Measured, OpMonitor, Place

# Only the first output of these operations is their result.
_WITH_WORKSPACE = ("BatchNorm", "Dropout", "FlashAttention", "LSTM")


class OperationWatch(_compat.DispatchMode):  # type: ignore[misc]
    """A dispatch mode that measures the inputs and outputs of each operation for the `op` monitor.

    Not every backward operation is dispatched, so each node of the autograd graph counts as one operation.
    """

    def __init__(self, monitor: OpMonitor, undo: ExitStack) -> None:
        self._monitor = monitor
        self._exit_mode: Undo | None = None
        self._node_notes = NodeNotes[tuple[Place, list[Measured]]]()
        undo.callback(patches.FORWARD_START.apply(self._around_forward_start))
        undo.callback(patches.FORWARD_END.apply(self._around_forward_end))

    def leave(self) -> None:
        """Exit the dispatch mode if it is active, and drop the notes on this pass's operations."""
        exit_mode, self._exit_mode, self._node_notes = self._exit_mode, None, NodeNotes()
        if exit_mode is not None:
            exit_mode()

    @property
    def _is_eager(self) -> bool:
        """Return whether this thread is outside both compiled calls and backward passes."""
        return not cast(MindSporeAutograd, self._monitor.tracker.autograd).compiling and not _compat.in_backward()

    def _around_forward_start(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Enter the dispatch mode when a differentiated forward pass starts, if the monitor is watching."""
        if self._exit_mode is None and self._monitor.is_watching and self._is_eager:
            self._exit_mode = patches.DISPATCH_MODE.apply(self)
        return call(*args, **kwargs)

    def _around_forward_end(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Exit the dispatch mode when the forward pass ends, and hook the autograd nodes of the selected operations."""
        if self._exit_mode is not None and self._is_eager:
            node_notes = self._node_notes
            self.leave()
            with self._monitor.tracker.log:
                for node, note in node_notes.behind([result for result in flattened([args[2]]) if is_stored(result)]):
                    place, saved = note or (self._monitor.nowhere(), [])
                    if place.is_chosen:
                        patches.NODE_HOOK.apply(node, partial(self._on_node, node.name(), place, saved), False)
        return call(*args, **kwargs)

    def _on_node(self, name: str, place: Place, saved: list[Measured], produced: Any, received: Any) -> None:
        """Record an autograd node that has just run as a backward operation, with its input and output gradients."""
        monitor = self._monitor
        with monitor.tracker.log:
            inputs, outputs = (
                monitor.measure(filter(is_stored, flattened([gradients]))) for gradients in (received, produced)
            )
            monitor.add(place, name, (), [*inputs, *saved], outputs, name)

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        """Run a forward operation, and record the statistics of its inputs and outputs if the monitor selects it."""
        monitor, note = self._monitor, None
        arguments = args[2] if args and isinstance(args[0], ms.ops.Primitive) else args
        if monitor.is_watching and self._is_eager and "Empty" not in func.name:
            with monitor.tracker.log:
                tensors = list(filter(is_stored, flattened(arguments)))
                self._node_notes.used(tensors)
                place = monitor.place(library_and_program_lines())
                inputs = tensors[func.name.startswith(("InplaceCopy", "InplaceFill", "InplaceZero")) :]
                note = place, monitor.measure(inputs if place.is_chosen else ())
        result = func(*args, **kwargs or {})
        if note is not None:
            with monitor.tracker.log:
                outputs = list(filter(is_stored, flattened([result])))
                outputs = outputs[:1] if func.name.startswith(_WITH_WORKSPACE) else outputs
                for tensor in outputs:
                    self._node_notes.made(memory_of(tensor), note)
                if note[0].is_chosen:
                    monitor.add(note[0], func.name, arguments, note[1], monitor.measure(outputs))
        return result
