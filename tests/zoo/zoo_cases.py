"""The zoo's register, and how a program is scored. The labels are model-labelled."""

import contextlib
import importlib
import io
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch

import numpy as np
import torch

import trainprobe
from trainprobe.core.schema.findings import finding_from
from trainprobe.rules.engine import without_withdrawn

MODULES = ["zoo_faulty", "zoo_healthy", "zoo_held_out", "zoo_feed", "zoo_mindspore", "zoo_mindspore_held_out"]
CASES = []
WITHOUT_THE_CLOCK = {"input_bound": False, "throughput_drop": False}  # they would score the machine


@dataclass(frozen=True)
class Case:
    """`rule` is None for a healthy program. `name` is a glob, and `steps` holds the step of the first finding."""

    program: Callable
    rule: str | None = None
    name: str | None = None
    steps: range | None = None

    @property
    def id(self):
        return self.program.__name__

    @property
    def held_out(self):
        return self.program.__module__.endswith("held_out")


def faulty(rule, name=None, at=None, by=None):
    """`at` is the step of a fault that can be known at once, and `by` bounds one that shows over time."""
    steps = range(at, at + 2) if at is not None else range(*by) if by else None
    return lambda program: CASES.append(Case(program, rule, name, steps)) or program


def healthy(program):
    CASES.append(Case(program))
    return program


def load_cases(modules=MODULES):
    for module in modules:
        importlib.import_module(module)
    return [case for case in CASES if case.program.__module__ in modules]


class Attach:
    """What a program is given. It is called as `trainprobe.attach` is, and has a `callback` for trainers."""

    def __init__(self, **settings):
        self._settings, self.probes = {"rules": WITHOUT_THE_CLOCK} | settings, []

    def __call__(self, model, optimizer, **settings):
        self.probes.append(trainprobe.attach(model, optimizer, **self._settings | settings))
        return self.probes[-1]

    def callback(self):
        from trainprobe.adapters.transformers import ProbeCallback

        return ProbeCallback(**self._settings)


def verdict(case, seed, with_info=False, **settings):
    """Return the warnings and errors of one run, which must be the same live and offline.

    With seed 1, `on_finding` has each step checked as it ends. Otherwise the writer checks many at once, as by default.
    """
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    told, quiet = [], io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(quiet), contextlib.redirect_stdout(quiet):
        case.program(attach := Attach(out=out, **settings, **({"on_finding": told.append} if seed == 1 else {})))
        for probe in attach.probes:
            probe.stop()
        run = trainprobe.load(out)
        live = [finding_from(row) for chunk in run._scan_encoded("findings", None) for row in chunk.to_pylist()]
        offline = run.findings()
    assert seed != 1 or [one.message for one in told] == [one.message for one in live]
    found = sorted(
        without_withdrawn(live), key=lambda finding: (finding.attempt, finding.step, "audit" not in finding.rule)
    )
    assert [(f.step, f.rule, f.message) for f in found] == list(
        zip(offline.step, offline.rule, offline.message, strict=True)
    )
    return [finding for finding in found if with_info or finding.severity != "info"]


def mistake(case, findings):
    """What is wrong with a verdict, or None."""
    if not findings:
        return case.rule and f"missed {case.rule}"
    first = findings[0]
    right = first.rule == case.rule and (case.name is None or fnmatch(first.name or "", case.name))
    return None if right and (case.steps is None or first.step in case.steps) else f"wanted {case.rule}, got {first}"
