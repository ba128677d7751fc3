"""Many steps stacked into one array, so that a rule can rule out a finding in all of them at once (see `Rule.skim`)."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats, Int32s
from trainprobe.core.schema.batch import StepBatch
from trainprobe.rules.view import Scope, StepView

MOST_STEPS, MOST_ROWS, LEAST_STEPS = 256, 100_000, 4


def _step_signature(batch: StepBatch) -> tuple[object, ...]:
    """Return what steps must share to be stacked: their monitors, optimizer class, custom scopes and group counts."""
    row = batch.row
    groups = len(row.group_lrs), len(row.group_beta2s or ()), len(row.group_epsilons or ())
    return row.monitors, row.optimizer_class, row.custom_scopes, groups


def _are_keys_equal(a: Int32s, b: Int32s) -> bool:
    return a is b or np.array_equal(a, b)


def ordinary_steps(previous: StepBatch, batches: Iterable[StepBatch]) -> list[StepBatch]:
    """Return the leading batches that can be stacked in one `StepBlock`.

    They are consecutive updates right after `previous`, with the same rows as it has, up to a block's size limit.
    """
    signature, max_steps = _step_signature(previous), min(MOST_STEPS, MOST_ROWS // max(previous.stats.shape[1], 1))

    def is_ordinary(pair: tuple[int, StepBatch]) -> bool:
        """Return whether a batch, paired with its distance from `previous`, is a plain update that fits the block."""
        distance, batch = pair
        row = batch.row
        return (
            distance <= max_steps
            and row.step == previous.row.step + distance
            and not (batch.unfinished or batch.tensors or row.skipped or row.reconfigured)
            and _step_signature(batch) == signature
            and _are_keys_equal(batch.stat_keys, previous.stat_keys)
            and _are_keys_equal(batch.signal_keys, previous.signal_keys)
        )

    return [batch for _, batch in takewhile(is_ordinary, enumerate(batches, 1))]


class StepBlock:
    """A run of `ordinary_steps`, with the same arrays as a `StepView` but a first axis for the steps."""

    def __init__(self, previous: StepView, batches: Sequence[StepBatch]) -> None:
        self.previous, self.tensors, self.batches = previous, previous.tensors, batches
        self.rows = [batch.row for batch in batches]
        self.stats = np.stack([previous.batch.stats, *(batch.stats for batch in batches)], axis=1)
        self._scopes: dict[str, tuple[Scope, Scope]] = {}
        self._by_group: dict[str, Floats] = {}
        self.pre, self.grad, self.post = map(self.scope, (schema.PARAM_PRE, schema.GRAD, schema.PARAM_POST))

    def scope(self, name: str) -> Scope:
        """Return the statistics of one scope, such as `grad`, as arrays of steps by tensors."""
        if name not in self._scopes:
            values = self.tensors.scatter(self.stats, self.previous.rows_of(name), Scope.ABSENT[:, None])
            self._scopes[name] = Scope(values[:, 1:]), Scope(values[:, :-1])
        return self._scopes[name][0]

    def earlier(self, name: str) -> Scope:
        """Return the statistics of one scope shifted by a step: each entry is that of the step before."""
        self.scope(name)
        return self._scopes[name][1]

    @cached_property
    def signal_values(self) -> Floats:
        """Return the signals as an array of `schema.SIGNAL_VALUES` by steps by tensors, with NaN for missing ones."""
        values = np.stack([batch.signals for batch in self.batches], axis=1)
        return self.tensors.scatter(values, self.tensors.locate(self.batches[0].signal_keys).get(0), np.nan)

    @cached_property
    def learning(self) -> Flags:
        """Return, for each step, a mask of the parameters that the optimizer holds and that have a nonzero gradient."""
        return self.tensors.held & self.grad.nonzero

    def by_group(self, column: str) -> Floats:
        """Return a per-group column of `steps`, such as `group_lrs`, as an array of steps by tensors."""
        if column not in self._by_group:
            table = np.array([(*(getattr(row, column) or ()), None) for row in self.rows], np.float64)
            self._by_group[column] = table.take(np.minimum(self.tensors.group, table.shape[1] - 1), axis=1)
        return self._by_group[column]
