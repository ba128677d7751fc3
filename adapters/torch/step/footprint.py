"""Finds optimizer tensors that are only views of memory that is already recorded.

A fused optimizer keeps such flat views, and they are not additional state.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.core.arrays import Int64s

_MAX_PADDING_BYTES = 512  # bytes after each tensor in a flat buffer: Ascend aligns them so


def _address_range(tensor: Any) -> tuple[int, int] | None:
    """Return the start and end address of a tensor's memory, or None if it has no plain storage."""
    tensor = local_part(tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not _compat.has_storage(tensor):
        return None
    return (start, start + tensor.nbytes) if (start := tensor.data_ptr()) else None


class Footprint:
    """Tracks the memory of the parameters, gradients and optimizer state that are already recorded."""

    def __init__(self, parameters: Sequence[Any], state: Sequence[Iterable[Any]]) -> None:
        self._parameters, self._state = parameters, state
        self._claimed: set[tuple[int, int]] = set()

    @cached_property
    def _recorded_ranges(self) -> Int64s:
        """Return the start addresses and the end addresses of the recorded tensors, as two rows."""
        gradients = (parameter.grad for parameter in self._parameters if parameter.is_leaf)
        spans = set(filter(None, map(_address_range, chain(self._parameters, gradients, *self._state))))
        return np.array(list(spans), np.int64).reshape(-1, 2).T

    def claim(self, tensor: Any) -> bool:
        """Return whether the tensor covers memory that is not yet recorded, and count it as recorded from here on."""
        if (
            span := _address_range(tensor)
        ) is None or tensor.numel() < 2:  # a flag or a counter is not worth the search
            return True
        if span in self._claimed:
            return False
        self._claimed.add(span)
        overlaps = np.minimum(self._recorded_ranges[1], span[1]) - np.maximum(self._recorded_ranges[0], span[0])
        overlaps = overlaps[overlaps > 0]
        return bool(span[1] - span[0] - overlaps.sum() > _MAX_PADDING_BYTES * len(overlaps))
