"""The cost of the deep monitors."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from monitors import msprobe
from workloads import TorchWorkload, cpu_seconds

import trainprobe
from trainprobe.adapters.torch.autograd.attention import AttentionWatch
from trainprobe.adapters.torch.autograd.graph import TorchAutograd
from trainprobe.adapters.torch.step.hooks import TorchHooks
from trainprobe.core.monitors.registry import DEFAULT_MONITORS, MONITORS


class Stopwatch:
    """Adds up the time inside some functions, whose share of a step is too small to show in a difference."""

    def __init__(self):
        self.seconds = 0.0

    def timing(self, function):
        def timed(*args, **kwargs):
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.thread_time() - start

        return timed


def _floor(workload):
    """`torch.sum` over each module's inputs, outputs and their gradients, at the moment when each exists."""
    watch = Stopwatch()

    def read(tensor):
        watch.timing(torch.sum)(tensor.detach())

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


def _added(workload, monitor, steps):
    """The time in each way into trainprobe from the passes and the update, and all of the writer thread's."""
    watch, hidden, times = Stopwatch(), TorchAutograd.hook, []

    def hook(self, function):  # `_run` makes the model's own call, and then `_record_fused`
        is_ours = getattr(function, "__name__", "") != "_run"
        return watch.timing(hidden(self, function)) if is_ours else hidden(self, function)

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(TorchAutograd, "hook", hook))
        for owner, name in ((TorchHooks, "_before"), (TorchHooks, "_after_hook"), (AttentionWatch, "_record_fused")):
            stack.enter_context(patch.object(owner, name, watch.timing(getattr(owner, name))))
        with trainprobe.attach(workload.model, workload.optimizer, out=folder, monitors=monitor, strict=True) as probe:
            workload.step(), probe.flush()
            others = time.process_time() - time.thread_time()
            for _ in range(steps):
                watch.seconds = 0.0
                workload.step()
                times.append(watch.seconds)
            probe.flush()
            return statistics.median(times) + (time.process_time() - time.thread_time() - others) / steps


def activation(size, shape, steps):
    torch.set_num_threads(1)
    workload = TorchWorkload(size, shape=tuple(shape))
    floors = [_floor(workload) for _ in range(steps // 2)]
    added = _added(workload, "activation", steps)
    floor = statistics.median(floors + [_floor(workload) for _ in range(steps // 2)])
    bare = statistics.median(cpu_seconds(workload.step) for _ in range(3))
    with tempfile.TemporaryDirectory() as folder, msprobe(workload, Path(folder), ["module"]) as step:
        peer = statistics.median(cpu_seconds(step) for _ in range(3)) - bare
    times = {"step ms": bare * 1e3, "floor ms": floor * 1e3}
    return times | {"activation": added / floor, "msprobe": peer / floor, "share of msprobe's": added / peer}


def _calls_into_trainprobe(workload):
    """In a forward and backward pass. A count shows what no clock could."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_globals.get("__name__", "")))
    workload.model(torch.zeros(workload.shape, dtype=torch.long)).sum().backward()
    sys.setprofile(None)
    return sum(name.startswith("trainprobe") and not name.endswith("demo") for name in calls)


def others(size, shape, steps=6):
    torch.set_num_threads(1)
    workload = TorchWorkload(size, shape=tuple(shape))
    row = {"step ms": 1e3 * statistics.median(cpu_seconds(workload.step) for _ in range(3))}
    with tempfile.TemporaryDirectory() as folder:
        for monitor in ("local_grad", "histogram", "spectral", "attention"):
            row[f"{monitor} ms"] = 1e3 * _added(workload, monitor, steps)
        counts = []
        for earlier in (DEFAULT_MONITORS, list(MONITORS)):
            with trainprobe.attach(workload.model, workload.optimizer, out=folder, monitors=earlier) as probe:
                workload.step()
                probe.configure(monitors=None)
                counts.append(_calls_into_trainprobe(workload))
    return row | {"calls left when off": counts[1] - counts[0]}
