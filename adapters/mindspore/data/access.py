"""Reading MindSpore's batches and labels, and finding the cells that take them. Graphs hide both."""

import threading
from collections.abc import Callable, Collection, Hashable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import mindspore as ms

from trainprobe.adapters.common.language import language_of
from trainprobe.adapters.common.patch import Undo
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.device.reader import MindSporeReader
from trainprobe.adapters.mindspore.device.tensors import is_in_memory, type_name
from trainprobe.adapters.mindspore.framework import FRAMEWORK
from trainprobe.core.data.access import DataAccess, Field
from trainprobe.core.data.entries import ModuleAccess
from trainprobe.core.data.language import Language
from trainprobe.core.lazy import Lazy
from trainprobe.core.passes.autograd import LEAF, around_call
from trainprobe.core.pause import PAUSE

_ELEMENTS_AT_ONCE = 1 << 21


class _Compiling(threading.local):
    depth = 0


class MindSporeData(DataAccess):
    tensor_type = ms.Tensor

    def __init__(self, reader: MindSporeReader, undo: ExitStack) -> None:
        self._reader, self._compiling = reader, _Compiling()
        self.measure, self.number = reader.stats_of, self._number
        self._until_capture = undo.enter_context(ExitStack())
        self._is_captured = False
        undo.callback(patches.GRAPH_COMPILE.apply(self._around_compile))
        undo.callback(patches.BYTECODE_CAPTURE.apply(self._around_capture, "__enter__"))

    def patch(self, apply: Callable[[], Undo]) -> Undo:
        """Bytecode capture would compile a patch of a cell's call, so those end for good when it is first used."""
        if self._is_captured:
            return lambda: None
        undo = self._until_capture.enter_context(ExitStack())
        undo.callback(apply())
        return undo.close

    def _around_capture(self, call: Callable[..., Any], /, *args: Any) -> Any:
        self._is_captured = True
        self._until_capture.close()
        return call(*args)

    def _around_compile(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._compiling.depth += 1
        try:
            return call(*args, **kwargs)
        finally:
            self._compiling.depth -= 1

    def field(self, name: str, tensor: Any) -> Field:
        return Field(name, tensor, tuple(tensor.shape), type_name(tensor.dtype))

    def values(self, tensor: Any, stride: int = 1) -> Lazy[Any]:
        if tensor.has_init or not is_in_memory(tensor):
            raise ValueError("it has no values")
        if self.is_on_host(tensor) and tensor.dtype != ms.bfloat16:
            return tensor.asnumpy().reshape(-1)[::stride]
        with _compat.no_grad():
            values = tensor.reshape(-1)[::stride]
            return self._reader.kernels.fetch(values.astype(ms.float32) if values.dtype == ms.bfloat16 else values)

    def row_sums(self, tensor: Any) -> Lazy[Any]:
        with _compat.no_grad():
            return self._reader.kernels.fetch(tensor.reshape(tensor.shape[0], -1).astype(ms.float32).sum(1))

    def row_distances(self, matrix: Any) -> Lazy[Any]:
        if matrix.has_init or not is_in_memory(matrix):
            return None
        with _compat.no_grad():
            rows = max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1)
            starts = range(0, matrix.shape[0], rows)
            mean = sum(matrix[at : at + rows].astype(ms.float32).sum(0) for at in starts) / matrix.shape[0]
            centred = (matrix[at : at + rows].astype(ms.float32) - centre for centre in (mean, 0) for at in starts)
            return self.copy(ms.ops.cat([block.square().sum(1).sqrt() for block in centred]))

    def _number(self, value: Any) -> Lazy[float | None]:
        with _compat.no_grad():
            return self._reader.number(value)

    def is_on_host(self, tensor: Any) -> bool:
        return self._reader.devices.backend(tensor) is None

    def memory_of(self, tensor: Any) -> Hashable:
        """A device's tensor may have no address until its work has run."""
        return (
            (_compat.data_ptr(tensor), _compat.version(tensor))
            if self.is_on_host(tensor) and _compat.untyped_storage
            else id(tensor)
        )

    def has_history(self, tensor: Any) -> bool:
        node = _compat.grad_node(tensor)
        return node is not None and _compat.sequence_number(node) < LEAF and bool(_compat.requires_grad(tensor))

    def gives_gradients(self, module: Any) -> bool:
        """A cell that is differentiated itself starts the recording only inside its call."""
        return bool(_compat.executor.grad_flag() or module.requires_grad)

    def is_real_pass(self) -> bool:
        is_compiled = self._compiling.depth or _compat.is_tracing() or ms.get_context("mode") == ms.GRAPH_MODE
        return not is_compiled and not _compat.in_backward() and not PAUSE.is_on

    def quietly(self) -> AbstractContextManager[Any]:
        quiet: AbstractContextManager[Any] = _compat.without_dispatch_modes()
        return quiet


class MindSporeModules(ModuleAccess):
    def __init__(self, access: MindSporeData, monitor: Any) -> None:
        self._access, self._monitor = access, monitor

    def watch(self, kinds: Collection[type] | None) -> Callable[[], None]:
        return self._access.patch(
            lambda: patches.CELL_CALL.apply(self._around, [ms.nn.Cell] if kinds is None else kinds)
        )

    def _around(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (monitor := self._monitor).watched(cell) is None:
            return call(cell, *args, **kwargs)
        return around_call(monitor.enter, monitor.leave, cell, lambda *a, **k: call(cell, *a, **k), *args, **kwargs)

    def inner(self, module: Any) -> Any:
        return None

    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return FRAMEWORK.contents(module)

    def depends_on_mode(self, module: Any) -> bool:
        return FRAMEWORK.depends_on_mode(module)

    def forward_of(self, module: Any) -> Any:
        return module.construct

    def language_of(self, module: Any, access: DataAccess) -> Language:
        return language_of(FRAMEWORK, module, access.row_distances)
