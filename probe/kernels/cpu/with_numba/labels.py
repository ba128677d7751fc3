"""Counts the classes among a batch's labels."""

import math
from typing import Any

from trainprobe.kernels.cpu.with_numba.jit import entry


@entry
def count(labels: Any, ignored: int, counts: Any) -> tuple[float, float, float, float, float, float, float, float]:
    """Summarise a batch's class labels, leaving out those that equal `ignored`.

    Return the number of labels, the number of distinct classes, the commonest class and its count, the entropy, the
    smallest and largest label, and the position of the first invalid label (or -1).

    `counts` has a 0 for each class, and is left that way, since a vocabulary is too large to clear for each batch.
    """
    counted, distinct, top_label, top_count, low, high, invalid_at, total = 0, 0, 0, 0, 0, 0, -1, 0.0
    for position in range(len(labels)):
        label = labels[position]
        if label != ignored:
            low = min(low, label) if counted else label
            high = max(high, label) if counted else label
            counted += 1
            if 0 <= label < len(counts):
                counts[label] += 1
            elif invalid_at < 0:
                invalid_at = position
    for position in range(len(labels)):
        label = labels[position]
        frequency = counts[label] if 0 <= label < len(counts) else 0
        if frequency:
            counts[label] = 0
            distinct += 1
            total += frequency * math.log(counted / frequency)
            if frequency > top_count or (frequency == top_count and label < top_label):
                top_label, top_count = label, frequency
    entropy = total / max(counted, 1)
    return (
        float(counted),
        float(distinct),
        float(top_label),
        float(top_count),
        entropy,
        float(low),
        float(high),
        float(invalid_at),
    )
