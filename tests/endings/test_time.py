"""Each step's wait for data, its samples and tokens, and the rules on them. The clock is the test's own."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from audited import Model, next_token_loss, tokens
from torch_runs import command

import trainprobe
from trainprobe.adapters.torch.device.reader import TorchReader
from trainprobe.endings.record import Frame
from trainprobe.endings.stalls import StallJudge


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def train(out, clock, loading_s, computing_s, steps=45, **settings):
    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 8 * steps

        def __getitem__(self, index):
            clock.now += loading_s
            return tokens(1)[0], (torch.arange(20) < 20 - index % 2 * 5).long()

    model, rules = Model(), {"*": False, "input_bound": True, "throughput_drop": True}
    with trainprobe.attach(
        model, optimizer := torch.optim.Adam(model.parameters()), out=out, rules=rules, strict=True, **settings
    ):
        for index, (ids, mask) in enumerate(torch.utils.data.DataLoader(Samples(), 4)):
            logits = model(ids * mask, mask)
            clock.now += computing_s(index // 2)
            next_token_loss(logits, ids).backward()
            if index % 2:
                optimizer.step(), optimizer.zero_grad()
            for given in torch.utils.data.DataLoader(torch.utils.data.Subset(Samples(), range(8 * (index == 5))), 4):
                with torch.no_grad():
                    model(*given)
    return trainprobe.load(out)


def test_the_columns_and_the_summary(out, clock):
    steps = (run := train(out, clock, 0.001, lambda step: 0.016)).steps()
    assert steps.data_wait_s.tolist() == pytest.approx([0.008] * 45)  # the validation's wait is none of it
    assert (set(steps.samples), set(steps.tokens), len(run.findings())) == ({8}, {4 * 20 + 4 * 15}, 0)
    assert "tokens/s, 199 samples/s" in (printed := command("summary", out).stdout)
    assert "20% waiting for data" in printed


def test_bound_by_input(out, clock):
    (finding,) = train(out, clock, 0.01, lambda step: 0.01, steps=20).findings().itertuples()
    assert (finding.rule, dict(finding.figures)["share"]) == ("input_bound", pytest.approx(0.75, abs=0.06))


@pytest.mark.parametrize(("slow", "rules"), [(range(20, 99), ["throughput_drop"]), (range(25, 30), [])])
def test_a_drop_of_throughput_must_last(out, clock, slow, rules):
    assert train(out, clock, 0, lambda step: 0.06 if step in slow else 0.02).findings().rule.tolist() == rules


def test_a_devices_time_comes_from_its_events(out, clock, monkeypatch):
    from trainprobe.adapters.common.devices import EventTimer

    class Event:
        def __init__(self, enable_timing):
            self.query = lambda: True

        def record(self, stream):
            self.at = clock.now

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    monkeypatch.setattr(TorchReader, "timer", lambda reader: EventTimer(Event, object))
    spans = train(out, clock, 0, lambda step: 0.01, steps=4).steps().device_s
    assert spans[1:].tolist() == pytest.approx([0.02] * 3)


def test_an_installed_trainer_can_hang_and_an_idle_notebook_cannot():
    packages = Path(torch.__file__).parents[1]
    training = [
        Frame(f"{packages}/torch/distributed/c10d.py", 1, "all_reduce"),
        Frame(f"{packages}/tuner/cli.py", 1, "main"),
    ]
    idle = [Frame(f"{packages}/ipykernel/kernelapp.py", 1, "start")]
    assert [all(StallJudge(5).judge(10, frames)) for frames in (training, idle)] == [True, False]
