"""The quick part of the zoo: the PyTorch programs that the thresholds were settled on, with one seed."""

import re

import pytest
from doc_blocks import ROOT
from zoo_cases import load_cases, mistake, verdict
from zoo_reports import load_reports

from trainprobe.core.schema.audits import AUDIT_RULES
from trainprobe.rules.catalogue import RULES

TESTS_OF_OTHER_RULES = (
    "endings/test_time.py",
    "adapters/torch/test_tokens.py",
    "adapters/torch/test_terms.py",
    "rules/test_copies_and_start.py",
    "rules/test_reinforcement.py",
)
CASES = [case for case in load_cases(["zoo_faulty", "zoo_healthy", "zoo_feed"]) if case.rule != "memory_growth"]


@pytest.mark.parametrize("case", [case for case in CASES if case.rule], ids=lambda case: case.id)
def test_one_cause_gives_one_right_finding(case):
    findings = verdict(case, seed=0)
    assert mistake(case, findings) is None
    assert {finding.rule for finding in findings[1:]} <= {"nonfinite"}


@pytest.mark.parametrize("case", [case for case in CASES if not case.rule], ids=lambda case: case.id)
@pytest.mark.slow
def test_a_healthy_program_gives_none(case):
    assert verdict(case, seed=0) == []


def test_every_rule_has_a_faulty_program():
    rules = {case.rule for case in load_cases(["zoo_faulty", "zoo_feed", "zoo_ranks"]) if case.rule}
    rules |= {"dead_expert", "dead_head", "router_collapse"}  # in adapters/trainers/test_experts.py
    for name in TESTS_OF_OTHER_RULES:
        rules |= set(re.findall(r'"(\w+)"', (ROOT / "tests" / name).read_text(encoding="utf-8"))) & RULES.keys()
    rules = rules.union(*(report.rules for report in load_reports(with_mindspore=False)))
    assert rules - set(AUDIT_RULES.values()) == set(RULES)


@pytest.mark.parametrize("seed", [1, 2])
def test_one_hard_batch_does_not_make_large_updates_a_fault(seed):
    (case,) = (case for case in CASES if case.id == "outputs_that_grow_to_meet_large_targets")
    assert verdict(case, seed) == []


@pytest.mark.parametrize("seed", [1, 3])
def test_tensors_that_become_active_together_are_no_spike(seed):
    (case,) = (case for case in CASES if case.id == "batch_norm_frozen_late")
    assert verdict(case, seed) == []
