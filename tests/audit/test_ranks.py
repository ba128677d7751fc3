"""The audit under DDP and FSDP2."""

import pytest
from audited import assert_passes, listed, the_finding
from ranks import launch

import trainprobe

COMMON = "again", "slope", "isolation", "splitting", "update"
SOUND = {
    "ddp": COMMON,
    "fsdp2": COMMON,
    "fsdp2_in_bfloat16": (*COMMON, "precision"),
    "fsdp2_llama": (*COMMON, "generation"),
    "a_gather_with_its_gradient": ("again", "slope"),
    "fsdp2_out_of_memory_on_one_rank": ("again", "update"),
}
FAULTY = {
    "fsdp2_with_a_detach": ("slope", "a detach in blocks.1.middle"),
    "one_rank_is_corrupt": ("again", "the output of blocks.1.middle, by"),
    "each_rank_takes_its_own_mean": ("splitting", "2.11 times as much among 54 as among 114"),
    "the_wrapper_is_bypassed": ("slope", "the ranks apply different gradients"),
    "a_gather_drops_its_gradient": ("slope", "the all_gather in the code outside the model, at audit_programs.py"),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    results = launch(folder, 2, "audit_programs", *SOUND, *FAULTY)
    return results, lambda name: trainprobe.load(folder / name)


def test_each_rank_has_the_bits_of_its_twin(job):
    assert job[0] == {name: [True, True] for name in SOUND | FAULTY}


@pytest.mark.parametrize("name", SOUND)
def test_sound_training_passes(job, name):
    assert_passes(job[1](name), *SOUND[name])


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_one_finding(job, name):
    experiment, words = FAULTY[name]
    assert words in the_finding(job[1](name), experiment)["message"]


def test_the_corrupt_rank_is_named(job):
    finding = the_finding(job[1]("one_rank_is_corrupt"), "again")
    assert (finding["rank"], finding["step"], "rank 1, device cpu" in finding["message"]) == (1, 4, True)


def test_a_lack_of_memory_is_said(job):
    assert "the experiment ran out of memory" in listed(job[1]("fsdp2_out_of_memory_on_one_rank"))
