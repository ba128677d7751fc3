"""For each way in which a job can end, the first line of `diagnose` has the true reason and place."""

import http.server
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import warm
from ranks import free_port
from torch_runs import command, script

import trainprobe

JOBS = Path(__file__).parents[1] / "support" / "ending_jobs.py"
slow = pytest.mark.slow


def line_of(name):
    lines = JOBS.read_text().splitlines()
    return f"ending_jobs.py:{next(n for n, line in enumerate(lines, 1) if name in line.partition('  # ')[2].split())}"


def start(name, out, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen([sys.executable, JOBS, name, out], env=environment, stderr=subprocess.PIPE, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_stacks(out, ranks):
    return sum(path.stat().st_size > 0 for path in out.glob("stacks/*")) == ranks


def kill_when_stalled(out, processes, holds_the_gil=False):
    """While the GIL is held, the writer cannot store the last steps."""
    wait_until(
        lambda: (
            has_stacks(out, len(processes))
            and (holds_the_gil or len(trainprobe.load(out).steps()) >= 7 * len(processes))
        )
    )
    time.sleep(3)
    for process in processes:
        process.kill()


def first_line(out):
    return command("diagnose", out).stdout.splitlines()[0]


def endings(out):
    return trainprobe.load(out).attempts().ending.tolist()


ALONE = [
    (
        "exception",
        1,
        "exception",
        r"error \[crashed\] step 8, 1: RuntimeError .* at {}.* shape '\[7, -1\]'.* int64\[8, 6\]",
    ),
    (
        "segfault",
        -11,
        "killed",
        r"error \[crashed\] .*Segmentation fault.* at {}.* had item 0 .* int64\[8\] from 0 to 2",
    ),
    ("loader_hangs", -9, "killed", r"error \[stalled\] step 8: the run hangs in {}"),
    ("sigterm", -15, "signal", r"SIGTERM ended the run in step 8, at {}"),
    pytest.param("in_the_block", 1, "exception", r"error \[crashed\] step 8, 1: RuntimeError .* at {}", marks=slow),
    pytest.param("hydra", 1, "exception", r"error \[crashed\] step 8, 1: RuntimeError .* at {}", marks=slow),
    pytest.param(
        "bad_label",
        1,
        "exception",
        r"error \[crashed\] step 8: IndexError .* at {}.*target int64\[8\] from 9 to 9",
        marks=slow,
    ),
    pytest.param(
        "worker_raises",
        1,
        "exception",
        r"error \[crashed\] step 8: KeyError .* at {}.* https://data.example/<hidden>",
        marks=slow,
    ),
    pytest.param(
        "out_of_memory",
        1,
        "exception",
        r"error \[out_of_memory\] step 8, 1: .* at {}.* optimizer state: .* had been growing.* This batch was the larg",
        marks=slow,
    ),
    pytest.param("holds_the_gil", -9, "killed", r"error \[stalled\] .*hangs in {}.* holds the GIL", marks=slow),
    pytest.param("ctrl_c", -2, "signal", r"SIGINT ended the run in step 8, at {}", marks=slow),
    pytest.param("exit_code", 3, "exception", r"error \[crashed\] step 9: SystemExit .* at {}.* is: 3", marks=slow),
    pytest.param("sigkill", -9, "killed", r"The run was killed, as by SIGKILL, in step 8", marks=slow),
]


@pytest.mark.parametrize(
    ("name", "code", "ending", "words"), ALONE, ids=lambda value: value if str(value).isidentifier() else ""
)
def test_one_rank(out, name, code, ending, words):
    process = start(name, out)
    if name in ("loader_hangs", "holds_the_gil"):
        kill_when_stalled(out, [process], name == "holds_the_gil")
    printed = process.communicate(timeout=120)[1]
    assert (process.returncode, endings(out)) == (code, [ending]), printed
    assert re.match(words.replace("{}", ("{}" in words and line_of(name)) or ""), line := first_line(out)), line
    if name == "exception":
        assert printed.splitlines()[-1].startswith("RuntimeError: shape '[7, -1]'")
        assert "trainprobe" not in printed.splitlines()[0]
    assert not [path for path in out.rglob("*") if path.is_file() and b"hunter2pw" in path.read_bytes()]


@pytest.mark.parametrize(
    "name", ["caught", pytest.param("long_validation", marks=slow), pytest.param("long_checkpoint", marks=slow)]
)
def test_what_is_no_failure(out, name):
    printed = (process := start(name, out)).communicate(timeout=120)[1]
    assert (process.returncode, "stalled" in printed, endings(out)) == (0, False, ["finished"])
    assert not set(trainprobe.load(out).findings().rule) & {"stalled", "crashed"}
    assert not (out / "stacks").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("one_rank_hangs", r"error \[stalled\] rank 2, step 8: 2 ranks wait in all_reduce, at \S+; rank 2 is in {}"),
        pytest.param(
            "a_collective_times_out", r"error \[stalled\] rank 2, .*2 ranks wait in .*; rank 2 is in {}", marks=slow
        ),
        pytest.param(
            "one_rank_raises",
            r"error \[crashed\] rank 2, step 8, 1: RuntimeError .* at {}.* began on rank 2",
            marks=slow,
        ),
        pytest.param("one_rank_segfaults", r"error \[crashed\] rank 2, .*Segmentation fault.* at {}", marks=slow),
        pytest.param("one_rank_is_killed", r"error \[crashed\] rank 2, step 8: rank 2 died first", marks=slow),
        pytest.param(
            "one_rank_leaves", r"error \[stalled\] rank 2, .*2 ranks wait in .*; rank 2 has finished", marks=slow
        ),
    ],
    ids=lambda value: value if str(value).isidentifier() else "",
)
def test_several_ranks(out, name, words):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    processes = [start(name, out, RANK=str(rank), **job) for rank in range(3)]
    if name == "one_rank_hangs":
        kill_when_stalled(out, processes)
    if name == "a_collective_times_out":  # as torchrun does
        wait_until(lambda: None not in (processes[0].poll(), processes[1].poll()))
        processes[2].send_signal(signal.SIGTERM)
    for process in processes:
        process.communicate(timeout=120)
    assert re.match(words.replace("{}", ("{}" in words and line_of(name)) or ""), line := first_line(out)), line
    assert trainprobe.load(out).findings().rule.isin(["crashed", "stalled"]).sum() == 1


@pytest.mark.parametrize("name", ["exception", pytest.param("in_the_block", marks=slow)])
def test_a_crash_is_posted_without_its_message(out, name):
    posts = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200), self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        start(name, out, HOOK=f"http://127.0.0.1:{server.server_port}/hook").communicate(timeout=120)
        server.shutdown()
    (post,) = (post for post in posts if json.loads(post)["rule"] == "crashed")
    assert (line_of(name) in post, "[7, -1]" in post, "view(" in post) == (True, False, False)


def test_an_exception_that_closely_follows_steps_is_not_taken_for_a_caught_one(out):
    program = script(f"""
        import atexit, time, torch, trainprobe
        from torch_runs import mlp, train
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        trainprobe.attach(model, optimizer, out={str(out)!r}, stall_s=2)
        atexit.register(time.sleep, 1.2)  # the thread that looks for hangs sees the steps only after the exception
        train(model, optimizer, 3)
        raise KeyError
    """)
    assert warm.python(program).returncode == 1
    assert endings(out) == ["exception"]


def test_a_crash_on_mindspore(out):
    program = script(f"""
        import mindspore as ms, trainprobe
        model = ms.nn.SequentialCell(ms.nn.Dense(4, 2))
        optimizer = ms.nn.Adam(model.trainable_params())
        gradient = ms.grad(lambda x: model(x).square().mean(), None, optimizer.parameters)
        trainprobe.attach(model, optimizer, out={str(out)!r})
        for step in range(5):
            optimizer(gradient(ms.ops.ones((8, 4 + (step == 3)))))
    """)
    assert warm.python(program).returncode == 1
    assert re.match(r"error \[crashed\] step 3.*Error.* at \w+\.py:\d+.*float32\[8, 5\]", line := first_line(out)), line
    assert (endings(out), trainprobe.load(out).steps().samples.tolist()) == (["exception"], [8] * 3)
