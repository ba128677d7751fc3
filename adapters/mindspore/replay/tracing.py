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
from trainprobe.replay.trace import Site, TensorSummary, Trace, unknown_site

_GRADIENTS = "gradients"  # one memory key for all gradients, since their sums are made where no hook sees them


def is_legacy_operator(args: Any) -> bool:
    """Return whether these are the arguments of a legacy operator: its primitive, its name and then its inputs."""
    return bool(args) and isinstance(args[0], ms.ops.Primitive)


def inputs_of(args: Any) -> list[Any]:
    """Return the flattened inputs of a dispatched operator, legacy or not."""
    return list(flattened(args[2] if is_legacy_operator(args) else args))


def _count_nonfinite(elements: Any) -> tuple[int, int]:
    return int(np.isnan(elements).sum()), int(np.isinf(elements).sum())


def summaries_of(values: Iterable[Any], memory: Hashable = None) -> list[TensorSummary]:
    """Summarise each float tensor in `values` for the NaN tracer. `memory` replaces the key of their own storage."""
    summaries = []
    for tensor in (value for value in flattened(values) if is_stored(value) and value.is_floating_point()):
        elements = tensor.asnumpy()
        least, most = float(elements.min()), float(elements.max())
        summaries.append(
            TensorSummary.of(memory or memory_of(tensor), least, most, partial(_count_nonfinite, elements))
        )
    return summaries


class _Forward(NamedTuple):
    """What is kept of a forward operation for tracing its backward node."""

    site: Site
    given: Sequence[TensorSummary] = ()  # its inputs: the gradient uses them too, and ReLU may hide their NaN
    tensors: Sequence[Any] = ()  # held, so that their memory is not used again


class TraceMode(_compat.DispatchMode):  # type: ignore[misc]
    """A dispatch mode that reports each PyNative operation's inputs and outputs to a `Trace`."""

    def __init__(self, trace: Trace | None, site: Callable[[str], Site] = calling_site) -> None:
        """Raise Unsupported if operations cannot be seen. `site` locates the operation that is running."""
        if obstacle := _compat.no_operations():
            raise Unsupported(obstacle)
        self._trace, self._site, self._nodes = trace, site, NodeNotes[_Forward]()

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        """Run one operation, and report its inputs and outputs to the trace."""
        if (trace := self._trace) is None or "Empty" in (name := func.name):
            return func(*args, **kwargs or {})
        inputs, is_replay = inputs_of(args), trace.tell is None
        self._nodes.used(inputs if is_replay else ())
        input_summaries = summaries_of(inputs[name.startswith(("InplaceCopy", "InplaceFill", "InplaceZero")) :])
        result, site = func(*args, **kwargs or {}), self._site(name)
        site = site._replace(phase=BACKWARD) if _compat.in_backward() else site
        outputs = summaries_of([result[0] if name == "BatchNorm" else result])
        has_nonfinite_input = not all(math.isfinite(summary.peak) for summary in input_summaries)
        for output in outputs if is_replay else ():
            self._nodes.made(
                output.memory, _Forward(site, input_summaries, inputs) if has_nonfinite_input else _Forward(site)
            )
        if (
            origin := trace.add_operation(lambda: site, lambda: input_summaries, outputs, inputs)
        ) is not None and trace.tell is not None:
            trace.tell(origin)
        return result

    def trace_backward(self, results: Sequence[Any]) -> None:
        """Hook the autograd nodes behind `results` for the trace, since not every backward operation is dispatched."""
        for node, note in () if self._trace is None else self._nodes.behind(results):
            forward = note or _Forward(unknown_site(""))
            site = forward.site._replace(operation=f"the gradient of {node.name()}", phase=BACKWARD)
            patches.NODE_HOOK.apply(node, self._hook_for(site, forward.given), False)

    def _hook_for(self, site: Site, saved: Sequence[TensorSummary]) -> Callable[..., None]:
        """Return a backward hook that reports a node's gradients to the trace. `saved` are its forward inputs."""

        def hook(input_gradients: Any, output_gradients: Any) -> None:
            assert self._trace is not None
            self._trace.add_operation(
                lambda: site,
                lambda: [*saved, *summaries_of(output_gradients, _GRADIENTS)],
                summaries_of(input_gradients, _GRADIENTS),
            )

        return hook


def gradient_origin(trace: Trace) -> Any:
    """Return the origin of the NaN or Inf that was last traced in a gradient, or None."""
    return trace.origin_of([TensorSummary(_GRADIENTS, math.nan)])
