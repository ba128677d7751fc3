"""Reading Parquet files, with filters pushed down and damage reported."""

import threading
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainprobe.core.schema import FORMAT_VERSION
from trainprobe.exporters.parquet import CHECKSUM_KEY, VERSION_KEY
from trainprobe.exporters.store.journal import NewerFormat

_MOST_THREADS = 8


def count_rows(path: Path) -> int:
    """Return a Parquet file's number of rows. Raise if its footer is damaged, or it is foreign or of a newer format."""
    with pq.ParquetFile(path) as file:
        _check_version_and_columns(file)
        return int(file.metadata.num_rows)


def checksum_holds(path: Path) -> bool:
    """Return whether a file's bytes match the CRC-32 in its footer. Return False if it has none or is of a newer
    format.
    """
    footer, crc = pq.read_metadata(path), 0
    if (expected := (footer.metadata or {}).get(CHECKSUM_KEY)) is None or _is_newer(footer):
        return False
    bytes_left, buffer = path.stat().st_size - footer.serialized_size - 8, memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while bytes_left > 0 and (length := file.readinto(buffer[:bytes_left])):
            crc, bytes_left = zlib.crc32(buffer[:length], crc), bytes_left - length
    return bool(expected == b"%d" % crc)


def is_sound(path: Path) -> bool:
    """Return whether no page of a Parquet file is damaged. Raise if its footer is, or it is of a newer format."""
    faults: list[str] = []
    if not checksum_holds(path):
        deque(read_groups(path, None, faults), 0)
    return not faults


def _is_newer(footer: pq.FileMetaData) -> bool:
    """Return whether a file was written in a later format version than this release can read."""
    return int((footer.metadata or {}).get(VERSION_KEY, 0)) > FORMAT_VERSION


def _check_version_and_columns(file: pq.ParquetFile) -> None:
    """Raise `NewerFormat` for a file of a later format, and ValueError for one that is no trainprobe table."""
    if _is_newer(file.metadata):
        raise NewerFormat(int(file.metadata.metadata[VERSION_KEY]))
    if not {"attempt", "optimizer", "step"} <= set(file.schema_arrow.names):
        raise ValueError("it lacks the columns of a trainprobe table")


def read_groups(
    path: Path,
    steps: tuple[int, int] | None,
    faults: list[str],
    columns: Collection[str] | None = None,
    first_row: int = 0,
) -> Iterator[pa.Table]:
    """Yield a file's row groups from `first_row` on, skipping those outside `steps`, a first and a last step.

    Only `columns` are read, if they are given. A damaged group is left out and noted in `faults`.
    """
    footer, local = pq.read_metadata(path), threading.local()
    names = footer.schema.names
    dictionary_columns = [name for name in ("optimizer", "name", "scope", "item") if name in names]
    starts = list(accumulate((footer.row_group(i).num_rows for i in range(footer.num_row_groups)), initial=0))
    opened: list[pq.ParquetFile] = []

    def file() -> pq.ParquetFile:
        """Return the calling thread's own handle of the Parquet file, which is opened on first use."""
        if not hasattr(local, "file"):
            local.file = pq.ParquetFile(
                path, metadata=footer, read_dictionary=dictionary_columns, page_checksum_verification=True
            )
            opened.append(local.file)
        return local.file

    def step_range_of(index: int) -> tuple[int, int] | None:
        """Return a row group's first and last step from its statistics, or None if it has none."""
        statistics = footer.row_group(index).column(names.index("step")).statistics
        return (statistics.min, statistics.max) if statistics is not None and statistics.has_min_max else None

    def read(index: int) -> pa.Table | str:
        """Return a row group's rows from `first_row` on, or a sentence that says that it is damaged."""
        try:
            return file().read_row_group(index, wanted, use_threads=False).slice(max(first_row - starts[index], 0))
        except (OSError, pa.ArrowException):
            where = "" if (span := step_range_of(index)) is None else f" of steps {span[0]} to {span[1]}"
            return f"{footer.row_group(index).num_rows} rows{where} are damaged"

    try:
        _check_version_and_columns(file())
        wanted = None if columns is None else [name for name in file().schema_arrow.names if name in columns]
        spans = ((index, steps and step_range_of(index)) for index, end in enumerate(starts[1:]) if end > first_row)
        chosen = [i for i, span in spans if not (steps and span) or (span[1] >= steps[0] and span[0] <= steps[1])]
        for result in _prefetching_map(read, chosen):
            if isinstance(result, str):
                faults.append(result)
            else:
                yield result
    finally:
        for handle in opened:
            handle.close()


def _prefetching_map(work: Callable[[int], Any], items: list[int]) -> Iterator[Any]:
    """Yield `work(item)` for each item in order, while a thread pool computes the next few results."""
    if len(items) < 3:
        yield from map(work, items)
        return
    threads = min(pa.cpu_count(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        running = deque(pool.submit(work, item) for item in items[: 2 * threads])
        for item in items[2 * threads :]:
            yield running.popleft().result()
            running.append(pool.submit(work, item))
        yield from (future.result() for future in running)
