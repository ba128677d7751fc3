"""Users' monitors, and the filters and schedule that each monitor has."""

import oracle
import pytest
import torch
from torch_runs import loss_of, mlp, record, train

import trainprobe
from trainprobe.adapters.torch import TorchActivationMonitor, TorchGradMonitor, TorchParamMonitor

DEFAULTS = ["param", "optimizer", "grad"]


class Copies(trainprobe.Monitor):
    def before_step(self, step):
        step.measure("before", dict(step.parameters))

    def on_gradients(self, step):
        step.measure("given", dict(step.gradients))

    def after_step(self, step):
        step.measure("after", step.parameters)
        step.measure("used", dict(step.gradients))
        step.measure("m", {name: state["exp_avg"] for name, state in step.state.items()})
        step.log(number=step.step, skips=float(step.skipped))


def assert_copies(run):
    stats = run.stats().set_index(["scope", "step", "name"]).sort_index()
    pairs = {"before": "param_pre", "given": "grad", "used": "grad", "after": "param_post", "m": "exp_avg"}
    for own, built_in in pairs.items():
        assert stats.loc[own].equals(stats.loc[built_in]), own


@pytest.mark.parametrize("backend", ["host", "portable"])
@pytest.mark.parametrize("loop", ["plain", "closure", "scaler", "fused"])
def test_it_sees_what_the_built_in_monitors_see(out, monkeypatch, loop, backend):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), fused=loop == "fused")
    scaler = torch.amp.GradScaler("cpu", enabled=loop in ("scaler", "fused"))

    def backward():
        optimizer.zero_grad(), scaler.scale(loss_of(model)).backward()

    with trainprobe.attach(model, optimizer, out=out, monitors=[*DEFAULTS, Copies()], strict=True):
        for _ in range(3):
            if loop == "closure":
                optimizer.step(lambda: (backward(), backward()))
            else:
                backward(), scaler.step(optimizer), scaler.update()
    run = trainprobe.load(out)
    assert_copies(run)
    assert run.steps()[["number", "skips"]].values.tolist() == [[0, 0], [1, 0], [2, 0]]
    assert run.manifest["settings"]["monitors"] == [*DEFAULTS, "Copies"]


@pytest.mark.parametrize("graph", [False, True])
def test_on_mindspore(out, graph):
    from doc_blocks import blocks, run_block
    from mindspore_runs import Setup, X, Y, compiled

    setup = Setup()
    with trainprobe.attach(setup.model, setup.optimizer, out=out, monitors=[*DEFAULTS, Copies()], strict=True):
        setup.train(compiled(setup) if graph else None)
    assert_copies(trainprobe.load(out))
    loop = {"model": setup.model, "optimizer": setup.optimizer, "data": [X], "train_step": lambda x: setup.eager(x, Y)}
    rows = run_block(blocks("docs/extending.md")[0].replace("every=2", ""), **loop)["rows"]
    oracle.assert_stats(rows.iloc[0], oracle.stats(setup.named["0.weight"].norm(dim=1)), "row_norm")


def test_its_own_filters_and_schedule_win(out):
    monitors = ["grad", Copies(include="3.*", every=1, stop=3), TorchActivationMonitor(include="0", start=1, every=3)]
    run = record(out, 6, monitors=monitors, include="*.weight", every=2, strict=True)
    seen = {scope: (sorted(set(rows.step)), sorted(set(rows.name))) for scope, rows in run.stats().groupby("scope")}
    assert seen["grad"] == ([0, 2, 4], ["0.weight", "3.weight"])
    assert seen["after"] == ([0, 1, 2], ["3.bias", "3.weight"])
    assert seen["output"] == ([1, 4], ["0"])
    monitors = [["Copies", "activation"], ["grad", "Copies"], [], ["grad", "activation"], []]
    assert run.steps().monitors.tolist()[1:] == monitors
    assert run.manifest["monitor_settings"]["activation"]["every"] == 3


@pytest.mark.parametrize("sparse", [TorchGradMonitor, TorchParamMonitor, trainprobe.OptimizerMonitor])
def test_rules_count_only_the_steps_that_their_monitors_recorded(out, sparse):
    heads = torch.nn.ModuleList([mlp(0), mlp(1)])
    optimizer = torch.optim.Adam(heads.parameters())
    monitors = [sparse(every=2) if kind == sparse.kind else kind for kind in DEFAULTS]
    with trainprobe.attach(heads, optimizer, out=out, monitors=monitors, strict=True):
        for step in range(60):
            train(heads[step % 2], optimizer, 1)
    assert trainprobe.load(out).findings().empty


def test_a_nan_in_its_scope_is_no_finding(out):
    class Ratio(trainprobe.Monitor):
        def after_step(self, step):
            step.measure("ratio", {"total": torch.zeros(2) / 0, "0.bias": step.parameters["0.bias"] / 0})

    run = record(out, monitors=[*DEFAULTS, Ratio()], on_finding=pytest.fail, strict=True)
    assert (run.stats("ratio", "total").nans.tolist(), run.findings().empty) == ([2] * 3, True)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda step: 1 / 0, "ZeroDivisionError: division by zero at test_own_monitors.py"),
        (lambda step: step.measure("grad", step.parameters), "a scope of its own"),
        (lambda step: step.measure("size", {"a": 1.0}), "'a' is a float; log"),
    ],
)
def test_one_that_raises_costs_only_its_own_rows(out, fault, words):
    class Faulty(Copies):
        def before_step(self, step):
            step.step == 1 and fault(step)

    with pytest.warns(trainprobe.RecordingWarning) as caught:
        run = record(out, monitors=[Faulty(), *DEFAULTS])
    assert words in str(caught[0].message)
    assert run.gaps()[["first_step", "last_step", "name"]].values.tolist() == [[1, 1, "*"]]
    assert (set(run.stats("after").step), set(run.stats("grad").step)) == ({0, 2}, {0, 1, 2})
    with pytest.raises(trainprobe.RecordingError):
        record(out / "strict", monitors=[Faulty()], strict=True)


def test_it_leaves_training_as_it_was_and_can_be_switched_on_live(out):
    def losses(*monitors):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        with trainprobe.attach(model, optimizer, out=out / str(len(monitors)), strict=True) as probe:
            first = train(model, optimizer, 1)
            probe.configure(monitors=["grad", *monitors])
            return first + train(model, optimizer, 2)

    assert losses() == losses(Copies())
    assert set(trainprobe.load(out / "1").stats("m").step) == {1, 2}


class Impostor(Copies):
    kind = "grad"


class Incomplete(trainprobe.ActivationMonitor):
    pass


@pytest.mark.parametrize(
    ("monitors", "message"),
    [
        (lambda: [Impostor()], "'grad' is a built-in monitor"),
        (lambda: ["grad", TorchGradMonitor()], "two monitors are of the kind 'grad'"),
        (lambda: [Incomplete()], "must be a subclass of TorchActivationMonitor"),
        (lambda: [Copies(every=0)], "monitor 'Copies', setting 'every'"),
        (lambda: [Copies(start=3, stop=2)], "monitor 'Copies', setting 'stop'"),
        (lambda: [Copies(include="0.wieght")], "monitor 'Copies', setting 'include'.*nearest is '0.weight'"),
    ],
)
def test_a_wrong_one_is_refused_before_anything_is_written(out, monitors, message):
    with pytest.raises(trainprobe.SettingsError, match=message):
        trainprobe.attach(mlp(), out=out, monitors=monitors())
    assert not out.exists()


def test_a_subclass_of_a_built_in_monitor_keeps_its_rows(out):
    class Params(TorchParamMonitor):
        pass

    class Norms(Copies):
        def __init__(self):
            self.order, self.selection = "fro", ["anything"]

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, monitors=[Params(), "grad", "optimizer", Norms()], strict=True):
        train(model, optimizer, 2)
    assert_copies(trainprobe.load(out))


def test_gradients_have_no_loss_scale_before_a_fused_step(out):
    class Early(trainprobe.Monitor):
        def before_step(self, step):
            step.measure("early", dict(step.gradients))

    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with trainprobe.attach(model, optimizer, out=out, monitors=["grad", Early()], strict=True):
        scaler.scale(loss_of(model)).backward(), scaler.step(optimizer)
    run = trainprobe.load(out)
    assert run.stats("early").checksum.tolist() == run.stats("grad").checksum.tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monitors": type("Idle", (trainprobe.Monitor,), {})}, "Idle has none of the methods"),
        ({"monitors": TorchGradMonitor(exact=True)}, "'exact' holds for all monitors"),
        ({"monitors": Copies(include="0")}, r"try '0\.\*'"),
        ({"rules": {"idle": type("Idle", (trainprobe.Rule,), {})}}, "neither a method check"),
        ({"rules": {"a": type("A", (trainprobe.Rule,), {"needs": "gard", "check": print})}}, "nearest is 'grad'"),
    ],
)
def test_what_would_do_nothing_is_refused(out, settings, message):
    with pytest.raises(trainprobe.SettingsError, match=message):
        trainprobe.attach(mlp(), out=out, **settings)


def test_a_rule_that_needs_a_users_monitor_is_asked_only_about_its_steps(out):
    class Third(trainprobe.Rule):
        needs = "Copies"

        def check(self, step):
            return self.streak(step.scope("after").present.all()) == 3 and {"message": "third", "layer": "0"}

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, monitors=[*DEFAULTS, Copies(every=2)], rules={"third": Third}):
        train(model, optimizer, 6)
    assert trainprobe.load(out).findings()[["step", "message"]].values.tolist() == [[4, "third; layer: '0'"]]
