"""`trainprobe demo`."""

import enum
import importlib
import importlib.util
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from trainprobe.api.keywords import BadStepAction
from trainprobe.cli import output
from trainprobe.cli.diagnose import show
from trainprobe.cli.summary import summary
from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import SettingsError, printable
from trainprobe.core.frameworks import FRAMEWORKS

FrameworkName = enum.Enum("FrameworkName", {name: name for name in FRAMEWORKS}, type=str)  # type: ignore[misc]


class Fault(str, enum.Enum):
    """Real mistakes that the demo can make, each named after the rule that should catch it."""

    nonfinite = "nonfinite"
    not_in_optimizer = "not_in_optimizer"
    no_gradient = "no_gradient"
    grads_not_cleared = "grads_not_cleared"
    update_too_large = "update_too_large"
    lr_zero = "lr_zero"
    update_lost_to_rounding = "update_lost_to_rounding"
    audit_slope = "audit_slope"


def demo(
    out: Annotated[Path, typer.Option(help="The folder to record into.")] = Path("runs/demo"),
    framework: Annotated[
        FrameworkName | None, typer.Option(case_sensitive=False, help="By default, the first that is installed.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to train.")] = 200,
    fault: Annotated[Fault | None, typer.Option(help="Make this mistake, and see it caught.")] = None,
) -> None:
    """Train a small transformer on Python's own documentation, record it, and show the summary."""
    from trainprobe.adapters.common.demo import FAULT_STEP, Corpus
    from trainprobe.analysis.diagnose import diagnosis
    from trainprobe.analysis.run import load
    from trainprobe.api.probe import attach

    Settings.of(None, {"out": out})
    wanted = [framework.value] if framework else list(FRAMEWORKS)
    name = next((name for name in wanted if importlib.util.find_spec(name)), None)
    if name is None:
        raise SettingsError(f"the demo needs {' or '.join(wanted)}: install trainprobe with its [{wanted[0]}] extra")
    screen = output.console(stderr=True)
    corpus = Corpus()
    screen.print(f"Training on {name}, with {len(corpus.tokens):,} characters of Python's documentation.")
    screen.print("The first start on a machine compiles the kernel, which takes some seconds.")
    training_class = importlib.import_module(f"trainprobe.adapters.{name}.demo").Training
    training = training_class(corpus.alphabet, fault and fault.value)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bad_step: BadStepAction | None = "explain" if fault is Fault.nonfinite else None
    with (
        attach(
            training.model, training.optimizer, out=out, bad_step=bad_step, audit=fault is Fault.audit_slope
        ) as probe,
        Progress(*columns, console=screen, disable=not screen.is_terminal) as progress,
    ):
        task = progress.add_task("", total=steps)
        for step in range(1, steps + 1):
            loss = training.step(*corpus.batch())
            probe.log(loss=loss)
            progress.update(task, advance=1, description=f"loss {loss:.3f}")
            if not screen.is_terminal and step % max(steps // 10, 1) == 0:
                screen.print(f"step {step}/{steps}  loss {loss:.3f}")
    screen.print()
    summary(out)
    print()
    show(diagnosis.diagnose(load(out), latest=True))
    for incident in load(out).incidents()[-1:] if fault is Fault.nonfinite and steps > FAULT_STEP else ():
        fresh = training_class(corpus.alphabet, None)
        incident.restore(fresh.model, fresh.optimizer)
        loss = fresh.loss(*incident.batches[0][:3]).item()
        print(f"\nStep {incident.step} is saved in {printable(incident.path)}.")
        print(f"A new model, restored from there, has a loss of {loss} on its batch.")
        print('With bad_step="skip", that update is left out and training goes on.')
