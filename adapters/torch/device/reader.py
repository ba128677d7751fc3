"""Handing PyTorch's tensors to the kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any, SupportsFloat

import numpy as np
import torch

from trainprobe.adapters.common.devices import EventTimer
from trainprobe.adapters.common.reader import Reader
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.arrays import TorchDevices, capturing
from trainprobe.adapters.torch.device.tensors import (
    PLAIN_TYPES,
    LayoutCheck,
    described,
    host_copy,
    is_in_memory,
    is_wrapper,
    layout_of,
    local_part,
    values_of,
)
from trainprobe.core.arrays import Floats
from trainprobe.core.lazy import Lazy, then
from trainprobe.core.parameters import Encoded
from trainprobe.kernels.cpu.table import KINDS
from trainprobe.kernels.device.backend import Scale
from trainprobe.kernels.kernels import first_number

_SCALAR_KINDS = {getattr(torch, name): KINDS[name] for name in ("float32", "bfloat16", "float64", "int32", "int64")}
_device_dtype_shape = attrgetter("device", "dtype", "shape")


class TorchReader(Reader):
    """Hands PyTorch's tensors to the statistics kernels, on the host or on their device."""

    tensor_type = torch.Tensor
    host_copy, capturing = staticmethod(host_copy), staticmethod(capturing)

    def __init__(self, exact: bool) -> None:
        super().__init__(TorchDevices(), exact, torch.get_num_threads)
        self.described = partial(described, self.devices.cpu_is_host)
        # how many scalars `counts` last got, and the check that later ones are like them
        self._last_scalars = 0, _compat.tensor_guards(())

    def number(self, value: Any) -> Lazy[float | None]:
        """Return the one real number that `value` is or holds, or None. From a device it comes lazily."""
        is_scalar = (
            type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_nested or value.is_meta)
        )
        if is_scalar and value.shape == () and value.dtype in _SCALAR_KINDS and value.untyped_storage().nbytes():
            if value.is_cpu and self.devices.cpu_is_host:
                return float(value.item())
            if (fetch := self.kernels.fetchers[value.device, _SCALAR_KINDS[value.dtype]]) is not None:
                return partial(first_number, fetch(value))
        return self.kernels.number(value)

    def counts(self, values: list[Any]) -> tuple[Lazy[Floats], Any]:
        """Return step counters as a lazy float array, with NaN for a value that is no number.

        The second result is a float32 tensor of them if they are all on one device, and otherwise None.
        """
        with _compat.without_function_modes():
            if self._are_alike_scalars(values) and 0 not in map(torch.Tensor.data_ptr, values):
                if (first := values[0]).is_cpu and self.devices.cpu_is_host:
                    return np.array([*map(torch.Tensor.item, values)], np.float64), None
                if (fetch := self.kernels.fetchers[first.device, _SCALAR_KINDS[first.dtype]]) is not None:
                    with self.kernels.channels[first.device].arrays.launching():
                        stacked = torch.stack(values)
                        return fetch(stacked), stacked if first.dtype == torch.float32 else stacked.float()
        return then(self.kernels.numbers(values), partial(np.array, dtype=np.float64)), None

    def _are_alike_scalars(self, values: list[Any]) -> bool:
        """Return whether all values are scalar tensors of one supported dtype, on one device."""
        if len(values) == self._last_scalars[0] and self._last_scalars[1](*values):
            return True
        traits = {*map(_device_dtype_shape, values)} if {*map(type, values)} == {torch.Tensor} else set()
        if are_alike := len(traits) == 1 and values[0].shape == () and values[0].dtype in _SCALAR_KINDS:
            self._last_scalars = len(values), _compat.tensor_guards(values)
        return are_alike

    def layout_check(self, tensors: Sequence[Any]) -> LayoutCheck:
        """Return a fast check that later tensors have the same layouts and storage sizes as these."""
        return LayoutCheck(tensors)

    def is_narrow(self, tensor: Any) -> bool:
        """Return whether this is a plain tensor that holds values, of a dtype other than float32 and float64."""
        is_plain = type(tensor) in PLAIN_TYPES
        return is_plain and tensor.dtype not in (torch.float32, torch.float64) and self.has_values(tensor)

    def changes(self, tensors: Sequence[Any]) -> list[Any]:
        """Return each tensor's version counter and address, which show when it changes, or None if it lacks them.

        A change through `.data` is not counted, nor a change of a tensor that was made in inference mode.
        """
        with _compat.without_function_modes():
            try:
                return [*zip(map(_compat.version, tensors), map(torch.Tensor.data_ptr, tensors), strict=True)]
            except (RuntimeError, TypeError, AttributeError):  # one of them has no counter or no storage
                return [self.changes([tensor])[0] for tensor in tensors] if len(tensors) > 1 else [None]

    def timer(self) -> EventTimer | None:
        """Return an event timer for the first accelerator that this reader has used, or None. MPS has none."""
        for device in (device for device in self.kernels.channels if device.type not in ("cpu", "mps")):
            module = _compat.device_module(device)
            return EventTimer(module.Event, partial(module.current_stream, device))
        return None

    def layout(self, parameter: Any) -> dict[str, Any]:
        """Return the parameter's shape, strides, dtype, device and whether it is trainable."""
        return layout_of(parameter)

    def without_gradients(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def has_values(self, tensor: Any) -> bool:
        """Return whether the tensor is safe to compute with: it is initialised, and in memory on this rank."""
        if not isinstance(tensor, torch.Tensor):
            return isinstance(tensor, Encoded)
        if torch.nn.parameter.is_lazy(local := local_part(tensor)):
            return False
        return (
            is_wrapper(local) or local.layout != torch.strided or _compat.is_zero_tensor(local) or is_in_memory(local)
        )

    def value(self, tensor: Any, divisor: SupportsFloat) -> Any:
        """Return this rank's values of the tensor, decoded and divided by `divisor` (the loss scale)."""
        values = values_of(tensor.decode() if isinstance(tensor, Encoded) else tensor)
        return (
            values
            if divisor == 1
            else values / (divisor.tensor.reshape(()) if isinstance(divisor, Scale) else float(divisor))
        )
