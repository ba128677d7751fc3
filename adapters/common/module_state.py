"""What modules have beside their parameters: settings and buffers."""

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

_ALWAYS_READ = 1 << 16  # elements. PyTorch does not count a batch norm's changes to its statistics
_SETTINGS = (
    *("eps", "momentum", "p", "negative_slope", "approximate", "padding_idx", "num_groups", "dim", "scale"),
    *("kernel_size", "stride", "dilation", "groups", "padding", "pad_mode", "ceil_mode", "count_include_pad"),
    *("num_heads", "batch_first", "norm_first", "mode", "align_corners"),
)
_OTHER_NAMES = {"epsilon": "eps", "variance_epsilon": "eps", "group": "groups", "axis": "dim"}
_call, _values = methodcaller("__call__"), methodcaller("values")


def _settings(module: Any) -> dict[str, str]:
    """Only known names are taken, since another attribute may hold the user's data."""
    own, kind = vars(module), type(module).__name__
    found = {_OTHER_NAMES.get(name, name): own[name] for name in (*_OTHER_NAMES, *_SETTINGS) if name in own}
    if "LeakyReLU" in kind and "alpha" in own:
        found["negative_slope"] = own["alpha"]
    if found.get("pad_mode") == "same":  # MindSpore then ignores the padding
        found["padding"] = "same"
    if found.get("p") is None and isinstance(own.get("keep_prob"), numbers.Real):
        found["p"] = 1 - own["keep_prob"]
    return {name: text for name, value in found.items() if (text := _text(value)) is not None}


def _text(value: Any) -> str | None:
    if isinstance(value, tuple | list) and 0 < len(value) <= 6 and all(isinstance(one, int) for one in value):
        return str(value[0] if len(set(value)) == 1 else tuple(value))
    if isinstance(value, bool | str):
        return str(value).lower()[:20]
    return f"{float(value):.6g}" if isinstance(value, numbers.Real) else None


class ModuleState:
    def __init__(self, framework: Framework, modules: Sequence[NamedModule]) -> None:
        self._framework, self._modules = framework, modules
        self._roots = {id(one.root()): one for one in reversed(modules)}
        # A module that has no buffer at first is not asked again, which would cost each step of each model.
        self._by_id = {
            id(module): named
            for named in modules
            if (module := named.module()) is not None and framework.buffers(module)
        }
        self._holders = [named.module for named in self._by_id.values()]
        self._listing: object = None  # the ids and keys of the buffers that the next four describe
        self._fqns: list[QualifiedName] = []
        self._wanted: list[bool] = []
        self._large_ones: list[tuple[int, QualifiedName]] = []
        self._has_lazy = False
        self._names: dict[tuple[int, str], QualifiedName] = {}
        self._large: dict[QualifiedName, tuple[weakref.ref[Any], object]] = {}

    def _is_root(self, named: NamedModule) -> bool:
        return self._roots.get(id(named.root())) is named

    def rows(self) -> list[ModuleRow]:
        rows = []
        for named in self._modules:
            if (module := named.module()) is not None:
                kind = f"{type(module).__module__}.{type(module).__qualname__}"
                training = bool(module.training) if self._framework.depends_on_mode(module) else None
                where = named.fqn.vpp_stage, named.fqn.name
                rows.append(ModuleRow(*where, kind, self._is_root(named), training, _settings(module)))
        return rows

    def buffers(self) -> tuple[list[QualifiedName], list[Any]]:
        modules = [*map(_call, self._holders)]
        if NoneType in map(type, modules):
            self._holders = [reference for reference in self._holders if reference() is not None]
            return self.buffers()
        tables = [*map(self._framework.buffers, modules)]
        tensors = [*chain.from_iterable(map(_values, tables))]
        if (listing := ([*map(id, tensors)], [*map(tuple, tables)])) != self._listing:
            self._sort(modules, tables)
            self._listing = None if self._has_lazy else listing
        wanted = self._wanted
        for position, fqn in self._large_ones:
            wanted[position] = self._has_changed(fqn, tensors[position])
        return [*compress(self._fqns, wanted)], [*compress(tensors, wanted)]

    def _sort(self, modules: Sequence[Any], tables: Sequence[Mapping[str, Any]]) -> None:
        """Name the buffers, and tell those that are always read from the large ones and those with no values."""
        self._fqns, self._wanted, self._large_ones, self._has_lazy = [], [], [], False
        for module, table in zip(modules, tables, strict=True):
            named = self._by_id[id(module)]
            for key, tensor in table.items():
                fqn = self._names.get((id(module), key)) or replace(named.fqn, name=named.prefix + key)
                self._names[id(module), key] = fqn
                shape = None if tensor is None else self._framework.shape_of(tensor)
                if shape is not None and math.prod(shape) > _ALWAYS_READ:
                    self._large_ones.append((len(self._fqns), fqn))
                self._fqns.append(fqn)
                self._wanted.append(shape is not None)
                self._has_lazy |= shape is None and tensor is not None

    def _has_changed(self, fqn: QualifiedName, tensor: Any) -> bool:
        known, self._large[fqn] = self._large.get(fqn), (weakref.ref(tensor), self._framework.changes(tensor))
        return known is None or known[0]() is not tensor or known[1] != self._large[fqn][1]
