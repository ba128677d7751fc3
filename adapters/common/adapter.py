"""The `Adapter` that each framework supplies, and the search for the framework that the user's objects belong to."""

import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.common.framework import Framework
from trainprobe.core.errors import SettingsError
from trainprobe.core.frameworks import FRAMEWORKS
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.runtime.hooks import StepHooks
from trainprobe.core.runtime.schedule import MonitorClasses
from trainprobe.endings.platform import Platform
from trainprobe.replay.passes import Replayer

_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 1000


@dataclass(frozen=True)
class Adapter:
    """Everything that a session needs from one framework."""

    framework: Framework
    monitors: MonitorClasses
    # Builds the step hooks, given an optimizer, its label, the catalog and the `exact` setting.
    hooks_of: Callable[[Any, str, Catalog, bool], list[StepHooks]]
    make_replayer: Callable[[MonitorContext, bool], Replayer]
    platform: Platform

    def follow(self, model: Any, optimizer: Any, exact: bool) -> list[StepHooks]:
        """Build the step hooks of each optimizer given to `attach`, without installing them.

        Raise `SettingsError` if neither the model nor the optimizers have a parameter to record.
        """
        catalog = Catalog(self.framework, model)
        if isinstance(optimizer, Mapping) and all(isinstance(key, self.framework.tensor_type) for key in optimizer):
            optimizer = self.framework.combine_optimizers([*optimizer.values()]) or [*optimizer.values()]
        all_hooks = [
            hooks
            for label, member in _labelled_optimizers(optimizer)
            for hooks in self.hooks_of(member, label, catalog, exact)
        ]
        views = (hooks.source.optimizer for hooks in all_hooks)
        if not any(view.recorded_parameters().parameters or view.groups() for view in views):
            raise SettingsError("model: there is no parameter to record, in the model or in the optimizer")
        return all_hooks


def _labelled_optimizers(optimizer: Any) -> list[tuple[str, Any]]:
    """Return a (label, optimizer) pair for one optimizer, or for each in a list or dict of them."""
    if isinstance(optimizer, Mapping):
        pairs = [(str(key), member) for key, member in optimizer.items()]
    elif isinstance(optimizer, list | tuple):
        pairs = [(str(index), member) for index, member in enumerate(optimizer)]
    else:
        return [("0", optimizer)]
    if not pairs or any(member is None for _, member in pairs):
        raise SettingsError("optimizer: the list or dict is empty, or holds None")
    if len({id(member) for _, member in pairs}) < len(pairs) or len(dict(pairs)) < len(pairs):
        raise SettingsError("optimizer: the same optimizer or key is given twice")
    return pairs


def adapter_named(name: str) -> Adapter:
    """Import and return the adapter of the framework `name`: "torch" or "mindspore"."""
    adapter: Adapter = importlib.import_module(f"trainprobe.adapters.{name}.adapter").ADAPTER
    return adapter


def settled(model: Any) -> Any:
    """Return `model` with each iterator in it, such as `named_parameters()`, turned into a list that can be reread."""
    if isinstance(model, Iterator):
        return [settled(item) for item in model]
    if type(model) is dict:
        return {key: settled(value) for key, value in model.items()}
    return [settled(item) for item in model] if type(model) is list else model


def adapter_of(model: Any, optimizer: Any) -> Adapter:
    """Return the adapter of the framework that the model and optimizer, or the objects inside them, belong to."""
    imported = [name for name in FRAMEWORKS if name in sys.modules]
    framework_names = {_framework_name_of(argument, imported) for argument in (model, optimizer)} - {None}
    if len(framework_names) > 1:
        raise SettingsError("model and optimizer belong to different frameworks")
    if not framework_names:
        type_names = f"got {type(model).__name__} and {type(optimizer).__name__}"
        raise SettingsError(f"model and optimizer: expected those of PyTorch or MindSpore, {type_names}")
    return adapter_named(str(framework_names.pop()))


def _framework_name_of(user_object: Any, imported: Sequence[str]) -> str | None:
    """Return the name of the framework that `user_object` or an object inside it belongs to, or None."""
    level = [user_object]
    for _ in range(_SEARCH_DEPTH + 1):
        for item, name in itertools.product(level, imported):
            if any(cls.__module__.partition(".")[0] == name for cls in type(item).__mro__):
                return str(name)
        level = [inner for item in level for inner in itertools.islice(_objects_inside(item), _SEARCH_WIDTH)]
    return None


def _objects_inside(item: Any) -> Iterable[Any]:
    """Return the objects one level inside `item`: its values, elements, parameters or attributes."""
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, Iterable) and not isinstance(item, str | bytes | Iterator) and not hasattr(item, "shape"):
        return item
    for method in ("named_parameters", "parameters"):
        if callable(getattr(item, method, None)) and not isinstance(item, type):
            return [settled(getattr(item, method)())]
    return [] if isinstance(item, type(sys)) else getattr(item, "__dict__", {}).values()
