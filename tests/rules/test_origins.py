"""Where NaN begins: the module, by `nonfinite`, and the operation, by `trace_nonfinite`."""

import pytest
import torch
from torch import nn
from torch_passes import one_step, recorded
from torch_runs import loss_of, mlp

import trainprobe


class Apply(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner or nn.Identity()

    def forward(self, x, **extra):
        return self.inner(self.function(x, **extra))


def around(module):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), module, nn.Linear(4, 4))


def verdict(run):
    return run.findings()[["rule", "name", "scope"]].to_numpy().tolist()


def backward(model, x=None):
    model(torch.ones(4, 4) if x is None else x).square().sum().backward()


MASK = torch.full((4, 4), -torch.inf).triu(1)


@pytest.mark.parametrize(
    ("module", "name", "scope"),
    [
        (nn.Sequential(nn.Tanh(), Apply(lambda x: (x - 5).log())), "1.1", "output"),
        (Apply(lambda x: (x.abs() * 1e9).exp(), nn.Linear(4, 4)), "1", "output"),
        (nn.Sequential(Apply(lambda x: (x * 0).sqrt()), nn.Tanh()), "1.0", "grad_input"),
        (Apply(lambda x: torch.where(x > 9, (x - 9).sqrt(), x)), "1", "grad_input"),
        (nn.Sequential(Apply(lambda x: x + MASK), nn.Softmax(-1), Apply(lambda x: x / 0)), "1.2", "output"),
        (nn.Sequential(Apply(lambda x: x + MASK.mT.flip(0)[:1].mT), nn.Softmax(-1)), "1.0", "output"),
    ],
    ids=["forward", "before a child", "backward", "hidden by where", "after a mask", "a row all masked"],
)
def test_the_module_is_named(out, module, name, scope):
    assert verdict(recorded(out, around(module), backward)) == [["nonfinite", name, scope]]


def test_a_bad_batch_and_a_bad_loss_are_not_blamed_on_a_module(tmp_path):
    run = recorded(tmp_path / "a", around(nn.Tanh()), lambda model: backward(model, torch.full((1, 4), torch.nan)))
    assert verdict(run) == [["nonfinite", "Sequential", "input"]]
    run = recorded(tmp_path / "b", around(nn.Tanh()), lambda model: (model(torch.ones(4)) / 0).sum().backward())
    assert verdict(run) == [["nonfinite", "Sequential", "grad_output"]]


def test_a_mask_is_no_fault(out):
    model = nn.TransformerEncoderLayer(4, 2, 8)
    run = recorded(out, model, lambda model: model(torch.randn(4, 4), src_mask=MASK).square().sum().backward())
    assert run.stats().infs.any()
    assert verdict(run) == []


def test_a_loop_that_stops_at_a_nan_loss_keeps_its_last_pass(out):
    model = around(Apply(lambda x: (x - 100).log()))
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, monitors=["grad", "activation"], strict=True):
        assert model(torch.ones(4)).isnan().all()
    assert verdict(trainprobe.load(out)) == [["nonfinite", "1", "output"]]


def in_forward(x):
    return (x - 100).log()


def in_backward(x):
    return (x * 0).sqrt()


@pytest.mark.parametrize(
    ("function", "operation", "phase"),
    [(in_forward, "aten.log", "forward"), (in_backward, "SqrtBackward0", "backward")],
)
def test_trace_nonfinite_finds_the_operation_and_the_line(capsys, function, operation, phase):
    with trainprobe.trace_nonfinite() as origins:
        backward(around(Apply(function)))
    (origin,) = origins
    assert origin.operation.startswith(operation)
    assert (origin.phase, origin.file, origin.line) == (phase, __file__, function.__code__.co_firstlineno + 1)
    assert "return (x " in capsys.readouterr().err
    with pytest.raises(FloatingPointError, match=operation), trainprobe.trace_nonfinite(raises=True):
        backward(around(Apply(function)))


def test_trace_nonfinite_passes_over_masks_and_changes_nothing():
    with trainprobe.trace_nonfinite(raises=True):
        mask = nn.Transformer.generate_square_subsequent_mask(4)
        nn.TransformerEncoderLayer(4, 2, 8)(torch.randn(4, 4), src_mask=mask).sum().backward()
        traced = one_step(mlp(), lambda model: loss_of(model).backward())
    assert all(map(torch.equal, traced, one_step(mlp(), lambda model: loss_of(model).backward())))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.functional.normalize(x * 0),
        lambda x: (x * 0).std(-1, keepdim=True) + x,
        lambda x: x.relu() ** (x * 0 + 2),
    ],
)
def test_a_nan_that_a_backward_formula_masks_is_no_origin(function):
    with trainprobe.trace_nonfinite() as origins:
        backward(around(Apply(function)))
    assert origins == []


def test_a_mask_that_is_multiplied_by_zero_and_a_later_fault_of_another_kind():
    with trainprobe.trace_nonfinite() as origins:
        (1 - torch.ones(3, 3).tril()) * -torch.inf
        torch.full((3,), -torch.inf).softmax(0)
    assert [origin.operation for origin in origins] == ["aten.mul", "aten._softmax"]


def test_a_frozen_part_that_a_method_calls_is_blamed(out):
    def passes(model):
        with torch.no_grad():
            model[0](torch.zeros(4) + 2)  # validation
            features = model[0](torch.ones(4))
        model[1](features).sum().backward()

    run = recorded(out, nn.Sequential(Apply(lambda x: (x - 1.5).log()), nn.Linear(4, 4)), passes)
    assert verdict(run) == [["nonfinite", "0", "output"]]
    assert len(run.stats("output", "0")) == 1


def test_escalation_finds_the_module_behind_a_collapsing_scale(out):
    model = nn.Sequential(around(Apply(lambda x: (x - 100).log())), around(nn.Tanh()))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 2.0)
    with trainprobe.attach(model, optimizer, out=out, escalate=True, strict=True):
        for _ in range(8):
            scaler.scale(model(torch.ones(4, 4)).sum()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert trainprobe.load(out).findings()[["severity", "name"]].to_numpy().tolist() == [
        ["error", "1.2.weight"],
        ["info", "0.1"],
    ]
