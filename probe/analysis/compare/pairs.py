"""The rows of two runs side by side, and all that has no partner."""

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
_TENSOR = ["optimizer", "name", "scope"]


@dataclass(frozen=True)
class Unmatched:
    name: str | None
    scope: str | None
    reason: str


class Pair:
    def __init__(self, a: ComparedRun, b: ComparedRun, names: dict[str, str]) -> None:
        self.a, self.b, self.pairing = a, b, Pairing(names, (a.aliases, b.aliases))
        self.unmatched: dict[Unmatched, None] = {}
        self.rows_left_out = self.steps_left_out = 0
        self.precision = self.weight_precision = max(a.precision, b.precision)
        makers = (
            {name.partition(".")[0] for name in side.steps["optimizer_class"].dropna().unique()} for side in (a, b)
        )
        self.same_library = next(makers) == next(makers)
        self._shared: set[str] = set()  # the parameters that both runs record
        ours, theirs = (set(side.steps.index.unique("step").tolist()) for side in (a, b))
        self.steps = sorted(ours & theirs)
        self.note_steps(sorted(ours - theirs), "only the first run has them")
        self.note_steps(sorted(theirs - ours), "only the second run has them")
        self.one_sided: dict[str, str] = {}  # parameters and buffers, with the run that alone has each
        self.inferred: dict[str, str] = {}
        self.names: dict[str, str] = {}  # for the second run's tensors and modules, those of the first
        self.starts_alike = False  # whether the first step has the same weights in both
        self.identical_steps = 0  # from the first on
        self.faint: set[str] = set()  # the parameters whose gradients are only rounding noise
        self.cut_unlike: set[int] = set()  # the steps that have other numbers of micro-batches
        self.moves: dict[str, Any] = {}  # by weight: its steps, and in how many of them each run has changed it
        self._is_aligned = False

    def note_steps(self, steps: Sequence[int], reason: str) -> None:
        if steps:
            text = f"{len(steps):,} steps from {steps[0]} to {steps[-1]}: {reason}"
            self.unmatched[Unmatched(None, None, text)] = None
            self.steps_left_out += len(steps)

    def leave_out(self, pairs: pd.DataFrame, which: Any, reason: str) -> pd.DataFrame:
        for name, scope in pairs.loc[which, ["name", "scope"]].drop_duplicates().itertuples(index=False):
            self.unmatched[Unmatched(name, scope, reason)] = None
        self.rows_left_out += int(which.sum())
        rest: pd.DataFrame = pairs[~which]
        return rest

    def rows(self, steps: Sequence[int]) -> pd.DataFrame:
        """The rows that both have, in the first run's order of execution."""
        a, b = self.a.rows(steps), self.b.rows(steps)
        self.precision = max(self.precision, distance.precision_shown(a), distance.precision_shown(b))
        if not self._is_aligned and len(steps):
            self._is_aligned, firsts = True, (a[a["step"] == steps[0]], b[b["step"] == steps[0]])
            self.inferred = align(self.pairing, self.a, self.b, firsts)
            self.names = self.pairing.pairs(self.a.modules.index, self.b.modules.index)
        found = self.pairing.pairs(a["name"].unique(), b["name"].unique())
        self.names |= found
        self._note_one_sided(a[~a["name"].isin(found.values())], b[~b["name"].isin(found)])
        b = self.leave_out(b, ~b["name"].isin(found), "only the second run has it")
        scopes = scopes_alike(set(a["scope"].unique()), set(b["scope"].unique()))
        b = b.assign(name=b["name"].map(found).astype(a["name"].dtype), scope=b["scope"].replace(scopes))
        a, b = _with_buffers_of(a, b), _with_buffers_of(b, a)
        self._note_lone_state(a, b)
        if self.a.ranks != self.b.ranks:
            a, b = (self.leave_out(x, x["rank"] >= 0, "it is each rank's own, and the ranks differ") for x in (a, b))
        lasts = pd.concat([x.groupby("step")["micro_step"].max() for x in (a, b)], axis=1)
        unlike = lasts.index[(lasts.min(axis=1) >= 0) & (lasts.min(axis=1) < lasts.max(axis=1))]
        self.cut_unlike.update(unlike)
        reason = "the runs cut a step into different numbers of micro-batches"
        a, b = (self.leave_out(x, x["step"].isin(unlike) & (x["micro_step"] >= 0), reason) for x in (a, b))
        pairs = self._with_lost_gradients(a.merge(b, "outer", KEYS, suffixes=("_a", "_b"), indicator=True))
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
        updates = pairs.loc[pairs["scope"] == schema.PARAM_POST, ["name", "update_norm_a", "update_norm_b"]].dropna()
        moved = (updates[["update_norm_a", "update_norm_b"]] > 0).groupby(updates["name"], sort=False, observed=True)
        counts = moved.sum()
        for name, *own in zip(counts.index, moved.size(), *counts.to_numpy().T, strict=True):
            self.moves[name] = self.moves.get(name, 0) + np.array(own)

    def rows_again(self, step: int) -> pd.DataFrame:
        """They do not count a second time."""
        counted = self.rows_left_out
        rows = self.rows([step])
        self.rows_left_out = counted
        faint = rows["name"].isin(distance.noise_gradients(rows, self.precision)) & (rows["phase"] != BEFORE)
        return rows[~faint]

    def _note_one_sided(self, *lone: pd.DataFrame) -> None:
        """A count of batches, a mask or another constant is often no tensor of the model in a port."""
        for which, rows in zip(("first", "second"), lone, strict=True):
            changing = rows[rows["scope"] == BUFFER].groupby("name")["checksum"].nunique().loc[lambda n: n > 1].index
            is_state = (rows["phase"] != IN_PASS) & (rows["scope"] != BUFFER)
            is_state |= rows["name"].isin(changing) | rows["name"].str.contains("running_")
            names = rows.loc[is_state & ~rows["name"].str.endswith("num_batches_tracked"), "name"]
            self.one_sided |= dict.fromkeys(names.unique(), which)

    def _note_lone_state(self, a: pd.DataFrame, b: pd.DataFrame) -> None:
        """Such as AMSGrad's maximum. Two libraries keep other things for the same optimizer."""
        ours, theirs = (rows[rows["phase"] == STATE].drop_duplicates("scope").set_index("scope") for rows in (a, b))
        for which, own, other in (("first", ours, theirs), ("second", theirs, ours)):
            for scope in own.index.difference(other.index) if self.same_library and len(other) else ():
                self.one_sided[f"{scope} of {own.loc[scope, 'name']}"] = which

    def _with_lost_gradients(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """A gradient that one run has and the other lacks, though it was looked for, is paired with an empty one.

        Not so one of only zeros, which MindSpore gives where PyTorch gives none.
        """
        is_gradient, in_both = pairs["scope"] == schema.GRAD, pairs["_merge"] == "both"
        self._shared.update(pairs.loc[in_both & (is_gradient | (pairs["scope"] == schema.PARAM_PRE)), "name"].unique())
        looked_for = is_gradient & pairs["name"].isin(self._shared)
        looked_for &= pairs["step"].isin(pairs.loc[is_gradient & in_both, "step"].unique())
        for side, has, lacks, only in ((self.b, "a", "b", "left_only"), (self.a, "b", "a", "right_only")):
            lost = looked_for & (pairs["_merge"] == only) & (pairs[f"norm_{has}"] != 0) & side.is_whole
            if lost.any():
                pairs.loc[lost, [f"{key}_{lacks}" for key in (*COUNTS, "checksum")]] = 0
                pairs.loc[lost, "_merge"] = "both"
        return pairs

    def why_nothing(self) -> str:
        ours, theirs = (list(side.aliases) for side in (self.a, self.b))
        if not self.steps:
            return "no step is in both"
        if ours and theirs and not self.pairing.pairs(ours, theirs):
            return f"no name is in both; give a map of names. The first has {ours[0]!r}. {nearest(ours[0], theirs)}"
        return next(
            (f"{one.scope} of {one.name}: {one.reason}" for one in self.unmatched if one.name), "they have no rows"
        )


def _with_buffers_of(rows: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """What is a buffer in the other run may be a parameter in this one."""
    both = set(other.loc[other["scope"] == BUFFER, "name"].unique())
    is_buffer = rows["name"].isin(both) & rows["scope"].isin([schema.PARAM_PRE, schema.PARAM_POST])
    if not is_buffer.any():
        return rows
    buffers = rows[is_buffer & (rows["scope"] == schema.PARAM_POST)].assign(scope=BUFFER, phase=AFTER_PASS, rank=0)
    return pd.concat([rows[~is_buffer], buffers.assign(**dict.fromkeys(UPDATES, np.nan))])


class Noise:
    """The largest distance so far between two sound runs: each tensor's own, or the usual one of its scope."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self.steps = pair, set(pair.steps)
        self._so_far = pd.DataFrame()

    def allowed(self, pairs: pd.DataFrame, steps: Sequence[int]) -> pd.DataFrame:
        sound, columns = self._pair.rows(steps), list(STATISTICS)
        if not len(sound):
            raise RunError(f"the baseline has nothing in common with the first run: {self._pair.why_nothing()}")
        noise = distance.distances(sound, self._pair.weight_precision, self._pair.a.resolution).assign(
            **dict.fromkeys(COUNTS, 0.0)
        )
        noise = noise.join(sound[["step", *_TENSOR]]).groupby(["step", *_TENSOR], as_index=False).max()
        by_scope = noise.groupby(["step", "optimizer", "scope"])[columns]
        noise[columns] = np.fmax(noise[columns], by_scope.transform("median") * 3)
        for alike in (VALUES, UPDATES):
            noise[alike] = np.repeat(noise[alike].max(axis=1).to_numpy()[:, None], len(alike), axis=1)
        noise = pd.concat([self._so_far, noise], ignore_index=True)
        noise[columns] = noise.groupby(_TENSOR)[columns].cummax()
        self._so_far = noise.drop_duplicates(_TENSOR, keep="last")
        found = pairs[["step", *_TENSOR]].merge(noise, "left", ["step", *_TENSOR]).set_index(pairs.index)
        # Adam gives an element whose gradient is only noise a whole update, and a fused bias is a third such elements.
        found.loc[pairs["name"].isin(self._pair.a.vectors), UPDATES] *= 5
        return (_NOISE_FACTOR * found[columns]).clip(lower=_LEAST_NOISE)
