"""Tokens, terms and copies on MindSpore."""

import copy

import mindspore as ms
import numpy as np
import pytest
import torch
from doc_blocks import blocks, run_block
from language import BOS, VOCABULARY, batch, warned
from mindspore import nn, ops

import trainprobe


class Model(nn.Cell):
    def __init__(self, cut=lambda term: term):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 16), nn.Dense(16, VOCABULARY)
        self.criterion, self.cut, self.seen = nn.CrossEntropyLoss(), cut, []

    def construct(self, input_ids, labels):
        logits = self.head(hidden := self.embedding(input_ids))
        loss = self.criterion(logits[:, :-1].reshape(-1, VOCABULARY), labels[:, 1:].reshape(-1))
        z_loss = self.cut(hidden.square().mean())
        self.seen += [loss.item(), 0.5 * z_loss.item()]
        return loss + 0.5 * z_loss


def batches(count, label="labels", **options):
    torch.manual_seed(0)
    return [
        [ms.Tensor(own[key].numpy().astype(np.int32)) for key in ("input_ids", label)]
        for own in (batch(**options) for _ in range(count))
    ]


def trained(model, data):
    optimizer = nn.Adam(model.trainable_params(), 0.01)
    rows = run_block(blocks("docs/language_models.md")[-1], model=model, optimizer=optimizer, data=data)["rows"]
    return rows, trainprobe.load("runs/a")


@pytest.mark.parametrize("backend", ["host", "portable"])
def test_the_recipe(monkeypatch, backend):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    rows, run = trained(model := Model(), data := batches(5))
    assert rows.counted.tolist() == [(labels.asnumpy() >= 0).sum() for _, labels in data]
    assert (set(rows["shift"]), warned(run), len(run.gaps())) == ({1}, [], 0)
    terms = run.terms()
    assert (terms.name.tolist(), terms.reaches[:2].tolist()) == (["loss", "z_loss"] * 5, [3, 1])
    assert terms.value.tolist() == pytest.approx(model.seen)


@pytest.mark.parametrize(
    ("make", "options", "rule"),
    [
        (Model, {"label": "input_ids"}, "padding_in_loss"),
        (Model, {"opening": (BOS, BOS)}, "start_token_doubled"),
        (lambda: Model(ops.stop_gradient), {}, "term_without_gradient"),
    ],
)
def test_a_fault_is_named(make, options, rule):
    assert warned(trained(make(), batches(10, **options))[1]) == [rule]


def test_an_ema_that_is_never_updated():
    ema_model = copy.deepcopy(model := Model())
    found = trained(model, batches(18))[1].findings()
    assert (found[["rule", "name"]].values.tolist(), ema_model.seen) == ([["copy_stale", "ema_model"]], [])
