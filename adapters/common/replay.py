"""Code that both frameworks need to replay a pass: saving random and Python state, and naming modules and weights."""

import contextlib
import gc
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from trainprobe.adapters.common.catalog import Catalog, CatalogView
from trainprobe.adapters.common.framework import Framework
from trainprobe.adapters.common.lines import is_of_the_program
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.source import Source

_FORWARD_METHODS = frozenset({"forward", "construct"})
_LARGEST_CONTAINER, _LARGEST_SEARCHED_DICT = 100_000, 256
# enough to go from a dict of hooks to a hook, to an object that it uses, and through its attributes to a list
_SEARCH_DEPTH = 5
_LEAF_TYPES = (int, float, str, type(None), type, ModuleType)


def host_random_state() -> dict[str, Any]:
    """Return the state of Python's and NumPy's global random generators."""
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


def set_host_random_state(state: Mapping[str, Any]) -> None:
    """Restore Python's and NumPy's global random generators from a result of `host_random_state`."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def generator_states(values: Iterable[Any]) -> list[Callable[[], object]]:
    """Return a function for each random generator among `values` that restores the generator's present state."""
    restorers: list[Callable[[], object]] = []
    for value in values:
        if isinstance(value, random.Random):
            restorers.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.Generator):
            restorers.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif is_generator(value):
            restorers.append(partial(value.set_state, value.get_state()))
    return restorers


def is_generator(value: Any) -> bool:
    """Return whether `value` is a random number generator."""
    # A GAN's generator is often named like one, so a class counts only if it has a state to restore.
    has_state = any(hasattr(type(value), name) for name in ("set_state", "bit_generator"))
    return isinstance(value, random.Random) or (has_state and type(value).__name__ in ("Generator", "RandomState"))


def _objects_used_by(function: Any) -> list[Any]:
    """Return the objects that a callable is bound to and, for the user's code, its closure and the globals it uses."""
    bound = [getattr(function, "__self__", None), *getattr(function, "args", ())]
    function = getattr(function, "func", function)
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType) or not is_of_the_program(function.__module__):
        return bound
    return [
        *bound,
        *gc.get_referents(*function.__closure__ or ()),
        *map(function.__globals__.get, function.__code__.co_names),
    ]


def _reachable_objects(modules: Sequence[Any]) -> list[Any]:
    """Return the objects that the modules' code and hooks may change, such as attributes and the globals they use."""
    reached = {id(vars(module)): vars(module) for module in modules}
    level = [value for module in modules for value in vars(module).values()]
    level += [value for cls in {type(module) for module in modules} for value in vars(cls).values()]
    for _ in range(_SEARCH_DEPTH):
        newly_reached = {
            id(value): value for value in level if id(value) not in reached and not isinstance(value, _LEAF_TYPES)
        }
        reached, level = reached | newly_reached, []
        for value in newly_reached.values():
            if isinstance(value, dict) and len(value) < _LARGEST_SEARCHED_DICT:
                level += dict.values(value)
            elif isinstance(value, FunctionType | MethodType | partial):
                level += _objects_used_by(value)
            elif is_of_the_program(type(value).__module__):
                level.append(getattr(value, "__dict__", None))
    return list(reached.values())


@contextlib.contextmanager
def restoring_attributes(modules: Sequence[Any]) -> Iterator[None]:
    """Restore, on exit, the attributes, containers and random generators that the modules' code can reach.

    A forward pass may count its calls, append a loss to a list, or draw from a generator of its own.
    """
    values = _reachable_objects(modules)
    containers = [
        container
        for container in values
        if isinstance(container, dict | list | deque) and len(container) < _LARGEST_CONTAINER
    ]
    saved = [
        (container, list(container.items() if isinstance(container, dict) else container)) for container in containers
    ]
    restorers = generator_states(values)
    try:
        yield
    finally:
        for container, contents in saved:
            if isinstance(container, dict):
                if len(container) != len(contents) or any(container.get(k) is not v for k, v in contents):
                    container.clear()
                    container.update(dict(contents))
            elif len(container) != len(contents) or any(a is not b for a, b in zip(container, contents, strict=True)):
                container.clear()
                container.extend(contents)
        for restore in restorers:
            restore()


def module_names(sources: Sequence[Source]) -> dict[int, QualifiedName]:
    """Map the id of each module in the sources' models to its qualified name."""
    return {id(named.module()): named.fqn for source in reversed(sources) for named in source.model.modules()}


def running_module(names: Mapping[int, QualifiedName], until: CodeType) -> QualifiedName | None:
    """Return the name of the innermost module in `names` whose forward method is on this thread's stack, or None.

    The search stops at the function `until`.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not until:
        if (
            code.co_name in _FORWARD_METHODS
            and code.co_argcount
            and (name := names.get(id(frame.f_locals.get(code.co_varnames[0]))))
        ):
            return name
        frame = frame.f_back
    return None


def trained_parameters(sources: Sequence[Source]) -> list[tuple[QualifiedName, Any]]:
    """Return each parameter of the sources that requires a gradient, once, with its name."""
    lists = [source.model.parameters() for source in sources]
    by_id = {
        id(parameter): (fqn, parameter)
        for params in lists
        for parameter, fqn in zip(params.parameters, params.fqns, strict=False)
    }
    return [pair for pair in by_id.values() if pair[1].requires_grad]


def named_modules(view: CatalogView) -> dict[str, Any]:
    """Return the model's modules, each keyed by the prefix of its tensors' names, which no wrapper changes."""
    modules = ((named.fqn, module) for named in view.modules() if (module := named.module()) is not None)
    return {
        _with_stage_prefix(fqn, "" if fqn.name == type(module).__name__ else f"{fqn.name}."): module
        for fqn, module in modules
    }


def named_weights(view: CatalogView) -> dict[str, Any]:
    """Return the whole model's parameters, and any other tensors that the optimizer holds, by name."""
    params = view.parameters()
    pairs = *view.catalog.named_tensors(), *zip(params.fqns, params.parameters, strict=False)
    return {_with_stage_prefix(fqn, fqn.name): tensor for fqn, tensor in pairs}


def _with_stage_prefix(fqn: QualifiedName, name: str) -> str:
    """Return `name`, with its virtual pipeline stage in front unless that is 0."""
    return f"stage{fqn.vpp_stage}:{name}" if fqn.vpp_stage else name


def view_of(framework: Framework, model: Any, groups: Sequence[Sequence[Any]]) -> CatalogView:
    """Return a view of a new catalog of `model`, for an optimizer with these parameter groups."""
    return Catalog(framework, model).view("0", lambda: groups)


def check_saved_tensors_match(saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raise ValueError unless the saved tensors have the same names and shapes as the given ones.

    A saved tensor that only the optimizer held may be missing from `given`, since the optimizer may be left out.
    """
    for name, tensor in given.items():
        if name not in saved:
            raise ValueError(f"it has no {name!r}. Give the model in the form that attach() was given it")
        if tuple(saved[name].shape) != tuple(tensor.shape):
            raise ValueError(f"its {name!r} has the shape {tuple(saved[name].shape)}, not {tuple(tensor.shape)}")
    for name in (name for name in saved if name not in given and not re.fullmatch(r"group\d+\.param\d+", name)):
        raise ValueError(f"the model has no {name!r}")
