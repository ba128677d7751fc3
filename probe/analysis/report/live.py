"""A report that follows its runs. A refresh reads only what is new, so its cost does not grow with a run's length."""

import contextlib
import glob
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import pyarrow as pa

from trainprobe.analysis.diagnose.diagnosis import diagnose
from trainprobe.analysis.diagnose.live_ranks import RankWatch
from trainprobe.analysis.overview import Tensor
from trainprobe.analysis.report.data import Report
from trainprobe.analysis.report.distributions import distributions
from trainprobe.analysis.report.followed_run import FollowedRun
from trainprobe.analysis.report.track import Track
from trainprobe.analysis.run import Run
from trainprobe.core.errors import describe
from trainprobe.endings.record import RUNNING
from trainprobe.exporters import layout
from trainprobe.exporters.store.liveness import ending_of

_CURVE_BYTES, _GRID_BYTES = 2_200_000, 1_200_000  # of one answer
_MOST_CACHED = 48  # grids and lists of histograms
Cached = TypeVar("Cached")


class LiveReport:
    """The data behind `trainprobe report --serve`, kept up to date as the runs grow. Callers must hold `lock`.

    While a run trains, new findings are those that it stores, and those from comparing its ranks. The whole run is
    diagnosed again, in another thread, when it stalls or ends, and each time that its length has doubled.
    """

    def __init__(self, runs: list[Run]) -> None:
        self.lock, self._runs = threading.Lock(), runs
        self._version = time.time_ns() // 1_000_000
        self._watches: dict[int, RankWatch] = {}
        self._diagnosis_thread: threading.Thread | None = None
        self._rebuild()

    def _rebuild(self) -> None:
        """Build the report from scratch, dropping all caches and stopping the threads that compare ranks."""
        self.close()
        self._report = Report(self._runs)
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()
        self._file_states: dict[int, object] = {}
        self._diagnosed_milestones = {run.index: _milestone(run) for run in self._report.runs}
        self._outline: dict[str, Any] | None = None

    def close(self) -> None:
        """Stop the threads that compare ranks."""
        while self._watches:
            self._watches.popitem()[1].stop()

    def outline(self, known_version: int | None = None) -> dict[str, Any]:
        """Read the runs' new rows, and return the report's outline, or only its version if that is `known_version`."""
        for run in self._report.runs:
            if self._file_states.get(run.index) != (files := _state_of_files(run)):
                writers = {manifest.get("writer") for manifest in run.manifests}
                run.update()
                self._file_states[run.index], self._outline = files, None
                if not writers <= {manifest.get("writer") for manifest in run.manifests}:  # the folder was cleared
                    self._rebuild()
                    break
            self._update_rank_watch(run)
        due = [run for run in self._report.runs if self._diagnosed_milestones[run.index] != _milestone(run)]
        if due and not (self._diagnosis_thread and self._diagnosis_thread.is_alive()):
            self._diagnosed_milestones |= {run.index: _milestone(run) for run in due}
            finding_counts = {run: len(run.later_findings) for run in due}
            self._diagnosis_thread = threading.Thread(
                target=self._diagnose, args=(self._report, finding_counts), daemon=True
            )
            self._diagnosis_thread.start()
        if self._outline is None:
            self._version += 1
            self._outline = self._report.outline() | {"version": self._version}
        return self._outline if known_version != self._version else {"version": self._version}

    def curves(self, track_index: int, span: range | None) -> dict[str, Any]:
        """Return the curves, such as the loss, of a track, over a span of steps or all of them."""
        return self._report.tracks[track_index].curves(_CURVE_BYTES // min(len(self._report.runs), 20), span)

    def grid(self, track_index: int, span: range | None, only: Tensor | None = None) -> dict[str, Any]:
        """Return the heat map data of a track's tensors, or of `only` one, over a span of steps or all of them."""
        track = self._report.tracks[track_index]
        key = track_index, span, only or len(track.tensors)
        return track.read(self._cached(key, lambda: track.new_grid(_GRID_BYTES, span, only)), span)

    def tensor(self, track_index: int, label: str, span: range | None) -> dict[str, Any]:
        """Return the history and the distributions of one tensor, or nothing if the track does not have it."""
        track = self._report.tracks[track_index]
        tensor = next((tensor for tensor, description in track.tensors.items() if description.label == label), None)
        if tensor is None:
            return {}
        histograms = distributions(track, [tensor], _GRID_BYTES, span, self._histograms(track, tensor))
        return self.grid(track_index, span, tensor) | {"distributions": histograms}

    def _histograms(self, track: Track, tensor: Tensor) -> list[pa.Table]:
        """Return all of a tensor's rows of `histograms`, reading only those that are not cached yet."""
        new_rows, chunks = self._cached((track.id, tensor), lambda: (track.run._incremental(), list[pa.Table]()))
        if new_chunks := list(new_rows._scan("histograms", name=glob.escape(tensor[2]), **track.where)):
            chunks[:] = [pa.concat_tables(chunks + new_chunks).combine_chunks()]
        return chunks

    def _cached(self, key: Hashable, make: Callable[[], Cached]) -> Cached:
        """Return the cached value for `key`, or make and cache it. A full cache evicts its least recently used."""
        value: Cached = self._cache.pop(key) if key in self._cache else make()
        self._cache[key] = value
        if len(self._cache) > _MOST_CACHED:
            self._cache.popitem(last=False)
        return value

    def _update_rank_watch(self, run: FollowedRun) -> None:
        """Collect new findings from the thread that compares a run's ranks, and start or stop that thread as needed."""
        last_manifest = run.manifests[-1] if run.manifests else {}
        is_wanted, watch = run.ending == RUNNING and last_manifest.get("rank", 0) > 0, self._watches.get(run.index)
        while watch is not None and watch.findings:
            run.later_findings.append(watch.findings.pop(0))
            self._outline = None
        if watch is not None and (not is_wanted or watch.attempt != last_manifest["attempt"]):
            self._watches.pop(run.index).stop()
        if is_wanted and run.index not in self._watches:
            self._watches[run.index] = RankWatch(run.run, last_manifest["attempt"])

    def _diagnose(self, report: Report, finding_counts: dict[FollowedRun, int]) -> None:
        """Diagnose the given runs again, redo the comparison of runs, and put the results into the report."""
        try:
            diagnoses, across = {run: diagnose(run.run) for run in finding_counts}, report.compare_runs()
        except Exception as error:  # noqa: BLE001 - the page lists it, and goes on with the stored findings
            report.runs[0].run._folder.report(f"a run could not be diagnosed again: {describe(error)}")
            return
        with self.lock:
            for run, diagnosis in diagnoses.items():
                run.accept(diagnosis, finding_counts[run])
            report.across, self._outline = across, None


def _state_of_files(run: FollowedRun) -> object:
    """Return a value that changes when the run has new rows, or its process has gone."""
    sizes = set()
    for path in (*run.run.path.glob("attempts/*/*.json"), *run.run._folder.journals().values()):
        with contextlib.suppress(OSError):
            sizes.add((path, (status := path.stat()).st_size, status.st_ino))
    with contextlib.suppress(OSError):  # it is written once, so its time tells a new run in the same folder
        sizes.add((path := run.run.path / layout.MANIFEST, 0, path.stat().st_mtime_ns))
    return sizes, [ending_of(run.run.path, manifest) for manifest in run.manifests]


def _milestone(run: FollowedRun) -> object:
    """Return a value that changes when a run needs a new diagnosis: its length doubles, or a rank stalls or ends."""
    length = max((len(track.steps) for track in run.tracks.values()), default=0)
    states = [(ending_of(run.run.path, manifest), bool(manifest.get("stall"))) for manifest in run.manifests]
    return length.bit_length(), states
