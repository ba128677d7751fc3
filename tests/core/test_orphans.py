"""A session ends when its optimizers are collected, which the garbage collector may do at any moment."""

import gc
import time

import torch

import trainprobe
from trainprobe.core.schema.findings import finding_from


def test_a_finding_is_stored_if_the_optimizer_is_collected_while_the_rules_run(out):
    model = torch.nn.Linear(2, 2)
    optimizers = [torch.optim.SGD(model.parameters())]

    class Late(trainprobe.Rule):
        def check(self, step):
            gc.collect()
            time.sleep(0.3)  # for the writer to end, if it has been told to
            return "it is late"

    probe = trainprobe.attach(model, optimizers[0], out=out, rules={"late": Late})
    gc.disable()
    try:
        model(torch.ones(2)).sum().backward()
        optimizers[0].step()
        optimizers[0].cycle = optimizers[0]
        optimizers.clear()
        probe.flush()
        probe.stop()
    finally:
        gc.enable()
    stored = [finding_from(row) for chunk in trainprobe.load(out)._coded("findings", None) for row in chunk.to_pylist()]
    assert [finding.message for finding in stored] == ["it is late"]
