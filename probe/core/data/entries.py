"""The modules through which batches enter a model.

To see every module's call costs too much for every step. So that is done in the first steps only. They show which
modules the program itself calls, and which layer each field reaches. After that, only those modules are watched.
"""

import inspect
import math
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainprobe.core.data.access import DataAccess, Field
from trainprobe.core.data.language import Language
from trainprobe.core.data.tokens import TokenReader
from trainprobe.core.source import NamedModule, Source

_OF_PLACES = re.compile(r"pos|wpe|type|segment", re.IGNORECASE)  # embeddings of other things than tokens


class ModuleAccess(ABC):
    """What finding them needs of a framework."""

    @abstractmethod
    def watch(self, kinds: Collection[type] | None) -> Callable[[], None]:
        """Have the monitor told of calls of modules of these classes, or of all. Returns what undoes that."""

    @abstractmethod
    def inner(self, module: Any) -> Any:
        """The module that this one hides the calls of, as a compiled wrapper does. Otherwise None."""

    @abstractmethod
    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its own parameters and children."""

    @abstractmethod
    def depends_on_mode(self, module: Any) -> bool: ...

    @abstractmethod
    def forward_of(self, module: Any) -> Any: ...

    @abstractmethod
    def language_of(self, module: Any, access: DataAccess) -> Language: ...


@dataclass(eq=False)
class Entry:
    named: NamedModule
    is_root: bool
    optimizers: frozenset[str]  # the labels of those that train it
    arguments: tuple[str, ...]  # the names of the positional ones
    mode_matters: bool
    layers: dict[str, str] = field(default_factory=dict)  # by field
    vocabularies: dict[str | None, int] = field(default_factory=dict)  # by field of tokens; None for others' tokens
    newest: str | None = None  # the field whose layer was the last module to be called
    normalised: set[str] = field(default_factory=set)  # the fields whose layer a norm follows
    pools: bool = False  # whether a sequence of tokens passes through a single vector
    tokens: TokenReader | None = None  # once it has been given something like tokens


class Entries:
    def __init__(self, modules: ModuleAccess, access: DataAccess) -> None:
        self._modules, self._access = modules, access
        self.known: dict[int, NamedModule] = {}  # every module, while they are all watched
        self.found: dict[int, tuple[Callable[[], Any], Entry]] = {}  # by the id of the module or its wrapper
        self._held: dict[str, set[int]] = {}
        self._tops: dict[int, NamedModule] = {}

    def open(self, sources: Sequence[Source]) -> None:
        """Start to look at every call."""
        self._held = {source.label: _trained_by(source) for source in sources}
        self.known = {id(one.module()): one for source in reversed(sources) for one in source.model.modules()}
        self._tops = {id(one.root()): one for one in reversed(self.known.values()) if one.root() is not None}
        self.found = {key: pair for key, pair in self.found.items() if pair[0]() is not None}
        for _, entry in self.found.values():
            entry.optimizers = self._trainers(_subtree(self._modules, entry.named.module()))

    def keep_optimizers(self, labels: Collection[str]) -> None:
        """The batches of a module whose own optimizers are gone go with the others' steps."""
        for _, entry in self.found.values():
            entry.optimizers = entry.optimizers.intersection(labels) or frozenset(labels)

    def close(self) -> set[type]:
        """Returns the classes to watch from now on."""
        for key, named in self.known.items():
            if key not in self.found and self._is_root(named):
                self.add(named.module(), named)
        self.known = {}
        return {type(module) for reference, _ in self.found.values() if (module := reference()) is not None}

    def named(self, module: Any) -> NamedModule | None:
        while module is not None:
            if (named := self.known.get(id(module))) is not None and named.module() is module:
                return named
            module = self._modules.inner(module)
        return None

    def takes_batches(self, module: Any) -> bool:
        return id(module) in self.found or ((named := self.named(module)) is not None and self._is_root(named))

    def admit(self, module: Any, named: NamedModule, first: Any) -> Entry | None:
        """The program calls this module from outside any other. It may as well be one layer of many, or the loss."""
        if not self._is_root(named):
            if first is None or self._access.has_history(first):
                return None
            tree = _subtree(self._modules, named.module())
            is_layer_in_validation = len(tree) == 1 and not self._access.gives_gradients(module)
            if is_layer_in_validation or not any(self._modules.contents(one)[0] for one in tree):
                return None
        return self.add(module, named)

    def add(self, module: Any, named: NamedModule) -> Entry:
        tree = _subtree(self._modules, named.module())
        matters = any(map(self._modules.depends_on_mode, tree))
        entry = Entry(named, self._is_root(named), self._trainers(tree), self._arguments(named.module()), matters)
        self.found[id(module)] = weakref.ref(module), entry
        return entry

    def trace(self, entry: Entry, given: dict[Hashable, Field], named: NamedModule, first: Any) -> None:
        """Within a call of `entry`, a module gets the tensor `first`. `given` has the fields, by their memory."""
        if entry.newest is not None and "Norm" in type(named.module()).__name__:
            entry.normalised.add(entry.newest)
            entry.layers.pop(entry.newest, None)
        entry.newest = None
        weights = (weight for weight in self._modules.contents(named.module())[0].values() if weight is not None)
        shapes = [self._access.field("", weight).shape for weight in weights]
        if not (rows := next((shape[0] for shape in shapes if len(shape) > 1), None)):
            return
        taken, source = self._access.field("", first), given.get(self._access.memory_of(first))
        tokens = [ids for ids in given.values() if not ids.is_float and len(ids.shape) == 2 and ids.shape[1] > 1]
        if source is not None and source.name not in (*entry.layers, *entry.normalised):
            entry.layers[source.name], entry.newest = named.fqn.name, source.name if source.is_float else None
        if (
            not taken.is_float
            and not _OF_PLACES.search(named.fqn.name.rpartition(".")[2])
            and any(math.prod(taken.shape) == math.prod(one.shape) for one in tokens)
        ):
            key = None if source is None else source.name
            entry.vocabularies[key] = max(entry.vocabularies.get(key, 0), rows)
        elif taken.is_float and len(taken.shape) == 2:
            entry.pools |= any(taken.shape[0] in ids.shape and taken.shape[0] < math.prod(ids.shape) for ids in tokens)

    def _is_root(self, named: NamedModule) -> bool:
        """The outermost module of a model, wrappers not counted."""
        return self._tops.get(id(named.root())) is named

    def _trainers(self, tree: list[Any]) -> frozenset[str]:
        ids = {id(weight) for one in tree for weight in self._modules.contents(one)[0].values()}
        return frozenset([label for label, held in self._held.items() if not held.isdisjoint(ids)] or self._held)

    def _arguments(self, module: Any) -> tuple[str, ...]:
        try:
            parameters = inspect.signature(self._modules.forward_of(module)).parameters.values()
        except (TypeError, ValueError, AttributeError):  # compiled to TorchScript, or a container
            return ()
        return tuple(one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD)


def _trained_by(source: Source) -> set[int]:
    params = source.model.parameters()
    return {id(one) for one, fqn in zip(params.parameters, params.fqns, strict=True) if fqn.group is not None}


def _subtree(modules: ModuleAccess, module: Any) -> list[Any]:
    tree, seen = [] if module is None else [module], {id(module)}
    for one in tree:
        children = [child for child in modules.contents(one)[1].values() if child is not None and id(child) not in seen]
        seen.update(map(id, children))
        tree += children
    return tree
