"""Writing to files in ways that a crash or a fork cannot spoil."""

import contextlib
import os
import uuid
import zlib
from pathlib import Path

from trainprobe.exporters.layout import unfinished


class RawFile:
    """An unbuffered file for writing. A forked child's writes to it, as from a destructor, are dropped."""

    # whether `crc` is kept as the CRC-32 of all bytes written
    keeps_crc = False

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self.size = self.crc = self._synced = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("wb" if overwrite else "xb", buffering=0)
        self._pid = os.getpid()
        self.closed = False

    def write(self, data: bytes | memoryview) -> int:
        """Write all of `data`, and return its length. In a forked child or after `close`, the bytes are dropped."""
        rest = memoryview(data).cast("B")
        length, self.crc = len(rest), zlib.crc32(rest, self.crc) if self.keeps_crc else 0
        while rest and not self._file.closed and os.getpid() == self._pid:
            rest = rest[self._file.write(rest) :]
        self.size += length
        return length

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        """Do nothing, since nothing is buffered."""

    def sync(self) -> None:
        """Call `fsync` if the file has grown since the last sync."""
        if self._synced != self.size:
            os.fsync(self._file.fileno())
            self._synced = self.size

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def is_in_place(self) -> bool:
        """Return whether this open file is still the one at its path. Writes to a removed file would not fail."""
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        except OSError:  # on NFS, a file that another machine has removed is stale
            return False

    def close(self) -> None:
        """Close the file, but leave `closed` False: pyarrow's writers complain of a closed file when destroyed."""
        with contextlib.suppress(OSError):
            self._file.close()

    def publish(self, path: Path) -> None:
        """Sync, close and rename the file to `path`. The sync comes first, so that a power cut leaves no empty file."""
        os.fsync(self._file.fileno())
        self._file.close()
        os.replace(self.path, path)

    def discard(self) -> None:
        """Close and delete the file."""
        self.close()
        with contextlib.suppress(OSError):
            self.path.unlink()


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file's content atomically, by writing a hidden file and renaming it."""
    file = RawFile(unfinished(path.with_name(f"{path.name}.{uuid.uuid4().hex}")))
    try:
        file.write(data)
        file.publish(path)
    except BaseException:
        file.discard()
        raise
