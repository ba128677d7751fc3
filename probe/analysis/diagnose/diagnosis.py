"""The offline verdict: the rules, run over the stored rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from trainprobe.analysis import progress
from trainprobe.analysis.diagnose.digest import Digest, Replicas, calls_in
from trainprobe.analysis.diagnose.endings import outcome_of
from trainprobe.analysis.diagnose.ranks import SHARDS_MISSING, CrossRankChecks, in_common_steps
from trainprobe.analysis.diagnose.replay import batches
from trainprobe.analysis.parallel import TaskRunner, rows_in, run_serially
from trainprobe.analysis.shard_map import ShardMap
from trainprobe.analysis.tables import RunTables
from trainprobe.core.config.settings import OWN_RULE, Settings
from trainprobe.core.errors import warn
from trainprobe.core.schema.audits import AUDIT_RULES
from trainprobe.core.schema.batch import StepBatch, Vocabulary
from trainprobe.core.schema.findings import REPLAY_RULE_IDS, Finding, finding_from
from trainprobe.core.schema.tables import decoded
from trainprobe.endings.record import RULES_OF_ENDINGS
from trainprobe.exporters.store.resume import earlier_run
from trainprobe.exporters.store.store import CALLS_LOST, REMOVED
from trainprobe.rules.block import MOST_ROWS, MOST_STEPS
from trainprobe.rules.builtin.ranks import Rank
from trainprobe.rules.catalogue import RANK_RULES, RULES, RuleSet
from trainprobe.rules.engine import RuleEngine, without_withdrawn
from trainprobe.rules.view import RunContext

_NOT_IMPORTED = "the imported files lack what it needs"


@dataclass(frozen=True)
class Unchecked:
    attempt: int
    rank: int
    optimizer: str
    rule: str
    reason: str
    matters: bool = True  # False if the run has nothing of what the rule is about, or has not asked for its monitor


@dataclass(frozen=True)
class Diagnosis:
    steps: int
    findings: list[Finding]
    unchecked: list[Unchecked]
    problems: list[str]
    attempts: list[int]
    optimizers: list[str]
    ending: str | None = None  # how the last attempt ended, if that was early and is no finding


@dataclass(frozen=True)
class _Task:
    """Checking one rank of one attempt. It holds no open file, so another machine can do it."""

    run: RunTables
    attempt: int
    rank: int
    manifest: dict[str, Any]
    rules: RuleSet | None
    replicas: Replicas | None  # None if there is no other rank to compare with


@dataclass
class _Verdict:
    rank: Rank
    findings: list[Finding]
    unchecked: list[Unchecked]
    steps: int
    optimizers: set[str]
    doubts: bool
    watched: set[int]  # the steps with the `collective` monitor on
    problems: list[str]


def diagnose(
    run: RunTables,
    rules: Mapping[str, Any] | bool | None = None,
    latest: bool = False,
    runner: TaskRunner = run_serially,
) -> Diagnosis:
    """`rules` takes the place of the setting that the run was recorded with. `latest` keeps to its last attempt."""
    chosen = None if rules is None else RuleSet(Settings.of(None, {"rules": rules}, {"rules": RuleSet}).rules)
    manifests = {(manifest["attempt"], manifest["rank"]): manifest for manifest in run._folder.manifests()}
    seen = sorted(manifests.keys() | {(part.attempt, part.rank) for part in run._folder.parts()})
    findings, unchecked, count, optimizers = list[Finding](), [], 0, set[str]()
    ending = None
    for attempt, keys in groupby((key for key in seen if not latest or key[0] == seen[-1][0]), lambda key: key[0]):
        ours = {rank: manifests.get((attempt, rank), {}) for _, rank in keys}
        if "imported" in run.manifest:  # the other rules would read values that are not there
            chosen = RuleSet(True) if chosen is None else chosen
            chosen.thresholds = {key: given for key, given in chosen.thresholds.items() if key in run.manifest["rules"]}
        cross_rank, replicas = None, {}
        if len(ours) > 1:
            cross_rank = CrossRankChecks(
                run, attempt, stored_rules(next(iter(ours.values()))) if chosen is None else chosen
            )
            replicas = cross_rank.shard_map.replicas()
        tasks = [_Task(run, attempt, r, ours[r], chosen, replicas.get(r, {}) if cross_rank else None) for r in ours]
        with progress.reading("diagnosing", sum(rows_in(manifest) for manifest in ours.values())):
            verdicts = list(runner(_check_rank, tasks, list(map(rows_in, ours.values()))))
        run._folder.problems.update(dict.fromkeys(problem for verdict in verdicts for problem in verdict.problems))
        found = [finding for verdict in verdicts for finding in verdict.findings]
        unchecked += [blind for verdict in verdicts for blind in verdict.unchecked]
        count += max(verdict.steps for verdict in verdicts)
        optimizers.update(*(verdict.optimizers for verdict in verdicts))
        if cross_rank is not None:
            ranks = _ranks(cross_rank, verdicts, ours)
            more, blind = cross_rank.compare(ranks)
            unchecked += [Unchecked(attempt, ranks[0].number, *one) for one in blind]
            whole = cross_rank.on_whole_tensors() if any(verdict.doubts for verdict in verdicts) else []
            found = cross_rank.fold(found + more + whole)
        elif (next(iter(ours.values())).get("world_size") or 1) > 1:
            unchecked += [Unchecked(attempt, min(ours), "0", rule, "only one rank was recorded") for rule in RANK_RULES]
            whole_rules = [
                key for key, rule in RULES.items() if rule.needs_whole and ShardMap(run, attempt).lacks_shards()
            ]
            unchecked += [Unchecked(attempt, min(ours), "0", rule, SHARDS_MISSING) for rule in whole_rules]
        outcome = outcome_of(run, attempt, list(ours.values()))
        findings, ending = findings + found + outcome.findings, outcome.headline
    findings.sort(key=lambda finding: (finding.attempt, finding.step, finding.rule not in AUDIT_RULES.values()))
    if "imported" in run.manifest:
        unchecked = [
            one if one.rule in run.manifest["rules"] else replace(one, reason=_NOT_IMPORTED) for one in unchecked
        ]
    return Diagnosis(
        count, findings, unchecked, run.problems, sorted({key[0] for key in seen}), sorted(optimizers), ending
    )


def _ranks(cross_rank: CrossRankChecks, verdicts: list[_Verdict], manifests: dict[int, dict[str, Any]]) -> list[Rank]:
    describe_ranks(cross_rank, ranks := [verdict.rank for verdict in verdicts])
    if any(manifest.get("changes") for manifest in manifests.values()):
        in_common_steps(ranks, [verdict.watched for verdict in verdicts])
    return ranks


def describe_ranks(cross_rank: CrossRankChecks, ranks: list[Rank]) -> None:
    """What part of the model each holds."""
    table = cross_rank.shard_map.table
    parts = table.drop_duplicates(["rank", "model_part"]).groupby("rank")["model_part"].agg(tuple)
    sharded = set(table.loc[table["shard"] != "", "rank"].tolist())
    # Tensor parallelism leaves norms whole, or cuts some matrices along their second axis.
    is_fsdp = table["placement"].fillna("").str.fullmatch(r"FSDP.*|(Replicate\(\),? ?)?Shard\((dim=)?0\)")
    fully_sharded = is_fsdp.groupby(table["rank"]).all()
    for rank in ranks:
        rank.fully_sharded = bool(fully_sharded.get(rank.number, False))
        rank.sharded = rank.number in sharded
        rank.model_part = tuple(sorted(part for part in parts.get(rank.number, ()) if not part.startswith("experts")))


def _check_rank(task: _Task, damaged: bool = False) -> _Verdict:
    """Where files are `damaged`, a step with no rows has lost them. Otherwise it had no such tensors."""

    def scan(table: str) -> Any:
        return task.run._coded(table, None, rank=task.rank, attempt=task.attempt)

    stored, vocabulary = task.manifest.get("settings", {}), Vocabulary()
    in_force = stored_rules(task.manifest) if task.rules is None else task.rules
    context = RunContext(task.attempt, task.rank, earlier_run(task.run.path, task.attempt, task.rank))
    context.world_size, context.has_ended = task.manifest.get("world_size") or 1, bool(task.manifest.get("finished"))
    engine = RuleEngine(
        in_force, stored.get("accumulation_steps"), vocabulary, context, lambda message, _: warn(message)
    )
    found, checked, watched, digests = list[Finding](), set(), set(), dict[str, Digest]()
    any_bare, unstepped = False, set[str]()
    waiting, rows = list[StepBatch](), 0
    for batch in batches(scan, vocabulary, bool(task.manifest.get("finished"))):
        if len(waiting) >= MOST_STEPS or rows >= MOST_ROWS:
            found, waiting, rows = found + engine.steps(waiting), [], 0
        waiting.append(batch)
        rows += batch.stats.shape[1] + len(batch.pass_stats)
        if batch.unfinished:
            unstepped.add(batch.row.optimizer)
            continue
        row, bare = batch.row, not batch.stats.size and not len(batch.pass_stats)
        any_bare |= bare
        if bare and damaged:
            batch.open_row.set(
                monitors=[
                    "none",
                    *{*(row.monitors or ())} & {"collective", "attention", "slices", "router", "data", "loss"},
                ]
            )
        else:
            checked.add((row.optimizer, row.step))
        if task.replicas is not None:
            if row.optimizer not in digests:
                digests[row.optimizer] = Digest(row.optimizer, task.replicas, vocabulary)
            digests[row.optimizer].add(batch)
            watched.update([row.step] * ("collective" in (row.monitors or ())))
    if any_bare and not damaged and any(f"stats/rank={task.rank}/" in problem for problem in task.run.problems):
        return _check_rank(task, damaged=True)
    found += engine.steps(waiting) + engine.finish()
    # What cannot be worked out again is taken as it was found live: the user's own rules, and steps since lost.
    again = {(finding.optimizer, finding.rule) for finding in found}
    for live in (live for chunk in scan("findings") for live in chunk.to_pylist()):
        lost = (live["optimizer"], live["step"]) not in checked and live["rule"] in in_force.thresholds
        if (
            live["rule"] not in RULES_OF_ENDINGS
            and (live["optimizer"], live["rule"]) not in again
            and (lost or live["rule"] in REPLAY_RULE_IDS or (task.rules is None and live["rule"] not in RULES))
        ):
            found.append(finding_from(live | {"advice": live["advice"] or ""}))
    rank = Rank(task.rank, (), {optimizer: digest.series() for optimizer, digest in digests.items()})
    rank.silent, rank.finished = bool(task.manifest.get("silent")), bool(task.manifest.get("finished"))
    complete = all(gap.reason not in (CALLS_LOST, REMOVED) for gap in task.manifest.get("gaps", ()))
    if task.replicas is not None and complete and (watched or "collective" in stored.get("monitors", ())):
        rank.calls = calls_in(map(decoded, scan("collectives")))
    unchecked = [Unchecked(task.attempt, task.rank, *blind) for blind in engine.unchecked()]
    return _Verdict(
        rank,
        without_withdrawn(found),
        unchecked,
        len(checked),
        {key[0] for key in checked} | unstepped,
        engine.doubts,
        watched,
        task.run.problems,
    )


def stored_rules(manifest: dict[str, Any]) -> RuleSet:
    setting = manifest.get("settings", {}).get("rules", True)
    if isinstance(setting, dict):
        setting = {key: value for key, value in setting.items() if value != OWN_RULE}
    try:
        return RuleSet(setting)
    except (TypeError, ValueError) as error:
        warn(f"the run's own rules cannot be used, so the defaults are: {error}")
        return RuleSet(True)
