"""Loading and comparing many runs at once, such as those of a sweep."""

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

PathLike = str | os.PathLike[str]
_UNREADABLE = "unreadable"  # in place of an ending
_OPTIMIZER_CONSTANTS = ("optimizer_class", "group_beta2s", "group_epsilons", "group_weight_decays")
_NOT_ALWAYS_SEEN = ("highest_lr", *_OPTIMIZER_CONSTANTS, "numba")  # before a step, or before Numba is loaded


def load_runs(folder_or_glob: PathLike | Iterable[PathLike]) -> "Runs":
    """Open all runs under a folder, at any depth, or under the folders that match a glob, or a list of those.

    Raises `RunError` if a folder or glob has no run.
    """
    locations = [folder_or_glob] if isinstance(folder_or_glob, str | os.PathLike) else list(folder_or_glob)
    paths: list[Path] = []
    for location in (os.path.abspath(os.path.expanduser(location)) for location in locations):
        folders = (
            [location]
            if os.path.exists(location)
            else sorted(glob.glob(location, recursive=True), key=_natural_sort_key)
        )
        if not (run_paths := [path for folder in folders for path in runs_under(Path(folder))]):
            raise RunError(f"{location} has no trainprobe run" if folders else f"{location} does not exist")
        paths += run_paths
    if not paths:
        raise RunError("expected a folder, a glob or a list of them, got an empty list")
    is_one_folder = len(locations) == 1 and os.path.isdir(location) and paths != [Path(location)]
    return Runs(named(paths, location if is_one_folder else None))


def named(paths: list[Path], root: str | None = None) -> dict[str, Path]:
    """Return a dict of run folders by name. A name is the path from `root`, by default the folders' common parent."""
    root = root or os.path.commonpath([path.parent for path in paths])
    return {path.relative_to(root).as_posix(): path for path in paths}


def runs_under(folder: Path) -> Iterator[Path]:
    """Yield the folder if it is a run, or else the runs under it. Follow only symlinks that point at a run."""
    if os.path.isdir(folder / layout.ATTEMPTS) and any((folder / layout.ATTEMPTS).glob("*/rank=*.json")):
        yield folder
        return
    for name in sorted(next(os.walk(folder), ("", [], []))[1], key=_natural_sort_key):
        if not name.startswith(".") and (
            not (folder / name).is_symlink() or (folder / name / layout.ATTEMPTS).is_dir()
        ):
            yield from runs_under(folder / name)


def is_one_run(path: Path) -> bool:
    """Return whether a path should be opened as a single run, and not as a folder or glob of runs.

    A path that holds no run at all gives True, so that `load` reports the error.
    """
    if not path.exists():
        return not any(glob.iglob(str(path), recursive=True))
    return next(runs_under(path), path) == path


def _natural_sort_key(name: str) -> list[Any]:
    """Return a key that sorts `run2` before `run10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


class Runs(Mapping[str, Run]):
    """A read-only mapping of names to `Run`s, with queries over all of them. `load_runs` returns one.

    A run's name is its path from the folder that the runs share, and `paths` has each run's folder by name. The runs'
    files are never changed.
    """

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
        """Return a row for each run, with its tags, last step and loss, ending, and the findings that it stored.

        The columns are `run`, one for each tag, `last_step`, `last_loss`, `ending`, the counts `errors` and `warnings`,
        and `first_finding`. A tag with the name of another column gets `tags.` in front.
        """
        return table_of([_read_overview(name, path) for name, path in self.paths.items()])

    def differences(self) -> pd.DataFrame:
        """Return a row for each run, with a column for each tag, setting, version or hyperparameter that differs."""
        facts = [_settings_and_hyperparameters(run) for run in self.values()]
        keys = dict.fromkeys(key for run_facts in facts for key in run_facts)
        columns = {key: [run_facts.get(key) for run_facts in facts] for key in keys}

        def differs(key: str) -> bool:
            known = [value for value in columns[key] if value is not None or key not in _NOT_ALWAYS_SEEN]
            return any(value != known[0] for value in known)

        differing = {key: values for key, values in columns.items() if differs(key)}
        return pd.DataFrame({"run": list(self), **differing}, dtype=object)

    def scaling(self, tag: str = "width") -> pd.DataFrame:
        """Return how each layer's update ratio and output RMS scale with a numeric tag, such as the model's width.

        There is a row for each `measure` and layer `name`, and a column for each value of the tag. A measure grows as
        the tag to the power `exponent`. All runs are measured at the same steps, so a run that ended much earlier than
        the others is left out. Raises `RunError` unless the tag has two different positive values among the runs.
        """
        tags = {name: tags_of(Folder(path).manifests()) for name, path in self.paths.items()}
        if tag not in (tag_names := {name for run_tags in tags.values() for name in run_tags}):
            raise RunError(
                f"no run has the tag {tag!r}. {nearest(tag, tag_names) if tag_names else 'Give attach() tags'}"
            )
        return scaling(self, tags, tag)

    def sql(self, query: str) -> pd.DataFrame:
        """Run a DuckDB query over all the runs, and return the result as a DataFrame.

        Each table is a view with an added column `run`, and the view `runs` has the rows of `table()`.
        """
        from trainprobe.analysis.database import Database

        return sql_result(Database(self, self.table), query)

    def _repr_html_(self) -> str:
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.table().to_html(index=False, max_rows=60)}</div>'


class Overview(NamedTuple):
    """The facts about one run from which its row of `Runs.table()` is made."""

    run: str
    ending: str
    tags: Mapping[str, Any] = {}
    last_step: int | None = None
    last_loss: float | None = None
    findings: Sequence[Finding] = ()


def table_of(runs: list[Overview]) -> pd.DataFrame:
    """Return a DataFrame with a row for each run: its tags, last step and loss, ending, and counts of findings."""
    causes, losses = [first_of_each_cause(run.findings) for run in runs], [run.last_loss for run in runs]
    worst = [min(findings, key=lambda finding: finding.severity != "error", default=None) for findings in causes]
    table = pd.DataFrame(
        {
            "run": [run.run for run in runs],
            "last_step": pd.array([run.last_step for run in runs], "Int64"),
            # A loss of NaN must stay distinct from a missing loss.
            "last_loss": pd.arrays.FloatingArray(
                np.array(losses, float), np.array([loss is None for loss in losses], bool)
            ),
            "ending": [run.ending for run in runs],
            "errors": [sum(finding.severity == "error" for finding in findings) for findings in causes],
            "warnings": [sum(finding.severity == "warning" for finding in findings) for findings in causes],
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
    """Sort the rows of `Runs.table()` from the healthiest run to the least healthy.

    Runs with an error, a crash or a non-finite loss come last, and those with warnings before them. Within each group,
    the lowest loss comes first.
    """
    losses = table["last_loss"].to_numpy(float, na_value=math.inf)
    is_finite = np.isfinite(losses)
    has_failed = (table["errors"] > 0) | table["ending"].isin(["exception", _UNREADABLE])
    has_failed |= ~is_finite & table["last_loss"].notna()
    has_warned = (table["warnings"] > 0) | (table["ending"] == "killed")  # it may have been a native crash
    return table.take(np.lexsort((np.where(is_finite, losses, math.inf), has_warned, has_failed)))


def records_of(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a DataFrame's rows as dicts of plain Python values, with None where a value is missing."""
    columns = {
        str(name): [
            None if is_missing else value for value, is_missing in zip(column.tolist(), column.isna(), strict=True)
        ]
        for name, column in table.items()
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _read_overview(name: str, path: Path) -> Overview:
    """Return a run's overview, reading only its manifests, its stored findings and its newest steps."""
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
    """Return a rank's last step and last known loss in the newest attempt that has steps, for the first optimizer."""
    last_step = None
    for chunk in folder.scan("steps", columns={*STEP_KEYS, "loss"}, ranks={rank}, newest_first=True):
        labels, steps, losses = (chunk[key].to_pylist() for key in ("optimizer", "step", "loss"))
        if labels:
            first_label = min(labels)
            by_step = {
                step: loss for label, step, loss in zip(labels, steps, losses, strict=True) if label == first_label
            }
            last_step = max(by_step) if last_step is None else last_step
            if steps_with_loss := [step for step, loss in by_step.items() if loss is not None]:
                return last_step, by_step[max(steps_with_loss)]
    return last_step, None


def _settings_and_hyperparameters(run: Run) -> dict[str, Any]:
    """Return the settings, tags and versions of a run's last attempt, and its first optimizer's hyperparameters."""
    manifests = run._folder.manifests()
    if not manifests:
        return {}
    facts = launch_facts(min(manifests, key=lambda manifest: (-manifest["attempt"], manifest["rank"])))
    steps = run.steps(rank=min(manifest["rank"] for manifest in manifests))
    if len(steps := steps[steps["optimizer"] == steps["optimizer"].min()]):
        constants = {"highest_lr": steps["lr"].max(), **{key: steps[key].iloc[0] for key in _OPTIMIZER_CONSTANTS}}
        facts |= {key: value for key, value in constants.items() if isinstance(value, list) or not pd.isna(value)}
    return facts
