"""PyTorch's devices: CUDA, and through the same calls torch_npu, XPU and MPS."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch

from trainprobe.adapters.common.devices import Devices
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import (
    PLAIN_FORMATS,
    PLAIN_TYPES,
    TYPE_NAMES,
    Unreadable,
    is_in_memory,
    is_wrapper,
    local_part,
    values_of,
)
from trainprobe.core.errors import describe
from trainprobe.core.interrupts import own_faults
from trainprobe.core.parameters import Encoded
from trainprobe.kernels.device.arrays import Arrays, Copy

_MODULES: dict[str, Any] = vars(torch)  # torch_npu adds its own when it is imported
_ACCELERATORS = ["cuda"] * torch.backends.cuda.is_built() + ["npu"] + ["xpu"] * bool(_compat.HAS_XPU)


def capturing() -> bool:
    """Return whether the accelerator's current stream is capturing a graph, such as a CUDA graph."""
    for name in _ACCELERATORS:
        if name in _MODULES and _MODULES[name].is_initialized():
            return bool(getattr(_MODULES[name], "is_current_stream_capturing", bool)())
    return False


def allocated_bytes(devices: Callable[[], set[torch.device]]) -> int | None:
    """Return the bytes that PyTorch has allocated on the accelerators in `devices()`, or else on the current one.

    Return None if no accelerator is initialised.
    """
    for name in _ACCELERATORS:
        if name in _MODULES and (module := _MODULES[name]).is_initialized():
            matching_devices: list[Any] = [device for device in devices() if device.type == name] or [None]
            if not hasattr(module, "memory_stats_as_nested_dict"):
                return sum(map(module.memory_allocated, matching_devices))
            # `memory_allocated` would first flatten and sort some hundred figures, in Python.
            return sum(
                [
                    stats["allocated_bytes"]["all"]["current"]
                    for stats in map(module.memory_stats_as_nested_dict, matching_devices)
                    if stats
                ]
            )
    return None


class TorchArrays(Arrays):
    """The tensor operations that the portable statistics kernels need, on one PyTorch device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.name = device, str(device)
        self._module = cast(Any, None if device.type == "cpu" else _compat.device_module(device))
        self._has_streams = hasattr(self._module, "current_stream")  # MPS has one queue, and no pinned memory
        self.empty, self.address = partial(torch.empty, dtype=torch.uint8, device=device), torch.Tensor.data_ptr
        self.stream_id = self._current_index = type(None)
        if self._has_streams:
            is_cuda = device.type == "cuda" and _compat.cuda_stream and _compat.cuda_device
            self.stream_id = partial(_compat.cuda_stream if is_cuda else self._module.current_stream, device.index)
            self._current_index = _compat.cuda_device if is_cuda else self._module.current_device
        self._streams: dict[object, Any] = {}
        self._npu: Any = sys.modules["torch_npu"] if device.type == "npu" else None
        # CUDA's int8 product refuses small matrices, and is not needed beside Triton.
        self.multiplies_int8 = device.type != "cuda" and _compat.has_int8_product(device)
        if device.type == "cpu":
            self.matrix_size = 1 << 17  # so that the temporaries stay in the processor's cache

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Run the block on this device, hidden from autograd, autocast and modes. Raise during a graph capture."""
        if capturing():
            raise RuntimeError("a graph is being captured")
        is_other_device_current = self._has_streams and self._current_index() != self.device.index
        with (
            torch.no_grad(),
            _compat.without_autocast(),
            _compat.without_function_modes(),
            _compat.without_dispatch_modes(),
            self._module.device(self.device) if is_other_device_current else contextlib.nullcontext(),
        ):
            yield

    def launching(self) -> AbstractContextManager[Any]:
        """Return a cheaper form of `quietly`, which is enough to allocate, upload or launch a Triton kernel."""
        if (
            capturing()
            or _compat.has_dispatch_modes()
            or (self._has_streams and self._current_index() != self.device.index)
        ):
            return self.quietly()
        return _compat.without_function_modes()

    def snapshot(self, *tensors: Any) -> Any:
        """Return a flat copy of the tensors' bytes, in logical order."""
        if tensors[1:] or self._npu is not None or tensors[0].dtype == torch.bool:
            return super().snapshot(*tensors)
        with self.launching():
            return torch.view_copy(tensors[0].data, (-1,)).view(torch.uint8)

    def flat(self, tensor: Any) -> Any:
        """Return the tensor as a contiguous 1-D tensor on this device, copied only if necessary."""
        if tensor.device != self.device:
            tensor = tensor.to(self.device, non_blocking=True)
        if self._npu is not None and _compat.npu_format(tensor) not in PLAIN_FORMATS:
            tensor = self._npu.npu_format_cast(tensor.detach(), 2)
        return tensor.contiguous().view(-1)

    def type_of(self, tensor: Any) -> str:
        """Return the name of the tensor's dtype."""
        return TYPE_NAMES[tensor.dtype]

    def view(self, tensor: Any, dtype: str) -> Any:
        """Reinterpret the tensor's bits as the dtype named `dtype`."""
        return tensor.view(getattr(torch, dtype))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.to(getattr(torch, dtype))

    def cat(self, tensors: Sequence[Any]) -> Any:
        return torch.cat(list(tensors))

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return torch.where(condition, if_true, if_false)

    def row_max(self, matrix: Any) -> Any:
        return matrix.amax(1)

    def row_min(self, matrix: Any) -> Any:
        return matrix.amin(1)

    def row_sums_and_norms(self, matrix: Any) -> tuple[Any, Any]:
        return matrix.sum(1), torch.linalg.vector_norm(matrix, dim=1)

    def stack(self, columns: Sequence[Any]) -> Any:
        """Stack vectors side by side, as the columns of a matrix."""
        return torch.stack(list(columns), 1)

    def take(self, tensor: Any, places: Any) -> Any:
        """Return the tensor's elements at the indices `places`."""
        return tensor.index_select(0, places)

    def scratch(self, size: int) -> Any:
        """Allocate `size` uninitialised float32 elements on this device."""
        return torch.empty(size, dtype=torch.float32, device=self.device)

    def floats(self, tensor: Any, into: Any) -> Any:
        """Return the tensor as float32. If it has to be converted, use the buffer `into`, where one is given."""
        return tensor.float() if into is None or tensor.dtype == torch.float32 else into.copy_(tensor)

    def replaced(self, matrix: Any, nan: float, inf: float, into: Any) -> Any:
        """Return the matrix with `nan` in place of NaN and `inf` in place of either Inf, written to `into`."""
        return torch.nan_to_num(matrix, nan, inf, inf, out=into)

    def nonzero_flags(self, matrix: Any) -> Any:
        """Overwrite the matrix with 1 for each nonzero element and 0 for the rest, and return it."""
        return matrix.ne_(0)

    def product(self, matrix: Any, other: Any) -> Any:
        """Return the matrix product of `matrix` and `other`."""
        return matrix.mm(other)

    def int8_product(self, tensor: Any, other: Any, into: Any) -> Any:
        """Multiply the tensor's bytes, each less 128 and laid out in rows, by the int8 matrix `other`.

        `into` is scratch memory for the shifted bytes.
        """
        words = tensor.view(torch.int32)
        signed = torch.bitwise_xor(words, -0x7F7F7F80, out=into.view(torch.int32)[: len(words)])
        return _compat.int8_product(signed.view(torch.int8).view(-1, len(other)), other)

    def upload(self, array: Any) -> Any:
        """Copy a NumPy array to this device, without blocking if the device has streams."""
        tensor = torch.from_numpy(array.copy())
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._has_streams else tensor.to(self.device)

    def stream(self, stream_id: object) -> Any:
        """Return the current stream, cached under its `stream_id`, or None if the device has no streams."""
        if stream_id not in self._streams:
            self._streams[stream_id] = self._module.current_stream(self.device) if self._has_streams else None
        return self._streams[stream_id]

    def download(self, parts: Sequence[Any], streams: Mapping[object, Any]) -> Copy:
        """Join byte tensors and start copying them to the host, after the work queued on `streams`."""
        with self.launching():
            if self._module is None:
                return Copy(torch.cat(list(parts)), torch.Tensor.numpy)
            current_stream_id = self.stream_id()
            other_streams = [stream for key, stream in streams.items() if key != current_stream_id]
            for stream in other_streams:
                self.stream(current_stream_id).wait_stream(stream)
            joined = torch.cat(list(parts))
            target = torch.empty(joined.shape, dtype=torch.uint8, device="cpu", pin_memory=self._has_streams)
            target.copy_(joined, non_blocking=True)
            event = self._module.Event()
            event.record(self.stream(current_stream_id)) if self._has_streams else event.record()
        return Copy(target, torch.Tensor.numpy, event, parts if other_streams or not self._has_streams else None)


class TorchDevices(Devices):
    """Finds the device that a PyTorch tensor is to be read on, and unwraps it into a plain local tensor."""

    def __init__(self, way: str | None = None) -> None:
        super().__init__(way)
        self.unseen = _compat.without_function_modes

    def all_local(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Return this rank's values of each tensor, as a plain tensor where possible."""
        if (classes := set(map(type, tensors))) <= PLAIN_TYPES:
            return tensors
        if len(classes) == 1 and hasattr(tensors[0], "placements"):
            return self.all_local(list(map(_compat.local_tensor, tensors)))
        return list(map(self._local, tensors))

    def _local(self, tensor: Any) -> Any:
        """Return this rank's values of one tensor, decoded and unwrapped where possible."""
        if isinstance(tensor, Encoded):
            try:
                with torch.no_grad():
                    return values_of(tensor.decode())
            except own_faults() as error:  # a failure to decode costs only this tensor's row
                return Unreadable(describe(error).partition(": ")[2])
        if type(tensor) in PLAIN_TYPES or not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            return tensor
        tensor = local_part(tensor)
        with _compat.without_function_modes():  # a subclass that only adds methods then gives a plain tensor
            return tensor if is_wrapper(tensor) else tensor.detach()

    def whole(self, value: Any) -> Any:
        """Return `value` unwrapped, or None if other ranks hold a part of it or it is not in memory."""
        if type(value) not in PLAIN_TYPES:
            placements = getattr(value, "placements", ()) if isinstance(value, torch.Tensor) else ()
            value = self._local(value) if all(placement.is_replicate() for placement in placements) else None
        return None if type(value) in PLAIN_TYPES and not is_in_memory(value) else value

    def locate(self, value: Any) -> tuple[Any, str] | None:
        """Return the device and dtype name of a tensor that device kernels can read, or else None."""
        if type(value) not in PLAIN_TYPES or self.way == "host" or (value.is_cpu and not self.way):
            return None
        if value.dtype not in TYPE_NAMES or not is_in_memory(value) or value.is_conj() or value.is_neg():
            return None
        return value.device, TYPE_NAMES[value.dtype]  # not `is_cuda`, which torch_npu may make true of its tensors

    def arrays_of(self, device: Any) -> tuple[Arrays, str]:
        """Return the device's tensor operations, and its platform, such as `cuda`, `rocm` or `ascend`."""
        is_rocm = device.type == "cuda" and torch.version.hip
        return TorchArrays(device), "rocm" if is_rocm else "ascend" if device.type == "npu" else device.type

    def named(self, name: str | None) -> tuple[Any, str]:
        """Return the device called `name`, or else the first available accelerator or the CPU, with its description."""
        if (name or "npu").startswith("npu") and importlib.util.find_spec("torch_npu"):
            importlib.import_module("torch_npu")
        accelerator = next(
            (
                device_type
                for device_type in ("cuda", "npu", "xpu", "mps")
                if getattr(getattr(torch, device_type, None), "is_available", bool)()
            ),
            None,
        )
        device = torch.empty(1, device=name or accelerator or "cpu").device
        get_name = getattr(_compat.device_module(device), "get_device_name", str)
        return device, str(get_name(device))
