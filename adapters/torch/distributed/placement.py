"""Works out which part of which whole tensor a parameter is, without asking another rank."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from trainprobe.adapters.common.heap import all_objects
from trainprobe.adapters.torch import _compat
from trainprobe.core.shards import Shard, ranks_text

REPLICATED = "Replicate()"


def part_of_group(group: Any) -> str | None:
    """Return a label such as "ranks 0,1" for the part of the model that a data-parallel group holds.

    Outside the group, the same name may mean another stage's, expert's or slice's parameter. Return None if the group
    has all ranks, or there is none.
    """
    if group is None or group.size() == torch.distributed.get_world_size():
        return None
    return f"ranks {ranks_text(torch.distributed.get_process_group_ranks(group))}"


def is_stage(candidate: Any) -> bool:
    """Return whether the object is a `torch.distributed.pipelining` stage."""
    stage = _compat.pipeline_stage_class()
    return stage is not None and issubclass(type(candidate), stage)


def _dtensor_shard(tensor: Any) -> Shard:
    """Return the `Shard` that says which part of a DTensor this rank holds."""
    mesh, placements, sizes = tensor.device_mesh, tensor.placements, tuple(_compat.local_tensor(tensor).shape)
    shard = Shard(", ".join(map(repr, placements)), tuple(tensor.shape), (0,) * len(sizes), sizes)
    if not math.prod(sizes):
        return shard
    for axis, placement in enumerate(placements):
        # FSDP2 marks its placement as strided where it shards a tensor-parallel slice again. That is still one slice.
        later_sizes = (
            mesh.size(later_axis)
            for later_axis in range(axis + 1, mesh.ndim)
            if _sharded_dim(placements[later_axis]) == _sharded_dim(placement)
        )
        if hasattr(placement, "split_factor") and placement.split_factor != math.prod(later_sizes):
            coordinate = (
                index
                for index, other in zip(mesh.get_coordinate(), placements, strict=True)
                if _sharded_dim(other) is not None
            )
            return replace(shard, coordinate=tuple(coordinate))
    return replace(shard, offsets=_compat.global_offset(tensor))


def _sharded_dim(placement: Any) -> int | None:
    """Return the tensor dimension that a DTensor placement shards, or None."""
    return getattr(placement, "dim", None)


def _within_larger_tensor(shard: Shard, dim: int, index: int, count: int, is_plain_slice: bool) -> Shard:
    """Return `shard` as part of a larger tensor, in which its whole is piece `index` of `count` along `dim`."""
    full, offsets = list(shard.full_shape), list(shard.offsets)
    offsets[dim] += index * full[dim]
    full[dim] *= count
    placement = f"Shard(dim={dim})" + ("" if shard.placement == REPLICATED else f", {shard.placement}")
    coordinate = None if is_plain_slice and shard.coordinate is None else tuple(offsets)
    return Shard(placement, tuple(full), tuple(offsets), shard.sizes, coordinate=coordinate)


def _megatron_shard(tensor: Any, state: Any) -> Shard:
    """Return the `Shard` of a Megatron parameter under tensor, pipeline and expert parallelism."""
    shard, is_expert = Shard.whole(tensor.shape, REPLICATED), not getattr(tensor, "allreduce", True)
    kind = "expert_tensor" if is_expert else "tensor_model"
    rank, size = (getattr(state, f"get_{kind}_parallel_{quantity}")() for quantity in ("rank", "world_size"))
    if getattr(tensor, "is_gtp_weight_remat", False) and tensor.group.size() > 1:  # it cuts a rank's slice again
        shard = _within_larger_tensor(
            shard, 0, tensor.group.rank(), tensor.group.size(), not getattr(tensor, "pad_length", 0)
        )
    if getattr(tensor, "tensor_model_parallel", False) and size > 1:
        # With a stride, as in SwiGLU's first layer, a rank has a slice of each of several blocks.
        shard = _within_larger_tensor(
            shard, tensor.partition_dim % tensor.ndim, rank, size, getattr(tensor, "partition_stride", 1) == 1
        )
    # Each stage numbers its layers from 0, and each rank its experts.
    parts = [f"stage {state.get_pipeline_model_parallel_rank()}"] * (state.get_pipeline_model_parallel_world_size() > 1)
    if is_expert and state.get_expert_model_parallel_world_size() > 1:
        parts.append(f"experts {state.get_expert_model_parallel_rank()}")
    return replace(shard, model_part=", ".join(parts) or None)


class Placer:
    """Works out each parameter's shard under DDP, DTensor, pipeline stages and Megatron."""

    def __init__(self, modules: Sequence[Any], parameters: Sequence[Any]) -> None:
        self._model_parts: dict[int, str | None] = {}
        # Beside tensor-parallel layers, a plain tensor is a replica. Under FSDP2 it is left to the program.
        self._replicated = any(hasattr(tensor, "placements") for tensor in parameters)
        self._replicated &= not any(map(_compat.is_fsdp2, modules))
        for module in modules:
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                # for the parameters that DDP is told to ignore
                rank_label = f"experts of rank {torch.distributed.get_rank()}"
                self._model_parts |= dict.fromkeys(map(id, module.parameters()), rank_label)
                self._model_parts |= dict.fromkeys(
                    map(id, _compat.reduced_parameters(module)), part_of_group(module.process_group)
                )
        self._stages: dict[int, str] = {}
        if _compat.pipeline_stage_class() is not None:
            for stage in filter(is_stage, all_objects([*modules, *parameters])):
                self._stages |= dict.fromkeys(map(id, stage.submod.parameters()), f"stage {stage.stage_index}")
        state = sys.modules.get("megatron.core.parallel_state")
        self._megatron = state if state is not None and state.model_parallel_is_initialized() else None

    def with_stage(self, tensor: Any, shard: Shard) -> Shard:
        """Return `shard` labelled with the tensor's pipeline stage, if the tensor belongs to one."""
        return replace(shard, model_part=self._stages.get(id(tensor), shard.model_part))

    def shard(self, tensor: Any) -> Shard:
        """Return the `Shard` that says which part of the whole tensor this rank's parameter is."""
        if hasattr(tensor, "placements"):
            return _dtensor_shard(tensor)
        if self._megatron is not None:
            return _megatron_shard(tensor, self._megatron)
        shape = (0,) if torch.nn.parameter.is_lazy(tensor) else getattr(tensor, "ds_shape", tensor.shape)
        shard = Shard.whole(shape, REPLICATED if self._replicated or id(tensor) in self._model_parts else None)
        return replace(shard, model_part=self._model_parts.get(id(tensor)))
