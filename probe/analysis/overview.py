"""Downsampling a run's per-tensor values for plots. Each cell keeps the largest value of its steps, and its step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from trainprobe.analysis.tables import RunTables
from trainprobe.core.arrays import Floats, Int64s

Tensor = tuple[str, int, str]  # optimizer, vpp_stage, name


class Layer(NamedTuple):
    """One quantity to plot for each tensor and step, such as the gradient's RMS: a table, a column and a scope.

    The values `rms` and `dead_share` are not columns, and are computed from the table's columns.
    """

    table: str
    value: str
    scope: str | None = None


@dataclass(frozen=True)
class Buckets:
    """Consecutive ranges of recorded steps. `firsts` and `lasts` have each range's first and last step."""

    firsts: Int64s
    lasts: Int64s

    @staticmethod
    def of(steps: Any, most: int, alone: Any = ()) -> "Buckets":
        """Divide the steps evenly into at most `most` buckets, plus a bucket of its own for each step in `alone`."""
        unique_steps = np.unique(np.asarray(steps, np.int64))
        is_alone = np.isin(unique_steps, alone)
        shared_index = np.cumsum(~is_alone) - 1
        is_start = np.diff(shared_index * most // max(int((~is_alone).sum()), 1), prepend=-most - 1) > 0
        starts = np.flatnonzero(is_start | is_alone | np.roll(is_alone, 1))
        return Buckets(unique_steps[starts], unique_steps[np.append(starts[1:] - 1, -1)[: len(starts)]])

    def __len__(self) -> int:
        return len(self.firsts)

    def holding(self, steps: Any) -> Any:
        """Return the index of the bucket that holds each step. A step that never ended goes into the last bucket."""
        return (np.searchsorted(self.firsts, steps, "right") - 1).clip(0)


@dataclass
class Grid:
    """The largest value for each row and bucket, and the step that had it.

    A cell is NaN if it has no value, and Inf if a tensor had NaN or Inf in it.
    """

    values: Floats
    steps: Int64s

    @staticmethod
    def empty(*shape: int) -> "Grid":
        """Return a grid of this shape with no values."""
        return Grid(np.full(shape, np.nan), np.zeros(shape, np.int64))

    def add(self, cells: Any, values: Any, steps: Any) -> None:
        """Merge values into the cells at flat indices. Each cell keeps its first largest value, and its step."""
        highest = self.values.reshape(-1)
        rising = np.flatnonzero(~(values <= highest[cells]) & ~np.isnan(values))[::-1]
        cells, values = cells[rising], values[rising]
        np.fmax.at(highest, cells, values)
        is_highest = values == highest[cells]
        self.steps.reshape(-1)[cells[is_highest]] = steps[rising[is_highest]]


@dataclass(frozen=True)
class Request:
    """What to read into a grid: the run, each tensor's row, the buckets of steps, the layers, and filters."""

    run: RunTables
    rows: dict[Tensor, int]
    buckets: Buckets
    layers: Sequence[Layer]
    steps: Any = None
    rank: int | None = None
    attempt: int | None = None
    names: list[str] | None = None  # a filter on tensor names, for when only a few are wanted
    sign: int = 1  # with -1, the cells have the least values, negated


def grid_of(request: Request) -> Grid:
    """Read the requested values from the run into a grid of shape (layers, rows, buckets)."""
    height = max(request.rows.values(), default=-1) + 1
    grid = Grid.empty(len(request.layers), height, len(request.buckets))
    for layers, rows, steps, values in cells_of(request) if grid.values.size else ():
        grid.add((layers * height + rows) * len(request.buckets) + request.buckets.holding(steps), values, steps)
    return grid


def cells_of(request: Request) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yield the requested values in chunks, as four parallel arrays: layer indices, grid rows, steps and values."""
    finder, run = _RowFinder(request.rows), request.run
    for table in dict.fromkeys(layer.table for layer in request.layers):
        layers = {index: layer for index, layer in enumerate(request.layers) if layer.table == table}
        columns = {"vpp_stage", "name", *(column for layer in layers.values() for column in _columns_needed(layer))}
        for chunk in run._scan_encoded(
            table, columns, request.steps, request.rank, request.attempt, name=request.names
        ):
            if chunk.num_rows:
                yield from _cells_in(chunk, finder.of(chunk), layers, request.sign)


def _columns_needed(layer: Layer) -> list[str]:
    """Return the table columns that must be read to compute a layer's values."""
    value_columns = {"rms": ["norm"], "dead_share": ["dead", "units"]}.get(layer.value, [layer.value])
    return (
        value_columns
        + ["scope"] * bool(layer.scope)
        + ["numel", "nans", "infs"] * (layer.table in ("stats", "buffers"))
    )


def _cells_in(chunk: pa.Table, rows: Any, layers: dict[int, Layer], sign: int) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yield the layer indices, grid rows, steps and values of the wanted rows of one chunk, for each kind of value."""
    steps = chunk["step"].to_numpy()
    for value in dict.fromkeys(layer.value for layer in layers.values()):
        layer_by_scope = {layer.scope: index for index, layer in layers.items() if layer.value == value}
        if None in layer_by_scope:
            layer_indices = np.full(len(rows), layer_by_scope[None])
        else:
            scopes = chunk["scope"].combine_chunks().dictionary_encode()
            layer_indices = np.array([layer_by_scope.get(scope, -1) for scope in scopes.dictionary.to_pylist()])[
                scopes.indices.to_numpy()
            ]
        wanted = np.flatnonzero((rows >= 0) & (layer_indices >= 0))
        yield layer_indices[wanted], rows[wanted], steps[wanted], _layer_values(chunk, value, sign)[wanted]


def _layer_values(chunk: pa.Table, value: str, sign: int) -> Any:
    """Return a column of a chunk, or its `rms` or `dead_share`. A row whose tensor had NaN or Inf gets Inf."""
    if value == "dead_share":
        return chunk["dead"].to_numpy() / chunk["units"].to_numpy().clip(min=1)
    values = sign * chunk["norm" if value == "rms" else value].to_numpy().astype(float, copy=False)
    if "nans" not in chunk.column_names:
        return values
    if value == "rms":
        values /= np.sqrt(np.fmax(chunk["numel"].to_numpy(), 1))
    values[(chunk["nans"].to_numpy() > 0) | (chunk["infs"].to_numpy() > 0)] = np.inf
    return values


class _RowFinder:
    """Maps the table rows in a chunk to grid rows. The lookup table is reused while chunks have the same names."""

    def __init__(self, rows: dict[Tensor, int]) -> None:
        self._rows, self._dictionaries = rows, (None, None)
        self._row_by_codes: Any = None

    def of(self, chunk: pa.Table) -> Any:
        """Return the grid row of the tensor in each of the chunk's rows, or -1 if that tensor is not wanted."""
        optimizers, names = (chunk[key].combine_chunks().dictionary_encode() for key in ("optimizer", "name"))
        stages, dictionaries = chunk["vpp_stage"].to_numpy(), (optimizers.dictionary, names.dictionary)
        if (
            self._row_by_codes is None
            or dictionaries != self._dictionaries
            or stages.max() >= self._row_by_codes.shape[1]
        ):
            self._dictionaries, labels, texts = dictionaries, dictionaries[0].to_pylist(), dictionaries[1].to_pylist()
            row_by_codes = [
                [[self._rows.get((optimizer, stage, name), -1) for name in texts] for stage in range(stages.max() + 1)]
                for optimizer in labels
            ]
            self._row_by_codes = np.array(row_by_codes, np.int64)
        return self._row_by_codes[optimizers.indices.to_numpy(), stages, names.indices.to_numpy()]


def tensors_in(table: pd.DataFrame) -> list[Tensor]:
    """Return the distinct tensors that a table names, in the model's order as far as the ranks show it."""
    ordered = table.sort_values(["optimizer", "vpp_stage"], kind="stable")
    if "position" in table and table["rank"].nunique() == 1:
        ordered = ordered.sort_values("position", kind="stable")
    return list(dict.fromkeys(zip(*(ordered[key].tolist() for key in ("optimizer", "vpp_stage", "name")), strict=True)))


def tensors_among(chunks: Iterable[pa.Table]) -> list[Tensor]:
    """Return the distinct tensors that any of the chunks names."""
    keys = ["optimizer", "vpp_stage", "name"]
    frames = [chunk.select(keys).to_pandas().drop_duplicates().astype(object) for chunk in chunks if chunk.num_rows]
    return tensors_in(pd.concat(frames)) if frames else []


def label(tensor: Tensor, several_optimizers: bool) -> str:
    """Return a tensor's name for a plot, with its pipeline stage and optimizer where those are needed."""
    optimizer, stage, name = tensor
    return name + f" (stage {stage})" * (stage > 0) + f" (optimizer {optimizer})" * several_optimizers


def thinned(steps: Any, values: Any, most: int, required_steps: Any = ()) -> tuple[Any, Any]:
    """Downsample a curve to about `most` points without losing its spikes.

    Each span of steps keeps its lowest, its highest and its first non-finite point. The curve's ends and the
    `required_steps` are kept too.
    """
    if len(steps) <= most:
        return steps, values
    width = -(-len(steps) // (most // 3))
    spans = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    is_finite, starts = np.isfinite(spans), np.arange(0, len(values), width)
    lowest, highest = np.where(is_finite, spans, np.inf).argmin(1), np.where(is_finite, spans, -np.inf).argmax(1)
    first_bad = (starts + is_finite.argmin(1))[~is_finite.all(1)]
    wanted = np.flatnonzero(np.isin(steps, required_steps))
    indices = np.concatenate([starts + lowest, starts + highest, first_bad, wanted, [0, len(steps) - 1]])
    indices = np.unique(indices.astype(int))
    return steps[indices], values[indices]
