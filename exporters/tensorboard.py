"""TensorBoard's event files, with one event of scalars for each table and step.

The few fields are encoded here: TensorBoard's own writer checks each byte in Python, which a live run cannot afford.
"""

import math
import struct
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainprobe.core import schema
from trainprobe.exporters.files import RawFile
from trainprobe.kernels.crc import crc32c

_VALUES = {
    "stats": ("norm", "min", "max", "mean", "nans", "infs"),
    "signals": schema.SIGNAL_VALUES,
    "steps": ("loss", "lr", "grad_norm", "grad_norm_before_clip", "loss_scale", "duration_s"),
    "spectra": ("top_singular_value", "stable_rank"),
    "attention": ("max_logit", "entropy"),
}
TABLES = tuple(_VALUES)
_KEYS = ("optimizer", "scope", "name", "vpp_stage", "micro_step", "call", "item")
_LARGEST = 3.4028234663852886e38


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


@lru_cache(1 << 17)
def _head(column: str, optimizer: str, scope: str | None, name: str | None, *more: Any) -> bytes:
    """All of a `Summary.Value` but the four bytes of its number."""
    stage, micro_step, call, item = more
    marks = [("stage", stage), ("micro", micro_step), ("call", call), ("item", item != "0" and item)]
    words = [f"optimizer {optimizer}" * (optimizer != "0"), f"{scope}.{column}" if scope else column, name]
    tag = "/".join([*filter(None, words), *(f"{word} {value}" for word, value in marks if value)])
    return _field(1, _field(1, tag.encode()) + b"\x15\0\0\0\0")[:-4]


def _masked_crc(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _record(step: int, moment: float, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", moment) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def _scalars(name: str, table: pa.Table) -> Iterator[tuple[int, bytes]]:
    table = schema.decoded(table)
    keys = (table[key].to_pylist() if key in table.column_names else [None] * table.num_rows for key in _KEYS)
    rows = list(zip(table["step"].to_pylist(), zip(*keys, strict=True), strict=True))
    columns = [(column, table[column].to_pylist()) for column in _VALUES[name]]
    for index, (step, key) in enumerate(rows):
        values = [(column, cells[index]) for column, cells in columns if cells[index] or column not in ("nans", "infs")]
        if name == "stats" and values[-1][0] in ("nans", "infs"):  # with no finite element, a curve would just end
            values = [(column, math.nan if value is None else value) for column, value in values]
        if name == "steps":
            values += [(f"logged.{k}" if k in _VALUES[name] else k, v) for k, v in table["logged"][index].as_py() or ()]
        for column, value in (pair for pair in values if pair[1] is not None):
            yield step, _head(column, *key) + struct.pack("<f", value * math.inf if abs(value) > _LARGEST else value)


class EventFile:
    """One attempt of one rank. TensorBoard shows each folder as a run, and joins the files in it."""

    def __init__(self, folder: Path, attempt: int, rank: int, started: float | None = None) -> None:
        self._started = started or time.time()
        name = f"events.out.tfevents.{int(self._started)}.a{attempt:04d}"
        self._file = RawFile(folder / f"rank={rank}" / name, overwrite=True)
        self._file.write(_record(0, self._started, _field(3, b"brain.Event:2")))
        self._resumes = attempt > 0 and started is None  # an export has left out the steps that were taken again

    def write(self, tables: Mapping[str, pa.Table], times: Mapping[int, float] | None = None) -> None:
        for name in (name for name in TABLES if name in tables):
            steps: dict[int, list[bytes]] = {}
            for step, value in _scalars(name, tables[name]):
                steps.setdefault(step, []).append(value)
            for step, values in steps.items():
                moment = time.time() if times is None else times.get(step) or self._started
                if self._resumes:  # a session's start, at which TensorBoard drops what it has from this step on
                    self._resumes = False
                    self._file.write(_record(step, moment, _field(7, b"\x08\x01")))
                self._file.write(_record(step, moment, _field(5, b"".join(values))))

    def close(self) -> None:
        self._file.close()
