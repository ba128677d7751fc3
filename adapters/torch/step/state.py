"""Finding the tensors in an optimizer's state, however it is laid out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, compress, repeat
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any

import numpy as np
import torch

from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.torch.step.encodings import decoded
from trainprobe.adapters.torch.step.footprint import Footprint
from trainprobe.adapters.torch.step.wrappers import attributes, own_groups
from trainprobe.core.arrays import Int64s
from trainprobe.core.parameters import ParameterList, QualifiedName, TensorGroup, places_of
from trainprobe.core.schema import GRAD, PARAM_POST, PARAM_PRE

_DEEPEST, _SPARE_INDEXES = 6, 16
_WHOLE = QualifiedName("(optimizer)")
_OPAQUE = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, type, type(torch), str, bytes, int, float)
_STANDARD = {"state", "param_groups", "defaults", "grad_scale", "found_inf"}
_TENSOR, _OF_PYTORCH = repeat(torch.Tensor), repeat("torch.")
_has_other_owners, _module = attrgetter("has_other_owners"), attrgetter("__module__")


class _StateIndex:
    """Where one `state` mapping keeps each parameter's values. It holds none of them."""

    def __init__(self, state: Mapping[Any, Any], entries: list[dict[Any, Any]], params: ParameterList) -> None:
        self.params, self.owners, self.keys = params, [*map(id, state)], [*map(tuple, entries)]
        self.has_other_owners = not all(isinstance(owner, torch.Tensor) for owner in state)
        positions = dict(zip(self.owners, range(len(entries)), strict=True))
        own = [positions.get(id(parameter)) for parameter in params.parameters]
        # For each key: the places that have it, and the positions of their entries.
        self.columns: dict[Any, tuple[Int64s, list[int]]] = {}
        for key in dict.fromkeys(chain.from_iterable(self.keys[at] for at in own if at is not None)):
            flags = bytes(at is not None and key in entries[at] for at in own)
            self.columns[key] = places_of(flags), [at or 0 for at in compress(own, flags)]


class StateFinder:
    """Looks through the state of an optimizer and its wrappers, by indexes that last until their keys change."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._indexes: dict[int, _StateIndex] = {}  # by the mapping's id

    def _columns(
        self, optimizers: Sequence[Any], params: ParameterList, keys: Sequence[str] | None = None
    ) -> list[tuple[Any, Int64s, list[Any]]]:
        """Return each key of each mapping, or those keys, with the places that have it and their values."""
        columns: list[tuple[Any, Int64s, list[Any]]] = []
        for number in (states := _states(optimizers)):
            state = states[number]
            entries = [*state.values()]
            if {*map(type, entries)} != {dict}:
                entries = [dict(entry) if isinstance(entry, Mapping) else {"state": entry} for entry in entries]
            index = self._indexes[number] if number in self._indexes else None  # noqa: SIM401 - it takes half the time
            if (
                index is None
                or index.params is not params
                or index.owners != [*map(id, state)]
                or index.keys != [*map(tuple, entries)]
            ):
                if len(self._indexes) > len(params.parameters) + _SPARE_INDEXES:  # each load replaces the mappings
                    self._indexes = {}
                index = self._indexes[number] = _StateIndex(state, entries, params)
            for key in index.columns if keys is None else filter(index.columns.__contains__, keys):
                if keys is not None or key != "step":  # that is a counter, which is in the `steps` table
                    places, positions = index.columns[key]
                    columns += ((key, places, [*map(itemgetter(key), map(entries.__getitem__, positions))]),)
        return columns

    def first_of(self, optimizers: Sequence[Any], params: ParameterList, keys: Sequence[str]) -> TensorGroup:
        """Return for each parameter the value under the first of `keys` that its state has. It may be no tensor."""
        columns = self._columns(optimizers, params, keys)
        if columns and not columns[1:] and NoneType not in map(type, columns[0][2]):
            return TensorGroup(keys[0], *columns[0][1:])
        values: list[Any] = [None] * len(params.parameters)
        for _, places, column in columns:
            for place, value in zip(places.tolist(), column, strict=True):
                values[place] = value if values[place] is None else values[place]
        return TensorGroup.present(keys[0], values)

    def all(self, optimizers: Sequence[Any], params: ParameterList) -> list[TensorGroup]:
        whole: dict[str, TensorGroup] = {}
        scattered: dict[str, dict[int, Any]] = {}

        def add(scope: str, place: int, tensor: Any) -> None:
            if scope in whole:
                found = whole.pop(scope)
                scattered[scope] = dict(zip(found.places.tolist(), found.tensors, strict=True))
            if scattered.setdefault(scope, {}).setdefault(place, tensor) is not tensor:
                add(f"wrapper.{scope}", place, tensor)

        for key, places, values in self._columns(optimizers, params):
            scope, classes = _scope(key), {*map(type, values)}
            if scope not in whole and scope not in scattered and False not in map(issubclass, classes, _TENSOR):
                whole[scope] = TensorGroup(scope, places, values)
                continue
            for place, value in zip(places.tolist(), values, strict=True):
                for path, tensor in _tensors_in(value, scope, 0):
                    add(path, place, tensor)
        has_other_owners = True in map(_has_other_owners, self._indexes.values())
        if has_other_owners or False in map(str.startswith, map(_module, map(type, optimizers)), _OF_PYTORCH):
            known = [*(group.tensors for group in whole.values()), *map(dict.values, scattered.values())]
            memory = Footprint(params.parameters, known)
            for scope, owner, value in _kept_elsewhere(optimizers, params, self._catalog, has_other_owners):
                for path, tensor in _tensors_in(value, scope, 0):
                    if owner is not _WHOLE or memory.claim(tensor):
                        add(_scope(path or "state"), owner if isinstance(owner, int) else params.other(owner), tensor)
        for scope in scattered:
            whole[scope] = TensorGroup(scope, np.array(list(scattered[scope])), list(scattered[scope].values()))
        groups: list[TensorGroup] = []
        for group in whole.values():
            groups += decoded(group, optimizers, params.parameters)
        return groups


@lru_cache(256)
def _scope(key: Any) -> str:
    return f"state.{key}" if key in (GRAD, PARAM_PRE, PARAM_POST) else str(key)


def _states(optimizers: Sequence[Any]) -> dict[int, Mapping[Any, Any]]:
    """Return them by their ids."""
    states: list[Mapping[Any, Any]] = []
    for state in map(getattr, optimizers, repeat("state"), repeat(None)):
        if type(state) is defaultdict or isinstance(state, Mapping):
            states += (state,)
    return dict(zip(map(id, states), states, strict=True))


def _kept_elsewhere(
    optimizers: Sequence[Any], params: ParameterList, catalog: Catalog, has_other_owners: bool
) -> Iterator[tuple[str, int | QualifiedName, Any]]:
    """State that is not under a parameter in `state`: kept for each module, for all at once, or in an attribute."""
    places: dict[int, int] = {}

    def owner(key: Any) -> int | QualifiedName | None:
        """For a module, a parameter, or a parameter's id."""
        if isinstance(key, torch.nn.Module):
            return catalog.module_name(key) or next((owner(tensor) for tensor in key.parameters()), None)
        if not places:
            places.update({id(tensor): place for place, tensor in enumerate(params.parameters)})
        return places.get(key if isinstance(key, int) else id(key))

    for state in _states(optimizers).values() if has_other_owners else ():
        for key, value in list(state.items()):
            if not isinstance(key, torch.Tensor):
                place = owner(key)
                yield ("", place, value) if place is not None else (str(key), _WHOLE, value)
    for optimizer in (one for one in optimizers if not type(one).__module__.startswith("torch.")):
        groups = own_groups(optimizer) or [group for one in optimizers for group in own_groups(one)]
        listed = [tensor for group in groups for tensor in group["params"]]
        names = {fqn.name: place for place, fqn in enumerate(params.fqns[: len(params.parameters)])}
        for name, held in attributes(optimizer).items():
            if name in _STANDARD or not isinstance(held, torch.Tensor | dict | list | tuple):
                continue
            pairs = list(held.items()) if isinstance(held, dict) else []
            if isinstance(held, list | tuple) and len(held) == len(listed):
                pairs = list(zip(listed, held, strict=True))
            owners = [names.get(key) if isinstance(key, str) else owner(key) for key, _ in pairs]
            if pairs and None not in owners:
                yield from (
                    (name, place, value)
                    for place, (_, value) in zip(owners, pairs, strict=True)
                    if place is not None and owner(value) is None
                )
            elif id(held) not in _states(optimizers) and not any(held is g for g in groups):
                yield from ((path, _WHOLE, t) for path, t in _tensors_in(held, name, _DEEPEST - 2) if owner(t) is None)
        for index, group in enumerate(own_groups(optimizer)):
            extras = ((key, value) for key, value in group.items() if key not in ("params", "lr", "betas", "step"))
            yield from (
                (f"group{index}.{key}", _WHOLE, value) for key, value in extras if isinstance(value, torch.Tensor)
            )


def _tensors_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor) and not (depth and isinstance(value, torch.nn.Parameter)):
        yield path, value
    elif depth < _DEEPEST and not isinstance(value, _OPAQUE) and value is not None:
        if isinstance(value, Mapping):
            items = list(value.items())
        else:
            items = list(enumerate(value) if isinstance(value, Sequence) else attributes(value).items())
        for index, (key, inner) in enumerate(items):
            label = key if isinstance(key, str | int) else index
            yield from _tensors_in(inner, f"{path}.{label}" if path else str(label), depth + 1)
