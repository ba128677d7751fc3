"""Finding what the program holds, by the names under which it holds it."""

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

_DEEPEST, _MOST_LOOKED_INTO, _MOST_ITEMS = 5, 2000, 64
_OPAQUE = (str, bytes, int, float, type, type(None), ModuleType, FunctionType, MethodType)
_NO_PART_OF_THE_PROGRAM = "trainprobe", "torch", "mindspore", "contextlib", "runpy", "threading", *TEST_RUNNERS

Path = tuple[str, ...]


def program_objects(framework: Framework) -> Iterator[tuple[Path, Any]]:
    """Yield what the variables of this thread's stack lead to, nearest first, under each name that it has.

    No code of the program's runs for this: no property is read, and only built-in containers are opened.
    """
    level: list[tuple[Path, Any]] = [
        ((name,), value) for frame in _frames() for name, value in _variables(frame).items()
    ]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        level, current = [], level
        for path, value in current:
            kind = type(value)
            if issubclass(kind, _OPAQUE) or issubclass(kind, framework.tensor_type):
                continue
            yield path, value
            if id(value) not in seen and len(seen) < _MOST_LOOKED_INTO:
                seen.add(id(value))
                level += [((*path, key), inner) for key, inner in _contents(framework, value)]


def attributes_of(value: Any) -> dict[str, Any]:
    try:
        if not _has_plain_attributes(type(value)):
            return {}
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _has_plain_attributes(kind: type) -> bool:
    """A proxy computes its `__dict__`."""
    found = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    return isinstance(found, GetSetDescriptorType | MemberDescriptorType)


def _contents(framework: Framework, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return [(key, inner) for key, inner in [*islice(dict.items(value), _MOST_ITEMS)] if type(key) is str]
    if kind in (list, tuple):
        return [(str(index), inner) for index, inner in enumerate(value[:_MOST_ITEMS])]
    if str(kind.__module__).startswith(("trainprobe.", "logging", "pandas", "numpy")) or framework.is_optimizer(value):
        return []
    own = attributes_of(value)
    if not framework.is_module(value):
        return [*own.items()]
    public = [(key, inner) for key, inner in own.items() if key[:1] != "_"]
    try:
        return [*public, *framework.contents(value)[1].items()]
    except AttributeError:  # its constructor has not ended
        return public


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NO_PART_OF_THE_PROGRAM:
            yield frame
        frame = frame.f_back


def _variables(frame: FrameType) -> Mapping[str, Any]:
    """Before Python 3.13, to ask for a function's variables leaves a copy in its frame, which would keep them alive."""
    code = frame.f_code
    found = dict(frame.f_globals) if is_of_the_program(str(frame.f_globals.get("__name__"))) else {}
    if code.co_flags & inspect.CO_OPTIMIZED and not _asks_for_its_variables(code):
        found |= (own := frame.f_locals)
        if type(own) is dict and sys.gettrace() is None:
            own.clear()
    return {name: value for name, value in found.items() if name[:2] != "__"}


@lru_cache(256)
def _asks_for_its_variables(code: CodeType) -> bool:
    """A function that calls `locals()` may keep that copy, which must stay as it is."""
    if {"locals", "vars", "exec"}.isdisjoint(code.co_names):
        return False
    return any(
        load.opname == "LOAD_GLOBAL"
        and (load.argval in ("locals", "exec") or (load.argval == "vars" and "CALL" in then.opname))
        for load, then in pairwise(dis.get_instructions(code))
    )
