"""A note of the latest batch's shapes and integer ranges, kept in memory that outlasts a crash of the process."""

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

_SLOT_BYTES = 2048  # one slot holds the model's inputs, and another the DataLoader's batch
_FEWEST_SHOWN = 4  # the range of fewer labels would give them away
_INTEGERS = frozenset({"int64", "int32", "int16", "int8", "uint8"})


class NotedField(NamedTuple):
    """One tensor of the noted batch. `low` and `high` are its extremes, if it holds integers and they are known."""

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
    """Return the path of a writer's batch note, on this machine's own disk.

    A memory-mapped file on a shared disk could stall or crash the training.
    """
    return Path(tempfile.gettempdir(), f"trainprobe-{writer}.batch")


class BatchNote:
    """Describes the latest batch for a crash report. It is written for each batch, so it makes few calls."""

    def __init__(self) -> None:
        self._memory: Any = bytearray(2 * _SLOT_BYTES)
        self.calls = 0  # counts the model's calls, which show that a run is alive between its steps

    def keep_in(self, path: Path) -> None:
        """Move the note into a new memory-mapped file. If that cannot be created, the note stays in memory."""
        with (
            contextlib.suppress(OSError),
            open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file,
        ):
            file.write(bytes(self._memory))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 2 * _SLOT_BYTES)

    def of_model(self, fields: Sequence[tuple[str, tuple[int, ...], str, Any, Any]]) -> None:
        """Note the name, shape, dtype and integer range of each model input. Ranges still on a device are left out."""
        text = ""
        for name, shape, dtype, stats, _ in fields:
            is_known = dtype in _INTEGERS and stats.__class__ is np.ndarray
            text += f"{name!a}\t{shape}\t{dtype}\t{f'{stats[schema.MIN]}b{stats[schema.MAX]}' if is_known else ''}\n"
        self._memory[:_SLOT_BYTES] = f"{text:<{_SLOT_BYTES}.{_SLOT_BYTES}}".encode()

    def of_loader(self, shapes: Sequence[tuple[int, ...]], arrays: Sequence[Any]) -> None:
        """Note the shape, dtype and range of each tensor in a DataLoader's batch that holds integers on the host."""
        text = ""
        for index, (shape, values) in enumerate(zip(shapes, arrays, strict=True)):
            if values is not None:
                text += f"'item {index}'\t{shape}\t{values.dtype}\t{values.min()}n{values.max()}\n"
        self._memory[_SLOT_BYTES:] = f"{text:<{_SLOT_BYTES}.{_SLOT_BYTES}}".encode()

    def words(self) -> str:
        """Return the note as text for the user."""
        return words_in(bytes(self._memory))


def words_in(note: bytes) -> str:
    """Decode a note's bytes into text that describes the model's last input and the DataLoader's last batch."""
    model_text, loader_text = (
        ", ".join(map(str, _parse_slot(note[start : start + _SLOT_BYTES]))) for start in (0, _SLOT_BYTES)
    )
    parts = (
        f"the model was last given {model_text}" * bool(model_text),
        f"the loader's last batch had {loader_text}" * bool(loader_text),
    )
    return "; ".join(filter(None, parts))


def _parse_slot(slot: bytes) -> list[NotedField]:
    """Return the fields written in one slot of a note, skipping damaged lines."""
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
