"""Recognising a PyTorch optimizer's formula, and collecting the inputs of its coming update."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from trainprobe.adapters.common.replay import trained_parameters
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.replay.audit.ops import OPS
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer
from trainprobe.adapters.torch.step.wrappers import own_groups
from trainprobe.core.source import Source
from trainprobe.replay.audit.tensors import ROUNDOFF
from trainprobe.replay.audit.update import ADAGRAD, ADAM, RMSPROP, SGD, Update
from trainprobe.replay.audit.verdicts import NotChecked

_NEEDS = {ADAM: "betas", SGD: "lr", RMSPROP: "alpha", ADAGRAD: "lr_decay"}
_STATE = {
    ADAM: {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    SGD: {"momentum_buffer"},
    RMSPROP: {"square_avg", "grad_avg", "momentum_buffer"},
    ADAGRAD: {"sum"},
}
_KNOWN_SETTINGS = re.compile(
    "params|param_names|name|.*lr.*|betas|eps|weight_decay|amsgrad|maximize|foreach|capturable|differentiable|fused|step"
    "|decoupled_weight_decay|bias_correction|correct_bias|momentum|dampening|nesterov|alpha|centered|.*_momentum"
    "|initial_accumulator_value"
)
_VARIANT = re.compile(
    "(?i:cautious|stable|belief|schedule|galore|atan|centrali|sparse|bit|sign|lars|lazy|noisy|private|clip|norm|tf|bert"
    "|masked|prox|kahan|sophia|riemann|decoupled)|(?<![A-Za-z])[A-Z]+(Adam|SGD)|Adam(?!W?(?:[A-Z][a-z]|_|$))|SGD[A-Z]\\b"
)


def _formula_of(optimizer: Any, group: Mapping[str, Any]) -> str | None:
    """Return the name of the standard formula that the optimizer should follow, or None if none is known.

    A third-party class promises a formula by its name, unless the name or its settings show a variant.
    """
    owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    names = " ".join(kind.__name__ for kind in type(optimizer).__mro__)
    formula = next((name for name, key in _NEEDS.items() if name in names and key in group), None)
    if owner.__module__.startswith("torch.optim."):
        return formula if owner.__name__ in (formula, "AdamW") else None
    has_more_settings = not all(map(_KNOWN_SETTINGS.fullmatch, getattr(optimizer, "defaults", group)))
    return None if has_more_settings or _VARIANT.search(owner.__name__.replace("CPU", "")) else formula


def _settings(optimizer: Any, group: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter group's hyperparameters and step count, in the form that the formulas take."""
    settings = {key: float(value) if isinstance(value, torch.Tensor) else value for key, value in group.items()}
    decoupled = getattr(optimizer, "adam_w_mode", getattr(optimizer, "adamw_mode", group.get("decoupled_weight_decay")))
    is_builtin = type(optimizer).__module__.startswith("torch.optim.")
    return settings | {
        "step": float(state.get("step", group.get("step", 0))),
        "betas": [*map(float, group.get("betas", ()))],
        "weight_decay": settings.get("weight_decay", 0.0),
        "bias_correction": group.get("bias_correction", group.get("correct_bias", True)),
        "decoupled": "AdamW" in type(optimizer).__name__
        or (bool(decoupled) if is_builtin or decoupled is not None else None),
    }


def _updates(view: TorchOptimizer, names: Mapping[int, Any]) -> Iterator[Update]:
    """Yield the inputs of the coming update for each weight whose formula and optimizer state are understood."""
    for optimizer in view.inner():
        is_wrapped = optimizer is not view.instance or _compat.has_foreign_step_hooks(optimizer)
        for group in own_groups(optimizer):
            for weight in group["params"] if (formula := _formula_of(optimizer, group)) else ():
                state = getattr(optimizer, "state", {}).get(weight, {})
                tensors = {key: value for key, value in state.items() if key != "step" and value is not None}
                is_known = tensors.keys() <= _STATE[formula or ""] and id(weight) in names
                is_known &= formula != ADAM or not tensors or "step" in state or "step" in group
                if is_known and all(
                    OPS.type_name(tensor) in ROUNDOFF for tensor in (weight, weight.grad, *tensors.values())
                ):
                    settings, kind = _settings(optimizer, group, state), type(optimizer).__name__
                    other_fields = formula or "", settings, tensors, float(view.divisor), is_wrapped
                    yield Update(names[id(weight)], weight, weight.grad, kind, *other_fields)


def updates_of(source: Source) -> list[Update]:
    """Return the inputs of each trained weight's coming update. Raise NotChecked if none can be checked."""
    view = cast(TorchOptimizer, source.optimizer)
    if not (updates := list(_updates(view, {id(weight): name for name, weight in trained_parameters([source])}))):
        raise NotChecked(f"the formula of {view.class_names} is not known, or its weights have no plain gradient")
    return updates
