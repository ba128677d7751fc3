"""Reads MindSpore's batches and labels, and finds the cells that take them. Compiled graphs hide both."""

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


class _CompileDepth(threading.local):
    """How many graph compilations this thread is inside."""

    depth = 0


class MindSporeData(DataAccess):
    """Reads MindSpore tensors for the `data`, `loss` and `copies` monitors."""

    tensor_type = ms.Tensor

    def __init__(self, reader: MindSporeReader, undo: ExitStack) -> None:
        self._reader, self._compiling = reader, _CompileDepth()
        self.measure, self.number = reader.stats_of, self._number
        self._undo_at_capture = undo.enter_context(ExitStack())
        self._has_used_capture = False
        undo.callback(patches.GRAPH_COMPILE.apply(self._around_compile))
        undo.callback(patches.BYTECODE_CAPTURE.apply(self._around_capture, "__enter__"))

    def patch(self, apply: Callable[[], Undo]) -> Undo:
        """Apply a patch that lasts only until bytecode capture is first used, and return a function that undoes it.

        Bytecode capture would compile a patch of a cell's call into its graph.
        """
        if self._has_used_capture:
            return lambda: None
        undo = self._undo_at_capture.enter_context(ExitStack())
        undo.callback(apply())
        return undo.close

    def _around_capture(self, call: Callable[..., Any], /, *args: Any) -> Any:
        """Remove for good the patches that `patch` has applied, as bytecode capture begins."""
        self._has_used_capture = True
        self._undo_at_capture.close()
        return call(*args)

    def _around_compile(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted graph compilation, noting meanwhile that this thread is compiling."""
        self._compiling.depth += 1
        try:
            return call(*args, **kwargs)
        finally:
            self._compiling.depth -= 1

    def field(self, name: str, tensor: Any) -> Field:
        """Describe one tensor of a batch by its name, shape and dtype."""
        return Field(name, tensor, tuple(tensor.shape), type_name(tensor.dtype))

    def values(self, tensor: Any, stride: int = 1) -> Lazy[Any]:
        """Return every `stride`-th element as a flat NumPy array. Raise ValueError if the tensor has no values."""
        if tensor.has_init or not is_in_memory(tensor):
            raise ValueError("it has no values")
        if self.is_on_host(tensor) and tensor.dtype != ms.bfloat16:
            return tensor.asnumpy().reshape(-1)[::stride]
        with _compat.no_grad():
            values = tensor.reshape(-1)[::stride]
            return self._reader.kernels.fetch(values.astype(ms.float32) if values.dtype == ms.bfloat16 else values)

    def row_sums(self, tensor: Any) -> Lazy[Any]:
        """Return the float32 sums over all axes but the first, as a NumPy array."""
        with _compat.no_grad():
            return self._reader.kernels.fetch(tensor.reshape(tensor.shape[0], -1).astype(ms.float32).sum(1))

    def row_distances(self, matrix: Any) -> Lazy[Any]:
        """Return each row's distance from the mean row and then each row's norm, or None if there are no values."""
        if matrix.has_init or not is_in_memory(matrix):
            return None
        with _compat.no_grad():
            block_rows = max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1)
            starts = range(0, matrix.shape[0], block_rows)
            mean = (
                sum(matrix[start : start + block_rows].astype(ms.float32).sum(0) for start in starts) / matrix.shape[0]
            )
            centred = (
                matrix[start : start + block_rows].astype(ms.float32) - centre
                for centre in (mean, 0)
                for start in starts
            )
            return self.copy(ms.ops.cat([block.square().sum(1).sqrt() for block in centred]))

    def _number(self, value: Any) -> Lazy[float | None]:
        """Return the one real number that `value` is or holds, or else None, without recording gradients."""
        with _compat.no_grad():
            return self._reader.number(value)

    def is_on_host(self, tensor: Any) -> bool:
        """Return whether the host reads this tensor, and not a device back end."""
        return self._reader.devices.backend(tensor) is None

    def memory_of(self, tensor: Any) -> Hashable:
        """Return a key for the tensor's memory: its address and version on the host, and otherwise its id.

        A tensor on a device may have no address until the operation that makes it has run.
        """
        return (
            (_compat.data_ptr(tensor), _compat.version(tensor))
            if self.is_on_host(tensor) and _compat.untyped_storage
            else id(tensor)
        )

    def has_history(self, tensor: Any) -> bool:
        """Return whether the tensor was computed from something that gets a gradient."""
        node = _compat.grad_node(tensor)
        return node is not None and _compat.sequence_number(node) < LEAF and bool(_compat.requires_grad(tensor))

    def gives_gradients(self, module: Any) -> bool:
        """Return whether a call of the cell, made now, would be differentiated.

        A cell that is itself differentiated starts autograd's recording only inside its call.
        """
        return bool(_compat.executor.grad_flag() or module.requires_grad)

    def is_real_pass(self) -> bool:
        """Return False while code is compiled or traced, in graph mode, in a backward pass, or in a pause."""
        is_compiled = self._compiling.depth or _compat.is_tracing() or ms.get_context("mode") == ms.GRAPH_MODE
        return not is_compiled and not _compat.in_backward() and not PAUSE.is_on

    def quietly(self) -> AbstractContextManager[Any]:
        """Return a context manager that hides operations from the program's dispatch modes."""
        quiet: AbstractContextManager[Any] = _compat.without_dispatch_modes()
        return quiet


class MindSporeModules(ModuleAccess):
    """Lets the `data` monitor watch and inspect MindSpore cells."""

    def __init__(self, access: MindSporeData, monitor: Any) -> None:
        self._access, self._monitor = access, monitor

    def watch(self, kinds: Collection[type] | None) -> Callable[[], None]:
        """Report calls of cells of these classes, or of all, to the monitor. Return a function that undoes this."""
        return self._access.patch(
            lambda: patches.CELL_CALL.apply(self._around_cell, [ms.nn.Cell] if kinds is None else kinds)
        )

    def _around_cell(self, call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an intercepted cell call, and report its start and end to the monitor if the cell is watched."""
        if (monitor := self._monitor).watched(cell) is None:
            return call(cell, *args, **kwargs)
        return around_call(monitor.enter, monitor.leave, cell, lambda *a, **k: call(cell, *a, **k), *args, **kwargs)

    def inner(self, module: Any) -> Any:
        """Return None: MindSpore has no compiled wrapper that hides the calls of an inner module."""
        return None

    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the cell's own dicts of parameters and of children."""
        return FRAMEWORK.contents(module)

    def depends_on_mode(self, module: Any) -> bool:
        """Return whether the cell behaves differently in train and eval mode, as dropout and batch norm do."""
        return FRAMEWORK.depends_on_mode(module)

    def forward_of(self, module: Any) -> Any:
        """Return the cell's forward method, `construct`."""
        return module.construct

    def language_of(self, module: Any, access: DataAccess) -> Language:
        """Describe the language model `module`: its special tokens and how it treats labels."""
        return language_of(FRAMEWORK, module, access.row_distances)
