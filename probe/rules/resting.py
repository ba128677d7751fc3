"""Fills in frozen weights, which are read in rotation, so that rules see each in every step as it was last read."""

from dataclasses import dataclass, fields

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int32s, Int64s
from trainprobe.core.schema.batch import StepBatch, Vocabulary

_MOST_LAYOUTS = 128
_FIELDS = [field.name for field in fields(StepBatch)]


class CompletedBatch(StepBatch):
    """A step with rows added for the frozen weights not read in it. Those are not stored or shown to a user's rule."""

    __slots__ = ("last_read", "measured")
    measured: StepBatch
    last_read: tuple[dict[tuple[int, int], int], Int64s]  # each frozen weight's index, and the step of its last read


@dataclass(frozen=True)
class _Layout:
    """Where the frozen weights are among the rows of one step."""

    before: tuple[Int64s, Int64s]  # their rows of `param_pre`, and the weights' indices
    after: tuple[Int64s, Int64s]
    others: Int64s
    signals: tuple[Int64s, Int64s]
    other_signals: Int64s


class RestingWeights:
    """Remembers the last statistics of one optimizer's frozen weights."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._scopes = vocabulary.scopes.codes([schema.PARAM_PRE, schema.PARAM_POST]).tolist()
        self._indices: dict[tuple[int, int], int] = {}  # by stage and name
        self._stats, self._read_at = np.empty((len(schema.STAT_VALUES), 0), np.int64), np.empty(0, np.int64)
        self._layouts: dict[bytes, _Layout] = {}

    def completed(self, batch: StepBatch) -> StepBatch:
        """Return the step with a row for every frozen weight read so far, using the last statistics of unread ones."""
        if batch.tensors or batch.row.reconfigured:
            self._update_frozen_list(batch)
        if not self._indices or "param" not in (batch.row.monitors or ("param",)) or batch.unfinished:
            return batch
        layout, completed = self._layout(batch), CompletedBatch(*[getattr(batch, name) for name in _FIELDS])
        completed.measured, completed.last_read, snapshots = batch, (self._indices, self._read_at.copy()), []
        for rows, indices in (layout.before, layout.after):
            self._stats[:, indices], self._read_at[indices] = batch.stats[:, rows], batch.row.step
            snapshots.append(self._stats.copy())
        ever_read = np.flatnonzero(self._read_at >= 0)
        keys = self._keys[:, ever_read]
        before, after = (np.vstack([keys, np.full(len(ever_read), scope, np.int32)]) for scope in self._scopes)
        completed.stat_keys = np.hstack([before, batch.stat_keys[:, layout.others], after])
        completed.stats = np.hstack(
            [snapshots[0][:, ever_read], batch.stats[:, layout.others], snapshots[1][:, ever_read]]
        )
        signals = np.full((len(schema.SIGNAL_VALUES), len(self._indices)), np.nan)
        signals[:, layout.signals[1]] = batch.signals[:, layout.signals[0]]
        completed.signal_keys = np.hstack([self._keys, batch.signal_keys[:, layout.other_signals]])
        completed.signals = np.hstack([signals, batch.signals[:, layout.other_signals]])
        return completed

    def _update_frozen_list(self, batch: StepBatch) -> None:
        """Update which weights are frozen from the step's tensor descriptions, keeping their known statistics."""
        old_indices, code = {} if batch.row.reconfigured else self._indices, self._vocabulary.names.code
        trainable_by_key = {(row.vpp_stage, code(row.name)): row.trainable for row in batch.tensors}
        still_frozen = [key for key in old_indices if key not in trainable_by_key]
        frozen = [*still_frozen, *(key for key, is_trainable in trainable_by_key.items() if not is_trainable)]
        sources = np.array([old_indices.get(key, -1) for key in frozen], np.int64)
        self._stats = np.hstack([self._stats, np.zeros((len(self._stats), 1), np.int64)])[:, sources]
        self._read_at = np.append(self._read_at, -1)[sources]
        self._indices, self._layouts = {key: index for index, key in enumerate(frozen)}, {}
        self._keys: Int32s = np.array(frozen, np.int32).reshape(-1, 2).T

    def _layout(self, batch: StepBatch) -> _Layout:
        """Return which of the step's rows belong to frozen weights. The result is cached by the rows' keys."""
        if (key := batch.stat_keys.tobytes() + batch.signal_keys.tobytes()) not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            stat_indices, signal_indices = (
                np.array([self._indices.get(name, -1) for name in zip(*keys[:2].tolist(), strict=True)], np.int64)
                for keys in (batch.stat_keys, batch.signal_keys)
            )
            before, after = ((stat_indices >= 0) & (batch.stat_keys[2] == scope) for scope in self._scopes)
            self._layouts[key] = _Layout(
                (np.flatnonzero(before), stat_indices[before]),
                (np.flatnonzero(after), stat_indices[after]),
                np.flatnonzero(~before & ~after),
                (np.flatnonzero(signal_indices >= 0), signal_indices[signal_indices >= 0]),
                np.flatnonzero(signal_indices < 0),
            )
        return self._layouts[key]
