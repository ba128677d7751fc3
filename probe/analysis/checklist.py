"""The checklist of a trial run: its experiments, what its rows show, and what the rules make of them."""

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
_MAY_CANCEL = re.compile("(bias|beta)$")  # before a norm or a softmax, its true gradient is 0
_LEAST_STEPS = 4  # for a gradient to pass the layers that start at 0, also after a first learning rate of 0


class Result(NamedTuple):
    title: str
    verdict: str
    words: str


def results(run: Run, diagnosis: Diagnosis) -> list[Result]:
    of_rows = [gradients(run, diagnosis.steps), first_loss(run)] if diagnosis.steps else []
    gaps = [Result("Part of the record", NOT_CHECKED, reason) for reason in run.gaps()["reason"].unique()]
    return [*experiments(run, diagnosis), *of_rows, *rules(diagnosis, run.attempts()["rank"].nunique() > 1), *gaps]


class AuditVerdict(NamedTuple):
    experiment: str
    part: str
    outcome: str
    step: int
    reason: str


def audit_verdicts(run: Run) -> list[AuditVerdict]:
    """Return one for each part, over all steps and ranks: the latest failure, or else the latest pass."""
    rows = [AuditVerdict(*row) for row in run.audits(parts=True)[list(AuditVerdict._fields)].to_numpy().tolist()]
    rows.sort(key=lambda row: (EXPERIMENTS.index(row.experiment), -OUTCOMES.index(row.outcome), row.step))
    return sorted(
        {row.part: row for row in rows}.values(), key=lambda row: (EXPERIMENTS.index(row.experiment), row.part)
    )


def experiments(run: Run, diagnosis: Diagnosis) -> Iterator[Result]:
    for row in audit_verdicts(run):
        advice = (f". {finding.advice}" for finding in diagnosis.findings if finding.message.startswith(row.reason))
        yield Result(row.part, row.outcome, row.reason + next(advice, ""))


def gradients(run: Run, steps: int) -> Result:
    title, tensors = "Every parameter gets a gradient", run.tensors()
    rows = run.sql(
        f"SELECT name, bool_or(zeros < numel) AS moved FROM stats WHERE scope = '{schema.GRAD}' GROUP BY name"
    )
    if rows.empty:
        return Result(title, NOT_CHECKED, "no gradient could be recorded")
    moved = dict(zip(rows["name"], rows["moved"], strict=True))
    names = list(dict.fromkeys(tensors.loc[tensors["trainable"].astype(bool) & tensors["group"].notna(), "name"]))
    idle = [name for name in names if not moved.get(name) and not (name in moved and _MAY_CANCEL.search(name))]
    if idle and steps < _LEAST_STEPS:
        return Result(
            title, NOT_CHECKED, f"{len(idle)} tensors had none so far, and it takes {_LEAST_STEPS} steps to tell"
        )
    if lacking := [name for name in idle if not _SOMETIMES_USED.search(name)]:
        listed = ", ".join(lacking[:6]) + f" and {len(lacking) - 6} more" * (len(lacking) > 6)
        return Result(title, FAILED, f"no step gave one to {listed}. Look for a detach, or freeze what is unused")
    if idle:
        return Result(title, NOT_CHECKED, f"all did but {len(idle)} of the experts' tensors, which may need more steps")
    return Result(title, PASSED, f"all {len(names)} trained tensors did")


def first_loss(run: Run) -> Result:
    title, rows = "The first loss is near chance", run.losses().dropna(subset=["per_label", "chance"])
    rows = rows[~rows["kind"].isin(data.REGRESSION) & (rows["step"] == run.steps()["step"].min())]
    if rows.empty:
        return Result(title, NOT_CHECKED, "the loss is not one of classes, or does not show its labels")
    loss, chance = float(rows["per_label"].mean()), float(rows["chance"].mean())
    words = f"it is {loss:.3g} for each label, and an even guess gives {chance:.3g}"
    if loss > max(1.5 * chance, chance + 1):
        return Result(
            title, FAILED, f"{words}. The first logits are too large: check the last layer's and the inputs' scale"
        )
    return Result(title, PASSED, words + ", so the model has learnt before" * (loss < 0.7 * chance))


def rules(diagnosis: Diagnosis, has_ranks: bool) -> Iterator[Result]:
    found = [
        finding
        for finding in diagnosis.findings
        if finding.severity != "info" and finding.rule not in AUDIT_RULES.values()
    ]
    for finding in found:
        yield Result(finding.label, FAILED, f"{finding.placed(len(diagnosis.optimizers) > 1)}. {finding.advice}")
    reasons: dict[str, dict[str, None]] = {}
    for one in diagnosis.unchecked:
        reasons.setdefault("the trial is too short" if one.reason.startswith("it needs") else one.reason, {})[
            one.rule
        ] = None
    others = {
        *(finding.rule for finding in found),
        *(one.rule for one in diagnosis.unchecked),
        *(() if has_ranks else RANK_RULES),
    }
    short = [key for key, rule in RANK_RULES.items() if key not in others and diagnosis.steps < rule.least_steps]
    reasons.setdefault("the trial is too short", {}).update(dict.fromkeys(short))
    silent = [rule for rule in RULES if rule not in others and rule not in short]
    yield Result(f"{len(silent)} rules found nothing", PASSED, ", ".join(silent))
    yield from (Result(", ".join(some), NOT_CHECKED, reason) for reason, some in reasons.items() if some)
