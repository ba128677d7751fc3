"""What measuring on a device needs of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Copy:
    """Bytes on their way to `target`. It holds their `sources` until then, so that nothing reuses that memory."""

    def __init__(self, target: Any, read: Callable[[Any], Bytes], event: Any = None, sources: Any = None) -> None:
        self._target, self._read, self._event, self._sources = target, read, event, sources

    def done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def result(self) -> Bytes:
        """Wait for the bytes, and return them in ordinary memory, which any thread may free."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._read(self._target).copy()


class Arrays(ABC):
    """The operations of one device. None of them waits for it. Types go by their names in `table.KINDS`."""

    name: str
    matrix_size = 5 << 19  # elements that are worked on at once. The temporaries are five such in float32
    multiplies_int8 = False
    empty: Callable[[int], Any]  # makes a tensor of that many bytes
    address: Callable[[Any], int]
    stream_id: Callable[[], object]  # stands for the stream that operations go to now

    @abstractmethod
    def quietly(self) -> AbstractContextManager[Any]:
        """The other methods are called inside this, where the program's autograd and modes do not see them."""

    def launching(self) -> AbstractContextManager[Any]:
        """Return a cheaper `quietly`, which is enough for `empty`, `upload` and a Triton kernel."""
        return self.quietly()

    def snapshot(self, *tensors: Any) -> Any:
        """Return a copy of the bytes of tensors of one type, in logical order. It need not be called `quietly`."""
        with self.quietly():
            joined = self.cat(self.flats(tensors))
            return self.view(self.cast(joined, "uint8") if self.type_of(joined) == "bool" else joined, "uint8")

    @abstractmethod
    def flat(self, tensor: Any) -> Any:
        """Its elements in logical order, contiguous, and in place if they are so already."""

    def flats(self, tensors: Sequence[Any]) -> list[Any]:
        return list(map(self.flat, tensors))

    @abstractmethod
    def type_of(self, tensor: Any) -> str: ...

    @abstractmethod
    def view(self, tensor: Any, dtype: str) -> Any: ...

    @abstractmethod
    def cast(self, tensor: Any, dtype: str) -> Any: ...

    @abstractmethod
    def cat(self, tensors: Sequence[Any]) -> Any:
        """Always a new tensor."""

    @abstractmethod
    def where(self, condition: Any, one: Any, other: Any) -> Any: ...

    @abstractmethod
    def row_max(self, matrix: Any) -> Any: ...

    @abstractmethod
    def row_min(self, matrix: Any) -> Any: ...

    @abstractmethod
    def row_sums_and_norms(self, matrix: Any) -> tuple[Any, Any]: ...

    @abstractmethod
    def stack(self, columns: Sequence[Any]) -> Any:
        """Side by side."""

    @abstractmethod
    def take(self, tensor: Any, places: Any) -> Any: ...

    def scratch(self, size: int) -> Any:
        """Float32 memory for the argument `into` below. None if the framework's operations cannot be given any."""
        return None

    @abstractmethod
    def floats(self, tensor: Any, into: Any) -> Any:
        """As float32: the tensor itself, if it is that."""

    @abstractmethod
    def replaced(self, matrix: Any, nan: float, inf: float, into: Any) -> Any:
        """With those numbers for NaN, and for Inf of either sign."""

    @abstractmethod
    def nonzero_flags(self, matrix: Any) -> Any:
        """1.0 for each element that is not 0. It may overwrite the matrix."""

    @abstractmethod
    def product(self, matrix: Any, other: Any) -> Any: ...

    def int8_product(self, tensor: Any, other: Any, into: Any) -> Any:
        """Of the tensor's bytes, each less 128, in rows that fit `other`. Only if it `multiplies_int8`."""
        raise NotImplementedError

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any: ...

    @abstractmethod
    def stream(self, stream_id: object) -> Any:
        """Return the stream that operations go to now, whose id is given."""

    @abstractmethod
    def download(self, parts: Sequence[Any], streams: Mapping[object, Any]) -> Copy:
        """Join tensors of bytes and copy them to the host after `streams`. It is not called `quietly`."""
