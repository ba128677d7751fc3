"""A PyTorch optimizer in a job of several ranks. Its rows are of this rank's shards, under the model's names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.common.optimizer import reference_to
from trainprobe.adapters.torch.device.reader import TorchReader
from trainprobe.adapters.torch.device.tensors import layout_of, local_part
from trainprobe.adapters.torch.distributed.engine import TrainingEngine
from trainprobe.adapters.torch.distributed.engines import engine_of
from trainprobe.adapters.torch.distributed.local_shards import LocalShard, LocalShards, local_values
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer, decoupled, gradients_of
from trainprobe.adapters.torch.step.wrappers import own_groups
from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, then
from trainprobe.core.parameters import Encoded, ParameterList, TensorGroup
from trainprobe.core.source import Groups

# They take gradients out of `grad` between the passes of one step.
_MOVE_GRADIENTS = frozenset({"FullyShardedDataParallel", "FSDPModule"})


class ShardReader(TorchReader):
    def layout(self, parameter: Any) -> dict[str, Any]:
        if not isinstance(parameter, LocalShard):  # a buffer
            return super().layout(parameter)
        shard, own = parameter.shard, layout_of(local_part(parameter.holder))
        return own | {
            "shape": shard.shape,
            "strides": own["strides"] if own["shape"] == shard.shape else None,
            "trainable": parameter.requires_grad,
            "placement": shard.placement,
            "full_shape": shard.full_shape,
            "shard": shard.text,
            "model_part": shard.model_part,
        }


class ShardedOptimizer(TorchOptimizer):
    _shards: LocalShards

    def __init__(self, optimizer: Any, label: str, catalog: Catalog, reader: ShardReader) -> None:
        self.engine: TrainingEngine | None = engine_of(optimizer)
        self._base: ParameterList | None = None
        self._groups: list[list[Any]] = []
        super().__init__(optimizer, label, catalog, reader)

    def look_inside(self) -> None:
        if self.engine is None:
            super().look_inside()
            return
        self._wrappers, self._inner = [], list(map(reference_to, self.engine.inner()))
        self.note_inner(self.inner())
        self._groups = [[] for _ in self.param_groups()]
        for part in self.engine.slices():
            self._groups[part.group].append(part.parameter)

    def param_groups(self) -> list[Mapping[str, Any]]:
        return super().param_groups() if self.engine is None else [g for one in self.inner() for g in own_groups(one)]

    def groups(self) -> Groups:
        return super().groups() if self.engine is None else self._groups

    def recorded_parameters(self) -> ParameterList:
        base = self.model.parameters()
        if base is not self._base:
            modules = self.model.catalog.all_modules()
            self._base, self._shards = base, LocalShards(base, modules, self.engine)
            names = {kind.__name__ for module in modules for kind in type(module).__mro__}
            self.follows_passes = self.engine is None and names.isdisjoint(_MOVE_GRADIENTS)
        return self._shards.params

    def prepare(self) -> None:
        self.recorded_parameters()
        self._base = None  # a pipeline stage may be made after `attach`, so the first step looks again

    def weights(self, params: ParameterList) -> list[Any]:
        return self._shards.cut(self._shards.holders.parameters)

    def gradients(self, params: ParameterList) -> TensorGroup:
        holders = self._shards.holders.parameters
        # Megatron's distributed optimizer holds views of fp32 parameters, which are no leaves on paper.
        gradients = gradients_of(holders) if self.engine is None else list(map(_own_gradient, holders))
        gradients = decoupled(gradients, holders) if self.decouples_gradients else gradients
        return TensorGroup.present(schema.GRAD, self._shards.cut(gradients), self.divisor)

    def state(self, params: ParameterList) -> list[TensorGroup]:
        return [_by_shard(self._shards, group) for group in super().state(self._shards.holders)]

    def momentum(self, params: ParameterList) -> TensorGroup:
        return _by_shard(self._shards, super().momentum(self._shards.holders))

    def state_holders(self, params: ParameterList) -> tuple[ParameterList, Int64s | slice]:
        return self._shards.holders, self._shards.owners

    def parts_of(self, params: ParameterList, parts: Mapping[int, int]) -> Int64s:
        return np.array([parts.get(id(local.holder), 0) for local in self._shards.all], np.int64)

    def count(self) -> Lazy[int | None]:
        idle = 0 if self.engine is None else self.engine.idle_updates
        return then(super().count(), lambda count: count and count - idle)


def _own_gradient(holder: Any) -> Any:
    return vars(holder).get("decoupled_grad") if holder.is_leaf and holder.grad is None else holder.grad


def _by_shard(shards: LocalShards, found: TensorGroup) -> TensorGroup:
    """State that is not laid out as its flat holder belongs to no one parameter, and gets a name of its own."""
    holders, params = shards.holders, shards.params
    if shards.is_one_to_one and found.places.max(initial=0) < len(shards.all):
        return TensorGroup(found.scope, found.places, local_values(found.tensors))
    values: list[Any] = [None] * len(holders.parameters)
    others = {}
    for place, tensor in zip(found.places.tolist(), found.tensors, strict=True):
        if isinstance(tensor, Encoded) and place in shards.flat:
            tensor = tensor.decode()  # once, and not for each shard
        if place >= len(values):
            others[params.other(holders.fqns[place])] = tensor
        elif place in shards.flat and tensor.shape != holders.parameters[place].shape:
            others[params.other(replace(holders.fqns[place], name=f"(flat buffer {place})", aliases=()))] = tensor
        else:
            values[place] = tensor
    cut = TensorGroup.present(found.scope, shards.cut(values))
    return TensorGroup(found.scope, np.array([*cut.places, *others], np.int64), [*cut.tensors, *others.values()])
