"""`trainprobe check`."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import psutil
import typer
from rich.text import Text

from trainprobe.api.settings import checked_settings
from trainprobe.cli import output
from trainprobe.cli.run import Script, launch_of
from trainprobe.core.errors import RunError, SettingsError, printable
from trainprobe.core.schema.audits import FAILED, NOT_CHECKED, PASSED
from trainprobe.replay import trial

if TYPE_CHECKING:
    from trainprobe.analysis.checklist import Result

_LEAST_STEP_TIMEOUT_S, _TIMEOUT_PER_SLOWEST_STEP = 90.0, 5  # for each step after the first
_HEADINGS = {PASSED: ("Passed", "bold green"), NOT_CHECKED: ("Not checked", "bold"), FAILED: ("Failed", "bold red")}


class _Hang(NamedTuple):
    """The result of a trial that stopped making progress."""

    seconds: float  # for which no step had ended


def check(
    command: Script,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module.")] = False,
    steps: Annotated[int, typer.Option(min=2, help="How many steps to try.")] = 12,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for the start, and for the first step.")] = 900,
    out: Annotated[Path | None, typer.Option(help="Keep the trial's record in this folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A file of settings, such as the rules' thresholds.")] = None,
    json_: Annotated[bool, typer.Option("--json", help="Print for machines.")] = False,
) -> None:
    """Audit a few steps of a script with every monitor on, and print a checklist. Exits with 1 if something fails."""
    with tempfile.TemporaryDirectory(prefix="trainprobe-") as name:
        folder = Path(name)
        trial_settings = {"monitors": "all", "side_pass": True, "every": 1, "start": 0, "out": out or folder / "run"}
        settings = checked_settings(config, trial_settings | {"bad_step": {"incidents": 1, "gigabytes": 0}})
        settings = settings if settings.audit is not None else replace(settings, audit={})
        if out is not None and out.exists() and (out.is_file() or any(out.iterdir())):
            raise SettingsError(f"--out: {out} is not empty, and a trial needs a folder of its own")
        arguments, environment = launch_of(command, module, settings)
        environment[trial.ENVIRONMENT] = json.dumps([name, steps])
        code = _run_trial(arguments, environment, folder, timeout)
        with output.problems_kept_quiet():
            results = _build_checklist(settings.out or folder, code)
    if json_:
        verdicts = {PASSED: "passed", FAILED: "failed", NOT_CHECKED: "unchecked"}
        output.print_json(
            [{"check": row.title, "verdict": verdicts[row.verdict], "details": row.words} for row in results]
        )
    else:
        _print_checklist(results)
    raise typer.Exit(any(result.verdict == FAILED for result in results))


def _run_trial(arguments: list[str], environment: dict[str, str], folder: Path, timeout: float) -> int | _Hang:
    """Run the script until its trial is complete, it exits or it hangs, and then kill it and its children.

    Return 0 for a complete trial, the exit code if the script exited, or a `_Hang`.
    """
    script = subprocess.Popen(arguments, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=sys.stderr)
    # `progress` counts the ranks that have begun, and their steps.
    progress, last_progress_time, slowest = (0, 0), time.monotonic(), 0.0
    try:
        while (code := script.poll()) is None:
            begun, finished = (list(folder.glob(name.format("*"))) for name in (trial.PROGRESS, trial.FINISHED))
            if finished and len(finished) == len(begun):
                return 0
            waited, current_progress = (
                time.monotonic() - last_progress_time,
                (len(begun), sum(path.stat().st_size for path in begun)),
            )
            if current_progress != progress:
                progress, last_progress_time, slowest = (
                    current_progress,
                    time.monotonic(),
                    max(slowest, waited * bool(progress[0])),
                )
            elif waited > (
                max(min(_LEAST_STEP_TIMEOUT_S, timeout), _TIMEOUT_PER_SLOWEST_STEP * slowest)
                if progress[1]
                else timeout
            ):
                return _Hang(waited)
            time.sleep(0.05)
        return code
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(script.pid)
            for process in (parent, *parent.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        script.wait()


def _build_checklist(out: Path, ending: int | _Hang) -> list["Result"]:
    """Diagnose the trial recorded in `out`, and return its checklist, starting with whether the script trained."""
    from trainprobe.analysis import checklist
    from trainprobe.analysis.diagnose.diagnosis import diagnose
    from trainprobe.analysis.run import load

    title, failure = "The script trains", f"it ended with the exit code {ending}" * bool(ending)
    if isinstance(ending, _Hang):
        failure = f"it hung, or needs a longer --timeout: nothing ended for {ending.seconds:.0f} s"
    try:
        run = load(out)
    except RunError:
        return [checklist.Result(title, FAILED, failure or "it ended before any optimizer made a step")]
    diagnosis = diagnose(run)
    training_result = checklist.Result(title, PASSED, f"{diagnosis.steps} steps were made")
    if failure or not diagnosis.steps:
        training_result = checklist.Result(
            title, FAILED, f"{failure or 'the trial ended'} after {diagnosis.steps} steps"
        )
    return [training_result, *checklist.results(run, diagnosis)]


def _print_checklist(results: list["Result"]) -> None:
    """Print the checklist grouped by verdict, and the number of failures."""
    screen = output.console()
    for verdict, heading in _HEADINGS.items():
        if group := [result for result in results if result.verdict == verdict]:
            screen.print(Text(f"\n{heading[0]}", heading[1]))
        for result in group:
            screen.print(
                Text.assemble("  ", (printable(result.title), "bold"), f": {printable(result.words)}"), soft_wrap=True
            )
    failures = sum(result.verdict == FAILED for result in results)
    screen.print(f"\n{failures} failed." if failures else "\nNothing failed.")
