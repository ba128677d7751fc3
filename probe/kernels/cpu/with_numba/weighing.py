"""Computes the checksum's weighted sums, a SIMD vector at a time."""

from typing import Any

import numpy as np

from trainprobe.kernels.cpu import checksum
from trainprobe.kernels.cpu.checksum import BLOCK_WORDS, KEYS
from trainprobe.kernels.cpu.with_numba import simd
from trainprobe.kernels.cpu.with_numba.jit import helper, i64

splitmix = helper(checksum.splitmix)


@helper
def block_weight(block: int) -> int:
    """Return the checksum weight of the 8 KiB block with this index in the whole tensor."""
    return int(i64(splitmix(np.uint64(BLOCK_WORDS + block))) | 1)


@helper
def weigh(address: int, keys: int) -> Any:
    """Multiply one vector of 32-bit words by their checksum keys, and return the products summed in 64-bit lanes."""
    pairs = simd.load(address, np.int64)
    even = (pairs & 0xFFFFFFFF) * (simd.load(keys, np.int64) & 0xFFFFFFFF)
    return even + (pairs >> 32) * (simd.load(keys + 4, np.int64) & 0xFFFFFFFF)


@helper
def weigh_bytes(address: int, start: int, stop: int, within: int) -> int:
    """Return the sum of the bytes `start:stop` from `address`, weighted by their checksum keys.

    `address` is byte `within` of its block. `start` is a multiple of the vector size, and `within` is a multiple of 4
    unless there is less than a vector to read.
    """
    vector_stop = stop - (stop - start) % simd.BYTES
    lanes = simd.full(0, np.int64)
    for offset in range(start, vector_stop, simd.BYTES):
        lanes = lanes + weigh(address + offset, i64(KEYS.ctypes.data) + within + offset)
    result: int = simd.total(lanes)
    for offset in range(vector_stop, stop):
        byte = i64(simd.pointer(address, np.uint8)[offset])
        result += (byte << (8 * ((within + offset) & 3))) * i64(KEYS[(within + offset) >> 2])
    return result
