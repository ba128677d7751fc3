"""Which rows of different ranks are parts or replicas of one tensor, and their whole-tensor values."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema
from trainprobe.core.shards import IRREGULAR

TENSOR = ["attempt", "rank", "optimizer", "vpp_stage", "name"]
_NAME = ["attempt", "optimizer", "vpp_stage", "name"]
_STEP = ["attempt", "optimizer", "step"]


class ShardMap:
    """`table` has a row for each rank's parameter. The parts of one share `whole`, and replicas `replica_set`."""

    def __init__(self, run: RunTables, attempt: Any = None) -> None:
        table = run._everything().tensors(attempt=attempt)
        since = table.groupby(TENSOR, sort=False)["step"].transform("min")
        table = table.assign(since=since).drop_duplicates(TENSOR, keep="last", ignore_index=True)
        table["full_shape"] = [tuple(b or a or ()) for a, b in zip(table["shape"], table["full_shape"], strict=True)]
        table["size"] = np.array([math.prod(shape or ()) for shape in table["shape"]], np.int64)
        table["full_size"] = np.array(list(map(math.prod, table["full_shape"])), np.int64)
        table["model_part"], table["shard"] = table["model_part"].fillna(""), table["shard"].fillna("")
        table["family"] = _families(run, table)
        table["whole"] = table.groupby([*_NAME, "model_part", "full_shape", "family"], sort=False).ngroup()
        table["replica_set"] = table.groupby(["whole", "shard"], sort=False).ngroup()
        # Tensors of one name that nothing joins are told apart by their lowest rank.
        several = table.groupby([*_NAME, "model_part"])["whole"].transform("nunique") > 1
        lowest = table.groupby("whole")["rank"].transform("min")
        table["model_part"] = table["model_part"].where(~several, lowest.map("rank {}".format))
        self.table = table

    def replicas(self) -> dict[int, dict[tuple[str, int, str], tuple[int, ...]]]:
        """For each rank of one attempt, its tensors that others hold too, with all the ranks that do."""
        holders: dict[int, list[int]] = {}
        for replica_set, rank in zip(self.table["replica_set"].tolist(), self.table["rank"].tolist(), strict=True):
            holders.setdefault(replica_set, []).append(rank)
        sets: dict[tuple[int, ...], tuple[int, ...]] = {}
        shared = {p: sets.setdefault(key, key) for p, ranks in holders.items() if len(key := tuple(sorted(ranks))) > 1}
        result: dict[int, dict[Any, tuple[int, ...]]] = {}
        for replica_set, rank, *name in self.table[["replica_set", *TENSOR[1:]]].itertuples(index=False):
            if replica_set in shared:
                result.setdefault(rank, {})[tuple(name)] = shared[replica_set]
        return result

    def lacks_shards(self) -> bool:
        sizes = self.table.drop_duplicates("replica_set").groupby("whole").agg({"size": "sum", "full_size": "first"})
        return bool((sizes["size"] < sizes["full_size"]).any())

    def described(self, rows: pd.DataFrame) -> pd.DataFrame:
        facts = ["whole", "replica_set", "size", "full_size", "shard", "model_part"]
        return rows.merge(self.table[[*TENSOR, *facts]], "left", TENSOR)

    def merge(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Rows of `stats`, with those of parameters merged. The others stay each rank's own."""
        columns = [*rows.columns, "model_part", "partial", "replicas_differ"]
        rows = self.described(rows).assign(partial=False, replicas_differ=False).astype({"rank": "Int32"})
        sharded = rows["shard"].fillna("") != ""
        joins = rows["whole"].notna() & rows["call"].isna() & (~sharded | (rows["numel"] == rows["size"]))
        own = rows.assign(partial=sharded & rows["call"].isna() & (rows["numel"] > 1))[
            ~joins
        ]  # such as state that is factored
        rows = rows[joins].sort_values("rank", kind="stable")
        replica_set = rows.groupby(["step", "replica_set", "scope"], sort=False)
        rows = rows.assign(replicas_differ=rows["checksum"] != replica_set["checksum"].transform("first"))
        whole = _added(rows, (replica_set.cumcount() == 0).to_numpy())
        result = pd.concat([own.astype({"checksum": "Int64"}), whole]).sort_index()
        result["model_part"] = result["model_part"].where(result["model_part"] != "")
        return result.sort_values(_STEP, kind="stable", ignore_index=True)[columns]


def _added(rows: pd.DataFrame, counts: Any) -> pd.DataFrame:
    """One row for each whole tensor, from the rows that count."""
    codes = rows.groupby(["step", "whole", "scope"], sort=False).ngroup().to_numpy()
    firsts = np.unique(codes, return_index=True)[1]
    result: pd.DataFrame = rows.take(firsts)
    result["replicas_differ"] = np.bincount(codes, rows["replicas_differ"].to_numpy(float), len(firsts)) > 0
    rows, codes = rows[counts], codes[counts]

    def reduced(operation: Any, values: Any, start: Any) -> Any:
        out = np.full(len(firsts), start, np.asarray(values).dtype)
        with np.errstate(all="ignore"):
            operation.at(out, codes, np.asarray(values))
        return out

    def total(column: str, unknown: Any = False) -> Any:
        """An imported run lacks some columns."""
        sums = reduced(np.add, rows[column].to_numpy(np.int64, na_value=0), 0)
        return pd.arrays.IntegerArray(sums, unknown | reduced(np.logical_or, rows[column].isna(), False))

    for column in ("numel", "nans", "infs", "zeros"):
        result[column] = total(column).astype(rows[column].dtype)
    result["min"], result["max"] = reduced(np.fmin, rows["min"], np.nan), reduced(np.fmax, rows["max"], np.nan)
    own, finite = ((f["numel"] - f["nans"] - f["infs"]).to_numpy(float, na_value=1) for f in (rows, result))
    means, norms = (np.where(own, rows[column], 0) for column in ("mean", "norm"))
    result["mean"] = np.where(finite, reduced(np.add, means * (own / np.maximum(finite[codes], 1)), 0.0), np.nan)
    result["norm"] = np.where(finite, reduced(np.hypot, norms, 0.0), np.nan)
    result["partial"] = (result["shard"] != "") & (result["numel"] != result["full_size"])
    irregular = reduced(np.logical_or, rows["shard"].str.startswith(IRREGULAR).to_numpy(bool), False)
    result["checksum"] = total("checksum", result["partial"].to_numpy() | irregular)
    result["rank"] = pd.Series(pd.NA, result.index, "Int32")
    return result


def _families(run: RunTables, table: pd.DataFrame) -> Any:
    """Where no engine says that a tensor is replicated, ranks hold one tensor if their first rows show it.

    That is so for a loop that reduces gradients itself, and not for a pipeline that is made by hand.
    """
    family = table["rank"].where(table["placement"].isna(), -1)
    for rows in _first_rows(run, table[table["placement"].isna()]):
        # Experts that began alike may rightly part, so only equal gradients join those.
        links = rows[~rows["name"].str.contains("expert", case=False) | (rows["scope"] == schema.GRAD)].copy()
        links["family"] = links.groupby([*_NAME, "scope", "checksum"])["rank"].transform("min")
        varied = links["min"] != links["max"]
        joined = links[varied].groupby(TENSOR)["family"].min()
        if joined.groupby(_NAME).nunique().max() == 1:  # then the constant ones, too, are alike for a reason
            joined = links[varied | (links["scope"] == schema.PARAM_PRE)].groupby(TENSOR)["family"].min()
        found = table[TENSOR].merge(joined.reset_index(), "left", TENSOR)["family"]
        family = family.where(found.isna() | (family < 0), found)
    return family.astype(int)


def _first_rows(run: RunTables, table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    starts = table.assign(since=table.groupby(_NAME)["since"].transform("max"))
    for (attempt, optimizer, step), some in starts.groupby(["attempt", "optimizer", "since"]):
        if some["rank"].nunique() > 1:
            rows = run._everything().stats(steps=int(step), attempt=int(attempt), optimizer=str(optimizer))  # type: ignore[call-overload]
            yield rows[rows["call"].isna()].merge(some[TENSOR], on=TENSOR)
