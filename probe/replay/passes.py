"""What running a pass again needs of a framework."""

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

MOST_KEPT_BYTES = 1 << 30  # of copies of one step's batches
MOST_PASSES = 1024  # of one step
NO_PASS = "no forward and backward pass was seen"


@dataclass(eq=False)
class Pass:
    """One forward and backward pass of the program. A framework's subclass holds what it takes to repeat it."""

    loss: Lazy[float | None] = None  # with any loss scale in it
    draw: Lazy[Draw | None] = None
    rows: int = 0  # the samples of its batch, if they can be told apart
    axis: int = 0  # of those in the model's input
    is_axis_guessed: bool = False
    reached: Collection[str] = ()  # the labels of the optimizers that it gave gradients, where that has shown
    is_left_out: bool = False
    may_be_dropped: bool = False  # whether the program may have thrown its gradients away unseen
    obstacle: str | None = None  # why it cannot run again
    doubt: str | None = None  # why a replay may differ even on sound hardware
    sightings: Sightings | None = None  # in a step that is audited

    def drawn_row(self, row: int) -> int | None:
        """Where that row was in the loader's batch, if that shows: the program may have reordered them."""
        return None


class Outcome(NamedTuple):
    """Of a replay, with no loss scale."""

    loss: float | None
    norm: float  # of the gradients
    largest: QualifiedName | None  # the parameter with the largest gradient
    origin: Origin | None  # of the NaN or Inf in the loss, or else in the gradients

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss or 0.0) and math.isfinite(self.norm)


class TensorFiles(ABC):
    """Saving a framework's state in an incident, and bringing it back."""

    name: str
    tensor_type: type

    @abstractmethod
    def size_of(self, tensor: Any) -> int:
        """In bytes, of the whole where it is a shard."""

    @abstractmethod
    def on_host(self, tensors: dict[str, Any], keeps: bool) -> dict[str, Any]:
        """Whole copies. Every rank calls it, and those that do not keep them get none."""

    @abstractmethod
    def write(self, path: Path, tensors: dict[str, Any]) -> None: ...

    @abstractmethod
    def read(self, path: Path) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any], model: Any, optimizer: Any) -> None:
        """`state` is as `Replayer.state` gave it. Raises ValueError if it does not fit, before anything changes."""


class Replayer(ABC):
    """Keeps the passes of one session since its last step."""

    files: TensorFiles

    @abstractmethod
    def install(self, undo: ExitStack) -> None: ...

    @abstractmethod
    def passes(self) -> Sequence[Pass]:
        """Return those behind the updates that this thread is about to make."""

    def passes_of(self, sources: Sequence[Source]) -> list[Pass]:
        """Leave out those that reached only other optimizers. Optimizers that share a pass get the same object."""
        labels = {source.label for source in sources}
        return [kept for kept in self.passes() if not kept.reached or not labels.isdisjoint(kept.reached)]

    @abstractmethod
    def step_ended(self) -> None: ...

    @abstractmethod
    def run(
        self,
        one: Pass,
        sources: Sequence[Source],
        scale: float = 1.0,
        trace: Trace | None = None,
        rows: Sequence[int] | None = None,
    ) -> Outcome:
        """Run it eagerly, and leave the program as it was. With `rows`, those samples stand in for the batch's."""

    @abstractmethod
    def forget(self, source: Source, rewinds_random_state: bool) -> None:
        """Undo what the passes of that optimizer did to the model's buffers."""

    @abstractmethod
    def batch(self, one: Pass) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """The model's arguments and keywords, and the other tensors that the loss took."""

    @abstractmethod
    def state(self, source: Source) -> dict[str, Any]:
        """Weights, optimizer state and random state, as they were before the passes."""

    @abstractmethod
    def witness(self, undo: ExitStack) -> None:
        """Also keep sketches of what the program's own passes compute, for an audit."""

    @abstractmethod
    def subject(self, source: Source) -> Subject:
        """Return the model with that optimizer's passes. Raises ReplayError if they cannot run again."""

    @abstractmethod
    def update_check(self, source: Source) -> UpdateCheck:
        """Note what the coming update rests on. Raises NotChecked if its formula is not known."""

    def gradients_were_changed(self) -> bool:
        """Since the last backward pass, as far as that shows."""
        return False

    @abstractmethod
    def device(self, source: Source) -> str: ...

    def ranks(self, source: Source, warn: Callable[[str], None], terms: Terms) -> Ranks:
        """Meet the other ranks. Each asks at its first step."""
        return Ranks()


def outcome(
    loss: float | None, norms: Sequence[tuple[QualifiedName, float]], origin: Origin | None, scale: float
) -> Outcome:
    """From the norm of each parameter's gradient. Only the loss still has the scale in it."""
    largest = max(norms, key=lambda pair: math.inf if math.isnan(pair[1]) else pair[1], default=(None, 0.0))[0]
    return Outcome(None if loss is None else loss / scale, math.hypot(*(n for _, n in norms)), largest, origin)
