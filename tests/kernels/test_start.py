"""How a run gets its CPU kernels. One compilation takes some 20 seconds, so the tests share it."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import warm
from ranks import environment
from torch_runs import python, script

import trainprobe
from trainprobe.kernels.cpu import cache

LOADING = """
from trainprobe.kernels.cpu.compiling import COMPILER
COMPILER.want()
print(COMPILER.is_pending, flush=True)
input()
"""
TRAINING = """
import sys, time, torch, trainprobe
from numba.core import event
from torch_runs import mlp, train
from trainprobe.kernels.cpu.compiling import COMPILER

optimizer = torch.optim.Adam((model := mlp()).parameters())
with event.install_recorder("numba:run_pass") as passes, trainprobe.attach(model, optimizer, out=sys.argv[1]):
    train(model, optimizer, 3)
    print(COMPILER.is_pending)
    while COMPILER.is_pending:
        time.sleep(0.2), COMPILER.poll()
    train(model, optimizer, 3)
print(len(passes.buffer), COMPILER.kernels.__name__.split(".")[-2])
"""


def start_ranks(count, **variables):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment(**variables)}
    return [subprocess.Popen([sys.executable, "-c", LOADING], **options) for _ in range(count)]


def has_to_compile(**variables):
    (rank,) = start_ranks(1, **variables)
    with rank:
        answer = rank.stdout.readline()
        rank.kill()
    return {"True\n": True, "False\n": False}[answer]


def test_a_second_process_does_not_compile():
    assert not has_to_compile()


def test_the_ranks_of_a_machine_share_one_compiler_and_it_ends_with_a_kill(tmp_path):
    ranks = start_ranks(3, NUMBA_CACHE_DIR=str(tmp_path))
    assert [rank.stdout.readline() for rank in ranks] == ["True\n"] * 3
    (compiler,) = [child for rank in ranks for child in psutil.Process(rank.pid).children()]
    for rank in ranks:
        with rank:
            rank.kill()
    deadline = time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):  # noqa: PT012
        while time.monotonic() < deadline:
            if compiler.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(compiler.pid)
            time.sleep(0.05)


@pytest.mark.slow
def test_training_starts_while_a_child_mends_a_damaged_cache_and_the_rows_are_the_same(tmp_path):
    shutil.copytree(cache.folder(), tmp_path / "cache/trainprobe")
    for path in (tmp_path / "cache").rglob("*.nb?"):
        path.write_bytes(b"damaged")
    # The generic processor takes the path for machines with no float16 instructions.
    cold = environment(NUMBA_CACHE_DIR=str(tmp_path / "cache"), NUMBA_CPU_NAME="generic")
    for name, variables in (("cold", cold), ("warm", environment())):
        done = python(script(TRAINING), name, env=variables)
        assert done.stdout.split() == [str(name == "cold"), "0", "with_numba"], done.stderr
    for table in ("stats", "signals"):
        frames = [getattr(trainprobe.load(name), table)() for name in ("cold", "warm")]
        pd.testing.assert_frame_equal(*frames, rtol=1e-5, atol=1e-8)


def test_where_no_usual_folder_can_be_written_the_cache_is_among_the_temporary_files(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("a file here stops even root from making a folder")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = cache.folder.__wrapped__()
    assert (folder.parent, folder.stat().st_mode & 0o777) == (tmp_path, 0o700)
    folder.chmod(0o777)
    assert cache.folder.__wrapped__() is None


def test_what_a_read_only_image_was_built_with_is_taken_over(tmp_path, monkeypatch):
    (tmp_path / "image/trainprobe/kernels").mkdir(parents=True)
    (tmp_path / "image/trainprobe/kernels/scan.nbi").write_text("compiled")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "image"))
    cache.take_over_read_only(tmp_path)
    assert Path(tmp_path, "kernels/scan.nbi").read_text() == "compiled"


def test_a_run_on_a_device_does_not_import_numba():
    program = """
    import os, sys, psutil
    os.environ["TRAINPROBE_BACKEND"] = "portable"
    from torch_runs import record
    run = record("run", monitors=["param", "grad", "optimizer", "data", "loss", "activation", "histogram", "spectral"])
    print(len(run.signals()), "numba" in sys.modules, psutil.Process().children())
    """
    done = warm.python(script(program))
    assert done.stdout.split() == ["12", "False", "[]"], done.stderr
