"""Reads the elements of any layout in logical order, and converts any dtype to float64."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.core.arrays import Floats, Int64s
from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.table import HostTable

CHUNK = 1 << 16  # elements that are worked on at once, so that their temporaries stay in the processor's cache
_RAW_DTYPES = [np.dtype("c16" if size == 16 else f"u{size}") for size in t.ITEM_SIZE.tolist()]
_COMPONENT_KINDS = {t.C32: t.F16, t.C64: t.F32, t.C128: t.F64}
_DENORMAL = np.array([1], np.uint32).view(np.float32)
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


def memory(address: int, count: int, kind: int) -> Any:
    """Return a writable NumPy view of the raw bits of `count` elements at `address`."""
    bits = _RAW_DTYPES[kind]
    return np.frombuffer(_memory_view(address, count * bits.itemsize, _WRITABLE) if count else b"", bits)


class Tensor:
    """Gives access to the raw bits of one tensor in a host table, whether it is contiguous, strided or sparse."""

    def __init__(self, table: HostTable, address: int, numel: int, kind: int, layout: int) -> None:
        self.numel, self.kind = numel, kind
        self._stored_rows: Int64s | None = None
        if layout == t.DENSE:
            self._bits = memory(address, numel, kind)
        elif table.layouts[layout] == t.SPARSE:
            rows_address, rows, self._width = table.layouts[layout + 1 : layout + 4].tolist()
            self._stored_rows = memory(rows_address, rows, t.I64).view(np.int64)
            self._bits = memory(address, rows * self._width, kind)
        else:
            shape, strides = table.layouts[layout + 1 :][: 2 * table.layouts[layout]].reshape(-1, 2)[::-1].T
            first = memory(address, 1, kind)
            self._bits = np.lib.stride_tricks.as_strided(first, shape, strides * first.itemsize).flat

    def take(self, indices: Int64s) -> Any:
        """Return the raw bits of the elements at these flat indices. Those that a sparse tensor leaves out are 0."""
        if self._stored_rows is None:
            return self._bits[indices]
        (rows, columns), bits = np.divmod(indices, self._width), np.zeros(len(indices), self._bits.dtype)
        places = np.searchsorted(self._stored_rows, rows)
        stored = np.append(self._stored_rows, -1)[places] == rows
        bits[stored] = self._bits[(places * self._width + columns)[stored]]
        return bits

    def between(self, start: int, stop: int) -> Any:
        """Return the raw bits of the elements `start:stop`, in logical order."""
        stop = min(stop, self.numel)
        return self._bits[start:stop] if self._stored_rows is None else self.take(np.arange(start, stop))

    def stored_chunks(self) -> Iterator[tuple[Any, int | Int64s]]:
        """Yield the raw bits of the stored elements, a chunk at a time, with the index of the chunk's first element.

        A sparse tensor yields an array with every element's index instead.
        """
        for start in range(0, len(self._bits), CHUNK):
            bits = self._bits[start : start + CHUNK]
            if self._stored_rows is None:
                yield bits, start
            else:
                rows, columns = np.divmod(start + np.arange(len(bits)), self._width)
                yield bits, self._stored_rows[rows] * self._width + columns


def tensors_of(table: Any, positions: Any = slice(None)) -> list[Tensor]:
    """Return a `Tensor` for each of `positions` in `table`, which is a `HostTable` or its columns and layouts."""
    table = HostTable(*table)
    return [Tensor(table, *column) for column in table.columns[:, positions].T.tolist()]


def divided(bits: Any, kind: int, divisor: float) -> Any:
    """Divide float32 or float64 elements, given as raw bits, by the loss scale. Return other dtypes unchanged.

    The division is in the elements' own dtype, as when an optimizer unscales a gradient.
    """
    if divisor == 1 or kind not in (t.F32, t.F64):
        return bits
    typed = bits.view(t.TYPE_NAMES[kind])
    return (typed / typed.dtype.type(divisor)).view(bits.dtype)


def values(bits: Any, kind: int) -> Floats:
    """Convert raw bits of the dtype `kind` into a new float64 array. A complex element becomes two values."""
    kind = _COMPONENT_KINDS.get(kind, kind)
    if kind >= t.FIRST_BYTE_KIND:
        return np.asarray(t.BYTE_VALUES[kind - t.FIRST_BYTE_KIND].take(bits))
    typed = (
        (bits.astype(np.uint32) << np.uint32(16)).view(np.float32) if kind == t.BF16 else bits.view(t.TYPE_NAMES[kind])
    )
    doubles: Floats = typed.astype(np.float64)
    if kind <= t.BF16 and not _DENORMAL.astype(np.float64)[0]:  # the thread flushes denormals to zero
        words = typed.view(np.int32)
        denormals = np.copysign((words & 0x7FFFFF) * 2.0**-149, words)
        doubles = np.where(words & 0x7F800000, doubles, denormals)
    return doubles
