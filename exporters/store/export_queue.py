"""Running one exporter in a thread of its own, so that a slow or broken one does not hold up the run's own files."""

import contextlib
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial

import pyarrow as pa

from trainprobe.core.config.settings import name_of
from trainprobe.core.errors import describe, raised_at
from trainprobe.core.schema.batch import Gap
from trainprobe.core.schema.tables import decoded, with_rank
from trainprobe.exporters.base import Destination, Exporter

QUEUE_BYTES = 64 << 20
Tables = Mapping[str, pa.Table]


class ExportQueue:
    """A bounded queue of rows for one exporter, and the thread that passes them to it."""

    def __init__(
        self, exporter: Exporter, destination: Destination, on_failure: Callable[[str, str, list[Gap]], None]
    ) -> None:
        """Start the thread. `on_failure` gets the exporter's name, a message, and the missed steps as gaps."""
        self._exporter, self._destination, self._on_failure = exporter, destination, on_failure
        self._name = name_of(exporter)
        self._waiting: deque[tuple[Tables, int]] = deque()
        self._wakeups: queue.SimpleQueue[queue.SimpleQueue[None] | None] = queue.SimpleQueue()
        self._bytes_in = self._bytes_out = 0
        self._closing, self._last_progress = False, time.monotonic()
        self._thread = threading.Thread(target=self._export_until_closed, name="trainprobe-exporter", daemon=True)
        self._thread.start()

    def put(self, tables: Tables) -> None:
        """Queue the tables that the exporter wants. If the queue is full, drop them and report the missed steps."""
        if self._exporter.only_tables is not None:
            tables = {name: rows for name, rows in tables.items() if name in self._exporter.only_tables}
        size = sum(rows.get_total_buffer_size() for rows in tables.values())
        if self._waiting and self._bytes_in - self._bytes_out + size > QUEUE_BYTES:
            self._report_failure("did not keep up", tables)
        elif tables:
            self._bytes_in += size
            self._waiting.append((tables, size))
            self._wakeups.put(None)

    def flush(self, deadline: float) -> None:
        """Wait until the exporter has been given all queued rows, or until the monotonic time `deadline`."""
        if self._waiting and self._thread.is_alive() and threading.current_thread() is not self._thread:
            done: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._wakeups.put(done)
            with contextlib.suppress(queue.Empty):
                done.get(timeout=max(deadline - time.monotonic(), 0))

    def close(self, patience_s: float, still_waiting: Callable[[], None]) -> None:
        """Wait for the exporter to take its last rows and close. Give up after `patience_s` without progress.

        `still_waiting` is called ten times a second meanwhile.
        """
        self._closing, close_began = True, time.monotonic()
        self._wakeups.put(None)
        while self._thread.is_alive():
            self._thread.join(0.1)
            still_waiting()
            if time.monotonic() - max(close_began, self._last_progress) > patience_s + self._exporter._closing_s:
                self._report_failure("does not answer", *(tables for tables, _ in self._waiting.copy()))
                return

    def _export_until_closed(self) -> None:
        """Open the exporter, pass it the queued rows as they come, and then close it. This is the thread's loop."""
        is_open = self._try_call(partial(self._exporter.open, self._destination))
        closing = False
        while not closing:
            waiter, closing = self._wakeups.get(), self._closing
            while self._waiting:
                tables, size = self._waiting[0]
                if not is_open:
                    self._report_failure("could not be opened", tables)
                for name, rows in tables.items() if is_open else ():
                    self._try_call(partial(self._write, name, rows), {name: rows})
                self._waiting.popleft()
                self._bytes_out += size
            if waiter is not None:
                waiter.put(None)
        if is_open:
            self._try_call(self._exporter.close)

    def _write(self, name: str, rows: pa.Table) -> None:
        """Give the exporter a table's rows, if there are any, with plain strings and a `rank` column."""
        if rows.num_rows:
            self._exporter.write(name, with_rank(decoded(rows), self._destination.rank))

    def _try_call(self, action: Callable[[], None], *missed: Tables) -> bool:
        """Call one of the exporter's methods, and return whether it succeeded. If not, report the `missed` rows."""
        try:
            action()
        except Exception as error:  # noqa: BLE001 - reported, and it is given the next rows all the same
            self._report_failure(f"raised {type(error).__name__}{raised_at(error)}", *missed, detail=describe(error))
            return False
        finally:
            self._last_progress = time.monotonic()
        return True

    def _report_failure(self, problem: str, *missed: Tables, detail: str = "") -> None:
        """Report the exporter's failure, with a gap for each optimizer's steps among the `missed` rows.

        `detail` is shown but not stored, since an exporter's error may hold an address or a key.
        """
        steps: dict[str, set[int]] = defaultdict(set)
        for rows in (rows for tables in missed for name, rows in tables.items() if name != "findings"):
            for optimizer, step in zip(rows["optimizer"].to_pylist(), rows["step"].to_pylist(), strict=True):
                steps[optimizer].add(step)
        reason = f"exporter {self._name!r} {problem}; the run's own files have these steps"
        gaps = [Gap(optimizer, min(numbers), max(numbers), reason, "*") for optimizer, numbers in steps.items()]
        self._on_failure(self._name, f"exporter {self._name!r} {problem}" + f" ({detail})" * bool(detail), gaps)
