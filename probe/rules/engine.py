"""Runs the rules over the steps of one attempt and rank, and folds effects into their causes."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from trainprobe.core.errors import describe, raised_at
from trainprobe.core.interrupts import own_faults
from trainprobe.core.schema.batch import StepBatch, Vocabulary
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.block import LEAST_STEPS, StepBlock, ordinary_steps
from trainprobe.rules.catalogue import RANK_RULES, RULES, RuleSet
from trainprobe.rules.evidence import EVIDENCE, OF_PASSES, could_matter, monitors_needed
from trainprobe.rules.history import ANY_MONITORS, StepHistory, Views
from trainprobe.rules.resting import RestingWeights
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import RunContext, StepView

_FATAL_SPREADS_WITHIN = 2  # steps of another optimizer


class _Stream:
    """One optimizer's steps."""

    def __init__(self, rules: list[Rule], history: StepHistory, accumulation_steps: int | None) -> None:
        self.rules, self.history = rules, history
        self.skimmed: set[str] = set()  # the rules that are not asked before the last step of the present block
        self.left_in_block = 0
        self.sort()
        self.by_id = {rule.id: rule for rule in rules}
        for rule in rules:
            rule.accumulation_steps = accumulation_steps
        self.monitors_of = {rule.id: monitors_needed(rule.needs) for rule in rules}
        self.monitors_needed = set(self.monitors_of.values())
        self.unsettled: Views | None = None  # the step that values may still be logged to
        self.last: Views | None = None
        self.explained_until: dict[str, float] = {}
        self.informed: set[str] = set()
        self.standing: dict[str, Finding] = {}  # of provisional rules, which are asked on but not heard
        self.steps_at_others_fatal: int | None = None
        self.has_failed = False  # whether a fatal rule has reported
        self.unmet = set(EVIDENCE) - ({"accumulation"} if accumulation_steps else set())

    def retire(self, rule: Rule) -> None:
        self.rules = [other for other in self.rules if other is not rule]
        self.sort()

    def end_block(self) -> None:
        self.skimmed, self.left_in_block = set(), 0
        self.sort()

    def sort(self) -> None:
        self.at_once = [rule for rule in self.rules if _has_check(rule) and rule.id not in self.skimmed]
        logged = (rule for rule in self.rules if type(rule).check_logged is not Rule.check_logged)
        self.once_logged = [rule for rule in logged if _has_check(rule) or rule.id not in self.skimmed]


def _has_check(rule: Rule) -> bool:
    return type(rule).check is not Rule.check


class RuleEngine:
    """`failed` is told of a rule that raises, which is then asked no more."""

    def __init__(
        self,
        rules: RuleSet,
        accumulation_steps: int | None,
        vocabulary: Vocabulary,
        context: RunContext,
        failed: Callable[[str, Exception], None],
    ) -> None:
        self.rules, self.accumulation_steps, self.vocabulary = rules, accumulation_steps, vocabulary
        self._context, self._attempt, self._rank, self._failed = context, context.attempt, context.rank, failed
        self._streams: dict[str, _Stream] = {}
        self._resting: dict[str, RestingWeights] = defaultdict(lambda: RestingWeights(vocabulary))
        self._broken: dict[str, str] = {}
        self._told: set[str] = set()
        self.doubts = False  # whether a rule saw in a shard what only the whole tensor can prove
        self._lock = threading.RLock()

    def steps(self, batches: Sequence[StepBatch]) -> list[Finding]:
        """Many at once take less time, and give the same findings."""
        findings: list[Finding] = []
        with self._lock, np.errstate(all="ignore"):
            for stream in self._streams.values():
                if stream.left_in_block:  # the last call was interrupted
                    stream.end_block()
            batches = [self._resting[batch.row.optimizer].completed(batch) for batch in batches]
            for index, batch in enumerate(batches):
                stream = self._stream_of(optimizer := batch.row.optimizer)
                if batch.unfinished:
                    findings += self._of_passes(stream, batch)
                    continue
                findings += self._settle(stream)
                if not stream.left_in_block and len(batches) - index >= LEAST_STEPS:
                    later = islice(batches, index, None)
                    self._skim(stream, batch, (one for one in later if one.row.optimizer == optimizer))
                if stream.left_in_block == 1:
                    stream.end_block()
                elif stream.left_in_block:
                    stream.left_in_block -= 1
                for rule in stream.rules if batch.row.reconfigured else ():
                    rule.forget_tensors()
                stream.last = stream.unsettled = stream.history.add(batch, stream.monitors_needed)
                findings += self._ask(stream, stream.at_once, stream.unsettled, "check")
        return findings

    def _stream_of(self, optimizer: str) -> _Stream:
        if optimizer not in self._streams:
            history = StepHistory(self.vocabulary, self._context)
            self._streams[optimizer] = _Stream(self.rules.for_one_optimizer(), history, self.accumulation_steps)
            self._context.has_several_optimizers = len(self._streams) > 1
        return self._streams[optimizer]

    def _of_passes(self, stream: _Stream, batch: StepBatch) -> list[Finding]:
        findings = self._settle(stream) if batch.is_last else []
        rules = [one for one in stream.at_once if one.sees_unfinished or (one.fatal and len(batch.pass_stats))]
        views = stream.history.alone(batch, stream.monitors_needed)
        stream.unmet -= {need for need in stream.unmet & OF_PASSES if EVIDENCE[need][0](views[ANY_MONITORS])}
        return findings + self._ask(stream, rules, views, "check")

    def _skim(self, stream: _Stream, first: StepBatch, batches: Iterable[StepBatch]) -> None:
        previous = None if stream.has_failed else stream.history.last_for_all(first)
        if previous is None or len(steps := ordinary_steps(previous.batch, batches)) < LEAST_STEPS:
            return
        block, stream.left_in_block = StepBlock(previous, steps), len(steps)
        for rule in stream.rules:
            if not all(map(previous.is_on, stream.monitors_of[rule.id])) or (
                rule.id not in stream.standing and rule.skim(block)
            ):
                stream.skimmed.add(rule.id)
        stream.sort()

    def finish(self) -> list[Finding]:
        with self._lock, np.errstate(all="ignore"):
            findings = [finding for stream in self._streams.values() for finding in self._settle(stream)]
            for stream in self._streams.values() if self._context.has_ended else ():
                rules = [rule for rule in stream.rules if type(rule).at_end is not Rule.at_end]
                findings += [] if stream.last is None else self._ask(stream, rules, stream.last, "at_end")
            return findings

    def suspect(self, finding: Finding) -> str | None:
        return self._streams[finding.optimizer].by_id[finding.rule].suspect(finding)

    def unchecked(self) -> list[tuple[str, str, str, bool]]:
        """Return each optimizer and rule that could not have fired, why, and whether that could matter to this run."""
        result = []
        for optimizer, stream in self._streams.items():
            last = None if stream.last is None else stream.last[ANY_MONITORS]
            for key, rule in (pair for pair in RULES.items() if pair[0] not in RANK_RULES):
                unmet = [need for need in rule.needs if need in stream.unmet]
                reasons = [
                    "it is switched off" * (key not in self.rules.thresholds),
                    self._broken.get(key, ""),
                    *(EVIDENCE[need][1] for need in unmet),
                    f"it needs {rule.least_steps} recorded steps" * (stream.history.steps < rule.least_steps),
                ]
                if reason := next(filter(None, reasons), None):
                    matters = key in self._broken or all(could_matter(need, stream.unmet, last) for need in unmet)
                    result.append((optimizer, key, reason, matters))
        return result

    def _settle(self, stream: _Stream) -> list[Finding]:
        views, stream.unsettled = stream.unsettled, None
        if views is None:
            return []
        view, history = views[ANY_MONITORS], stream.history
        if history.steps - history.steps_at_new_monitors < 100 or not history.steps % 100:
            stream.unmet -= {need for need in stream.unmet if EVIDENCE[need][0](view)}
        elif view.row.loss is not None:
            stream.unmet.discard("loss")
        return self._ask(stream, stream.once_logged, views, "check_logged")

    def _ask(self, stream: _Stream, rules: list[Rule], views: Views, method: str) -> list[Finding]:
        findings, skipped, monitors_of = [], views[ANY_MONITORS].row.skipped, stream.monitors_of
        for rule in rules:
            view = views.get(monitors_of[rule.id])
            if view is None or (stream.has_failed and not rule.independent) or (skipped and not rule.sees_skipped):
                continue
            try:
                said = getattr(rule, method)(view)
                if said is None and not rule.is_done and rule.id not in stream.standing:
                    continue
                finding = None if said is None else rule.finding_of(view, said)
                standing = stream.standing.get(rule.id)
                disproof = None if standing is None or method != "check" else rule.disproof(view, standing)
            except own_faults() as error:  # reported; the other rules go on
                stream.retire(rule)
                self._break(rule.id, error)
                continue
            if rule.is_done:
                stream.retire(rule)
            if standing is not None:
                findings += [self._withdraw(stream, view, standing, disproof)] if disproof else []
            elif finding is not None and rule.needs_whole and view.is_of_a_shard(finding):
                self.doubts = True
            elif finding is not None and self._is_news(stream, rule, finding):
                findings.append(replace(finding, attempt=self._attempt, rank=self._rank))
        return findings

    def _withdraw(self, stream: _Stream, view: StepView, finding: Finding, disproof: str) -> Finding:
        del stream.standing[finding.rule]
        self._told.discard(finding.rule)
        message = f"the {finding.severity} of step {finding.step} is withdrawn: {disproof}"
        said = replace(finding, step=view.row.step, severity="info", message=message, advice="", figures={})
        return replace(said, attempt=self._attempt, rank=self._rank, withdraws=finding.step)

    def _is_news(self, stream: _Stream, rule: Rule, finding: Finding) -> bool:
        if finding.severity == "info":
            known = rule.id in stream.informed
            stream.informed.add(rule.id)
            return not known
        if rule.fatal:  # also for the optimizers that it soon reaches
            stream.has_failed, since = True, stream.steps_at_others_fatal
            for other in self._streams.values():
                other.steps_at_others_fatal = other.history.steps
            return since is None or stream.history.steps - since > _FATAL_SPREADS_WITHIN
        explained = finding.step <= stream.explained_until.get(rule.id, -math.inf)
        if not explained and any(rule.id in stream.by_id[key].explains for key in stream.standing):
            return False
        told = rule.id in self._told
        if rule.of_process:
            self._told.add(rule.id)
        if rule.provisional and not explained and not told:
            stream.standing[rule.id] = finding
            return True
        if not explained or rule.repeats:
            for effect in rule.explains if not explained else [rule.id]:
                until = finding.step + rule.explains_for
                stream.explained_until[effect] = max(stream.explained_until.get(effect, until), until)
        if not rule.repeats and (not explained or stream.explained_until[rule.id] == math.inf):
            stream.retire(rule)
        return not explained and not told

    def _break(self, rule: str, error: Exception) -> None:
        self._broken[rule] = f"it raised {describe(error)}"
        self._failed(f"rule {rule!r} raised {describe(error)}{raised_at(error)}, and is off from here on", error)


def without_withdrawn(findings: Iterable[Finding]) -> list[Finding]:
    """The `info` that withdraws a finding stays, for whoever has seen that one live."""
    findings = list(findings)
    gone = {(one.attempt, one.rank, one.optimizer, one.rule, one.withdraws) for one in findings}
    return [
        one
        for one in findings
        if one.severity == "info" or (one.attempt, one.rank, one.optimizer, one.rule, one.step) not in gone
    ]
