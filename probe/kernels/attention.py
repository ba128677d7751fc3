"""The largest logit and the entropy of attention, a block of queries at a time.

These need matrix products, so they are written for any array library `xp` that has NumPy's names, and run where the
tensors are.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

BLOCK_LOGITS = 1 << 20

Index = tuple[Any, ...]


def blocks(shape: Sequence[int], most: int) -> Iterator[Index]:
    """Slices for all but the last dimension, each for at most `most` elements or else one row."""
    split = next((d for d in range(len(shape) - 1) if math.prod(shape[d + 1 :]) <= most), len(shape) - 2)
    length = max(most // max(math.prod(shape[split + 1 :]), 1), 1)
    rest = (slice(0, size) for size in shape[split + 1 : -1])
    cuts = [slice(start, min(start + length, shape[split])) for start in range(0, shape[split], length)]
    outer = ([slice(i, i + 1) for i in range(size)] for size in shape[:split])
    return itertools.product(*outer, cuts, *([whole] for whole in rest))


def sums(
    xp: Any, shape: Sequence[int], logits_of: Callable[[Index], Any], masked: float, most: int = BLOCK_LOGITS
) -> tuple[Any, Any, Any]:
    """The largest logit, the sum of the queries' entropies, and the number of queries.

    A query is left out if it has a NaN or +Inf, or no logit above `masked`.
    """
    tops, entropy, queries = [], 0, 0
    for index in blocks(shape, most) if math.prod(shape) else ():
        logits = logits_of(index)
        top = xp.amax(logits, -1)
        live = (top > masked) & (top < math.inf)
        shifted = (logits - top[..., None]).clip(min=-1e4)
        weights = xp.exp(shifted)
        total = weights.sum(-1)
        weights *= shifted
        entropy = entropy + xp.where(live, xp.log(total) - weights.sum(-1) / total, 0).sum()
        queries = queries + live.sum()
        tops.append(xp.where(live, top, -math.inf).max())
    return xp.stack(tops).max() if tops else math.nan, entropy, queries
