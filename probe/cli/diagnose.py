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
        verdict = diagnosis.diagnose(load(run), rules, runner=runner)
    if json:
        output.print_json(asdict(verdict))
    else:
        show(verdict, every_rule)
    raise typer.Exit(any(finding.severity != "info" for finding in verdict.findings))


def headline(finding: "Finding", attempts: bool = False, optimizers: bool = False) -> Text:
    """The attempt and the optimizer are named in a run that has several."""
    attempt = f"attempt {finding.attempt}, " if attempts or finding.attempt else ""
    return Text.assemble((finding.label, _STYLES[finding.severity]), " ", attempt, finding.placed(optimizers))


def show(verdict: "Diagnosis", every_rule: bool = False) -> None:
    screen = output.console()
    if verdict.ending is not None:
        screen.print(Text(printable(verdict.ending), "bold"), soft_wrap=True)
    last = max(verdict.attempts, default=0)
    for finding in sorted(
        verdict.findings,
        key=lambda own: own.rule not in RULES_OF_ENDINGS or own.attempt < last or own.severity == "info",
    ):
        screen.print(headline(finding, len(verdict.attempts) > 1, len(verdict.optimizers) > 1), soft_wrap=True)
        if finding.advice:
            screen.print(f"  {printable(finding.advice)}", soft_wrap=True)
    if not verdict.findings:
        screen.print(f"No findings in {verdict.steps:,} steps." if verdict.steps else "The run has no step to check.")
    unchecked = [blind for blind in verdict.unchecked if blind.matters or every_rule]
    several = len({blind.optimizer for blind in unchecked}) > 1
    reasons: dict[str, dict[str, None]] = {}
    for blind in unchecked:
        reasons.setdefault(f"optimizer {blind.optimizer}: " * several + blind.reason, {})[blind.rule] = None
    if reasons:
        screen.print("\nNot checked:")
    for reason, rules in reasons.items():
        screen.print(printable(f"  {', '.join(rules)}: {reason}"), style="dim", soft_wrap=True)
    output.print_problems(verdict.problems)
