"""The few operations on tensors that the experiments need of a framework, and sketches of tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.core.passes.autograd import tensors_in

Array = NDArray[Any]
BUCKETS = 251  # a prime, so that no row or column of a tensor falls into one bucket
ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}
HALVES = "bfloat16", "float16"


class TensorOps(ABC):
    """The experiments also use indexing, `reshape`, `sum`, `abs` and arithmetic, which all frameworks have."""

    tensor_type: type

    @abstractmethod
    def type_name(self, value: Any) -> str:
        """Return a name such as `int64`, or an empty one for what is no plain tensor with elements."""

    @abstractmethod
    def quietly(self) -> AbstractContextManager[Any]:
        """Hide our own operations from autocast and from whatever follows the program's."""

    @abstractmethod
    def without_gradients(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def has_history(self, tensor: Any) -> bool:
        """Return whether a gradient could flow back through it."""

    @abstractmethod
    def local(self, tensor: Any) -> Any:
        """Return this rank's elements as they are, with no history."""

    @abstractmethod
    def copy(self, tensor: Any) -> Any:
        """Return the same in new memory."""

    @abstractmethod
    def values(self, tensor: Any) -> Any:
        """Return this rank's elements in at least 32 bits, with no history. They may share the tensor's memory."""

    @abstractmethod
    def fold(self, tensor: Any) -> Any:
        """Add up every `BUCKETS`-th element, with no wait for a device. A smaller tensor is only copied."""

    @abstractmethod
    def array(self, tensor: Any) -> Array:
        """Return a copy on the host."""

    @abstractmethod
    def tensor(self, array: Array, like: Any) -> Any:
        """Return the array with the type and device of `like`."""

    @abstractmethod
    def noise(self, like: Any, seed: int) -> Any:
        """Return normal random numbers that leave the program's generators alone."""

    @abstractmethod
    def assign(self, weight: Any, values: Any) -> None:
        """Change this rank's part of a weight in place, as an optimizer does."""

    @abstractmethod
    def rounded(self, tensor: Any, type_name: str) -> Any:
        """Return the tensor in its own type, with only the precision of another."""

    @abstractmethod
    def on_gradient(self, tensor: Any, take: Callable[[Any], None]) -> None:
        """Hand its gradient to `take`, if it gets one."""

    @contextmanager
    def kept(self, weight: Any) -> Iterator[Any]:
        """Give a copy of the weight, and put that back afterwards."""
        saved = self.copy(weight)
        try:
            yield saved
        finally:
            self.assign(weight, saved)

    def floats_in(self, value: Any) -> list[Any]:
        return [tensor for _, tensor in tensors_in(value, self.tensor_type) if self.type_name(tensor) in ROUNDOFF]

    def dot(self, first: Any, second: Any) -> float:
        """Return the inner product, in which the masked elements of `first`, its zeros, do not count."""
        return float(np.nansum(self.array(self.fold(self.values(first) * self.values(second))), dtype=np.float64))

    def sketch(self, tensor: Any) -> "Sketch":
        return Sketch(self, self.fold(tensor), math.prod(tensor.shape))


class Sketch:
    """A few sums that are linear in a tensor. Two sketches are about as far apart as their tensors."""

    def __init__(self, ops: TensorOps, sums: Any, numel: int) -> None:
        self._ops, self._sums, self.numel = ops, sums, numel

    @cached_property
    def values(self) -> Array:
        """The tensor's mean adds up in every sum, so it is scaled back to the weight that it has in the norm."""
        sums = self._ops.array(self._sums).astype(np.float64)
        if self.numel <= BUCKETS or not np.isfinite(sums).all():
            return sums
        return np.asarray(sums - sums.mean() * (1 - math.sqrt(BUCKETS / self.numel)))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())


def norm(values: Array) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)]))


def distance(first: Array, second: Array, least_norm: float = 0.0) -> float:
    """Return their difference as a share of the larger norm. It is infinite if only one has NaN or Inf somewhere."""
    if first.shape != second.shape or (np.isfinite(first) != np.isfinite(second)).any():
        return math.inf
    scale = max(norm(first), norm(second), least_norm)
    return norm(first - second) / scale if scale else 0.0
