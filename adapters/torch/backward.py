"""Counting backward passes, and telling whether the next step's work has begun.

A Python hook on every parameter would cost as much as the rest of the probe, so a few carry one. These
hooks run after a gradient is accumulated, outside any compiled graph, and are neither pickled nor copied.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

_WATCHED = 8


def _nodes_made() -> int:
    """Grows by one for each operation that autograd records in this thread."""
    return int(torch._C._autograd._get_sequence_nr())


class _Nodes(threading.local):
    at_mark = 0
    per_pass = 0.0


class BackwardWatch:
    def __init__(self, on_pass: Callable[[], None]) -> None:
        self._on_pass = on_pass
        self._hooks: list[tuple[torch.Tensor, Any]] = []
        self._counts: list[int] = []
        self.passes = 0  # since the last step
        self._passes_at_mark = 0
        self._nodes = _Nodes()
        self._nodes.at_mark = _nodes_made()

    def watch(self, parameters: Sequence[Any]) -> None:
        self.close()
        able = [p for p in parameters if p.requires_grad and p.is_leaf and not torch.nn.parameter.is_lazy(p)]
        count = min(len(able), _WATCHED)
        chosen = [able[index * (len(able) - 1) // max(count - 1, 1)] for index in range(count)]
        self._counts = [self.passes] * count
        for index, tensor in enumerate(chosen):
            self._hooks.append(
                (tensor, tensor.register_post_accumulate_grad_hook(functools.partial(self._count, index)))
            )

    def close(self) -> None:
        for tensor, handle in self._hooks:
            handle.remove()
            if not tensor._post_accumulate_grad_hooks:
                tensor._post_accumulate_grad_hooks = None  # type: ignore[assignment]
        self._hooks = []

    def _count(self, index: int, _: torch.Tensor) -> None:
        self._counts[index] += 1
        if self._counts[index] > self.passes:
            self.passes = self._counts[index]
            self._on_pass()

    def reset(self) -> None:
        self._counts, self.passes, self._passes_at_mark = [0] * len(self._counts), 0, 0

    def mark(self) -> None:
        nodes = _nodes_made()
        if nodes > self._nodes.at_mark:
            self._nodes.per_pass = (nodes - self._nodes.at_mark) / max(self.passes - self._passes_at_mark, 1)
        self._nodes.at_mark, self._passes_at_mark = nodes, self.passes

    def busy(self) -> bool | None:
        """A forward pass shows in the operations recorded; the few of `loss.mean()` after a step do not count."""
        if self.passes > self._passes_at_mark:
            return True
        made = _nodes_made() - self._nodes.at_mark
        if not self._nodes.per_pass:
            return True if made > 0 else None
        return made >= 0.75 * self._nodes.per_pass
