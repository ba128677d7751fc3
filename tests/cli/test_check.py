import json
from pathlib import Path

import pytest
from torch_runs import command

LANGUAGE_MODEL = """
import sys, torch
from torch import nn
from torch.nn import functional as F
faults = sys.argv[1:]
torch.manual_seed(0)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first="sequence_first" not in faults)
        self.spare = nn.Linear(2, 2) if "unused" in faults else None
        self.listed = [nn.Linear(16, 16)] if "listed" in faults else []
        self.register_buffer("level", torch.zeros(()), persistent="unsaved" not in faults)

    def forward(self, tokens):
        x = nn.Sequential(self.tokens, *self.listed)(tokens)
        if self.training:
            self.level += 0.1
        length = len(x) if "sequence_first" in faults else x.shape[1]
        x = self.layer(x + self.level, None if "future" in faults else torch.ones(length, length).triu(1).bool())
        x = x - x.mean(0) if "leak" in faults else x
        x = F.dropout(x, 0.1, self.training or "dropout" in faults)
        return self.head(x) * (30 if "logits" in faults else 1)

model = Model()
called = torch.compile(model, backend="aot_eager") if "compiled" in faults else model
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
print("the script's own words")
for step in range(10**9):
    text = (torch.randint(20, (6, 1)) + torch.randint(1, 3, (6, 11)).cumsum(1)) % 20
    x, y = (text[:, :-1].T, text[:, 1:].T) if "sequence_first" in faults else (text[:, :-1], text[:, 1:])
    optimizer.zero_grad()
    F.cross_entropy(called(x).flatten(0, 1), y.flatten()).backward()
    optimizer.step()
    assert step < 2 or "crash" not in faults
"""
ON_MINDSPORE = """
import sys, mindspore as ms, numpy as np
from mindspore import nn, ops

class Model(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Dense(6, 8), nn.Dense(8, 3)

    def construct(self, x):
        return self.last(ops.dropout(ops.softmax(self.first(x), 0), 0.2))

model, random = Model().set_train(), np.random.default_rng(0)
step = nn.TrainOneStepCell(nn.WithLossCell(model, nn.CrossEntropyLoss()), nn.Adam(model.trainable_params()))
while True:
    step(ms.Tensor(random.standard_normal((16, 6), np.float32)), ms.Tensor(random.integers(3, size=16), ms.int32))
"""
EXPERIMENTS = {
    "leak": "Samples do not leak into each other",
    "future": "A causal model does not see the future",
    "dropout": "Evaluation is deterministic",
    "unsaved": "The state_dicts restore the next step",
    "listed": "Every layer is registered",
    "unused": "Every parameter gets a gradient",
    "logits": "The first loss is near chance",
}


def check(source, *arguments):
    Path("train.py").write_text(source)
    done = command("check", "--json", "train.py", *arguments)
    rows = json.loads(done.stdout)
    by_verdict = {v: {r["check"]: r["details"] for r in rows if r["verdict"] == v} for v in ("passed", "failed")}
    assert done.returncode == bool(by_verdict["failed"])
    return by_verdict["passed"], by_verdict["failed"]


@pytest.mark.parametrize("variant", ["compiled", "sequence_first"])
def test_a_sound_script_passes_each_experiment(variant):
    passed, failed = check(LANGUAGE_MODEL, variant)
    assert (failed, passed["The script trains"]) == ({}, "12 steps were made")
    assert passed.keys() >= set(EXPERIMENTS.values())
    assert {path.name for path in Path().iterdir()} == {"train.py"}


@pytest.mark.parametrize(
    "faults", [("leak", "unsaved", "unused", "listed"), ("future", "dropout", "logits")], ids="-".join
)
def test_each_fault_fails_its_own_experiment(faults):
    _, failed = check(LANGUAGE_MODEL, *faults)
    assert failed.keys() & EXPERIMENTS.values() == {EXPERIMENTS[fault] for fault in faults}
    assert "unsaved" not in faults or "they lack model.level" in failed[EXPERIMENTS["unsaved"]]


HANGING = """
import threading, torch
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(16, 8)).square().mean().backward()
optimizer.step()
threading.Event().wait()
"""
SHORT_LORA = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 2, bias=False), torch.nn.Linear(2, 4, bias=False))
torch.nn.init.zeros_(model[1].weight)
optimizer = torch.optim.AdamW(model.parameters())
torch.nn.functional.cross_entropy(model(torch.randn(16, 8)), torch.randint(4, (16,))).backward()
optimizer.step()
"""


@pytest.mark.slow
def test_a_script_that_hangs_fails():
    Path("train.py").write_text(HANGING)
    done = command("check", "--timeout", "20", "train.py")
    assert (done.returncode, "The script trains: it hung" in done.stdout) == (1, True)


def test_what_had_too_few_steps_neither_passes_nor_fails():
    passed, failed = check(SHORT_LORA)
    assert (failed, EXPERIMENTS["unused"] in passed, EXPERIMENTS["unsaved"] in passed) == ({}, False, False)
    (silent,) = (words.split(", ") for title, words in passed.items() if title.endswith("rules found nothing"))
    assert ("nonfinite" in silent, {"no_gradient", "one_batch_only", "loss_scale_collapse"} & set(silent)) == (
        True,
        set(),
    )


def test_on_mindspore():
    passed, failed = check(ON_MINDSPORE)
    assert failed.keys() == {EXPERIMENTS["leak"], EXPERIMENTS["dropout"]}
    assert passed.keys() >= {EXPERIMENTS["unused"], EXPERIMENTS["logits"]}


def test_a_crash_an_idle_script_and_bad_usage():
    Path("train.py").write_text(LANGUAGE_MODEL)
    done = command("check", "train.py", "crash")
    assert (done.returncode, "own words" in done.stderr, "own words" in done.stdout) == (1, True, False)
    assert "Failed\n  The script trains: it ended with the exit code 1 after 3 steps" in done.stdout
    assert check("")[1] == {"The script trains": "it ended before any optimizer made a step"}
    assert command("check", "none.py").returncode == command("check", "--out", ".", "train.py").returncode == 2
