"""The training text and the model sizes that the PyTorch and MindSpore demos share."""

from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from trainprobe.core.arrays import Int64s

WIDTH, HEADS, BLOCKS, CONTEXT, BATCH = 64, 4, 2, 48, 16
LEARNING_RATE = 3e-3
FAULT_STEP = 30  # the step at which a fault begins, if it can begin in mid-run


class Corpus:
    """The text of Python's documentation topics, with one token for each character."""

    def __init__(self) -> None:
        text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
        characters, self.tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
        self.alphabet = len(characters)
        self._random = np.random.default_rng(0)

    def batch(self) -> tuple[Int64s, Int64s]:
        """Return random spans of the text as inputs, and the same spans shifted by one character as targets."""
        positions = self._random.integers(len(self.tokens) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT)
        return self.tokens[positions].astype(np.int64), self.tokens[positions + 1].astype(np.int64)


def counted_tokens(shape: tuple[int, ...], fault: str | None, step: int) -> NDArray[np.float32]:
    """Return the loss mask: 1 for each token that is not padding.

    With the fault `nonfinite`, one sample of one step is all padding.
    """
    mask = np.ones(shape, np.float32)
    if fault == "nonfinite" and step == FAULT_STEP:
        mask[len(mask) // 3] = 0
    return mask
