"""The little that comparing ranks needs of each one's rows."""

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
    """Of one optimizer's steps on one rank."""

    def __init__(self, optimizer: str, replicas: Replicas, vocabulary: Vocabulary) -> None:
        ours = {key[1:]: holders for key, holders in replicas.items() if key[0] == optimizer}
        self._sets = {holders: index for index, holders in enumerate(dict.fromkeys(ours.values()))}
        self._indices = {(stage, vocabulary.names.code(name)): self._sets[ours[stage, name]] for stage, name in ours}
        self._weights = vocabulary.scopes.codes([schema.PARAM_PRE, schema.PARAM_POST]).tolist()
        self._local = vocabulary.scopes.code(schema.LOCAL_GRAD)
        self._names = vocabulary.names
        self._firsts: dict[tuple[int, int], int | None] = {}  # each frozen weight's checksum when it was first read
        self._layouts: dict[bytes, tuple[Int64s, Int64s]] = {}
        self._rows: list[tuple[Any, ...]] = []
        self._digests: list[Any] = []
        self._checksums: list[tuple[int, int]] = []

    def add(self, batch: StepBatch) -> None:
        row, pass_stats, digests = batch.row, batch.pass_stats, np.zeros(len(self._sets) + 1, np.int64)
        if self._sets:
            np.add.at(digests, *self._checksums_of(batch))
        norms = pass_stats.stats[schema.NORM, pass_stats.keys[2] == self._local].view(np.float64)
        local = np.hypot.reduce(norms) if len(norms) else None
        own_s = row.compute_s if row.device_s is None else max(row.device_s, row.compute_s or 0.0)
        self._rows.append((row.step, row.duration_s, own_s, row.loss, local))
        self._digests.append(digests[:-1])
        given = [call.checksum for call in model_calls(batch.details.get("batches", ())) if call.trains and call.varies]
        self._checksums.append((hash(tuple(given)) if given else 0, row.checksum_pre or 0))

    def _checksums_of(self, batch: StepBatch) -> tuple[Int64s, Int64s]:
        """Return each row's set of replicas and its share of the digest.

        Ranks may read a frozen weight in different steps, so after the first time only a change of it counts.
        """
        for tensor in batch.tensors:
            key, self._layouts = (tensor.vpp_stage, self._names.code(tensor.name)), {}
            self._firsts.pop(key, None) if tensor.trainable else self._firsts.setdefault(key, None)
        checksums = batch.stats[schema.CHECKSUM]
        if (layout := self._layouts.get(form := batch.stat_keys.tobytes())) is None:
            rows = batch.stat_keys.T.tolist()
            keys = [(stage, name) if scope in self._weights else (-1, -1) for stage, name, scope in rows]
            sets = np.array([self._indices.get(key, -1) for key in keys], np.int64)
            layout = sets, np.array([self._firsts.get(key) or 0 for key in keys], np.int64)
            read = zip(keys, checksums.tolist(), strict=True)
            new = {key: checksum for key, checksum in read if self._firsts.get(key, 0) is None}
            self._firsts |= new
            self._layouts = {} if new or len(self._layouts) > _MOST_LAYOUTS else self._layouts | {form: layout}
        return layout[0], checksums - layout[1]

    def series(self) -> Series:
        steps, *values = zip(*self._rows, strict=True)
        digests = dict(zip(self._sets, np.array(self._digests).T, strict=True))
        duration, compute, loss, local = np.array(values, np.float64)
        batches, weights = np.array(self._checksums, np.int64).T
        return Series(np.array(steps, np.int64), duration, compute, loss, local, batches, weights, digests)


def calls_in(chunks: Iterable[pa.Table]) -> dict[str, CollectiveCalls]:
    """By process group. A send or recv has one peer, and is no part of the group's order."""
    parts: dict[str, list[pd.DataFrame]] = {}
    ranks: dict[str, str] = {}
    for chunk in chunks:
        rows = chunk.to_pandas()
        rows = rows[~rows["kind"].isin(["send", "recv"])]
        form = rows[["kind", "detail", "dtype"]].assign(
            numel=rows["numel"].where(~rows["kind"].isin(_SIZES_MAY_DIFFER), 0)
        )
        rows = rows.assign(form=pd.util.hash_pandas_object(form, index=False).to_numpy().view(np.int64))
        for (group, members), some in rows.groupby(["process_group", "ranks"]):
            parts.setdefault(group, []).append(some[["step", "call", "form", "called_s"]])
            ranks[group] = members
    tables = {group: pd.concat(some) for group, some in parts.items()}
    return {
        group: CollectiveCalls(ranks[group], *(rows[column].to_numpy() for column in rows))
        for group, rows in tables.items()
    }
