"""What the program computes between a batch and its loss, kept so that it can run again.

A module that the program calls is one entry, whatever happens inside it. So is each operation outside the modules.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.replay.followed_model import FollowedModel
from trainprobe.adapters.torch.replay.model_state import RandomState
from trainprobe.core.data.draws import fingerprint, stride_for
from trainprobe.core.lazy import now
from trainprobe.core.passes.autograd import tensors_in
from trainprobe.replay.audit.witness import Sightings
from trainprobe.replay.passes import MOST_KEPT_BYTES, Pass
from trainprobe.replay.trace import Lines
from trainprobe.replay.trees import map_leaves

_MOST_ENTRIES = 20_000
UNSEEN = "a part of it ran in compiled code or in a custom autograd function outside the modules"


@dataclass(eq=False, slots=True)
class TapeInput:
    """A copy of a tensor that comes from outside the tape, such as the batch."""

    value: torch.Tensor
    needs_gradient: bool
    has_history: bool


@dataclass(eq=False, slots=True)
class TapeResult:
    """A reference to the result at `index` of a tape's entry."""

    entry: "Entry"
    index: int
    needs_gradient: bool


@dataclass(eq=False)
class Entry:
    """One taped call of a module, or of an operation outside the modules."""

    function: Any
    arguments: Any  # args and kwargs, with a `TapeInput` or a `TapeResult` for each tensor that is no parameter
    inputs: list[TapeInput | TapeResult]
    before: list["Entry"]  # the entries that made its inputs, or have changed them in place
    serial: int
    step: int
    gives_gradients: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    is_prepared: bool = False  # whether it only reshapes or moves the tape's inputs, such as labels
    lines: Lines = ()
    random: RandomState | None = None
    doubt: str | None = None
    training: bool | None = None  # the module's `training` flag
    device: Any = None  # the device to which a wrapper has moved a module's arguments
    compiled: Any = None  # what the program called, if the module or a part of it is compiled
    sightings: Sightings | None = None  # a module's sketches, in a step that is audited
    is_target: bool = False  # whether the program detaches its results
    result_count: int = 0
    attributes: list[tuple[Any, str]] = field(default_factory=list)  # results left on a module, such as an aux loss
    seeds: dict[int, torch.Tensor] | None = None  # its results' gradients, if the way on to the loss is not taped

    @property
    def is_module(self) -> bool:
        return isinstance(self.function, torch.nn.Module)


@dataclass(eq=False)
class TapedPass(Pass):
    """A pass as the tape's entries that lead to its losses."""

    entries: list[Entry] = field(default_factory=list)
    losses: list[tuple[TapeResult, TapeInput | TapeResult | None]] = field(default_factory=list)  # each with its seed

    def tape_inputs(self) -> list[TapeInput]:
        """Return the inputs that the pass takes from outside the tape, each once."""
        return list(
            dict.fromkeys(
                stand_in for entry in self.entries for stand_in in entry.inputs if isinstance(stand_in, TapeInput)
            )
        )

    def first_call(self) -> Entry | None:
        """Return the first module call that has tensor inputs, or None."""
        return next((entry for entry in self.entries if entry.is_module and entry.inputs), None)

    def drawn_row(self, row: int) -> int | None:
        """Return the position in the DataLoader's batch of a row of the model's batch, by comparing their tensors.

        Return None if the position cannot be told.
        """
        if (draw := now(self.draw)) is None:
            return None
        inputs = sorted(
            (tape_input.value.cpu() for tape_input in self.tape_inputs() if tape_input.value.ndim),
            key=torch.numel,
            reverse=True,
        )
        for value in (tensor for tensor in inputs if tensor.numel() == draw.numel):
            elements = value.reshape(-1)[:: stride_for(draw.numel)].contiguous().view(torch.uint8).numpy()
            if fingerprint(elements) in draw.fingerprints:
                return row
        drawn = [tensor.cpu() for reference in draw.tensors if (tensor := reference()) is not None]
        for value, loaded in itertools.product(inputs, drawn):
            if (value.shape, value.dtype, len(value)) == (loaded.shape, loaded.dtype, self.rows):
                same = (
                    torch.isclose(value[row].double().expand_as(loaded), loaded.double(), 0, 0, True)
                    .reshape(self.rows, -1)
                    .all(1)
                )
                if same.sum() == 1 or (torch.equal(value, loaded) and not same.all()):
                    return row if same[row] else int(same.int().argmax())
        return None


def results_of(result: Any, args: Sequence[Any]) -> list[torch.Tensor]:
    """Return the tensors that a call has produced.

    An operation that returns nothing, or a collective's handle, has changed its first argument, which counts instead.
    """
    if isinstance(result, torch.Tensor):
        return [result]
    return [
        tensor
        for _, tensor in tensors_in(args[:1] if result is None or hasattr(result, "wait") else result, torch.Tensor)
    ]


@cache
def device_types_of(devices: tuple[str, ...]) -> tuple[str, ...]:
    """Return the distinct types of the devices, such as "cuda" for "cuda:0"."""
    return tuple(dict.fromkeys(device.partition(":")[0] for device in devices))


def with_dependencies(ends: Iterable[Entry]) -> list[Entry]:
    """Return the given entries and all that they depend on, in the order in which they ran."""
    entries = list(dict.fromkeys(ends))
    visited = set(entries)
    for entry in entries:
        new = [earlier for earlier in dict.fromkeys(entry.before) if earlier not in visited]
        visited.update(new)
        entries += new
    return sorted(entries, key=attrgetter("serial"))


class Tape:
    """Records which entry has made each live tensor. An entry lasts while a tensor or a pass depends on it."""

    def __init__(self, model: FollowedModel) -> None:
        self._model = model
        # By id: a weak reference to each tensor, its stand-in and its version counter.
        self._known: dict[int, tuple[Callable[[], Any], TapeInput | TapeResult, int]] = {}
        self._writers: dict[int, Entry] = {}  # the last entry to change each storage in place
        self._serials, self._steps = itertools.count(), 0
        self._bytes = self._entries = 0
        self._last_call: Callable[[], Entry | None] = lambda: None

    @property
    def devices(self) -> tuple[str, ...]:
        return self._model.devices

    def _is_parameter(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._model.ids

    def made(self, tensor: Any) -> TapeResult | None:
        """Return the reference to the entry's result that this tensor is, or None if no entry has made it."""
        known = self._known.get(id(tensor))
        if known is None or known[0]() is not tensor:
            return self._find_in_module_attributes(tensor) if getattr(tensor, "grad_fn", None) is not None else None
        if not isinstance(known[1], TapeResult):
            return None
        # A custom function's operations run without gradients, and their result gets a history afterwards.
        return None if tensor.grad_fn is not None and not known[1].needs_gradient else known[1]

    def _find_in_module_attributes(self, tensor: torch.Tensor) -> TapeResult | None:
        """Look for the tensor among the attributes of the last called module tree, as for an auxiliary loss.

        If it is there, add it to that call's results, and return the reference to it.
        """
        entry = self._last_call()
        for module in () if entry is None else entry.function.modules():
            if entry is not None and (name := next((k for k, value in vars(module).items() if value is tensor), None)):
                self._remember(tensor, reference := TapeResult(entry, entry.result_count + len(entry.attributes), True))
                entry.attributes.append((module, name))
                return reference
        return None

    def is_computed(self, tensor: Any) -> bool:
        """Return whether an entry has made the tensor by more than reshaping or moving an input."""
        return (reference := self.made(tensor)) is not None and not reference.entry.is_prepared

    def begin(self, function: Any, args: Any, kwargs: Any, takes_batch: bool = False) -> Entry:
        """Create the entry for a call, before `function` can change its arguments.

        With `takes_batch`, arguments that were only reshaped or moved are copied as new inputs.
        """
        if self._bytes > MOST_KEPT_BYTES or self._entries > _MOST_ENTRIES:  # as in a validation with gradients
            self.clear()
        inputs: list[TapeInput | TapeResult] = []
        before: list[Entry] = []

        def stand_in(tensor: torch.Tensor) -> Any:
            """Return what the entry stores for a tensor argument: a parameter itself, a reference
            to a result, or a copy.
            """
            if self._is_parameter(tensor):
                return tensor
            reference = self.made(tensor)
            inputs.append(
                self.given(tensor) if reference is None or (takes_batch and reference.entry.is_prepared) else reference
            )
            if inputs[-1] is reference:
                before.append(reference.entry)
                if self._writers and (writer := self._writers.get(_compat.storage_id(tensor))) is not None:
                    before.append(writer)
            return inputs[-1]

        arguments = map_leaves((args, kwargs), torch.Tensor, stand_in)
        autocast = tuple(
            (kind, dtype) for kind in device_types_of(self.devices) if (dtype := _compat.autocast_type(kind))
        )
        self._entries += 1
        serial = next(self._serials)
        return Entry(function, arguments, inputs, before, serial, self._steps, torch.is_grad_enabled(), autocast)

    def end(self, entry: Entry, results: Sequence[torch.Tensor], in_place: bool = False) -> None:
        """Register the results of a call as made by `entry`, and note whether the call detaches them."""
        if entry.is_module and next(entry.function.children(), None) is not None:
            entry.result_count, self._last_call = len(results), weakref.ref(entry)
        is_cut = getattr(entry.function, "__name__", "") in ("detach", "__get__")
        is_cut = not entry.gives_gradients or (is_cut and any(stand_in.needs_gradient for stand_in in entry.inputs))
        entry.is_target = is_cut and not in_place and not any(tensor.requires_grad for tensor in results)
        for index, tensor in enumerate(results):
            if not self._is_parameter(tensor) and not (entry.is_module and self._is_passed_through(tensor, entry)):
                self._remember(tensor, TapeResult(entry, index, tensor.requires_grad))
                if in_place:
                    self._writers[_compat.storage_id(tensor)] = entry

    def _is_passed_through(self, tensor: torch.Tensor, entry: Entry) -> bool:
        """Return whether a result is one of the entry's inputs, unchanged."""
        known = self._known.get(id(tensor))
        return known is not None and known[1] in entry.inputs and known[2] == _version(tensor)

    def given(self, tensor: torch.Tensor) -> TapeInput:
        """Return the tape's copy of a tensor from outside, copying it anew if it is unknown or has changed."""
        known = self._known.get(id(tensor))
        if (
            known is not None
            and known[0]() is tensor
            and isinstance(known[1], TapeInput)
            and known[2] == _version(tensor)
        ):
            return known[1]
        with _compat.without_dispatch_modes():
            tape_input = TapeInput(tensor.detach().clone(), tensor.requires_grad, tensor.grad_fn is not None)
        self._bytes += tensor.numel() * tensor.itemsize
        self._remember(tensor, tape_input)
        return tape_input

    def _remember(self, tensor: torch.Tensor, stand_in: TapeInput | TapeResult) -> None:
        """Map the tensor to its stand-in on the tape, for as long as the tensor lives."""
        self._known[id(tensor)] = weakref.ref(tensor, partial(self._known.pop, id(tensor))), stand_in, _version(tensor)

    def pass_ended(self) -> None:
        """Reset the counts of bytes and entries that limit the tape's size."""
        self._bytes = self._entries = 0

    def step_ended(self, optimizers: int) -> None:
        """Forget the tensors that no later pass can use, given the number of optimizers.

        A result may be used after another optimizer's step, as a GAN generator's is, but not after its own.
        """
        self._steps += 1
        for key, (reference, stand_in, _) in list(self._known.items()):
            is_live = isinstance(stand_in, TapeResult) and stand_in.needs_gradient
            if not is_live or self._steps - stand_in.entry.step >= optimizers:  # type: ignore[union-attr]
                self._known.pop(key, reference)
        self._writers.clear()
        self.pass_ended()

    def clear(self) -> None:
        self._known.clear()
        self._writers.clear()
        self.pass_ended()


def _version(tensor: torch.Tensor) -> int:
    """Return the tensor's version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else int(_compat.version(tensor))
