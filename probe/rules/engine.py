"""Runs the rules over the steps of one attempt and rank, and suppresses findings that an earlier one explains."""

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
from trainprobe.rules.evidence import EVIDENCE, NEEDS_MET_BY_PASSES, could_matter, monitors_needed
from trainprobe.rules.history import ANY_MONITORS, StepHistory, Views
from trainprobe.rules.resting import RestingWeights
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import RunContext, StepView

_FATAL_SPREADS_WITHIN = 2  # steps of another optimizer


class _OptimizerRules:
    """The rules that check one optimizer's steps, with the engine's state for them."""

    def __init__(self, rules: list[Rule], history: StepHistory, accumulation_steps: int | None) -> None:
        self.rules, self.history = rules, history
        self.skimmed: set[str] = set()  # the rules that are not run again until the current block's last step
        self.left_in_block = 0
        self.sort_rules()
        self.by_id = {rule.id: rule for rule in rules}
        for rule in rules:
            rule.accumulation_steps = accumulation_steps
        self.monitors_of = {rule.id: monitors_needed(rule.needs) for rule in rules}
        self.monitors_needed = set(self.monitors_of.values())
        self.awaiting_logs: Views | None = None  # the step that values may still be logged to
        self.last: Views | None = None
        self.explained_until: dict[str, float] = {}
        self.info_reported: set[str] = set()
        # by rule; it keeps running, but its new findings are dropped
        self.provisional_findings: dict[str, Finding] = {}
        self.steps_at_others_fatal: int | None = None
        self.has_failed = False  # whether a fatal rule has reported
        self.unmet_needs = set(EVIDENCE) - ({"accumulation"} if accumulation_steps else set())

    def retire(self, rule: Rule) -> None:
        """Stop running a rule for this optimizer."""
        self.rules = [other for other in self.rules if other is not rule]
        self.sort_rules()

    def end_block(self) -> None:
        """Leave the current block of skimmed steps, so that the skimmed rules run again."""
        self.skimmed, self.left_in_block = set(), 0
        self.sort_rules()

    def sort_rules(self) -> None:
        """Rebuild the lists of rules whose `check` and `check_logged` are to run, leaving out the skimmed ones."""
        self.step_end_rules = [rule for rule in self.rules if _has_check(rule) and rule.id not in self.skimmed]
        logged = (rule for rule in self.rules if type(rule).check_logged is not Rule.check_logged)
        self.logged_rules = [rule for rule in logged if _has_check(rule) or rule.id not in self.skimmed]


def _has_check(rule: Rule) -> bool:
    """Return whether the rule overrides `Rule.check`."""
    return type(rule).check is not Rule.check


class RuleEngine:
    """Checks the steps of one attempt and rank. A rule that raises is disabled and reported to `failed`."""

    def __init__(
        self,
        rules: RuleSet,
        accumulation_steps: int | None,
        vocabulary: Vocabulary,
        context: RunContext,
        failed: Callable[[str, Exception], None],
    ) -> None:
        self.rules, self.accumulation_steps, self.vocabulary = rules, accumulation_steps, vocabulary
        self._context, self._attempt, self._rank, self._on_rule_error = context, context.attempt, context.rank, failed
        self._by_optimizer: dict[str, _OptimizerRules] = {}
        self._resting: dict[str, RestingWeights] = defaultdict(lambda: RestingWeights(vocabulary))
        self._crash_reasons: dict[str, str] = {}
        self._reported_for_process: set[str] = set()
        self.doubts = False  # whether a rule saw in a shard what only the whole tensor can prove
        self._lock = threading.RLock()

    def steps(self, batches: Sequence[StepBatch]) -> list[Finding]:
        """Run the rules on these steps, and return the new findings. Many steps at once give the same ones, faster."""
        findings: list[Finding] = []
        with self._lock, np.errstate(all="ignore"):
            for state in self._by_optimizer.values():
                if state.left_in_block:  # the last call was interrupted
                    state.end_block()
            batches = [self._resting[batch.row.optimizer].completed(batch) for batch in batches]
            for index, batch in enumerate(batches):
                state = self._rules_of(optimizer := batch.row.optimizer)
                if batch.unfinished:
                    findings += self._check_unfinished(state, batch)
                    continue
                findings += self._check_logged(state)
                if not state.left_in_block and len(batches) - index >= LEAST_STEPS:
                    later = islice(batches, index, None)
                    self._skim(state, batch, (other for other in later if other.row.optimizer == optimizer))
                if state.left_in_block == 1:
                    state.end_block()
                elif state.left_in_block:
                    state.left_in_block -= 1
                for rule in state.rules if batch.row.reconfigured else ():
                    rule.forget_tensors()
                state.last = state.awaiting_logs = state.history.add(batch, state.monitors_needed)
                findings += self._run_rules(state, state.step_end_rules, state.awaiting_logs, "check")
        return findings

    def _rules_of(self, optimizer: str) -> _OptimizerRules:
        """Return an optimizer's rules and their state, creating them at its first step."""
        if optimizer not in self._by_optimizer:
            history = StepHistory(self.vocabulary, self._context)
            self._by_optimizer[optimizer] = _OptimizerRules(
                self.rules.for_one_optimizer(), history, self.accumulation_steps
            )
            self._context.has_several_optimizers = len(self._by_optimizer) > 1
        return self._by_optimizer[optimizer]

    def _check_unfinished(self, state: _OptimizerRules, batch: StepBatch) -> list[Finding]:
        """Check forward and backward passes that no optimizer step has followed, with the rules that accept those."""
        findings = self._check_logged(state) if batch.is_last else []
        rules = [
            rule for rule in state.step_end_rules if rule.sees_unfinished or (rule.fatal and len(batch.pass_stats))
        ]
        views = state.history.unlinked_views(batch, state.monitors_needed)
        state.unmet_needs -= {
            need for need in state.unmet_needs & NEEDS_MET_BY_PASSES if EVIDENCE[need][0](views[ANY_MONITORS])
        }
        return findings + self._run_rules(state, rules, views, "check")

    def _skim(self, state: _OptimizerRules, first: StepBatch, batches: Iterable[StepBatch]) -> None:
        """Stack the upcoming ordinary steps into a block, and mark the rules that need not check them one by one."""
        previous = None if state.has_failed else state.history.shared_previous(first)
        if previous is None or len(steps := ordinary_steps(previous.batch, batches)) < LEAST_STEPS:
            return
        block, state.left_in_block = StepBlock(previous, steps), len(steps)
        for rule in state.rules:
            if not all(map(previous.is_on, state.monitors_of[rule.id])) or (
                rule.id not in state.provisional_findings and rule.skim(block)
            ):
                state.skimmed.add(rule.id)
        state.sort_rules()

    def finish(self) -> list[Finding]:
        """Run the pending `check_logged` calls, and `at_end` if the run has ended. Return the last findings."""
        with self._lock, np.errstate(all="ignore"):
            findings = [finding for state in self._by_optimizer.values() for finding in self._check_logged(state)]
            for state in self._by_optimizer.values() if self._context.has_ended else ():
                rules = [rule for rule in state.rules if type(rule).at_end is not Rule.at_end]
                findings += [] if state.last is None else self._run_rules(state, rules, state.last, "at_end")
            return findings

    def suspect(self, finding: Finding) -> str | None:
        """Return the tensor or module that escalation should examine for a finding, or None for the whole model."""
        return self._by_optimizer[finding.optimizer].by_id[finding.rule].suspect(finding)

    def unchecked(self) -> list[tuple[str, str, str, bool]]:
        """Return each optimizer and rule that could not have fired, why, and whether that could matter to this run."""
        result = []
        for optimizer, state in self._by_optimizer.items():
            last = None if state.last is None else state.last[ANY_MONITORS]
            for key, rule in (pair for pair in RULES.items() if pair[0] not in RANK_RULES):
                unmet_needs = [need for need in rule.needs if need in state.unmet_needs]
                reasons = [
                    "it is switched off" * (key not in self.rules.thresholds),
                    self._crash_reasons.get(key, ""),
                    *(EVIDENCE[need][1] for need in unmet_needs),
                    f"it needs {rule.least_steps} recorded steps" * (state.history.steps < rule.least_steps),
                ]
                if reason := next(filter(None, reasons), None):
                    matters = key in self._crash_reasons or all(
                        could_matter(need, state.unmet_needs, last) for need in unmet_needs
                    )
                    result.append((optimizer, key, reason, matters))
        return result

    def _check_logged(self, state: _OptimizerRules) -> list[Finding]:
        """Run `check_logged` on the step that was still open for logged values, and note which needs it meets."""
        views, state.awaiting_logs = state.awaiting_logs, None
        if views is None:
            return []
        view, history = views[ANY_MONITORS], state.history
        if history.steps - history.steps_at_new_monitors < 100 or not history.steps % 100:
            state.unmet_needs -= {need for need in state.unmet_needs if EVIDENCE[need][0](view)}
        elif view.row.loss is not None:
            state.unmet_needs.discard("loss")
        return self._run_rules(state, state.logged_rules, views, "check_logged")

    def _run_rules(self, state: _OptimizerRules, rules: list[Rule], views: Views, method: str) -> list[Finding]:
        """Call the named method of each rule on one step, and return the findings and withdrawals to report."""
        findings, skipped, monitors_of = [], views[ANY_MONITORS].row.skipped, state.monitors_of
        for rule in rules:
            view = views.get(monitors_of[rule.id])
            if view is None or (state.has_failed and not rule.independent) or (skipped and not rule.sees_skipped):
                continue
            try:
                verdict = getattr(rule, method)(view)
                if verdict is None and not rule.is_done and rule.id not in state.provisional_findings:
                    continue
                finding = None if verdict is None else rule.finding_of(view, verdict)
                provisional = state.provisional_findings.get(rule.id)
                disproof = None if provisional is None or method != "check" else rule.disproof(view, provisional)
            except own_faults() as error:  # reported; the other rules go on
                state.retire(rule)
                self._report_crash(rule.id, error)
                continue
            if rule.is_done:
                state.retire(rule)
            if provisional is not None:
                findings += [self._withdraw(state, view, provisional, disproof)] if disproof else []
            elif finding is not None and rule.needs_whole and view.is_of_a_shard(finding):
                self.doubts = True
            elif finding is not None and self._admit_finding(state, rule, finding):
                findings.append(replace(finding, attempt=self._attempt, rank=self._rank))
        return findings

    def _withdraw(self, state: _OptimizerRules, view: StepView, finding: Finding, disproof: str) -> Finding:
        """Drop a provisional finding that has been disproved, and return the `info` finding that withdraws it."""
        del state.provisional_findings[finding.rule]
        self._reported_for_process.discard(finding.rule)
        message = f"the {finding.severity} of step {finding.step} is withdrawn: {disproof}"
        withdrawal = replace(finding, step=view.row.step, severity="info", message=message, advice="", figures={})
        return replace(withdrawal, attempt=self._attempt, rank=self._rank, withdraws=finding.step)

    def _admit_finding(self, state: _OptimizerRules, rule: Rule, finding: Finding) -> bool:
        """Return whether a finding should be reported, as neither a repeat nor an effect of an earlier one.

        Also record its consequences: silence the rules that it explains, and retire its rule unless that repeats.
        """
        if finding.severity == "info":
            is_repeat = rule.id in state.info_reported
            state.info_reported.add(rule.id)
            return not is_repeat
        if rule.fatal:  # the same failure soon reaches the other optimizers, and is not reported for them
            state.has_failed, steps_at_fatal = True, state.steps_at_others_fatal
            for other in self._by_optimizer.values():
                other.steps_at_others_fatal = other.history.steps
            return steps_at_fatal is None or state.history.steps - steps_at_fatal > _FATAL_SPREADS_WITHIN
        explained = finding.step <= state.explained_until.get(rule.id, -math.inf)
        if not explained and any(rule.id in state.by_id[key].explains for key in state.provisional_findings):
            return False
        was_reported = rule.id in self._reported_for_process
        if rule.of_process:
            self._reported_for_process.add(rule.id)
        if rule.provisional and not explained and not was_reported:
            state.provisional_findings[rule.id] = finding
            return True
        if not explained or rule.repeats:
            for effect in rule.explains if not explained else [rule.id]:
                until = finding.step + rule.explains_for
                state.explained_until[effect] = max(state.explained_until.get(effect, until), until)
        if not rule.repeats and (not explained or state.explained_until[rule.id] == math.inf):
            state.retire(rule)
        return not explained and not was_reported

    def _report_crash(self, rule: str, error: Exception) -> None:
        """Record that a rule raised an exception, and tell the error callback."""
        self._crash_reasons[rule] = f"it raised {describe(error)}"
        self._on_rule_error(f"rule {rule!r} raised {describe(error)}{raised_at(error)}, and is off from here on", error)


def without_withdrawn(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings that were not withdrawn. The withdrawing `info` stays, for users who saw the original."""
    findings = list(findings)
    withdrawn = {
        (finding.attempt, finding.rank, finding.optimizer, finding.rule, finding.withdraws) for finding in findings
    }
    return [
        finding
        for finding in findings
        if finding.severity == "info"
        or (finding.attempt, finding.rank, finding.optimizer, finding.rule, finding.step) not in withdrawn
    ]
