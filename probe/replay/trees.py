"""Nested tuples, lists, dicts and dataclasses that hold tensors: copying them, and storing them without pickle."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

_DEEPEST = 16
_SCALARS = (bool, int, float, str, type(None))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a dict, a dataclass or a PyTorch Geometric graph, or None for any other value."""
    if isinstance(value, dict | UserDict):
        return dict(dict.items(value if isinstance(value, dict) else value.data))
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    if any(kind.__module__.startswith("torch_geometric.data") for kind in type(value).__mro__[:4]):
        return dict(value.to_dict())
    return None


def map_leaves(value: Any, kinds: type | tuple[type, ...], function: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copy a nested structure, replacing each leaf of the given types by `function(leaf)`.

    An object of an unknown class is shared, not copied.
    """
    if isinstance(value, kinds):
        return function(value)
    if isinstance(value, _SCALARS) or depth > _DEEPEST:
        return value
    if type(value) is dict:
        return {key: map_leaves(inner, kinds, function, depth + 1) for key, inner in value.items()}
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        items = [map_leaves(inner, kinds, function, depth + 1) for inner in value]
        return tuple.__new__(type(value), items) if isinstance(value, tuple) else items
    if (fields := _fields(value)) is None:
        return value
    result = copy.copy(value)
    for key, inner in fields.items():
        put = type(result).__setitem__ if hasattr(result, "__setitem__") else object.__setattr__
        if (new := map_leaves(inner, kinds, function, depth + 1)) is not inner:
            put(result, key, new)
    return result


def leaves(value: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    """Return all leaves of the given types in a nested structure."""
    matches: list[Any] = []

    def note(leaf: Any) -> Any:
        matches.append(leaf)
        return leaf

    map_leaves(value, kinds, note)
    return matches


def encoded(value: Any, tensor_type: type) -> tuple[Any, dict[str, Any]]:
    """Split a nested structure into a JSON-serialisable outline and a dict of its tensors, keyed by their paths."""
    tensors: dict[str, Any] = {}

    def outline(inner: Any, path: tuple[str, ...]) -> Any:
        """Return the outline of one value, and add the tensors in it to `tensors`."""
        if isinstance(inner, tensor_type):
            key = "/".join(path)
            while key in tensors:
                key += "'"
            tensors[key] = inner
            return {"tensor": key}
        if isinstance(inner, np.generic | np.ndarray) and inner.dtype.kind in "biuf":
            return (
                inner.item() if isinstance(inner, np.generic) else {"array": inner.tolist(), "dtype": inner.dtype.name}
            )
        if isinstance(inner, _SCALARS):
            return inner
        if isinstance(inner, list | tuple) and len(path) < _DEEPEST:
            items = [outline(item, (*path, str(index))) for index, item in enumerate(inner)]
            return {"tuple": items} if isinstance(inner, tuple) else items
        if len(path) < _DEEPEST and (fields := _fields(inner)) is not None:
            return {"dict": [[outline(key, path), outline(item, (*path, str(key)))] for key, item in fields.items()]}
        return {"unsaved": f"{'/'.join(path)} (a {type(inner).__name__})"}

    return outline(value, ()), tensors


def decoded(outline: Any, tensors: Mapping[str, Any], unsaved: list[str]) -> Any:
    """Rebuild the structure that `encoded` split. What could not be stored becomes None, and is listed in `unsaved`."""
    match outline:
        case list():
            return [decoded(item, tensors, unsaved) for item in outline]
        case {"tensor": key}:
            return tensors[key]
        case {"tuple": items}:
            return tuple(decoded(items, tensors, unsaved))
        case {"dict": pairs}:
            return dict(decoded(pairs, tensors, unsaved))
        case {"array": values, "dtype": dtype}:
            return np.array(values, dtype)
        case {"unsaved": description}:
            unsaved.append(description)
            return None
    return outline
