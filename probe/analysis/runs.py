"""Many runs at once, such as those of a sweep."""

import glob
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trainprobe.analysis.launch import last_ending, launch_facts, tags_of
from trainprobe.analysis.run import Run, sql_result
from trainprobe.analysis.scaling import scaling
from trainprobe.analysis.stored_findings import findings_in, first_of_each_cause
from trainprobe.core.errors import RunError, nearest, warn
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.table import STEP_KEYS
from trainprobe.exporters import layout
from trainprobe.exporters.store.reader import Folder

Place = str | os.PathLike[str]
_UNREADABLE = "unreadable"  # in place of an ending
_CONSTANTS = ("optimizer_class", "group_beta2s", "group_epsilons", "group_weight_decays")


def load_runs(folder_or_glob: Place | Iterable[Place]) -> "Runs":
    """Open all runs in a folder, at any depth, or in the folders that match a glob, or in a list of those."""
    places = [folder_or_glob] if isinstance(folder_or_glob, str | os.PathLike) else list(folder_or_glob)
    paths: list[Path] = []
    for place in (os.path.abspath(os.path.expanduser(place)) for place in places):
        folders = [place] if os.path.exists(place) else sorted(glob.glob(place, recursive=True), key=_natural)
        if not (inside := [path for folder in folders for path in runs_under(Path(folder))]):
            raise RunError(f"{place} has no trainprobe run" if folders else f"{place} does not exist")
        paths += inside
    if not paths:
        raise RunError("expected a folder, a glob or a list of them, got an empty list")
    is_one_folder = len(places) == 1 and os.path.isdir(place) and paths != [Path(place)]
    return Runs(named(paths, place if is_one_folder else None))


def named(paths: list[Path], root: str | None = None) -> dict[str, Path]:
    """Return the runs' folders by their paths from `root`, which by default is the deepest folder that holds them
    all.
    """
    root = root or os.path.commonpath([path.parent for path in paths])
    return {path.relative_to(root).as_posix(): path for path in paths}


def runs_under(folder: Path) -> Iterator[Path]:
    """Yield the folder if it is a run, or else the runs in it. A link is followed only if it leads straight to a
    run.
    """
    if os.path.isdir(folder / layout.ATTEMPTS) and any((folder / layout.ATTEMPTS).glob("*/rank=*.json")):
        yield folder
        return
    for name in sorted(next(os.walk(folder), ("", [], []))[1], key=_natural):
        if not name.startswith(".") and (
            not (folder / name).is_symlink() or (folder / name / layout.ATTEMPTS).is_dir()
        ):
            yield from runs_under(folder / name)


def is_one_run(place: Path) -> bool:
    """Return False only for a folder with runs in it and for a glob, so that `load` reports any other fault."""
    if not place.exists():
        return not any(glob.iglob(str(place), recursive=True))
    return next(runs_under(place), place) == place


def _natural(name: str) -> list[Any]:
    """Return a key that sorts `run2` before `run10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


class Runs(Mapping[str, Run]):
    """Runs by their names, which are their paths from the folder that they share. Their files are only read."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.paths = dict(paths)
        self._opened: dict[str, Run] = {}

    def __repr__(self) -> str:
        return f"<{len(self)} runs: {', '.join(list(self)[:5])}{', …' * (len(self) > 5)}>"

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __getitem__(self, name: str) -> Run:
        if name not in self._opened:
            self._opened[name] = Run(self.paths[name], read_only=True)
        return self._opened[name]

    def table(self) -> pd.DataFrame:
        """Return a row for each run: its name, tags, last step and loss, how it ended, and its stored findings.

        A tag with the name of another column gets `tags.` in front.
        """
        return table_of([_read_overview(name, path) for name, path in self.paths.items()])

    def differences(self) -> pd.DataFrame:
        """Return a row for each run, with a column for each tag, setting, version or hyperparameter that differs."""
        facts = [_facts_of(run) for run in self.values()]
        keys = dict.fromkeys(key for own in facts for key in own)
        columns = {key: [own.get(key) for own in facts] for key in keys}
        differing = {key: values for key, values in columns.items() if any(value != values[0] for value in values)}
        return pd.DataFrame({"run": list(self), **differing}, dtype=object)

    def scaling(self, tag: str = "width") -> pd.DataFrame:
        """Return each layer's update ratio and output RMS at each value of a tag, and their power of it, `exponent`."""
        tags = {name: tags_of(Folder(path).manifests()) for name, path in self.paths.items()}
        if tag not in (known := {name for own in tags.values() for name in own}):
            raise RunError(f"no run has the tag {tag!r}. {nearest(tag, known) if known else 'Give attach() tags'}")
        return scaling(self, tags, tag)

    def sql(self, query: str) -> pd.DataFrame:
        """Return the result of a DuckDB query. Each table has a column `run`, and the view `runs` is `table()`."""
        from trainprobe.analysis.database import Database

        return sql_result(Database(self, self.table), query)

    def _repr_html_(self) -> str:
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.table().to_html(index=False, max_rows=60)}</div>'


class Overview(NamedTuple):
    """What the table of runs says of one run."""

    run: str
    ending: str
    tags: Mapping[str, Any] = {}
    last_step: int | None = None
    last_loss: float | None = None
    findings: Sequence[Finding] = ()


def table_of(runs: list[Overview]) -> pd.DataFrame:
    causes, losses = [first_of_each_cause(run.findings) for run in runs], [run.last_loss for run in runs]
    worst = [min(own, key=lambda finding: finding.severity != "error", default=None) for own in causes]
    table = pd.DataFrame(
        {
            "run": [run.run for run in runs],
            "last_step": pd.array([run.last_step for run in runs], "Int64"),
            # A loss of NaN is not the same as none.
            "last_loss": pd.arrays.FloatingArray(np.array(losses, float), np.array([x is None for x in losses], bool)),
            "ending": [run.ending for run in runs],
            "errors": [sum(finding.severity == "error" for finding in own) for own in causes],
            "warnings": [sum(finding.severity == "warning" for finding in own) for own in causes],
            "first_finding": [
                f"{finding.rule} at step {finding.step}" if finding and finding.severity != "info" else None
                for finding in worst
            ],
        }
    )
    for position, name in enumerate(dict.fromkeys(name for run in runs for name in run.tags), 1):
        column, values = name, [run.tags.get(name) for run in runs]
        while column.lower() in map(str.lower, table.columns):  # SQL ignores case
            column = f"tags.{column}"
        has_holes = None in values and all(type(value) is int for value in values if value is not None)
        table.insert(position, column, pd.Series(values, dtype="Int64" if has_holes else None))
    return table


def healthiest_first(table: pd.DataFrame) -> pd.DataFrame:
    """Sort `Runs.table()`: first by errors, a crash or a loss that is not finite, then by warnings, then by the
    loss.
    """
    losses = table["last_loss"].to_numpy(float, na_value=math.inf)
    is_finite = np.isfinite(losses)
    has_failed = (table["errors"] > 0) | table["ending"].isin(["exception", _UNREADABLE])
    has_failed |= ~is_finite & table["last_loss"].notna()
    has_warned = table["warnings"] > 0
    return table.take(np.lexsort((np.where(is_finite, losses, math.inf), has_warned, has_failed)))


def records_of(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a table's rows with Python's own types, and None where a value is missing."""
    columns = {
        str(name): [
            None if is_missing else value for value, is_missing in zip(column.tolist(), column.isna(), strict=True)
        ]
        for name, column in table.items()
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _read_overview(name: str, path: Path) -> Overview:
    """Read only a run's manifests, its findings and its newest steps."""
    folder = Folder(path)
    try:
        manifests, findings = folder.manifests(), findings_in(folder.scan("findings"))
        step, loss = _last_step_and_loss(folder, min((manifest["rank"] for manifest in manifests), default=0))
    except RunError as error:
        warn(str(error))
        return Overview(name, _UNREADABLE)
    if folder.problems:
        warn(f"{path}: {'; '.join(list(folder.problems)[:5])}")
    ending = last_ending(path, manifests) if manifests else _UNREADABLE
    return Overview(name, ending, tags_of(manifests), step, loss, findings)


def _last_step_and_loss(folder: Folder, rank: int) -> tuple[int | None, float | None]:
    """Return them for the optimizer whose label comes first, in the last attempt that has steps."""
    last_step = None
    for chunk in folder.scan("steps", columns={*STEP_KEYS, "loss"}, ranks={rank}, newest_first=True):
        labels, steps, losses = (chunk[key].to_pylist() for key in ("optimizer", "step", "loss"))
        if labels:
            first = min(labels)
            by_step = {step: loss for label, step, loss in zip(labels, steps, losses, strict=True) if label == first}
            last_step = max(by_step) if last_step is None else last_step
            if known := [step for step, loss in by_step.items() if loss is not None]:
                return last_step, by_step[max(known)]
    return last_step, None


def _facts_of(run: Run) -> dict[str, Any]:
    """Return what a run was started with, and the constants of its first optimizer."""
    manifests = run._folder.manifests()
    if not manifests:
        return {}
    facts = launch_facts(min(manifests, key=lambda manifest: (-manifest["attempt"], manifest["rank"])))
    steps = run.steps(rank=min(manifest["rank"] for manifest in manifests))
    if len(steps := steps[steps["optimizer"] == steps["optimizer"].min()]):
        constants = {"highest_lr": steps["lr"].max(), **{key: steps[key].iloc[0] for key in _CONSTANTS}}
        facts |= {key: value for key, value in constants.items() if isinstance(value, list) or not pd.isna(value)}
    return facts
