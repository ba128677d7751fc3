"""The shapes of the latest batch and the ranges of its integers, in memory that outlasts a crash of the process."""

import contextlib
import mmap
import os
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core import schema

_SLOT = 2048  # bytes, for the model's inputs and again for what the loader has handed out
_FEWEST_SHOWN = 4  # the range of fewer labels would give them away
_INTEGERS = frozenset({"int64", "int32", "int16", "int8", "uint8"})


class NotedField(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: str
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        is_shown = self.low is not None and self.high is not None and np.prod(self.shape) >= _FEWEST_SHOWN
        return f"{self.name} {self.dtype}{list(self.shape)}" + (
            f" from {self.low:.0f} to {self.high:.0f}" if is_shown else ""
        )


def note_path(writer: str) -> Path:
    """Return a file on this machine's own disk. A mapped file on a shared one could stall or crash the training."""
    return Path(tempfile.gettempdir(), f"trainprobe-{writer}.batch")


class BatchNote:
    """It is written for each batch, so it makes as few calls as it can."""

    def __init__(self) -> None:
        self._memory: Any = bytearray(2 * _SLOT)
        self.calls = 0  # of the model, which show that a run is alive between its steps

    def keep_in(self, path: Path) -> None:
        with (
            contextlib.suppress(OSError),
            open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file,
        ):
            file.write(bytes(self._memory))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 2 * _SLOT)

    def of_model(self, fields: Sequence[tuple[str, tuple[int, ...], str, Any, Any]]) -> None:
        """Take each field's name, shape, type and statistics. Those that are still on a device are left out."""
        text = ""
        for name, shape, dtype, stats, _ in fields:
            is_known = dtype in _INTEGERS and stats.__class__ is np.ndarray
            text += f"{name!a}\t{shape}\t{dtype}\t{f'{stats[schema.MIN]}b{stats[schema.MAX]}' if is_known else ''}\n"
        self._memory[:_SLOT] = f"{text:<{_SLOT}.{_SLOT}}".encode()

    def of_loader(self, shapes: Sequence[tuple[int, ...]], arrays: Sequence[Any]) -> None:
        """Take the shape of each tensor, with its elements if they are integers on the host."""
        text = ""
        for index, (shape, values) in enumerate(zip(shapes, arrays, strict=True)):
            if values is not None:
                text += f"'item {index}'\t{shape}\t{values.dtype}\t{values.min()}n{values.max()}\n"
        self._memory[_SLOT:] = f"{text:<{_SLOT}.{_SLOT}}".encode()

    def words(self) -> str:
        return words_in(bytes(self._memory))


def words_in(note: bytes) -> str:
    given, drawn = (", ".join(map(str, _fields_in(note[start : start + _SLOT]))) for start in (0, _SLOT))
    parts = f"the model was last given {given}" * bool(given), f"the loader's last batch had {drawn}" * bool(drawn)
    return "; ".join(filter(None, parts))


def _fields_in(slot: bytes) -> list[NotedField]:
    fields = []
    for line in slot.decode("ascii", "replace").split("\n")[:-1]:
        with contextlib.suppress(ValueError, struct.error):
            name, shape, dtype, extremes = line.split("\t")
            if "b" in extremes:  # the bits of two floats
                low, high = struct.unpack("2d", struct.pack("2q", *map(int, extremes.split("b"))))
            else:
                low, high = map(int, extremes.split("n")) if extremes else (None, None)
            fields.append(
                NotedField(
                    name[1:-1], [int(size) for size in shape.strip("()").split(",") if size.strip()], dtype, low, high
                )
            )
    return fields
