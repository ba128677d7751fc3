"""Pairs the names in two runs, which may be of different frameworks."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainprobe.core.config.files import parse_config, read_bytes
from trainprobe.core.errors import RunError, warn

_TORCH_PARAMETER_NAMES = {"gamma": "weight", "beta": "bias", "embedding_table": "weight"}
_TORCH_PARAMETER_NAMES |= {"moving_mean": "running_mean", "moving_variance": "running_var"}
_EQUIVALENT_SCOPES = (  # MindSpore's and PyTorch's
    ("moments", "momentum_buffer"),
    ("accum", "momentum_buffer"),
    ("accum", "sum"),
    ("vhat", "max_exp_avg_sq"),
    ("ms", "square_avg"),
)

NameMap = Mapping[str, str] | str | os.PathLike[str] | None


def read_map(given: NameMap) -> dict[str, str]:
    """Return the user's name map as a flat dict, reading it from a file if a path is given.

    It maps names or dotted prefixes in run A to those in run B.
    """

    def flat(table: Mapping[Any, Any], prefix: str) -> Iterable[tuple[str, str]]:
        for key, value in table.items():  # TOML nests a dotted key that has no quotes
            if isinstance(value, Mapping):
                yield from flat(value, f"{prefix}{key}.")
            elif isinstance(value, str):
                yield f"{prefix}{key}".strip(), value.strip()
            else:
                raise RunError(f"names: {prefix}{key} must map to a name, not {value!r}")

    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        given = parse_config(path, read_bytes(path))[0]
    return dict(flat(given or {}, ""))


def scopes_alike(scopes_a: set[str], scopes_b: set[str]) -> dict[str, str]:
    """Return a map from run B's optimizer state scopes to run A's, for those that the frameworks name differently."""
    ways = (*_EQUIVALENT_SCOPES, *(pair[::-1] for pair in _EQUIVALENT_SCOPES))
    return {b: a for a, b in ways if a in scopes_a - scopes_b and b in scopes_b - scopes_a}


def _apply_name_map(name: str, names: Mapping[str, str]) -> tuple[str, str | None]:
    """Return the name with its longest matching prefix replaced as the map says, and that prefix or None."""
    parts = name.split(".")
    for length in range(len(parts), -1, -1):
        if (key := ".".join(parts[:length])) in names:
            return ".".join(filter(None, [names[key], *parts[length:]])), key
    return name, None


def neutral(name: str) -> str:
    """Return a tensor's name with MindSpore's last part, such as `gamma`, replaced by PyTorch's."""
    head, dot, last = name.rpartition(".")
    return f"{head}{dot}{_TORCH_PARAMETER_NAMES.get(last, last)}"


class Pairing:
    """Pairs two runs' names, by the user's map, by aliases, and by what `align` has inferred."""

    def __init__(self, names: Mapping[str, str], aliases: tuple[Mapping[str, list[str]], ...]) -> None:
        self._names, self._aliases = names, aliases
        self._used_entries: set[str | None] = set()
        self.settled: dict[str, str] = {}  # pairs inferred from other evidence than names
        self.refused: set[tuple[str, str]] = set()  # pairs whose names agree only by chance

    def is_given(self, name: str) -> bool:
        """Return whether the user's name map covers this name of run A."""
        return _apply_name_map(name, self._names)[1] is not None

    def pairs(self, names_a: Iterable[str], names_b: Iterable[str]) -> dict[str, str]:
        """Return a map from run B's names to run A's. Equal names go before translated ones, and none pairs twice."""
        names_a, names_b = list(names_a), list(names_b)
        known = set(names_a)
        paired = {
            name: name_a for name in names_b if (name_a := self.settled.get(name)) is not None and name_a in known
        }
        for form in (str, neutral):
            free = {
                form(alias): name
                for name in names_b
                if name not in paired
                for alias in (*self._aliases[1].get(name, ()), name)
            }
            taken = set(paired.values())
            for name in (name for name in names_a if name not in taken):
                for wanted, entry in (
                    _apply_name_map(alias, self._names) for alias in (name, *self._aliases[0].get(name, ()))
                ):
                    self._used_entries.add(entry)
                    name_b = free.get(form(wanted))
                    if name_b is not None and name_b not in paired and (name_b, name) not in self.refused:
                        paired[name_b] = name
                        break
        return paired

    def warn_of_unused(self) -> None:
        """Warn of the entries in the user's name map that have matched nothing in run A."""
        if unused := sorted(self._names.keys() - self._used_entries):
            warn(f"names: the first run has nothing called {', '.join(map(repr, unused[:5]))}")
