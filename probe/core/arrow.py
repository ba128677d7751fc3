"""Step batches as Arrow tables.

Arrays are built from buffers: `pyarrow.array` would import pandas into the training process, which costs
more memory than all else that the probe holds.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainprobe.core import schema
from trainprobe.core.batch import Collective, Finding, Labels, StepBatch, StepRow, TensorRow, Vocabulary
from trainprobe.core.text import storable


def _bitmap(flags: Any) -> pa.Buffer:
    return pa.py_buffer(np.packbits(np.asarray(flags, bool), bitorder="little"))


def _numbers(values: NDArray[Any], valid: Any = None) -> pa.Array:
    mask = None if valid is None or np.all(valid) else _bitmap(valid)
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [mask, data])


def _measured(values: NDArray[np.float64]) -> pa.Array:
    return _numbers(values, ~np.isnan(values))


def array_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Python values, with None for null."""
    valid = [value is not None for value in values]
    mask = None if all(valid) else _bitmap(valid)  # Arrow aborts the process if a map's keys have a mask
    if pa.types.is_boolean(kind):
        return pa.Array.from_buffers(kind, len(values), [mask, _bitmap([bool(value) for value in values])])
    if pa.types.is_primitive(kind):
        dtype = f"{'f' if pa.types.is_floating(kind) else 'i'}{kind.byte_width}"
        data = np.array([0 if value is None else value for value in values], dtype)
        return pa.Array.from_buffers(kind, len(values), [mask, pa.py_buffer(data)])
    if pa.types.is_string(kind):
        values = [storable(value or "").encode() for value in values]
    offsets = pa.py_buffer(np.cumsum([0, *(0 if value is None else len(value) for value in values)], dtype=np.int32))
    if pa.types.is_string(kind):
        return pa.Array.from_buffers(kind, len(values), [mask, offsets, pa.py_buffer(b"".join(values))])
    if len(values) and isinstance(values[0], np.ndarray):
        return pa.Array.from_buffers(kind, len(values), [mask, offsets], children=[_numbers(np.concatenate(values))])
    items = list(itertools.chain.from_iterable(v.items() if isinstance(v, dict) else v or () for v in values))
    if pa.types.is_map(kind):
        parts = [array_of([key for key, _ in items], kind.key_type), array_of([v for _, v in items], kind.item_type)]
        child = pa.Array.from_buffers(kind.field(0).type, len(items), [None], children=parts)
    else:
        child = array_of(items, kind.value_type)
    return pa.Array.from_buffers(kind, len(values), [mask, offsets], children=[child])


class Encoder:
    def __init__(self, vocabulary: Vocabulary, attempt: int) -> None:
        self._vocabulary = vocabulary
        self._attempt = attempt
        self._dictionaries: dict[Labels, pa.Array] = {}

    def table(self, name: str, batches: Sequence[StepBatch]) -> pa.Table:
        """`stats`, `signals`, or one of the details."""
        if name in ("stats", "signals"):
            return self.stats(batches) if name == "stats" else self.signals(batches)
        rows = [batch.details.get(name, ()) for batch in batches]
        flat, fields = list(itertools.chain.from_iterable(rows)), list(schema.SCHEMAS[name])[3:]
        columns = [array_of([row[index] for row in flat], field.type) for index, field in enumerate(fields)]
        return _table([*self._step_keys(batches, list(map(len, rows))), *columns], name)

    def stats(self, batches: Sequence[StepBatch]) -> pa.Table:
        values = np.concatenate(
            [part for batch in batches for part in (batch.traced.stats, batch.traffic.stats, batch.stats)], axis=1
        )
        keys, start = np.full((6, values.shape[1]), -1, np.int32), 0
        for part in (part for batch in batches for part in (batch.traced.keys, batch.traffic.keys, batch.stat_keys)):
            keys[: len(part), start : start + part.shape[1]] = part
            start += part.shape[1]
        stage, name, scope, micro_step, call, item = keys
        columns = [
            *self._step_keys(batches, [len(b.traced) + len(b.traffic) + b.stats.shape[1] for b in batches]),
            _numbers(micro_step, micro_step >= 0),
            _numbers(stage),
            self._labels(name, self._vocabulary.names),
            self._labels(scope, self._vocabulary.scopes),
            *(
                _measured(column.view(np.float64)) if schema.MIN <= row <= schema.NORM else _numbers(column)
                for row, column in enumerate(values)
            ),
            _numbers(call, call >= 0),
            self._labels(np.maximum(item, 0), self._vocabulary.items, item >= 0),
        ]
        return _table(columns, "stats")

    def signals(self, batches: Sequence[StepBatch]) -> pa.Table:
        stage, name = np.concatenate([batch.signal_keys for batch in batches], axis=1)
        columns = [
            *self._step_keys(batches, [len(batch.sampled) for batch in batches]),
            _numbers(stage),
            self._labels(name, self._vocabulary.names),
            *map(_measured, np.concatenate([batch.signals for batch in batches], axis=1)),
            _numbers(np.concatenate([batch.sampled for batch in batches])),
        ]
        return _table(columns, "signals")

    def rows(self, table: str, rows: Sequence[StepRow | TensorRow | Finding | Collective]) -> pa.Table:
        """A table whose columns, after `attempt`, are attributes of its rows."""
        _, *fields = schema.SCHEMAS[table]
        columns = [array_of([getattr(row, field.name) for row in rows], field.type) for field in fields]
        return _table([_numbers(np.full(len(rows), self._attempt, np.int32)), *columns], table)

    def _step_keys(self, batches: Sequence[StepBatch], counts: list[int]) -> list[pa.Array]:
        optimizers = self._vocabulary.optimizers
        return [
            _numbers(np.full(sum(counts), self._attempt, np.int32)),
            self._labels(optimizers.codes(batch.row.optimizer for batch in batches).repeat(counts), optimizers),
            _numbers(np.array([batch.row.step for batch in batches], np.int64).repeat(counts)),
        ]

    def _labels(self, codes: NDArray[np.int32], labels: Labels, valid: Any = None) -> pa.Array:
        if labels not in self._dictionaries or len(self._dictionaries[labels]) != len(labels.texts):
            self._dictionaries[labels] = array_of(labels.texts[:], pa.string())
        kind = pa.dictionary(pa.int32(), pa.string())
        buffers = _numbers(codes, valid).buffers()
        return pa.DictionaryArray.from_buffers(kind, len(codes), buffers, self._dictionaries[labels])


def _table(columns: list[pa.Array], name: str) -> pa.Table:
    fields = [
        (column_name, column.type) for column_name, column in zip(schema.SCHEMAS[name].names, columns, strict=True)
    ]
    return pa.Table.from_batches([pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))])
