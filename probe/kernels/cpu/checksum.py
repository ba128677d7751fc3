"""Holds the constants of the tensor checksum that docs/tables.md defines. Stored runs depend on every one of them.

The checksum is a weighted sum of the tensor's 32-bit words, so that blocks, threads and shards can add their parts in
any order, and the zeros that a sparse tensor leaves out add nothing. A word's weight is its key within its 8 KiB block,
times the weight of that block.
"""

from typing import Any

import numpy as np

BLOCK_WORDS = 2048
BLOCK_BYTES = 4 * BLOCK_WORDS
PER_ELEMENT = -0x61C8864680B583EB  # 0x9E3779B97F4A7C15 as an int64


def splitmix(index: Any) -> Any:
    """Return output number `index` of the SplitMix64 generator seeded with 0. `index` may be an array."""
    z = (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


# There is one spare key, since the vector loop reads four bytes past the last.
KEYS = (splitmix(np.arange(BLOCK_WORDS + 1, dtype=np.uint64)) >> np.uint64(32)).astype(np.uint32) | 1


def block_weights(blocks: Any) -> Any:
    """Return the checksum weight of each 8 KiB block, given an array of the blocks' indices in the whole tensor."""
    return splitmix(np.asarray(BLOCK_WORDS + blocks, np.uint64)).view(np.int64) | 1
