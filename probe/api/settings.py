"""Checking settings, including the checks that need the exporters and the rules, which `core` cannot import."""

from collections.abc import Mapping
from typing import Any

from trainprobe.core.config.settings import Config, Settings, name_of
from trainprobe.core.errors import SettingsError, nearest
from trainprobe.core.monitors.registry import MONITORS
from trainprobe.exporters.registry import check_formats
from trainprobe.exporters.webhook import check_url
from trainprobe.rules.catalogue import RuleSet
from trainprobe.rules.evidence import monitors_needed


def checked_settings(config: Config, keywords: Mapping[str, Any]) -> Settings:
    """Return the `Settings` from `config` and the keywords, or raise `SettingsError`.

    Beyond the checks of `Settings.of`, this checks the formats, the rules, the monitors they need, and the notify URL.
    """
    settings = Settings.of(config, keywords, {"format": check_formats, "rules": RuleSet, "notify": check_url})
    kinds = {*MONITORS, *map(name_of, settings.monitors)}
    for key, rule in RuleSet(settings.rules).own.items():
        for need in sorted(monitors_needed(rule.needs) - kinds):
            raise SettingsError(f"setting 'rules': {key!r} needs {need!r}, which is no monitor. {nearest(need, kinds)}")
    return settings
