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
from trainprobe.exporters.store.liveness import ending_of

_CURVE_BYTES, _GRID_BYTES = 2_200_000, 1_200_000  # of one answer
_MOST_KEPT = 48  # grids and lists of histograms
Kept = TypeVar("Kept")


class LiveReport:
    """Its methods are for one thread at a time, which holds `lock`.

    While a run trains, new findings are those that it stores, and those of comparing its ranks. The whole run is
    diagnosed again, in another thread, when it stalls or ends, and each time that its length has doubled.
    """

    def __init__(self, runs: list[Run]) -> None:
        self.lock, self._runs = threading.Lock(), runs
        self._version = time.time_ns() // 1_000_000
        self._watches: dict[int, RankWatch] = {}
        self._diagnosing: threading.Thread | None = None
        self._start()

    def _start(self) -> None:
        self.close()
        self._report = Report(self._runs)
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()
        self._files: dict[int, object] = {}
        self._diagnosed = {run.index: _milestone(run) for run in self._report.runs}
        self._outline: dict[str, Any] | None = None

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].stop()

    def outline(self, known_version: int | None = None) -> dict[str, Any]:
        """Read what is new, and return the outline, or only its version if the reader has it."""
        for run in self._report.runs:
            if self._files.get(run.index) != (files := _state_of_files(run)):
                writers = {manifest.get("writer") for manifest in run.manifests}
                run.update()
                self._files[run.index], self._outline = files, None
                if not writers <= {manifest.get("writer") for manifest in run.manifests}:  # the folder was cleared
                    self._start()
                    break
            self._compare_ranks(run)
        due = [run for run in self._report.runs if self._diagnosed[run.index] != _milestone(run)]
        if due and not (self._diagnosing and self._diagnosing.is_alive()):
            self._diagnosed |= {run.index: _milestone(run) for run in due}
            known = {run: len(run.later_findings) for run in due}
            self._diagnosing = threading.Thread(target=self._diagnose, args=(self._report, known), daemon=True)
            self._diagnosing.start()
        if self._outline is None:
            self._version += 1
            self._outline = self._report.outline() | {"version": self._version}
        return self._outline if known_version != self._version else {"version": self._version}

    def curves(self, place: int, span: range | None) -> dict[str, Any]:
        return self._report.tracks[place].curves(_CURVE_BYTES // min(len(self._report.runs), 20), span)

    def grid(self, place: int, span: range | None, only: Tensor | None = None) -> dict[str, Any]:
        track = self._report.tracks[place]
        key = place, span, only or len(track.tensors)
        return track.read(self._keep(key, lambda: track.new_grid(_GRID_BYTES, span, only)), span)

    def tensor(self, place: int, label: str, span: range | None) -> dict[str, Any]:
        """Return the history and the distributions of one tensor, or nothing if the track does not have it."""
        track = self._report.tracks[place]
        tensor = next((tensor for tensor, description in track.tensors.items() if description.label == label), None)
        if tensor is None:
            return {}
        shapes = distributions(track, [tensor], _GRID_BYTES, span, self._histograms(track, tensor))
        return self.grid(place, span, tensor) | {"distributions": shapes}

    def _histograms(self, track: Track, tensor: Tensor) -> list[pa.Table]:
        news, chunks = self._keep((track.id, tensor), lambda: (track.run._following(), list[pa.Table]()))
        if new := list(news._scan("histograms", name=glob.escape(tensor[2]), **track.where)):
            chunks[:] = [pa.concat_tables(chunks + new).combine_chunks()]
        return chunks

    def _keep(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """Return what is kept under the key, or else make it, in place of what was used longest ago."""
        kept: Kept = self._kept.pop(key) if key in self._kept else make()
        self._kept[key] = kept
        if len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return kept

    def _compare_ranks(self, run: FollowedRun) -> None:
        last = run.manifests[-1] if run.manifests else {}
        is_wanted, watch = run.ending == RUNNING and last.get("rank", 0) > 0, self._watches.get(run.index)
        while watch is not None and watch.findings:
            run.later_findings.append(watch.findings.pop(0))
            self._outline = None
        if watch is not None and (not is_wanted or watch.attempt != last["attempt"]):
            self._watches.pop(run.index).stop()
        if is_wanted and run.index not in self._watches:
            self._watches[run.index] = RankWatch(run.run, last["attempt"])

    def _diagnose(self, report: Report, findings_known: dict[FollowedRun, int]) -> None:
        try:
            verdicts, across = {run: diagnose(run.run) for run in findings_known}, report.compare_runs()
        except Exception as error:  # noqa: BLE001 - the page lists it, and goes on with the stored findings
            report.runs[0].run._folder.report(f"a run could not be diagnosed again: {describe(error)}")
            return
        with self.lock:
            for run, verdict in verdicts.items():
                run.accept(verdict, findings_known[run])
            report.across, self._outline = across, None


def _state_of_files(run: FollowedRun) -> object:
    """Return a value that changes when the run has new rows, or its process has gone."""
    sizes = set()
    for path in (*run.run.path.glob("attempts/*/*.json"), *run.run._folder.journals().values()):
        with contextlib.suppress(OSError):
            sizes.add((path, (status := path.stat()).st_size, status.st_ino))
    return sizes, [ending_of(run.run.path, manifest) for manifest in run.manifests]


def _milestone(run: FollowedRun) -> object:
    """Return a value that changes when the run is worth a new diagnosis."""
    length = max((len(track.steps) for track in run.tracks.values()), default=0)
    states = [(ending_of(run.run.path, manifest), bool(manifest.get("stall"))) for manifest in run.manifests]
    return length.bit_length(), states
