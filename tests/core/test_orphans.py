"""A session ends when its optimizers are collected, which the garbage collector may do at any moment."""

import time

import torch

import trainprobe
from trainprobe.rules.engine import RuleEngine


def test_a_finding_is_stored_if_the_optimizer_is_collected_while_the_rules_run(out, monkeypatch):
    model, steps = torch.nn.Linear(2, 2), RuleEngine.steps
    optimizers = [torch.optim.SGD(model.parameters())]

    def collecting(engine, batches):
        findings = steps(engine, batches)
        if findings and optimizers:
            optimizers.clear()
            time.sleep(0.3)  # for the writer to end, if it has been told to
        return findings

    probe = trainprobe.attach(model, optimizers[0], out=out)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        optimizers[0].step()
    monkeypatch.setattr(RuleEngine, "steps", collecting)
    probe.flush()
    probe.stop()
    assert trainprobe.load(out).table("findings").rule.tolist() == ["grads_not_cleared"]
