"""For `trainprobe run`: finds the model that an optimizer trains, among all live objects."""

from collections.abc import Iterator
from typing import Any

from trainprobe.adapters.common import masters
from trainprobe.adapters.common.framework import Framework
from trainprobe.adapters.common.heap import all_objects


def live_objects(framework: Framework) -> list[Any]:
    """Every module and optimizer in the process."""
    everything = all_objects()
    kinds: dict[type, bool] = {}
    for candidate in everything:
        if type(candidate) not in kinds:  # not isinstance, which would wake proxies and lazy modules
            kinds[type(candidate)] = framework.is_module(candidate) or framework.is_optimizer(candidate)
    return [candidate for candidate in everything if kinds[type(candidate)]]


def outermost(framework: Framework, optimizer: Any, objects: list[Any]) -> Any:
    """The optimizer that wraps this one, if any does: it may go on to change the weights."""
    families = [(other, framework.members_of(other)) for other in objects if framework.is_optimizer(other)]
    around = [(len(members), other) for other, members in families if any(one is optimizer for one in members)]
    return max(around, key=lambda pair: pair[0], default=(0, optimizer))[1]


def with_siblings(framework: Framework, optimizer: Any, objects: list[Any]) -> Any:
    """One that steps inside the backward pass, for a single parameter, stands with the model's others of that kind."""
    if not framework.in_backward() or len(framework.held_by(optimizer)) != 1:
        return optimizer
    model = discover(framework, optimizer, objects)[0]
    ids = {id(tensor) for tensor, _ in _parameters(framework, model)} if framework.is_module(model) else set()
    siblings = [
        other
        for other in objects
        if framework.is_optimizer(other) and len(held := framework.held_by(other)) == 1 and id(held[0]) in ids
    ]
    return framework.as_one(siblings) or optimizer


def discover(framework: Framework, optimizer: Any, objects: list[Any]) -> tuple[Any, set[int]]:
    """The model as `attach` would take it, and the ids of the parameters that only other optimizers hold.

    The model is the outermost module around the optimizer's parameters. If that takes several, their class
    names go in front of the parameters' names.
    """
    ours = set(map(id, framework.held_by(optimizer)))
    others = {id(tensor) for other in objects if framework.is_optimizer(other) for tensor in framework.held_by(other)}
    modules = {id(module): module for module in objects if framework.is_module(module) and _is_built(framework, module)}
    inner = {id(child) for module in modules.values() for child in framework.contents(module)[1].values()}
    roots = [(module, _depths(framework, module, ours)) for key, module in modules.items() if key not in inner]
    chosen, unnamed = [], set(ours)
    while roots:
        # Of several modules around the same parameters, take the one that gives the shortest names.
        module, depths = max(roots, key=lambda root: (len(unnamed & root[1].keys()), -sum(root[1].values())))
        if unnamed.isdisjoint(depths):
            break
        chosen.append(module)
        unnamed -= depths.keys()
    if not chosen:
        return _with_masters(framework, optimizer, [module for module, _ in roots], others), others - ours
    if len(chosen) < 2:
        return chosen[0], others - ours
    order = {key: place for place, key in enumerate(map(id, framework.held_by(optimizer)))}
    chosen.sort(key=lambda module: min(order[key] for key in _depths(framework, module, ours)))
    names = [type(module).__name__ for module in chosen]
    keys = [name if names.count(name) == 1 else f"{name}{names[:i].count(name)}" for i, name in enumerate(names)]
    return dict(zip(keys, chosen, strict=True)), others - ours


def _with_masters(framework: Framework, optimizer: Any, roots: list[Any], held: set[int]) -> Any:
    """The module that the optimizer's tensors are master copies for, if there is one."""
    copies = [(tensor, 0) for tensor in framework.held_by(optimizer)]

    def matches(root: Any) -> int:
        weights = (tensor for tensor, _ in _parameters(framework, root) if id(tensor) not in held)
        return len(masters.match(framework, copies, list({id(tensor): tensor for tensor in weights}.values())))

    count, root = max(((matches(root), root) for root in roots), key=lambda pair: pair[0], default=(0, None))
    return root if count else None


def _is_built(framework: Framework, module: Any) -> bool:
    try:
        framework.contents(module)
    except AttributeError:  # its constructor has not run, or has raised
        return False
    return True


def _depths(framework: Framework, root: Any, wanted: set[int]) -> dict[int, int]:
    return {id(tensor): depth for tensor, depth in _parameters(framework, root) if id(tensor) in wanted}


def _parameters(framework: Framework, root: Any) -> Iterator[tuple[Any, int]]:
    """Each with how deep in `root` it lies, wrappers not counted."""
    level, seen = [(root, 0)], {id(root)}
    for module, depth in level:
        parameters, children = framework.contents(module)
        yield from ((tensor, depth) for tensor in parameters.values() if tensor is not None)
        hidden = framework.wrapped_child(module, not depth)
        for name, child in children.items():
            if id(child) not in seen and framework.is_module(child) and _is_built(framework, child):
                seen.add(id(child))
                level.append((child, depth + (name != hidden)))
