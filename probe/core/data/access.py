"""The interface through which batches and labels are read from a framework's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, then

# the most tokens or labels copied from a device, and the most elements of an input to compare them with
MOST_FETCHED = 1 << 18


class Field:
    """One tensor of a batch."""

    __slots__ = ("dtype", "is_float", "name", "shape", "tensor")

    def __init__(self, name: str, tensor: Any, shape: tuple[int, ...], dtype: str) -> None:
        self.name, self.tensor, self.shape, self.dtype, self.is_float = name, tensor, shape, dtype, "float" in dtype


class DataAccess(ABC):
    """Reads the tensors of batches and labels for one framework.

    No method waits for a device. Methods that read a tensor raise TypeError or ValueError if it has no values.
    """

    tensor_type: type
    measure: Callable[[Any], Lazy[Int64s]]  # gives a tensor's column of statistics
    number: Callable[[Any], Lazy[float | None]]

    @abstractmethod
    def field(self, name: str, tensor: Any) -> Field: ...

    @abstractmethod
    def values(self, tensor: Any, stride: int = 1) -> Lazy[Any]:
        """Return every `stride`-th element as a flat NumPy array. One that is ready at once may share the tensor's
        memory.
        """

    def copy(self, tensor: Any, stride: int = 1) -> Lazy[Any]:
        """Return every `stride`-th element as a flat NumPy array that does not share the tensor's memory."""
        values = self.values(tensor, stride)
        return values.copy() if type(values) is np.ndarray else values

    def watch_pulls(self, result: Any, take: Callable[[tuple[int, ...], Sequence[Lazy[Any]]], None]) -> None:
        """If a model's result has logits, call `take` in the backward pass with their shape and their "pulls".

        The pulls are, for each position, the least element of the logits' gradient, its index and the greatest element.
        """
        return

    def row_distances(self, matrix: Any) -> Lazy[Any]:
        """Return each row's distance from the mean row, and then from zero. None if the matrix cannot be read."""
        return None

    @abstractmethod
    def row_sums(self, tensor: Any) -> Lazy[Any]:
        """Return the tensor's sums over all axes but the first, in fp32."""

    @abstractmethod
    def is_on_host(self, tensor: Any) -> bool: ...

    def share_memory(self, tensor: Any, other: Any) -> bool:
        return tensor is other or self.memory_of(tensor) == self.memory_of(other)

    @abstractmethod
    def memory_of(self, tensor: Any) -> Hashable:
        """Return a key that is equal for a tensor and its views, until the tensor is changed in place."""

    @abstractmethod
    def has_history(self, tensor: Any) -> bool:
        """Return whether the tensor was computed from something that gets a gradient."""

    @abstractmethod
    def gives_gradients(self, module: Any) -> bool:
        """Return whether a call of the module, made now, gives gradients."""

    @abstractmethod
    def is_real_pass(self) -> bool:
        """Return False while code is traced, captured in a graph, or recomputed by a backward pass."""

    def is_transformed(self) -> bool:
        """Return whether a real pass runs on tensors that a function transform has wrapped."""
        return False

    @abstractmethod
    def quietly(self) -> AbstractContextManager[Any]:
        """Return a context for the probe's own tensor operations, which hides them from the program's modes."""

    def first_nonfinite_row(self, field: Field) -> Lazy[int | None]:
        """Return the first index along the first axis that holds NaN or Inf, or None."""
        if not field.shape or 0 in field.shape:
            return None
        if self.is_on_host(field.tensor):
            return then(self.values(field.tensor), partial(_first_nonfinite, field.shape[0]))
        return then(self.row_sums(field.tensor), partial(_first_nonfinite, field.shape[0]))


def _first_nonfinite(rows: int, values: Any) -> int | None:
    """Split flat values into `rows` rows, and return the index of the first row with NaN or Inf, or None."""
    finite = np.isfinite(values.reshape(rows, -1)).all(axis=1)
    return None if finite.all() else int(finite.argmin())
