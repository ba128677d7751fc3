"""Reads the elements of any layout in logical order, and converts any dtype to float64."""

import math
from typing import Any

import numpy as np

from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.with_numba.jit import f64, helper, i32, i64
from trainprobe.kernels.cpu.with_numba.simd import bitcast, copy, pointer

Tensor = tuple[int, int, int, int]  # address, element count, kind, and the address of the layout record (or 0)


@helper
def from_float32(bits: int) -> float:
    """Convert a float32's bits to float64, exactly even if denormals are flushed, as by `torch.set_flush_denormal`."""
    denormal = f64(i32(bits & 0x7FFFFF)) * (-(2.0**-149) if bits & 0x80000000 else 2.0**-149)
    return f64(bitcast(np.uint32(bits), np.float32)) if bits & 0x7F800000 else denormal


@helper
def from_float16(bits: int) -> float:
    """Convert a float16's bits to float64."""
    magnitude = bits & 0x7FFF
    value: float = bitcast(i64((magnitude + (1008 << 10)) << 42), np.float64)
    if magnitude < 0x400:
        value = i32(magnitude) * 2.0**-24
    if magnitude >= 0x7C00:
        value = math.inf if magnitude == 0x7C00 else math.nan
    return -value if bits & 0x8000 else value


@helper
def is_complex(kind: int) -> bool:
    return t.C32 <= kind <= t.C128


@helper
def decode(address: int, kind: int, count: int, target: int) -> int:
    """Convert `count` elements at `address` to float64 at `target`, two if complex. Return how many were written."""
    out = pointer(target, np.float64)
    if is_complex(kind):
        count *= 2
    if kind == t.F32 or kind == t.C64:
        for i in range(count):
            out[i] = from_float32(i64(pointer(address, np.uint32)[i]))
    elif kind == t.BF16:
        for i in range(count):
            out[i] = from_float32(i64(pointer(address, np.uint16)[i]) << 16)
    elif kind == t.F16 or kind == t.C32:
        for i in range(count):
            out[i] = from_float16(i64(pointer(address, np.uint16)[i]))
    elif kind == t.F64 or kind == t.C128:
        copy(target, address, count * 8)
    else:
        for i in range(count):
            out[i] = _integer_or_byte_value(address, kind, i)
    return count


@helper
def _integer_or_byte_value(address: int, kind: int, i: int) -> float:
    """Return element `i` of an integer, bool or float8 array at `address`, as a float."""
    if kind == t.I16:
        return float(pointer(address, np.int16)[i])
    if kind == t.U16:
        return float(pointer(address, np.uint16)[i])
    if kind == t.I32:
        return float(pointer(address, np.int32)[i])
    if kind == t.U32:
        return float(pointer(address, np.uint32)[i])
    if kind == t.I64:
        return float(pointer(address, np.int64)[i])
    if kind == t.U64:
        return float(pointer(address, np.uint64)[i])
    return float(t.BYTE_VALUES[kind - t.FIRST_BYTE_KIND, pointer(address, np.uint8)[i]])


@helper
def _copy_strided(source: Any, record: Any, start: int, count: int, out: Any) -> None:
    """Copy `count` elements of a strided tensor to `out`, from logical index `start`. `record` is its layout record."""
    size, stride = record[1], record[2]
    rows, row_stride = (record[3], record[4]) if record[0] > 1 else (1, 0)
    copied = 0
    while copied < count:
        # Place the outer dimensions by division, then walk the two inner ones by addition.
        rest, column = divmod(start + copied, size)
        rest, row = divmod(rest, rows)
        offset = row * row_stride
        for dimension in range(2, record[0]):
            rest, index = divmod(rest, record[1 + 2 * dimension])
            offset += index * record[2 + 2 * dimension]
        while row < rows and copied < count:
            out[copied] = source[offset + column * stride]
            copied += 1
            column += 1
            if column == size:
                column = 0
                row += 1
                offset += row_stride


@helper
def _first_stored_row(record: Any, start: int) -> int:
    """Return the index, among a sparse tensor's stored rows, of the first that ends after element `start`."""
    row_numbers, wanted = pointer(record[1], np.int64), start // record[3]
    low, high = 0, record[2]
    while low < high:
        middle = (low + high) // 2
        if row_numbers[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def next_stored(layout: int, start: int, stop: int) -> int:
    """Return the first index in `start:stop` that is not one of a sparse tensor's implicit zeros, or else `stop`."""
    record = pointer(layout, np.int64)
    if not layout or record[0] != t.SPARSE:
        return start
    row = _first_stored_row(record, start)
    if row == record[2]:
        return stop
    return int(min(max(pointer(record[1], np.int64)[row] * record[3], start), stop))


@helper
def gather(address: int, size: int, layout: int, start: int, count: int, target: int) -> None:
    """Copy `count` elements, from logical index `start` of a tensor with any layout, contiguously to `target`.

    `size` is an element's size in bytes. `layout` is the address of the layout record, or 0 for a contiguous tensor.
    """
    record = pointer(layout, np.int64)
    if not layout:
        copy(target, address + start * size, count * size)
    elif record[0] == t.SPARSE:
        for i in range(count * size):
            pointer(target, np.uint8)[i] = 0
        for row in range(_first_stored_row(record, start), record[2]):
            origin = pointer(record[1], np.int64)[row] * record[3]
            low, high = max(origin, start), min(origin + record[3], start + count)
            if low >= high:
                break
            stored = address + (row * record[3] + low - origin) * size
            copy(target + (low - start) * size, stored, (high - low) * size)
    elif size == 1:
        _copy_strided(pointer(address, np.uint8), record, start, count, pointer(target, np.uint8))
    elif size == 2:
        _copy_strided(pointer(address, np.uint16), record, start, count, pointer(target, np.uint16))
    elif size == 4:
        _copy_strided(pointer(address, np.uint32), record, start, count, pointer(target, np.uint32))
    elif size == 8:
        _copy_strided(pointer(address, np.uint64), record, start, count, pointer(target, np.uint64))
    else:
        _copy_strided(pointer(address, np.complex128), record, start, count, pointer(target, np.complex128))


@helper
def divide(address: int, kind: int, count: int, divisor: float, target: int) -> None:
    """Write `count` float32 or float64 elements, divided by the loss scale, to `target`.

    The division is in the tensor's own dtype, as when an optimizer unscales a gradient.
    """
    if kind == t.F32:
        for i in range(count):
            pointer(target, np.float32)[i] = pointer(address, np.float32)[i] / np.float32(divisor)
    else:
        for i in range(count):
            pointer(target, np.float64)[i] = pointer(address, np.float64)[i] / divisor


@helper
def locate(columns: Any, layouts: Any, index: int) -> Tensor:
    """Return the address, element count, kind and layout record's address (or 0) of a table's tensor `index`."""
    layout = columns[t.LAYOUT, index]
    record = 0 if layout == t.DENSE else i64(layouts.ctypes.data) + 8 * layout
    return columns[t.ADDRESS, index], columns[t.NUMEL, index], columns[t.KIND, index], int(record)
