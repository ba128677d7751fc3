"""What an exporter is. The built-in ones and users' own have the same base."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Destination:
    folder: Path  # the run's
    attempt: int
    rank: int
    part: int = 0
    flush: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)  # waits for the rows so far


class Exporter:
    """Gets every row of one rank, a few steps at a time. Its methods run in a thread of its own, one at a time."""

    kind: str = ""  # its name in settings and in the manifest; by default, that of its class
    only_tables: Collection[str] | None = None  # those that it is given; by default, all
    _closing_s: float = 0.0  # how much longer than other exporters it may take to close

    def open(self, destination: Destination) -> None:
        """Called once, before any rows."""

    def write(self, table: str, rows: "pa.Table") -> None:
        """`rows` has the columns of docs/tables.md."""
        raise NotImplementedError

    def close(self) -> None:
        """There are no more rows."""
