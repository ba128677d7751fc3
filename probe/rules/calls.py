"""Groups the rows of the `batches` table by the model call that they describe, and pools their statistics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainprobe.core.schema.data import TRAINING, BatchRow


class ModelCall(NamedTuple):
    """One call of the model, with a row of `batches` for each input tensor (field)."""

    first: BatchRow
    fields: Sequence[BatchRow]
    checksum: int  # of all fields together
    trains: bool

    @property
    def varies(self) -> bool:
        """Return whether the input is large and varied enough that two batches will not be equal by chance."""
        return any((row.numel or 0) >= 32 and row.min != row.max and row.checksum is not None for row in self.fields)

    @property
    def identity(self) -> object:
        """Return a key that is equal for calls on the same samples.

        Under a shuffling sampler it is the sample indices, which augmentation does not change. Otherwise it is the
        checksum, since indices in a fixed order say nothing.
        """
        samples = self.first.samples
        has_shuffled_indices = samples is not None and self.first.shuffled
        return np.asarray(samples, np.int64).tobytes() if has_shuffled_indices else self.checksum


def _field_checksum(row: BatchRow) -> int:
    """Return an input field's checksum, or a hash of its mean and norm if it is too small to have one."""
    return hash((row.mean or 0.0, row.norm or 0.0)) if row.checksum is None else row.checksum


def model_calls(rows: Sequence[BatchRow]) -> list[ModelCall]:
    """Group rows of `batches` into one `ModelCall` for each call of the model."""
    if len(rows) == 1:
        return [ModelCall(rows[0], rows, _field_checksum(rows[0]), rows[0].phase == TRAINING)]
    calls: dict[int, list[BatchRow]] = {}
    for row in rows:
        calls.setdefault(row.call, []).append(row)
    return [
        ModelCall(fields[0], fields, sum(map(_field_checksum, fields)), fields[0].phase == TRAINING)
        for fields in calls.values()
    ]


class Moments:
    """The mean and standard deviation of one input field's elements, pooled over several batches."""

    def __init__(self, rows: Sequence[BatchRow] = ()) -> None:
        self.count, self.batches, self._sum, self._squares = 0, 0, 0.0, 0.0
        for row in rows:
            self.add(row)

    def add(self, row: BatchRow) -> None:
        """Add one batch's statistics, unless they are missing or the batch has NaN or Inf."""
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
        """Return whether the two distributions differ in scale or in mean.

        Either the standard deviations are more than `factor` apart, or the means are more than `factor - 1` times the
        larger deviation apart.
        """
        low, high = sorted((self.deviation, other.deviation))
        return high > 0 and (high > factor * low or abs(self.mean - other.mean) > (factor - 1) * high)

    def __str__(self) -> str:
        return f"mean {self.mean:.3g} and standard deviation {self.deviation:.3g}"
