"""Copies of the weights, what a run starts from, schedules, and habits that must stay quiet."""

import copy
import sys
import weakref

import pytest
import torch
from language import batch, fit, llama, regressor, warned
from torch import nn
from torch_runs import record
from typer.testing import CliRunner

import trainprobe
from trainprobe.cli.main import app


def follow(kept, model, share):
    with torch.no_grad():
        for own, weight in zip(kept, model.parameters(), strict=True):
            own.lerp_(weight.to(own.dtype), share)


def cloned(model, dtype=torch.float32):
    return [weight.detach().to(dtype, copy=True) for weight in model.parameters()]


@pytest.mark.parametrize(
    ("make", "share", "rules"),
    [
        (cloned, 0.1, []),
        (cloned, 0.0, ["copy_stale"]),
        (cloned, 1.0, ["copy_is_the_model"]),
        (lambda model: cloned(model, torch.bfloat16), 1e-4, ["copy_stale"]),
        (lambda model: [weight.detach() for weight in model.parameters()], 0.1, ["copy_is_the_model"]),
        (lambda model: [torch.randn_like(weight) for weight in model.parameters()], 1e-3, ["copy_from_other_weights"]),
    ],
    ids=["sound", "never updated", "no decay", "in bf16", "no copy", "made before the load"],
)
def test_an_ema(out, make, share, rules):
    model, loss_of = regressor()
    ema = make(model)
    assert warned(fit(out, model, loss_of, 26, lambda: follow(ema, model, share), lr=1e-3)) == rules


def test_what_is_kept_beside_an_ema_is_no_fault_of_it(out):
    model, loss_of = regressor()
    ema = cloned(model)
    _others = {
        "checkpoint": {"ema": cloned(model)},
        "first_ema": cloned(model),
        "ema": {"source": model.state_dict()},
        "grad_ema": [torch.randn_like(weight) for weight in model.parameters()],
    }
    assert warned(fit(out, model, loss_of, 26, lambda: follow(ema, model, 0.1), lr=1e-3)) == []


@pytest.mark.parametrize("backend", ["host", "portable"])
def test_the_distance_is_that_of_the_compared_elements(out, monkeypatch, backend):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    model, wanted = nn.Linear(8, 4), [0.0]
    ref_model = copy.deepcopy(model)

    def note():
        wanted.append(
            ((ref_model.weight.double() - model.weight.double()).norm() / model.weight.double().norm()).item()
        )

    rows = fit(out, model, lambda: model(torch.randn(4, 8)).square().mean(), 10, note).copies()
    assert rows[["step", "name", "role"]].values.tolist() == [
        [step, "ref_model", "reference"] for step in (0, 1, 2, 4, 8)
    ]
    assert rows.distance.tolist() == pytest.approx([wanted[step] for step in rows.step])


@pytest.mark.parametrize(("every", "rules"), [(10, []), (1000, ["copy_stale"])])
def test_a_rollout_copy_that_was_given_with_the_model(out, every, rules):
    policy, loss_of = regressor()
    both, steps = (
        nn.ModuleDict({"policy": policy, "old_policy": copy.deepcopy(policy).requires_grad_(False)}),
        iter(range(1, 99)),
    )
    sync = lambda: next(steps) % every or both["old_policy"].load_state_dict(policy.state_dict())  # noqa: E731
    assert warned(fit(out, both, loss_of, 26, sync)) == rules


def test_looking_keeps_no_variable_alive_and_spoils_no_locals(out):
    (model, loss_of), references = regressor(), []
    optimizer = torch.optim.Adam(model.parameters())

    def loop():
        with trainprobe.attach(model, optimizer, out=out):
            large = torch.ones(9)
            references.append(weakref.ref(large))
            loss_of().backward(), optimizer.step()
            del large
            return references[0]() is None or sys.gettrace() is not None

    def configured(rate=0.1):
        settings = locals()
        return loop(), set(settings)

    assert configured() == (True, {"rate", "loop"})


def with_masters(out, loads_late=False, copies_back=True):
    model, _ = regressor()
    masters = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.Adam(masters, 1e-2)
    model.bfloat16()
    if loads_late:
        model.load_state_dict({name: 3 * weight for name, weight in model.state_dict().items()})
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for x in torch.randn(10, 32, 8).bfloat16():
            model.zero_grad(), nn.functional.mse_loss(model(x), x[:, :4]).backward()
            for master, weight in zip(masters, model.parameters(), strict=True):
                master.grad = weight.grad.float()
            optimizer.step()
            copies_back and follow(model.parameters(), nn.ParameterList(masters), 1.0)
    return warned(trainprobe.load(out))


@pytest.mark.parametrize(
    ("options", "rules"),
    [({}, []), ({"loads_late": True}, ["master_overwrites_weights"]), ({"copies_back": False}, ["master_not_copied"])],
)
def test_master_weights(out, options, rules):
    assert with_masters(out, **options) == rules


def untied(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())


def half_loaded(model):
    for name, weight in model.named_parameters():
        if "norm" in name and ".1." not in name:
            weight.data += 0.1 * torch.randn_like(weight)


def overwritten(name, value):
    return lambda model: (model.state_dict(keep_vars=True) | dict(model.named_buffers()))[name].data.fill_(value)


@pytest.mark.parametrize(
    ("spoil", "rule", "name"),
    [
        (untied, "weights_untied", "lm_head.weight"),
        (half_loaded, "partly_loaded", "model.layers.1.input_layernorm.weight"),
        (overwritten("model.rotary_emb.inv_freq", 3e30), "uninitialised", "model.rotary_emb.inv_freq"),
        (overwritten("model.layers.1.mlp.up_proj.weight", 4e-41), "uninitialised", "model.layers.1.mlp.up_proj.weight"),
        (overwritten("model.norm.weight", 0), "uninitialised", "model.norm.weight"),
    ],
)
def test_what_a_run_starts_from(out, spoil, rule, name):
    spoil(model := llama(2, tie_word_embeddings=True))
    found = fit(out, model, lambda: model(**batch()).loss, 3).findings()
    assert found[["rule", "name", "step"]].values.tolist()[:1] == [[rule, name, 0]]


@pytest.mark.parametrize(("prompt", "rules"), [(3, []), (200, ["type_too_narrow"])])
def test_rotary_frequencies_in_bf16_matter_in_long_sequences(out, prompt, rules):
    model = llama().bfloat16()
    assert warned(fit(out, model, lambda: model(**batch(2, prompt)).loss, 2)) == rules


@pytest.mark.parametrize(("times", "rules"), [(1, []), (3, ["scheduler_too_fast"])])
def test_a_scheduler_moves_once_for_each_update(out, times, rules):
    model, loss_of = regressor()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := torch.optim.Adam(model.parameters()), 0.99)
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for _ in range(6):
            loss_of().backward(), optimizer.step(), optimizer.zero_grad(), [scheduler.step() for _ in range(times)]
    assert warned(trainprobe.load(out)) == rules


def test_a_schedule_free_optimizer_is_quiet(out):
    from schedulefree import AdamWScheduleFree

    model, loss_of = regressor()
    with trainprobe.attach(model, optimizer := AdamWScheduleFree(model.parameters(), 1e-2), out=out, strict=True):
        for _ in range(3):
            optimizer.train()
            for _ in range(9):
                loss_of().backward(), optimizer.step(), optimizer.zero_grad()
            optimizer.eval()
    assert warned(trainprobe.load(out)) == []


def test_a_loss_in_chunks_is_one_micro_batch(out):
    parts = nn.ModuleDict({"body": regressor()[0], "head": nn.Linear(4, 4)})
    with trainprobe.attach(parts, optimizer := torch.optim.Adam(parts.parameters()), out=out, accumulation_steps=1):
        for x in torch.randn(6, 32, 8):
            cut = (hidden := parts["body"](x)).detach().requires_grad_()
            for own, target in zip(cut.chunk(4), x[:, :4].chunk(4), strict=True):
                (nn.functional.mse_loss(parts["head"](own), target) / 4).backward()
            hidden.backward(cut.grad), optimizer.step(), optimizer.zero_grad()
    assert warned(trainprobe.load(out)) == []


@pytest.mark.parametrize("layer", [0, 2, 4])
@pytest.mark.parametrize(
    "hold", [nn.Module.zero_grad, lambda own: own.zero_grad(set_to_none=False)], ids=["none", "zeros"]
)
def test_a_layer_that_is_held_still_at_first_is_no_warning(out, layer, hold):
    model, loss_of = regressor()
    with trainprobe.attach(model, optimizer := torch.optim.Adam(model.parameters()), out=out, strict=True):
        for step in range(40):
            loss_of().backward()
            step < 30 and hold(model[layer])
            optimizer.step(), optimizer.zero_grad()
    stored = trainprobe.load(out).sql("select distinct severity from findings")
    assert stored.severity.tolist() == ["info"]


def test_a_gradient_that_is_zeroed_but_for_one_row_is_not_wiped(out):
    table = nn.Embedding(500, 8)
    with trainprobe.attach(table, optimizer := torch.optim.SGD(table.parameters(), 0.1), out=out, strict=True):
        for _ in range(8):
            table(torch.arange(500)).square().sum().backward()
            table.weight.grad[:251], table.weight.grad[252:] = 0, 0
            optimizer.step(), optimizer.zero_grad()
    assert "grads_discarded" not in warned(trainprobe.load(out))


@pytest.mark.parametrize(("rate", "rules"), [(0.01, []), (0.0, ["no_gradient"])])
def test_a_weight_that_the_program_updates_itself_needs_no_gradient(out, rate, rules):
    model, loss_of = regressor()
    model.balance = nn.Parameter(torch.zeros(4))
    assert warned(fit(out, model, loss_of, 30, lambda: model.balance.data.add_(rate))) == rules


def test_a_healthy_verdict_is_one_line(out):
    record(out, 110)
    plain, whole = (CliRunner().invoke(app, ["diagnose", str(out), *more]).output for more in ([], ["--all"]))
    assert plain == "No findings in 110 steps.\n"
    assert "router_collapse: the router monitor is off" in whole
