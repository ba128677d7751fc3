"""One run of a report. Each `update` reads only the rows that have been written since the last."""

from collections import defaultdict
from dataclasses import astuple
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis import feed
from trainprobe.analysis.checklist import audit_verdicts
from trainprobe.analysis.diagnose.diagnosis import Diagnosis
from trainprobe.analysis.launch import last_ending, tags_of
from trainprobe.analysis.overview import Buckets, Grid
from trainprobe.analysis.report.packing import listed, packed, tabled, text
from trainprobe.analysis.report.track import Track, TrackId
from trainprobe.analysis.run import Run
from trainprobe.analysis.runs import Overview
from trainprobe.analysis.stored_findings import findings_in
from trainprobe.analysis.summary import ENDING_WORDS
from trainprobe.analysis.timing import timing_of
from trainprobe.core.schema.findings import Finding
from trainprobe.rules.engine import without_withdrawn

_MOST_RANKS, _MOST_RANK_BUCKETS = 512, 100
_RANK_GRID_COLUMNS = ("loss", "grad_norm", "compute_s", "device_memory_bytes", "host_memory_bytes")
_cause_of = attrgetter("attempt", "optimizer", "rule", "step", "name", "severity")


class FollowedRun:
    """A report's view of one run: its tracks, findings and totals, which `update` extends as the run grows."""

    def __init__(self, run: Run, index: int, name: str) -> None:
        self.run, self.index, self.name = run, index, name
        self.tracks: dict[TrackId, Track] = {}
        self.verdict = Diagnosis(0, [], [], [], [], [])
        self.later_findings: list[Finding] = []  # those that have come since the last diagnosis began
        self._new_rows = run._incremental()
        self._field_totals: pd.DataFrame | None = None
        self._loss_totals: pd.DataFrame | None = None
        self._tensors: set[tuple[Any, ...]] = set()
        self._has_sizes, self._audit_rows = False, list[list[str]]()
        self.update()

    def update(self) -> None:
        """Read the rows written since the last update, and add them to the tracks, findings and totals."""
        self.manifests = self.run._folder.manifests()
        self.ending = last_ending(self.run.path, self.manifests)
        self.later_findings += findings_in(self._new_rows._scan("findings"))
        steps = self._new_rows.steps()
        self._no_steps = steps[:0]
        for key, rows in steps.groupby(["attempt", "optimizer", "rank"]):
            self._track(int(key[0]), str(key[1]), int(key[2])).add_steps(rows)  # type: ignore[call-overload]
        self._field_totals = feed.field_totals(self._new_rows, self._field_totals)
        self._loss_totals = feed.loss_totals(self._new_rows, self._loss_totals)
        for chunk in self._new_rows._scan_encoded("tensors", ["vpp_stage", "name", "shape"]):
            self._tensors.update(
                zip(*(chunk[key].to_pylist() for key in ("optimizer", "vpp_stage", "name")), strict=True)
            )
            self._has_sizes |= chunk["shape"].null_count < chunk.num_rows
        if sum(chunk.num_rows for chunk in self._new_rows._scan_encoded("audits", ())):
            self._audit_rows = tabled(audit_verdicts(self.run))
        vars(self).pop("_outline", None)

    def accept(self, verdict: Diagnosis, findings_before: int) -> None:
        """Adopt a new diagnosis, and drop the first `findings_before` of `later_findings`, which it already covers."""
        self.verdict = verdict
        del self.later_findings[:findings_before]
        vars(self).pop("_outline", None)

    def findings(self) -> list[Finding]:
        """Return the diagnosis's findings and the later ones, each cause once, and mark their steps on the tracks."""
        known = set(map(_cause_of, self.verdict.findings))
        later = {_cause_of(finding): finding for finding in reversed(self.later_findings)}
        later = {cause: finding for cause, finding in reversed(later.items()) if cause not in known}
        findings = without_withdrawn([*self.verdict.findings, *later.values()])
        for track in self.tracks.values():
            track.marked = []
        for finding in findings:
            self.track_of(finding).marked.append(finding.step)
        return findings

    def track_of(self, finding: Finding) -> Track:
        """Return the track of a finding's attempt, optimizer and rank."""
        return self._track(finding.attempt, finding.optimizer, finding.rank)

    def _track(self, attempt: int, optimizer: str, rank: int) -> Track:
        """Return the track of an attempt, optimizer and rank, creating it if it is new."""
        if (identity := TrackId(self.index, attempt, optimizer, rank)) not in self.tracks:
            self.tracks[identity] = Track(self.run, identity, self._no_steps)
        return self.tracks[identity]

    def overview(self) -> Overview:
        """Return the run's row of the table of runs."""
        stepped = (track for track in self.tracks.values() if len(track.steps))
        last = min(stepped, key=lambda track: (-track.id.attempt, track.id.optimizer, track.id.rank), default=None)
        losses = [] if last is None else last.steps["loss"].dropna()[-1:].tolist()
        step = None if last is None else int(last.steps["step"].iloc[-1])
        return Overview(
            self.name, self.ending, tags_of(self.manifests), step, next(iter(losses), None), self.findings()
        )

    def outline(self) -> dict[str, Any]:
        """Return the page's data on this run, without findings and tracks' values. It is cached until an update."""
        if "_outline" not in vars(self):
            self._outline = self._make_outline()
        return self._outline

    def _make_outline(self) -> dict[str, Any]:
        """Build the page's data on this run: size, state, tags, losses, inputs, timing, audit, incidents and ranks."""
        incidents = [
            (
                incident.attempt,
                incident.rank,
                incident.optimizer,
                incident.step,
                incident.message,
                incident.path.relative_to(self.run.path),
            )
            for incident in self.run.incidents()
        ]
        by_optimizer = defaultdict[str, list[Track]](list)
        by_launch = defaultdict[tuple[int, str], list[pd.DataFrame]](list)
        for identity, track in sorted(self.tracks.items()):
            if len(track.steps):
                by_optimizer[identity.optimizer].append(track)
                by_launch[identity.attempt, identity.optimizer].append(track.steps)
        columns = ["rank", "step", *_RANK_GRID_COLUMNS]
        return {
            "name": text(self.name),
            "measure": "norm" if self._tensors and not self._has_sizes else "RMS",  # an import may lack sizes
            "steps": sum(
                pd.concat(track.steps["step"] for track in tracks).nunique() for tracks in by_optimizer.values()
            ),
            "tensors": len(self._tensors),
            "state": ENDING_WORDS[self.ending],
            "tags": listed([f"{name}={text(tag)}" for name, tag in tags_of(self.manifests).items()]),
            "unchecked": listed(self.verdict.not_checked()),
            "losses": tabled(list(map(astuple, feed.loss_summaries(self._loss_totals)))),
            "fields": tabled(list(map(astuple, feed.field_summaries(self._field_totals)))),
            "ending": self.verdict.ending and text(self.verdict.ending),
            "timing": _timings(by_optimizer),
            "audit": self._audit_rows,
            "incidents": tabled(incidents),
            "ranks": [
                _rank_grid(*launch, pd.concat(steps[columns] for steps in rank_steps))
                for launch, rank_steps in by_launch.items()
                if len(rank_steps) > 1
            ],
            "problems": listed(self.run.problems),
        }


def _timings(tracks: dict[str, list[Track]]) -> list[str]:
    """Return a sentence on the throughput of each optimizer, on its lowest rank."""
    sentences = []
    for label, optimizer_tracks in tracks.items():
        lowest = min(track.id.rank for track in optimizer_tracks)
        if timing := timing_of(pd.concat(track.steps for track in optimizer_tracks if track.id.rank == lowest)):
            sentences.append(text(f"optimizer {label}: " * (len(tracks) > 1) + str(timing)))
    return sentences


def _rank_grid(attempt: int, optimizer: str, steps: pd.DataFrame) -> dict[str, Any]:
    """Return the data of a heat map of ranks over steps, for the loss, gradient norm, compute time and memory."""
    ranks, rank_indices = np.unique(steps["rank"].to_numpy(), return_inverse=True)
    ranks_per_row = -(-len(ranks) // _MOST_RANKS)
    buckets, layers = Buckets.of(steps["step"], min(_MOST_RANK_BUCKETS, 10_000 * ranks_per_row // len(ranks))), {}
    cells, rows = (
        rank_indices // ranks_per_row * len(buckets) + buckets.holding(steps["step"].to_numpy()),
        len(ranks[::ranks_per_row]),
    )
    for column in (column for column in _RANK_GRID_COLUMNS if steps[column].notna().any()):
        known, grid = steps[column].notna().to_numpy(), Grid.empty(rows, len(buckets))
        values = steps.loc[known, column].to_numpy(float)
        grid.add(cells[known], np.where(np.isfinite(values), values, np.inf), steps["step"].to_numpy()[known])
        offsets = np.where(np.isnan(grid.values), 0, grid.steps - buckets.firsts)
        layers[column] = {"rows": packed(range(rows)), "values": packed(grid.values, True), "offsets": packed(offsets)}
    grids = {"firsts": packed(buckets.firsts), "lasts": packed(buckets.lasts), "layers": layers}
    return {
        "attempt": attempt,
        "optimizer": text(optimizer),
        "ranks": ranks[::ranks_per_row].tolist(),
        "fold": ranks_per_row,
        "grid": grids,
    }
