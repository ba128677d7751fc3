"""Which names and steps a monitor records."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from trainprobe.core.checks import Check, Glob, Natural, Positive, of_type, some
from trainprobe.core.parameters import QualifiedName

AUTO = "auto"


def _every(value: Any) -> int | str:
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    try:
        return int(of_type(Positive)(value))
    except ValueError:
        raise ValueError(f"expected a whole number of 1 or more, or {AUTO!r}, got {value!r}") from None


SELECTION_CHECKS: dict[str, Check] = {
    "include": some(of_type(Glob), may_be_empty=True),
    "exclude": some(of_type(Glob), may_be_empty=True),
    "start": of_type(Natural),
    "stop": of_type(Positive),
    "every": _every,
}


class Pace:
    """One step in `interval` has its tensors recorded under `every="auto"`. It changes only between steps."""

    interval = 1


class Selection(NamedTuple):
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    start: int = 0
    stop: int | None = None
    every: int | str = 1
    focus: tuple[str, ...] = ("",)  # after a finding, the prefixes of the names near its suspect
    pace: Pace | None = None  # which decides if `every` is `AUTO`. Without one, that is every step

    @property
    def spacing(self) -> int:
        """One step in this many is recorded, for now."""
        return self.every if isinstance(self.every, int) else 1 if self.pace is None else self.pace.interval

    def records(self, step: int) -> bool:
        return self.start <= step and (self.stop is None or step < self.stop) and not (step - self.start) % self.spacing

    @property
    def records_all(self) -> bool:
        return (self.start, self.stop, self.pace) == (0, None, None) and self.spacing == 1

    @property
    def filters_names(self) -> bool:
        return bool(self.include or self.exclude) or self.focus != ("",)

    def selects(self, fqn: QualifiedName) -> bool:
        names = fqn.name, *fqn.aliases
        return self._passes(names, names) and f"{fqn.name}.".startswith(self.focus)

    def selects_module(self, name: str, parameters: Iterable[str]) -> bool:
        """A module is included by its name, or by that of a parameter of its own. Only its name excludes it."""
        return self._passes([name, *parameters], [name]) and f"{name}.".startswith(self.focus)

    def _passes(self, included_by: Sequence[str], excluded_by: Sequence[str]) -> bool:
        return (not self.include or matches(included_by, self.include)) and not matches(excluded_by, self.exclude)


def matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    """A pattern matches as a glob or to the letter, since a name may itself hold brackets."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)
