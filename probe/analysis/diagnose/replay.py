"""Turning stored rows back into the step batches that the rules saw during training."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from trainprobe.core import schema
from trainprobe.core.arrays import Int32s
from trainprobe.core.schema.batch import NO_CALL_STATS, NO_SIGNALS, CallStats, Labels, StepBatch, Vocabulary
from trainprobe.core.schema.steps import OpenRow, StepRow
from trainprobe.core.schema.tables import TABLES, decoded
from trainprobe.core.schema.tensors import TensorRow

Scan = Callable[[str], Iterator[pa.Table]]
Arrays = tuple[Any, ...]

_DETAILS_FOR_RULES = [name for name, table in TABLES.items() if table.is_for_rules]


def batches(scan: Scan, vocabulary: Vocabulary, has_ended: bool = False) -> Iterator[StepBatch]:
    """Yield a `StepBatch` for each stored step, in order, and then one for passes that no step followed.

    `scan` returns the chunks of a table for one attempt and rank. The large tables are streamed.
    """
    pending_tensors: dict[str, list[TensorRow]] = {}
    for row in (row for chunk in scan("tensors") for row in chunk.to_pylist()):
        values: Any = {field.name: row[field.name] for field in fields(TensorRow)}
        pending_tensors.setdefault(row["optimizer"], []).append(
            TensorRow(**values | {"shape": tuple(row["shape"] or ())})
        )
    encoders = [
        _LabelEncoder(labels) for labels in (vocabulary.names, vocabulary.scopes, vocabulary.items, vocabulary.names)
    ]
    stats = _StepCursor(scan("stats"), lambda chunk: _stat_arrays(chunk, *encoders[:3]))
    signals = _StepCursor(scan("signals"), lambda chunk: _signal_arrays(chunk, encoders[3]))
    details = {table: _StepCursor(scan(table), partial(_detail_arrays, table)) for table in _DETAILS_FOR_RULES}
    for step in _step_rows(scan):
        optimizer_tensors = pending_tensors.get(step.optimizer, [])
        pending_tensors[step.optimizer] = [row for row in optimizer_tensors if row.step > step.step]
        tensors = [row for row in optimizer_tensors if row.step <= step.step]
        keys, values = stats.take(step) or (NO_CALL_STATS.keys, NO_CALL_STATS.stats)
        pass_stats = NO_CALL_STATS
        if keys[3:5].max(initial=-1) >= 0:
            in_call = (keys[3] >= 0) | (keys[4] >= 0)  # in a call of a module or of a collective
            in_pass = keys[3] >= 0
            pass_stats, keys, values = (
                CallStats(keys[:, in_pass], values[:, in_pass]),
                keys[:, ~in_call],
                values[:, ~in_call],
            )
        signal_keys, signal_values, sampled = signals.take(step) or NO_SIGNALS
        rows = {table: arrays[0].tolist() for table, cursor in details.items() if (arrays := cursor.take(step))}
        yield StepBatch(
            OpenRow.of(step), tensors, keys[:3], values, signal_keys, signal_values, sampled, pass_stats, rows
        )
    leftovers: dict[tuple[str, int], dict[str, list[Any]]] = {}
    for table in ("batches", "tokens", "losses", "terms"):  # rows of passes that no step has followed
        for key, leftover_arrays in details[table].rest():
            leftovers.setdefault(key, {})[table] = leftover_arrays[0].tolist()
    for key, tables in leftovers.items():
        yield StepBatch.of_passes(OpenRow.of(StepRow(*key)), NO_CALL_STATS, tables, has_ended)


def _step_rows(scan: Scan) -> Iterator[StepRow]:
    """Yield the last version of each row of `steps`, in the order in which the steps were made."""
    chunks = list(map(decoded, scan("steps")))
    if not chunks:
        return
    table = pa.concat_tables(chunks)
    latest = {key: i for i, key in enumerate(zip(*(table[k].to_pylist() for k in ("optimizer", "step")), strict=True))}
    # A clock can be set back, so the order of one optimizer's steps is that of their numbers.
    times, clock, order = table["time"].to_pylist(), dict[str, float](), []
    for (optimizer, step), index in sorted(latest.items()):
        clock[optimizer] = max(clock.get(optimizer, 0.0), times[index] or 0.0)
        order.append((clock[optimizer], step, index))
    for chunk in table.take([index for *_, index in sorted(order)]).to_batches(4096):
        for row in chunk.to_pylist():
            del row["attempt"], row["rank"]
            yield StepRow(**row | {"group_lrs": row["group_lrs"] or (), "logged": dict(row["logged"] or ())})


class _StepCursor:
    """Hands out a table's rows one step at a time, as arrays, reading ahead only as far as it must."""

    def __init__(self, chunks: Iterator[pa.Table], to_arrays: Callable[[pa.Table], Arrays]) -> None:
        self._chunks, self._to_arrays = chunks, to_arrays
        self._ready: dict[tuple[str, int], list[Arrays]] = {}
        self._last_read: tuple[str, int] | None = None
        self._last_step_read: dict[str, int] = {}

    def take(self, row: StepRow) -> Arrays | None:
        """Return and forget the arrays of one step's rows, or None if the step has none."""
        key = row.optimizer, row.step
        while (
            self._last_step_read.get(row.optimizer, -1) < row.step or self._last_read == key
        ):  # a step may span two chunks
            chunk = next(self._chunks, None)
            if chunk is None:
                break
            if chunk.num_rows:
                self._split_by_step(chunk)
        return self._pop(key)

    def rest(self) -> Iterator[tuple[tuple[str, int], Arrays]]:
        """Read to the end of the table, and return the arrays of each optimizer and step that was never taken."""
        for chunk in self._chunks:
            if chunk.num_rows:
                self._split_by_step(chunk)
        return ((key, self._pop(key) or ()) for key in list(self._ready))

    def _pop(self, key: tuple[str, int]) -> Arrays | None:
        """Remove and return the buffered arrays of an optimizer and step, concatenated, or None if there are none."""
        parts = self._ready.pop(key, None)
        if parts is None or len(parts) == 1:
            return parts[0] if parts else None
        return tuple(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))

    def _split_by_step(self, chunk: pa.Table) -> None:
        """Convert a chunk to arrays, and buffer the slice of each optimizer and step."""
        optimizers, steps = chunk["optimizer"].combine_chunks().dictionary_encode(), chunk["step"].to_numpy()
        codes, labels, arrays = optimizers.indices.to_numpy(), optimizers.dictionary.to_pylist(), self._to_arrays(chunk)
        cuts = np.flatnonzero((np.diff(steps) != 0) | (np.diff(codes) != 0)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(steps)]):
            self._last_read = optimizer, step = labels[codes[start]], int(steps[start])
            self._last_step_read[optimizer] = step
            self._ready.setdefault(self._last_read, []).append(tuple(array[..., start:stop] for array in arrays))


class _LabelEncoder:
    """Turns a text column into a vocabulary's codes, reusing the last chunk's mapping if its dictionary is equal."""

    def __init__(self, labels: Labels) -> None:
        self._labels, self._dictionary = labels, pa.array([], pa.string())
        self._codes = np.array([-1], np.int32)

    def __call__(self, column: pa.ChunkedArray) -> Int32s:
        """Return the code of each value in a text column, with -1 for null."""
        coded = column.combine_chunks().dictionary_encode()
        if not self._dictionary.equals(coded.dictionary):
            self._dictionary = coded.dictionary
            self._codes = np.append(self._labels.codes(self._dictionary.to_pylist()), np.int32(-1))
        codes: Int32s = self._codes.take(_fill_nulls(coded.indices, -1))
        return codes


def _fill_nulls(column: Any, value: Any) -> Any:
    """Return an Arrow column as a NumPy array, with `value` in place of nulls."""
    if column.null_count == len(column) and np.isscalar(value):
        return np.full(len(column), value, np.int32)
    return (column.fill_null(value) if column.null_count else column).to_numpy()


def _stat_arrays(chunk: pa.Table, names: _LabelEncoder, scopes: _LabelEncoder, items: _LabelEncoder) -> Arrays:
    """Convert a chunk of `stats` to a `StepBatch`'s int32 keys and int64 values, which hold floats as their bits."""
    keys = [chunk["vpp_stage"].to_numpy(), names(chunk["name"]), scopes(chunk["scope"])]
    keys += [_fill_nulls(chunk["micro_step"], -1), _fill_nulls(chunk["call"], -1), items(chunk["item"])]
    values = np.empty((len(schema.STAT_VALUES), chunk.num_rows), np.int64)
    for row, name in enumerate(schema.STAT_VALUES):
        is_float = schema.MIN <= row <= schema.NORM
        values[row] = (
            chunk[name].to_numpy().view(np.int64) if is_float else _fill_nulls(chunk[name], int(name == "numel"))
        )
    if chunk["zeros"].null_count:  # an import may lack counts
        values[schema.ZEROS] = np.where(chunk["norm"].to_numpy() == 0, values[schema.NUMEL], values[schema.ZEROS])
    return np.array(keys, np.int32), values


def _signal_arrays(chunk: pa.Table, names: _LabelEncoder) -> Arrays:
    """Convert a chunk of `signals` to a `StepBatch`'s arrays: keys, values, and the column `sampled`."""
    values = np.array([chunk[name].to_numpy() for name in schema.SIGNAL_VALUES], np.float64)
    return (
        np.array([chunk["vpp_stage"].to_numpy(), names(chunk["name"])], np.int32),
        values,
        chunk["sampled"].to_numpy(),
    )


def _detail_arrays(table: str, chunk: pa.Table) -> Arrays:
    """Convert a chunk of a table to an object array of that table's row tuples, in a tuple of one."""
    columns = (chunk[name].to_pylist() for name in TABLES[table].row._fields)
    return (np.fromiter(map(TABLES[table].row._make, zip(*columns, strict=True)), object, chunk.num_rows),)
