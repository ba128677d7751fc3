"""Each experiment but `slope` fails for its fault, with the module, and passes for the mended twin."""

import itertools

import numpy as np
import pytest
import torch
from audited import VOCABULARY, Model, assert_passes, next_token_loss, outcomes, the_finding, tokens, train
from torch import nn
from torch.nn import functional as F

TYPES = pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["float32", "bfloat16"])


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_sound_bfloat16_training_with_dropout_passes(out, weights):
    run = train(out, Model(dropout=0.1).to(weights), autocast=torch.bfloat16)
    assert_passes(run, "again", "slope", "precision", "isolation", "update", "evaluation", "registration", "state_dict")
    assert list(run.audits().columns)[-4:] == ["step", "experiment", "outcome", "reason"]
    assert run.audits().reason.str.len().min() > 10


@TYPES
@pytest.mark.parametrize(("bad_step", "told_at"), [(0, 1), (6, 6)])
def test_one_corrupt_element_is_found_with_its_module(out, autocast, bad_step, told_at):
    armed, steps = iter(()), itertools.count()

    def corrupt(x):
        y = F.gelu(x)
        return y.index_put((torch.tensor(1),) * 3, y.new_tensor(3.0)) if next(armed, False) else y

    def passes(model):
        nonlocal armed
        armed = iter([next(steps) == bad_step])
        next_token_loss(model(ids := tokens()), ids).backward()

    run = train(out, Model(corrupt, 0.1), passes, steps=10, autocast=autocast, audit={"every": 3})
    finding = the_finding(run, "again")
    assert (finding["name"], finding["step"]) == ("blocks.1.middle", told_at)
    assert f"step {bad_step} differs" in finding["message"]
    assert "rank 0, device cpu" in finding["message"]
    assert {0, 3, 6, 9} <= set(run.audits().query("experiment == 'again'").step)


def test_noise_that_no_seed_reaches(out):
    run = train(out, Model(lambda x: x + torch.from_numpy(np.random.default_rng().random(x.shape, np.float32))))
    assert the_finding(run, "again")["name"] == "blocks.1.middle"


class Annealed(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


def test_state_that_a_replay_lacks_is_no_corruption(tmp_path):
    gain = [1.0]

    def passes(model):
        gain[0] = 2.0
        loss = next_token_loss(model(ids := tokens()), ids)
        gain[0] = 1.0
        loss.backward()

    for name, run in (("counter", (Model(Annealed()),)), ("setting", (Model(lambda x: x * gain[0]), passes))):
        found = outcomes(train(tmp_path / name, *run, audit={"every": 2, "skip": "state_dict"}))
        assert (found["again"], "failed" in found.values()) == ("not checked", False)


def one_pass_variance(x):
    shifted = x + 30
    return (shifted - shifted.mean(-1, True)) * (
        shifted.square().mean(-1, True) - shifted.mean(-1, True) ** 2
    ).abs().add(0.1).rsqrt()


def test_a_module_that_sixteen_bits_spoil(out):
    finding = the_finding(train(out, Model(one_pass_variance).bfloat16(), audit={"skip": "slope"}), "precision")
    assert finding["name"] == "blocks.1.middle"
    assert dict(finding["figures"])["error"] > 0.2


@pytest.mark.parametrize(
    ("middle", "phase"),
    [
        (lambda x: (400 * x).square().sqrt() / 400, "forward"),
        (lambda x: x + (x * 1e-7).mul(3e4).mul(3e4).mul(1e3).tanh(), "backward"),
    ],
)
def test_where_an_overflow_begins(out, middle, phase):
    finding = the_finding(train(out, Model(middle).half(), steps=1), "precision")
    assert (finding["name"], f"in the {phase} pass" in finding["message"]) == ("blocks.1.middle", True)


def relu_for_silu(graph, inputs):
    for node in graph.graph.nodes:
        node.target = F.relu if node.target is F.silu else node.target
    graph.recompile()
    return graph


@pytest.mark.parametrize("backend", ["aot_eager", relu_for_silu])
@pytest.mark.parametrize("by_block", [False, True])
def test_a_miscompile(out, backend, by_block):
    torch.compiler.reset()
    model = Model(nn.SiLU(), 0.1)
    for block in model.blocks if by_block else ():
        block.compile(backend=backend)
    run = train(out, model if by_block else torch.compile(model, backend=backend), audit={"skip": "state_dict"})
    if backend == "aot_eager":
        assert_passes(run, "again", "compiled", "slope")
    else:
        assert the_finding(run, "compiled")["name"] == "blocks.1.middle"


def with_labels(model):
    model(ids := tokens(), labels=ids).backward()


def left_padded(model):
    mask = (torch.arange(20) >= torch.arange(6)[:, None] * 2).long()
    ids = tokens() * mask
    model(ids, mask, labels=ids.masked_fill(mask.roll(1, 1) * mask == 0, -100)).backward()


def packed(model):
    positions = torch.cat([torch.arange(n) for n in (7, 5, 8)]).expand(6, -1)
    model(ids := tokens(), position_ids=positions, labels=ids).backward()


@TYPES
@pytest.mark.parametrize(
    ("fault", "passes", "name", "words"),
    [
        ({"ahead": 99}, with_labels, "blocks.0.attention", "later tokens"),
        ({"ahead": 1}, with_labels, "blocks.0.attention", "later tokens"),
        ({"ignores": ["padding"]}, left_padded, "blocks.0.attention", "the padding"),
        ({"ignores": ["documents"]}, packed, "blocks.0.attention", "another packed document"),
        ({"middle": lambda x: x.softmax(0)}, with_labels, "blocks.1.middle", "other samples"),
    ],
    ids=["no mask", "off by one", "padding", "documents", "samples"],
)
def test_isolation(tmp_path, autocast, fault, passes, name, words):
    finding = the_finding(
        train(tmp_path / "a", Model(dropout=0.1, **fault), passes, steps=1, autocast=autocast), "isolation"
    )
    assert (finding["name"], words in finding["message"]) == (name, True)
    assert_passes(train(tmp_path / "b", Model(dropout=0.1), passes, steps=1, autocast=autocast), "isolation")


def accumulating(normalise):
    def passes(model):
        batches = [tokens(4, length) for length in (20, 8, 14)]
        total = sum(ids[:, 1:].numel() for ids in batches)
        for ids in batches:
            normalise(next_token_loss(model(ids), ids, reduction="none"), total).backward()

    return passes


@pytest.mark.parametrize(
    ("normalise", "ratio"),
    [
        (lambda losses, total: losses.mean() / 3, 19 / 7),
        (lambda losses, total: losses.sum() / len(losses) / 3, 19 / 7),
        (lambda losses, total: losses.sum() / total, None),
        (lambda losses, total: losses.mean() * (len(losses) / total), None),
    ],
)
def test_splitting(out, normalise, ratio):
    run = train(out, Model(dropout=0.1), accumulating(normalise), steps=1)
    if ratio is None:
        assert_passes(run, "splitting", "again", "slope")
    else:
        assert dict(the_finding(run, "splitting")["figures"])["ratio"] == pytest.approx(ratio, rel=0.01)


@pytest.mark.parametrize("divides", ["never", "the loss", "the gradients"])
def test_means_that_are_added_up(out, divides):
    def passes(model):
        for _ in range(4):
            (model(ids := tokens(), labels=ids) / (4 if divides == "the loss" else 1)).backward()
        for weight in model.parameters() if divides == "the gradients" else ():
            weight.grad /= 4
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    run = train(out, Model(), passes, steps=1)
    assert (
        "4 times" in the_finding(run, "splitting")["message"]
        if divides == "never"
        else not assert_passes(run, "splitting")
    )


@pytest.mark.parametrize(
    ("sampler", "temperature", "words"),
    [("own", 0.7, None), ("own", 1.0, "temperature 0.7"), ("other", 0.7, "another policy")],
)
def test_rollouts(out, sampler, temperature, words):
    model = Model()
    sampling = model if sampler == "own" else Model(F.silu)
    sampling.head.weight.data *= 4 if sampler == "own" else -4

    def passes(model):
        ids = tokens(8, 4)
        with torch.no_grad():
            for _ in range(8):
                ids = torch.cat([ids, torch.multinomial((sampling(ids)[:, -1] / 0.7).softmax(-1), 1)], 1)
        logits = model(ids)[:, 3:-1] / temperature
        (F.cross_entropy(logits.mT, ids[:, 4:], reduction="none") * torch.randn(8, 1)).mean().backward()

    run = train(out, model, passes)
    assert words in the_finding(run, "generation")["message"] if words else not assert_passes(run, "generation")


class FusedAdamW(torch.optim.Optimizer):
    def __init__(self, parameters, fault):
        super().__init__(parameters, {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1})
        self.fault = fault

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state |= {} if state else {"step": 0, "exp_avg": 0 * weight, "exp_avg_sq": 0 * weight}
            state["step"] += 1
            first = state["exp_avg"].lerp_(weight.grad, 0.1) / (1 - 0.9 ** state["step"] * (self.fault != "bias"))
            second = state["exp_avg_sq"].lerp_(weight.grad**2, 0.01) / (
                1 - 0.99 ** state["step"] * (self.fault != "bias")
            )
            change = 1e-2 * (first / (second.sqrt() + 1e-8) + 0.1 * weight * (self.fault != "decay"))
            change.view(-1)[-3:] *= self.fault != "tail" or weight.numel() != VOCABULARY
            weight -= change


@pytest.mark.parametrize(
    ("fault", "words"), [(None, ""), ("bias", "bias correction"), ("decay", "weight decay"), ("tail", "head.bias")]
)
def test_a_faulty_fused_optimizer(out, fault, words):
    run = train(out, model := Model(), optimizer=FusedAdamW(model.parameters(), fault))
    assert words in the_finding(run, "update")["message"] if fault else not assert_passes(run, "update")


OPTIMIZERS = {
    "AdamW, fused": lambda weights: torch.optim.AdamW(weights, 1e-2, fused=True),
    "Adam, amsgrad": lambda weights: torch.optim.Adam(weights, 1e-2, weight_decay=0.1, amsgrad=True, maximize=True),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.01, nesterov=True),
    "SGD, dampened": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, 0.5),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, momentum=0.9, centered=True),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, lr_decay=0.1, initial_accumulator_value=0.1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_optimizers_of_pytorch_pass(out, make, dtype):
    model, others = Model().to(dtype), ["slope", "precision", "isolation", "state_dict", "evaluation"]
    rows = train(out, model, optimizer=make(model.parameters()), audit={"skip": others}).audits()
    assert rows.query("experiment == 'update'")[["step", "outcome"]].to_numpy().tolist() == [
        [0, "passed"],
        [3, "passed"],
    ]


def test_an_unknown_formula_is_not_checked(out):
    run = train(out, model := Model(), optimizer=torch.optim.NAdam(model.parameters()), steps=1)
    assert "NAdam is not known" in run.audits().set_index("experiment").reason["update"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_audit_sets_off_no_warning_of_the_framework(out, request):
    torch.set_warn_always(True)  # or only the first test to cause one would see it
    request.addfinalizer(lambda: torch.set_warn_always(False))
    run = train(out, Model(dropout=0.1), accumulating(lambda losses, total: losses.sum() / total))
    assert_passes(run, "splitting", "again", "slope", "isolation", "update")
