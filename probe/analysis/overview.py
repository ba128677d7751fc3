"""A whole run at a bounded size. Each cell keeps the largest value of its steps, and the step that had it."""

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
    """A value for each tensor and step. `rms` and `dead_share` are worked out from the table's columns."""

    table: str
    value: str
    scope: str | None = None


@dataclass(frozen=True)
class Buckets:
    """Spans of recorded steps. `firsts` and `lasts` have each one's ends."""

    firsts: Int64s
    lasts: Int64s

    @staticmethod
    def of(steps: Any, most: int, alone: Any = ()) -> "Buckets":
        """Divide the steps evenly into `most` buckets. Each of the steps `alone` has a bucket to itself, beyond
        those.
        """
        known = np.unique(np.asarray(steps, np.int64))
        is_alone = np.isin(known, alone)
        shared = np.cumsum(~is_alone) - 1
        is_start = np.diff(shared * most // max(int((~is_alone).sum()), 1), prepend=-most - 1) > 0
        starts = np.flatnonzero(is_start | is_alone | np.roll(is_alone, 1))
        return Buckets(known[starts], known[np.append(starts[1:] - 1, -1)[: len(starts)]])

    def __len__(self) -> int:
        return len(self.firsts)

    def holding(self, steps: Any) -> Any:
        """A step that never ended goes into the last."""
        return (np.searchsorted(self.firsts, steps, "right") - 1).clip(0)


@dataclass
class Grid:
    """For each row and bucket, the greatest value and its step. NaN where there is none, and Inf where one is bad."""

    values: Floats
    steps: Int64s

    @staticmethod
    def empty(*shape: int) -> "Grid":
        return Grid(np.full(shape, np.nan), np.zeros(shape, np.int64))

    def add(self, cells: Any, values: Any, steps: Any) -> None:
        """Of equal values, the first stays."""
        highest = self.values.reshape(-1)
        rising = np.flatnonzero(~(values <= highest[cells]) & ~np.isnan(values))[::-1]
        cells, values = cells[rising], values[rising]
        np.fmax.at(highest, cells, values)
        won = values == highest[cells]
        self.steps.reshape(-1)[cells[won]] = steps[rising[won]]


@dataclass(frozen=True)
class Request:
    run: RunTables
    rows: dict[Tensor, int]
    buckets: Buckets
    layers: Sequence[Layer]
    steps: Any = None
    rank: int | None = None
    attempt: int | None = None
    names: list[str] | None = None  # if they are few
    sign: int = 1  # with -1, the cells have the least values, negated


def grid_of(request: Request) -> Grid:
    """Return the grid of the request's layers, rows and buckets, with its axes in that order."""
    height = max(request.rows.values(), default=-1) + 1
    grid = Grid.empty(len(request.layers), height, len(request.buckets))
    for layers, rows, steps, values in cells_of(request) if grid.values.size else ():
        grid.add((layers * height + rows) * len(request.buckets) + request.buckets.holding(steps), values, steps)
    return grid


def cells_of(request: Request) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yield the stored values in chunks, as four arrays: each one's layer, row and step, and the value."""
    finder, run = _Rows(request.rows), request.run
    for table in dict.fromkeys(layer.table for layer in request.layers):
        layers = {index: layer for index, layer in enumerate(request.layers) if layer.table == table}
        columns = {"vpp_stage", "name", *(column for layer in layers.values() for column in _columns(layer))}
        for chunk in run._coded(table, columns, request.steps, request.rank, request.attempt, name=request.names):
            if chunk.num_rows:
                yield from _cells_in(chunk, finder.of(chunk), layers, request.sign)


def _columns(layer: Layer) -> list[str]:
    own = {"rms": ["norm"], "dead_share": ["dead", "units"]}.get(layer.value, [layer.value])
    return own + ["scope"] * bool(layer.scope) + ["numel", "nans", "infs"] * (layer.table in ("stats", "buffers"))


def _cells_in(chunk: pa.Table, rows: Any, layers: dict[int, Layer], sign: int) -> Iterator[tuple[Any, Any, Any, Any]]:
    steps = chunk["step"].to_numpy()
    for value in dict.fromkeys(layer.value for layer in layers.values()):
        places = {layer.scope: index for index, layer in layers.items() if layer.value == value}
        if None in places:
            at = np.full(len(rows), places[None])
        else:
            scopes = chunk["scope"].combine_chunks().dictionary_encode()
            at = np.array([places.get(one, -1) for one in scopes.dictionary.to_pylist()])[scopes.indices.to_numpy()]
        kept = np.flatnonzero((rows >= 0) & (at >= 0))
        yield at[kept], rows[kept], steps[kept], _values(chunk, value, sign)[kept]


def _values(chunk: pa.Table, value: str, sign: int) -> Any:
    if value == "dead_share":
        return chunk["dead"].to_numpy() / chunk["units"].to_numpy().clip(min=1)
    values = sign * chunk["norm" if value == "rms" else value].to_numpy().astype(float, copy=False)
    if "nans" not in chunk.column_names:
        return values
    if value == "rms":
        values /= np.sqrt(np.fmax(chunk["numel"].to_numpy(), 1))
    values[(chunk["nans"].to_numpy() > 0) | (chunk["infs"].to_numpy() > 0)] = np.inf
    return values


class _Rows:
    def __init__(self, rows: dict[Tensor, int]) -> None:
        self._rows, self._words = rows, (None, None)
        self._table: Any = None

    def of(self, chunk: pa.Table) -> Any:
        optimizers, names = (chunk[key].combine_chunks().dictionary_encode() for key in ("optimizer", "name"))
        stages, words = chunk["vpp_stage"].to_numpy(), (optimizers.dictionary, names.dictionary)
        if self._table is None or words != self._words or stages.max() >= self._table.shape[1]:
            self._words, labels, texts = words, words[0].to_pylist(), words[1].to_pylist()
            known = [[[self._rows.get((o, s, n), -1) for n in texts] for s in range(stages.max() + 1)] for o in labels]
            self._table = np.array(known, np.int64)
        return self._table[optimizers.indices.to_numpy(), stages, names.indices.to_numpy()]


def tensors_in(table: pd.DataFrame) -> list[Tensor]:
    """In the model's order, as far as the ranks show it."""
    ordered = table.sort_values(["optimizer", "vpp_stage"], kind="stable")
    if "position" in table and table["rank"].nunique() == 1:
        ordered = ordered.sort_values("position", kind="stable")
    return list(dict.fromkeys(zip(*(ordered[key].tolist() for key in ("optimizer", "vpp_stage", "name")), strict=True)))


def tensors_among(chunks: Iterable[pa.Table]) -> list[Tensor]:
    keys = ["optimizer", "vpp_stage", "name"]
    found = [chunk.select(keys).to_pandas().drop_duplicates().astype(object) for chunk in chunks if chunk.num_rows]
    return tensors_in(pd.concat(found)) if found else []


def label(tensor: Tensor, several_optimizers: bool) -> str:
    optimizer, stage, name = tensor
    return name + f" (stage {stage})" * (stage > 0) + f" (optimizer {optimizer})" * several_optimizers


def thinned(steps: Any, values: Any, most: int, kept_too: Any = ()) -> tuple[Any, Any]:
    """A series with each span's lowest and highest point, its first that is not finite, and those steps."""
    if len(steps) <= most:
        return steps, values
    width = -(-len(steps) // (most // 3))
    spans = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    is_finite, starts = np.isfinite(spans), np.arange(0, len(values), width)
    lowest, highest = np.where(is_finite, spans, np.inf).argmin(1), np.where(is_finite, spans, -np.inf).argmax(1)
    first_bad = (starts + is_finite.argmin(1))[~is_finite.all(1)]
    wanted = np.flatnonzero(np.isin(steps, kept_too))
    kept = np.concatenate([starts + lowest, starts + highest, first_bad, wanted, [0, len(steps) - 1]])
    kept = np.unique(kept.astype(int))
    return steps[kept], values[kept]
