"""A track is one optimizer's steps on one rank of one attempt. No line or cell of a report mixes two tracks."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trainprobe.analysis import feed, overview
from trainprobe.analysis.overview import Tensor
from trainprobe.analysis.report.packing import packed, packed_steps, text
from trainprobe.analysis.report.tensor_grid import MOST_STEPS, TensorGrid, nearest_steps
from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema
from trainprobe.core.schema.tables import SCHEMAS

_MOST_THINNED_POINTS, _FEWEST_POINTS, _MOST_LOGGED, _MOST_FIELDS = 6_000, 30, 100, 4
_EXACT_POINT_BYTES, _THINNED_POINT_BYTES = 11, 22
_CURVES = ("loss", "lr", "grad_norm", "grad_norm_before_clip", "loss_scale", "duration_s", "data_wait_s", "device_s")
_NAME_SOURCE_BY_MONITOR = {
    "activation": ("stats", schema.OUTPUT),
    "attention": ("attention", None),
    "param": ("buffers", None),
}
MODULE, BUFFER = "module", "buffer"


class TrackId(NamedTuple):
    """The identity of a track. `run` is the run's index in the report."""

    run: int
    attempt: int
    optimizer: str
    rank: int


class Description(NamedTuple):
    """A tensor's entry in the page's list. `words` gives its shape and dtype, and `kind` is matrix, vector, frozen,
    module or buffer.
    """

    label: str
    words: str
    kind: str


class Track:
    """One optimizer's steps on one rank of one attempt, from which a report's curves and heat maps are drawn."""

    def __init__(self, run: RunTables, identity: TrackId, no_steps: pd.DataFrame) -> None:
        self.run, self.id = run, identity
        self.steps = no_steps  # the track's rows of the table `steps`, in order
        self.marked: list[int] = []  # the steps of its findings
        self.where: dict[str, Any] = {"attempt": identity.attempt, "rank": identity.rank}
        self._new_names, self._new_batches = run._incremental(), run._incremental()
        self._tensors: dict[Tensor, Description] = {}
        self._monitors: set[str] = set()
        self._fields: list[str] = []  # the names of the batches' floating-point fields
        self._field_totals: list[pd.DataFrame] = []

    def add_steps(self, rows: pd.DataFrame) -> None:
        """Add rows of the table `steps`, replacing earlier rows of the same steps, which may lack logged values."""
        unchanged = self.steps[~self.steps["step"].isin(rows["step"])]
        self.steps = (pd.concat([unchanged, rows]) if len(unchanged) else rows).sort_values("step", ignore_index=True)
        self._monitors.update(*rows["monitors"].dropna())
        vars(self).pop("tensors", None)

    @cached_property
    def tensors(self) -> dict[Tensor, Description]:
        """The descriptions of the track's parameters, modules and buffers, in the model's order."""
        table, tensors = self._new_names.tensors(**self.where), self._tensors
        table = table[table["optimizer"] == self.id.optimizer]
        latest = {(row["optimizer"], row["vpp_stage"], row["name"]): row for row in table.to_dict("records")}
        tensors |= {tensor: _describe(tensor, latest[tensor]) for tensor in overview.tensors_in(table)}
        for table_name, scope in (
            source for monitor, source in _NAME_SOURCE_BY_MONITOR.items() if monitor in self._monitors
        ):
            chunks = self._new_names._scan_encoded(table_name, ["vpp_stage", "name"], scope=scope, **self.where)
            kind = BUFFER if table_name == "buffers" else MODULE
            for tensor in (tensor for tensor in overview.tensors_among(chunks) if tensor[0] == self.id.optimizer):
                tensors.setdefault(tensor, Description(_label(tensor), kind, kind))
        return tensors

    def label_of(self, stage: int | None, name: str | None) -> str | None:
        """Return the label of a tensor or module. A module with no row of its own stands for its first parameter."""
        if not name:
            return None
        parameters_inside = (
            description
            for (_, own_stage, inner_name), description in self.tensors.items()
            if own_stage == (stage or 0) and inner_name.startswith(f"{name}.")
        )
        description = self.tensors.get((self.id.optimizer, stage or 0, name)) or next(parameters_inside, None)
        return None if description is None else description.label

    def rows_in(self, span: range | None) -> pd.DataFrame:
        """Return the track's rows of `steps` within a span of steps, or all of them if `span` is None."""
        return self.steps if span is None else self.steps[self.steps["step"].between(span.start, span.stop - 1)]

    def curves(self, size: int, span: range | None = None) -> dict[str, Any]:
        """Return the curves of the loss and other step values, logged values and inputs, in about `size` bytes."""
        rows = self.rows_in(span)
        logged = [key for key in rows if key not in (*SCHEMAS["steps"].names, "rank") and rows[key].notna().any()]
        curves = [
            (str(key), "logged" if key in logged else "", rows["step"][is_known], rows[key][is_known])
            for key in (*_CURVES, *logged[:_MOST_LOGGED])
            if (is_known := rows[key].notna()).any()
        ]
        for field, moments in self._input_field_curves(span):
            for column, title in (("mean", "Mean"), ("deviation", "Standard deviation")):
                curves.append((f"{title} of {field}", "feed", moments["step"], moments[column]))
        return {
            "curves": [self._packed_curve(*curve, size // len(curves)) for curve in curves],
            "omitted": list(map(text, [*logged[_MOST_LOGGED:], *self._fields[_MOST_FIELDS:]])),
        }

    def _input_field_curves(self, span: range | None) -> list[tuple[Any, pd.DataFrame]]:
        """Return the first few floating-point input fields by name, with their mean and deviation at each step."""
        if not self._fields and "data" in self._monitors:
            rows = self._new_names.batches(range(int(self.steps["step"][:3].max()) + 1), **self.where)
            self._fields = list(rows.loc[rows["dtype"].str.contains("float") & rows["mean"].notna(), "field"].unique())
        if self._fields:
            self._field_totals += feed.step_totals(self._new_batches, self._fields[:_MOST_FIELDS], **self.where)
        if not self._field_totals:
            return []
        self._field_totals = [totals := pd.concat(self._field_totals)]
        totals = totals[totals["optimizer"] == self.id.optimizer]
        totals = totals if span is None else totals[totals["step"].between(span.start, span.stop - 1)]
        return list(feed.curves(totals).groupby("field"))

    def _packed_curve(self, key: str, group: str, steps: Any, values: Any, size: int) -> dict[str, Any]:
        """Return one curve packed for the page, downsampled if it does not fit in `size` bytes."""
        x, y = steps.to_numpy(), values.to_numpy(float)
        if len(x) > min(MOST_STEPS, size // _EXACT_POINT_BYTES):
            points = int(np.clip(size // _THINNED_POINT_BYTES, _FEWEST_POINTS, _MOST_THINNED_POINTS))
            x, y = overview.thinned(x, y, points, nearest_steps(x, self.marked, points // 3))
        return {"key": text(key), "group": group, "x": packed_steps(x), "y": packed(y), "of": len(steps)}

    def new_grid(self, size: int, span: range | None = None, only: Tensor | None = None) -> TensorGrid:
        """Return an unread grid of about `size` bytes for the track's tensors, or `only` one, over a span of steps."""
        return TensorGrid(self.run, list(self.tensors) if only is None else [only], self.where | {"steps": span}, size)

    def read(self, grid: TensorGrid, span: range | None = None) -> dict[str, Any]:
        """Update a grid with the track's new rows, and return it packed, with its tensors' descriptions.

        The step of a finding is included even if it never ended.
        """
        marked = [step for step in self.marked if span is None or step in span]
        values = grid.read(np.union1d(self.rows_in(span)["step"], np.array(marked, np.int64)), marked)
        return {"grid": values, "tensors": [self.tensors[tensor] for tensor in grid.tensors]}


def _label(tensor: Tensor) -> str:
    """Return a tensor's name on the page, with its pipeline stage in front if that is not 0."""
    return f"stage {tensor[1]}." * (tensor[1] > 0) + text(tensor[2])


def _describe(tensor: Tensor, row: Any) -> Description:
    """Return a parameter's label, shape and dtype, and kind, from its row of the table `tensors`."""
    shape = row["full_shape"] or row["shape"] or ()
    is_frozen = pd.notna(row["trainable"]) and not row["trainable"]
    parts = " × ".join(map(str, shape[:6])), row["dtype"], row["shard"], "frozen" * is_frozen  # noqa: RUF001
    kind = "frozen" if is_frozen else "matrix" if len(shape) > 1 else "vector"
    return Description(_label(tensor), text(" ".join(part for part in parts if isinstance(part, str) and part)), kind)
