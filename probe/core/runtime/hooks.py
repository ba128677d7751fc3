"""How an adapter lets the session see one optimizer's steps."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from trainprobe.core.lazy import Lazy
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.recorder import Recorder
from trainprobe.core.source import Source


class UpdateGate(Protocol):
    """Is asked just before each update of one optimizer, and may have it left out."""

    has_looked: bool  # in the step under way, as is the next
    has_left_out: bool

    @property
    def is_needed(self) -> bool:
        """Whether it has work in the step under way or to come."""

    @property
    def stops(self) -> bool:
        """Whether the step under way will end in an exception."""

    def before_update(self, scale: Lazy[float | None], unclipped: Lazy[float | None]) -> bool: ...
    def step_abandoned(self) -> None: ...

    def step_ended(self) -> Exception | None:
        """Return what to raise into the training loop."""


class StepHooks(ABC):
    """Wrappers, scalers and `probe.step()` put one step inside another.

    Each level calls `enter` and `leave`, and the outermost pair is the step.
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
        """Tell `recorder` of each step, and call `on_dropped` once the program has dropped the optimizer.

        What reverses this goes on `recorder.undo`.
        """

    @abstractmethod
    def open_by_hand(self) -> None:
        """A `with probe.step():` block starts."""

    @abstractmethod
    def close_by_hand(self, counts: bool) -> None:
        """The block ends. It is a step of this optimizer if it `counts`."""

    @abstractmethod
    def describe(self, record: StepRecord) -> Mapping[str, Any]:
        """Fill in what the adapter knows of a step that is over. Returns values to log."""

    @abstractmethod
    def reset(self) -> None:
        """Forget what was noted for the step that has ended."""

    @abstractmethod
    def mark(self) -> None:
        """A step has ended, of this optimizer or another in the same thread."""

    @abstractmethod
    def busy(self) -> bool | None:
        """Whether work on a next step has begun since `mark`, or None if that cannot be told."""

    def doubt_of_forward_pass(self) -> Callable[[], bool] | None:
        """Asked if it is `busy`. If only a forward pass shows that, return what says at the step's end that it was
        none of the step's, as in a validation.
        """
        return None

    def close_failed_step(self) -> None:
        """Close a step that an exception has left open."""
        return

    def why_unseen(self) -> str | None:
        """Asked when the probe stops with no step recorded: advice, if there is a sign that steps were made."""
        return None

    @property
    def no_gate(self) -> str | None:
        """Why nothing can be done just before its updates, if that is so."""
        return None

    def set_gate(self, gate: UpdateGate) -> None:
        self.gate = gate

    def leaves_out(self, scale: Lazy[float | None], unclipped: Lazy[float | None]) -> bool:
        """Called with the gradients in place, the loss scale, and the norm before any clipping."""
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
        if not self.depth:
            self.updated = self.skipped = False
            self.recorder.begin(gradients_come_late)
        self.depth += 1

    def leave(self) -> None:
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
    """Those whose steps this thread makes. One that has yet to step may be any thread's."""
    if len(followed) == 1 and followed[0].recorder.thread in (None, threading.get_ident()):
        return [*followed]
    thread, threads = threading.get_ident(), {hooks.recorder.thread for hooks in followed}
    wanted = {thread} if thread in threads and threads - {thread, None} else {thread, None}
    return [hooks for hooks in followed if hooks.recorder.thread in wanted]
