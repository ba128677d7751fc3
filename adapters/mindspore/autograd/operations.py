"""Seeing each operation of a PyNative pass, for the monitor `op`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import mindspore as ms

from trainprobe.adapters.common.lines import call_sites_text, flattened
from trainprobe.adapters.common.patch import Undo
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.autograd.graph import MindSporeAutograd
from trainprobe.adapters.mindspore.autograd.nodes import NodeNotes, is_stored, memory_of
from trainprobe.core.monitors.op import Measured, OpMonitor, Place

_WITH_WORKSPACE = ("BatchNorm", "Dropout", "FlashAttention", "LSTM")


class OperationWatch(_compat.DispatchMode):  # type: ignore[misc]
    """Not every backward operation is dispatched, so each node of the graph counts as one."""

    def __init__(self, monitor: OpMonitor, undo: ExitStack) -> None:
        self._monitor = monitor
        self._undo: Undo | None = None
        self._nodes = NodeNotes[tuple[Place, list[Measured]]]()
        undo.callback(patches.FORWARD_START.apply(self._around_start))
        undo.callback(patches.FORWARD_END.apply(self._around_end))

    def leave(self) -> None:
        undo, self._undo, self._nodes = self._undo, None, NodeNotes()
        if undo is not None:
            undo()

    @property
    def _is_eager(self) -> bool:
        return not cast(MindSporeAutograd, self._monitor.tracker.autograd).compiling and not _compat.in_backward()

    def _around_start(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._undo is None and self._monitor.is_watching and self._is_eager:
            self._undo = patches.DISPATCH_MODE.apply(self)
        return call(*args, **kwargs)

    def _around_end(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._undo is not None and self._is_eager:
            nodes = self._nodes
            self.leave()
            with self._monitor.tracker.log:
                for node, note in nodes.behind([one for one in flattened([args[2]]) if is_stored(one)]):
                    place, saved = note or (self._monitor.nowhere(), [])
                    if place.is_chosen:
                        patches.NODE_HOOK.apply(node, partial(self._on_node, node.name(), place, saved), False)
        return call(*args, **kwargs)

    def _on_node(self, name: str, place: Place, saved: list[Measured], made: Any, given: Any) -> None:
        monitor = self._monitor
        with monitor.tracker.log:
            inputs, outputs = (monitor.measure(filter(is_stored, flattened([some]))) for some in (given, made))
            monitor.add(place, name, (), [*inputs, *saved], outputs, name)

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        monitor, found = self._monitor, None
        arguments = args[2] if args and isinstance(args[0], ms.ops.Primitive) else args
        if monitor.is_watching and self._is_eager and "Empty" not in func.name:
            with monitor.tracker.log:
                tensors = list(filter(is_stored, flattened(arguments)))
                self._nodes.used(tensors)
                place = monitor.place(call_sites_text())
                read = tensors[func.name.startswith(("InplaceCopy", "InplaceFill", "InplaceZero")) :]
                found = place, monitor.measure(read if place.is_chosen else ())
        result = func(*args, **kwargs or {})
        if found is not None:
            with monitor.tracker.log:
                outputs = list(filter(is_stored, flattened([result])))
                outputs = outputs[:1] if func.name.startswith(_WITH_WORKSPACE) else outputs
                for tensor in outputs:
                    self._nodes.made(memory_of(tensor), found)
                if found[0].is_chosen:
                    monitor.add(found[0], func.name, arguments, found[1], monitor.measure(outputs))
        return result
