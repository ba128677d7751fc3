"""The passes that one thread has made since its last step, and the state that they began from."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from trainprobe.adapters.common.reader import Reader
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.arrays import capturing
from trainprobe.adapters.torch.replay.followed_model import FollowedModel
from trainprobe.adapters.torch.replay.model_state import ModelState, RandomState
from trainprobe.adapters.torch.replay.tape import UNSEEN, Entry, Given, Made, Tape, TapedPass, history
from trainprobe.core.data.draws import Draw
from trainprobe.core.errors import describe
from trainprobe.core.interrupts import own_faults
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.replay.audit.tensors import Sketch
from trainprobe.replay.audit.witness import Sightings
from trainprobe.replay.passes import MOST_KEPT_BYTES, MOST_PASSES

_MOST_CALLS = 16  # that are kept while no backward pass comes


class ThreadPasses:
    def __init__(self, context: MonitorContext, model: FollowedModel) -> None:
        self._context, self._model = context, model
        self.tape = Tape(model)
        self.calls: deque[Entry] = deque(maxlen=_MOST_CALLS)  # of the model, with gradients, since the last pass
        self.before, self._modules = ModelState(()), list[Any]()
        self.is_kept = False  # whether `before` is the state before this step's first call
        self._was_kept = self.has_run_backward = False  # the first is as it was at the last pass
        self._passes: list[TapedPass] = []
        self._running: TapedPass | None = None  # whose backward pass is under way, until it is among those
        self._steps_since = 0  # that have ended since the last pass
        self._bytes = 0
        self._random: tuple[RandomState, RandomState | None] | None = None  # then, and now unless others have drawn
        self._witness: tuple[Any, int, object] | None = None  # a parameter, and the versions of it and of its gradient
        self._was_wiped = False  # whether the pass under way has found the gradients of the earlier ones gone
        self._failure: str | None = None

    def failed(self, error: Exception) -> None:
        self._failure = f"keeping its pass raised {describe(error)}"

    def keep_model_state(self) -> None:
        if self._modules is not self._model.modules:
            self.before, self._modules = ModelState(self._model.modules), self._model.modules
        self.is_kept = True
        self.before.keep()

    @property
    def knows_state_before(self) -> bool:
        """The state stays known after one optimizer's step, while the passes wait for another's."""
        return self.is_kept or (self._was_kept and bool(self._passes))

    def backward(self, call: Callable[[], Any], losses: Any, seeds: Any) -> Any:
        self._running, self.has_run_backward = None, True
        try:
            with _compat.without_function_modes():
                if not (_compat.is_traced_or_transformed() or capturing()):
                    self._running = self._begin(losses, seeds)
        except own_faults() as error:  # the next pass says so
            self.failed(error)
        calls, before = list(self.calls), self._context.loop.passes_of_each()
        self.calls.clear()
        self.tape.pass_ended()
        try:
            result = call()
        finally:
            taped, self._running = self._running, None
        try:
            counts = self._context.loop.passes_of_each()
            if taped is not None and (taped.entries or calls or counts != before):
                taped.reached = [label for label, count in counts.items() if count != before.get(label)]
                self._end(taped, calls)
        except own_faults() as error:  # the same
            self.failed(error)
        return result

    def _begin(self, losses: Any, seeds: Any) -> TapedPass:
        losses = list(losses) if isinstance(losses, list | tuple) else [losses]
        seeds = list(seeds) if isinstance(seeds, list | tuple) else [seeds] * len(losses)
        taped, tape = TapedPass(draw=self._context.latest.draw, may_be_dropped=self._model.shards), self.tape
        if len(losses) == 1 and seeds[0] is None and isinstance(losses[0], torch.Tensor) and losses[0].numel() == 1:
            taped.loss = cast(Reader, self._context.sources()[0].reader).number(losses[0])
        for loss, seed in zip(losses, seeds, strict=True):
            if (made := tape.made(loss)) is not None:
                taped.losses.append((made, None if seed is None else tape.made(seed) or tape.given(seed)))
        taped.entries = history([part.entry for pair in taped.losses for part in pair if isinstance(part, Made)])
        if len(taped.losses) < len(losses) or any(given.has_history for given in taped.givens()):
            taped.doubt = UNSEEN
            for entry in (entry for entry in self.calls if entry not in taped.entries):
                entry.seeds = {}
        self._was_wiped = self._steps_since > 0 or self._has_lost_its_gradient()
        return taped

    def _has_lost_its_gradient(self) -> bool:
        """FSDP takes gradients away between the passes of one step."""
        if self._witness is None or self._model.shards:
            return False
        gradient = self._witness[0].grad
        # Only a program that clips or clears between the passes of one step gets as far as this wait.
        return gradient is None or (_mark(gradient) != self._witness[2] and not gradient.to_dense().any())

    def _end(self, taped: TapedPass, calls: list[Entry]) -> None:
        taped.entries = history([*taped.entries, *(entry for entry in calls if entry.seeds)])
        taped.doubt = taped.doubt or next((entry.doubt for entry in taped.entries if entry.doubt), None)
        self._add(taped)
        taped.obstacle, self._failure = self._failure, None
        if (first := taped.first_call()) is None:
            unseen = "no call of the model was seen to lead to the loss, as in a compiled function"
            taped.obstacle = taped.obstacle or unseen
        elif self._bytes > MOST_KEPT_BYTES:
            taped.obstacle = f"the step's batches are over {MOST_KEPT_BYTES >> 30} GiB"
        else:
            inputs = [given.value for given in first.inputs if isinstance(given, Given)]
            _count_rows(taped, inputs, self._model.is_sequence_first)
            self._note_random_state(taped)
        if taped.obstacle is not None:
            taped.entries, taped.losses = [], []
        witness = self._model.last_with_gradient(taped.reached)
        self._witness = None if witness is None else (witness, _compat.version(witness), _mark(witness.grad))

    def _add(self, taped: TapedPass) -> None:
        if not self._was_wiped and len(self._passes) >= MOST_PASSES:
            self._was_wiped, taped.doubt = True, f"the step has over {MOST_PASSES} passes"
        if self._was_wiped:
            self._passes, self._bytes, self._steps_since, self._random = [], 0, 0, None
        self._bytes += sum(given.value.numel() * given.value.itemsize for given in taped.givens())
        self._passes.append(taped)
        self._was_kept = self.is_kept

    def _note_random_state(self, taped: TapedPass) -> None:
        if (at_start := next((entry.random for entry in taped.entries if entry.random), None)) is not None:
            first, last = self._random or (at_start, at_start)
            is_ours = last is not None and (last is at_start or last.equals(at_start))
            self._random = first, RandomState.now(self._model.devices) if is_ours else None

    def passes(self) -> list[TapedPass]:
        """A pass is among them before it has ended if an optimizer steps inside it."""
        if (taped := self._running) is not None:
            self._running, self._witness = None, None
            taped.obstacle = "an optimizer steps inside its backward pass"
            self._add(taped)
            self._note_random_state(taped)
        elif self._steps_since >= len(self._context.sources()):
            self._passes = []
        return self._passes

    def note_sightings(self, gradients: Mapping[Any, list[Sketch]]) -> None:
        """Give the pass that has just ended what a witness has seen of it."""
        for taped in (taped for taped in self._passes[-1:] if taped.sightings is None):
            seen = [entry.sightings for entry in taped.entries if entry.is_module]
            if seen and None not in seen:
                outputs, weights = (
                    [item for own in seen for item in getattr(own, key)] for key in ("outputs", "weights")
                )
                taped.sightings = Sightings(outputs, gradients, weights)

    def step_ended(self) -> None:
        self.passes()
        self._steps_since, self.is_kept = self._steps_since + 1, False
        self.calls.clear()
        self.tape.step_ended(len(self._context.sources()))
        self.passes()

    def weights_have_changed(self) -> bool:
        return self._witness is not None and _compat.version(self._witness[0]) != self._witness[1]

    def gradients_were_changed(self) -> bool:
        gradient = None if self._witness is None or self._model.shards else self._witness[0].grad
        return self._witness is not None and gradient is not None and _mark(gradient) != self._witness[2]

    def first_random_state(self) -> RandomState:
        return self._random[0] if self._random else RandomState.now(self._model.devices)

    def rewind_random_state(self) -> None:
        first, last = self._random or (None, None)
        if first and last and last.equals(RandomState.now(self._model.devices)):
            first.set(host_too=False)


def _mark(gradient: Any) -> object:
    return _compat.contents_id(gradient), _compat.version(gradient)


def _count_rows(taped: TapedPass, inputs: list[torch.Tensor], is_sequence_first: bool) -> None:
    """A loader's count of the samples shows their axis, as do labels with one for each. Else the layers hint at it."""
    shape = max((tuple(tensor.shape) for tensor in inputs), key=math.prod, default=())
    counts = [len(taped.draw.samples)] if isinstance(taped.draw, Draw) and taped.draw.samples is not None else []
    counts += [len(given.value) for given in taped.givens() if given.value.ndim == 1]
    shown = next((shape.index(count) for count in counts if count in shape[:2]), None)
    taped.is_axis_guessed = shown is None and len(shape) > 1 and is_sequence_first
    taped.axis = int(taped.is_axis_guessed) if shown is None else shown
    taped.rows = shape[taped.axis] if shape else 0
