"""Jobs that end in different ways: `python ending_jobs.py NAME OUT`. Each fault is on a line that names it."""

import ctypes
import datetime
import os
import signal
import sys
import threading
import time

import torch
from torch import distributed, nn

import trainprobe

NAME, OUT, RANK = sys.argv[1], sys.argv[2], int(os.environ.get("RANK", 0))
IS_ODD, BAD_STEP = int(os.environ.get("WORLD_SIZE", 1)) - 1 == RANK, 8
step, kept = 0, []


def happens(*names):
    return NAME in names and IS_ODD and step == BAD_STEP


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        if happens("loader_hangs", "one_rank_hangs", "a_collective_times_out"):
            threading.Event().wait()  # loader_hangs one_rank_hangs a_collective_times_out
        if NAME == "worker_raises" and index == 8 * BAD_STEP:
            raise KeyError("row 7 of https://user:hunter2pw@data.example/set?sig=abcdef")  # worker_raises
        return torch.randint(10, (12 if happens("out_of_memory") else 6,)), 9 if happens("bad_label") else index % 3


class Head(nn.Linear):
    def forward(self, x):
        if happens("exception", "in_the_block", "hydra", "one_rank_raises"):
            x = x.view(7, -1)  # exception in_the_block hydra one_rank_raises
        if happens("out_of_memory"):
            torch.empty(1 << 50)  # out_of_memory
        if happens("segfault", "one_rank_segfaults"):
            ctypes.string_at(0)  # segfault one_rank_segfaults
        if happens("holds_the_gil"):
            ctypes.PyDLL(None).sleep(1000)  # holds_the_gil
        if happens("sigkill", "one_rank_is_killed"):
            time.sleep(1), os.kill(os.getpid(), signal.SIGKILL)
        if happens("sigterm", "ctrl_c"):
            number = signal.SIGTERM if NAME == "sigterm" else signal.SIGINT
            os.kill(os.getpid(), number), time.sleep(9)  # sigterm ctrl_c
        return super().forward(x.mean(1))


def save_checkpoint():
    time.sleep(2.5)


def train():
    global step
    for x, y in torch.utils.data.DataLoader(Samples(), 8, num_workers=NAME == "worker_raises"):
        if step == 12 or happens("one_rank_leaves"):
            return
        nn.functional.cross_entropy(model(x), y).backward()  # bad_label
        optimizer.step(), optimizer.zero_grad()
        kept.extend([torch.ones(1 << 21)] * (NAME == "out_of_memory"))
        if happens("exit_code"):
            sys.exit(3)  # exit_code
        if happens("long_checkpoint"):
            save_checkpoint()
        for _ in range(25 * happens("long_validation")):
            with torch.no_grad():
                model(x), time.sleep(0.1)
        step += 1


model = nn.Sequential(nn.Embedding(10, 4), Head(4, 3))
if "RANK" in os.environ:
    distributed.init_process_group("gloo")
    group = distributed.new_group(timeout=datetime.timedelta(seconds=4 if NAME == "a_collective_times_out" else 100))
    model = nn.parallel.DistributedDataParallel(model, process_group=group)
optimizer = torch.optim.Adam(model.parameters())
signal.signal(signal.SIGINT, signal.default_int_handler)
probe = trainprobe.attach(
    model,
    optimizer,
    out=OUT,
    stall_s=1 if "hang" in NAME or "gil" in NAME or "long" in NAME else 30,
    notify=os.environ.get("HOOK"),
)
if NAME == "in_the_block":
    with probe:
        train()
elif NAME in ("caught", "hydra"):
    try:
        with probe:
            train()
            raise ValueError
    except Exception:  # noqa: BLE001
        NAME == "hydra" and sys.exit(1)
else:
    train()
