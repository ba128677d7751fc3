"""Carries a note from each forward operation to its node in the autograd graph."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import mindspore as ms

from trainprobe.adapters.mindspore import _compat
from trainprobe.adapters.mindspore.device.tensors import is_in_memory

T = TypeVar("T")


def is_stored(value: Any) -> bool:
    """Return whether `value` is an initialised tensor with at least one element."""
    return isinstance(value, ms.Tensor) and not value.has_init and value.size > 0


def memory_of(tensor: Any) -> Hashable:
    """Return a key for the tensor's storage, after waiting for its values. Return None if it has no values."""
    if not is_stored(tensor):
        return None
    tensor.asnumpy()  # waits for the operation that makes it, which may still be queued
    return _compat.untyped_storage(tensor).data_ptr() if is_in_memory(tensor) else id(tensor)


class NodeNotes(Generic[T]):
    """Notes on forward operations, which can later be looked up by autograd node.

    A result has no node yet while its operation is dispatched. So a note is filed under the result's memory, and linked
    to the node when the result is used.
    """

    def __init__(self) -> None:
        self._by_memory: dict[Hashable, T] = {}
        self._by_node: dict[int, T] = {}

    def made(self, memory: Hashable, note: T) -> None:
        """File `note` under the memory of a tensor that an operation has just produced."""
        self._by_memory[memory] = note

    def used(self, tensors: Iterable[Any]) -> None:
        """Link the note filed under each tensor's memory to the tensor's autograd node."""
        for tensor in filter(is_stored, tensors):
            if (node := _compat.grad_node(tensor)) is not None and (note := self._by_memory.get(memory_of(tensor))):
                self._by_node.setdefault(_compat.node_id(node), note)

    def behind(self, results: Sequence[Any]) -> Iterator[tuple[Any, T | None]]:
        """Yield each autograd node that `results` were computed from, with its note or None."""
        self.used(results)
        nodes = [node for parent in results if (node := _compat.grad_node(parent)) is not None]
        seen_ids = set(map(_compat.node_id, nodes))
        for node in nodes:
            yield node, self._by_node.get(_compat.node_id(node))
            for input_node in (
                parent for parent, _ in node.next_functions if parent is not None and not parent.is_leaf()
            ):
                if _compat.node_id(input_node) not in seen_ids:
                    seen_ids.add(_compat.node_id(input_node))
                    nodes.append(input_node)
