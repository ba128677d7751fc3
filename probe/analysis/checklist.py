"""The checklist that `trainprobe check` prints: the audit's outcomes, checks of the recorded rows, and the findings."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.analysis.diagnose.diagnosis import Diagnosis
from trainprobe.analysis.run import Run
from trainprobe.core import schema
from trainprobe.core.schema import data
from trainprobe.core.schema.audits import AUDIT_RULES, EXPERIMENTS, FAILED, NOT_CHECKED, OUTCOMES, PASSED
from trainprobe.rules.catalogue import RANK_RULES, RULES

_SOMETIMES_USED = re.compile("expert", re.I)
_MAY_CANCEL = re.compile("(bias|beta)$")  # a bias before a normalization layer or a softmax has a true gradient of 0
# A gradient needs this many steps to get past zero-initialized layers, even if the first learning rate is 0.
_LEAST_STEPS = 4


class Result(NamedTuple):
    """One line of the checklist. `verdict` is PASSED, FAILED or NOT_CHECKED, and `words` gives the details."""

    title: str
    verdict: str
    words: str


def results(run: Run, diagnosis: Diagnosis) -> list[Result]:
    """Return the checklist of a trial run: audit experiments, gradients, first loss, rules, and gaps in the record."""
    row_checks = [gradients(run, diagnosis.steps), first_loss(run)] if diagnosis.steps else []
    gaps = [Result("Part of the record", NOT_CHECKED, reason) for reason in run.gaps()["reason"].unique()]
    return [*experiments(run, diagnosis), *row_checks, *rules(diagnosis, run.attempts()["rank"].nunique() > 1), *gaps]


class AuditVerdict(NamedTuple):
    """The outcome of one part of an audit experiment, with its step and reason."""

    experiment: str
    part: str
    outcome: str
    step: int
    reason: str


def audit_verdicts(run: Run) -> list[AuditVerdict]:
    """Return one verdict for each part of the audit, over all steps and ranks: its latest failure, or else its latest
    pass, or else why it was not checked.
    """
    rows = [AuditVerdict(*row) for row in run.audits(parts=True)[list(AuditVerdict._fields)].to_numpy().tolist()]
    rows.sort(key=lambda row: (EXPERIMENTS.index(row.experiment), -OUTCOMES.index(row.outcome), row.step))
    return sorted(
        {row.part: row for row in rows}.values(), key=lambda row: (EXPERIMENTS.index(row.experiment), row.part)
    )


def experiments(run: Run, diagnosis: Diagnosis) -> Iterator[Result]:
    """Yield a checklist line for each part of the audit, with the advice of its finding if it has one."""
    for row in audit_verdicts(run):
        advice = (f". {finding.advice}" for finding in diagnosis.findings if finding.message.startswith(row.reason))
        yield Result(row.part, row.outcome, row.reason + next(advice, ""))


def gradients(run: Run, steps: int) -> Result:
    """Check that every trainable parameter in an optimizer got a nonzero gradient in at least one step."""
    title, tensors = "Every parameter gets a gradient", run.tensors()
    rows = run.sql(
        f"SELECT name, bool_or(zeros < numel) AS moved FROM stats WHERE scope = '{schema.GRAD}' GROUP BY name"
    )
    if rows.empty:
        return Result(title, NOT_CHECKED, "no gradient could be recorded")
    has_gradient = dict(zip(rows["name"], rows["moved"], strict=True))
    names = list(dict.fromkeys(tensors.loc[tensors["trainable"].astype(bool) & tensors["group"].notna(), "name"]))
    without_gradient = [
        name for name in names if not has_gradient.get(name) and not (name in has_gradient and _MAY_CANCEL.search(name))
    ]
    if without_gradient and steps < _LEAST_STEPS:
        return Result(
            title,
            NOT_CHECKED,
            f"{len(without_gradient)} tensors had none so far, and it takes {_LEAST_STEPS} steps to tell",
        )
    if lacking := [name for name in without_gradient if not _SOMETIMES_USED.search(name)]:
        listed = ", ".join(lacking[:6]) + f" and {len(lacking) - 6} more" * (len(lacking) > 6)
        return Result(title, FAILED, f"no step gave one to {listed}. Look for a detach, or freeze what is unused")
    if without_gradient:
        return Result(
            title,
            NOT_CHECKED,
            f"all did but {len(without_gradient)} of the experts' tensors, which may need more steps",
        )
    return Result(title, PASSED, f"all {len(names)} trained tensors did")


def first_loss(run: Run) -> Result:
    """Check that the first step's classification loss per label is not far above the loss of a uniform guess."""
    title, rows = "The first loss is near chance", run.losses().dropna(subset=["per_label", "chance"])
    rows = rows[~rows["kind"].isin(data.REGRESSION) & (rows["step"] == run.steps()["step"].min())]
    if rows.empty:
        return Result(title, NOT_CHECKED, "the loss is not one of classes, or does not show its labels")
    loss, chance = float(rows["per_label"].mean()), float(rows["chance"].mean())
    details = f"it is {loss:.3g} for each label, and an even guess gives {chance:.3g}"
    if loss > max(1.5 * chance, chance + 1):
        return Result(
            title, FAILED, f"{details}. The first logits are too large: check the last layer's and the inputs' scale"
        )
    return Result(title, PASSED, details + ", so the model has learnt before" * (loss < 0.7 * chance))


def rules(diagnosis: Diagnosis, has_ranks: bool) -> Iterator[Result]:
    """Yield a failed line for each warning or error, one passed line for the rules that found nothing, and a line for
    each reason why rules were not checked.
    """
    findings = [
        finding
        for finding in diagnosis.findings
        if finding.severity != "info" and finding.rule not in AUDIT_RULES.values()
    ]
    for finding in findings:
        yield Result(finding.label, FAILED, f"{finding.placed(len(diagnosis.optimizers) > 1)}. {finding.advice}")
    rules_by_reason: dict[str, dict[str, None]] = {}
    for unchecked in diagnosis.unchecked:
        rules_by_reason.setdefault(
            "the trial is too short" if unchecked.reason.startswith("it needs") else unchecked.reason, {}
        )[unchecked.rule] = None
    listed_rules = {
        *(finding.rule for finding in findings),
        *(unchecked.rule for unchecked in diagnosis.unchecked),
        *(() if has_ranks else RANK_RULES),
    }
    need_more_steps = [
        key for key, rule in RANK_RULES.items() if key not in listed_rules and diagnosis.steps < rule.least_steps
    ]
    rules_by_reason.setdefault("the trial is too short", {}).update(dict.fromkeys(need_more_steps))
    passed_rules = [rule for rule in RULES if rule not in listed_rules and rule not in need_more_steps]
    yield Result(f"{len(passed_rules)} rules found nothing", PASSED, ", ".join(passed_rules))
    yield from (
        Result(", ".join(rule_ids), NOT_CHECKED, reason) for reason, rule_ids in rules_by_reason.items() if rule_ids
    )
