"""FSDP1's flat parameters. Its optimizer is an ordinary one, and FSDP2's tensors are DTensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trainprobe.adapters.common.heap import all_objects
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.distributed.placement import part_of_group
from trainprobe.core.shards import Shard


class FlatMember(NamedTuple):
    """One parameter of the model within an FSDP1 flat parameter. Its names are relative to the wrapped module."""

    names: tuple[str, ...]
    offset: int
    shard: Shard


def _without_wrappers(name: str) -> str:
    """Return a dotted name without the parts that FSDP, checkpointing and `torch.compile` wrappers add."""
    return ".".join(part for part in name.split(".") if part and part not in _compat.WRAPPER_CHILDREN)


def _members(handle: Any) -> Iterator[FlatMember]:
    """Yield each model parameter in an FSDP1 handle's flat parameter, with this rank's shard of it."""
    flat = handle.flat_param
    hybrid = "HYBRID" in _compat.fsdp1_strategy(handle)  # the other groups are replicas
    part = None if hybrid else part_of_group(handle.process_group)
    for name, shape, info in zip(*_compat.fsdp1_layout(flat), strict=True):
        tied = [
            f"{shared.module_name}.{shared.param_name}"
            for shared in _compat.fsdp1_tied(flat)
            if f"{shared.prim_module_name}.{shared.prim_param_name}".lstrip(".") == name
        ]
        shard = Shard.whole(shape).cut(info.intra_param_start_idx or 0, info.numel_in_shard or 0, "FSDP")
        names = tuple(_without_wrappers(alias) for alias in (name, *tied))
        yield FlatMember(names, info.offset_in_shard or 0, replace(shard, model_part=part))


def flat_parameters(parameters: Sequence[Any]) -> tuple[dict[int, list[FlatMember]], dict[int, Shard]]:
    """Return the members of each FSDP1 flat parameter, and the shard of each original parameter, both by id.

    The second dict has entries only with `use_orig_params`.
    """
    members, shards = {}, dict[int, Shard]()
    if any(map(_compat.is_fsdp1, parameters)):
        # The model that was given may lie inside the outermost wrapper.
        for handle in (
            candidate for candidate in all_objects(parameters) if type(candidate).__name__ == "FlatParamHandle"
        ):
            flat = handle.flat_param
            if _compat.is_flat_shard(flat):
                members[id(flat)] = flat_members = list(_members(handle))
                shards |= {
                    id(p): member.shard
                    for p, member in zip(_compat.fsdp1_originals(flat) or (), flat_members, strict=False)
                }
    return members, shards
