"""Recognising a MindSpore optimizer's formula, and collecting the inputs of its coming update."""

from typing import Any, cast

from mindspore import nn
from mindspore.experimental import optim

from trainprobe.adapters.common.replay import trained_parameters
from trainprobe.adapters.mindspore.step import families
from trainprobe.adapters.mindspore.step.optimizer import MindSporeOptimizer
from trainprobe.core.lazy import now
from trainprobe.core.source import Source
from trainprobe.replay.audit.update import ADAM, SGD, Update
from trainprobe.replay.audit.verdicts import NotChecked

_FORMULAS = {"Adam": ADAM, "AdamW": ADAM, "AdamWeightDecay": ADAM, "SGD": SGD, "Momentum": SGD}
_STATE = {"moments": "momentum_buffer", "accum": "momentum_buffer", "vhat": "max_exp_avg_sq"}


def _settings(optimizer: Any, kind: str, group: int) -> dict[str, Any]:
    """Return the hyperparameters of one parameter group, under the names that PyTorch gives them."""
    if isinstance(optimizer, optim.Optimizer):
        return {**optimizer.param_groups[group], "decoupled": kind == "AdamW"}
    return {
        "momentum": float(getattr(optimizer, "momentum", 0)),
        "dampening": getattr(optimizer, "dampening", 0),
        "nesterov": getattr(optimizer, "nesterov", False) or getattr(optimizer, "use_nesterov", False),
        "amsgrad": getattr(optimizer, "use_amsgrad", False),
        "decoupled": isinstance(optimizer, nn.AdamWeightDecay),
    }


def updates_of(source: Source) -> list[Update]:
    """Return the inputs of each trained weight's coming update. Raise NotChecked if the formula is unknown."""
    view = cast(MindSporeOptimizer, source.optimizer)
    inner, names = view.inner, {id(weight): name for name, weight in trained_parameters([source])}
    kinds = (kind.__name__ for kind in type(inner).__mro__ if kind.__module__.startswith("mindspore."))
    rates, constants = now(view.learning_rates()), now(view.group_constants())
    is_plain = not getattr(inner, "grad_centralization", False) and not getattr(inner, "dynamic_weight_decay", False)
    if (kind := next(kinds)) not in _FORMULAS or None in rates or not is_plain:
        raise NotChecked(f"the formula of this {type(inner).__name__} is not known")
    state, step, updates = families.state(inner), view.counter() or 0, []
    for index, (weight, group) in enumerate(zip(inner.parameters, families.group_numbers(inner), strict=True)):
        beta1, beta2, epsilon, decay, corrects = constants[group]
        decays = getattr(inner, "decay_flags", None) is None or inner.decay_flags[index] or kind == "SGD"
        settings = _settings(inner, kind, group) | {"lr": rates[group], "step": step, "betas": (beta1, beta2)}
        settings |= {"eps": epsilon, "weight_decay": (decay or 0.0) * decays, "bias_correction": bool(corrects)}
        weight_state = {_STATE.get(scope, scope): tensors[index] for scope, tensors in state.items()}
        weight_state = {
            scope: tensor for scope, tensor in weight_state.items() if tensor is not None and not tensor.has_init
        }
        if (is_first := weight_state.pop("stat", None)) is not None and float(is_first.reshape(-1)[0]):
            weight_state.pop("momentum_buffer", None)
        other_fields = (
            type(inner).__name__,
            _FORMULAS[kind],
            settings,
            weight_state,
            view.loss_scale(),
            inner is not view.instance,
        )
        updates += [Update(names[id(weight)], weight, view.given[index], *other_fields)] if id(weight) in names else []
    return updates
