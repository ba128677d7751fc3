"""The settings of a probe. Each is checked here, once, and a wrong one is never replaced by a default."""

import contextlib
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin
from urllib.parse import urlsplit

import msgspec
import numpy as np

from trainprobe.core.checks import Check, Flag, Natural, Positive, of_type, one_of, some
from trainprobe.core.config.files import line_of, parse_config, read_bytes
from trainprobe.core.config.msprobe import is_msprobe, translated
from trainprobe.core.errors import SettingsError, nearest, warn
from trainprobe.core.monitors.base import MONITOR_METHODS, Monitor, selection_of
from trainprobe.core.monitors.registry import DEEP_MONITORS, DEFAULT_MONITORS, MONITORS
from trainprobe.core.schema.audits import EXPERIMENTS
from trainprobe.core.selection import SELECTION_CHECKS, Selection

LIVE = ("monitors", "include", "exclude", "start", "stop", "every", "escalate")  # may change during a run
_MOST_TAGS, _LONGEST_TAG = 500, 1000
_ALL = "all"  # among monitors
OWN_RULE = "a function of the program"  # stands for a user's rule in a manifest

Config = Mapping[str, Any] | str | os.PathLike[str] | None
MoreChecks = Mapping[str, Callable[[Any], object]] | None  # of what only higher layers know: formats and rules
_Folder = Annotated[str, msgspec.Meta(pattern="^[^\0]+$", description="the path of a folder")]
_Rules = Annotated[bool | dict[str, Any], msgspec.Meta(description="false, or a table such as {'lr_zero': False}")]
_Size = Annotated[float, msgspec.Meta(ge=0, description="a number of 0 or more")]
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9, description="a number of seconds above 0")]
_Audit = Annotated[bool | dict[str, Any], msgspec.Meta(description="true, or a table such as {'every': 1000}")]
_Escalate = Annotated[bool | dict[str, Any], msgspec.Meta(description="true, or a table such as {'steps': 5}")]


def _folder(value: Any) -> Path:
    text = of_type(_Folder)(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if "://" in text:
        raise ValueError("expected a folder on a mounted file system, got a URL")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _format(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value() if isinstance(value, type) else value


def _monitor(value: Any) -> "str | Monitor":
    if isinstance(value, type) and issubclass(value, Monitor):
        value = value()
    if not isinstance(value, Monitor):
        return str(one_of([*MONITORS, _ALL])(value))
    value.kind = name_of(value)
    if (
        all(getattr(type(value), name) is getattr(Monitor, name) for name in MONITOR_METHODS)
        and not value.needs_framework
    ):
        raise ValueError(f"{type(value).__name__} has none of the methods {', '.join(MONITOR_METHODS)}")
    for setting in value.settings_when_alone:
        raise ValueError(f"{setting!r} holds for all monitors: give it to attach(), not to {type(value).__name__}")
    if not isinstance(value, MONITORS.get(value.kind, Monitor)):
        raise ValueError(f"{value.kind!r} is a built-in monitor; give {type(value).__name__} another `kind`")
    return value


def _monitors(value: Any) -> tuple[Any, ...]:
    monitors = some(_monitor)(value)
    if _ALL in monitors:
        given = [one for one in monitors if one != _ALL]
        monitors = (*given, *(kind for kind in MONITORS if kind not in map(name_of, given)))
    for kind, count in Counter(map(name_of, monitors)).items():
        if count > 1:
            raise ValueError(f"two monitors are of the kind {kind!r}; set another `kind` on one of them")
    return tuple(monitors)


def name_of(given: Any) -> str:
    """The name of a monitor or exporter, which may have been given by that name."""
    return given if isinstance(given, str) else str(getattr(given, "kind", "") or type(given).__name__)


def _rules(value: Any) -> dict[str, Any] | bool:
    rules = of_type(_Rules)(value)
    if isinstance(rules, bool):
        return rules
    return {key.strip().lower() if _is_tuning(given) else key: given for key, given in rules.items()}


def _is_tuning(given: Any) -> bool:
    """Whether an entry of `rules` is about a built-in rule, and is no rule itself."""
    return given is None or isinstance(given, numbers.Number | str | Mapping | list)


def _escalation(value: Any) -> dict[str, Any] | bool:
    checks = {"monitors": some(one_of(DEEP_MONITORS)), "steps": of_type(Positive)}
    if (table := of_type(_Escalate)(value)) is False:
        return False
    given = {} if table is True else {_spelled(key): inner for key, inner in table.items()}
    return _table({"monitors": DEEP_MONITORS, "steps": 20} | given, checks)


def _bad_step(value: Any) -> dict[str, Any] | None:
    checks = {
        "action": one_of(("explain", "skip", "stop")),
        "incidents": of_type(Positive),
        "gigabytes": of_type(_Size),
        "in_a_row": of_type(Positive),
    }
    if value is False:
        return None
    given = {_spelled(key): inner for key, inner in value.items()} if isinstance(value, Mapping) else {"action": value}
    return _table({"action": "explain", "incidents": 10, "gigabytes": 20, "in_a_row": 10} | given, checks)


def _audit(value: Any) -> dict[str, Any] | None:
    if (table := of_type(_Audit)(value)) is False:
        return None
    given = {} if table is True else {_spelled(key): inner for key, inner in table.items()}
    return _table(given, {"every": of_type(Positive), "skip": some(one_of(EXPERIMENTS))})


def _table(given: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    for key in sorted(given.keys() - checks.keys()):
        raise ValueError(f"unknown key {key!r}. {nearest(key, checks)}")
    return {key: checks[key](inner) for key, inner in given.items()}


def _tags(value: Any) -> dict[str, Any]:
    """Check the user's labels of a run. NumPy's scalars become Python's."""
    if not isinstance(value, Mapping) or len(value) > _MOST_TAGS:
        raise ValueError(f"expected a table of at most {_MOST_TAGS} tags, such as {{'width': 256}}")
    tags = {name: tag.item() if isinstance(tag, np.generic) else tag for name, tag in value.items()}
    for name, tag in tags.items():
        if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_TAG:
            raise ValueError(f"a tag's name is a text of 1 to {_LONGEST_TAG} characters, got {name!r:.60}")
        is_number = isinstance(tag, int | float) and abs(tag) < (2**63 if isinstance(tag, int) else math.inf)
        if not (tag is None or is_number or (isinstance(tag, str) and len(tag) <= _LONGEST_TAG)):
            expected = f"a finite number, true, false or a text of at most {_LONGEST_TAG} characters"
            raise ValueError(f"tag {name!r}: expected {expected}, got {tag!r:.60}")
    return tags


def _function(value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"expected a function that takes a finding, got {value!r}")
    return value


def _url(value: Any) -> str:
    """Check the form of `notify`'s URL. It is a secret, so no error shows it."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(value := value.strip() if isinstance(value, str) else "")
        is_of_apprise = parts.scheme not in ("http", "https") and "://" in value
        if re.fullmatch("[!-~]+", value) and (is_of_apprise or (parts.hostname and parts.port != 0)):
            return str(value)
    raise ValueError("expected a URL that starts with https:// or http://, and has no spaces")


@dataclass(frozen=True)
class ConfigFile:
    """The file, what it said, and the settings that keywords have taken out of its hands."""

    path: Path
    values: dict[str, Any] = field(repr=False)
    keywords: frozenset[str]


@dataclass(frozen=True)
class Settings:
    out: Annotated[Path | None, _folder] = None
    format: Annotated[tuple[Any, ...], some(_format)] = ("parquet",)
    monitors: Annotated[tuple[str | Monitor, ...], _monitors] = DEFAULT_MONITORS
    include: Annotated[tuple[str, ...], SELECTION_CHECKS["include"]] = ()
    exclude: Annotated[tuple[str, ...], SELECTION_CHECKS["exclude"]] = ()
    start: Annotated[int, SELECTION_CHECKS["start"]] = 0
    stop: Annotated[int | None, SELECTION_CHECKS["stop"]] = None
    every: Annotated[int | str, SELECTION_CHECKS["every"]] = 1
    ranks: Annotated[tuple[int, ...] | None, some(of_type(Natural))] = None
    first_step: Annotated[int | None, of_type(Natural)] = None
    accumulation_steps: Annotated[int | None, of_type(Positive)] = None
    exact: Annotated[bool, of_type(Flag)] = False
    rules: Annotated[Mapping[str, Any] | bool, _rules] = True
    on_finding: Annotated[Callable[[Any], Any] | None, _function] = None
    strict: Annotated[bool, of_type(Flag)] = False
    escalate: Annotated[Any, _escalation] = False
    bad_step: Annotated[Mapping[str, Any] | None, _bad_step] = None
    side_pass: Annotated[bool, of_type(Flag)] = False
    audit: Annotated[Mapping[str, Any] | None, _audit] = None
    stall_s: Annotated[float | None, of_type(_Seconds)] = None
    notify: Annotated[str | None, _url] = field(default=None, repr=False)
    tags: Annotated[Mapping[str, Any] | None, _tags] = None
    config_file: ConfigFile | None = field(default=None, compare=False)

    @staticmethod
    def of(config: Config = None, keywords: Mapping[str, Any] | None = None, more: MoreChecks = None) -> "Settings":
        """Keywords win over `config`. A value of None leaves a setting as it would be without it."""
        path, values = None, {}
        if isinstance(config, str | os.PathLike):
            path = Path(os.path.expanduser(config))
            values = file_values(path, read_bytes(path), more=more)
        elif isinstance(config, Mapping):
            values = _checked(_ours(config, "config"), lambda _: "config: ", more)
        elif config is not None:
            raise SettingsError(f"config: expected a dict or the path of a TOML, JSON or YAML file, got {config!r}")
        given = _checked(keywords or {}, lambda _: "", more)
        file = ConfigFile(path.absolute(), values, frozenset(given)) if path and path.is_file() else None
        return Settings(**values | given, config_file=file)._consistent()

    def changed(self, keywords: Mapping[str, Any]) -> "Settings":
        """For a run that is live. A value of None puts a setting back to its default."""
        defaults: dict[str, Any] = {_spelled(key): getattr(Settings, _spelled(key), None) for key in keywords}
        values = defaults | _checked(keywords, lambda _: "")
        for name in (name for name, value in values.items() if name not in LIVE and value != getattr(self, name)):
            raise SettingsError(f"setting {name!r} cannot change during a run; these can: {', '.join(LIVE)}")
        return replace(self, **values)._consistent()

    def _consistent(self) -> "Settings":
        own = {
            f"monitor {m.kind!r}, ": selection_of(m, self.selection) for m in self.monitors if isinstance(m, Monitor)
        }
        for where, (stop, start) in ((key, (one.stop, one.start)) for key, one in ({"": self.selection} | own).items()):
            if stop is not None and stop <= start:
                raise SettingsError(f"{where}setting 'stop' ({stop}) must be above 'start' ({start})")
        if self.ranks is not None and self.bad_step is not None and self.bad_step["action"] != "explain":
            raise SettingsError("setting 'bad_step': all ranks must skip or stop alike, so leave 'ranks' out")
        if self.stop is not None and self.stop <= (self.first_step or 0):
            raise SettingsError(f"setting 'stop' ({self.stop}) must be above 'first_step' ({self.first_step})")
        return self

    @property
    def selection(self) -> Selection:
        """That of the monitors which have none of their own."""
        return Selection(self.include, self.exclude, self.start, self.stop, self.every)

    @property
    def has_own_rules(self) -> bool:
        return not isinstance(self.rules, bool) and not all(map(_is_tuning, self.rules.values()))

    def as_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in CHECKS}
        if not isinstance(self.rules, bool):
            values["rules"] = {key: given if _is_tuning(given) else OWN_RULE for key, given in self.rules.items()}
        values |= {name: tuple(map(name_of, values[name])) for name in ("monitors", "format")}
        return values | {"out": None if self.out is None else str(self.out), "on_finding": None, "notify": None}

    def monitor_settings(self) -> dict[str, dict[str, Any]]:
        """For the manifest: the filters and schedule of each monitor that was given as an object."""
        own = {m.kind: selection_of(m, self.selection) for m in self.monitors if isinstance(m, Monitor)}
        return {kind: {key: getattr(selection, key) for key in SELECTION_CHECKS} for kind, selection in own.items()}


CHECKS: dict[str, Check] = {
    one.name: get_args(one.type)[1] for one in fields(Settings) if get_origin(one.type) is Annotated
}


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


def file_values(path: Path, data: bytes, quiet: bool = False, more: MoreChecks = None) -> dict[str, Any]:
    table, text = parse_config(path, data)
    table = dict(_ours(table, f"config file {path}", quiet))
    return _checked(table, lambda key: f"config file {path}, line {line_of(key, text)}: ", more)


def _spelled(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _checked(given: Mapping[Any, Any], place: Callable[[str], str], more: MoreChecks = None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = _spelled(key)
        if name not in CHECKS:
            raise SettingsError(f"{place(str(key))}unknown setting {key!r}. {nearest(name, CHECKS)}")
        if name in values:
            raise SettingsError(f"{place(key)}setting {name!r} is given twice")
        if value is None:
            continue
        try:
            values[name] = CHECKS[name](value)
            if more is not None and name in more:
                more[name](values[name])
        except ValueError as error:
            raise SettingsError(f"{place(key)}setting {name!r}: {error}") from None
    return values
