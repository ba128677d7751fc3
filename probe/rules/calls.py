"""The rows of `batches`, call by call."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainprobe.core.schema.data import TRAINING, BatchRow


class ModelCall(NamedTuple):
    first: BatchRow
    fields: Sequence[BatchRow]
    checksum: int  # of all of them
    trains: bool

    @property
    def varies(self) -> bool:
        """Whether it holds enough that two batches will not be equal by chance."""
        return any((row.numel or 0) >= 32 and row.min != row.max and row.checksum is not None for row in self.fields)

    @property
    def identity(self) -> object:
        """Equal for the same samples. Only a shuffled order of indices is telling, and it outlasts augmentation."""
        samples = self.first.samples
        is_telling = samples is not None and self.first.shuffled
        return np.asarray(samples, np.int64).tobytes() if is_telling else self.checksum


def _digest(row: BatchRow) -> int:
    """A field that holds too little to have a checksum is told from others by its statistics."""
    return hash((row.mean or 0.0, row.norm or 0.0)) if row.checksum is None else row.checksum


def model_calls(rows: Sequence[BatchRow]) -> list[ModelCall]:
    if len(rows) == 1:
        return [ModelCall(rows[0], rows, _digest(rows[0]), rows[0].phase == TRAINING)]
    calls: dict[int, list[BatchRow]] = {}
    for row in rows:
        calls.setdefault(row.call, []).append(row)
    return [
        ModelCall(fields[0], fields, sum(map(_digest, fields)), fields[0].phase == TRAINING)
        for fields in calls.values()
    ]


class Moments:
    """Of one field's elements over several batches."""

    def __init__(self, rows: Sequence[BatchRow] = ()) -> None:
        self.count, self.batches, self._sum, self._squares = 0, 0, 0.0, 0.0
        for row in rows:
            self.add(row)

    def add(self, row: BatchRow) -> None:
        if row.numel and row.mean is not None and row.norm is not None and not row.nans and not row.infs:
            self.count, self.batches = self.count + row.numel, self.batches + 1
            self._sum, self._squares = self._sum + row.mean * row.numel, self._squares + row.norm * row.norm

    @property
    def mean(self) -> float:
        return self._sum / max(self.count, 1)

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self._squares / max(self.count, 1) - self.mean * self.mean, 0.0))

    def differs_from(self, other: "Moments", factor: float) -> bool:
        """The deviations are `factor` apart, or the means as far as the larger of those allows."""
        low, high = sorted((self.deviation, other.deviation))
        return high > 0 and (high > factor * low or abs(self.mean - other.mean) > (factor - 1) * high)

    def __str__(self) -> str:
        return f"mean {self.mean:.3g} and standard deviation {self.deviation:.3g}"
