"""The list of an optimizer's recorded parameters, and groups of tensors that are indexed by that list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import compress, repeat
from operator import is_, is_not
from typing import Any, ClassVar, SupportsFloat

import numpy as np

from trainprobe.core.arrays import Flags, Int64s

_END = object()


@lru_cache(16)
def all_places(count: int) -> Int64s:
    """Return the cached array of the indices from 0 to `count - 1`."""
    return np.arange(count)


@dataclass(frozen=True)
class QualifiedName:
    """The fully qualified name of a parameter or module, with its pipeline chunk, aliases and optimizer group."""

    name: str
    vpp_stage: int = 0
    aliases: tuple[str, ...] = ()
    group: int | None = None  # None if the optimizer does not hold it
    position: int | None = None  # its index among the model's parameters


@dataclass
class ParameterList:
    """The recorded parameters of one optimizer and their names. An index into `fqns` is called a place.

    `fqns` has a name for each of `parameters`, and then any other names that are measured. An adapter makes a new list
    when the parameters change.
    """

    parameters: list[Any]
    fqns: list[QualifiedName]
    shards: Int64s | None = None  # for each parameter a column: `Shard.position`, and the count of its elements
    _extra_places: dict[QualifiedName, int] = field(default_factory=dict)

    @cached_property
    def groups(self) -> Int64s:
        """The index of each parameter's optimizer group, or -1 if it has none."""
        return np.array([-1 if fqn.group is None else fqn.group for fqn in self.fqns[: len(self.parameters)]], np.int64)

    def shards_at(self, places: Int64s) -> Int64s | None:
        """Return the columns of `shards` for the given places, or None if there are no shards or no places.

        A tensor of the same size as its parameter's shard, such as a gradient, is taken to be sharded the same way.
        """
        if self.shards is None or not len(places):
            return None
        shards = self.shards.take(places, axis=1, mode="clip")
        shards[4, places >= len(self.parameters)] = -1
        return shards

    def other(self, fqn: QualifiedName) -> int:
        """Return the place (index in `fqns`) of a name that is not a parameter's, appending the name if it is new."""
        if fqn not in self._extra_places:
            self._extra_places[fqn] = len(self.fqns)
            self.fqns.append(fqn)
        return self._extra_places[fqn]


@dataclass(frozen=True)
class Encoded:
    """A stand-in for a tensor that is stored scaled or quantised. Its values take memory only while they are read."""

    numel: int
    decode: Callable[[], Any]


@dataclass(slots=True)
class TensorGroup:
    """The tensors of one scope at one moment, and each one's place in the parameter list. No place occurs twice."""

    WEIGHTS: ClassVar[str] = "param"  # the scope of the parameters themselves

    scope: str
    places: Int64s
    tensors: Sequence[Any]
    divisor: SupportsFloat = 1.0
    is_by_place: bool = True  # if False, the tensors belong to no parameters, and `places` only numbers them
    reading: Any = None  # the cached `Reading` of the tensors
    chosen: Any = None  # the latest `Selection` that was applied, and the group that it selected

    @staticmethod
    def present(scope: str, tensors: Sequence[Any], divisor: SupportsFloat = 1.0) -> "TensorGroup":
        """Build a group from a list in parameter order, leaving out the entries that are None."""
        flags = bytes(map(is_not, tensors, repeat(None)))
        return TensorGroup(scope, places_of(flags), [*compress(tensors, flags)] if 0 in flags else tensors, divisor)

    @staticmethod
    def numbered(scope: str, tensors: Sequence[Any], divisor: SupportsFloat = 1.0) -> "TensorGroup":
        """Build a group of tensors that belong to no parameters, and are simply numbered from 0."""
        return TensorGroup(scope, all_places(len(tensors)), tensors, divisor, False)

    def where(self, wanted: Flags) -> "TensorGroup":
        """Return the group of the tensors whose entry in the mask `wanted` is true."""
        if 0 not in (flags := wanted.tobytes()):
            return self
        return TensorGroup(
            self.scope, self.places[wanted], [*compress(self.tensors, flags)], self.divisor, self.is_by_place
        )


@lru_cache(64)
def places_of(flags: bytes) -> Int64s:
    """Return the indices of the nonzero bytes of `flags`. Equal flags give the same cached array."""
    return np.flatnonzero(np.frombuffer(flags, bool))


def same_objects(objects: Sequence[Any], others: Sequence[Any]) -> bool:
    """Return whether two sequences hold the identical objects in the same order."""
    return False not in map(is_, (*objects, _END), (*others, _END))
