"""Reading an optimizer's weights outside any monitor, to tell which step has left them."""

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
    """A checksum is over all recorded weights. A mark is over one or two small ones, and cheap enough for any step."""

    def __init__(self, source: Source, plan: Callable[[], StepPlan]) -> None:
        self._source, self._plan = source, plan
        self._marked: tuple[ParameterList | None, Flags] = None, np.empty(0, bool)

    def _read(self, plan: StepPlan, wanted: Flags) -> Reading:
        weights = TensorGroup.present(TensorGroup.WEIGHTS, self._source.optimizer.weights(plan.keys.params))
        return plan.recipes.read(weights.where(wanted[weights.places]))

    def read(self) -> Reading:
        plan = self._plan()
        return self._read(plan, plan.keys.selected(plan.schedule.selection_of(ParamMonitor.kind)))

    def checksum(self) -> int:
        """Return that of the recorded weights as they are now. This waits for the device."""
        return weights_checksum(now(self.read().stats))

    def have_changed(self, earlier: Reading) -> bool:
        """Return whether those weights are no longer as they were read. This waits for the device."""
        plan = self._plan()
        later = self._read(plan, plan.keys.flags(earlier.recipe.places))
        return weights_checksum(now(earlier.stats)) != weights_checksum(now(later.stats))

    def lazy_mark(self) -> Lazy[int] | None:
        """Use the smallest vector and the smallest matrix that train. In few bits, a vector alone may never move."""
        plan, reader = self._plan(), self._source.reader
        if self._marked[0] is not (params := plan.keys.params):
            trains = np.flatnonzero(np.frombuffer(reader.trainable(params.parameters), bool) & plan.keys.held)
            shapes = {place: reader.layout(params.parameters[place])["shape"] for place in trains.tolist()}
            by_size = sorted(shapes, key=lambda place: -math.prod(shapes[place]))
            smallest = {len(shapes[at]) > 1: at for at in by_size if 0 < math.prod(shapes[at]) <= _LARGEST_MARKED}
            self._marked = params, plan.keys.flags(np.array(list(smallest.values()), np.int64))
        return then(self._read(plan, self._marked[1]).stats, weights_checksum) if self._marked[1].any() else None

    def mark(self) -> int | None:
        return None if (mark := self.lazy_mark()) is None else now(mark)

    def has_state(self) -> bool:
        return any(group.tensors for group in self._source.optimizer.state(self._plan().keys.params))
