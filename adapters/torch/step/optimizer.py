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
from trainprobe.adapters.torch.step.wrappers import family, groups_within, has_hooks, own_groups, unwrapped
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
    if False not in map(_is_leaf, parameters):
        return list(map(_grad, parameters))
    return [tensor.grad if tensor.is_leaf or tensor.retains_grad else None for tensor in parameters]  # else it warns


def decoupled(gradients: list[Any], parameters: list[Any]) -> list[Any]:
    return [getattr(p, "decoupled_grad", grad) for p, grad in zip(parameters, gradients, strict=True)]


def _is_optimizer(given: Any) -> bool:
    """One that only holds several optimizers, as torchtune's does, need not have a `step`."""
    if isinstance(given, torch.optim.lr_scheduler.LRScheduler | type):
        return False
    return callable(getattr(given, "step", None)) or (
        not isinstance(given, torch.nn.Module) and len(family(given)[1]) > 1
    )


@dataclass(slots=True)
class _Counts:
    """The counts of updates that parameters have, followed by those that groups have."""

    values: Lazy[Floats]
    on_device: Any
    places: Int64s  # of the tensors that the state is kept for
    groups: bytes  # whether each has one


class _Owners(NamedTuple):
    params: ParameterList
    held: list[list[int]]  # the ids of each inner optimizer's tensors
    parts: Int64s  # of each parameter


class TorchOptimizer(WeakOptimizerView):
    reader: TorchReader
    # These are as they were read for the step's row, which is before the monitors ask.
    _counts: _Counts
    _constants: Lazy[tuple[GroupConstants, ...]] = ()
    _owners: _Owners | None = None
    _only: Any = None  # the inner optimizer that `one_part` looks at
    _counters: tuple[tuple[Any, ...], Any] = (None,), None  # what Adam's table rests on, and what makes it

    def __init__(self, optimizer: Any, label: str, catalog: Catalog, reader: TorchReader) -> None:
        optimizer = unwrapped(optimizer)
        if optimizer is not None and not _is_optimizer(optimizer):
            raise not_an_optimizer(optimizer, "PyTorch")
        super().__init__(optimizer, label, catalog, reader)
        self.divisor: SupportsFloat = 1.0  # the loss scale that is still in the gradients
        self.follows_passes = True  # whether a parameter's `grad` is where its backward passes add up
        self._leaves: tuple[ParameterList | None, bool] = (None, False)
        self._held: tuple[list[Any], list[Any]] = [], []  # as listed, and each only once
        self.parts: dict[int, int] = {}  # the place of each inner optimizer, by its id
        self._finder = StateFinder(catalog)
        self.look_inside()

    def prepare(self) -> None:
        """The optimizer joins a session."""

    def look_inside(self) -> None:
        """A wrapper may replace the optimizers that it holds."""
        wrappers, inner = ([], []) if self.instance is None else family(self.instance)
        self._wrappers, self._inner = list(map(reference_to, wrappers)), list(map(reference_to, inner))
        self.note_inner(inner)

    def note_inner(self, inner: Sequence[Any]) -> None:
        self.is_single = len(inner) == 1
        parts = dict(zip(map(id, inner), itertools.count()))
        self._owners, self.parts = self._owners if parts == self.parts else None, parts
        # PyTorch's own optimizer, with nothing around it, is asked for its groups and state without more ado.
        self._is_bare = (
            self.is_single
            and inner[0] is self.instance
            and has_hooks(inner[0])
            and type(inner[0]).__module__.startswith("torch.optim.")
        )
        self.class_names = " ".join(dict.fromkeys(map(class_name, inner)))
        # TransformerEngine may take gradients from an attribute of its own, where they can have another type.
        self.decouples_gradients = any(getattr(own, "__dict__", {}).get("use_decoupled_grad") for own in inner)

    def inner(self) -> list[Any]:
        optimizers = [*map(_call, self._inner)]
        return [*compress(optimizers, map(is_not, optimizers, _NONE))]

    def optimizers(self) -> list[Any]:
        """The inner optimizers, then the wrappers around them."""
        optimizers = [*map(_call, self._inner + self._wrappers)]
        return [*compress(optimizers, map(is_not, optimizers, _NONE))]

    def param_groups(self) -> list[Mapping[str, Any]]:
        if self._is_bare and (optimizer := self._reference()) is not None:
            return optimizer.param_groups  # type: ignore[no-any-return]
        return groups_within(self._reference(), self.inner()) if self._wrappers else own_groups(self._reference())

    def groups(self) -> Groups:
        return [*map(_params, self.param_groups())]

    @contextlib.contextmanager
    def one_part(self, part: int, params: ParameterList) -> Iterator[Flags]:
        """Look only at one inner optimizer, and give its parameters. The first also has those that none has."""
        optimizer = self._inner[part]()
        held = [id(tensor) for group in own_groups(optimizer) for tensor in group["params"]]
        if self._owners is None or self._owners.params is not params or self._owners.held[part] != held:
            each = [[id(p) for group in own_groups(inner()) for p in group["params"]] for inner in self._inner]
            parts = {key: index for index, keys in reversed([*enumerate(each)]) for key in keys}
            self._owners = _Owners(params, each, self.parts_of(params, parts))
        self._only = optimizer
        try:
            yield self._owners.parts == part
        finally:
            self._only = None

    def parts_of(self, params: ParameterList, parts: Mapping[int, int]) -> Int64s:
        """Return each parameter's part, given those of the optimizers' tensors by id."""
        return np.array([parts.get(id(tensor), 0) for tensor in params.parameters], np.int64)

    def held(self) -> list[Any]:
        """The parameters that the global gradient norm is over."""
        listed = [*chain.from_iterable(self.groups())]
        if not same_objects(listed, self._held[0]):
            self._held = listed, list({id(tensor): tensor for tensor in listed}.values())
        return self._held[1] or self.model.parameters().parameters

    def held_devices(self) -> set[torch.device]:
        return {*map(_device, self.held())}

    def gradients(self, params: ParameterList) -> TensorGroup:
        if self._leaves[0] is not params:
            self._leaves = params, all(isinstance(tensor, torch.nn.Parameter) for tensor in params.parameters)
        gradients = [*map(_grad, params.parameters)] if self._leaves[1] else gradients_of(params.parameters)
        if self.decouples_gradients:
            gradients = decoupled(gradients, params.parameters)
        return TensorGroup.present(schema.GRAD, gradients, self.divisor)

    def state(self, params: ParameterList) -> list[TensorGroup]:
        return self._finder.all(self.optimizers(), params)

    def momentum(self, params: ParameterList) -> TensorGroup:
        optimizers = self.optimizers() if self._only is None else [self._only, *map(_call, self._wrappers)]
        group = self._finder.first_of(optimizers, params, (schema.EXP_AVG, "momentum_buffer"))
        if {*map(type, group.tensors)} != {torch.Tensor}:
            group = group.where(np.array([isinstance(value, torch.Tensor) for value in group.tensors], bool))
        return decoded(group, optimizers, params.parameters)[0]

    def maximising_groups(self) -> tuple[int, ...]:
        return (*compress(itertools.count(), map(_maximize, self.param_groups())),)

    def state_holders(self, params: ParameterList) -> tuple[ParameterList, Int64s | slice]:
        """Return the tensors that the state is kept for, and each recorded parameter's place among those."""
        return params, slice(None)

    def count(self) -> Lazy[int | None]:
        holders, _ = self.state_holders(self.model.latest or self.recorded_parameters())
        own, shared = self._finder.first_of(self.optimizers(), holders, ("step",)), [*map(_step, self.param_groups())]
        has_count = bytes(map(is_not, shared, _NONE))
        values, on_device = self.reader.counts([*own.tensors, *compress(shared, has_count)] or [math.nan])
        self._counts = _Counts(values, on_device, own.places, has_count)
        return lambda: highest(set(now(values).tolist()))

    def will_count(self) -> bool:
        """Nearly all do, and SGD does not. One that has state and no count has shown that it keeps none."""
        inner = self.inner()
        return bool(inner) and not any(isinstance(own, torch.optim.SGD) or getattr(own, "state", None) for own in inner)

    def quick_count(self) -> Count:
        """Read the counts of each inner optimizer's first group, and of the first parameter that it made state for."""
        counts, owners, instance = list[Any](), list[object](), self._reference()
        if self._is_bare and instance is not None:
            key, entry = (*islice(instance.state.items(), 1), (None, dict[str, Any]()))[0]
            updates = [self.reader.number(entry["step"])] if "step" in entry else []
            return Count(updates, (key, instance.param_groups[0]), None, True)
        for optimizer in self.inner():
            state, group = getattr(optimizer, "state", None), (*own_groups(optimizer), None)[0]
            key, entry = (*islice(state.items(), 1), (None, None))[0] if isinstance(state, _MAPPINGS) else (None, None)
            counts += map(_step, compress((group, entry), map(isinstance, (group, entry), repeat(_MAPPINGS))))
            owners += key, group if isinstance(optimizer, torch.optim.Optimizer) else None  # a load replaces the groups
        plain = getattr(type(instance), "load_state_dict", None) is torch.optim.Optimizer.load_state_dict
        updates = [*map(self.reader.number, compress(counts, map(is_not, counts, _NONE)))]
        return Count(updates, owners, None, plain and not self._wrappers)

    def group_constants(self) -> Lazy[tuple[GroupConstants, ...]]:
        groups, rows = self.param_groups() or [{"params": []}], list[tuple[Any, ...]]()
        if self._wrappers:  # a wrapper's own groups may lack the constants of the optimizer inside it
            inner = {id(p): group for own in self.inner() for group in own_groups(own) for p in group["params"][:1]}
            groups = [{**own, **inner.get(id(next(iter(own["params"]), None)), {})} for own in groups]
        for group in groups:
            betas, epsilon, decay, *corrections = map(group.get, _CONSTANTS, (None, None, None, True, True))
            betas = betas if type(betas) in (tuple, list) and betas[1:] else (None, None)
            rows += ((*betas[:2], epsilon, decay, False not in map(bool, corrections)),)
        self._constants = self.read_constants(rows)
        return self._constants

    def learning_rates(self) -> Lazy[list[float | None]]:
        return self.reader.kernels.numbers([*map(_lr, self.param_groups())])

    def adam_constants(self, params: ParameterList) -> AdamConstants:
        key = params, (counts := self._counts).places, counts.groups
        if False in map(is_, key[:2], self._counters[0]) or key[2:] != self._counters[0][2:]:
            holders, owners = self.state_holders(params)
            own = np.full(len(holders.parameters), -1)
            own[counts.places] = np.arange(len(counts.places))
            has_count = np.frombuffer(counts.groups + b"\0", bool)
            of_groups = np.where(has_count, len(counts.places) + has_count.cumsum() - 1, -1)
            counters = np.where(own[owners] < 0, of_groups[params.groups], own[owners])
            self._counters = key, partial(adam_table, params.groups.tobytes(), counters.astype(np.int64).tobytes())
        return AdamConstants(then(self._constants, self._counters[1]), counts.values, counts.on_device)
