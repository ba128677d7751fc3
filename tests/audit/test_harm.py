"""An audit changes no bit of the training, whatever becomes of its experiments."""

import os
import random
import signal

import numpy as np
import pytest
import torch
from audited import WIDTH, Apply, Model, listed, next_token_loss, outcomes, tokens, train
from torch import nn

import trainprobe
from trainprobe.core.pause import PAUSE


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.losses = nn.BatchNorm1d(2 * WIDTH), []
        self.layer, self.generator = nn.utils.spectral_norm(nn.Linear(2 * WIDTH, 2 * WIDTH)), torch.Generator()

    def forward(self, x):
        self.losses.append(1)
        noise = torch.rand(x.shape, generator=self.generator) * random.random() * np.random.rand()
        return self.layer(self.norm(x.mT).mT) + noise


def everything(out, middle=Stateful, scaled=False, **settings):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = Model(middle(), dropout=0.1)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    scaler = torch.amp.GradScaler("cpu", 2.0**24, enabled=scaled)
    probe = out and trainprobe.attach(model, optimizer, out=out, strict=True, rules=False, **settings)
    for _ in range(14 if scaled else 7):
        for _ in range(2):
            with torch.autocast("cpu", torch.float16, enabled=scaled):
                loss = next_token_loss(model(ids := tokens()), ids) / 2
            scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), scheduler.step()
    probe and probe.stop()
    moments = [value for state in optimizer.state.values() for value in state.values()]
    counts = random.random(), np.random.rand(), scaler.get_scale(), len(getattr(model.blocks[1].middle, "losses", ()))
    return [*model.state_dict().values(), *moments, torch.get_rng_state(), torch.tensor(counts)]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("scaled", [False, True])
def test_the_same_bits(out, scaled):
    assert all(map(torch.equal, everything(out, scaled=scaled, audit={"every": 2}), everything(None, scaled=scaled)))
    found = outcomes(run := trainprobe.load(out))
    assert ([found[name] for name in ("slope", "isolation", "splitting", "update")], len(run.findings())) == (
        ["passed"] * 4,
        0,
    ), listed(run)
    assert ("the audit waits for the next step" in listed(run)) == scaled


@pytest.mark.parametrize("allowed", [0, 3, 9])
def test_an_experiment_that_runs_out_of_memory_is_not_checked(out, allowed):
    replays = iter(range(allowed))

    def scarce(x):
        if PAUSE.is_on and next(replays, None) is None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.relu()

    audited, plain = (everything(folder, lambda: Apply(scarce), audit=True) for folder in (out, None))
    assert all(map(torch.equal, audited, plain))
    rows = trainprobe.load(out).audits(parts=True).set_index("part")
    assert rows.loc["The gradient is the slope of the loss", ["outcome", "reason"]].tolist() == [
        "not checked",
        "the experiment ran out of memory",
    ]


def test_a_signal_handler_never_sees_moved_weights(out):
    seen = []

    def signalling(x):
        if PAUSE.is_on:
            os.kill(os.getpid(), signal.SIGUSR1)
        return x.relu()

    model = Model(signalling)
    first = [weight.clone() for weight in model.parameters()]
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(all(map(torch.equal, first, model.parameters()))))
    try:
        train(out, model, steps=1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (len(seen) > 20, all(seen)) == (True, True)


def test_between_audits_nothing_of_them_is_installed(out):
    backward, multinomial, installed = torch.Tensor.backward, torch.multinomial, []

    def passes(model):
        installed.append((torch.Tensor.backward is not backward, torch.multinomial is not multinomial))
        next_token_loss(model(ids := tokens()), ids).backward()

    train(out, Model(), passes, steps=8, audit={"every": 6})
    assert installed == [(step in (0, 3, 6),) * 2 for step in range(8)]


def test_it_is_off_by_default_and_says_what_it_cannot_do(tmp_path):
    rows = train(tmp_path / "a", Model(), steps=1, audit=None).audits()
    assert (len(rows), {"step", "experiment", "outcome", "reason"} <= set(rows)) == (0, True)
    model = Model()
    with (
        pytest.warns(trainprobe.RecordingWarning, match="audit is off"),
        trainprobe.attach(model, None, out=tmp_path / "b", audit=True) as probe,
        probe.step(),
    ):
        pass
    rows = trainprobe.load(tmp_path / "b").audits()
    assert (len(rows), set(rows.outcome), rows.reason.str.contains("no optimizer").all()) == (11, {"not checked"}, True)


@pytest.mark.parametrize("audit", ["yes", {"every": 0}, {"evry": 5}, {"skip": "slop"}])
def test_a_wrong_setting(audit):
    with pytest.raises(trainprobe.SettingsError, match="audit"):
        trainprobe.attach(model := Model(), torch.optim.SGD(model.parameters()), audit=audit)


def test_a_graph_that_outlasts_another_optimizers_step(out):
    networks = {"G": nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), "D": nn.Linear(4, 1)}
    optimizers = {key: torch.optim.Adam(network.parameters()) for key, network in networks.items()}
    with trainprobe.attach(networks, optimizers, out=out, audit=True, strict=True, rules=False):
        for _ in range(5):
            fake = networks["G"](torch.randn(16, 4))
            for key, given in (("D", fake.detach()), ("G", fake)):
                optimizers[key].zero_grad()
                networks["D"](given).square().mean().backward()
                optimizers[key].step()
    rows = trainprobe.load(out).audits().query("experiment in ('again', 'slope')")
    assert (rows.optimizer.tolist(), set(rows.outcome)) == (["D", "D", "G", "G"], {"passed"})
