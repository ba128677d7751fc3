"""The offline commands on large runs, beside a bare DuckDB scan of the same files."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import duckdb
import psutil
from generated import generate, name_of

import trainprobe
from trainprobe.exporters.store import store


def _seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _command(*arguments):
    """Its wall time, and the most memory that it and its children held."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "trainprobe", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(True))))
        time.sleep(0.1)
    assert process.returncode in (0, 1)
    return time.perf_counter() - start, peak


def offline(steps, tensors, ranks):
    with tempfile.TemporaryDirectory() as folder:
        run = generate(Path(folder, "run"), steps, tensors, ranks, spike=(steps * 3 // 4, 7))
        scan = f"select name, max(norm), min(min), max(max), avg(mean) from '{run}/stats/*/*.parquet' group by name"
        row = {"M rows": steps * tensors * ranks * 5 / 1e6}
        asks = {
            "bare scan s": lambda: duckdb.execute(scan).fetchall(),
            "history s": lambda: trainprobe.load(run).stats("grad", name_of(7)),
            "in all scopes s": lambda: trainprobe.load(run).stats(name=name_of(7)),
        }
        turns = [[_seconds(ask) for ask in asks.values()] for _ in range(3)]
        row |= dict(zip(asks, map(min, zip(*turns, strict=True)), strict=True))
        commands = {name: _command(name, run) for name in ("summary", "diagnose", "report")}
        row |= {f"{name} s": seconds for name, (seconds, _) in commands.items()}
        row["peak GB"] = max(peak for _, peak in commands.values()) / 1e9
        return row | {"report MB": Path("report.html").stat().st_size / 1e6}


def _launch(out, steps, after_step=lambda probe: None):
    """Return the CPU seconds of a launch that resumes from the last one's checkpoint."""
    import torch

    torch.manual_seed(0)
    optimizer = torch.optim.Adam((model := torch.nn.Linear(4, 1)).parameters())
    if (saved := out.with_suffix(".pt")).exists():
        model.load_state_dict(torch.load(saved)[0]), optimizer.load_state_dict(torch.load(saved)[1])
    start = time.process_time()
    with trainprobe.attach(model, optimizer, out=out) as probe:
        for _ in range(steps):
            optimizer.zero_grad(), model(torch.randn(8, 4)).square().mean().backward(), optimizer.step()
            state = model.state_dict(), optimizer.state_dict()
            after_step(probe)
    seconds = time.process_time() - start
    torch.save(state, saved)
    return seconds


def a_week(ranks, attempts):
    """One rank trains on a clock that is moved by hand, and the others' files are links to its own.

    The restart is held against one in a folder that has only this rank, and one attempt.
    """
    clock, out, fresh = SimpleNamespace(now=0.0), Path("week"), Path("fresh")
    clock.monotonic = lambda: clock.now
    store.time = clock

    def ten_minutes(probe):
        probe.flush()
        clock.now += 600

    os.environ |= {"RANK": "0", "WORLD_SIZE": str(ranks)}
    for folder, launches in ((fresh, 1), (out, attempts)):
        for _ in range(launches):
            _launch(folder, 7 * 24 * 6 // attempts, ten_minutes)
    own = [path for path in out.rglob("*") if path.is_file() and "rank=0" in str(path)]
    for rank, path in itertools.product(range(1, ranks), own):
        (link := Path(str(path).replace("rank=0", f"rank={rank}"))).parent.mkdir(exist_ok=True)
        os.link(path, link)
    row = {"files" if attempts == 1 else "files, with restarts": sum(path.is_file() for path in out.rglob("*"))}
    seconds = {fresh: [], out: []}
    for folder in [fresh, out] * 5:
        seconds[folder].append(_launch(folder, 2))
    return row | {
        "restart ms": 1000 * min(seconds[out]),
        "restart, over one rank's": min(seconds[out]) / min(seconds[fresh]),
    }
