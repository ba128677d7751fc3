"""Describes a list of tensors in host memory as the kernels take it: addresses, sizes, dtypes and layouts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core.arrays import Int64s

# The index of a dtype in this table is called its `kind`.
_ITEM_SIZES = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float64": 8,
    "complex32": 4,
    "complex64": 8,
    "complex128": 16,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
}
KINDS = {name: kind for kind, name in enumerate(_ITEM_SIZES)}
TYPE_NAMES = list(KINDS)
ITEM_SIZE = np.array(list(_ITEM_SIZES.values()), np.int64)
F32, BF16, F16, F64, C32, C64, C128, I16, U16, I32, U32, I64, U64, FIRST_BYTE_KIND = range(14)

# The rows of `HostTable.columns`.
ADDRESS, NUMEL, KIND, LAYOUT = range(4)
# LAYOUT is DENSE, or the place in `HostTable.layouts` of one of these records:
#   ndim, then a size and a stride in elements for each dimension, the innermost first
#   SPARSE, the address of the sorted int64 row numbers, their count, the length of a row
DENSE = SPARSE = -1
UNKNOWN = (-2,)  # the layout of a tensor on a device that only its framework can put in order
# The rows of a list of chunks.
TENSOR, START, STOP = range(3)
_NO_SHARDS = np.empty((4, 0), np.int64)


def _float8_values(exponent_bits: int, bias: int, nans: list[int], infinite: bool = False) -> list[float]:
    """Return the value of each of the 256 bit patterns of a float8 format. `nans` lists the patterns that are NaN."""
    fraction_bits = 7 - exponent_bits
    values = []
    for byte in range(256):
        exponent, fraction = divmod(byte & 0x7F, 1 << fraction_bits)
        value = math.ldexp(fraction + (bool(exponent) << fraction_bits), max(exponent, 1) - bias - fraction_bits)
        if infinite and exponent == (1 << exponent_bits) - 1:
            value = math.nan if fraction else math.inf
        values.append(math.nan if byte in nans else -value if byte & 0x80 else value)
    return values


_BYTE_TYPES = {
    "bool": [0.0] + [1.0] * 255,
    "int8": [*range(128), *range(-128, 0)],
    "uint8": [*range(256)],
    "float8_e4m3fn": _float8_values(4, 7, [0x7F, 0xFF]),
    "float8_e5m2": _float8_values(5, 15, [], infinite=True),
    "float8_e4m3fnuz": _float8_values(4, 8, [0x80]),
    "float8_e5m2fnuz": _float8_values(5, 16, [0x80]),
    "float8_e8m0fnu": [2.0 ** (byte - 127) for byte in range(255)] + [math.nan],
}
BYTE_VALUES = np.array([_BYTE_TYPES[name] for name in list(KINDS)[FIRST_BYTE_KIND:]], np.float64)


class Form(NamedTuple):
    """Everything that the kernels must know about a tensor, other than its address."""

    device: Any  # None for a tensor that the host reads
    kind: int
    numel: int
    layout: tuple[int, ...] = ()  # a record of `HostTable.layouts`, or nothing for a contiguous tensor


class HostTable(NamedTuple):
    """A list of tensors in host memory. `columns` has one column for each: address, element count, kind and layout."""

    columns: Int64s
    layouts: Int64s = np.zeros(1, np.int64)
    positions: Int64s = _NO_SHARDS  # for shards, a column of `Shard.position` each

    @staticmethod
    def of(forms: Sequence[Form], positions: Int64s | None = None) -> "HostTable":
        """Build the table for tensors of these forms, with every address set to 0."""
        layouts, layout_offsets = [0], dict[tuple[int, ...], int]({(): DENSE})
        _, kinds, sizes, tensor_layouts = zip(*forms, strict=True) if forms else ((),) * 4
        for layout in dict.fromkeys(tensor_layouts).keys() - layout_offsets.keys():
            layout_offsets[layout] = len(layouts)
            layouts += layout
        columns = np.array(
            [[0] * len(forms), sizes, kinds, list(map(layout_offsets.__getitem__, tensor_layouts))], np.int64
        )
        return HostTable(columns, np.array(layouts, np.int64), _NO_SHARDS if positions is None else positions)


def kind_of(dtype: str) -> int:
    """Return the kernels' integer code for a dtype's name. Raise TypeError if the dtype cannot be measured."""
    if dtype not in KINDS:
        raise TypeError(f"tensors of type {dtype} cannot be measured")
    return KINDS[dtype]


def strided(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return the layout record for a shape and strides, with contiguous dimensions merged. It is () if all are."""
    if 0 in shape:
        return ()
    record: list[int] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if record and stride == record[-2] * record[-1]:
            record[-2] *= size
        else:
            record += size, stride
    return () if record[1:] in ([], [1]) else (len(record) // 2, *record)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements of its storage a strided tensor spans, from its first element to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_complex(kind: Any) -> Any:
    return (kind >= C32) & (kind <= C128)


def from_array(array: Any, dtype: str | None = None) -> tuple[Form, int]:
    """Return the form and address of a NumPy array. `dtype` gives the real type if the array only holds its bits."""
    layout = strided(array.shape, [stride // array.itemsize for stride in array.strides])
    return Form(None, kind_of(dtype or array.dtype.name), array.size, layout), array.ctypes.data
