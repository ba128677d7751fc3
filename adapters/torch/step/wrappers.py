"""Looking through wrappers to the optimizers inside."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from trainprobe.adapters.torch import _compat

# These packages' optimizer wrappers add nothing to a step, and refuse hooks.
_TRANSPARENT_PACKAGES = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
_MAX_DEPTH = 5


class ParameterOptimizers:
    """Stands for optimizers that hold one parameter each. It keeps none alive, and lasts as long as the first."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.references = tuple(map(weakref.ref, optimizers))
        weakref.finalize(optimizers[0], id, self).atexit = False


def unwrapped(optimizer: Any) -> Any:
    """Return the optimizer inside any wrappers from Accelerate or Lightning."""
    while any(kind.__module__.startswith(_TRANSPARENT_PACKAGES) for kind in type(optimizer).__mro__):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None:
            break
        optimizer = inner
    return optimizer


def has_hooks(optimizer: Any) -> bool:
    """Return whether the optimizer supports step hooks.

    A wrapper that is no `Optimizer` does not, nor does one that skips `Optimizer.__init__`.
    """
    return _compat.step_pre_hooks(optimizer) is not None and hasattr(getattr(type(optimizer), "step", None), "hooked")


def attributes(holder: Any) -> dict[str, Any]:
    """Return an object's instance attributes by name, from both its slots and its `__dict__`."""
    slots = (name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ()))
    return {name: getattr(holder, name, None) for name in slots if name[:2] != "__"} | getattr(holder, "__dict__", {})


def wrappers_and_inner(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """Return the wrappers in `optimizer`, outermost first, and the optimizers within them that wrap no other."""
    wrappers: list[Any] = []
    inner: list[Any] = []
    seen: set[int] = set()

    def visit(node: Any, depth: int) -> bool:
        """Add `node` to the wrappers or the inner optimizers, after its members, and return whether it is either."""
        seen.add(id(node))
        position = len(wrappers)
        wraps_optimizer = [
            visit(child, depth + 1)
            for child in _members_with_step(node)
            if id(child) not in seen and depth < _MAX_DEPTH
        ]
        if any(wraps_optimizer):
            wrappers.insert(position, node)
        elif isinstance(node, torch.optim.Optimizer) or not depth:
            inner.append(node)
        else:
            return False
        return True

    visit(optimizer, 0)
    return wrappers, inner


def _members_with_step(holder: Any) -> Iterator[Any]:
    """Yield the objects in the holder's attributes that have a `step` method, other than learning-rate schedulers."""
    if isinstance(holder, ParameterOptimizers):
        yield from (optimizer for reference in holder.references if (optimizer := reference()) is not None)
    for value in attributes(holder).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for item in list(items):
            if callable(getattr(type(item), "step", None)) and not isinstance(
                item, torch.optim.lr_scheduler.LRScheduler
            ):
                yield item


def own_groups(optimizer: Any) -> list[Mapping[str, Any]]:
    """Return an optimizer's own parameter groups. A hand-written one with only a list of tensors gets one group."""
    groups = getattr(optimizer, "param_groups", None)
    if isinstance(groups, (list, tuple)):
        return [group for group in groups if isinstance(group, (dict, Mapping)) and "params" in group]
    for name in ("params", "parameters"):  # a hand-written optimizer
        tensors = getattr(optimizer, name, None)
        if isinstance(tensors, list | tuple) and all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            return [{"params": tensors, "lr": getattr(optimizer, "lr", None)}]
    return []


def groups_within(wrapper: Any, inner: Sequence[Any]) -> list[Mapping[str, Any]]:
    """Return a wrapper's groups, and then the others of the optimizers inside it.

    A wrapper that does no work may have a group with a dummy tensor, only to pass for an `Optimizer`.
    """
    inner_groups = [group for optimizer in inner for group in own_groups(optimizer)]
    inner_ids = {id(tensor) for group in inner_groups for tensor in group["params"]}
    wrapper_groups = [
        group
        for group in own_groups(wrapper)
        if not (inner_ids and group["params"]) or any(p.requires_grad or id(p) in inner_ids for p in group["params"])
    ]
    wrapper_ids = {id(tensor) for group in wrapper_groups for tensor in group["params"]}
    return wrapper_groups + [group for group in inner_groups if not wrapper_ids.issuperset(map(id, group["params"]))]
