"""Computes one chunk's statistics on a GPU, where each thread keeps 64-bit sums of its own."""

from typing import Any

import triton
import triton.language as tl

from trainprobe.kernels.device.fused.elements import (
    BLOCK_WORDS,
    INFINITY,
    block_weight,
    load_bits,
    strided_offsets,
    unscaled,
    value,
)

WARPS = 4
_THREADS = tl.constexpr(32 * WARPS)
_NANS, _INFS = tl.constexpr(20), tl.constexpr(40)  # zeros, NaN and Inf are counted in one integer, 20 bits each


@triton.jit
def _reduce_block(
    origin: tl.tensor, keys: tl.tensor, divisor: tl.tensor, DTYPE: tl.constexpr, DIVIDES: tl.constexpr
) -> Any:
    """Return each thread's maximum, minimum, sum, sum of squares, zero count and checksum sum for a whole, aligned
    block.

    A NaN or Inf shows only as squares that are not finite. A thread scales its few elements by a power of two, so that
    float32 holds their squares at any magnitude.
    """
    PER_WORD: tl.constexpr = 1 if DTYPE == "float32" else 2
    tile = tl.arange(0, _THREADS)[:, None] * 4 + tl.arange(0, 4)[None, :]
    source = tl.multiple_of(origin.to(tl.pointer_type(tl.uint32)), 16) + tile
    high, low = tl.full([_THREADS], float("-inf"), tl.float32), tl.full([_THREADS], float("inf"), tl.float32)
    zeros, block_checksum = tl.zeros([_THREADS], tl.float32), tl.zeros([_THREADS], tl.uint64)
    for start in tl.static_range(0, BLOCK_WORDS, _THREADS * 4):
        words = unscaled(tl.load(source + start), divisor, DIVIDES)
        block_checksum += tl.sum(words.to(tl.uint64) * tl.load(keys + start + tile).to(tl.uint32).to(tl.uint64), 1)
        for half in tl.static_range(PER_WORD):
            values = value(words >> 16 * half, DTYPE)
            high, low = tl.maximum(high, tl.max(values, 1)), tl.minimum(low, tl.min(values, 1))
            zeros += tl.sum(tl.where(values == 0, 1.0, 0.0), 1)
    exponent = tl.minimum(tl.maximum(high, -low).to(tl.int32, bitcast=True) >> 23 & 255, 253)
    scale = (254 - exponent << 23).to(tl.float32, bitcast=True)[:, None]
    total, squares = tl.zeros([_THREADS, 4], tl.float32), tl.zeros([_THREADS, 4], tl.float32)
    for start in tl.static_range(0, BLOCK_WORDS, _THREADS * 4):
        words = unscaled(tl.load(source + start), divisor, DIVIDES)  # the compiler reuses the loads above
        for half in tl.static_range(PER_WORD):
            scaled = value(words >> 16 * half, DTYPE) * scale
            total += scaled
            squares += scaled * scaled
    unit = ((exponent + 896).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    wide_total, wide_squares = tl.sum(total, 1).to(tl.float64) * unit, tl.sum(squares, 1).to(tl.float64) * unit * unit
    return high, low, wide_total, wide_squares, zeros.to(tl.int32).to(tl.int64), block_checksum


@triton.jit
def _reduce_range(
    address: tl.tensor, tensor: tl.tensor, origin: tl.tensor, start: tl.tensor, stop: tl.tensor, keys: tl.tensor,
    divisor: tl.tensor, DTYPE: tl.constexpr, DIVIDES: tl.constexpr, STRIDED: tl.constexpr,
) -> Any:  # fmt: skip
    """Return each thread's maximum, minimum, sum, sum of squares, counts and checksum sum for `start:stop` of a block.

    This is the slow path, which handles NaN, Inf, strides and partial blocks. `origin` is the index in the tensor that
    the block's first element would have.
    """
    SIZE: tl.constexpr = 4 if DTYPE == "float32" else 2
    high, low = tl.full([_THREADS], float("-inf"), tl.float32), tl.full([_THREADS], float("inf"), tl.float32)
    total, squares = tl.zeros([_THREADS], tl.float64), tl.zeros([_THREADS], tl.float64)
    counts, block_checksum = tl.zeros([_THREADS], tl.int64), tl.zeros([_THREADS], tl.uint64)
    while start < stop:
        for _ in tl.static_range(4):
            index = start + tl.arange(0, _THREADS)
            used = index < stop
            if STRIDED:
                loaded = load_bits(address, strided_offsets(tensor, origin.to(tl.int32) + index), used, DTYPE)
            else:
                loaded = load_bits(address + origin * SIZE, index, used, DTYPE)
            raw = tl.where(used, unscaled(loaded, divisor, DIVIDES), 0).to(tl.uint32)
            key = tl.load(keys + index * SIZE // 4, used, 0).to(tl.uint32)
            block_checksum += (raw << (index * SIZE % 4 * 8).to(tl.uint32)).to(tl.uint64) * key.to(tl.uint64)
            values = value(raw, DTYPE)
            magnitude = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            finite = used & (magnitude < INFINITY)
            high, low = tl.maximum(high, tl.where(finite, values, high)), tl.minimum(low, tl.where(finite, values, low))
            wide = tl.where(finite, values, 0.0).to(tl.float64)
            total += wide
            squares += wide * wide
            counts += (used & (magnitude == 0)).to(tl.int64)
            counts += ((magnitude > INFINITY).to(tl.int64) << _NANS) + ((magnitude == INFINITY).to(tl.int64) << _INFS)
            start += _THREADS
    return high, low, total, squares, counts, block_checksum


@triton.jit
def _sort_key(value: tl.tensor) -> tl.tensor:
    """Return a float32's magnitude bits with its sign, as an int64 that sorts as the float does."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _scan_once(
    address: tl.tensor, tensor: tl.tensor, chunk: tl.tensor, keys: tl.tensor, divisor: tl.tensor, result: tl.tensor,
    DTYPE: tl.constexpr, DIVIDES: tl.constexpr, STRIDED: tl.constexpr, CAREFUL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store a chunk's statistics at `result`, and return whether they are valid. NaN or Inf may spoil them unless
    `CAREFUL`.
    """
    SIZE: tl.constexpr = 4 if DTYPE == "float32" else 2
    WIDTH: tl.constexpr = BLOCK_WORDS * 4 // SIZE
    start, stop = tl.load(chunk + 1), tl.load(chunk + 2)
    first, run, stride, skip = tl.load(chunk + 3), tl.load(chunk + 4), tl.load(chunk + 5), tl.load(chunk + 6)
    high, low = tl.full([_THREADS], float("-inf"), tl.float32), tl.full([_THREADS], float("inf"), tl.float32)
    total, squares = tl.zeros([_THREADS], tl.float64), tl.zeros([_THREADS], tl.float64)
    counts, weighted_sum = tl.zeros([_THREADS], tl.int64), tl.zeros([_THREADS], tl.uint64)
    column = (start + skip) % run
    whole_index = (first + (start + skip) // run * stride + column).to(tl.uint64)
    cursor, remaining, left_in_run = address + start * SIZE, (stop - start).to(tl.int32), run - column
    while remaining > 0:
        within = (whole_index % WIDTH).to(tl.int32)
        count = tl.minimum(tl.minimum(WIDTH - within, remaining).to(tl.int64), left_in_run).to(tl.int32)
        if (count == WIDTH) & (cursor & 15 == 0) & (not CAREFUL):
            top, bottom, sums, sums_of_squares, counted, block_checksum = _reduce_block(
                cursor, keys, divisor, DTYPE, DIVIDES
            )
        else:
            top, bottom, sums, sums_of_squares, counted, block_checksum = _reduce_range(
                address, tensor, (cursor - address) // SIZE - within, within, within + count, keys, divisor,
                DTYPE, DIVIDES, STRIDED,
            )  # fmt: skip
        high, low = tl.maximum(high, top), tl.minimum(low, bottom)
        total += sums
        squares += sums_of_squares
        counts += counted
        weighted_sum += block_checksum * block_weight(whole_index // WIDTH).to(tl.uint64)
        cursor += count * SIZE
        remaining -= count
        left_in_run -= count
        whole_index += (count + tl.where(left_in_run == 0, stride - run, 0)).to(tl.uint64)
        left_in_run = tl.where(left_in_run == 0, run, left_in_run)
    all_squares, all_counts = tl.sum(squares), tl.sum(counts)
    tl.store(result, _sort_key(tl.max(high)))
    tl.store(result + 1, -_sort_key(tl.min(low)))
    tl.store(result + 2, tl.sum(total).to(tl.int64, bitcast=True))
    tl.store(result + 3, all_squares.to(tl.int64, bitcast=True))
    tl.store(result + 4, all_counts >> _NANS & 0xFFFFF)
    tl.store(result + 5, all_counts >> _INFS)
    tl.store(result + 6, all_counts & 0xFFFFF)
    tl.store(result + 7, tl.sum(weighted_sum).to(tl.int64, bitcast=True))
    return all_squares < float("inf")


@triton.jit
def scan(
    address: tl.tensor, tensor: tl.tensor, chunk: tl.tensor, keys: tl.tensor, divisor: tl.tensor, result: tl.tensor,
    DTYPE: tl.constexpr, DIVIDES: tl.constexpr, STRIDED: tl.constexpr,
) -> None:  # fmt: skip
    """Store a chunk's statistics at `result`. Try the fast path first, and the careful one for NaN, Inf or strides."""
    if STRIDED:
        _scan_once(address, tensor, chunk, keys, divisor, result, DTYPE, DIVIDES, True, True)
    elif not _scan_once(address, tensor, chunk, keys, divisor, result, DTYPE, DIVIDES, False, False):
        _scan_once(address, tensor, chunk, keys, divisor, result, DTYPE, DIVIDES, False, True)
