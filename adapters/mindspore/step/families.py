"""What MindSpore's two families of optimizer keep, and where.

State is a tuple of parameters that lines up with `optimizer.parameters`. The parameters' own names are not
reliable, so a tuple is known by the attribute that holds it.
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

_SCOPES = {"moment1": EXP_AVG, "moments1": EXP_AVG, "moment2": EXP_AVG_SQ, "moments2": EXP_AVG_SQ}
_NO_STATE = {
    "parameters",
    _compat.OWN_PARAMETERS,
    "params",
    "learning_rate",
    "group_lr",
    "group_params",
    "lrs",
    "weight_decay",
}
_COUNTERS = ("state_step", "step_t", "global_step")


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a wrapper such as `nn.LARS`, or None if a cell holds none."""
    for child in _compat.children_of(optimizer).values():
        if isinstance(child, OPTIMIZERS):
            return innermost(child)
    return optimizer if isinstance(optimizer, OPTIMIZERS) else None


def inside(wrapper: Any) -> list[Any]:
    """The optimizers in the attributes of an object that is none itself."""
    values = [
        *getattr(wrapper, "__dict__", {}).values(),
        *(_compat.children_of(wrapper).values() if isinstance(wrapper, nn.Cell) else ()),
    ]
    values += [item for value in values if isinstance(value, list | tuple | nn.CellList) for item in value]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return list({id(value): value for value in values if isinstance(value, OPTIMIZERS)}.values())


def group_numbers(optimizer: Any) -> list[int]:
    """Each parameter's group. `nn` optimizers forget their groups, so there a group is one set of settings."""
    if isinstance(optimizer, optim.Optimizer):
        return [number for number, group in enumerate(optimizer.param_groups) for _ in group["params"]]
    if not optimizer.is_group:
        return [0] * len(optimizer.parameters)
    numbers: dict[tuple[Any, ...], int] = {}
    settings = zip(optimizer.group_lr, optimizer.group_weight_decay, strict=True)
    keys = ((id(lr), decay if isinstance(decay, float) else id(decay)) for lr, decay in settings)
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def learning_rates(optimizer: Any, firsts: Sequence[int]) -> list[Any]:
    """As numbers or tensors. `firsts` holds the index of each group's first parameter."""
    if isinstance(optimizer, optim.Optimizer):
        return [group["lr"] for group in optimizer.param_groups]
    if getattr(optimizer, "relative_step", False):  # AdaFactor works out a rate for each parameter
        return [None] * len(firsts)
    rates = [optimizer.learning_rate[first] if optimizer.is_group_lr else optimizer.learning_rate for first in firsts]
    return [_rate(rate, optimizer) for rate in rates]


def _rate(rate: Any, optimizer: Any) -> Any:
    listed = getattr(rate, "learning_rate", None)
    if not isinstance(rate, nn.Cell):
        return rate
    if not type(rate).__module__.startswith("mindspore.nn.optim") or not isinstance(listed, ms.Parameter):
        # A schedule that keeps state would be moved on by one more call.
        return None if any(True for _ in rate.get_parameters()) else rate(optimizer.global_step)
    if listed.ndim and device_of(optimizer.global_step) != "CPU":
        return listed[optimizer.global_step.clamp(0, len(listed) - 1)]
    step = int(optimizer.global_step.item()) if listed.ndim else 0
    return listed if not listed.ndim else float(listed.asnumpy()[step]) if step < len(listed) else None


def _counter(optimizer: Any) -> tuple[Any, int]:
    """Return the parameter that counts its updates, if there is one, and by how many that is short."""
    found = (_compat.parameters_of(optimizer).get(name) for name in _COUNTERS)
    is_late = type(optimizer).__module__.startswith("mindspore.mint") and "AdamW" in type(optimizer).__name__
    return next((value for value in found if value is not None), None), int(is_late)


def counter(optimizer: Any, kernels: Kernels) -> Lazy[int | None]:
    value, short = _counter(optimizer)
    if value is None or value.has_init:
        return None if value is None else 0

    def first(counts: Any) -> int:
        return int(counts.flat[0]) + short

    return then(kernels.fetch(value), first)


def counter_as_floats(optimizer: Any) -> Any:
    """Return the same count in a float32 tensor on its device."""
    value, short = _counter(optimizer)
    with _compat.no_grad():
        return value.reshape(-1).astype(ms.float32) + short


def state(optimizer: Any) -> dict[str, Sequence[Any]]:
    """For each scope, a tensor or None for each parameter."""
    parameters, found = optimizer.parameters, {}
    for name, values in {**vars(optimizer), **_compat.parameter_tuples(optimizer)}.items():
        lines_up = isinstance(values, tuple | list) and len(values) == len(parameters) and name not in _NO_STATE
        if lines_up and isinstance(values[0], ms.Parameter) and values[0] is not parameters[0]:
            found[_SCOPES.get(name, name)] = values
    if isinstance(optimizer, nn.AdaMax):
        found["exp_inf"] = found.pop(EXP_AVG_SQ)
    elif isinstance(optimizer, nn.AdaFactor):  # what a parameter does not use is a placeholder
        for scope, factored in ((EXP_AVG_SQ, False), ("exp_avg_sq_row", True), ("exp_avg_sq_col", True)):
            found[scope] = [
                v if (p.ndim > 1) == factored else None for p, v in zip(parameters, found[scope], strict=True)
            ]
        if not optimizer.use_first_moment:
            del found[EXP_AVG]
    elif isinstance(optimizer, optim.Optimizer) and any("amsgrad" in group for group in optimizer.param_groups):
        maxima, kept = found.pop("max_exp_avg_sq", None), list[Any]()
        for group in optimizer.param_groups:
            start, size = len(kept), len(group["params"])
            own = group.get("max_exp_avg_sq") or (maxima or ())[start : start + size]
            kept += own if group.get("amsgrad") and own else [None] * size
        if any(value is not None for value in kept):
            found["max_exp_avg_sq"] = kept
    return found


def momentum_scope(optimizer: Any) -> str:
    if isinstance(optimizer, nn.Momentum):
        return "moments"
    if isinstance(optimizer, nn.SGD | optim.SGD):
        return "accum"
    return "momentum_buf" if hasattr(optimizer, "momentum_buf") else EXP_AVG


def constants(optimizer: Any, firsts: Sequence[int]) -> list[tuple[Any, ...]]:
    """Return each group's `GroupConstants`, as numbers or tensors."""
    if isinstance(optimizer, optim.Optimizer):
        groups = optimizer.param_groups
        given = [(*group.get("betas", (None, None)), group.get("eps"), group.get("weight_decay")) for group in groups]
    else:
        shared = [getattr(optimizer, name, None) for name in ("beta1", "beta2", "eps")]
        decay = optimizer.weight_decay
        given = [(*shared, decay[first] if isinstance(decay, tuple) else decay) for first in firsts]
    return [(*row, not isinstance(optimizer, nn.AdamWeightDecay)) for row in given]
