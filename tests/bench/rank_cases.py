"""What one rank pays, as the job grows."""

import statistics
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

import torch
from deep_cases import Stopwatch
from ranks import launch
from torch.distributed.fsdp import fully_shard
from workloads import SIZES, cpu_seconds

import trainprobe
from trainprobe.adapters.torch.demo import Transformer
from trainprobe.adapters.torch.hooks import StepHooks


def on_each_rank(out, steps=10):
    model = Transformer(**SIZES["wide"])
    for module in (*model.blocks, model):
        fully_shard(module)
    optimizer, watch, times, floors = torch.optim.AdamW(model.parameters(), 1e-4), Stopwatch(), [], []
    tokens = torch.randint(8192, (1, 4))
    with (
        patch.object(StepHooks, "_before", watch.timing(StepHooks._before)),
        patch.object(StepHooks, "_after", watch.timing(StepHooks._after)),
        trainprobe.attach(model, optimizer, out=out, strict=True),
    ):
        (writer,) = (thread for thread in threading.enumerate() if thread.name == "trainprobe-writer")
        for _ in range(steps):
            watch.seconds = 0.0
            optimizer.zero_grad()
            model(tokens).square().mean().backward()
            optimizer.step()
            times.append(watch.seconds)
            held = [
                t.to_local().detach()
                for p, s in optimizer.state.items()
                for t in (p, p.grad, s["exp_avg"], s["exp_avg_sq"], p)
            ]
            floors.append(cpu_seconds(lambda held=held: list(map(torch.sum, held))))
        writing = time.clock_gettime(time.pthread_getcpuclockid(writer.ident)) / steps
    return sum(t.numel() for t in held) / 5, statistics.median(times) + writing, statistics.median(floors)


def fsdp(size):
    with tempfile.TemporaryDirectory() as folder:
        elements, added, floor = map(
            statistics.mean, zip(*launch(Path(folder), size, __name__, "on_each_rank")["on_each_rank"], strict=True)
        )
    return {"shard, M elements": elements / 1e6, "added ms": added * 1e3, "times the shard's floor": added / floor}
