"""`trainprobe mcp`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from trainprobe.cli import output
from trainprobe.core.errors import RunError


def mcp(folder: Annotated[Path, typer.Argument(help="The folder with the runs.", metavar="FOLDER")]) -> None:
    """Serve the runs under a folder to a coding agent, read-only, by the Model Context Protocol on stdin and stdout."""
    if find_spec("mcp") is None:
        raise RunError("this needs the package mcp: pip install 'trainprobe[mcp]'")
    if not folder.is_dir():
        raise RunError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    from trainprobe.cli.agent_tools import server_of

    with output.problems_kept_quiet():
        server_of(folder).run()
