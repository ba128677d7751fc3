"""`trainprobe summary`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from rich.text import Text

from trainprobe.cli import output
from trainprobe.cli.diagnose import headline
from trainprobe.core.errors import printable

if TYPE_CHECKING:
    from trainprobe.analysis.summary import Summary

_MOST_FIELDS = 12
_MOST_CURVES, _MOST_FINDINGS = 100, 10


def summary(
    run: Annotated[Path, typer.Argument(help="The run's folder.", metavar="RUN")],
    json: Annotated[bool, typer.Option("--json", help="Print for machines.")] = False,
) -> None:
    """Show what a run holds and how its training went."""
    from trainprobe.analysis.run import load
    from trainprobe.analysis.summary import summarise

    with output.problems_kept_quiet():
        data = summarise(load(run))
    if json:
        output.print_json(asdict(data))
    else:
        _show(data)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _show_feed(data: "Summary") -> None:
    screen, fields = output.console(), data.fields[:_MOST_FIELDS]
    if data.losses:
        losses = [
            (one.optimizer, one.kind or "unknown", one.reduction, one.passes, one.counted, one.chance)
            for one in data.losses
        ]
        screen.print(
            "", output.table("losses", ["optimizer", "kind", "reduction", "passes", "labels", "chance"], losses, 3)
        )
    if fields:
        several = len({one.name for one in fields}) > 1
        rows = [
            (
                f"{one.name}: " * several + one.field,
                one.phase,
                "x".join(map(str, one.shape)),
                one.min,
                one.max,
                one.mean,
                one.deviation,
                one.nonfinite,
            )
            for one in fields
        ]
        title = "batches" + f": {len(fields)} of {len(data.fields)} fields" * (len(fields) < len(data.fields))
        screen.print(
            "", output.table(title, ["field", "phase", "shape", "min", "max", "mean", "std", "NaN, Inf"], rows, 3)
        )


def _show_findings(data: "Summary") -> None:
    screen, hidden = output.console(), len(data.findings) - _MOST_FINDINGS
    screen.print()
    for finding in data.findings[:_MOST_FINDINGS]:
        screen.print(headline(finding, data.attempts > 1, len(data.optimizers) > 1), soft_wrap=True)
    if data.findings:
        screen.print(f"{hidden} more are left out. " * (hidden > 0) + "trainprobe diagnose has all, with advice.")
    else:
        screen.print(
            "No finding was stored" + ". trainprobe diagnose also compares the ranks" * (len(data.ranks) > 1) + "."
        )


def _show(data: "Summary") -> None:
    from trainprobe.analysis.summary import ENDING_WORDS

    screen, state = output.console(), ENDING_WORDS[data.ending]
    screen.print(Text(printable(data.path), "bold"), soft_wrap=True)
    screen.print(f"{_count(data.attempts, 'attempt')}, {_count(len(data.ranks), 'rank')}; {state}")
    screen.print(
        f"{_count(data.steps, 'step')} of {_count(data.tensors, 'tensor')} with {_count(data.elements, 'element')}; "
        f"{_count(sum(data.rows.values()), 'row')} in {decimal(data.bytes_on_disk)}"
    )
    screen.print(printable(f"scopes: {', '.join(data.scopes) or 'none'}"))
    if data.tags:
        screen.print(printable(f"tags: {', '.join(f'{name}={tag}' for name, tag in data.tags.items())}"))
    _show_findings(data)
    where = f" on rank {data.ranks[0]}" if len(data.ranks) > 1 else ""
    for one in data.optimizers:
        skipped = f", {one.skipped:,} skipped" if one.skipped else ""
        title = printable(f"optimizer {one.optimizer}{where}: steps {one.first_step:,} to {one.last_step:,}{skipped}")
        rows = [(key, *vars(values).values()) for key, values in one.series.items()]
        screen.print("", output.table(title, ["", "first", "last", "min", "median", "max"], rows[:_MOST_CURVES]))
        if len(rows) > _MOST_CURVES:
            screen.print(f"{len(rows) - _MOST_CURVES:,} more logged keys are left out; --json has all")
        if one.timing is not None:
            screen.print(str(one.timing), soft_wrap=True)
    _show_feed(data)
    if data.largest_updates:
        rows = [
            (f"{one.name} (stage {one.vpp_stage})" if one.vpp_stage else one.name, one.update_ratio)
            for one in data.largest_updates
        ]
        screen.print("", output.table(f"largest updates in the last step{where}", ["tensor", "update_ratio"], rows))
    screen.print()
    if (first := data.first_nonfinite) is not None:
        where = f"step {first.step:,}, {first.scope} of {first.name} (attempt {first.attempt}, rank {first.rank})"
        screen.print(printable(f"first NaN or Inf: {where}: {first.nans:,} NaN, {first.infs:,} Inf"), style="red")
    elif data.rows["stats"]:
        screen.print("no NaN or Inf in any recorded tensor, outside skipped steps")
    output.print_problems(data.problems)
