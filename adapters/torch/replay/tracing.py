"""A dispatch mode that follows NaN and Inf through PyTorch's operations."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch

from trainprobe.adapters.common.lines import calling_site, flattened
from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.autograd.operations import read_by
from trainprobe.adapters.torch.device.tensors import is_in_memory, is_wrapper, local_part
from trainprobe.core.errors import Unsupported
from trainprobe.core.schema.details import BACKWARD
from trainprobe.replay.trace import Origin, Seen, Site, Trace, nowhere

_MOST_SITES = 1 << 20


def stored(value: Any) -> torch.Tensor | None:
    """Return the plain tensor that holds this rank's values of it, if there is one."""
    if not isinstance(value, torch.Tensor) or is_wrapper(tensor := local_part(value)):
        return None
    tensor = _compat.sparse_values(tensor) if tensor.is_sparse else tensor
    return tensor if tensor.layout == torch.strided and is_in_memory(tensor) else None


def memory_of(value: Any) -> Hashable:
    return None if (tensor := stored(value)) is None else _compat.storage_id(tensor)


def looked_at(values: Iterable[Any]) -> list[Seen]:
    found = []
    for tensor in map(stored, flattened(values)):
        if tensor is not None and tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
            real = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
            real = real.float() if real.itemsize == 1 else real
            least, most = map(float, torch.aminmax(real))
            found.append(Seen.of(_compat.storage_id(tensor), least, most, partial(_count_nonfinite, real)))
    return found


def _count_nonfinite(tensor: torch.Tensor) -> tuple[int, int]:
    return int(tensor.isnan().sum()), int(tensor.isinf().sum())


class TraceMode(_compat.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, trace: Trace, site: Callable[[str], Site] = calling_site) -> None:
        """`site` gives the place of an operation that runs now."""
        if obstacle := _compat.no_operations():
            raise Unsupported(obstacle)
        super().__init__()
        self._trace, self._site = trace, site
        self._sites: dict[int, Site] = {}  # by the sequence number of the node that each made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if "c10d" in func.namespace:  # its result may be unfinished
            self._note_sent(name, args)
            return func(*args, **kwargs)
        if (number := _compat.next_sequence_number() - 1) not in self._sites:
            self._sites[number] = self._site_of(name)
            self._sites.pop(number - _MOST_SITES, None)
        if func.is_view or name.startswith(_compat.UNINITIALISED_OPERATORS):
            return func(*args, **kwargs)
        inputs, is_mutable = read_by(name, args, kwargs), _compat.operator_schema(func).is_mutable
        before = looked_at(inputs) if is_mutable else None
        result = func(*args, **kwargs)
        shown = result[0] if name.startswith(_compat.OPERATORS_WITH_WORKSPACE) and isinstance(result, tuple) else result
        outputs = looked_at([args[0] if result is None and is_mutable else shown])
        origin = self._trace.saw(
            lambda: self._site_of(name),
            lambda: looked_at(inputs) if before is None else before,
            outputs,
            [*flattened(inputs)],
        )
        if origin is not None and origin.order == self._trace.count and self._trace.tell is not None:
            self._tell(origin, self._trace.tell)
        return result

    def _tell(self, origin: Origin, tell: Callable[[Origin], None]) -> None:
        """A backward formula may divide by 0 and then mask what that gave, so only its node's result counts."""
        node, pending = _compat.running_node(), [origin]

        def node_ended(gradients: Any, _: Any) -> None:
            with _compat.without_dispatch_modes():
                if pending and pending.pop() is self._trace.origin_of(looked_at(gradients)):
                    tell(origin)

        if origin.site.phase != BACKWARD or node.name().endswith("AccumulateGrad"):
            tell(origin)
        else:
            patches.NODE_HOOK.apply(node, node_ended, False)

    def _site_of(self, name: str) -> Site:
        if (node := _compat.running_node()) is None:
            return self._site(f"aten.{name}")
        if torch.is_grad_enabled():  # a checkpoint may be running its part again
            site = self._site(f"aten.{name}")
            if site.module is not None or node.name().startswith("CheckpointFunction"):
                return site
        forward = self._sites.get(_compat.sequence_number(node), nowhere(""))
        return forward._replace(operation=f"{node.name()} (aten.{name})", phase=BACKWARD)

    def _note_sent(self, name: str, args: Any) -> None:
        sent = _compat.COLLECTIVES.get(name, (None, None, None))[1]
        if self._trace.sent is None and sent is not None:
            origin = self._trace.origin_of(looked_at([args[sent]]))
            self._trace.sent = None if origin is None or origin.is_foreign or origin.is_mask else origin
