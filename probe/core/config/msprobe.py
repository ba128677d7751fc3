"""Translating the config files of msprobe's monitor, version 1 and 2, into trainprobe's settings."""

import os
from collections.abc import Mapping
from typing import Any

_V1_MONITORS = {
    "param_distribution": ["param"],
    "mv_distribution": ["optimizer"],
    "wg_distribution": ["grad"],
    "mg_direction": ["grad", "optimizer"],
    "ur_distribution": ["histogram"],
    "xy_distribution": ["activation"],
    "monitor_mbs_grad": ["local_grad"],
    "recording_l2_features": ["spectral", "attention"],
}
_V2_MONITORS = {
    "param": "param",
    "optimizer": "optimizer",
    "weight_grad": "grad",
    "module": "activation",
    "cc": "collective",
}
_MSPROBE_ONLY_KEYS = {
    *_V1_MONITORS,
    "cc_distribution",
    "targets",
    "ops",
    "module_ranks",
    "collect_times",
    "output_dir",
    "framework",
}


def is_msprobe(config: Mapping[Any, Any]) -> bool:
    """Return whether a config is msprobe's, by keys that only that tool has."""
    return isinstance(config.get("monitors"), Mapping) or not _MSPROBE_ONLY_KEYS.isdisjoint(config)


def translated(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Translate an msprobe config. Return trainprobe's settings, and the keys that have no effect here.

    Raise ValueError for a value of the wrong type, or if the config switches no monitor on.
    """
    unused = dict(config)
    start, every = _pop_number(unused, "start_step") or 0, _pop_number(unused, "step_interval") or 1
    # in msprobe, 0 means to wait for an edit of the file
    times = None if unused.get("collect_times") == 0 else _pop_number(unused, "collect_times")
    stop = _pop_number(unused, "stop_step")
    ends = [end for end in (stop, times and start + times * every) if end]
    settings: dict[str, Any] = {"start": start, "every": every, "stop": min(ends, default=None)}
    settings["ranks"] = next((ranks for key in ("rank", "module_ranks") if (ranks := unused.pop(key, [])) != []), None)
    settings["out"] = unused.pop("output_dir", None) or os.environ.get("MONITOR_OUTPUT_DIR")
    if str(unused.get("format") or "csv").strip().lower() in ("csv", "tensorboard"):
        settings["format"] = (unused.pop("format", None) or "csv").strip()
    monitors, targets = (_pop_v2_monitors if isinstance(unused.get("monitors"), Mapping) else _pop_v1_monitors)(unused)
    if not monitors:
        raise ValueError(
            "it switches no monitor on" + f"; these keys have no effect here: {', '.join(unused)}" * bool(unused)
        )
    return settings | {"monitors": monitors, "include": targets}, list(map(str, unused))


def _pop_number(unused: dict[str, Any], key: str) -> int | None:
    """Remove and return a whole number, or None if the key is absent. Only `start_step` may be 0."""
    value = unused.pop(key, None)
    if value is not None and (type(value) is not int or value < (key != "start_step")):
        raise ValueError(f"{key!r} must be a whole number{' above 0' * (key != 'start_step')}, not {value!r}")
    return value


def _pop_flag(table: dict[str, Any], key: str, default: bool = False) -> bool:
    """Remove and return a boolean, or `default` if the key is absent. Raise ValueError for any other type."""
    value = table.pop(key, default)
    if not isinstance(value, bool):
        raise ValueError(f"{key!r} must be true or false, not {value!r}")
    return value


def _as_dict(key: str, value: Any) -> dict[str, Any]:
    """Return a copy of the table under `key`. Raise ValueError if `value` is not a table."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{key!r} must be a table, not {value!r}")
    return dict(value)


def _pop_v1_monitors(unused: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Remove a version 1 config's monitor keys from `unused`, and return the monitors and the `include` patterns."""
    monitors = [
        monitor for key, names_for_key in _V1_MONITORS.items() if _pop_flag(unused, key) for monitor in names_for_key
    ]
    collectives = _as_dict("cc_distribution", unused.pop("cc_distribution", {}))
    monitors += ["collective"] * _pop_flag(collectives, "enable")
    unused |= {f"cc_distribution.{key}": value for key, value in collectives.items()}
    wants_all_activations, targets = (
        _pop_flag(unused, "all_xy") and "activation" in monitors,
        _as_dict("targets", unused.get("targets") or {}),
    )
    if wants_all_activations and targets:  # a config file has one filter for all monitors
        return monitors, []
    unused.pop("targets", None)
    names = [str(name).rpartition(":")[2] for name in targets]  # without the pipeline chunk's number
    return monitors, [pattern for name in names for pattern in ([f"{name}*"] if name else ["*"])]


def _pop_v2_monitors(unused: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Remove a version 2 config's monitor tables from `unused`, and return the monitors and the `include` patterns."""
    monitors, targets = list[str](), list[Any]()
    for key, value in unused.pop("monitors").items():
        options = _as_dict(f"monitors.{key}", value)
        if key not in _V2_MONITORS:
            unused[f"monitors.{key}"] = value
        elif _pop_flag(options, "enabled", key == "module"):
            monitors += [_V2_MONITORS[key], *["local_grad"] * _pop_flag(options, "monitor_mbs_grad")]
            if key == "module":  # msprobe's other monitors ignore `targets`
                targets = options.pop("targets", None) or []
            unused |= {f"monitors.{key}.{name}": option for name, option in options.items()}
    if not isinstance(targets, list):
        raise ValueError("'targets' must be a list of parts of names")
    if targets and set(monitors) - {"activation", "collective"}:  # a config file has one filter for all monitors
        unused["monitors.module.targets"], targets = targets, []
    return monitors, [f"*{word}*" for word in targets]
