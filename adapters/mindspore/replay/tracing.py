"""A dispatch mode that follows NaN and Inf through PyNative operations."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np

from trainprobe.adapters.common.lines import calling_site, flattened
from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.autograd.nodes import NodeNotes, is_stored, memory_of
from trainprobe.core.errors import Unsupported
from trainprobe.core.schema.details import BACKWARD
from trainprobe.replay.trace import Seen, Site, Trace, nowhere

_GRADIENTS = "gradients"  # stands for the memory of all, since their sums are made unseen


def is_older(args: Any) -> bool:
    """Return whether these are the arguments of an older operator: its primitive, its name and then its inputs."""
    return bool(args) and isinstance(args[0], ms.ops.Primitive)


def inputs_of(args: Any) -> list[Any]:
    return list(flattened(args[2] if is_older(args) else args))


def _count_nonfinite(elements: Any) -> tuple[int, int]:
    return int(np.isnan(elements).sum()), int(np.isinf(elements).sum())


def looked_at(values: Iterable[Any], memory: Hashable = None) -> list[Seen]:
    found = []
    for tensor in (one for one in flattened(values) if is_stored(one) and one.is_floating_point()):
        elements = tensor.asnumpy()
        least, most = float(elements.min()), float(elements.max())
        found.append(Seen.of(memory or memory_of(tensor), least, most, partial(_count_nonfinite, elements)))
    return found


class _Forward(NamedTuple):
    site: Site
    given: Sequence[Seen] = ()  # its gradient is made from them too, and ReLU may hide their NaN from the loss
    tensors: Sequence[Any] = ()  # held, so that their memory is not used again


class TraceMode(_compat.DispatchMode):  # type: ignore[misc]
    def __init__(self, trace: Trace | None, site: Callable[[str], Site] = calling_site) -> None:
        """`site` gives the place of an operation that runs now."""
        if obstacle := _compat.no_operations():
            raise Unsupported(obstacle)
        self._trace, self._site, self._nodes = trace, site, NodeNotes[_Forward]()

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        if (trace := self._trace) is None or "Empty" in (name := func.name):
            return func(*args, **kwargs or {})
        inputs, is_replay = inputs_of(args), trace.tell is None
        self._nodes.used(inputs if is_replay else ())
        given = looked_at(inputs[name.startswith(("InplaceCopy", "InplaceFill", "InplaceZero")) :])
        result, site = func(*args, **kwargs or {}), self._site(name)
        site = site._replace(phase=BACKWARD) if _compat.in_backward() else site
        outputs = looked_at([result[0] if name == "BatchNorm" else result])
        is_spoilt = not all(math.isfinite(seen.peak) for seen in given)
        for output in outputs if is_replay else ():
            self._nodes.made(output.memory, _Forward(site, given, inputs) if is_spoilt else _Forward(site))
        if (origin := trace.saw(lambda: site, lambda: given, outputs, inputs)) is not None and trace.tell is not None:
            trace.tell(origin)
        return result

    def trace_backward(self, results: Sequence[Any]) -> None:
        """Not every backward operation is dispatched, so the nodes are hooked."""
        for node, note in () if self._trace is None else self._nodes.behind(results):
            forward = note or _Forward(nowhere(""))
            site = forward.site._replace(operation=f"the gradient of {node.name()}", phase=BACKWARD)
            patches.NODE_HOOK.apply(node, self._hook_for(site, forward.given), False)

    def _hook_for(self, site: Site, saved: Sequence[Seen]) -> Callable[..., None]:
        def hook(made: Any, given: Any) -> None:
            assert self._trace is not None
            self._trace.saw(lambda: site, lambda: [*saved, *looked_at(given, _GRADIENTS)], looked_at(made, _GRADIENTS))

        return hook


def gradient_origin(trace: Trace) -> Any:
    return trace.origin_of([Seen(_GRADIENTS, math.nan)])
