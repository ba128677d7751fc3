"""Scalers, clipping, accumulation, compiled steps, steps by hand, and several optimizers."""

import copy
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import clip_grad_norm_
from torch_runs import TorchWitness, check, loss_of, mlp, train

import trainprobe


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler(out, fused, unscales, exact):
    def program(attach):
        model = mlp()
        optimizer, scaler = optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", 1024.0)
        witness = TorchWitness(model, optimizer)
        probe = attach(model, optimizer)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            if step in (0, 2):
                model[0].bias.grad[0] = math.inf
            if unscales:
                scaler.unscale_(optimizer)
            witness.weights()
            witness.gradients(1 if unscales else scaler.get_scale())
            scaler.step(optimizer)
            witness.after()
            scaler.update()
            probe.log(index=step)
        return witness

    run, _ = check(out, program, exact=exact)
    steps = run.steps()
    assert steps.skipped.tolist() == [True, False, True, False]
    assert (steps.loss_scale.tolist(), steps["index"].tolist()) == ([1024, 512, 512, 256], [0, 1, 2, 3])
    assert steps.grad_norm[0] == math.inf
    assert run.signals(steps=1).adam_grad_rms.tolist() == pytest.approx([1] * 4, rel=1e-4)


@pytest.mark.parametrize("before_unscale", [False, True])
@pytest.mark.parametrize(
    "clip", [clip_grad_norm_, lambda *args: nn.utils.clip_grad_value_(*args)], ids=["norm", "value"]
)
def test_accumulation_and_the_norm_before_and_after_clipping(out, clip, before_unscale):
    norms = []

    def program(attach):
        model = mlp()
        optimizer, scaler = optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 8.0)
        witness = TorchWitness(model, optimizer)
        attach(model, optimizer)
        for passes in (3, 1, 4):
            for _ in range(passes):
                scaler.scale(loss_of(model)).backward()
            norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm().item() / 8)
            actions = [lambda: scaler.unscale_(optimizer), lambda: clip(model.parameters(), 0.01)]
            for action in actions[:: -1 if before_unscale else 1]:
                action()
            witness.update(lambda: scaler.step(optimizer))
            scaler.update()
            optimizer.zero_grad()
        return witness

    run, witness = check(out, program)
    steps = run.steps()
    assert steps.backward_passes.tolist() == [3, 1, 4]
    assert steps.grad_norm_before_clip.tolist() == pytest.approx(norms[:3], rel=1e-5)
    assert steps.grad_norm.tolist() == pytest.approx([witness.grad_norm(step) for step in range(3)], rel=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_one_backward_pass(out, reentrant):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out):
        x = torch.randn(4, 6, requires_grad=True)
        torch.utils.checkpoint.checkpoint_sequential(model, 2, x, use_reentrant=reentrant).sum().backward()
        optimizer.step()
    assert trainprobe.load(out).steps().backward_passes.tolist() == [1]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_keeps_its_one_graph_and_its_names(out, fullgraph):
    def program(attach):
        torch.compiler.reset()
        model, counter = mlp(), CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(model, backend=counter, fullgraph=fullgraph)
        optimizer = optim.AdamW(compiled.parameters())
        witness = TorchWitness(model, optimizer)
        attach(compiled, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(compiled).backward()
            witness.update(optimizer.step)
        assert counter.frame_count == 1
        return witness

    check(out, program)


@pytest.mark.parametrize(
    ("backend", "attach_at", "whole"), [("inductor", 0, False), ("aot_eager", 2, False), ("aot_eager", 0, True)]
)
def test_a_compiled_optimizer_step(out, backend, attach_at, whole):
    def program(attach):
        torch.compiler.reset()
        model, counter = mlp(), CompileCounterWithBackend(backend)
        optimizer = optim.Adam(model.parameters(), 0.01)
        witness = TorchWitness(model, optimizer)

        @torch.compile(backend=counter)
        def update():
            if whole:
                clip_grad_norm_(model.parameters(), 1e9)
            optimizer.step()

        for step in range(attach_at + 4):
            if step == attach_at:
                attach(model, optimizer)
            optimizer.zero_grad()
            loss_of(model).backward()
            witness.update(update) if step >= attach_at else update()
        assert 1 <= counter.frame_count <= 3
        return witness

    check(out, program, first_step=0)


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("clears", ["none", "zero", "later"])
def test_an_update_by_hand_of_a_bare_list(out, whole_step, clears):
    def program(attach):
        torch.manual_seed(0)
        tensors = [torch.randn(6, 3, requires_grad=True), torch.zeros(3, requires_grad=True)]
        witness = TorchWitness({"param0": tensors[0], "param1": tensors[1]})
        probe = attach(tensors, None)

        def backward():
            for tensor in tensors if clears == "later" else ():
                tensor.grad = None
            (torch.randn(4, 6) @ tensors[0] + tensors[1]).square().sum().backward()

        for step in range(3):
            if not whole_step:
                backward()
            with probe.step():
                if whole_step:
                    backward()
                clip_grad_norm_(tensors, 0.5)
                witness.before()
                for tensor in tensors:
                    tensor.data -= 0.1 * tensor.grad
                    tensor.grad = {"none": None, "zero": 0 * tensor.grad, "later": tensor.grad}[clears]
                probe.log(index=step)
            witness.after()
        return witness

    steps = check(out, program)[0].steps()
    assert (steps["index"].tolist(), steps.backward_passes.tolist()) == ([0, 1, 2], [1, 1, 1])


def test_a_step_by_hand_around_an_optimizer_counts_once(out):
    def program(attach):
        model = mlp()
        optimizer = optim.Adam(model.parameters())
        witness, probe = TorchWitness(model, optimizer), attach(model, optimizer)
        for _ in range(3):
            with pytest.raises(KeyError), probe.step():
                raise KeyError
            with probe.step():
                loss_of(model).backward()
                witness.update(optimizer.step)
                optimizer.zero_grad()
        return witness

    check(out, program)


@pytest.mark.parametrize("alone", [False, True])
def test_an_ema_copy(out, alone):
    def program(attach):
        model = mlp()
        ema, optimizer = copy.deepcopy(model).requires_grad_(False), optim.Adam(model.parameters())
        models = nn.ModuleDict({"ema": ema} if alone else {"net": model, "ema": ema})
        witness, probe = TorchWitness(models, optimizer), attach(dict(models), None if alone else optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model).backward()
            with probe.step():
                witness.before()
                optimizer.step()
                for average, p in zip(ema.parameters(), model.parameters(), strict=True):
                    average.lerp_(p.detach(), 0.1)
            witness.after()
        return witness

    assert (check(out, program)[0].signals("ema.*").update_norm > 0).all()


def test_a_gan(out):
    maker, judge = mlp(0), nn.Linear(3, 1)
    models, optimizers = nn.ModuleDict({"G": maker, "D": judge}), {}
    optimizers = {"g": optim.Adam(maker.parameters()), "d": optim.RMSprop(judge.parameters())}
    witnesses = {
        key: TorchWitness({n: p for n, p in models.named_parameters() if n[0] == key.upper()}, optimizer)
        for key, optimizer in optimizers.items()
    }
    with trainprobe.attach(dict(models), optimizers, out=out, strict=True) as probe:
        for step in range(3):
            for key in "ddg":
                optimizers[key].zero_grad()
                fake = maker(torch.randn(4, 6))
                (judge(fake.detach()) if key == "d" else -judge(fake)).mean().backward()
                witnesses[key].update(optimizers[key].step)
                probe.log({f"{key}_index": step})
    run = trainprobe.load(out)
    for key, witness in witnesses.items():
        witness.assert_equals(run.stats(optimizer=key))
    assert run.steps(optimizer="d").d_index.tolist() == [0, 0, 1, 1, 2, 2]
    assert run.steps(optimizer="g").g_index.tolist() == [0, 1, 2]


@pytest.mark.parametrize("one_probe", [False, True])
def test_a_dozen_pairs_in_their_own_threads(out, one_probe):
    models = {f"m{i}": mlp(i) for i in range(12)}
    optimizers = {key: optim.Adam(model.parameters()) for key, model in models.items()}
    witnesses = {key: TorchWitness(nn.ModuleDict({key: models[key]}), optimizers[key]) for key in models}
    shared = trainprobe.attach(models, optimizers, out=out) if one_probe else None

    def work(key):
        probe = shared or trainprobe.attach({key: models[key]}, {key: optimizers[key]}, out=out)
        for step in range(15):
            optimizers[key].zero_grad()
            loss = loss_of(models[key])
            probe.log(before=100 * int(key[1:]) + step)
            loss.backward()
            witnesses[key].update(optimizers[key].step)
            probe.log(after=100 * int(key[1:]) + step)
        if not shared:
            probe.stop()

    threads = [threading.Thread(target=work, args=[key]) for key in models]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    if shared:
        shared.stop()
    run = trainprobe.load(out)
    for key, witness in witnesses.items():
        witness.assert_equals(run.stats(optimizer=key))
        steps = run.steps(optimizer=key)
        assert steps.before.tolist() == steps.after.tolist() == [100 * int(key[1:]) + step for step in range(15)]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_pass_for_an_optimizer_that_has_yet_to_step_counts_only_in_its_own_thread(out, elsewhere):
    models = {"a": mlp(0), "b": mlp(1)}
    optimizers = {key: optim.Adam(model.parameters()) for key, model in models.items()}
    with trainprobe.attach(models, optimizers, out=out) as probe, ThreadPoolExecutor(1) as pool:
        run = (lambda work: pool.submit(work).result()) if elsewhere else (lambda work: work())
        train(models["a"], optimizers["a"], 1)
        run(lambda: loss_of(models["b"]).backward())
        probe.log(value=7)
        run(optimizers["b"].step)
        train(models["a"], optimizers["a"], 1)
    logged = trainprobe.load(out).steps().dropna(subset="value")
    assert logged[["optimizer", "step", "value"]].to_numpy().tolist() == [["a" if elsewhere else "b", 0, 7]]


def test_two_threads_in_one_optimizer_leave_a_gap(out):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)

    def step_meanwhile():
        other = threading.Thread(target=optimizer.step)
        other.start()
        other.join()

    with pytest.warns(trainprobe.RecordingWarning, match="two threads"):  # noqa: PT031
        with trainprobe.attach(model, optimizer, out=out):
            train(model, optimizer, 1)
            optimizer.step(step_meanwhile)
            train(model, optimizer, 1)
        run = trainprobe.load(out)
    assert (run.steps().step.tolist(), run.gaps().first_step.tolist()) == ([0, 1, 3], [2])


def test_compiled_autograd(out):
    def program(attach):
        torch.compiler.reset()
        model = mlp()
        optimizer = optim.Adam(model.parameters())
        witness = TorchWitness(model, optimizer)
        attach(model, optimizer)
        for _ in range(2):
            optimizer.zero_grad()
            loss = loss_of(model)
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
                loss.backward()
            witness.update(optimizer.step)
        return witness

    check(out, program)


def test_a_scaler_inside_a_wrapper_may_skip_the_first_step(out):
    class Scaled:
        def __init__(self, inner):
            self.inner, self.scaler = inner, torch.amp.GradScaler("cpu")

        def step(self):
            self.scaler.step(self.inner)
            self.scaler.update()
            self.inner.zero_grad()

    model = mlp()
    wrapper = Scaled(optim.Adam(model.parameters()))
    with trainprobe.attach(model, wrapper, out=out, strict=True):
        for factor in (math.inf, 1, 1):
            wrapper.scaler.scale(loss_of(model) * factor).backward()
            wrapper.step()
    assert trainprobe.load(out).steps().skipped.tolist() == [True, False, False]
