"""Looks up names that only some versions of a framework have. A missing name disables only what needs it."""

import importlib
from functools import reduce
from typing import Any, NoReturn

from trainprobe.core.errors import Unsupported

_NOTHING = object()


class Missing:
    """A placeholder for a name that this framework version lacks. It is falsy, and calling it raises `Unsupported`."""

    def __init__(self, path: str) -> None:
        self.reason = f"this version of the framework has no {path.replace(':', '.')}"

    def __bool__(self) -> bool:
        return False

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(self.reason)

    def __mro_entries__(self, _: object) -> tuple[type]:
        """Let a class be derived from the placeholder, with `object` as its base instead."""
        return (object,)


def resolve(path: str) -> Any:
    """Import and return the object at `path`, written as `module:attribute`."""
    module, _, attributes = path.partition(":")
    return reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))


def find(*paths: str, otherwise: Any = _NOTHING) -> Any:
    """Return the object at the first `module:attribute` path that exists, or else `otherwise` or a `Missing`."""
    for path in paths:
        try:
            return resolve(path)
        except (ImportError, AttributeError):
            continue
    return Missing(paths[0]) if otherwise is _NOTHING else otherwise


def lacking(*needed: Any) -> str | None:
    """Return the reason that the first `Missing` among `needed` gives, or None if nothing is missing."""
    return next((requirement.reason for requirement in needed if isinstance(requirement, Missing)), None)
