"""Finding the line of the program that has called for something."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

from trainprobe.core.schema.details import FORWARD
from trainprobe.replay.trace import Lines, Site

_FRAMEWORKS = {"torch", "mindspore", "trainprobe", "contextlib", "functools"}


@cache
def _is_installed(file: str) -> bool:
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
    return file.startswith(folders)


@cache
def is_of_the_program(module: str) -> bool:
    """Whether the module of that name is the user's, and no library's."""
    file = getattr(sys.modules.get(module), "__file__", None)
    is_ours = str(module).partition(".")[0] in _FRAMEWORKS
    return module == "__main__" or (not is_ours and module != "builtins" and not _is_installed(file or ""))


def calling_lines(until: CodeType | None = None, outer: Lines = ()) -> Lines:
    """The frames from the function `until` outward are not looked at: `outer` stands for them."""
    frame: FrameType | None = sys._getframe(1)
    library: Lines = ()
    while frame is not None and frame.f_code is not until:
        module = str(frame.f_globals.get("__name__"))
        is_demo = module.startswith("trainprobe.adapters.") and module.endswith(".demo")
        if is_demo or module.partition(".")[0] not in _FRAMEWORKS:
            line = frame.f_code.co_filename, frame.f_lineno
            if is_demo or not _is_installed(line[0]):
                return (*library, line)
            library = library or (line,)
        frame = frame.f_back
    return (*library, *outer[-1:]) if library else outer


def calling_site(operation: str) -> Site:
    return Site(operation, FORWARD, None, calling_lines())


def call_site_text() -> str | None:
    """The program's own line, with no folder: that may differ from rank to rank."""
    return next((f"{os.path.basename(file)}:{line}" for file, line in reversed(calling_lines())), None)


def call_sites_text() -> str | None:
    """The same, after the line of the library that it has called, if any."""
    return " from ".join(f"{os.path.basename(file)}:{line}" for file, line in calling_lines()) or None


def flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from flattened(value)
        else:
            yield value
