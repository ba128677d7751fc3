"""Encodes step batches as Arrow tables.

Arrays are built from buffers: `pyarrow.array` would import pandas into the training process, which costs more memory
than all else that the probe holds.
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
_CACHE_LIMIT = 32  # the most arrays cached for one column, and the most rows in each


def _bitmap(flags: Any) -> pa.Buffer:
    """Pack booleans into an Arrow bitmap."""
    return pa.py_buffer(np.packbits(np.asarray(flags, bool), bitorder="little"))


def _number_array(values: NDArray[Any], valid: Any = None) -> pa.Array:
    """Wrap a NumPy array as an Arrow array, with nulls where `valid` is false."""
    mask = None if valid is None or np.all(valid) else _bitmap(valid)
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [mask, data])


def _nan_as_null_array(values: NDArray[np.float64]) -> pa.Array:
    """Wrap NumPy floats as an Arrow array in which each NaN is null."""
    return _number_array(values, ~np.isnan(values))


def array_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Build an Arrow array of type `kind` from Python values, with None for null, without importing pandas."""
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
        return pa.Array.from_buffers(kind, len(values), [mask, offsets], children=[_number_array(joined)])
    items = list(
        itertools.chain.from_iterable(value.items() if isinstance(value, dict) else value or () for value in values)
    )
    if pa.types.is_map(kind):
        parts = [
            array_of([key for key, _ in items], kind.key_type),
            array_of([value for _, value in items], kind.item_type),
        ]
        child = pa.Array.from_buffers(kind.field(0).type, len(items), [None], children=parts)
    else:
        child = array_of(items, kind.value_type)
    return pa.Array.from_buffers(kind, len(values), [mask, offsets], children=[child])


class _ColumnEncoder:
    """Encodes one column of row objects as an Arrow array.

    Most columns of the smaller tables are plain numbers or repeat earlier values, and both have a fast path.
    """

    def __init__(self, column: Column) -> None:
        self.name, self._type, self._get = column.name, column.type, attrgetter(column.name)
        self._typecode = {pa.float64(): "d", pa.int64(): "q", pa.int32(): "i"}.get(column.type)
        # equal floats may differ, as 0.0 and -0.0 do, so they are not cached
        self._is_exact = "double" not in str(column.type)
        self._cache: dict[tuple[Any, ...], pa.Array] = {}

    def encode(self, rows: Sequence[Any]) -> pa.Array:
        """Return this column of the rows as an Arrow array."""
        values = (*map(self._get, rows),)
        classes = {*map(type, values)}
        if self._typecode is not None and classes == {float if self._typecode == "d" else int}:
            return pa.Array.from_buffers(self._type, len(values), [None, pa.py_buffer(array(self._typecode, values))])
        if not (classes == {NoneType} or (self._is_exact and classes <= _HASHABLE)) or len(values) > _CACHE_LIMIT:
            return array_of(values, self._type)
        if (cached := self._cache.get(values)) is None:
            if len(self._cache) >= _CACHE_LIMIT:
                self._cache.clear()
            cached = self._cache[values] = array_of(values, self._type)
        return cached


class Encoder:
    """Encodes the rows of one attempt as Arrow tables."""

    def __init__(self, vocabulary: Vocabulary, attempt: int) -> None:
        self._vocabulary = vocabulary
        self._attempt = attempt
        self._dictionaries: dict[Labels, pa.Array] = {}
        self._columns: dict[tuple[str, int], list[_ColumnEncoder]] = {}

    def table(self, name: str, batches: Sequence[StepBatch]) -> pa.Table:
        """Encode the batches' rows of `stats`, `signals` or one of the smaller tables as an Arrow table."""
        if name in ("stats", "signals"):
            return self._stats_table(batches) if name == "stats" else self._signals_table(batches)
        rows = [batch.details.get(name, ()) for batch in batches]
        columns = self._encode_columns(name, list(itertools.chain.from_iterable(rows)), TABLES[name].own_columns)
        return _assemble_table(name, self._step_key_columns(batches, list(map(len, rows))) | columns)

    def rows(self, name: str, rows: Sequence[Any]) -> pa.Table:
        """Encode row objects that have their own `optimizer` and `step` fields as the Arrow table `name`."""
        columns = [column for key, column in TABLES[name].columns.items() if key != "attempt"]
        return _assemble_table(
            name, {"attempt": self._attempt_column(len(rows))} | self._encode_columns(name, rows, columns)
        )

    def _encode_columns(self, table: str, rows: Sequence[Any], columns: Sequence[Column]) -> dict[str, pa.Array]:
        """Return an Arrow array for each of the columns, by name, from the attributes of row objects."""
        if (key := (table, len(columns))) not in self._columns:
            self._columns[key] = list(map(_ColumnEncoder, columns))
        return {column.name: column.encode(rows) for column in self._columns[key]}

    def _stats_table(self, batches: Sequence[StepBatch]) -> pa.Table:
        """Build the table `stats` from the batches' statistics of passes, collectives and parameters."""
        parts = [
            part
            for batch in batches
            for part in (batch.pass_stats, batch.collective_stats, CallStats(batch.stat_keys, batch.stats))
        ]
        values = np.concatenate([part.stats for part in parts], axis=1)
        keys, start = np.full((len(CALL_KEYS), values.shape[1]), -1, np.int32), 0
        for part in parts:
            keys[: len(part.keys), start : start + len(part)] = part.keys
            start += len(part)
        stage, name, scope, micro_step, call, item = keys
        counts = [len(batch.pass_stats) + len(batch.collective_stats) + batch.stats.shape[1] for batch in batches]
        columns = self._step_key_columns(batches, counts) | {
            "micro_step": _number_array(micro_step, micro_step >= 0),
            "vpp_stage": _number_array(stage),
            "name": self._dictionary_array(name, self._vocabulary.names),
            "scope": self._dictionary_array(scope, self._vocabulary.scopes),
            "call": _number_array(call, call >= 0),
            "item": self._dictionary_array(np.maximum(item, 0), self._vocabulary.items, item >= 0),
        }
        for key, column in zip(schema.STAT_VALUES, values, strict=True):
            is_float = pa.types.is_floating(TABLES["stats"].columns[key].type)
            columns[key] = _nan_as_null_array(column.view(np.float64)) if is_float else _number_array(column)
        return _assemble_table("stats", columns)

    def _signals_table(self, batches: Sequence[StepBatch]) -> pa.Table:
        stage, name = np.concatenate([batch.signal_keys for batch in batches], axis=1)
        values = np.concatenate([batch.signals for batch in batches], axis=1)
        columns = self._step_key_columns(batches, [len(batch.sampled) for batch in batches]) | {
            "vpp_stage": _number_array(stage),
            "name": self._dictionary_array(name, self._vocabulary.names),
            "sampled": _number_array(np.concatenate([batch.sampled for batch in batches])),
        }
        return _assemble_table(
            "signals", columns | dict(zip(schema.SIGNAL_VALUES, map(_nan_as_null_array, values), strict=True))
        )

    def _attempt_column(self, count: int) -> pa.Array:
        return _number_array(np.full(count, self._attempt, np.int32))

    def _step_key_columns(self, batches: Sequence[StepBatch], counts: list[int]) -> dict[str, pa.Array]:
        """Return the columns `attempt`, `optimizer` and `step`, with each batch's values repeated by its entry in
        `counts`.
        """
        optimizers = self._vocabulary.optimizers
        return {
            "attempt": self._attempt_column(sum(counts)),
            "optimizer": self._dictionary_array(
                optimizers.codes(batch.row.optimizer for batch in batches).repeat(counts), optimizers
            ),
            "step": _number_array(np.array([batch.row.step for batch in batches], np.int64).repeat(counts)),
        }

    def _dictionary_array(self, codes: NDArray[np.int32], labels: Labels, valid: Any = None) -> pa.Array:
        """Return a dictionary-encoded Arrow array of strings from their codes in `labels`."""
        if labels not in self._dictionaries or len(self._dictionaries[labels]) != len(labels.texts):
            self._dictionaries[labels] = array_of(labels.texts[:], pa.string())
        kind = pa.dictionary(pa.int32(), pa.string())
        buffers = _number_array(codes, valid).buffers()
        return pa.DictionaryArray.from_buffers(kind, len(codes), buffers, self._dictionaries[labels])


def _assemble_table(name: str, columns: Mapping[str, pa.Array]) -> pa.Table:
    """Build an Arrow table from columns, in the order that the table `name` declares."""
    return pa.Table.from_arrays([columns[key] for key in TABLES[name].columns], list(TABLES[name].columns))
