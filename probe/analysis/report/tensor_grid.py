"""The values of a track's tensors over its steps, at a bounded size, kept up to date as a live run grows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainprobe.analysis import overview
from trainprobe.analysis.overview import Buckets, Grid, Layer, Request, Tensor
from trainprobe.analysis.report.packing import packed
from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema

MOST_STEPS = 20_000  # of one curve or row, which a browser still draws quickly
_FEWEST_BUCKETS, _CELL_BYTES, _FEWEST_LAYERS = 8, 7, 2
_LAYERS = {
    "update_ratio": Layer("signals", "update_ratio"),
    schema.GRAD: Layer("stats", "rms", schema.GRAD),
    **{scope: Layer("stats", "rms", scope) for scope in (schema.EXP_AVG, schema.EXP_AVG_SQ, "momentum_buffer")},
    **{scope: Layer("stats", "rms", scope) for scope in (schema.PARAM_POST, schema.OUTPUT, schema.GRAD_OUTPUT)},
    "local_grad": Layer("stats", "rms", schema.LOCAL_GRAD),
    "dead": Layer("units", "dead_share", schema.OUTPUT),
    "max_logit": Layer("attention", "max_logit"),
    "buffer": Layer("buffers", "rms"),
}


def nearest_steps(steps: Any, marked: Sequence[int], count: int) -> Any:
    """Return the `count` steps, among the sorted `steps`, that are nearest to any of the `marked` steps."""
    if not len(marked) or not len(steps):
        return steps[:0]
    indices, marks = np.arange(len(steps)), np.unique(np.searchsorted(steps, marked))
    after = np.searchsorted(marks, indices)
    distances = np.minimum(
        abs(indices - marks[after.clip(max=len(marks) - 1)]), abs(indices - marks[(after - 1).clip(0)])
    )
    return steps[np.argsort(distances, kind="stable")[:count]]


def _buckets_of(steps: Any, marked: Sequence[int], most: int) -> Buckets:
    """Divide steps into up to about `most` buckets. Two thirds of those are single steps near the `marked` ones."""
    alone = nearest_steps(steps, marked, max(2 * most // 3, 5))
    shared = most if len(steps) <= most else max(most - len(alone) - len(marked), most // 6, 1)
    return Buckets.of(steps, shared, alone)


class TensorGrid:
    """The heat map data of some tensors over steps, with a layer for each quantity, in about `size` bytes.

    Each `read` takes only the new rows, and merges neighbouring steps once they would exceed that size.
    """

    def __init__(self, run: RunTables, tensors: list[Tensor], where: dict[str, Any], size: int) -> None:
        self.tensors, self._size = tensors, size
        self._buckets, self._layers = Buckets.of([], 1), dict[int, Grid]()
        rows, names = (
            {tensor: row for row, tensor in enumerate(tensors)},
            [tensors[0][2]] if len(tensors) == 1 else None,
        )
        self._request = Request(run._incremental(), rows, self._buckets, [*_LAYERS.values()], names=names, **where)

    def read(self, steps: Any, marked: Sequence[int]) -> dict[str, Any]:
        """Add the run's new rows, and return the grid packed for the page.

        `steps` are all the steps to cover, and those near the `marked` ones are kept unmerged. A layer has only the
        tensors with a value in it.
        """
        is_first = not len(self._buckets)
        self._extend(steps, marked)
        for layers, rows, cell_steps, values in overview.cells_of(self._request) if self.tensors and len(steps) else ():
            self._extend(cell_steps, marked)  # a step may be written while the tables are read
            cells = rows * len(self._buckets) + self._buckets.holding(cell_steps)
            for layer in np.flatnonzero(np.bincount(layers)):
                if layer not in self._layers:
                    self._layers[layer] = Grid.empty(len(self.tensors), len(self._buckets))
                is_in_layer = layers == layer
                self._layers[layer].add(cells[is_in_layer], values[is_in_layer], cell_steps[is_in_layer])
        filled_rows = {
            layer: np.flatnonzero(~np.isnan(grid.values).all(axis=1)) for layer, grid in self._layers.items()
        }
        most_buckets = self._most_buckets(sum(map(len, filled_rows.values())))
        if len(self._buckets) > most_buckets * (1 if is_first else 1.25):
            self._merge(_buckets_of(steps, marked, most_buckets))
        packed_layers = {}
        for layer, key in enumerate(_LAYERS):
            if len(rows := filled_rows.get(layer, ())):
                values, cell_steps = self._layers[layer].values[rows], self._layers[layer].steps[rows]
                offsets = np.where(np.isnan(values), 0, cell_steps - self._buckets.firsts)
                packed_layers[key] = {"rows": packed(rows), "values": packed(values, True), "offsets": packed(offsets)}
        return {"firsts": packed(self._buckets.firsts), "lasts": packed(self._buckets.lasts), "layers": packed_layers}

    def _most_buckets(self, series: int) -> int:
        """Return how many buckets of steps fit in the grid's size, if this many rows have values."""
        return int(np.clip(self._size // (_CELL_BYTES * max(series, 1)), _FEWEST_BUCKETS, MOST_STEPS))

    def _extend(self, steps: Any, marked: Sequence[int]) -> None:
        """Add empty buckets for the steps that come after the last bucket."""
        old = self._buckets
        if len(later := np.unique(steps[steps > old.lasts[-1]] if len(old) else steps)):
            new = _buckets_of(later, marked, self._most_buckets(_FEWEST_LAYERS * len(self.tensors)))
            self._buckets = Buckets(np.append(old.firsts, new.firsts), np.append(old.lasts, new.lasts))
            blank = Grid.empty(len(self.tensors), len(new))
            for grid in self._layers.values():
                grid.values, grid.steps = np.hstack([grid.values, blank.values]), np.hstack([grid.steps, blank.steps])

    def _merge(self, target: Buckets) -> None:
        """Coarsen the grid, by joining the buckets that start in the same bucket of `target`."""
        old = self._buckets
        _, starts, groups = np.unique(target.holding(old.firsts), return_index=True, return_inverse=True)
        self._buckets = Buckets(old.firsts[starts], np.maximum.reduceat(old.lasts, starts))
        cells = (np.arange(len(self.tensors))[:, None] * len(starts) + groups).ravel()
        for layer, grid in self._layers.items():
            self._layers[layer] = merged = Grid.empty(len(self.tensors), len(starts))
            merged.add(cells, grid.values.ravel(), grid.steps.ravel())
