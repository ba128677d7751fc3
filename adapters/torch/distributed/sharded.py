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
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer, gradients_of, with_decoupled_grads
from trainprobe.adapters.torch.step.wrappers import own_groups
from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, then
from trainprobe.core.parameters import Encoded, ParameterList, TensorGroup
from trainprobe.core.source import Groups

# These module classes take gradients out of `grad` between the passes of one step.
_GRADIENT_MOVING_CLASSES = frozenset({"FullyShardedDataParallel", "FSDPModule"})


class ShardReader(TorchReader):
    """A `TorchReader` that can also describe the layout of a `LocalShard`."""

    def layout(self, parameter: Any) -> dict[str, Any]:
        """Return a shard's shape, dtype and device, and its placement within the whole parameter."""
        if not isinstance(parameter, LocalShard):  # a buffer
            return super().layout(parameter)
        shard, holder_layout = parameter.shard, layout_of(local_part(parameter.holder))
        return holder_layout | {
            "shape": shard.shape,
            "strides": holder_layout["strides"] if holder_layout["shape"] == shard.shape else None,
            "trainable": parameter.requires_grad,
            "placement": shard.placement,
            "full_shape": shard.full_shape,
            "shard": shard.text,
            "model_part": shard.model_part,
        }


class ShardedOptimizer(TorchOptimizer):
    """A view of an optimizer in a distributed job, which gives its tensors as this rank's shards."""

    _shards: LocalShards

    def __init__(self, optimizer: Any, label: str, catalog: Catalog, reader: ShardReader) -> None:
        self.engine: TrainingEngine | None = engine_of(optimizer)
        self._base: ParameterList | None = None
        self._groups: list[list[Any]] = []
        super().__init__(optimizer, label, catalog, reader)

    def find_inner_optimizers(self) -> None:
        """Find the inner optimizers again and, under an engine, the model parameters of each group."""
        if self.engine is None:
            super().find_inner_optimizers()
            return
        self._wrappers, self._inner = [], list(map(reference_to, self.engine.inner()))
        self.note_inner(self.inner())
        self._groups = [[] for _ in self.param_groups()]
        for flat_slice in self.engine.slices():
            self._groups[flat_slice.group].append(flat_slice.parameter)

    def param_groups(self) -> list[Mapping[str, Any]]:
        """Return the parameter groups. Under an engine, they are those of its inner optimizers."""
        return (
            super().param_groups()
            if self.engine is None
            else [group for optimizer in self.inner() for group in own_groups(optimizer)]
        )

    def groups(self) -> Groups:
        """Return the model parameters in each parameter group."""
        return super().groups() if self.engine is None else self._groups

    def recorded_parameters(self) -> ParameterList:
        """Return this rank's shards of the model's parameters, listed again whenever those parameters change."""
        base = self.model.parameters()
        if base is not self._base:
            modules = self.model.catalog.all_modules()
            self._base, self._shards = base, LocalShards(base, modules, self.engine)
            names = {kind.__name__ for module in modules for kind in type(module).__mro__}
            self.follows_passes = self.engine is None and names.isdisjoint(_GRADIENT_MOVING_CLASSES)
        return self._shards.params

    def prepare(self) -> None:
        """List the shards as the optimizer joins a session, and have the first step list them again."""
        self.recorded_parameters()
        self._base = None  # a pipeline stage may be made after `attach`, so the first step looks again

    def weights(self, params: ParameterList) -> list[Any]:
        """Return each shard's weights, taken from the tensors that the optimizer updates."""
        return self._shards.cut(self._shards.holders.parameters)

    def gradients(self, params: ParameterList) -> TensorGroup:
        """Return the gradient of each shard that has one."""
        holders = self._shards.holders.parameters
        # Megatron's distributed optimizer holds views of fp32 parameters, which autograd does not count as leaves.
        gradients = gradients_of(holders) if self.engine is None else list(map(_holder_gradient, holders))
        gradients = with_decoupled_grads(gradients, holders) if self.decouples_gradients else gradients
        return TensorGroup.present(schema.GRAD, self._shards.cut(gradients), self.divisor)

    def state(self, params: ParameterList) -> list[TensorGroup]:
        """Return the optimizer's state tensors, split into shards, as one group for each state key."""
        return [_split_into_shards(self._shards, group) for group in super().state(self._shards.holders)]

    def momentum(self, params: ParameterList) -> TensorGroup:
        """Return each shard's running average of the gradient."""
        return _split_into_shards(self._shards, super().momentum(self._shards.holders))

    def state_holders(self, params: ParameterList) -> tuple[ParameterList, Int64s | slice]:
        """Return the tensors that the optimizer keeps state for, and each shard's index among them."""
        return self._shards.holders, self._shards.owners

    def parts_of(self, params: ParameterList, parts: Mapping[int, int]) -> Int64s:
        """Return the index of each shard's inner optimizer, given those indices by the id of the updated tensor."""
        return np.array([parts.get(id(local.holder), 0) for local in self._shards.all], np.int64)

    def count(self) -> Lazy[int | None]:
        """Return the optimizer's own count of updates, less those that the engine made only to create the state."""
        idle_updates = 0 if self.engine is None else self.engine.idle_updates
        return then(super().count(), lambda count: count and count - idle_updates)


def _holder_gradient(holder: Any) -> Any:
    """Return the tensor's `grad`, or its `decoupled_grad` attribute if it is a leaf without one."""
    return vars(holder).get("decoupled_grad") if holder.is_leaf and holder.grad is None else holder.grad


def _split_into_shards(shards: LocalShards, state: TensorGroup) -> TensorGroup:
    """Split optimizer state that is kept for each holder tensor into state for each shard.

    State that is not laid out as its flat holder belongs to no single parameter, and gets a name of its own.
    """
    holders, params = shards.holders, shards.params
    if shards.is_one_to_one and state.places.max(initial=0) < len(shards.all):
        return TensorGroup(state.scope, state.places, local_values(state.tensors))
    values: list[Any] = [None] * len(holders.parameters)
    unowned = {}
    for place, tensor in zip(state.places.tolist(), state.tensors, strict=True):
        if isinstance(tensor, Encoded) and place in shards.flat:
            tensor = tensor.decode()  # once, and not for each shard
        if place >= len(values):
            unowned[params.other(holders.fqns[place])] = tensor
        elif place in shards.flat and tensor.shape != holders.parameters[place].shape:
            unowned[params.other(replace(holders.fqns[place], name=f"(flat buffer {place})", aliases=()))] = tensor
        else:
            values[place] = tensor
    sharded = TensorGroup.present(state.scope, shards.cut(values))
    return TensorGroup(
        state.scope, np.array([*sharded.places, *unowned], np.int64), [*sharded.tensors, *unowned.values()]
    )
