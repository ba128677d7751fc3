"""Writing to files in ways that a crash or a fork cannot spoil."""

import contextlib
import os
import uuid
import zlib
from pathlib import Path

from trainprobe.exporters.layout import unfinished


class RawFile:
    """An unbuffered file. In a forked child it takes no more bytes, whatever a destructor sends it."""

    keeps_crc = False

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self.size = self.crc = self._synced = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("wb" if overwrite else "xb", buffering=0)
        self._pid = os.getpid()
        self.closed = False

    def write(self, data: bytes | memoryview) -> int:
        rest = memoryview(data).cast("B")
        length, self.crc = len(rest), zlib.crc32(rest, self.crc) if self.keeps_crc else 0
        while rest and not self._file.closed and os.getpid() == self._pid:
            rest = rest[self._file.write(rest) :]
        self.size += length
        return length

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        """Nothing is buffered."""

    def sync(self) -> None:
        if self._synced != self.size:
            os.fsync(self._file.fileno())
            self._synced = self.size

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def is_in_place(self) -> bool:
        """False once the file has been removed or replaced, which writes to it would not show."""
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        except OSError:  # on NFS, a file that another machine has removed is stale
            return False

    def close(self) -> None:
        """Close without telling pyarrow, whose writers complain from their destructors about a closed file."""
        with contextlib.suppress(OSError):
            self._file.close()

    def publish(self, path: Path) -> None:
        """Give the whole file its name. It is on the disk first, so that a power cut leaves no empty one."""
        os.fsync(self._file.fileno())
        self._file.close()
        os.replace(self.path, path)

    def discard(self) -> None:
        self.close()
        with contextlib.suppress(OSError):
            self.path.unlink()


def replace_file(path: Path, data: bytes) -> None:
    file = RawFile(unfinished(path.with_name(f"{path.name}.{uuid.uuid4().hex}")))
    try:
        file.write(data)
        file.publish(path)
    except BaseException:
        file.discard()
        raise
