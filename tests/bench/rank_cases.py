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
from trainprobe.adapters.torch.step.hooks import TorchHooks

WARM_UP, STEPS = 4, 16


def fsdp2(out):
    model = Transformer(**SIZES["wide"])
    for module in (*model.blocks, model):
        fully_shard(module)
    return _measure(model, out)


def ddp(out):
    return _measure(torch.nn.parallel.DistributedDataParallel(Transformer(**SIZES["wide"])), out)


def _measure(model, out):
    optimizer, watch, times, floors, written = torch.optim.AdamW(model.parameters(), 1e-4), Stopwatch(), [], [], []
    tokens = torch.randint(8192, (1, 4))
    with (
        patch.object(TorchHooks, "_before", watch.timing(TorchHooks._before)),
        patch.object(TorchHooks, "_after_hook", watch.timing(TorchHooks._after_hook)),
        trainprobe.attach(model, optimizer, out=out, strict=True),
    ):
        (writer,) = (thread for thread in threading.enumerate() if thread.name == "trainprobe-writer")
        for _ in range(WARM_UP + STEPS):
            watch.seconds = 0.0
            optimizer.zero_grad()
            model(tokens).square().mean().backward()
            optimizer.step()
            times.append(watch.seconds)
            held = [
                getattr(t, "_local_tensor", t).detach()
                for p, s in optimizer.state.items()
                for t in (p, p.grad, s["exp_avg"], s["exp_avg_sq"], p)
            ]
            floors.append(cpu_seconds(lambda held=held: list(map(torch.sum, held))))
            written.append(time.clock_gettime(time.pthread_getcpuclockid(writer.ident)))
    added = statistics.median(times[WARM_UP:]) + (written[-1] - written[WARM_UP - 1]) / STEPS
    return sum(t.numel() for t in held) / 5, added, statistics.median(floors)


def of_a_job(engine, size):
    with tempfile.TemporaryDirectory() as folder:
        ranks = launch(Path(folder), size, __name__, engine)[engine]
    elements, added, floor = map(statistics.mean, zip(*ranks, strict=True))
    return {"shard, M elements": elements / 1e6, "added ms": added * 1e3, "times the shard's floor": added / floor}
