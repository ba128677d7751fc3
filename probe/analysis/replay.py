"""Turns stored rows back into the step batches that the rules saw live."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from trainprobe.core import schema
from trainprobe.core.batch import NOTHING_TRACED, Int32s, Labels, StepBatch, StepRow, TensorRow, Traced, Vocabulary
from trainprobe.core.details import ROWS

Scan = Callable[[str], Iterator[pa.Table]]
Arrays = tuple[Any, ...]

_JUDGED_DETAILS = ("attention", "units")
_NO_SIGNALS = np.empty((2, 0), np.int32), np.empty((6, 0)), np.empty(0, np.int64)


def batches(scan: Scan, vocabulary: Vocabulary) -> Iterator[StepBatch]:
    """`scan` gives the pieces of a table for one attempt and rank. The two large tables are streamed."""
    described: dict[str, list[TensorRow]] = {}
    for row in (row for piece in scan("tensors") for row in piece.to_pylist()):
        values: Any = {field.name: row[field.name] for field in fields(TensorRow)}
        described.setdefault(row["optimizer"], []).append(TensorRow(**values | {"shape": tuple(row["shape"] or ())}))
    coders = [_Coder(labels) for labels in (vocabulary.names, vocabulary.scopes, vocabulary.items, vocabulary.names)]
    stats = _Cursor(scan("stats"), lambda piece: _stat_arrays(piece, *coders[:3]))
    signals = _Cursor(scan("signals"), lambda piece: _signal_arrays(piece, coders[3]))
    details = {table: _Cursor(scan(table), partial(_detail_arrays, table)) for table in _JUDGED_DETAILS}
    for step in _step_rows(scan):
        waiting = described.get(step.optimizer, [])
        described[step.optimizer] = [row for row in waiting if row.step > step.step]
        tensors = [row for row in waiting if row.step <= step.step]
        keys, values = stats.take(step) or (NOTHING_TRACED.keys, NOTHING_TRACED.stats)
        traced = NOTHING_TRACED
        if keys[3:5].max(initial=-1) >= 0:
            in_call = (keys[3] >= 0) | (keys[4] >= 0)  # of a module, or a collective
            in_pass = keys[3] >= 0
            traced, keys, values = Traced(keys[:, in_pass], values[:, in_pass]), keys[:, ~in_call], values[:, ~in_call]
        signal_keys, signal_values, sampled = signals.take(step) or _NO_SIGNALS
        rows = {table: found[0].tolist() for table, cursor in details.items() if (found := cursor.take(step))}
        yield StepBatch(step, tensors, keys[:3], values, signal_keys, signal_values, sampled, traced, rows)


def _step_rows(scan: Scan) -> Iterator[StepRow]:
    pieces = list(map(schema.decoded, scan("steps")))
    if not pieces:
        return
    table = pa.concat_tables(pieces)
    latest = {key: i for i, key in enumerate(zip(*(table[k].to_pylist() for k in ("optimizer", "step")), strict=True))}
    # A clock can be set back, so the order of one optimizer's steps is that of their numbers.
    times, clock, order = table["time"].to_pylist(), dict[str, float](), []
    for (optimizer, step), index in sorted(latest.items()):
        clock[optimizer] = max(clock.get(optimizer, 0.0), times[index] or 0.0)
        order.append((clock[optimizer], step, index))
    names = [field.name for field in fields(StepRow) if field.name in table.column_names]
    for chunk in table.take([index for *_, index in sorted(order)]).to_batches(4096):
        for row in chunk.to_pylist():
            known: Any = {name: row[name] for name in names}
            values = dict(row["logged"] or ()) | ({} if row["loss"] is None else {"loss": row["loss"]})
            yield StepRow(**known | {"group_lrs": row["group_lrs"] or ()}, values=values)


class _Cursor:
    """Hands out each step's rows, reading ahead only as far as it must."""

    def __init__(self, pieces: Iterator[pa.Table], arrays: Callable[[pa.Table], Arrays]) -> None:
        self._pieces, self._arrays = pieces, arrays
        self._ready: dict[tuple[str, int], list[Arrays]] = {}
        self._last: tuple[str, int] | None = None
        self._reached: dict[str, int] = {}

    def take(self, row: StepRow) -> Arrays | None:
        key = row.optimizer, row.step
        while self._reached.get(row.optimizer, -1) < row.step or self._last == key:  # a step may span two pieces
            piece = next(self._pieces, None)
            if piece is None:
                break
            if piece.num_rows:
                self._split(piece)
        parts = self._ready.pop(key, None)
        if parts is None or len(parts) == 1:
            return parts[0] if parts else None
        return tuple(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))

    def _split(self, piece: pa.Table) -> None:
        optimizers, steps = piece["optimizer"].combine_chunks().dictionary_encode(), piece["step"].to_numpy()
        codes, labels, arrays = optimizers.indices.to_numpy(), optimizers.dictionary.to_pylist(), self._arrays(piece)
        cuts = np.flatnonzero((np.diff(steps) != 0) | (np.diff(codes) != 0)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(steps)]):
            self._last = optimizer, step = labels[codes[start]], int(steps[start])
            self._reached[optimizer] = step
            self._ready.setdefault(self._last, []).append(tuple(array[..., start:stop] for array in arrays))


class _Coder:
    """Turns a text column into the vocabulary's numbers. Most pieces repeat the last one's words."""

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


def _stat_arrays(piece: pa.Table, names: _Coder, scopes: _Coder, items: _Coder) -> Arrays:
    keys = [piece["vpp_stage"].to_numpy(), names(piece["name"]), scopes(piece["scope"])]
    keys += [_filled(piece["micro_step"], -1), _filled(piece["call"], -1), items(piece["item"])]
    values = np.empty((len(schema.STAT_VALUES), piece.num_rows), np.int64)
    for row, name in enumerate(schema.STAT_VALUES):
        is_float = schema.MIN <= row <= schema.NORM
        values[row] = piece[name].to_numpy().view(np.int64) if is_float else _filled(piece[name], int(name == "numel"))
    if piece["zeros"].null_count:  # an import may lack counts
        values[schema.ZEROS] = np.where(piece["norm"].to_numpy() == 0, values[schema.NUMEL], values[schema.ZEROS])
    return np.array(keys, np.int32), values


def _signal_arrays(piece: pa.Table, names: _Coder) -> Arrays:
    values = np.array([piece[name].to_numpy() for name in schema.SIGNAL_VALUES], np.float64)
    return (
        np.array([piece["vpp_stage"].to_numpy(), names(piece["name"])], np.int32),
        values,
        piece["sampled"].to_numpy(),
    )


def _detail_arrays(table: str, piece: pa.Table) -> Arrays:
    columns = (piece[name].to_pylist() for name in ROWS[table]._fields)
    return (np.fromiter(map(ROWS[table]._make, zip(*columns, strict=True)), object, piece.num_rows),)
