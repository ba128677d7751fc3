"""Where a PyTorch tensor's elements are in host memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from trainprobe.core.batch import Layout
from trainprobe.kernels import table
from trainprobe.kernels.table import ADDRESS, KIND, NUMEL, HostTensor, Int64s

_KINDS = {getattr(torch, name): kind for name, kind in table.KINDS.items() if hasattr(torch, name)}
TYPE_NAMES = {getattr(torch, name): name for name in table.KINDS if hasattr(torch, name)}
# A complex tensor may be a lazy conjugate of its memory, which only the slow path looks for.
_PLAIN_KINDS = {dtype: kind for dtype, kind in _KINDS.items() if not dtype.is_complex}
_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
_dtype, _is_cpu = attrgetter("dtype"), attrgetter("is_cpu")
# A view into freed storage, as FSDP leaves them, has its offset for an address.
_LOWEST_SURE_ADDRESS = 1 << 38


def plain_columns(tensors: Sequence[Any]) -> Int64s:
    """Each question is asked of the whole list in one `map`, which costs a third of a Python loop."""
    columns = np.zeros((4, len(tensors)), np.int64)
    with torch._C.DisableTorchFunction():  # a mode such as set_default_device would add microseconds to each call
        try:
            if set(map(type, tensors)) <= _PLAIN_TYPES:
                _fill(columns, tensors)
                return columns
        except RuntimeError:  # one has no storage
            pass
        plain = [
            i for i, tensor in enumerate(tensors) if type(tensor) in _PLAIN_TYPES and torch._C._has_storage(tensor)
        ]
        some = np.zeros((4, len(plain)), np.int64)
        _fill(some, [tensors[i] for i in plain])
        columns[:, plain] = some
    return columns


def plain(tensor: Any) -> tuple[int, int, int] | None:
    """One tensor's address, size and kind, if it is contiguous in host memory."""
    if type(tensor) in _PLAIN_TYPES and tensor.is_cpu and torch._C._has_storage(tensor) and tensor.is_contiguous():
        kind, address = _PLAIN_KINDS.get(tensor.dtype), tensor.data_ptr()
        if kind is not None and address != tensor.storage_offset() * tensor.itemsize and not tensor.is_neg():
            return address, tensor.numel(), kind
    return None


def _fill(columns: Int64s, tensors: Sequence[torch.Tensor]) -> None:
    count = len(tensors)
    addresses = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, count)
    columns[NUMEL] = np.fromiter(map(torch.Tensor.numel, tensors), np.int64, count)
    dtypes = list(map(_dtype, tensors))
    uniform = count and dtypes.count(dtypes[0]) == count
    columns[KIND] = _PLAIN_KINDS.get(dtypes[0], -1) if uniform else list(map(_PLAIN_KINDS.get, dtypes, repeat(-1)))
    addresses[columns[KIND] < 0] = 0
    for test in (_is_cpu, torch.Tensor.is_contiguous):
        if not all(map(test, tensors)):
            addresses[~np.fromiter(map(test, tensors), bool, count)] = 0
    for position in np.flatnonzero((addresses > 0) & (addresses < _LOWEST_SURE_ADDRESS)).tolist():
        addresses[position] *= addresses[position] != tensors[position].storage_offset() * tensors[position].itemsize
    columns[ADDRESS] = addresses


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a tensor whose values this rank does not have."""

    reason: str
    is_cpu = True


def host_tensor(tensor: Any) -> HostTensor:
    if isinstance(tensor, Unreadable):
        raise ValueError(tensor.reason)
    with torch.no_grad():
        tensor = local_part(tensor).detach()
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_quantized:
            tensor = tensor.dequantize()
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise TypeError(f"a {type(tensor).__name__} does not show its values")
        if tensor.is_meta or tensor.is_nested:
            raise TypeError("a meta or nested tensor has no block of values")
        tensor = tensor.to_dense() if tensor.is_mkldnn else tensor.cpu()
        kind = table.kind_of(_type_name(tensor))
        if tensor.layout != torch.strided:
            return _sparse(tensor, kind)
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if (
            tensor.numel()
            and tensor.untyped_storage().nbytes() < (tensor.storage_offset() + reach + 1) * tensor.itemsize
        ):
            raise ValueError("its storage has been freed")
        tensor = tensor.resolve_conj().resolve_neg()
        if tensor.numel() and not tensor.data_ptr():
            raise ValueError("it has no memory")
        return HostTensor(tensor, tensor.data_ptr(), tensor.numel(), kind, table.strided(tensor.shape, tensor.stride()))


def _sparse(tensor: torch.Tensor, kind: int) -> HostTensor:
    if tensor.layout != torch.sparse_coo:
        tensor = tensor.to_sparse_coo()
    tensor = tensor.coalesce()  # a copy: the optimizer still gets the tensor as it was
    values, indices = tensor.values().resolve_conj().contiguous(), tensor.indices()
    rows = torch.zeros(indices.shape[1], dtype=torch.int64, device="cpu")
    for size, index in zip(tensor.shape, indices, strict=False):
        rows = rows * size + index
    layout = table.sparse(rows.data_ptr(), len(rows), max(math.prod(values.shape[1:]), 1))
    return HostTensor((values, rows), values.data_ptr(), tensor.numel(), kind, layout)


def local_part(tensor: Any) -> Any:
    """This rank's part of a DTensor."""
    return tensor._local_tensor if hasattr(tensor, "placements") else tensor


def _type_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def layout_of(tensor: Any) -> Layout:
    local = local_part(tensor)
    if torch.nn.parameter.is_lazy(local):
        return Layout((0,), None, _type_name(local), str(local.device), tensor.requires_grad)
    strides = tuple(local.stride()) if local.layout == torch.strided else None
    return Layout(tuple(local.shape), strides, _type_name(local), str(local.device), tensor.requires_grad)
