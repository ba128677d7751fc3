"""`make test-engines`: optimizers that keep their moments in few bits."""

import bitsandbytes
import oracle
import pytest
import torch
import torchao.optim
from torch_runs import train
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import trainprobe
from trainprobe.adapters.torch.step import encodings


def recorded(out, kind):
    def trained(attach):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 4096), torch.nn.Tanh(), torch.nn.Linear(4096, 3))
        optimizer = kind(model.parameters(), 1e-4)
        with attach(model, optimizer, out=out, strict=True) as probe, torch.compiler.set_stance("force_eager"):
            train(model, optimizer, 30, probe)
        return model, optimizer

    (bare, _), (model, optimizer) = trained(lambda *_, **__: trainprobe.Probe(None, out)), trained(trainprobe.attach)
    assert all(map(torch.equal, bare.parameters(), model.parameters()))
    run = trainprobe.load(out)
    assert run.findings().empty
    return run, {name: optimizer.state[p] for name, p in model.named_parameters()}


@pytest.fixture(params=["", "portable"], ids=["host", "device"], autouse=True)
def _way(request, monkeypatch):
    monkeypatch.setenv("TRAINPROBE_BACKEND", request.param)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchao_gives_the_values(out, name):
    run, state = recorded(out, getattr(torchao.optim, name))
    for scope in ("exp_avg", "exp_avg_sq"):
        (row,) = run.stats(scope, "0.weight", 29).to_dict("records")
        oracle.assert_stats(row, oracle.stats(state["0.weight"][scope].dequantize()))
    assert run.signals().adam_update_rms.notna().all()


def test_bitsandbytes_gives_codes_that_are_marked_raw(out):
    run, state = recorded(out, bitsandbytes.optim.AdamW8bit)
    rows = run.stats("*state1", ["0.weight", "2.bias"], 29).to_dict("records")
    assert sorted((row["name"], row["scope"]) for row in rows) == [("0.weight", "raw.state1"), ("2.bias", "state1")]
    for row in rows:
        oracle.assert_stats(row, oracle.stats(state[row["name"]]["state1"]))


def test_float8_training_weights_are_read_as_they_are(out, monkeypatch):
    monkeypatch.setattr(encodings, "MOST_DECODED_WEIGHTS", 1)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(2)))
    convert_to_float8_training(model, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))
    optimizer = torch.optim.AdamW(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        model(torch.randn(16, 32)).square().mean().backward()
        optimizer.step()
    run = trainprobe.load(out)
    oracle.assert_stats(run.stats("param_post", "1.weight").iloc[0], oracle.stats(model[1].weight._tensor))
    assert run.gaps().empty
