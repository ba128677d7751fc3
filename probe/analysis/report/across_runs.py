"""The report's sections on several runs: where two diverge, what differs in a sweep, and how its layers scale."""

from typing import Any

from trainprobe.analysis.compare.compared_run import ROOT
from trainprobe.analysis.compare.comparison import compare
from trainprobe.analysis.launch import tags_of
from trainprobe.analysis.report.followed_run import FollowedRun
from trainprobe.analysis.report.packing import listed, tabled, text
from trainprobe.analysis.runs import Runs, healthiest_first, records_of, table_of
from trainprobe.analysis.scaling import scalable_tags, scaling
from trainprobe.core.errors import RunError

_MOST_DIFFERENCES, _MOST_TAGS, _MOST_VALUES, _MOST_SCALING_TAGS, _MOST_LAYERS = 12, 8, 8, 3, 200


def comparison(first: FollowedRun, second: FollowedRun) -> dict[str, Any]:
    """Compare two runs, and return the report's data on where and why they first diverge."""
    try:
        result = compare(first.run, second.run)
    except RunError as error:
        return {"headline": text(f"Not compared: {error}"), "agree": False, "first": []}
    differences = []
    for difference in result.first_step[:_MOST_DIFFERENCES]:
        tracks = [track for track in list(first.tracks.values()) if track.id.optimizer == difference.optimizer]
        if tracks := [track for track in tracks if difference.step in track.steps["step"].to_numpy()]:
            track = max(tracks, key=lambda track: (track.id.attempt, -track.id.rank))
            cells = difference.name, difference.scope, difference.statistic, difference.a, difference.b
            name = None if difference.name == ROOT else difference.name
            differences.append(
                {"cells": list(map(text, cells)), "step": difference.step, "track": track.id, "name": name}
            )
    return {
        "headline": text(result.headline),
        "agree": result.agree,
        "causes": [text(cause.message) for cause in result.causes[1:]],
        "first": differences,
        "more": len(result.first_step) - len(differences),
        "spread": [[spread.step, spread.differing / spread.compared] for spread in result.spread],
        "settings": tabled([(key, *values) for key, values in result.settings.items()]),
        "unmatched": listed(
            [f"{row.scope} of {row.name}: {row.reason}" if row.name else row.reason for row in result.unmatched]
        ),
    }


def ranking(runs: list[FollowedRun]) -> dict[str, Any]:
    """Return the table of runs, healthiest first, with the tags that tell the runs apart."""
    table = healthiest_first(table_of([run.overview() for run in runs]))
    tags = table.columns[1 : list(table.columns).index("last_step")]
    varying_tags = [tag for tag in tags if table[tag].nunique(dropna=False) > 1][:_MOST_TAGS]
    table = table.drop(columns=[tag for tag in tags if tag not in varying_tags])
    return {
        "columns": [text(column if column in varying_tags else column.replace("_", " ")) for column in table.columns],
        "rows": tabled([list(row.values()) for row in records_of(table)], len(table)),
        "order": table.index.tolist(),
    }


def sweep(followed: list[FollowedRun]) -> dict[str, Any]:
    """Return the report's data on a sweep: the settings that differ, and how layers scale with each numeric tag."""
    runs = Runs({run.name: run.run.path for run in followed})
    differences = []
    for key, column in runs.differences().set_index("run").items():
        holders: dict[str, list[str]] = {}
        for name, value in sorted(column.items(), key=lambda pair: pair[1] if isinstance(pair[1], int | float) else 0):
            holders.setdefault("none" if value is None else text(value)[:200], []).append(str(name))
        values = [f"{value} ({f'{len(names)} runs' if names[1:] else names[0]})" for value, names in holders.items()]
        more = len(values) - _MOST_VALUES
        differences.append((key, "; ".join(values[:_MOST_VALUES]) + f"; and {more} more" * (more > 0)))
    tags, scalings = {run.name: tags_of(run.manifests) for run in followed}, []
    for tag in scalable_tags(tags)[:_MOST_SCALING_TAGS]:
        table = scaling(runs, tags, tag)
        sizes = [float(column.rpartition("=")[2]) for column in table.columns[3:]]
        rows = [list(row.values()) for row in records_of(table.groupby("measure").head(_MOST_LAYERS))]
        layers = [{"measure": row[0], "name": text(row[1]), "exponent": row[2], "values": row[3:]} for row in rows]
        scalings += [{"tag": text(tag), "sizes": sizes, "layers": layers, "more": len(table) - len(rows)}] * bool(
            layers
        )
    return {"differences": tabled(differences), "scalings": scalings}
