"""Computes histograms of tensors, by sign and binary exponent."""

import math
from typing import Any

import numpy as np

from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.bins import BINS, FIRST_LIMIT, INFS, LOWEST, NANS, OVER, UNDER, WORDS, ZEROS
from trainprobe.kernels.cpu.with_numba import elements, simd
from trainprobe.kernels.cpu.with_numba.jit import entry, helper, i32

_BATCH = 512
_BATCH_BYTES = 16 * _BATCH
_LANES = 4  # counters for each bin: adjacent elements often share a bin, and would wait for each other's stores
_TALLY_BYTES = 8 * _LANES * WORDS


@helper
def _add_to_tally(address: int, count: int, tally: Any) -> None:
    """Add `count` float64 values to the histogram counters: bins, zeros, NaN, Inf, underflow and overflow."""
    values, bits = simd.pointer(address, np.float64), simd.pointer(address, np.int64)
    slots = simd.pointer(simd.scratch(_BATCH_BYTES), np.int32)
    under0 = under1 = under2 = over0 = over1 = over2 = 0
    for i in range(count):
        magnitude = abs(values[i])
        bin_index = min(max(((bits[i] >> 52) & 0x7FF) - 1023 - LOWEST, 0), BINS - 1) + (BINS if bits[i] < 0 else 0)
        counted = (magnitude > 0) & (magnitude < math.inf)
        bin_index = bin_index if counted else ZEROS if magnitude == 0 else INFS if magnitude == math.inf else NANS
        slots[i] = i32(bin_index * _LANES + (i & (_LANES - 1)))
        under0 += counted & (magnitude <= UNDER[0])
        under1 += counted & (magnitude <= UNDER[1])
        under2 += counted & (magnitude <= UNDER[2])
        over0 += counted & (magnitude >= OVER[0])
        over1 += counted & (magnitude >= OVER[1])
        over2 += counted & (magnitude >= OVER[2])
    for i in range(count):
        tally[slots[i]] += 1
    for limit, limit_count in enumerate((under0, over0, under1, over1, under2, over2)):
        tally[(FIRST_LIMIT + limit) * _LANES] += limit_count


@helper
def _flush_tally(tally: Any, out: Any, index: int) -> None:
    """Sum each bin's counters into row `index` of `out`, and reset them to zero."""
    for word in range(WORDS):
        out[index, word] = 0
        for lane in range(_LANES):
            out[index, word] += tally[word * _LANES + lane]
            tally[word * _LANES + lane] = 0


@helper
def _zeroed(tally: Any) -> Any:
    """Set all histogram counters to zero, and return them."""
    for word in range(_LANES * WORDS):
        tally[word] = 0
    return tally


@helper
def values_of(tensor: elements.Tensor, divisor: float, start: int, count: int, target: int) -> int:
    """Write up to 512 of a tensor's elements to `target` as unscaled float64. Return the count of values written."""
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
    """Fill a row of `out` with the histogram counts of each tensor in the table, with the loss scale divided out."""
    values, tally = simd.scratch(_BATCH_BYTES), _zeroed(simd.pointer(simd.scratch(_TALLY_BYTES), np.int64))
    for index in range(columns.shape[1]):
        tensor = elements.locate(columns, layouts, index)
        start, numel = 0, tensor[1]
        while start < numel:
            taken = elements.next_stored(tensor[3], start, numel) - start
            tally[ZEROS * _LANES] += taken
            if not taken:
                taken = min(_BATCH, numel - start)
                _add_to_tally(values, values_of(tensor, divisor, start, taken, values), tally)
            start += taken
        _flush_tally(tally, out, index)


@entry
def count_adam(firsts: Any, first_layouts: Any, seconds: Any, second_layouts: Any, constants: Any, out: Any) -> None:
    """Fill a row of `out` with the histogram counts of each Adam update, m/(sqrt(v)+epsilon), with 0/0 taken as 0.

    The rows of `constants` are the two bias corrections and epsilon.
    """
    m_buffer, v_buffer = simd.scratch(_BATCH_BYTES), simd.scratch(_BATCH_BYTES)
    m, v = simd.pointer(m_buffer, np.float64), simd.pointer(v_buffer, np.float64)
    tally = _zeroed(simd.pointer(simd.scratch(_TALLY_BYTES), np.int64))
    for index in range(firsts.shape[1]):
        m_tensor, v_tensor = (
            elements.locate(firsts, first_layouts, index),
            elements.locate(seconds, second_layouts, index),
        )
        m_scale, v_scale, eps = 1 / constants[0, index], 1 / constants[1, index], constants[2, index]
        moments_match = m_tensor[1] == v_tensor[1] and elements.is_complex(m_tensor[2]) == elements.is_complex(
            v_tensor[2]
        )
        for start in range(0, m_tensor[1] if moments_match else 0, _BATCH):
            taken = min(_BATCH, m_tensor[1] - start)
            values_of(m_tensor, 1.0, start, taken, m_buffer)
            value_count = values_of(v_tensor, 1.0, start, taken, v_buffer)
            for i in range(value_count):
                ratio = m[i] * m_scale / (math.sqrt(v[i] * v_scale) + eps)
                m[i] = 0.0 if (m[i] == 0) & (v[i] == 0) else ratio
            _add_to_tally(m_buffer, value_count, tally)
        _flush_tally(tally, out, index)
