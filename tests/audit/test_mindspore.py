"""The audit in MindSpore's PyNative mode."""

import contextlib

import mindspore as ms
import numpy as np
import pytest
from audited import assert_passes, outcomes, the_finding
from mindspore import nn, ops
from mindspore.experimental import optim

import trainprobe


class Apply(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


class WrongSquare(nn.Cell):
    def construct(self, x):
        return x * x

    def bprop(self, x, result, gradient):
        return (gradient * x,)


class Net(nn.Cell):
    def __init__(self, middle=ops.tanh, ahead=0):
        super().__init__()
        ms.set_seed(0)
        self.tokens, self.up, self.head = (
            nn.Embedding(20, 16, embedding_table="xavier_normal"),
            nn.Dense(16, 16),
            nn.Dense(16, 20),
        )
        self.mix = Apply(lambda x: x + ops.matmul(ms.Tensor(np.tri(x.shape[1], k=ahead) / 4, x.dtype), x))
        self.middle = middle if isinstance(middle, nn.Cell) else Apply(middle)

    def construct(self, ids):
        return self.head(self.middle(self.up(self.mix(self.tokens(ids)))))


def train(out, model, make=lambda weights: nn.Adam(weights, 1e-2), lengths=(12,), steps=4, **settings):
    optimizer, random = make(model.set_train().trainable_params()), np.random.default_rng(0)

    def loss_of(ids):
        return ops.cross_entropy(model(ids)[:, :-1].reshape(-1, 20).float(), ids[:, 1:].reshape(-1)) / len(lengths)

    gradients_of, settings = ms.grad(loss_of, None, optimizer.parameters), {"audit": True, "strict": True} | settings
    with trainprobe.attach(model, optimizer, out=out, rules=False, **settings) if out else contextlib.nullcontext():
        for _ in range(steps):
            each = [gradients_of(ms.Tensor(random.integers(20, size=(6, n)), ms.int32)) for n in lengths]
            optimizer(tuple(map(sum, zip(*each, strict=True))))
    return trainprobe.load(out) if out else None


def test_sound_training_passes_with_the_same_bits(out):
    audited, plain = Net(), Net()
    ms.load_param_into_net(plain, {weight.name: weight.clone() for weight in audited.get_parameters()})
    run = train(out, audited, lengths=(12, 12), audit={"every": 2})
    train(None, plain, lengths=(12, 12))
    assert_passes(run, "again", "slope", "isolation", "splitting", "update", "evaluation")
    for first, second in zip(audited.get_parameters(), plain.get_parameters(), strict=True):
        assert np.array_equal(first.asnumpy(), second.asnumpy())


@pytest.mark.parametrize(
    ("fault", "experiment", "name"),
    [
        (lambda: {"middle": WrongSquare()}, "slope", "middle"),
        (lambda: {"middle": lambda x: x * ops.sigmoid(ops.stop_gradient(x))}, "slope", "middle"),
        (lambda: {"ahead": 1}, "isolation", "mix"),
        (
            lambda: {"middle": lambda x: x + ms.Tensor(np.random.default_rng().random(x.shape), x.dtype)},
            "again",
            "middle",
        ),
    ],
    ids=["bprop", "stop_gradient", "future", "noise"],
)
def test_a_fault_is_named(out, fault, experiment, name):
    assert the_finding(train(out, Net(**fault()), steps=1), experiment)["name"] == name


def test_uneven_micro_batches(out):
    assert dict(the_finding(train(out, Net(), lengths=(13, 5), steps=1), "splitting")["figures"])[
        "ratio"
    ] == pytest.approx(3, 0.01)


@pytest.mark.parametrize(
    "middle",
    [lambda: nn.Dropout(p=0.2), lambda: lambda x: x + ops.stop_gradient(ops.round(8 * x) / 8 - x)],
    ids=["dropout", "rounding"],
)
def test_what_is_meant_passes(out, middle):
    assert_passes(train(out, Net(middle()), steps=1), "again", "slope", "isolation")


@pytest.mark.parametrize("offset", [0, 300])
def test_precision(out, offset):
    run = train(out, Net(lambda x: (x + offset) - offset).to_float(ms.float16), steps=1, audit={"skip": "slope"})
    assert the_finding(run, "precision")["name"] == "middle" if offset else outcomes(run)["precision"] == "passed"


def test_nesterov_momentum_fails_exactly_where_the_kernel_ignores_it(out):
    weight = ms.Parameter(ms.Tensor([0.0], ms.float32), name="weight")
    nn.Momentum([weight], 1.0, 0.9, use_nesterov=True)((ms.Tensor([1.0]),))
    run = train(out, Net(), lambda weights: nn.Momentum(weights, 0.1, 0.9, use_nesterov=True), steps=1)
    is_ignored = weight.asnumpy()[0] != pytest.approx(-1.9)
    assert run.findings().message.str.contains("leaves out Nesterov's momentum").tolist() == [True] * is_ignored


OPTIMIZERS = {
    "Adam": lambda weights: nn.Adam(weights, 1e-2, weight_decay=0.1),
    "AdamWeightDecay": lambda weights: nn.AdamWeightDecay(weights, 1e-2, weight_decay=0.1),
    "Momentum": lambda weights: nn.Momentum(weights, 0.1, 0.9, 0.01),
    "SGD": lambda weights: nn.SGD(weights, 0.1, 0.9, 0.1, 0.01),
    "optim.AdamW": lambda weights: optim.AdamW(weights, 1e-2),
    "optim.SGD": lambda weights: optim.SGD(weights, 0.1, 0.9, weight_decay=0.01),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_optimizers_pass(out, make):
    rows = train(out, Net(), make, audit={"skip": ["slope", "isolation"]}).audits().query("experiment == 'update'")
    assert rows.outcome.tolist() == ["passed"] * 2, rows.reason.tolist()
