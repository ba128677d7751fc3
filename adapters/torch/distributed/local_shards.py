"""This rank's shards of a model's parameters, and where their values lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import torch

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import PLAIN_TYPES, Unreadable, is_in_memory
from trainprobe.adapters.torch.distributed.engine import TrainingEngine
from trainprobe.adapters.torch.distributed.fsdp import flat_parameters
from trainprobe.adapters.torch.distributed.placement import Placer, part_of_group
from trainprobe.core.parameters import ParameterList, QualifiedName
from trainprobe.core.shards import WHOLE_TENSOR_POSITION, Shard


@dataclass(frozen=True, eq=False)
class LocalShard:
    """This rank's part of one model parameter, and where it lies in the tensor that the optimizer updates."""

    parameter: Any  # the model's
    holder: Any  # the tensor that the optimizer updates
    offset: int | None  # in the flattened holder; None if the shard is all of it
    numel: int
    shard: Shard

    @property
    def requires_grad(self) -> bool:
        return bool(self.parameter.requires_grad)

    def within(self, tensor: Any) -> Any:
        """Return this shard's part of a tensor that is laid out as its holder is, such as a gradient or a moment."""
        if self.offset is None or tensor is None or hasattr(tensor, "placements"):
            return _local_value(tensor)
        if tensor.numel() < self.offset + self.numel or not is_in_memory(tensor):
            return Unreadable("it is swapped out")
        return (tensor if tensor.ndim == 1 else tensor.reshape(-1)).detach()[self.offset : self.offset + self.numel]


def _local_value(tensor: Any) -> Any:
    """Return this rank's part of a DTensor, `Unreadable` for a partial sum, and any other value as it is."""
    if (placements := getattr(tensor, "placements", None)) is None:
        return tensor
    if any(placement.is_partial() for placement in placements):
        return Unreadable("it is a partial sum, which only a collective could add up")
    return _compat.local_tensor(tensor)


def local_values(tensors: Sequence[Any]) -> Sequence[Any]:
    """Return this rank's part of each DTensor, and any other value as it is."""
    if (classes := {*map(type, tensors)}) <= {*PLAIN_TYPES, NoneType}:
        return tensors
    if len(classes) == 1 and hasattr(tensors[0], "placements"):
        kinds = {*map(type, chain.from_iterable(map(_compat.placements, tensors)))}
        if not any("Partial" in base.__name__ for kind in kinds for base in kind.__mro__):
            return [*map(_compat.local_tensor, tensors)]
    return [*map(_local_value, tensors)]


def _local_shards(
    base: ParameterList, modules: Sequence[Any], engine: TrainingEngine | None
) -> Iterator[tuple[LocalShard, QualifiedName]]:
    """Yield this rank's shard of each model parameter, with its name, under FSDP, an engine or neither."""
    placer, (flat_members, fsdp_shards) = Placer(modules, base.parameters), flat_parameters(base.parameters)
    slices = {id(flat.parameter): flat for flat in engine.slices()} if engine else {}
    for parameter, fqn in zip(base.parameters, base.fqns, strict=False):
        if id(parameter) in flat_members:
            prefix = fqn.name.removesuffix(_compat.FLAT_PARAMETER)
            for (name, *aliases), offset, shard in flat_members[id(parameter)]:
                local = LocalShard(
                    parameter, parameter, offset, math.prod(shard.shape), placer.with_stage(parameter, shard)
                )
                yield local, replace(fqn, name=prefix + name, aliases=tuple(prefix + alias for alias in aliases))
            continue
        shard, holder, holder_offset = fsdp_shards.get(id(parameter)) or placer.shard(parameter), parameter, None
        if engine is not None and (flat := slices.get(id(parameter))) is not None:
            shard = shard.cut(flat.start, max(flat.numel, 0), engine.placement)
            shard, holder = replace(shard, model_part=shard.model_part or flat.model_part), flat.holder
            holder_offset = None if holder is None or holder.numel() == flat.numel else flat.offset
        elif hasattr(parameter, "ds_tensor"):  # ZeRO-3 partitions frozen parameters too
            holder, group = parameter.ds_tensor, parameter.ds_process_group
            start, holder_offset = group.rank() * holder.ds_numel, 0
            shard = shard.cut(start, max(min(holder.ds_numel, parameter.ds_numel - start), 0), "ZeRO-3")
            shard = replace(shard, model_part=part_of_group(group))
        yield (
            LocalShard(parameter, holder, holder_offset, math.prod(shard.shape), placer.with_stage(parameter, shard)),
            fqn,
        )


class LocalShards:
    """Lists all of this rank's shards of a model.

    `params` has the shards that are not empty, and `holders` the tensors that they lie in.
    """

    def __init__(self, base: ParameterList, modules: Sequence[Any], engine: TrainingEngine | None) -> None:
        self.base = base
        with torch.no_grad():
            named_shards = [
                pair for pair in _local_shards(base, modules, engine) if pair[0].numel or pair[0].shard.text is None
            ]
        self.all = [local for local, _ in named_shards]
        self.params = ParameterList(self.all, [fqn for _, fqn in named_shards])
        if any(local.shard.text for local in self.all):
            columns = [(*(local.shard.position or WHOLE_TENSOR_POSITION), local.numel) for local in self.all]
            self.params.shards = np.array(columns, np.int64).T.copy()
        holders = {id(local.holder): (local.holder, fqn) for local, fqn in named_shards}
        self.holders = ParameterList([holder for holder, _ in holders.values()], [fqn for _, fqn in holders.values()])
        places = {key: place for place, key in enumerate(holders)}
        self.owners = np.array([places[id(local.holder)] for local in self.all], np.int64)
        self.flat = {
            owner for local, owner in zip(self.all, self.owners.tolist(), strict=True) if local.offset is not None
        }
        self.is_one_to_one = not self.flat and len(holders) == len(self.all)

    def cut(self, values: Sequence[Any]) -> list[Any]:
        """Return each shard's part of `values`, which has a tensor or None for each holder."""
        if self.is_one_to_one:
            return list(local_values(values))
        return [local.within(values[owner]) for local, owner in zip(self.all, self.owners.tolist(), strict=True)]
