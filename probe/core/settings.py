"""The settings of a probe. Each is checked here, once, and a wrong one is never replaced by a default."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainprobe.core.config_file import line_of, read_config
from trainprobe.core.errors import SettingsError, nearest

FORMATS = ("parquet", "csv")
MONITORS = ("param", "optimizer", "grad")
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


def _function(value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"expected a function that takes a finding, got {value!r}")
    return value


def _setting(default: Any, check: Check) -> Any:
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class Settings:
    out: Path | None = _setting(None, _path)  # noqa: RUF009 - it is a field()
    format: tuple[str, ...] = _setting(("parquet",), _some(_choice(FORMATS)))
    monitors: tuple[str, ...] = _setting(MONITORS, _some(_choice(MONITORS)))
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

    @staticmethod
    def of(config: Config = None, keywords: Mapping[str, Any] | None = None) -> "Settings":
        """Keywords win over `config`. A value of None leaves a setting as it would be without it."""
        values: dict[str, Any] = {}
        if isinstance(config, str | os.PathLike):
            path = Path(os.path.expanduser(config))
            table, text = read_config(path)
            values = _checked(table, lambda key: f"config file {path}, line {line_of(key, text)}: ")
        elif isinstance(config, Mapping):
            values = _checked(config, lambda _: "config: ")
        elif config is not None:
            raise SettingsError(f"config: expected a dict or the path of a TOML or JSON file, got {config!r}")
        settings = Settings(**values | _checked(keywords or {}, lambda _: ""))
        if settings.stop is not None and settings.stop <= settings.start:
            raise SettingsError(f"setting 'stop' ({settings.stop}) must be above 'start' ({settings.start})")
        if settings.stop is not None and settings.stop <= (settings.first_step or 0):
            raise SettingsError(f"setting 'stop' ({settings.stop}) must be above 'first_step' ({settings.first_step})")
        return settings

    def records(self, step: int) -> bool:
        return self.start <= step and (self.stop is None or step < self.stop) and not (step - self.start) % self.every

    def selects(self, *names: str) -> bool:
        """Whether a tensor that goes by these names is recorded."""
        return (not self.include or matches(names, self.include)) and not matches(names, self.exclude)

    def as_json(self) -> dict[str, Any]:
        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        if not isinstance(self.rules, bool):
            values["rules"] = {key: OWN_RULE if callable(given) else given for key, given in self.rules.items()}
        return values | {"out": None if self.out is None else str(self.out), "on_finding": None}


def matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    """A pattern matches as a glob or to the letter, since a name may itself hold brackets."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _checked(given: Mapping[Any, Any], place: Callable[[str], str]) -> dict[str, Any]:
    checks = {setting.name: setting.metadata["check"] for setting in fields(Settings)}
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in checks:
            raise SettingsError(f"{place(str(key))}unknown setting {key!r}. {nearest(name, checks)}")
        if name in values:
            raise SettingsError(f"{place(key)}setting {name!r} is given twice")
        try:
            if value is not None:
                values[name] = checks[name](value)
        except ValueError as error:
            raise SettingsError(f"{place(key)}setting {name!r}: {error}") from None
    return values
