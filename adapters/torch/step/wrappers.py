"""Looking through wrappers to the optimizers inside."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainprobe.adapters.torch import _compat

# Their wrappers add nothing to a step, and refuse hooks.
_TRANSPARENT = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
_DEEPEST = 5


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
