"""Small real training runs on PyTorch."""

import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from oracle import Witness

import trainprobe


def mlp(seed=0, bias=True):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(6, 24, bias), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(24, 3, bias)
    return torch.nn.Sequential(*layers)


def loss_of(model):
    dtype = next(model.parameters()).dtype
    return (model(torch.randn(8, 6).to(dtype)) - 1).square().mean()


def train(model, optimizer, steps, probe=None):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if probe is not None:
            probe.log(loss=loss)
    return losses


def record(out, steps=3, model=None, **settings):
    model = model or mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with trainprobe.attach(model, optimizer, out=out, **settings) as probe:
        train(model, optimizer, steps, probe)
    return trainprobe.load(out)


class TorchWitness(Witness):
    def __init__(self, named, *optimizers):
        super().__init__()
        self.named = dict(named.named_parameters() if hasattr(named, "named_parameters") else named)
        self.optimizers = optimizers

    def weights(self):
        self.see("param_pre", self.named)

    def gradients(self, scale=1):
        self.see("grad", {name: p.grad / scale for name, p in self.named.items() if p.grad is not None})

    def before(self):
        self.weights()
        self.gradients()

    def after(self):
        self.see("param_post", self.named)
        for name, parameter in self.named.items():
            for optimizer in self.optimizers:
                self._state(name, "", optimizer.state.get(parameter, {}))
        self.step += 1

    def _state(self, name, path, value):
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                self._state(name, f"{path}.{key}" if path else key, inner)
        elif isinstance(value, torch.Tensor) and path != "step":
            self.see(path, {name: value})

    def update(self, step):
        self.before()
        result = step()
        self.after()
        return result


class WitnessedAdamW(torch.optim.AdamW):
    """For loops that a trainer owns: its `witness` sees each update from inside."""

    def __init__(self, model, **options):
        super().__init__(model.parameters(), **options)
        self.witness = TorchWitness(model, self)

    def step(self, closure=None):
        loss = None if closure is None else closure()
        self.witness.update(super().step)
        return loss


def check(out, program, **settings):
    """Runs `program(attach)` with and without the probe. It returns a witness, whose rows must be the run's.

    Every weight, gradient and state must have the same bits both times, and so must the random generator.
    """
    probes = []

    def attach(model, optimizer):
        probes.append(trainprobe.attach(model, optimizer, out=out, strict=True, **settings))
        return probes[-1]

    bare, random = program(lambda *_: trainprobe.Probe(None, out)), torch.get_rng_state()
    witness = program(attach)
    for probe in probes:
        probe.stop()
    assert torch.equal(random, torch.get_rng_state())
    assert {k: row["checksum"] for k, row in witness.rows.items()} == {k: r["checksum"] for k, r in bare.rows.items()}
    run = trainprobe.load(out)
    witness.assert_equals(run.stats())
    assert run.steps().step.tolist() == list(range(witness.step))
    return run, witness


def script(source, name="train.py"):
    """Writes a program, which can import this module, into the working folder."""
    header = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    Path(name).write_text(header + textwrap.dedent(source))
    return name


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def command(*arguments, **options):
    return python("-m", "trainprobe", *arguments, **options)
