"""Printing for people and for machines. Text from a run is never taken for markup or terminal commands."""

import contextlib
import json
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from trainprobe.core.errors import RecordingWarning, printable

Dask = Annotated[str | None, typer.Option(help="Spread the ranks over this Dask cluster.", metavar="ADDRESS")]


def console(stderr: bool = False) -> Console:
    """Return a Rich console that interprets no markup, and is at least 160 columns wide if it is not a terminal."""
    screen = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not screen.is_terminal:
        screen.width = max(screen.width, 160)
    return screen


def cell(value: Any) -> Text:
    """Format a value for a table: floats to 4 digits, integers with commas, and None as a dash."""
    if isinstance(value, float):
        return Text(f"{value:.4g}")
    return Text("-" if value is None else f"{value:,}" if type(value) is int else printable(value))


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]], texts: int = 1) -> Table:
    """Return a borderless Rich table. The first `texts` columns are aligned left, and the others right."""
    grid = Table(
        title=Text(title, "bold") if title else None, title_justify="left", box=None, header_style="dim", pad_edge=False
    )
    for index, header in enumerate(headers):
        grid.add_column(Text(printable(header)), justify="right" if index >= texts else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(cell, row))
    return grid


@contextlib.contextmanager
def problems_kept_quiet() -> Iterator[None]:
    """Silence the warnings about a run's problems, for a command that lists those itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!rule |names: |the run's own rules)", RecordingWarning)
        yield


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar on stderr, which appears only after a second.

    If stderr is not a terminal, a line with the percentage is printed every 10 seconds instead.
    """
    screen, done, next_display_time = console(stderr=True), 0, time.monotonic() + 1.0
    bar = Progress(console=screen, transient=True)
    task = bar.add_task(title, total=total or None)

    def advance(count: int) -> None:
        """Add `count` to the work done, and show the progress if it is time to."""
        nonlocal done, next_display_time
        done += count
        bar.update(task, completed=done)
        if time.monotonic() > next_display_time:
            next_display_time = time.monotonic() + 10
            bar.start() if screen.is_terminal else screen.print(f"{title}: {min(done / max(total, 1), 1):.0%}")

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def print_problems(problems: Iterable[str]) -> None:
    """Print each problem with a run's files on a yellow line."""
    for problem in problems:
        console().print(printable(f"problem: {problem}"), style="yellow", soft_wrap=True)


def print_json(data: Any) -> None:
    """Print data as indented, strict JSON, in which NaN and Inf are strings."""
    print(json.dumps(_nonfinite_as_text(data), indent=2, allow_nan=False))


def print_json_list(items: Iterable[Any]) -> None:
    """Print a JSON list one item at a time, since there may be more items than memory holds."""
    opening = "["
    for item in items:
        print(f"{opening}\n  {as_json(item)}", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def as_json(data: Any) -> str:
    """Return one line of strict JSON, also for the values that only SQL gives."""
    return json.dumps(_nonfinite_as_text(data), default=_json_fallback)


def _json_fallback(value: Any) -> Any:
    """Convert a value that JSON lacks: a Decimal, as DuckDB gives for integer sums, to a number, and others to text."""
    return (int(value) if value == int(value) else float(value)) if isinstance(value, Decimal) else str(value)


def _nonfinite_as_text(data: Any) -> Any:
    """Return nested data with NaN and Inf replaced by strings, since JSON has neither and null means not measured."""
    if isinstance(data, dict):
        return {key: _nonfinite_as_text(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_nonfinite_as_text, data))
    return json.dumps(data) if isinstance(data, float) and not math.isfinite(data) else data
