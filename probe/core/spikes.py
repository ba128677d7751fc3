"""Detects spikes in the loss and the gradient norm. The rules and `bad_step` share this definition."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

HISTORY = 20
SIGMAS, LOSS_FACTOR, GRADIENT_FACTOR = 7.0, 3.0, 10.0
_RECENT = 30


@dataclass(frozen=True)
class Jump:
    """How far a value lies above the recent values of its series."""

    # the median of the last ten values
    usual: float
    # the logarithm of `over_usual`, in standard deviations of the noise
    sigmas: float
    # the value divided by `usual`
    over_usual: float
    # the value divided by the highest recent one
    over_highest: float


class Series:
    """The recent history of a loss or gradient norm, against which a new value is tested for a spike.

    Noise is measured on successive differences, so that a falling curve does not pass for a noisy one.
    """

    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=200)
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._initial_magnitude = 0.0  # the median magnitude of the first five values
        self.peak = 0.0

    def add(self, value: float) -> None:
        self._values.append(value)
        self._recent.append(value)
        if len(self._values) == 5:
            self._initial_magnitude = statistics.median(map(abs, self._values))
        self.peak = max(self.peak, value)

    def loss_spike(self, loss: float, sigmas: float = SIGMAS, factor: float = LOSS_FACTOR) -> Jump | None:
        """Return the size of the jump if `loss` is a spike against the history, and otherwise None."""
        # A converged run's loss may jump a thousandfold and still be negligible.
        if (
            (jump := self._measure_jump(loss)) is None
            or jump.sigmas < sigmas
            or abs(loss) < 0.25 * self._initial_magnitude
        ):
            return None
        # A loss that can be negative has no scale but its own range.
        if (lowest := min(self._values)) <= 0 and loss <= self.peak + (self.peak - lowest) / 2:
            return None
        factor = factor if jump.sigmas < 2 * sigmas else 1 + (factor - 1) / 4
        return jump if jump.over_usual >= factor and jump.over_highest >= (1 + factor) / 2 else None

    def gradient_spike(self, norm: float, sigmas: float = SIGMAS, factor: float = GRADIENT_FACTOR) -> Jump | None:
        """Return the size of the jump if the gradient norm is a spike against the history, and otherwise None."""
        if (jump := self._measure_jump(norm)) is None or jump.sigmas < sigmas or jump.over_usual < factor:
            return None
        # A return to a norm that the run has had before is no spike: that case concerns Adam's second moment.
        return jump if jump.over_highest >= 3 and norm >= 2 * self.peak else None

    def _measure_jump(self, value: float) -> Jump | None:
        """Return how far `value` exceeds the history, or None if that is too short or a recent value is as high."""
        if len(self._values) < HISTORY or not value > (top := max(self._recent)):
            return None
        values = list(self._values)
        if min(values) <= 0:  # a signed loss has no log scale: measure it from below its whole range
            span = max(values) - min(values) or abs(values[0])
            if not span:
                return None
            shift, top = 0.25 * span - min(values), max(values)
        else:
            shift = 0.0
        usual = statistics.median(values[-10:])
        changes = sorted(abs(math.log((later + shift) / (earlier + shift))) for earlier, later in pairwise(values))
        # The 90th percentile, not the median: small batches have heavy tails.
        sigma = max(changes[int(0.9 * (len(changes) - 1))] / 2.326, 1e-3)
        over_usual = (value + shift) / (usual + shift)
        return Jump(usual, math.log(over_usual) / sigma, over_usual, (value + shift) / (top + shift))
