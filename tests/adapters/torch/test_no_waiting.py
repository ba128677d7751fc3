"""Whole steps through the device path, on CPU tensors or on TRAINPROBE_TEST_DEVICE."""

import contextlib
import copy
import os
import sys
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from language import batch
from torch import nn
from torch_runs import mlp

import trainprobe
from trainprobe.adapters.common import devices
from trainprobe.kernels.device.arrays import Copy

DEVICE = os.environ.get("TRAINPROBE_TEST_DEVICE", "cpu")
MONITORS = ["param", "grad", "optimizer", "data", "loss", "activation", "local_grad", "attention"]
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "__array__", "nonzero"}
on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="it needs TRAINPROBE_TEST_DEVICE=cuda")


class Marked(torch.Tensor):
    pass


def run(out, steps=5, around=contextlib.nullcontext, **settings):
    """A fused step with a scaler that skips the first, accumulation, clipping, and a learning rate in a tensor."""
    model = nn.Sequential(mlp(), nn.ReLU(), nn.Linear(3, 96), nn.TransformerEncoderLayer(96, 2, 48)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device=DEVICE), fused=True)
    scaler, batches = torch.amp.GradScaler(DEVICE, 2.0**127, backoff_factor=2.0**-120), torch.randn(2, 8, 6).to(DEVICE)
    labels = torch.arange(8, device=DEVICE)
    with trainprobe.attach(model, optimizer, out=out, monitors=MONITORS, strict=True, **settings) as probe:
        for step in range(steps):
            with around() if step else contextlib.nullcontext():  # the first step checks the back end and counts
                for given in batches:
                    scaler.scale(
                        loss := nn.functional.cross_entropy(model(given), labels, reduction="sum") * 9
                    ).backward()
                probe.log(early=loss)
                if step % 2:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad(set_to_none=step > 1)
                probe.log(loss=loss, again=loss, of_a_subclass=loss.as_subclass(Marked))
                loss.detach().zero_()
    return trainprobe.load(out)


@contextlib.contextmanager
def lagging(monkeypatch, reads, copies):
    """No copy from the device arrives. Our reads of a tensor are listed, and our copies counted."""

    def count(frame, event, function):
        ours = frame.f_globals.get("__name__", "").startswith("trainprobe")
        if event == "c_call" and ours and function.__name__ in READS and isinstance(function.__self__, torch.Tensor):
            reads.append((frame.f_code.co_name, function.__name__))
        elif event == "call" and ours and frame.f_code.co_name == "download":
            copies[-1] += 1

    copies.append(0)
    with monkeypatch.context() as patch:
        patch.setattr(Copy, "done", lambda self: False)
        sys.setprofile(count)
        try:
            yield
        finally:
            sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("way", ["portable", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_device_that_lags_gives_the_hosts_tables_with_no_read(tmp_path, monkeypatch, way):
    monkeypatch.setenv("TRAINPROBE_BACKEND", "host")
    steps = 5 if way == "portable" else 2
    expected, reads, copies = run(tmp_path / "host", steps), [], []

    def uncounted(launch):
        """Triton's interpreter stands for the device, and is three times as slow when it is watched."""

        def call(*arguments, **options):
            watcher = sys.getprofile()
            sys.setprofile(None)
            try:
                return launch(*arguments, **options)
            finally:
                sys.setprofile(watcher)

        return call

    monkeypatch.setenv("TRAINPROBE_BACKEND", way)
    if way == "triton":
        from triton.runtime.interpreter import GridExecutor

        monkeypatch.setattr(GridExecutor, "__call__", uncounted(GridExecutor.__call__))
    got = run(tmp_path / way, steps, partial(lagging, monkeypatch, reads, copies))
    assert (reads, set(copies)) == ([], {3})  # one for the step, and one for each call of log
    assert got.steps().skipped.tolist() == [True] + [False] * (steps - 1)
    timed = ["time", "duration_s", "compute_s", "host_memory_bytes", "device_memory_bytes"]
    for table in ("stats", "signals", "steps", "tensors", "attention", "units", "batches", "losses", "findings"):
        frames = [getattr(one, table)().drop(columns=timed, errors="ignore") for one in (got, expected)]
        if table == "stats":
            assert frames[0].checksum.tolist() == frames[1].checksum.tolist()
            frames = [frame.assign(mean=frame["mean"] / frames[1]["norm"]) for frame in frames]
        pd.testing.assert_frame_equal(*frames, rtol=1e-5, atol=1e-6)


class Bigram(nn.Sequential):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


def run_language(out, around=contextlib.nullcontext):
    """The labels show only in the logits' gradient, the loss has two terms, and there is an EMA."""
    torch.manual_seed(0)
    model = Bigram(nn.Embedding(32, 16), nn.Linear(16, 32)).to(DEVICE)
    ema_model, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), fused=True)
    batches = [{key: value.to(DEVICE) for key, value in batch().items()} for _ in range(5)]
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for step, given in enumerate(batches):
            with around() if step else contextlib.nullcontext():
                logits = model(given["input_ids"], given["attention_mask"])
                scores = logits[:, :-1].log_softmax(-1).gather(-1, given["input_ids"][:, 1:, None])[..., 0]
                likelihood, z_loss = (scores * (given["labels"][:, 1:] >= 0)).mean(), logits[:, 5].square().mean()
                (1e-3 * z_loss - likelihood).backward(), optimizer.step(), optimizer.zero_grad()
                torch._foreach_lerp_(
                    [own.data for own in ema_model.parameters()], [w.data for w in model.parameters()], 0.1
                )
    return trainprobe.load(out)


def test_tokens_terms_and_copies_need_no_read(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINPROBE_BACKEND", "host")
    expected, reads, copies = run_language(tmp_path / "host"), [], []
    monkeypatch.setenv("TRAINPROBE_BACKEND", "portable")
    got = run_language(tmp_path / "portable", partial(lagging, monkeypatch, reads, copies))
    assert (reads, set(copies)) == ([], {1})
    for table, rows in (("tokens", 5), ("terms", 10), ("copies", 4)):
        assert len(getattr(got, table)()) == rows
        pd.testing.assert_frame_equal(getattr(got, table)(), getattr(expected, table)(), rtol=1e-5, atol=1e-6)


def test_a_finding_comes_once_the_device_has_caught_up(out, monkeypatch):
    monkeypatch.setenv("TRAINPROBE_BACKEND", "portable")
    model, found, caught_up = mlp().to(DEVICE), [], [False]
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    monkeypatch.setattr(Copy, "done", lambda self: caught_up[0])
    model[0].weight.data[0] = torch.nan
    with trainprobe.attach(model, optimizer, out=out, on_finding=found.append):
        optimizer.step()
        assert not found
        caught_up[0] = True
        optimizer.step()
        assert [(finding.rule, finding.step) for finding in found] == [("nonfinite", 0)]


def test_a_capture_is_left_alone_and_spoils_nothing(out, monkeypatch):
    monkeypatch.setenv("TRAINPROBE_BACKEND", "portable")
    monkeypatch.setattr(devices, "_choices", {})
    model, x = mlp().to(DEVICE), torch.randn(8, 6).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with trainprobe.attach(model, optimizer, out=out, monitors=MONITORS) as probe:
        with monkeypatch.context() as patch, pytest.warns(trainprobe.RecordingWarning, match="captur"):  # noqa: PT031
            device = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
            patch.setattr(torch, "npu", device, raising=False)
            model(x).sum().backward()
            patch.undo()
            assert not any(choice._chosen for choice in devices._choices.values())
            model(x).sum().backward(), optimizer.step(), probe.flush()
        assert probe._session.sources()[0].reader.devices.backend(x).name == "portable"


@on_cuda
def test_cuda_itself_sees_no_wait(out):
    @contextlib.contextmanager
    def forbidding():
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")

    assert len(run(out / "mixed", around=forbidding).steps()) == 5
    assert len(run_language(out / "language", forbidding).tokens()) == 5


@on_cuda
def test_a_captured_step_is_recorded_when_it_is_replayed(out):
    model, x, graph, side = mlp().cuda(), torch.randn(8, 6).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)

    def step():
        optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()

    with trainprobe.attach(model, optimizer, out=out) as probe:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.synchronize()
        with pytest.warns(trainprobe.RecordingWarning, match="replayed"), torch.cuda.graph(graph):
            step()
        with probe.step():
            graph.replay()
    assert trainprobe.load(out).steps().optimizer_steps.tolist() == [1, 2]
