"""Runs one exporter in a thread of its own, so that a slow or broken one costs the run folder nothing."""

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
    def __init__(
        self, exporter: Exporter, destination: Destination, failed: Callable[[str, str, list[Gap]], None]
    ) -> None:
        """`failed` is told the exporter's name, what went wrong, and the steps that it has missed."""
        self._exporter, self._destination, self._failed = exporter, destination, failed
        self._name = name_of(exporter)
        self._waiting: deque[tuple[Tables, int]] = deque()
        self._wakeups: queue.SimpleQueue[queue.SimpleQueue[None] | None] = queue.SimpleQueue()
        self._bytes_in = self._bytes_out = 0
        self._closing, self._progress = False, time.monotonic()
        self._thread = threading.Thread(target=self._run, name="trainprobe-exporter", daemon=True)
        self._thread.start()

    def put(self, tables: Tables) -> None:
        if self._exporter.only_tables is not None:
            tables = {name: rows for name, rows in tables.items() if name in self._exporter.only_tables}
        size = sum(rows.get_total_buffer_size() for rows in tables.values())
        if self._waiting and self._bytes_in - self._bytes_out + size > QUEUE_BYTES:
            self._report("did not keep up", tables)
        elif tables:
            self._bytes_in += size
            self._waiting.append((tables, size))
            self._wakeups.put(None)

    def flush(self, deadline: float) -> None:
        if self._waiting and self._thread.is_alive() and threading.current_thread() is not self._thread:
            done: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._wakeups.put(done)
            with contextlib.suppress(queue.Empty):
                done.get(timeout=max(deadline - time.monotonic(), 0))

    def close(self, patience_s: float, still_waiting: Callable[[], None]) -> None:
        """Waits for as long as the exporter makes progress."""
        self._closing, asked = True, time.monotonic()
        self._wakeups.put(None)
        while self._thread.is_alive():
            self._thread.join(0.1)
            still_waiting()
            if time.monotonic() - max(asked, self._progress) > patience_s + self._exporter._closing_s:
                self._report("does not answer", *(tables for tables, _ in self._waiting.copy()))
                return

    def _run(self) -> None:
        is_open = self._attempt(partial(self._exporter.open, self._destination))
        closing = False
        while not closing:
            waiter, closing = self._wakeups.get(), self._closing
            while self._waiting:
                tables, size = self._waiting[0]
                if not is_open:
                    self._report("could not be opened", tables)
                for name, rows in tables.items() if is_open else ():
                    self._attempt(partial(self._write, name, rows), {name: rows})
                self._waiting.popleft()
                self._bytes_out += size
            if waiter is not None:
                waiter.put(None)
        if is_open:
            self._attempt(self._exporter.close)

    def _write(self, name: str, rows: pa.Table) -> None:
        if rows.num_rows:
            self._exporter.write(name, with_rank(decoded(rows), self._destination.rank))

    def _attempt(self, action: Callable[[], None], *missed: Tables) -> bool:
        try:
            action()
        except Exception as error:  # noqa: BLE001 - reported, and it is given the next rows all the same
            self._report(f"raised {type(error).__name__}{raised_at(error)}", *missed, detail=describe(error))
            return False
        finally:
            self._progress = time.monotonic()
        return True

    def _report(self, what: str, *missed: Tables, detail: str = "") -> None:
        """`detail` is shown and not stored: an exporter's error may hold an address or a key."""
        steps: dict[str, set[int]] = defaultdict(set)
        for rows in (rows for tables in missed for name, rows in tables.items() if name != "findings"):
            for optimizer, step in zip(rows["optimizer"].to_pylist(), rows["step"].to_pylist(), strict=True):
                steps[optimizer].add(step)
        reason = f"exporter {self._name!r} {what}; the run's own files have these steps"
        gaps = [Gap(optimizer, min(some), max(some), reason, "*") for optimizer, some in steps.items()]
        self._failed(self._name, f"exporter {self._name!r} {what}" + f" ({detail})" * bool(detail), gaps)
