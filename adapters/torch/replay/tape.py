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
from trainprobe.replay.trees import mapped

_MOST_ENTRIES = 20_000
UNSEEN = "a part of it ran in compiled code or in a custom autograd function outside the modules"


@dataclass(eq=False, slots=True)
class Given:
    """A copy of a tensor that no entry has made."""

    value: torch.Tensor
    needs_gradient: bool
    has_history: bool


@dataclass(eq=False, slots=True)
class Made:
    entry: "Entry"
    index: int
    needs_gradient: bool


@dataclass(eq=False)
class Entry:
    function: Any
    arguments: Any  # args and kwargs, with a `Given` or a `Made` for each tensor that is no parameter
    inputs: list[Given | Made]
    before: list["Entry"]  # those that made its inputs, or have changed them in place
    serial: int
    step: int
    gives_gradients: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    is_prepared: bool = False  # it only reshapes or moves what is given, such as labels
    lines: Lines = ()
    random: RandomState | None = None
    doubt: str | None = None
    training: bool | None = None  # of a module
    device: Any = None  # to which a wrapper has moved a module's arguments
    compiled: Any = None  # what the program called, if the module or a part of it is compiled
    sightings: Sightings | None = None  # of a module, in a step that is audited
    is_target: bool = False  # whether the program keeps its results from the gradient
    result_count: int = 0
    attributes: list[tuple[Any, str]] = field(default_factory=list)  # further results, as an auxiliary loss is
    seeds: dict[int, torch.Tensor] | None = None  # its results' gradients, where the way on to the loss is unseen

    @property
    def is_module(self) -> bool:
        return isinstance(self.function, torch.nn.Module)


@dataclass(eq=False)
class TapedPass(Pass):
    entries: list[Entry] = field(default_factory=list)
    losses: list[tuple[Made, Given | Made | None]] = field(default_factory=list)  # each with its seed

    def givens(self) -> list[Given]:
        return list(dict.fromkeys(one for entry in self.entries for one in entry.inputs if isinstance(one, Given)))

    def first_call(self) -> Entry | None:
        return next((entry for entry in self.entries if entry.is_module and entry.inputs), None)

    def drawn_row(self, row: int) -> int | None:
        if (draw := now(self.draw)) is None:
            return None
        ours = sorted((given.value.cpu() for given in self.givens() if given.value.ndim), key=torch.numel, reverse=True)
        for value in (one for one in ours if one.numel() == draw.numel):
            elements = value.reshape(-1)[:: stride_for(draw.numel)].contiguous().view(torch.uint8).numpy()
            if fingerprint(elements) in draw.fingerprints:
                return row
        drawn = [tensor.cpu() for reference in draw.tensors if (tensor := reference()) is not None]
        for value, theirs in itertools.product(ours, drawn):
            if (value.shape, value.dtype, len(value)) == (theirs.shape, theirs.dtype, self.rows):
                same = (
                    torch.isclose(value[row].double().expand_as(theirs), theirs.double(), 0, 0, True)
                    .reshape(self.rows, -1)
                    .all(1)
                )
                if same.sum() == 1 or (torch.equal(value, theirs) and not same.all()):
                    return row if same[row] else int(same.int().argmax())
        return None


def results_of(result: Any, args: Sequence[Any]) -> list[torch.Tensor]:
    """An operation that returns nothing, or a collective's handle, has changed its first argument."""
    if isinstance(result, torch.Tensor):
        return [result]
    return [
        tensor
        for _, tensor in tensors_in(args[:1] if result is None or hasattr(result, "wait") else result, torch.Tensor)
    ]


@cache
def kinds_of(devices: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(device.partition(":")[0] for device in devices))


def history(ends: Iterable[Entry]) -> list[Entry]:
    """Those entries and all that they rest on, in the order in which they ran."""
    found = list(dict.fromkeys(ends))
    met = set(found)
    for entry in found:
        new = [one for one in dict.fromkeys(entry.before) if one not in met]
        met.update(new)
        found += new
    return sorted(found, key=attrgetter("serial"))


class Tape:
    """An entry lasts as long as a tensor that rests on it, or a pass."""

    def __init__(self, model: FollowedModel) -> None:
        self._model = model
        self._known: dict[int, tuple[Callable[[], Any], Given | Made, int]] = {}  # by id, with the count of changes
        self._writers: dict[int, Entry] = {}  # the last to change each storage in place
        self._serials, self._steps = itertools.count(), 0
        self._bytes = self._entries = 0
        self._last_call: Callable[[], Entry | None] = lambda: None

    @property
    def devices(self) -> tuple[str, ...]:
        return self._model.devices

    def _is_parameter(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._model.ids

    def made(self, tensor: Any) -> Made | None:
        known = self._known.get(id(tensor))
        if known is None or known[0]() is not tensor:
            return self._left_in_a_module(tensor) if getattr(tensor, "grad_fn", None) is not None else None
        if not isinstance(known[1], Made):
            return None
        # A custom function's operations run without gradients, and their result gets a history afterwards.
        return None if tensor.grad_fn is not None and not known[1].needs_gradient else known[1]

    def _left_in_a_module(self, tensor: torch.Tensor) -> Made | None:
        entry = self._last_call()
        for module in () if entry is None else entry.function.modules():
            if entry is not None and (name := next((k for k, one in vars(module).items() if one is tensor), None)):
                self._remember(tensor, made := Made(entry, entry.result_count + len(entry.attributes), True))
                entry.attributes.append((module, name))
                return made
        return None

    def is_computed(self, tensor: Any) -> bool:
        return (made := self.made(tensor)) is not None and not made.entry.is_prepared

    def begin(self, function: Any, args: Any, kwargs: Any, takes_batch: bool = False) -> Entry:
        """Before `function` can change its arguments. One that `takes_batch` gets copies of what was only prepared."""
        if self._bytes > MOST_KEPT_BYTES or self._entries > _MOST_ENTRIES:  # as in a validation with gradients
            self.clear()
        inputs: list[Given | Made] = []
        before: list[Entry] = []

        def stand_in(tensor: torch.Tensor) -> Any:
            if self._is_parameter(tensor):
                return tensor
            made = self.made(tensor)
            inputs.append(self.given(tensor) if made is None or (takes_batch and made.entry.is_prepared) else made)
            if inputs[-1] is made:
                before.append(made.entry)
                if self._writers and (writer := self._writers.get(_compat.storage_id(tensor))) is not None:
                    before.append(writer)
            return inputs[-1]

        arguments = mapped((args, kwargs), torch.Tensor, stand_in)
        autocast = tuple((kind, dtype) for kind in kinds_of(self.devices) if (dtype := _compat.autocast_type(kind)))
        self._entries += 1
        serial = next(self._serials)
        return Entry(function, arguments, inputs, before, serial, self._steps, torch.is_grad_enabled(), autocast)

    def end(self, entry: Entry, results: Sequence[torch.Tensor], in_place: bool = False) -> None:
        if entry.is_module and next(entry.function.children(), None) is not None:
            entry.result_count, self._last_call = len(results), weakref.ref(entry)
        is_cut = getattr(entry.function, "__name__", "") in ("detach", "__get__")
        is_cut = not entry.gives_gradients or (is_cut and any(given.needs_gradient for given in entry.inputs))
        entry.is_target = is_cut and not in_place and not any(tensor.requires_grad for tensor in results)
        for index, tensor in enumerate(results):
            if not self._is_parameter(tensor) and not (entry.is_module and self._is_passed_through(tensor, entry)):
                self._remember(tensor, Made(entry, index, tensor.requires_grad))
                if in_place:
                    self._writers[_compat.storage_id(tensor)] = entry

    def _is_passed_through(self, tensor: torch.Tensor, entry: Entry) -> bool:
        known = self._known.get(id(tensor))
        return known is not None and known[1] in entry.inputs and known[2] == _version(tensor)

    def given(self, tensor: torch.Tensor) -> Given:
        known = self._known.get(id(tensor))
        if known is not None and known[0]() is tensor and isinstance(known[1], Given) and known[2] == _version(tensor):
            return known[1]
        with _compat.without_dispatch_modes():
            given = Given(tensor.detach().clone(), tensor.requires_grad, tensor.grad_fn is not None)
        self._bytes += tensor.numel() * tensor.itemsize
        self._remember(tensor, given)
        return given

    def _remember(self, tensor: torch.Tensor, meaning: Given | Made) -> None:
        self._known[id(tensor)] = weakref.ref(tensor, partial(self._known.pop, id(tensor))), meaning, _version(tensor)

    def pass_ended(self) -> None:
        self._bytes = self._entries = 0

    def step_ended(self, optimizers: int) -> None:
        """A result may be used after another optimizer's step, as a generator's is, but not after its own."""
        self._steps += 1
        for key, (reference, meaning, _) in list(self._known.items()):
            is_live = isinstance(meaning, Made) and meaning.needs_gradient
            if not is_live or self._steps - meaning.entry.step >= optimizers:  # type: ignore[union-attr]
                self._known.pop(key, reference)
        self._writers.clear()
        self.pass_ended()

    def clear(self) -> None:
        self._known.clear()
        self._writers.clear()
        self.pass_ended()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(_compat.version(tensor))
