"""Gathering the data that a report shows, within a budget of bytes."""

import os
from typing import Any

import numpy as np

from trainprobe.analysis import progress
from trainprobe.analysis.diagnose.diagnosis import diagnose
from trainprobe.analysis.parallel import TaskRunner, run_serially
from trainprobe.analysis.report import across_runs
from trainprobe.analysis.report.distributions import distributions
from trainprobe.analysis.report.followed_run import FollowedRun
from trainprobe.analysis.report.packing import MOST_LISTED, listed, text
from trainprobe.analysis.report.track import Track, TrackId
from trainprobe.analysis.run import Run
from trainprobe.analysis.runs import named
from trainprobe.core.schema.findings import Finding

_TOTAL_BYTES, _CURVE_BYTES, _LEAST_GRID_BYTES, _DISTRIBUTION_BYTES = (
    4_000_000,
    2_200_000,
    800_000,
    800_000,
)  # Plotly has 4.8 MB
_MOST_WITH_CURVES, _FEWEST_WITH_TENSORS = 400, 12
_CELLS_OF_SMALL_TRACKS = 60_000  # more tracks get their tensors while all have fewer tensors times steps than this
_SHARE_OF_OTHER_RANKS = 0.15


class Report:
    """The data of a report on any number of runs. A track keeps its index in the outline while a live run grows."""

    def __init__(self, runs: list[Run], runner: TaskRunner = run_serially) -> None:
        by_path = {run.path: run for run in runs}
        names = named(list(by_path)).items()
        self.runs = [FollowedRun(by_path[path], index, name) for index, (name, path) in enumerate(names)]
        self.tracks: list[Track] = []
        self._track_indices: dict[TrackId, int] = {}
        for followed in self.runs:
            followed.accept(diagnose(followed.run, runner=runner), len(followed.later_findings))
        self.across = self.compare_runs()

    def compare_runs(self) -> dict[str, Any]:
        """Return the sections that read several whole runs: the comparison of two, and the sweep of two or more."""
        return {
            "comparison": across_runs.comparison(*self.runs) if len(self.runs) == 2 else None,
            "sweep": across_runs.sweep(self.runs) if len(self.runs) > 1 else None,
        }

    def outline(self) -> dict[str, Any]:
        """Return the report's runs, tracks, findings and comparisons, without the tracks' curves and grids."""
        findings = self._findings()
        for track in (track for run in self.runs for _, track in sorted(run.tracks.items())):
            if track.id not in self._track_indices:
                self._track_indices[track.id] = len(self.tracks)
                self.tracks.append(track)
        if comparison := self.across["comparison"]:
            first_differences = [
                row
                | {
                    "track": (track_index := self._track_indices[row["track"]]),
                    "tensor": self.tracks[track_index].label_of(0, row["name"]),
                }
                for row in comparison["first"]
            ]
            comparison = comparison | {"first": [row | {"name": None} for row in first_differences]}
        folder = os.path.basename(os.path.commonpath([run.run.path for run in self.runs]))
        return {
            "title": text(folder if len(self.runs) > 2 else self.runs[0].name),
            "runs": [run.outline() for run in self.runs],
            "tracks": list(map(_track_summary, self.tracks)),
            "findings": [self._finding_data(*pair) for pair in findings[:MOST_LISTED]],
            "more_findings": max(len(findings) - MOST_LISTED, 0),
            "comparison": comparison,
            "sweep": self.across["sweep"] and self.across["sweep"] | across_runs.ranking(self.runs),
        }

    def contents(self, runner: TaskRunner = run_serially) -> dict[int, dict[str, Any]]:
        """Return the curves and tensor grids of as many tracks as fit in one file, by their index in the outline."""
        shares = self._byte_shares()
        with_curves = list(shares)[:_MOST_WITH_CURVES]
        total = sum(shares[track] for track in with_curves)
        contents = {
            self._track_indices[track.id]: track.curves(int(_CURVE_BYTES * shares[track] / total))
            for track in with_curves
        }
        with_tensors, cells = list[Track](), 0
        for track in with_curves:
            cells += len(track.tensors) * min(len(track.steps), 100)
            if len(with_tensors) >= _FEWEST_WITH_TENSORS and cells > _CELLS_OF_SMALL_TRACKS:
                break
            with_tensors.append(track)
        listings = [list(track.tensors.values()) for track in with_tensors]
        bytes_left = max(_TOTAL_BYTES - len(str([contents, listings]).encode()), _LEAST_GRID_BYTES)
        sizes = [5 * len(track.tensors) * (len(track.steps) + 1) for track in with_tensors]
        weights = np.minimum(sizes, np.median(sizes or 0) * 4) * [shares[track] for track in with_tensors]
        suspects = [
            (track, track.label_of(finding.vpp_stage, finding.name))
            for track, finding in self._findings()[:MOST_LISTED]
        ]
        tasks = [
            _TensorTask(
                track,
                int(bytes_left * weight / max(weights.sum(), 1)),
                [label for suspect_track, label in suspects if suspect_track is track],
            )
            for track, weight in zip(with_tensors, weights, strict=True)
        ]
        with progress.reading("drawing", sum(sizes)):
            for track, (values, problems) in zip(with_tensors, runner(_TensorTask.values, tasks, sizes), strict=True):
                contents[self._track_indices[track.id]] |= values
                track.run._folder.problems.update(dict.fromkeys(problems))
        return contents

    def _findings(self) -> list[tuple[Track, Finding]]:
        """Return the findings of all runs, each with its track, with those of severity `info` last."""
        findings = [(run.track_of(finding), finding) for run in self.runs for finding in run.findings()]
        order = {"error": 0, "warning": int(len(self.runs) > 2), "info": 2}  # within a run, the earliest is the cause
        return sorted(findings, key=lambda pair: order[pair[1].severity])

    def _byte_shares(self) -> dict[Track, float]:
        """Return each track's relative share of the file's bytes, with the most important tracks first."""
        order = across_runs.ranking(self.runs)["order"] if len(self.runs) > 1 else [0]
        ordered = sorted(self.tracks, key=lambda track: (track.id.rank, order.index(track.id.run), -track.id.attempt))
        lowest_ranks = list({track.id[:3]: track for track in reversed(ordered)}.values())
        lowest_ranks.sort(key=ordered.index)
        with_findings = [track for track, _ in self._findings()[:MOST_LISTED]]
        full_shares = dict.fromkeys([*lowest_ranks[: _FEWEST_WITH_TENSORS // 3], *with_findings, *lowest_ranks], 1.0)
        return full_shares | {track: _SHARE_OF_OTHER_RANKS for track in ordered if track not in full_shares}

    def _finding_data(self, track: Track, finding: Finding) -> dict[str, Any]:
        """Return a finding as the page takes it, with the index of its track and the label of its tensor."""
        texts = {key: text(getattr(finding, key)) for key in ("rule", "severity", "name", "scope", "message", "advice")}
        tensor = None if finding.scope == "batch" else track.label_of(finding.vpp_stage, finding.name)
        return texts | {"step": finding.step, "track": self._track_indices[track.id], "tensor": tensor}


class _TensorTask:
    """The inputs for reading one track's tensors. A task holds no open file, so another machine can run it."""

    def __init__(self, track: Track, size: int, suspects: list[str | None]) -> None:
        self.run, self._track, self._size, self._suspects = track.run, track, size, set(suspects)

    def values(self) -> tuple[dict[str, Any], list[str]]:
        """Read the track's tensor grid and histograms, and return them with the problems found in the run's files."""
        track = self._track
        wanted = sorted(track.tensors, key=lambda tensor: track.tensors[tensor].label not in self._suspects)
        histograms = distributions(track, wanted, min(self._size // 3, _DISTRIBUTION_BYTES))
        return track.read(track.new_grid(self._size - len(str(histograms)))) | {
            "distributions": histograms
        }, self.run.problems


def build(*runs: Run, runner: TaskRunner = run_serially) -> dict[str, Any]:
    """Return all the data of a self-contained report on the runs: its outline and its tracks' values."""
    report = Report(list(runs), runner)
    outline, contents = report.outline(), report.contents(runner)
    for run, summary in zip(report.runs, outline["runs"], strict=True):
        summary["problems"] = listed(run.run.problems)  # damage inside a file shows once it is read
    return outline | {"contents": contents}


def _track_summary(track: Track) -> dict[str, Any]:
    """Return a track's entry in the outline: its run, attempt, optimizer and rank, and its first and last step."""
    steps = track.steps["step"].to_numpy() if len(track.steps) else track.marked or [0]
    return track.id._asdict() | {"optimizer": text(track.id.optimizer), "first": int(steps[0]), "last": int(steps[-1])}
