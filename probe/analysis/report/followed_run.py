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
_OF_RANKS = ("loss", "grad_norm", "compute_s", "device_memory_bytes", "host_memory_bytes")
_cause_of = attrgetter("attempt", "optimizer", "rule", "step", "name", "severity")


class FollowedRun:
    def __init__(self, run: Run, index: int, name: str) -> None:
        self.run, self.index, self.name = run, index, name
        self.tracks: dict[TrackId, Track] = {}
        self.verdict = Diagnosis(0, [], [], [], [], [])
        self.later_findings: list[Finding] = []  # those that have come since the verdict was begun
        self._news = run._following()
        self._field_totals: pd.DataFrame | None = None
        self._loss_totals: pd.DataFrame | None = None
        self._tensors: set[tuple[Any, ...]] = set()
        self._has_sizes, self._audit = False, list[list[str]]()
        self.update()

    def update(self) -> None:
        self.manifests = self.run._folder.manifests()
        self.ending = last_ending(self.run.path, self.manifests)
        self.later_findings += findings_in(self._news._scan("findings"))
        steps = self._news.steps()
        self._no_steps = steps[:0]
        for key, rows in steps.groupby(["attempt", "optimizer", "rank"]):
            self._track(int(key[0]), str(key[1]), int(key[2])).add_steps(rows)  # type: ignore[call-overload]
        self._field_totals = feed.field_totals(self._news, self._field_totals)
        self._loss_totals = feed.loss_totals(self._news, self._loss_totals)
        for chunk in self._news._coded("tensors", ["vpp_stage", "name", "shape"]):
            self._tensors.update(
                zip(*(chunk[key].to_pylist() for key in ("optimizer", "vpp_stage", "name")), strict=True)
            )
            self._has_sizes |= chunk["shape"].null_count < chunk.num_rows
        if sum(chunk.num_rows for chunk in self._news._coded("audits", ())):
            self._audit = tabled(audit_verdicts(self.run))
        vars(self).pop("_outline", None)

    def accept(self, verdict: Diagnosis, findings_before: int) -> None:
        """Take a diagnosis in place of the `later_findings` that were known when it was begun."""
        self.verdict = verdict
        del self.later_findings[:findings_before]
        vars(self).pop("_outline", None)

    def findings(self) -> list[Finding]:
        """Return the verdict's findings and the later ones, each cause once, and mark their steps on the tracks."""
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
        return self._track(finding.attempt, finding.optimizer, finding.rank)

    def _track(self, attempt: int, optimizer: str, rank: int) -> Track:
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
        """Return all that the page shows of the run, but for its findings and the values of its tracks."""
        if "_outline" not in vars(self):
            self._outline = self._make_outline()
        return self._outline

    def _make_outline(self) -> dict[str, Any]:
        reasons: dict[str, dict[str, None]] = {}
        for unchecked in (unchecked for unchecked in self.verdict.unchecked if unchecked.matters):
            reasons.setdefault(unchecked.reason, {})[unchecked.rule] = None
        incidents = [
            (
                saved.attempt,
                saved.rank,
                saved.optimizer,
                saved.step,
                saved.message,
                saved.path.relative_to(self.run.path),
            )
            for saved in self.run.incidents()
        ]
        by_optimizer = defaultdict[str, list[Track]](list)
        by_launch = defaultdict[tuple[int, str], list[pd.DataFrame]](list)
        for identity, track in sorted(self.tracks.items()):
            if len(track.steps):
                by_optimizer[identity.optimizer].append(track)
                by_launch[identity.attempt, identity.optimizer].append(track.steps)
        columns = ["rank", "step", *_OF_RANKS]
        return {
            "name": text(self.name),
            "measure": "norm" if self._tensors and not self._has_sizes else "RMS",  # an import may lack sizes
            "steps": sum(pd.concat(track.steps["step"] for track in own).nunique() for own in by_optimizer.values()),
            "tensors": len(self._tensors),
            "state": ENDING_WORDS[self.ending],
            "tags": listed([f"{name}={text(tag)}" for name, tag in tags_of(self.manifests).items()]),
            "unchecked": listed([f"{', '.join(rules)}: {reason}" for reason, rules in reasons.items()]),
            "losses": tabled(list(map(astuple, feed.loss_summaries(self._loss_totals)))),
            "fields": tabled(list(map(astuple, feed.field_summaries(self._field_totals)))),
            "ending": self.verdict.ending and text(self.verdict.ending),
            "timing": _timings(by_optimizer),
            "audit": self._audit,
            "incidents": tabled(incidents),
            "ranks": [
                _rank_grid(*launch, pd.concat(steps[columns] for steps in own))
                for launch, own in by_launch.items()
                if len(own) > 1
            ],
            "problems": listed(self.run.problems),
        }


def _timings(tracks: dict[str, list[Track]]) -> list[str]:
    """Return a sentence on the throughput of each optimizer, on its lowest rank."""
    sentences = []
    for label, own in tracks.items():
        lowest = min(track.id.rank for track in own)
        if timing := timing_of(pd.concat(track.steps for track in own if track.id.rank == lowest)):
            sentences.append(text(f"optimizer {label}: " * (len(tracks) > 1) + str(timing)))
    return sentences


def _rank_grid(attempt: int, optimizer: str, steps: pd.DataFrame) -> dict[str, Any]:
    """Return the heat map of ranks over steps."""
    ranks, places = np.unique(steps["rank"].to_numpy(), return_inverse=True)
    fold = -(-len(ranks) // _MOST_RANKS)
    buckets, layers = Buckets.of(steps["step"], min(_MOST_RANK_BUCKETS, 10_000 * fold // len(ranks))), {}
    cells, rows = places // fold * len(buckets) + buckets.holding(steps["step"].to_numpy()), len(ranks[::fold])
    for column in (column for column in _OF_RANKS if steps[column].notna().any()):
        known, grid = steps[column].notna().to_numpy(), Grid.empty(rows, len(buckets))
        values = steps.loc[known, column].to_numpy(float)
        grid.add(cells[known], np.where(np.isfinite(values), values, np.inf), steps["step"].to_numpy()[known])
        offsets = np.where(np.isnan(grid.values), 0, grid.steps - buckets.firsts)
        layers[column] = {"rows": packed(range(rows)), "values": packed(grid.values, True), "offsets": packed(offsets)}
    grids = {"firsts": packed(buckets.firsts), "lasts": packed(buckets.lasts), "layers": layers}
    return {
        "attempt": attempt,
        "optimizer": text(optimizer),
        "ranks": ranks[::fold].tolist(),
        "fold": fold,
        "grid": grids,
    }
