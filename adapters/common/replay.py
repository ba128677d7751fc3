"""What running a pass again takes on both frameworks."""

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

_CALLS = frozenset({"forward", "construct"})
_LARGEST_CONTAINER, _MOST_LOOKED_INTO = 100_000, 256
_REACH = 5  # as from a table of hooks to a hook, to an object that it names, and through its attributes to a list
_PLAIN = (int, float, str, type(None), type, ModuleType)


def host_random_state() -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


def set_host_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def generator_states(values: Iterable[Any]) -> list[Callable[[], object]]:
    """For each random generator among them, what takes it back to where it is now."""
    found: list[Callable[[], object]] = []
    for one in values:
        if isinstance(one, random.Random):
            found.append(partial(one.setstate, one.getstate()))
        elif isinstance(one, np.random.Generator):
            found.append(partial(setattr, one.bit_generator, "state", one.bit_generator.state))
        elif is_generator(one):
            found.append(partial(one.set_state, one.get_state()))
    return found


def is_generator(value: Any) -> bool:
    return isinstance(value, random.Random) or type(value).__name__ in ("Generator", "RandomState")


def _named_by(function: Any) -> list[Any]:
    """The globals that a function of the program names, and what it has closed over or is bound to."""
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


def _within_reach(modules: Sequence[Any]) -> list[Any]:
    """What the modules' code and hooks may change: their attributes, the globals that they name, and so on."""
    found = {id(vars(one)): vars(one) for one in modules}
    level = [value for one in modules for value in vars(one).values()]
    level += [value for kind in {type(one) for one in modules} for value in vars(kind).values()]
    for _ in range(_REACH):
        new = {id(one): one for one in level if id(one) not in found and not isinstance(one, _PLAIN)}
        found, level = found | new, []
        for one in new.values():
            if isinstance(one, dict) and len(one) < _MOST_LOOKED_INTO:
                level += dict.values(one)
            elif isinstance(one, FunctionType | MethodType | partial):
                level += _named_by(one)
            elif is_of_the_program(type(one).__module__):
                level.append(getattr(one, "__dict__", None))
    return list(found.values())


@contextlib.contextmanager
def attributes_kept(modules: Sequence[Any]) -> Iterator[None]:
    """A forward pass may count its calls, add a loss to a list, or draw from a generator of its own."""
    values = _within_reach(modules)
    containers = [one for one in values if isinstance(one, dict | list | deque) and len(one) < _LARGEST_CONTAINER]
    saved = [(one, list(one.items() if isinstance(one, dict) else one)) for one in containers]
    generators = generator_states(values)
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
        for put_back in generators:
            put_back()


def module_names(sources: Sequence[Source]) -> dict[int, QualifiedName]:
    return {id(one.module()): one.fqn for source in reversed(sources) for one in source.model.modules()}


def running_module(names: Mapping[int, QualifiedName], until: CodeType) -> QualifiedName | None:
    """The innermost of those modules that this thread is in, below the function `until`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not until:
        if (
            code.co_name in _CALLS
            and code.co_argcount
            and (name := names.get(id(frame.f_locals.get(code.co_varnames[0]))))
        ):
            return name
        frame = frame.f_back
    return None


def trained_parameters(sources: Sequence[Source]) -> list[tuple[QualifiedName, Any]]:
    lists = [source.model.parameters() for source in sources]
    found = {id(p): (fqn, p) for one in lists for p, fqn in zip(one.parameters, one.fqns, strict=False)}
    return [pair for pair in found.values() if pair[1].requires_grad]


def named_modules(view: CatalogView) -> dict[str, Any]:
    """Each under the start of its tensors' names, which no wrapper changes."""
    modules = ((one.fqn, module) for one in view.modules() if (module := one.module()) is not None)
    return {_key(fqn, "" if fqn.name == type(module).__name__ else f"{fqn.name}."): module for fqn, module in modules}


def named_weights(view: CatalogView) -> dict[str, Any]:
    """Those of the whole model, and any others that the optimizer holds."""
    own = view.parameters()
    pairs = *view.catalog.named_tensors(), *zip(own.fqns, own.parameters, strict=False)
    return {_key(fqn, fqn.name): tensor for fqn, tensor in pairs}


def _key(fqn: QualifiedName, name: str) -> str:
    return f"stage{fqn.vpp_stage}:{name}" if fqn.vpp_stage else name


def view_of(framework: Framework, model: Any, groups: Sequence[Sequence[Any]]) -> CatalogView:
    return Catalog(framework, model).view("0", lambda: groups)


def check_fit(saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """A tensor that only the optimizer held may be left out, with the optimizer."""
    for name, tensor in given.items():
        if name not in saved:
            raise ValueError(f"it has no {name!r}. Give the model in the form that attach() was given it")
        if tuple(saved[name].shape) != tuple(tensor.shape):
            raise ValueError(f"its {name!r} has the shape {tuple(saved[name].shape)}, not {tuple(tensor.shape)}")
    for name in (name for name in saved if name not in given and not re.fullmatch(r"group\d+\.param\d+", name)):
        raise ValueError(f"the model has no {name!r}")
