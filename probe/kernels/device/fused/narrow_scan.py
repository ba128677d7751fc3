"""Computes one chunk's statistics in float32 and int32 alone, for Ascend. It counts by arithmetic, not by comparing."""

import triton
import triton.language as tl

from trainprobe.kernels.device.fused.elements import BLOCK_WORDS, INFINITY, block_weight, load_bits, unscaled, value

_TILE = tl.constexpr(1024)  # elements; about thirty such vectors, twice over, fit the 192 KB on the chip
_FIRST_SCALE = tl.constexpr(2.0**20)  # values are scaled before they are squared. This suits 1e-18 to 1e9


@triton.jit
def _is_positive(number: tl.tensor) -> tl.tensor:
    """Return 1 where an integer is positive, and 0 elsewhere."""
    return tl.minimum(tl.maximum(number, 0), 1)


@triton.jit
def _weighted_sum(words: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Return the sum of unsigned words times their checksum keys, modulo 2**64, from products of 16-bit halves."""
    low, high, key_low, key_high = words & 0xFFFF, words >> 16 & 0xFFFF, keys & 0xFFFF, keys >> 16 & 0xFFFF
    bottom = low * key_low
    carried = low * key_high + (bottom >> 16 & 0xFFFF)
    middle = high * key_low + (carried & 0xFFFF)
    top = high * key_high + (carried >> 16 & 0xFFFF) + (middle >> 16 & 0xFFFF)
    below = tl.sum(bottom & 0xFFFF).to(tl.int64) + (tl.sum(middle & 0xFFFF).to(tl.int64) << 16)
    return below + (tl.sum(top).to(tl.int64) << 32)


@triton.jit
def _scan_with_scale(
    address: tl.tensor, chunk: tl.tensor, keys: tl.tensor, divisor: tl.tensor, result: tl.tensor, scale: tl.tensor,
    DTYPE: tl.constexpr, DIVIDES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store a chunk's statistics at `result`, and return the magnitude bits of its largest finite element.

    Values are multiplied by `scale` before they are summed and squared.
    """
    SIZE: tl.constexpr = 4 if DTYPE == "float32" else 2
    WIDTH: tl.constexpr = BLOCK_WORDS * 4 // SIZE
    start, stop = tl.load(chunk + 1), tl.load(chunk + 2)
    first, run, stride, skip = tl.load(chunk + 3), tl.load(chunk + 4), tl.load(chunk + 5), tl.load(chunk + 6)
    lanes = tl.arange(0, _TILE)
    high, negated_low = tl.full([_TILE], -INFINITY, tl.int32), tl.full([_TILE], -INFINITY, tl.int32)
    total, squares = tl.zeros([_TILE], tl.float32), tl.zeros([_TILE], tl.float32)
    nans, nonfinite, nonzero = tl.zeros([_TILE], tl.int32), tl.zeros([_TILE], tl.int32), tl.zeros([_TILE], tl.int32)
    weighted_sum, size = start * 0, stop - start
    # A tile ends where a block or a run of the whole tensor does, so this many are enough. Spare ones are empty.
    for _ in range((size // _TILE + 2 * ((stop - 1 + skip) // run - (start + skip) // run + 1)).to(tl.int32)):
        column = (start + skip) % run
        whole_index = first + (start + skip) // run * stride + column
        within = (whole_index % WIDTH).to(tl.int32)
        count = tl.minimum(tl.minimum(stop - start, run - column), _TILE - whole_index % _TILE).to(tl.int32)
        used, is_used = lanes < count, _is_positive(count - lanes)
        bits = unscaled(load_bits(address + start * SIZE, lanes, used, DTYPE), divisor, DIVIDES) * is_used
        words = bits if SIZE == 4 else bits * (1 + (lanes + within & 1) * 0xFFFF)
        weighted_sum += _weighted_sum(words, tl.load(keys + within + lanes, used, 0)) * block_weight(
            whole_index // WIDTH
        )
        float_bits = value(bits, DTYPE).to(tl.int32, bitcast=True)
        magnitude = float_bits & 0x7FFFFFFF
        is_finite = _is_positive(INFINITY - magnitude) * is_used
        key = (magnitude * ((float_bits >> 31) | 1)) * is_finite
        high = tl.maximum(high, key + (is_finite - 1) * INFINITY)
        negated_low = tl.maximum(negated_low, (is_finite - 1) * INFINITY - key)
        scaled = (float_bits * is_finite).to(tl.float32, bitcast=True) * scale
        total += scaled
        squares += scaled * scaled
        nans += _is_positive(magnitude - INFINITY)
        nonfinite += is_used - is_finite
        nonzero += _is_positive(magnitude)
        start += count
    top, bottom, all_nans = tl.max(high), tl.max(negated_low), tl.sum(nans)
    tl.store(result, top.to(tl.int64))
    tl.store(result + 1, bottom.to(tl.int64))
    # The sum shares a word with the scale.
    sum_bits = tl.sum(total).to(tl.int32, bitcast=True).to(tl.int64) & 0xFFFFFFFF
    tl.store(result + 2, sum_bits + (scale.to(tl.int32, bitcast=True).to(tl.int64) << 32))
    tl.store(result + 3, tl.sum(squares).to(tl.int32, bitcast=True).to(tl.int64))
    tl.store(result + 4, all_nans.to(tl.int64))
    tl.store(result + 5, (tl.sum(nonfinite) - all_nans).to(tl.int64))
    tl.store(result + 6, size - tl.sum(nonzero))
    tl.store(result + 7, weighted_sum)
    return tl.maximum(top, bottom)


@triton.jit
def scan(
    address: tl.tensor, chunk: tl.tensor, keys: tl.tensor, divisor: tl.tensor, result: tl.tensor,
    DTYPE: tl.constexpr, DIVIDES: tl.constexpr,
) -> None:  # fmt: skip
    """Store a chunk's statistics at `result`. Read the chunk again with another scale if float32 cannot hold its
    squares.
    """
    largest = _scan_with_scale(
        address, chunk, keys, divisor, result, tl.full([], _FIRST_SCALE, tl.float32), DTYPE, DIVIDES
    )
    exponent = largest >> 23
    if (largest > 0) & ((exponent < 127 - 60) | (exponent > 127 + 30)):
        scale = (254 - tl.minimum(exponent, 253) << 23).to(tl.float32, bitcast=True)
        # A call whose result is not assigned counts as a return, and a function with two is not inlined.
        largest = _scan_with_scale(address, chunk, keys, divisor, result, scale, DTYPE, DIVIDES)
