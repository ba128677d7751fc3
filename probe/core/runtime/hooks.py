"""The base class of the hooks by which an adapter reports one optimizer's steps to the session."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from trainprobe.core.lazy import Lazy
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.source import Source


class UpdateGate(Protocol):
    """A check that runs just before each update of one optimizer, and may have the update skipped."""

    has_looked: bool  # whether `before_update` has run in the step under way
    # whether the update of the step under way was skipped at its request
    has_left_out: bool

    @property
    def is_needed(self) -> bool:
        """Whether the gate has work to do in the step under way, or else in the next."""

    @property
    def stops(self) -> bool:
        """Whether the step under way will end by raising an exception into the training loop."""

    def before_update(self, scale: Lazy[float | None], unclipped: Lazy[float | None]) -> bool:
        """Return whether to skip the update, given the loss scale and the gradient norm before clipping."""

    def step_abandoned(self) -> None:
        """Forget the step under way, which ended without an update."""

    def step_ended(self) -> Exception | None:
        """Finish the step, and return the exception to raise into the training loop, if any."""


class StepHooks(ABC):
    """The hooks that detect one optimizer's steps and report them to its recorder.

    Wrappers, loss scalers and `probe.step()` put one step inside another. Each level calls `enter` and `leave`, and the
    outermost pair is the step.
    """

    recorder: Recorder
    gate: UpdateGate | None = None

    def __init__(self, source: Source) -> None:
        self.source = source
        self.depth = 0
        self.updated = False  # whether the step under way has reached an update, or the skipping of one
        self.skipped = False

    @abstractmethod
    def install(self, recorder: Recorder, on_dropped: Callable[[], None]) -> None:
        """Install hooks that tell `recorder` of each step, and call `on_dropped` once the optimizer is
        garbage-collected.

        Put the callbacks that remove the hooks on `recorder.undo`.
        """

    @abstractmethod
    def open_by_hand(self) -> None:
        """Handle the start of a `with probe.step():` block."""

    @abstractmethod
    def close_by_hand(self, counts: bool) -> None:
        """Handle the end of a `with probe.step():` block. `counts` says whether it was a step of this optimizer."""

    @abstractmethod
    def describe(self, record: StepRecord) -> Mapping[str, Any]:
        """Add the columns that the adapter knows to a finished step's record, and return any values to log."""

    @abstractmethod
    def reset(self) -> None:
        """Forget what was noted for the step that has ended."""

    @abstractmethod
    def mark(self) -> None:
        """Note the point from which `busy` looks for new work. Called when any optimizer of this thread ends a step."""

    @abstractmethod
    def busy(self) -> bool | None:
        """Return whether a pass for the next step has begun since `mark`, or None if that cannot be told."""

    def validation_pass_test(self) -> Callable[[], bool] | None:
        """Return a test of whether the forward pass just seen was a validation's, and not part of the coming step.

        This is called when `busy` is true, and the test is run at the step's end. Return None if more than a forward
        pass shows that the step has begun.
        """
        return None

    def close_failed_step(self) -> None:
        """Close a step that an exception has left open."""
        return

    def why_unseen(self) -> str | None:
        """Return advice on why no step was recorded, if there is a sign that steps were made. Called as the probe
        stops.
        """
        return None

    @property
    def gate_obstacle(self) -> str | None:
        """The reason why no check can run just before this optimizer's updates, or None if one can."""
        return None

    def set_gate(self, gate: UpdateGate) -> None:
        self.gate = gate

    def leaves_out(self, scale: Lazy[float | None], unclipped: Lazy[float | None]) -> bool:
        """Ask the gate whether to skip the coming update. If so, mark the step as skipped and return True.

        Call this with the gradients in place, passing the loss scale and the gradient norm before clipping.
        """
        with self.recorder:
            if (
                self.gate is not None
                and self.gate.is_needed
                and self.recorder.active
                and self.gate.before_update(scale, unclipped)
            ):
                self.updated = self.skipped = True
                self.recorder.note_left_out()
                return True
        return False

    def enter(self, gradients_come_late: bool = False) -> None:
        """Enter one level of nested step calls. The outermost level begins the step in the recorder."""
        if not self.depth:
            self.updated = self.skipped = False
            self.recorder.begin(gradients_come_late)
        self.depth += 1

    def leave(self) -> None:
        """Leave one level of nested step calls. The outermost ends the step, or abandons it if it reached no update."""
        self.depth -= 1
        if not self.depth and self.updated:
            try:
                self.recorder.end(self.skipped, self.describe)
            finally:
                self.reset()
                error = None if self.gate is None else self.gate.step_ended()
            if error is not None:
                self.recorder.raise_into_loop(error)
        elif not self.depth:
            self.recorder.abandon()
            if self.gate is not None:
                self.gate.step_abandoned()


def in_this_thread(followed: Sequence[StepHooks]) -> list[StepHooks]:
    """Return the hooks of the optimizers that the current thread steps.

    Optimizers that have yet to step are included, unless both this thread and another already step one.
    """
    if len(followed) == 1 and followed[0].recorder.thread in (None, threading.get_ident()):
        return [*followed]
    thread, threads = threading.get_ident(), {hooks.recorder.thread for hooks in followed}
    wanted = {thread} if thread in threads and threads - {thread, None} else {thread, None}
    return [hooks for hooks in followed if hooks.recorder.thread in wanted]
