"""Where a MindSpore tensor's elements are.

`asnumpy()` takes 5 microseconds, most of it to wait for pending work. Waiting once and then taking each
tensor's address is several times faster.
"""

import math
from collections.abc import Sequence
from operator import attrgetter, methodcaller
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.common.versions import lacking
from trainprobe.adapters.mindspore import _compat
from trainprobe.kernels.cpu import table
from trainprobe.kernels.cpu.table import Form

_init, _device, _storage_bytes = attrgetter("init"), attrgetter("device"), methodcaller("nbytes")
_OF_MEMORY = _compat.data_ptr, _compat.untyped_storage, _compat.storage_offset


def type_name(dtype: Any) -> str:
    return str(dtype).lower().replace("float8e", "float8_e")


def device_of(tensor: Any) -> str:
    """Before 2.7, a tensor does not say."""
    return str(getattr(tensor, "device", None) or ms.get_context("device_target"))


def described(cpu_is_host: bool, tensor: Any) -> tuple[Form, int] | None:
    """Return the form and address of a tensor that is all in memory, and None for anything else."""
    if not isinstance(tensor, ms.Tensor) or tensor.has_init or lacking(*_OF_MEMORY):
        return None
    if (device := device_of(tensor)) == "CPU":
        _compat.executor.sync()
    kind, on_host = table.KINDS.get(type_name(_compat.dtype_of(tensor))), device == "CPU" and cpu_is_host
    if kind is None or not is_in_memory(tensor):
        return None
    if not _compat.is_contiguous(tensor):
        return None if on_host else (Form(device, kind, _compat.size_of(tensor), table.UNKNOWN), 0)
    address, numel = _compat.data_ptr(tensor), _compat.size_of(tensor)
    return (Form(None if on_host else device, kind, numel), address) if address or not numel else None


class LayoutCheck:
    """Tells that tensors are like those it was made from. Each question is asked of the whole list in one `map`."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._on_cpu = "CPU" in map(_device, tensors)
        self._answers = self._ask(tensors)

    def _ask(self, tensors: Sequence[Any]) -> list[list[Any]]:
        questions = _device, _compat.dtype_of, _compat.size_of, _compat.is_contiguous
        sizes = map(_storage_bytes, map(_compat.untyped_storage, tensors))
        return [*(list(map(question, tensors)) for question in questions), list(sizes)]

    def __call__(self, tensors: Sequence[Any]) -> list[int] | None:
        if self._on_cpu:
            _compat.executor.sync()
        if not all(issubclass(kind, ms.Tensor) for kind in set(map(type, tensors))) or any(map(_init, tensors)):
            return None
        return list(map(_compat.data_ptr, tensors)) if self._ask(tensors) == self._answers else None


def is_in_memory(tensor: Any) -> bool:
    """Whether its storage holds all of it. MindSpore's own operations do not check."""
    if not _compat.untyped_storage:  # and then no program can free one
        return True
    span = tensor.size if tensor.is_contiguous() else table.span(tensor.shape, tensor.stride())
    return not span or bool(tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + span) * tensor.itemsize)


def host_copy(tensor: Any) -> tuple[Form, int, Any]:
    if hasattr(tensor, "dense_shape"):
        return _rows(tensor)
    if isinstance(tensor, ms.COOTensor | ms.CSRTensor):
        tensor = tensor.to_dense()
    if not isinstance(tensor, ms.Tensor):
        raise TypeError(f"a {type(tensor).__name__} is no tensor")
    if tensor.has_init:  # reading it would draw its random values out of turn
        raise ValueError("it has not been initialised")
    if not is_in_memory(tensor):
        raise ValueError("its storage has been freed or shrunk")
    return *table.from_array(array := tensor.asnumpy(), type_name(tensor.dtype)), array


def _rows(tensor: Any) -> tuple[Form, int, Any]:
    """A gradient that names the rows that it is for, some of them twice."""
    given = tensor.values.asnumpy()
    rows, inverse = np.unique(tensor.indices.asnumpy().astype(np.int64), return_inverse=True)
    values = np.zeros((len(rows), *given.shape[1:]), given.dtype)
    np.add.at(values, inverse, given)
    layout = table.SPARSE, rows.ctypes.data, len(rows), max(math.prod(given.shape[1:]), 1)
    kind = table.kind_of(type_name(tensor.values.dtype))
    return Form(None, kind, math.prod(tensor.dense_shape), layout), values.ctypes.data, (values, rows)


def layout_of(tensor: Any) -> dict[str, Any]:
    shape = tuple(tensor.shape)
    dense = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return {
        "shape": shape,
        "strides": dense if tensor.is_contiguous() else tuple(tensor.stride()),
        "dtype": type_name(tensor.dtype),
        "device": device_of(tensor).lower(),
        "trainable": getattr(tensor, "requires_grad", False),
    }
