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

MOST_DECODED = 1 << 24  # elements of state at once, and then one more parameter's
_MOMENTS = schema.EXP_AVG, schema.EXP_AVG_SQ


class OptimizerMonitor(Monitor):
    """Optimizer state after each step: `exp_avg`, `exp_avg_sq`, and any other tensor under its own key.

    Beside the `grad` monitor, it also gives the signals that relate gradients to the state.
    """

    kind, order = "optimizer", 20
    reads_gradients = False

    def before_step(self, step: Step) -> None:
        step.scratch |= {"gradients": {}, "momenta": []}
        if step.moment.gradients_come_late and "grad" in step.moment.record.columns["monitors"]:
            for (group,) in _in_shares([step.chosen(step.source.optimizer.momentum(step.params))]):
                step.scratch["momenta"].append(step.read(group.scope, group, False, Sampling.KEPT))
                group.reading = None

    def on_gradients(self, step: Step) -> None:
        record, read, optimizer = step.moment.record, step.moment.read, step.source.optimizer
        if read is None or "grad" not in record.columns["monitors"]:
            return
        group, exact = step.gradient_group(), step.keys.exact
        gradients = step.read(schema.GRAD, group, exact, Sampling.FOR_NOW if exact else Sampling.KEPT)
        record.signal_rows += ((read, gradients.recipe),)
        # With `exact` a copy would be as large as the gradients, so the tensors themselves are kept.
        kept = step.scratch["gradients"]
        kept[read] = gradients, group if exact else None
        for replaced in kept.keys() - record.gradient_reads if record.has_replaced_reads else ():
            del kept[replaced]
        mend = None
        if negated := optimizer.maximising_groups():
            mend = partial(_flipped, np.isin(step.params.groups, negated))
        # A look after the update has no momentum to compare with, and so leaves the earlier figure.
        rests_on = read if read.late else None
        for momentum in step.scratch["momenta"]:
            step.compare(Signal.AGREEMENT, (gradients, momentum), rests_on, None, mend)
        if not step.scratch["momenta"] and not read.late:
            momenta = optimizer.momentum(step.params)
            if momenta.places is not group.places:
                momenta = momenta.where(step.keys.flags(group.places)[momenta.places])
            for (share,) in _in_shares([momenta]):
                momentum = step.read(share.scope, share, False, Sampling.FOR_NOW)
                step.compare(Signal.AGREEMENT, (gradients, momentum), None, None, mend)
                share.reading = None

    def after_step(self, step: Step) -> None:
        kept, adam = step.scratch["gradients"], None
        is_compared = kept and not step.moment.record.columns["skipped"]
        for share in _in_shares(step.state_groups()):
            moments = {}
            for group in share:
                sample = Sampling.FOR_NOW if is_compared and group.scope in _MOMENTS else Sampling.NONE
                moments[group.scope], group.reading = step.measure(group.scope, group, sample), None
            if is_compared and schema.EXP_AVG in moments and schema.EXP_AVG_SQ in moments:
                adam = adam or step.source.optimizer.adam_constants(step.params)
                for read in kept:
                    gradients = kept[read][0] if kept[read][1] is None else _unchanged(step, *kept[read])
                    step.compare(
                        Signal.ADAM, (gradients, moments[schema.EXP_AVG], moments[schema.EXP_AVG_SQ]), read, adam
                    )


def _flipped(negated: Flags, places: Int64s, shares: Lazy[Floats]) -> Lazy[Floats]:
    return then(shares, lambda known: np.where(negated[places], 1 - known, known))


def _unchanged(step: Step, earlier: Reading, group: TensorGroup) -> Reading:
    """Read the gradients that the update has left as it found them, or has only unscaled."""
    checksums = np.zeros(len(step.params.fqns), np.int64)
    checksums[earlier.recipe.places] = now(earlier.stats)[schema.CHECKSUM]
    for divisor in dict.fromkeys([group.divisor, 1.0]):
        again = TensorGroup(group.scope, group.places, group.tensors, divisor)
        reading = step.read(schema.GRAD, again)
        same = reading.recipe.places[now(reading.stats)[schema.CHECKSUM] == checksums[reading.recipe.places]]
        if len(same) == len(reading.recipe.places):
            break
    return step.read(schema.GRAD, again.where(np.isin(again.places, same)), False, Sampling.FOR_NOW)


def _in_shares(state: Sequence[TensorGroup]) -> Any:
    """Return the state in lists of groups, split so that only a little is decoded at a time."""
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
    shares = (sizes.cumsum() - sizes) // MOST_DECODED
    return ([group.where(shares[group.places] == share) for group in state] for share in np.unique(shares))
