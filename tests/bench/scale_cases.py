"""The offline commands on large runs, beside a bare DuckDB scan of the same files."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import psutil
from generated import generate, name_of

import trainprobe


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
