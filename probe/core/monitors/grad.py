"""The monitor `grad`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core import schema
from trainprobe.core.lazy import now
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.monitors.step import Step
from trainprobe.core.parameters import ParameterList
from trainprobe.core.plan.reading import Reading
from trainprobe.core.plan.record import UNSTORED_GRAD
from trainprobe.core.scalars import global_norm
from trainprobe.core.source import Sampling


class GradMonitor(Monitor):
    """Records the gradients as the optimizer uses them, in the scope `grad`, and their global norm."""

    kind, order, own_scopes = "grad", 10, (schema.GRAD,)

    def on_gradients(self, step: Step) -> None:
        is_compared = "optimizer" in step.moment.record.columns["monitors"] and not step.keys.exact
        step.measure(schema.GRAD, step.gradients, Sampling.KEPT if is_compared else Sampling.NONE)
        # The global norm also covers the gradients that the filters leave out.
        if step.filters_names and (group := step.moment.gradients) is not None:
            held = step.keys.held
            step.measure(UNSTORED_GRAD, group.where((held & ~step.selected[: len(held)])[group.places]))


class Unclipped(NamedTuple):
    """The gradients before clipping, which spreads one NaN over all of them."""

    reading: Reading
    parameters: Sequence[Any]  # indexed by the reading's places
    params: ParameterList  # the model's

    def norm(self, scale: float | None = 1.0) -> float | None:
        """Return the global norm before clipping, without the loss scale. This may wait for the device."""
        norm = global_norm([now(self.reading.stats)])
        return norm / scale if scale and norm is not None else None

    def columns(self, scale: float | None = 1.0) -> dict[str, Any]:
        """Return the columns of `steps` on the gradients before clipping: their norm, and the tensors with NaN or Inf.

        The last such tensor in the model's order is the first that the backward pass reached.
        """
        stats, names = now(self.reading.stats), []
        nonfinite_places = self.reading.recipe.places[np.flatnonzero(stats[schema.NANS] + stats[schema.INFS])]
        if nonfinite_ids := {id(self.parameters[place]) for place in nonfinite_places.tolist()}:
            named = zip(self.params.parameters, self.params.fqns, strict=False)
            names = [fqn.name for parameter, fqn in named if id(parameter) in nonfinite_ids]
        return {
            "grad_norm_before_clip": self.norm(scale),
            "nonfinite_before_clip": len(nonfinite_ids),
            "first_nonfinite_before_clip": names[-1] if names else None,
        }
