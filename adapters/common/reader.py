"""Hands lists of tensors to the statistics kernels, whether the tensors are on the host or on a device."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, SupportsFloat

import numpy as np

from trainprobe.adapters.common.devices import Devices
from trainprobe.core.arrays import Int64s
from trainprobe.core.errors import describe, warn
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.source import LayoutCheck, Located, Sampling, TensorList, TensorReader
from trainprobe.kernels.cpu.host import stats_of_one
from trainprobe.kernels.cpu.table import ADDRESS, F16, ITEM_SIZE, TYPE_NAMES, Form, HostTable
from trainprobe.kernels.device.backend import Scale
from trainprobe.kernels.device.other_types import stays_on_device
from trainprobe.kernels.kernels import AllKernels

_MAX_BYTES_SENT_WHOLE = 64 << 20  # in one list, for dtypes that only the host can measure


class Reader(TensorReader):
    """The part of a `TensorReader` that PyTorch and MindSpore share."""

    kernels: AllKernels
    # Returns the form and address of a plain tensor that is all in memory, and None for anything else.
    described: Callable[[Any], tuple[Form, int] | None]

    def __init__(self, devices: Devices, exact: bool, threads: Callable[[], int]) -> None:
        self.devices, self._exact = devices, exact
        self.kernels = AllKernels(exact, threads, devices)
        self.warn: Callable[[str], None] = warn  # a session replaces this to apply its failure policy
        self._cached_single_plan = lru_cache(1024)(self._plan_single_tensor)

    @staticmethod
    @abstractmethod
    def host_copy(tensor: Any) -> tuple[Form, int, Any]:
        """Bring a tensor's values to host memory and return their form, address and owner, or raise if it has none."""

    @abstractmethod
    def layout_check(self, tensors: Sequence[Any]) -> LayoutCheck | None:
        """Return a check that later tensors have the same forms as these, all of which `described` has accepted."""

    @abstractmethod
    def is_narrow(self, tensor: Any) -> bool:
        """Return whether `tensor` holds values and has a dtype other than float32 and float64."""

    def number(self, value: Any) -> Lazy[float | None]:
        """Return the one real number that `value` is or holds, or else None, without waiting for a device."""
        return self.kernels.number(value)

    def trainable(self, parameters: Sequence[Any]) -> bytes:
        """Return a byte for each parameter: 1 if it requires a gradient, and otherwise 0."""
        return bytes(map(getattr, parameters, repeat("requires_grad"), repeat(False)))

    def plain(self, tensors: Sequence[Any], divisor: SupportsFloat) -> Sequence[Any]:
        """Return this rank's values of the tensors, dividing by `divisor` those whose dtype the kernels cannot divide.

        The kernels divide float32 and float64 themselves.
        """
        tensors = self.devices.all_local(tensors)
        if divisor == 1 or not any(narrow := list(map(self.is_narrow, tensors))):
            return tensors
        denominator = divisor.tensor.reshape(()) if isinstance(divisor, Scale) else float(divisor)
        return [tensor / denominator if divides else tensor for tensor, divides in zip(tensors, narrow, strict=True)]

    def locate(self, tensors: Sequence[Any], shards: Int64s | None = None, are_weights: bool = False) -> Located:
        """Find each tensor's form and address, and plan how the kernels will read the list.

        A tensor that cannot be read where it is gets copied to the host. One that cannot be read at all is left out.
        """
        forms, addresses, owners, unreadable = list[Form](), list[int](), list[Any](), dict[int, str]()
        is_reusable, sent_bytes = True, 0
        with self.devices.unseen():
            for position, tensor in enumerate(tensors):
                description = self.described(tensor)
                if description is not None and (form := description[0]).device is not None:
                    sent_bytes += (
                        form.numel * ITEM_SIZE[form.kind] if form.kind > F16 and not stays_on_device(form) else 0
                    )
                    description = description if self._is_read_on_device(form, sent_bytes) else None
                if description is None:
                    is_reusable = False
                    try:
                        form, address, tensor = self.host_copy(tensor)
                    except own_faults() as error:  # a tensor subclass may raise anything, and loses only its own row
                        unreadable[position] = describe(error).partition(": ")[2]
                        continue
                    description = form, address
                forms.append(description[0])
                addresses.append(description[1])
                owners.append(tensor)
            check = self.layout_check(tensors) if is_reusable else None
        shards = None if shards is None else np.delete(shards, list(unreadable), axis=1)
        return Located(self.kernels.plan(forms, shards, are_weights), forms, owners, addresses, unreadable, check)

    def _is_read_on_device(self, form: Form, sent_bytes: int) -> bool:
        """Return whether a device tensor of this form is measured on its device, and need not be copied to the host.

        Warn if `exact` or the size forces a copy. Raise while a graph is being captured.
        """
        if self.devices.way == "host":
            return False
        if self.capturing():
            raise RuntimeError("a graph is being captured")
        if self._exact:
            self.warn("exact=True copies every tensor to the host, which waits for the device")
        elif form.kind > F16 and sent_bytes > _MAX_BYTES_SENT_WHOLE and not stays_on_device(form):
            self.warn(f"large {TYPE_NAMES[form.kind]} tensors are copied to the host, which waits for the device")
        else:
            return self.devices.backend_for(form.device, TYPE_NAMES[form.kind]) is not None
        return False

    def on_host(self, *lists: Sequence[Any]) -> Iterator[tuple[slice, list[Any]]]:
        """Yield slices of the equally long lists, with a host table of each list's tensors in that slice.

        If all the tensors are on the host there is one slice. Otherwise they are copied one position at a time.
        """
        with self.devices.unseen():
            descriptions = [list(map(self.described, tensors)) for tensors in lists]
        if all(pair is not None and pair[0].device is None for pairs in descriptions for pair in pairs):
            yield slice(None), [_host_table(pairs) for pairs in descriptions]
            return
        for index, tensors in enumerate(zip(*lists, strict=True)):
            copies = list(map(self.host_copy, tensors))
            yield slice(index, index + 1), [_host_table([copy]) for copy in copies]

    def stats_of(self, tensor: Any) -> Lazy[Int64s]:
        """Return one tensor's column of statistics, or raise ValueError if it cannot be read.

        The caller must disable the program's dispatch modes. Tensors of the same form share a plan.
        """
        plan = None
        if (description := self.described(tensor)) is not None:
            (form, address), channels = description, self.kernels.channels
            if form.device is None and not form.layout:
                return stats_of_one(address, form.numel, form.kind, self.kernels.threads)
            if form.device in channels:
                plan = self._cached_single_plan(form, channels[form.device].arrays.stream_id())
        if plan is not None:
            stats = plan.read((tensor,), [address], 1.0, True, Sampling.NONE)[0]
        else:
            located = self.locate(self.plain([tensor], 1.0))
            for reason in located.unreadable.values():
                raise ValueError(reason)
            stats = located.plan.read(located.tensors, located.addresses, 1.0, True, Sampling.NONE)[0]
        return stats[:, 0] if isinstance(stats, np.ndarray) else lambda: now(stats)[:, 0]

    def _plan_single_tensor(self, form: Form, stream: object) -> TensorList | None:
        """Plan the reading of one tensor on its device, or return None if it must be copied to the host.

        `stream` is only a cache key: a plan's tables may be used only on the stream that uploaded them.
        """
        is_read = self._is_read_on_device(form, form.numel * int(ITEM_SIZE[form.kind]))
        return self.kernels.plan([form]) if is_read else None


def _host_table(descriptions: Sequence[Any]) -> HostTable:
    """Build the `HostTable` of tensors that are each given by their form and address."""
    table = HostTable.of([form for form, *_ in descriptions])
    table.columns[ADDRESS] = [address for _, address, *_ in descriptions]
    return table
