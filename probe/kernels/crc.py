"""CRC-32C, which TensorBoard's files need. In Python it would hold the training thread's lock for long."""

from typing import Any

import numpy as np

from trainprobe.kernels.jit import entry

_TABLE = np.arange(256, dtype=np.int64)
for _ in range(8):
    _TABLE = (_TABLE >> 1) ^ (_TABLE & 1) * 0x82F63B78


@entry
def _remainder(data: Any) -> int:
    remainder = 0xFFFFFFFF
    for index in range(len(data)):
        remainder = _TABLE[(remainder ^ data[index]) & 0xFF] ^ (remainder >> 8)
    return remainder


def crc32c(data: bytes) -> int:
    return int(_remainder(np.frombuffer(data, np.uint8))) ^ 0xFFFFFFFF
