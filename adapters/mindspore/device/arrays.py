"""MindSpore's devices, of which Ascend is the one that trains."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint

from trainprobe.adapters.common.devices import Devices
from trainprobe.adapters.mindspore import _compat
from trainprobe.adapters.mindspore.device.tensors import device_of, is_in_memory, type_name
from trainprobe.kernels.cpu.table import KINDS
from trainprobe.kernels.device.arrays import Arrays, Copy


@contextlib.contextmanager
def errors_kept_from_program() -> Iterator[None]:
    """Operations are queued, and the error of one that is still in the queue would reach the program's next."""
    try:
        yield
    except Exception:
        with contextlib.suppress(Exception):
            _compat.executor.sync()
        raise


class MindSporeArrays(Arrays):
    def __init__(self, device: str) -> None:
        self.name, self._on_cpu = device, device == "CPU"
        self._uploading: list[Any] = []  # held until the next copy back is done
        self.empty, self.address = lambda size: mint.empty((size,), dtype=ms.uint8), self._address
        self.stream_id = type(None) if self._on_cpu else lambda: ms.runtime.current_stream().id

    def _address(self, tensor: Any) -> int:
        """On the CPU a kernel runs at once, and not after the operations that are queued."""
        if self._on_cpu:
            _compat.executor.sync()
        return int(_compat.data_ptr(tensor))

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        with errors_kept_from_program(), _compat.no_grad(), _compat.without_dispatch_modes():
            yield

    def flat(self, tensor: Any) -> Any:
        return tensor.contiguous().reshape(-1)

    def type_of(self, tensor: Any) -> str:
        return type_name(tensor.dtype)

    def view(self, tensor: Any, dtype: str) -> Any:
        return tensor if self.type_of(tensor) == dtype else tensor.view(getattr(ms, dtype))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(getattr(ms, dtype))

    def cat(self, tensors: Sequence[Any]) -> Any:
        if self.type_of(tensors[0]) == "bfloat16":  # as integers, which every device can join
            return self.view(mint.cat([self.view(tensor, "int16") for tensor in tensors]), "bfloat16")
        return mint.cat(list(tensors))

    def where(self, condition: Any, one: Any, other: Any) -> Any:
        return mint.where(condition, one, other)

    def row_max(self, matrix: Any) -> Any:
        return mint.amax(matrix, 1)

    def row_min(self, matrix: Any) -> Any:
        return mint.amin(matrix, 1)

    def row_sums_and_norms(self, matrix: Any) -> tuple[Any, Any]:
        """In two stages, since a kernel may add its terms one after another."""
        total, squares = (one.reshape(matrix.shape[0], 32, -1).sum(2).sum(1) for one in (matrix, matrix * matrix))
        return total, mint.sqrt(squares)

    def stack(self, columns: Sequence[Any]) -> Any:
        return mint.cat([column.reshape(-1, 1) for column in columns], 1)

    def take(self, tensor: Any, places: Any) -> Any:
        return ms.ops.gather(tensor, places, 0)

    def floats(self, tensor: Any, into: Any) -> Any:
        return self.cast(tensor, "float32")

    def replaced(self, matrix: Any, nan: float, inf: float, into: Any) -> Any:
        return mint.nan_to_num(matrix, nan, inf, inf)

    def nonzero_flags(self, matrix: Any) -> Any:
        """By their bits, since a comparison may take a subnormal number for 0."""
        bits = self.view(matrix, "int32")
        return self.cast(mint.ne(bits + bits, 0), "float32")  # the sum drops the sign

    def product(self, matrix: Any, other: Any) -> Any:
        return mint.matmul(matrix, other)

    def upload(self, array: Any) -> Any:
        tensor = ms.Tensor(np.ascontiguousarray(array))
        if self._on_cpu:
            return tensor
        self._uploading.append(tensor.pin_memory())
        return self._uploading[-1].to("Ascend", non_blocking=True)

    def stream(self, stream_id: object) -> Any:
        return None if self._on_cpu else ms.runtime.current_stream()

    def download(self, parts: Sequence[Any], streams: Mapping[object, Any]) -> Copy:
        with self.quietly():
            return Copy(mint.cat(list(parts)), ms.Tensor.asnumpy) if self._on_cpu else self._download(parts, streams)

    def _download(self, parts: Sequence[Any], streams: Mapping[object, Any]) -> Copy:
        for stream in (stream for key, stream in streams.items() if key != self.stream_id()):
            ms.runtime.current_stream().wait_stream(stream)
        joined, event = mint.cat(list(parts)), ms.runtime.Event()
        target = mint.empty(joined.shape, dtype=ms.uint8, device="CPU", pin_memory=True)
        target.copy_(joined, non_blocking=True)
        event.record()
        uploading, self._uploading = self._uploading, []
        return Copy(target, ms.Tensor.asnumpy, event, (joined, parts, uploading))


class MindSporeDevices(Devices):
    def locate(self, value: Any) -> tuple[Any, str] | None:
        if not isinstance(value, ms.Tensor) or value.has_init or self.way == "host":
            return None
        if device_of(value) == "CPU" and not self.way:
            return None
        return (device_of(value), dtype) if (dtype := type_name(value.dtype)) in KINDS and is_in_memory(value) else None

    def arrays_of(self, device: Any) -> tuple[Arrays, str]:
        return MindSporeArrays(device), device.lower()

    def named(self, name: str | None) -> tuple[Any, str]:
        if name is not None:
            target, _, index = name.lower().partition(":")
            ms.set_device(
                {"cpu": "CPU", "npu": "Ascend", "ascend": "Ascend"}.get(target, target), int(index) if index else None
            )
        device = device_of(ms.Tensor([1.0]) + 1)
        return device, device
