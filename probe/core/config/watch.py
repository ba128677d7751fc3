"""Noticing edits of a live run's config file.

A thread reads the file, and a step waits for it only briefly, so a file system that hangs does not hold up training.
"""

import queue
import threading
from typing import Any

from trainprobe.core.config.files import read_bytes
from trainprobe.core.config.settings import ConfigFile, file_values
from trainprobe.core.errors import SettingsError, warn

_PATIENCE_S = 0.05
_TOLERATED_ABSENCES = 10  # an editor may remove or empty the file before it writes it


class ConfigWatch:
    def __init__(self, file: ConfigFile) -> None:
        """Reads a config file again during a run, and reports which settings were edited."""
        self._file = file
        self._last_content: bytes | str | None = None
        self._accepted_values = self._new_values = file.values
        self._absences = 0
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()
        self._is_read_pending = False
        self._thread: threading.Thread | None = None

    def close(self) -> None:
        """Have the reading thread end."""
        self._requests.put(False)

    def _serve_reads(self) -> None:
        """Answer each request with the file's bytes or an error message, until closed. This is the thread's loop."""
        while self._requests.get():
            try:
                self._answers.put(read_bytes(self._file.path))
            except SettingsError as error:
                self._answers.put(str(error))

    def edits(self) -> dict[str, Any]:
        """Return the settings that differ from the last accepted file, with None for one that was removed.

        A setting that was also given as a keyword is left out with a warning. A bad file raises `SettingsError`.
        """
        data, self._new_values = self._read_with_timeout(), self._accepted_values
        absent = isinstance(data, str) or (data is not None and not data.strip())
        self._absences = self._absences + 1 if absent else 0
        if data is None or data == self._last_content or 0 < self._absences < _TOLERATED_ABSENCES:
            return {}
        was_read, self._last_content = self._last_content is not None, data
        if isinstance(data, str):
            raise SettingsError(data)
        self._new_values = file_values(self._file.path, data, quiet=not was_read)
        keys = [
            key
            for key in self._new_values | self._accepted_values
            if self._new_values.get(key) != self._accepted_values.get(key)
        ]
        for key in self._file.keywords.intersection(keys):
            warn(f"config file {self._file.path}: {key!r} was also given as a keyword or option, which wins")
        return {key: self._new_values.get(key) for key in keys if key not in self._file.keywords}

    def accept(self) -> None:
        """Take the file that `edits` last read as the baseline for later edits."""
        self._accepted_values = self._new_values

    def _read_with_timeout(self) -> bytes | str | None:
        """Return the file's bytes or an error message from the reading thread, or None if that thread is late."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve_reads, name="trainprobe-config", daemon=True)
            self._thread.start()
        was_pending, self._is_read_pending = self._is_read_pending, True
        if not was_pending:
            self._requests.put(True)
        try:
            data = self._answers.get(block=not was_pending, timeout=_PATIENCE_S)
        except queue.Empty:
            return None
        self._is_read_pending = False
        return data
