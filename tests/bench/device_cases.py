"""`make bench DEVICE=cuda`: what a step of GPT-2 small gains on a device. Times are wall times."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from monitors import msprobe

import trainprobe
from trainprobe.adapters.torch.demo import Transformer
from trainprobe.core.lazy import now


class Gpt2Small:
    def __init__(self, device, batch, blocks):
        self.model = Transformer(50_304, width=768, blocks=blocks, heads=12, context=1024).to(device)
        self.model.head.weight = self.model.tokens.weight
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.device, self.tokens = device, torch.randint(50_304, batch, device=device)
        self.step()

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16):
            logits = self.model(self.tokens)
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.tokens.flatten()).backward()
        self.optimizer.step()

    def seconds(self, work, times):
        wait = torch.get_device_module(self.device).synchronize
        wait()
        start = time.perf_counter()
        for _ in range(times):
            work()
        wait()
        return (time.perf_counter() - start) / times


def on_a_device(name):
    """On the CPU it runs a cut-down model, which only shows that the benchmark works."""
    device = torch.device(name)
    batch, blocks, times = ((1, 8), 1, 1) if device.type == "cpu" else ((16, 1024), 12, 20)
    work = Gpt2Small(device, batch, blocks)
    lists = [
        [t.detach() for t in some]
        for some in zip(
            *((p, p.grad, s["exp_avg"], s["exp_avg_sq"], p) for p, s in work.optimizer.state.items()), strict=True
        )
    ]
    flat = torch.cat([tensor.flatten() for some in lists for tensor in some])
    flat.sum()
    floor, bare, recorded = work.seconds(flat.sum, times), [], []
    del flat
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            bare.append(work.seconds(work.step, times))
            with trainprobe.attach(work.model, work.optimizer, out=Path(folder, "run"), strict=True) as probe:
                work.step(), probe.flush()
                recorded.append(work.seconds(work.step, times))
                source = probe._session.recorders[0].source
                tables = [source.table(some, 1.0)[0] for some in lists]
                reading = work.seconds(lambda: [source.meter.stats(table) for table in tables], times)  # noqa: B023
                now(source.meter.stats(tables[0]))
        step = statistics.median(bare)
        with msprobe(work, Path(folder)) as monitored:
            monitored()
            peer = work.seconds(monitored, min(times, 3)) - step
    return {
        "step ms": step * 1e3,
        "floor ms": floor * 1e3,
        "statistics, times the floor": reading / floor,
        "% of a step": 100 * (statistics.median(recorded) / step - 1),
        "msprobe, % of a step": 100 * peer / step,
    }
