"""Writing TensorBoard's event files, with one event of scalars for each table and step.

TensorBoard's own writer checksums each byte in Python, which is too slow for a live run. So only its protobuf messages
are used.
"""

import math
import struct
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import google_crc32c
import pyarrow as pa

from trainprobe.core import schema
from trainprobe.exporters.base import Destination, Exporter
from trainprobe.exporters.files import RawFile

_SCALAR_COLUMNS = {
    "stats": ("norm", "min", "max", "mean", "nans", "infs"),
    "signals": schema.SIGNAL_VALUES,
    "steps": ("loss", "lr", "grad_norm", "grad_norm_before_clip", "loss_scale", "duration_s"),
    "spectra": ("top_singular_value", "stable_rank"),
    "attention": ("max_logit", "entropy"),
}
TABLES = tuple(_SCALAR_COLUMNS)
_TAG_COLUMNS = ("optimizer", "scope", "name", "vpp_stage", "micro_step", "call", "item")


class TensorBoardExporter(Exporter):
    """Writes a live run's scalars to an event file. After a failure, or if the file is removed, it starts a new one."""

    kind = "tensorboard"

    def open(self, destination: Destination) -> None:
        self._destination, self._file_count = destination, 0
        self._events: EventFile | None = None

    def write(self, table: str, rows: pa.Table) -> None:
        """Append the rows' scalars to the event file, starting a new file if there is none or it was removed."""
        if self._events is None or not self._events.file.is_in_place():
            self.close()
            folder, attempt, rank = (
                self._destination.folder / self.kind,
                self._destination.attempt,
                self._destination.rank,
            )
            self._events = EventFile(folder, attempt, rank, number=self._file_count)
            self._file_count += 1
        try:
            self._events.write(table, rows)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            events.file.close()


class EventFile:
    """An event file for one attempt of one rank. TensorBoard shows each rank's folder as a run, and joins its files."""

    def __init__(self, folder: Path, attempt: int, rank: int, started: float | None = None, number: int = 0) -> None:
        """Create the file. `started` is given when a stored run is exported, and `number` counts replacement files."""
        from tensorboard.compat.proto import (
            event_pb2,  # imported here, since protobuf takes memory that most runs need not spend
        )

        self._messages, self._started = event_pb2, started or time.time()
        name = f"events.out.tfevents.{int(self._started)}.a{attempt:04d}" + f".{number}" * (number > 0)
        self.file = RawFile(folder / f"rank={rank}" / name, overwrite=True)
        self._append(event_pb2.Event(wall_time=self._started, file_version="brain.Event:2"))
        # the export of a stored run has already left out the repeated steps
        self._must_mark_resume = attempt > 0 and started is None and not number

    def write(self, table: str, rows: pa.Table, times: Mapping[int, float] | None = None) -> None:
        """Append one event for each step, with the rows' scalars. `times` has each step's wall time; the default is
        now.
        """
        events: dict[int, Any] = {}
        for step, tag, value in _scalars(table, rows) if table in TABLES else ():
            if step not in events:
                moment = time.time() if times is None else times.get(step) or self._started
                events[step] = self._messages.Event(wall_time=moment, step=step)
            events[step].summary.value.add(tag=tag, simple_value=value)
        for step, event in events.items():
            if self._must_mark_resume:  # at a session's start, TensorBoard drops what it has from this step on
                self._must_mark_resume, start = False, {"status": self._messages.SessionLog.START}
                self._append(self._messages.Event(wall_time=event.wall_time, step=step, session_log=start))
            self._append(event)

    def _append(self, event: Any) -> None:
        """Write an event as a TFRecord: its length and its bytes, each followed by a checksum."""
        length = struct.pack("<Q", len(data := event.SerializeToString()))
        self.file.write(length + _masked_crc(length) + data + _masked_crc(data))


def _masked_crc(data: bytes) -> bytes:
    """Return the masked CRC-32C of `data`, as the TFRecord format stores it."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@lru_cache(1 << 17)
def _tag(column: str, optimizer: str, scope: str | None, name: str | None, *position: Any) -> str:
    """Return a scalar's TensorBoard tag, such as `grad.norm/fc.weight`, from its column and its row's keys."""
    stage, micro_step, call, item = position
    suffixes = [("stage", stage), ("micro", micro_step), ("call", call), ("item", item != "0" and item)]
    words = [f"optimizer {optimizer}" * (optimizer != "0"), f"{scope}.{column}" if scope else column, name]
    return "/".join([*filter(None, words), *(f"{word} {value}" for word, value in suffixes if value)])


def _scalars(name: str, table: pa.Table) -> Iterator[tuple[int, str, float]]:
    """Yield the step, tag and value of each scalar in a table's rows. NaN and Inf counts of zero are left out."""
    keys = (table[key].to_pylist() if key in table.column_names else [None] * table.num_rows for key in _TAG_COLUMNS)
    rows = list(zip(table["step"].to_pylist(), zip(*keys, strict=True), strict=True))
    columns = [(column, table[column].to_pylist()) for column in _SCALAR_COLUMNS[name]]
    for index, (step, key) in enumerate(rows):
        values = [(column, cells[index]) for column, cells in columns if cells[index] or column not in ("nans", "infs")]
        if name == "stats" and values[-1][0] in ("nans", "infs"):  # with no finite element, a curve would just end
            values = [(column, math.nan if value is None else value) for column, value in values]
        if name == "steps":
            values += [
                (f"logged.{logged_key}" if logged_key in _SCALAR_COLUMNS[name] else logged_key, logged_value)
                for logged_key, logged_value in table["logged"][index].as_py() or ()
            ]
        for column, value in (pair for pair in values if pair[1] is not None):
            yield step, _tag(column, *key), value
