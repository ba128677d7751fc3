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
    for name in _ACCELERATORS:
        if name in _MODULES and _MODULES[name].is_initialized():
            return bool(getattr(_MODULES[name], "is_current_stream_capturing", bool)())
    return False


def allocated_bytes(devices: Callable[[], set[torch.device]]) -> int | None:
    """Return what PyTorch has allocated on those devices, or else on the current one."""
    for name in _ACCELERATORS:
        if name in _MODULES and (module := _MODULES[name]).is_initialized():
            own: list[Any] = [device for device in devices() if device.type == name] or [None]
            if not hasattr(module, "memory_stats_as_nested_dict"):
                return sum(map(module.memory_allocated, own))
            # `memory_allocated` would first flatten and sort some hundred figures, in Python.
            return sum(
                [
                    stats["allocated_bytes"]["all"]["current"]
                    for stats in map(module.memory_stats_as_nested_dict, own)
                    if stats
                ]
            )
    return None


class TorchArrays(Arrays):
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
        # CUDA's refuses small matrices, and is not needed beside Triton.
        self.multiplies_int8 = device.type != "cuda" and _compat.has_int8_product(device)
        if device.type == "cpu":
            self.matrix_size = 1 << 17  # so that the temporaries stay in the processor's cache

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        if capturing():
            raise RuntimeError("a graph is being captured")
        is_elsewhere = self._has_streams and self._current_index() != self.device.index
        with (
            torch.no_grad(),
            _compat.without_autocast(),
            _compat.without_function_modes(),
            _compat.without_dispatch_modes(),
            self._module.device(self.device) if is_elsewhere else contextlib.nullcontext(),
        ):
            yield

    def launching(self) -> AbstractContextManager[Any]:
        if (
            capturing()
            or _compat.has_dispatch_modes()
            or (self._has_streams and self._current_index() != self.device.index)
        ):
            return self.quietly()
        return _compat.without_function_modes()

    def snapshot(self, *tensors: Any) -> Any:
        if tensors[1:] or self._npu is not None or tensors[0].dtype == torch.bool:
            return super().snapshot(*tensors)
        with self.launching():
            return torch.view_copy(tensors[0].data, (-1,)).view(torch.uint8)

    def flat(self, tensor: Any) -> Any:
        if tensor.device != self.device:
            tensor = tensor.to(self.device, non_blocking=True)
        if self._npu is not None and _compat.npu_format(tensor) not in PLAIN_FORMATS:
            tensor = self._npu.npu_format_cast(tensor.detach(), 2)
        return tensor.contiguous().view(-1)

    def type_of(self, tensor: Any) -> str:
        return TYPE_NAMES[tensor.dtype]

    def view(self, tensor: Any, dtype: str) -> Any:
        return tensor.view(getattr(torch, dtype))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.to(getattr(torch, dtype))

    def cat(self, tensors: Sequence[Any]) -> Any:
        return torch.cat(list(tensors))

    def where(self, condition: Any, one: Any, other: Any) -> Any:
        return torch.where(condition, one, other)

    def row_max(self, matrix: Any) -> Any:
        return matrix.amax(1)

    def row_min(self, matrix: Any) -> Any:
        return matrix.amin(1)

    def row_sums_and_norms(self, matrix: Any) -> tuple[Any, Any]:
        return matrix.sum(1), torch.linalg.vector_norm(matrix, dim=1)

    def stack(self, columns: Sequence[Any]) -> Any:
        return torch.stack(list(columns), 1)

    def take(self, tensor: Any, places: Any) -> Any:
        return tensor.index_select(0, places)

    def scratch(self, size: int) -> Any:
        return torch.empty(size, dtype=torch.float32, device=self.device)

    def floats(self, tensor: Any, into: Any) -> Any:
        return tensor.float() if into is None or tensor.dtype == torch.float32 else into.copy_(tensor)

    def replaced(self, matrix: Any, nan: float, inf: float, into: Any) -> Any:
        return torch.nan_to_num(matrix, nan, inf, inf, out=into)

    def nonzero_flags(self, matrix: Any) -> Any:
        return matrix.ne_(0)

    def product(self, matrix: Any, other: Any) -> Any:
        return matrix.mm(other)

    def int8_product(self, tensor: Any, other: Any, into: Any) -> Any:
        words = tensor.view(torch.int32)
        signed = torch.bitwise_xor(words, -0x7F7F7F80, out=into.view(torch.int32)[: len(words)])
        return _compat.int8_product(signed.view(torch.int8).view(-1, len(other)), other)

    def upload(self, array: Any) -> Any:
        tensor = torch.from_numpy(array.copy())
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._has_streams else tensor.to(self.device)

    def stream(self, stream_id: object) -> Any:
        if stream_id not in self._streams:
            self._streams[stream_id] = self._module.current_stream(self.device) if self._has_streams else None
        return self._streams[stream_id]

    def download(self, parts: Sequence[Any], streams: Mapping[object, Any]) -> Copy:
        with self.launching():
            if self._module is None:
                return Copy(torch.cat(list(parts)), torch.Tensor.numpy)
            here = self.stream_id()
            others = [stream for key, stream in streams.items() if key != here]
            for stream in others:
                self.stream(here).wait_stream(stream)
            joined = torch.cat(list(parts))
            target = torch.empty(joined.shape, dtype=torch.uint8, device="cpu", pin_memory=self._has_streams)
            target.copy_(joined, non_blocking=True)
            event = self._module.Event()
            event.record(self.stream(here)) if self._has_streams else event.record()
        return Copy(target, torch.Tensor.numpy, event, parts if others or not self._has_streams else None)


class TorchDevices(Devices):
    def __init__(self, way: str | None = None) -> None:
        super().__init__(way)
        self.unseen = _compat.without_function_modes

    def all_local(self, tensors: Sequence[Any]) -> Sequence[Any]:
        if (classes := set(map(type, tensors))) <= PLAIN_TYPES:
            return tensors
        if len(classes) == 1 and hasattr(tensors[0], "placements"):
            return self.all_local(list(map(_compat.local_tensor, tensors)))
        return list(map(self._local, tensors))

    def _local(self, tensor: Any) -> Any:
        if isinstance(tensor, Encoded):
            try:
                with torch.no_grad():
                    return values_of(tensor.decode())
            except own_faults() as error:  # it costs only this tensor's row
                return Unreadable(describe(error).partition(": ")[2])
        if type(tensor) in PLAIN_TYPES or not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            return tensor
        tensor = local_part(tensor)
        with _compat.without_function_modes():  # a subclass that only adds methods then gives a plain tensor
            return tensor if is_wrapper(tensor) else tensor.detach()

    def whole(self, value: Any) -> Any:
        if type(value) not in PLAIN_TYPES:
            placements = getattr(value, "placements", ()) if isinstance(value, torch.Tensor) else ()
            value = self._local(value) if all(placement.is_replicate() for placement in placements) else None
        return None if type(value) in PLAIN_TYPES and not is_in_memory(value) else value

    def locate(self, value: Any) -> tuple[Any, str] | None:
        if type(value) not in PLAIN_TYPES or self.way == "host" or (value.is_cpu and not self.way):
            return None
        if value.dtype not in TYPE_NAMES or not is_in_memory(value) or value.is_conj() or value.is_neg():
            return None
        return value.device, TYPE_NAMES[value.dtype]  # not `is_cuda`, which torch_npu may make true of its tensors

    def arrays_of(self, device: Any) -> tuple[Arrays, str]:
        is_rocm = device.type == "cuda" and torch.version.hip
        return TorchArrays(device), "rocm" if is_rocm else "ascend" if device.type == "npu" else device.type

    def named(self, name: str | None) -> tuple[Any, str]:
        if (name or "npu").startswith("npu") and importlib.util.find_spec("torch_npu"):
            importlib.import_module("torch_npu")
        found = next(
            (
                one
                for one in ("cuda", "npu", "xpu", "mps")
                if getattr(getattr(torch, one, None), "is_available", bool)()
            ),
            None,
        )
        device = torch.empty(1, device=name or found or "cpu").device
        describes = getattr(_compat.device_module(device), "get_device_name", str)
        return device, str(describes(device))
