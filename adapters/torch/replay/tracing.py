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
from trainprobe.replay.trace import Origin, Site, TensorSummary, Trace, unknown_site

_MOST_SITES = 1 << 20


def plain_tensor(value: Any) -> torch.Tensor | None:
    """Return the plain dense tensor that holds this rank's elements of `value`, or None if there is none."""
    if not isinstance(value, torch.Tensor) or is_wrapper(tensor := local_part(value)):
        return None
    tensor = _compat.sparse_values(tensor) if tensor.is_sparse else tensor
    return tensor if tensor.layout == torch.strided and is_in_memory(tensor) else None


def memory_of(value: Any) -> Hashable:
    """Return a key for the storage behind a tensor, which its views share, or None if it has no plain storage."""
    return None if (tensor := plain_tensor(value)) is None else _compat.storage_id(tensor)


def summaries_of(values: Iterable[Any]) -> list[TensorSummary]:
    """Summarise each floating-point or complex tensor in `values` for the NaN tracer."""
    summaries = []
    for tensor in map(plain_tensor, flattened(values)):
        if tensor is not None and tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
            real = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
            real = real.float() if real.itemsize == 1 else real
            least, most = map(float, torch.aminmax(real))
            summaries.append(TensorSummary.of(_compat.storage_id(tensor), least, most, partial(_count_nonfinite, real)))
    return summaries


def _count_nonfinite(tensor: torch.Tensor) -> tuple[int, int]:
    return int(tensor.isnan().sum()), int(tensor.isinf().sum())


class TraceMode(_compat.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that reports each operation's inputs and outputs to a `Trace`."""

    def __init__(self, trace: Trace, site: Callable[[str], Site] = calling_site) -> None:
        """Raise Unsupported if operations cannot be seen. `site` locates the operation that is running."""
        if obstacle := _compat.no_operations():
            raise Unsupported(obstacle)
        super().__init__()
        self._trace, self._site = trace, site
        self._sites: dict[int, Site] = {}  # forward sites, by the sequence number of their autograd node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, and report its inputs and outputs to the trace."""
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
        before = summaries_of(inputs) if is_mutable else None
        result = func(*args, **kwargs)
        shown = result[0] if name.startswith(_compat.OPERATORS_WITH_WORKSPACE) and isinstance(result, tuple) else result
        outputs = summaries_of([args[0] if result is None and is_mutable else shown])
        origin = self._trace.add_operation(
            lambda: self._site_of(name),
            lambda: summaries_of(inputs) if before is None else before,
            outputs,
            [*flattened(inputs)],
        )
        if origin is not None and origin.order == self._trace.count and self._trace.tell is not None:
            self._report_origin(origin, self._trace.tell)
        return result

    def _report_origin(self, origin: Origin, tell: Callable[[Origin], None]) -> None:
        """Pass an origin to `tell`: at once, or in a backward node only if it reaches the node's result.

        A backward formula may divide by 0 and then mask what that gave.
        """
        node, pending = _compat.running_node(), [origin]

        def node_ended(gradients: Any, _: Any) -> None:
            """Report the origin once, if the backward node's gradients have inherited its NaN or Inf."""
            with _compat.without_dispatch_modes():
                if pending and pending.pop() is self._trace.origin_of(summaries_of(gradients)):
                    tell(origin)

        if origin.site.phase != BACKWARD or node.name().endswith("AccumulateGrad"):
            tell(origin)
        else:
            patches.NODE_HOOK.apply(node, node_ended, False)

    def _site_of(self, name: str) -> Site:
        """Return the site of the running operation.

        One in a backward node gets the module and lines of the forward one.
        """
        if (node := _compat.running_node()) is None:
            return self._site(f"aten.{name}")
        if torch.is_grad_enabled():  # a checkpoint may be running its part again
            site = self._site(f"aten.{name}")
            if site.module is not None or node.name().startswith("CheckpointFunction"):
                return site
        forward = self._sites.get(_compat.sequence_number(node), unknown_site(""))
        return forward._replace(operation=f"{node.name()} (aten.{name})", phase=BACKWARD)

    def _note_sent(self, name: str, args: Any) -> None:
        """Remember the origin of the first NaN or Inf of this rank's making that a collective sends to other ranks."""
        sent = _compat.COLLECTIVES.get(name, (None, None, None))[1]
        if self._trace.sent is None and sent is not None:
            origin = self._trace.origin_of(summaries_of([args[sent]]))
            self._trace.sent = None if origin is None or origin.is_foreign or origin.is_mask else origin
