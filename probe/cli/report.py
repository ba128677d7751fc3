"""`trainprobe report`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainprobe.cli import output
from trainprobe.core.errors import RunError, printable

if TYPE_CHECKING:
    from trainprobe.analysis.run import Run


def report(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders or globs of runs.", metavar="RUN...")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
    serve: Annotated[bool, typer.Option("--serve", help="Serve the page on this machine, with every row.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For --serve. By default, any that is free.")] = 0,
    dask: output.Dask = None,
) -> None:
    """Write one self-contained page with the findings, curves and layers of any number of runs."""
    from trainprobe.analysis.parallel import task_runner
    from trainprobe.analysis.report import data, page
    from trainprobe.exporters.files import replace_file
    from trainprobe.exporters.layout import require_writable

    if serve:
        _serve(folders, port)
        return
    if out.is_dir():
        raise RunError(f"--out: {out} is a folder; name the file, such as {out / 'report.html'}")
    require_writable(out.absolute().parent)
    with output.problems_kept_quiet(), task_runner(dask) as runner:
        runs = _load(folders)
        text = page.render(data.build(*runs, runner=runner)).encode()
    replace_file(out, text)
    print(printable(f"wrote {out} ({len(text) / 1e6:.1f} MB)"))
    output.print_problems(problem for run in runs for problem in run.problems)


def _load(folders: list[Path]) -> list["Run"]:
    """Open each path as a run, or as all the runs in it if it is a folder or glob of runs."""
    from trainprobe.analysis.run import load
    from trainprobe.analysis.runs import is_one_run, load_runs

    paths = (
        path for folder in folders for path in ([folder] if is_one_run(folder) else load_runs(folder).paths.values())
    )
    return list(map(load, paths))


def _serve(folders: list[Path], port: int) -> None:
    """Serve a live report on the runs, and print its URL. Return at Ctrl-C."""
    from trainprobe.analysis.report.server import ReportServer

    with output.problems_kept_quiet(), ReportServer(_load(folders), port) as server:
        print(f"serving {server.url} until Ctrl-C", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()
