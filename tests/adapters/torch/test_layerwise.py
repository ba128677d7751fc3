"""An optimizer for each parameter, stepped inside the backward pass, as GaLore, APOLLO and torchtune do."""

import gc
import weakref

import pytest
import torch
import warm
from torch.utils.checkpoint import checkpoint
from torch_runs import TorchWitness, check, loss_of, mlp, script

import trainprobe


class Holder:
    """It has no `step`, like torchtune's."""

    def __init__(self, optimizers):
        self.optim_map = {str(index): optimizer for index, optimizer in enumerate(optimizers.values())}


def dummy(optimizers):
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    return LayerWiseDummyOptimizer(optimizer_dict=optimizers)


def step_in_backward(model, before=lambda parameter: None):
    optimizers = {parameter: torch.optim.AdamW([parameter], 0.01) for parameter in model.parameters()}

    def update(parameter):
        before(parameter)
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    return optimizers


@pytest.mark.parametrize("wrap", [dummy, Holder, dict])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_pass_is_one_step(out, wrap, is_checkpointed):
    losses = []

    def program(attach):
        model = mlp()
        names = {parameter: name for name, parameter in model.named_parameters()}
        optimizers = step_in_backward(model, lambda own: witness.see("grad", {names[own]: own.grad}))
        witness, given = TorchWitness(model, *optimizers.values()), wrap(optimizers)
        probe = attach(model, given)
        losses.clear()
        for step in range(5):
            witness.weights()
            hidden = model[0](torch.randn(8, 6))
            loss = (checkpoint(model[1:], hidden, use_reentrant=True) if is_checkpointed else model[1:](hidden)).std()
            loss.backward()
            getattr(given, "step", list)()
            witness.after(), losses.append(loss.item()), probe.log(own_step=step)
        return witness

    run, _ = check(out, program)
    steps = run.steps()
    assert (steps.loss.tolist(), steps.own_step.tolist()) == (losses, list(range(5)))
    assert (steps.optimizer_steps.tolist(), set(steps.lr), set(steps.backward_passes)) == ([1, 2, 3, 4, 5], {0.01}, {1})
    whole = run.stats("grad").groupby("step").norm.agg(lambda norms: (norms**2).sum() ** 0.5)
    assert steps.grad_norm.tolist() == pytest.approx(whole.tolist())
    assert run.signals().adam_update_rms.notna().tolist() == [True] * 20
    assert (len(run.tensors()), len(run.gaps()), len(run.findings())) == (4, 0, 0)


def test_a_loop_over_them_after_the_pass_is_one_step(out):
    def program(attach):
        model = mlp()
        optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}
        witness, _ = TorchWitness(model, *optimizers.values()), attach(model, optimizers)
        for _ in range(3):
            model.zero_grad(), loss_of(model).backward()
            witness.update(lambda: [optimizer.step() for optimizer in optimizers.values()])
        return witness

    check(out, program)


@pytest.mark.parametrize("wrap", [dummy, dict, lambda optimizers: list(optimizers.values())])
def test_skip_leaves_out_the_bad_pass_alone(out, wrap):
    def trained(without=None, **settings):
        given = wrap(step_in_backward(model := mlp().eval()))
        with trainprobe.attach(model, given, **settings) if settings else trainprobe.Probe(None, out):
            for step, x in enumerate(torch.randn(6, 8, 6)):
                if step != without:
                    model(x * (torch.nan if step == 2 else 1)).square().mean().backward()
        return model.parameters()

    assert all(map(torch.equal, trained(out=out, bad_step="skip", strict=True), trained(without=2)))
    run = trainprobe.load(out)
    assert set(run.findings().step) == set(run.steps().query("left_out == True").step) == {2}


def test_trainprobe_run_gathers_them(out):
    train = script(f"""
        sys.path.append({__file__.rpartition("/")[0]!r})
        from test_layerwise import loss_of, mlp, step_in_backward
        step_in_backward(model := mlp())
        for _ in range(4):
            loss_of(model).backward()
    """)
    done = warm.command("run", "--out", out, train)
    assert done.returncode == 0, done.stderr
    run = trainprobe.load(out)
    assert run.steps()[["optimizer", "step"]].values.tolist() == [["0", step] for step in range(4)]
    assert run.stats().groupby("scope").size().to_dict() == dict.fromkeys(
        ["param_pre", "param_post", "grad", "exp_avg", "exp_avg_sq"], 16
    )


def test_a_forgotten_probe_keeps_none_of_them_alive(out):
    model = mlp()
    optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}
    probe, references = trainprobe.attach(model, optimizers, out=out), [*map(weakref.ref, optimizers.values())]
    del optimizers
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    probe.stop()
