"""The filters and schedule that choose which tensors and steps a monitor records."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from trainprobe.core.checks import Check, Glob, Natural, Positive, of_type, some
from trainprobe.core.parameters import QualifiedName

AUTO = "auto"


def _check_every(value: Any) -> int | str:
    """Validate the setting `every`, which is a positive integer or `auto`."""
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
    "every": _check_every,
}


class Pace:
    """The interval that `every="auto"` has chosen: tensors are recorded at one step in `interval`.

    The interval changes only between steps.
    """

    interval = 1


class Selection(NamedTuple):
    """The name filters and the step schedule of a monitor."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    start: int = 0
    stop: int | None = None
    every: int | str = 1
    focus: tuple[str, ...] = ("",)  # after a finding, the name prefixes of the modules near the suspect tensor
    pace: Pace | None = None  # sets the interval if `every` is `AUTO`; without a pace, every step is recorded

    @property
    def spacing(self) -> int:
        """The current interval between recorded steps."""
        return self.every if isinstance(self.every, int) else 1 if self.pace is None else self.pace.interval

    def records(self, step: int) -> bool:
        """Return whether the schedule includes this step."""
        return self.start <= step and (self.stop is None or step < self.stop) and not (step - self.start) % self.spacing

    @property
    def records_all(self) -> bool:
        """Whether every step is recorded, now and later."""
        return (self.start, self.stop, self.pace) == (0, None, None) and self.spacing == 1

    @property
    def filters_names(self) -> bool:
        """Whether some names may be left out by `include`, `exclude` or `focus`."""
        return bool(self.include or self.exclude) or self.focus != ("",)

    def selects(self, fqn: QualifiedName) -> bool:
        """Return whether a tensor passes the name filters, by its name or an alias."""
        names = fqn.name, *fqn.aliases
        return self._passes_filters(names, names) and f"{fqn.name}.".startswith(self.focus)

    def selects_module(self, name: str, parameters: Iterable[str]) -> bool:
        """Return whether a module passes the name filters.

        `include` may match the module's name or that of one of its own parameters. `exclude` must match the module's
        name.
        """
        return self._passes_filters([name, *parameters], [name]) and f"{name}.".startswith(self.focus)

    def _passes_filters(self, included_by: Sequence[str], excluded_by: Sequence[str]) -> bool:
        """Return whether `include` is empty or matches one of `included_by`, and `exclude` matches no `excluded_by`."""
        return (not self.include or matches(included_by, self.include)) and not matches(excluded_by, self.exclude)


def matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    """Return whether any name matches any pattern, as a glob or literally, since a name may itself hold brackets."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)
