"""Handing a list of tensors to the kernels, wherever each of them is."""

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

_MOST_SENT_WHOLE = 64 << 20  # bytes in one list, of types that only the host can measure


class Reader(TensorReader):
    kernels: AllKernels
    # Returns the form and address of a plain tensor that is all in memory, and None for anything else.
    described: Callable[[Any], tuple[Form, int] | None]

    def __init__(self, devices: Devices, exact: bool, threads: Callable[[], int]) -> None:
        self.devices, self._exact = devices, exact
        self.kernels = AllKernels(exact, threads, devices)
        self.warn: Callable[[str], None] = warn  # a session puts its own failure policy here
        self._plan_of_one = lru_cache(1024)(self._plan_for_stream)

    @staticmethod
    @abstractmethod
    def host_copy(tensor: Any) -> tuple[Form, int, Any]:
        """Return the form, address and owner of any tensor's values in host memory. Raises if it has none."""

    @abstractmethod
    def layout_check(self, tensors: Sequence[Any]) -> LayoutCheck | None:
        """Return what tells whether later tensors have the forms of these, which `described` has taken."""

    @abstractmethod
    def is_narrow(self, tensor: Any) -> bool:
        """Return whether it is a tensor that holds values, of a type other than fp32 and float64."""

    def number(self, value: Any) -> Lazy[float | None]:
        return self.kernels.number(value)

    def trainable(self, parameters: Sequence[Any]) -> bytes:
        return bytes(map(getattr, parameters, repeat("requires_grad"), repeat(False)))

    def plain(self, tensors: Sequence[Any], divisor: SupportsFloat) -> Sequence[Any]:
        tensors = self.devices.all_local(tensors)
        if divisor == 1 or not any(narrow := list(map(self.is_narrow, tensors))):
            return tensors
        by = divisor.tensor.reshape(()) if isinstance(divisor, Scale) else float(divisor)
        return [tensor / by if divides else tensor for tensor, divides in zip(tensors, narrow, strict=True)]

    def locate(self, tensors: Sequence[Any], shards: Int64s | None = None, are_weights: bool = False) -> Located:
        forms, addresses, owners, unreadable = list[Form](), list[int](), list[Any](), dict[int, str]()
        is_lasting, sent = True, 0
        with self.devices.unseen():
            for position, tensor in enumerate(tensors):
                found = self.described(tensor)
                if found is not None and (form := found[0]).device is not None:
                    sent += form.numel * ITEM_SIZE[form.kind] if form.kind > F16 and not stays_on_device(form) else 0
                    found = found if self._is_read_on_device(form, sent) else None
                if found is None:
                    is_lasting = False
                    try:
                        form, address, tensor = self.host_copy(tensor)
                    except own_faults() as error:  # a subclass may raise anything, and loses only its row
                        unreadable[position] = describe(error).partition(": ")[2]
                        continue
                    found = form, address
                forms.append(found[0])
                addresses.append(found[1])
                owners.append(tensor)
            check = self.layout_check(tensors) if is_lasting else None
        shards = None if shards is None else np.delete(shards, list(unreadable), axis=1)
        return Located(self.kernels.plan(forms, shards, are_weights), forms, owners, addresses, unreadable, check)

    def _is_read_on_device(self, form: Form, sent_bytes: int) -> bool:
        if self.devices.way == "host":
            return False
        if self.capturing():
            raise RuntimeError("a graph is being captured")
        if self._exact:
            self.warn("exact=True copies every tensor to the host, which waits for the device")
        elif form.kind > F16 and sent_bytes > _MOST_SENT_WHOLE and not stays_on_device(form):
            self.warn(f"large {TYPE_NAMES[form.kind]} tensors are copied to the host, which waits for the device")
        else:
            return self.devices.backend_for(form.device, TYPE_NAMES[form.kind]) is not None
        return False

    def on_host(self, *lists: Sequence[Any]) -> Iterator[tuple[slice, list[Any]]]:
        """Tensors on a device are copied one at a time."""
        with self.devices.unseen():
            found = [list(map(self.described, tensors)) for tensors in lists]
        if all(pair is not None and pair[0].device is None for pairs in found for pair in pairs):
            yield slice(None), [_table(pairs) for pairs in found]
            return
        for index, tensors in enumerate(zip(*lists, strict=True)):
            copies = list(map(self.host_copy, tensors))
            yield slice(index, index + 1), [_table([copy]) for copy in copies]

    def stats_of(self, tensor: Any) -> Lazy[Int64s]:
        """The caller keeps the program's modes away. Tensors of one form share a plan."""
        plan = None
        if (found := self.described(tensor)) is not None:
            (form, address), channels = found, self.kernels.channels
            if form.device is None and not form.layout:
                return stats_of_one(address, form.numel, form.kind, self.kernels.threads)
            if form.device in channels:
                plan = self._plan_of_one(form, channels[form.device].arrays.stream_id())
        if plan is not None:
            stats = plan.read((tensor,), [address], 1.0, True, Sampling.NONE)[0]
        else:
            located = self.locate(self.plain([tensor], 1.0))
            for reason in located.unreadable.values():
                raise ValueError(reason)
            stats = located.plan.read(located.tensors, located.addresses, 1.0, True, Sampling.NONE)[0]
        return stats[:, 0] if isinstance(stats, np.ndarray) else lambda: now(stats)[:, 0]

    def _plan_for_stream(self, form: Form, stream: object) -> TensorList | None:
        """A plan's tables are used only on the stream that has brought them to the device."""
        is_read = self._is_read_on_device(form, form.numel * int(ITEM_SIZE[form.kind]))
        return self.kernels.plan([form]) if is_read else None


def _table(found: Sequence[Any]) -> HostTable:
    table = HostTable.of([form for form, *_ in found])
    table.columns[ADDRESS] = [address for _, address, *_ in found]
    return table
