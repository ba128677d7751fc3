"""The append-only log that holds rows from the moment they are written until their part is sealed.

A frame is a header, one Arrow IPC stream for each table that has rows, and an end mark. A reader takes
whole frames only, so it never sees half a step.
"""

import contextlib
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from trainprobe.core.schema import FORMAT_VERSION
from trainprobe.exporters.files import RawFile

OPEN_STEPS = "open_steps"  # rows of `steps` that may yet get logged values; a later copy replaces them

_START, _END = b"TPJF", b"FJPT"
_HEADER = struct.Struct("<4sII")  # start mark, format version, number of tables
_ENTRY = struct.Struct("<16sQ")  # table, length of its stream
_MOST_TABLES = 64


class NewerFormat(ValueError):
    """A file was written in a later format version than this release can read."""

    def __init__(self, version: object) -> None:
        super().__init__(
            f"it has format version {version}, and this trainprobe reads up to {FORMAT_VERSION}: upgrade trainprobe"
        )


class TornJournal(ValueError):
    """The journal ends inside a frame, as it does during a write or after a kill in the middle of one."""


def append(file: RawFile, tables: Mapping[str, pa.Table]) -> None:
    """Append the tables to a journal as one frame. If the write fails, cut the partial frame off and raise."""
    start = file.size
    streams = {name: _serialize(table) for name, table in tables.items()}
    entries = b"".join(_ENTRY.pack(name.encode(), stream.size) for name, stream in streams.items())
    try:
        file.write(_HEADER.pack(_START, FORMAT_VERSION, len(streams)) + entries)
        for stream in streams.values():
            file.write(stream)
        file.write(_END)
    except OSError:
        file.size = start
        with contextlib.suppress(OSError):
            file.truncate(start)
        raise


def _serialize(table: pa.Table) -> pa.Buffer:
    """Return a table as an Arrow IPC stream, in a buffer of exactly its size."""
    counter = pa.MockOutputStream()
    with pa.ipc.new_stream(counter, table.schema) as writer:
        writer.write_table(table)
    buffer = pa.allocate_buffer(counter.size(), memory_pool=pa.system_memory_pool())
    with pa.ipc.new_stream(pa.FixedSizeBufferWriter(buffer), table.schema) as writer:
        writer.write_table(table)
    return buffer


def frames(path: Path, wanted: set[str] | None = None) -> Iterator[dict[str, pa.Table]]:
    """Yield each frame of a journal as a dict of its `wanted` tables, or of all. Raise at a torn or damaged frame."""
    return (tables for tables, _ in frames_from(path, 0, wanted))


def frames_from(path: Path, offset: int, wanted: set[str] | None) -> Iterator[tuple[dict[str, pa.Table], int]]:
    """Yield a journal's frames from the byte `offset` on, as `frames` does, each with the offset of the next."""
    with path.open("rb") as file:
        size = file.seek(0, 2)
        position = file.seek(offset)
        while position < size:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise TornJournal
            mark, version, count = _HEADER.unpack(header)
            if mark != _START or count > _MOST_TABLES:
                raise ValueError(f"it is damaged from byte {position} on")
            if version > FORMAT_VERSION:
                raise NewerFormat(version)
            listing = file.read(count * _ENTRY.size)
            if len(listing) < count * _ENTRY.size:
                raise TornJournal
            entries = [(name.rstrip(b"\0").decode(), length) for name, length in _ENTRY.iter_unpack(listing)]
            if file.tell() + sum(length for _, length in entries) + len(_END) > size:
                raise TornJournal
            tables = {}
            for name, length in entries:
                if wanted is None or name in wanted:
                    tables[name] = pa.ipc.open_stream(file.read(length)).read_all()
                    tables[name].validate(full=True)
                else:
                    file.seek(length, 1)
            if file.read(len(_END)) != _END:
                raise ValueError(f"it is damaged from byte {position} on")
            position = file.tell()
            yield tables, position
