"""Names the parameters of whatever the user gave as `model`, and builds the parameter list of each optimizer."""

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

_MAX_DEPTH = 8
_MASTER_MATCH_RETRIES = 4


@dataclass
class _NamedTensor:
    """A tensor with all its names in the model, its pipeline stage, and the index of its root in the catalog."""

    tensor: Any
    stage: int
    root: int
    names: list[str] = field(default_factory=list)
    owner: Callable[[], Any] | None = None  # the module that it belongs to
    fallback: str = ""  # its name if it has no other and no optimizer holds it


def _positional_name(group: int, index: int) -> str:
    """Return a name for a tensor from its position in the optimizer's parameter groups."""
    return f"group{group}.param{index}"


class Catalog:
    """The names of a model's parameters and modules, shared by the optimizers of one probe.

    The catalog notices when the model or an optimizer gains or loses tensors. A parameter that no optimizer holds is
    recorded with the first optimizer that holds another parameter of the same model.
    """

    def __init__(self, framework: Framework, model: Any, elsewhere: Collection[int] = ()) -> None:
        """Scan `model` for its parameters. `elsewhere` holds the ids of parameters that another catalog records."""
        self._framework, self._elsewhere = framework, elsewhere
        # Each top-level module or tensor of the model: its name prefix, its pipeline stage, and a getter.
        self._roots: list[tuple[str, int, Callable[[], Any]]] = []
        self._lock = threading.RLock()
        self._group_getters: dict[str, Callable[[], Groups]] = {}
        self._known_groups: dict[str, Groups] = {}
        self._parameter_lists: dict[str, ParameterList] = {}
        self._tensors_by_id: dict[int, _NamedTensor] = {}
        self._module_names: dict[int, QualifiedName] = {}
        self._named_modules: dict[int, NamedModule] = {}
        self._watched_dicts: list[dict[str, Any]] = []
        self._scanned_contents: list[Any] = []
        self._roots_with_dropout_or_batch_norm: set[int] = set()
        self._trained_modules: dict[str, list[Callable[[], Any]]] = {}
        self.states: dict[str, ModuleState] = {}  # as of the latest parameter lists
        self._masters: dict[int, int] = {}  # from the id of each master copy to the id of its model weight
        self._master_retries_left = 0  # for master copies that match several weights
        if model is not None:
            self._add_roots(model, "", 0, 0)
        self._scan()

    def view(self, label: str, groups: Callable[[], Groups]) -> "CatalogView":
        """Register an optimizer by its label and a getter of its parameter groups, and return its `CatalogView`."""
        self._group_getters[label] = groups
        self._parameter_lists.clear()
        return CatalogView(self, label)

    def parameters(self, label: str) -> ParameterList:
        """Return the parameter list of the optimizer `label`, rebuilt if the model or that optimizer has changed."""
        with self._lock:
            groups, known = self._group_getters[label](), self._known_groups.get(label, ())
            if not same_objects(self._scanned_contents, self._current_contents()):
                self._scan()
            elif [*map(len, groups)] != [*map(len, known)] or False in map(is_, chain(*groups), chain(*known)):
                self._parameter_lists.clear()
            if not self._parameter_lists:
                self._build_parameter_lists()
            return self._parameter_lists[label]

    def step_ended(self) -> None:
        """Drop the cached parameter lists if some master copies are still unmatched and retries are left.

        Weights that began equal differ after a step, so their master copies may then be told apart.
        """
        if self._master_retries_left:
            self._master_retries_left -= 1
            self._parameter_lists.clear()

    def in_eval_mode(self, label: str) -> bool | None:
        """Return whether every module that the optimizer trains is in eval mode.

        Return None if its model has no dropout or batch norm.
        """
        if not (trained := self._trained_modules.get(label)) or (first := trained[0]()) is None:
            return None
        if first.training:
            return False
        return not any(getattr(reference(), "training", False) for reference in trained)

    def modules(self) -> list[NamedModule]:
        """Return the model's modules as of the latest parameter list, outermost first and without wrappers."""
        return list(self._named_modules.values())

    def all_modules(self) -> list[Any]:
        """Return every module of the model that is still alive, including wrappers."""
        return [module for reference in self._module_references if (module := reference()) is not None]

    def named_tensors(self) -> list[tuple[QualifiedName, Any]]:
        """Return the model's parameters with their names, whichever optimizer holds them."""
        return [
            (QualifiedName(named.names[0], named.stage), named.tensor)
            for named in self._tensors_by_id.values()
            if named.names
        ]

    def module_name(self, module: Any) -> QualifiedName | None:
        return self._module_names.get(id(module))

    def _add_roots(self, model: Any, prefix: str, stage: int, depth: int) -> None:
        """Split what the user gave as the model into modules and single tensors, and add each as a root."""
        framework = self._framework
        if depth > _MAX_DEPTH:
            raise SettingsError(f"model: nested deeper than {_MAX_DEPTH} levels at {prefix!r}")
        model = framework.model_in(model)
        if framework.is_module(model):
            self._roots.append((prefix, stage, weakref.ref(model)))  # a model may hold its own optimizer
        elif isinstance(model, framework.tensor_type):
            self._roots.append((prefix, stage, lambda: model))
        elif isinstance(model, Mapping):
            self._add_named_roots(list(model.items()), prefix, stage, depth)
        elif callable(getattr(model, "named_parameters", None)):
            self._add_roots(model.named_parameters(), prefix, stage, depth + 1)
        elif isinstance(model, Iterable) and not isinstance(model, str | bytes) and not hasattr(model, "shape"):
            items = list(model)
            if all(isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str) for item in items):
                self._add_named_roots(items, prefix, stage, depth)
                return
            for index, item in enumerate(items):
                if isinstance(item, framework.tensor_type):
                    self._add_roots(item, f"{prefix}{index}." if prefix else "", stage, depth + 1)
                else:
                    self._add_roots(item, prefix, index, depth + 1)
        elif not self._add_roots_from_attributes(model, prefix, stage, depth, set()):
            where = f" at {prefix[:-1]!r}" if prefix else ""
            raise SettingsError(
                f"model: expected {framework.name} modules or tensors, got {type(model).__name__}{where}"
            )

    def _add_named_roots(self, pairs: Sequence[Any], prefix: str, stage: int, depth: int) -> None:
        """Add the values of (name, value) pairs as roots, dropping wrappers such as `module.` from the names."""
        names = [str(name).split(".") for name, _ in pairs]
        while names and all(len(parts) > 1 and parts[0] == "module" for parts in names):
            names = [parts[1:] for parts in names]
        for parts, (_, value) in zip(names, pairs, strict=True):
            name = self._framework.without_wrappers(".".join(parts))
            if value is not None:
                self._add_roots(value, f"{prefix}{name}.", stage, depth + 1)

    def _add_roots_from_attributes(self, holder: Any, prefix: str, stage: int, depth: int, seen: set[int]) -> bool:
        """Add the modules and tensors found in a plain object's attributes as roots. Return whether there were any."""
        framework, roots_before = self._framework, len(self._roots)
        if framework.is_module(holder) or isinstance(holder, framework.tensor_type):
            self._add_roots(holder, prefix, stage, 0)
        elif depth < _MAX_DEPTH and id(holder) not in seen and not framework.is_optimizer(holder):
            seen.add(id(holder))
            if isinstance(holder, Mapping):
                items: Iterable[tuple[Any, Any]] = holder.items()
            elif isinstance(holder, list | tuple):
                items = enumerate(holder)
            else:
                items = () if isinstance(holder, type | type(weakref)) else getattr(holder, "__dict__", {}).items()
            for key, value in items:
                self._add_roots_from_attributes(value, f"{prefix}{key}.", stage, depth + 1, seen)
        # `parameters()` tells which of the tensors are parameters
        if not depth and callable(getattr(holder, "parameters", None)):
            listed = list(holder.parameters())
            listed_ids = set(map(id, listed))
            listed_roots = [
                root
                for root in self._roots[roots_before:]
                if framework.is_module(root[2]()) or id(root[2]()) in listed_ids
            ]
            self._roots[roots_before:] = listed_roots
            self._add_roots(listed, "", stage, 1)
        return len(self._roots) > roots_before

    def _current_contents(self) -> list[Any]:
        """Return the values and keys of every module's parameter and child dicts, to detect a change in the model."""
        # `gc.get_referents` reads thousands of dicts in one call. The keys show a tensor that was only renamed.
        return [*gc.get_referents(*self._watched_dicts), *chain.from_iterable(self._watched_dicts)]

    def _scan(self) -> None:
        """Walk the model again to name all its parameters and modules, and drop the cached parameter lists."""
        earlier, self._tensors_by_id, self._module_names, self._watched_dicts = self._tensors_by_id, {}, {}, []
        self._named_modules, self._module_references = {}, list[Callable[[], Any]]()
        for root, (prefix, stage, get) in enumerate(self._roots):
            module_or_tensor = get()
            if module_or_tensor is None:  # the program has dropped the module and kept its parameters
                self._tensors_by_id.update({key: named for key, named in earlier.items() if named.root == root})
            elif isinstance(module_or_tensor, self._framework.tensor_type):
                self._register_tensor(module_or_tensor, prefix[:-1], stage, root)
            else:
                self._scan_module(module_or_tensor, prefix, stage, root, True, frozenset())
        self._scanned_contents = self._current_contents()
        self._parameter_lists.clear()

    def _scan_module(
        self, module: Any, prefix: str, stage: int, root: int, at_root: bool, ancestors: frozenset[int]
    ) -> None:
        """Register the names of a module and of its parameters, and then those of its children, recursively."""
        parameters, children = self._framework.contents(module)
        self._watched_dicts += parameters, children
        self._module_references.append(weakref.ref(module))
        self._module_names.setdefault(id(module), QualifiedName(prefix[:-1] or type(module).__name__, stage))
        for name, tensor in parameters.items():
            if tensor is not None:
                self._register_tensor(tensor, prefix + name, stage, root).owner = weakref.ref(module)
        if self._framework.depends_on_mode(module):
            self._roots_with_dropout_or_batch_norm.add(root)
        wrapped_name = self._framework.wrapped_child(module, at_root)
        if wrapped_name is None and self._framework.wrapper_children.isdisjoint(children):
            parameter_ids = {prefix + name: id(tensor) for name, tensor in parameters.items() if tensor is not None}
            named_module = NamedModule(
                self._module_names[id(module)],
                weakref.ref(module),
                self._roots[root][2],
                (*parameter_ids,),
                (*parameter_ids.values(),),
                prefix,
            )
            self._named_modules.setdefault(id(module), named_module)
        for name, child in children.items():
            if (
                self._framework.is_module(child)
                and id(child) not in ancestors
                and name not in self._framework.ignored_children
            ):
                is_name_omitted = name == wrapped_name or name in self._framework.wrapper_children
                child_prefix = prefix if is_name_omitted else f"{prefix}{name}."
                self._scan_module(
                    child, child_prefix, stage, root, at_root and is_name_omitted, ancestors | {id(module)}
                )

    def _register_tensor(self, tensor: Any, name: str, stage: int, root: int) -> _NamedTensor:
        """Add `name` to the tensor's entry in the catalog, creating the entry if needed, and return the entry."""
        named = self._tensors_by_id.setdefault(
            id(tensor), _NamedTensor(tensor, stage, root, fallback=f"param{len(self._tensors_by_id)}")
        )
        if name and (name not in named.names or stage != named.stage):
            named.names.append(name)
        return named

    def _find_masters(self, held: list[tuple[Any, int, int]], taken: set[int]) -> None:
        """Match the optimizers' tensors that are not in the model to the model weights that they are master copies of.

        `held` has each optimizer tensor with its group and index. `taken` has the ids of weights that cannot be
        matched.
        """
        known = {id(tensor): self._masters.get(id(tensor), 0) for tensor, _, _ in held}
        self._masters = {key: weight for key, weight in known.items() if weight in self._tensors_by_id}
        copies = [
            (tensor, group)
            for tensor, group, _ in held
            if id(tensor) not in self._tensors_by_id and id(tensor) not in self._masters
        ]
        taken = taken | set(self._masters.values())
        weights = [named.tensor for key, named in self._tensors_by_id.items() if named.names and key not in taken]
        matches = masters.match(self._framework, copies, weights, bool(self._masters)) if copies and weights else {}
        if len(matches) == len(copies):
            self._master_retries_left = 0
        elif matches:
            self._master_retries_left = _MASTER_MATCH_RETRIES
        self._masters |= {id(copies[copy][0]): id(weights[weight]) for copy, weight in matches.items()}

    def _name_tensor_outside_model(self, tensor: Any, group: int, index: int) -> _NamedTensor:
        """Name a tensor that an optimizer holds and the model lacks: a master copy is named after its weight."""
        if (weight := self._tensors_by_id.get(self._masters.get(id(tensor), 0))) is None:
            return _NamedTensor(tensor, 0, -1)
        return _NamedTensor(tensor, weight.stage, -1, [weight.names[0] + MASTER, _positional_name(group, index)])

    def _build_parameter_lists(self) -> None:
        """Build each optimizer's parameter list, module state and list of trained modules that depend on eval mode."""
        self._known_groups = {
            label: [list(group) for group in groups()] for label, groups in self._group_getters.items()
        }
        places: dict[str, dict[int, tuple[Any, int, int]]] = {label: {} for label in self._known_groups}
        label_of_root: dict[int, str] = {}
        for label, groups in self._known_groups.items():
            for group, tensors in enumerate(groups):
                for index, tensor in enumerate(tensors):
                    places[label].setdefault(id(tensor), (tensor, group, index))
                    if id(tensor) in self._tensors_by_id:
                        label_of_root.setdefault(self._tensors_by_id[id(tensor)].root, label)
        taken = set(self._elsewhere).union(*places.values())
        self._find_masters([place for held in places.values() for place in held.values()], taken)
        first_label, positions = next(iter(places)), {key: position for position, key in enumerate(self._tensors_by_id)}
        for label, held in places.items():
            params, used_names = ParameterList([], []), set[tuple[int, str]]()
            recorded = [
                entry
                for key, entry in self._tensors_by_id.items()
                if key in held or (key not in taken and label_of_root.get(entry.root, first_label) == label)
            ]
            recorded += [
                self._name_tensor_outside_model(*place) for key, place in held.items() if key not in self._tensors_by_id
            ]
            for named in recorded:
                place = held.get(id(named.tensor))
                name, *aliases = named.names or [named.fallback if place is None else _positional_name(*place[1:])]
                while (named.stage, name) in used_names:
                    name += "'"
                used_names.add((named.stage, name))
                params.parameters.append(named.tensor)
                group_and_position = None if place is None else place[1], positions.get(id(named.tensor))
                params.fqns.append(QualifiedName(name, named.stage, tuple(aliases), *group_and_position))
            self._parameter_lists[label] = params
            roots = {
                id(get()) for root, (*_, get) in enumerate(self._roots) if label_of_root.get(root, first_label) == label
            }
            modules = [module for module in self._named_modules.values() if id(module.root()) in roots]
            self.states[label] = ModuleState(self._framework, modules)
            self._trained_modules[label] = [
                entry.owner
                for entry in recorded
                if entry.owner and id(entry.tensor) in held and entry.root in self._roots_with_dropout_or_batch_norm
            ]


class CatalogView(ModelView):
    """The part of a `Catalog` that belongs to one optimizer."""

    def __init__(self, catalog: Catalog, label: str) -> None:
        self.catalog, self._label = catalog, label
        self.latest: ParameterList | None = None  # the last result of `parameters`

    def parameters(self) -> ParameterList:
        """Return this optimizer's up-to-date parameter list, and remember it as `latest`."""
        self.latest = self.catalog.parameters(self._label)
        return self.latest

    @property
    def named(self) -> ParameterList:
        """Return the latest parameter list without checking for changes, which is enough to look up names."""
        return self.latest or self.parameters()

    def modules(self) -> list[NamedModule]:
        return self.catalog.modules()

    def module_rows(self) -> list[ModuleRow]:
        """Return a row with the class, mode and settings of each module that is recorded with this optimizer."""
        return self.catalog.states[self._label].rows()

    def buffers(self) -> tuple[list[QualifiedName], list[Any]]:
        """Return the names and tensors of the model's buffers, except large ones that have not changed."""
        return self.catalog.states[self._label].buffers()

    def in_eval_mode(self) -> bool | None:
        return self.catalog.in_eval_mode(self._label)
