"""The names of a parameter list: as the keys of rows, and as monitors see them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainprobe.core.arrays import Flags, Int32s, Int64s
from trainprobe.core.parameters import ParameterList, QualifiedName, TensorGroup
from trainprobe.core.schema.batch import Vocabulary
from trainprobe.core.selection import Selection
from trainprobe.core.source import TensorReader


class RowKeys:
    """For one parameter list, the keys of each place's rows and the places that each selection takes."""

    def __init__(self, params: ParameterList, vocabulary: Vocabulary, exact: bool = False) -> None:
        self.params, self.vocabulary, self.exact = params, vocabulary, exact
        self.layouts: dict[object, Any] = {}  # what decoding has worked out for these names
        self.held: Flags = params.groups >= 0
        if not self.held.any():  # with no optimizer, the global gradient norm is that of every parameter
            self.held[:] = True
        self._codes: Int32s = np.empty((2, 0), np.int32)
        self._selected: dict[Selection, Flags] = {}
        self._places: dict[str, int] = {}
        self._labels: list[str] = []

    def codes(self, places: Int64s) -> Int32s:
        """Return rows of `vpp_stage` and `name`."""
        if new := self.params.fqns[self._codes.shape[1] :]:
            codes = [[fqn.vpp_stage for fqn in new], self.vocabulary.names.codes(fqn.name for fqn in new)]
            self._codes = np.append(self._codes, np.array(codes, np.int32), axis=1)
        return self._codes.take(places, axis=1)

    def selected(self, selection: Selection) -> Flags:
        known = self._selected.get(selection)
        if known is None or len(known) < len(self.params.fqns):
            known = np.empty(0, bool) if known is None else known
            new = np.fromiter(map(selection.selects, self.params.fqns[len(known) :]), bool)
            known = self._selected[selection] = np.append(known, new)
        return known

    def flags(self, places: Int64s) -> Flags:
        flags = np.zeros(len(self.params.fqns), bool)
        flags[places] = True
        return flags

    def label(self, place: int) -> str:
        """The name by which a monitor knows it. If pipeline chunks repeat one, the later add their stage."""
        self._catch_up()
        return self._labels[place]

    def place_of(self, label: str) -> int:
        """A label that is new gets a place."""
        self._catch_up()
        return self._places[label] if label in self._places else self.params.other(QualifiedName(label))

    def _catch_up(self) -> None:
        for fqn in self.params.fqns[len(self._labels) :]:
            label = f"{fqn.name} (stage {fqn.vpp_stage})" if fqn.name in self._places else fqn.name
            self._places[label] = len(self._labels)
            self._labels.append(label)


class NamedTensors(Mapping[str, Any]):
    """A `TensorGroup` by name. Names and values are worked out only if they are asked for."""

    __slots__ = ("_keys", "_reader", "_tensors", "group")

    def __init__(self, group: TensorGroup, keys: RowKeys, reader: TensorReader) -> None:
        self.group, self._keys, self._reader = group, keys, reader
        self._tensors: dict[str, Any] | None = None

    @property
    def _stored(self) -> dict[str, Any]:
        if self._tensors is None:
            pairs = zip(self.group.places.tolist(), self.group.tensors, strict=True)
            has_values = self._reader.has_values
            self._tensors = {self._keys.label(place): tensor for place, tensor in pairs if has_values(tensor)}
        return self._tensors

    def __getitem__(self, name: str) -> Any:
        return self._reader.value(self._stored[name], self.group.divisor)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class NamedState(Mapping[str, Mapping[str, Any]]):
    """For each name, its optimizer state by key. State in few bits is decoded only when its name is looked up."""

    def __init__(self, groups: Sequence[NamedTensors]) -> None:
        self._groups = groups
        self._names = dict.fromkeys(name for group in groups for name in group)
        self._members = [set(group) for group in groups]

    def __getitem__(self, name: str) -> dict[str, Any]:
        if name not in self._names:
            raise KeyError(name)
        return {
            one.group.scope: one[name] for one, names in zip(self._groups, self._members, strict=True) if name in names
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
