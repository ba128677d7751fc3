"""The disk fails, or we do."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import threading
import warnings

import pandas as pd
import pytest
import torch
from torch_runs import mlp, train

import trainprobe
from trainprobe.core.plan import decoding
from trainprobe.core.runtime import records
from trainprobe.core.source import Signal
from trainprobe.exporters import files, parquet
from trainprobe.exporters.store import store, writer
from trainprobe.kernels.cpu.compiling import COMPILER


class Loop:
    def __init__(self, out, **settings):
        self.model = mlp()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.probe = trainprobe.attach(self.model, self.optimizer, out=out, **settings)
        self.losses = []

    def train(self, steps, flush=True):
        self.losses += train(self.model, self.optimizer, steps, self.probe)
        if flush:
            self.probe.flush()

    def finish(self):
        """Checks that training was as without the probe, and that each step is either stored or in a gap."""
        self.probe.stop()
        model = mlp()
        assert self.losses == train(model, torch.optim.Adam(model.parameters()), len(self.losses))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = trainprobe.load(self.probe.out)
            stored, gaps = run.steps().step.tolist(), run.gaps()
            assert run.stats("grad", "0.bias").step.tolist() == stored
            assert len(run.tensors()) == 4
        missing = [step for gap in gaps.itertuples() for step in range(gap.first_step, gap.last_step + 1)]
        assert sorted(stored + missing) == list(range(len(self.losses)))
        assert run.steps().loss.tolist() == [self.losses[step] for step in stored]
        return stored, gaps


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(trainprobe.RecordingWarning, match=match) as caught:
        yield
    assert len(caught) == 1


@contextlib.contextmanager
def no_room():
    """The kernel itself refuses to let a file grow past 100 bytes."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextlib.contextmanager
def read_only():
    """Root may write anywhere, so the error is made where files are written."""

    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files.RawFile, "write", refuse)
        patch.setattr(files.RawFile, "__init__", refuse)
        yield


@contextlib.contextmanager
def stalled():
    over, write = threading.Event(), files.RawFile.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files.RawFile, "write", lambda *args: (over.wait(60), write(*args))[1])
        try:
            yield
        finally:
            over.set()


@pytest.fixture
def small_queue(monkeypatch):
    monkeypatch.setattr(writer, "QUEUE_BYTES", 50_000)
    monkeypatch.setattr(records, "_MOST_ROWS", 1000)


@pytest.mark.parametrize("trouble", [no_room, read_only])
def test_a_short_trouble_loses_nothing(out, trouble):
    loop = Loop(out, format=["parquet", "csv"])
    loop.train(3)
    with one_warning("cannot write"), trouble():
        loop.train(3)
        loop.train(3)
    loop.train(3)
    assert loop.finish()[0] == list(range(12))
    assert pd.read_parquet(out / "steps").step.tolist() == list(range(12))


@pytest.mark.usefixtures("small_queue")
@pytest.mark.parametrize(
    ("trouble", "reason"), [(no_room, "File too large"), (read_only, "Read-only"), (stalled, "did not keep up")]
)
def test_a_long_trouble_leaves_a_gap_with_its_reason(out, trouble, reason):
    loop = Loop(out)
    loop.train(3)
    with one_warning(reason), trouble():
        loop.train(1, flush=trouble is not stalled)
        loop.train(60, flush=False)
    loop.probe.flush()
    loop.train(3)
    stored, gaps = loop.finish()
    assert (stored[-3:], len(gaps)) == ([64, 65, 66], 1)
    assert reason in gaps.reason[0]


def test_stop_gives_up_on_a_file_system_that_never_answers(out, monkeypatch):
    monkeypatch.setattr(writer, "PATIENCE_S", 0.3)
    loop = Loop(out)
    with stalled(), one_warning("has not answered.*3 steps are unwritten"):
        loop.train(3, flush=False)
        loop.probe.stop()
    for thread in threading.enumerate():
        if thread.name == "trainprobe-writer":
            thread.join()


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_removed_folder(out, taken_over, monkeypatch):
    monkeypatch.setattr(writer, "INTERVAL_S", 60)
    loop = Loop(out)
    loop.train(3)
    shutil.rmtree(out)
    if taken_over:
        os.symlink(out.parent, "link")  # by another path, so that it is a stranger to the first probe
        trainprobe.attach([torch.ones(1)], out=f"link/{out.name}").stop()
    with one_warning("removed"):
        loop.train(3)
    stored, gaps = loop.finish()
    assert (stored, "removed" in gaps.reason[0]) == ([3, 4, 5], True)


def test_a_bug_in_measuring_costs_only_its_steps(out, monkeypatch):
    loop = Loop(out)
    loop.train(2)
    for method, expected in (
        ("measure", one_warning("step 2 could not be recorded.*ZeroDiv")),
        ("compare", contextlib.nullcontext()),
    ):
        with expected, monkeypatch.context() as patch:
            patch.setattr(COMPILER.kernels, method, lambda *_, **__: 1 / 0)
            loop.train(2)
    loop.train(2)
    stored, gaps = loop.finish()
    assert (stored, gaps.reason.tolist()) == ([0, 1, 6, 7], ["ZeroDivisionError: division by zero"])


def test_a_bug_in_decoding_costs_only_its_steps(out, monkeypatch):
    loop = Loop(out)
    loop.train(2), loop.probe.flush()
    with one_warning("step 2 could not be recorded.*ZeroDiv"), monkeypatch.context() as patch:
        patch.setattr(decoding, "shorten", lambda *_: 1 / 0)
        loop.train(2), loop.probe.flush()
    loop.train(2)
    stored, gaps = loop.finish()
    assert (stored, gaps.reason.tolist()) == ([0, 1, 4, 5], ["ZeroDivisionError: division by zero"])


def test_a_bug_in_an_exporter_leaves_the_rows_in_the_journal(out, monkeypatch):
    monkeypatch.setattr(parquet.ParquetExporter, "write", lambda *_, **__: 1 / 0)
    loop = Loop(out)
    loop.train(3)
    with one_warning("ZeroDivisionError"):
        loop.probe.stop()
    assert loop.finish()[0] == [0, 1, 2]


def test_warnings_as_errors_do_not_reach_the_loop(out, monkeypatch, caplog):
    loop = Loop(out)
    monkeypatch.setattr(COMPILER.kernels, "measure", lambda *_, **__: 1 / 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loop.train(1)
    assert "could not be recorded" in caplog.text


def test_strict_raises(out, monkeypatch):
    loop = Loop(out, strict=True)
    with read_only(), pytest.raises(trainprobe.RecordingError, match="Read-only"):
        loop.train(1), loop.train(1)
    with contextlib.suppress(trainprobe.RecordingError):  # the writer may have failed once more meanwhile
        loop.train(1)
    loop.train(1)
    monkeypatch.setattr(COMPILER.kernels, "compare", lambda *_, **__: 1 / 0)
    with pytest.raises(trainprobe.RecordingError, match="ZeroDivisionError"):
        loop.train(1)


@pytest.mark.parametrize("place", ["file", "file/inside", "/proc/run"])
def test_an_out_that_cannot_be_written_fails_at_attach(tmp_path, place):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(trainprobe.SettingsError, match=r"'out'.*cannot be written"):
        Loop(place)
    assert (tmp_path / "file").read_text() == "kept"


def test_a_day_leaves_few_files_and_holds_few_open(out, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(store, "time", clock := Clock())
    loop, open_files = Loop(out), []
    while clock.now < 86_400:
        loop.train(1)
        open_files.append(len(os.listdir("/proc/self/fd")))
        clock.now += 1 + clock.now / 10 if clock.now < 6000 else 600
    assert loop.finish()[1].empty
    assert max(open_files) <= open_files[0] + 7
    assert 100 < sum(path.is_file() for path in out.rglob("*")) < 300
    assert pd.read_parquet(out / "steps").loss.tolist() == loop.losses


@pytest.mark.parametrize("step", [0, 2])
def test_ctrl_c_while_a_finished_step_is_measured_does_not_lose_it(out, monkeypatch, step):
    def interrupt(signal, *others, compare=COMPILER.kernels.compare):
        if signal is not Signal.UPDATE:
            return compare(signal, *others)
        patch.undo()
        raise KeyboardInterrupt

    loop, patch = Loop(out), pytest.MonkeyPatch()
    loop.train(step)
    patch.setattr(COMPILER.kernels, "compare", interrupt)
    with pytest.raises(KeyboardInterrupt):
        loop.train(1)
    loop.train(2)
    loop.probe.stop()
    run = trainprobe.load(out)
    assert (run.steps().step.tolist(), len(run.tensors())) == (list(range(step + 3)), 4)
