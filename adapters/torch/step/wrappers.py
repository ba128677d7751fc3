"""Looking through wrappers to the optimizers inside."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from trainprobe.adapters.torch import _compat

# Their wrappers add nothing to a step, and refuse hooks.
_TRANSPARENT = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
_DEEPEST = 5


class ParameterOptimizers:
    """Stands for optimizers that hold one parameter each. It keeps none alive, and lasts as long as the first."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.references = tuple(map(weakref.ref, optimizers))
        weakref.finalize(optimizers[0], id, self).atexit = False


def unwrapped(optimizer: Any) -> Any:
    while any(kind.__module__.startswith(_TRANSPARENT) for kind in type(optimizer).__mro__):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None:
            break
        optimizer = inner
    return optimizer


def has_hooks(optimizer: Any) -> bool:
    """False for a wrapper that is no `Optimizer`, and for one that skips `Optimizer.__init__`."""
    return _compat.step_pre_hooks(optimizer) is not None and hasattr(getattr(type(optimizer), "step", None), "hooked")


def attributes(holder: Any) -> dict[str, Any]:
    slots = (name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ()))
    return {name: getattr(holder, name, None) for name in slots if name[:2] != "__"} | getattr(holder, "__dict__", {})


def family(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """The wrappers, outermost first, and the optimizers within them that wrap no other."""
    wrappers: list[Any] = []
    inner: list[Any] = []
    seen: set[int] = set()

    def visit(node: Any, depth: int) -> bool:
        seen.add(id(node))
        position = len(wrappers)
        found = [visit(child, depth + 1) for child in _steppers(node) if id(child) not in seen and depth < _DEEPEST]
        if any(found):
            wrappers.insert(position, node)
        elif isinstance(node, torch.optim.Optimizer) or not depth:
            inner.append(node)
        else:
            return False
        return True

    visit(optimizer, 0)
    return wrappers, inner


def _steppers(holder: Any) -> Iterator[Any]:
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
    theirs = [group for optimizer in inner for group in own_groups(optimizer)]
    held = {id(tensor) for group in theirs for tensor in group["params"]}
    own = [
        group
        for group in own_groups(wrapper)
        if not (held and group["params"]) or any(p.requires_grad or id(p) in held for p in group["params"])
    ]
    known = {id(tensor) for group in own for tensor in group["params"]}
    return own + [group for group in theirs if not known.issuperset(map(id, group["params"]))]
