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

_LEAST_PATIENCE_S, _TIMES_THE_SLOWEST = 90.0, 5  # for a step after the first
_HEADINGS = {PASSED: ("Passed", "bold green"), NOT_CHECKED: ("Not checked", "bold"), FAILED: ("Failed", "bold red")}


class _Hang(NamedTuple):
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
        fixed = {"monitors": "all", "side_pass": True, "every": 1, "start": 0, "out": out or folder / "run"}
        settings = checked_settings(config, fixed | {"bad_step": {"incidents": 1, "gigabytes": 0}})
        settings = settings if settings.audit is not None else replace(settings, audit={})
        if out is not None and out.exists() and (out.is_file() or any(out.iterdir())):
            raise SettingsError(f"--out: {out} is not empty, and a trial needs a folder of its own")
        arguments, environment = launch_of(command, module, settings)
        environment[trial.ENVIRONMENT] = json.dumps([name, steps])
        code = _try(arguments, environment, folder, timeout)
        with output.problems_kept_quiet():
            results = _checklist(settings.out or folder, code)
    if json_:
        verdicts = {PASSED: "passed", FAILED: "failed", NOT_CHECKED: "unchecked"}
        output.print_json(
            [{"check": row.title, "verdict": verdicts[row.verdict], "details": row.words} for row in results]
        )
    else:
        _show(results)
    raise typer.Exit(any(one.verdict == FAILED for one in results))


def _try(arguments: list[str], environment: dict[str, str], folder: Path, timeout: float) -> int | _Hang:
    """Return the script's exit code, which is 0 if its trial was complete, unless it hangs."""
    script = subprocess.Popen(arguments, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=sys.stderr)
    progress, since, slowest = (0, 0), time.monotonic(), 0.0  # the ranks that have begun, and their steps
    try:
        while (code := script.poll()) is None:
            begun, finished = (list(folder.glob(name.format("*"))) for name in (trial.PROGRESS, trial.FINISHED))
            if finished and len(finished) == len(begun):
                return 0
            waited, present = time.monotonic() - since, (len(begun), sum(path.stat().st_size for path in begun))
            if present != progress:
                progress, since, slowest = present, time.monotonic(), max(slowest, waited * bool(progress[0]))
            elif waited > (
                max(min(_LEAST_PATIENCE_S, timeout), _TIMES_THE_SLOWEST * slowest) if progress[1] else timeout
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


def _checklist(out: Path, ending: int | _Hang) -> list["Result"]:
    from trainprobe.analysis import checklist
    from trainprobe.analysis.diagnose.diagnosis import diagnose
    from trainprobe.analysis.run import load

    title, ended = "The script trains", f"it ended with the exit code {ending}" * bool(ending)
    if isinstance(ending, _Hang):
        ended = f"it hung, or needs a longer --timeout: nothing ended for {ending.seconds:.0f} s"
    try:
        run = load(out)
    except RunError:
        return [checklist.Result(title, FAILED, ended or "it ended before any optimizer made a step")]
    diagnosis = diagnose(run)
    trains = checklist.Result(title, PASSED, f"{diagnosis.steps} steps were made")
    if ended or not diagnosis.steps:
        trains = checklist.Result(title, FAILED, f"{ended or 'the trial ended'} after {diagnosis.steps} steps")
    return [trains, *checklist.results(run, diagnosis)]


def _show(results: list["Result"]) -> None:
    screen = output.console()
    for verdict, heading in _HEADINGS.items():
        if some := [one for one in results if one.verdict == verdict]:
            screen.print(Text(f"\n{heading[0]}", heading[1]))
        for one in some:
            screen.print(
                Text.assemble("  ", (printable(one.title), "bold"), f": {printable(one.words)}"), soft_wrap=True
            )
    failures = sum(one.verdict == FAILED for one in results)
    screen.print(f"\n{failures} failed." if failures else "\nNothing failed.")
