"""Reads the rows that a run's earlier attempts recorded, for the rules that check a resume."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from trainprobe.core.schema.tables import TABLES, decoded

# takes a table's name, and the first and last step to read
Scan = Callable[[str, tuple[int, int] | None], Iterator[pa.Table]]


class EarlierRun:
    """The stored rows of a run's earlier attempts. They are read on demand, in the first steps after a resume."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan

    def rows(self, table: str, optimizer: str, first: int, last: int) -> dict[int, list[Any]]:
        """Return a table's rows for the steps from `first` to `last`, by step in order, as the table's row class.

        If several attempts recorded a step, the latest attempt's rows are returned.
        """
        row_class, by_step = TABLES[table].row, dict[int, tuple[int, list[Any]]]()

        def to_row_object(row: dict[str, Any]) -> Any:
            return (
                row_class._make(map(row.get, row_class._fields))
                if issubclass(row_class, tuple)
                else SimpleNamespace(**row)
            )

        for chunk in self._scan(table, (first, last)) if last >= max(first, 0) else ():
            steps = chunk["step"].to_pylist()
            if not (indices := [index for index, step in enumerate(steps) if first <= step <= last]):
                continue
            for row in decoded(chunk.slice(indices[0], indices[-1] - indices[0] + 1)).to_pylist():
                if row["optimizer"] == optimizer and first <= row["step"] <= last:
                    if row["attempt"] > by_step.get(row["step"], (-1,))[0]:
                        by_step[row["step"]] = row["attempt"], []
                    by_step[row["step"]][1].append(to_row_object(row))
        return {step: by_step[step][1] for step in sorted(by_step)}

    def steps(self, optimizer: str, first: int, last: int) -> dict[int, Any]:
        """Return the row of the `steps` table for each step from `first` to `last`, by step."""
        return {step: rows[-1] for step, rows in self.rows("steps", optimizer, first, last).items()}

    def last_step(self, optimizer: str) -> int | None:
        """Return the optimizer's last step in the latest attempt that recorded any, or None."""
        last: tuple[int, int] | None = None
        for chunk in self._scan("steps", None):
            columns = (chunk[name].to_pylist() for name in ("optimizer", "attempt", "step"))
            attempts_and_steps = [
                (attempt, step) for label, attempt, step in zip(*columns, strict=True) if label == optimizer
            ]
            last = max([*attempts_and_steps, *filter(None, [last])], default=None)
        return None if last is None else last[1]
