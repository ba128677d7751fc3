"""The monitor `param`."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.lazy import now
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.monitors.rotation import Rotation
from trainprobe.core.monitors.step import Step
from trainprobe.core.parameters import QualifiedName, TensorGroup
from trainprobe.core.plan.reading import Reading
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.schema.batch import stat_values
from trainprobe.core.schema.model import BufferRow, FirstBufferRow
from trainprobe.core.source import Sampling, Signal


class ParamMonitor(Monitor):
    """Records the parameters before and after each step, as `param_pre` and `param_post`, and the size of the update.

    Frozen parameters take turns to be read. It also fills the table `buffers`.
    """

    kind, order = "param", 30  # its rows come after the state's, as the update does
    reads_gradients, own_scopes = False, (schema.PARAM_PRE, schema.PARAM_POST)

    def weights(self, step: Step) -> TensorGroup:
        """Return the weights to record in this step."""
        return step.weights()

    def before_step(self, step: Step) -> None:
        """Measure the weights before the update, except the frozen ones whose turn it is not."""
        weights, record, memory = self.weights(step), step.moment.record, step.memory
        trainable = step.reader.trainable(step.params.parameters)
        if not memory or memory["trainable"] != trainable:
            frozen = ~np.frombuffer(trainable, bool)[weights.places]
            memory.update(trainable=trainable, rotation=Rotation(step, weights, frozen) if frozen.any() else None)
        rotation = memory["rotation"]
        masks = [None] if rotation is None else rotation.begin(step, weights)
        before = step.scratch["before"] = []
        for mask in masks:
            group = weights if mask is None else weights.where(mask)
            before += ((mask, step.measure(schema.PARAM_PRE, group, Sampling.KEPT)),)
        first = record.weights_before = before[0][1]
        record.fingerprint = first.recipe.forms, trainable, rotation and rotation.edits
        if rotation is not None:
            rotation.note_sizes(first)

    def after_step(self, step: Step) -> None:
        """Measure the same weights as before the update, compute the update's size, and record the buffers."""
        weights, record, rotation, after = (
            self.weights(step),
            step.moment.record,
            step.memory["rotation"],
            list[Reading](),
        )
        for mask, earlier in step.scratch["before"]:
            group = weights if mask is None else weights.where(mask)
            after += (later := step.measure(schema.PARAM_POST, group, Sampling.FOR_NOW),)
            record.signal_rows += ((None, later.recipe),)
            step.compare(Signal.UPDATE, (earlier, later))
            earlier.samples = later.samples = None
        if rotation is not None:
            masks, before = zip(*step.scratch["before"], strict=True)
            # frozen weights that the update changed, though it was not their turn
            if (changed := rotation.changed(weights)) is not None:
                after.append(step.measure(schema.PARAM_POST, weights.where(changed & ~np.any(masks, axis=0))))
            record.on_arrival = partial(_note_unread_checksums, record, rotation, before, after)
        _record_buffers(step)


def _note_unread_checksums(
    record: StepRecord, rotation: Rotation, before: Sequence[Reading], after: Sequence[Reading]
) -> None:
    """Store the summed checksums of the frozen weights that were not read, before and after the update."""
    record.resting_checksums = rotation.resting_checksum(before), rotation.resting_checksum(after)


def _record_buffers(step: Step) -> None:
    """Add the model's buffers to the table `buffers`, and the first time also to `first_buffers`."""
    fqns, tensors = step.source.model.buffers()
    if step.filters_names:
        chosen = [(fqn, tensor) for fqn, tensor in zip(fqns, tensors, strict=True) if step.selection.selects(fqn)]
        fqns, tensors = [fqn for fqn, _ in chosen], [tensor for _, tensor in chosen]
    if tensors:
        reading = step.read("buffer", TensorGroup.numbered("buffer", tensors))
        for position in reading.recipe.unreadable:
            step.reporting.omit(
                fqns[position].name, f"the buffer cannot be read: {reading.recipe.unreadable[position]}"
            )
        step.add_rows("buffers", partial(_buffer_rows, fqns, reading))
        if "has_buffers" not in step.memory:
            step.memory["has_buffers"] = True
            types = [step.reader.layout(tensors[position])["dtype"] for position in reading.recipe.places.tolist()]
            step.add_rows("first_buffers", partial(_first_buffer_rows, fqns, reading, types))


def _first_buffer_rows(fqns: Sequence[QualifiedName], reading: Reading, types: list[str]) -> list[FirstBufferRow]:
    return [
        FirstBufferRow(row.vpp_stage, row.name, dtype, row.numel, row.min, row.max, row.nans, row.zeros)
        for row, dtype in zip(_buffer_rows(fqns, reading), types, strict=True)
    ]


def _buffer_rows(fqns: Sequence[QualifiedName], reading: Reading) -> list[Any]:
    readable = [fqns[position] for position in reading.recipe.places.tolist()]
    stages, names = map(attrgetter("vpp_stage"), readable), map(attrgetter("name"), readable)
    return [*map(BufferRow, stages, names, *stat_values(now(reading.stats)))]
