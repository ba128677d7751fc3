"""Reading elements of any layout in logical order, and turning any type into float64."""

import math
from typing import Any

import numpy as np

from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.with_numba.jit import f64, helper, i32, i64
from trainprobe.kernels.cpu.with_numba.simd import bitcast, copy, pointer

Tensor = tuple[int, int, int, int]  # as `locate` gives it


@helper
def from_single(bits: int) -> float:
    """Exact even where the thread flushes denormals to zero, as after `torch.set_flush_denormal`."""
    tiny = f64(i32(bits & 0x7FFFFF)) * (-(2.0**-149) if bits & 0x80000000 else 2.0**-149)
    return f64(bitcast(np.uint32(bits), np.float32)) if bits & 0x7F800000 else tiny


@helper
def from_half(bits: int) -> float:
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
    """Write `count` elements to `target` as float64, two for a complex one. Returns how many it wrote."""
    out = pointer(target, np.float64)
    if is_complex(kind):
        count *= 2
    if kind == t.F32 or kind == t.C64:
        for i in range(count):
            out[i] = from_single(i64(pointer(address, np.uint32)[i]))
    elif kind == t.BF16:
        for i in range(count):
            out[i] = from_single(i64(pointer(address, np.uint16)[i]) << 16)
    elif kind == t.F16 or kind == t.C32:
        for i in range(count):
            out[i] = from_half(i64(pointer(address, np.uint16)[i]))
    elif kind == t.F64 or kind == t.C128:
        copy(target, address, count * 8)
    else:
        for i in range(count):
            out[i] = _rare(address, kind, i)
    return count


@helper
def _rare(address: int, kind: int, i: int) -> float:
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
    size, stride = record[1], record[2]
    rows, row_stride = (record[3], record[4]) if record[0] > 1 else (1, 0)
    done = 0
    while done < count:
        # Place the outer dimensions by division, then walk the two inner ones by addition.
        rest, column = divmod(start + done, size)
        rest, row = divmod(rest, rows)
        offset = row * row_stride
        for dimension in range(2, record[0]):
            rest, index = divmod(rest, record[1 + 2 * dimension])
            offset += index * record[2 + 2 * dimension]
        while row < rows and done < count:
            out[done] = source[offset + column * stride]
            done += 1
            column += 1
            if column == size:
                column = 0
                row += 1
                offset += row_stride


@helper
def _first_stored(record: Any, start: int) -> int:
    """The first stored row of a sparse tensor that ends after element `start`."""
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
    """The first element in `start:stop` that is not one of a sparse tensor's implicit zeros, or `stop`."""
    record = pointer(layout, np.int64)
    if not layout or record[0] != t.SPARSE:
        return start
    row = _first_stored(record, start)
    if row == record[2]:
        return stop
    return int(min(max(pointer(record[1], np.int64)[row] * record[3], start), stop))


@helper
def gather(address: int, size: int, layout: int, start: int, count: int, target: int) -> None:
    """Copy `count` elements of `size` bytes to `target`. `layout` is the address of its record, or 0."""
    record = pointer(layout, np.int64)
    if not layout:
        copy(target, address + start * size, count * size)
    elif record[0] == t.SPARSE:
        for i in range(count * size):
            pointer(target, np.uint8)[i] = 0
        for row in range(_first_stored(record, start), record[2]):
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
    """Divide in the tensor's own type, as an optimizer does when it unscales a gradient."""
    if kind == t.F32:
        for i in range(count):
            pointer(target, np.float32)[i] = pointer(address, np.float32)[i] / np.float32(divisor)
    else:
        for i in range(count):
            pointer(target, np.float64)[i] = pointer(address, np.float64)[i] / divisor


@helper
def locate(columns: Any, layouts: Any, index: int) -> Tensor:
    """A table's tensor as its address, element count, kind and the address of its layout record (or 0)."""
    layout = columns[t.LAYOUT, index]
    record = 0 if layout == t.DENSE else i64(layouts.ctypes.data) + 8 * layout
    return columns[t.ADDRESS, index], columns[t.NUMEL, index], columns[t.KIND, index], int(record)
