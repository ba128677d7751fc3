"""Finds the objects that the user's program holds, with the variable and attribute names that lead to them."""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from trainprobe.adapters.common._compat import TEST_RUNNERS
from trainprobe.adapters.common.framework import Framework
from trainprobe.adapters.common.lines import is_of_the_program
from trainprobe.core.frameworks import FRAMEWORKS

_MAX_DEPTH, _MAX_OBJECTS_SEARCHED, _MAX_ITEMS = 5, 2000, 64
_SKIPPED_TYPES = (str, bytes, int, float, type, type(None), ModuleType, FunctionType, MethodType)
_SKIPPED_PACKAGES = "trainprobe", *FRAMEWORKS, "contextlib", "runpy", "threading", *TEST_RUNNERS

Path = tuple[str, ...]


def program_objects(framework: Framework) -> Iterator[tuple[Path, Any]]:
    """Yield (path of names, object) for the objects reachable from the variables on this thread's stack, nearest first.

    An object is yielded once for each of its names. None of the program's code runs: no property is read, and only
    built-in containers are opened.
    """
    level: list[tuple[Path, Any]] = [
        ((name,), value) for frame in _program_frames() for name, value in _frame_variables(frame).items()
    ]
    seen: set[int] = set()
    for _ in range(_MAX_DEPTH):
        level, current = [], level
        for path, value in current:
            cls = type(value)
            if issubclass(cls, _SKIPPED_TYPES) or issubclass(cls, framework.tensor_type):
                continue
            yield path, value
            if id(value) not in seen and len(seen) < _MAX_OBJECTS_SEARCHED:
                seen.add(id(value))
                level += [((*path, key), inner) for key, inner in _named_contents(framework, value)]


def attributes_of(value: Any) -> dict[str, Any]:
    """Return a copy of the object's `__dict__` without running any of its code, or {} if that is not possible."""
    try:
        if not _has_plain_attributes(type(value)):
            return {}
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _has_plain_attributes(cls: type) -> bool:
    """Return whether instances of the class have an ordinary `__dict__`, and not a computed one as a proxy has."""
    descriptor = next((vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)), None)
    return isinstance(descriptor, GetSetDescriptorType | MemberDescriptorType)


def _named_contents(framework: Framework, value: Any) -> list[tuple[str, Any]]:
    """Return the (name, object) pairs one level inside `value`: its items, attributes or child modules."""
    cls = type(value)
    if issubclass(cls, dict):
        return [(key, inner) for key, inner in [*islice(dict.items(value), _MAX_ITEMS)] if type(key) is str]
    if cls in (list, tuple):
        return [(str(index), inner) for index, inner in enumerate(value[:_MAX_ITEMS])]
    if str(cls.__module__).startswith(("trainprobe.", "logging", "pandas", "numpy")) or framework.is_optimizer(value):
        return []
    attributes = attributes_of(value)
    if not framework.is_module(value):
        return [*attributes.items()]
    public = [(key, inner) for key, inner in attributes.items() if key[:1] != "_"]
    try:
        return [*public, *framework.contents(value)[1].items()]
    except AttributeError:  # its constructor has not finished
        return public


def _program_frames() -> Iterator[FrameType]:
    """Yield this thread's stack frames, innermost first, except trainprobe's, a framework's or a test runner's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _SKIPPED_PACKAGES:
            yield frame
        frame = frame.f_back


def _frame_variables(frame: FrameType) -> Mapping[str, Any]:
    """Return a frame's local variables, and its globals too if it runs the user's code.

    Before Python 3.13, reading `f_locals` leaves a copy in the frame that would keep the objects alive, so the copy is
    cleared.
    """
    code = frame.f_code
    variables = dict(frame.f_globals) if is_of_the_program(str(frame.f_globals.get("__name__"))) else {}
    if code.co_flags & inspect.CO_OPTIMIZED and not _uses_locals(code):
        variables |= (frame_locals := frame.f_locals)
        if type(frame_locals) is dict and sys.gettrace() is None:
            frame_locals.clear()
    return {name: value for name, value in variables.items() if name[:2] != "__"}


@lru_cache(256)
def _uses_locals(code: CodeType) -> bool:
    """Return whether the code calls `locals`, `vars` or `exec`, so that its `f_locals` must not be cleared."""
    if {"locals", "vars", "exec"}.isdisjoint(code.co_names):
        return False
    return any(
        load.opname == "LOAD_GLOBAL"
        and (load.argval in ("locals", "exec") or (load.argval == "vars" and "CALL" in following.opname))
        for load, following in pairwise(dis.get_instructions(code))
    )
