"""The part of the verdict that needs all ranks of an attempt."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trainprobe.analysis.diagnose.replay import batches
from trainprobe.analysis.shard_map import ShardMap
from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema
from trainprobe.core.errors import warn
from trainprobe.core.schema.batch import Vocabulary
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.tables import SCHEMAS
from trainprobe.rules.builtin.ranks import CollectiveCalls, Job, Rank
from trainprobe.rules.catalogue import RANK_RULES, RULES, RuleSet
from trainprobe.rules.engine import RuleEngine, without_withdrawn
from trainprobe.rules.folding import NO_RANK, folded
from trainprobe.rules.view import RunContext

SHARDS_MISSING = "it needs whole tensors, and some ranks' shards were not recorded"
_ROWS_AT_ONCE = 1_000_000


class CrossRankChecks:
    def __init__(self, run: RunTables, attempt: int, rules: RuleSet) -> None:
        self._run, self._attempt, self._rules = run._quiet(), attempt, rules
        self.shard_map = ShardMap(run, attempt)

    def compare(self, ranks: Sequence[Rank]) -> tuple[list[Finding], list[tuple[str, str, str]]]:
        """The findings of the rules that compare ranks, and each optimizer and rule that was blind, with why."""
        job = Job(ranks, self._replicas_at, self._call_at)
        findings, blind = [], []
        for optimizer in sorted({optimizer for rank in ranks for optimizer in rank.series}) or ["0"]:
            for key, kind in RANK_RULES.items():
                rule = kind(**self._rules.thresholds.get(key, {}))
                if key not in self._rules.thresholds:
                    blind.append((optimizer, key, "it is switched off"))
                    continue
                with np.errstate(all="ignore"):
                    found = sorted(rule.compare(job, optimizer), key=lambda finding: finding.step)[:1]
                findings += found
                blind += [] if found or rule.can_see(job, optimizer) else [(optimizer, key, rule.blind)]
            if self.shard_map.lacks_shards():
                blind += [(optimizer, key, SHARDS_MISSING) for key, rule in RULES.items() if rule.needs_whole]
        return [replace(finding, attempt=self._attempt) for finding in findings], blind

    def fold(self, findings: list[Finding]) -> list[Finding]:
        return folded(findings, self._first_with_nan)

    def _replicas_at(self, optimizer: str, step: int) -> Iterator[tuple[int, str, str, dict[int, int]]]:
        scopes = [schema.PARAM_PRE, schema.GRAD, schema.PARAM_POST]
        rows = self.shard_map.described(self._run.stats(scopes, None, step, optimizer=optimizer, attempt=self._attempt))
        rows = rows[rows.groupby(["replica_set", "scope"])["checksum"].transform("nunique") > 1]
        for _, some in rows.groupby(["replica_set", "scope"], sort=False):
            first, checksums = some.iloc[0], zip(some["rank"].tolist(), some["checksum"].tolist(), strict=True)
            yield int(first["vpp_stage"]), first["name"], first["scope"], dict(checksums)

    def _call_at(self, rank: int, step: int, number: int) -> dict[str, Any]:
        chunks = self._run._scan("collectives", step, rank, self._attempt)
        return next(dict(row) for chunk in chunks for row in chunk.to_pylist() if row["call"] == number)

    def _first_with_nan(self, finding: Finding) -> Collection[int]:
        where: Any = {"steps": finding.step, "optimizer": finding.optimizer, "attempt": self._attempt}
        losses = self._run.steps(**where).dropna(subset="loss")
        bad = losses[~np.isfinite(losses["loss"].to_numpy(float))]
        if 0 < len(bad) < len(losses):
            return set(bad["rank"].tolist())
        sent = self._run.stats(schema.COMM_IN, **where)
        sent = sent[sent["nans"] > 0]
        return set(sent.loc[sent["call"] == sent["call"].min(), "rank"].tolist())

    def on_whole_tensors(self) -> list[Finding]:
        """The findings of the rules that a shard cannot settle. This reads the gradients' rows once more."""
        rules = RuleSet(
            {"*": False} | {k: v or True for k, v in self._rules.thresholds.items() if RULES[k].needs_whole}
        )
        findings = []
        for _, described in self.shard_map.table.groupby("model_part"):
            vocabulary = Vocabulary()
            engine = RuleEngine(
                rules, None, vocabulary, RunContext(self._attempt, NO_RANK), lambda message, _: warn(message)
            )
            for batch in batches(lambda table, described=described: self._merged(table, described), vocabulary):  # type: ignore[misc]
                findings += engine.steps([batch])
        return without_withdrawn(findings)

    def _merged(self, table: str, described: pd.DataFrame) -> Iterator[pa.Table]:
        run, ranks = self._run, sorted(set(described["rank"].tolist()))
        if table == "steps":
            yield from run._scan(table, None, ranks[0], self._attempt)
        elif table == "tensors":
            whole = described.drop_duplicates("whole").assign(shard=None)
            yield _as_stored(whole.assign(shape=whole["full_shape"], step=whole["since"]), table)
        elif table == "stats":
            steps = sorted(set(run.steps(rank=ranks[0], attempt=self._attempt)["step"].tolist()))
            scopes, length = [schema.GRAD, schema.EXP_AVG_SQ], max(_ROWS_AT_ONCE // (2 * len(described)), 1)
            for start in range(0, len(steps), length):
                rows = run.stats(scopes, None, steps[start : start + length], rank=ranks, attempt=self._attempt)
                rows = self.shard_map.merge(rows)
                ours = rows["model_part"].fillna("") == described["model_part"].iloc[0]
                yield _as_stored(rows[ours & ~rows["partial"]].fillna({"checksum": 0}), table)


def _as_stored(rows: pd.DataFrame, table: str) -> pa.Table:
    return pa.Table.from_pandas(rows, SCHEMAS[table], preserve_index=False)


def in_common_steps(ranks: Sequence[Rank], watched: Sequence[set[int]]) -> None:
    """Ranks may read an edit of the config file a step apart. Leave out the calls that only some would have."""
    last = min((max(series.steps, default=-1) for rank in ranks for series in rank.series.values()), default=-1)
    common = list(set.intersection(*watched))
    for rank in ranks:
        for group, calls in (rank.calls or {}).items():
            kept = np.isin(calls.steps, common) | ((calls.steps > last) & (last in common))
            arrays: Any = calls.steps, calls.numbers, calls.forms, calls.called_s
            (rank.calls or {})[group] = CollectiveCalls(calls.ranks, *(array[kept] for array in arrays))
