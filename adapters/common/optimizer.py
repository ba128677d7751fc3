"""Code that the views of PyTorch and MindSpore optimizers share."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.common.reader import Reader
from trainprobe.core.arrays import Floats
from trainprobe.core.errors import SettingsError
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, then
from trainprobe.core.parameters import ParameterList
from trainprobe.core.scalars import number_or_none
from trainprobe.core.source import OptimizerView, Source

_PLAIN_TYPES = frozenset({float, int, bool, type(None)})


class GroupConstants(NamedTuple):
    """The hyperparameters of one parameter group. Each is None if the optimizer has no such setting."""

    beta1: float | None
    beta2: float | None
    epsilon: float | None
    weight_decay: float | None
    corrects_bias: float | None


class WeakOptimizerView(OptimizerView):
    """An optimizer view that holds the optimizer weakly, so a forgotten probe keeps no model alive."""

    def __init__(self, optimizer: Any, label: str, catalog: Catalog, reader: Reader) -> None:
        self._reference, self.reader = reference_to(optimizer), reader
        view = weakref.ref(self)
        self.model = catalog.view(label, lambda: [] if (alive := view()) is None else alive.groups())
        self.source = Source(label, self.model, self, reader)

    @property
    def instance(self) -> Any:
        """Return the framework's optimizer object, or None if there is none or the program has dropped it."""
        return self._reference()

    def recorded_parameters(self) -> ParameterList:
        """Return the up-to-date list of the parameters that are recorded with this optimizer."""
        return self.model.parameters()

    def weights(self, params: ParameterList) -> list[Any]:
        """Return the tensors that hold the values of the listed parameters."""
        return params.parameters

    def read_constants(self, rows: list[tuple[Any, ...]]) -> Lazy[tuple[GroupConstants, ...]]:
        """Convert each group's row of hyperparameters, which may be numbers or tensors, to `GroupConstants`."""
        values = [*chain.from_iterable(rows)]
        if {*map(type, values)} <= _PLAIN_TYPES:
            return _parse_group_constants(*values)
        return then(self.reader.kernels.numbers(values), lambda numbers: _parse_group_constants(*numbers))

    def when_dropped(self, action: Callable[[], None], undo: ExitStack) -> None:
        """Call `action` when the optimizer is garbage collected, unless `undo` is closed first."""
        if isinstance(self._reference, weakref.ref):
            finaliser = weakref.finalize(self.instance, action)
            finaliser.atexit = False
            undo.callback(finaliser.detach)


def diagnostics(optimizers: Sequence[Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """Collect the scalars that the optimizers offer through a `diagnostics` method or attribute, by name."""
    scalars: dict[str, Any] = {}
    for optimizer in optimizers:
        try:
            if (offered := getattr(optimizer, "diagnostics", None)) is not None:
                scalars.update(_named_scalars(offered() if callable(offered) else offered, "", 0))
        except own_faults() as error:  # an error in the user's code must not cost the step its rows
            warn(f"{type(optimizer).__name__}.diagnostics raised {type(error).__name__} and is left out")
    return scalars


def count_column(count: int | None) -> dict[str, Any]:
    """Return the optimizer's update count as the `optimizer_steps` column of the `steps` table."""
    return {"optimizer_steps": count}


def group_columns(constants: Sequence[Sequence[float | None]]) -> dict[str, Any]:
    """Turn `GroupConstants` into the `steps` table's columns for each group's beta2, epsilon and weight decay."""
    columns = list(zip(*constants, strict=True))[1:4]
    return dict(zip(("group_beta2s", "group_epsilons", "group_weight_decays"), columns, strict=True))


@lru_cache(16)
def _parse_group_constants(*values: float | None) -> tuple[GroupConstants, ...]:
    """Split the flat hyperparameters of all groups into one `GroupConstants` for each group."""
    numbers, width = [*map(number_or_none, values)], len(GroupConstants._fields)
    return tuple(GroupConstants(*numbers[start : start + width]) for start in range(0, len(numbers), width))


@lru_cache(16)
def adam_table(groups: bytes, counters: bytes, constants: tuple[GroupConstants, ...]) -> Floats:
    """Return the array `AdamConstants.by_place`: each parameter's betas, epsilon and the index of its step count.

    `groups` and `counters` are the bytes of int64 arrays with each parameter's group and count index, or -1.
    """
    beta1, beta2, epsilon, _, corrects = np.array([*constants, [None] * 5], float)[np.frombuffer(groups, np.int64)].T
    places = np.frombuffer(counters, np.int64)
    factor = np.where(corrects == 0, 0, np.where(places < 0, np.nan, 1))
    return np.array([beta1 * factor, beta2 * factor, epsilon, places.clip(0)])


def class_name(optimizer: Any) -> str:
    """Return the full name of the optimizer's class, with its module."""
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def reference_to(optimizer: Any) -> Callable[[], Any]:
    """Return a weak reference to the optimizer, or a strong one if it cannot be referenced weakly."""
    try:
        return weakref.ref(optimizer)
    except TypeError:  # it is None, or has __slots__
        return lambda: optimizer


def not_an_optimizer(given: Any, framework: str) -> SettingsError:
    """Return the error to raise when the user's `optimizer` argument is not an optimizer."""
    return SettingsError(f"optimizer: expected a {framework} optimizer or a wrapper of one, got {type(given).__name__}")


def _named_scalars(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each number or single-element tensor in nested containers and objects, with its dotted path."""
    if set(value.shape) <= {1} if hasattr(value, "shape") else number_or_none(value) is not None:
        yield path or "diagnostics", value
    elif depth < 4 and not hasattr(value, "shape"):
        value = value._asdict() if hasattr(value, "_asdict") else value
        items = enumerate(value) if isinstance(value, list | tuple) else None
        for key, inner in items or (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items():
            yield from _named_scalars(inner, f"{path}.{key}" if path else str(key), depth + 1)
