"""What counts as a spike. The rules and `bad_step` go by the same measure."""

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
    usual: float
    sigmas: float
    over_usual: float
    over_highest: float


class Series:
    """Noise is measured on successive differences, so that a falling curve does not pass for a noisy one."""

    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=200)
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._early = 0.0  # the size of the first values
        self.peak = 0.0

    def add(self, value: float) -> None:
        self._values.append(value)
        self._recent.append(value)
        if len(self._values) == 5:
            self._early = statistics.median(map(abs, self._values))
        self.peak = max(self.peak, value)

    def loss_spike(self, loss: float, sigmas: float = SIGMAS, factor: float = LOSS_FACTOR) -> Jump | None:
        # A converged run's loss may jump a thousandfold and still be nothing.
        if (jump := self._measure(loss)) is None or jump.sigmas < sigmas or abs(loss) < 0.25 * self._early:
            return None
        # A signed loss has no scale but its own range.
        if (lowest := min(self._values)) <= 0 and loss <= self.peak + (self.peak - lowest) / 2:
            return None
        factor = factor if jump.sigmas < 2 * sigmas else 1 + (factor - 1) / 4
        return jump if jump.over_usual >= factor and jump.over_highest >= (1 + factor) / 2 else None

    def gradient_spike(self, norm: float, sigmas: float = SIGMAS, factor: float = GRADIENT_FACTOR) -> Jump | None:
        if (jump := self._measure(norm)) is None or jump.sigmas < sigmas or jump.over_usual < factor:
            return None
        # A return to a size that the run has had before is a matter of Adam's second moment.
        return jump if jump.over_highest >= 3 and norm >= 2 * self.peak else None

    def _measure(self, value: float) -> Jump | None:
        """How far `value` is out, if it is above all recent ones."""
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
        changes = sorted(abs(math.log((b + shift) / (a + shift))) for a, b in pairwise(values))
        # The 90th percentile, not the median: small batches have heavy tails.
        sigma = max(changes[int(0.9 * (len(changes) - 1))] / 2.326, 1e-3)
        over_usual = (value + shift) / (usual + shift)
        return Jump(usual, math.log(over_usual) / sigma, over_usual, (value + shift) / (top + shift))
