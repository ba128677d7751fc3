"""Which ranks' rows are shards or replicas of the same tensor, and the statistics of the whole tensors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema
from trainprobe.core.shards import IRREGULAR

TENSOR = ["attempt", "rank", "optimizer", "vpp_stage", "name"]
_NAME_KEYS = ["attempt", "optimizer", "vpp_stage", "name"]
_STEP_KEYS = ["attempt", "optimizer", "step"]


class ShardMap:
    """A map of how a run's parameters are sharded and replicated over its ranks.

    `table` has a row for each rank's parameter. Rows of the same whole tensor have the same number in the column
    `whole`, and replicas of the same shard have the same number in `replica_set`.
    """

    def __init__(self, run: RunTables, attempt: Any = None) -> None:
        table = run._all_attempts().tensors(attempt=attempt)
        since = table.groupby(TENSOR, sort=False)["step"].transform("min")
        table = table.assign(since=since).drop_duplicates(TENSOR, keep="last", ignore_index=True)
        table["full_shape"] = [
            tuple(full_shape or shape or ())
            for shape, full_shape in zip(table["shape"], table["full_shape"], strict=True)
        ]
        table["size"] = np.array([math.prod(shape or ()) for shape in table["shape"]], np.int64)
        table["full_size"] = np.array(list(map(math.prod, table["full_shape"])), np.int64)
        table["model_part"], table["shard"] = table["model_part"].fillna(""), table["shard"].fillna("")
        table["family"] = _sharing_groups(run, table)
        table["whole"] = table.groupby([*_NAME_KEYS, "model_part", "full_shape", "family"], sort=False).ngroup()
        table["replica_set"] = table.groupby(["whole", "shard"], sort=False).ngroup()
        # Unrelated tensors with the same name are told apart by the lowest rank that holds them.
        is_ambiguous = table.groupby([*_NAME_KEYS, "model_part"])["whole"].transform("nunique") > 1
        lowest_rank = table.groupby("whole")["rank"].transform("min")
        table["model_part"] = table["model_part"].where(~is_ambiguous, lowest_rank.map("rank {}".format))
        self.table = table

    def replicas(self) -> dict[int, dict[tuple[str, int, str], tuple[int, ...]]]:
        """Return, by rank, the tensors that have replicas on other ranks, each with all the ranks that hold it.

        The map must be of one attempt. A tensor's key is its optimizer, pipeline stage and name.
        """
        holders: dict[int, list[int]] = {}
        for replica_set, rank in zip(self.table["replica_set"].tolist(), self.table["rank"].tolist(), strict=True):
            holders.setdefault(replica_set, []).append(rank)
        interned_ranks: dict[tuple[int, ...], tuple[int, ...]] = {}
        holders_by_set = {
            set_id: interned_ranks.setdefault(key, key)
            for set_id, ranks in holders.items()
            if len(key := tuple(sorted(ranks))) > 1
        }
        result: dict[int, dict[Any, tuple[int, ...]]] = {}
        for replica_set, rank, *name in self.table[["replica_set", *TENSOR[1:]]].itertuples(index=False):
            if replica_set in holders_by_set:
                result.setdefault(rank, {})[tuple(name)] = holders_by_set[replica_set]
        return result

    def lacks_shards(self) -> bool:
        """Return whether any tensor has shards that no rank recorded."""
        sizes = self.table.drop_duplicates("replica_set").groupby("whole").agg({"size": "sum", "full_size": "first"})
        return bool((sizes["size"] < sizes["full_size"]).any())

    def described(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows with added columns that say which whole tensor, shard and replica set each belongs to."""
        facts = ["whole", "replica_set", "size", "full_size", "shard", "model_part"]
        return rows.merge(self.table[[*TENSOR, *facts]], "left", TENSOR)

    def merge(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Merge the ranks' rows of `stats` into rows of whole parameters. Activations and others stay per rank."""
        columns = [*rows.columns, "model_part", "partial", "replicas_differ"]
        rows = self.described(rows).assign(partial=False, replicas_differ=False).astype({"rank": "Int32"})
        sharded = rows["shard"].fillna("") != ""
        is_mergeable = rows["whole"].notna() & rows["call"].isna() & (~sharded | (rows["numel"] == rows["size"]))
        per_rank_rows = rows.assign(partial=sharded & rows["call"].isna() & (rows["numel"] > 1))[
            ~is_mergeable
        ]  # such as factored optimizer state
        rows = rows[is_mergeable].sort_values("rank", kind="stable")
        replica_set = rows.groupby(["step", "replica_set", "scope"], sort=False)
        rows = rows.assign(replicas_differ=rows["checksum"] != replica_set["checksum"].transform("first"))
        whole = _combine_shards(rows, (replica_set.cumcount() == 0).to_numpy())
        result = pd.concat([per_rank_rows.astype({"checksum": "Int64"}), whole]).sort_index()
        result["model_part"] = result["model_part"].where(result["model_part"] != "")
        return result.sort_values(_STEP_KEYS, kind="stable", ignore_index=True)[columns]


def _combine_shards(rows: pd.DataFrame, is_counted: Any) -> pd.DataFrame:
    """Return one row of statistics for each whole tensor, from the rows of its shards.

    `is_counted` is true for one row of each set of replicas.
    """
    codes = rows.groupby(["step", "whole", "scope"], sort=False).ngroup().to_numpy()
    firsts = np.unique(codes, return_index=True)[1]
    result: pd.DataFrame = rows.take(firsts)
    result["replicas_differ"] = np.bincount(codes, rows["replicas_differ"].to_numpy(float), len(firsts)) > 0
    rows, codes = rows[is_counted], codes[is_counted]

    def reduce_by_tensor(operation: Any, values: Any, start: Any) -> Any:
        """Reduce the shards' values with a NumPy ufunc to one value for each whole tensor."""
        out = np.full(len(firsts), start, np.asarray(values).dtype)
        with np.errstate(all="ignore"):
            operation.at(out, codes, np.asarray(values))
        return out

    def sum_by_tensor(column: str, unknown: Any = False) -> Any:
        """Sum an integer column over each tensor's shards.

        A sum is null where `unknown` is true or a value is missing, as in an imported run.
        """
        sums = reduce_by_tensor(np.add, rows[column].to_numpy(np.int64, na_value=0), 0)
        return pd.arrays.IntegerArray(sums, unknown | reduce_by_tensor(np.logical_or, rows[column].isna(), False))

    for column in ("numel", "nans", "infs", "zeros"):
        result[column] = sum_by_tensor(column).astype(rows[column].dtype)
    result["min"], result["max"] = (
        reduce_by_tensor(np.fmin, rows["min"], np.nan),
        reduce_by_tensor(np.fmax, rows["max"], np.nan),
    )
    shard_finite, finite = (
        (frame["numel"] - frame["nans"] - frame["infs"]).to_numpy(float, na_value=1) for frame in (rows, result)
    )
    means, norms = (np.where(shard_finite, rows[column], 0) for column in ("mean", "norm"))
    result["mean"] = np.where(
        finite, reduce_by_tensor(np.add, means * (shard_finite / np.maximum(finite[codes], 1)), 0.0), np.nan
    )
    result["norm"] = np.where(finite, reduce_by_tensor(np.hypot, norms, 0.0), np.nan)
    result["partial"] = (result["shard"] != "") & (result["numel"] != result["full_size"])
    irregular = reduce_by_tensor(np.logical_or, rows["shard"].str.startswith(IRREGULAR).to_numpy(bool), False)
    result["checksum"] = sum_by_tensor("checksum", result["partial"].to_numpy() | irregular)
    result["rank"] = pd.Series(pd.NA, result.index, "Int32")
    return result


def _sharing_groups(run: RunTables, table: pd.DataFrame) -> Any:
    """Return a group number for each row of `table`. Ranks with the same number hold the same tensor of that name.

    Where no training engine gives a tensor's placement, ranks share it if its first recorded checksums agree. That is
    so for a loop that all-reduces gradients itself, and not for a hand-made pipeline.
    """
    family = table["rank"].where(table["placement"].isna(), -1)
    for rows in _first_step_stats(run, table[table["placement"].isna()]):
        # Experts may start equal and rightly diverge, so only equal gradients show that they are shared.
        links = rows[~rows["name"].str.contains("expert", case=False) | (rows["scope"] == schema.GRAD)].copy()
        links["family"] = links.groupby([*_NAME_KEYS, "scope", "checksum"])["rank"].transform("min")
        varied = links["min"] != links["max"]
        joined = links[varied].groupby(TENSOR)["family"].min()
        if joined.groupby(_NAME_KEYS).nunique().max() == 1:  # then equal constant weights count as shared too
            joined = links[varied | (links["scope"] == schema.PARAM_PRE)].groupby(TENSOR)["family"].min()
        joined_family = table[TENSOR].merge(joined.reset_index(), "left", TENSOR)["family"]
        family = family.where(joined_family.isna() | (family < 0), joined_family)
    return family.astype(int)


def _first_step_stats(run: RunTables, table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield the rows of `stats` for the tensors in `table`, at the first step in which all their ranks had them."""
    starts = table.assign(since=table.groupby(_NAME_KEYS)["since"].transform("max"))
    for (attempt, optimizer, step), tensors in starts.groupby(["attempt", "optimizer", "since"]):
        if tensors["rank"].nunique() > 1:
            rows = run._all_attempts().stats(steps=int(step), attempt=int(attempt), optimizer=str(optimizer))  # type: ignore[call-overload]
            yield rows[rows["call"].isna()].merge(tensors[TENSOR], on=TENSOR)
