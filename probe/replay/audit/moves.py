"""Moving the weights a little each way, and measuring the loss there."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trainprobe.core.runtime.signals import handlers_held
from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.observer import Observer
from trainprobe.replay.audit.subject import Run
from trainprobe.replay.audit.tensors import ROUNDOFF
from trainprobe.replay.audit.verdicts import NotChecked

_SMALLEST_RMS = 0.02  # a floor for a weight's RMS, since some weights start at 0
_FARTHEST = 0.1  # the longest move, as a share of a weight's RMS


class Move(NamedTuple):
    """A shift of the weights at `places`: along each one's gradient or at random, `size` times its usual step."""

    places: Sequence[int]
    seed: int | None = None  # of a random move
    size: float = 1.0


class Slope(NamedTuple):
    """The change of the loss over a move, as half the difference between its two ends."""

    predicted: float
    measured: float
    bend: float  # the curvature: the mean loss at the two ends, less the loss between them
    typical: float  # what such a move predicts if its parts do not cancel

    @property
    def error(self) -> float:
        return self.measured - self.predicted


class LossSurface:
    """The loss of the step's first pass as a function of the weights near their present values.

    If the pass has collectives, the loss is the sum over the ranks.
    """

    def __init__(self, lab: Lab, in_float32: bool = False) -> None:
        self._lab, self._ops, self.weights = lab, lab.ops, lab.subject.weights
        self.run = Run(holds_targets=True, in_float32=in_float32)
        # the pass rounds a copy too
        self._rounds_weights = lab.is_coarse and (not in_float32 or lab.subject.is_sharded)
        self.is_coarse = lab.is_coarse and not in_float32
        result = lab.run(replace(self.run, backward=True))
        if len(result.gradients) != len(self.weights):
            raise NotChecked("the backward pass cannot run in float32")
        self.is_shared = lab.subject.has_collectives and lab.ranks.size > 1
        self.gradients = [None if gradient is None else self._ops.values(gradient) for gradient in result.gradients]
        self._squares = [0.0 if gradient is None else self._ops.dot(gradient, gradient) for gradient in self.gradients]
        self._sizes = [math.prod(self._ops.values(weight.tensor).shape) for weight in self.weights]
        # Under FSDP a gradient is the mean of the ranks' own, and some ranks may hold the same part of it.
        self.shares = [lab.ranks.size / weight.replicas if lab.subject.is_sharded else 1.0 for weight in self.weights]
        self._rms = [self._rms_of(place) for place in range(len(self.weights))]
        self.loss, *totals = self.sum_over_ranks(
            [result.loss, *self._squares, *(grad is None for grad in self.gradients)]
        )
        self.has_gradient = [squares > 0 for squares in totals[: len(self.weights)]]
        self.is_unreached = [count > 0 for count in totals[len(self.weights) :]]
        if not math.isfinite(self.loss + sum(totals)):
            raise NotChecked("the loss or its gradient is not finite")
        self.noise = self._measure_noise(result.loss_roundoff)
        # the change of the loss that a size of 1 aims at
        self._target_change = self.noise * (100 if self.is_coarse else 2000)

    def sum_over_ranks(self, values: Sequence[float]) -> list[float]:
        """Sum the values over the ranks if they share the loss, else return them as they are."""
        return list(map(sum, zip(*self._lab.share(list(values)), strict=True))) if self.is_shared else list(values)

    def _rms_of(self, place: int) -> float:
        """Return the RMS of the weight at `place`, but at least `_SMALLEST_RMS`."""
        tensor = self.weights[place].tensor
        return max(math.sqrt(self._ops.dot(tensor, tensor) / max(self._sizes[place], 1)), _SMALLEST_RMS)

    def _measure_noise(self, loss_roundoff: float) -> float:
        """Estimate the rounding noise of the loss, from moves that are just large enough to round everything anew."""
        jitter, everything = max(ROUNDOFF[self._lab.survey.type_name] * self.is_coarse, 1e-6), range(len(self.weights))
        squares = []
        for seed in range(3):

            def step(place: int, values: Any, seed: int = seed) -> Any:
                return values * self._ops.noise(values, seed + 3 * place) * jitter

            loss, predictions = self._loss_after(everything, step)
            squares.append((loss - self.loss - self.sum_over_ranks([sum(predictions)])[0]) ** 2)
        # Weights that start at 0 take no such move, so the noise from rounding the modules' results serves as a floor.
        least = self.sum_over_ranks([self._lab.survey.rounding_noise()])[0] * (1e-4 if self.run.in_float32 else 1)
        return max(math.sqrt(sum(squares) / len(squares)), loss_roundoff * abs(self.loss), least, 1e-30)

    def _displacement(self, move: Move, sign: int, place: int, values: Any) -> Any:
        """Return what to add to the weight at `place` to reach one end of the move."""
        gradient, rms = self.gradients[place], self._rms[place]
        if move.seed is not None or gradient is None or not self.has_gradient[place]:
            noise = self._ops.noise(values, (move.seed or 0) + 3 * place)
            if gradient is not None and self.has_gradient[place]:  # an element may be kept from it on purpose
                noise = noise * (gradient != 0)
            return noise * (sign * move.size * rms * (0.05 if self.is_coarse else 0.003))
        squares, parts = (
            max(self._squares[place], 1e-60),
            len(move.places) * (self._lab.ranks.size if self.is_shared else 1),
        )
        farthest = _FARTHEST * rms * math.sqrt(self._sizes[place]) * (1 if self.is_coarse else 0.1)
        length = min(self._target_change / parts / self.shares[place] / math.sqrt(squares), farthest)
        return gradient * (sign * move.size * length / math.sqrt(squares))

    def slope(self, move: Move) -> Slope:
        """Measure the loss at both ends of the move, and return its measured and predicted change."""
        (ahead, predicted_ahead), (behind, predicted_behind) = (self.end_of(move, sign) for sign in (1, -1))
        per_weight = [(first - second) / 2 for first, second in zip(predicted_ahead, predicted_behind, strict=True)]
        predicted, squares = self.sum_over_ranks([sum(per_weight), sum(part * part for part in per_weight)])
        return Slope(predicted, (ahead - behind) / 2, (ahead + behind) / 2 - self.loss, math.sqrt(squares))

    def end_of(self, move: Move, sign: int, observer: Observer | None = None) -> tuple[float, list[float]]:
        """Return the loss at one end of the move, and the change that each weight's gradient predicts on this rank."""
        return self._loss_after(
            move.places, lambda place, values: self._displacement(move, sign, place, values), observer
        )

    def _loss_after(
        self, places: Sequence[int], step: Callable[[int, Any], Any], observer: Observer | None = None
    ) -> tuple[float, list[float]]:
        """Replay with the weights at `places` moved by `step`. Return the loss and each weight's predicted change."""
        with self._moved(places, step) as predictions:
            if self.is_shared:
                self._lab.share(None)  # wait until each rank has moved its part
            loss = self._lab.run(replace(self.run, observer=observer)).loss
        return self.sum_over_ranks([loss])[0], predictions

    @contextlib.contextmanager
    def _moved(self, places: Sequence[int], step: Callable[[int, Any], Any]) -> Iterator[list[float]]:
        """Move the weights within the block, and yield the change of the loss that each one's gradient predicts.

        A prediction is for the move that was really made, after any rounding to 16 bits.
        """
        ops, predictions = self._ops, []
        with handlers_held(), contextlib.ExitStack() as undo:
            for place in places:
                tensor, gradient = self.weights[place].tensor, self.gradients[place]
                before = ops.values(undo.enter_context(ops.kept(tensor)))
                moved = before + step(place, before)
                ops.assign(tensor, ops.rounded(moved, self._lab.survey.type_name) if self._rounds_weights else moved)
                change = 0.0 if gradient is None else ops.dot(gradient, ops.values(tensor) - before)
                predictions.append(change * self.shares[place])
            yield predictions
