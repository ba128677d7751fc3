"""The base class of all exporters, built in or a user's own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Destination:
    """The run whose rows an exporter gets, as passed to `Exporter.open`.

    `folder` is the run's folder. `attempt` counts the starts into that folder from 0, and `rank` is this process's
    rank. The other fields are for the built-in exporters.
    """

    folder: Path
    attempt: int
    rank: int
    # the number of the part that an archive exporter writes
    part: int = 0
    # waits until the rows so far have been written and exported
    flush: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)


class Exporter:
    """The base class of an exporter, which gets every row of this rank, a few steps at a time.

    Override `write`, and `open` and `close` if you need them. Give an instance to `attach` in `format`. Set
    `only_tables` to the names of the tables that you want; by default, you get all.

    The methods run one at a time, in a thread that the exporter has to itself, so they never delay a step. An exporter
    that falls 64 MiB behind misses rows, and `Run.gaps` lists those steps.
    """

    kind: str = ""  # its name in settings and in the manifest; by default, that of its class
    only_tables: Collection[str] | None = None  # the tables that it is given; by default, all
    _closing_s: float = 0.0  # how much longer than other exporters it may take to close

    def open(self, destination: Destination) -> None:
        """Prepare for the rows of the run at `destination`. This is called once, before any rows.

        If it raises, no other method is called.
        """

    def write(self, table: str, rows: "pa.Table") -> None:
        """Handle new rows of the table named `table`. `rows` is a `pyarrow.Table` with the columns in docs/tables.md.

        Each row comes once. A row of `steps` comes when the next step has ended, since values can be logged to it until
        then. If this method raises, those rows are not given again, but later ones are.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Finish the export. This is called once, after the last rows, when the recording stops."""
