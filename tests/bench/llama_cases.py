"""The host's work in a step of a Llama of 291 tiny tensors, which is what a GPU would wait for."""

import contextlib
import os
import statistics
import tempfile
import time

import torch
from llama import TinyLlama, calls_in, launches_as_one_call

import trainprobe


def calls(way):
    os.environ["TRAINPROBE_BACKEND"] = way
    work = TinyLlama(32 if way == "host" else 1)  # the count is the same, and Triton's interpreter is slow
    work.step()
    bare = calls_in(work.step, 2)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(launches_as_one_call() if "triton" in way else contextlib.nullcontext())
        stack.enter_context(trainprobe.attach(work.model, work.optimizer, out=folder, strict=True))
        for _ in range(10):  # the first steps watch every module, time themselves, and compare labels with the input
            work.step()
        return {"calls": calls_in(work.step, 4) - bare}


def _own_seconds(work):
    start = time.thread_time()
    work()
    return time.thread_time() - start


def added_time(pairs=400):
    """Two such models take turns, one with the probe. The other threads' time and `stop` are added whole."""
    torch.set_num_threads(1)
    recorded, bare, gains, norms = TinyLlama(), TinyLlama(), [], []
    with tempfile.TemporaryDirectory() as folder:
        probe = trainprobe.attach(recorded.model, recorded.optimizer, out=folder, strict=True)
        for _ in range(10):
            recorded.step(), bare.step()
        probe.flush()
        others = time.process_time() - time.thread_time()
        for _ in range(pairs):
            gains.append(_own_seconds(recorded.step) - _own_seconds(bare.step))
            lists = bare.lists()
            norms.append(_own_seconds(lambda lists=lists: [torch._foreach_norm(tensors) for tensors in lists]))
        stopping = _own_seconds(probe.stop)
        others = (time.process_time() - time.thread_time() - others + stopping) / pairs
    own, norm = statistics.median(gains), statistics.median(norms)
    times = {"training thread ms": own * 1e3, "other threads ms": others * 1e3, "_foreach_norm ms": norm * 1e3}
    return times | {"added, over _foreach_norm": (own + others) / norm}
