"""Compact records of each rank's steps and collectives, which the rules that compare ranks work on."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.schema.batch import StepBatch, Vocabulary
from trainprobe.rules.builtin.ranks import CollectiveCalls, Series
from trainprobe.rules.calls import model_calls

Replicas = Mapping[tuple[str, int, str], tuple[int, ...]]
_MOST_LAYOUTS = 128
_SIZES_MAY_DIFFER = ["all_gather", "all_to_all", "gather", "scatter"]


class Digest:
    """A compact record of one optimizer's steps on one rank: times, loss, and checksums of batches and weights."""

    def __init__(self, optimizer: str, replicas: Replicas, vocabulary: Vocabulary) -> None:
        holders_by_tensor = {key[1:]: holders for key, holders in replicas.items() if key[0] == optimizer}
        self._set_by_holders = {
            holders: index for index, holders in enumerate(dict.fromkeys(holders_by_tensor.values()))
        }
        self._set_by_tensor = {
            (stage, vocabulary.names.code(name)): self._set_by_holders[holders_by_tensor[stage, name]]
            for stage, name in holders_by_tensor
        }
        self._weight_scopes = vocabulary.scopes.codes([schema.PARAM_PRE, schema.PARAM_POST]).tolist()
        self._local_grad_scope = vocabulary.scopes.code(schema.LOCAL_GRAD)
        self._names = vocabulary.names
        self._frozen_checksums: dict[
            tuple[int, int], int | None
        ] = {}  # each frozen weight's checksum when it was first read
        self._layouts: dict[bytes, tuple[Int64s, Int64s]] = {}
        self._step_values: list[tuple[Any, ...]] = []
        self._digests: list[Any] = []
        self._checksums: list[tuple[int, int]] = []

    def add(self, batch: StepBatch) -> None:
        """Record a step's times, loss, local gradient norm, and the checksums of its batches and replicated weights."""
        row, pass_stats, digests = batch.row, batch.pass_stats, np.zeros(len(self._set_by_holders) + 1, np.int64)
        if self._set_by_holders:
            np.add.at(digests, *self._replica_checksums(batch))
        norms = pass_stats.stats[schema.NORM, pass_stats.keys[2] == self._local_grad_scope].view(np.float64)
        local_grad_norm = np.hypot.reduce(norms) if len(norms) else None
        compute_s = row.compute_s if row.device_s is None else max(row.device_s, row.compute_s or 0.0)
        self._step_values.append((row.step, row.duration_s, compute_s, row.loss, local_grad_norm))
        self._digests.append(digests[:-1])
        batch_checksums = [
            call.checksum for call in model_calls(batch.details.get("batches", ())) if call.trains and call.varies
        ]
        self._checksums.append((hash(tuple(batch_checksums)) if batch_checksums else 0, row.checksum_pre or 0))

    def _replica_checksums(self, batch: StepBatch) -> tuple[Int64s, Int64s]:
        """Return two arrays for a step's rows of `stats`: each row's set of replicas, and its checksum.

        Ranks may read a frozen weight in different steps, so only a change from its first checksum counts.
        """
        for tensor in batch.tensors:
            key, self._layouts = (tensor.vpp_stage, self._names.code(tensor.name)), {}
            self._frozen_checksums.pop(key, None) if tensor.trainable else self._frozen_checksums.setdefault(key, None)
        checksums = batch.stats[schema.CHECKSUM]
        if (layout := self._layouts.get(layout_key := batch.stat_keys.tobytes())) is None:
            rows = batch.stat_keys.T.tolist()
            keys = [(stage, name) if scope in self._weight_scopes else (-1, -1) for stage, name, scope in rows]
            sets = np.array([self._set_by_tensor.get(key, -1) for key in keys], np.int64)
            layout = sets, np.array([self._frozen_checksums.get(key) or 0 for key in keys], np.int64)
            keyed_checksums = zip(keys, checksums.tolist(), strict=True)
            newly_frozen = {
                key: checksum for key, checksum in keyed_checksums if self._frozen_checksums.get(key, 0) is None
            }
            self._frozen_checksums |= newly_frozen
            self._layouts = (
                {} if newly_frozen or len(self._layouts) > _MOST_LAYOUTS else self._layouts | {layout_key: layout}
            )
        return layout[0], checksums - layout[1]

    def series(self) -> Series:
        """Return the recorded steps as arrays, in the form that the rules that compare ranks take."""
        steps, *values = zip(*self._step_values, strict=True)
        digests = dict(zip(self._set_by_holders, np.array(self._digests).T, strict=True))
        duration, compute, loss, local_grad_norm = np.array(values, np.float64)
        batches, weights = np.array(self._checksums, np.int64).T
        return Series(np.array(steps, np.int64), duration, compute, loss, local_grad_norm, batches, weights, digests)


def calls_in(chunks: Iterable[pa.Table]) -> dict[str, CollectiveCalls]:
    """Turn one rank's rows of `collectives` into the sequence of calls of each process group.

    A send or recv has one peer and is no part of its group's order, so it is left out.
    """
    parts: dict[str, list[pd.DataFrame]] = {}
    ranks: dict[str, str] = {}
    for chunk in chunks:
        rows = chunk.to_pandas()
        rows = rows[~rows["kind"].isin(["send", "recv"])]
        form = rows[["kind", "detail", "dtype"]].assign(
            numel=rows["numel"].where(~rows["kind"].isin(_SIZES_MAY_DIFFER), 0)
        )
        rows = rows.assign(form=pd.util.hash_pandas_object(form, index=False).to_numpy().view(np.int64))
        for (group, members), group_rows in rows.groupby(["process_group", "ranks"]):
            parts.setdefault(group, []).append(group_rows[["step", "call", "form", "called_s"]])
            ranks[group] = members
    tables = {group: pd.concat(frames) for group, frames in parts.items()}
    return {
        group: CollectiveCalls(ranks[group], *(rows[column].to_numpy() for column in rows))
        for group, rows in tables.items()
    }
