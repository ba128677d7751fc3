"""The monitor `copies`."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core.arrays import Floats
from trainprobe.core.data.access import DataAccess
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.monitors.base import ContinuousMonitor, MonitorContext
from trainprobe.core.monitors.step import Step
from trainprobe.core.schema.model import CopyRow
from trainprobe.core.selection import Selection

_SAMPLED_ELEMENTS = 512  # of each weight
_LONGEST_PAUSE = 1024  # in steps. Copies are looked for at steps 0, 1, 2, 4, 8 and so on
_PAUSE_DIVISOR = 8  # once there are copies, the pause is the steps so far over this, and at least this many


class Copy(NamedTuple):
    """Another set of the model's weights that the program holds, such as an EMA."""

    name: str
    role: str
    weight: str  # the name of the first of the model's weights that it is compared with
    pairs: list[tuple[Any, Any]]  # a few of the model's weights, each with its copy


class Holdings(NamedTuple):
    """The program's copies of the weights, and the step count of its learning rate scheduler."""

    copies: list[Copy]
    scheduler_steps: int | None


class CopiesMonitor(ContinuousMonitor):
    """Fills the table `copies`: how other sets of the weights, such as an EMA, follow the model.

    It also reads the step count of the program's learning rate scheduler.
    """

    kind, order = "copies", 80
    filters_parameters = is_paced = is_armed_each_step = False

    def data_access(self, reader: Any, undo: ExitStack) -> DataAccess:
        raise NotImplementedError

    def holdings(self, step: Step) -> Holdings:
        """Find the program's copies of the weights, and its scheduler's step count."""
        raise NotImplementedError

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        self._loop, self._access = context.loop, self.data_access(context.sources()[0].reader, undo)
        self._next_look: dict[str, tuple[int, int]] = {}  # by optimizer, the steps of the next look and of the first
        self._last_samples: dict[tuple[str, str], tuple[Floats, Floats]] = {}  # by optimizer and copy: weights and copy

        self._has_copies = False

    def arm(self, selection: Selection, due: bool) -> None:
        """Do nothing: this monitor works only inside steps."""

    def before_step(self, step: Step) -> None:
        """Sample the program's copies of the weights and read its scheduler, at steps that grow further apart."""
        if step.optimizer in self._next_look and step.step < self._next_look[step.optimizer][0]:
            return
        first = self._next_look.get(step.optimizer, (0, step.step))[1]
        pause = max(step.step - first, 1)
        pause = min(pause, max(pause // _PAUSE_DIVISOR, _PAUSE_DIVISOR)) if self._has_copies else pause
        self._next_look[step.optimizer] = step.step + min(pause, _LONGEST_PAUSE), first
        try:
            with self._access.quietly():
                copies, step.moment.record.columns["scheduler_steps"] = self.holdings(step)
                samples = [(copy._replace(pairs=[]), self._sample(copy)) for copy in copies]
        except own_faults() as error:  # it costs only this monitor's rows
            self._loop.failed(self.kind, error)
        else:
            self._has_copies = bool(copies)
            step.add_rows("copies", partial(self._rows, step.optimizer, samples))

    def _sample(self, copy: Copy) -> tuple[str, bool, list[tuple[Lazy[Any], ...]]] | None:
        """Return a copy's dtype, whether it shares the weights' memory, and sampled elements of both.

        Return None if the copy has no values here, is not floating-point, or is sharded differently from the weights.
        """
        access = self._access
        pairs = [[access.field("", tensor) for tensor in pair] for pair in copy.pairs]
        if any(weight.shape != other.shape or not other.is_float for weight, other in pairs):
            return None
        is_shared = all(access.share_memory(weight.tensor, other.tensor) for weight, other in pairs)
        try:
            values = [
                tuple(access.copy(field.tensor, math.prod(field.shape) // _SAMPLED_ELEMENTS | 1) for field in pair)
                for pair in pairs
            ]
        except (TypeError, ValueError):
            return None
        return pairs[0][1].dtype, is_shared, values

    def _rows(self, optimizer: str, samples: list[tuple[Copy, Any]]) -> list[CopyRow]:
        """Return the rows of `copies`: each copy's distance from the weights, and how far both have moved."""
        rows = []
        for copy, (dtype, is_shared, values) in (pair for pair in samples if pair[1] is not None):
            weights, copied = (
                np.concatenate([*map(now, side)]).astype(np.float64) for side in zip(*values, strict=True)
            )
            size, last = float(np.linalg.norm(weights)) or 1.0, self._last_samples.get((optimizer, copy.name))
            moves: list[float | None] = [None] * 3
            if last is not None and len(last[0]) == len(weights):
                moves = [
                    float(np.linalg.norm(new - old)) / size for new, old in zip((weights, copied), last, strict=True)
                ]
                moves.append(float((copied == last[1])[weights != last[0]].mean()) if moves[0] else None)
            self._last_samples[optimizer, copy.name] = weights, copied
            distance = float(np.linalg.norm(copied - weights)) / size
            rows.append(CopyRow(copy.name, copy.role, copy.weight, dtype, is_shared, distance, *moves))
        return rows
