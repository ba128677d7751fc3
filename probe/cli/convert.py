"""`trainprobe export` and `trainprobe import`."""

import contextlib
import enum
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from trainprobe.cli import output
from trainprobe.core.errors import RunError, printable


class Format(str, enum.Enum):
    csv = "csv"
    parquet = "parquet"
    tensorboard = "tensorboard"
    msprobe = "msprobe"


@contextlib.contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Create and yield an output folder, which must be new or empty. If the block fails, remove what it wrote."""
    existed = out.exists()
    if existed and not (out.is_dir() and not any(out.iterdir())):
        raise RunError(f"--out: {out} exists and is not an empty folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
        yield out.absolute()
    except BaseException as error:
        for path in list(out.iterdir()) if existed else [out]:
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if isinstance(error, OSError):
            raise RunError(f"--out: {out} cannot be written: {error.strerror or error}") from None
        raise


def export(
    run: Annotated[Path, typer.Argument(help="The run's folder.", metavar="RUN")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    format: Annotated[Format, typer.Option("--format", "--to", case_sensitive=False)] = Format.csv,
) -> None:
    """Write a run as one file for each table, as TensorBoard's events, or in msprobe's layout."""
    from trainprobe.analysis import export as formats
    from trainprobe.analysis.run import load

    with output.problems_kept_quiet():
        opened = load(run)
        with _new_folder(out) as folder:
            notes = formats.export(opened, format.value, folder)
    print(*map(printable, [f"wrote {out}", *(f"note: {note}" for note in notes)]), sep="\n")
    output.print_problems(opened.problems)


def import_(
    source: Annotated[Path, typer.Argument(help="The folder that msprobe's monitor wrote.", metavar="DIR")],
    out: Annotated[Path, typer.Option(help="A new folder for the run.")],
) -> None:
    """Make a run of the CSV files of msprobe's monitor, version 1 or 2."""
    from trainprobe.exporters.msprobe.importer import import_folder

    with _new_folder(out) as folder:
        rows, skipped_files = import_folder(source, folder)
    print(printable(f"wrote {out}, with {rows:,} rows"))
    if skipped_files:
        names = ", ".join(path.name for path in skipped_files[:3])
        print(
            printable(
                f"note: {len(skipped_files):,} files hold no statistics of tensors and are left out, such as {names}"
            )
        )
