"""Frozen weights are read in turns. Rules are shown each of them in every step, as it was last read."""

from dataclasses import dataclass, fields

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int32s, Int64s
from trainprobe.core.schema.batch import StepBatch, Vocabulary

_MOST_LAYOUTS = 128
_FIELDS = [field.name for field in fields(StepBatch)]


class CompletedBatch(StepBatch):
    """A step with the rows of its resting weights filled in. Those are not stored, nor shown to a user's rule."""

    __slots__ = ("last_read", "measured")
    measured: StepBatch
    last_read: tuple[dict[tuple[int, int], int], Int64s]  # each frozen weight's index, and its last read before


@dataclass(frozen=True)
class _Layout:
    """Where the frozen weights are among the rows of one step."""

    before: tuple[Int64s, Int64s]  # their rows of `param_pre`, and the weights' indices
    after: tuple[Int64s, Int64s]
    others: Int64s
    signals: tuple[Int64s, Int64s]
    other_signals: Int64s


class RestingWeights:
    """The frozen weights of one optimizer's steps."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._scopes = vocabulary.scopes.codes([schema.PARAM_PRE, schema.PARAM_POST]).tolist()
        self._indices: dict[tuple[int, int], int] = {}  # by stage and name
        self._stats, self._read_at = np.empty((len(schema.STAT_VALUES), 0), np.int64), np.empty(0, np.int64)
        self._layouts: dict[bytes, _Layout] = {}

    def completed(self, batch: StepBatch) -> StepBatch:
        if batch.tensors or batch.row.reconfigured:
            self._describe(batch)
        if not self._indices or "param" not in (batch.row.monitors or ("param",)) or batch.unfinished:
            return batch
        layout, made = self._layout(batch), CompletedBatch(*[getattr(batch, name) for name in _FIELDS])
        made.measured, made.last_read, moments = batch, (self._indices, self._read_at.copy()), []
        for rows, indices in (layout.before, layout.after):
            self._stats[:, indices], self._read_at[indices] = batch.stats[:, rows], batch.row.step
            moments.append(self._stats.copy())
        known = np.flatnonzero(self._read_at >= 0)
        keys = self._keys[:, known]
        before, after = (np.vstack([keys, np.full(len(known), scope, np.int32)]) for scope in self._scopes)
        made.stat_keys = np.hstack([before, batch.stat_keys[:, layout.others], after])
        made.stats = np.hstack([moments[0][:, known], batch.stats[:, layout.others], moments[1][:, known]])
        signals = np.full((len(schema.SIGNAL_VALUES), len(self._indices)), np.nan)
        signals[:, layout.signals[1]] = batch.signals[:, layout.signals[0]]
        made.signal_keys = np.hstack([self._keys, batch.signal_keys[:, layout.other_signals]])
        made.signals = np.hstack([signals, batch.signals[:, layout.other_signals]])
        return made

    def _describe(self, batch: StepBatch) -> None:
        earlier, code = {} if batch.row.reconfigured else self._indices, self._vocabulary.names.code
        trains = {(row.vpp_stage, code(row.name)): row.trainable for row in batch.tensors}
        kept = [key for key in earlier if key not in trains]
        frozen = [*kept, *(key for key, is_trainable in trains.items() if not is_trainable)]
        sources = np.array([earlier.get(key, -1) for key in frozen], np.int64)
        self._stats = np.hstack([self._stats, np.zeros((len(self._stats), 1), np.int64)])[:, sources]
        self._read_at = np.append(self._read_at, -1)[sources]
        self._indices, self._layouts = {key: index for index, key in enumerate(frozen)}, {}
        self._keys: Int32s = np.array(frozen, np.int32).reshape(-1, 2).T

    def _layout(self, batch: StepBatch) -> _Layout:
        if (key := batch.stat_keys.tobytes() + batch.signal_keys.tobytes()) not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            of_stats, of_signals = (
                np.array([self._indices.get(name, -1) for name in zip(*keys[:2].tolist(), strict=True)], np.int64)
                for keys in (batch.stat_keys, batch.signal_keys)
            )
            before, after = ((of_stats >= 0) & (batch.stat_keys[2] == scope) for scope in self._scopes)
            self._layouts[key] = _Layout(
                (np.flatnonzero(before), of_stats[before]),
                (np.flatnonzero(after), of_stats[after]),
                np.flatnonzero(~before & ~after),
                (np.flatnonzero(of_signals >= 0), of_signals[of_signals >= 0]),
                np.flatnonzero(of_signals < 0),
            )
        return self._layouts[key]
