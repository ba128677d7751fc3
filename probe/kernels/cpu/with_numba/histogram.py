"""Counting elements by sign and binary exponent."""

import math
from typing import Any

import numpy as np

from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.bins import BINS, FIRST_LIMIT, INFS, LOWEST, NANS, OVER, UNDER, WORDS, ZEROS
from trainprobe.kernels.cpu.with_numba import elements, simd
from trainprobe.kernels.cpu.with_numba.jit import entry, helper, i32

_BATCH = 512
_BATCH_BYTES = 16 * _BATCH
_LANES = 4  # neighbours often share a bin, and would wait for each other's stores
_TALLY_BYTES = 8 * _LANES * WORDS


@helper
def _tally(address: int, count: int, tally: Any) -> None:
    values, bits = simd.pointer(address, np.float64), simd.pointer(address, np.int64)
    places = simd.pointer(simd.scratch(_BATCH_BYTES), np.int32)
    under0 = under1 = under2 = over0 = over1 = over2 = 0
    for i in range(count):
        size = abs(values[i])
        place = min(max(((bits[i] >> 52) & 0x7FF) - 1023 - LOWEST, 0), BINS - 1) + (BINS if bits[i] < 0 else 0)
        counted = (size > 0) & (size < math.inf)
        place = place if counted else ZEROS if size == 0 else INFS if size == math.inf else NANS
        places[i] = i32(place * _LANES + (i & (_LANES - 1)))
        under0 += counted & (size <= UNDER[0])
        under1 += counted & (size <= UNDER[1])
        under2 += counted & (size <= UNDER[2])
        over0 += counted & (size >= OVER[0])
        over1 += counted & (size >= OVER[1])
        over2 += counted & (size >= OVER[2])
    for i in range(count):
        tally[places[i]] += 1
    for limit, found in enumerate((under0, over0, under1, over1, under2, over2)):
        tally[(FIRST_LIMIT + limit) * _LANES] += found


@helper
def _collect(tally: Any, out: Any, index: int) -> None:
    for word in range(WORDS):
        out[index, word] = 0
        for lane in range(_LANES):
            out[index, word] += tally[word * _LANES + lane]
            tally[word * _LANES + lane] = 0


@helper
def _empty(tally: Any) -> Any:
    for word in range(_LANES * WORDS):
        tally[word] = 0
    return tally


@helper
def values_of(tensor: elements.Tensor, divisor: float, start: int, count: int, target: int) -> int:
    """Up to 512 elements, as float64. Returns how many values that makes."""
    address, _, kind, layout = tensor
    staging, size = simd.scratch(_BATCH_BYTES), t.ITEM_SIZE[kind]
    block = address + start * size
    if layout:
        elements.gather(address, size, layout, start, count, staging)
        block = staging
    if divisor != 1 and (kind == t.F32 or kind == t.F64):
        elements.divide(block, kind, count, divisor, staging)
        block = staging
    return elements.decode(block, kind, count, target)


@entry
def count(columns: Any, layouts: Any, divisor: float, out: Any) -> None:
    values, tally = simd.scratch(_BATCH_BYTES), _empty(simd.pointer(simd.scratch(_TALLY_BYTES), np.int64))
    for index in range(columns.shape[1]):
        tensor = elements.locate(columns, layouts, index)
        start, numel = 0, tensor[1]
        while start < numel:
            taken = elements.next_stored(tensor[3], start, numel) - start
            tally[ZEROS * _LANES] += taken
            if not taken:
                taken = min(_BATCH, numel - start)
                _tally(values, values_of(tensor, divisor, start, taken, values), tally)
            start += taken
        _collect(tally, out, index)


@entry
def count_adam(firsts: Any, first_layouts: Any, seconds: Any, second_layouts: Any, constants: Any, out: Any) -> None:
    """Of m/(sqrt(v)+epsilon), where the rows of `constants` are the two bias corrections and epsilon. 0/0 is 0."""
    first, second = simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES)
    m, v = simd.pointer(first, np.float64), simd.pointer(second, np.float64)
    tally = _empty(simd.pointer(simd.scratch(_TALLY_BYTES), np.int64))
    for index in range(firsts.shape[1]):
        one, other = elements.locate(firsts, first_layouts, index), elements.locate(seconds, second_layouts, index)
        m_scale, v_scale, eps = 1 / constants[0, index], 1 / constants[1, index], constants[2, index]
        alike = one[1] == other[1] and elements.is_complex(one[2]) == elements.is_complex(other[2])
        for start in range(0, one[1] if alike else 0, _BATCH):
            taken = min(_BATCH, one[1] - start)
            values_of(one, 1.0, start, taken, first)
            parts = values_of(other, 1.0, start, taken, second)
            for i in range(parts):
                ratio = m[i] * m_scale / (math.sqrt(v[i] * v_scale) + eps)
                m[i] = 0.0 if (m[i] == 0) & (v[i] == 0) else ratio
            _tally(first, parts, tally)
        _collect(tally, out, index)
