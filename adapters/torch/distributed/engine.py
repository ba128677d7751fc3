"""The interface to a training engine, such as DeepSpeed or Megatron, that keeps its own master weights."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from trainprobe.adapters.common.optimizer import reference_to


class FlatSlice(NamedTuple):
    """Locates this rank's part of a parameter: `numel` elements from `start` on, at `offset` in `holder`."""

    parameter: Any
    group: int
    holder: Any = None  # what the inner optimizer updates; None if other ranks have all of the parameter
    offset: int = 0
    start: int = 0
    numel: int = 0
    model_part: str | None = None


class TrainingEngine(ABC):
    """Describes an engine's own optimizer object, whose `step` runs ordinary optimizers on the master weights."""

    classes: ClassVar[tuple[str, ...]]  # the engine's optimizer classes, as dotted paths
    methods: ClassVar[tuple[str, ...]] = ("step",)
    placement: str
    idle_updates: ClassVar[int] = 0  # how many updates the engine makes before training, to create the state

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = reference_to(optimizer)

    @property
    def optimizer(self) -> Any:
        """Return the engine's optimizer object, or None if the program has dropped it."""
        return self._optimizer()

    @classmethod
    def loaded_classes(cls) -> tuple[type, ...]:
        """Return those of the engine's optimizer classes whose modules have been imported."""
        paths = (path.rpartition(".") for path in cls.classes)
        return tuple(kind for module, _, name in paths if (kind := getattr(sys.modules.get(module), name, None)))

    @abstractmethod
    def inner(self) -> list[Any]:
        """Return the ordinary optimizers that the engine steps."""

    @abstractmethod
    def slices(self) -> Iterator[FlatSlice]:
        """Yield the location of this rank's master weights for each parameter that the engine trains."""

    @abstractmethod
    def loss_scale(self) -> Any:
        """Return the current loss scale, or None if the loss is not scaled."""

    @abstractmethod
    def outcome(self, result: Any) -> tuple[bool, Any]:
        """Return whether the step that returned `result` was skipped, and the global gradient norm before clipping."""
