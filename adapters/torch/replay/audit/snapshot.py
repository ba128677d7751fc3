"""Snapshots of all that some objects hold in their attributes, so that the objects can be rolled back."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from trainprobe.adapters.torch import _compat

_DEEPEST = 6
_ABSENT = object()
Slot = tuple[int, Any]  # a container's id with a key, or with None for a whole list or tensor


def _is_same(first: Any, second: Any) -> bool:
    """Return whether two values are the same object, or equal tensors, numbers or strings."""
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.shape == second.shape and first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
    return first is second or (isinstance(first, int | float | str) and first == second)


class Snapshot:
    """A copy of the dicts, lists and tensors that the named objects hold, nested up to `_DEEPEST` levels."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._held: dict[int, tuple[Any, Any]] = {}  # each container or tensor, with its contents
        self.names: dict[int, str] = {}
        for name, owner in objects.items():
            self._copy_contents(vars(owner), name, 0)

    def _copy_contents(self, value: Any, name: str, depth: int) -> None:
        """Keep a copy of a tensor or container, and then of everything nested in it."""
        if id(value) in self._held or depth > _DEEPEST:
            return
        items: Any = ()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            self._held[id(value)] = value, value.detach().to("cpu", copy=True)
        elif isinstance(value, dict):
            self._held[id(value)], items = (value, dict(value)), value.items()
        elif isinstance(value, list | deque):
            self._held[id(value)], items = (value, list(value)), enumerate(value)
        elif isinstance(value, tuple):
            items = enumerate(value)
        self.names[id(value)] = name
        for key, item in items:
            is_named = isinstance(key, str) and key not in _compat.TENSOR_TABLES
            self._copy_contents(item, f"{name}.{key}" if is_named else name, depth + 1)

    def changes(self) -> Iterator[Slot]:
        """Yield each slot in which the objects differ from the snapshot."""
        for key, (holder, contents) in self._held.items():
            if isinstance(holder, dict):
                keys = {**holder, **contents}
                yield from ((key, k) for k in keys if not _is_same(holder.get(k, _ABSENT), contents.get(k, _ABSENT)))
            elif isinstance(holder, torch.Tensor):
                yield from [(key, None)] * (not _is_same(holder.detach(), contents))
            elif len(holder) != len(contents) or not all(map(_is_same, holder, contents)):
                yield key, None

    def name_of(self, slot: Slot) -> str:
        """Return the dotted attribute path of a slot."""
        is_named = isinstance(slot[1], str)
        return f"{self.names[slot[0]]}.{slot[1]}" if is_named else self.names[slot[0]]

    def restore(self, only: Collection[Slot] | None = None) -> None:
        """Put the snapshot's contents back into the objects, everywhere or `only` in the given slots."""
        for key, (holder, contents) in self._held.items():
            if isinstance(holder, dict):
                for k in (k for k in {**holder, **contents} if only is None or (key, k) in only):
                    if k in contents:
                        holder[k] = contents[k]
                    else:
                        del holder[k]
            elif only is not None and (key, None) not in only:
                continue
            elif not isinstance(holder, torch.Tensor):
                holder.clear()
                holder.extend(contents)
            elif holder.shape == contents.shape and not _is_same(holder.detach(), contents):
                holder.data.copy_(contents)
