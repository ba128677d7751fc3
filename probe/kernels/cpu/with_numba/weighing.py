"""The checksum's weighted sums, a vector at a time."""

from typing import Any

import numpy as np

from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.cpu.checksum import BLOCK_WORDS, KEYS
from trainprobe.kernels.cpu.with_numba import simd
from trainprobe.kernels.cpu.with_numba.jit import helper, i64

splitmix = helper(checksum.splitmix)


@helper
def block_weight(block: int) -> int:
    return int(i64(splitmix(np.uint64(BLOCK_WORDS + block))) | 1)


@helper
def weigh(address: int, keys: int) -> Any:
    """One vector of words times their keys, as 64-bit lanes."""
    pairs = simd.load(address, np.int64)
    even = (pairs & 0xFFFFFFFF) * (simd.load(keys, np.int64) & 0xFFFFFFFF)
    return even + (pairs >> 32) * (simd.load(keys + 4, np.int64) & 0xFFFFFFFF)


@helper
def weigh_bytes(address: int, start: int, stop: int, within: int) -> int:
    """The weighted sum of the bytes `start:stop` from `address`, which is byte `within` of its block.

    `start` is a multiple of the vector size, and `within` one of 4 unless there is less than a vector.
    """
    whole = stop - (stop - start) % simd.BYTES
    lanes = simd.full(0, np.int64)
    for offset in range(start, whole, simd.BYTES):
        lanes = lanes + weigh(address + offset, i64(KEYS.ctypes.data) + within + offset)
    result: int = simd.total(lanes)
    for offset in range(whole, stop):
        byte = i64(simd.pointer(address, np.uint8)[offset])
        result += (byte << (8 * ((within + offset) & 3))) * i64(KEYS[(within + offset) >> 2])
    return result
