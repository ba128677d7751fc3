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
_ALL = "all"  # in the setting `monitors`, this stands for every built-in monitor
OWN_RULE = "a function of the program"  # stands for a user's rule in a manifest

Config = Mapping[str, Any] | str | os.PathLike[str] | None
# extra checks by setting, for what only higher layers know, such as formats and rules
MoreChecks = Mapping[str, Callable[[Any], object]] | None
_Folder = Annotated[str, msgspec.Meta(pattern="^[^\0]+$", description="the path of a folder")]
_Rules = Annotated[bool | dict[str, Any], msgspec.Meta(description="false, or a table such as {'lr_zero': False}")]
_Size = Annotated[float, msgspec.Meta(ge=0, description="a number of 0 or more")]
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9, description="a number of seconds above 0")]
_Audit = Annotated[bool | dict[str, Any], msgspec.Meta(description="true, or a table such as {'every': 1000}")]
_Escalate = Annotated[bool | dict[str, Any], msgspec.Meta(description="true, or a table such as {'steps': 5}")]


def _check_folder(value: Any) -> Path:
    """Return the setting `out` as an absolute path. Raise ValueError for a URL or anything else that is no path."""
    text = of_type(_Folder)(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if "://" in text:
        raise ValueError("expected a folder on a mounted file system, got a URL")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _normalize_format(value: Any) -> Any:
    """Return an entry of `format` with a name in lower case, or an exporter class instantiated."""
    return value.strip().lower() if isinstance(value, str) else value() if isinstance(value, type) else value


def _check_monitor(value: Any) -> "str | Monitor":
    """Return an entry of `monitors` as a built-in name or a `Monitor` instance. Raise ValueError if it is unusable."""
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


def _check_monitors(value: Any) -> tuple[Any, ...]:
    """Return the setting `monitors` as a tuple, with "all" expanded. Raise ValueError if two are of the same kind."""
    monitors = some(_check_monitor)(value)
    if _ALL in monitors:
        explicit = [monitor for monitor in monitors if monitor != _ALL]
        monitors = (*explicit, *(kind for kind in MONITORS if kind not in map(name_of, explicit)))
    for kind, count in Counter(map(name_of, monitors)).items():
        if count > 1:
            raise ValueError(f"two monitors are of the kind {kind!r}; set another `kind` on one of them")
    return tuple(monitors)


def name_of(monitor_or_exporter: Any) -> str:
    """Return the name of a monitor or exporter: the string itself, or else the object's `kind` or class name."""
    return (
        monitor_or_exporter
        if isinstance(monitor_or_exporter, str)
        else str(getattr(monitor_or_exporter, "kind", "") or type(monitor_or_exporter).__name__)
    )


def _check_rules(value: Any) -> dict[str, Any] | bool:
    """Return the setting `rules` as a boolean or a dict, in which built-in rules' names are in lower case."""
    rules = of_type(_Rules)(value)
    if isinstance(rules, bool):
        return rules
    return {key.strip().lower() if _tunes_built_in_rule(entry) else key: entry for key, entry in rules.items()}


def _tunes_built_in_rule(entry: Any) -> bool:
    """Return whether an entry of `rules` configures a built-in rule, rather than being a user's own rule."""
    return entry is None or isinstance(entry, numbers.Number | str | Mapping | list)


def _check_escalate(value: Any) -> dict[str, Any] | bool:
    """Return the setting `escalate` as False, or as a checked dict with the defaults filled in."""
    checks = {"monitors": some(one_of(DEEP_MONITORS)), "steps": of_type(Positive)}
    if (table := of_type(_Escalate)(value)) is False:
        return False
    options = {} if table is True else {_normalize_key(key): option for key, option in table.items()}
    return _check_table({"monitors": DEEP_MONITORS, "steps": 20} | options, checks)


def _check_bad_step(value: Any) -> dict[str, Any] | None:
    """Return the setting `bad_step`, an action or a dict, as a checked dict with the defaults. False gives None."""
    checks = {
        "action": one_of(("explain", "skip", "stop")),
        "incidents": of_type(Positive),
        "gigabytes": of_type(_Size),
        "in_a_row": of_type(Positive),
    }
    if value is False:
        return None
    options = (
        {_normalize_key(key): option for key, option in value.items()}
        if isinstance(value, Mapping)
        else {"action": value}
    )
    return _check_table({"action": "explain", "incidents": 10, "gigabytes": 20, "in_a_row": 10} | options, checks)


def _check_audit(value: Any) -> dict[str, Any] | None:
    """Return the setting `audit` as a checked dict, which is empty for True. False gives None."""
    if (table := of_type(_Audit)(value)) is False:
        return None
    options = {} if table is True else {_normalize_key(key): option for key, option in table.items()}
    return _check_table(options, {"every": of_type(Positive), "skip": some(one_of(EXPERIMENTS))})


def _check_table(options: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Return a dict-valued setting with each value passed through its check. Raise ValueError for an unknown key."""
    for key in sorted(options.keys() - checks.keys()):
        raise ValueError(f"unknown key {key!r}. {nearest(key, checks)}")
    return {key: checks[key](option) for key, option in options.items()}


def _check_tags(value: Any) -> dict[str, Any]:
    """Return the setting `tags`, the user's labels of a run, checked and with NumPy's scalars made Python's."""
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


def _check_callback(value: Any) -> Any:
    """Return the setting `on_finding`. Raise ValueError if it is not callable."""
    if not callable(value):
        raise ValueError(f"expected a function that takes a finding, got {value!r}")
    return value


def _check_url(value: Any) -> str:
    """Return the setting `notify` if it has the form of a URL. It is a secret, so no error shows it."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(value := value.strip() if isinstance(value, str) else "")
        is_apprise_url = parts.scheme not in ("http", "https") and "://" in value
        if re.fullmatch("[!-~]+", value) and (is_apprise_url or (parts.hostname and parts.port != 0)):
            return str(value)
    raise ValueError("expected a URL that starts with https:// or http://, and has no spaces")


@dataclass(frozen=True)
class ConfigFile:
    """A config file's path, the settings that it held at the start, and the names of those that keywords override."""

    path: Path
    values: dict[str, Any] = field(repr=False)
    keywords: frozenset[str]


@dataclass(frozen=True)
class Settings:
    """The checked settings of a probe. Each field's annotation holds its check, and docs/settings.md its meaning."""

    out: Annotated[Path | None, _check_folder] = None
    format: Annotated[tuple[Any, ...], some(_normalize_format)] = ("parquet",)
    monitors: Annotated[tuple[str | Monitor, ...], _check_monitors] = DEFAULT_MONITORS
    include: Annotated[tuple[str, ...], SELECTION_CHECKS["include"]] = ()
    exclude: Annotated[tuple[str, ...], SELECTION_CHECKS["exclude"]] = ()
    start: Annotated[int, SELECTION_CHECKS["start"]] = 0
    stop: Annotated[int | None, SELECTION_CHECKS["stop"]] = None
    every: Annotated[int | str, SELECTION_CHECKS["every"]] = 1
    ranks: Annotated[tuple[int, ...] | None, some(of_type(Natural))] = None
    first_step: Annotated[int | None, of_type(Natural)] = None
    accumulation_steps: Annotated[int | None, of_type(Positive)] = None
    exact: Annotated[bool, of_type(Flag)] = False
    rules: Annotated[Mapping[str, Any] | bool, _check_rules] = True
    on_finding: Annotated[Callable[[Any], Any] | None, _check_callback] = None
    strict: Annotated[bool, of_type(Flag)] = False
    escalate: Annotated[Any, _check_escalate] = False
    bad_step: Annotated[Mapping[str, Any] | None, _check_bad_step] = None
    side_pass: Annotated[bool, of_type(Flag)] = False
    audit: Annotated[Mapping[str, Any] | None, _check_audit] = None
    stall_s: Annotated[float | None, of_type(_Seconds)] = None
    notify: Annotated[str | None, _check_url] = field(default=None, repr=False)
    tags: Annotated[Mapping[str, Any] | None, _check_tags] = None
    config_file: ConfigFile | None = field(default=None, compare=False)

    @staticmethod
    def of(
        config: Config = None, keywords: Mapping[str, Any] | None = None, more_checks: MoreChecks = None
    ) -> "Settings":
        """Build checked settings from a config dict or file and from keywords, which win. Raise `SettingsError`.

        A value of None counts as not given. `more_checks` has extra checks by setting.
        """
        path, values = None, {}
        if isinstance(config, str | os.PathLike):
            path = Path(os.path.expanduser(config))
            values = file_values(path, read_bytes(path), more_checks=more_checks)
        elif isinstance(config, Mapping):
            values = _check_values(_translate_if_msprobe(config, "config"), lambda _: "config: ", more_checks)
        elif config is not None:
            raise SettingsError(f"config: expected a dict or the path of a TOML, JSON or YAML file, got {config!r}")
        keyword_values = _check_values(keywords or {}, lambda _: "", more_checks)
        file = ConfigFile(path.absolute(), values, frozenset(keyword_values)) if path and path.is_file() else None
        return Settings(**values | keyword_values, config_file=file)._check_consistency()

    def changed(self, keywords: Mapping[str, Any]) -> "Settings":
        """Return a copy with these settings changed, as on a live run. None restores a default.

        Raise `SettingsError` for a wrong value, or for a change of a setting that is fixed during a run.
        """
        defaults: dict[str, Any] = {
            _normalize_key(key): getattr(Settings, _normalize_key(key), None) for key in keywords
        }
        values = defaults | _check_values(keywords, lambda _: "")
        for name in (name for name, value in values.items() if name not in LIVE and value != getattr(self, name)):
            raise SettingsError(f"setting {name!r} cannot change during a run; these can: {', '.join(LIVE)}")
        return replace(self, **values)._check_consistency()

    def _check_consistency(self) -> "Settings":
        """Return these settings, or raise `SettingsError` for a contradiction, such as `stop` before `start`."""
        selections = {
            f"monitor {monitor.kind!r}, ": selection_of(monitor, self.selection)
            for monitor in self.monitors
            if isinstance(monitor, Monitor)
        }
        for where, (stop, start) in (
            (key, (selection.stop, selection.start)) for key, selection in ({"": self.selection} | selections).items()
        ):
            if stop is not None and stop <= start:
                raise SettingsError(f"{where}setting 'stop' ({stop}) must be above 'start' ({start})")
        if self.ranks is not None and self.bad_step is not None and self.bad_step["action"] != "explain":
            raise SettingsError("setting 'bad_step': all ranks must skip or stop alike, so leave 'ranks' out")
        if self.stop is not None and self.stop <= (self.first_step or 0):
            raise SettingsError(f"setting 'stop' ({self.stop}) must be above 'first_step' ({self.first_step})")
        return self

    @property
    def selection(self) -> Selection:
        """The filters and schedule of the monitors that have none of their own."""
        return Selection(self.include, self.exclude, self.start, self.stop, self.every)

    @property
    def has_own_rules(self) -> bool:
        """Whether `rules` holds any rule of the user's own."""
        return not isinstance(self.rules, bool) and not all(map(_tunes_built_in_rule, self.rules.values()))

    def as_json(self) -> dict[str, Any]:
        """Return the settings as the manifest stores them: objects by name, and without the callback and the notify
        URL.
        """
        values = {name: getattr(self, name) for name in CHECKS}
        if not isinstance(self.rules, bool):
            values["rules"] = {
                key: entry if _tunes_built_in_rule(entry) else OWN_RULE for key, entry in self.rules.items()
            }
        values |= {name: tuple(map(name_of, values[name])) for name in ("monitors", "format")}
        return values | {"out": None if self.out is None else str(self.out), "on_finding": None, "notify": None}

    def monitor_settings(self) -> dict[str, dict[str, Any]]:
        """Return, for the manifest, the filters and schedule of each monitor that was given as an object."""
        selections = {
            monitor.kind: selection_of(monitor, self.selection)
            for monitor in self.monitors
            if isinstance(monitor, Monitor)
        }
        return {
            kind: {key: getattr(selection, key) for key in SELECTION_CHECKS} for kind, selection in selections.items()
        }


CHECKS: dict[str, Check] = {
    setting.name: get_args(setting.type)[1] for setting in fields(Settings) if get_origin(setting.type) is Annotated
}


def _translate_if_msprobe(config: Mapping[str, Any], where: str, quiet: bool = False) -> Mapping[str, Any]:
    """Return a config as it is or, if it is msprobe's, translated. Warn of its unused keys unless `quiet`."""
    if not is_msprobe(config):
        return config
    try:
        settings, unused = translated(config)
    except ValueError as error:
        raise SettingsError(f"{where}, which is msprobe's: {error}") from None
    if unused and not quiet:
        warn(f"{where} is msprobe's, and these keys have no effect here: {', '.join(unused)}")
    return settings


def file_values(path: Path, data: bytes, quiet: bool = False, more_checks: MoreChecks = None) -> dict[str, Any]:
    """Parse a config file's bytes, and return its checked settings. An error names the file and the line.

    `quiet` leaves out the warning about msprobe keys that have no effect.
    """
    table, text = parse_config(path, data)
    table = dict(_translate_if_msprobe(table, f"config file {path}", quiet))
    return _check_values(table, lambda key: f"config file {path}, line {line_of(key, text)}: ", more_checks)


def _normalize_key(key: object) -> str:
    """Return a setting's name in lower case, with underscores for hyphens."""
    return str(key).strip().lower().replace("-", "_")


def _check_values(
    unchecked: Mapping[Any, Any], error_prefix: Callable[[str], str], more_checks: MoreChecks = None
) -> dict[str, Any]:
    """Return the checked value of each setting that is not None, by its normalized name, or raise `SettingsError`.

    `error_prefix` returns the start of the error message for a key, such as its file and line.
    """
    values: dict[str, Any] = {}
    for key, value in unchecked.items():
        name = _normalize_key(key)
        if name not in CHECKS:
            raise SettingsError(f"{error_prefix(str(key))}unknown setting {key!r}. {nearest(name, CHECKS)}")
        if name in values:
            raise SettingsError(f"{error_prefix(key)}setting {name!r} is given twice")
        if value is None:
            continue
        try:
            values[name] = CHECKS[name](value)
            if more_checks is not None and name in more_checks:
                more_checks[name](values[name])
        except ValueError as error:
            raise SettingsError(f"{error_prefix(key)}setting {name!r}: {error}") from None
    return values
