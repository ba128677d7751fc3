"""What a report shows."""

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

_BYTES, _CURVE_BYTES, _LEAST_GRID_BYTES, _DISTRIBUTION_BYTES = (
    4_000_000,
    2_200_000,
    800_000,
    800_000,
)  # Plotly has 4.8 MB
_MOST_WITH_CURVES, _MOST_WITH_TENSORS = 400, 12
_SHARE_OF_OTHER_RANKS = 0.15


class Report:
    """Any number of runs. A track keeps its place in the outline while a live run grows."""

    def __init__(self, runs: list[Run], runner: TaskRunner = run_serially) -> None:
        by_path = {run.path: run for run in runs}
        names = named(list(by_path)).items()
        self.runs = [FollowedRun(by_path[path], index, name) for index, (name, path) in enumerate(names)]
        self.tracks: list[Track] = []
        self._places: dict[TrackId, int] = {}
        for followed in self.runs:
            followed.accept(diagnose(followed.run, runner=runner), len(followed.later_findings))
        self.across = self.compare_runs()

    def compare_runs(self) -> dict[str, Any]:
        """Return what takes a reading of several whole runs."""
        return {
            "comparison": across_runs.comparison(*self.runs) if len(self.runs) == 2 else None,
            "sweep": across_runs.sweep(self.runs) if len(self.runs) > 1 else None,
        }

    def outline(self) -> dict[str, Any]:
        """Return all but the tracks' own values."""
        findings = self._findings()
        for track in (track for run in self.runs for _, track in sorted(run.tracks.items())):
            if track.id not in self._places:
                self._places[track.id] = len(self.tracks)
                self.tracks.append(track)
        if comparison := self.across["comparison"]:
            first = [
                row
                | {
                    "track": (place := self._places[row["track"]]),
                    "tensor": self.tracks[place].label_of(0, row["name"]),
                }
                for row in comparison["first"]
            ]
            comparison = comparison | {"first": [row | {"name": None} for row in first]}
        folder = os.path.basename(os.path.commonpath([run.run.path for run in self.runs]))
        return {
            "title": text(folder if len(self.runs) > 2 else self.runs[0].name),
            "runs": [run.outline() for run in self.runs],
            "tracks": list(map(_summary, self.tracks)),
            "findings": [self._finding(*pair) for pair in findings[:MOST_LISTED]],
            "more_findings": max(len(findings) - MOST_LISTED, 0),
            "comparison": comparison,
            "sweep": self.across["sweep"] and self.across["sweep"] | across_runs.ranking(self.runs),
        }

    def contents(self, runner: TaskRunner = run_serially) -> dict[int, dict[str, Any]]:
        """Return the values of as many tracks as a file holds, by their places in the outline."""
        shares = self._shares()
        drawn = list(shares)[:_MOST_WITH_CURVES]
        total = sum(shares[track] for track in drawn)
        contents = {self._places[track.id]: track.curves(int(_CURVE_BYTES * shares[track] / total)) for track in drawn}
        chosen = drawn[:_MOST_WITH_TENSORS]
        listings = [list(track.tensors.values()) for track in chosen]
        left = max(_BYTES - len(str([contents, listings]).encode()), _LEAST_GRID_BYTES)
        sizes = [5 * len(track.tensors) * (len(track.steps) + 1) for track in chosen]
        weights = np.minimum(sizes, np.median(sizes or 0) * 4) * [shares[track] for track in chosen]
        suspects = [
            (track, track.label_of(finding.vpp_stage, finding.name))
            for track, finding in self._findings()[:MOST_LISTED]
        ]
        tasks = [
            _Task(track, int(left * weight / max(weights.sum(), 1)), [label for own, label in suspects if own is track])
            for track, weight in zip(chosen, weights, strict=True)
        ]
        with progress.reading("drawing", sum(sizes)):
            for track, (values, problems) in zip(chosen, runner(_Task.values, tasks, sizes), strict=True):
                contents[self._places[track.id]] |= values
                track.run._folder.problems.update(dict.fromkeys(problems))
        return contents

    def _findings(self) -> list[tuple[Track, Finding]]:
        findings = [(run.track_of(finding), finding) for run in self.runs for finding in run.findings()]
        return sorted(findings, key=lambda pair: pair[1].severity == "info")

    def _shares(self) -> dict[Track, float]:
        """Return each track's share of the file, with those first that it can least do without."""
        order = across_runs.ranking(self.runs)["order"] if len(self.runs) > 1 else [0]
        ordered = sorted(self.tracks, key=lambda track: (track.id.rank, order.index(track.id.run), -track.id.attempt))
        lowest = list({track.id[:3]: track for track in reversed(ordered)}.values())
        lowest.sort(key=ordered.index)
        marked = [track for track, _ in self._findings()[:MOST_LISTED]]
        first = dict.fromkeys([*lowest[: _MOST_WITH_TENSORS // 3], *marked, *lowest], 1.0)
        return first | {track: _SHARE_OF_OTHER_RANKS for track in ordered if track not in first}

    def _finding(self, track: Track, finding: Finding) -> dict[str, Any]:
        texts = {key: text(getattr(finding, key)) for key in ("rule", "severity", "name", "scope", "message", "advice")}
        tensor = None if finding.scope == "batch" else track.label_of(finding.vpp_stage, finding.name)
        return texts | {"step": finding.step, "track": self._places[track.id], "tensor": tensor}


class _Task:
    """Reading one track's tensors. It holds no open file, so another machine can do it."""

    def __init__(self, track: Track, size: int, suspects: list[str | None]) -> None:
        self.run, self._track, self._size, self._suspects = track.run, track, size, set(suspects)

    def values(self) -> tuple[dict[str, Any], list[str]]:
        track = self._track
        wanted = sorted(track.tensors, key=lambda tensor: track.tensors[tensor].label not in self._suspects)
        shapes = distributions(track, wanted, min(self._size // 3, _DISTRIBUTION_BYTES))
        return track.read(track.new_grid(self._size - len(str(shapes)))) | {"distributions": shapes}, self.run.problems


def build(*runs: Run, runner: TaskRunner = run_serially) -> dict[str, Any]:
    """Return the data of a report that is one file."""
    report = Report(list(runs), runner)
    outline, contents = report.outline(), report.contents(runner)
    for run, summary in zip(report.runs, outline["runs"], strict=True):
        summary["problems"] = listed(run.run.problems)  # damage inside a file shows once it is read
    return outline | {"contents": contents}


def _summary(track: Track) -> dict[str, Any]:
    steps = track.steps["step"].to_numpy() if len(track.steps) else track.marked or [0]
    return track.id._asdict() | {"optimizer": text(track.id.optimizer), "first": int(steps[0]), "last": int(steps[-1])}
