"""The table `terms`, and losses that teach nothing."""

import pytest
import torch
from language import fit, regressor, warned
from torch.nn import functional

import trainprobe


@pytest.mark.parametrize("backend", ["host", "portable"])
def test_each_term_has_its_name_value_and_parameters(out, monkeypatch, backend):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    (model, error_of), scaler, wanted = regressor(), torch.amp.GradScaler("cpu", 256.0), []
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for _ in range(7):
            main_loss, entropy, kl = error_of(), model[0].weight.std(), model[2].bias.square().sum()
            wanted += [own.double().item() / 4 for own in (main_loss, -0.1 * entropy, 3 * kl)]
            total = main_loss - 0.1 * entropy
            total += 3 * kl
            scaler.scale(total / 4).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    rows = trainprobe.load(out).terms()
    assert rows.name.tolist() == ["main_loss", "entropy", "kl"] * 7
    assert rows.value.tolist() == pytest.approx(wanted, rel=1e-5)
    everything = [name for name, _ in model.named_parameters()]
    assert [list(names) for names in rows.parameters[:3]] == [everything, ["0.weight"], ["2.bias"]]
    assert (rows.reaches.count(), rows.line[0].partition(":")[0]) == (3, "test_terms.py")
    assert "__add__" not in vars(torch.Tensor)


def test_a_long_sum_from_one_line_is_one_term_and_a_late_term_is_found(out):
    (model, error_of), steps = regressor(), iter(range(100))

    def loss_of():
        if next(steps) < 10:
            return error_of()
        decay = sum(weight[index].square().sum() for weight in model.parameters() for index in range(3))
        return error_of() + 1e-3 * decay

    rows = fit(out, model, loss_of, 20).terms().query("step > 0")
    assert (rows.step.tolist(), set(rows.name)) == ([step // 2 for step in range(32, 40)], {"error_of", "decay"})


@pytest.mark.parametrize(
    "cut",
    [torch.Tensor.detach, torch.Tensor.item, lambda term: torch.tensor(term.item())],
    ids=["detach", "item", "tensor"],
)
def test_a_term_that_reaches_nothing_is_named(out, cut):
    model, error_of = regressor()

    def loss_of():
        aux_loss = cut(model[0](torch.randn(8, 8)).square().mean())
        return error_of() + 0.01 * aux_loss

    found = fit(out, model, loss_of, 10).findings()
    assert found[["rule", "name"]].values.tolist() == [["term_without_gradient", "aux_loss"]]


def surrogate(model, error):
    return error - error.detach() + torch.rand(())


def divergence(model, error):
    teacher, student = torch.randn(8, 4).softmax(1), model(torch.randn(8, 8)).log_softmax(1)
    return (teacher * teacher.log()).sum() - (teacher * student).sum()


@pytest.mark.parametrize("way", [surrogate, divergence, lambda model, error: error + 0.919])
def test_terms_that_are_meant_to_have_no_gradient(out, way):
    model, error_of = regressor()
    assert "term_without_gradient" not in warned(fit(out, model, lambda: way(model, error_of()), 12))


def no_advantage(model):
    return (model(torch.randn(8, 8)).log_softmax(1)[:, 0] * torch.zeros(8)).mean()


def identical_pairs(model):
    chosen, rejected = model(torch.randn(8, 8).repeat(2, 1)).sum(1).chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean()


def own_reference(model):
    scores = model(torch.randn(16, 8)).sum(1)
    chosen, rejected = (scores - scores.detach()).chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean()


def cut_off(model):
    return model(torch.randn(8, 8)).mean().detach().requires_grad_()


@pytest.mark.parametrize(
    ("way", "said"),
    [
        (no_advantage, "the loss has been exactly 0"),
        (identical_pairs, "each pair's margin is 0"),
        (own_reference, "the reference is the policy itself"),
        (cut_off, "the loss reaches none of the optimizer's parameters"),
    ],
)
def test_a_loss_that_teaches_nothing_is_blamed_and_no_tensor(out, way, said):
    model, _ = regressor()
    found = fit(out, model, lambda: way(model), 30).findings()
    assert (found.rule.tolist(), said in found.message[0], found.name.isna().all()) == (["constant_loss"], True, True)


def test_the_compiler_takes_no_addition_of_a_frame_that_it_has_given_up(out):
    (model, _), graphs = regressor(), []

    @torch.compile(backend=lambda graph, _: (graphs.append(graph), graph.forward)[1])
    def loss_of():
        hidden, total = model(torch.randn(4, 8)), 0
        for _ in range(2):
            if hidden.sum() > 1e9:
                break
            hidden = hidden + 1
            total = total + hidden.square().mean() + hidden.abs().mean()
        return total

    loss_of().backward(), model.zero_grad()
    count = len(graphs)
    assert (len(fit(out, model, loss_of).terms()) > 0, len(graphs)) == (True, count)


def test_a_baseline_needs_no_gradient(out):
    model, error_of = regressor()

    def loss_of():
        error, reference_error = error_of(), 5 * torch.rand(())
        return error - reference_error + 0.01 * model[0].weight.square().mean()

    assert warned(fit(out, model, loss_of, 20)) == []
