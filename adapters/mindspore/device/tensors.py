"""Finds the address and layout of a MindSpore tensor's elements.

`asnumpy()` takes 5 microseconds, most of it to wait for pending work. Waiting once and then taking each tensor's
address is several times faster.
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
_MEMORY_ACCESSORS = _compat.data_ptr, _compat.untyped_storage, _compat.storage_offset


def type_name(dtype: Any) -> str:
    """Return trainprobe's name for a MindSpore dtype, such as "float32"."""
    return str(dtype).lower().replace("float8e", "float8_e")


def device_of(tensor: Any) -> str:
    """Return the name of the tensor's device. Before 2.7 a tensor has no `device`, so the context's target is used."""
    return str(getattr(tensor, "device", None) or ms.get_context("device_target"))


def described(cpu_is_host: bool, tensor: Any) -> tuple[Form, int] | None:
    """Return the form and address of a tensor that is all in memory, and None for anything else."""
    if not isinstance(tensor, ms.Tensor) or tensor.has_init or lacking(*_MEMORY_ACCESSORS):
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
    """A cheap check that tensors have the same devices, dtypes, sizes and layouts as those that it was made from."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._on_cpu = "CPU" in map(_device, tensors)
        self._expected = self._properties_of(tensors)

    def _properties_of(self, tensors: Sequence[Any]) -> list[list[Any]]:
        """Return the tensors' devices, dtypes, sizes, contiguity and storage sizes, each read with one `map`."""
        getters = _device, _compat.dtype_of, _compat.size_of, _compat.is_contiguous
        sizes = map(_storage_bytes, map(_compat.untyped_storage, tensors))
        return [*(list(map(getter, tensors)) for getter in getters), list(sizes)]

    def __call__(self, tensors: Sequence[Any]) -> list[int] | None:
        """Return the tensors' addresses if their layouts are as expected, and otherwise None."""
        if self._on_cpu:
            _compat.executor.sync()
        if not all(issubclass(cls, ms.Tensor) for cls in set(map(type, tensors))) or any(map(_init, tensors)):
            return None
        return list(map(_compat.data_ptr, tensors)) if self._properties_of(tensors) == self._expected else None


def is_in_memory(tensor: Any) -> bool:
    """Return whether the tensor's storage holds all its elements. MindSpore's own operations do not check this."""
    if not _compat.untyped_storage:  # in such a version, a program cannot free a storage either
        return True
    span = tensor.size if tensor.is_contiguous() else table.span(tensor.shape, tensor.stride())
    return not span or bool(tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + span) * tensor.itemsize)


def host_copy(tensor: Any) -> tuple[Form, int, Any]:
    """Bring a dense or sparse tensor's values to host memory, and return their form, address and owner.

    Raise TypeError or ValueError if there are no values to read.
    """
    if hasattr(tensor, "dense_shape"):
        return _host_copy_of_sparse_rows(tensor)
    if isinstance(tensor, ms.COOTensor | ms.CSRTensor):
        tensor = tensor.to_dense()
    if not isinstance(tensor, ms.Tensor):
        raise TypeError(f"a {type(tensor).__name__} is no tensor")
    if tensor.has_init:  # reading it would run its random initialiser early, and change the order of random draws
        raise ValueError("it has not been initialised")
    if not is_in_memory(tensor):
        raise ValueError("its storage has been freed or shrunk")
    return *table.from_array(array := tensor.asnumpy(), type_name(tensor.dtype)), array


def _host_copy_of_sparse_rows(tensor: Any) -> tuple[Form, int, Any]:
    """Copy a row-sparse gradient to the host, summing rows that occur twice. Return its form, address and owner."""
    row_values = tensor.values.asnumpy()
    rows, inverse = np.unique(tensor.indices.asnumpy().astype(np.int64), return_inverse=True)
    summed = np.zeros((len(rows), *row_values.shape[1:]), row_values.dtype)
    np.add.at(summed, inverse, row_values)
    layout = table.SPARSE, rows.ctypes.data, len(rows), max(math.prod(row_values.shape[1:]), 1)
    kind = table.kind_of(type_name(tensor.values.dtype))
    return Form(None, kind, math.prod(tensor.dense_shape), layout), summed.ctypes.data, (summed, rows)


def layout_of(tensor: Any) -> dict[str, Any]:
    """Return the tensor's shape, strides, dtype, device and whether it is trainable."""
    shape = tuple(tensor.shape)
    dense_strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return {
        "shape": shape,
        "strides": dense_strides if tensor.is_contiguous() else tuple(tensor.stride()),
        "dtype": type_name(tensor.dtype),
        "device": device_of(tensor).lower(),
        "trainable": getattr(tensor, "requires_grad", False),
    }
