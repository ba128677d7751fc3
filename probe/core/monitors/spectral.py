"""The monitor `spectral`. On a device, it waits for each matrix's copy to the host."""

import math

import numpy as np

from trainprobe.core import schema
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.monitors.step import Step
from trainprobe.core.schema.details import SpectrumRow


class SpectralMonitor(Monitor):
    """Fills the table `spectra`: each matrix's top singular value and stable rank, after the update."""

    kind, order, table = "spectral", 50, "spectra"
    reads_gradients = False

    def after_step(self, step: Step) -> None:
        weights, widths = step.weights(), {}
        for place in weights.places.tolist():
            layout = step.layout(place)
            if len(layout.get("full_shape") or layout["shape"]) < 2:
                continue
            if layout.get("shard") is None:
                widths[place] = math.prod(layout["shape"][1:])
            else:
                step.omit(place, "it has no spectrum: this rank holds only a shard")
        matrices = step.readable(schema.PARAM_POST, weights.where(np.isin(weights.places, list(widths))))
        for span, (table,) in step.reader.on_host(step.reader.plain(matrices.tensors, 1.0)):
            places = matrices.places[span].tolist()
            values = step.reader.kernels.spectra(table, [widths[place] for place in places])
            fqns = map(step.params.fqns.__getitem__, places)
            step.add_rows(
                self.table, [SpectrumRow(fqn.vpp_stage, fqn.name, *row) for fqn, row in zip(fqns, values, strict=True)]
            )
