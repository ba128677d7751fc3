"""A dispatch mode for a replay. It undoes what operations do to the program's own state, and can trace them."""

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from trainprobe.adapters.common.origins import flattened
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.autograd.operations import read_by
from trainprobe.adapters.torch.device.tensors import is_in_memory, is_wrapper, local_part
from trainprobe.core.replay.ranks import CollectiveGate
from trainprobe.core.replay.state import ReplayError
from trainprobe.core.replay.trace import BACKWARD, Seen, Site, Trace, nowhere


def _stored(value: Any) -> torch.Tensor | None:
    if not isinstance(value, torch.Tensor) or is_wrapper(tensor := local_part(value)):
        return None
    tensor = _compat.sparse_values(tensor) if tensor.is_sparse else tensor
    return tensor if tensor.layout == torch.strided and is_in_memory(tensor) else None


def memory_of(value: Any) -> Hashable:
    return None if (tensor := _stored(value)) is None else _compat.storage_id(tensor)


def looked_at(values: Iterable[Any]) -> list[Seen]:
    found = []
    for tensor in map(_stored, flattened(values)):
        if tensor is not None and tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
            real = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
            least, most = map(float, torch.aminmax(real.float() if real.itemsize == 1 else real))
            found.append(Seen.of(_compat.storage_id(tensor), least, most))
    return found


class ReplayMode(_compat.TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self,
        undo: ExitStack | None,
        gate: CollectiveGate | None,
        trace: Trace | None = None,
        site: Callable[[str], Site] = nowhere,
    ) -> None:
        """There is no `undo` under FSDP, whose memory comes and goes, and no `gate` where this rank runs alone.

        `site` gives that of an operation that runs now.
        """
        super().__init__()
        self._undo, self._gate, self._trace, self._site = undo, gate, trace, site
        self._fresh: set[Hashable] = set()  # the memory that the replay has made, and the tensors that it has saved
        self._sites: dict[int, Site] = {}  # by the sequence number of the node that each made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, trace = kwargs or {}, func.overloadpacket.__name__, self._trace
        if "c10d" in func.namespace:
            self._collective(name, args)
            return func(*args, **kwargs)
        written = self._save(func, args, kwargs)
        if trace is not None and (number := _compat.next_sequence_number() - 1) not in self._sites:
            self._sites[number] = self._site_of(name)
        inputs = read_by(name, args, kwargs)
        is_traced = trace is not None and not func.is_view and not name.startswith(_compat.UNINITIALISED_OPERATORS)
        before = looked_at(inputs) if is_traced and written else None
        result = func(*args, **kwargs)
        if not written and not func.is_view:
            self._fresh.update(map(memory_of, flattened([result])))
        if trace is not None and is_traced:
            shown = (
                result[0] if name.startswith(_compat.OPERATORS_WITH_WORKSPACE) and isinstance(result, tuple) else result
            )
            literal = any(isinstance(value, float) and not math.isfinite(value) for value in flattened(inputs))
            outputs = looked_at(written if result is None else [shown])
            trace.saw(
                lambda: self._site_of(name), lambda: looked_at(inputs) if before is None else before, outputs, literal
            )
        return result

    def _site_of(self, name: str) -> Site:
        node = _compat.running_node()
        if node is None or (torch.is_grad_enabled() and (site := self._site(f"aten.{name}")).module is not None):
            return self._site(f"aten.{name}") if node is None else site  # else a checkpoint runs its part again
        forward = self._sites.get(_compat.sequence_number(node), nowhere(""))
        return forward._replace(operation=f"{node.name()} (aten.{name})", phase=BACKWARD)

    def _collective(self, name: str, args: Any) -> None:
        if self._gate is None:
            raise ReplayError("its pass has a collective, for which this rank would wait in vain")
        if name not in _compat.BESIDE_COLLECTIVES:
            self._gate.before_collective()
        sent = _compat.COLLECTIVES.get(name, (None, None, None))[1]
        if self._trace is not None and self._trace.sent is None and sent is not None:
            origin = self._trace.origin_of(looked_at([args[sent]]))
            self._trace.sent = None if origin is None or origin.is_foreign or origin.is_mask else origin

    def _save(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """Returns the tensors that the operation changes."""
        generator = kwargs.get("generator") or next((one for one in args if isinstance(one, torch.Generator)), None)
        if generator is not None and self._undo is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        if not (schema := _compat.operator_schema(func)).is_mutable:
            return []
        given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
        changed = (one.name for one in schema.arguments if one.alias_info is not None and one.alias_info.is_write)
        written = [one for one in flattened(map(given.get, changed)) if isinstance(one, torch.Tensor)]
        for tensor in map(_stored, written):
            if tensor is None or self._undo is None:
                continue
            part = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
            if memory_of(tensor) not in self._fresh and part not in self._fresh:
                self._fresh.add(part)
                self._undo.callback(tensor.data.copy_, tensor.detach().clone())
        return written
