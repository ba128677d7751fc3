"""The settings of a probe. Each is checked here, once, and a wrong one is never replaced by a default."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainprobe.core.config_file import line_of, parse_config, read_bytes
from trainprobe.core.errors import SettingsError, nearest, warn
from trainprobe.core.msprobe_config import is_msprobe, translated

FORMATS = ("parquet", "csv", "tensorboard")
DEFAULT_MONITORS = ("param", "optimizer", "grad")
DEEP_MONITORS = ("activation", "local_grad", "histogram", "spectral", "attention")
MONITORS = (*DEFAULT_MONITORS, *DEEP_MONITORS, "collective")
PASS_MONITORS = frozenset({"activation", "local_grad", "attention"})  # they work between the steps
LIVE = ("monitors", "include", "exclude", "start", "stop", "every", "escalate")  # may change during a run
OWN_RULE = "a function of the program"  # stands for one in a manifest

Config = Mapping[str, Any] | str | os.PathLike[str] | None
Check = Callable[[Any], Any]


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ValueError(f"expected the path of a folder, got {value!r}")
    if "://" in str(value):
        raise ValueError("expected a folder on a mounted file system, got a URL")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _whole(least: int) -> Check:
    def check(value: Any) -> int:
        integral = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not integral or not least <= value < 2**62:
            raise ValueError(f"expected a whole number of {least} or more, got {value!r}")
        return int(value)

    return check


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, got {value!r}")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"expected a glob such as '*.mlp.*', got {value!r}")
    return value


def _choice(choices: tuple[str, ...]) -> Check:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}. {nearest(str(value), choices)}")
        return value.strip().lower()

    return check


def _some(each: Check, may_be_empty: bool = False) -> Check:
    def check(value: Any) -> tuple[Any, ...]:
        many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        values = tuple(dict.fromkeys(map(each, value if many else [value])))
        if not values and not may_be_empty:
            raise ValueError("the list is empty, so nothing would be recorded")
        return values

    return check


def _rules(value: Any) -> dict[str, Any] | bool:
    """Only the form: the rules themselves check their ids and thresholds."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"expected false, or a table such as {{'lr_zero': False}}, got {value!r}")
    return {key if callable(given) else key.strip().lower(): given for key, given in value.items()}


def _escalation(value: Any) -> dict[str, Any] | bool:
    checks = {"monitors": _some(_choice(DEEP_MONITORS)), "steps": _whole(1)}
    if isinstance(value, bool):
        return value and _escalation({})
    if not isinstance(value, Mapping):
        raise ValueError(f"expected true, or a table such as {{'steps': 5}}, got {value!r}")
    given = {str(key).strip().lower(): inner for key, inner in value.items()}
    for key in sorted(given.keys() - checks.keys()):
        raise ValueError(f"unknown key {key!r}. {nearest(key, checks)}")
    return {key: checks[key](inner) for key, inner in ({"monitors": DEEP_MONITORS, "steps": 20} | given).items()}


def _function(value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"expected a function that takes a finding, got {value!r}")
    return value


def _setting(default: Any, check: Check) -> Any:
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class Origin:
    """The config file, what it said, and the settings that keywords have taken out of its hands."""

    path: Path
    values: dict[str, Any]
    keywords: frozenset[str]


@dataclass(frozen=True)
class Settings:
    out: Path | None = _setting(None, _path)  # noqa: RUF009 - it is a field()
    format: tuple[str, ...] = _setting(("parquet",), _some(_choice(FORMATS)))
    monitors: tuple[str, ...] = _setting(DEFAULT_MONITORS, _some(_choice(MONITORS)))
    include: tuple[str, ...] = _setting((), _some(_text, may_be_empty=True))
    exclude: tuple[str, ...] = _setting((), _some(_text, may_be_empty=True))
    start: int = _setting(0, _whole(0))
    stop: int | None = _setting(None, _whole(1))
    every: int = _setting(1, _whole(1))
    ranks: tuple[int, ...] | None = _setting(None, _some(_whole(0)))
    first_step: int | None = _setting(None, _whole(0))
    accumulation_steps: int | None = _setting(None, _whole(1))
    exact: bool = _setting(False, _flag)
    rules: Mapping[str, Any] | bool = _setting(True, _rules)
    on_finding: Callable[[Any], Any] | None = _setting(None, _function)  # noqa: RUF009
    strict: bool = _setting(False, _flag)
    escalate: Any = _setting(False, _escalation)  # noqa: RUF009
    # These two are no settings of the user's.
    origin: Origin | None = field(default=None, compare=False)
    focus: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # for each escalated monitor, name prefixes

    @staticmethod
    def of(config: Config = None, keywords: Mapping[str, Any] | None = None) -> "Settings":
        """Keywords win over `config`. A value of None leaves a setting as it would be without it."""
        path, values = None, {}
        if isinstance(config, str | os.PathLike):
            path = Path(os.path.expanduser(config))
            values = file_values(path, read_bytes(path))
        elif isinstance(config, Mapping):
            values = _checked(_ours(config, "config"), lambda _: "config: ")
        elif config is not None:
            raise SettingsError(f"config: expected a dict or the path of a TOML or JSON file, got {config!r}")
        given = _checked(keywords or {}, lambda _: "")
        origin = Origin(path.absolute(), values, frozenset(given)) if path and path.is_file() else None
        return Settings(**values | given, origin=origin)._consistent()

    def changed(self, keywords: Mapping[str, Any]) -> "Settings":
        """For a run that is live. A value of None puts a setting back to its default."""
        defaults: dict[str, Any] = {_spelled(key): getattr(Settings, _spelled(key), None) for key in keywords}
        values = defaults | _checked(keywords, lambda _: "")
        for name in (name for name, value in values.items() if name not in LIVE and value != getattr(self, name)):
            raise SettingsError(f"setting {name!r} cannot change during a run; these can: {', '.join(LIVE)}")
        return replace(self, **values)._consistent()

    def _consistent(self) -> "Settings":
        if self.stop is not None and self.stop <= self.start:
            raise SettingsError(f"setting 'stop' ({self.stop}) must be above 'start' ({self.start})")
        if self.stop is not None and self.stop <= (self.first_step or 0):
            raise SettingsError(f"setting 'stop' ({self.stop}) must be above 'first_step' ({self.first_step})")
        return self

    @property
    def possible_monitors(self) -> tuple[str, ...]:
        return (*self.monitors, *(self.escalate["monitors"] if self.escalate else ()))

    def records(self, step: int) -> bool:
        return self.start <= step and (self.stop is None or step < self.stop) and not (step - self.start) % self.every

    def selects(self, *names: str) -> bool:
        """Whether a tensor that goes by these names is recorded."""
        return (not self.include or matches(names, self.include)) and not matches(names, self.exclude)

    def selects_module(self, name: str, parameters: Iterable[str]) -> bool:
        """A module is included by its name, or by that of a parameter of its own. Only its name excludes it."""
        return (not self.include or matches([name, *parameters], self.include)) and not matches([name], self.exclude)

    def in_focus(self, monitor: str, name: str) -> bool:
        """Whether a monitor is on for something that the filters select."""
        return monitor in self.monitors and f"{name}.".startswith(self.focus.get(monitor, ""))

    def as_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in CHECKS}
        if not isinstance(self.rules, bool):
            values["rules"] = {key: OWN_RULE if callable(given) else given for key, given in self.rules.items()}
        return values | {"out": None if self.out is None else str(self.out), "on_finding": None}


CHECKS: dict[str, Check] = {one.name: one.metadata["check"] for one in fields(Settings) if one.metadata}


def _ours(given: Mapping[str, Any], where: str, quiet: bool = False) -> Mapping[str, Any]:
    """Settings, from a config that may be msprobe's."""
    if not is_msprobe(given):
        return given
    try:
        settings, unused = translated(given)
    except ValueError as error:
        raise SettingsError(f"{where}, which is msprobe's: {error}") from None
    if unused and not quiet:
        warn(f"{where} is msprobe's, and these keys have no effect here: {', '.join(unused)}")
    return settings


def file_values(path: Path, data: bytes, quiet: bool = False) -> dict[str, Any]:
    table, text = parse_config(path, data)
    table = dict(_ours(table, f"config file {path}", quiet))
    return _checked(table, lambda key: f"config file {path}, line {line_of(key, text)}: ")


def _spelled(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    """A pattern matches as a glob or to the letter, since a name may itself hold brackets."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _checked(given: Mapping[Any, Any], place: Callable[[str], str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = _spelled(key)
        if name not in CHECKS:
            raise SettingsError(f"{place(str(key))}unknown setting {key!r}. {nearest(name, CHECKS)}")
        if name in values:
            raise SettingsError(f"{place(key)}setting {name!r} is given twice")
        try:
            if value is not None:
                values[name] = CHECKS[name](value)
        except ValueError as error:
            raise SettingsError(f"{place(key)}setting {name!r}: {error}") from None
    return values
