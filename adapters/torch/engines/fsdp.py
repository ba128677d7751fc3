"""FSDP1's flat parameters. Its optimizer is an ordinary one, and FSDP2's tensors are DTensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trainprobe.adapters.catalog import without_wrappers
from trainprobe.adapters.heap import all_objects
from trainprobe.adapters.torch.placement import part_of_group
from trainprobe.core.shards import Shard


class Member(NamedTuple):
    """One parameter of the model within a flat one. Its names are below the wrapped module."""

    names: tuple[str, ...]
    offset: int
    shard: Shard


def _members(handle: Any) -> Iterator[Member]:
    flat = handle.flat_param
    hybrid = "HYBRID" in handle._sharding_strategy.name  # the other groups are replicas
    part = None if hybrid else part_of_group(handle.process_group)
    for name, shape, info in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
        tied = [
            f"{shared.module_name}.{shared.param_name}"
            for shared in flat._shared_param_infos
            if f"{shared.prim_module_name}.{shared.prim_param_name}".lstrip(".") == name
        ]
        shard = Shard.whole(shape).cut(info.intra_param_start_idx or 0, info.numel_in_shard or 0, "FSDP")
        names = tuple(without_wrappers(one.lstrip(".")) for one in (name, *tied))
        yield Member(names, info.offset_in_shard or 0, replace(shard, model_part=part))


def flat_parameters(parameters: Sequence[Any]) -> tuple[dict[int, list[Member]], dict[int, Shard]]:
    """By id: what each flat parameter is made of, and with `use_orig_params` what each parameter now is."""
    members, shards = {}, dict[int, Shard]()
    if any(hasattr(p, "_fsdp_flattened") or hasattr(p, "_shard_param_infos") for p in parameters):
        # The model that was given may lie inside the outermost wrapper.
        for handle in (one for one in all_objects(parameters) if type(one).__name__ == "FlatParamHandle"):
            flat = handle.flat_param
            if hasattr(flat, "_shard_param_infos"):
                members[id(flat)] = found = list(_members(handle))
                shards |= {id(p): member.shard for p, member in zip(flat._params or (), found, strict=False)}
    return members, shards
