"""`trainprobe diagnose`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from trainprobe.cli import output
from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import printable
from trainprobe.endings.record import RULES_OF_ENDINGS

if TYPE_CHECKING:
    from trainprobe.analysis.diagnose.diagnosis import Diagnosis
    from trainprobe.core.schema.findings import Finding

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}


def diagnose(
    run: Annotated[Path, typer.Argument(help="The run's folder.", metavar="RUN")],
    json: Annotated[bool, typer.Option("--json", help="Print for machines.")] = False,
    config: Annotated[Path | None, typer.Option(help="A config file, whose rules replace the run's own.")] = None,
    every_rule: Annotated[
        bool, typer.Option("--all", help="Also list the rules that do not apply to this run.")
    ] = False,
    dask: output.Dask = None,
) -> None:
    """Name what went wrong in a run, and what could not be checked. Exits with 1 on a warning or an error."""
    from trainprobe.analysis.diagnose import diagnosis
    from trainprobe.analysis.parallel import task_runner
    from trainprobe.analysis.run import load

    rules = None if config is None else Settings.of(config).rules
    with output.problems_kept_quiet(), task_runner(dask) as runner:
        result = diagnosis.diagnose(load(run), rules, runner=runner)
    if json:
        output.print_json(asdict(result))
    else:
        show(result, every_rule)
    raise typer.Exit(any(finding.severity != "info" for finding in result.findings))


def headline(finding: "Finding", attempts: bool = False, optimizers: bool = False) -> Text:
    """Return a finding as one coloured line. `attempts` and `optimizers` add its attempt and its optimizer."""
    attempt = f"attempt {finding.attempt}, " if attempts or finding.attempt else ""
    return Text.assemble((finding.label, _STYLES[finding.severity]), " ", attempt, finding.placed(optimizers))


def show(diagnosis: "Diagnosis", every_rule: bool = False) -> None:
    """Print a diagnosis: the ending, each finding with its advice, the rules that were not checked, and file problems.

    With `every_rule`, rules that do not apply to the run are listed too.
    """
    screen = output.console()
    if diagnosis.ending is not None:
        screen.print(Text(printable(diagnosis.ending), "bold"), soft_wrap=True)
    last_attempt = max(diagnosis.attempts, default=0)
    for finding in sorted(
        diagnosis.findings,
        key=lambda finding: (
            finding.rule not in RULES_OF_ENDINGS or finding.attempt < last_attempt or finding.severity == "info"
        ),
    ):
        screen.print(headline(finding, len(diagnosis.attempts) > 1, len(diagnosis.optimizers) > 1), soft_wrap=True)
        if finding.advice:
            screen.print(f"  {printable(finding.advice)}", soft_wrap=True)
    if not diagnosis.findings:
        screen.print(
            f"No findings in {diagnosis.steps:,} steps." if diagnosis.steps else "The run has no step to check."
        )
    if lines := diagnosis.not_checked(every_rule):
        screen.print("\nNot checked:")
    for line in lines:
        screen.print(printable(f"  {line}"), style="dim", soft_wrap=True)
    output.print_problems(diagnosis.problems)
