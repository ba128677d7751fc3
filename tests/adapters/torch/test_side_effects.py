import copy
import gc
import io
import pickle
import random
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch_runs import TorchWitness, loss_of, mlp, train

import trainprobe
from trainprobe.adapters.torch import TorchGradMonitor, TorchOptimizerMonitor, TorchParamMonitor

pytestmark = pytest.mark.filterwarnings("error")


class Wrapper(optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


def pair(wrapped=False):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 1.0)
    return model, Wrapper(optimizer) if wrapped else optimizer


def traces(model, optimizer):
    inner = getattr(optimizer, "inner", optimizer)
    owners = optimizer, type(optimizer), torch.amp.GradScaler, nn.utils, nn.utils.clip_grad
    return (
        [{key: id(value) for key, value in vars(owner).items()} for owner in owners],
        [dict(inner._optimizer_step_pre_hooks), dict(inner._optimizer_step_post_hooks)],
        [(p._post_accumulate_grad_hooks, p._backward_hooks, dict(vars(p))) for p in model.parameters()],
        threading.enumerate(),
        signal.getsignal(signal.SIGTERM),
    )


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_probes_stop_in_either_order_and_leave_no_trace(tmp_path, order, wrapped):
    model, optimizer = pair(wrapped)
    train(model, optimizer, 1)
    before = traces(model, optimizer)
    probes = [trainprobe.attach(model, optimizer, out=tmp_path / str(i), strict=True) for i in range(2)]
    for index in order:
        train(model, optimizer, 2)
        probes[index].stop()
        probes[index].stop()
    train(model, optimizer, 1)
    assert traces(model, optimizer) == before
    assert [trainprobe.load(tmp_path / str(i)).steps().step.tolist() for i in order] == [[1, 2], [1, 2, 3, 4]]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers(out, scheduler_first, wrapped):
    model, optimizer = pair(wrapped)
    make = lambda: optim.lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: E731
    scheduler = make() if scheduler_first else None
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        scheduler = scheduler or make()
        for _ in range(3):
            train(model, optimizer, 1)
            scheduler.step()
    train(model, optimizer, 1)
    scheduler.step()
    assert trainprobe.load(out).steps().lr.tolist() == [1, 0.5, 0.25]


@pytest.mark.parametrize("wrapped", [False, True])
def test_copies_and_pickles_carry_nothing_of_ours(out, wrapped):
    model, optimizer = pair(wrapped)
    with trainprobe.attach(model, optimizer, out=out) as probe:
        train(model, optimizer, 1)
        saved = io.BytesIO()
        torch.save([model, optimizer, model.state_dict(), getattr(optimizer, "inner", optimizer).state_dict()], saved)
        assert b"trainprobe" not in saved.getvalue() + pickle.dumps((model, optimizer))
        train(*copy.deepcopy((model, getattr(optimizer, "inner", optimizer))), 2)
        pickle.loads(pickle.dumps(probe)).log(ignored=1)
    assert trainprobe.load(out).steps().step.tolist() == [0]


def test_the_random_generators_are_untouched(out):
    model, optimizer = pair()
    loss_of(model).backward()
    states = lambda: pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))  # noqa: E731
    before = states()
    with np.errstate(all="raise"), trainprobe.attach(model, optimizer, out=out, strict=True):
        optimizer.step()
    assert states() == before


@pytest.mark.parametrize("settings", [{"out": "run"}, {}])
def test_running_a_cell_again_does_not_double_the_rows(settings):
    model, optimizer = pair()
    probes = []
    for _ in range(2):
        probes.append(trainprobe.attach(model, optimizer, **settings))
        train(model, optimizer, 2)
    probes[-1].stop()
    steps = [step for out in dict.fromkeys(probe.out for probe in probes) for step in trainprobe.load(out).steps().step]
    assert steps == [0, 1, 2, 3]


def test_a_forgotten_probe_keeps_no_model_alive(out):
    model, optimizer = pair()
    model.optimizer = optimizer
    probe = trainprobe.attach(model, optimizer, out=out)
    train(model, optimizer, 2, probe)
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    gc.collect()
    assert weight() is None
    probe.stop()
    assert trainprobe.load(out).steps().loss.notna().tolist() == [True, True]


@pytest.mark.parametrize(
    ("kind", "scopes"),
    [(TorchParamMonitor, "param_"), (TorchGradMonitor, "grad"), (TorchOptimizerMonitor, "exp_avg")],
)
def test_a_monitor_alone(tmp_path, kind, scopes):
    model, optimizer = pair()
    monitor, witness = kind(model.named_parameters(), optimizer), TorchWitness(model, optimizer)
    assert monitor.collect().empty
    for _ in range(2):
        monitor.start().start()
        loss_of(model).backward()
        witness.update(optimizer.step)
        monitor.stop()
        monitor.stop()
    optimizer.step()
    witness.rows = {key: row for key, row in witness.rows.items() if key[2].startswith(scopes)}
    witness.assert_equals(monitor.collect())
    assert monitor.collect().empty
    assert not list(tmp_path.iterdir())
