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
    """Parameters before and after each step: the scopes `param_pre` and `param_post`, and the size of the update.

    Frozen ones take turns. It also fills the table `buffers`.
    """

    kind, order = "param", 30  # its rows come after the state's, as the update does
    reads_gradients, own_scopes = False, (schema.PARAM_PRE, schema.PARAM_POST)

    def weights(self, step: Step) -> TensorGroup:
        return step.weights()

    def before_step(self, step: Step) -> None:
        weights, record, memory = self.weights(step), step.moment.record, step.memory
        trainable = step.reader.trainable(step.params.parameters)
        if not memory or memory["trainable"] != trainable:
            frozen = ~np.frombuffer(trainable, bool)[weights.places]
            memory.update(trainable=trainable, rotation=Rotation(step, weights, frozen) if frozen.any() else None)
        rotation = memory["rotation"]
        lists = [None] if rotation is None else rotation.begin(step, weights)
        before = step.scratch["before"] = []
        for wanted in lists:
            group = weights if wanted is None else weights.where(wanted)
            before += ((wanted, step.measure(schema.PARAM_PRE, group, Sampling.KEPT)),)
        first = record.weights_before = before[0][1]
        record.fingerprint = first.recipe.forms, trainable, rotation and rotation.edits
        if rotation is not None:
            rotation.note_sizes(first)

    def after_step(self, step: Step) -> None:
        weights, record, rotation, after = (
            self.weights(step),
            step.moment.record,
            step.memory["rotation"],
            list[Reading](),
        )
        for wanted, earlier in step.scratch["before"]:
            group = weights if wanted is None else weights.where(wanted)
            after += (later := step.measure(schema.PARAM_POST, group, Sampling.FOR_NOW),)
            record.signal_rows += ((None, later.recipe),)
            step.compare(Signal.UPDATE, (earlier, later))
            earlier.samples = later.samples = None
        if rotation is not None:
            lists, before = zip(*step.scratch["before"], strict=True)
            if (changed := rotation.changed(weights)) is not None:  # by the update, while they were not looked at
                after.append(step.measure(schema.PARAM_POST, weights.where(changed & ~np.any(lists, axis=0))))
            record.on_arrival = partial(_note_resting, record, rotation, before, after)
        _record_buffers(step)


def _note_resting(record: StepRecord, rotation: Rotation, before: Sequence[Reading], after: Sequence[Reading]) -> None:
    record.resting_checksums = rotation.resting_checksum(before), rotation.resting_checksum(after)


def _record_buffers(step: Step) -> None:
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
    kept = [fqns[position] for position in reading.recipe.places.tolist()]
    stages, names = map(attrgetter("vpp_stage"), kept), map(attrgetter("name"), kept)
    return [*map(BufferRow, stages, names, *stat_values(now(reading.stats)))]
