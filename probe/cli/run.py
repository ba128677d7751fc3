"""`trainprobe run`."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from trainprobe.api import startup
from trainprobe.api.settings import checked_settings
from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import SettingsError, printable
from trainprobe.exporters.layout import require_writable
from trainprobe.exporters.store.attempts import default_folder

RepeatedOption = list[str] | None
Script = Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="The script and its arguments.")]


def run(
    command: Script,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module.")] = False,
    out: Annotated[str | None, typer.Option(help="The folder to record into.")] = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML, JSON or YAML file of settings. Options win over it.")
    ] = None,
    format: Annotated[
        RepeatedOption, typer.Option(help="parquet, csv, tensorboard, wandb, mlflow, or several.")
    ] = None,
    monitors: Annotated[RepeatedOption, typer.Option(help="Such as grad,activation.")] = None,
    include: Annotated[
        RepeatedOption, typer.Option(help="Record only names that match this glob. May be repeated.")
    ] = None,
    exclude: Annotated[
        RepeatedOption, typer.Option(help="Leave out names that match this glob. May be repeated.")
    ] = None,
    start: Annotated[int | None, typer.Option(help="The first step to record.")] = None,
    stop: Annotated[int | None, typer.Option(help="The step before which to stop.")] = None,
    every: Annotated[str | None, typer.Option(help="Record one step in this many, or auto.")] = None,
    ranks: Annotated[RepeatedOption, typer.Option(help="The ranks that record, such as 0,4.")] = None,
    first_step: Annotated[int | None, typer.Option(help="The number of the first step.")] = None,
    accumulation_steps: Annotated[int | None, typer.Option(help="Backward passes meant for each step.")] = None,
    exact: Annotated[bool | None, typer.Option("--exact", help="Work out signals from every element.")] = None,
    escalate: Annotated[bool | None, typer.Option("--escalate", help="Look deeper after a finding.")] = None,
    bad_step: Annotated[str | None, typer.Option(help="On NaN or a spike: explain, skip or stop.")] = None,
    side_pass: Annotated[bool | None, typer.Option("--side-pass", help="See inside a compiled model.")] = None,
    audit: Annotated[bool | None, typer.Option("--audit", help="Test the first steps by experiment.")] = None,
    stall_s: Annotated[float | None, typer.Option(help="Seconds after which a step counts as hung.")] = None,
    notify: Annotated[str | None, typer.Option(help="Post each warning and error here.", metavar="URL")] = None,
    tags: Annotated[RepeatedOption, typer.Option("--tag", help="A label such as width=256. May be repeated.")] = None,
    strict: Annotated[bool | None, typer.Option("--strict", help="Raise when recording fails.")] = None,
) -> None:
    """Run a training script, unchanged, and record each optimizer that steps in it."""
    given = {name: value for name, value in locals().items() if name not in ("command", "module", "config")}
    given |= {
        "format": _split_commas(format),
        "monitors": _split_commas(monitors),
        "include": include or None,
        "exclude": exclude or None,
    }
    given["ranks"] = [int(rank) if rank.isdecimal() else rank for rank in _split_commas(ranks) or ()] or None
    given["every"] = int(every) if every and every.lstrip("-").isdecimal() else every
    given["tags"] = dict(map(_parse_tag, tags or ())) or None
    settings = checked_settings(config, given)
    settings = replace(settings, out=settings.out or default_folder())
    arguments, environment = launch_of(command, module, settings)
    print(f"trainprobe: recording to {printable(settings.out)}", file=sys.stderr, flush=True)
    environment["TRAINPROBE_RUN_PID"] = str(os.getpid())
    if sys.platform == "win32":
        raise typer.Exit(subprocess.call(arguments, env=environment))
    os.execve(arguments[0], arguments, environment)  # the script takes this process over, signals and exit code


def launch_of(command: list[str], module: bool, settings: Settings) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment that start a script, module or launcher with recording turned on."""
    launcher = None if module else _find_launcher(command[0])
    if not module and not launcher and not os.path.exists(command[0]):
        hint = (
            "give the script alone, without the interpreter"
            if command[0].startswith("python")
            else "use -m for a module"
        )
        raise SettingsError(f"there is no script {command[0]}: {hint}")
    require_writable(settings.out or Path())
    file = settings.config_file
    paths = [str(Path(startup.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "TRAINPROBE_RUN": json.dumps(settings.as_json() | {"notify": settings.notify}),
        "TRAINPROBE_RUN_CONFIG": json.dumps(file and [str(file.path), file.values, list(file.keywords)], default=str),
    }
    arguments = [launcher, *command[1:]] if launcher else [sys.executable, *(["-m"] if module else []), *command]
    return arguments, environment


def _find_launcher(name: str) -> str | None:
    """Return the path of a distributed launcher such as torchrun, or None if `name` is not one or is a local file."""
    if name not in ("torchrun", "msrun", "deepspeed", "accelerate", "mpirun") or os.path.exists(name):
        return None
    return shutil.which(name, path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]))


def _split_commas(values: RepeatedOption) -> RepeatedOption:
    """Flatten repeated, comma-separated option values into one list, or None if there are none."""
    return [part.strip() for value in values or () for part in value.split(",")] or None


def _parse_tag(option: str) -> tuple[str, str | float]:
    """Return the name and the value of a `--tag`. A value that is written as a number or a flag becomes one."""
    name, equals, value = option.partition("=")
    if not equals:
        raise SettingsError(f"--tag: expected NAME=VALUE, got {option!r}")
    with contextlib.suppress(msgspec.DecodeError):
        return name, msgspec.json.decode(value, type=int | float | bool)
    return name, value
