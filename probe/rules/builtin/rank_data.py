"""Ranks that should each have their own part of the data."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainprobe.core.schema.findings import Finding
from trainprobe.core.shards import spoken
from trainprobe.rules.builtin.ranks import Job, Rank, RankRule


@dataclass
class SameBatchOnRanks(RankRule):
    """Ranks that hold different parts of a layer share their batch on purpose."""

    id = "same_batch_on_ranks"
    least_steps = 3
    order = 1000
    advice = "Give each rank its own part of the data, with a DistributedSampler or a seed that depends on the rank."
    blind = "no batch was seen on two ranks that train the same weights"

    steps: int = 3

    def can_see(self, job: Job, optimizer: str) -> bool:
        return any(ranks[0].series[optimizer].batches.any() for ranks in self._data_parallel(job, optimizer))

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        for ranks in self._data_parallel(job, optimizer):
            steps, stack = job.aligned(optimizer, ranks)
            batches = stack(lambda series: series.batches)
            seen = np.flatnonzero(batches.all(axis=0))[: 4 * self.steps]
            alike: dict[bytes, list[int]] = {}
            for rank, row in zip(ranks, batches[:, seen], strict=True):
                if len(set(row.tolist())) >= self.steps:  # else it is one batch, over and over
                    alike.setdefault(row.tobytes(), []).append(rank.number)
            for same in (same for same in alike.values() if len(same) > 1):
                message = f"{spoken(set(same))} are given the same batches, so all but one of them add nothing"
                yield self.at(optimizer, steps[seen[self.steps - 1]], same[1], message, ranks=len(same))

    def _data_parallel(self, job: Job, optimizer: str) -> list[list[Rank]]:
        groups: dict[object, list[Rank]] = {}
        for ranks in job.peers(optimizer):
            weights = job.aligned(optimizer, ranks)[1](lambda series: series.weights)
            for rank, own in zip(ranks, weights, strict=True):
                if rank.fully_sharded or own[:1].any():
                    groups.setdefault((rank.model_part, rank.fully_sharded or int(own[0])), []).append(rank)
        return [ranks for ranks in groups.values() if len(ranks) > 1]
