"""Hands MindSpore's tensors to the statistics kernels."""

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
        """Return a check that later tensors have the same layouts as these, or None unless all are contiguous."""
        return LayoutCheck(tensors) if all(map(_compat.is_contiguous, tensors)) else None

    def is_narrow(self, tensor: Any) -> bool:
        """Return whether `tensor` holds values and has a dtype other than float32 and float64."""
        return (
            isinstance(tensor, ms.Tensor) and tensor.dtype not in (ms.float32, ms.float64) and self.has_values(tensor)
        )

    def changes(self, tensors: Sequence[Any]) -> list[Any]:
        """Return each tensor's version counter, which counts its in-place changes."""
        return list(map(_compat.version, tensors))

    def timer(self) -> EventTimer | None:
        """Return an event timer for the current stream, or None if no accelerator has been used."""
        return (
            EventTimer(ms.runtime.Event, ms.runtime.current_stream) if self.kernels.channels.keys() - {"CPU"} else None
        )

    def layout(self, parameter: Any) -> dict[str, Any]:
        """Return the parameter's shape, strides, dtype, device and whether it is trainable."""
        return layout_of(parameter)

    @contextlib.contextmanager
    def without_gradients(self) -> Iterator[None]:
        """Keep a monitor's own operations out of the autograd graph, and their queued errors away from the program."""
        with errors_kept_from_program(), _compat.no_grad():
            yield
            # On the CPU it costs nothing to wait, so that a queued error is raised here.
            if ms.get_context("device_target") == "CPU":
                _compat.executor.sync()

    def has_values(self, tensor: Any) -> bool:
        """Return False for a tensor that is uninitialised or whose storage was freed, and True for anything else."""
        return not isinstance(tensor, ms.Tensor) or (not tensor.has_init and is_in_memory(tensor))

    def value(self, tensor: Any, divisor: SupportsFloat) -> Any:
        """Return the tensor divided by `divisor`, to remove a loss scale."""
        return tensor if divisor == 1 else tensor / divisor
