"""`trainprobe sql`."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from trainprobe.cli import output

_MOST_ROWS = 200


def sql(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a folder or glob of runs.", metavar="RUN")],
    query: Annotated[str, typer.Argument(help="DuckDB's SQL, in which each table is a view.", metavar="QUERY")],
    json: Annotated[bool, typer.Option("--json", help="Print all rows, as a list of objects.")] = False,
) -> None:
    """Ask a run a question."""
    from trainprobe.analysis.database import Database, distinct_names
    from trainprobe.analysis.run import load
    from trainprobe.analysis.runs import is_one_run, load_runs

    if is_one_run(run):
        opened = Database(load(run))
    else:
        runs = load_runs(run)
        opened = Database(runs, runs.table)
    with opened as database:
        chunks = database.query(query)
        names = distinct_names(next(chunks).column_names)
        rows = (
            row
            for chunk in chunks
            for batch in chunk.to_batches(1024)
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
        )
        if json:
            output.print_json_list(dict(zip(names, row, strict=True)) for row in rows)
            return
        shown = list(islice(rows, _MOST_ROWS + 1))
    texts = [
        [
            f"{value:.{13 if abs(value) >= 1e7 else 7}g}"
            if isinstance(value, float)
            else None
            if value is None
            else str(value)
            for value in row
        ]
        for row in shown
    ]
    screen, table = output.console(), output.table("", names, texts[:_MOST_ROWS], len(names))
    width = screen.measure(table, options=screen.options.update_width(1 << 20)).maximum
    if screen.is_terminal and width > screen.width:
        for number, row in enumerate(texts[:_MOST_ROWS], 1):
            screen.print(output.table("", [f"row {number}", ""], zip(names, row, strict=True), 2))
    else:
        screen.width = max(screen.width, width)
        screen.print(table)
    if len(shown) > _MOST_ROWS:
        print(f"These are the first {_MOST_ROWS} rows. --json prints all.")
