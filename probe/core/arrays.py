"""Names for the types of NumPy arrays, and a helper for ragged ones."""

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
Floats = NDArray[np.float64]


def repeated_indices(counts: Int64s) -> tuple[Int64s, Int64s]:
    """Given how many items each owner has, return each item's owner and its number among that owner's."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
