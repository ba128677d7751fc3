"""Finds the built-in rules, and turns the `rules` setting into the built-in and custom rules to run."""

import copy
import importlib
import numbers
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import fields
from operator import attrgetter
from typing import Any, cast

from trainprobe.core.errors import nearest
from trainprobe.rules import builtin
from trainprobe.rules.builtin.ranks import RankRule
from trainprobe.rules.rule import FunctionRule, Rule


def _built_in_rules() -> Iterator[type[Rule]]:
    """Import every module in `builtin/`, and yield its rule classes that have an `id`."""
    for module in pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}."):
        for member in vars(importlib.import_module(module.name)).values():
            if isinstance(member, type) and issubclass(member, Rule) and member.id:
                yield member


RULES = {rule.id: rule for rule in sorted(_built_in_rules(), key=attrgetter("order"))}
RANK_RULES = {key: rule for key, rule in RULES.items() if issubclass(rule, RankRule)}


class RuleSet:
    """The parsed `rules` setting.

    `thresholds` maps each enabled built-in rule to the thresholds that the user set. `own` has the user's custom rules.
    """

    def __init__(self, setting: Mapping[str, Any] | bool) -> None:
        """Parse the `rules` setting, and raise ValueError if it is invalid."""
        entries = {"*": setting} if isinstance(setting, bool) else dict(setting)
        default = entries.pop("*", True)
        self.own: dict[str, Rule] = {}
        for key, value in entries.items():
            if callable(value) or isinstance(value, Rule):
                self.own[key] = _custom_rule(key, value)
            elif key not in RULES:
                raise ValueError(f"there is no rule {key!r}. {nearest(key, RULES)}")
        chosen = {key: entries.get(key, default) for key in RULES}
        self.thresholds = {
            key: _validated_thresholds(key, value) for key, value in chosen.items() if value is not False
        }

    def __bool__(self) -> bool:
        return bool(self.thresholds or self.own)

    def for_one_optimizer(self) -> list[Rule]:
        """Return new instances of the enabled rules for one optimizer, without those that compare ranks."""
        rules = [RULES[key](**thresholds) for key, thresholds in self.thresholds.items() if key not in RANK_RULES]
        return rules + copy.deepcopy(list(self.own.values()))


def _custom_rule(key: str, definition: Any) -> Rule:
    """Return a user's `Rule` instance, `Rule` class or function as a rule with id `key`, or raise ValueError."""
    if key in RULES:
        raise ValueError(f"{key!r} is a built-in rule; give your own another name")
    if isinstance(definition, type) and issubclass(definition, Rule):
        definition = definition()
    try:
        rule: Rule = copy.deepcopy(definition) if isinstance(definition, Rule) else FunctionRule(definition)
    except TypeError as error:
        raise ValueError(f"each optimizer needs a copy of {key!r}, which cannot be made: {error}") from None
    if type(rule).check is Rule.check and type(rule).check_logged is Rule.check_logged:
        raise ValueError(f"{key!r} has neither a method check(step) nor check_logged(step)")
    rule.id, rule.independent = key, True
    return rule


def _validated_thresholds(rule: str, setting: Any) -> dict[str, Any]:
    """Return the thresholds that the user set for a built-in rule, or raise ValueError if one is unknown or invalid."""
    if setting is True:
        return {}
    defaults = {field.name: field.default for field in fields(cast(Any, RULES[rule]))}
    if not isinstance(setting, Mapping):
        raise ValueError(f"{rule!r} takes true, false or a table of thresholds, not {setting!r}")
    for key, value in setting.items():
        if key not in defaults:
            hint = nearest(str(key), defaults) or "It has none."
            raise ValueError(f"{rule!r} has no threshold {key!r}. {hint}")
        is_integer = isinstance(defaults[key], int)
        if (
            isinstance(value, bool)
            or not isinstance(value, numbers.Integral if is_integer else numbers.Real)
            or not 0 < float(value) < 2**31
        ):
            raise ValueError(f"{rule}.{key} must be a positive {'whole ' * is_integer}number, not {value!r}")
    return dict(setting)
