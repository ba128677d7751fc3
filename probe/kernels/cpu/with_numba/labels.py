"""Counts the classes among a batch's labels."""

import math
from typing import Any

from trainprobe.kernels.cpu.with_numba.jit import entry


@entry
def count(labels: Any, ignored: int, counts: Any) -> tuple[float, float, float, float, float, float, float, float]:
    """`counts` has a 0 for each class, and is left so. A vocabulary is too large to clear for each batch.

    Returns how many count, how many differ, the commonest and its count, their entropy, their extremes, and the
    position of the first that is no class.
    """
    counted, distinct, top, most, low, high, bad, total = 0, 0, 0, 0, 0, 0, -1, 0.0
    for position in range(len(labels)):
        label = labels[position]
        if label != ignored:
            low = min(low, label) if counted else label
            high = max(high, label) if counted else label
            counted += 1
            if 0 <= label < len(counts):
                counts[label] += 1
            elif bad < 0:
                bad = position
    for position in range(len(labels)):
        label = labels[position]
        times = counts[label] if 0 <= label < len(counts) else 0
        if times:
            counts[label] = 0
            distinct += 1
            total += times * math.log(counted / times)
            if times > most or (times == most and label < top):
                top, most = label, times
    entropy = total / max(counted, 1)
    return float(counted), float(distinct), float(top), float(most), entropy, float(low), float(high), float(bad)
