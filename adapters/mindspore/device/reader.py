"""Handing MindSpore's tensors to the kernels."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, SupportsFloat

import mindspore as ms

from trainprobe.adapters.common.devices import EventTimer
from trainprobe.adapters.common.reader import Reader
from trainprobe.adapters.mindspore import _compat
from trainprobe.adapters.mindspore.device.arrays import MindSporeDevices, errors_kept_from_program
from trainprobe.adapters.mindspore.device.tensors import LayoutCheck, described, host_copy, is_in_memory, layout_of
from trainprobe.kernels.cpu.work import usable_cores


class MindSporeReader(Reader):
    tensor_type = ms.Tensor
    host_copy = staticmethod(host_copy)

    def __init__(self, exact: bool) -> None:
        super().__init__(MindSporeDevices(), exact, usable_cores)
        self.described = partial(described, self.devices.cpu_is_host)

    def layout_check(self, tensors: Sequence[Any]) -> LayoutCheck | None:
        return LayoutCheck(tensors) if all(map(_compat.is_contiguous, tensors)) else None

    def is_narrow(self, tensor: Any) -> bool:
        return (
            isinstance(tensor, ms.Tensor) and tensor.dtype not in (ms.float32, ms.float64) and self.has_values(tensor)
        )

    def changes(self, tensors: Sequence[Any]) -> list[Any]:
        return list(map(_compat.version, tensors))

    def timer(self) -> EventTimer | None:
        return (
            EventTimer(ms.runtime.Event, ms.runtime.current_stream) if self.kernels.channels.keys() - {"CPU"} else None
        )

    def layout(self, parameter: Any) -> dict[str, Any]:
        return layout_of(parameter)

    @contextlib.contextmanager
    def without_gradients(self) -> Iterator[None]:
        with errors_kept_from_program(), _compat.no_grad():
            yield
            if ms.get_context("device_target") == "CPU":  # there it costs nothing to have a queued error raised now
                _compat.executor.sync()

    def has_values(self, tensor: Any) -> bool:
        return not isinstance(tensor, ms.Tensor) or (not tensor.has_init and is_in_memory(tensor))

    def value(self, tensor: Any, divisor: SupportsFloat) -> Any:
        return tensor if divisor == 1 else tensor / divisor
