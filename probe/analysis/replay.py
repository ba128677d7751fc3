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
    stats = _Cursor(scan("stats"), lambda piece: _stat_arrays(piece, vocabulary))
    signals = _Cursor(scan("signals"), lambda piece: _signal_arrays(piece, vocabulary))
    details = {table: _Cursor(scan(table), partial(_detail_arrays, table)) for table in _JUDGED_DETAILS}
    for step in _step_rows(scan):
        waiting = described.get(step.optimizer, [])
        described[step.optimizer] = [row for row in waiting if row.step > step.step]
        tensors = [row for row in waiting if row.step <= step.step]
        keys, values = stats.take(step) or (NOTHING_TRACED.keys, NOTHING_TRACED.stats)
        traced = NOTHING_TRACED
        if (in_call := (keys[3] >= 0) | (keys[4] >= 0)).any():  # of a module, or a collective
            in_pass = keys[3] >= 0
            traced, keys, values = Traced(keys[:, in_pass], values[:, in_pass]), keys[:, ~in_call], values[:, ~in_call]
        signal_keys, signal_values, sampled = signals.take(step) or _NO_SIGNALS
        rows = {table: found[0].tolist() for table, cursor in details.items() if (found := cursor.take(step))}
        yield StepBatch(step, tensors, keys[:3], values, signal_keys, signal_values, sampled, traced, rows)


def _step_rows(scan: Scan) -> Iterator[StepRow]:
    pieces = list(scan("steps"))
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
        return None if parts is None else tuple(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))

    def _split(self, piece: pa.Table) -> None:
        optimizers, steps = piece["optimizer"].combine_chunks().dictionary_encode(), piece["step"].to_numpy()
        codes, labels, arrays = optimizers.indices.to_numpy(), optimizers.dictionary.to_pylist(), self._arrays(piece)
        cuts = np.flatnonzero((np.diff(steps) != 0) | (np.diff(codes) != 0)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(steps)]):
            self._last = optimizer, step = labels[codes[start]], int(steps[start])
            self._reached[optimizer] = step
            self._ready.setdefault(self._last, []).append(tuple(array[..., start:stop] for array in arrays))


def _codes(column: pa.ChunkedArray, labels: Labels) -> Int32s:
    coded = column.combine_chunks().dictionary_encode()
    known = np.append(labels.codes(coded.dictionary.to_pylist()), np.int32(-1))
    codes: Int32s = known[coded.indices.fill_null(-1).to_numpy()]
    return codes


def _tensor_keys(piece: pa.Table, vocabulary: Vocabulary) -> list[Int32s]:
    return [piece["vpp_stage"].to_numpy(), _codes(piece["name"], vocabulary.names)]


def _stat_arrays(piece: pa.Table, vocabulary: Vocabulary) -> Arrays:
    keys = [*_tensor_keys(piece, vocabulary), _codes(piece["scope"], vocabulary.scopes)]
    keys += [piece[name].fill_null(-1).to_numpy() for name in ("micro_step", "call")]
    keys.append(_codes(piece["item"], vocabulary.items))
    return np.array(keys, np.int32), np.array([piece[name].to_numpy().view(np.int64) for name in schema.STAT_VALUES])


def _signal_arrays(piece: pa.Table, vocabulary: Vocabulary) -> Arrays:
    values = np.array([piece[name].to_numpy() for name in schema.SIGNAL_VALUES], np.float64)
    return np.array(_tensor_keys(piece, vocabulary), np.int32), values, piece["sampled"].to_numpy()


def _detail_arrays(table: str, piece: pa.Table) -> Arrays:
    columns = (piece[name].to_pylist() for name in ROWS[table]._fields)
    return (np.fromiter(map(ROWS[table]._make, zip(*columns, strict=True)), object, piece.num_rows),)
