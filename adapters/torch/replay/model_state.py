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
    """The state of PyTorch's random generators on some devices, and of the host's other generators."""

    torch: dict[str, Any]  # by device
    host: dict[str, Any]

    @staticmethod
    def now(devices: Iterable[str]) -> "RandomState":
        """Return the present random state of the devices and the host."""
        with _compat.without_dispatch_modes():
            return RandomState({device: _state_of(device) for device in devices}, host_random_state())

    def set(self, host_too: bool = True) -> None:
        """Put the generators back to this state: those of PyTorch, and with `host_too` also the host's others."""
        for device, state in self.torch.items():
            if device == "cpu":
                torch.set_rng_state(state)
            elif (torch.device(device).index or 0) < getattr(_generator_module(device), "device_count", int)():
                _generator_module(device).set_rng_state(state, device)
        if host_too:
            set_host_random_state(self.host)

    def equals(self, other: "RandomState") -> bool:
        """Return whether PyTorch's generators have the same state in both. The host's other generators are ignored."""
        return all(
            device in other.torch and torch.equal(state, other.torch[device]) for device, state in self.torch.items()
        )


def _generator_module(device: str) -> Any:
    """Return the module that manages a device's generator, such as `torch.cuda`, or None."""
    return torch if device == "cpu" else getattr(torch, device.partition(":")[0], None)


def _state_of(device: str) -> Any:
    """Return the state of a device's default random generator."""
    return torch.get_rng_state() if device == "cpu" else _generator_module(device).get_rng_state(device)


def has_generator(device: str) -> bool:
    return hasattr(_generator_module(device), "get_rng_state")


@dataclass(slots=True)
class _Copy:
    """The saved `values` of a tensor that is held as `owner[name]`."""

    owner: dict[str, Any]
    name: str
    tensor: torch.Tensor
    values: torch.Tensor


class ModelState:
    """A copy of what some modules hold besides their trained weights: buffers, tensors in attributes, and generators.

    Version counters do not show what must be copied: writes to `.data` and a norm's kernel leave them alone.
    """

    def __init__(self, modules: Iterable[Any]) -> None:
        self.modules = list({id(module): module for module in modules}.values())
        self._owners: list[tuple[dict[str, Any], Any]] = [
            (buffers, None)
            for buffers in map(_compat.buffers_of, self.modules)
            if isinstance(buffers, dict) and buffers
        ]
        self._owners += _small_frozen_weights(self.modules)
        self._generators = [
            (id(module), value) for module in self.modules for value in vars(module).values() if is_generator(value)
        ]
        self._copies: dict[tuple[int, str], _Copy] = {}
        self._attributes: list[dict[str, Any]] = []
        self._generator_states: list[tuple[int, Callable[[], object]]] = []  # with the id of the module

    def keep(self) -> "ModelState":
        """Copy the modules' present state, reusing earlier copies' memory where it fits, and return self."""
        stale = []
        with torch.no_grad(), _compat.without_function_modes(), _compat.without_dispatch_modes():
            for owner, only_name in self._owners:
                for name, tensor in owner.items() if only_name is None else [(only_name, owner.get(only_name))]:
                    copy = self._copies.get((id(owner), name))
                    if copy is not None and copy.tensor is tensor and _is_alike(copy.values, tensor):
                        stale.append(copy)
                    elif tensor is not None and _is_worth_copying(tensor):
                        self._copies[id(owner), name] = _Copy(owner, name, tensor, tensor.detach().clone())
                    elif copy is not None:
                        del self._copies[id(owner), name]
            if stale:
                _compat.copy_all(
                    [stale_copy.values for stale_copy in stale], [stale_copy.tensor for stale_copy in stale]
                )
            self._generator_states = [
                (key, undo) for key, generator in self._generators for undo in generator_states([generator])
            ]
        self._attributes = [vars(module).copy() for module in self.modules]
        return self

    def put_back(self) -> None:
        """Restore the kept state, without raising version counters: a graph that the program
        retains may hold the tensors.
        """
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
        """Return the kept state of all modules but those with the given ids."""
        if not module_ids:
            return self
        pairs = [pair for pair in zip(self.modules, self._attributes, strict=False) if id(pair[0]) not in module_ids]
        rest = ModelState(module for module, _ in pairs)
        owners = {id(_compat.buffers_of(module)) for module in rest.modules} | {id(owner) for owner, _ in rest._owners}
        rest._copies = {key: copy for key, copy in self._copies.items() if key[0] in owners}
        rest._attributes = [attributes for _, attributes in pairs]
        rest._generator_states = [pair for pair in self._generator_states if pair[0] not in module_ids]
        return rest

    def changed_modules(self, with_generators: bool) -> list[Any]:
        """Return the modules whose buffers or attributes differ from the kept ones. Batch norms do not count."""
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
        """Return the kept values, by the id of the tensor that each one's module holds in its place at present."""
        return {id(copy.owner.get(copy.name)): copy.values for copy in self._copies.values()}


def _small_frozen_weights(modules: Sequence[Any]) -> list[tuple[dict[str, Any], Any]]:
    """Return the dict and name of the smallest frozen parameters, up to `_LARGEST_BUFFER` bytes in all.

    A forward pass may update one, as it does a codebook. Most are a pretrained model's, so only some are copied.
    """
    owners = (parameters for module in modules if isinstance(parameters := _compat.module_contents(module)[0], dict))
    frozen = [
        (parameters, name)
        for parameters in owners
        for name, parameter in parameters.items()
        if _is_worth_copying(parameter) and not parameter.requires_grad
    ]
    frozen.sort(key=lambda pair: pair[0][pair[1]].nbytes)
    totals = itertools.accumulate(parameters[name].nbytes for parameters, name in frozen)
    return [pair for pair, total in zip(frozen, totals, strict=True) if total <= _LARGEST_BUFFER]


def _holds_tensors(*values: Any) -> bool:
    """Return whether any value is or contains a tensor, as a recurrent hidden state does."""
    return any(isinstance(value, torch.Tensor) for value in flattened(values))


def _is_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors have the same shape, dtype and device."""
    return first.shape == second.shape and first.dtype == second.dtype and first.device == second.device


def _is_same(tensor: Any, values: torch.Tensor) -> bool:
    """Return whether the tensor exists and equals `values`, also in dtype and device."""
    return tensor is not None and _is_alike(tensor, values) and torch.equal(tensor, values)


@contextlib.contextmanager
def storage_kept(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Point the tensors back at their original storage when the block ends.

    `weight.data = ...`, as in a momentum encoder, is no operation that a dispatch mode could undo.
    """
    plain = (
        tensor
        for tensor in tensors
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    )
    before = [(tensor, tensor.data) for tensor in plain]
    try:
        yield
    finally:
        for tensor, data in before:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data


def _is_worth_copying(tensor: Any) -> bool:
    """Return whether a tensor is plain, dense and small enough for `ModelState` to copy."""
    is_plain = (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_inference()
    )
    return is_plain and tensor.numel() * tensor.itemsize <= _LARGEST_BUFFER


@contextlib.contextmanager
def gradients_aside(parameters: Sequence[Any]) -> Iterator[None]:
    """Set the parameters' `.grad` to None within the block, and restore the gradients afterwards."""
    gradients = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
