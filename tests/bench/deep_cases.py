"""The cost of the deep monitors."""

import contextlib
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from monitors import msprobe
from workloads import TorchWorkload, cpu_seconds

import trainprobe
from trainprobe.core.settings import DEFAULT_MONITORS, MONITORS


class Stopwatch:
    """Adds up the time inside some calls, for work that is too small a part of a step to show in a difference."""

    def __init__(self):
        self.seconds = 0.0

    def timed(self, work, *args):
        start = time.thread_time()
        work(*args)
        self.seconds += time.thread_time() - start


def _floor(workload):
    """`torch.sum` over each module's inputs, outputs and their gradients, at the moment when each exists."""
    watch = Stopwatch()

    def read(tensor):
        watch.timed(torch.sum, tensor.detach())

    def hook(module, inputs, output):
        for tensor in (*inputs, output):
            read(tensor)
            if tensor.requires_grad:
                tensor.register_hook(read)

    with contextlib.ExitStack() as hooks:
        for module in workload.model.modules():
            hooks.enter_context(module.register_forward_hook(hook))
        workload.step()
    return watch.seconds


def _added(workload, folder, monitor, pairs):
    """The median gain of a recorded step, with its write, over the unrecorded one beside it."""
    settings = {"out": folder, "monitors": monitor, "every": 2, "first_step": 0, "strict": True}
    with trainprobe.attach(workload.model, workload.optimizer, **settings) as probe:
        times = [cpu_seconds(lambda: (workload.step(), probe.flush())) for _ in range(2 * pairs + 2)]
    return statistics.median(on - off for on, off in zip(times[2::2], times[3::2], strict=True))


def activation(size, shape, pairs=30):
    torch.set_num_threads(1)
    workload = TorchWorkload(size, shape=tuple(shape))
    floors, gains = [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            floors += [_floor(workload) for _ in range(3)]
            gains.append(_added(workload, Path(folder), "activation", pairs // 3))
        floor, added = statistics.median(floors), statistics.median(gains)
        bare = statistics.median(cpu_seconds(workload.step) for _ in range(3))
        with partial(msprobe, kinds=["module"])(workload, Path(folder)) as step:
            peer = statistics.median(cpu_seconds(step) for _ in range(3)) - bare
    return {
        "step ms": bare * 1e3,
        "floor ms": floor * 1e3,
        "activation": added / floor,
        "msprobe": peer / floor,
        "share of msprobe's": added / peer,
    }


def _calls_into_trainprobe(workload):
    """In a forward and backward pass. A count shows what no clock could."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_globals.get("__name__", "")))
    workload.model(torch.zeros(workload.shape, dtype=torch.long)).sum().backward()
    sys.setprofile(None)
    return sum(name.startswith("trainprobe") and not name.endswith("demo") for name in calls)


def others(size, shape, pairs=10):
    torch.set_num_threads(1)
    workload = TorchWorkload(size, shape=tuple(shape))
    row = {"step ms": 1e3 * statistics.median(cpu_seconds(workload.step) for _ in range(3))}
    with tempfile.TemporaryDirectory() as folder:
        for monitor in ("local_grad", "histogram", "spectral", "attention"):
            row[f"{monitor} ms"] = 1e3 * _added(workload, Path(folder), monitor, pairs)
        counts = []
        for earlier in (DEFAULT_MONITORS, MONITORS):
            with trainprobe.attach(workload.model, workload.optimizer, out=folder, monitors=earlier) as probe:
                workload.step()
                probe.configure(monitors=None)
                counts.append(_calls_into_trainprobe(workload))
    return row | {"calls left when off": counts[1] - counts[0]}
