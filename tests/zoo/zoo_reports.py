"""The register of the programs in reports/, and their score. The labels are model-labelled."""

import importlib
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import reports
from zoo_cases import Case, verdict

REPORTS, HABITS = [], []
_CAUSE_OF_NAN = re.compile(r"the (input|target|loss has)")


@dataclass(frozen=True)
class Report:
    """`rules` can state its cause. There may be none."""

    program: Callable
    url: str
    cause: str
    rules: tuple[str, ...]

    @property
    def id(self):
        return self.program.__name__

    def findings(self, faulty, seed=0, **settings):
        settings = {"audit": any(rule.startswith("audit_") for rule in self.rules)} | settings
        return verdict(Case(partial(self.program, faulty=faulty)), seed, with_info=True, **settings)

    def is_named(self, findings):
        """By the first finding. A NaN counts only with words on where it came from."""
        first = findings[0] if findings else None
        return bool(
            first and first.rule in self.rules and (first.rule != "nonfinite" or _CAUSE_OF_NAN.match(first.message))
        )


def report(url, cause, named_by=""):
    return lambda program: REPORTS.append(Report(program, url, cause, tuple(named_by.split()))) or program


def healthy(program):
    HABITS.append(Case(program))
    return program


def load_reports(with_mindspore=True):
    for module in pkgutil.walk_packages(reports.__path__, "reports."):
        if with_mindspore or "mindspore" not in module.name:
            importlib.import_module(module.name)
    return [one for one in REPORTS if with_mindspore or "mindspore" not in one.program.__module__]


def score(word=""):
    """Print the scores, and return whether the goals are met. In today's training, what was named must stay so."""
    chosen = [one for one in load_reports() if word in f"{one.program.__module__} {one.id}"]
    habits = [one for one in HABITS if word in f"{one.program.__module__} {one.id}"]
    classic, modern = (
        [
            [one for one in listed if (".language." in one.program.__module__) == is_modern]
            for listed in (chosen, habits)
        ]
        for is_modern in (False, True)
    )
    labelled = sum(bool(one.rules) for one in modern[0]) / max(len(modern[0]), 1)
    return _score("classic loops", *classic, 0.75, 0.85) & _score("today's training", *modern, 0.95 * labelled, 0)


def _score(title, chosen, habits, least_named, least_noticed):
    named = noticed = alarms = 0
    for one in chosen:
        faulty, mended = one.findings(True), one.findings(False)
        named += one.is_named(faulty)
        noticed += bool({finding.rule for finding in faulty} - {finding.rule for finding in mended})
        if not one.is_named(faulty):
            print(f"{one.id}: {faulty[0] if faulty else 'missed'}", flush=True)
        for finding in [finding for finding in mended if finding.severity != "info"][:1]:
            alarms += 1
            print(f"{one.id}, mended: {finding}", flush=True)
    loud = {case.id: found[0] for case in habits for seed in range(3) if (found := verdict(case, seed))}
    for name, finding in loud.items():
        print(f"{name}: {finding}")
    print(f"{title}: of {len(chosen)}, {named} named and {noticed} noticed; {len(chosen) - alarms} mended twins silent")
    print(f"{title}, habits: {len(habits) - len(loud)} of {len(habits)} silent")
    return named >= least_named * len(chosen) and noticed >= least_noticed * len(chosen) and not alarms and not loud
