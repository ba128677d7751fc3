"""Printing for people and for machines. Text from a run is never taken for markup or terminal commands."""

import contextlib
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainprobe.core.errors import RecordingWarning, printable


def console(stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not screen.is_terminal:
        screen.width = max(screen.width, 160)
    return screen


def cell(value: Any) -> Text:
    if isinstance(value, float):
        return Text(f"{value:.4g}")
    return Text("-" if value is None else f"{value:,}" if type(value) is int else printable(value))


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    grid = Table(title=Text(title, "bold"), title_justify="left", box=None, header_style="dim", pad_edge=False)
    for index, header in enumerate(headers):
        grid.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(cell, row))
    return grid


@contextlib.contextmanager
def problems_kept_quiet() -> Iterator[None]:
    """For a command that lists a run's problems itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!rule |the run's own rules)", RecordingWarning)
        yield


def print_problems(problems: Iterable[str]) -> None:
    for problem in problems:
        console().print(printable(f"problem: {problem}"), style="yellow", soft_wrap=True)


def print_json(data: Any) -> None:
    print(json.dumps(_strict(data), indent=2, allow_nan=False))


def _strict(data: Any) -> Any:
    """JSON has no NaN or Inf, and null means not measured, so they become text."""
    if isinstance(data, dict):
        return {key: _strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_strict, data))
    return json.dumps(data) if isinstance(data, float) and not math.isfinite(data) else data
