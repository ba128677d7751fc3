"""The interfaces that each framework implements so that a step's passes can be replayed and saved."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainprobe.core.data.draws import Draw
from trainprobe.core.lazy import Lazy
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.source import Source
from trainprobe.replay.audit.subject import Subject
from trainprobe.replay.audit.update import UpdateCheck
from trainprobe.replay.audit.witness import Sightings
from trainprobe.replay.ranks import Ranks, Terms
from trainprobe.replay.trace import Origin, Trace

MOST_KEPT_BYTES = 1 << 30  # for the copies of one step's batches
MOST_PASSES = 1024  # in one step
NO_PASS = "no forward and backward pass was seen"


@dataclass(eq=False)
class Pass:
    """One forward and backward pass of the program. A framework's subclass holds what it takes to repeat it."""

    loss: Lazy[float | None] = None  # with any loss scale in it
    draw: Lazy[Draw | None] = None
    rows: int = 0  # the number of samples in its batch, if they can be told apart
    axis: int = 0  # the axis of the samples in the model's input
    is_axis_guessed: bool = False
    reached: Collection[str] = ()  # the labels of the optimizers that got gradients from it, where known
    is_left_out: bool = False
    may_be_dropped: bool = False  # whether the program may have thrown its gradients away unseen
    obstacle: str | None = None  # why it cannot run again
    doubt: str | None = None  # why a replay may differ even on sound hardware
    sightings: Sightings | None = None  # sketches of its results, in a step that is audited

    def drawn_row(self, row: int) -> int | None:
        """Return the position in the DataLoader's batch of a row of the model's batch, or None if it is unknown.

        The program may have reordered the rows.
        """
        return None


class Outcome(NamedTuple):
    """The loss and gradient norm of a replay, both without the loss scale, and the origin of any NaN or Inf."""

    loss: float | None
    norm: float  # of the gradients
    largest: QualifiedName | None  # the parameter with the largest gradient
    origin: Origin | None  # of the NaN or Inf in the loss, or else in the gradients

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss or 0.0) and math.isfinite(self.norm)


class TensorFiles(ABC):
    """Saves a framework's tensors to an incident's files, and loads them back."""

    name: str
    tensor_type: type

    @abstractmethod
    def size_of(self, tensor: Any) -> int:
        """Return the tensor's size in bytes. For a shard, return the size of the whole tensor."""

    @abstractmethod
    def on_host(self, tensors: dict[str, Any], keeps: bool) -> dict[str, Any]:
        """Return whole copies of the tensors on the CPU, or none unless `keeps`. Every rank must call this."""

    @abstractmethod
    def write(self, path: Path, tensors: dict[str, Any]) -> None: ...

    @abstractmethod
    def read(self, path: Path) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any], model: Any, optimizer: Any) -> None:
        """Load a state that `Replayer.state` returned into the model, the optimizer and the random generators.

        Raise ValueError before anything changes if the state does not fit.
        """


class Replayer(ABC):
    """Keeps the forward and backward passes of one session since its last step, and replays them."""

    files: TensorFiles

    @abstractmethod
    def install(self, undo: ExitStack) -> None:
        """Hook the framework so that the program's passes are kept, until `undo` closes."""

    @abstractmethod
    def passes(self) -> Sequence[Pass]:
        """Return the passes whose gradients this thread's coming updates will use."""

    def passes_of(self, sources: Sequence[Source]) -> list[Pass]:
        """Return the kept passes, without those that gave gradients only to optimizers other than `sources`.

        Optimizers that share a pass get the same object.
        """
        labels = {source.label for source in sources}
        return [
            step_pass
            for step_pass in self.passes()
            if not step_pass.reached or not labels.isdisjoint(step_pass.reached)
        ]

    @abstractmethod
    def step_ended(self) -> None:
        """Take note that a step has ended, and drop the passes that no optimizer still needs."""

    @abstractmethod
    def run(
        self,
        step_pass: Pass,
        sources: Sequence[Source],
        scale: float = 1.0,
        trace: Trace | None = None,
        rows: Sequence[int] | None = None,
    ) -> Outcome:
        """Replay a pass eagerly, and leave the program as it was. With `rows`, the batch is made of those rows."""

    @abstractmethod
    def forget(self, source: Source, rewinds_random_state: bool) -> None:
        """Undo what the optimizer's passes did to the model's buffers and, if asked, to the random state."""

    @abstractmethod
    def batch(self, step_pass: Pass) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """Return a pass's batch: the model's args and kwargs, and the other tensors that the loss took."""

    @abstractmethod
    def state(self, source: Source) -> dict[str, Any]:
        """Return the weights, optimizer state and random state as they were before the step's passes."""

    @abstractmethod
    def witness(self, undo: ExitStack) -> None:
        """Start keeping sketches of what the program's own passes compute, for an audit, until `undo` closes."""

    @abstractmethod
    def subject(self, source: Source) -> Subject:
        """Return the optimizer's model and passes, for an audit. Raise ReplayError if they cannot be replayed."""

    @abstractmethod
    def update_check(self, source: Source) -> UpdateCheck:
        """Return a check of the optimizer's coming update. Raise NotChecked if its formula is not known."""

    def gradients_were_changed(self) -> bool:
        """Return whether the program is seen to have changed the gradients since the last backward pass."""
        return False

    @abstractmethod
    def device(self, source: Source) -> str:
        """Return words for the device that the optimizer's model is on."""

    def ranks(self, source: Source, warn: Callable[[str], None], terms: Terms) -> Ranks:
        """Connect to the ranks that share this optimizer's updates. Each rank calls this at its first step."""
        return Ranks()


def outcome(
    loss: float | None, norms: Sequence[tuple[QualifiedName, float]], origin: Origin | None, scale: float
) -> Outcome:
    """Build an `Outcome` from a scaled loss and the unscaled norm of each parameter's gradient."""
    largest = max(norms, key=lambda pair: math.inf if math.isnan(pair[1]) else pair[1], default=(None, 0.0))[0]
    return Outcome(None if loss is None else loss / scale, math.hypot(*(n for _, n in norms)), largest, origin)
