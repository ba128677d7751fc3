"""Asks MindSpore about the machine and about tensors, for the record of a run and of its failure."""

import contextlib
from collections.abc import Sequence
from typing import Any

import mindspore as ms

from trainprobe.adapters.mindspore.autograd.nodes import is_stored
from trainprobe.adapters.mindspore.device.tensors import device_of
from trainprobe.core.data.batch_note import NotedField
from trainprobe.core.source import Source
from trainprobe.endings.platform import Platform

_NUMERICS = "mode", "deterministic", "precision_mode", "matmul_allow_hf32", "conv_allow_hf32", "jit_level"


class MindSporePlatform(Platform):
    def facts(self) -> dict[str, dict[str, Any]]:
        """Return the device target, and the context settings that affect numerical results."""
        numerics = {}
        for name in _NUMERICS:
            with contextlib.suppress(ValueError, TypeError):  # this version lacks it
                numerics[name] = str(ms.get_context(name))
        return {"devices": {"target": ms.get_context("device_target")}, "numerics": numerics}

    def bytes_of(self, tensor: Any) -> int:
        """Return the tensor's size in bytes, or 0 if it has no values."""
        return int(tensor.nbytes) if is_stored(tensor) else 0

    def device_memory(self, sources: Sequence[Source]) -> tuple[int, int] | None:
        """Return the allocated and the reserved bytes of device memory, or None on the CPU."""
        if ms.get_context("device_target") == "CPU":
            return None
        return int(ms.runtime.memory_allocated()), int(ms.runtime.memory_reserved())

    def integers(self, name: str, value: Any) -> NotedField | None:
        """Return the shape, dtype, minimum and maximum of an integer tensor on the CPU, or None for any other value."""
        if not is_stored(value) or value.dtype not in (ms.int64, ms.int32) or device_of(value) != "CPU":
            return None
        elements = value.asnumpy()
        return NotedField(name, value.shape, elements.dtype.name, int(elements.min()), int(elements.max()))
