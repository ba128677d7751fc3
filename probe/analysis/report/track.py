"""One optimizer's steps on one rank of one attempt. Nothing in a report mixes two of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trainprobe.analysis import feed, overview
from trainprobe.analysis.overview import Buckets, Layer, Request, Tensor
from trainprobe.analysis.report.packing import packed, packed_steps, text
from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema
from trainprobe.core.schema.tables import SCHEMAS

EXACT_STEPS = 20_000  # of a curve
_THINNED_POINTS, _MOST_LOGGED, _MOST_FIELDS = 6_000, 100, 4
_MOST_BUCKETS, _FEWEST_BUCKETS, _WIDEST, _NARROWEST = 2_000, 4, 10, 2
_CELL_BYTES = 7
_CURVES = ("loss", "lr", "grad_norm", "grad_norm_before_clip", "loss_scale", "duration_s", "data_wait_s", "device_s")
_LAYERS = {
    schema.GRAD: Layer("stats", "rms", schema.GRAD),
    "update_ratio": Layer("signals", "update_ratio"),
    **{scope: Layer("stats", "rms", scope) for scope in (schema.EXP_AVG, schema.EXP_AVG_SQ, "momentum_buffer")},
    **{scope: Layer("stats", "rms", scope) for scope in (schema.PARAM_POST, schema.OUTPUT, schema.GRAD_OUTPUT)},
    "local_grad": Layer("stats", "rms", schema.LOCAL_GRAD),
    "dead": Layer("units", "dead_share", schema.OUTPUT),
    "max_logit": Layer("attention", "max_logit"),
    "buffer": Layer("buffers", "rms"),
}
_NAMED_BY = {"activation": ("stats", schema.OUTPUT), "attention": ("attention", None), "param": ("buffers", None)}


class TrackId(NamedTuple):
    run: int
    attempt: int
    optimizer: str
    rank: int


@dataclass
class Track:
    run: RunTables
    id: TrackId
    steps: pd.DataFrame  # its rows of that table, in order
    marked: Sequence[int] = ()  # the steps of its findings

    @property
    def where(self) -> dict[str, Any]:
        return {"attempt": self.id.attempt, "rank": self.id.rank}

    @cached_property
    def tensors(self) -> dict[Tensor, str]:
        """Its parameters, modules and buffers, each with a few words."""
        table = self.run._quiet().tensors(**self.where)
        table = table[table["optimizer"] == self.id.optimizer]
        latest = {(one["optimizer"], one["vpp_stage"], one["name"]): one for one in table.to_dict("records")}
        found = {tensor: _words(latest[tensor]) for tensor in overview.tensors_in(table)}
        monitors = {kind for some in self.steps["monitors"].dropna().map(tuple).unique() for kind in some}
        for table_name, scope in (source for kind, source in _NAMED_BY.items() if kind in monitors):
            chunks = self.run._coded(table_name, ["vpp_stage", "name"], scope=scope, **self.where)
            for tensor in (one for one in overview.tensors_among(chunks) if one[0] == self.id.optimizer):
                found.setdefault(tensor, "buffer" if table_name == "buffers" else "module")
        return found

    def around_findings(self, radius: int) -> Any:
        steps = self.steps["step"].to_numpy()
        places = np.searchsorted(steps, np.asarray(self.marked, np.int64))[:, None] + np.arange(-radius, radius + 1)
        return pd.unique(steps[places.ravel().clip(0, len(steps) - 1)]) if len(steps) else steps

    def rows_in(self, span: range | None) -> pd.DataFrame:
        return self.steps if span is None else self.steps[self.steps["step"].between(span.start, span.stop - 1)]

    def curves(self, span: range | None = None) -> dict[str, Any]:
        rows = self.rows_in(span)
        logged = [key for key in rows if key not in (*SCHEMAS["steps"].names, "rank") and rows[key].notna().any()]
        curves = [
            self._curve(str(key), "logged" if key in logged else "", known["step"], known[key])
            for key in (*_CURVES, *logged[:_MOST_LOGGED])
            if len(known := rows.dropna(subset=[key]))
        ]
        fields = self._fields
        moments = feed.curves(self.run._quiet(), fields[:_MOST_FIELDS], span, **self.where) if fields else None
        for field, some in (
            () if moments is None else moments[moments["optimizer"] == self.id.optimizer].groupby("field")
        ):
            for column, words in (("mean", "Mean"), ("deviation", "Standard deviation")):
                curves.append(self._curve(f"{words} of {field}", "feed", some["step"], some[column]))
        return {"curves": curves, "omitted": list(map(text, [*logged[_MOST_LOGGED:], *fields[_MOST_FIELDS:]]))}

    @cached_property
    def _fields(self) -> list[str]:
        """The batches' fields of floats."""
        rows = self.run.batches([int(step) for step in self.steps["step"][:3]], **self.where)
        return list(rows.loc[rows["dtype"].str.contains("float") & rows["mean"].notna(), "field"].unique())

    def _curve(self, key: str, group: str, steps: Any, values: Any) -> dict[str, Any]:
        x, y = steps.to_numpy(), values.to_numpy(float)
        if len(x) > EXACT_STEPS:
            x, y = overview.thinned(x, y, _THINNED_POINTS, self.around_findings(10 * _WIDEST))
        return {"key": text(key), "group": group, "x": packed_steps(x), "y": packed(y), "of": len(steps)}

    def grid(self, size: int, span: range | None = None, only: Tensor | None = None) -> dict[str, Any]:
        """In about `size` bytes. Each layer has only the tensors that have a value in it."""
        tensors, steps = list(self.tensors) if only is None else [only], self.rows_in(span)["step"].to_numpy()
        steps = np.union1d(steps, [one for one in self.marked if span is None or one in span])  # one may not have ended
        cells = sum(2 if self.tensors[one] in ("module", "buffer") else 5 for one in tensors)
        columns = min(size // (_CELL_BYTES * max(cells, 1)), _MOST_BUCKETS if only is None else EXACT_STEPS)
        buckets, names = self._buckets(steps, max(columns, _FEWEST_BUCKETS)), None if only is None else [only[2]]
        rows = {tensor: row for row, tensor in enumerate(tensors)}
        grid = overview.grid_of(Request(self.run, rows, buckets, [*_LAYERS.values()], span, names=names, **self.where))
        layers = {}
        for key, values, at in zip(_LAYERS, grid.values, grid.steps, strict=True):
            if len(kept := np.flatnonzero(~np.isnan(values).all(axis=1))):
                offsets = np.where(np.isnan(values), 0, at - buckets.firsts)[kept]
                layers[key] = {"rows": packed(kept), "values": packed(values[kept], True), "offsets": packed(offsets)}
        return {"firsts": packed(buckets.firsts), "lasts": packed(buckets.lasts), "layers": layers}

    def _buckets(self, steps: Any, columns: int) -> Buckets:
        if len(steps) <= columns:
            return Buckets.of(steps, columns)
        room = max(2 * columns // 3, 2 * _NARROWEST + 1)
        near = (np.append(self.marked, self.around_findings(radius)) for radius in range(_WIDEST, -1, -1))
        alone = next((some for some in map(pd.unique, near) if len(some) <= room), np.array(self.marked[:room]))
        return Buckets.of(steps, max(columns - len(alone) - len(self.marked[:room]), _FEWEST_BUCKETS), alone)


def _words(row: Any) -> str:
    shape = " × ".join(map(str, (row["full_shape"] or row["shape"] or ())[:6]))  # noqa: RUF001
    return " ".join(one for one in (shape, row["dtype"], row["shard"]) if isinstance(one, str) and one)
