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
        _print_summary(data)


def _pluralize(number: int, noun: str) -> str:
    """Return a number with its noun in the singular or plural, such as "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _print_losses_and_batches(data: "Summary") -> None:
    """Print a table of the run's kinds of loss, and one of the statistics of its input fields."""
    screen, fields = output.console(), data.fields[:_MOST_FIELDS]
    if data.losses:
        losses = [
            (loss.optimizer, loss.kind or "unknown", loss.reduction, loss.passes, loss.counted, loss.chance)
            for loss in data.losses
        ]
        screen.print(
            "", output.table("losses", ["optimizer", "kind", "reduction", "passes", "labels", "chance"], losses, 3)
        )
    if fields:
        has_several_modules = len({field.name for field in fields}) > 1
        rows = [
            (
                f"{field.name}: " * has_several_modules + field.field,
                field.phase,
                "x".join(map(str, field.shape)),
                field.min,
                field.max,
                field.mean,
                field.deviation,
                field.nonfinite,
            )
            for field in fields
        ]
        title = "batches" + f": {len(fields)} of {len(data.fields)} fields" * (len(fields) < len(data.fields))
        screen.print(
            "", output.table(title, ["field", "phase", "shape", "min", "max", "mean", "std", "NaN, Inf"], rows, 3)
        )


def _print_findings(data: "Summary") -> None:
    """Print the first few findings that the run stored, or a line that says there are none."""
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


def _print_summary(data: "Summary") -> None:
    """Print a run's whole summary: its size, findings, curves, inputs, largest updates, and first NaN or Inf."""
    from trainprobe.analysis.summary import ENDING_WORDS

    screen, state = output.console(), ENDING_WORDS[data.ending]
    screen.print(Text(printable(data.path), "bold"), soft_wrap=True)
    screen.print(f"{_pluralize(data.attempts, 'attempt')}, {_pluralize(len(data.ranks), 'rank')}; {state}")
    screen.print(
        f"{_pluralize(data.steps, 'step')} of {_pluralize(data.tensors, 'tensor')} "
        f"with {_pluralize(data.elements, 'element')}; "
        f"{_pluralize(sum(data.rows.values()), 'row')} in {decimal(data.bytes_on_disk)}"
    )
    screen.print(printable(f"scopes: {', '.join(data.scopes) or 'none'}"))
    if data.tags:
        screen.print(printable(f"tags: {', '.join(f'{name}={tag}' for name, tag in data.tags.items())}"))
    _print_findings(data)
    where = f" on rank {data.ranks[0]}" if len(data.ranks) > 1 else ""
    for optimizer in data.optimizers:
        skipped = f", {optimizer.skipped:,} skipped" if optimizer.skipped else ""
        title = printable(
            f"optimizer {optimizer.optimizer}{where}: "
            f"steps {optimizer.first_step:,} to {optimizer.last_step:,}{skipped}"
        )
        rows = [(key, *vars(values).values()) for key, values in optimizer.series.items()]
        screen.print("", output.table(title, ["", "first", "last", "min", "median", "max"], rows[:_MOST_CURVES]))
        if len(rows) > _MOST_CURVES:
            screen.print(f"{len(rows) - _MOST_CURVES:,} more logged keys are left out; --json has all")
        if optimizer.timing is not None:
            screen.print(str(optimizer.timing), soft_wrap=True)
    _print_losses_and_batches(data)
    if data.largest_updates:
        rows = [
            (f"{update.name} (stage {update.vpp_stage})" if update.vpp_stage else update.name, update.update_ratio)
            for update in data.largest_updates
        ]
        screen.print("", output.table(f"largest updates in the last step{where}", ["tensor", "update_ratio"], rows))
    screen.print()
    if (first := data.first_nonfinite) is not None:
        where = f"step {first.step:,}, {first.scope} of {first.name} (attempt {first.attempt}, rank {first.rank})"
        screen.print(printable(f"first NaN or Inf: {where}: {first.nans:,} NaN, {first.infs:,} Inf"), style="red")
    elif data.rows["stats"]:
        screen.print("no NaN or Inf in any recorded tensor, outside skipped steps")
    output.print_problems(data.problems)
