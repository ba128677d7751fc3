"""Array operations on MindSpore's devices. Ascend is the one that is used for training."""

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
    """Drain MindSpore's operation queue if the enclosed code raises, and re-raise.

    Otherwise the error of an operation that is still queued would be raised by the program's next operation.
    """
    try:
        yield
    except Exception:
        with contextlib.suppress(Exception):
            _compat.executor.sync()
        raise


class MindSporeArrays(Arrays):
    """The array operations that the device back ends need, on one MindSpore device."""

    def __init__(self, device: str) -> None:
        self.name, self._on_cpu = device, device == "CPU"
        self._uploading: list[Any] = []  # pinned tensors, kept alive until the next download is done
        self.empty, self.address = lambda size: mint.empty((size,), dtype=ms.uint8), self._address
        self.stream_id = type(None) if self._on_cpu else lambda: ms.runtime.current_stream().id

    def _address(self, tensor: Any) -> int:
        """Return the address of the tensor's data.

        On the CPU, first wait for the queued operations, since a kernel there runs at once and not after them.
        """
        if self._on_cpu:
            _compat.executor.sync()
        return int(_compat.data_ptr(tensor))

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Hide the enclosed operations from autograd and dispatch modes, and their errors from the program."""
        with errors_kept_from_program(), _compat.no_grad(), _compat.without_dispatch_modes():
            yield

    def flat(self, tensor: Any) -> Any:
        """Return the tensor's elements as a contiguous vector."""
        return tensor.contiguous().reshape(-1)

    def type_of(self, tensor: Any) -> str:
        """Return the name of the tensor's dtype."""
        return type_name(tensor.dtype)

    def view(self, tensor: Any, dtype: str) -> Any:
        """Reinterpret the tensor's bits as another dtype."""
        return tensor if self.type_of(tensor) == dtype else tensor.view(getattr(ms, dtype))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(getattr(ms, dtype))

    def cat(self, tensors: Sequence[Any]) -> Any:
        """Concatenate tensors of one dtype."""
        if self.type_of(tensors[0]) == "bfloat16":  # as integers, which every device can concatenate
            return self.view(mint.cat([self.view(tensor, "int16") for tensor in tensors]), "bfloat16")
        return mint.cat(list(tensors))

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return mint.where(condition, if_true, if_false)

    def row_max(self, matrix: Any) -> Any:
        return mint.amax(matrix, 1)

    def row_min(self, matrix: Any) -> Any:
        return mint.amin(matrix, 1)

    def row_sums_and_norms(self, matrix: Any) -> tuple[Any, Any]:
        """Return each row's sum and L2 norm, summed in two stages since a kernel may add its terms sequentially."""
        total, squares = (terms.reshape(matrix.shape[0], 32, -1).sum(2).sum(1) for terms in (matrix, matrix * matrix))
        return total, mint.sqrt(squares)

    def stack(self, columns: Sequence[Any]) -> Any:
        """Put vectors side by side as the columns of a matrix."""
        return mint.cat([column.reshape(-1, 1) for column in columns], 1)

    def take(self, tensor: Any, places: Any) -> Any:
        """Return the tensor's elements at the indices `places`."""
        return ms.ops.gather(tensor, places, 0)

    def floats(self, tensor: Any, into: Any) -> Any:
        """Return the tensor as float32. The scratch memory `into` is not used."""
        return self.cast(tensor, "float32")

    def replaced(self, matrix: Any, nan: float, inf: float, into: Any) -> Any:
        """Return the matrix with `nan` in place of each NaN, and `inf` in place of each infinity of either sign."""
        return mint.nan_to_num(matrix, nan, inf, inf)

    def nonzero_flags(self, matrix: Any) -> Any:
        """Return 1.0 for each nonzero element and 0.0 for the others.

        The bits are tested, since a float comparison may take a subnormal number for 0.
        """
        bits = self.view(matrix, "int32")
        return self.cast(mint.ne(bits + bits, 0), "float32")  # doubling drops the sign bit

    def product(self, matrix: Any, other: Any) -> Any:
        """Return the matrix product."""
        return mint.matmul(matrix, other)

    def upload(self, array: Any) -> Any:
        """Copy a NumPy array to the device without waiting."""
        tensor = ms.Tensor(np.ascontiguousarray(array))
        if self._on_cpu:
            return tensor
        self._uploading.append(tensor.pin_memory())
        return self._uploading[-1].to("Ascend", non_blocking=True)

    def stream(self, stream_id: object) -> Any:
        """Return the current stream, or None on the CPU."""
        return None if self._on_cpu else ms.runtime.current_stream()

    def download(self, parts: Sequence[Any], streams: Mapping[object, Any]) -> Copy:
        """Concatenate byte tensors and start copying them to the host, after the work that is queued on `streams`."""
        with self.quietly():
            return (
                Copy(mint.cat(list(parts)), ms.Tensor.asnumpy)
                if self._on_cpu
                else self._download_from_device(parts, streams)
            )

    def _download_from_device(self, parts: Sequence[Any], streams: Mapping[object, Any]) -> Copy:
        """Start an asynchronous copy of the concatenated parts to pinned host memory, after the work on `streams`."""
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
        """Return the device and dtype name of a tensor that is measured on its device, or None for any other value."""
        if not isinstance(value, ms.Tensor) or value.has_init or self.way == "host":
            return None
        if device_of(value) == "CPU" and not self.way:
            return None
        return (device_of(value), dtype) if (dtype := type_name(value.dtype)) in KINDS and is_in_memory(value) else None

    def arrays_of(self, device: Any) -> tuple[Arrays, str]:
        """Return the device's array operations and its platform name."""
        return MindSporeArrays(device), device.lower()

    def named(self, name: str | None) -> tuple[Any, str]:
        """Select the device `name`, such as `npu:0`, if given. Return the active device as handle and description."""
        if name is not None:
            target, _, index = name.lower().partition(":")
            ms.set_device(
                {"cpu": "CPU", "npu": "Ascend", "ascend": "Ascend"}.get(target, target), int(index) if index else None
            )
        device = device_of(ms.Tensor([1.0]) + 1)
        return device, device
