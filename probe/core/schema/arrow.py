"""Step batches as Arrow tables.

Arrays are built from buffers: `pyarrow.array` would import pandas into the training process, which costs
more memory than all else that the probe holds.
"""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainprobe.core import schema
from trainprobe.core.schema.batch import CALL_KEYS, CallStats, Labels, StepBatch, Vocabulary
from trainprobe.core.schema.table import Column
from trainprobe.core.schema.tables import TABLES
from trainprobe.core.text import storable

_HASHABLE = {NoneType, bool, int, str, tuple}
_MOST_KNOWN = 32  # arrays that are kept of one column, and rows in each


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
    if not any(valid):
        return pa.nulls(len(values), kind)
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
    if isinstance(next((value for value in values if value is not None), None), np.ndarray):
        joined = np.concatenate([value for value in values if value is not None])
        return pa.Array.from_buffers(kind, len(values), [mask, offsets], children=[_numbers(joined)])
    items = list(itertools.chain.from_iterable(v.items() if isinstance(v, dict) else v or () for v in values))
    if pa.types.is_map(kind):
        parts = [array_of([key for key, _ in items], kind.key_type), array_of([v for _, v in items], kind.item_type)]
        child = pa.Array.from_buffers(kind.field(0).type, len(items), [None], children=parts)
    else:
        child = array_of(items, kind.value_type)
    return pa.Array.from_buffers(kind, len(values), [mask, offsets], children=[child])


class _ColumnEncoder:
    """Most columns of the smaller tables are plain numbers, or else the same as some time before."""

    def __init__(self, column: Column) -> None:
        self.name, self._type, self._get = column.name, column.type, attrgetter(column.name)
        self._code = {pa.float64(): "d", pa.int64(): "q", pa.int32(): "i"}.get(column.type)
        self._is_exact = "double" not in str(column.type)  # equal values are the same, as 0.0 and -0.0 are not
        self._known: dict[tuple[Any, ...], pa.Array] = {}

    def encode(self, rows: Sequence[Any]) -> pa.Array:
        values = (*map(self._get, rows),)
        classes = {*map(type, values)}
        if self._code is not None and classes == {float if self._code == "d" else int}:
            return pa.Array.from_buffers(self._type, len(values), [None, pa.py_buffer(array(self._code, values))])
        if not (classes == {NoneType} or (self._is_exact and classes <= _HASHABLE)) or len(values) > _MOST_KNOWN:
            return array_of(values, self._type)
        if (known := self._known.get(values)) is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            known = self._known[values] = array_of(values, self._type)
        return known


class Encoder:
    def __init__(self, vocabulary: Vocabulary, attempt: int) -> None:
        self._vocabulary = vocabulary
        self._attempt = attempt
        self._dictionaries: dict[Labels, pa.Array] = {}
        self._columns: dict[tuple[str, int], list[_ColumnEncoder]] = {}

    def table(self, name: str, batches: Sequence[StepBatch]) -> pa.Table:
        """`stats`, `signals`, or one of the details."""
        if name in ("stats", "signals"):
            return self._stats(batches) if name == "stats" else self._signals(batches)
        rows = [batch.details.get(name, ()) for batch in batches]
        columns = self._attributes(name, list(itertools.chain.from_iterable(rows)), TABLES[name].own_columns)
        return _table(name, self._step_keys(batches, list(map(len, rows))) | columns)

    def rows(self, name: str, rows: Sequence[Any]) -> pa.Table:
        """From rows that have their own `optimizer` and `step`."""
        columns = [column for key, column in TABLES[name].columns.items() if key != "attempt"]
        return _table(name, {"attempt": self._attempts(len(rows))} | self._attributes(name, rows, columns))

    def _attributes(self, table: str, rows: Sequence[Any], columns: Sequence[Column]) -> dict[str, pa.Array]:
        if (key := (table, len(columns))) not in self._columns:
            self._columns[key] = list(map(_ColumnEncoder, columns))
        return {column.name: column.encode(rows) for column in self._columns[key]}

    def _stats(self, batches: Sequence[StepBatch]) -> pa.Table:
        parts = [part for b in batches for part in (b.pass_stats, b.collective_stats, CallStats(b.stat_keys, b.stats))]
        values = np.concatenate([part.stats for part in parts], axis=1)
        keys, start = np.full((len(CALL_KEYS), values.shape[1]), -1, np.int32), 0
        for part in parts:
            keys[: len(part.keys), start : start + len(part)] = part.keys
            start += len(part)
        stage, name, scope, micro_step, call, item = keys
        counts = [len(b.pass_stats) + len(b.collective_stats) + b.stats.shape[1] for b in batches]
        columns = self._step_keys(batches, counts) | {
            "micro_step": _numbers(micro_step, micro_step >= 0),
            "vpp_stage": _numbers(stage),
            "name": self._labels(name, self._vocabulary.names),
            "scope": self._labels(scope, self._vocabulary.scopes),
            "call": _numbers(call, call >= 0),
            "item": self._labels(np.maximum(item, 0), self._vocabulary.items, item >= 0),
        }
        for key, column in zip(schema.STAT_VALUES, values, strict=True):
            is_float = pa.types.is_floating(TABLES["stats"].columns[key].type)
            columns[key] = _measured(column.view(np.float64)) if is_float else _numbers(column)
        return _table("stats", columns)

    def _signals(self, batches: Sequence[StepBatch]) -> pa.Table:
        stage, name = np.concatenate([batch.signal_keys for batch in batches], axis=1)
        values = np.concatenate([batch.signals for batch in batches], axis=1)
        columns = self._step_keys(batches, [len(batch.sampled) for batch in batches]) | {
            "vpp_stage": _numbers(stage),
            "name": self._labels(name, self._vocabulary.names),
            "sampled": _numbers(np.concatenate([batch.sampled for batch in batches])),
        }
        return _table("signals", columns | dict(zip(schema.SIGNAL_VALUES, map(_measured, values), strict=True)))

    def _attempts(self, count: int) -> pa.Array:
        return _numbers(np.full(count, self._attempt, np.int32))

    def _step_keys(self, batches: Sequence[StepBatch], counts: list[int]) -> dict[str, pa.Array]:
        optimizers = self._vocabulary.optimizers
        return {
            "attempt": self._attempts(sum(counts)),
            "optimizer": self._labels(optimizers.codes(b.row.optimizer for b in batches).repeat(counts), optimizers),
            "step": _numbers(np.array([batch.row.step for batch in batches], np.int64).repeat(counts)),
        }

    def _labels(self, codes: NDArray[np.int32], labels: Labels, valid: Any = None) -> pa.Array:
        if labels not in self._dictionaries or len(self._dictionaries[labels]) != len(labels.texts):
            self._dictionaries[labels] = array_of(labels.texts[:], pa.string())
        kind = pa.dictionary(pa.int32(), pa.string())
        buffers = _numbers(codes, valid).buffers()
        return pa.DictionaryArray.from_buffers(kind, len(codes), buffers, self._dictionaries[labels])


def _table(name: str, columns: Mapping[str, pa.Array]) -> pa.Table:
    return pa.Table.from_arrays([columns[key] for key in TABLES[name].columns], list(TABLES[name].columns))
