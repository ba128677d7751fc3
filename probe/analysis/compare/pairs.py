"""Puts the rows of two runs side by side, and keeps track of all that has no partner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis.compare import distance
from trainprobe.analysis.compare.alignment import align
from trainprobe.analysis.compare.compared_run import AFTER_PASS, BEFORE, BUFFER, IN_PASS, KEYS, STATE, ComparedRun
from trainprobe.analysis.compare.distance import COUNTS, STATISTICS, UPDATES, VALUES
from trainprobe.analysis.compare.matching import Pairing, scopes_alike
from trainprobe.core import schema
from trainprobe.core.errors import RunError, nearest

_NOISE_FACTOR = 5.0
_LEAST_NOISE = 2e-6  # stored values have 24 bits
_TENSOR_KEYS = ["optimizer", "name", "scope"]


@dataclass(frozen=True)
class Unmatched:
    """A tensor or a range of steps that was not compared, and why."""

    name: str | None
    scope: str | None
    reason: str


class Pair:
    """Two runs under comparison, with what has been learnt about them and what has been left out."""

    def __init__(self, a: ComparedRun, b: ComparedRun, names: dict[str, str]) -> None:
        self.a, self.b, self.pairing = a, b, Pairing(names, (a.aliases, b.aliases))
        self.unmatched: dict[Unmatched, None] = {}
        self.rows_left_out = self.steps_left_out = 0
        self.precision = self.weight_precision = max(a.precision, b.precision)
        libraries = (
            {name.partition(".")[0] for name in side.steps["optimizer_class"].dropna().unique()} for side in (a, b)
        )
        self.same_library = next(libraries) == next(libraries)
        self._shared_parameters: set[str] = set()  # the parameters that both runs record
        steps_a, steps_b = (set(side.steps.index.unique("step").tolist()) for side in (a, b))
        self.steps = sorted(steps_a & steps_b)
        self.note_steps(sorted(steps_a - steps_b), "only the first run has them")
        self.note_steps(sorted(steps_b - steps_a), "only the second run has them")
        self.one_sided: dict[str, str] = {}  # parameters and buffers, with the run that alone has each
        self.inferred: dict[str, str] = {}
        self.names: dict[str, str] = {}  # maps the names of run B's tensors and modules to run A's
        self.starts_alike = False  # whether the first step has the same weights in both
        self.identical_steps = 0  # how many steps in a row, from the first, are bit-identical
        self.faint: set[str] = set()  # the parameters whose gradients are only rounding noise
        self.cut_unlike: set[int] = set()  # the steps that the runs split into different numbers of micro-batches
        self.moves: dict[str, Any] = {}  # by weight: its steps, and in how many of them each run has changed it
        self._is_aligned = False

    def note_steps(self, steps: Sequence[int], reason: str) -> None:
        """Note that these steps are left out of the comparison, and why."""
        if steps:
            text = f"{len(steps):,} steps from {steps[0]} to {steps[-1]}: {reason}"
            self.unmatched[Unmatched(None, None, text)] = None
            self.steps_left_out += len(steps)

    def leave_out(self, pairs: pd.DataFrame, which: Any, reason: str) -> pd.DataFrame:
        """Return `pairs` without the rows in the mask `which`, and note those as left out for this reason."""
        for name, scope in pairs.loc[which, ["name", "scope"]].drop_duplicates().itertuples(index=False):
            self.unmatched[Unmatched(name, scope, reason)] = None
        self.rows_left_out += int(which.sum())
        rest: pd.DataFrame = pairs[~which]
        return rest

    def rows(self, steps: Sequence[int]) -> pd.DataFrame:
        """Return the rows that both runs have in these steps, side by side, in run A's order of execution.

        Rows without a partner are noted as left out. The first call also aligns the runs' names.
        """
        a, b = self.a.rows(steps), self.b.rows(steps)
        self.precision = max(self.precision, distance.precision_shown(a), distance.precision_shown(b))
        if not self._is_aligned and len(steps):
            self._is_aligned, first_rows = True, (a[a["step"] == steps[0]], b[b["step"] == steps[0]])
            self.inferred = align(self.pairing, self.a, self.b, first_rows)
            self.names = self.pairing.pairs(self.a.modules.index, self.b.modules.index)
        paired_names = self.pairing.pairs(a["name"].unique(), b["name"].unique())
        self.names |= paired_names
        self._note_one_sided(a[~a["name"].isin(paired_names.values())], b[~b["name"].isin(paired_names)])
        b = self.leave_out(b, ~b["name"].isin(paired_names), "only the second run has it")
        scopes = scopes_alike(set(a["scope"].unique()), set(b["scope"].unique()))
        b = b.assign(name=b["name"].map(paired_names).astype(a["name"].dtype), scope=b["scope"].replace(scopes))
        a, b = _with_buffers_of(a, b), _with_buffers_of(b, a)
        self._note_one_sided_state(a, b)
        if self.a.ranks != self.b.ranks:
            a, b = (
                self.leave_out(run_rows, run_rows["rank"] >= 0, "it is each rank's own, and the ranks differ")
                for run_rows in (a, b)
            )
        last_micro_steps = pd.concat([run_rows.groupby("step")["micro_step"].max() for run_rows in (a, b)], axis=1)
        unlike = last_micro_steps.index[
            (last_micro_steps.min(axis=1) >= 0) & (last_micro_steps.min(axis=1) < last_micro_steps.max(axis=1))
        ]
        self.cut_unlike.update(unlike)
        reason = "the runs cut a step into different numbers of micro-batches"
        a, b = (
            self.leave_out(run_rows, run_rows["step"].isin(unlike) & (run_rows["micro_step"] >= 0), reason)
            for run_rows in (a, b)
        )
        pairs = self._pair_missing_gradients(a.merge(b, "outer", KEYS, suffixes=("_a", "_b"), indicator=True))
        for side, which in (("left_only", "first"), ("right_only", "second")):
            pairs = self.leave_out(pairs, pairs["_merge"] == side, f"only the {which} run has it, in some or all steps")
        partial = pairs[["partial_a", "partial_b"]].eq(True).any(axis=1)
        pairs = self.leave_out(pairs, partial, "a shard of it is missing")
        sizes = pairs[["numel_a", "numel_b"]]
        pairs = self.leave_out(
            pairs, (sizes.min(axis=1) > 0) & (sizes.min(axis=1) < sizes.max(axis=1)), "its sizes differ"
        )
        place = {key: pairs[f"{key}_a"].fillna(pairs[f"{key}_b"]) for key in ("optimizer", "round", "phase", "order")}
        pairs = pairs.assign(**place).sort_values(["step", "round", "phase", "order"], ignore_index=True)
        with np.errstate(all="ignore"):
            return distance.unclipped(pairs)

    def count_moves(self, pairs: pd.DataFrame) -> None:
        """Add to `moves`, for each weight, the steps compared and in how many of them each run has updated it."""
        updates = pairs.loc[pairs["scope"] == schema.PARAM_POST, ["name", "update_norm_a", "update_norm_b"]].dropna()
        moved = (updates[["update_norm_a", "update_norm_b"]] > 0).groupby(updates["name"], sort=False, observed=True)
        counts = moved.sum()
        for name, *weight_counts in zip(counts.index, moved.size(), *counts.to_numpy().T, strict=True):
            self.moves[name] = self.moves.get(name, 0) + np.array(weight_counts)

    def rows_again(self, step: int) -> pd.DataFrame:
        """Return a step's paired rows without counting its left-out rows again, and without noise-only parameters."""
        counted = self.rows_left_out
        rows = self.rows([step])
        self.rows_left_out = counted
        faint = rows["name"].isin(distance.noise_gradients(rows, self.precision)) & (rows["phase"] != BEFORE)
        return rows[~faint]

    def _note_one_sided(self, *lone: pd.DataFrame) -> None:
        """Add to `one_sided` the parameters and changing buffers among each run's unpaired rows.

        A count of batches, a mask or another constant is ignored, since in a port it is often no tensor of the model.
        """
        for which, rows in zip(("first", "second"), lone, strict=True):
            changing = rows[rows["scope"] == BUFFER].groupby("name")["checksum"].nunique().loc[lambda n: n > 1].index
            is_state = (rows["phase"] != IN_PASS) & (rows["scope"] != BUFFER)
            is_state |= rows["name"].isin(changing) | rows["name"].str.contains("running_")
            names = rows.loc[is_state & ~rows["name"].str.endswith("num_batches_tracked"), "name"]
            self.one_sided |= dict.fromkeys(names.unique(), which)

    def _note_one_sided_state(self, a: pd.DataFrame, b: pd.DataFrame) -> None:
        """Add to `one_sided` the optimizer state that only one run has, such as AMSGrad's maximum.

        Optimizers of different libraries are skipped, since they keep different state for the same algorithm.
        """
        state_a, state_b = (rows[rows["phase"] == STATE].drop_duplicates("scope").set_index("scope") for rows in (a, b))
        for which, state, other_state in (("first", state_a, state_b), ("second", state_b, state_a)):
            for scope in state.index.difference(other_state.index) if self.same_library and len(other_state) else ():
                self.one_sided[f"{scope} of {state.loc[scope, 'name']}"] = which

    def _pair_missing_gradients(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """Return the pairs, with each gradient that one run looked for and lacks paired with an empty one.

        A gradient of only zeros stays unpaired, since MindSpore gives zeros where PyTorch gives none.
        """
        is_gradient, in_both = pairs["scope"] == schema.GRAD, pairs["_merge"] == "both"
        self._shared_parameters.update(
            pairs.loc[in_both & (is_gradient | (pairs["scope"] == schema.PARAM_PRE)), "name"].unique()
        )
        looked_for = is_gradient & pairs["name"].isin(self._shared_parameters)
        looked_for &= pairs["step"].isin(pairs.loc[is_gradient & in_both, "step"].unique())
        for side, has, lacks, only in ((self.b, "a", "b", "left_only"), (self.a, "b", "a", "right_only")):
            lost = looked_for & (pairs["_merge"] == only) & (pairs[f"norm_{has}"] != 0) & side.is_whole
            if lost.any():
                pairs.loc[lost, [f"{key}_{lacks}" for key in (*COUNTS, "checksum")]] = 0
                pairs.loc[lost, "_merge"] = "both"
        return pairs

    def why_nothing(self) -> str:
        """Return the reason why the two runs have no rows to compare."""
        names_a, names_b = (list(side.aliases) for side in (self.a, self.b))
        if not self.steps:
            return "no step is in both"
        if names_a and names_b and not self.pairing.pairs(names_a, names_b):
            return (
                f"no name is in both; give a map of names. The first has {names_a[0]!r}. {nearest(names_a[0], names_b)}"
            )
        return next(
            (
                f"{unmatched.scope} of {unmatched.name}: {unmatched.reason}"
                for unmatched in self.unmatched
                if unmatched.name
            ),
            "they have no rows",
        )


def _with_buffers_of(rows: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Return the rows, with the parameters that are buffers in the other run turned into buffers."""
    other_buffers = set(other.loc[other["scope"] == BUFFER, "name"].unique())
    is_buffer = rows["name"].isin(other_buffers) & rows["scope"].isin([schema.PARAM_PRE, schema.PARAM_POST])
    if not is_buffer.any():
        return rows
    buffers = rows[is_buffer & (rows["scope"] == schema.PARAM_POST)].assign(scope=BUFFER, phase=AFTER_PASS, rank=0)
    return pd.concat([rows[~is_buffer], buffers.assign(**dict.fromkeys(UPDATES, np.nan))])


class Noise:
    """The noise between two sound runs: each tensor's largest distance so far, or the usual one of its scope."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self.steps = pair, set(pair.steps)
        self._largest_so_far = pd.DataFrame()

    def allowed(self, pairs: pd.DataFrame, steps: Sequence[int]) -> pd.DataFrame:
        """Return the distance allowed for each row and statistic: a multiple of the baseline's noise up to its step."""
        sound, columns = self._pair.rows(steps), list(STATISTICS)
        if not len(sound):
            raise RunError(f"the baseline has nothing in common with the first run: {self._pair.why_nothing()}")
        noise = distance.distances(sound, self._pair.weight_precision, self._pair.a.resolution).assign(
            **dict.fromkeys(COUNTS, 0.0)
        )
        noise = noise.join(sound[["step", *_TENSOR_KEYS]]).groupby(["step", *_TENSOR_KEYS], as_index=False).max()
        by_scope = noise.groupby(["step", "optimizer", "scope"])[columns]
        noise[columns] = np.fmax(noise[columns], by_scope.transform("median") * 3)
        for related in (VALUES, UPDATES):
            noise[related] = np.repeat(noise[related].max(axis=1).to_numpy()[:, None], len(related), axis=1)
        noise = pd.concat([self._largest_so_far, noise], ignore_index=True)
        noise[columns] = noise.groupby(_TENSOR_KEYS)[columns].cummax()
        self._largest_so_far = noise.drop_duplicates(_TENSOR_KEYS, keep="last")
        row_noise = pairs[["step", *_TENSOR_KEYS]].merge(noise, "left", ["step", *_TENSOR_KEYS]).set_index(pairs.index)
        # Adam gives an element whose gradient is only noise a whole update, and a fused bias is a third such elements.
        row_noise.loc[pairs["name"].isin(self._pair.a.vectors), UPDATES] *= 5
        return (_NOISE_FACTOR * row_noise[columns]).clip(lower=_LEAST_NOISE)
