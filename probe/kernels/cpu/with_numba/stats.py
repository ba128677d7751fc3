"""Computes the extremes, sums, counts and checksum of a list of tensors, in one fused pass over each.

The pass also copies each tensor's sample, while those elements are in the processor's cache.

A tensor is read in 8 KiB blocks. A block of fp32, bf16 or fp16 goes through the vector loop, whose extremes also tell
whether its float32 sums can be trusted. A block with NaN, Inf or only denormals, and any other dtype, is read again
from the first-level cache in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trainprobe.core.shards import WHOLE_TENSOR_POSITION, Position
from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.cpu import table as t
from trainprobe.kernels.cpu.checksum import BLOCK_BYTES
from trainprobe.kernels.cpu.with_numba import elements, samples, simd, weighing
from trainprobe.kernels.cpu.with_numba.jit import entry, f64, helper, i64, reduction

# A partial result is PARTIAL_WORDS 8-byte words: these floats, then these integers. Values that are too large or small
# to be squared in float64 are summed apart, scaled by _RESCALE (Blue's method).
_MIN, _MAX, _SUM, _SUM_LARGE, _SQUARES_SMALL, _SQUARES, _SQUARES_LARGE = range(7)
_NANS, _INFS, _ZEROS, _CHECKSUM = range(7, 11)
PARTIAL_WORDS = 11
_PARTIAL_BYTES = 8 * (PARTIAL_WORDS + 1)
_RESCALE = 2.0**600

_FLOAT64_BATCH = 512
_FLOAT64_BATCH_BYTES = 16 * _FLOAT64_BATCH
_PREFETCH_BYTES = 2048
# Values are scaled before they are squared in float32. This first guess suits magnitudes of 1e-18 to 1e10.
_FIRST_SCALE = 2.0**20


@helper
def _float32_sums(address: int, scale: float, sums: Any, squares: Any) -> tuple[Any, Any]:
    """Load one vector of float32, scale it, and return the running sums and sums of squares with it added."""
    values = simd.load(address, np.float32) * scale
    return sums + values, squares + values * values


@helper
def _pair_sums(first: Any, second: Any, sums: Any, squares: Any) -> tuple[Any, Any]:
    """Return the running sums and sums of squares with the two vectors `first` and `second` added."""
    return sums + (first + second), squares + (first * first + second * second)


@helper
def _bfloat16_sums(address: int, scale: float, sums: Any, squares: Any) -> tuple[Any, Any]:
    """Load one vector of bfloat16, scale it, and return the running float32 sums and sums of squares with it added."""
    pairs = simd.load(address, np.uint32)
    even, odd = simd.bitcast(pairs << 16, np.float32), simd.bitcast(pairs & 0xFFFF0000, np.float32)
    return _pair_sums(even * scale, odd * scale, sums, squares)


@helper
def _float16_sums(address: int, scale: float, sums: Any, squares: Any) -> tuple[Any, Any]:
    """Load one vector of float16, scale it, and return the running float32 sums and sums of squares with it added."""
    first, second = simd.load_halves(address), simd.load_halves(address + simd.BYTES // 2)
    return _pair_sums(first * scale, second * scale, sums, squares)


@helper
def _from_bfloat16(bits: int) -> float:
    """Convert a bfloat16's bits to float64."""
    return elements.from_float32(bits << 16)


def _make_vector_pass(
    lane: Any, add_sums: Callable[..., tuple[Any, Any]], to_float: Callable[[int], float]
) -> Callable[[int, int, int, float, int], float]:
    """Build the SIMD loop that adds one block of a float dtype to a partial result: extremes, sums and zeros.

    `lane` is the unsigned integer type of the same width as the dtype.
    """
    sign = 1 << (8 * np.dtype(lane).itemsize - 1)
    lane_bytes = np.dtype(lane).itemsize

    def run(address: int, size: int, within: int, scale: float, partial: int) -> float:
        """Add the statistics of `size` bytes at `address` to the partial result, and return `scale`.

        If the float32 sums cannot be trusted, add nothing and return the scale to try instead, or 0 if none will do.
        Either way, the block's checksum is left in the word after `partial`.
        """
        keys = i64(checksum.KEYS.ctypes.data) + within
        top_signed, top, bottom = simd.full(sign, lane), simd.full(0, lane), simd.full(-1, lane)
        nonzero, weighted_sum = simd.full(0, lane), simd.full(0, np.int64)
        sums = squares = next_sums = next_squares = simd.full(0, np.float32)
        for offset in range(0, size, simd.BYTES):
            simd.prefetch(address + offset + _PREFETCH_BYTES)
            bits = simd.load(address + offset, lane)
            top_signed = simd.signed_max(top_signed, bits)
            top, bottom = simd.unsigned_max(top, bits), simd.unsigned_min(bottom, bits)
            nonzero = nonzero + simd.unsigned_min(bits + bits, 1)
            weighted_sum = weighted_sum + weighing.weigh(address + offset, keys + offset)
            # Two pairs of accumulators take turns, so that no addition waits for the one before it.
            added = add_sums(address + offset, scale, sums, squares)
            (sums, squares), (next_sums, next_squares) = (next_sums, next_squares), added
        sums, squares = sums + next_sums, squares + next_squares
        floats, counts = simd.pointer(partial, np.float64), simd.pointer(partial, np.int64)
        counts[PARTIAL_WORDS] = simd.total(weighted_sum)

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


_float32_pass = _make_vector_pass(np.uint32, _float32_sums, elements.from_float32)
_bfloat16_pass = _make_vector_pass(np.uint16, _bfloat16_sums, _from_bfloat16)
_float16_pass = _make_vector_pass(np.uint16, _float16_sums, elements.from_float16)


@helper
def _sort_key(bits: int) -> int:
    """Map a float64's bits to an integer that sorts as the float does. The mapping is its own inverse."""
    return bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)


@reduction
def _finite_sums(values: Any, count: int, scale: float) -> tuple[float, float]:
    """Return the sum and the sum of squares of the values times `scale`, leaving out NaN and Inf."""
    sums = squares = 0.0
    for i in range(count):
        scaled = values[i] * scale
        scaled = scaled if abs(scaled) < math.inf else 0.0
        sums += scaled
        squares += scaled * scaled
    return sums, squares


@helper
def _add_doubles(address: int, count: int, partial: int) -> None:
    """Add the extremes, sums and NaN, Inf and zero counts of `count` float64 values to the partial result."""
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
        low_key = min(low_key, _sort_key(bits) if magnitude < infinity else infinity)
        high_key = max(high_key, _sort_key(bits) if magnitude < infinity else -infinity)
    counts[_NANS] += nans
    counts[_INFS] += infs
    counts[_ZEROS] += zeros
    if nans + infs == count:
        return
    low, high = simd.bitcast(_sort_key(low_key), np.float64), simd.bitcast(_sort_key(high_key), np.float64)
    floats[_MIN], floats[_MAX] = min(floats[_MIN], low), max(floats[_MAX], high)
    largest = max(abs(low), abs(high))
    scale = 1 / _RESCALE if largest > 1e100 else _RESCALE if largest < 1e-100 else 1.0
    sums, squares = _finite_sums(simd.pointer(address, np.float64), count, scale)
    if scale < 1:
        floats[_SUM_LARGE] += sums
        floats[_SQUARES_LARGE] += squares
    else:
        floats[_SUM] += sums / scale
        floats[_SQUARES_SMALL if scale > 1 else _SQUARES] += squares


@helper
def _float64_pass(address: int, kind: int, count: int, partial: int) -> None:
    """Convert `count` elements of any dtype to float64, and add their statistics to the partial result.

    This is the slow path. A complex element counts as its magnitude.
    """
    buffer = simd.scratch(_FLOAT64_BATCH_BYTES)
    values = simd.pointer(buffer, np.float64)
    for start in range(0, count, _FLOAT64_BATCH):
        taken = min(_FLOAT64_BATCH, count - start)
        elements.decode(address + start * t.ITEM_SIZE[kind], kind, taken, buffer)
        if elements.is_complex(kind):
            for i in range(taken):
                real, imaginary = values[2 * i], values[2 * i + 1]
                values[i] = math.nan if math.isnan(real) or math.isnan(imaginary) else math.hypot(real, imaginary)
        _add_doubles(buffer, taken, partial)


@helper
def _add_block(address: int, kind: int, count: int, within: int, scale: float, partial: int) -> tuple[int, float]:
    """Add the statistics of `count` elements of one block, from its byte `within` on, to the partial result.

    Return their checksum sum, before the block's weight, and the scale to try first on the next block.
    """
    size = count * t.ITEM_SIZE[kind]
    has_vector_pass = kind == t.F32 or kind == t.BF16 or (kind == t.F16 and simd.CONVERTS_HALVES)
    vector_bytes = size - size % simd.BYTES if has_vector_pass else 0
    weighted_sum = done_bytes = 0
    while vector_bytes:
        if kind == t.F32:
            next_scale = _float32_pass(address, vector_bytes, within, scale, partial)
        elif kind == t.BF16:
            next_scale = _bfloat16_pass(address, vector_bytes, within, scale, partial)
        else:
            next_scale = _float16_pass(address, vector_bytes, within, scale, partial)
        weighted_sum = simd.pointer(partial, np.int64)[PARTIAL_WORDS]
        if next_scale == scale:
            done_bytes = vector_bytes
        if next_scale == scale or not next_scale:
            break
        scale = next_scale
    if vector_bytes < size:
        weighted_sum += weighing.weigh_bytes(address, vector_bytes, size, within)
    if done_bytes < size:
        _float64_pass(address + done_bytes, kind, (size - done_bytes) // t.ITEM_SIZE[kind], partial)
    return weighted_sum, scale


@helper
def _scan_chunk(
    tensor: elements.Tensor,
    position: Position,
    divisor: float,
    start: int,
    stop: int,
    partial: int,
    target: int,
    exact: bool,
) -> None:
    """Write the statistics and checksum of a tensor's elements `start:stop` to the partial result at `partial`.

    Unless `target` is 0, also copy the sampled elements among them to the sample at that address.
    """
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
        implicit_zeros = elements.next_stored(layout, start, stop) - start
        if implicit_zeros >= per_block:
            count = implicit_zeros - implicit_zeros % per_block
            floats[_MIN], floats[_MAX] = min(floats[_MIN], 0.0), max(floats[_MAX], 0.0)
            counts[_ZEROS] += count
        else:
            row, column = divmod(start + skip, run)
            block_index, within = divmod((first + row * stride + column) * size, BLOCK_BYTES)
            count = 1 if within & 3 else min((BLOCK_BYTES - within) // size, run - column, stop - start)
            block = address + start * size
            if layout:
                elements.gather(address, size, layout, start, count, staging)
                block = staging
            if divisor != 1 and (kind == t.F32 or kind == t.F64):
                elements.divide(block, kind, count, divisor, staging)
                block = staging
            weighted_sum, scale = _add_block(block, kind, count, within, scale, partial)
            counts[_CHECKSUM] += weighted_sum * weighing.block_weight(block_index)
        if target:
            next_run = samples.copy_part(tensor, exact, start, start + count, next_run, target)
        start += count


@helper
def _unsharded_position() -> Position:
    """Return `WHOLE_TENSOR_POSITION`, the `Shard.position` of a tensor that is not sharded, as int64 values."""
    return (
        i64(WHOLE_TENSOR_POSITION[0]),
        i64(WHOLE_TENSOR_POSITION[1]),
        i64(WHOLE_TENSOR_POSITION[2]),
        i64(WHOLE_TENSOR_POSITION[3]),
    )


@helper
def _shard_position(positions: Any, index: int) -> Position:
    """Return the `Shard.position` of a table's tensor `index`, or that of an unsharded tensor if the table has none."""
    if not positions.shape[1]:
        return _unsharded_position()
    return positions[0, index], positions[1, index], positions[2, index], positions[3, index]


@helper
def _round_to_24_bits(value: float) -> float:
    """Round a float64 to 24 significant bits. The sums are no more precise, and more bits would only fill the disk."""
    if not 1e-300 < abs(value) < 1e300:
        return value
    return float(simd.bitcast((simd.bitcast(value, np.int64) + (1 << 28)) & -(1 << 29), np.float64))


@helper
def _write_stats(numel: int, partial: int, out: Any) -> None:
    """Turn a whole tensor's partial result into its statistics, and write them to `out` as `schema.STAT_VALUES`."""
    floats, counts = simd.pointer(partial, np.float64), simd.pointer(partial, np.int64)
    finite = numel - counts[_NANS] - counts[_INFS]
    low = high = mean = norm = math.nan
    if finite:
        low, high = floats[_MIN], floats[_MAX]
        mean = floats[_SUM] / finite + floats[_SUM_LARGE] / finite * _RESCALE
        if floats[_SQUARES_LARGE]:
            norm = math.sqrt(floats[_SQUARES_LARGE] + floats[_SQUARES] / _RESCALE / _RESCALE) * _RESCALE
        elif floats[_SQUARES]:
            norm = math.sqrt(floats[_SQUARES] + floats[_SQUARES_SMALL] / _RESCALE / _RESCALE)
        else:
            norm = math.sqrt(floats[_SQUARES_SMALL]) / _RESCALE
        mean, norm = min(max(_round_to_24_bits(mean), low), high), _round_to_24_bits(norm)
    out[0] = numel
    for row, value in enumerate((low, high, mean, norm)):
        out[1 + row] = simd.bitcast(value, np.int64)
    for row in range(4):
        out[5 + row] = counts[_NANS + row]
    out[8] += numel * checksum.PER_ELEMENT


@helper
def _merge_chunks(columns: Any, chunks: Any, partials: Any, out: Any) -> None:
    """Merge the partial results of each tensor's chunks, in order, and write its statistics to its column of `out`."""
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
        _write_stats(columns[t.NUMEL, tensor], partial, out[:, tensor])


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
    """Measure the chunks `first:last` into `partials`. If `out` has columns, then merge all chunks into statistics
    there.

    A chunk starts at a block's boundary. `targets` has the address to copy each tensor's sample to, or 0.
    """
    columns, layouts, positions = table
    for chunk in range(first, last):
        index = chunks[t.TENSOR, chunk]
        if index + 2 < columns.shape[1]:
            simd.prefetch(columns[t.ADDRESS, index + 2])
        tensor, position = elements.locate(columns, layouts, index), _shard_position(positions, index)
        partial = i64(partials.ctypes.data) + chunk * partials.strides[0]
        _scan_chunk(
            tensor, position, divisor, chunks[t.START, chunk], chunks[t.STOP, chunk], partial, targets[index], exact
        )
    if out.shape[1]:
        _merge_chunks(columns, chunks, partials, out)


@entry
def measure_one(address: int, numel: int, kind: int, out: Any) -> None:
    """Write the statistics of one contiguous tensor into `out`. Unlike `scan`, a call costs only a microsecond."""
    partial = simd.scratch(_PARTIAL_BYTES)
    _scan_chunk(
        (address, numel, kind, i64(0)), _unsharded_position(), f64(1), i64(0), numel, partial, i64(0), numel < 0
    )
    _write_stats(numel, partial, out)
