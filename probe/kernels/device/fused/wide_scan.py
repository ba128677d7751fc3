"""The statistics of one chunk on a GPU, where each thread keeps 64-bit sums of its own."""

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
def _of_block(
    origin: tl.tensor, keys: tl.tensor, divisor: tl.tensor, DTYPE: tl.constexpr, DIVIDES: tl.constexpr
) -> Any:
    """Return each thread's part of a whole, aligned block. A NaN or Inf shows only as squares that are not finite.

    A thread scales its few elements by a power of two, so that float32 holds their squares at any magnitude.
    """
    PER_WORD: tl.constexpr = 1 if DTYPE == "float32" else 2
    tile = tl.arange(0, _THREADS)[:, None] * 4 + tl.arange(0, 4)[None, :]
    source = tl.multiple_of(origin.to(tl.pointer_type(tl.uint32)), 16) + tile
    high, low = tl.full([_THREADS], float("-inf"), tl.float32), tl.full([_THREADS], float("inf"), tl.float32)
    zeros, keyed = tl.zeros([_THREADS], tl.float32), tl.zeros([_THREADS], tl.uint64)
    for start in tl.static_range(0, BLOCK_WORDS, _THREADS * 4):
        words = unscaled(tl.load(source + start), divisor, DIVIDES)
        keyed += tl.sum(words.to(tl.uint64) * tl.load(keys + start + tile).to(tl.uint32).to(tl.uint64), 1)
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
    return high, low, wide_total, wide_squares, zeros.to(tl.int32).to(tl.int64), keyed


@triton.jit
def _of_range(
    address: tl.tensor, tensor: tl.tensor, origin: tl.tensor, start: tl.tensor, stop: tl.tensor, keys: tl.tensor,
    divisor: tl.tensor, DTYPE: tl.constexpr, DIVIDES: tl.constexpr, STRIDED: tl.constexpr,
) -> Any:  # fmt: skip
    """Do the same for any elements `start:stop` of a block, whose first would be the tensor's element `origin`."""
    SIZE: tl.constexpr = 4 if DTYPE == "float32" else 2
    high, low = tl.full([_THREADS], float("-inf"), tl.float32), tl.full([_THREADS], float("inf"), tl.float32)
    total, squares = tl.zeros([_THREADS], tl.float64), tl.zeros([_THREADS], tl.float64)
    counts, keyed = tl.zeros([_THREADS], tl.int64), tl.zeros([_THREADS], tl.uint64)
    while start < stop:
        for _ in tl.static_range(4):
            at = start + tl.arange(0, _THREADS)
            used = at < stop
            if STRIDED:
                loaded = load_bits(address, strided_offsets(tensor, origin.to(tl.int32) + at), used, DTYPE)
            else:
                loaded = load_bits(address + origin * SIZE, at, used, DTYPE)
            raw = tl.where(used, unscaled(loaded, divisor, DIVIDES), 0).to(tl.uint32)
            key = tl.load(keys + at * SIZE // 4, used, 0).to(tl.uint32)
            keyed += (raw << (at * SIZE % 4 * 8).to(tl.uint32)).to(tl.uint64) * key.to(tl.uint64)
            values = value(raw, DTYPE)
            size = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            finite = used & (size < INFINITY)
            high, low = tl.maximum(high, tl.where(finite, values, high)), tl.minimum(low, tl.where(finite, values, low))
            wide = tl.where(finite, values, 0.0).to(tl.float64)
            total += wide
            squares += wide * wide
            counts += (used & (size == 0)).to(tl.int64)
            counts += ((size > INFINITY).to(tl.int64) << _NANS) + ((size == INFINITY).to(tl.int64) << _INFS)
            start += _THREADS
    return high, low, total, squares, counts, keyed


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _pass(
    address: tl.tensor, tensor: tl.tensor, chunk: tl.tensor, keys: tl.tensor, divisor: tl.tensor, result: tl.tensor,
    DTYPE: tl.constexpr, DIVIDES: tl.constexpr, STRIDED: tl.constexpr, CAREFUL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return whether the result is right. Unless it is `CAREFUL`, a NaN or Inf may spoil it."""
    SIZE: tl.constexpr = 4 if DTYPE == "float32" else 2
    WIDTH: tl.constexpr = BLOCK_WORDS * 4 // SIZE
    start, stop = tl.load(chunk + 1), tl.load(chunk + 2)
    first, run, stride, skip = tl.load(chunk + 3), tl.load(chunk + 4), tl.load(chunk + 5), tl.load(chunk + 6)
    high, low = tl.full([_THREADS], float("-inf"), tl.float32), tl.full([_THREADS], float("inf"), tl.float32)
    total, squares = tl.zeros([_THREADS], tl.float64), tl.zeros([_THREADS], tl.float64)
    counts, weighed = tl.zeros([_THREADS], tl.int64), tl.zeros([_THREADS], tl.uint64)
    column = (start + skip) % run
    home = (first + (start + skip) // run * stride + column).to(tl.uint64)
    here, left, in_run = address + start * SIZE, (stop - start).to(tl.int32), run - column
    while left > 0:
        within = (home % WIDTH).to(tl.int32)
        count = tl.minimum(tl.minimum(WIDTH - within, left).to(tl.int64), in_run).to(tl.int32)
        if (count == WIDTH) & (here & 15 == 0) & (not CAREFUL):
            top, bottom, sums, sums_of_squares, counted, keyed = _of_block(here, keys, divisor, DTYPE, DIVIDES)
        else:
            top, bottom, sums, sums_of_squares, counted, keyed = _of_range(
                address, tensor, (here - address) // SIZE - within, within, within + count, keys, divisor,
                DTYPE, DIVIDES, STRIDED,
            )  # fmt: skip
        high, low = tl.maximum(high, top), tl.minimum(low, bottom)
        total += sums
        squares += sums_of_squares
        counts += counted
        weighed += keyed * block_weight(home // WIDTH).to(tl.uint64)
        here += count * SIZE
        left -= count
        in_run -= count
        home += (count + tl.where(in_run == 0, stride - run, 0)).to(tl.uint64)
        in_run = tl.where(in_run == 0, run, in_run)
    all_squares, all_counts = tl.sum(squares), tl.sum(counts)
    tl.store(result, _key(tl.max(high)))
    tl.store(result + 1, -_key(tl.min(low)))
    tl.store(result + 2, tl.sum(total).to(tl.int64, bitcast=True))
    tl.store(result + 3, all_squares.to(tl.int64, bitcast=True))
    tl.store(result + 4, all_counts >> _NANS & 0xFFFFF)
    tl.store(result + 5, all_counts >> _INFS)
    tl.store(result + 6, all_counts & 0xFFFFF)
    tl.store(result + 7, tl.sum(weighed).to(tl.int64, bitcast=True))
    return all_squares < float("inf")


@triton.jit
def scan(
    address: tl.tensor, tensor: tl.tensor, chunk: tl.tensor, keys: tl.tensor, divisor: tl.tensor, result: tl.tensor,
    DTYPE: tl.constexpr, DIVIDES: tl.constexpr, STRIDED: tl.constexpr,
) -> None:  # fmt: skip
    if STRIDED:
        _pass(address, tensor, chunk, keys, divisor, result, DTYPE, DIVIDES, True, True)
    elif not _pass(address, tensor, chunk, keys, divisor, result, DTYPE, DIVIDES, False, False):
        _pass(address, tensor, chunk, keys, divisor, result, DTYPE, DIVIDES, False, True)
