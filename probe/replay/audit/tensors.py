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
    """The tensor operations that the experiments need from a framework.

    The experiments also use indexing, `reshape`, `sum`, `abs` and arithmetic, which all frameworks have.
    """

    tensor_type: type

    @abstractmethod
    def type_name(self, value: Any) -> str:
        """Return the dtype's name, such as `int64`, or "" if the value is not a plain tensor with elements."""

    @abstractmethod
    def quietly(self) -> AbstractContextManager[Any]:
        """Return a context that hides our own operations from autocast and from the modes that follow the program's."""

    @abstractmethod
    def without_gradients(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def has_history(self, tensor: Any) -> bool:
        """Return whether a gradient could flow back through the tensor."""

    @abstractmethod
    def local(self, tensor: Any) -> Any:
        """Return this rank's elements of the tensor in their own dtype, detached from autograd."""

    @abstractmethod
    def copy(self, tensor: Any) -> Any:
        """Return a detached copy of this rank's elements."""

    @abstractmethod
    def values(self, tensor: Any) -> Any:
        """Return this rank's elements in at least 32 bits, detached. They may share the tensor's memory."""

    @abstractmethod
    def fold(self, tensor: Any) -> Any:
        """Return `BUCKETS` sums, each of every `BUCKETS`-th element, with no device sync. Copy a smaller tensor."""

    @abstractmethod
    def array(self, tensor: Any) -> Array:
        """Return a copy of the tensor as a NumPy array."""

    @abstractmethod
    def tensor(self, array: Array, like: Any) -> Any:
        """Return the array as a tensor with the dtype and device of `like`."""

    @abstractmethod
    def noise(self, like: Any, seed: int) -> Any:
        """Return normal random numbers in the shape of `like`, without using the program's generators."""

    @abstractmethod
    def assign(self, weight: Any, values: Any) -> None:
        """Change this rank's part of a weight in place, as an optimizer does."""

    @abstractmethod
    def rounded(self, tensor: Any, type_name: str) -> Any:
        """Return the tensor rounded to the precision of `type_name`, but still in its own dtype."""

    @abstractmethod
    def on_gradient(self, tensor: Any, take: Callable[[Any], None]) -> None:
        """Register `take` to be called with the tensor's gradient, if it gets one."""

    @contextmanager
    def kept(self, weight: Any) -> Iterator[Any]:
        """Yield a copy of the weight's values, and restore them when the block ends."""
        saved = self.copy(weight)
        try:
            yield saved
        finally:
            self.assign(weight, saved)

    def floats_in(self, value: Any) -> list[Any]:
        """Return the plain floating-point tensors in a nested value."""
        return [tensor for _, tensor in tensors_in(value, self.tensor_type) if self.type_name(tensor) in ROUNDOFF]

    def dot(self, first: Any, second: Any) -> float:
        """Return the inner product, skipping NaN, so that the zeros of `first` mask out any Inf in `second`."""
        return float(np.nansum(self.array(self.fold(self.values(first) * self.values(second))), dtype=np.float64))

    def sketch(self, tensor: Any) -> "Sketch":
        """Return a `Sketch` of the tensor: a few sums by which it can be compared with another."""
        return Sketch(self, self.fold(tensor), math.prod(tensor.shape))


class Sketch:
    """A few sums that are linear in a tensor. Two sketches are about as far apart as their tensors."""

    def __init__(self, ops: TensorOps, sums: Any, numel: int) -> None:
        self._ops, self._sums, self.numel = ops, sums, numel

    @cached_property
    def values(self) -> Array:
        """The sums, on the host.

        The tensor's mean adds up in every sum, so it is scaled back to its weight in the norm.
        """
        sums = self._ops.array(self._sums).astype(np.float64)
        if self.numel <= BUCKETS or not np.isfinite(sums).all():
            return sums
        return np.asarray(sums - sums.mean() * (1 - math.sqrt(BUCKETS / self.numel)))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())


def norm(values: Array) -> float:
    """Return the L2 norm of the finite values."""
    return float(np.linalg.norm(values[np.isfinite(values)]))


def distance(first: Array, second: Array, least_norm: float = 0.0) -> float:
    """Return the norm of two arrays' difference as a share of the larger norm.

    The result is infinite if their shapes differ, or if only one has NaN or Inf somewhere.
    """
    if first.shape != second.shape or (np.isfinite(first) != np.isfinite(second)).any():
        return math.inf
    scale = max(norm(first), norm(second), least_norm)
    return norm(first - second) / scale if scale else 0.0
