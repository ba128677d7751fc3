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

_MAX_DEPTH, _SPARE_INDEXES = 6, 16
_WHOLE_OPTIMIZER = QualifiedName("(optimizer)")
_UNSEARCHED_TYPES = (
    torch.nn.Module,
    torch.nn.Parameter,
    torch.optim.Optimizer,
    type,
    type(torch),
    str,
    bytes,
    int,
    float,
)
_STANDARD_ATTRIBUTES = {"state", "param_groups", "defaults", "grad_scale", "found_inf"}
_TENSOR, _TORCH_PREFIX = repeat(torch.Tensor), repeat("torch.")
_has_other_owners, _module = attrgetter("has_other_owners"), attrgetter("__module__")


class _StateIndex:
    """Indexes where an optimizer's `state` mapping keeps each parameter's values. It holds none of the values."""

    def __init__(self, state: Mapping[Any, Any], entries: list[dict[Any, Any]], params: ParameterList) -> None:
        self.params, self.owners, self.keys = params, [*map(id, state)], [*map(tuple, entries)]
        self.has_other_owners = not all(isinstance(owner, torch.Tensor) for owner in state)
        positions = dict(zip(self.owners, range(len(entries)), strict=True))
        entry_positions = [positions.get(id(parameter)) for parameter in params.parameters]
        # For each state key: the indices of the parameters that have it, and the positions of their entries.
        self.columns: dict[Any, tuple[Int64s, list[int]]] = {}
        for key in dict.fromkeys(
            chain.from_iterable(self.keys[position] for position in entry_positions if position is not None)
        ):
            flags = bytes(position is not None and key in entries[position] for position in entry_positions)
            self.columns[key] = places_of(flags), [position or 0 for position in compress(entry_positions, flags)]


class StateFinder:
    """Finds the tensors in the state of an optimizer and its wrappers, with indexes cached until the keys change."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._indexes: dict[int, _StateIndex] = {}  # by the mapping's id

    def _columns(
        self, optimizers: Sequence[Any], params: ParameterList, keys: Sequence[str] | None = None
    ) -> list[tuple[Any, Int64s, list[Any]]]:
        """Return each state key, or only `keys`, with the indices of the parameters that have it and their values."""
        columns: list[tuple[Any, Int64s, list[Any]]] = []
        for state_id in (states := _state_mappings(optimizers)):
            state = states[state_id]
            entries = [*state.values()]
            if {*map(type, entries)} != {dict}:
                entries = [dict(entry) if isinstance(entry, Mapping) else {"state": entry} for entry in entries]
            index = self._indexes[state_id] if state_id in self._indexes else None  # noqa: SIM401 - it takes half the time
            if (
                index is None
                or index.params is not params
                or index.owners != [*map(id, state)]
                or index.keys != [*map(tuple, entries)]
            ):
                if len(self._indexes) > len(params.parameters) + _SPARE_INDEXES:  # each load replaces the mappings
                    self._indexes = {}
                index = self._indexes[state_id] = _StateIndex(state, entries, params)
            for key in index.columns if keys is None else filter(index.columns.__contains__, keys):
                if keys is not None or key != "step":  # that is a counter, which is in the `steps` table
                    places, positions = index.columns[key]
                    columns += ((key, places, [*map(itemgetter(key), map(entries.__getitem__, positions))]),)
        return columns

    def first_of(self, optimizers: Sequence[Any], params: ParameterList, keys: Sequence[str]) -> TensorGroup:
        """Return for each parameter the value under the first of `keys` that its state has. It need not be a tensor."""
        columns = self._columns(optimizers, params, keys)
        if columns and not columns[1:] and NoneType not in map(type, columns[0][2]):
            return TensorGroup(keys[0], *columns[0][1:])
        values: list[Any] = [None] * len(params.parameters)
        for _, places, column in columns:
            for place, value in zip(places.tolist(), column, strict=True):
                values[place] = value if values[place] is None else values[place]
        return TensorGroup.present(keys[0], values)

    def all(self, optimizers: Sequence[Any], params: ParameterList) -> list[TensorGroup]:
        """Return every tensor of the optimizers' state, wherever it is kept, as one group for each scope name."""
        by_scope: dict[str, TensorGroup] = {}
        scattered: dict[str, dict[int, Any]] = {}

        def add(scope: str, place: int, tensor: Any) -> None:
            """File a tensor under a scope and a parameter index, or under `wrapper.<scope>` if another is already
            there.
            """
            if scope in by_scope:
                existing = by_scope.pop(scope)
                scattered[scope] = dict(zip(existing.places.tolist(), existing.tensors, strict=True))
            if scattered.setdefault(scope, {}).setdefault(place, tensor) is not tensor:
                add(f"wrapper.{scope}", place, tensor)

        for key, places, values in self._columns(optimizers, params):
            scope, classes = _scope_name(key), {*map(type, values)}
            if scope not in by_scope and scope not in scattered and False not in map(issubclass, classes, _TENSOR):
                by_scope[scope] = TensorGroup(scope, places, values)
                continue
            for place, value in zip(places.tolist(), values, strict=True):
                for path, tensor in _tensors_in(value, scope, 0):
                    add(path, place, tensor)
        has_other_owners = True in map(_has_other_owners, self._indexes.values())
        if has_other_owners or False in map(str.startswith, map(_module, map(type, optimizers)), _TORCH_PREFIX):
            known = [*(group.tensors for group in by_scope.values()), *map(dict.values, scattered.values())]
            footprint = Footprint(params.parameters, known)
            for scope, owner, value in _nonstandard_state(optimizers, params, self._catalog, has_other_owners):
                for path, tensor in _tensors_in(value, scope, 0):
                    if owner is not _WHOLE_OPTIMIZER or footprint.claim(tensor):
                        add(
                            _scope_name(path or "state"),
                            owner if isinstance(owner, int) else params.other(owner),
                            tensor,
                        )
        for scope in scattered:
            by_scope[scope] = TensorGroup(scope, np.array(list(scattered[scope])), list(scattered[scope].values()))
        groups: list[TensorGroup] = []
        for group in by_scope.values():
            groups += decoded(group, optimizers, params.parameters)
        return groups


@lru_cache(256)
def _scope_name(key: Any) -> str:
    """Return the scope name for a state key, prefixed with `state.` if it would clash with a built-in scope."""
    return f"state.{key}" if key in (GRAD, PARAM_PRE, PARAM_POST) else str(key)


def _state_mappings(optimizers: Sequence[Any]) -> dict[int, Mapping[Any, Any]]:
    """Return the optimizers' `state` mappings, by their ids."""
    states: list[Mapping[Any, Any]] = []
    for state in map(getattr, optimizers, repeat("state"), repeat(None)):
        if type(state) is defaultdict or isinstance(state, Mapping):
            states += (state,)
    return dict(zip(map(id, states), states, strict=True))


def _nonstandard_state(
    optimizers: Sequence[Any], params: ParameterList, catalog: Catalog, has_other_owners: bool
) -> Iterator[tuple[str, int | QualifiedName, Any]]:
    """Yield the (scope, owner, value) of optimizer state that is not stored under a parameter in `state`.

    Such state is kept for each module, for all parameters at once, or in an attribute or a parameter group.
    """
    places: dict[int, int] = {}

    def owner(key: Any) -> int | QualifiedName | None:
        """Return the parameter index or module name for a key that is a module, a parameter or its id, or else None."""
        if isinstance(key, torch.nn.Module):
            return catalog.module_name(key) or next((owner(tensor) for tensor in key.parameters()), None)
        if not places:
            places.update({id(tensor): place for place, tensor in enumerate(params.parameters)})
        return places.get(key if isinstance(key, int) else id(key))

    for state in _state_mappings(optimizers).values() if has_other_owners else ():
        for key, value in list(state.items()):
            if not isinstance(key, torch.Tensor):
                place = owner(key)
                yield ("", place, value) if place is not None else (str(key), _WHOLE_OPTIMIZER, value)
    for optimizer in (candidate for candidate in optimizers if not type(candidate).__module__.startswith("torch.")):
        groups = own_groups(optimizer) or [group for member in optimizers for group in own_groups(member)]
        listed = [tensor for group in groups for tensor in group["params"]]
        names = {fqn.name: place for place, fqn in enumerate(params.fqns[: len(params.parameters)])}
        for name, attribute in attributes(optimizer).items():
            if name in _STANDARD_ATTRIBUTES or not isinstance(attribute, torch.Tensor | dict | list | tuple):
                continue
            pairs = list(attribute.items()) if isinstance(attribute, dict) else []
            if isinstance(attribute, list | tuple) and len(attribute) == len(listed):
                pairs = list(zip(listed, attribute, strict=True))
            owners = [names.get(key) if isinstance(key, str) else owner(key) for key, _ in pairs]
            if pairs and None not in owners:
                yield from (
                    (name, place, value)
                    for place, (_, value) in zip(owners, pairs, strict=True)
                    if place is not None and owner(value) is None
                )
            elif id(attribute) not in _state_mappings(optimizers) and not any(attribute is group for group in groups):
                yield from (
                    (path, _WHOLE_OPTIMIZER, tensor)
                    for path, tensor in _tensors_in(attribute, name, _MAX_DEPTH - 2)
                    if owner(tensor) is None
                )
        for index, group in enumerate(own_groups(optimizer)):
            extras = ((key, value) for key, value in group.items() if key not in ("params", "lr", "betas", "step"))
            yield from (
                (f"group{index}.{key}", _WHOLE_OPTIMIZER, value)
                for key, value in extras
                if isinstance(value, torch.Tensor)
            )


def _tensors_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor nested in `value`, with its dotted path. Nested parameters and modules are skipped."""
    if isinstance(value, torch.Tensor) and not (depth and isinstance(value, torch.nn.Parameter)):
        yield path, value
    elif depth < _MAX_DEPTH and not isinstance(value, _UNSEARCHED_TYPES) and value is not None:
        if isinstance(value, Mapping):
            items = list(value.items())
        else:
            items = list(enumerate(value) if isinstance(value, Sequence) else attributes(value).items())
        for index, (key, inner) in enumerate(items):
            label = key if isinstance(key, str | int) else index
            yield from _tensors_in(inner, f"{path}.{label}" if path else str(label), depth + 1)
