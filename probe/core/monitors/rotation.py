"""Which frozen weights a step reads. All are read at first, and then a few in each step, so that a change is found."""

from collections.abc import Sequence
from itertools import compress
from operator import ne
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags
from trainprobe.core.lazy import now
from trainprobe.core.monitors.step import Step
from trainprobe.core.parameters import TensorGroup
from trainprobe.core.plan.reading import Reading

LONGEST_PERIOD = 32  # recorded steps, in which each is read once
_FIRST_STEPS = 2  # which read all, and so show the weights that something other than a gradient moves in each step
_SHARE = 1 / 8  # of the elements that train. The period is the shortest that adds no more than this to a step


class Rotation:
    """A weight that is seen to change is read in every step, until it has been still for the longest period.

    Most changes show at once in the framework's own counter. The others show in the checksum, when their turn comes.
    """

    def __init__(self, step: Step, weights: TensorGroup, frozen: Flags) -> None:
        self._reader, self._frozen, self._flags = step.reader, frozen, frozen.tobytes()
        fqns = [step.params.fqns[place] for place in weights.places.tolist()]
        # Ranks that hold different parts of the model agree on the turns, since those go by the model's order.
        self._turns = np.array([at if fqn.position is None else fqn.position for at, fqn in enumerate(fqns)], np.int64)
        self._indices = np.zeros(len(step.params.fqns), np.int64)  # by place, in the arrays here
        self._indices[weights.places] = np.arange(len(fqns))
        self._checksums, self._is_known = np.zeros(len(fqns), np.int64), np.zeros(len(fqns), bool)
        self._watched_until = np.zeros(len(fqns), np.int64)  # the count of steps up to which each is always read
        self._changes = self._changes_of(weights)
        self._steps, self._all_until, self._period = 0, _FIRST_STEPS, 0
        self.edits = 0  # how often a counter has moved, which a new type or device makes it do too

    def _changes_of(self, weights: TensorGroup) -> list[Any]:
        return self._reader.changes([*compress(weights.tensors, self._flags)])

    def changed(self, weights: TensorGroup) -> Flags | None:
        """Return the weights that the framework has counted a change of since the last call, if there are any."""
        earlier, self._changes = self._changes, self._changes_of(weights)
        if earlier == self._changes:
            return None
        changed = np.zeros(len(self._frozen), bool)
        changed[self._frozen] = list(map(ne, earlier, self._changes))
        self.edits += bool((self._watched_until[changed] <= self._steps).any())
        self._watched_until[changed] = self._steps + LONGEST_PERIOD
        return changed

    def begin(self, step: Step, weights: TensorGroup) -> list[Flags]:
        """Return the lists to read in this step. The first is the same in most steps, and so is its recipe."""
        self.changed(weights)
        self._steps += 1
        if self._steps <= self._all_until or self._period <= 1:
            return [np.ones(len(self._frozen), bool)]
        resting = self._frozen & (self._watched_until < self._steps)
        turn = resting & ((self._turns - step.step // step.selection.spacing) % self._period == 0)
        return [~resting, turn] if turn.any() else [~resting]

    def note_sizes(self, reading: Reading) -> None:
        """Settle the period, from a reading of all weights."""
        if not self._period:
            numel, is_frozen = reading.recipe.list.numel, self._frozen[self._indices[reading.recipe.places]]
            self._period = 1
            while (
                self._period < LONGEST_PERIOD
                and numel[is_frozen].sum() > _SHARE * self._period * numel[~is_frozen].sum()
            ):
                self._period *= 2

    def resting_checksum(self, readings: Sequence[Reading]) -> int:
        """Take in one moment's results, and return the sum of the checksums of the weights that it has left out."""
        is_left_out = self._frozen.copy()
        for reading in readings:
            indices, checksums = self._indices[reading.recipe.places], now(reading.stats)[schema.CHECKSUM]
            differs = self._frozen[indices] & self._is_known[indices] & (checksums != self._checksums[indices])
            if (moved := indices[differs]).size:
                if (self._watched_until[moved] < self._steps).any():  # no counter showed it, so others may have too
                    self._all_until = max(self._all_until, self._steps + 1)
                self._watched_until[moved] = self._steps + LONGEST_PERIOD
            self._checksums[indices], self._is_known[indices], is_left_out[indices] = checksums, True, False
        return int(self._checksums[is_left_out].sum())
