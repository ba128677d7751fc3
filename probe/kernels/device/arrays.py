"""Declares the tensor operations that a framework must supply for measuring on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Copy:
    """An asynchronous copy of bytes to the host's `target`. It holds its `sources`, so their memory is not reused."""

    def __init__(self, target: Any, read: Callable[[Any], Bytes], event: Any = None, sources: Any = None) -> None:
        self._target, self._read, self._event, self._sources = target, read, event, sources

    def done(self) -> bool:
        """Return whether the copy has finished, without waiting for it."""
        return self._event is None or bool(self._event.query())

    def result(self) -> Bytes:
        """Wait for the copy, and return its bytes in ordinary (not pinned) memory, which any thread may free."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._read(self._target).copy()


class Arrays(ABC):
    """A framework's tensor operations on one device, which never wait for it. Dtypes are named as in `table.KINDS`."""

    name: str
    matrix_size = 5 << 19  # elements that are processed at once; the temporaries are five float32 arrays this size
    multiplies_int8 = False
    empty: Callable[[int], Any]  # allocates a uint8 tensor of that many bytes
    address: Callable[[Any], int]
    stream_id: Callable[[], object]  # identifies the current stream

    @abstractmethod
    def quietly(self) -> AbstractContextManager[Any]:
        """Return a context that hides operations from the program's autograd and modes. Call the other methods inside
        it.
        """

    def launching(self) -> AbstractContextManager[Any]:
        """Return a cheaper context than `quietly`, which is enough for `empty`, `upload` and a Triton kernel launch."""
        return self.quietly()

    def snapshot(self, *tensors: Any) -> Any:
        """Copy tensors of one dtype into one new tensor of bytes, in logical order. It needs no `quietly`."""
        with self.quietly():
            joined = self.cat(self.flats(tensors))
            return self.view(self.cast(joined, "uint8") if self.type_of(joined) == "bool" else joined, "uint8")

    @abstractmethod
    def flat(self, tensor: Any) -> Any:
        """Return the tensor as a contiguous 1-D tensor in logical order, without a copy if it is contiguous already."""

    def flats(self, tensors: Sequence[Any]) -> list[Any]:
        """Return each tensor as a contiguous 1-D tensor, as `flat` does."""
        return list(map(self.flat, tensors))

    @abstractmethod
    def type_of(self, tensor: Any) -> str:
        """Return the name of the tensor's dtype."""

    @abstractmethod
    def view(self, tensor: Any, dtype: str) -> Any:
        """Reinterpret the tensor's bytes as `dtype`, without a copy."""

    @abstractmethod
    def cast(self, tensor: Any, dtype: str) -> Any:
        """Convert the tensor's values to `dtype`."""

    @abstractmethod
    def cat(self, tensors: Sequence[Any]) -> Any:
        """Concatenate 1-D tensors. The result is always a new tensor, even for a single input."""

    @abstractmethod
    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any: ...

    @abstractmethod
    def row_max(self, matrix: Any) -> Any: ...

    @abstractmethod
    def row_min(self, matrix: Any) -> Any: ...

    @abstractmethod
    def row_sums_and_norms(self, matrix: Any) -> tuple[Any, Any]:
        """Return the sum and the L2 norm of each row."""

    @abstractmethod
    def stack(self, columns: Sequence[Any]) -> Any:
        """Stack 1-D tensors as the columns of a matrix."""

    @abstractmethod
    def take(self, tensor: Any, places: Any) -> Any:
        """Select the entries at the indices `places` along the tensor's first axis."""

    def scratch(self, size: int) -> Any:
        """Allocate `size` floats for the `into` arguments, or return None if the framework cannot use them."""
        return None

    @abstractmethod
    def floats(self, tensor: Any, into: Any) -> Any:
        """Return the tensor as float32, without a copy if it is float32 already. `into` is optional scratch memory."""

    @abstractmethod
    def replaced(self, matrix: Any, nan: float, inf: float, into: Any) -> Any:
        """Return the matrix with `nan` in place of each NaN, and `inf` in place of each Inf of either sign."""

    @abstractmethod
    def nonzero_flags(self, matrix: Any) -> Any:
        """Return a matrix with 1.0 for each nonzero element and 0.0 for each zero. The input may be overwritten."""

    @abstractmethod
    def product(self, matrix: Any, other: Any) -> Any:
        """Return the matrix product of `matrix` and `other`."""

    def int8_product(self, tensor: Any, other: Any, into: Any) -> Any:
        """Subtract 128 from each of the tensor's bytes, and multiply them as an int8 matrix by the matrix `other`.

        The bytes are cut into rows that fit `other`. This is available only if `multiplies_int8`.
        """
        raise NotImplementedError

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any:
        """Copy a NumPy array to the device, and return the new tensor."""

    @abstractmethod
    def stream(self, stream_id: object) -> Any:
        """Return the device's current stream, whose id the caller passes as `stream_id`."""

    @abstractmethod
    def download(self, parts: Sequence[Any], streams: Mapping[object, Any]) -> Copy:
        """Concatenate tensors of bytes, and start copying them to the host once the work on `streams` is done.

        It is called outside `quietly`.
        """
