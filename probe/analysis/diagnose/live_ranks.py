"""The rules that compare ranks, on a run that is still being written. Each look reads only the new steps."""

import glob
import threading
import time
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from trainprobe.analysis.diagnose.diagnosis import describe_ranks, stored_rules
from trainprobe.analysis.diagnose.digest import Digest, Replicas
from trainprobe.analysis.diagnose.ranks import CrossRankChecks
from trainprobe.analysis.diagnose.replay import batches
from trainprobe.analysis.tables import RunTables
from trainprobe.core.errors import describe
from trainprobe.core.schema.batch import Vocabulary
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.builtin.ranks import Rank

_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 30.0
_NEVER = 1 << 62
_NEEDED = ("steps", "stats", "batches")


class LiveRanks:
    """Collectives are left to `diagnose`, since a live rank's are always a little behind another's."""

    def __init__(self, run: RunTables, attempt: int) -> None:
        self._run, self.attempt = run._quiet(), attempt
        self._replicas: object = None
        self._told: set[tuple[str, str]] = set()

    def follow(self, ended: threading.Event) -> Iterator[Finding]:
        """With one more look after the end."""
        is_last = False
        while not is_last:
            is_last, began = ended.is_set(), time.monotonic()
            yield from self.look()
            ended.wait(min(max(_PAUSE_S, 3 * (time.monotonic() - began)), _LONGEST_PAUSE_S))

    def look(self) -> list[Finding]:
        """The findings that no earlier look has given."""
        manifests = [one for one in self._run._folder.manifests() if one["attempt"] == self.attempt]
        if len(manifests) < 2:
            return []
        checks = CrossRankChecks(self._run, self.attempt, stored_rules(manifests[0]))
        if (replicas := checks.shard_map.replicas()) != self._replicas:  # a rank or a tensor has joined
            self._replicas, self._vocabulary = replicas, Vocabulary()
            self._digests: dict[tuple[int, str], Digest] = {}
            self._next: dict[tuple[int, str], int] = {}
        # Rows are written a step at a time, so the steps that are listed now are whole.
        steps = self._run.steps(
            range(min(self._next.values(), default=0) if self._has_all(checks) else 0, _NEVER), attempt=self.attempt
        )
        newest = steps.groupby(["rank", "optimizer"], as_index=False, observed=True)[["step"]].max()
        for rank, optimizer, last in newest.itertuples(index=False, name=None):
            self._read(rank, optimizer, last, replicas.get(rank, {}))
        ranks = [Rank(one["rank"], ()) for one in manifests]
        for rank in ranks:
            rank.series = {key[1]: one.series() for key, one in self._digests.items() if key[0] == rank.number}
        describe_ranks(checks, ranks)
        news = [one for one in checks.fold(checks.compare(ranks)[0]) if (one.optimizer, one.rule) not in self._told]
        self._told.update((one.optimizer, one.rule) for one in news)
        return news

    def _has_all(self, checks: CrossRankChecks) -> bool:
        table = checks.shard_map.table
        return self._next.keys() >= set(zip(table["rank"].tolist(), table["optimizer"].tolist(), strict=True))

    def _read(self, rank: int, optimizer: str, last: int, replicas: Replicas) -> None:
        key = rank, optimizer
        if span := range(self._next.get(key, 0), last + 1):
            for batch in batches(partial(self._scan, span, rank, optimizer), self._vocabulary):
                if not batch.unfinished:
                    if key not in self._digests:
                        self._digests[key] = Digest(optimizer, replicas, self._vocabulary)
                    self._digests[key].add(batch)
            self._next[key] = span.stop

    def _scan(self, steps: range, rank: int, optimizer: str, table: str) -> Iterator[pa.Table]:
        if table not in _NEEDED:
            return iter(())
        return self._run._coded(table, None, steps, rank, self.attempt, optimizer=glob.escape(optimizer))


class RankWatch:
    """Compares the ranks of a live attempt in a thread of its own, since a first look at a long run takes a while."""

    def __init__(self, run: RunTables, attempt: int) -> None:
        self.attempt, self.findings = attempt, list[Finding]()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._compare, args=(run,), daemon=True)
        self._thread.start()

    def stop(self, wait: bool = False) -> None:
        """End the thread after one more look."""
        self._ended.set()
        if wait:
            self._thread.join()

    def _compare(self, run: RunTables) -> None:
        try:
            for finding in LiveRanks(run, self.attempt).follow(self._ended):
                self.findings.append(finding)
        except Exception as error:  # noqa: BLE001 - the rest of the view goes on
            run._folder.report(f"the ranks are no longer compared: {describe(error)}")
