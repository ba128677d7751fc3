"""A step's rows of `histograms` and `spectra`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from trainprobe.core import schema
from trainprobe.core.batch import Details
from trainprobe.core.details import Histogram, Spectrum
from trainprobe.core.lazy import now
from trainprobe.core.protocols import Found, Source, Table

if TYPE_CHECKING:
    from trainprobe.core.monitors import GradMonitor, OptimizerMonitor, ParamMonitor
    from trainprobe.core.step import Flags, Plan


class DeepStep:
    def __init__(self, source: Source, plan: "Plan", omit: Callable[[str, str], None]) -> None:
        self._source, self._meter, self._plan, self._omit = source, source.meter, plan, omit
        self._counts = "histogram" in plan.settings.monitors
        self._gradients: dict[str, Histogram] = {}

    def gradients(self, within: "Flags | None", late: bool) -> None:
        if self._counts:
            found = cast("GradMonitor", self._source.monitors["grad"]).gradients(self._source, self._plan.roster)
            rows = self._histograms(found if within is None else found.where(within[found.places]))
            if not (late and self._gradients and all(row.zeros == row.numel for row in rows)):  # else, cleared
                self._gradients.update({f"{row.vpp_stage} {row.name}": row for row in rows})

    def end(self, skipped: bool) -> Details:
        source, roster = self._source, self._plan.roster
        weights = cast("ParamMonitor", source.monitors["param"]).parameters(source, roster)
        found = Found(schema.PARAM_POST, np.arange(len(weights)), weights)
        details: dict[str, list[Any]] = {}
        if self._counts:
            adam = [] if skipped else self._adam_histograms()
            details["histograms"] = [*self._gradients.values(), *adam, *self._histograms(found)]
        if "spectral" in self._plan.settings.monitors:
            details["spectra"] = self._spectra(found)
        return {table: rows for table, rows in details.items() if rows}

    def _read(self, found: Found, monitor: str) -> tuple[Table, Found]:
        self._plan.catch_up()
        found = found.where(self._plan.watched_by(monitor)[found.places])
        table, unreadable = self._source.table(found.tensors, found.divisor)
        for position, reason in unreadable.items():
            self._omit(self._plan.roster.slots[found.places[position]].name, f"{found.scope} cannot be read: {reason}")
        return table, found.where(~np.isin(np.arange(len(found.places)), list(unreadable)))

    def _keys(self, found: Found) -> list[tuple[int, str]]:
        return [(slot.vpp_stage, slot.name) for slot in map(self._plan.roster.slots.__getitem__, found.places.tolist())]

    def _named(self, found: Found, scope: str, counts: list[tuple[Any, ...]]) -> list[Histogram]:
        return [Histogram(*key, scope, *row) for key, row in zip(self._keys(found), counts, strict=True)]

    def _histograms(self, found: Found) -> list[Histogram]:
        table, found = self._read(found, "histogram")
        return self._named(found, found.scope, self._meter.histograms(table))

    def _adam_histograms(self) -> list[Histogram]:
        monitor, roster = cast("OptimizerMonitor", self._source.monitors["optimizer"]), self._plan.roster
        state = {found.scope: found for found in monitor.state(self._source, roster)}
        if schema.EXP_AVG not in state or schema.EXP_AVG_SQ not in state:
            return []
        constants = now(monitor.adam_constants(self._source, roster))
        (firsts, m), (seconds, v) = (self._read(state[key], "histogram") for key in (schema.EXP_AVG, schema.EXP_AVG_SQ))
        places, ours, theirs = np.intersect1d(m.places, v.places, return_indices=True)
        usable = np.isin(places, np.flatnonzero(np.isfinite(constants).all(axis=0)))
        tables = self._meter.select(firsts, ours[usable]), self._meter.select(seconds, theirs[usable])
        both, constants = Found("", places[usable], ()), constants[:, places[usable]]
        updates = self._named(both, "adam_update", self._meter.adam_histograms(*tables, constants))
        ratios = self._named(both, "adam_ratio", self._meter.adam_histograms(*tables, constants * [[1], [1], [0]]))
        return [row for row in updates + ratios if row.numel]  # none, where v is factored

    def _spectra(self, weights: Found) -> list[Spectrum]:
        layouts = [self._source.layout(tensor) for tensor in self._plan.roster.parameters]
        matrices = np.array([len(layout.full_shape or layout.shape) > 1 for layout in layouts], bool)
        for place in np.flatnonzero(matrices & self._plan.watched_by("spectral")[: len(layouts)]).tolist():
            if layouts[place].shard is not None:
                matrices[place] = False
                self._omit(self._plan.roster.slots[place].name, "it has no spectrum: this rank holds only a shard")
        table, found = self._read(weights.where(matrices), "spectral")
        values = self._meter.spectra(table, [math.prod(layouts[place].shape[1:]) for place in found.places.tolist()])
        return [Spectrum(*key, *row) for key, row in zip(self._keys(found), values, strict=True)]
