"""Running the rules that compare ranks on a run that is still being written. Each check reads only the new steps."""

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
_BEYOND_ANY_STEP = 1 << 62
_NEEDED_TABLES = ("steps", "stats", "batches")


class LiveRanks:
    """Compares the ranks of a live attempt incrementally.

    Collectives are left to `diagnose`, since one live rank's are always a little behind another's.
    """

    def __init__(self, run: RunTables, attempt: int) -> None:
        self._run, self.attempt = run._without_filter_warnings(), attempt
        self._replicas: object = None
        self._reported: set[tuple[str, str]] = set()

    def follow(self, ended: threading.Event) -> Iterator[Finding]:
        """Compare the ranks every few seconds until `ended` is set, and once more after that. Yield new findings."""
        is_last = False
        while not is_last:
            is_last, began = ended.is_set(), time.monotonic()
            yield from self.look()
            ended.wait(min(max(_PAUSE_S, 3 * (time.monotonic() - began)), _LONGEST_PAUSE_S))

    def look(self) -> list[Finding]:
        """Read the new steps, compare the ranks, and return the findings that no earlier call has returned."""
        manifests = [manifest for manifest in self._run._folder.manifests() if manifest["attempt"] == self.attempt]
        if len(manifests) < 2:
            return []
        checks = CrossRankChecks(self._run, self.attempt, stored_rules(manifests[0]))
        if (replicas := checks.shard_map.replicas()) != self._replicas:  # a rank or a tensor has joined
            self._replicas, self._vocabulary = replicas, Vocabulary()
            self._digests: dict[tuple[int, str], Digest] = {}
            self._next_step: dict[tuple[int, str], int] = {}
        # Rows are written a step at a time, so the steps that are listed now are whole.
        steps = self._run.steps(
            range(
                min(self._next_step.values(), default=0) if self._has_read_every_rank(checks) else 0, _BEYOND_ANY_STEP
            ),
            attempt=self.attempt,
        )
        newest = steps.groupby(["rank", "optimizer"], as_index=False, observed=True)[["step"]].max()
        for rank, optimizer, last in newest.itertuples(index=False, name=None):
            self._digest_new_steps(rank, optimizer, last, replicas.get(rank, {}))
        ranks = [Rank(manifest["rank"], ()) for manifest in manifests]
        for rank in ranks:
            rank.series = {key[1]: digest.series() for key, digest in self._digests.items() if key[0] == rank.number}
        describe_ranks(checks, ranks)
        new_findings = [
            finding
            for finding in checks.fold(checks.compare(ranks)[0])
            if (finding.optimizer, finding.rule) not in self._reported
        ]
        self._reported.update((finding.optimizer, finding.rule) for finding in new_findings)
        return new_findings

    def _has_read_every_rank(self, checks: CrossRankChecks) -> bool:
        """Return whether steps have been read for every rank and optimizer that has tensors."""
        table = checks.shard_map.table
        return self._next_step.keys() >= set(zip(table["rank"].tolist(), table["optimizer"].tolist(), strict=True))

    def _digest_new_steps(self, rank: int, optimizer: str, last: int, replicas: Replicas) -> None:
        """Add the unread steps of a rank and optimizer, up to `last`, to their digest."""
        key = rank, optimizer
        if span := range(self._next_step.get(key, 0), last + 1):
            for batch in batches(partial(self._scan, span, rank, optimizer), self._vocabulary):
                if not batch.unfinished:
                    if key not in self._digests:
                        self._digests[key] = Digest(optimizer, replicas, self._vocabulary)
                    self._digests[key].add(batch)
            self._next_step[key] = span.stop

    def _scan(self, steps: range, rank: int, optimizer: str, table: str) -> Iterator[pa.Table]:
        """Return a table's chunks for these steps of a rank and optimizer, or none if digests do not need it."""
        if table not in _NEEDED_TABLES:
            return iter(())
        return self._run._scan_encoded(table, None, steps, rank, self.attempt, optimizer=glob.escape(optimizer))


class RankWatch:
    """Compares the ranks of a live attempt in a background thread, and appends what it finds to `findings`.

    A thread is used because the first comparison of a long run takes a while.
    """

    def __init__(self, run: RunTables, attempt: int) -> None:
        self.attempt, self.findings = attempt, list[Finding]()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._collect_findings, args=(run,), daemon=True)
        self._thread.start()

    def stop(self, wait: bool = False) -> None:
        """Have the thread compare the ranks once more and end. With `wait`, block until it has."""
        self._ended.set()
        if wait:
            self._thread.join()

    def _collect_findings(self, run: RunTables) -> None:
        """Append findings as the ranks are compared, until `stop`. An error is listed among the run's problems."""
        try:
            for finding in LiveRanks(run, self.attempt).follow(self._ended):
                self.findings.append(finding)
        except Exception as error:  # noqa: BLE001 - the rest of the view goes on
            run._folder.report(f"the ranks are no longer compared: {describe(error)}")
