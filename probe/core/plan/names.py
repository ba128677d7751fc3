"""Maps the names in a parameter list to the key columns of rows, and to the labels that monitors see."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainprobe.core.arrays import Flags, Int32s, Int64s
from trainprobe.core.parameters import ParameterList, QualifiedName, TensorGroup
from trainprobe.core.schema.batch import Vocabulary
from trainprobe.core.selection import Selection
from trainprobe.core.source import TensorReader


class RowKeys:
    """Cached lookups for one parameter list: each name's row key and label, and the names that a selection takes.

    A place is an index into the list.
    """

    def __init__(self, params: ParameterList, vocabulary: Vocabulary, exact: bool = False) -> None:
        self.params, self.vocabulary, self.exact = params, vocabulary, exact
        self.layouts: dict[object, Any] = {}  # the decoder's cache of layouts for this list
        # by place, whether the optimizer holds the parameter
        self.held: Flags = params.groups >= 0
        if not self.held.any():  # with no optimizer, the global gradient norm is that of every parameter
            self.held[:] = True
        self._codes: Int32s = np.empty((2, 0), np.int32)
        self._selected: dict[Selection, Flags] = {}
        self._places: dict[str, int] = {}
        self._labels: list[str] = []

    def codes(self, places: Int64s) -> Int32s:
        """Return the row keys of the given places: one row of `vpp_stage` values, and one of name codes."""
        if new_fqns := self.params.fqns[self._codes.shape[1] :]:
            codes = [[fqn.vpp_stage for fqn in new_fqns], self.vocabulary.names.codes(fqn.name for fqn in new_fqns)]
            self._codes = np.append(self._codes, np.array(codes, np.int32), axis=1)
        return self._codes.take(places, axis=1)

    def selected(self, selection: Selection) -> Flags:
        """Return a boolean mask over the list's names that is true for those that pass the selection's filters."""
        mask = self._selected.get(selection)
        if mask is None or len(mask) < len(self.params.fqns):
            mask = np.empty(0, bool) if mask is None else mask
            new_flags = np.fromiter(map(selection.selects, self.params.fqns[len(mask) :]), bool)
            mask = self._selected[selection] = np.append(mask, new_flags)
        return mask

    def flags(self, places: Int64s) -> Flags:
        """Return a boolean mask over the list's names that is true at the given places."""
        flags = np.zeros(len(self.params.fqns), bool)
        flags[places] = True
        return flags

    def label(self, place: int) -> str:
        """Return the name that monitors see for a place. If pipeline chunks repeat a name, later ones add a stage."""
        self._label_new_names()
        return self._labels[place]

    def place_of(self, label: str) -> int:
        """Return the index of a label in the list of names, appending the label if it is new."""
        self._label_new_names()
        return self._places[label] if label in self._places else self.params.other(QualifiedName(label))

    def _label_new_names(self) -> None:
        for fqn in self.params.fqns[len(self._labels) :]:
            label = f"{fqn.name} (stage {fqn.vpp_stage})" if fqn.name in self._places else fqn.name
            self._places[label] = len(self._labels)
            self._labels.append(label)


class NamedTensors(Mapping[str, Any]):
    """A read-only mapping from name to tensor over a `TensorGroup`. Names and values are worked out on demand."""

    __slots__ = ("_keys", "_reader", "_tensors", "group")

    def __init__(self, group: TensorGroup, keys: RowKeys, reader: TensorReader) -> None:
        self.group, self._keys, self._reader = group, keys, reader
        self._tensors: dict[str, Any] | None = None

    @property
    def _by_name(self) -> dict[str, Any]:
        """The group's tensors as they are stored, by name, without those that have no values on this rank."""
        if self._tensors is None:
            pairs = zip(self.group.places.tolist(), self.group.tensors, strict=True)
            has_values = self._reader.has_values
            self._tensors = {self._keys.label(place): tensor for place, tensor in pairs if has_values(tensor)}
        return self._tensors

    def __getitem__(self, name: str) -> Any:
        return self._reader.value(self._by_name[name], self.group.divisor)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


class NamedState(Mapping[str, Mapping[str, Any]]):
    """A mapping from parameter name to its optimizer state by key. Quantised state is decoded only on lookup."""

    def __init__(self, groups: Sequence[NamedTensors]) -> None:
        self._groups = groups
        self._names = dict.fromkeys(name for group in groups for name in group)
        self._members = [set(group) for group in groups]

    def __getitem__(self, name: str) -> dict[str, Any]:
        if name not in self._names:
            raise KeyError(name)
        return {
            tensors.group.scope: tensors[name]
            for tensors, names in zip(self._groups, self._members, strict=True)
            if name in names
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
