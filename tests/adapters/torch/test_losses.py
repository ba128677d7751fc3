"""The `loss` monitor on PyTorch."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_runs import loss_of, mlp

import trainprobe
from trainprobe.analysis.diagnose.diagnosis import diagnose

Y = torch.tensor([0, 2, 2, -100, 2, 1, -100, 2])
SOFT, BITS = torch.tensor([[0.2, 0.3, 0.5]]).repeat(8, 1), (torch.arange(24).reshape(8, 3) < 6).float()
REAL = torch.arange(24.0).reshape(8, 3) / 10


def surprise(logits):
    """The mean cross-entropy against Y, in float64."""
    z = logits.detach().double().numpy()[Y >= 0]
    return float(np.mean(np.log(np.exp(z).sum(1)) - z[np.arange(6), Y[Y >= 0]]))


def squared(out):
    return float(((out.detach().double() - REAL) ** 2).mean())


CE = {"kind": "cross_entropy", "classes": 3, "chance": math.log(3)}
HARD = CE | {"labels": 8, "counted": 6, "distinct": 3, "top_label": 2, "top_share": 4 / 6, "per_label": surprise}
HARD |= {"entropy": -(2 / 3 * math.log(2 / 3) + math.log(1 / 6) / 3), "label_min": 0, "label_max": 2}
BINARY = {"counted": 24, "distinct": 2, "top_label": 0, "top_share": 0.75, "chance": math.log(2)}
CASES = {
    "mean": (
        lambda z: F.cross_entropy(z, Y),
        HARD | {"reduction": "mean", "weight": 1, "last_ops": "linear log_softmax"},
    ),
    "a quarter": (lambda z: F.cross_entropy(z, Y) / 4, HARD | {"reduction": "mean", "weight": 0.25}),
    "sum": (lambda z: 2 * F.cross_entropy(z, Y, reduction="sum"), HARD | {"reduction": "sum", "weight": 2}),
    "sum over count": (lambda z: F.cross_entropy(z, Y, reduction="sum") / (Y >= 0).sum(), HARD | {"reduction": "mean"}),
    "own mean": (lambda z: F.cross_entropy(z, Y, reduction="none").mean(), HARD | {"reduction": "mean"}),
    "nll": (lambda z: F.nll_loss(z.log_softmax(-1), Y), HARD | {"softmax_over_classes": True}),
    "smoothed": (lambda z: F.cross_entropy(z, Y, label_smoothing=0.1), CE | {"counted": 6, "per_label": None}),
    "weighted": (lambda z: F.cross_entropy(z, Y, torch.rand(3)), CE | {"per_label": None}),
    "with a penalty": (lambda z: F.cross_entropy(z, Y) + z.square().mean(), CE | {"weight": None, "counted": 6}),
    "soft": (lambda z: F.cross_entropy(z, SOFT), CE | {"counted": 8, "reduction": "mean", "weight": 1}),
    "one-hot": (lambda z: F.cross_entropy(z, F.one_hot(Y.abs() % 3).float()), CE | {"top_label": 2, "top_share": 0.5}),
    "kl": (lambda z: F.kl_div(z.log_softmax(1), SOFT, reduction="batchmean"), {"kind": "kl_div", "reduction": "mean"}),
    "bce": (lambda z: F.binary_cross_entropy(z.sigmoid(), BITS), BINARY | {"last_ops": "linear sigmoid"}),
    "logits": (
        lambda z: F.binary_cross_entropy_with_logits(z, BITS),
        BINARY | {"kind": "binary_cross_entropy_with_logits"},
    ),
    "mse": (
        lambda z: F.mse_loss(z, REAL),
        {"kind": "mse", "chance": REAL.double().var(correction=0).item(), "per_label": squared},
    ),
    "swapped": (lambda z: F.mse_loss(REAL, z), {"kind": "mse", "label_max": 2.3, "per_label": squared}),
    "by hand": (lambda z: ((REAL - z) ** 2).mean(), {"kind": "mse", "reduction": "mean", "labels": None}),
    "l1": (lambda z: F.l1_loss(z, REAL), {"kind": "l1", "broadcast_shape": None}),
    "pairs": (lambda z: (z[:, :1] - REAL[:, 0]).abs().mean(), {"prediction_shape": [8, 1], "broadcast_shape": [8, 8]}),
    "dice": (lambda z: 1 - ((p := z.sigmoid()) * BITS).sum() / (p.sum() + 6), {"kind": "overlap", "top_share": 0.75}),
    "a policy": (lambda z: -(z.log_softmax(1) * REAL).mean(), {"kind": None, "chance": None}),
    "categorical": (
        lambda z: -Categorical(logits=z.softmax(1)).log_prob(Y.abs() % 3).mean(),
        {"last_ops": "linear softmax log_softmax"},
    ),
    "unknown": (lambda z: z.exp().mean(), {"kind": None, "reduction": "mean"}),
}


def one_step(out, loss, **settings):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, strict=True, **settings):
        (value := loss(logits := model(torch.randn(8, 6)))).backward()
        optimizer.step()
    return trainprobe.load(out), logits, value.item()


@pytest.mark.parametrize("backend", ["host", "portable"])
@pytest.mark.parametrize("case", CASES)
def test_kinds_and_labels(out, monkeypatch, case, backend):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    loss, wanted = CASES[case]
    run, logits, value = one_step(out, loss)
    (row,) = run.losses().astype(object).where(lambda rows: rows.notna(), None).to_dict("records")
    assert (row["value"], run.steps().loss.tolist(), row["kept"]) == (value, [value], True)
    wanted = {key: expected(logits) if callable(expected) else expected for key, expected in wanted.items()}
    assert {key: row[key] for key in wanted} == {
        k: pytest.approx(v, rel=1e-4) if isinstance(v, float) else v for k, v in wanted.items()
    }


@pytest.mark.parametrize("passes", [3, 300])
@pytest.mark.parametrize("scaled", [False, True])
def test_accumulated_losses_add_up_without_their_scale(out, passes, scaled):
    model, scaler, values = mlp(), torch.amp.GradScaler("cpu", enabled=scaled), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, strict=True) as probe:
        for step in range(3):
            optimizer.zero_grad()
            for _ in range(passes):
                values.append(loss_of(model) / passes)
                scaler.scale(values[-1]).backward()
            if step < 2:
                scaler.step(optimizer), scaler.update()
            probe.log({"loss": 7} if step == 1 else {})
    run, values = trainprobe.load(out), [value.item() for value in values]
    assert run.losses()[["step", "micro_step"]].values.tolist() == [[s, i] for s in range(3) for i in range(passes)]
    assert run.losses().value.tolist() == values
    assert run.steps().loss.tolist() == pytest.approx([sum(values[:passes]), 7], rel=1e-12)


def test_each_optimizer_gets_the_losses_that_its_update_used(out):
    maker, critic, wanted = torch.nn.Linear(2, 6), mlp(), {"g": [], "d": []}
    g, d = (torch.optim.SGD(net.parameters(), 0.01) for net in (maker, critic))
    with trainprobe.attach({"G": maker, "D": critic}, {"g": g, "d": d}, out=out, strict=True):
        for _ in range(3):
            d.zero_grad()
            (real := critic(torch.randn(8, 6)).mean()).backward(-torch.ones(()))
            (fake := critic(made := maker(torch.randn(8, 2)).detach()).mean()).backward()
            d.step(), g.zero_grad()
            (fooled := -critic(maker(made[:, :2])).mean()).backward()
            g.step()
            wanted["d"] += -real.item(), fake.item()
            wanted["g"].append(fooled.item())
    run = trainprobe.load(out)
    assert {key: rows.value.tolist() for key, rows in run.losses().groupby("optimizer")} == wanted
    assert run.steps(optimizer="d").loss.tolist() == np.reshape(wanted["d"], (3, 2)).sum(1).tolist()


def test_two_optimizers_share_one_loss_and_another_models_is_left_out(out):
    model, other = mlp(), mlp()
    optimizers = [torch.optim.SGD(model[index].parameters(), 0.1) for index in (0, 3)]
    with trainprobe.attach(model, optimizers, out=out, strict=True):
        (loss := loss_of(model)).backward(), loss_of(other).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert trainprobe.load(out).steps().loss.tolist() == [loss.item()] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_loss_is_not_run_again_for_us(out, reentrant):
    calls = []

    def loss(z):
        return calls.append(1) or F.cross_entropy(z, Y)

    run, _, value = one_step(out, lambda z: checkpoint(loss, z, use_reentrant=reentrant))
    assert (len(calls), run.losses().value.tolist(), run.losses().labels.isna().all()) == (2, [value], True)


def test_a_compiled_loss_has_its_value_and_is_listed_as_unchecked(out):
    torch.compiler.reset()
    run, _, value = one_step(out, torch.compile(lambda z: F.cross_entropy(z.softmax(1), Y), backend="aot_eager"))
    assert run.losses()[["value", "kind"]].values.tolist() == [[value, "compiled"]]
    unchecked = {one.rule: one.reason for one in diagnose(run).unchecked}
    assert (run.findings().empty, "compiled" in unchecked["activation_twice"]) == (True, True)


def test_the_programs_own_error_stays_as_it_is(out):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        (loss := F.cross_entropy(model(torch.randn(8, 6)), Y)).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        with pytest.raises(RuntimeError, match="scalar outputs"):
            model(torch.randn(8, 6)).backward()


def test_a_backward_pass_in_another_thread(out):
    model, values = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, strict=True), ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            values.append(loss_of(model))
            optimizer.zero_grad(), pool.submit(values[-1].backward).result(), optimizer.step()
    assert trainprobe.load(out).steps().loss.tolist() == [value.item() for value in values]


@pytest.mark.parametrize(
    "loss",
    [
        lambda z: (F.nll_loss(z, Y.abs() % 3, reduction="none") + z.logsumexp(1)).mean(),
        lambda z: (1 - (-F.nll_loss(z.softmax(1), Y.abs() % 3, reduction="none")) ** 0.7).mean(),
        lambda z: F.nll_loss(z, Y.abs() % 3) + z.logsumexp(1).mean(),
        lambda z: (z[:, None] - REAL[None]).square().sum(-1).min(1).values.mean(),
        lambda z: (
            F.huber_loss(z[:, None].expand(8, 8, 3), REAL[None].expand(8, 8, 3), reduction="none") * REAL
        ).mean(),
    ],
    ids=["gathered", "generalised", "written out", "nearest", "quantile"],
)
def test_sound_losses_that_look_like_mistakes(out, loss):
    assert one_step(out, loss)[0].findings().empty


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda z: -(z * 0).log().mean(), "the log of 0"),
        (lambda z: z.sum() / (z > 9).sum(), "a division by 0"),
        (lambda z: z.mean() + z[z > 9].mean(), "a mean of no elements"),
        (lambda z: (z * (REAL / 0)).mean(), "a weight or factor that is itself NaN or Inf"),
    ],
)
def test_the_operation_that_makes_the_loss_undefined_is_named(out, loss, words):
    assert one_step(out, loss)[0].findings().message[0].startswith(f"the loss has {words}; so ")


def test_a_step_with_a_closure_has_the_loss_that_it_returns(out):
    model, x = mlp().eval(), torch.randn(8, 6)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), REAL)).backward()
        return loss

    with trainprobe.attach(model, optimizer, out=out, strict=True):
        returned = [optimizer.step(closure).item() for _ in range(2)]
    assert trainprobe.load(out).steps().loss.tolist() == returned


def test_the_passes_of_a_model_that_is_not_recorded_are_no_missing_update(out):
    model, other = mlp(), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for _ in range(300):
            loss_of(other).backward()
    run = trainprobe.load(out)
    assert (len(run.losses()), len(run.findings())) == (0, 0)
