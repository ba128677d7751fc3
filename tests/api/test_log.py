import math

import numpy as np
import pytest
import torch
from torch_runs import loss_of, mlp, train

import trainprobe


@pytest.fixture
def loop(out):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, optimizer, trainprobe.attach(model, optimizer, out=out)


def steps_of(probe):
    probe.stop()
    return trainprobe.load(probe.out).steps()


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("place", ["after forward", "after backward", "after step"])
def test_a_value_belongs_to_its_step_wherever_the_loop_logs_it(loop, place, first, passes):
    model, optimizer, probe = loop

    def log(here):
        if here == place and step >= first:
            probe.log(index=step, loss=loss.mean() * 2)

    for step in range(4):
        for index in range(passes):
            loss = loss_of(model)
            log("after forward")
            loss.backward()
            log("after backward")
            if index == passes - 1:
                optimizer.step()
            log("after step")
        with torch.no_grad():
            loss_of(model)
        probe.log(validation=step)
    steps = steps_of(probe)
    assert steps["index"].fillna(-1).tolist() == [-1] * first + list(range(first, 4))
    assert steps.validation.tolist() == [0, 1, 2, 3]


def test_kinds_of_number_and_names_that_are_taken(loop):
    model, optimizer, probe = loop
    train(model, optimizer, 1)
    probe.log({"a/b": np.float32(0.5)}, loss=math.nan, flag=True, one=torch.ones(1, 1).bfloat16(), lr=7, none=None)
    train(model, optimizer, 1)
    steps = steps_of(probe)
    assert steps.loc[0, ["a/b", "flag", "one", "lr", "logged.lr"]].tolist() == [0.5, 1, 1, 0.1, 7]
    assert math.isnan(steps.loss[0])
    assert (steps.loss.isna().tolist(), steps.loss_logged.tolist()) == ([False, False], [True, False])


@pytest.mark.parametrize("value", ["0.5", torch.ones(3), [1], 1j, {"a": 1}, 10**400], ids=lambda v: type(v).__name__)
def test_a_value_of_the_wrong_kind_gets_one_warning_that_names_it(loop, value):
    model, optimizer, probe = loop
    with pytest.warns(trainprobe.RecordingWarning, match="'odd'") as caught:  # noqa: PT031
        for _ in range(2):
            train(model, optimizer, 1)
            probe.log(odd=value, good=1)
    steps = steps_of(probe)
    assert (len(caught), "odd" in steps, steps.good.tolist()) == (1, False, [1, 1])


def test_a_value_logged_long_after_its_step_was_written(loop):
    model, optimizer, probe = loop
    train(model, optimizer, 2, probe)
    probe.flush()
    run = trainprobe.load(probe.out)
    assert "late" not in run.steps()
    probe.log(late=5)
    probe.flush()
    assert run.steps().late.fillna(0).tolist() == steps_of(probe).late.fillna(0).tolist() == [0, 5]


def test_a_value_for_a_step_that_never_ends_is_reported(loop):
    model, optimizer, probe = loop
    train(model, optimizer, 1)
    loss_of(model).backward()
    probe.log(loss=math.inf)
    with pytest.warns(trainprobe.RecordingWarning, match="never ended.*inf"):
        probe.stop()


def test_a_forward_pass_of_varying_length(loop):
    model, optimizer, probe = loop
    for step in range(6):
        loss = sum(loss_of(model) for _ in range(1 if step % 2 else 8))
        probe.log(index=step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert steps_of(probe)["index"].tolist() == list(range(6))


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("validates_with_gradients", [False, True])
def test_a_value_stays_with_its_step_whatever_the_schedule(out, every, validates_with_gradients):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with trainprobe.attach(model, optimizer, out=out, every=every, strict=True) as probe:
        for step in range(12):
            train(model.train(), optimizer, 1)
            if step % 5 == 2:
                with torch.set_grad_enabled(validates_with_gradients):
                    loss_of(model.eval())
                probe.log(validated_after=step)
    steps = trainprobe.load(out).steps()
    assert steps.dropna(subset="validated_after")[["step", "validated_after"]].values.tolist() == [[2, 2], [7, 7]]
    assert steps.step.tolist() == sorted({2, 7, *range(0, 12, every)})
