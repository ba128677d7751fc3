"""All that one framework supplies, and finding the one that the user's objects belong to."""

import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.common.framework import Framework
from trainprobe.core.errors import SettingsError
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.core.runtime.hooks import StepHooks
from trainprobe.core.runtime.schedule import MonitorClasses
from trainprobe.endings.platform import Platform
from trainprobe.replay.passes import Replayer

_NAMES = ("torch", "mindspore")
_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 1000


@dataclass(frozen=True)
class Adapter:
    framework: Framework
    monitors: MonitorClasses
    hooks_of: Callable[[Any, str, Catalog, bool], list[StepHooks]]  # from an optimizer, its label, and `exact`
    make_replayer: Callable[[MonitorContext, bool], Replayer]
    platform: Platform

    def follow(self, model: Any, optimizer: Any, exact: bool) -> list[StepHooks]:
        """For the first two arguments of `attach`. Nothing is installed yet."""
        catalog = Catalog(self.framework, model)
        if isinstance(optimizer, Mapping) and all(isinstance(key, self.framework.tensor_type) for key in optimizer):
            optimizer = self.framework.as_one([*optimizer.values()]) or [*optimizer.values()]
        followed = [hooks for label, one in _labelled(optimizer) for hooks in self.hooks_of(one, label, catalog, exact)]
        views = (hooks.source.optimizer for hooks in followed)
        if not any(view.recorded_parameters().parameters or view.groups() for view in views):
            raise SettingsError("model: there is no parameter to record, in the model or in the optimizer")
        return followed


def _labelled(optimizer: Any) -> list[tuple[str, Any]]:
    if isinstance(optimizer, Mapping):
        pairs = [(str(key), one) for key, one in optimizer.items()]
    elif isinstance(optimizer, list | tuple):
        pairs = [(str(index), one) for index, one in enumerate(optimizer)]
    else:
        return [("0", optimizer)]
    if not pairs or any(one is None for _, one in pairs):
        raise SettingsError("optimizer: the list or dict is empty, or holds None")
    if len({id(one) for _, one in pairs}) < len(pairs) or len(dict(pairs)) < len(pairs):
        raise SettingsError("optimizer: the same optimizer or key is given twice")
    return pairs


def adapter_named(name: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"trainprobe.adapters.{name}.adapter").ADAPTER
    return adapter


def settled(model: Any) -> Any:
    """`model`, with a generator such as `named_parameters()` turned into a list that can be read twice."""
    if isinstance(model, Iterator):
        return [settled(item) for item in model]
    if type(model) is dict:
        return {key: settled(value) for key, value in model.items()}
    return [settled(item) for item in model] if type(model) is list else model


def adapter_of(model: Any, optimizer: Any) -> Adapter:
    """That of the classes found in or just behind the user's objects."""
    loaded = [name for name in _NAMES if name in sys.modules]
    found = {_search(given, loaded) for given in (model, optimizer)} - {None}
    if len(found) > 1:
        raise SettingsError("model and optimizer belong to different frameworks")
    if not found:
        given = f"got {type(model).__name__} and {type(optimizer).__name__}"
        raise SettingsError(f"model and optimizer: expected those of PyTorch or MindSpore, {given}")
    return adapter_named(str(found.pop()))


def _search(given: Any, loaded: Sequence[str]) -> str | None:
    level = [given]
    for _ in range(_SEARCH_DEPTH + 1):
        for item, name in itertools.product(level, loaded):
            if any(kind.__module__.partition(".")[0] == name for kind in type(item).__mro__):
                return str(name)
        level = [inner for item in level for inner in itertools.islice(_contents(item), _SEARCH_WIDTH)]
    return None


def _contents(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, Iterable) and not isinstance(item, str | bytes | Iterator) and not hasattr(item, "shape"):
        return item
    for method in ("named_parameters", "parameters"):
        if callable(getattr(item, method, None)) and not isinstance(item, type):
            return [settled(getattr(item, method)())]
    return [] if isinstance(item, type(sys)) else getattr(item, "__dict__", {}).values()
