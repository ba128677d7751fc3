"""What a report shows."""

from dataclasses import astuple
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis import feed, progress
from trainprobe.analysis.checklist import audit_verdicts
from trainprobe.analysis.compare.compared_run import ROOT
from trainprobe.analysis.compare.comparison import compare
from trainprobe.analysis.diagnose.diagnosis import Diagnosis, diagnose
from trainprobe.analysis.overview import Buckets, Grid, Tensor
from trainprobe.analysis.parallel import TaskRunner, run_serially
from trainprobe.analysis.report.distributions import distributions
from trainprobe.analysis.report.packing import packed, text
from trainprobe.analysis.report.track import Track, TrackId
from trainprobe.analysis.run import Run
from trainprobe.analysis.timing import timing_of
from trainprobe.core.errors import RunError
from trainprobe.core.schema.findings import Finding

_BYTES, _LEAST_GRID_BYTES, _DISTRIBUTION_BYTES = 3_900_000, 1_000_000, 800_000  # beside Plotly's 4.8 MB
_MOST_TRACKS, _MOST_LISTED = 12, 100
_MOST_RANKS, _MOST_RANK_BUCKETS = 512, 100
_OF_RANKS = ("loss", "grad_norm", "compute_s", "device_memory_bytes", "host_memory_bytes")


class Report:
    """Of one or two runs, as they are now. `verdicts` are earlier ones, for a run that is being followed."""

    def __init__(
        self, runs: list[Run], runner: TaskRunner = run_serially, verdicts: list[Diagnosis] | None = None
    ) -> None:
        self.runs, self.verdicts = runs, verdicts or [diagnose(run, runner=runner) for run in runs]
        self._steps = [run.steps() for run in runs]
        self._findings = [(index, one) for index, verdict in enumerate(self.verdicts) for one in verdict.findings]
        self._findings.sort(key=lambda pair: pair[1].severity == "info")
        self.tracks: dict[TrackId, Track] = {}
        for index, steps in enumerate(self._steps):
            for key, rows in steps.groupby(["attempt", "optimizer", "rank"]):
                own = TrackId(index, int(key[0]), str(key[1]), int(key[2]))  # type: ignore[call-overload]
                self.tracks[own] = Track(runs[index], own, rows.sort_values("step"))
        for index, one in self._findings[:_MOST_LISTED]:
            own = _track_of(index, one)
            track = self.tracks.setdefault(own, Track(runs[index], own, self._steps[index][:0]))
            track.marked = [*track.marked, one.step]
        self._places = {own: place for place, own in enumerate(self.tracks)}

    def outline(self) -> dict[str, Any]:
        """All but the tracks' own values."""
        names = [text(run.path.name) for run in self.runs]
        names = ["first run", "second run"] if len(set(names)) < len(names) else names
        return {
            "title": text(self.runs[0].path.name),
            "runs": [self._run(index, name) for index, name in enumerate(names)],
            "tracks": [self._summary(track) for track in self.tracks.values()],
            "findings": [self._finding(*pair) for pair in self._findings[:_MOST_LISTED]],
            "more_findings": max(len(self._findings) - _MOST_LISTED, 0),
            "comparison": self._comparison() if len(self.runs) > 1 else None,
        }

    def contents(self, runner: TaskRunner = run_serially) -> dict[int, dict[str, Any]]:
        """For a file: the values of as many tracks as it holds, by their places."""
        chosen = self._chosen()
        found = {self._places[track.id]: _lists(track) for track in chosen}
        left = max(_BYTES - len(str(found).encode()), _LEAST_GRID_BYTES)
        weights = np.array([len(track.tensors) * (len(track.steps) + 1) for track in chosen], float)
        weights = np.minimum(weights, np.median(weights) * 4) if len(weights) else weights
        tasks = [
            _Task(track, int(left * weight / max(weights.sum(), 1)), self._suspects(track))
            for track, weight in zip(chosen, weights, strict=True)
        ]
        sizes = [5 * len(track.tensors) * len(track.steps) for track in chosen]
        with progress.reading("drawing", sum(sizes)):
            for track, (values, problems) in zip(chosen, runner(_Task.values, tasks, sizes), strict=True):
                found[self._places[track.id]] |= values
                track.run._folder.problems.update(dict.fromkeys(problems))
        return found

    def content(self, place: int, span: range | None) -> dict[str, Any]:
        """For the server, which gives distributions with their tensor."""
        track = list(self.tracks.values())[place]
        return _lists(track, span) | {"grid": track.grid(_BYTES, span)}

    def tensor(self, place: int, row: int, of: int, span: range | None) -> dict[str, Any]:
        """The tensor in that row of one track, as the track `of` has it."""
        tracks = list(self.tracks.values())
        if (tensor := list(tracks[place].tensors)[row]) not in (track := tracks[of]).tensors:
            return {"grid": {"firsts": packed([]), "lasts": packed([]), "layers": {}}}
        return {"grid": track.grid(_BYTES, span, tensor), "distributions": distributions(track, [tensor], _BYTES, span)}

    def _chosen(self) -> list[Track]:
        """Those with findings, then the lowest rank of the latest attempts, and then other ranks if all fit."""
        ordered = sorted(self.tracks, key=lambda own: (-own.attempt, own.rank))
        lowest = list({own[:3]: own for own in reversed(ordered)}.values())
        lowest.sort(key=ordered.index)
        marked = [_track_of(*pair) for pair in self._findings[:_MOST_LISTED]]
        wanted = [*lowest[: _MOST_TRACKS // 3], *marked, *lowest, *ordered * (len(ordered) <= _MOST_TRACKS // 3)]
        return [self.tracks[own] for own in list(dict.fromkeys(wanted))[:_MOST_TRACKS]]

    def _suspects(self, track: Track) -> list[Tensor]:
        named = (
            _tensor_of(track, one.vpp_stage, one.name)
            for index, one in self._findings
            if _track_of(index, one) == track.id
        )
        return [tensor for tensor in named if tensor is not None]

    @staticmethod
    def _summary(track: Track) -> dict[str, Any]:
        steps = track.steps["step"].tolist() or list(track.marked)
        return track.id._asdict() | {"optimizer": text(track.id.optimizer), "first": steps[0], "last": steps[-1]}

    def _finding(self, run: int, one: Finding) -> dict[str, Any]:
        texts = {key: text(getattr(one, key)) for key in ("rule", "severity", "name", "scope", "message", "advice")}
        track = self.tracks[_track_of(run, one)]
        row = None if one.scope == "batch" else _row_of(track, one.vpp_stage, one.name)
        return texts | {"step": one.step, "track": self._places[track.id], "row": row}

    def _run(self, index: int, name: str) -> dict[str, Any]:
        run, steps, attempts = self.runs[index], self._steps[index], self.runs[index].attempts()
        reasons: dict[str, dict[str, None]] = {}
        for blind in (blind for blind in self.verdicts[index].unchecked if blind.matters):
            reasons.setdefault(blind.reason, {})[blind.rule] = None
        tensors, fields = run.tensors(), feed.fields(run)
        incidents = [
            (one.attempt, one.rank, one.optimizer, one.step, one.message, one.path.relative_to(run.path))
            for one in run.incidents()
        ]
        return {
            "name": name,
            "measure": "norm" if len(tensors) and tensors["shape"].isna().all() else "RMS",  # an import may lack sizes
            "steps": len(steps.drop_duplicates(["optimizer", "step"])),
            "tensors": len(tensors.drop_duplicates(["optimizer", "vpp_stage", "name"])),
            "is_finished": bool(attempts.loc[attempts["attempt"] == attempts["attempt"].max(), "finished"].all()),
            "unchecked": _listed([f"{', '.join(rules)}: {why}" for why, rules in reasons.items()]),
            "losses": _table([astuple(one) for one in feed.losses(run)]),
            "fields": _table([astuple(one) for one in fields]),
            "ending": self.verdicts[index].ending,
            "timing": _timings(steps),
            "audit": _table([*audit_verdicts(run)]),
            "incidents": _table(incidents),
            "ranks": [ranks for key, rows in steps.groupby(["attempt", "optimizer"]) if (ranks := _ranks(key, rows))],
            "problems": _listed(run.problems),
        }

    def _comparison(self) -> dict[str, Any]:
        try:
            result = compare(*self.runs)
        except RunError as error:
            return {"headline": text(f"Not compared: {error}"), "agree": False, "first": []}
        first = []
        for one in result.first_step[:12]:
            own = (
                key
                for key, track in self.tracks.items()
                if key[0] == 0 and key[2] == one.optimizer and one.step in track.steps["step"].to_numpy()
            )
            track = self.tracks[max(own, key=lambda key: (key.attempt, -key.rank))]
            row = None if one.name == ROOT else _row_of(track, 0, one.name)
            cells = list(map(text, (one.name, one.scope, one.statistic, one.a, one.b)))
            first.append({"cells": cells, "step": one.step, "track": self._places[track.id], "row": row})
        return {
            "headline": text(result.headline),
            "agree": result.agree,
            "causes": [text(cause.message) for cause in result.causes[1:]],
            "first": first,
            "more": len(result.first_step) - len(first),
            "spread": [[one.step, one.differing / one.compared] for one in result.spread],
            "settings": _table([(key, *values) for key, values in result.settings.items()]),
            "unmatched": _listed(
                [f"{o.scope} of {o.name}: {o.reason}" if o.name else o.reason for o in result.unmatched]
            ),
        }


class _Task:
    """Reading one track's tensors. It holds no open file, so another machine can do it."""

    def __init__(self, track: Track, size: int, suspects: list[Tensor]) -> None:
        self.run, self._track, self._size, self._suspects = track.run, track, size, suspects

    def values(self) -> tuple[dict[str, Any], list[str]]:
        track = self._track
        wanted = [
            one
            for one in dict.fromkeys([*self._suspects, *track.tensors])
            if track.tensors[one] not in ("module", "buffer")
        ]
        shapes = distributions(track, wanted, min(self._size // 3, _DISTRIBUTION_BYTES))
        return {"grid": track.grid(self._size - len(str(shapes))), "distributions": shapes}, self.run.problems


def build(run: Run, other: Run | None = None, runner: TaskRunner = run_serially) -> dict[str, Any]:
    report = Report([run] if other is None else [run, other], runner)
    contents = report.contents(runner)
    return report.outline() | {"contents": contents}


def _lists(track: Track, span: range | None = None) -> dict[str, Any]:
    tensors = [
        [f"stage {stage}." * (stage > 0) + text(name), text(words)] for (_, stage, name), words in track.tensors.items()
    ]
    return track.curves(span) | {"tensors": tensors}


def _timings(steps: Any) -> list[str]:
    """Return a sentence for each optimizer, on the lowest rank."""
    own = steps[steps["rank"] == steps["rank"].min()].groupby("optimizer", sort=False)
    timings = {label: timing for label, rows in own if (timing := timing_of(rows))}
    return [f"{f'optimizer {label}: ' * (len(own) > 1)}{timing}" for label, timing in timings.items()]


def _track_of(run: int, finding: Finding) -> TrackId:
    return TrackId(run, finding.attempt, finding.optimizer, finding.rank)


def _tensor_of(track: Track, stage: int | None, name: str | None) -> Tensor | None:
    """A module with no row of its own stands for its first parameter."""
    own = track.id.optimizer, stage or 0, name or ""
    inside = (one for one in track.tensors if name and one[1] == own[1] and one[2].startswith(f"{name}."))
    return own if own in track.tensors else next(inside, None)


def _row_of(track: Track, stage: int | None, name: str | None) -> int | None:
    return None if not name or (tensor := _tensor_of(track, stage, name)) is None else list(track.tensors).index(tensor)


def _listed(sentences: list[str]) -> list[str]:
    more = len(sentences) - _MOST_LISTED
    return [*map(text, sentences[:_MOST_LISTED]), *[f"and {more:,} more"] * (more > 0)]


def _table(rows: list[tuple[Any, ...]]) -> list[list[str]]:
    more = len(rows) - _MOST_LISTED
    return [*(list(map(text, row)) for row in rows[:_MOST_LISTED]), *[[f"and {more:,} more"]] * (more > 0)]


def _ranks(key: Any, steps: pd.DataFrame) -> dict[str, Any] | None:
    """Of one attempt and optimizer."""
    ranks, places = np.unique(steps["rank"].to_numpy(), return_inverse=True)
    if len(ranks) < 2:
        return None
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
        "attempt": int(key[0]),
        "optimizer": text(key[1]),
        "ranks": ranks[::fold].tolist(),
        "fold": fold,
        "grid": grids,
    }
