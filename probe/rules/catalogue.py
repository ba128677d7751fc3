"""The built-in rules, and what the `rules` setting makes of them."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from trainprobe.core.errors import SettingsError, nearest
from trainprobe.rules import activations, gradients, memory, numerics, ranks, spikes, state, updates, wiring
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import RecordedStep

OwnRule = Callable[[RecordedStep], Any]

# Within a step, causes are asked before their effects, and otherwise in the order in which things happen.
_ORDER: tuple[type[Rule], ...] = (
    wiring.ConcurrentStep,
    numerics.Nonfinite,
    numerics.LossScaleCollapse,
    ranks.CollectiveMismatch,
    ranks.ReplicaDivergence,
    ranks.RankOutlier,
    wiring.EvalModeTraining,
    wiring.NotInOptimizer,
    wiring.GradsNotCleared,
    wiring.GradsDiscarded,
    wiring.AccumulationMismatch,
    numerics.ClippedBeforeUnscale,
    state.OptimizerStateReset,
    wiring.ChangedOutsideStep,
    updates.LrZero,
    updates.NotUpdating,
    state.StateInconsistent,
    updates.UpdateTooLarge,
    activations.AttentionLogitGrowth,
    activations.ActivationGrowth,
    activations.DeadUnits,
    gradients.NoGradient,
    gradients.GradVanishing,
    gradients.GradBelowEps,
    updates.UpdateLostToRounding,
    spikes.StaleSecondMoment,
    spikes.LossSpike,
    spikes.GradSpike,
    memory.MemoryGrowth,
    ranks.Straggler,
)
RULES = {rule.id: rule for rule in _ORDER}
RANK_RULES = {rule.id: rule for rule in _ORDER if issubclass(rule, ranks.RankRule)}


class RuleSet:
    """`thresholds` has the built-in rules that are on, and `own` the user's functions."""

    def __init__(self, setting: Mapping[str, Any] | bool) -> None:
        given = {"*": setting} if isinstance(setting, bool) else dict(setting)
        default = given.pop("*", True)
        self.own: dict[str, OwnRule] = {}
        for key, value in given.items():
            if callable(value) and key in RULES:
                raise SettingsError(f"setting 'rules': {key!r} is a built-in rule; give your own another name")
            if callable(value):
                self.own[key] = value
            elif key not in RULES:
                raise SettingsError(f"setting 'rules': there is no rule {key!r}. {nearest(key, RULES)}")
        chosen = {key: given.get(key, default) for key in RULES}
        self.thresholds = {key: _checked(key, value) for key, value in chosen.items() if value is not False}


def _checked(rule: str, given: Any) -> dict[str, Any]:
    if given is True:
        return {}
    defaults = {field.name: field.default for field in fields(RULES[rule])}
    if not isinstance(given, Mapping):
        raise SettingsError(f"setting 'rules': {rule!r} takes true, false or a table of thresholds, not {given!r}")
    for key, value in given.items():
        if key not in defaults:
            hint = nearest(str(key), defaults) or "It has none."
            raise SettingsError(f"setting 'rules': {rule!r} has no threshold {key!r}. {hint}")
        whole = isinstance(defaults[key], int)
        if (
            isinstance(value, bool)
            or not isinstance(value, numbers.Integral if whole else numbers.Real)
            or not 0 < float(value) < 2**31
        ):
            raise SettingsError(
                f"setting 'rules': {rule}.{key} must be a positive {'whole ' * whole}number, not {value!r}"
            )
    return dict(given)
