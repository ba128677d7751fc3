"""The monitor `slices`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.architecture import Architecture, Slicing
from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import now
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.monitors.step import Step
from trainprobe.core.parameters import QualifiedName, TensorGroup
from trainprobe.core.schema.details import SliceRow
from trainprobe.core.shards import Shard
from trainprobe.core.source import Source


def architectures(source: Source) -> Iterator[tuple[int, Architecture]]:
    """Yield each pipeline chunk's stage and architecture. Chunks are kept apart, since their names may repeat."""
    params, modules = source.optimizer.recorded_parameters(), source.model.modules()
    layouts = [source.reader.layout(parameter) for parameter in params.parameters]
    for stage in sorted({module.fqn.vpp_stage for module in modules}):
        pairs = ((fqn, layout) for fqn, layout in zip(params.fqns, layouts, strict=False) if fqn.vpp_stage == stage)
        shapes = {fqn.name: tuple(layout.get("full_shape") or layout["shape"] or ()) for fqn, layout in pairs}
        yield stage, Architecture([module for module in modules if module.fqn.vpp_stage == stage], shapes)


class SlicesMonitor(Monitor):
    """Fills the table `slices`: each expert's and each attention head's part of a fused weight, and of its gradient."""

    kind, order, table = "slices", 55, "slices"

    def on_gradients(self, step: Step) -> None:
        self._measure(step, schema.GRAD, step.gradient_group())

    def after_step(self, step: Step) -> None:
        self._measure(step, schema.PARAM_POST, step.weights())

    def _slicings(self, step: Step) -> dict[int, Slicing]:
        """Return how each fused parameter divides into experts or heads, by the parameter's place."""
        if "slicings" not in step.memory:
            by_stage = {stage: architecture.slicings() for stage, architecture in architectures(step.source)}
            by_place = (
                by_stage.get(fqn.vpp_stage, {}).get(fqn.name) for fqn in step.params.fqns[: len(step.params.parameters)]
            )
            step.memory["slicings"] = {place: slicing for place, slicing in enumerate(by_place) if slicing is not None}
        return dict(step.memory["slicings"])

    def _measure(self, step: Step, scope: str, group: TensorGroup) -> None:
        """Add a row to `slices` for each expert's or head's part of the group's tensors."""
        slicings, keys, parts = self._slicings(step), list[tuple[QualifiedName, str, int]](), list[Any]()
        for place, tensor in zip(group.places.tolist(), group.tensors, strict=True):
            if (slicing := slicings.get(place)) is None:
                continue
            try:
                with step.reader.without_gradients():
                    slices = _split_into_slices(step.reader.value(tensor, 1.0), slicing, step.params.parameters[place])
            except (TypeError, ValueError, RuntimeError) as error:
                step.omit(place, f"its slices cannot be read: {error}")
                continue
            keys += [(step.params.fqns[place], slicing.unit, index) for index in slices]
            parts += slices.values()
        reading = step.read(scope, TensorGroup.numbered(f"slices of {scope}", parts, group.divisor))
        unreadable = reading.recipe.unreadable
        for position, reason in unreadable.items():
            step.reporting.omit(keys[position][0].name, f"its slices cannot be read: {reason}")
        readable_keys = [key for position, key in enumerate(keys) if position not in unreadable]
        step.add_rows(self.table, lambda: _rows(readable_keys, scope, now(reading.stats)))


def _split_into_slices(values: Any, slicing: Slicing, parameter: Any) -> dict[int, Any]:
    """Return a tensor's slices, keyed by their numbers in the whole tensor. A shard gives its own part of each."""
    shard, (_, axis, width), start = getattr(parameter, "shard", None), slicing, 0
    if isinstance(shard, Shard):
        if shard.span is not None or shard.coordinate is not None:
            raise ValueError("this rank holds a flat or scattered part of it")
        start = shard.offsets[axis]
    numbers = range(start // width, -(-(start + values.shape[axis]) // width)) if 0 not in values.shape else ()
    leading_axes = (slice(None),) * axis
    return {
        index: values[(*leading_axes, slice(max(index * width - start, 0), (index + 1) * width - start))]
        for index in numbers
    }


def _rows(keys: list[tuple[QualifiedName, str, int]], scope: str, stats: Int64s) -> list[SliceRow]:
    counts = stats[[schema.NUMEL, schema.ZEROS, schema.NANS, schema.INFS]].T.tolist()
    norms = stats[schema.NORM].view(np.float64).tolist()
    return [
        SliceRow(
            fqn.vpp_stage, fqn.name, scope, unit, index, numel, norm if nans + infs < numel else None, zeros, nans, infs
        )
        for (fqn, unit, index), norm, (numel, zeros, nans, infs) in zip(keys, norms, counts, strict=True)
    ]
