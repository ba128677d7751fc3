"""The report's view of the table `histograms`: each tensor's distribution over time."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainprobe.analysis.overview import Tensor
from trainprobe.analysis.report.packing import packed, packed_steps, text
from trainprobe.analysis.report.tensor_grid import nearest_steps
from trainprobe.analysis.report.track import BUFFER, MODULE, Track

_OCTAVES = 16  # on each side of 0. The innermost bin takes all smaller magnitudes
_BYTES_PER_TENSOR_STEP = 4 * (2 * _OCTAVES + 2) * 4  # for all of a tensor's scopes
_MOST_STEPS, _FEWEST_STEPS = 400, 30


def distributions(
    track: Track, wanted: list[Tensor], size: int, span: range | None = None, chunks: list[pa.Table] | None = None
) -> dict[str, Any]:
    """Return the histograms at a sample of steps, for as many of the `wanted` tensors as fit in about `size` bytes.

    Histograms of different steps are never summed. The rows are read from the run, unless they are given as `chunks`.
    """
    rows, wanted = track.rows_in(span), [key for key in wanted if track.tensors[key].kind not in (MODULE, BUFFER)]
    steps = rows["step"].to_numpy()[["histogram" in (kinds or ()) for kinds in rows["monitors"].tolist()]]
    if not len(steps) or not wanted:
        return {"tensors": [], "steps": 0, "of": 0, "left_out": []}
    count = int(np.clip(size // (_BYTES_PER_TENSOR_STEP * len(wanted)), _FEWEST_STEPS, _MOST_STEPS))
    sampled_steps = steps[np.linspace(0, len(steps) - 1, min(count, len(steps))).round().astype(int)]
    sampled_steps = np.union1d(
        sampled_steps, nearest_steps(steps, track.marked, min(3 * len(track.marked), _FEWEST_STEPS))
    )
    tensors_that_fit, tensor_indices = (
        max(size // (_BYTES_PER_TENSOR_STEP * len(sampled_steps)), 1),
        {key: row for row, key in enumerate(track.tensors)},
    )
    shown_tensors, by_scope = (
        set(wanted[:tensors_that_fit]),
        defaultdict[tuple[Tensor, str], list[dict[str, Any]]](list),
    )
    is_wanted = pc.field("name").isin([tensor[2] for tensor in shown_tensors]) & pc.field("step").isin(sampled_steps)
    for chunk in track.run._scan("histograms", sampled_steps.tolist(), **track.where) if chunks is None else chunks:
        for row in chunk.filter(is_wanted).to_pylist():
            if (tensor := (row["optimizer"], row["vpp_stage"], row["name"])) in shown_tensors:
                by_scope[tensor, row["scope"]].append(row)
    entries = [
        {"label": track.tensors[tensor].label, "scope": text(scope), **_stack_histograms(histograms)}
        for (tensor, scope), histograms in by_scope.items()
    ]
    return {
        "tensors": entries,
        "steps": len(sampled_steps),
        "of": len(steps),
        "left_out": [tensor_indices[key] for key in wanted[tensors_that_fit:]],
    }


def _stack_histograms(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Put one tensor's histograms on common bins, and return them packed for the page, with a row for each step.

    A row's counts go from the most negative bin through the zeros to the most positive bin, and end with NaN and Inf.
    """
    filled = [(row["first_exponent"], len(row["positive"])) for row in rows if row["positive"]] or [(0, 1)]
    top = max(first + length for first, length in filled)
    usual_top = int(np.median([first + length for first, length in filled]))  # a spike must not push the rest out
    lowest = max(min(first for first, _ in filled), usual_top - _OCTAVES)
    side = top - lowest
    counts = np.zeros((len(rows), 2 * side + 2))
    for index, row in enumerate(rows):
        bins = (row["first_exponent"] - lowest + np.arange(len(row["positive"]))).clip(min=0)
        np.add.at(counts[index], side + 1 + bins, row["positive"])
        np.add.at(counts[index], side - 1 - bins, row["negative"])
        counts[index, [side, -1]] = row["zeros"], row["nans"] + row["infs"]
    return {"x": packed_steps([row["step"] for row in rows]), "lowest": lowest, "side": side, "counts": packed(counts)}
