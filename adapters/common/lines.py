"""Finds the line of the user's program that led to the current call."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

from trainprobe.core.frameworks import FRAMEWORKS
from trainprobe.core.schema.details import FORWARD
from trainprobe.replay.trace import Lines, Site

_NOT_THE_USERS = {*FRAMEWORKS, "trainprobe", "contextlib", "functools"}


@cache
def _is_installed(file: str) -> bool:
    """Return whether a source file belongs to the standard library or to an installed package."""
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
    return file.startswith(folders)


@cache
def is_of_the_program(module: str) -> bool:
    """Return whether the Python module of this name is the user's own code, and not a library's."""
    file = getattr(sys.modules.get(module), "__file__", None)
    is_framework = str(module).partition(".")[0] in _NOT_THE_USERS
    return module == "__main__" or (not is_framework and module != "builtins" and not _is_installed(file or ""))


def calling_lines(until: CodeType | None = None, outer: Lines = ()) -> Lines:
    """Return the (file, line) of the innermost caller in the user's code, after that of the library it called, if any.

    Frames of the frameworks and of trainprobe are skipped. The search stops at the function `until`, and `outer` stands
    for the frames from there outward.
    """
    frame: FrameType | None = sys._getframe(1)
    library: Lines = ()
    while frame is not None and frame.f_code is not until:
        module = str(frame.f_globals.get("__name__"))
        is_demo = module.startswith("trainprobe.adapters.") and module.endswith(".demo")
        if is_demo or module.partition(".")[0] not in _NOT_THE_USERS:
            line = frame.f_code.co_filename, frame.f_lineno
            if is_demo or not _is_installed(line[0]):
                return (*library, line)
            library = library or (line,)
        frame = frame.f_back
    return (*library, *outer[-1:]) if library else outer


def calling_site(operation: str) -> Site:
    """Return the `Site` of a forward operation, with the source lines that are calling it."""
    return Site(operation, FORWARD, None, calling_lines())


def call_site_text() -> str | None:
    """Return the user's calling line as `file:line`, without the folder, which may differ between ranks."""
    return next((f"{os.path.basename(file)}:{line}" for file, line in reversed(calling_lines())), None)


def library_and_program_lines() -> str | None:
    """Return the calling lines as `library.py:line from program.py:line`, or only the latter without a library."""
    return " from ".join(f"{os.path.basename(file)}:{line}" for file, line in calling_lines()) or None


def flattened(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the items of arbitrarily nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from flattened(value)
        else:
            yield value
