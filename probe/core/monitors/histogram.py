"""The monitor `histogram`. On a device, it waits for each tensor's copy to the host."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.lazy import now
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.monitors.step import Step
from trainprobe.core.parameters import TensorGroup
from trainprobe.core.schema.details import HistogramRow


class HistogramMonitor(Monitor):
    """Fills the table `histograms`, for weights, gradients and Adam's update."""

    kind, order, table = "histogram", 40, "histograms"

    def on_gradients(self, step: Step) -> None:
        self._add_histograms(step, schema.GRAD, step.gradient_group())

    def after_step(self, step: Step) -> None:
        if not step.skipped:
            self._add_adam_histograms(step)
        self._add_histograms(step, schema.PARAM_POST, step.weights())

    def _add_histograms(self, step: Step, scope: str, group: TensorGroup) -> None:
        group = step.readable(scope, group)
        for span, (table,) in step.reader.on_host(step.reader.plain(group.tensors, group.divisor)):
            self._add_rows(step, scope, group.places[span], step.reader.kernels.histograms(table, float(group.divisor)))

    def _add_adam_histograms(self, step: Step) -> None:
        """Add histograms of Adam's update and of its ratio without epsilon, computed from the two moments."""
        state = {group.scope: group for group in step.state_groups()}
        if schema.EXP_AVG not in state or schema.EXP_AVG_SQ not in state:
            return
        adam = step.source.optimizer.adam_constants(step.params)
        *betas, eps, counters = now(adam.by_place)
        constants = np.array([*(1 - np.array(betas) ** now(adam.counts)[counters.astype(int)]), eps])
        m, v = (step.readable(scope, state[scope]) for scope in (schema.EXP_AVG, schema.EXP_AVG_SQ))
        v_by_place = dict(zip(v.places.tolist(), v.tensors, strict=True))
        m = m.where(np.isin(m.places, v.places) & np.isin(m.places, np.flatnonzero(np.isfinite(constants).all(axis=0))))
        lists = (
            step.reader.plain(tensors, 1.0)
            for tensors in (m.tensors, [v_by_place[place] for place in m.places.tolist()])
        )
        for span, (m_table, v_table) in step.reader.on_host(*lists):
            for scope, epsilon in (("adam_update", 1), ("adam_ratio", 0)):
                places = m.places[span]
                span_constants = constants[:, places] * [[1], [1], [epsilon]]
                counts = list(step.reader.kernels.adam_histograms(m_table, v_table, span_constants))
                filled = [index for index, row in enumerate(counts) if row[0]]  # all are empty where v is factored
                self._add_rows(step, scope, places[filled], [counts[index] for index in filled])

    def _add_rows(self, step: Step, scope: str, places: Int64s, counts: Iterable[tuple[Any, ...]]) -> None:
        """Add a row to `histograms` for each parameter in `places`, from its bin counts."""
        fqns = map(step.params.fqns.__getitem__, places.tolist())
        rows = [HistogramRow(fqn.vpp_stage, fqn.name, scope, *row) for fqn, row in zip(fqns, counts, strict=True)]
        step.add_rows(self.table, rows)
