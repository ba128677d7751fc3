"""The command's entry point, and the one place where errors become a message and an exit code."""

import sys
import warnings
from typing import Annotated, Any

import typer

from trainprobe import __version__
from trainprobe.analysis import progress
from trainprobe.cli import (
    check,
    compare,
    convert,
    demo,
    diagnose,
    mcp,
    output,
    report,
    run,
    runs,
    selftest,
    sql,
    summary,
    watch,
)
from trainprobe.core.errors import RecordingWarning, RunError, SettingsError, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(demo.demo)
for launcher in (run.run, check.check):
    app.command(context_settings={"allow_interspersed_args": False})(launcher)
for command in (
    summary.summary,
    diagnose.diagnose,
    report.report,
    watch.watch,
    runs.runs,
    compare.compare,
    sql.sql,
    mcp.mcp,
):
    app.command()(command)
app.command()(convert.export)
app.command("import")(convert.import_)
app.command()(selftest.selftest)


def _print_version(asked: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if asked:
        print(f"trainprobe {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A flight recorder for neural-network training."""


def main() -> None:
    """Run the `trainprobe` command. A `RunError` or `SettingsError` becomes one line on stderr and the exit code 2."""
    default_showwarning = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        """Print a `RecordingWarning` as one plain line, and any other warning as Python would."""
        if issubclass(category, RecordingWarning):
            print(f"warning: {printable(message)}", file=sys.stderr)
        else:
            default_showwarning(message, category, *args, **kwargs)

    warnings.showwarning = show_warning
    progress.display.set(output.progress_bar)
    if hasattr(sys.stdout, "reconfigure"):  # a name may hold characters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="trainprobe")
    except (RunError, SettingsError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
