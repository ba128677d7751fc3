"""The rule that data-parallel ranks must each get their own part of the data."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainprobe.core.schema.findings import Finding
from trainprobe.core.shards import ranks_phrase
from trainprobe.rules.builtin.ranks import Job, Rank, RankRule


@dataclass
class SameBatchOnRanks(RankRule):
    """Data-parallel ranks with identical batches. Ranks with different parts of a layer share theirs on purpose."""

    id = "same_batch_on_ranks"
    least_steps = 3
    order = 1000
    advice = "Give each rank its own part of the data, with a DistributedSampler or a seed that depends on the rank."
    blind = "no batch was seen on two ranks that train the same weights"

    steps: int = 3

    def can_see(self, job: Job, optimizer: str) -> bool:
        """Return whether batches were recorded in any group of data-parallel ranks."""
        return any(ranks[0].series[optimizer].batches.any() for ranks in self._data_parallel_groups(job, optimizer))

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        """Yield a finding for each set of data-parallel ranks whose first batches are identical."""
        for ranks in self._data_parallel_groups(job, optimizer):
            steps, stack = job.aligned(optimizer, ranks)
            batches = stack(lambda series: series.batches)
            columns = np.flatnonzero(batches.all(axis=0))[: 4 * self.steps]
            ranks_by_batches: dict[bytes, list[int]] = {}
            for rank, row in zip(ranks, batches[:, columns], strict=True):
                if len(set(row.tolist())) >= self.steps:  # else it is one batch, over and over
                    ranks_by_batches.setdefault(row.tobytes(), []).append(rank.number)
            for duplicates in (duplicates for duplicates in ranks_by_batches.values() if len(duplicates) > 1):
                message = (
                    f"{ranks_phrase(set(duplicates))} are given the same batches, so all but one of them add nothing"
                )
                yield self.rank_finding(
                    optimizer, steps[columns[self.steps - 1]], duplicates[1], message, ranks=len(duplicates)
                )

    def _data_parallel_groups(self, job: Job, optimizer: str) -> list[list[Rank]]:
        """Return the groups of two or more ranks that train the same weights, as replicas or as FSDP shards."""
        groups: dict[object, list[Rank]] = {}
        for ranks in job.peers(optimizer):
            weights = job.aligned(optimizer, ranks)[1](lambda series: series.weights)
            for rank, checksums in zip(ranks, weights, strict=True):
                if rank.fully_sharded or checksums[:1].any():
                    groups.setdefault((rank.model_part, rank.fully_sharded or int(checksums[0])), []).append(rank)
        return [ranks for ranks in groups.values() if len(ranks) > 1]
