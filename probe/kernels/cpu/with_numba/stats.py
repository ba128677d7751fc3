"""The fused pass: extremes, sums, counts and the checksum of a list of tensors, in one read of each.
It copies each tensor's sample on the way, while that is in the processor's cache.

A tensor is read in 8 KiB blocks. A block of fp32, bf16 or fp16 goes through the vector loop, whose extremes
also tell whether its float32 sums can be trusted. A block with NaN, Inf or denormals alone, and any other
type, is read again from the first-level cache in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.core.shards import AT_HOME, Position
from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.checksum import BLOCK_BYTES
from trainprobe.kernels.cpu.with_numba import elements, samples, simd, weighing
from trainprobe.kernels.cpu.with_numba.jit import entry, f64, helper, i64, reduction

# A partial result is PARTIAL_WORDS 8-byte words: these floats, then these integers. Values that are too
# large or small to be squared in float64 are summed apart, scaled by _FAR (Blue's method).
_MIN, _MAX, _SUM, _SUM_LARGE, _SQUARES_SMALL, _SQUARES, _SQUARES_LARGE = range(7)
_NANS, _INFS, _ZEROS, _CHECKSUM = range(7, 11)
PARTIAL_WORDS = 11
_PARTIAL_BYTES = 8 * (PARTIAL_WORDS + 1)
_FAR = 2.0**600

_CAREFUL_ELEMENTS = 512
_CAREFUL_BYTES = 16 * _CAREFUL_ELEMENTS
_PREFETCH_BYTES = 2048
# Values are scaled before they are squared in float32. This first guess suits magnitudes of 1e-18 to 1e10.
_FIRST_SCALE = 2.0**20


@helper
def _single_sums(address: int, scale: float, sums: Any, squares: Any) -> tuple[Any, Any]:
    values = simd.load(address, np.float32) * scale
    return sums + values, squares + values * values


@helper
def _pair_sums(first: Any, second: Any, sums: Any, squares: Any) -> tuple[Any, Any]:
    return sums + (first + second), squares + (first * first + second * second)


@helper
def _bfloat_sums(address: int, scale: float, sums: Any, squares: Any) -> tuple[Any, Any]:
    pairs = simd.load(address, np.uint32)
    even, odd = simd.bitcast(pairs << 16, np.float32), simd.bitcast(pairs & 0xFFFF0000, np.float32)
    return _pair_sums(even * scale, odd * scale, sums, squares)


@helper
def _half_sums(address: int, scale: float, sums: Any, squares: Any) -> tuple[Any, Any]:
    first, second = simd.load_halves(address), simd.load_halves(address + simd.BYTES // 2)
    return _pair_sums(first * scale, second * scale, sums, squares)


@helper
def _from_bfloat(bits: int) -> float:
    return elements.from_single(bits << 16)


def _vector_pass(
    lane: Any, add_sums: Callable[..., tuple[Any, Any]], to_float: Callable[[int], float]
) -> Callable[[int, int, int, float, int], float]:
    sign = 1 << (8 * np.dtype(lane).itemsize - 1)
    lane_bytes = np.dtype(lane).itemsize

    def run(address: int, size: int, within: int, scale: float, partial: int) -> float:
        """Add `size` bytes to `partial` and return `scale`, or return the scale to try (0 if none will do).

        Either way, the block's checksum is left in the word after `partial`.
        """
        keys = i64(checksum.KEYS.ctypes.data) + within
        top_signed, top, bottom = simd.full(sign, lane), simd.full(0, lane), simd.full(-1, lane)
        nonzero, weighed = simd.full(0, lane), simd.full(0, np.int64)
        sums = squares = next_sums = next_squares = simd.full(0, np.float32)
        for offset in range(0, size, simd.BYTES):
            simd.prefetch(address + offset + _PREFETCH_BYTES)
            bits = simd.load(address + offset, lane)
            top_signed = simd.signed_max(top_signed, bits)
            top, bottom = simd.unsigned_max(top, bits), simd.unsigned_min(bottom, bits)
            nonzero = nonzero + simd.unsigned_min(bits + bits, 1)
            weighed = weighed + weighing.weigh(address + offset, keys + offset)
            # Two pairs take turns, so that no addition waits for the one before it.
            added = add_sums(address + offset, scale, sums, squares)
            (sums, squares), (next_sums, next_squares) = (next_sums, next_squares), added
        sums, squares = sums + next_sums, squares + next_squares
        floats, counts = simd.pointer(partial, np.float64), simd.pointer(partial, np.int64)
        counts[PARTIAL_WORDS] = simd.total(weighed)

        # As integers, positive floats keep their order and negative ones reverse it; NaN lies beyond Inf.
        positive, negative = i64(simd.signed_top(top_signed)), i64(simd.unsigned_top(top))
        nearest_zero = i64(simd.unsigned_bottom(bottom))
        high = to_float(positive if positive < sign else nearest_zero)
        low = to_float(negative if negative >= sign else nearest_zero)
        if not (abs(high) < math.inf and abs(low) < math.inf):
            return 0.0
        largest = max(abs(high), abs(low))
        if largest and not 2.0**-42 <= largest * scale <= 2.0**56:
            if not 2.0**-100 <= largest <= 2.0**120:
                return 0.0
            exponent = simd.bitcast(largest, np.int64) >> 52
            return float(simd.bitcast((2046 - exponent) << 52, np.float64))
        floats[_MIN], floats[_MAX] = min(floats[_MIN], low), max(floats[_MAX], high)
        floats[_SUM] += f64(simd.total(sums)) / scale
        floats[_SQUARES] += f64(simd.total(squares)) / (scale * scale)
        counts[_ZEROS] += size // lane_bytes - i64(simd.total(nonzero))
        return scale

    return helper(run)


_single_pass = _vector_pass(np.uint32, _single_sums, elements.from_single)
_bfloat_pass = _vector_pass(np.uint16, _bfloat_sums, _from_bfloat)
_half_pass = _vector_pass(np.uint16, _half_sums, elements.from_half)


@helper
def _ordered(bits: int) -> int:
    """Maps a float64's bits to an integer of the same order, and back."""
    return bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)


@reduction
def _finite_sums(values: Any, count: int, scale: float) -> tuple[float, float]:
    sums = squares = 0.0
    for i in range(count):
        scaled = values[i] * scale
        scaled = scaled if abs(scaled) < math.inf else 0.0
        sums += scaled
        squares += scaled * scaled
    return sums, squares


@helper
def _add_doubles(address: int, count: int, partial: int) -> None:
    floats, counts = simd.pointer(partial, np.float64), simd.pointer(partial, np.int64)
    infinity = 0x7FF0000000000000
    low_key, high_key = i64(infinity), i64(-infinity)
    nans = infs = zeros = 0
    for i in range(count):
        bits = simd.pointer(address, np.int64)[i]
        magnitude = bits & 0x7FFFFFFFFFFFFFFF
        nans += magnitude > infinity
        infs += magnitude == infinity
        zeros += magnitude == 0
        low_key = min(low_key, _ordered(bits) if magnitude < infinity else infinity)
        high_key = max(high_key, _ordered(bits) if magnitude < infinity else -infinity)
    counts[_NANS] += nans
    counts[_INFS] += infs
    counts[_ZEROS] += zeros
    if nans + infs == count:
        return
    low, high = simd.bitcast(_ordered(low_key), np.float64), simd.bitcast(_ordered(high_key), np.float64)
    floats[_MIN], floats[_MAX] = min(floats[_MIN], low), max(floats[_MAX], high)
    largest = max(abs(low), abs(high))
    scale = 1 / _FAR if largest > 1e100 else _FAR if largest < 1e-100 else 1.0
    sums, squares = _finite_sums(simd.pointer(address, np.float64), count, scale)
    if scale < 1:
        floats[_SUM_LARGE] += sums
        floats[_SQUARES_LARGE] += squares
    else:
        floats[_SUM] += sums / scale
        floats[_SQUARES_SMALL if scale > 1 else _SQUARES] += squares


@helper
def _careful_pass(address: int, kind: int, count: int, partial: int) -> None:
    buffer = simd.scratch(_CAREFUL_BYTES)
    values = simd.pointer(buffer, np.float64)
    for start in range(0, count, _CAREFUL_ELEMENTS):
        taken = min(_CAREFUL_ELEMENTS, count - start)
        elements.decode(address + start * t.ITEM_SIZE[kind], kind, taken, buffer)
        if elements.is_complex(kind):
            for i in range(taken):
                real, imaginary = values[2 * i], values[2 * i + 1]
                values[i] = math.nan if math.isnan(real) or math.isnan(imaginary) else math.hypot(real, imaginary)
        _add_doubles(buffer, taken, partial)


@helper
def _add_block(address: int, kind: int, count: int, within: int, scale: float, partial: int) -> tuple[int, float]:
    """Add a block, from its byte `within` on. Returns the weighted word sum, and the scale to start the next with."""
    size = count * t.ITEM_SIZE[kind]
    has_vector_pass = kind == t.F32 or kind == t.BF16 or (kind == t.F16 and simd.CONVERTS_HALVES)
    whole = size - size % simd.BYTES if has_vector_pass else 0
    weighed = done = 0
    while whole:
        if kind == t.F32:
            wanted = _single_pass(address, whole, within, scale, partial)
        elif kind == t.BF16:
            wanted = _bfloat_pass(address, whole, within, scale, partial)
        else:
            wanted = _half_pass(address, whole, within, scale, partial)
        weighed = simd.pointer(partial, np.int64)[PARTIAL_WORDS]
        if wanted == scale:
            done = whole
        if wanted == scale or not wanted:
            break
        scale = wanted
    if whole < size:
        weighed += weighing.weigh_bytes(address, whole, size, within)
    if done < size:
        _careful_pass(address + done, kind, (size - done) // t.ITEM_SIZE[kind], partial)
    return weighed, scale


@helper
def _scan_piece(
    tensor: elements.Tensor,
    position: Position,
    divisor: float,
    start: int,
    stop: int,
    partial: int,
    target: int,
    exact: bool,
) -> None:
    """Sum up the elements `start:stop` in `partial`. Unless `target` is 0, copy their part of the sample there."""
    (address, numel, kind, layout), (first, run, stride, skip) = tensor, position
    next_run = samples.first_run(numel, start) if target else 0
    staging = simd.scratch(BLOCK_BYTES)
    floats, counts = simd.pointer(partial, np.float64), simd.pointer(partial, np.int64)
    for word in range(PARTIAL_WORDS):
        counts[word] = 0
    floats[_MIN], floats[_MAX] = math.inf, -math.inf
    size, scale = t.ITEM_SIZE[kind], _FIRST_SCALE
    per_block = BLOCK_BYTES // size
    while start < stop:
        absent = elements.next_stored(layout, start, stop) - start
        if absent >= per_block:
            count = absent - absent % per_block
            floats[_MIN], floats[_MAX] = min(floats[_MIN], 0.0), max(floats[_MAX], 0.0)
            counts[_ZEROS] += count
        else:
            row, column = divmod(start + skip, run)
            number, within = divmod((first + row * stride + column) * size, BLOCK_BYTES)
            count = 1 if within & 3 else min((BLOCK_BYTES - within) // size, run - column, stop - start)
            block = address + start * size
            if layout:
                elements.gather(address, size, layout, start, count, staging)
                block = staging
            if divisor != 1 and (kind == t.F32 or kind == t.F64):
                elements.divide(block, kind, count, divisor, staging)
                block = staging
            weighed, scale = _add_block(block, kind, count, within, scale, partial)
            counts[_CHECKSUM] += weighed * weighing.block_weight(number)
        if target:
            next_run = samples.copy_part(tensor, exact, start, start + count, next_run, target)
        start += count


@helper
def _at_home() -> Position:
    return i64(AT_HOME[0]), i64(AT_HOME[1]), i64(AT_HOME[2]), i64(AT_HOME[3])


@helper
def _position(positions: Any, index: int) -> Position:
    if not positions.shape[1]:
        return _at_home()
    return positions[0, index], positions[1, index], positions[2, index], positions[3, index]


@helper
def _shorten(value: float) -> float:
    """Round to 24 significant bits. The sums hold no more, and the rest would only fill the disk."""
    if not 1e-300 < abs(value) < 1e300:
        return value
    return float(simd.bitcast((simd.bitcast(value, np.int64) + (1 << 28)) & -(1 << 29), np.float64))


@helper
def _conclude(numel: int, partial: int, out: Any) -> None:
    floats, counts = simd.pointer(partial, np.float64), simd.pointer(partial, np.int64)
    finite = numel - counts[_NANS] - counts[_INFS]
    low = high = mean = norm = math.nan
    if finite:
        low, high = floats[_MIN], floats[_MAX]
        mean = floats[_SUM] / finite + floats[_SUM_LARGE] / finite * _FAR
        if floats[_SQUARES_LARGE]:
            norm = math.sqrt(floats[_SQUARES_LARGE] + floats[_SQUARES] / _FAR / _FAR) * _FAR
        elif floats[_SQUARES]:
            norm = math.sqrt(floats[_SQUARES] + floats[_SQUARES_SMALL] / _FAR / _FAR)
        else:
            norm = math.sqrt(floats[_SQUARES_SMALL]) / _FAR
        mean, norm = min(max(_shorten(mean), low), high), _shorten(norm)
    out[0] = numel
    for row, value in enumerate((low, high, mean, norm)):
        out[1 + row] = simd.bitcast(value, np.int64)
    for row in range(4):
        out[5 + row] = counts[_NANS + row]
    out[8] += numel * checksum.PER_ELEMENT


@helper
def _finish(columns: Any, chunks: Any, partials: Any, out: Any) -> None:
    """Merge each tensor's chunks, in order, into a column of `out`: the rows of `schema.STAT_VALUES`."""
    chunk = 0
    for tensor in range(columns.shape[1]):
        partial = i64(partials.ctypes.data) + chunk * partials.strides[0]
        floats, counts = simd.pointer(partial, np.float64), simd.pointer(partial, np.int64)
        chunk += 1
        while chunk < chunks.shape[1] and chunks[t.TENSOR, chunk] == tensor:
            other = simd.pointer(i64(partials.ctypes.data) + chunk * partials.strides[0], np.float64)
            floats[_MIN], floats[_MAX] = min(floats[_MIN], other[_MIN]), max(floats[_MAX], other[_MAX])
            for word in range(_SUM, _NANS):
                floats[word] += other[word]
            for word in range(_NANS, PARTIAL_WORDS):
                counts[word] += partials[chunk, word]
            chunk += 1
        _conclude(columns[t.NUMEL, tensor], partial, out[:, tensor])


@entry
def scan(
    table: tuple[Any, Any, Any],
    divisor: float,
    targets: Any,
    exact: bool,
    chunks: Any,
    first: int,
    last: int,
    partials: Any,
    out: Any,
) -> None:
    """Fill `partials[first:last]` from those chunks. Then, if `out` has columns, merge all chunks into them.

    A chunk starts at a block's boundary. `targets` has the address for each tensor's sample, or 0.
    """
    columns, layouts, positions = table
    for chunk in range(first, last):
        index = chunks[t.TENSOR, chunk]
        if index + 2 < columns.shape[1]:
            simd.prefetch(columns[t.ADDRESS, index + 2])
        tensor, position = elements.locate(columns, layouts, index), _position(positions, index)
        partial = i64(partials.ctypes.data) + chunk * partials.strides[0]
        _scan_piece(
            tensor, position, divisor, chunks[t.START, chunk], chunks[t.STOP, chunk], partial, targets[index], exact
        )
    if out.shape[1]:
        _finish(columns, chunks, partials, out)


@entry
def measure_one(address: int, numel: int, kind: int, out: Any) -> None:
    """Do all of `scan` for one contiguous tensor, in a call that costs a microsecond."""
    partial = simd.scratch(_PARTIAL_BYTES)
    _scan_piece((address, numel, kind, i64(0)), _at_home(), f64(1), i64(0), numel, partial, i64(0), numel < 0)
    _conclude(numel, partial, out)
