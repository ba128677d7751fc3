"""The decoded rows of one step. Rows of `stats` and `signals` stay in arrays from the kernel to the file."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int32s, Int64s
from trainprobe.core.schema.steps import OpenRow, StepRow
from trainprobe.core.schema.tensors import TensorRow
from trainprobe.core.text import storable

Details = Mapping[str, Sequence[Any]]  # the rows of the smaller tables, by table name
CALL_KEYS = ("vpp_stage", "name", "scope", "micro_step", "call", "item")  # the rows of an array of keys


class Labels:
    """Assigns integer codes to the strings of one column, so that rows need hold no string."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._codes: dict[str, int] = {}
        self._lock = threading.RLock()

    def code(self, text: str) -> int:
        """Return the integer code of a string, assigning the next one if the string is new."""
        if text not in self._codes:
            with self._lock:
                if text not in self._codes:
                    self.texts.append(storable(text))
                    self._codes[text] = len(self.texts) - 1
        return self._codes[text]

    def codes(self, texts: Iterable[str]) -> Int32s:
        return np.array([self.code(text) for text in texts], np.int32)


@dataclass(frozen=True)
class Vocabulary:
    """The string codes of each dictionary-encoded column."""

    optimizers: Labels = field(default_factory=Labels)
    names: Labels = field(default_factory=Labels)
    scopes: Labels = field(default_factory=Labels)
    items: Labels = field(default_factory=Labels)


@dataclass(frozen=True)
class CallStats:
    """The rows of `stats` that come from calls of modules or collectives, in the order in which they ran."""

    keys: Int32s  # CALL_KEYS, with -1 for null
    stats: Int64s

    def __len__(self) -> int:
        return int(self.keys.shape[1])

    @staticmethod
    def of(keys: Sequence[tuple[int, ...]], stats: Sequence[Int64s]) -> "CallStats":
        """Build the arrays from one key tuple and one vector of statistics for each row."""
        return CallStats(
            np.array(keys, np.int32).reshape(-1, len(CALL_KEYS)).T.copy(),
            np.array(stats, np.int64).reshape(-1, len(schema.STAT_VALUES)).T.copy(),
        )


def stat_values(stats: Int64s) -> list[list[Any]]:
    """Convert an array of statistics to a Python list for each of `schema.STAT_VALUES`, with None for null."""
    columns: list[list[Any]] = stats.tolist()
    floats = stats[schema.MIN : schema.NANS].view(np.float64)
    columns[schema.MIN : schema.NANS] = np.where(np.isnan(floats), None, floats).tolist()  # type: ignore[call-overload]
    return columns


NO_CALL_STATS = CallStats.of([], [])
NO_SIGNALS = NO_CALL_STATS.keys[:2], np.empty((len(schema.SIGNAL_VALUES), 0)), np.empty(0, np.int64)


@dataclass(slots=True)
class StepBatch:
    """All decoded rows of one step. Each array has one column for each row of its table."""

    open_row: OpenRow
    tensors: Sequence[TensorRow]
    stat_keys: Int32s  # vpp_stage, name, scope
    stats: Int64s  # schema.STAT_VALUES, floats as their bits and NaN for null
    signal_keys: Int32s  # vpp_stage, name
    signals: Floats  # schema.SIGNAL_VALUES, NaN for null
    sampled: Int64s
    pass_stats: CallStats = NO_CALL_STATS
    details: Details = field(default_factory=dict)
    collective_stats: CallStats = NO_CALL_STATS  # read only by the rules that compare ranks
    unfinished: bool = False  # whether no update has come yet, so that there are only rows of passes
    is_last: bool = False  # whether no update will ever come

    @staticmethod
    def of_passes(row: OpenRow, pass_stats: CallStats, details: Details, is_last: bool = True) -> "StepBatch":
        """Build a batch that holds only the rows of passes that no update has followed."""
        keys, stats = NO_CALL_STATS.keys[:3], NO_CALL_STATS.stats
        return StepBatch(row, (), keys, stats, *NO_SIGNALS, pass_stats, details, unfinished=True, is_last=is_last)

    @property
    def row(self) -> StepRow:
        """The step's row in the table `steps`."""
        return self.open_row.row

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that the batch takes."""
        rows = self.stats.shape[1] + self.pass_stats.stats.shape[1] + self.collective_stats.stats.shape[1]
        size = 2048 + 96 * rows + 64 * self.sampled.size + 512 * sum(map(len, self.details.values()))
        for row in self.details.get("batches", ()):
            size += 0 if row.samples is None else 8 * len(row.samples)
        return size


@dataclass(frozen=True)
class Gap:
    """A range of steps that were due but are missing, either entirely or (with `name`) for one tensor."""

    optimizer: str
    first_step: int
    last_step: int
    reason: str
    name: str | None = None
