"""Takes checksums of an optimizer's weights outside any monitor, to tell which step produced those weights."""

import math
from collections.abc import Callable

import numpy as np

from trainprobe.core.arrays import Flags
from trainprobe.core.lazy import Lazy, now, then
from trainprobe.core.monitors.param import ParamMonitor
from trainprobe.core.parameters import ParameterList, TensorGroup
from trainprobe.core.plan.reading import Reading
from trainprobe.core.runtime.step_plan import StepPlan
from trainprobe.core.scalars import weights_checksum
from trainprobe.core.source import Source

_LARGEST_MARKED = 1 << 20  # elements


class WeightReads:
    """Takes checksums and marks of an optimizer's weights.

    A checksum covers all recorded weights. A mark is the checksum of one or two small ones, and is cheap enough for any
    step.
    """

    def __init__(self, source: Source, plan: Callable[[], StepPlan]) -> None:
        self._source, self._plan = source, plan
        self._marked: tuple[ParameterList | None, Flags] = None, np.empty(0, bool)

    def _read(self, plan: StepPlan, wanted: Flags) -> Reading:
        """Compute the statistics of the weights whose entry in the mask `wanted` is true."""
        weights = TensorGroup.present(TensorGroup.WEIGHTS, self._source.optimizer.weights(plan.keys.params))
        return plan.recipes.read(weights.where(wanted[weights.places]))

    def read(self) -> Reading:
        """Compute the statistics of the weights that the `param` monitor's filters select."""
        plan = self._plan()
        return self._read(plan, plan.keys.selected(plan.schedule.selection_of(ParamMonitor.kind)))

    def checksum(self) -> int:
        """Return the checksum of the recorded weights as they are now. This waits for the device."""
        return weights_checksum(now(self.read().stats))

    def have_changed(self, earlier: Reading) -> bool:
        """Return whether the weights in an earlier reading have changed since. This waits for the device."""
        plan = self._plan()
        later = self._read(plan, plan.keys.flags(earlier.recipe.places))
        return weights_checksum(now(earlier.stats)) != weights_checksum(now(later.stats))

    def lazy_mark(self) -> Lazy[int] | None:
        """Return the lazy checksum of the smallest trainable vector and matrix, or None if neither is small enough.

        In low precision, a vector alone may never change.
        """
        plan, reader = self._plan(), self._source.reader
        if self._marked[0] is not (params := plan.keys.params):
            trainable = np.flatnonzero(np.frombuffer(reader.trainable(params.parameters), bool) & plan.keys.held)
            shapes = {place: reader.layout(params.parameters[place])["shape"] for place in trainable.tolist()}
            by_size = sorted(shapes, key=lambda place: -math.prod(shapes[place]))
            smallest = {
                len(shapes[place]) > 1: place for place in by_size if 0 < math.prod(shapes[place]) <= _LARGEST_MARKED
            }
            self._marked = params, plan.keys.flags(np.array(list(smallest.values()), np.int64))
        return then(self._read(plan, self._marked[1]).stats, weights_checksum) if self._marked[1].any() else None

    def mark(self) -> int | None:
        """Return the checksum of one or two small trainable weights, or None. This waits for the device."""
        return None if (mark := self.lazy_mark()) is None else now(mark)

    def has_state(self) -> bool:
        """Return whether the optimizer has any state tensors, such as moments."""
        return any(group.tensors for group in self._source.optimizer.state(self._plan().keys.params))
