"""Finds the "entries" of a model: the modules that the program calls with its batches.

To hook every module's call costs too much for every step, so that is done in the first steps only. They show which
modules the program itself calls, and which layer each field reaches. After that, only the entries are watched.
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

# matches the names of position and segment embeddings
_NON_TOKEN_EMBEDDING = re.compile(r"pos|wpe|type|segment", re.IGNORECASE)


class ModuleAccess(ABC):
    """Hooks and inspects a framework's modules, so that the entries can be found."""

    @abstractmethod
    def watch(self, kinds: Collection[type] | None) -> Callable[[], None]:
        """Report calls of modules of these classes, or of all if None, to the monitor. Return an undo function."""

    @abstractmethod
    def inner(self, module: Any) -> Any:
        """Return the module whose calls this wrapper hides, as a compiled wrapper does, or None."""

    @abstractmethod
    def contents(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the module's direct parameters and its direct children, each by name."""

    @abstractmethod
    def depends_on_mode(self, module: Any) -> bool: ...

    @abstractmethod
    def forward_of(self, module: Any) -> Any: ...

    @abstractmethod
    def language_of(self, module: Any, access: DataAccess) -> Language: ...


@dataclass(eq=False)
class Entry:
    """A module that the program calls with batches, and what has been learnt of how it uses them."""

    named: NamedModule
    is_root: bool
    optimizers: frozenset[str]  # the labels of those that train it
    arguments: tuple[str, ...]  # the names of its positional arguments
    # whether it behaves differently in training and in evaluation mode
    mode_matters: bool
    layers: dict[str, str] = field(default_factory=dict)  # by field, the first layer that takes it
    # the embedding's rows, by field of tokens. The key None is for tokens that are no field
    vocabularies: dict[str | None, int] = field(default_factory=dict)
    newest: str | None = None  # the field whose layer was the last module to be called
    normalised: set[str] = field(default_factory=set)  # the fields whose layer a norm follows
    pools: bool = False  # whether a sequence of tokens passes through a single vector
    tokens: TokenReader | None = None  # set once the module has been given something like tokens


class Entries:
    """Finds a model's entries, and holds them."""

    def __init__(self, modules: ModuleAccess, access: DataAccess) -> None:
        self._modules, self._access = modules, access
        self.known: dict[int, NamedModule] = {}  # every module, while they are all watched
        self.found: dict[int, tuple[Callable[[], Any], Entry]] = {}  # by the id of the module or its wrapper
        self._trained_ids: dict[str, set[int]] = {}
        self._roots: dict[int, NamedModule] = {}

    def open(self, sources: Sequence[Source]) -> None:
        """Start a search, during which the calls of all modules are looked at."""
        self._trained_ids = {source.label: _trained_parameter_ids(source) for source in sources}
        self.known = {id(named.module()): named for source in reversed(sources) for named in source.model.modules()}
        self._roots = {id(named.root()): named for named in reversed(self.known.values()) if named.root() is not None}
        self.found = {key: pair for key, pair in self.found.items() if pair[0]() is not None}
        for _, entry in self.found.values():
            entry.optimizers = self._optimizers_training(_subtree(self._modules, entry.named.module()))

    def keep_optimizers(self, labels: Collection[str]) -> None:
        """Keep only these optimizers. An entry whose own optimizers are all gone is assigned to all that remain."""
        for _, entry in self.found.values():
            entry.optimizers = entry.optimizers.intersection(labels) or frozenset(labels)

    def close(self) -> set[type]:
        """End the search, and return the classes of the entries. Every root module counts as an entry."""
        for key, named in self.known.items():
            if key not in self.found and self._is_root(named):
                self.add(named.module(), named)
        self.known = {}
        return {type(module) for reference, _ in self.found.values() if (module := reference()) is not None}

    def named(self, module: Any) -> NamedModule | None:
        """Return the model's record of a module, looking through wrappers. Return None outside a search."""
        while module is not None:
            if (named := self.known.get(id(module))) is not None and named.module() is module:
                return named
            module = self._modules.inner(module)
        return None

    def takes_batches(self, module: Any) -> bool:
        """Return whether the module is an entry or the root of a model."""
        return id(module) in self.found or ((named := self.named(module)) is not None and self._is_root(named))

    def admit(self, module: Any, named: NamedModule, first: Any) -> Entry | None:
        """Make an entry of a module that the program calls from outside any other, and return it.

        Return None if the module seems to be one layer of many, or the loss. `first` is its first tensor argument.
        """
        if not self._is_root(named):
            if first is None or self._access.has_history(first):
                return None
            tree = _subtree(self._modules, named.module())
            is_layer_in_validation = len(tree) == 1 and not self._access.gives_gradients(module)
            if is_layer_in_validation or not any(self._modules.contents(submodule)[0] for submodule in tree):
                return None
        return self.add(module, named)

    def add(self, module: Any, named: NamedModule) -> Entry:
        """Register the module as an entry, and return the entry."""
        tree = _subtree(self._modules, named.module())
        mode_matters = any(map(self._modules.depends_on_mode, tree))
        entry = Entry(
            named,
            self._is_root(named),
            self._optimizers_training(tree),
            self._positional_names(named.module()),
            mode_matters,
        )
        self.found[id(module)] = weakref.ref(module), entry
        return entry

    def trace(self, entry: Entry, given: dict[Hashable, Field], named: NamedModule, first: Any) -> None:
        """Learn how an entry uses its fields from a module inside it, whose first tensor argument is `first`.

        This notes each field's first layer, whether a norm follows, the size of the vocabulary, and whether tokens are
        pooled. `given` has the entry's fields, by their memory.
        """
        if entry.newest is not None and "Norm" in type(named.module()).__name__:
            entry.normalised.add(entry.newest)
            entry.layers.pop(entry.newest, None)
        entry.newest = None
        weights = (weight for weight in self._modules.contents(named.module())[0].values() if weight is not None)
        shapes = [self._access.field("", weight).shape for weight in weights]
        if not (rows := next((shape[0] for shape in shapes if len(shape) > 1), None)):
            return
        layer_input, source = self._access.field("", first), given.get(self._access.memory_of(first))
        tokens = [ids for ids in given.values() if not ids.is_float and len(ids.shape) == 2 and ids.shape[1] > 1]
        if source is not None and source.name not in (*entry.layers, *entry.normalised):
            entry.layers[source.name], entry.newest = named.fqn.name, source.name if source.is_float else None
        if (
            not layer_input.is_float
            and not _NON_TOKEN_EMBEDDING.search(named.fqn.name.rpartition(".")[2])
            and any(math.prod(layer_input.shape) == math.prod(token_field.shape) for token_field in tokens)
        ):
            key = None if source is None else source.name
            entry.vocabularies[key] = max(entry.vocabularies.get(key, 0), rows)
        elif layer_input.is_float and len(layer_input.shape) == 2:
            entry.pools |= any(
                layer_input.shape[0] in ids.shape and layer_input.shape[0] < math.prod(ids.shape) for ids in tokens
            )

    def _is_root(self, named: NamedModule) -> bool:
        """Return whether this is the outermost module of a model, wrappers not counted."""
        return self._roots.get(id(named.root())) is named

    def _optimizers_training(self, tree: list[Any]) -> frozenset[str]:
        """Return the labels of the optimizers that train any of these modules, or all labels if none does."""
        ids = {id(weight) for module in tree for weight in self._modules.contents(module)[0].values()}
        return frozenset(
            [label for label, trained in self._trained_ids.items() if not trained.isdisjoint(ids)] or self._trained_ids
        )

    def _positional_names(self, module: Any) -> tuple[str, ...]:
        """Return the names of the parameters of the module's forward method that can be passed by position."""
        try:
            parameters = inspect.signature(self._modules.forward_of(module)).parameters.values()
        except (TypeError, ValueError, AttributeError):  # compiled to TorchScript, or a container
            return ()
        return tuple(parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD)


def _trained_parameter_ids(source: Source) -> set[int]:
    params = source.model.parameters()
    return {
        id(parameter) for parameter, fqn in zip(params.parameters, params.fqns, strict=True) if fqn.group is not None
    }


def _subtree(modules: ModuleAccess, module: Any) -> list[Any]:
    """Return the module and all its descendants, breadth first."""
    tree, seen = [] if module is None else [module], {id(module)}
    for parent in tree:
        children = [
            child for child in modules.contents(parent)[1].values() if child is not None and id(child) not in seen
        ]
        seen.update(map(id, children))
        tree += children
    return tree
