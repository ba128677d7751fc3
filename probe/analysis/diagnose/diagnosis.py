"""The offline diagnosis of a run: the rules, run over its stored rows."""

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
    """A rule that could not be applied to one optimizer on one rank, and why."""

    attempt: int
    rank: int
    optimizer: str
    rule: str
    reason: str
    matters: bool = True  # False if the run has nothing that the rule is about, or its monitor was not asked for


@dataclass(frozen=True)
class Diagnosis:
    """The result of running the rules over a run: the findings, the rules that were not checked, and file problems."""

    steps: int
    findings: list[Finding]
    unchecked: list[Unchecked]
    problems: list[str]
    attempts: list[int]
    optimizers: list[str]
    ending: str | None = None  # how the last attempt ended, if that was early and is no finding

    def not_checked(self, every_rule: bool = False) -> list[str]:
        """Return a line for each reason, with the rules that it kept from being checked and that matter to the run."""
        entries = [entry for entry in self.unchecked if entry.matters or every_rule]
        has_several_optimizers = len({entry.optimizer for entry in entries}) > 1
        rules_by_reason: dict[str, dict[str, None]] = {}
        for entry in entries:
            reason = f"optimizer {entry.optimizer}: " * has_several_optimizers + entry.reason
            rules_by_reason.setdefault(reason, {})[entry.rule] = None
        return [f"{', '.join(rules)}: {reason}" for reason, rules in rules_by_reason.items()]


@dataclass(frozen=True)
class _RankTask:
    """The inputs for checking one rank of one attempt. A task holds no open file, so another machine can run it."""

    run: RunTables
    attempt: int
    rank: int
    manifest: dict[str, Any]
    rules: RuleSet | None
    replicas: Replicas | None  # None if there is no other rank to compare with


@dataclass
class _RankResult:
    """The result of checking one rank alone. `doubts` says that a shard showed what only a whole tensor can prove."""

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
    """Run the rules over a stored run, on each rank and then across ranks, and explain how each attempt ended.

    `rules` replaces the setting that the run was recorded with. With `latest`, only the last attempt is checked.
    """
    rule_override = None if rules is None else RuleSet(Settings.of(None, {"rules": rules}, {"rules": RuleSet}).rules)
    manifests = {(manifest["attempt"], manifest["rank"]): manifest for manifest in run._folder.manifests()}
    attempts_and_ranks = sorted(manifests.keys() | {(part.attempt, part.rank) for part in run._folder.parts()})
    findings, unchecked, step_count, optimizers = list[Finding](), [], 0, set[str]()
    ending = None
    for attempt, keys in groupby(
        (key for key in attempts_and_ranks if not latest or key[0] == attempts_and_ranks[-1][0]), lambda key: key[0]
    ):
        rank_manifests = {rank: manifests.get((attempt, rank), {}) for _, rank in keys}
        if "imported" in run.manifest:  # the other rules would read values that are not there
            rule_override = RuleSet(True) if rule_override is None else rule_override
            rule_override.thresholds = {
                key: thresholds for key, thresholds in rule_override.thresholds.items() if key in run.manifest["rules"]
            }
        cross_rank, replicas = None, {}
        if len(rank_manifests) > 1:
            cross_rank = CrossRankChecks(
                run,
                attempt,
                stored_rules(next(iter(rank_manifests.values()))) if rule_override is None else rule_override,
            )
            replicas = cross_rank.shard_map.replicas()
        tasks = [
            _RankTask(
                run, attempt, rank, rank_manifests[rank], rule_override, replicas.get(rank, {}) if cross_rank else None
            )
            for rank in rank_manifests
        ]
        with progress.reading("diagnosing", sum(rows_in(manifest) for manifest in rank_manifests.values())):
            rank_results = list(runner(_check_rank, tasks, list(map(rows_in, rank_manifests.values()))))
        run._folder.problems.update(dict.fromkeys(problem for result in rank_results for problem in result.problems))
        attempt_findings = [finding for result in rank_results for finding in result.findings]
        unchecked += [entry for result in rank_results for entry in result.unchecked]
        step_count += max(result.steps for result in rank_results)
        optimizers.update(*(result.optimizers for result in rank_results))
        if cross_rank is not None:
            ranks = _ranks_to_compare(cross_rank, rank_results, rank_manifests)
            cross_rank_findings, unchecked_across_ranks = cross_rank.compare(ranks)
            unchecked += [Unchecked(attempt, ranks[0].number, *entry) for entry in unchecked_across_ranks]
            whole_tensor_findings = (
                cross_rank.on_whole_tensors() if any(result.doubts for result in rank_results) else []
            )
            attempt_findings = cross_rank.fold(attempt_findings + cross_rank_findings + whole_tensor_findings)
        elif (next(iter(rank_manifests.values())).get("world_size") or 1) > 1:
            unchecked += [
                Unchecked(attempt, min(rank_manifests), "0", rule, "only one rank was recorded") for rule in RANK_RULES
            ]
            whole_rules = [
                key for key, rule in RULES.items() if rule.needs_whole and ShardMap(run, attempt).lacks_shards()
            ]
            unchecked += [Unchecked(attempt, min(rank_manifests), "0", rule, SHARDS_MISSING) for rule in whole_rules]
        has_mismatch = any(finding.rule == "collective_mismatch" for finding in attempt_findings)
        outcome = outcome_of(run, attempt, list(rank_manifests.values()), has_mismatch)
        findings, ending = findings + attempt_findings + outcome.findings, outcome.headline
    findings.sort(key=lambda finding: (finding.attempt, finding.step, finding.rule not in AUDIT_RULES.values()))
    if "imported" in run.manifest:
        unchecked = [
            entry if entry.rule in run.manifest["rules"] else replace(entry, reason=_NOT_IMPORTED)
            for entry in unchecked
        ]
    return Diagnosis(
        step_count,
        findings,
        unchecked,
        run.problems,
        sorted({key[0] for key in attempts_and_ranks}),
        sorted(optimizers),
        ending,
    )


def _ranks_to_compare(
    cross_rank: CrossRankChecks, results: list[_RankResult], manifests: dict[int, dict[str, Any]]
) -> list[Rank]:
    """Return the checked ranks, ready to be compared with each other.

    Each is told its part of the model. If settings changed during the run, collectives that only some ranks recorded
    are dropped.
    """
    describe_ranks(cross_rank, ranks := [result.rank for result in results])
    if any(manifest.get("changes") for manifest in manifests.values()):
        in_common_steps(ranks, [result.watched for result in results])
    return ranks


def describe_ranks(cross_rank: CrossRankChecks, ranks: list[Rank]) -> None:
    """Set each rank's `model_part`, `sharded` and `fully_sharded` from the map of the run's shards."""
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


def _check_rank(task: _RankTask, damaged: bool = False) -> _RankResult:
    """Run the rules over one rank's stored steps, and collect what is needed to compare it with other ranks.

    With `damaged`, a step with no statistics is taken to have lost them. Otherwise it had no such tensors.
    """

    def scan(table: str) -> Any:
        """Yield the chunks of a table for the task's rank and attempt."""
        return task.run._scan_encoded(table, None, rank=task.rank, attempt=task.attempt)

    settings, vocabulary = task.manifest.get("settings", {}), Vocabulary()
    rule_set = stored_rules(task.manifest) if task.rules is None else task.rules
    context = RunContext(task.attempt, task.rank, earlier_run(task.run.path, task.attempt, task.rank))
    context.world_size, context.has_ended = task.manifest.get("world_size") or 1, bool(task.manifest.get("finished"))
    engine = RuleEngine(
        rule_set, settings.get("accumulation_steps"), vocabulary, context, lambda message, _: warn(message)
    )
    findings, checked_steps, collective_steps, digests = list[Finding](), set(), set(), dict[str, Digest]()
    any_without_stats, unstepped_optimizers = False, set[str]()
    pending_batches, pending_rows = list[StepBatch](), 0
    for batch in batches(scan, vocabulary, bool(task.manifest.get("finished"))):
        if len(pending_batches) >= MOST_STEPS or pending_rows >= MOST_ROWS:
            findings, pending_batches, pending_rows = findings + engine.steps(pending_batches), [], 0
        pending_batches.append(batch)
        pending_rows += batch.stats.shape[1] + len(batch.pass_stats)
        if batch.unfinished:
            unstepped_optimizers.add(batch.row.optimizer)
            continue
        row, has_no_stats = batch.row, not batch.stats.size and not len(batch.pass_stats)
        any_without_stats |= has_no_stats
        if has_no_stats and damaged:
            batch.open_row.set(
                monitors=[
                    "none",
                    *{*(row.monitors or ())} & {"collective", "attention", "slices", "router", "data", "loss"},
                ]
            )
        else:
            checked_steps.add((row.optimizer, row.step))
        if task.replicas is not None:
            if row.optimizer not in digests:
                digests[row.optimizer] = Digest(row.optimizer, task.replicas, vocabulary)
            digests[row.optimizer].add(batch)
            collective_steps.update([row.step] * ("collective" in (row.monitors or ())))
    if (
        any_without_stats
        and not damaged
        and any(f"stats/rank={task.rank}/" in problem for problem in task.run.problems)
    ):
        return _check_rank(task, damaged=True)
    findings += engine.steps(pending_batches) + engine.finish()
    # Stored findings are kept where they cannot be recomputed: those of user rules, of replays, and of lost steps.
    found_again = {(finding.optimizer, finding.rule) for finding in findings}
    for stored in (stored for chunk in scan("findings") for stored in chunk.to_pylist()):
        is_step_lost = (stored["optimizer"], stored["step"]) not in checked_steps and stored[
            "rule"
        ] in rule_set.thresholds
        if (
            stored["rule"] not in RULES_OF_ENDINGS
            and (stored["optimizer"], stored["rule"]) not in found_again
            and (
                is_step_lost
                or stored["rule"] in REPLAY_RULE_IDS
                or (task.rules is None and stored["rule"] not in RULES)
            )
        ):
            findings.append(finding_from(stored | {"advice": stored["advice"] or ""}))
    rank = Rank(task.rank, (), {optimizer: digest.series() for optimizer, digest in digests.items()})
    rank.silent, rank.finished = bool(task.manifest.get("silent")), bool(task.manifest.get("finished"))
    has_all_calls = all(gap.reason not in (CALLS_LOST, REMOVED) for gap in task.manifest.get("gaps", ()))
    if (
        task.replicas is not None
        and has_all_calls
        and (collective_steps or "collective" in settings.get("monitors", ()))
    ):
        rank.calls = calls_in(map(decoded, scan("collectives")))
    unchecked = [Unchecked(task.attempt, task.rank, *entry) for entry in engine.unchecked()]
    return _RankResult(
        rank,
        without_withdrawn(findings),
        unchecked,
        len(checked_steps),
        {key[0] for key in checked_steps} | unstepped_optimizers,
        engine.doubts,
        collective_steps,
        task.run.problems,
    )


def stored_rules(manifest: dict[str, Any]) -> RuleSet:
    """Return the built-in rules that a manifest's settings chose. If those are invalid, warn and use the defaults."""
    setting = manifest.get("settings", {}).get("rules", True)
    if isinstance(setting, dict):
        setting = {key: value for key, value in setting.items() if value != OWN_RULE}
    try:
        return RuleSet(setting)
    except (TypeError, ValueError) as error:
        warn(f"the run's own rules cannot be used, so the defaults are: {error}")
        return RuleSet(True)
