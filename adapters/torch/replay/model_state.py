"""What a forward pass changes besides making its result: buffers, and the state of the random generators."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainprobe.adapters.common.lines import flattened
from trainprobe.adapters.common.replay import generator_states, host_random_state, is_generator, set_host_random_state
from trainprobe.adapters.torch import _compat

_LARGEST_BUFFER = 16 << 20  # bytes. Larger ones are masks, tables or quantised weights, and would double the memory


@dataclass(frozen=True)
class RandomState:
    torch: dict[str, Any]  # by device
    host: dict[str, Any]

    @staticmethod
    def now(devices: Iterable[str]) -> "RandomState":
        with _compat.without_dispatch_modes():
            return RandomState({one: _state_of(one) for one in devices}, host_random_state())

    def set(self, host_too: bool = True) -> None:
        for device, state in self.torch.items():
            if device == "cpu":
                torch.set_rng_state(state)
            elif (torch.device(device).index or 0) < getattr(_generators(device), "device_count", int)():
                _generators(device).set_rng_state(state, device)
        if host_too:
            set_host_random_state(self.host)

    def equals(self, other: "RandomState") -> bool:
        """In PyTorch's generators."""
        return all(
            device in other.torch and torch.equal(state, other.torch[device]) for device, state in self.torch.items()
        )


def _generators(device: str) -> Any:
    return torch if device == "cpu" else getattr(torch, device.partition(":")[0], None)


def _state_of(device: str) -> Any:
    return torch.get_rng_state() if device == "cpu" else _generators(device).get_rng_state(device)


def has_generator(device: str) -> bool:
    return hasattr(_generators(device), "get_rng_state")


@dataclass(slots=True)
class _Copy:
    owner: dict[str, Any]
    name: str
    tensor: torch.Tensor
    values: torch.Tensor


class ModelState:
    """What some modules hold besides their trained weights: buffers, tensors in attributes, and generators.

    A count of changes is no guide to what must be copied: `.data` and a norm's kernel leave it alone.
    """

    def __init__(self, modules: Iterable[Any]) -> None:
        self.modules = list({id(module): module for module in modules}.values())
        self._owners: list[tuple[dict[str, Any], Any]] = [
            (own, None) for own in map(_compat.buffers_of, self.modules) if isinstance(own, dict) and own
        ]
        self._owners += _small_frozen_weights(self.modules)
        self._generators = [(id(own), v) for own in self.modules for v in vars(own).values() if is_generator(v)]
        self._copies: dict[tuple[int, str], _Copy] = {}
        self._attributes: list[dict[str, Any]] = []
        self._generator_states: list[tuple[int, Callable[[], object]]] = []  # with the id of the module

    def keep(self) -> "ModelState":
        stale = []
        with torch.no_grad(), _compat.without_function_modes(), _compat.without_dispatch_modes():
            for owner, only in self._owners:
                for name, tensor in owner.items() if only is None else [(only, owner.get(only))]:
                    copy = self._copies.get((id(owner), name))
                    if copy is not None and copy.tensor is tensor and _is_alike(copy.values, tensor):
                        stale.append(copy)
                    elif tensor is not None and _is_copied(tensor):
                        self._copies[id(owner), name] = _Copy(owner, name, tensor, tensor.detach().clone())
                    elif copy is not None:
                        del self._copies[id(owner), name]
            if stale:
                _compat.copy_all([one.values for one in stale], [one.tensor for one in stale])
            self._generator_states = [(key, undo) for key, own in self._generators for undo in generator_states([own])]
        self._attributes = [vars(module).copy() for module in self.modules]
        return self

    def put_back(self) -> None:
        """Without counting that as a change: a graph that the program has retained may hold them."""
        for copy in self._copies.values():
            copy.owner[copy.name] = copy.tensor
            if _is_alike(copy.values, copy.tensor):
                copy.tensor.data.copy_(copy.values)
            else:
                copy.tensor.data = copy.values.clone()
        for module, earlier in zip(self.modules, self._attributes, strict=False):
            for name, value in earlier.items():
                if (present := vars(module).get(name)) is not value and _holds_tensors(present, value):
                    vars(module)[name] = value
        for _, put_back in self._generator_states:
            put_back()

    def without(self, module_ids: Collection[int]) -> "ModelState":
        """Return what has been kept of the other modules, to be put back."""
        if not module_ids:
            return self
        pairs = [pair for pair in zip(self.modules, self._attributes, strict=False) if id(pair[0]) not in module_ids]
        rest = ModelState(module for module, _ in pairs)
        owners = {id(_compat.buffers_of(own)) for own in rest.modules} | {id(owner) for owner, _ in rest._owners}
        rest._copies = {key: copy for key, copy in self._copies.items() if key[0] in owners}
        rest._attributes = [attributes for _, attributes in pairs]
        rest._generator_states = [pair for pair in self._generator_states if pair[0] not in module_ids]
        return rest

    def changed_modules(self, with_generators: bool) -> list[Any]:
        """Return the modules whose buffers or attributes are no longer as they were kept. Batch norms do not count."""
        copies = (copy for copy in self._copies.values() if not copy.name.startswith(("running_", "num_batches")))
        owners = {id(copy.owner) for copy in copies if not _is_same(copy.owner.get(copy.name), copy.values)}
        return [
            module
            for module, earlier in zip(self.modules, self._attributes, strict=False)
            if id(_compat.buffers_of(module)) in owners
            or (with_generators and any(map(is_generator, earlier.values())))
            or any(value is not earlier.get(name) for name, value in vars(module).items())
        ]

    def earlier(self) -> dict[int, torch.Tensor]:
        """By the id of the tensor that stands there now."""
        return {id(copy.owner.get(copy.name)): copy.values for copy in self._copies.values()}


def _small_frozen_weights(modules: Sequence[Any]) -> list[tuple[dict[str, Any], Any]]:
    """A forward pass may update one, as it does a codebook. Most are a pretrained model's, so only some are copied."""
    owners = (own for module in modules if isinstance(own := _compat.module_contents(module)[0], dict))
    frozen = [(own, name) for own in owners for name, one in own.items() if _is_copied(one) and not one.requires_grad]
    frozen.sort(key=lambda pair: pair[0][pair[1]].nbytes)
    totals = itertools.accumulate(own[name].nbytes for own, name in frozen)
    return [pair for pair, total in zip(frozen, totals, strict=True) if total <= _LARGEST_BUFFER]


def _holds_tensors(*values: Any) -> bool:
    """As a hidden state does."""
    return any(isinstance(one, torch.Tensor) for one in flattened(values))


def _is_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype and one.device == other.device


def _is_same(tensor: Any, values: torch.Tensor) -> bool:
    return tensor is not None and _is_alike(tensor, values) and torch.equal(tensor, values)


@contextlib.contextmanager
def storage_kept(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """`weight.data = ...`, as in a momentum encoder, is no operation that a mode could undo."""
    plain = (one for one in tensors if type(one) in (torch.Tensor, torch.nn.Parameter) and one.layout == torch.strided)
    before = [(tensor, tensor.data) for tensor in plain]
    try:
        yield
    finally:
        for tensor, data in before:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data


def _is_copied(tensor: Any) -> bool:
    is_plain = (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_inference()
    )
    return is_plain and tensor.numel() * tensor.itemsize <= _LARGEST_BUFFER


@contextlib.contextmanager
def gradients_aside(parameters: Sequence[Any]) -> Iterator[None]:
    gradients = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
