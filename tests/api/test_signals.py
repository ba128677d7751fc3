"""The program's own signal handlers, at each point of a step at which Python may run them."""

import contextlib
import gc
import random
import signal
import sys
import threading
import traceback
import warnings

import pytest
import torch
from torch_runs import loss_of, mlp

import trainprobe

TRIED = 15  # points at which the probe is stopped


class Preempted(Exception):
    pass


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def is_inside_the_update(frame):
    """Adam adds to its counters through the patch that sees a loss's terms. Half an update has no right number."""
    return any(outer.f_code.co_name == "_single_tensor_adam" for outer, _ in traceback.walk_stack(frame))


class Job:
    def __init__(self, out, kind=torch.optim.Adam, **settings):
        self.model, self.updates = mlp(), 0
        self.optimizer = kind(self.model.parameters(), 0.01)
        self.optimizer.register_step_post_hook(self._count)
        self.probe = trainprobe.attach(self.model, self.optimizer, out=out, **settings)

    def _count(self, *_):
        self.updates += 1

    def step(self, signal_at=None):
        """Return the number of points passed in the probe's code, or in what that calls directly."""
        passed = 0

        def count(frame, event, _):
            nonlocal passed
            own = frame.f_back if event == "call" else frame if event == "c_return" else None
            if own is not None and own.f_globals["__name__"].startswith("trainprobe."):
                passed += 1
                if passed == signal_at and is_inside_the_update(own):
                    passed -= 1
                elif passed == signal_at:
                    sys.setprofile(None)
                    signal.raise_signal(signal.SIGUSR1)

        sys.setprofile(count)
        try:
            self.optimizer.zero_grad()
            loss = loss_of(self.model)
            loss.backward()
            self.optimizer.step()
            self.probe.log(seen=1.0)
        finally:
            sys.setprofile(None)
        return passed

    def assert_whole(self):
        self.probe.stop()
        run = trainprobe.load(self.probe.out)
        gaps = run.gaps()[run.gaps().name.isna()]
        missing = {step for gap in gaps.itertuples() for step in range(gap.first_step, gap.last_step + 1)}
        stored = run.steps().step.tolist()
        assert len(stored) == len(set(stored))
        assert {*stored, *missing} >= set(range(self.updates))
        assert max(stored) < self.updates
        assert not run.stats("param_post").duplicated(["step", "name"]).any()
        return run


@pytest.mark.filterwarnings("ignore::trainprobe.RecordingWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("error", [Preempted, TimeoutError, RuntimeError])
@pytest.mark.parametrize("settings", [{}, {"on_finding": print}], ids=["default", "decoding in the loop"])
def test_a_handlers_exception_reaches_the_loop_and_recording_goes_on(out, error, settings):
    raised = []

    def handler(*_):
        raised.append(error())
        raise raised[-1]

    with handling(handler):
        job = Job(out, **settings)
        points, caught = [job.step() for _ in range(6)][-1], []
        chosen = range(1, points) if error is Preempted and not settings else range(1, points, points // 100)
        for point in chosen:
            try:
                job.step(point)
                job.step()
            except error as reached:
                caught.append(reached)
        for _ in range(3):
            job.step()
        run = job.assert_whole()
    assert len(raised) > len(chosen) / 2
    assert [traceback.format_exception(lost) for lost in raised if lost not in caught] == []
    assert caught == raised
    assert torch.is_grad_enabled()
    last = run.steps().iloc[-1]
    assert (last.step, last.seen, last.backward_passes) == (job.updates - 1, 1, 1)
    assert len(run.stats("param_post", steps=int(last.step))) == 4
    assert len(run.batches(steps=int(last.step))) == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_that_a_collection_of_garbage_loses_in_the_probes_code_is_raised_again(out):
    def handler(*_):
        raise Preempted

    def collecting(*_):
        is_in_loop = threading.current_thread() is threading.main_thread()
        if is_in_loop and sys._getframe(1).f_globals["__name__"].startswith("trainprobe."):
            gc.callbacks.remove(collecting)
            signal.raise_signal(signal.SIGUSR1)

    threshold = gc.get_threshold()
    with handling(handler):
        job = Job(out)
        job.step()
        gc.callbacks.append(collecting)
        gc.set_threshold(1, 10**6, 10**6)
        try:
            with pytest.raises(Preempted):
                job.step()
        finally:
            gc.set_threshold(*threshold)
            job.probe.stop()


@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize("settings", [{}, {"on_finding": print}], ids=["default", "decoding in the loop"])
@pytest.mark.slow
def test_stop_in_a_handler_leaves_each_step_as_a_row_or_a_gap(tmp_path, exits, settings):
    def handler(*_):
        updates.append(job.updates)
        job.probe.stop()
        if exits:
            sys.exit()

    points = None
    with handling(handler), warnings.catch_warnings():
        warnings.simplefilter("ignore", trainprobe.RecordingWarning)
        for trial in range(TRIED):
            job, updates = Job(tmp_path / str(trial), **settings), []
            passed = [job.step() for _ in range(5)][-1]
            points = points or random.Random(exits).sample(range(1, passed), min(TRIED, passed - 1))
            with contextlib.suppress(SystemExit):
                job.step(points[trial % len(points)])
            job.updates = (updates or [job.updates])[0]
            job.assert_whole()


def test_handlers_look_as_the_program_set_them(out):
    def handler(*_):
        raise Preempted

    with handling(handler):
        job = Job(out)
        assert signal.getsignal(signal.SIGUSR1) is handler
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.signal(signal.SIGUSR1, handler) is handler
        job.probe.stop()
        assert signal.getsignal(signal.SIGUSR1) is handler
