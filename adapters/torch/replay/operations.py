"""A dispatch mode for a replay. It undoes what operations do to the program's own state."""

from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.adapters.common.lines import flattened
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.replay.tracing import memory_of, plain_tensor
from trainprobe.replay.errors import ReplayError
from trainprobe.replay.ranks import CollectiveGate


class ReplayMode(_compat.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that undoes a replay's in-place changes to the program's tensors, and gates its collectives."""

    def __init__(self, undo: ExitStack | None, gate: CollectiveGate | None) -> None:
        """Take no `undo` under FSDP, whose memory comes and goes, and no `gate` if this rank runs alone."""
        super().__init__()
        self._undo, self._gate = undo, gate
        self._fresh: set[Hashable] = set()  # the memory that the replay has made, and the tensors that it has saved
        self.was_needed = False  # whether it has met a collective, or has had something to undo
        self.has_met_a_collective = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, after waiting for the other ranks if it is a collective, or saving what it will change."""
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            self._before_collective(func.overloadpacket.__name__)
            return func(*args, **kwargs)
        writes = self._save_mutated(func, args, kwargs)
        result = func(*args, **kwargs)
        if not writes and not func.is_view:
            self._fresh.update(map(memory_of, flattened([result])))
        return result

    def _before_collective(self, name: str) -> None:
        """Wait for the other ranks before a collective. Raise ReplayError if they do not take part."""
        self.was_needed = self.has_met_a_collective = True
        if self._gate is None:
            raise ReplayError("its pass has a collective, for which this rank would wait in vain")
        if name not in _compat.BESIDE_COLLECTIVES:
            self._gate.before_collective()

    def _save_mutated(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Save on `undo` the tensors and generator that an operation changes, and return whether it writes tensors."""
        generator = kwargs.get("generator") or next(
            (value for value in args if isinstance(value, torch.Generator)), None
        )
        if generator is not None and self._undo is not None:
            self.was_needed = True
            self._undo.callback(generator.set_state, generator.get_state())
        if not (schema := _compat.operator_schema(func)).is_mutable:
            return False
        arguments_by_name = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        changed = (
            argument.name
            for argument in schema.arguments
            if argument.alias_info is not None and argument.alias_info.is_write
        )
        written = [value for value in flattened(map(arguments_by_name.get, changed)) if isinstance(value, torch.Tensor)]
        for tensor in map(plain_tensor, written):
            if tensor is None or self._undo is None:
                continue
            part = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
            if memory_of(tensor) not in self._fresh and part not in self._fresh:
                self._fresh.add(part)
                self.was_needed = True
                self._undo.callback(tensor.data.copy_, tensor.detach().clone())
        return bool(written)
