"""One PyTorch optimizer, or a wrapper around some: where its tensors are, and what it has counted."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice, repeat
from operator import attrgetter, is_, is_not, itemgetter, methodcaller
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch

from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.common.optimizer import (
    GroupConstants,
    WeakOptimizerView,
    adam_table,
    class_name,
    not_an_optimizer,
    reference_to,
)
from trainprobe.adapters.torch.device.reader import TorchReader
from trainprobe.adapters.torch.step.encodings import decoded
from trainprobe.adapters.torch.step.state import StateFinder
from trainprobe.adapters.torch.step.wrappers import groups_within, has_hooks, own_groups, unwrapped, wrappers_and_inner
from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats, Int64s
from trainprobe.core.lazy import Lazy, now, then
from trainprobe.core.parameters import ParameterList, TensorGroup, same_objects
from trainprobe.core.source import AdamConstants, Groups
from trainprobe.core.unseen import Count, highest

_CONSTANTS = "betas", "eps", "weight_decay", "correct_bias", "bias_correction"
_MAPPINGS, _NONE = (dict, Mapping), repeat(None)
_grad, _is_leaf, _device = attrgetter("grad"), attrgetter("is_leaf"), attrgetter("device")
_lr, _step, _maximize = (methodcaller("get", key) for key in ("lr", "step", "maximize"))
_params, _call = itemgetter("params"), methodcaller("__call__")


def gradients_of(parameters: list[Any]) -> list[Any]:
    """Return each tensor's gradient, or None, without PyTorch's warning about tensors that are not leaves."""
    if False not in map(_is_leaf, parameters):
        return list(map(_grad, parameters))
    return [tensor.grad if tensor.is_leaf or tensor.retains_grad else None for tensor in parameters]


def with_decoupled_grads(gradients: list[Any], parameters: list[Any]) -> list[Any]:
    """Return the gradients, each replaced by its parameter's `decoupled_grad` (TransformerEngine) where it has one."""
    return [getattr(p, "decoupled_grad", grad) for p, grad in zip(parameters, gradients, strict=True)]


def _is_optimizer(given: Any) -> bool:
    """Return whether the object can be recorded as an optimizer: it has a `step`, or it holds several optimizers.

    One that only holds several optimizers, as torchtune's does, need not have a `step`.
    """
    if isinstance(given, torch.optim.lr_scheduler.LRScheduler | type):
        return False
    return callable(getattr(given, "step", None)) or (
        not isinstance(given, torch.nn.Module) and len(wrappers_and_inner(given)[1]) > 1
    )


@dataclass(slots=True)
class _UpdateCounts:
    """Holds the update counts that the optimizer keeps for parameters, followed by those that it keeps for groups."""

    values: Lazy[Floats]
    on_device: Any
    places: Int64s  # the indices of the tensors whose state has a count
    groups: bytes  # for each parameter group, whether it has a count


class _InnerOwnership(NamedTuple):
    """Caches which inner optimizer holds each parameter."""

    params: ParameterList
    held: list[list[int]]  # the ids of each inner optimizer's tensors
    parts: Int64s  # the index of each parameter's inner optimizer


class TorchOptimizer(WeakOptimizerView):
    """A view of a PyTorch optimizer or a wrapper of some, which gives its gradients, state, settings and counts."""

    reader: TorchReader
    # The next two are cached when the step's row is filled in, which is before the monitors ask for them.
    _counts: _UpdateCounts
    _constants: Lazy[tuple[GroupConstants, ...]] = ()
    _owners: _InnerOwnership | None = None
    _only_optimizer: Any = None  # the inner optimizer that `only_inner_optimizer` looks at
    # The inputs that Adam's table of constants depends on, and the function that builds the table.
    _adam_table_cache: tuple[tuple[Any, ...], Any] = (None,), None

    def __init__(self, optimizer: Any, label: str, catalog: Catalog, reader: TorchReader) -> None:
        optimizer = unwrapped(optimizer)
        if optimizer is not None and not _is_optimizer(optimizer):
            raise not_an_optimizer(optimizer, "PyTorch")
        super().__init__(optimizer, label, catalog, reader)
        self.divisor: SupportsFloat = 1.0  # the loss scale that is still in the gradients
        self.follows_passes = True  # whether a parameter's `grad` is where its backward passes add up
        self._all_are_parameters: tuple[ParameterList | None, bool] = (None, False)
        self._held: tuple[list[Any], list[Any]] = [], []  # the parameters as listed, and without duplicates
        self.parts: dict[int, int] = {}  # the place of each inner optimizer, by its id
        self._finder = StateFinder(catalog)
        self.find_inner_optimizers()

    def prepare(self) -> None:
        """Prepare for joining a session. Only subclasses have anything to do."""

    def find_inner_optimizers(self) -> None:
        """Find the wrappers and the inner optimizers again, since a wrapper may replace those that it holds."""
        wrappers, inner = ([], []) if self.instance is None else wrappers_and_inner(self.instance)
        self._wrappers, self._inner = list(map(reference_to, wrappers)), list(map(reference_to, inner))
        self.note_inner(inner)

    def note_inner(self, inner: Sequence[Any]) -> None:
        """Cache the inner optimizers' indices and class names, and where they take their gradients from."""
        self.is_single = len(inner) == 1
        parts = dict(zip(map(id, inner), itertools.count()))
        self._owners, self.parts = self._owners if parts == self.parts else None, parts
        # PyTorch's own optimizer, with no wrapper around it, can be asked for its groups and state directly.
        self._is_plain_optimizer = (
            self.is_single
            and inner[0] is self.instance
            and has_hooks(inner[0])
            and type(inner[0]).__module__.startswith("torch.optim.")
        )
        self.class_names = " ".join(dict.fromkeys(map(class_name, inner)))
        # TransformerEngine may take gradients from an attribute of its own, where they can have another type.
        self.decouples_gradients = any(
            getattr(optimizer, "__dict__", {}).get("use_decoupled_grad") for optimizer in inner
        )

    def inner(self) -> list[Any]:
        """Return the innermost optimizers that are still alive."""
        optimizers = [*map(_call, self._inner)]
        return [*compress(optimizers, map(is_not, optimizers, _NONE))]

    def optimizers(self) -> list[Any]:
        """Return the inner optimizers, then the wrappers around them."""
        optimizers = [*map(_call, self._inner + self._wrappers)]
        return [*compress(optimizers, map(is_not, optimizers, _NONE))]

    def param_groups(self) -> list[Mapping[str, Any]]:
        """Return the parameter groups of the optimizer and of those inside it."""
        if self._is_plain_optimizer and (optimizer := self._reference()) is not None:
            return optimizer.param_groups  # type: ignore[no-any-return]
        return groups_within(self._reference(), self.inner()) if self._wrappers else own_groups(self._reference())

    def groups(self) -> Groups:
        """Return the parameters in each parameter group."""
        return [*map(_params, self.param_groups())]

    @contextlib.contextmanager
    def only_inner_optimizer(self, part: int, params: ParameterList) -> Iterator[Flags]:
        """Limit `momentum` to inner optimizer `part` within the block, and yield a mask of its parameters.

        Parameters that no inner optimizer holds go with the first.
        """
        optimizer = self._inner[part]()
        held = [id(tensor) for group in own_groups(optimizer) for tensor in group["params"]]
        if self._owners is None or self._owners.params is not params or self._owners.held[part] != held:
            ids_by_optimizer = [
                [id(p) for group in own_groups(inner()) for p in group["params"]] for inner in self._inner
            ]
            parts = {key: index for index, keys in reversed([*enumerate(ids_by_optimizer)]) for key in keys}
            self._owners = _InnerOwnership(params, ids_by_optimizer, self.parts_of(params, parts))
        self._only_optimizer = optimizer
        try:
            yield self._owners.parts == part
        finally:
            self._only_optimizer = None

    def parts_of(self, params: ParameterList, parts: Mapping[int, int]) -> Int64s:
        """Return the index of each parameter's inner optimizer, given those indices by tensor id."""
        return np.array([parts.get(id(tensor), 0) for tensor in params.parameters], np.int64)

    def held(self) -> list[Any]:
        """Return the optimizer's parameters without duplicates, or the model's if it has none.

        The global gradient norm is taken over these.
        """
        listed = [*chain.from_iterable(self.groups())]
        if not same_objects(listed, self._held[0]):
            self._held = listed, list({id(tensor): tensor for tensor in listed}.values())
        return self._held[1] or self.model.parameters().parameters

    def held_devices(self) -> set[torch.device]:
        """Return the devices that the optimizer's parameters are on."""
        return {*map(_device, self.held())}

    def gradients(self, params: ParameterList) -> TensorGroup:
        """Return the gradients that exist, with the loss scale that is still in them as their divisor."""
        if self._all_are_parameters[0] is not params:
            self._all_are_parameters = (
                params,
                all(isinstance(tensor, torch.nn.Parameter) for tensor in params.parameters),
            )
        gradients = [*map(_grad, params.parameters)] if self._all_are_parameters[1] else gradients_of(params.parameters)
        if self.decouples_gradients:
            gradients = with_decoupled_grads(gradients, params.parameters)
        return TensorGroup.present(schema.GRAD, gradients, self.divisor)

    def state(self, params: ParameterList) -> list[TensorGroup]:
        """Return all tensors of the optimizer's state, as one group for each state key."""
        return self._finder.all(self.optimizers(), params)

    def momentum(self, params: ParameterList) -> TensorGroup:
        """Return each parameter's running average of the gradient: its `exp_avg` or `momentum_buffer`."""
        optimizers = (
            self.optimizers() if self._only_optimizer is None else [self._only_optimizer, *map(_call, self._wrappers)]
        )
        group = self._finder.first_of(optimizers, params, (schema.EXP_AVG, "momentum_buffer"))
        if {*map(type, group.tensors)} != {torch.Tensor}:
            group = group.where(np.array([isinstance(value, torch.Tensor) for value in group.tensors], bool))
        return decoded(group, optimizers, params.parameters)[0]

    def maximising_groups(self) -> tuple[int, ...]:
        """Return the indices of the parameter groups that have `maximize` set."""
        return (*compress(itertools.count(), map(_maximize, self.param_groups())),)

    def state_holders(self, params: ParameterList) -> tuple[ParameterList, Int64s | slice]:
        """Return the tensors that the optimizer keeps state for, and each recorded parameter's index among them."""
        return params, slice(None)

    def count(self) -> Lazy[int | None]:
        """Return, lazily, the highest `step` count in the optimizer's state and groups, and cache all the counts."""
        holders, _ = self.state_holders(self.model.latest or self.recorded_parameters())
        parameter_counts, group_counts = (
            self._finder.first_of(self.optimizers(), holders, ("step",)),
            [*map(_step, self.param_groups())],
        )
        has_count = bytes(map(is_not, group_counts, _NONE))
        values, on_device = self.reader.counts(
            [*parameter_counts.tensors, *compress(group_counts, has_count)] or [math.nan]
        )
        self._counts = _UpdateCounts(values, on_device, parameter_counts.places, has_count)
        return lambda: highest(set(now(values).tolist()))

    def will_count(self) -> bool:
        """Return whether the optimizer is expected to keep a step count once it has made an update.

        Nearly all do, and SGD does not. One that has state and no count has shown that it keeps none.
        """
        inner = self.inner()
        return bool(inner) and not any(
            isinstance(optimizer, torch.optim.SGD) or getattr(optimizer, "state", None) for optimizer in inner
        )

    def quick_count(self) -> Count:
        """Return a sample of the optimizer's step counts that is cheap enough to read around every step.

        It has the counts of each inner optimizer's first group, and of the first parameter that it made state for.
        """
        counts, owners, instance = list[Any](), list[object](), self._reference()
        if self._is_plain_optimizer and instance is not None:
            key, entry = (*islice(instance.state.items(), 1), (None, dict[str, Any]()))[0]
            updates = [self.reader.number(entry["step"])] if "step" in entry else []
            return Count(updates, (key, instance.param_groups[0]), None, True)
        for optimizer in self.inner():
            state, group = getattr(optimizer, "state", None), (*own_groups(optimizer), None)[0]
            key, entry = (*islice(state.items(), 1), (None, None))[0] if isinstance(state, _MAPPINGS) else (None, None)
            counts += map(_step, compress((group, entry), map(isinstance, (group, entry), repeat(_MAPPINGS))))
            owners += key, group if isinstance(optimizer, torch.optim.Optimizer) else None  # a load replaces the groups
        has_standard_load = getattr(type(instance), "load_state_dict", None) is torch.optim.Optimizer.load_state_dict
        updates = [*map(self.reader.number, compress(counts, map(is_not, counts, _NONE)))]
        return Count(updates, owners, None, has_standard_load and not self._wrappers)

    def group_constants(self) -> Lazy[tuple[GroupConstants, ...]]:
        """Read, cache and return each parameter group's betas, epsilon, weight decay and use of bias correction."""
        groups, rows = self.param_groups() or [{"params": []}], list[tuple[Any, ...]]()
        if self._wrappers:  # a wrapper's own groups may lack the constants of the optimizer inside it
            inner_groups = {
                id(p): group
                for optimizer in self.inner()
                for group in own_groups(optimizer)
                for p in group["params"][:1]
            }
            groups = [{**group, **inner_groups.get(id(next(iter(group["params"]), None)), {})} for group in groups]
        for group in groups:
            betas, epsilon, decay, *corrections = map(group.get, _CONSTANTS, (None, None, None, True, True))
            betas = betas if type(betas) in (tuple, list) and betas[1:] else (None, None)
            rows += ((*betas[:2], epsilon, decay, False not in map(bool, corrections)),)
        self._constants = self.read_constants(rows)
        return self._constants

    def learning_rates(self) -> Lazy[list[float | None]]:
        """Return each parameter group's learning rate."""
        return self.reader.kernels.numbers([*map(_lr, self.param_groups())])

    def adam_constants(self, params: ParameterList) -> AdamConstants:
        """Return each parameter's betas, epsilon and step count for the Adam update that has just been made."""
        key = params, (counts := self._counts).places, counts.groups
        if False in map(is_, key[:2], self._adam_table_cache[0]) or key[2:] != self._adam_table_cache[0][2:]:
            holders, owners = self.state_holders(params)
            parameter_counters = np.full(len(holders.parameters), -1)
            parameter_counters[counts.places] = np.arange(len(counts.places))
            has_count = np.frombuffer(counts.groups + b"\0", bool)
            group_counters = np.where(has_count, len(counts.places) + has_count.cumsum() - 1, -1)
            counters = np.where(
                parameter_counters[owners] < 0, group_counters[params.groups], parameter_counters[owners]
            )
            self._adam_table_cache = (
                key,
                partial(adam_table, params.groups.tobytes(), counters.astype(np.int64).tobytes()),
            )
        return AdamConstants(then(self._constants, self._adam_table_cache[1]), counts.values, counts.on_device)
