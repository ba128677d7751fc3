"""The served report's refresh on a live run, and the table of many runs."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from generated import generate

import trainprobe
from trainprobe.analysis.report import page
from trainprobe.analysis.report.live import LiveReport
from trainprobe.exporters.store import store


def refresh(steps, steps_a_frame):
    """Return the CPU time of all that the page asks for after 30 more steps, while all rows are in one journal."""
    store.FIRST_PART_S = store.LONGEST_PART_S
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(30)))
    optimizer = torch.optim.AdamW(model.parameters())

    def train(count):
        for step in range(count):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            if (step + 1) % steps_a_frame == 0:
                probe.flush()

    def seconds():
        began = time.thread_time()
        for answer in (
            report.outline(),
            report.curves(0, None),
            report.grid(0, None),
            report.tensor(0, "0.weight", None),
        ):
            page.as_json(answer)
        return time.thread_time() - began

    with tempfile.TemporaryDirectory() as out, trainprobe.attach(model, optimizer, out=out, rules=False) as probe:
        train(steps)
        began = time.perf_counter()
        report = LiveReport([trainprobe.load(out)])
        seconds()
        row, later = {"first page s": time.perf_counter() - began}, []
        for _ in range(10):
            train(30)
            later.append(seconds())
        probe.stop()
        return row | {
            "refresh s": statistics.median(later),
            "slowest refresh s": max(later),
            "once sealed s": seconds(),
        }


def table_of_runs(count):
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder, "run0"), 2000, 20, spike=(1500, 7))
        for index in range(1, count):
            shutil.copytree(Path(folder, "run0"), Path(folder, f"run{index}"))
        load_runs, began = trainprobe.load_runs, time.perf_counter()
        assert len(load_runs(folder).table()) == count
        return {"table s": time.perf_counter() - began}
