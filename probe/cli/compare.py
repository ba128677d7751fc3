"""`trainprobe compare`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from trainprobe.cli import output
from trainprobe.core.errors import printable

if TYPE_CHECKING:
    from trainprobe.analysis.compare.result import Comparison

_MOST_ROWS = 8


def compare(
    a: Annotated[Path, typer.Argument(help="The run that you trust.", metavar="A")],
    b: Annotated[Path, typer.Argument(help="The other.", metavar="B")],
    exact: Annotated[bool, typer.Option("--exact", help="Compare checksums.")] = False,
    tolerance: Annotated[float | None, typer.Option(help="A relative limit. By default it suits the types.")] = None,
    baseline: Annotated[Path | None, typer.Option(help="A second sound run, whose distance from A is noise.")] = None,
    names: Annotated[
        Path | None, typer.Option(help="A TOML, JSON or YAML map from A's names or prefixes to B's.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print for machines.")] = False,
) -> None:
    """Find where two runs part, and why. Exits with 1 if they do."""
    from trainprobe.analysis.compare import comparison as analysis

    with output.problems_kept_quiet():
        result = analysis.compare(a, b, exact=exact, tolerance=tolerance, baseline=baseline, names=names)
    if json:
        output.print_json(asdict(result))
    else:
        _print_comparison(result)
    raise typer.Exit(not result.agree)


def _print_comparison(result: "Comparison") -> None:
    """Print where two runs first differ, how that spreads, the settings that differ, and what was not compared."""
    screen = output.console()
    screen.print(Text(printable(result.headline), "bold" if result.agree else "bold red"), soft_wrap=True)
    for cause in result.causes[1:]:
        screen.print(printable(f"Also: {cause.message}"), soft_wrap=True)
    if result.first is not None:
        rows = [
            (
                difference.name,
                difference.scope,
                difference.statistic,
                difference.a,
                difference.b,
                difference.distance,
                difference.allowed,
            )
            for difference in result.first_step
        ]
        title = (
            f"step {result.first.step:,}, in execution order: {min(len(rows), _MOST_ROWS)} of {len(rows):,} differences"
        )
        screen.print(
            "", output.table(title, ["name", "scope", "in", "A", "B", "distance", "allowed"], rows[:_MOST_ROWS], 3)
        )
        sampled_spread = [
            entry for index, entry in enumerate(result.spread) if not index & (index - 1) or entry is result.spread[-1]
        ]
        spread = [
            (
                entry.step,
                entry.largest and f"{entry.largest.scope} of {entry.largest.name}",
                entry.largest and entry.largest.distance,
                f"{entry.differing:,} of {entry.compared:,}",
            )
            for entry in sampled_spread
        ]
        if spread:
            columns = ["step", "furthest out", "distance", "rows that differ"]
            screen.print("", output.table("how it spreads", columns, spread, 2))
    if result.settings:
        settings = [(key, *values) for key, values in result.settings.items()]
        screen.print("", output.table("settings and versions that differ", ["", "A", "B"], settings, 3))
    if result.paired:
        examples = ", ".join(f"{a} = {b}" for a, b in list(result.paired.items())[:3])
        text = f"\n{len(result.paired):,} names were paired by values, shapes and order (--json lists all): "
        screen.print(text + printable(examples), soft_wrap=True)
    names_by_reason: dict[str, dict[str, None]] = {}
    for unmatched in result.unmatched:
        names_by_reason.setdefault(unmatched.reason, {}).update(
            {} if unmatched.name is None else {f"{unmatched.scope} of {unmatched.name}": None}
        )
    if names_by_reason:
        screen.print("\nNot compared (--json lists all):")
    for reason, names in names_by_reason.items():
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        screen.print(printable(f"  {', '.join(list(names)[:3])}{more}{': ' * bool(names)}{reason}"), soft_wrap=True)
    output.print_problems(result.problems)
