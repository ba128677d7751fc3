"""Chooses the frozen weights that a step reads: all at first, and then a few in turn, so that a change is found."""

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

LONGEST_PERIOD = 32  # recorded steps, within which each frozen weight is read once
_FIRST_STEPS = 2  # these read all weights, and so show those that something other than a gradient moves in each step
# The period is the shortest at which a step's frozen elements are at most this share of the trained ones.
_MOST_EXTRA_SHARE = 1 / 8


class Rotation:
    """Gives frozen weights turns to be read.

    A weight that is seen to change is read in every step, until it has been still for the longest period. Most changes
    show at once in the framework's version counter. The others show in the checksum, when the weight's turn comes.
    """

    def __init__(self, step: Step, weights: TensorGroup, frozen: Flags) -> None:
        self._reader, self._frozen, self._frozen_bytes = step.reader, frozen, frozen.tobytes()
        fqns = [step.params.fqns[place] for place in weights.places.tolist()]
        # Ranks that hold different parts of the model agree on the turns, since those go by the model's order.
        self._turns = np.array(
            [index if fqn.position is None else fqn.position for index, fqn in enumerate(fqns)], np.int64
        )
        self._indices = np.zeros(len(step.params.fqns), np.int64)  # by place, in the arrays here
        self._indices[weights.places] = np.arange(len(fqns))
        self._checksums, self._is_known = np.zeros(len(fqns), np.int64), np.zeros(len(fqns), bool)
        self._watched_until = np.zeros(len(fqns), np.int64)  # the count of steps up to which each is always read
        self._change_counters = self._change_counters_of(weights)
        self._steps, self._reads_all_until, self._period = 0, _FIRST_STEPS, 0
        self.edits = 0  # how often a counter has moved, which a new type or device makes it do too

    def _change_counters_of(self, weights: TensorGroup) -> list[Any]:
        """Return the framework's change counters of the frozen weights."""
        return self._reader.changes([*compress(weights.tensors, self._frozen_bytes)])

    def changed(self, weights: TensorGroup) -> Flags | None:
        """Return a mask of the frozen weights whose change counters have moved since the last call, or None if none
        has.
        """
        earlier, self._change_counters = self._change_counters, self._change_counters_of(weights)
        if earlier == self._change_counters:
            return None
        changed = np.zeros(len(self._frozen), bool)
        changed[self._frozen] = list(map(ne, earlier, self._change_counters))
        self.edits += bool((self._watched_until[changed] <= self._steps).any())
        self._watched_until[changed] = self._steps + LONGEST_PERIOD
        return changed

    def begin(self, step: Step, weights: TensorGroup) -> list[Flags]:
        """Begin a step, and return masks of the weights to read: the regular ones, then any frozen ones whose turn it
        is.

        The first mask is the same in most steps, and so is its recipe.
        """
        self.changed(weights)
        self._steps += 1
        if self._steps <= self._reads_all_until or self._period <= 1:
            return [np.ones(len(self._frozen), bool)]
        resting = self._frozen & (self._watched_until < self._steps)
        turn = resting & ((self._turns - step.step // step.selection.spacing) % self._period == 0)
        return [~resting, turn] if turn.any() else [~resting]

    def note_sizes(self, reading: Reading) -> None:
        """Choose the rotation's period, once, from the sizes in a reading of all weights."""
        if not self._period:
            numel, is_frozen = reading.recipe.list.numel, self._frozen[self._indices[reading.recipe.places]]
            self._period = 1
            while (
                self._period < LONGEST_PERIOD
                and numel[is_frozen].sum() > _MOST_EXTRA_SHARE * self._period * numel[~is_frozen].sum()
            ):
                self._period *= 2

    def resting_checksum(self, readings: Sequence[Reading]) -> int:
        """Return the sum of the last known checksums of the frozen weights that these readings leave out.

        Also store the readings' checksums, and watch any frozen weight whose checksum has changed.
        """
        is_left_out = self._frozen.copy()
        for reading in readings:
            indices, checksums = self._indices[reading.recipe.places], now(reading.stats)[schema.CHECKSUM]
            differs = self._frozen[indices] & self._is_known[indices] & (checksums != self._checksums[indices])
            if (moved := indices[differs]).size:
                if (self._watched_until[moved] < self._steps).any():  # no counter showed it, so others may have too
                    self._reads_all_until = max(self._reads_all_until, self._steps + 1)
                self._watched_until[moved] = self._steps + LONGEST_PERIOD
            self._checksums[indices], self._is_known[indices], is_left_out[indices] = checksums, True, False
        return int(self._checksums[is_left_out].sum())
