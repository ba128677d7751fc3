"""Reads the state and settings of MindSpore's two families of optimizer: `nn` and `experimental.optim`.

State is a tuple of parameters that lines up with `optimizer.parameters`. The parameters' own names are not reliable, so
a tuple is identified by the attribute that holds it.
"""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.experimental import optim

from trainprobe.adapters.mindspore import _compat
from trainprobe.adapters.mindspore.device.tensors import device_of
from trainprobe.core.lazy import Lazy, then
from trainprobe.core.schema import EXP_AVG, EXP_AVG_SQ
from trainprobe.core.source import Kernels

OPTIMIZERS = (nn.Optimizer, optim.Optimizer)

_SCOPE_ALIASES = {"moment1": EXP_AVG, "moments1": EXP_AVG, "moment2": EXP_AVG_SQ, "moments2": EXP_AVG_SQ}
_NON_STATE_ATTRIBUTES = {
    "parameters",
    _compat.OWN_PARAMETERS,
    "params",
    "learning_rate",
    "group_lr",
    "group_params",
    "lrs",
    "weight_decay",
}
_COUNTER_NAMES = ("state_step", "step_t", "global_step")


def innermost(optimizer: Any) -> Any:
    """Return the innermost optimizer in a wrapper such as `nn.LARS`, or None if the cell is or holds none."""
    for child in _compat.children_of(optimizer).values():
        if isinstance(child, OPTIMIZERS):
            return innermost(child)
    return optimizer if isinstance(optimizer, OPTIMIZERS) else None


def inside(wrapper: Any) -> list[Any]:
    """Return the optimizers in the attributes and containers of a wrapper that is not an optimizer itself."""
    values = [
        *getattr(wrapper, "__dict__", {}).values(),
        *(_compat.children_of(wrapper).values() if isinstance(wrapper, nn.Cell) else ()),
    ]
    values += [item for value in values if isinstance(value, list | tuple | nn.CellList) for item in value]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return list({id(value): value for value in values if isinstance(value, OPTIMIZERS)}.values())


def group_numbers(optimizer: Any) -> list[int]:
    """Return the group number of each parameter.

    `nn` optimizers forget their groups, so for them each distinct pair of learning rate and weight decay is a group.
    """
    if isinstance(optimizer, optim.Optimizer):
        return [number for number, group in enumerate(optimizer.param_groups) for _ in group["params"]]
    if not optimizer.is_group:
        return [0] * len(optimizer.parameters)
    numbers: dict[tuple[Any, ...], int] = {}
    settings = zip(optimizer.group_lr, optimizer.group_weight_decay, strict=True)
    keys = ((id(lr), decay if isinstance(decay, float) else id(decay)) for lr, decay in settings)
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def learning_rates(optimizer: Any, first_indices: Sequence[int]) -> list[Any]:
    """Return each group's learning rate as a number or tensor, or None if it is unknown.

    `first_indices` holds the index of each group's first parameter.
    """
    if isinstance(optimizer, optim.Optimizer):
        return [group["lr"] for group in optimizer.param_groups]
    if getattr(optimizer, "relative_step", False):  # AdaFactor works out a rate for each parameter
        return [None] * len(first_indices)
    rates = [
        optimizer.learning_rate[first] if optimizer.is_group_lr else optimizer.learning_rate for first in first_indices
    ]
    return [_current_learning_rate(rate, optimizer) for rate in rates]


def _current_learning_rate(rate: Any, optimizer: Any) -> Any:
    """Return a learning rate's or schedule's value at the optimizer's present step, or None if it cannot be read."""
    stored_rates = getattr(rate, "learning_rate", None)
    if not isinstance(rate, nn.Cell):
        return rate
    if not type(rate).__module__.startswith("mindspore.nn.optim") or not isinstance(stored_rates, ms.Parameter):
        # Calling a schedule that has state of its own would advance it.
        return None if any(True for _ in rate.get_parameters()) else rate(optimizer.global_step)
    if stored_rates.ndim and device_of(optimizer.global_step) != "CPU":
        return stored_rates[optimizer.global_step.clamp(0, len(stored_rates) - 1)]
    step = int(optimizer.global_step.item()) if stored_rates.ndim else 0
    return (
        stored_rates
        if not stored_rates.ndim
        else float(stored_rates.asnumpy()[step])
        if step < len(stored_rates)
        else None
    )


def _counter_and_offset(optimizer: Any) -> tuple[Any, int]:
    """Return the parameter that counts the optimizer's updates, or None, and what to add to get the true count."""
    candidates = (_compat.parameters_of(optimizer).get(name) for name in _COUNTER_NAMES)
    lags_by_one = type(optimizer).__module__.startswith("mindspore.mint") and "AdamW" in type(optimizer).__name__
    return next((value for value in candidates if value is not None), None), int(lags_by_one)


def counter(optimizer: Any, kernels: Kernels) -> Lazy[int | None]:
    """Return the optimizer's own count of its updates, lazily if it is on a device, or None if it has none."""
    value, offset = _counter_and_offset(optimizer)
    if value is None or value.has_init:
        return None if value is None else 0

    def to_count(counts: Any) -> int:
        return int(counts.flat[0]) + offset

    return then(kernels.fetch(value), to_count)


def counter_as_floats(optimizer: Any) -> Any:
    """Return the optimizer's update count as a float32 tensor on its device."""
    value, offset = _counter_and_offset(optimizer)
    with _compat.no_grad():
        return value.reshape(-1).astype(ms.float32) + offset


def state(optimizer: Any) -> dict[str, Sequence[Any]]:
    """Return the optimizer's state by scope, such as `exp_avg`, with a tensor or None for each parameter."""
    parameters, by_scope = optimizer.parameters, {}
    for name, values in {**vars(optimizer), **_compat.parameter_tuples(optimizer)}.items():
        lines_up = (
            isinstance(values, tuple | list) and len(values) == len(parameters) and name not in _NON_STATE_ATTRIBUTES
        )
        if lines_up and isinstance(values[0], ms.Parameter) and values[0] is not parameters[0]:
            by_scope[_SCOPE_ALIASES.get(name, name)] = values
    if isinstance(optimizer, nn.AdaMax):
        by_scope["exp_inf"] = by_scope.pop(EXP_AVG_SQ)
    elif isinstance(optimizer, nn.AdaFactor):  # the state that a parameter does not use is a placeholder
        for scope, factored in ((EXP_AVG_SQ, False), ("exp_avg_sq_row", True), ("exp_avg_sq_col", True)):
            by_scope[scope] = [
                tensor if (parameter.ndim > 1) == factored else None
                for parameter, tensor in zip(parameters, by_scope[scope], strict=True)
            ]
        if not optimizer.use_first_moment:
            del by_scope[EXP_AVG]
    elif isinstance(optimizer, optim.Optimizer) and any("amsgrad" in group for group in optimizer.param_groups):
        maxima, used_maxima = by_scope.pop("max_exp_avg_sq", None), list[Any]()
        for group in optimizer.param_groups:
            start, size = len(used_maxima), len(group["params"])
            group_maxima = group.get("max_exp_avg_sq") or (maxima or ())[start : start + size]
            used_maxima += group_maxima if group.get("amsgrad") and group_maxima else [None] * size
        if any(value is not None for value in used_maxima):
            by_scope["max_exp_avg_sq"] = used_maxima
    return by_scope


def momentum_scope(optimizer: Any) -> str:
    """Return the name of the state that holds the optimizer's running average of the gradient."""
    if isinstance(optimizer, nn.Momentum):
        return "moments"
    if isinstance(optimizer, nn.SGD | optim.SGD):
        return "accum"
    return "momentum_buf" if hasattr(optimizer, "momentum_buf") else EXP_AVG


def constants(optimizer: Any, first_indices: Sequence[int]) -> list[tuple[Any, ...]]:
    """Return each group's betas, epsilon, weight decay and bias-correction flag, as numbers or tensors."""
    if isinstance(optimizer, optim.Optimizer):
        groups = optimizer.param_groups
        rows = [(*group.get("betas", (None, None)), group.get("eps"), group.get("weight_decay")) for group in groups]
    else:
        shared = [getattr(optimizer, name, None) for name in ("beta1", "beta2", "eps")]
        decay = optimizer.weight_decay
        rows = [(*shared, decay[first] if isinstance(decay, tuple) else decay) for first in first_indices]
    return [(*row, not isinstance(optimizer, nn.AdamWeightDecay)) for row in rows]
