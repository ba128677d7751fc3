import json
import shutil
import time

import oracle
import pytest
from ranks import assert_merged, environment, free_port, launch, start
from torch_runs import command, python, script

import trainprobe

TWO = ["ddp", "ddp_unseen", "zero_redundancy", "fsdp1", "fsdp1_original", "fsdp2", "fsdp2_bf16", "tensor_parallel"]
FOUR = ["mesh_2d", "hybrid"]
PIPELINES = ["pipeline", "pipeline_of_named_tensors"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    results = launch(
        folder,
        2,
        "torch_programs",
        *TWO,
        *PIPELINES,
        "pipeline_on_nan",
        "own_experts",
        "collectives",
        "local_gradients",
    )
    results |= launch(folder, 4, "torch_programs", *FOUR)
    return lambda name: (folder / name, results[name])


@pytest.mark.parametrize("name", TWO + FOUR)
def test_merged_rows_are_those_of_the_gathered_tensors(job, name):
    assert len(assert_merged(*job(name)).collectives())


def test_a_shard_is_described_and_an_empty_one_has_no_row(job):
    rows = trainprobe.load(job("mesh_2d")[0]).tensors().set_index(["name", "rank"]).sort_index()
    assert rows.shard["0.weight"].tolist() == ["[0:19, :]", "[38:57, :]", "[19:38, :]", "[57:76, :]"]
    assert rows.shard["2.weight", 3] == "[17:33, 38:76]"
    assert rows.loc[("2.weight", 3), ["shape", "full_shape"]].tolist() == [[16, 38], [33, 76]]
    assert rows.loc["4.bias"].index.tolist() == [0, 1]


def test_passes_under_no_sync_are_counted(job):
    assert set(trainprobe.load(job("ddp")[0]).steps().passes_kept) == {2}


@pytest.mark.parametrize(("name", "partial"), [("fsdp2", True), ("ddp", False)])
def test_a_missing_rank_makes_a_value_partial(job, out, name, partial):
    shutil.copytree(job(name)[0], out, ignore=shutil.ignore_patterns("rank=1*"))
    with pytest.warns(trainprobe.RecordingWarning, match="rank 1 of 2 is missing"):
        run = trainprobe.load(out)
    rows = run.stats(name="2.weight", merged=True)
    assert set(rows.partial) == set(rows.checksum.isna()) == {partial}


@pytest.mark.parametrize("name", PIPELINES)
def test_stages_with_the_same_names_stay_apart(job, name):
    folder, results = job(name)
    run = trainprobe.load(folder)
    merged = run.stats(merged=True)
    for stage, rows in enumerate(results):
        witness = oracle.Witness()
        witness.rows = rows
        witness.assert_equals(merged[merged.model_part == f"stage {stage}"])
    assert run.findings().empty


def test_shape_inference_is_no_pass_of_the_training(job):
    run = trainprobe.load(job("pipeline_on_nan")[0])
    assert (len(run.findings()), run.steps().backward_passes.tolist(), run.batches().nans.sum()) == (0, [2] * 4, 0)


def test_experts_may_differ_between_ranks(job):
    run = trainprobe.load(job("own_experts")[0])
    merged = run.stats("param_post", "*weight", 3, merged=True)
    assert (len(run.findings()), merged.name.value_counts()["expert.weight"], len(merged)) == (0, 2, 6)


def test_each_collective_with_what_it_sent_and_got(job):
    folder, results = job("collectives")
    run = trainprobe.load(folder)
    for rank, seen in enumerate(results):
        calls, rows = run.collectives(rank=rank), run.stats(rank=rank).set_index(["call", "scope"])
        assert calls.kind.tolist() == [*(kind for kind, *_ in seen), "barrier"]
        assert (calls.ranks[0], calls.detail[0], calls.numel[0]) == ("0,1", "sum", 4)
        assert calls.site[0].startswith("torch_programs.py:")
        expected = {
            (i, s): one
            for i, (_, *both) in enumerate(seen)
            for s, one in zip(("comm_in", "comm_out"), both, strict=True)
            if one
        }
        assert sorted(rows.index) == sorted(expected)
        for key, row in expected.items():
            oracle.assert_stats(rows.loc[key], row, key)


def test_local_gradients_under_fsdp2(job):
    folder, results = job("local_gradients")
    for rank, expected in enumerate(results):
        rows = trainprobe.load(folder).stats(rank=rank).set_index("name")
        assert sorted(rows.index) == sorted(expected)
        for name, row in expected.items():
            oracle.assert_near(rows.loc[name], row)


@pytest.mark.filterwarnings("ignore::trainprobe.RecordingWarning")
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("a_hang", "rank 1 never joined rank 0 in all_reduce"),
        ("a_call_of_one_rank", "rank 1 called all_reduce(1 float32"),
    ],
)
def test_after_a_hang_or_an_abort_the_rank_and_the_call_are_named(tmp_path, name, said):
    processes, deadline = start(tmp_path, 2, "torch_programs", name), time.monotonic() + 120
    try:
        while time.monotonic() < deadline and processes[0].poll() is None:
            time.sleep(0.5)
            if (
                path := tmp_path / name / "attempts/0000/rank=0.json"
            ).exists() and '"silent": true' in path.read_text():
                break
    finally:
        for process in processes:
            process.kill(), process.wait()
    done = command("diagnose", "--json", tmp_path / name)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["rule"], finding["rank"], finding["step"]) == (1, "collective_mismatch", 1, 3)
    assert said in finding["message"]


OWN_DISK = """
import os, runpy
os.makedirs(os.environ["RANK"]), os.chdir(os.environ["RANK"])
runpy.run_module("trainprobe", run_name="__main__")
"""
TRAIN = """
import os, torch, torch_programs as programs
torch.distributed.init_process_group("gloo")
programs.plain(lambda *_: None, programs.sharded(programs.model_of(), programs.line()))
"""


@pytest.mark.parametrize("inside", [False, True], ids=["around torchrun", "under torchrun"])
def test_trainprobe_run_and_folders_that_are_copied_together(job, tmp_path, inside):
    launcher = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    if inside:  # each rank has a disk of its own
        own = script(OWN_DISK, "own.py")
        arguments = own, "run", "--out", "run", tmp_path / script(TRAIN)
        done = python("-m", "torch.distributed.run", *launcher, *arguments, env=environment())
        for rank in "01":
            shutil.copytree(f"{rank}/run", "run", dirs_exist_ok=True)
    else:
        done = command("run", "--out", "run", "torchrun", *launcher, script(TRAIN), env=environment())
    assert "Traceback" not in done.stderr
    assert_merged("run", job("fsdp2")[1])
