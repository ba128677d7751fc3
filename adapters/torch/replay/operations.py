"""A dispatch mode for a replay. It undoes what operations do to the program's own state."""

from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.adapters.common.lines import flattened
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.replay.tracing import memory_of, stored
from trainprobe.replay.errors import ReplayError
from trainprobe.replay.ranks import CollectiveGate


class ReplayMode(_compat.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, undo: ExitStack | None, gate: CollectiveGate | None) -> None:
        """There is no `undo` under FSDP, whose memory comes and goes, and no `gate` where this rank runs alone."""
        super().__init__()
        self._undo, self._gate = undo, gate
        self._fresh: set[Hashable] = set()  # the memory that the replay has made, and the tensors that it has saved
        self.was_needed = False  # whether it has met a collective, or has had something to undo
        self.has_met_a_collective = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            self._collective(func.overloadpacket.__name__)
            return func(*args, **kwargs)
        writes = self._save(func, args, kwargs)
        result = func(*args, **kwargs)
        if not writes and not func.is_view:
            self._fresh.update(map(memory_of, flattened([result])))
        return result

    def _collective(self, name: str) -> None:
        self.was_needed = self.has_met_a_collective = True
        if self._gate is None:
            raise ReplayError("its pass has a collective, for which this rank would wait in vain")
        if name not in _compat.BESIDE_COLLECTIVES:
            self._gate.before_collective()

    def _save(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Keep what the operation is about to change, and return whether it changes any tensor."""
        generator = kwargs.get("generator") or next((one for one in args if isinstance(one, torch.Generator)), None)
        if generator is not None and self._undo is not None:
            self.was_needed = True
            self._undo.callback(generator.set_state, generator.get_state())
        if not (schema := _compat.operator_schema(func)).is_mutable:
            return False
        given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
        changed = (one.name for one in schema.arguments if one.alias_info is not None and one.alias_info.is_write)
        written = [one for one in flattened(map(given.get, changed)) if isinstance(one, torch.Tensor)]
        for tensor in map(stored, written):
            if tensor is None or self._undo is None:
                continue
            part = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
            if memory_of(tensor) not in self._fresh and part not in self._fresh:
                self._fresh.add(part)
                self.was_needed = True
                self._undo.callback(tensor.data.copy_, tensor.detach().clone())
        return bool(written)
