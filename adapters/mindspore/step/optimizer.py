"""The view of one MindSpore optimizer: its gradients, state, settings and update count."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.common.optimizer import GroupConstants, WeakOptimizerView, adam_table
from trainprobe.adapters.common.reader import Reader
from trainprobe.adapters.mindspore.step import families
from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import Lazy, now, then
from trainprobe.core.parameters import ParameterList, TensorGroup, same_objects
from trainprobe.core.source import AdamConstants, Groups
from trainprobe.core.unseen import Count


class MindSporeOptimizer(WeakOptimizerView):
    def __init__(self, optimizer: Any, label: str, catalog: Catalog, reader: Reader) -> None:
        super().__init__(optimizer, label, catalog, reader)
        self.given: Sequence[Any] = ()  # the gradients passed to the optimizer call under way
        # By parameter id, the last backward pass's gradients of parameters that the optimizer does not hold.
        self.stray_gradients: dict[int, Any] = {}
        self.divisor = 1.0  # a scaler's loss scale, if the gradients are still scaled by it
        self.stepping = False  # True while Python calls the optimizer, or trainprobe calls its schedule
        self.watched_index = 0  # the index of the parameter whose gradients tell the passes apart
        # The `parameters` tuple that was grouped, its groups, and the index of each group's first parameter.
        self._groups: tuple[Any, list[list[Any]], list[int]] = (None, [], [])
        self._places: tuple[ParameterList | None, Int64s] = (None, np.empty(0, np.int64))
        self._constants: tuple[list[Any], tuple[GroupConstants, ...]] = [], ()

    @property
    def inner(self) -> Any:
        """Return the innermost optimizer, without wrappers such as `nn.LARS`, or None if there is no optimizer."""
        return None if (optimizer := self.instance) is None else families.innermost(optimizer)

    def groups(self) -> Groups:
        """Return the optimizer's parameters by group. When they change, choose one to watch in backward passes."""
        inner = self.inner
        if inner is not None and self._groups[0] is not inner.parameters:
            numbers = families.group_numbers(inner)
            groups: list[list[Any]] = [[] for _ in range(max(numbers) + 1)]
            for number, parameter in zip(numbers, inner.parameters, strict=True):
                groups[number].append(parameter)
            sizes = [parameter.size for parameter in inner.parameters]
            self.watched_index = min(range(len(sizes)), key=lambda i: (sizes[i] < 16, abs(sizes[i] - 1024)))
            self._groups = inner.parameters, groups, [numbers.index(number) for number in range(len(groups))]
        return self._groups[1]

    def by_place(self, scope: str, values: Sequence[Any], params: ParameterList, divisor: float = 1.0) -> TensorGroup:
        """Turn tensors that line up with the optimizer's parameters into a `TensorGroup` indexed like `params`."""
        if not values:
            return TensorGroup.present(scope, ())
        if self._places[0] is not params:
            by_id = {id(parameter): place for place, parameter in enumerate(params.parameters)}
            self._places = params, np.array([by_id[id(parameter)] for parameter in self.inner.parameters], np.int64)
        if len(values) != len(self._places[1]):
            raise ValueError(f"the optimizer has {len(self._places[1])} parameters and got {len(values)} gradients")
        present, places = TensorGroup.present(scope, values), self._places[1]
        return TensorGroup(
            scope, places if present.tensors is values else places[present.places], present.tensors, divisor
        )

    def gradients(self, params: ParameterList) -> TensorGroup:
        """Return the gradients passed to the optimizer, plus the last pass's for parameters that it does not hold."""
        held = self.by_place(schema.GRAD, self.given, params, self.loss_scale() * self.divisor)
        if not self.stray_gradients:
            return held
        stray_gradients = TensorGroup.present(
            schema.GRAD, [self.stray_gradients.get(id(parameter)) for parameter in params.parameters]
        )
        return replace(
            held,
            places=np.append(held.places, stray_gradients.places),
            tensors=[*held.tensors, *stray_gradients.tensors],
        )

    def state(self, params: ParameterList) -> list[TensorGroup]:
        """Return one `TensorGroup` for each kind of optimizer state, such as `exp_avg`."""
        state = {} if self.inner is None else families.state(self.inner)
        return [self.by_place(scope, values, params) for scope, values in state.items()]

    def momentum(self, params: ParameterList) -> TensorGroup:
        """Return the optimizer's running average of each gradient. The group is empty if there is none yet."""
        inner = self.inner
        values = () if inner is None else families.state(inner).get(families.momentum_scope(inner), ())
        return self.by_place(schema.EXP_AVG, values if values and not values[0].has_init else (), params)

    def maximising_groups(self) -> tuple[int, ...]:
        """Return the numbers of the parameter groups that have `maximize` set."""
        groups = getattr(self.inner, "param_groups", None) or ()
        return tuple(number for number, group in enumerate(groups) if group.get("maximize"))

    def group_constants(self) -> Lazy[tuple[GroupConstants, ...]]:
        """Return each group's betas, epsilon and weight decay.

        MindSpore keeps them in tensors, which are read again only if they are replaced or are parameters.
        """
        rows = families.constants(self.inner, self._groups[2])
        values = [*chain.from_iterable(rows)]
        if any(isinstance(value, ms.Parameter) for value in values):
            return self.read_constants(rows)
        if not same_objects(values, self._constants[0]):
            self._constants = values, now(self.read_constants(rows))
        return self._constants[1]

    def adam_constants(self, params: ParameterList) -> AdamConstants:
        """Return the betas, epsilon and update count that are needed to work out Adam's update from its moments."""
        table = partial(adam_table, params.groups.tobytes(), bytes(params.groups.nbytes))
        counts = then(count := self.count(), lambda known: np.array([known or 0.0], np.float64))
        on_device = families.counter_as_floats(self.inner) if callable(count) else None
        return AdamConstants(then(self.group_constants(), table), counts, on_device)

    def fits(self, tensors: Any) -> bool:
        """Return whether `tensors` is a list or tuple with the shapes of the optimizer's parameters."""
        shapes = [getattr(tensor, "shape", None) for tensor in tensors] if isinstance(tensors, tuple | list) else None
        return shapes == [parameter.shape for parameter in self.inner.parameters]

    def count(self) -> Lazy[int | None]:
        """Return how many updates the optimizer itself has counted, or None if that is unknown."""
        return None if self.instance is None else families.counter(self.inner, self.reader.kernels)

    def quick_count(self) -> Count:
        """Return the optimizer's update count with one weight's checksum, which shows whether an update was made.

        Some optimizers count in `get_lr`, which a training loop may call for each pass.
        """
        checksum: Lazy[int | None] = None
        if self.groups() and self.reader.has_values(watched := self.inner.parameters[self.watched_index]):
            checksum = then(self.reader.stats_of(watched), lambda stats: int(stats[schema.CHECKSUM]))
        return Count([self.count()], (), checksum)

    def loss_scale(self) -> float:
        """Return the loss scale that the optimizer itself divides gradients by."""
        return float(getattr(self.instance, "loss_scale", 1.0))

    def learning_rates(self) -> Lazy[list[float | None]]:
        """Return each group's learning rate for the update that is about to be made."""
        if not self.groups():
            return []
        was_stepping, self.stepping = self.stepping, True  # a schedule is a cell, and may be compiled
        try:
            return self.reader.kernels.numbers(families.learning_rates(self.inner, self._groups[2]))
        finally:
            self.stepping = was_stepping
