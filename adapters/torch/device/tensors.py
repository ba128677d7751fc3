"""Finds a PyTorch tensor's elements in memory, and checks that they are safe to read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from trainprobe.adapters.torch import _compat
from trainprobe.kernels.cpu import table
from trainprobe.kernels.cpu.table import Form

TYPE_NAMES = {getattr(torch, name): name for name in table.KINDS if hasattr(torch, name)}
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_NUMPY_TYPESTRS = {
    table.KINDS[name]: np.dtype(name).str
    for name in ("int64", "int32", "int16", "int8", "uint8", "bool", "float16", "float32", "float64")
}
# Ascend's NCHW, ND and NCDHW. The others are tiled, so a view of their bits is not in order.
PLAIN_FORMATS = 0, 2, 30


@lru_cache(4096)
def _form(dtype: Any, device: Any, shape: Any, strides: Any, cpu_is_host: bool) -> tuple[Form, int, int] | None:
    """Return the `Form` of such a tensor, its element size, and how many bytes of storage it spans.

    Return None for a dtype that the kernels cannot read.
    """
    if dtype not in TYPE_NAMES:
        return None
    kernel_device, kind = None if cpu_is_host and device.type == "cpu" else device, table.KINDS[TYPE_NAMES[dtype]]
    form = Form(kernel_device, kind, math.prod(shape), table.strided(shape, strides))
    return form, dtype.itemsize, table.span(shape, strides) * dtype.itemsize


def described(cpu_is_host: bool, tensor: Any) -> tuple[Form, int] | None:
    """Return the form and address of a plain tensor that is all in memory, and None for anything else."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.is_neg():
        return None
    try:
        address, storage_bytes = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:  # it has no storage, as a sparse tensor has none
        return None
    if (form_and_sizes := _form(tensor.dtype, tensor.device, tensor.shape, tensor.stride(), cpu_is_host)) is None:
        return None
    (form, itemsize, span_bytes), offset = form_and_sizes, tensor.storage_offset()
    # A meta or zero tensor has a storage of the right size at address 0.
    if (span_bytes and (address in (0, offset * itemsize) or storage_bytes < offset * itemsize + span_bytes)) or (
        tensor.dtype.is_complex and tensor.is_conj()
    ):
        return None
    if form.device is not None and form.device.type == "npu" and _compat.npu_format(tensor) not in PLAIN_FORMATS:
        return form._replace(layout=table.UNKNOWN), address
    return form, address


class LayoutCheck:
    """Checks, in three passes of native code, that tensors still have the layouts of those it was made from.

    It holds no reference to any tensor.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._are_alike = _compat.tensor_guards(tensors)
        self._storage_sizes = list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors)))
        on_npu = any(tensor.device.type == "npu" for tensor in tensors[:1])
        self._formats = list(map(_compat.npu_format, tensors)) if on_npu else None

    def __call__(self, tensors: Sequence[Any]) -> list[int] | None:
        """Return the tensors' addresses if their layouts and storage sizes are unchanged, and otherwise None."""
        with _compat.without_function_modes():  # a mode such as set_default_device would add microseconds to each call
            if (
                self._are_alike(*tensors)
                # A storage that has been shrunk can come back at the same address.
                and self._storage_sizes
                == [*map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))]
                and (self._formats is None or self._formats == [*map(_compat.npu_format, tensors)])
            ):
                return [*map(torch.Tensor.data_ptr, tensors)]
        return None


def flat_view(tensor: Any) -> Any:
    """Return a contiguous CPU tensor's memory as an array, which must not outlive it. Return None for any other.

    `Tensor.numpy` would mark the program's storage as one that can never be resized.
    """
    if (description := described(True, tensor)) is None:
        return None
    (device, kind, numel, layout), address = description
    if device is not None or layout or kind not in _NUMPY_TYPESTRS:
        return None
    interface = {"data": (address, False), "shape": (numel,), "typestr": _NUMPY_TYPESTRS[kind], "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)) if numel else np.empty(0, _NUMPY_TYPESTRS[kind])


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is dense and its storage holds all of it.

    PyTorch's own operations do not check this, and would crash.
    """
    if not _compat.has_storage(tensor) or tensor.is_nested or tensor.is_meta or _compat.is_zero_tensor(tensor):
        return False
    span = tensor.numel() if tensor.is_contiguous() else table.span(tensor.shape, tensor.stride())
    return not span or tensor.untyped_storage().nbytes() >= (int(tensor.storage_offset()) + span) * tensor.itemsize


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is of a subclass that computes its values, through `__torch_dispatch__`."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a tensor whose values this rank does not have."""

    reason: str


def values_of(tensor: Any) -> torch.Tensor:
    """Return this rank's values, on their device, as a dense or sparse tensor that is safe to read.

    Raise ValueError or TypeError if the tensor has none.
    """
    if isinstance(tensor, Unreadable):
        raise ValueError(tensor.reason)
    with torch.no_grad():
        values: torch.Tensor = local_part(tensor)
        if is_wrapper(values):
            require_memory(values)
            if is_wrapper(values := values.dequantize()):
                raise TypeError(f"a {type(values).__name__} does not show its values")
        with _compat.without_function_modes():  # a subclass that only adds methods then gives a plain tensor
            values = values.detach()
            if values.is_meta or values.is_nested:
                raise TypeError("a meta or nested tensor has no block of values")
            if _compat.is_zero_tensor(values):
                return torch.zeros((), dtype=values.dtype, device=values.device).expand(values.shape)
            require_memory(values)
            values = values.dequantize() if values.is_quantized else values.to_dense() if values.is_mkldnn else values
            return values.resolve_conj().resolve_neg()


def require_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or raise ValueError if an operation on it would read past the end of a storage."""
    if is_wrapper(tensor):
        for name in tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ():
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                require_memory(inner)
    elif tensor.layout == torch.strided:
        if not is_in_memory(tensor):
            raise ValueError("its storage has been freed or shrunk")
    elif not tensor.is_mkldnn:
        require_memory(_compat.sparse_values(tensor))
    return tensor


def host_copy(tensor: Any) -> tuple[Form, int, Any]:
    """Return the form and address of the tensor's values in host memory, and the object that keeps them alive.

    The values are copied only if they must be.
    """
    tensor = values_of(tensor).cpu()
    kind = table.kind_of(_type_name(tensor))
    if tensor.layout != torch.strided:
        return _sparse_host_copy(tensor, kind)
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("it has no memory")
    return Form(None, kind, tensor.numel(), table.strided(tensor.shape, tensor.stride())), tensor.data_ptr(), tensor


def _sparse_host_copy(tensor: torch.Tensor, kind: int) -> tuple[Form, int, Any]:
    """Return the form, address and owners of a sparse CPU tensor's values, coalesced and with flat indices."""
    if tensor.layout != torch.sparse_coo:
        tensor = tensor.to_sparse_coo()
    tensor = tensor.coalesce()  # a copy: the optimizer still gets the tensor as it was
    values, indices = tensor.values().resolve_conj().resolve_neg().contiguous(), tensor.indices()
    rows = torch.zeros(indices.shape[1], dtype=torch.int64, device="cpu")
    for size, index in zip(tensor.shape, indices, strict=False):
        rows = rows * size + index
    layout = table.SPARSE, rows.data_ptr(), len(rows), max(math.prod(values.shape[1:]), 1)
    return Form(None, kind, tensor.numel(), layout), values.data_ptr(), (values, rows)


def local_part(tensor: Any) -> Any:
    """Return this rank's part of a DTensor, or the plain tensor that holds all values of another wrapper."""
    if type(tensor) in PLAIN_TYPES:
        return tensor
    local = _compat.local_tensor(tensor) if hasattr(tensor, "placements") else tensor
    return local if type(local) in PLAIN_TYPES else _compat.wrapped_values(local)


def _type_name(tensor: torch.Tensor) -> str:
    """Return the name of the tensor's dtype, such as "float32"."""
    return str(tensor.dtype).removeprefix("torch.")


def layout_of(tensor: Any) -> dict[str, Any]:
    """Return the shape, strides, dtype and device of this rank's part of a tensor, and whether it is trainable."""
    local = local_part(tensor)
    shapeless = torch.nn.parameter.is_lazy(local) or local.is_nested
    return {
        "shape": (0,) if shapeless else tuple(local.shape),
        "strides": tuple(local.stride()) if not shapeless and local.layout == torch.strided else None,
        "dtype": _type_name(local),
        "device": str(local.device),
        "trainable": tensor.requires_grad,
    }
