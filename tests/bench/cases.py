"""The measurements. Each runs in a process of its own and returns a row of figures."""

import contextlib
import gc
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from monitors import MONITORS, nothing
from workloads import WORKLOADS, cpu_seconds, floor_seconds

import trainprobe


def _per_step(monitor, workload, steps):
    """The monitor's start and first step are not timed. Its stop, which finishes the files, is."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        step = running.enter_context(monitor(workload, Path(folder)))
        step()
        gc.collect()
        return cpu_seconds(lambda: ([step() for _ in range(steps)], running.close())) / steps


def _times_floor(monitor, workload, rounds, steps):
    """Blocks of steps with and without the monitor take turns. Returns the median round's added time and floor."""
    results, bare_steps = [], min(steps, 15)
    before, floor_before = _per_step(nothing, workload, bare_steps), floor_seconds(workload)
    for _ in range(rounds):
        monitored = _per_step(monitor, workload, steps)
        after, floor_after = _per_step(nothing, workload, bare_steps), floor_seconds(workload)
        results.append((monitored - (before + after) / 2, (floor_before + floor_after) / 2))
        before, floor_before = after, floor_after
    return sorted(results, key=lambda result: result[0] / result[1])[rounds // 2]


def speed(framework, size, dtype="float32", threads=1, clip=False, others=()):
    torch.set_num_threads(threads)
    workload = WORKLOADS[framework](size, dtype, clip)
    added, floor = _times_floor(MONITORS["trainprobe"], workload, rounds=3, steps=50)
    row = {"floor ms": floor * 1e3, "trainprobe": added / floor}
    if (framework, dtype) == ("torch", "float32") and "msprobe" in others:
        row["% of a 4,096-token step"] = 100 * added / cpu_seconds(lambda: workload.step((32, 128)))
    for name in others:
        slow = name in ("msprobe", "wandb", "torch ops")
        other, other_floor = _times_floor(MONITORS[name], workload, *((1, 2) if slow else (1, 30)))
        row[name] = other / other_floor
    return row


def _peak_bytes(work):
    process, peak, done = psutil.Process(), [0], threading.Event()

    def watch():
        while not done.wait(0.002):
            peak[0] = max(peak[0], process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    work()
    done.set()
    watcher.join()
    return peak[0]


def memory(size):
    workload = WORKLOADS["torch"](size)
    held = 3 * sum(p.nbytes for p in workload.parameters)
    bare = _peak_bytes(lambda: [workload.step() for _ in range(20)])
    with tempfile.TemporaryDirectory() as folder:
        tiny = WORKLOADS["torch"]("tiny")
        with trainprobe.attach(tiny.model, tiny.optimizer, out=Path(folder, "tiny")):
            tiny.step()
        loaded = _peak_bytes(lambda: [workload.step() for _ in range(20)])
        with trainprobe.attach(workload.model, workload.optimizer, out=Path(folder, "run")):
            recording = _peak_bytes(lambda: [workload.step() for _ in range(200)])
        run = trainprobe.load(Path(folder, "run"))
        rows = sum(len(table()) for table in (run.stats, run.signals, run.steps, run.tensors))
        on_disk = sum(path.stat().st_size for path in run.path.rglob("*") if path.is_file())
    return {
        "libraries MB": (loaded - bare) / 1e6,
        "recording MB": (recording - loaded) / 1e6,
        "allowed MB": 0.02 * held / 1e6 + 64,
        "bytes a row": on_disk / rows,
    }


def long_run():
    torch.set_num_threads(1)
    workload, process, row = WORKLOADS["torch"]("tiny"), psutil.Process(), {}
    with tempfile.TemporaryDirectory() as folder:
        with trainprobe.attach(workload.model, workload.optimizer, out=folder, strict=True) as probe:
            for thousands in range(10, 101, 10):
                start = time.process_time()
                for step in range(10_000):
                    workload.optimizer.step()
                    probe.log(loss=step)
                if thousands in (10, 100):
                    row[f"ms a step at {thousands}k"] = (time.process_time() - start) / 10
                    row[f"MB at {thousands}k"] = process.memory_info().rss / 1e6
                    row[f"open files at {thousands}k"] = process.num_fds()
        assert len(trainprobe.load(folder).steps()) == 100_000
        return row | {"files": sum(path.is_file() for path in Path(folder).rglob("*"))}
