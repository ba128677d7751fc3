"""Finds which units of a ReLU-like activation fire. A share of zeros cannot tell dead units from sparse ones."""

import re
from collections import deque
from functools import cache
from typing import Any

import numpy as np

from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import now
from trainprobe.core.passes.autograd import Autograd
from trainprobe.core.passes.log import PassLog
from trainprobe.core.passes.rows import ModuleCall
from trainprobe.core.schema.details import UnitsRow

DEAD_AFTER = 10  # steps
_MOST_REMEMBERED = 10_000  # tensors
_SMOOTH_THRESHOLD = 1e-3  # a smooth rectifier's output never quite reaches 0


@cache
def _firing_threshold(kind: str) -> float | None:
    """Return the magnitude above which a unit fires, for a module or node of this name. None if it is not ReLU-like."""
    match = re.fullmatch(
        r"(?:inplace|new|fast|quick)?(relu6?|gelu|silu|swish|mish)(?:ext|activation|backward\d|tanh)?", kind, re.I
    )
    return None if match is None else 0.0 if match[1].lower().startswith("relu") else _SMOOTH_THRESHOLD


@cache
def _unit_axis(kind: str) -> int | None:
    """Return the axis of the units or channels in the output of a layer of this class, or None if that is unknown."""
    if re.search(r"Conv\w*\dd|BatchNorm|GroupNorm|InstanceNorm", kind):
        return 1
    return -1 if re.search("Linear|Dense|Conv1D", kind) else None


class UnitWatch:
    """Fills the table `units`: how many units of each activation are idle in a step, and how many are dead."""

    def __init__(self, autograd: Autograd, log: PassLog) -> None:
        self._autograd, self._log = autograd, log
        self._recent_layers: deque[tuple[int, int, int]] = deque(maxlen=8)  # each one's unit axis, dimensions and units
        self._last_node = -1  # the number of the node whose result was looked at last
        self._idle_steps: dict[tuple[Any, ...], Int64s] = {}  # for how many steps each unit has not fired

    def after(self, kind: str, result: Any) -> None:
        """Remember which axis holds the units in the result of a module of class `kind`, if that class shows it."""
        if (axis := _unit_axis(kind)) is not None and len(shape := getattr(result, "shape", ())) > 1:
            self._recent_layers.appendleft((axis, len(shape), shape[axis]))

    def look(self, call: ModuleCall, scope: str, item: str, tensor: Any, maker: str) -> None:
        """Log which units fired, if the tensor is the output of a ReLU-like activation.

        `maker` is the class of the module that has returned the tensor, if one has.
        """
        autograd = self._autograd
        node = autograd.node(tensor)
        threshold = _firing_threshold(maker)
        if threshold is None and node is not None and (threshold := _firing_threshold(node.name())) is not None:
            threshold = threshold if autograd.number(node) != self._last_node else None
        if threshold is None or len(tensor.shape) < 2 or 0 in tensor.shape:
            return
        self._last_node = -1 if node is None else autograd.number(node)
        with autograd.quietly():
            values = autograd.array(tensor)
            fitting = (
                layer_axis
                for layer_axis, ndim, units in self._recent_layers
                if ndim == values.ndim and values.shape[layer_axis] == units
            )
            axis = next(fitting, 1 if values.ndim > 3 else -1) % values.ndim
            # Most often each unit has fired within the first few examples, and the rest need not be read.
            first_examples = values[: max(len(values) // 16, 1)] if axis and autograd.on_host(tensor) else values
            fired = self._fired_units(first_examples, axis, threshold)
            if len(first_examples) < len(values) and not fired.all():
                fired = self._fired_units(values, axis, threshold)
            self._log.add_detail("units", self._rows, call, scope, item, autograd.fetch(fired))

    def _fired_units(self, values: Any, axis: int, threshold: float) -> Any:
        """Return, for each unit along `axis`, whether any of its values passes the firing threshold."""
        xp, other_axes = self._autograd.xp, tuple(dimension for dimension in range(values.ndim) if dimension != axis)
        silent = xp.amax(values, other_axes) <= threshold
        return ~(silent & (xp.amin(values, other_axes) >= -threshold) if threshold else silent)

    def _rows(self, entries: list[tuple[Any, ...]]) -> list[UnitsRow]:
        """Update for how many steps each unit has been idle, and return the step's rows of `units`."""
        fired: dict[tuple[Any, ...], Any] = {}
        for call, scope, item, lazy in entries:
            flags = now(lazy)
            key = call.fqn.vpp_stage, call.fqn.name, scope, call.index, item, len(flags)
            fired[key] = fired.get(key, False) | flags
        rows = []
        for key, flags in fired.items():
            idle = self._idle_steps[key] = np.where(flags, 0, self._idle_steps.pop(key, 0) + 1)
            rows.append(UnitsRow._make([*key, int(np.count_nonzero(idle)), int(np.count_nonzero(idle >= DEAD_AFTER))]))
        while len(self._idle_steps) > _MOST_REMEMBERED:  # the least recently used go first
            del self._idle_steps[next(iter(self._idle_steps))]
        return rows
