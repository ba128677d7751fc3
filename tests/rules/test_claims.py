"""A finding says only what the recorded steps show, and goes when later ones prove it wrong."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_runs import command, loss_of, mlp, record, train

import trainprobe


def fit(out, steps, model=None, optimizer=None, loss=None, before=None, between=None, **settings):
    """Returns the findings, which must be the live ones less those that were withdrawn."""
    model, live = model or mlp(), []
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, on_finding=live.append, **settings):
        for step in range(steps):
            before and before(step, model, optimizer)
            model.zero_grad()
            (loss(step, model) if loss else loss_of(model)).backward()
            between and between(step, model)
            optimizer.step()
    found = list(trainprobe.load(out).findings().itertuples())
    gone = {(one.rule, one.withdraws) for one in live}
    assert [one.message for one in found] == [one.message for one in live if (one.rule, one.step) not in gone]
    return found


def spoil(at, clip=None):
    def between(step, model):
        model[0].weight.grad[0, 0] *= torch.nan if step == at else 1
        clip and clip(list(model.parameters()))

    return between


def by_hand(parameters):
    norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
    for p in parameters:
        p.grad /= norm.clamp(min=1)


def test_a_nan_is_placed_where_it_was_before_clipping(out):
    (found,) = fit(out, 4, between=spoil(2, lambda parameters: nn.utils.clip_grad_norm_(parameters, 1.0)))
    assert (found.rule, found.step, found.name) == ("nonfinite", 2, "0.weight")
    assert "only it had some before clipping spread it to 4" in found.message
    assert trainprobe.load(out).steps().nonfinite_before_clip.tolist() == [0, 0, 1, 4]


def test_after_clipping_by_hand_no_tensor_is_called_the_first(out):
    (found,) = fit(out, 4, between=spoil(2, by_hand))
    assert "if they were clipped, it may have begun in another" in found.message
    assert "first" not in found.message


@pytest.mark.parametrize(("settings", "span"), [({"every": 10}, "11 to 19"), ({"start": 20}, "0 to 19")])
def test_a_nan_from_an_unrecorded_step_is_not_blamed_on_the_initialisation(out, settings, span):
    (found,) = fit(out, 21, between=spoil(13), **settings)
    assert found.step == 20
    assert f"steps {span}, which are not recorded" in found.message
    assert "initialisation" not in found.advice


@pytest.mark.parametrize(("at", "advice"), [(0, "initialisation"), (2, "between steps")])
def test_a_nan_in_a_weight_before_its_update(out, at, advice):
    (found,) = fit(out, 3, before=lambda step, model, _: step == at and model[0].bias.data.fill_(torch.nan))
    assert advice in found.advice


def heads():
    torch.manual_seed(0)
    return nn.ModuleDict({name: nn.Linear(6, 3) for name in ("main", "late", "never")})


def loss_of_heads(uses):
    return lambda step, model: sum(loss_of(head) * factor for head, factor in uses(step, *model.values()))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("idle", [[], [0]], ids=["none", "zeros"])
def test_a_head_that_only_unrecorded_steps_use_is_not_idle(tmp_path, kind, idle):
    def uses(step, main, other, third):
        return [(main, 1), (third, 1), *((other, factor) for factor in ([1] if step % 2 else idle))]

    model = heads()
    assert fit(tmp_path / "a", 60, model, kind(model.parameters()), loss_of_heads(uses), every=2) == []
    model, never = heads(), loss_of_heads(lambda step, *given: uses(0, *given))
    (found,) = fit(tmp_path / "b", 60, model, kind(model.parameters()), never, every=2)
    assert (found.rule, found.name) == ("no_gradient", "late.weight")
    assert "20 recorded steps" in found.message


def test_a_cyclic_rate_that_is_0_in_each_recorded_step(out):
    def cycle(step, model, optimizer):
        optimizer.param_groups[0]["lr"] = 1e-3 * (step % 3)

    assert fit(out, 70, before=cycle, every=3) == []


def test_state_that_was_reset_in_an_unrecorded_step(out):
    (found,) = fit(out, 31, before=lambda step, _, optimizer: step == 24 and optimizer.state.clear(), every=10)
    assert (found.rule, found.step) == ("optimizer_state_reset", 30)
    assert "since step 20" in found.message


def test_a_late_head_withdraws_its_warning_and_hides_no_other(out):
    loss = loss_of_heads(lambda step, main, late, never: [(main, 1), *[(late, 1)] * (step >= 30)])
    found = fit(out, 35, heads(), loss=loss)
    assert [(one.severity, one.step, one.name) for one in found] == [
        ("info", 32, "late.weight"),
        ("warning", 33, "never.weight"),
    ]
    assert found[0].withdraws == 19
    shown = command("watch", out).stdout
    assert "step 19, late" not in shown
    assert "step 33, never.weight" in shown


def test_a_layer_that_joins_the_optimizer_later(out):
    def unfreeze(step, model, optimizer):
        step == 5 and optimizer.add_param_group({"params": model[0].parameters()})

    model = mlp()
    (found,) = fit(out, 8, model, torch.optim.Adam(model[3].parameters()), before=unfreeze)
    assert (found.rule, found.severity, found.withdraws) == ("not_in_optimizer", "info", 1)
    assert command("diagnose", out).returncode == 0


def test_a_gradient_that_recovers(out):
    loss = loss_of_heads(lambda step, main, late, third: [(main, 1), (third, 1), (late, 1e-7 if step < 25 else 1)])
    model = heads()
    (found,) = fit(out, 50, model, torch.optim.SGD(model.parameters()), loss)
    assert (found.rule, found.severity, found.withdraws) == ("grad_vanishing", "info", 19)


@pytest.mark.parametrize(("full_at", "severity"), [(90, "info"), (200, "warning")])
def test_a_buffer_that_fills_up_is_no_leak(out, monkeypatch, full_at, severity):
    sizes = (10**7 * min(step, full_at) for step in range(130))
    monkeypatch.setattr("trainprobe.core.runtime.recorder.host_memory", lambda: next(sizes))
    assert [(one.rule, one.severity) for one in fit(out, 130)] == [("memory_growth", severity)]


@pytest.mark.parametrize(
    ("edit", "severity"),
    [
        (lambda weight: weight.mul_(weight.abs() > weight.abs().median()), "info"),
        (lambda weight: weight[::2].zero_(), "info"),
        (torch.Tensor.zero_, "warning"),
        (lambda weight: weight.normal_(0, 0.01)[0, :1].zero_(), "warning"),
        (lambda weight: weight.mul_(weight > 0).mul_(1.3), "warning"),
    ],
)
def test_pruning_is_told_from_other_edits(out, edit, severity):
    (found,) = fit(out, 8, before=lambda step, model, _: step == 5 and edit(model[0].weight.data))
    assert (found.rule, found.severity) == ("changed_outside_step", severity)


def test_diagnose_names_the_attempt_and_optimizer_where_there_are_several(out):
    for spoilt in (True, False):
        models = [mlp(), mlp(1)]
        optimizers = [torch.optim.SGD(model.parameters()) for model in models]
        models[0][0].bias.data *= torch.nan if spoilt else 1
        with trainprobe.attach(dict(zip("ab", models, strict=True)), optimizers, out=out):
            for pair in zip(models, optimizers, strict=True):
                train(*pair, 1)
    assert "attempt 0, optimizer 0, step 0, a.0.bias" in command("diagnose", out).stdout


@pytest.mark.parametrize(("length", "rules"), [(1, []), (5, ["stale_second_moment"])])
def test_one_large_gradient_that_v_can_take_is_no_stale_moment(out, length, rules):
    """As in PPO, where clipping leaves the actor more of the norm whenever the critic fits a batch."""

    def share(step, model):
        for name, p in model.named_parameters():
            p.grad = torch.randn_like(p) * (10 if name == "3.weight" else 8 if 200 <= step < 200 + length else 1)

    assert [one.rule for one in fit(out, 210, between=share)] == rules


def test_one_stray_gradient_withdraws_nothing(out):
    loss = loss_of_heads(lambda step, main, stray, third: [(main, 1), (third, 1), *[(stray, 1)] * (step == 25)])
    assert [(one.severity, one.name) for one in fit(out, 35, heads(), loss=loss)] == [("warning", "late.weight")]


def test_weight_decay_between_recorded_steps_is_no_gradient(out):
    model, loss = heads(), loss_of_heads(lambda step, main, idle, third: [(main, 1), (third, 1), (idle, 0)])
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.01)
    (found,) = fit(out, 60, model, optimizer, loss, every=2)
    assert (found.rule, found.name) == ("no_gradient", "late.weight")


def test_a_step_that_is_clipped_less_than_usual_is_no_stale_moment(out):
    def clip(step, model):
        for name, p in model.named_parameters():
            p.grad = (
                0.01 * (1 + torch.randn_like(p))
                if name == "0.weight"
                else torch.randn_like(p) / (1 + 19 * (step == 175))
            )
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)

    assert fit(out, 180, between=clip) == []


def test_a_users_rule_may_return_numpys_bool(out):
    run = record(out, 4, rules={"late": lambda step: np.int64(step.step) == 2}, strict=True)
    assert run.findings()[["rule", "step"]].values.tolist() == [["late", 2]]
