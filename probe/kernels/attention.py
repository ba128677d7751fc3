"""Computes attention's largest logit and entropy, a block of queries at a time.

These need matrix products, so the code takes any array library `xp` that has NumPy's names, and runs where the tensors
are.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

BLOCK_LOGITS = 1 << 20

Index = tuple[Any, ...]


def blocks(shape: Sequence[int], max_elements: int) -> Iterator[Index]:
    """Yield indices that cut an array of `shape` into blocks of whole rows: at most `max_elements`, or else one row.

    An index has a slice for each dimension but the last.
    """
    split_dim = next((d for d in range(len(shape) - 1) if math.prod(shape[d + 1 :]) <= max_elements), len(shape) - 2)
    length = max(max_elements // max(math.prod(shape[split_dim + 1 :]), 1), 1)
    inner = (slice(0, size) for size in shape[split_dim + 1 : -1])
    cuts = [slice(start, min(start + length, shape[split_dim])) for start in range(0, shape[split_dim], length)]
    outer = ([slice(i, i + 1) for i in range(size)] for size in shape[:split_dim])
    return itertools.product(*outer, cuts, *([full_slice] for full_slice in inner))


def sums(
    xp: Any, shape: Sequence[int], logits_of: Callable[[Index], Any], masked: float, max_logits: int = BLOCK_LOGITS
) -> tuple[Any, Any, Any]:
    """Return the largest attention logit, the sum of the queries' softmax entropies, and the number of queries.

    `logits_of` returns the logits of one block. A query is left out if it has a NaN or +Inf, or no logit above
    `masked`.
    """
    block_maxima, entropy, queries = [], 0, 0
    for index in blocks(shape, max_logits) if math.prod(shape) else ():
        logits = logits_of(index)
        row_max = xp.amax(logits, -1)
        is_counted = (row_max > masked) & (row_max < math.inf)
        shifted = (logits - row_max[..., None]).clip(min=-1e4)
        weights = xp.exp(shifted)
        total = weights.sum(-1)
        weights *= shifted
        entropy = entropy + xp.where(is_counted, xp.log(total) - weights.sum(-1) / total, 0).sum()
        queries = queries + is_counted.sum()
        block_maxima.append(xp.where(is_counted, row_max, -math.inf).max())
    return xp.stack(block_maxima).max() if block_maxima else math.nan, entropy, queries
