"""Turns stored rows back into the step batches that the rules saw live."""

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
    """`scan` gives the chunks of a table for one attempt and rank. The two large tables are streamed."""
    described: dict[str, list[TensorRow]] = {}
    for row in (row for chunk in scan("tensors") for row in chunk.to_pylist()):
        values: Any = {field.name: row[field.name] for field in fields(TensorRow)}
        described.setdefault(row["optimizer"], []).append(TensorRow(**values | {"shape": tuple(row["shape"] or ())}))
    coders = [_Coder(labels) for labels in (vocabulary.names, vocabulary.scopes, vocabulary.items, vocabulary.names)]
    stats = _Cursor(scan("stats"), lambda chunk: _stat_arrays(chunk, *coders[:3]))
    signals = _Cursor(scan("signals"), lambda chunk: _signal_arrays(chunk, coders[3]))
    details = {table: _Cursor(scan(table), partial(_detail_arrays, table)) for table in _DETAILS_FOR_RULES}
    for step in _step_rows(scan):
        waiting = described.get(step.optimizer, [])
        described[step.optimizer] = [row for row in waiting if row.step > step.step]
        tensors = [row for row in waiting if row.step <= step.step]
        keys, values = stats.take(step) or (NO_CALL_STATS.keys, NO_CALL_STATS.stats)
        pass_stats = NO_CALL_STATS
        if keys[3:5].max(initial=-1) >= 0:
            in_call = (keys[3] >= 0) | (keys[4] >= 0)  # of a module, or a collective
            in_pass = keys[3] >= 0
            pass_stats, keys, values = (
                CallStats(keys[:, in_pass], values[:, in_pass]),
                keys[:, ~in_call],
                values[:, ~in_call],
            )
        signal_keys, signal_values, sampled = signals.take(step) or NO_SIGNALS
        rows = {table: found[0].tolist() for table, cursor in details.items() if (found := cursor.take(step))}
        yield StepBatch(
            OpenRow.of(step), tensors, keys[:3], values, signal_keys, signal_values, sampled, pass_stats, rows
        )
    left: dict[tuple[str, int], dict[str, list[Any]]] = {}
    for table in ("batches", "tokens", "losses", "terms"):  # of passes that no step has followed
        for key, rows_left in details[table].rest():
            left.setdefault(key, {})[table] = rows_left[0].tolist()
    for key, tables in left.items():
        yield StepBatch.of_passes(OpenRow.of(StepRow(*key)), NO_CALL_STATS, tables, has_ended)


def _step_rows(scan: Scan) -> Iterator[StepRow]:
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


class _Cursor:
    """Hands out each step's rows, reading ahead only as far as it must."""

    def __init__(self, chunks: Iterator[pa.Table], arrays: Callable[[pa.Table], Arrays]) -> None:
        self._chunks, self._arrays = chunks, arrays
        self._ready: dict[tuple[str, int], list[Arrays]] = {}
        self._last: tuple[str, int] | None = None
        self._reached: dict[str, int] = {}

    def take(self, row: StepRow) -> Arrays | None:
        key = row.optimizer, row.step
        while self._reached.get(row.optimizer, -1) < row.step or self._last == key:  # a step may span two chunks
            chunk = next(self._chunks, None)
            if chunk is None:
                break
            if chunk.num_rows:
                self._split(chunk)
        return self._pop(key)

    def rest(self) -> Iterator[tuple[tuple[str, int], Arrays]]:
        for chunk in self._chunks:
            if chunk.num_rows:
                self._split(chunk)
        return ((key, self._pop(key) or ()) for key in list(self._ready))

    def _pop(self, key: tuple[str, int]) -> Arrays | None:
        parts = self._ready.pop(key, None)
        if parts is None or len(parts) == 1:
            return parts[0] if parts else None
        return tuple(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))

    def _split(self, chunk: pa.Table) -> None:
        optimizers, steps = chunk["optimizer"].combine_chunks().dictionary_encode(), chunk["step"].to_numpy()
        codes, labels, arrays = optimizers.indices.to_numpy(), optimizers.dictionary.to_pylist(), self._arrays(chunk)
        cuts = np.flatnonzero((np.diff(steps) != 0) | (np.diff(codes) != 0)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(steps)]):
            self._last = optimizer, step = labels[codes[start]], int(steps[start])
            self._reached[optimizer] = step
            self._ready.setdefault(self._last, []).append(tuple(array[..., start:stop] for array in arrays))


class _Coder:
    """Turns a text column into the vocabulary's numbers. Most chunks repeat the last one's words."""

    def __init__(self, labels: Labels) -> None:
        self._labels, self._words = labels, pa.array([], pa.string())
        self._known = np.array([-1], np.int32)

    def __call__(self, column: pa.ChunkedArray) -> Int32s:
        coded = column.combine_chunks().dictionary_encode()
        if not self._words.equals(coded.dictionary):
            self._words = coded.dictionary
            self._known = np.append(self._labels.codes(self._words.to_pylist()), np.int32(-1))
        codes: Int32s = self._known.take(_filled(coded.indices, -1))
        return codes


def _filled(column: Any, value: Any) -> Any:
    if column.null_count == len(column) and np.isscalar(value):
        return np.full(len(column), value, np.int32)
    return (column.fill_null(value) if column.null_count else column).to_numpy()


def _stat_arrays(chunk: pa.Table, names: _Coder, scopes: _Coder, items: _Coder) -> Arrays:
    keys = [chunk["vpp_stage"].to_numpy(), names(chunk["name"]), scopes(chunk["scope"])]
    keys += [_filled(chunk["micro_step"], -1), _filled(chunk["call"], -1), items(chunk["item"])]
    values = np.empty((len(schema.STAT_VALUES), chunk.num_rows), np.int64)
    for row, name in enumerate(schema.STAT_VALUES):
        is_float = schema.MIN <= row <= schema.NORM
        values[row] = chunk[name].to_numpy().view(np.int64) if is_float else _filled(chunk[name], int(name == "numel"))
    if chunk["zeros"].null_count:  # an import may lack counts
        values[schema.ZEROS] = np.where(chunk["norm"].to_numpy() == 0, values[schema.NUMEL], values[schema.ZEROS])
    return np.array(keys, np.int32), values


def _signal_arrays(chunk: pa.Table, names: _Coder) -> Arrays:
    values = np.array([chunk[name].to_numpy() for name in schema.SIGNAL_VALUES], np.float64)
    return (
        np.array([chunk["vpp_stage"].to_numpy(), names(chunk["name"])], np.int32),
        values,
        chunk["sampled"].to_numpy(),
    )


def _detail_arrays(table: str, chunk: pa.Table) -> Arrays:
    columns = (chunk[name].to_pylist() for name in TABLES[table].row._fields)
    return (np.fromiter(map(TABLES[table].row._make, zip(*columns, strict=True)), object, chunk.num_rows),)
