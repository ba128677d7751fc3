"""What PyTorch can tell of the machine and of a failure."""

import contextlib
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.core.data.batch_note import NotedField
from trainprobe.core.source import Source
from trainprobe.endings.platform import Platform

_NUMERICS = (
    *("backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32", "backends.cuda.matmul.fp32_precision"),
    *("backends.cuda.matmul.allow_fp16_reduced_precision_reduction", "get_float32_matmul_precision"),
    *("backends.cuda.matmul.allow_bf16_reduced_precision_reduction", "are_deterministic_algorithms_enabled"),
    *("backends.cudnn.deterministic", "backends.cudnn.benchmark", "backends.cudnn.enabled", "backends.mkldnn.enabled"),
    *("backends.cuda.flash_sdp_enabled", "backends.cuda.mem_efficient_sdp_enabled", "backends.cuda.cudnn_sdp_enabled"),
    *("npu.matmul.allow_hf32", "npu.conv.allow_hf32", "get_default_dtype", "get_num_threads"),
)


def _read_torch_settings(paths: Sequence[str]) -> dict[str, Any]:
    """Return the value at each dotted path under `torch`, calling functions and leaving out what is missing."""
    settings = {}
    for path in paths:
        with contextlib.suppress(AttributeError, RuntimeError):  # this version lacks it, or has it under a newer name
            value = reduce(getattr, path.split("."), torch)
            value = value() if callable(value) else value
            settings[path] = value if isinstance(value, bool | int | None) else str(value)
    return settings


class TorchPlatform(Platform):
    """Reports the devices, numerical settings, memory use and stuck collectives of a PyTorch process."""

    def facts(self) -> dict[str, dict[str, Any]]:
        """Return the names of the initialised devices, and the settings that affect numerics, such as TF32."""
        devices: dict[str, Any] = {}
        for kind in ("cuda", "npu", "xpu"):
            if (module := vars(torch).get(kind)) is not None and module.is_initialized():
                devices[kind] = [module.get_device_name(index) for index in range(module.device_count())]
        if "cuda" in devices:
            devices |= _read_torch_settings(
                ["version.cuda", "version.hip", "backends.cudnn.version", "cuda.nccl.version"]
            )
        return {"devices": devices, "numerics": _read_torch_settings(_NUMERICS)}

    def bytes_of(self, tensor: Any) -> int:
        """Return the size in bytes of this rank's part of a dense tensor, and 0 for anything else."""
        local = local_part(tensor) if isinstance(tensor, torch.Tensor) else None
        return 0 if local is None or local.layout != torch.strided else int(local.numel() * local.element_size())

    def device_memory(self, sources: Sequence[Source]) -> tuple[int, int] | None:
        """Return the bytes allocated and reserved on the accelerators that hold the weights, or None if none does."""
        weights = (weight for source in sources for weight in source.model.parameters().parameters)
        devices = {device for weight in weights if (device := local_part(weight).device).type in ("cuda", "npu", "xpu")}
        figures = [
            (
                _compat.device_module(device).memory_allocated(device),
                _compat.device_module(device).memory_reserved(device),
            )
            for device in devices
        ]
        return (sum(pair[0] for pair in figures), sum(pair[1] for pair in figures)) if figures else None

    def integers(self, name: str, value: Any) -> NotedField | None:
        """Return the shape, dtype and range of a non-empty CPU tensor of int32 or int64, or else None."""
        if (
            type(value) is not torch.Tensor
            or value.dtype not in (torch.int64, torch.int32)
            or not value.is_cpu
            or not value.numel()
        ):
            return None
        return NotedField(
            name, value.shape, str(value.dtype).removeprefix("torch."), int(value.min()), int(value.max())
        )

    def unfinished_collective(self) -> str | None:
        """Return the name of the oldest collective that this rank has begun and not finished, or None."""
        entries = (
            _compat.collectives_on_record()
            if torch.distributed.is_available() and torch.distributed.is_initialized()
            else []
        )
        names = (
            entry["profiling_name"]
            for entry in entries
            if not entry.get("retired") and entry.get("state") != "completed"
        )
        return next((str(name).partition(":")[2].split()[0] for name in names), None)
