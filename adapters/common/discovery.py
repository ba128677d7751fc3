"""Finds the model that an optimizer trains among all live objects, for `trainprobe run`."""

from collections.abc import Iterator
from typing import Any

from trainprobe.adapters.common import masters
from trainprobe.adapters.common.framework import Framework
from trainprobe.adapters.common.heap import all_objects


def live_objects(framework: Framework) -> list[Any]:
    """Return every module and optimizer in the process."""
    everything = all_objects()
    is_wanted_type: dict[type, bool] = {}
    for candidate in everything:
        if type(candidate) not in is_wanted_type:  # `isinstance` would trigger proxies and lazy imports
            is_wanted_type[type(candidate)] = framework.is_module(candidate) or framework.is_optimizer(candidate)
    return [candidate for candidate in everything if is_wanted_type[type(candidate)]]


def outermost(framework: Framework, optimizer: Any, objects: list[Any]) -> Any:
    """Return the outermost optimizer that wraps `optimizer`, or else `optimizer` itself.

    A wrapper matters because it may go on to change the weights after the inner optimizer's step.
    """
    families = [(other, framework.members_of(other)) for other in objects if framework.is_optimizer(other)]
    wrappers = [(len(members), other) for other, members in families if any(member is optimizer for member in members)]
    return max(wrappers, key=lambda pair: pair[0], default=(0, optimizer))[1]


def with_sibling_optimizers(framework: Framework, optimizer: Any, objects: list[Any]) -> Any:
    """Combine an optimizer that steps one parameter inside the backward pass with the model's other such optimizers.

    Return any other optimizer unchanged.
    """
    if not framework.in_backward() or len(framework.held_by(optimizer)) != 1:
        return optimizer
    model = discover(framework, optimizer, objects)[0]
    parameter_ids = (
        {id(tensor) for tensor, _ in _parameters_with_depth(framework, model)} if framework.is_module(model) else set()
    )
    siblings = [
        other
        for other in objects
        if framework.is_optimizer(other) and len(held := framework.held_by(other)) == 1 and id(held[0]) in parameter_ids
    ]
    return framework.combine_optimizers(siblings) or optimizer


def discover(framework: Framework, optimizer: Any, objects: list[Any]) -> tuple[Any, set[int]]:
    """Return the model that `optimizer` trains, and the ids of the parameters that only other optimizers hold.

    The model is the outermost module around the optimizer's parameters, in a form that `attach` takes. If several
    modules are needed, their class names go in front of the parameters' names.
    """
    held_ids = set(map(id, framework.held_by(optimizer)))
    all_held_ids = {
        id(tensor) for other in objects if framework.is_optimizer(other) for tensor in framework.held_by(other)
    }
    modules = {
        id(module): module for module in objects if framework.is_module(module) and _is_initialised(framework, module)
    }
    child_ids = {id(child) for module in modules.values() for child in framework.contents(module)[1].values()}
    roots = [
        (module, _parameter_depths(framework, module, held_ids))
        for key, module in modules.items()
        if key not in child_ids
    ]
    chosen, unnamed = [], set(held_ids)
    while roots:
        # Of several modules around the same parameters, take the one that gives the shortest names.
        module, depths = max(roots, key=lambda root: (len(unnamed & root[1].keys()), -sum(root[1].values())))
        if unnamed.isdisjoint(depths):
            break
        chosen.append(module)
        unnamed -= depths.keys()
    if not chosen:
        return _model_of_master_copies(
            framework, optimizer, [module for module, _ in roots], all_held_ids
        ), all_held_ids - held_ids
    if len(chosen) < 2:
        return chosen[0], all_held_ids - held_ids
    order = {key: place for place, key in enumerate(map(id, framework.held_by(optimizer)))}
    chosen.sort(key=lambda module: min(order[key] for key in _parameter_depths(framework, module, held_ids)))
    names = [type(module).__name__ for module in chosen]
    keys = [name if names.count(name) == 1 else f"{name}{names[:i].count(name)}" for i, name in enumerate(names)]
    return dict(zip(keys, chosen, strict=True)), all_held_ids - held_ids


def _model_of_master_copies(framework: Framework, optimizer: Any, roots: list[Any], held_ids: set[int]) -> Any:
    """Return the module in `roots` whose weights the optimizer holds master copies of, or None."""
    copies = [(tensor, 0) for tensor in framework.held_by(optimizer)]

    def count_matches(root: Any) -> int:
        """Count the optimizer's tensors that are master copies of weights in `root`."""
        weights = (tensor for tensor, _ in _parameters_with_depth(framework, root) if id(tensor) not in held_ids)
        return len(masters.match(framework, copies, list({id(tensor): tensor for tensor in weights}.values())))

    count, root = max(((count_matches(root), root) for root in roots), key=lambda pair: pair[0], default=(0, None))
    return root if count else None


def _is_initialised(framework: Framework, module: Any) -> bool:
    """Return whether the module's constructor has set up its dicts of parameters and children."""
    try:
        framework.contents(module)
    except AttributeError:  # its constructor has not run, or has raised
        return False
    return True


def _parameter_depths(framework: Framework, root: Any, wanted_ids: set[int]) -> dict[int, int]:
    """Map the id of each wanted parameter in `root` to how deeply it is nested."""
    return {id(tensor): depth for tensor, depth in _parameters_with_depth(framework, root) if id(tensor) in wanted_ids}


def _parameters_with_depth(framework: Framework, root: Any) -> Iterator[tuple[Any, int]]:
    """Yield each parameter in `root` with how deeply it is nested, not counting wrappers."""
    queue, seen = [(root, 0)], {id(root)}
    for module, depth in queue:
        parameters, children = framework.contents(module)
        yield from ((tensor, depth) for tensor in parameters.values() if tensor is not None)
        wrapped_name = framework.wrapped_child(module, not depth)
        for name, child in children.items():
            if id(child) not in seen and framework.is_module(child) and _is_initialised(framework, child):
                seen.add(id(child))
                queue.append((child, depth + (name != wrapped_name)))
