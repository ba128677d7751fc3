"""Names for parameters, from whatever the user gave as `model`, and the parameter list of each optimizer."""

import gc
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import is_
from typing import Any

from trainprobe.adapters.common import masters
from trainprobe.adapters.common.framework import Framework
from trainprobe.adapters.common.module_state import ModuleState
from trainprobe.core.errors import SettingsError
from trainprobe.core.parameters import ParameterList, QualifiedName, same_objects
from trainprobe.core.schema import MASTER
from trainprobe.core.schema.model import ModuleRow
from trainprobe.core.source import Groups, ModelView, NamedModule

_DEEPEST = 8
_LOOKS = 4


@dataclass
class _Named:
    tensor: Any
    stage: int
    root: int
    names: list[str] = field(default_factory=list)
    owner: Callable[[], Any] | None = None  # the module that it belongs to
    fallback: str = ""  # for a tensor with no name that no optimizer holds


def _by_place(group: int, index: int) -> str:
    return f"group{group}.param{index}"


class Catalog:
    """Shared by the optimizers of one probe. It notices when the model or an optimizer gains or loses tensors.

    A parameter that no optimizer holds is recorded with the first optimizer that holds some of the same model.
    """

    def __init__(self, framework: Framework, model: Any, elsewhere: Collection[int] = ()) -> None:
        """`elsewhere` holds the ids of parameters that another catalog sees to."""
        self._framework, self._elsewhere = framework, elsewhere
        self._roots: list[tuple[str, int, Callable[[], Any]]] = []
        self._lock = threading.RLock()
        self._holders: dict[str, Callable[[], Groups]] = {}
        self._held: dict[str, Groups] = {}
        self._lists: dict[str, ParameterList] = {}
        self._named: dict[int, _Named] = {}
        self._modules: dict[int, QualifiedName] = {}
        self._called: dict[int, NamedModule] = {}
        self._watched: list[dict[str, Any]] = []
        self._contents: list[Any] = []
        self._moody: set[int] = set()  # the roots that have dropout or batch norm
        self._trained: dict[str, list[Callable[[], Any]]] = {}
        self.states: dict[str, ModuleState] = {}  # as of the latest parameter lists
        self._masters: dict[int, int] = {}  # by id, the weight that each of the optimizers' own copies stands for
        self._looks_left = 0  # for the copies that might stand for several
        if model is not None:
            self._take(model, "", 0, 0)
        self._scan()

    def view(self, label: str, groups: Callable[[], Groups]) -> "CatalogView":
        """Takes in one more optimizer."""
        self._holders[label] = groups
        self._lists.clear()
        return CatalogView(self, label)

    def parameters(self, label: str) -> ParameterList:
        with self._lock:
            groups, known = self._holders[label](), self._held.get(label, ())
            if not same_objects(self._contents, self._current_contents()):
                self._scan()
            elif [*map(len, groups)] != [*map(len, known)] or False in map(is_, chain(*groups), chain(*known)):
                self._lists.clear()
            if not self._lists:
                self._build()
            return self._lists[label]

    def step_ended(self) -> None:
        """Weights that began alike differ by now, so their master copies may be told apart."""
        if self._looks_left:
            self._looks_left -= 1
            self._lists.clear()

    def in_eval_mode(self, label: str) -> bool | None:
        """Whether each module that the optimizer trains is in eval mode; None if its model has no layer that cares."""
        if not (trained := self._trained.get(label)) or (first := trained[0]()) is None:
            return None
        if first.training:
            return False
        return not any(getattr(reference(), "training", False) for reference in trained)

    def modules(self) -> list[NamedModule]:
        """As of the latest parameter list, outermost first."""
        return list(self._called.values())

    def all_modules(self) -> list[Any]:
        """Wrappers too."""
        return [module for reference in self._walked if (module := reference()) is not None]

    def named_tensors(self) -> list[tuple[QualifiedName, Any]]:
        """The model's parameters, whichever optimizer holds them."""
        return [(QualifiedName(one.names[0], one.stage), one.tensor) for one in self._named.values() if one.names]

    def module_name(self, module: Any) -> QualifiedName | None:
        return self._modules.get(id(module))

    def _take(self, given: Any, prefix: str, stage: int, depth: int) -> None:
        """Split what the user gave into modules and single tensors."""
        framework = self._framework
        if depth > _DEEPEST:
            raise SettingsError(f"model: nested deeper than {_DEEPEST} levels at {prefix!r}")
        given = framework.model_in(given)
        if framework.is_module(given):
            self._roots.append((prefix, stage, weakref.ref(given)))  # a model may hold its own optimizer
        elif isinstance(given, framework.tensor_type):
            self._roots.append((prefix, stage, lambda: given))
        elif isinstance(given, Mapping):
            self._take_pairs(list(given.items()), prefix, stage, depth)
        elif callable(getattr(given, "named_parameters", None)):
            self._take(given.named_parameters(), prefix, stage, depth + 1)
        elif isinstance(given, Iterable) and not isinstance(given, str | bytes) and not hasattr(given, "shape"):
            items = list(given)
            if all(isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str) for item in items):
                self._take_pairs(items, prefix, stage, depth)
                return
            for index, item in enumerate(items):
                if isinstance(item, framework.tensor_type):
                    self._take(item, f"{prefix}{index}." if prefix else "", stage, depth + 1)
                else:
                    self._take(item, prefix, index, depth + 1)
        elif not self._take_attributes(given, prefix, stage, depth, set()):
            where = f" at {prefix[:-1]!r}" if prefix else ""
            raise SettingsError(
                f"model: expected {framework.name} modules or tensors, got {type(given).__name__}{where}"
            )

    def _take_pairs(self, pairs: Sequence[Any], prefix: str, stage: int, depth: int) -> None:
        names = [str(name).split(".") for name, _ in pairs]
        while names and all(len(parts) > 1 and parts[0] == "module" for parts in names):
            names = [parts[1:] for parts in names]
        for parts, (_, value) in zip(names, pairs, strict=True):
            name = self._framework.without_wrappers(".".join(parts))
            if value is not None:
                self._take(value, f"{prefix}{name}.", stage, depth + 1)

    def _take_attributes(self, given: Any, prefix: str, stage: int, depth: int, seen: set[int]) -> bool:
        """For a model that is a plain object: the modules and tensors behind its attributes."""
        framework, before = self._framework, len(self._roots)
        if framework.is_module(given) or isinstance(given, framework.tensor_type):
            self._take(given, prefix, stage, 0)
        elif depth < _DEEPEST and id(given) not in seen and not framework.is_optimizer(given):
            seen.add(id(given))
            if isinstance(given, Mapping):
                items: Iterable[tuple[Any, Any]] = given.items()
            elif isinstance(given, list | tuple):
                items = enumerate(given)
            else:
                items = () if isinstance(given, type | type(weakref)) else getattr(given, "__dict__", {}).items()
            for key, value in items:
                self._take_attributes(value, f"{prefix}{key}.", stage, depth + 1, seen)
        if not depth and callable(getattr(given, "parameters", None)):  # it says which tensors are parameters
            listed = list(given.parameters())
            ids = set(map(id, listed))
            found = [root for root in self._roots[before:] if framework.is_module(root[2]()) or id(root[2]()) in ids]
            self._roots[before:] = found
            self._take(listed, "", stage, 1)
        return len(self._roots) > before

    def _current_contents(self) -> list[Any]:
        # The dicts' values, in one call for thousands of them, and their keys: a tensor may only be renamed.
        return [*gc.get_referents(*self._watched), *chain.from_iterable(self._watched)]

    def _scan(self) -> None:
        earlier, self._named, self._modules, self._watched = self._named, {}, {}, []
        self._called, self._walked = {}, list[Callable[[], Any]]()
        for root, (prefix, stage, get) in enumerate(self._roots):
            given = get()
            if given is None:  # the program has dropped the module and kept its parameters
                self._named.update({key: named for key, named in earlier.items() if named.root == root})
            elif isinstance(given, self._framework.tensor_type):
                self._name(given, prefix[:-1], stage, root)
            else:
                self._walk(given, prefix, stage, root, True, frozenset())
        self._contents = self._current_contents()
        self._lists.clear()

    def _walk(self, module: Any, prefix: str, stage: int, root: int, at_root: bool, above: frozenset[int]) -> None:
        parameters, children = self._framework.contents(module)
        self._watched += parameters, children
        self._walked.append(weakref.ref(module))
        self._modules.setdefault(id(module), QualifiedName(prefix[:-1] or type(module).__name__, stage))
        for name, tensor in parameters.items():
            if tensor is not None:
                self._name(tensor, prefix + name, stage, root).owner = weakref.ref(module)
        if self._framework.depends_on_mode(module):
            self._moody.add(root)
        hidden = self._framework.wrapped_child(module, at_root)
        if hidden is None and self._framework.wrapper_children.isdisjoint(children):
            own = {prefix + name: id(tensor) for name, tensor in parameters.items() if tensor is not None}
            member = NamedModule(
                self._modules[id(module)], weakref.ref(module), self._roots[root][2], (*own,), (*own.values(),), prefix
            )
            self._called.setdefault(id(module), member)
        for name, child in children.items():
            if (
                self._framework.is_module(child)
                and id(child) not in above
                and name not in self._framework.ignored_children
            ):
                silent = name == hidden or name in self._framework.wrapper_children
                inner = prefix if silent else f"{prefix}{name}."
                self._walk(child, inner, stage, root, at_root and silent, above | {id(module)})

    def _name(self, tensor: Any, name: str, stage: int, root: int) -> _Named:
        named = self._named.setdefault(id(tensor), _Named(tensor, stage, root, fallback=f"param{len(self._named)}"))
        if name and (name not in named.names or stage != named.stage):
            named.names.append(name)
        return named

    def _find_masters(self, held: list[tuple[Any, int, int]], taken: set[int]) -> None:
        known = {id(tensor): self._masters.get(id(tensor), 0) for tensor, _, _ in held}
        self._masters = {key: weight for key, weight in known.items() if weight in self._named}
        copies = [(t, group) for t, group, _ in held if id(t) not in self._named and id(t) not in self._masters]
        taken = taken | set(self._masters.values())
        weights = [named.tensor for key, named in self._named.items() if named.names and key not in taken]
        found = masters.match(self._framework, copies, weights, bool(self._masters)) if copies and weights else {}
        if len(found) == len(copies):
            self._looks_left = 0
        elif found:
            self._looks_left = _LOOKS
        self._masters |= {id(copies[copy][0]): id(weights[weight]) for copy, weight in found.items()}

    def _outsider(self, tensor: Any, group: int, index: int) -> _Named:
        """A tensor that an optimizer holds and the model lacks."""
        if (weight := self._named.get(self._masters.get(id(tensor), 0))) is None:
            return _Named(tensor, 0, -1)
        return _Named(tensor, weight.stage, -1, [weight.names[0] + MASTER, _by_place(group, index)])

    def _build(self) -> None:
        self._held = {label: [list(group) for group in groups()] for label, groups in self._holders.items()}
        places: dict[str, dict[int, tuple[Any, int, int]]] = {label: {} for label in self._held}
        keeper: dict[int, str] = {}
        for label, groups in self._held.items():
            for group, tensors in enumerate(groups):
                for index, tensor in enumerate(tensors):
                    places[label].setdefault(id(tensor), (tensor, group, index))
                    if id(tensor) in self._named:
                        keeper.setdefault(self._named[id(tensor)].root, label)
        taken = set(self._elsewhere).union(*places.values())
        self._find_masters([place for held in places.values() for place in held.values()], taken)
        first, positions = next(iter(places)), {key: position for position, key in enumerate(self._named)}
        for label, held in places.items():
            params, used = ParameterList([], []), set[tuple[int, str]]()
            ours = [
                n
                for k, n in self._named.items()
                if k in held or (k not in taken and keeper.get(n.root, first) == label)
            ]
            ours += [self._outsider(*place) for key, place in held.items() if key not in self._named]
            for named in ours:
                place = held.get(id(named.tensor))
                name, *aliases = named.names or [named.fallback if place is None else _by_place(*place[1:])]
                while (named.stage, name) in used:
                    name += "'"
                used.add((named.stage, name))
                params.parameters.append(named.tensor)
                where = None if place is None else place[1], positions.get(id(named.tensor))
                params.fqns.append(QualifiedName(name, named.stage, tuple(aliases), *where))
            self._lists[label] = params
            roots = {id(get()) for root, (*_, get) in enumerate(self._roots) if keeper.get(root, first) == label}
            modules = [one for one in self._called.values() if id(one.root()) in roots]
            self.states[label] = ModuleState(self._framework, modules)
            self._trained[label] = [n.owner for n in ours if n.owner and id(n.tensor) in held and n.root in self._moody]


class CatalogView(ModelView):
    def __init__(self, catalog: Catalog, label: str) -> None:
        self.catalog, self._label = catalog, label
        self.latest: ParameterList | None = None  # as `parameters` last found them

    def parameters(self) -> ParameterList:
        self.latest = self.catalog.parameters(self._label)
        return self.latest

    @property
    def named(self) -> ParameterList:
        """The latest list. Its names serve for a tensor that is known by its identity."""
        return self.latest or self.parameters()

    def modules(self) -> list[NamedModule]:
        return self.catalog.modules()

    def module_rows(self) -> list[ModuleRow]:
        return self.catalog.states[self._label].rows()

    def buffers(self) -> tuple[list[QualifiedName], list[Any]]:
        return self.catalog.states[self._label].buffers()

    def in_eval_mode(self) -> bool | None:
        return self.catalog.in_eval_mode(self._label)
