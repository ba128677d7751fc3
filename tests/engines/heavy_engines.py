"""`make test-engines`. The file's name keeps it out of `make test`."""

import oracle
import pytest
import torch
from ranks import assert_merged, environment, free_port, launch
from torch_runs import command, script

import trainprobe
from trainprobe.adapters.torch.distributed.megatron import Megatron

ZERO = ["zero1", "zero1_fp32_sums", "zero2", "zero2_fp32", "zero3"]
SCALED = ["zero0_fp16", "zero2_fp16", "zero3_fp16"]
MEGATRON = [
    "megatron_fp32",
    "megatron_mixed",
    "megatron_distributed",
    "megatron_tensor_parallel",
    "megatron_virtual_pipeline",
]


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    return folder, launch(folder, 2, "heavy_programs", *ZERO, *SCALED)


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    return folder, launch(folder, 4, "heavy_programs", *MEGATRON, "megatron_strided", "megatron_rematerialised")


@pytest.mark.parametrize("name", ZERO)
def test_zero(deepspeed, name):
    run = assert_merged(deepspeed[0] / name, deepspeed[1][name])
    assert set(run.tensors().dtype) == {"float32"}
    assert run.steps().optimizer_steps.tolist() == [1, 2, 3] * 2
    assert run.signals().adam_update_rms.notna().all()


@pytest.mark.parametrize("name", SCALED)
def test_skipped_steps_and_gradients_as_they_are_used(deepspeed, name):
    run, (skipped, _) = trainprobe.load(deepspeed[0] / name), deepspeed[1][name]
    steps = run.steps(rank=0)
    assert set(skipped) == {True, False}
    assert (steps.skipped.tolist(), steps.step.tolist()) == (skipped, list(range(8)))
    assert steps.grad_norm_before_clip[~steps.skipped].between(0.1, 100).all()
    assert steps.loss_scale.tolist()[:2] == [2**18, 2**17]
    norms = run.stats("grad", merged=True).groupby("step").norm.agg(lambda norms: (norms**2).sum() ** 0.5)
    assert norms.tolist() == pytest.approx([0.1] * skipped.count(False), rel=1e-2)
    assert run.stats("param_post", "0.weight", 1, merged=True).numel.tolist() == [7 * 76]
    assert run.findings().empty


@pytest.mark.parametrize("name", MEGATRON)
def test_megatron(megatron, name):
    run, witness = trainprobe.load(megatron[0] / name), oracle.Witness()
    witness.rows = megatron[1][name][0]
    rows = run.stats(merged=True)
    rows = rows[rows.call.isna()]
    stages = rows.model_part.fillna("stage 0").str.removeprefix("stage ")
    witness.assert_equals(rows.assign(name=stages + " " + rows.vpp_stage.astype(str) + " " + rows["name"]))
    assert not (rows.partial | rows.replicas_differ).any()
    assert run.findings().empty


def test_strided_shards_have_the_wholes_statistics_and_no_checksum_of_a_wrong_order(megatron):
    run = trainprobe.load(megatron[0] / "megatron_strided")
    (row,) = run.stats("param_post", "2.weight", 2, merged=True).to_dict("records")
    expected = megatron[1]["megatron_strided"][0][2, "0 0 2.weight", "param_post"]
    oracle.assert_stats(row, expected | {"checksum": None})
    assert (row["partial"], row["replicas_differ"], len(run.findings())) == (False, False, 0)


def test_rematerialised_shards_are_no_replicas(megatron):
    run = trainprobe.load(megatron[0] / "megatron_rematerialised")
    (row,) = run.stats("param_pre", merged=True).to_dict("records")
    oracle.assert_stats(row, oracle.stats(megatron[1]["megatron_rematerialised"][0]))
    assert not row["replicas_differ"]


def test_a_norm_on_a_device_is_not_waited_for():
    """To ask anything of a meta tensor's value raises."""
    norm = torch.empty((), device="meta")
    assert Megatron.outcome(None, (True, norm, 0)) == (False, norm)


def test_trainprobe_run(deepspeed):
    train = script("""
        import torch, heavy_programs
        torch.distributed.init_process_group("gloo")
        heavy_programs._deepspeed(lambda *_: None, 3)
    """)
    launcher = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    done = command("run", "--out", "run", "torchrun", *launcher, train, env=environment(LOCAL_SIZE="2"))
    assert "Traceback" not in done.stderr
    assert_merged("run", deepspeed[1]["zero3"])
