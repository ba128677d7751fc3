"""One of the runs that are compared: its whole-tensor rows in execution order, free of how it was sharded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis.launch import launch_facts
from trainprobe.analysis.shard_map import ShardMap
from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema
from trainprobe.core.schema.data import TRAINING

# Optimizers may have other labels in the other run. `turn` counts those that record the same tensor.
KEYS = ["step", "name", "scope", "rank", "micro_step", "call", "item", "turn"]
ROOT = "(model)"  # stands for the outermost module, which is named after its class
BUFFER = "buffer"  # as a scope
BEFORE, IN_PASS, AFTER_PASS, GRADIENT, STATE, AFTER = range(6)  # the phases of a step
PRECISIONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_CONSTANTS = [
    "optimizer_class",
    "group_lrs",
    "group_beta2s",
    "group_epsilons",
    "group_weight_decays",
    "backward_passes",
    "loss_scale",
]


class ComparedRun:
    """One run, prepared for comparison: its steps, modules, settings and whole-tensor rows."""

    def __init__(self, run: RunTables) -> None:
        self.run = run.history()
        self.shard_map = ShardMap(run)
        steps = self.run.steps()
        is_only_logged = steps["monitors"].map(lambda kinds: isinstance(kinds, list) and not kinds).astype(bool)
        steps = steps if is_only_logged.all() else steps[~is_only_logged]  # the schedule has left those out
        self.steps = steps.drop_duplicates(["optimizer", "step"]).set_index(["optimizer", "step"]).sort_index()
        self.ranks = int(steps["rank"].nunique())
        table = self.shard_map.table
        self.aliases = {
            name: list(aliases or ()) for name, aliases in zip(table["name"], table["aliases"], strict=True)
        }
        self.vectors = set(table.loc[table["full_shape"].map(len) == 1, "name"])
        places = table.drop_duplicates(["model_part", "vpp_stage", "name"])
        self._repeated_names = set(places.loc[places.duplicated("name"), "name"])
        self._has_training_engine = bool(table["placement"].fillna("").str.contains("ZeRO|Megatron").any())
        dtypes = table.loc[table["trainable"].fillna(True).astype(bool), "dtype"]
        self.precision = max((PRECISIONS[dtype] for dtype in set(dtypes) if dtype in PRECISIONS), default=2.0**-23)
        self._positions = table.groupby("name")["position"].min().astype(float)
        self._rounds = _rounds(self.steps)
        self.is_whole = not (run.problems or any(manifest.get("changes") for manifest in run._folder.manifests()))
        self.rows_a_step = max(8 * len(table), 1)
        self.resolution = float(run.manifest.get("resolution", 0.0))  # of an import whose numbers were rounded
        self.has_stats = any(rows.num_rows for rows in self.run._scan_encoded("stats", ()))
        self.on_cpu = bool(table["device"].dropna().str.lower().str.startswith("cpu").all())
        self.untrained = set(table.loc[table["group"].isna() & ~table["trainable"].fillna(True).astype(bool), "name"])
        self.modules = self._lowest_rank_rows(self.run.modules()).drop_duplicates("name").set_index("name")
        classes = (*self.steps["optimizer_class"].dropna().unique(), *self.modules["kind"].unique())
        self.is_of_mindspore = any(name.startswith("mindspore.") for name in classes)
        roots = [
            name
            for name, module in self.modules.iterrows()
            if module["is_root"] and module["kind"].endswith(f".{name}")
        ]
        self.root = roots[0] if len(roots) == 1 else None
        self.modules = self.modules.rename({self.root: ROOT})

    def _lowest_rank_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[rows["rank"] == rows["rank"].min()] if len(rows) else rows

    def of_step(self, table: str, step: int) -> pd.DataFrame:
        """Return a table's rows for one step, from the lowest rank only."""
        return self._lowest_rank_rows(self.run._frame(table, step, None, None))

    def facts(self) -> dict[str, Any]:
        """Return the run's settings, environment, versions and optimizer hyperparameters, as one flat dict."""
        manifest, table = next(iter(self.run._folder.manifests()[-1:]), self.run.manifest), self.shard_map.table
        facts = launch_facts(manifest)
        facts |= {key: sorted(set(table[key].dropna())) for key in ("dtype", "device", "placement")}
        for key, value in self.steps[_CONSTANTS].iloc[0].items() if len(self.steps) else ():
            is_list = isinstance(value, list)
            facts[str(key)] = (
                [number and float(f"{number:.6g}") for number in value]
                if is_list
                else None
                if pd.isna(value)
                else str(value)
            )
        return facts

    def facts_of_passes(self, step: int) -> dict[str, Any]:
        """Return a step's training mode, batch shapes and dtypes, and loss settings, each None if not recorded."""
        batches, losses = self.of_step("batches", step), self.of_step("losses", step)
        batches = batches[batches["phase"] == TRAINING]
        modes = [*self.modules["training"].dropna()] or [*batches["training_mode"]]
        modes = modes or [*~self.of_step("steps", step)["eval_mode"].dropna()]
        first = batches[batches["call"] == batches["call"].min()]
        facts = {
            "training_mode": all(modes) if len(set(modes)) == 1 else "in part" if modes else None,
            "batch_shapes": first["shape"].tolist() or None,
            "batch_dtypes": first["dtype"].tolist() or None,
        }
        return facts | {
            f"loss_{key}": next(iter(losses[key].dropna()), None) for key in ("kind", "reduction", "weight")
        }

    def rows(self, steps: Sequence[int]) -> pd.DataFrame:
        """Return the statistics of whole tensors and buffers in these steps, with columns that give their execution
        order.
        """
        rows = self.shard_map.merge(self.run.stats(steps=steps))
        if len(buffers := self.run.buffers(steps=steps)):
            buffers = buffers.assign(scope=BUFFER, partial=False).astype({"checksum": "Int64"})
            rows = pd.concat([rows, buffers], ignore_index=True)
        rows = rows.merge(
            self._update_sizes(steps), "left", ["optimizer", "step", "model_part", "vpp_stage", "name", "scope"]
        )
        self._add_clip_factor(rows)
        _add_norm_change(rows, self.vectors)
        in_call = rows["call"].notna().to_numpy()
        phases = {schema.PARAM_PRE: BEFORE, BUFFER: AFTER_PASS, schema.GRAD: GRADIENT, schema.PARAM_POST: AFTER}
        rows["phase"] = np.where(in_call, IN_PASS, rows["scope"].map(phases).fillna(STATE))
        rows["round"], position = rows["optimizer"].map(self._rounds), np.arange(len(rows))
        if len(self._rounds) > 1:  # their parameters may lie among each other
            position = np.where(in_call, 0, rows["name"].map(self._positions).fillna(0)) * len(rows) + position
        rows["order"] = np.where(rows["phase"] == GRADIENT, -position, position)  # backward starts at the last layer
        inputs = rows.loc[rows["scope"] == schema.INPUT, "name"]
        if self.root is not None:
            rows["name"] = rows["name"].replace(self.root, ROOT)
        elif not len(self.modules) and len(inputs) and "." not in inputs.iloc[0] and inputs.iloc[0][:1].isupper():
            rows["name"] = rows["name"].replace(inputs.iloc[0], ROOT)
        if self._repeated_names:
            qualified_names = rows["model_part"].fillna("") + rows["vpp_stage"].map("/{}/".format) + rows["name"]
            rows["name"] = qualified_names.where(rows["name"].isin(self._repeated_names), rows["name"])
        rows["item"] = rows["item"].fillna("")
        for column in ("rank", "micro_step", "call"):
            rows[column] = rows[column].fillna(-1).astype(int)
        rows["numel"] = rows["numel"].astype(float)
        rows = rows.drop_duplicates(["optimizer", *KEYS[:-1]], keep="last")
        return rows.assign(turn=rows.groupby(KEYS[:-1]).cumcount() if len(self._rounds) > 1 else 0)

    def _update_sizes(self, steps: Sequence[int]) -> pd.DataFrame:
        """Return each whole parameter's update norm and Adam update RMS in these steps, combined over its shards."""
        rows = self.shard_map.described(self.run.signals(steps=steps)).drop_duplicates(["step", "replica_set"])
        rows = rows.assign(
            scope=schema.PARAM_POST,
            update_norm=rows["update_norm"] ** 2,
            adam_update_rms=rows["adam_update_rms"] ** 2 * rows["size"] / rows["full_size"],
            sampled=rows["sampled"].astype(float),
        )
        keys, values = (
            ["optimizer", "step", "model_part", "vpp_stage", "name", "scope"],
            ["update_norm", "adam_update_rms"],
        )
        sums: pd.DataFrame = rows.groupby(keys, as_index=False)[[*values, "sampled"]].sum(min_count=1)
        sums[values] = np.sqrt(sums[values])
        return sums.assign(model_part=sums["model_part"].where(sums["model_part"] != ""))

    def _add_clip_factor(self, rows: pd.DataFrame) -> None:
        """Add the column `clip_factor`: what clipping has multiplied each gradient by, and 1 for other rows."""
        is_gradient = rows["scope"] == schema.GRAD
        keys = pd.MultiIndex.from_frame(rows[["optimizer", "step"]])
        before, after = (
            self.steps[key].reindex(keys).to_numpy(float, na_value=np.nan)
            for key in ("grad_norm_before_clip", "grad_norm")
        )
        if self._has_training_engine:  # the engine's norm before clipping is that of the whole model
            after = np.sqrt(
                (rows["norm"] ** 2).where(is_gradient).groupby([rows["optimizer"], rows["step"]]).transform("sum")
            )
        with np.errstate(all="ignore"):
            rows["clip_factor"] = np.where(is_gradient, after / before, 1.0)


def _add_norm_change(rows: pd.DataFrame, vectors: set[str]) -> None:
    """Add the column `norm_change`: by how much the update has changed each weight's norm.

    That shows the part of an update that is along the weights, as weight decay is. A vector's is too noisy to use.
    """
    keys = ["optimizer", "step", "rank", "model_part", "vpp_stage", "name"]
    before = rows["norm"].where(rows["scope"] == schema.PARAM_PRE)
    before = before.groupby([rows[key] for key in keys], dropna=False).transform("first")
    rows["norm_change"] = (rows["norm"] - before).where(
        (rows["scope"] == schema.PARAM_POST) & ~rows["name"].isin(vectors)
    )


def _rounds(steps: pd.DataFrame) -> dict[str, int]:
    """Return, for each optimizer, how many others step before its gradients are computed, as in a GAN."""
    last = steps[steps.index.get_level_values("step") == steps.reset_index().groupby("optimizer")["step"].max().min()]
    ended, duration, compute = (
        last[key].to_numpy(float, na_value=np.nan) for key in ("time", "duration_s", "compute_s")
    )
    gradient_times = dict(zip(last.index.get_level_values("optimizer"), ended - duration + compute, strict=True))
    return {label: int((ended < gradient_times.get(label, np.nan)).sum()) for label in steps.index.unique("optimizer")}
