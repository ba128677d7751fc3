"""One optimizer's model with the passes of one step, as a framework offers it to the experiments."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainprobe.core.parameters import QualifiedName
from trainprobe.replay.audit.observer import Observer
from trainprobe.replay.audit.tensors import Array, TensorOps
from trainprobe.replay.audit.verdicts import NotChecked
from trainprobe.replay.audit.witness import Draws, Sightings
from trainprobe.replay.ranks import CollectiveGate

_ONLY_PYTORCH = "this is tried only on PyTorch"


class Mode(enum.Enum):
    AS_TRAINED = enum.auto()
    APART = enum.auto()  # dropout layers and batch norms are in eval mode, and the rest is as in training
    STEADY = enum.auto()  # all is in eval mode but batch norms, whose running statistics may be unfit as yet
    EVALUATION = enum.auto()


@dataclass(frozen=True)
class Run:
    """How to run one pass again."""

    index: int = 0  # of the pass
    mode: Mode = Mode.AS_TRAINED
    observer: Observer | None = None
    backward: bool = False
    scale: float = 1.0  # by which the backward pass divides the loss
    draws_anew: bool = False  # whether it has other random numbers than the pass had
    holds_targets: bool = False  # whether what the loss code keeps from the gradient stays as in the first such run
    in_float32: bool = False
    compiled: bool = False  # whether compiled code is used where the pass used it
    is_witnessed: bool = False


class Result(NamedTuple):
    loss: float  # what the backward pass starts from, with any loss scale
    loss_roundoff: float
    gradients: Sequence[Any]  # of the subject's weights, with None for those that get none
    sightings: Sightings | None


class Weight(NamedTuple):
    name: QualifiedName
    tensor: Any
    applied: Any  # the gradient that the optimizer is about to take, or None
    replicas: int = 1  # how many ranks hold this very part of a sharded model
    has_hook: bool = False  # whether the program changes its gradient on the way


class PassFacts(NamedTuple):
    sightings: Sightings | None  # None if the program's own pass cannot be compared
    program: object  # equal for passes that are micro-batches of one batch
    is_compiled: bool
    has_one_loss: bool
    batch_axis: int | None  # if a loader has shown it


class Subject(ABC):
    ops: TensorOps
    weights: list[Weight]
    passes: list[PassFacts]
    modules: list[Any]
    names: Mapping[int, QualifiedName]  # by the id of the module
    device: str
    is_sharded = False
    has_collectives = False  # whether a run has shown that its passes have some
    draws: Sequence[Draws] = ()  # of tokens, since the last step

    @abstractmethod
    def run(self, run: Run, gate: CollectiveGate | None) -> Result:
        """Run a pass and leave the program as it was. There is no `gate` where this rank runs alone."""

    @abstractmethod
    def labels(self) -> list[Array]:
        """Return the tensors of the first pass's batch, from which the loss may take its targets."""

    @abstractmethod
    def weights_within(self, module: Any) -> set[int]:
        """Return the ids of the module's parameters, with those of its children."""

    @abstractmethod
    def kept_tensors(self, module: Any) -> list[Any]:
        """Return the tensors that the module and its children hold besides their parameters."""

    def modules_with_changed_state(self) -> set[int]:
        """Return the ids of the modules in or around which the step has changed a buffer or an attribute."""
        return set()

    def spoilt_on_device(self) -> tuple[QualifiedName | None, str, float] | int:
        """Repeat operations on the CPU. Return the module, name and error of a wrong one, or else how many agreed."""
        raise NotChecked(_ONLY_PYTORCH)

    def miscompiled_module(self, tolerance: float) -> tuple[QualifiedName | None, float] | None:
        """Compile the modules one by one, and return the innermost that differs from its eager self, with the error."""
        return None

    def unregistered_layers(self) -> list[str]:
        """Return where a module holds a layer that has a gradient, and that neither it nor an optimizer knows of."""
        raise NotChecked(_ONLY_PYTORCH)

    def remember_start(self, may_leave_traces: bool) -> object:
        """Return the state of the model and the optimizer before their first update."""
        raise NotChecked(_ONLY_PYTORCH)

    def lost_by_state_dicts(self, start: object) -> list[str] | None:
        """Return None if the next step is the same from the saved state, and else what differs after a load."""
        raise NotChecked(_ONLY_PYTORCH)
