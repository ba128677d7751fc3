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
from trainprobe.adapters.torch.replay.tape import (
    UNSEEN,
    Entry,
    Tape,
    TapedPass,
    TapeInput,
    TapeResult,
    with_dependencies,
)
from trainprobe.core.data.draws import Draw
from trainprobe.core.errors import describe
from trainprobe.core.interrupts import own_faults
from trainprobe.core.monitors.base import MonitorContext
from trainprobe.replay.audit.tensors import Sketch
from trainprobe.replay.audit.witness import Sightings
from trainprobe.replay.passes import MOST_KEPT_BYTES, MOST_PASSES

_MOST_CALLS = 16  # calls of the model that are kept while no backward pass comes


class ThreadPasses:
    """One thread's tape, its passes since the last step, and the model and random state that they began from."""

    def __init__(self, context: MonitorContext, model: FollowedModel) -> None:
        self._context, self._model = context, model
        self.tape = Tape(model)
        self.calls: deque[Entry] = deque(maxlen=_MOST_CALLS)  # the model's calls with gradients since the last pass
        self.before, self._modules = ModelState(()), list[Any]()
        self.is_kept = False  # whether `before` is the state before this step's first call
        self._was_kept = self.has_run_backward = False  # `_was_kept` is `is_kept` as of the last pass
        self._passes: list[TapedPass] = []
        self._running: TapedPass | None = None  # the pass in its backward, until it joins `_passes`
        self._steps_since = 0  # the steps that have ended since the last pass
        self._bytes = 0
        # The random state before the first pass, and after the last. The second is None if other code has drawn
        # between.
        self._random: tuple[RandomState, RandomState | None] | None = None
        # One parameter that shows whether weights or gradients change, with its version and that of its gradient.
        self._sentinel: tuple[Any, int, object] | None = None
        self._was_wiped = False  # whether the pass under way has found the gradients of the earlier ones gone
        self._failure: str | None = None

    def failed(self, error: Exception) -> None:
        """Remember an error in taping, which makes the next pass impossible to replay."""
        self._failure = f"keeping its pass raised {describe(error)}"

    def keep_model_state(self) -> None:
        """Copy the model's buffers and attributes into `before`, as the state from which the step starts."""
        if self._modules is not self._model.modules:
            self.before, self._modules = ModelState(self._model.modules), self._model.modules
        self.is_kept = True
        self.before.keep()

    @property
    def knows_state_before(self) -> bool:
        """Whether `before` holds the model's state from before the kept passes.

        The state stays known after one optimizer's step, while the passes wait for another's.
        """
        return self.is_kept or (self._was_kept and bool(self._passes))

    def backward(self, call: Callable[[], Any], losses: Any, seeds: Any) -> Any:
        """Run the program's backward pass `call`, and keep the taped pass that leads to `losses`."""
        self._running, self.has_run_backward = None, True
        try:
            with _compat.without_function_modes():
                if not (_compat.is_traced_or_transformed() or capturing()):
                    self._running = self._begin_pass(losses, seeds)
        except own_faults() as error:  # the error becomes the next pass's obstacle
            self.failed(error)
        calls, counts_before = list(self.calls), self._context.loop.passes_of_each()
        self.calls.clear()
        self.tape.pass_ended()
        try:
            result = call()
        finally:
            taped, self._running = self._running, None
        try:
            counts = self._context.loop.passes_of_each()
            if taped is not None and (taped.entries or calls or counts != counts_before):
                taped.reached = [label for label, count in counts.items() if count != counts_before.get(label)]
                self._finish_pass(taped, calls)
        except own_faults() as error:  # the error becomes the next pass's obstacle
            self.failed(error)
        return result

    def _begin_pass(self, losses: Any, seeds: Any) -> TapedPass:
        """Build the pass from the tape's entries that lead to the losses, just before their backward pass."""
        losses = list(losses) if isinstance(losses, list | tuple) else [losses]
        seeds = list(seeds) if isinstance(seeds, list | tuple) else [seeds] * len(losses)
        taped, tape = TapedPass(draw=self._context.latest.draw, may_be_dropped=self._model.shards), self.tape
        if len(losses) == 1 and seeds[0] is None and isinstance(losses[0], torch.Tensor) and losses[0].numel() == 1:
            taped.loss = cast(Reader, self._context.sources()[0].reader).number(losses[0])
        for loss, seed in zip(losses, seeds, strict=True):
            if (reference := tape.made(loss)) is not None:
                taped.losses.append((reference, None if seed is None else tape.made(seed) or tape.given(seed)))
        taped.entries = with_dependencies(
            [part.entry for pair in taped.losses for part in pair if isinstance(part, TapeResult)]
        )
        if len(taped.losses) < len(losses) or any(tape_input.has_history for tape_input in taped.tape_inputs()):
            taped.doubt = UNSEEN
            for entry in (entry for entry in self.calls if entry not in taped.entries):
                entry.seeds = {}
        self._was_wiped = self._steps_since > 0 or self._were_gradients_cleared()
        return taped

    def _were_gradients_cleared(self) -> bool:
        """Return whether the program has cleared the gradients since the last pass.

        Under FSDP this is always False, since FSDP takes gradients away between the passes of one step.
        """
        if self._sentinel is None or self._model.shards:
            return False
        gradient = self._sentinel[0].grad
        # `any()` waits for the device, but only a program that clips or clears between one step's passes gets that far.
        return gradient is None or (_gradient_version(gradient) != self._sentinel[2] and not gradient.to_dense().any())

    def _finish_pass(self, taped: TapedPass, calls: list[Entry]) -> None:
        """Add a finished pass, and note its batch size and random state, or why it cannot be replayed."""
        taped.entries = with_dependencies([*taped.entries, *(entry for entry in calls if entry.seeds)])
        taped.doubt = taped.doubt or next((entry.doubt for entry in taped.entries if entry.doubt), None)
        self._append_pass(taped)
        taped.obstacle, self._failure = self._failure, None
        if (first := taped.first_call()) is None:
            unseen = "no call of the model was seen to lead to the loss, as in a compiled function"
            taped.obstacle = taped.obstacle or unseen
        elif self._bytes > MOST_KEPT_BYTES:
            taped.obstacle = f"the step's batches are over {MOST_KEPT_BYTES >> 30} GiB"
        else:
            inputs = [tape_input.value for tape_input in first.inputs if isinstance(tape_input, TapeInput)]
            _count_rows(taped, inputs, self._model.is_sequence_first)
            self._note_random_state(taped)
        if taped.obstacle is not None:
            taped.entries, taped.losses = [], []
        sentinel = self._model.last_with_gradient(taped.reached)
        self._sentinel = (
            None if sentinel is None else (sentinel, _compat.version(sentinel), _gradient_version(sentinel.grad))
        )

    def _append_pass(self, taped: TapedPass) -> None:
        """Append the pass, first dropping the earlier ones if their gradients are gone or there are too many."""
        if not self._was_wiped and len(self._passes) >= MOST_PASSES:
            self._was_wiped, taped.doubt = True, f"the step has over {MOST_PASSES} passes"
        if self._was_wiped:
            self._passes, self._bytes, self._steps_since, self._random = [], 0, 0, None
        self._bytes += sum(tape_input.value.numel() * tape_input.value.itemsize for tape_input in taped.tape_inputs())
        self._passes.append(taped)
        self._was_kept = self.is_kept

    def _note_random_state(self, taped: TapedPass) -> None:
        """Record the random state before the step's first pass and, unless other code has drawn
        between, after this one.
        """
        if (at_start := next((entry.random for entry in taped.entries if entry.random), None)) is not None:
            first, last = self._random or (at_start, at_start)
            is_unbroken = last is not None and (last is at_start or last.equals(at_start))
            self._random = first, RandomState.now(self._model.devices) if is_unbroken else None

    def passes(self) -> list[TapedPass]:
        """Return the kept passes, including one whose backward pass is running if an optimizer steps inside it."""
        if (taped := self._running) is not None:
            self._running, self._sentinel = None, None
            taped.obstacle = "an optimizer steps inside its backward pass"
            self._append_pass(taped)
            self._note_random_state(taped)
        elif self._steps_since >= len(self._context.sources()):
            self._passes = []
        return self._passes

    def note_sightings(self, gradients: Mapping[Any, list[Sketch]]) -> None:
        """Attach the sketches of its module calls, and `gradients`, to the pass that has just ended."""
        for taped in (taped for taped in self._passes[-1:] if taped.sightings is None):
            per_call = [entry.sightings for entry in taped.entries if entry.is_module]
            if per_call and None not in per_call:
                outputs, weights = (
                    [item for sightings in per_call for item in getattr(sightings, key)]
                    for key in ("outputs", "weights")
                )
                taped.sightings = Sightings(outputs, gradients, weights)

    def step_ended(self) -> None:
        """Count a step, and drop the calls, tape entries and passes that no other optimizer can still need."""
        self.passes()
        self._steps_since, self.is_kept = self._steps_since + 1, False
        self.calls.clear()
        self.tape.step_ended(len(self._context.sources()))
        self.passes()

    def weights_have_changed(self) -> bool:
        """Return whether the weights have changed since the last pass, judging by one parameter's version counter."""
        return self._sentinel is not None and _compat.version(self._sentinel[0]) != self._sentinel[1]

    def gradients_were_changed(self) -> bool:
        """Return whether the gradients have changed since the last pass, judging by one parameter's gradient."""
        gradient = None if self._sentinel is None or self._model.shards else self._sentinel[0].grad
        return self._sentinel is not None and gradient is not None and _gradient_version(gradient) != self._sentinel[2]

    def first_random_state(self) -> RandomState:
        """Return the random state from before the step's first pass, or the present one if that is unknown."""
        return self._random[0] if self._random else RandomState.now(self._model.devices)

    def rewind_random_state(self) -> None:
        """Put PyTorch's generators back to before the step's passes, unless other code has drawn from them since."""
        first, last = self._random or (None, None)
        if first and last and last.equals(RandomState.now(self._model.devices)):
            first.set(host_too=False)


def _gradient_version(gradient: Any) -> object:
    """Return a value that changes when the gradient is replaced or modified in place."""
    return _compat.contents_id(gradient), _compat.version(gradient)


def _count_rows(taped: TapedPass, inputs: list[torch.Tensor], is_sequence_first: bool) -> None:
    """Set the pass's batch axis and batch size from the shape of its largest input.

    A DataLoader's count of samples shows the axis, as do labels with one for each sample. Else the layers hint at it.
    """
    shape = max((tuple(tensor.shape) for tensor in inputs), key=math.prod, default=())
    counts = [len(taped.draw.samples)] if isinstance(taped.draw, Draw) and taped.draw.samples is not None else []
    counts += [len(tape_input.value) for tape_input in taped.tape_inputs() if tape_input.value.ndim == 1]
    known_axis = next((shape.index(count) for count in counts if count in shape[:2]), None)
    taped.is_axis_guessed = known_axis is None and len(shape) > 1 and is_sequence_first
    taped.axis = int(taped.is_axis_guessed) if known_axis is None else known_axis
    taped.rows = shape[taped.axis] if shape else 0
