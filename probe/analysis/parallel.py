"""Running one task for each rank: in this process, in a pool of local processes, or on a Dask cluster."""

import contextlib
import multiprocessing
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from trainprobe.analysis import progress
from trainprobe.core.errors import RecordingWarning, RunError, describe

TaskRunner = Callable[
    [Callable[[Any], Any], Sequence[Any], Sequence[int]], Iterator[Any]
]  # the last is each task's rows
_LEAST_ROWS_FOR_POOL = 5_000_000  # with fewer, starting processes costs more than it saves
_MOST_PROCESSES = 4


def rows_in(manifest: dict[str, Any]) -> int:
    """Return the number of rows of `stats` that a manifest lists."""
    return sum(count for rows in manifest.get("parts", {}).values() if isinstance(count := rows.get("stats"), int))


def run_serially(work: Callable[[Any], Any], tasks: Sequence[Any], rows: Sequence[int]) -> Iterator[Any]:
    """Run `work` on each task in this process. This is the default `TaskRunner`, and ignores `rows`."""
    return map(work, tasks)


def _run_in_worker(work: Callable[[Any], Any], task: Any) -> Any:
    """Run a task in a worker with recording warnings silenced, after checking that the worker can see the run."""
    if not task.run.path.is_dir():
        raise RunError(f"a worker cannot see {task.run.path}: the run must be on a file system that all of them share")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RecordingWarning)  # problems come back with the result
        return work(task)


def _map_in_pool(
    pool: Any, ahead: int, work: Callable[[Any], Any], tasks: Sequence[Any], rows: Sequence[int]
) -> Iterator[Any]:
    """Run the tasks in a pool and yield their results in order. At most `ahead` are pending, which bounds memory."""
    running: deque[Any] = deque(pool.submit(_run_in_worker, work, task) for task in tasks[:ahead])
    for index, count in enumerate(rows):
        result = running.popleft().result()
        running.extend(pool.submit(_run_in_worker, work, task) for task in tasks[index + ahead : index + ahead + 1])
        progress.read(count)
        yield result


@contextlib.contextmanager
def task_runner(dask: str | None) -> Iterator[TaskRunner]:
    """Yield a `TaskRunner` that uses the Dask cluster at the address `dask`, or else local processes for large runs.

    Only commands use this. A library call stays in its process, since a new one would import the caller's script again.
    """
    with contextlib.ExitStack() as stack:
        if dask is not None:
            client = stack.enter_context(_connect_to_dask(dask))
            pool, ahead = client.get_executor(pure=False), 2 * max(sum(client.nthreads().values()), 1)
            yield lambda *job: _map_in_pool(pool, ahead, *job)
            return
        cores = min(os.cpu_count() or 1, _MOST_PROCESSES)
        local_pool = stack.enter_context(ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")))

        def runner(work: Callable[[Any], Any], tasks: Sequence[Any], rows: Sequence[int]) -> Iterator[Any]:
            """Run the tasks in the local pool, or in this process if they are too few or too small for that to pay."""
            if min(cores, len(tasks)) < 2 or sum(rows) < _LEAST_ROWS_FOR_POOL:
                return run_serially(work, tasks, rows)
            return _map_in_pool(local_pool, 2 * cores, work, tasks, rows)

        yield runner


def _connect_to_dask(address: str) -> Any:
    """Return a client of the Dask cluster at `address`. Raise RunError if Dask or the cluster is unavailable."""
    try:
        from distributed import Client
    except ImportError:
        raise RunError("--dask needs Dask: install trainprobe with its [dask] extra, here and on the workers") from None
    if not address.strip():
        raise RunError("--dask: expected the scheduler's address, such as tcp://10.0.0.1:8786")
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RunError(f"--dask: there is no scheduler at {address} ({describe(error)})") from None
    if not client.nthreads():
        client.close()
        raise RunError(f"--dask: the cluster at {address} has no worker")
    return client
