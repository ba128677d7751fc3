"""`trainprobe runs`."""

from pathlib import Path
from typing import Annotated

import typer

from trainprobe.cli import output
from trainprobe.core.errors import printable


def runs(
    folders: Annotated[list[Path], typer.Argument(help="Folders with runs in them, or globs.", metavar="FOLDER...")],
    json: Annotated[bool, typer.Option("--json", help="Print for machines.")] = False,
    differences: Annotated[bool, typer.Option("--differences", help="Show what the runs differ in.")] = False,
    scaling: Annotated[
        str | None, typer.Option(help="Show how each layer scales with this tag, such as width.", metavar="TAG")
    ] = None,
) -> None:
    """List runs with their tags, last loss and findings, the healthiest first."""
    from trainprobe.analysis.runs import healthiest_first, load_runs, records_of

    if differences and scaling is not None:
        raise typer.BadParameter("give --differences or --scaling, not both")
    sweep = load_runs(folders)
    if scaling is not None:
        table, remark = sweep.scaling(scaling), f"Each value goes as {scaling} to the power of its exponent."
    elif differences:
        table, remark = sweep.differences(), "What is not listed is the same in all runs."
    else:
        table = healthiest_first(sweep.table())
        remark = "The healthiest is first: no error, then no warning, then the lowest last loss."
    if json:
        output.print_json(records_of(table))
        return
    screen, rows = output.console(), [list(row.values()) for row in records_of(table)]
    grid = output.table("", list(table.columns), rows, len(table.columns))
    if not screen.is_terminal:
        screen.width = max(screen.width, screen.measure(grid, options=screen.options.update_width(1 << 20)).maximum)
    screen.print(grid)
    screen.print(printable(remark), style="dim")
