"""`every="auto"`, and the notice of a high cost. The pacer is given times, so that no test depends on a clock."""

import pytest
import torch
from torch_runs import mlp, record, train

import trainprobe
from trainprobe.core.runtime.pace import Pacer, Stopwatch


def run(pacer, steps, cost_s, step_s, spacing=None):
    """Return the share of the time that recording has taken in the second half."""
    is_timed, spent = True, []
    for step in range(steps):
        is_recorded = not step % (spacing or pacer.pace.interval)
        stopwatch = Stopwatch(None)
        stopwatch.host_s = cost_s
        spent.append(cost_s * is_recorded)
        given = stopwatch if is_recorded and is_timed else None
        is_timed = pacer.step_ended("0", step_s + spent[-1], given, spacing, None)
    return sum(spent[steps // 2 :]) / (steps / 2 * step_s)


@pytest.mark.parametrize(("cost_s", "interval"), [(0.001, 1), (0.003, 2), (0.05, 32)])
def test_auto_records_as_often_as_two_percent_allows(cost_s, interval):
    assert run(pacer := Pacer(), 512, cost_s, 0.1) <= 0.02
    assert pacer.pace.interval == interval


def test_auto_records_more_again_when_steps_grow_longer():
    run(pacer := Pacer(), 256, 0.05, 0.1)
    run(pacer, 512, 0.05, 10.0)
    assert pacer.pace.interval == 1


@pytest.mark.parametrize(
    ("cost_s", "step_s", "every", "notices"),
    [(0.01, 0.1, 1, 1), (0.004, 0.1, 1, 0), (0.01, 0.02, 1, 0), (0.01, 0.1, 4, 0)],
)
def test_a_high_cost_of_a_long_step_is_said_once(capsys, cost_s, step_s, every, notices):
    run(Pacer(), 500, cost_s, step_s, every)
    assert capsys.readouterr().err.count('adds about 10% to a step of 100 ms. Set every="auto"') == notices
    assert not capsys.readouterr().err


def test_each_step_keeps_its_row_its_batch_and_its_loss(out):
    recorded = record(out, 200, every="auto", strict=True)
    assert recorded.steps().step.tolist() == recorded.batches().step.tolist() == list(range(200))
    assert recorded.steps()[["loss", "lr", "optimizer_steps"]].notna().all(axis=None)
    with_tensors = [row.step for row in recorded.steps().itertuples() if "grad" in row.monitors]
    assert recorded.stats("grad", "0.bias").step.tolist() == with_tensors
    assert with_tensors[0] == 0
    assert len(with_tensors) < 50  # to record so small a model costs about as much as its step
    assert recorded.gaps().empty
    assert recorded.findings().empty


def test_a_nan_is_found_in_a_step_whose_tensors_are_left_out(out):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with trainprobe.attach(model, optimizer, out=out, every="auto", strict=True):
        train(model, optimizer, 41)
        model[0].weight.data[0] = torch.nan
        train(model, optimizer, 5)
    assert trainprobe.load(out).findings()[["rule", "step"]].values.tolist() == [["nonfinite", 41]]
