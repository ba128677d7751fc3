"""What does not depend on the tensors' bytes: the Python of each step, the first start, and `diagnose` step by step."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from monitors import MONITORS, nothing
from torch import nn
from workloads import cpu_seconds

import trainprobe


class Mlp:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.parameters = list(self.model.parameters())
        inputs = torch.randn(4096, 32, 64)
        self._batches, self._steps = (
            list(zip(inputs, (inputs[..., :10] + torch.randn(4096, 32, 10)).argmax(-1), strict=True)),
            0,
        )

    def step(self):
        inputs, labels = self._batches[self._steps % len(self._batches)]
        self._steps += 1
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(inputs), labels).backward()
        self.optimizer.step()


class TinyTensors:
    """The update alone."""

    def __init__(self, count=20_000):
        self.model = nn.ParameterDict({f"p{index}": torch.randn(4, 4) for index in range(count)})
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, fused=True)
        for parameter in self.parameters:
            parameter.grad = torch.randn(4, 4)
        self.step = self.optimizer.step


class Chain(Mlp):
    """Of 100 small modules."""

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(*(layer for _ in range(50) for layer in (nn.Linear(64, 64), nn.Tanh())))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)


def _recorded(**settings):
    def monitor(workload, folder):
        return trainprobe.attach(workload.model, workload.optimizer, out=folder, strict=True, **settings)

    return monitor


def _seconds(monitor, workload, warm_up, steps):
    """Of a step, on all threads. The stop is counted, since it finishes the files."""
    with tempfile.TemporaryDirectory() as folder, monitor(workload, Path(folder)) as running:
        is_ours = isinstance(running, trainprobe.Probe)
        step = workload.step if is_ours else running
        [step() for _ in range(warm_up)], is_ours and running.flush()
        return cpu_seconds(lambda: ([step() for _ in range(steps)], is_ours and running.stop())) / steps


def _added(workload, monitors, warm_up, steps, rounds):
    """The bare step, and the median of what each adds to the bare run just before its own."""
    torch.set_num_threads(1)
    turns = [[_seconds(one, workload, warm_up, steps) for one in (nothing, *monitors)] for _ in range(rounds)]
    return statistics.median(turn[0] for turn in turns), [
        statistics.median(turn[index + 1] - turn[0] for turn in turns) for index in range(len(monitors))
    ]


def small_model():
    bare, (added,) = _added(Mlp(), [_recorded()], 100, 1000, 7)
    peers = {name: _added(Mlp(), [MONITORS[name]], 2, 50, 1)[1][0] / bare for name in ("msprobe", "wandb")}
    return {"step µs": bare * 1e6, "added µs": added * 1e6, "added, in steps": added / bare} | peers


def tiny_tensors():
    workload = TinyTensors()
    return {"µs a tensor": _added(workload, [_recorded()], 3, 10, 5)[1][0] * 1e6 / len(workload.parameters)}


def module_calls():
    without, with_it = _added(
        Chain(), [_recorded(monitors=["loss", *more]) for more in ([], ["activation"])], 5, 40, 7
    )[1]
    return {"µs a module call": (with_it - without) * 1e6 / 101}


_FIRST = """
import time, host_cases
workload, start = host_cases.Mlp(), time.perf_counter()
with host_cases._recorded()(workload, "run"):
    workload.step()
    print(time.perf_counter() - start)
    from trainprobe.kernels.cpu.compiling import COMPILER
    while COMPILER.is_pending:
        workload.step()
    print(time.perf_counter() - start)
assert len(host_cases.trainprobe.load("run").steps(attempt={})) == workload._steps
"""


def first_attach():
    """From the call of `attach` to the end of the first step."""
    environment = os.environ | {"NUMBA_CACHE_DIR": os.path.abspath("cache"), "PYTHONPATH": os.pathsep.join(sys.path)}
    (cold, compiled), (warm, _) = (
        map(float, subprocess.check_output([sys.executable, "-c", _FIRST.format(attempt)], env=environment).split())
        for attempt in (0, 1)
    )
    return {"first start s": cold, "until compiled s": compiled, "later start s": warm}


def until_compiled():
    """What a step of the Llama gains while NumPy stands in for the compiled kernels."""
    from llama import TinyLlama

    from trainprobe.kernels.cpu.compiling import COMPILER, numpy_kernels

    COMPILER.kernels = numpy_kernels
    bare, (added,) = _added(TinyLlama(), [_recorded()], 3, 10, 3)
    return {"step, in bare steps": 1 + added / bare}


def long_diagnosis(steps=20_000):
    workload = Mlp()
    with _recorded()(workload, "run"):
        for _ in range(steps):
            workload.step()
    seconds = statistics.median(cpu_seconds(trainprobe.load("run").findings) for _ in range(3))
    return {"diagnose µs a step": seconds * 1e6 / steps}
