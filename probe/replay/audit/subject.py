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
    """Which modules are switched to eval mode for a replay."""

    AS_TRAINED = enum.auto()
    APART = enum.auto()  # dropout layers and batch norms are in eval mode, and the rest is as in training
    STEADY = enum.auto()  # all is in eval mode except batch norms, whose running statistics may not be ready
    EVALUATION = enum.auto()


@dataclass(frozen=True)
class Run:
    """The options for one replay of a pass."""

    index: int = 0  # of the pass
    mode: Mode = Mode.AS_TRAINED
    observer: Observer | None = None
    backward: bool = False
    scale: float = 1.0  # by which the backward pass divides the loss
    draws_anew: bool = False  # whether it has other random numbers than the pass had
    holds_targets: bool = False  # whether what the loss code detaches keeps its values from the first such run
    in_float32: bool = False
    compiled: bool = False  # whether compiled code is used where the pass used it
    # whether outputs and gradients are sketched
    is_witnessed: bool = False


class Result(NamedTuple):
    """What one replay of a pass gives to an experiment."""

    loss: float  # what the backward pass starts from, with any loss scale
    loss_roundoff: float
    gradients: Sequence[Any]  # of the subject's weights, with None for those that get none
    sightings: Sightings | None


class Weight(NamedTuple):
    """One trained parameter of the audited model."""

    name: QualifiedName
    tensor: Any
    applied: Any  # the gradient that the optimizer is about to take, or None
    replicas: int = 1  # how many ranks hold this very part of a sharded model
    has_hook: bool = False  # whether the program changes its gradient on the way


class PassFacts(NamedTuple):
    """What is known of one of the step's passes without replaying it."""

    sightings: Sightings | None  # None if the program's own pass cannot be compared
    program: object  # equal for passes that are micro-batches of one batch
    is_compiled: bool
    has_one_loss: bool
    batch_axis: int | None  # known only if a DataLoader has shown it


class Subject(ABC):
    """One optimizer's model with the passes of one step, which the experiments replay. Each framework subclasses it."""

    ops: TensorOps
    weights: list[Weight]
    passes: list[PassFacts]
    modules: list[Any]
    names: Mapping[int, QualifiedName]  # by the id of the module
    device: str
    is_sharded = False
    has_collectives = False  # whether a replay has met a collective
    draws: Sequence[Draws] = ()  # the token samplings since the last step

    @abstractmethod
    def run(self, run: Run, gate: CollectiveGate | None) -> Result:
        """Replay a pass as `run` describes, and leave the program as it was. `gate` is None if this rank runs alone."""

    @abstractmethod
    def labels(self) -> list[Array]:
        """Return the tensors of the first pass's batch, from which the loss may take its targets."""

    @abstractmethod
    def weights_within(self, module: Any) -> set[int]:
        """Return the ids of the module's parameters, with those of its children."""

    @abstractmethod
    def held_tensors(self, module: Any) -> list[Any]:
        """Return the tensors that the module and its children hold besides their parameters."""

    def modules_with_changed_state(self) -> set[int]:
        """Return the ids of the modules in or around which the step has changed a buffer or an attribute."""
        return set()

    def compare_with_cpu(self) -> tuple[QualifiedName | None, str, float] | int:
        """Repeat operations on the CPU. Return the module, name and error of a wrong one, or else how many agreed."""
        raise NotChecked(_ONLY_PYTORCH)

    def miscompiled_module(self, tolerance: float) -> tuple[QualifiedName | None, float] | None:
        """Compile the modules one by one, and return the innermost that differs from its eager run, with the error."""
        return None

    def unregistered_layers(self) -> list[str]:
        """Return the attribute paths of plain containers that hide a layer with gradients from model and optimizers."""
        raise NotChecked(_ONLY_PYTORCH)

    def remember_start(self, may_leave_traces: bool) -> object:
        """Return a snapshot of the model and the optimizer before their first update, for `lost_by_state_dicts`."""
        raise NotChecked(_ONLY_PYTORCH)

    def lost_by_state_dicts(self, start: object) -> list[str] | None:
        """Return the names of the state that saving and loading state_dicts loses, or None if the
        next step is the same.
        """
        raise NotChecked(_ONLY_PYTORCH)
