"""The parameters that one optimizer's rows are named after, and tensors that line up with them."""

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
    return np.arange(count)


@dataclass(frozen=True)
class QualifiedName:
    """The fully qualified name of a parameter or module, and where it stands."""

    name: str
    vpp_stage: int = 0
    aliases: tuple[str, ...] = ()
    group: int | None = None  # None if the optimizer does not hold it
    position: int | None = None  # among the model's parameters


@dataclass
class ParameterList:
    """`fqns` starts with a name for each of `parameters`, and an index into it is a place.

    An adapter makes a new list when the parameters change.
    """

    parameters: list[Any]
    fqns: list[QualifiedName]
    shards: Int64s | None = None  # for each parameter a column: `Shard.position`, and the count of its elements
    _others: dict[QualifiedName, int] = field(default_factory=dict)

    @cached_property
    def groups(self) -> Int64s:
        """Each parameter's group, or -1."""
        return np.array([-1 if s.group is None else s.group for s in self.fqns[: len(self.parameters)]], np.int64)

    def shards_at(self, places: Int64s) -> Int64s | None:
        """A tensor of its parameter's size is taken to be the same part of its own whole."""
        if self.shards is None or not len(places):
            return None
        shards = self.shards.take(places, axis=1, mode="clip")
        shards[4, places >= len(self.parameters)] = -1
        return shards

    def other(self, fqn: QualifiedName) -> int:
        """The place of a name that is no parameter's."""
        if fqn not in self._others:
            self._others[fqn] = len(self.fqns)
            self.fqns.append(fqn)
        return self._others[fqn]


@dataclass(frozen=True)
class Encoded:
    """Stands in for a tensor that is stored scaled or in few bits. Its values take memory only while they are read."""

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
    is_by_place: bool = True  # if not, they are no parameters' tensors, and `places` only numbers them
    reading: Any = None  # what has been read of them
    chosen: Any = None  # the latest selection that was applied to them, and what it took

    @staticmethod
    def present(scope: str, tensors: Sequence[Any], divisor: SupportsFloat = 1.0) -> "TensorGroup":
        """Make one from a list in the parameters' order, with None where there is no tensor."""
        flags = bytes(map(is_not, tensors, repeat(None)))
        return TensorGroup(scope, places_of(flags), [*compress(tensors, flags)] if 0 in flags else tensors, divisor)

    @staticmethod
    def numbered(scope: str, tensors: Sequence[Any], divisor: SupportsFloat = 1.0) -> "TensorGroup":
        return TensorGroup(scope, all_places(len(tensors)), tensors, divisor, False)

    def where(self, wanted: Flags) -> "TensorGroup":
        if 0 not in (flags := wanted.tobytes()):
            return self
        return TensorGroup(
            self.scope, self.places[wanted], [*compress(self.tensors, flags)], self.divisor, self.is_by_place
        )


@lru_cache(64)
def places_of(flags: bytes) -> Int64s:
    """Return the places whose flag is set. Equal flags give the same array."""
    return np.flatnonzero(np.frombuffer(flags, bool))


def same_objects(objects: Sequence[Any], others: Sequence[Any]) -> bool:
    return False not in map(is_, (*objects, _END), (*others, _END))
