"""The measurements. Each runs in a process of its own and returns a row of figures."""

import contextlib
import gc
import statistics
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


def _peer_times_floor(monitor, workload):
    """A peer costs so much that a few steps show it."""
    monitored, bare = _per_step(monitor, workload, 2), _per_step(nothing, workload, 3)
    return (monitored - bare) / floor_seconds(workload, 3)


def _probe_and_floor(workload, pairs=40, **settings):
    """The probe's seconds for each step, and the floor's.

    A step takes many times what the probe adds, and the machine's speed drifts. So recorded steps take turns with
    steps that the schedule leaves out, and the floor is timed in between. The writer thread's time is added whole.
    """
    with tempfile.TemporaryDirectory() as folder:
        given = {"out": folder, "strict": True, "every": 2, "first_step": 0, **settings}
        probe = trainprobe.attach(workload.model, workload.optimizer, **given)
        workload.step(), workload.step(), probe.flush()
        (writer,) = (thread for thread in threading.enumerate() if thread.name == "trainprobe-writer")
        clock = time.pthread_getcpuclockid(writer.ident)

        def without_writer(work):
            start = time.clock_gettime(clock)
            return cpu_seconds(work) - (time.clock_gettime(clock) - start)

        gains, floors, start = [], [], time.clock_gettime(clock)
        for _ in range(pairs):
            gains.append(without_writer(workload.step) - without_writer(workload.step))
            tensors = workload.tensors()
            floors.append(without_writer(lambda tensors=tensors: list(map(torch.sum, tensors))))
        writing = time.clock_gettime(clock) - start + cpu_seconds(probe.stop)
    return statistics.median(gains) + writing / pairs, statistics.median(floors)


def speed(framework, size, dtype="float32", threads=1, clip=False, peers=(), settings=None):
    torch.set_num_threads(threads)
    workload = WORKLOADS[framework](size, dtype, clip)
    added, floor = _probe_and_floor(workload, **settings or {})
    row = {"floor ms": floor * 1e3, "trainprobe": added / floor}
    if (framework, dtype) == ("torch", "float32") and peers:
        row["% of a 4,096-token step"] = 100 * added / cpu_seconds(lambda: workload.step((32, 128)))
    return row | {name: _peer_times_floor(MONITORS[name], workload) for name in peers}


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
