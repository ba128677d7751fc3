"""Matches an optimizer's master copies to the model's weights by value and order, since nothing links the two."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from trainprobe.adapters.common.framework import Framework, Sample

# the rounding error: relative, and absolute near 0
_ROUNDING = {"bfloat16": (2.0**-7, 0.0), "float16": (2.0**-10, 2.0**-24)}


def match(
    framework: Framework, copies: Sequence[tuple[Any, int]], weights: Sequence[Any], has_masters: bool = False
) -> dict[int, int]:
    """Map the index of each master copy to the index of the model weight that it stands for.

    `copies` holds each tensor with its optimizer group. A copy that could stand for several weights, as a bias of zeros
    can, is left out unless the order settles it.
    """
    shape_of = framework.shape_of
    shapes = {shape_of(tensor) for tensor, _ in copies} & set(map(shape_of, weights))
    by_shape: dict[tuple[int, ...] | None, dict[int, Sample]] = defaultdict(dict)
    for index, weight in enumerate(weights):
        trains = shape_of(weight) in shapes and getattr(weight, "requires_grad", False)
        if trains and (sample := framework.sample(weight)) is not None:
            by_shape[shape_of(weight)][index] = sample
    # Maps each set of weights to the copies that fit exactly those weights.
    copies_by_fit: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, (tensor, _) in enumerate(copies):
        if (candidates := by_shape.get(shape_of(tensor))) and (copy_sample := framework.sample(tensor)) is not None:
            fitting = tuple(place for place, second in candidates.items() if _rounds_to(copy_sample, second))
            if len(set(copy_sample.values)) > 1:  # any two tensors may both start as zeros
                has_masters |= any(
                    (copy_sample.dtype, copy_sample.device) != (candidates[i].dtype, candidates[i].device)
                    for i in fitting
                )
            copies_by_fit[fitting].append(index)
    if not has_masters:  # the model is only a clone of what the optimizer holds
        return {}
    matches = {
        copy_indices[0]: fitting[0]
        for fitting, copy_indices in copies_by_fit.items()
        if len(copy_indices) == len(fitting) == 1
    }
    pairs = pairwise(sorted(matches))
    in_order = all(matches[first] < matches[second] for first, second in pairs if copies[first][1] == copies[second][1])
    for fitting, copy_indices in copies_by_fit.items() if in_order else ():
        if len(copy_indices) == len(fitting) and len({copies[index][1] for index in copy_indices}) == 1:
            matches.update(zip(copy_indices, fitting, strict=True))
    return matches


def _rounds_to(copy: Sample, weight: Sample) -> bool:
    """Return whether the copy's values equal the weight's, within the rounding error of the weight's dtype."""
    relative, absolute = _ROUNDING.get(weight.dtype, (0.0, 0.0))
    return bool((np.abs(copy.values - weight.values) <= relative * np.abs(weight.values) + absolute).all())
