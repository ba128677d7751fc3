"""Computes how far apart two runs' rows are, and how far they may be.

A frame of pairs holds both runs' columns, ending in `_a` and `_b`.
"""

from typing import Any

import numpy as np
import pandas as pd

from trainprobe.core import schema

COUNTS, VALUES = ["numel", "nans", "infs"], ["norm", "mean", "min", "max"]
UPDATES = ["update_norm", "adam_update_rms", "norm_change"]
STATISTICS = (*COUNTS, *VALUES, *UPDATES, "clip_factor")
# each tolerance is for epsilons of at least that size
_TOLERANCES = ((2.0**-7, 0.05), (2.0**-10, 0.01), (2.0**-23, 1e-3), (0.0, 1e-6))
_STEPS_TO_DOUBLE = 10
_GROWTH = 8  # the factor by which one module may grow an error


def tolerance_for(precision: float) -> float:
    """Return the default relative tolerance for a floating-point type with this machine epsilon."""
    return next(tolerance for least, tolerance in _TOLERANCES if precision >= least)


def precision_shown(rows: pd.DataFrame) -> float:
    """Return the epsilon of bf16 or fp16 if the rows' values show that type, and otherwise 0.

    Under autocast the weights are fp32, but the extremes of gradients and activations have few bits.
    """
    computed = rows[rows["scope"].isin([schema.GRAD, schema.OUTPUT, schema.LOCAL_GRAD]) & ~(rows["numel"] < 64)]
    fractions = np.frexp(computed.loc[computed["min"] < computed["max"], ["min", "max"]].to_numpy(float))[0]
    for bits in (8, 11):  # adding up a few micro-batches gives about two more
        if len(fractions) and (fractions * 2 ** (bits + 2) % 1 == 0).all(axis=1).mean() > 0.3:
            return 2.0 ** (1 - bits)
    return 0.0


def figures(rows: pd.DataFrame) -> Any:
    """Return the rows' numel, nans, infs, norm, mean, min and max as a float array, for `gaps_between`."""
    return rows[[*COUNTS, *VALUES]].to_numpy(float, na_value=np.nan)


def gaps_between(figures_a: Any, figures_b: Any) -> Any:
    """Return the matrix of relative distances between two lists of tensors, given as `figures`.

    The distance is infinite if the sizes differ, or if only one of the two has NaN or Inf.
    """
    gaps = np.full((len(figures_a), len(figures_b)), np.inf)
    for numel in np.intersect1d(figures_a[:, 0], figures_b[:, 0]):
        rows, columns = (np.flatnonzero(side[:, 0] == numel) for side in (figures_a, figures_b))
        a, b = np.nan_to_num(figures_a[rows].T[:, :, None]), np.nan_to_num(figures_b[columns].T[:, None, :])
        norm = np.maximum(a[3], b[3]).clip(min=1e-300)
        extent = 4 * np.maximum(np.abs(a[5:]).max(0), np.abs(b[5:]).max(0)).clip(min=1e-300)
        scales = norm, norm / np.sqrt(max(numel, 1)), extent, extent
        apart = np.max([np.abs(a[3 + index] - b[3 + index]) / scale for index, scale in enumerate(scales)], axis=0)
        gaps[np.ix_(rows, columns)] = np.where(((a[1:3] > 0) == (b[1:3] > 0)).all(0), apart, np.inf)
    return gaps


def _stack_runs(pairs: pd.DataFrame, column: str) -> Any:
    """Return a column's values as an array of two rows, for run A and run B."""
    return np.array([pairs[f"{column}_{side}"].to_numpy(float, na_value=np.nan) for side in "ab"])


def _aggregate_by_step_and_scope(pairs: pd.DataFrame, values: Any, how: Any) -> Any:
    """Return, for each row, the aggregate `how` of the values that share its optimizer, step and scope."""
    return (
        pd.Series(values, pairs.index)
        .groupby([pairs[key] for key in ("optimizer", "step", "scope")])
        .transform(how)
        .to_numpy()
    )


def _numel(pairs: pd.DataFrame) -> Any:
    return np.nan_to_num(np.fmax(*_stack_runs(pairs, "numel")), nan=1.0).clip(min=1)


def have_nothing_alike(pairs: pd.DataFrame) -> Any:
    """Return a mask of the pairs that share no statistic to compare, as when an imported run lacks some.

    A tensor with no finite element lacks them all, but its counts say enough.
    """
    shared = np.any([np.isfinite(_stack_runs(pairs, key)).all(axis=0) for key in ("norm", "min", "max")], axis=0)
    return ~(
        shared
        | (_stack_runs(pairs, "nans") + _stack_runs(pairs, "infs")).any(axis=0)
        | (_stack_runs(pairs, "numel") == 0).any(axis=0)
    )


def noise_gradients(pairs: pd.DataFrame, precision: float) -> set[str]:
    """Return the parameters whose gradients are only rounding noise, such as an attention key's bias.

    Their true gradient is 0, and Adam blows the rounding errors up to whole updates.
    """
    pairs = pairs[pairs["scope"] == schema.GRAD]
    rms = _stack_runs(pairs, "norm") / np.sqrt(_numel(pairs))
    share = rms / _aggregate_by_step_and_scope(pairs, rms.max(axis=0), "max")
    faint = (
        (share.min(axis=0) < max(1e-5, precision / 4)) & (share.max(axis=0) < max(1e-5, precision)) & rms.any(axis=0)
    )
    always = pd.Series(faint, pairs.index).groupby(pairs["name"]).all()
    return set(always.index[always])


def unclipped(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the pairs with gradients as they were before clipping by the global norm.

    Clipping spreads one layer's fault over all. A run with no factor has either not clipped, or clipped unseen. Its
    norm shows which.
    """
    factors, norms = _stack_runs(pairs, "clip_factor"), _stack_runs(pairs, "norm")
    known = np.isfinite(factors) & (factors > 0)
    factors = np.where(known, factors, 1.0)
    closer = np.abs(np.subtract(*norms / factors)) < 0.1 * np.abs(np.subtract(*norms))
    factors = np.where(known.all(axis=0) | closer, factors, 1.0)
    columns = {key: _stack_runs(pairs, key) / factors for key in VALUES} | {"clip_factor": factors}
    return pairs.assign(**{f"{key}_{side}": both[i] for key, both in columns.items() for i, side in enumerate("ab")})


def distances(pairs: pd.DataFrame, precision: float, resolution: float) -> pd.DataFrame:
    """Return the distance between the runs for each row and each of `STATISTICS`, relative to the tensor's size.

    It is 0 where either run lacks the value. `precision` is the weights' epsilon, and `resolution` is what stored
    numbers were rounded to.
    """
    norm, mean, low, high = (_stack_runs(pairs, key) for key in VALUES)
    root, is_weight = np.sqrt(_numel(pairs)), pairs["scope"].isin([schema.PARAM_PRE, schema.PARAM_POST]).to_numpy()
    # A tensor of few elements may cancel to nearly nothing, while its errors are the size of its neighbours'.
    rms = np.fmax(*norm) / root
    typical = np.nan_to_num(_aggregate_by_step_and_scope(pairs, rms, "median"))
    size = np.fmax(rms, np.where(is_weight, typical, typical / root))
    extent = np.fmax.reduce(np.abs([*low, *high, size]))
    moved, adam, clipped = (_stack_runs(pairs, key) for key in ("update_norm", "adam_update_rms", "clip_factor"))

    def apart(values: Any, scale: Any, slack: Any = resolution) -> Any:
        """Return the difference between the two runs' values beyond `slack`, divided by `scale`."""
        return np.nan_to_num((np.abs(values[0] - values[1]) - slack).clip(min=0) / scale, posinf=1e30)

    counts = {key: 1e30 * (np.abs(np.sign(_stack_runs(pairs, key)).sum(axis=0)) == 1) for key in COUNTS}
    squared = np.where(pairs["scope"].str.contains("_sq"), 2, 1)
    return pd.DataFrame(
        {
            **counts,
            "norm": apart(norm, squared * size * root),
            "mean": apart(mean, squared * size) * np.isfinite(_stack_runs(pairs, "numel")).any(axis=0),
            "min": apart(low, 4 * squared * extent),  # single elements are noisier than sums
            "max": apart(high, 4 * squared * extent),
            "update_norm": apart(moved, np.fmax(*moved), precision * np.fmax(*norm)),
            "adam_update_rms": apart(adam, np.fmax(*adam), 0),
            "norm_change": apart(_stack_runs(pairs, "norm_change"), np.maximum(*moved), 4 * precision * np.fmax(*norm)),
            "clip_factor": apart(clipped, np.fmax(*clipped), 0),
        },
        pairs.index,
    )


def drifted(tolerance: Any, steps_made: Any) -> Any:
    """Return the tolerance after `steps_made` steps. It grows with their square root, since sound runs drift apart."""
    return tolerance * np.sqrt(1 + 3 * steps_made / _STEPS_TO_DOUBLE)


def allowed(
    pairs: pd.DataFrame, tolerance: Any, steps_made: Any, vectors: set[str], same_library: bool
) -> pd.DataFrame:
    """Return the distance allowed for each row and statistic.

    Vectors and updates get looser limits. `same_library` says whether both runs' optimizers come from one library.
    """
    limit = drifted(tolerance, steps_made)
    # Adam gives an element whose gradient is only noise a whole update, and a fused bias is a third such elements.
    is_vector = pairs["name"].isin(vectors).to_numpy()
    sampled = _stack_runs(pairs, "sampled")
    loose = np.fmax(limit, np.sqrt(limit) / 3)
    updates = np.where(is_vector, 5 * loose, 2 * (limit if same_library else loose))  # Adam's ε is put in other places
    updates = np.fmax(updates, 0.25 * (sampled[0] != sampled[1]))
    is_weight = pairs["scope"].isin([schema.PARAM_PRE, schema.PARAM_POST]).to_numpy()
    is_updated = steps_made + (pairs["scope"] == schema.PARAM_POST) > 0
    # A vector's gradient is a sum over the whole batch, whose terms mostly cancel.
    plain = limit * np.where(is_vector, np.where(is_weight, np.where(is_updated, 5, 1), 3), 1)
    limits = {key: updates if key in UPDATES else plain for key in STATISTICS}
    flips = 8 * np.fmin(1 / _numel(pairs), limit)  # Adam moves an element either way if its gradient is about 0
    return pd.DataFrame(limits | {"norm_change": updates + flips}, pairs.index)


def tightened(limits: pd.DataFrame, apart: pd.DataFrame, forward: Any, judged: Any, floor: float) -> pd.DataFrame:
    """Return the limits, lowered for the `judged` module outputs of the first forward pass.

    Such an output may differ by only `floor` plus a few times the largest distance among the `forward` rows before it.
    """
    so_far = apart[VALUES].max(axis=1).where(forward, 0.0).cummax().shift(fill_value=0.0)
    tight = (floor + _GROWTH * so_far).where(judged, np.inf)
    return limits.assign(**{key: np.fmin(limits[key], tight * (1 if key == "norm" else 4)) for key in VALUES})
