import pytest
import torch
from bad_steps import BAD_ROW, Net, explanations
from ranks import launch

import trainprobe

NAMED = ["ddp", "ddp_with_unused_parameters", "fsdp2", "fsdp2_backward", "fsdp2_explained", "under_lightning"]
RAISING = ["replay_raises", "sharded_replay_raises", "sharded_replay_raises_in_backward"]
OTHERS = [
    *RAISING,
    *("unlike_actions", "unlike_limits", "one_stops_its_probe", "one_sharded_rank_stops_its_probe", "one_rank_stalls"),
    *("a_bug_before_judging", "a_bug_in_judging", "a_bug_in_explaining"),
    "fsdp2_restored",
    "fsdp2_side_pass",
    "spike",
    "flaky",
    "reduced_by_hand",
    "one_rank_only",
    "one_sharded_rank_only",
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, launch(folder, 2, "bad_step_programs", *NAMED, *OTHERS)


@pytest.mark.parametrize("name", NAMED + OTHERS)
def test_each_rank_ends_as_its_twin(job, name):
    for state, twin in job[1][name]:
        assert state == twin


@pytest.mark.parametrize("name", NAMED)
def test_the_rank_and_the_sample_are_named(job, name):
    (found,) = explanations(job[0] / name)
    assert (found.rank, found.name.rpartition(".")[2], dict(found.figures)["row"]) == (1, "magnitude", BAD_ROW)
    assert [one.rank for one in trainprobe.load(job[0] / name).incidents()] == [1]


def test_a_spike_and_a_fault_that_does_not_repeat(job):
    assert [(one.rank, dict(one.figures)["row"]) for one in explanations(job[0] / "spike")] == [(1, 2)]
    assert "the hardware or a race on rank 1, device cpu" in explanations(job[0] / "flaky")[0].message


def test_one_process_restores_a_sharded_incident(job):
    (incident,) = trainprobe.load(job[0] / "fsdp2").incidents()
    optimizer = torch.optim.AdamW((model := Net()).parameters())
    incident.restore(model, optimizer)
    assert optimizer.state[model.body[0].weight]["exp_avg"].shape == (16, 6)
    assert model(incident.batches[0][0]).isnan().any()


def test_the_side_pass_sees_into_sharded_compiled_blocks(job):
    rows = trainprobe.load(job[0] / "fsdp2_side_pass").stats("grad_output", "body.0")
    assert sorted(zip(rows.step, rows["rank"], strict=True)) == [(step, rank) for step in (0, 3, 6) for rank in (0, 1)]


def test_a_rank_that_only_got_the_nan_does_not_blame_its_device(job):
    assert not any("points at the hardware" in one.message for one in explanations(job[0] / "reduced_by_hand"))


@pytest.mark.parametrize("name", RAISING)
def test_a_replay_that_raises_is_not_blamed_on_hardware(job, name):
    (found,) = explanations(job[0] / name)
    assert (found.rank, "hardware" in found.message) == (1, False)
    assert "not run again on rank 1, device cpu: that raised OutOfMemoryError" in found.message
