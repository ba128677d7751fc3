"""The monitor `optimizer`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats, Int64s
from trainprobe.core.lazy import Lazy, now, then
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.monitors.step import Step
from trainprobe.core.parameters import Encoded, TensorGroup
from trainprobe.core.plan.reading import Reading
from trainprobe.core.source import Sampling, Signal

MOST_DECODED = 1 << 24  # elements of encoded state that are decoded at once, plus at most one more parameter's
_MOMENTS = schema.EXP_AVG, schema.EXP_AVG_SQ


class OptimizerMonitor(Monitor):
    """Records the optimizer's state after each step: `exp_avg`, `exp_avg_sq`, and any other tensor under its own key.

    Together with the `grad` monitor, it also gives the signals that relate gradients to the state.
    """

    kind, order = "optimizer", 20
    reads_gradients = False

    def before_step(self, step: Step) -> None:
        """Sample the momentum before the update, if the gradients can be seen only after it."""
        step.scratch |= {"gradients": {}, "momenta": []}
        if step.moment.gradients_come_late and "grad" in step.moment.record.columns["monitors"]:
            for (group,) in _in_decodable_chunks([step.chosen(step.source.optimizer.momentum(step.params))]):
                step.scratch["momenta"].append(step.read(group.scope, group, False, Sampling.KEPT))
                group.reading = None

    def on_gradients(self, step: Step) -> None:
        """Compute how the gradients' signs agree with the momentum, and keep the gradients for `after_step`."""
        record, read, optimizer = step.moment.record, step.moment.read, step.source.optimizer
        if read is None or "grad" not in record.columns["monitors"]:
            return
        group, exact = step.gradient_group(), step.keys.exact
        gradients = step.read(schema.GRAD, group, exact, Sampling.FOR_NOW if exact else Sampling.KEPT)
        record.signal_rows += ((read, gradients.recipe),)
        # With `exact` a copy would be as large as the gradients, so the tensors themselves are kept.
        kept_gradients = step.scratch["gradients"]
        kept_gradients[read] = gradients, group if exact else None
        for replaced in kept_gradients.keys() - record.gradient_reads if record.has_replaced_reads else ():
            del kept_gradients[replaced]
        correction = None
        if negated := optimizer.maximising_groups():
            correction = partial(_flip_for_maximize, np.isin(step.params.groups, negated))
        # Gradients read after the update have no momentum to compare with, so the earlier figure stays.
        rests_on = read if read.late else None
        for momentum in step.scratch["momenta"]:
            step.compare(Signal.AGREEMENT, (gradients, momentum), rests_on, None, correction)
        if not step.scratch["momenta"] and not read.late:
            momenta = optimizer.momentum(step.params)
            if momenta.places is not group.places:
                momenta = momenta.where(step.keys.flags(group.places)[momenta.places])
            for (chunk,) in _in_decodable_chunks([momenta]):
                momentum = step.read(chunk.scope, chunk, False, Sampling.FOR_NOW)
                step.compare(Signal.AGREEMENT, (gradients, momentum), None, None, correction)
                chunk.reading = None

    def after_step(self, step: Step) -> None:
        """Measure the optimizer's state, and compute Adam's signals from its moments and the kept gradients."""
        kept_gradients, adam = step.scratch["gradients"], None
        is_compared = kept_gradients and not step.moment.record.columns["skipped"]
        for chunk in _in_decodable_chunks(step.state_groups()):
            moments = {}
            for group in chunk:
                sample = Sampling.FOR_NOW if is_compared and group.scope in _MOMENTS else Sampling.NONE
                moments[group.scope], group.reading = step.measure(group.scope, group, sample), None
            if is_compared and schema.EXP_AVG in moments and schema.EXP_AVG_SQ in moments:
                adam = adam or step.source.optimizer.adam_constants(step.params)
                for read in kept_gradients:
                    gradients = (
                        kept_gradients[read][0]
                        if kept_gradients[read][1] is None
                        else _read_unchanged_gradients(step, *kept_gradients[read])
                    )
                    step.compare(
                        Signal.ADAM, (gradients, moments[schema.EXP_AVG], moments[schema.EXP_AVG_SQ]), read, adam
                    )


def _flip_for_maximize(negated: Flags, places: Int64s, shares: Lazy[Floats]) -> Lazy[Floats]:
    """Return the shares of agreeing signs, as 1 minus the share for parameters whose group maximises."""
    return then(shares, lambda known: np.where(negated[places], 1 - known, known))


def _read_unchanged_gradients(step: Step, earlier: Reading, group: TensorGroup) -> Reading:
    """Sample the gradients that the update has left as it found them, or has only unscaled. Checksums show which."""
    checksums = np.zeros(len(step.params.fqns), np.int64)
    checksums[earlier.recipe.places] = now(earlier.stats)[schema.CHECKSUM]
    for divisor in dict.fromkeys([group.divisor, 1.0]):
        again = TensorGroup(group.scope, group.places, group.tensors, divisor)
        reading = step.read(schema.GRAD, again)
        same = reading.recipe.places[now(reading.stats)[schema.CHECKSUM] == checksums[reading.recipe.places]]
        if len(same) == len(reading.recipe.places):
            break
    return step.read(schema.GRAD, again.where(np.isin(again.places, same)), False, Sampling.FOR_NOW)


def _in_decodable_chunks(state: Sequence[TensorGroup]) -> Any:
    """Return the optimizer's state as lists of groups, split so that only a little is decoded at a time."""
    for group in state:
        if Encoded in map(type, group.tensors):
            break
    else:
        return (state,)
    sizes = np.zeros(1 + max(group.places.max(initial=0) for group in state), np.int64)
    for group in state:
        sizes[group.places] += np.array(
            [tensor.numel if isinstance(tensor, Encoded) else 0 for tensor in group.tensors], int
        )
    chunk_numbers = (sizes.cumsum() - sizes) // MOST_DECODED
    return (
        [group.where(chunk_numbers[group.places] == number) for group in state] for number in np.unique(chunk_numbers)
    )
