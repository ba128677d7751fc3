"""The part of a diagnosis that needs all ranks of an attempt."""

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
    """Runs the rules that compare the ranks of one attempt, and those that need whole tensors instead of shards."""

    def __init__(self, run: RunTables, attempt: int, rules: RuleSet) -> None:
        self._run, self._attempt, self._rules = run._without_filter_warnings(), attempt, rules
        self.shard_map = ShardMap(run, attempt)

    def compare(self, ranks: Sequence[Rank]) -> tuple[list[Finding], list[tuple[str, str, str]]]:
        """Run the rules that compare ranks. Return findings, and (optimizer, rule, reason) for each rule not run."""
        job = Job(ranks, self._differing_replicas, self._collective_row)
        findings, unchecked = [], []
        for optimizer in sorted({optimizer for rank in ranks for optimizer in rank.series}) or ["0"]:
            for key, rule_class in RANK_RULES.items():
                rule = rule_class(**self._rules.thresholds.get(key, {}))
                if key not in self._rules.thresholds:
                    unchecked.append((optimizer, key, "it is switched off"))
                    continue
                with np.errstate(all="ignore"):
                    earliest = sorted(rule.compare(job, optimizer), key=lambda finding: finding.step)[:1]
                findings += earliest
                unchecked += [] if earliest or rule.can_see(job, optimizer) else [(optimizer, key, rule.blind)]
            if self.shard_map.lacks_shards():
                unchecked += [(optimizer, key, SHARDS_MISSING) for key, rule in RULES.items() if rule.needs_whole]
        return [replace(finding, attempt=self._attempt) for finding in findings], unchecked

    def fold(self, findings: list[Finding]) -> list[Finding]:
        """Merge the ranks' findings into one for each cause."""
        return folded(findings, self._ranks_with_first_nan)

    def _differing_replicas(self, optimizer: str, step: int) -> Iterator[tuple[int, str, str, dict[int, int]]]:
        """Yield the stage, name, scope and checksums by rank of each tensor whose replicas differ in a step."""
        scopes = [schema.PARAM_PRE, schema.GRAD, schema.PARAM_POST]
        rows = self.shard_map.described(self._run.stats(scopes, None, step, optimizer=optimizer, attempt=self._attempt))
        rows = rows[rows.groupby(["replica_set", "scope"])["checksum"].transform("nunique") > 1]
        for _, replicas in rows.groupby(["replica_set", "scope"], sort=False):
            first, checksums = (
                replicas.iloc[0],
                zip(replicas["rank"].tolist(), replicas["checksum"].tolist(), strict=True),
            )
            yield int(first["vpp_stage"]), first["name"], first["scope"], dict(checksums)

    def _collective_row(self, rank: int, step: int, number: int) -> dict[str, Any]:
        """Return the row of `collectives` for the call with this number, on a rank and in a step."""
        chunks = self._run._scan("collectives", step, rank, self._attempt)
        return next(dict(row) for chunk in chunks for row in chunk.to_pylist() if row["call"] == number)

    def _ranks_with_first_nan(self, finding: Finding) -> Collection[int]:
        """Return the ranks where a finding's NaN began: those with a non-finite loss, or else the first to send NaN to
        a collective.
        """
        filters: Any = {"steps": finding.step, "optimizer": finding.optimizer, "attempt": self._attempt}
        losses = self._run.steps(**filters).dropna(subset="loss")
        nonfinite = losses[~np.isfinite(losses["loss"].to_numpy(float))]
        if 0 < len(nonfinite) < len(losses):
            return set(nonfinite["rank"].tolist())
        sent = self._run.stats(schema.COMM_IN, **filters)
        sent = sent[sent["nans"] > 0]
        return set(sent.loc[sent["call"] == sent["call"].min(), "rank"].tolist())

    def on_whole_tensors(self) -> list[Finding]:
        """Read the gradients again with their shards merged, and return what the rules that need whole tensors find."""
        rules = RuleSet(
            {"*": False}
            | {
                rule_id: thresholds or True
                for rule_id, thresholds in self._rules.thresholds.items()
                if RULES[rule_id].needs_whole
            }
        )
        findings = []
        for _, tensors in self.shard_map.table.groupby("model_part"):
            vocabulary = Vocabulary()
            engine = RuleEngine(
                rules, None, vocabulary, RunContext(self._attempt, NO_RANK), lambda message, _: warn(message)
            )
            for batch in batches(lambda table, tensors=tensors: self._whole_tensor_chunks(table, tensors), vocabulary):  # type: ignore[misc]
                findings += engine.steps([batch])
        return without_withdrawn(findings)

    def _whole_tensor_chunks(self, table: str, tensors: pd.DataFrame) -> Iterator[pa.Table]:
        """Yield a table's chunks for one part of the model as if a single rank had recorded its tensors whole."""
        run, ranks = self._run, sorted(set(tensors["rank"].tolist()))
        if table == "steps":
            yield from run._scan(table, None, ranks[0], self._attempt)
        elif table == "tensors":
            whole = tensors.drop_duplicates("whole").assign(shard=None)
            yield _to_stored_schema(whole.assign(shape=whole["full_shape"], step=whole["since"]), table)
        elif table == "stats":
            steps = sorted(set(run.steps(rank=ranks[0], attempt=self._attempt)["step"].tolist()))
            scopes, steps_at_once = [schema.GRAD, schema.EXP_AVG_SQ], max(_ROWS_AT_ONCE // (2 * len(tensors)), 1)
            for start in range(0, len(steps), steps_at_once):
                rows = run.stats(scopes, None, steps[start : start + steps_at_once], rank=ranks, attempt=self._attempt)
                rows = self.shard_map.merge(rows)
                is_in_part = rows["model_part"].fillna("") == tensors["model_part"].iloc[0]
                yield _to_stored_schema(rows[is_in_part & ~rows["partial"]].fillna({"checksum": 0}), table)


def _to_stored_schema(rows: pd.DataFrame, table: str) -> pa.Table:
    """Convert a DataFrame to an Arrow table with the stored schema of `table`."""
    return pa.Table.from_pandas(rows, SCHEMAS[table], preserve_index=False)


def in_common_steps(ranks: Sequence[Rank], collective_steps: Sequence[set[int]]) -> None:
    """Drop each rank's collective calls from the steps in which not every rank had the `collective` monitor on.

    Ranks may read an edit of the config file a step apart.
    """
    last_common_step = min(
        (max(series.steps, default=-1) for rank in ranks for series in rank.series.values()), default=-1
    )
    common_steps = list(set.intersection(*collective_steps))
    for rank in ranks:
        for group, calls in (rank.calls or {}).items():
            is_kept = np.isin(calls.steps, common_steps) | (
                (calls.steps > last_common_step) & (last_common_step in common_steps)
            )
            arrays: Any = calls.steps, calls.numbers, calls.forms, calls.called_s
            (rank.calls or {})[group] = CollectiveCalls(calls.ranks, *(array[is_kept] for array in arrays))
