"""Finds a model's MoE experts, routers and attention heads from the names and attributes of its modules."""

import numbers
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainprobe.core.source import NamedModule

EXPERT, HEAD = "expert", "head"
Shapes = Mapping[str, tuple[int, ...]]  # the unsharded shape of each parameter, by name

_EXPERT_COUNTS = ("num_experts", "n_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "expert_num")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads", "head_num")
_HEAD_SIZES = ("head_dim", "attention_head_size", "head_size", "dim_head", "key_value_proj_dim", "size_per_head")
_TOP_KS = ("top_k", "topk", "num_experts_per_tok", "num_experts_per_token", "moe_top_k", "k")
_EXPERT_NAME = re.compile("expert|moe|mixture", re.I)
_ROUTER_NAME = re.compile("rout|gat(e|ing)|switch", re.I)
_QKV_PROJECTION_NAME = re.compile(
    r"(to_|w_?|linear_)?(q|k|v|query|key|value|qkv|kv|query_key_value)(_proj|_lin|_linear)?|c_attn|in_proj", re.I
)
_OUTPUT_PROJECTION_NAME = re.compile(r"(o|c|out|output)_?(proj|lin|linear)|proj|out|o|w_?o|dense|to_out|fc_out", re.I)


class Slicing(NamedTuple):
    """How to cut a parameter into one slice for each expert or attention head."""

    unit: str  # EXPERT or HEAD
    axis: int
    width: int  # the length of one slice along `axis`


class Router(NamedTuple):
    """The module of a mixture-of-experts block that chooses the experts for each token."""

    module: NamedModule
    experts: int
    top_k: int | None
    holder: NamedModule | None  # the module that contains the experts; its arguments may show the router's choices


def _positive_int_attribute(names: Sequence[str], *modules: Any) -> int | None:
    """Return the first positive integer that the modules, or their `config`, store under one of `names`.

    Properties are not read, since one may compute something or warn.
    """
    owners = [vars(module) for module in modules]
    owners += [getattr(attributes["config"], "__dict__", {}) for attributes in owners if "config" in attributes]
    values = (attributes.get(name) for attributes in owners for name in names)
    return next((int(value) for value in values if isinstance(value, numbers.Integral) and int(value) > 0), None)


def _class_and_name(named: NamedModule) -> str:
    return f"{type(named.module()).__name__} {_last_component(named.fqn.name)}"


def _last_component(name: str) -> str:
    """Return the part of a dotted name after its last dot."""
    return name.rpartition(".")[2]


class Architecture:
    """The tree of a model's modules, searched for experts, routers and attention heads."""

    def __init__(self, modules: Sequence[NamedModule], shapes: Shapes) -> None:
        self._modules, self._shapes = [named for named in modules if named.module() is not None], shapes
        self._children: dict[int, list[NamedModule]] = defaultdict(list)
        by_name, roots = (
            {(id(named.root()), named.fqn.name): named for named in self._modules},
            dict[int, NamedModule](),
        )
        for named in self._modules:
            root = roots.setdefault(id(named.root()), named)
            if named is not root:
                self._children[id(by_name.get((id(named.root()), named.fqn.name.rpartition(".")[0]), root))].append(
                    named
                )

    def _matrices(self, named: NamedModule, depth: int = 0) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of each parameter with two or more axes, in a module and `depth` levels below it."""
        yield from ((name, shape) for name in named.parameter_names if len(shape := self._shapes.get(name, ())) > 1)
        for child in self._children[id(named)] if depth else ():
            yield from self._matrices(child, depth - 1)

    def slicings(self) -> dict[str, Slicing]:
        """Return, by parameter name, how to slice each parameter that holds several experts or attention heads."""
        return dict(
            pair for named in self._modules for pair in (*self._head_slicings(named), *self._expert_slicings(named))
        )

    def _expert_slicings(self, named: NamedModule) -> Iterator[tuple[str, Slicing]]:
        """Yield the name and slicing of each of a module's own parameters that stacks several experts."""
        label, count = _class_and_name(named), _positive_int_attribute(_EXPERT_COUNTS, named.module())
        for name, shape in (
            () if "Conv" in label or _ROUTER_NAME.search(_last_component(named.fqn.name)) else self._matrices(named)
        ):
            has_expert_name = _EXPERT_NAME.search(f"{label} {name}") is not None
            if len(shape) == 3 and shape[0] > 1 and (shape[0] == count or (has_expert_name and count is None)):
                yield name, Slicing(EXPERT, 0, 1)
            elif len(shape) == 2 and count and count > 1 and "Expert" in label and not shape[0] % count:
                yield name, Slicing(EXPERT, 0, shape[0] // count)

    def _head_slicings(self, named: NamedModule) -> Iterator[tuple[str, Slicing]]:
        """Yield the name and per-head slicing of each query, key, value or output projection of an attention module."""
        projections = []
        for owner in (named, *self._children[id(named)]):
            # the Conv1D of transformers has its input axis first
            is_transposed = type(owner.module()).__name__ == "Conv1D"
            for name, shape in (pair for pair in self._matrices(owner) if len(pair[1]) == 2):
                role = _last_component(re.sub("[._]weight$", "", name))
                if _QKV_PROJECTION_NAME.fullmatch(role) or _OUTPUT_PROJECTION_NAME.fullmatch(role):
                    projections.append(
                        (name, shape, int(is_transposed == bool(_QKV_PROJECTION_NAME.fullmatch(role))), role)
                    )
        heads, head_size = (
            _positive_int_attribute(_HEAD_COUNTS, named.module()),
            _positive_int_attribute(_HEAD_SIZES, named.module()),
        )
        is_attention = "Attention" in _class_and_name(named) or any(
            _QKV_PROJECTION_NAME.fullmatch(role) for *_, role in projections
        )
        if not is_attention or not (heads or head_size):
            return
        output_widths = [shape[axis] for _, shape, axis, role in projections if _OUTPUT_PROJECTION_NAME.fullmatch(role)]
        query_widths = [
            shape[axis] for _, shape, axis, role in projections if re.search("(^|_|w)q(uery)?($|_[pl])", role, re.I)
        ]
        sizes = [
            [total // heads for total in widths if heads and not total % heads]
            for widths in (output_widths, query_widths)
        ]
        head_size = next(filter(None, [*sizes[0], head_size, *sizes[1]]), None)
        for name, shape, axis, _ in projections:
            if head_size and shape[axis] > head_size and not shape[axis] % head_size:
                yield name, Slicing(HEAD, axis, head_size)

    def routers(self) -> list[Router]:
        """Return the router of each mixture-of-experts block. A router that is a child of another is left out."""
        routers = []
        for block in self._modules:
            children = self._children[id(block)]
            unshared = [child for child in children if "shared" not in child.fqn.name.rpartition(".")[2]]
            holder = next(
                (
                    child
                    for child in unshared
                    if re.search("expert", _class_and_name(child), re.I)
                    and not _ROUTER_NAME.search(_class_and_name(child))
                ),
                None,
            )
            if not (count := self._expert_count(block, holder)):
                continue
            for child in (
                child for child in unshared if child is not holder and _ROUTER_NAME.search(_class_and_name(child))
            ):
                if "Router" in _class_and_name(child) or any(count in shape for _, shape in self._matrices(child, 2)):
                    routers.append(
                        Router(child, count, _positive_int_attribute(_TOP_KS, child.module(), block.module()), holder)
                    )
        return [
            router
            for router in routers
            if not any(router.module in self._children[id(other.module)] for other in routers)
        ]

    def _expert_count(self, block: NamedModule, holder: NamedModule | None) -> int | None:
        """Return how many experts a block has, or None if it is not a mixture of experts."""
        block_and_children = (block, *self._children[id(block)])
        stack_sizes = [
            shape[0]
            for named in block_and_children
            for _, shape in self._matrices(named)
            if len(shape) == 3 and "Conv" not in _class_and_name(named)
        ]
        if holder is None and not (
            stack_sizes
            and (_EXPERT_NAME.search(_class_and_name(block)) or _positive_int_attribute(_EXPERT_COUNTS, block.module()))
        ):
            return None
        members = [] if holder is None else self._children[id(holder)]
        is_list = len(members) > 1 and all(re.search(r"\d$", named.fqn.name) for named in members)
        counts = (
            stack_sizes[:1]
            or [len(members)] * is_list
            or [_positive_int_attribute(_EXPERT_COUNTS, *(named.module() for named in block_and_children)) or 0]
        )
        return counts[0] if counts[0] > 1 else None
