"""Reads what modules have besides their parameters: settings and buffers."""

import math
import numbers
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from operator import methodcaller
from types import NoneType
from typing import Any

from trainprobe.adapters.common.framework import Framework
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.schema.model import ModuleRow
from trainprobe.core.source import NamedModule

_MAX_ALWAYS_READ = 1 << 16  # elements. PyTorch's version counter misses a batch norm's updates of its statistics
_SETTINGS = (
    *("eps", "momentum", "p", "negative_slope", "approximate", "padding_idx", "num_groups", "dim", "scale"),
    *("kernel_size", "stride", "dilation", "groups", "padding", "pad_mode", "ceil_mode", "count_include_pad"),
    *("num_heads", "batch_first", "norm_first", "mode", "align_corners"),
)
_SETTING_ALIASES = {"epsilon": "eps", "variance_epsilon": "eps", "group": "groups", "axis": "dim"}
_call, _values = methodcaller("__call__"), methodcaller("values")


def _settings(module: Any) -> dict[str, str]:
    """Return a module's hyperparameters, such as `eps` and `stride`, as text.

    Only known names are read, since another attribute may hold the user's data.
    """
    attributes, class_name = vars(module), type(module).__name__
    settings = {
        _SETTING_ALIASES.get(name, name): attributes[name]
        for name in (*_SETTING_ALIASES, *_SETTINGS)
        if name in attributes
    }
    if "LeakyReLU" in class_name and "alpha" in attributes:
        settings["negative_slope"] = attributes["alpha"]
    if settings.get("pad_mode") == "same":  # MindSpore then ignores the padding
        settings["padding"] = "same"
    if settings.get("p") is None and isinstance(attributes.get("keep_prob"), numbers.Real):
        settings["p"] = 1 - attributes["keep_prob"]
    return {name: text for name, value in settings.items() if (text := _setting_text(value)) is not None}


def _setting_text(value: Any) -> str | None:
    """Format a number, bool, string or short tuple of integers as text. Return None for anything else."""
    if isinstance(value, tuple | list) and 0 < len(value) <= 6 and all(isinstance(item, int) for item in value):
        return str(value[0] if len(set(value)) == 1 else tuple(value))
    if isinstance(value, bool | str):
        return str(value).lower()[:20]
    return f"{float(value):.6g}" if isinstance(value, numbers.Real) else None


class ModuleState:
    """The settings and buffers of the modules that are recorded with one optimizer."""

    def __init__(self, framework: Framework, modules: Sequence[NamedModule]) -> None:
        self._framework, self._modules = framework, modules
        self._roots = {id(named.root()): named for named in reversed(modules)}
        # A module with no buffer at first is never checked again: checking would add overhead to every step of every
        # model.
        self._by_id = {
            id(module): named
            for named in modules
            if (module := named.module()) is not None and framework.buffers(module)
        }
        self._buffer_owners = [named.module for named in self._by_id.values()]
        self._listing: object = None  # the ids and keys of the buffers that the next four attributes describe
        self._fqns: list[QualifiedName] = []
        self._should_read: list[bool] = []
        self._large_buffers: list[tuple[int, QualifiedName]] = []
        self._has_lazy = False
        self._names: dict[tuple[int, str], QualifiedName] = {}
        self._last_seen: dict[QualifiedName, tuple[weakref.ref[Any], object]] = {}

    def _is_root(self, named: NamedModule) -> bool:
        """Return whether this is the outermost module of its model."""
        return self._roots.get(id(named.root())) is named

    def rows(self) -> list[ModuleRow]:
        """Return a row with the name, class, training mode and settings of each module that is still alive."""
        rows = []
        for named in self._modules:
            if (module := named.module()) is not None:
                class_name = f"{type(module).__module__}.{type(module).__qualname__}"
                training = bool(module.training) if self._framework.depends_on_mode(module) else None
                stage_and_name = named.fqn.vpp_stage, named.fqn.name
                rows.append(ModuleRow(*stage_and_name, class_name, self._is_root(named), training, _settings(module)))
        return rows

    def buffers(self) -> tuple[list[QualifiedName], list[Any]]:
        """Return the buffers' names and tensors, except valueless ones and large ones unchanged since the last call."""
        modules = [*map(_call, self._buffer_owners)]
        if NoneType in map(type, modules):
            self._buffer_owners = [reference for reference in self._buffer_owners if reference() is not None]
            return self.buffers()
        buffer_dicts = [*map(self._framework.buffers, modules)]
        tensors = [*chain.from_iterable(map(_values, buffer_dicts))]
        if (listing := ([*map(id, tensors)], [*map(tuple, buffer_dicts)])) != self._listing:
            self._classify_buffers(modules, buffer_dicts)
            self._listing = None if self._has_lazy else listing
        should_read = self._should_read
        for position, fqn in self._large_buffers:
            should_read[position] = self._has_changed(fqn, tensors[position])
        return [*compress(self._fqns, should_read)], [*compress(tensors, should_read)]

    def _classify_buffers(self, modules: Sequence[Any], buffer_dicts: Sequence[Mapping[str, Any]]) -> None:
        """Name the buffers, and divide them into those always read, the large ones, and those without values."""
        self._fqns, self._should_read, self._large_buffers, self._has_lazy = [], [], [], False
        for module, buffer_dict in zip(modules, buffer_dicts, strict=True):
            named = self._by_id[id(module)]
            for key, tensor in buffer_dict.items():
                fqn = self._names.get((id(module), key)) or replace(named.fqn, name=named.prefix + key)
                self._names[id(module), key] = fqn
                shape = None if tensor is None else self._framework.shape_of(tensor)
                if shape is not None and math.prod(shape) > _MAX_ALWAYS_READ:
                    self._large_buffers.append((len(self._fqns), fqn))
                self._fqns.append(fqn)
                self._should_read.append(shape is not None)
                self._has_lazy |= shape is None and tensor is not None

    def _has_changed(self, fqn: QualifiedName, tensor: Any) -> bool:
        """Return whether a large buffer is new, replaced or modified since the last call, and remember its state."""
        previous, self._last_seen[fqn] = (
            self._last_seen.get(fqn),
            (weakref.ref(tensor), self._framework.changes(tensor)),
        )
        return previous is None or previous[0]() is not tensor or previous[1] != self._last_seen[fqn][1]
