"""Merges the findings of several ranks, so that one cause gives one finding."""

import math
from dataclasses import replace

from trainprobe.core.schema.findings import BAD_STEP, Finding
from trainprobe.core.shards import ranks_phrase
from trainprobe.rules.builtin.ranks import RankRule
from trainprobe.rules.catalogue import RULES
from trainprobe.rules.rule import RanksWithNan, Rule

NO_RANK = -1  # the rank of a finding about a whole tensor, merged from its shards


def folded(findings: list[Finding], ranks_with_nan: RanksWithNan) -> list[Finding]:
    """Merge all ranks' findings into one for each cause, and drop those that an earlier finding explains."""

    def order(finding: Finding) -> tuple[int, ...]:
        """Return a sort key that puts causes before their effects."""
        rule = RULES.get(finding.rule, Rule)
        return finding.step, rule.order, rule.precedence(finding), finding.rank

    causes: list[list[Finding]] = []
    for finding in sorted((finding for finding in findings if finding.rule != BAD_STEP), key=order):
        if (same_cause := next((cause for cause in causes if _have_same_cause(cause[0], finding)), None)) is not None:
            same_cause.append(finding)
        elif not any(_explains(cause[0], finding) for cause in causes):
            causes.append([finding])
    return [_merge_ranks(cause, ranks_with_nan) for cause in causes] + [
        finding for finding in findings if finding.rule == BAD_STEP
    ]


def _have_same_cause(first: Finding, later: Finding) -> bool:
    """Return whether two findings are the same rule's reports of the same problem, as from two ranks."""
    rule = RULES.get(first.rule, Rule)
    alike = (first.rule, first.severity, first.withdraws) == (later.rule, later.severity, later.withdraws)
    near = not rule.repeats or later.step <= first.step + rule.explains_for
    return alike and near and (rule.of_process or first.optimizer == later.optimizer)


def _explains(first: Finding, later: Finding) -> bool:
    """Return whether `later` is a consequence of `first`, and so need not be reported."""
    rule = RULES.get(first.rule, Rule)
    if first.optimizer != later.optimizer or first.severity == "info" or later.rule not in RULES:
        return False
    lasts = math.inf if rule.fatal else rule.explains_for if later.rule in rule.explains else -1
    return later.step <= first.step + lasts and not RULES[later.rule].independent


def _merge_ranks(cause: list[Finding], ranks_with_nan: RanksWithNan) -> Finding:
    """Merge the findings of one cause into one, whose message names the ranks that had it and where it began."""
    first, ranks, source = cause[0], {finding.rank for finding in cause}, ""
    if issubclass(RULES.get(first.rule, Rule), RankRule):
        return first
    if first.rank == NO_RANK:
        return replace(first, rank=0)
    first, origin = RULES.get(first.rule, Rule).where_it_began(cause, ranks_with_nan)
    if origin != ranks:
        source, first = f", and first on {ranks_phrase(origin)}", replace(first, rank=min(origin))
    message = f"{first.message}; found on {ranks_phrase(ranks)}{source}"
    return replace(first, message=message, figures=first.figures | {"ranks": len(ranks)})
