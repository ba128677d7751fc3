"""`trainprobe watch`."""

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from trainprobe.cli import output
from trainprobe.cli.diagnose import headline
from trainprobe.core.errors import printable
from trainprobe.exporters.store.liveness import SILENT_S, State

if TYPE_CHECKING:
    from trainprobe.analysis.latest import Latest

_SERIES = ("loss", "grad_norm", "lr", "loss_scale", "duration_s")
_INTERRUPTED_EXIT_CODE = 130
_ENDED_STATE_TEXTS = {
    State.FINISHED: "finished",
    State.KILLED: "killed: its process has gone without stop()",
    State.SILENT: f"probably killed: no sign of life for over {SILENT_S:g} s",
}


def watch(
    run: Annotated[Path, typer.Argument(help="The run's folder.", metavar="RUN")],
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between looks.")] = 2.0,
    once: Annotated[bool, typer.Option("--once", help="Show the run as it is now, and exit.")] = False,
    until_finding: Annotated[
        bool, typer.Option("--until-finding", help="Exit with 1 at the first warning or error.")
    ] = False,
) -> None:
    """Follow a run in the terminal until it ends or is killed, or until Ctrl-C."""
    from trainprobe.analysis.latest import Follower
    from trainprobe.analysis.run import load

    screen, last_shown, code = output.console(), None, _INTERRUPTED_EXIT_CODE * until_finding
    bars = "▁▂▃▄▅▆▇█" if screen.encoding.startswith("utf") else "_.-=+*#@"
    with output.problems_kept_quiet(), contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        follower = Follower(opened := load(run))
        live = stack.enter_context(Live(console=screen, auto_refresh=False)) if screen.is_terminal else None
        while True:
            latest = follower.look(is_last=once)
            view = _render_screen(str(opened.path), latest, bars, max(min(screen.width - 30, 60), 10))
            if live is not None:
                live.update(view, refresh=True)
            elif last_shown != (
                last_shown := (latest.ranks, list(map(str, latest.findings)), latest.state)
            ):  # a log gets only news
                screen.print(view, "")
            if until_finding and any(finding.severity != "info" for finding in latest.findings):
                code = 1
                break
            if once or latest.state is not State.RUNNING:
                code = 0
                break
            time.sleep(interval)
    output.print_problems(opened.problems)
    raise typer.Exit(code)


def _sparkline(values: Any, bars: str, width: int) -> str:
    """Return a sparkline of at most `width` characters: a bar for each span's highest value, or `!` for NaN or Inf."""
    import numpy as np

    tops = np.array(
        [np.where(np.isfinite(part), part, np.inf).max() for part in np.array_split(values, min(width, len(values)))]
    )
    finite = tops[np.isfinite(tops)]
    low, span = (finite.min(), np.ptp(finite) or 1) if len(finite) else (0, 1)
    return "".join(bars[int((top - low) / span * (len(bars) - 1))] if np.isfinite(top) else "!" for top in tops)


def _render_screen(path: str, latest: "Latest", bars: str, width: int) -> Group:
    """Return one screen of `trainprobe watch`: the state, lagging ranks, findings, sparklines and largest updates."""
    idle = "running" if latest.idle_s is None else f"last step {latest.idle_s:,.0f} s ago"
    state = _ENDED_STATE_TEXTS.get(latest.state) or ("no step yet" if latest.steps.empty else idle)
    parts: list[Any] = [Text.assemble((printable(path), "bold"), f"  {state}")]
    if len(latest.ranks) > 1:
        behind = min(latest.ranks, key=latest.ranks.__getitem__)
        lag = max(latest.ranks.values()) - latest.ranks[behind]
        parts.append(Text(f"{len(latest.ranks):,} ranks" + f"; rank {behind} is {lag:,} steps behind" * (lag > 1)))
    has_several_optimizers = len(latest.steps) and latest.steps["optimizer"].nunique() > 1
    parts += [
        headline(finding, optimizers=bool(has_several_optimizers))
        for finding in sorted(latest.findings, key=lambda finding: finding.severity == "info")[:6]
    ]
    for optimizer, rows in latest.steps.groupby("optimizer") if len(latest.steps) else ():
        series = {key: values for key in _SERIES if len(values := rows[key].dropna().to_numpy(float))}
        cells = [(key, _sparkline(values, bars, width), float(values[-1])) for key, values in series.items()]
        title = printable(f"optimizer {optimizer}: step {int(rows['step'].iloc[-1]):,}")
        parts += ["", output.table(title, ["", f"from step {int(rows['step'].iloc[0]):,}", "now"], cells, 2)]
    if latest.updates:
        parts += ["", output.table("largest updates", ["tensor", "update_ratio"], latest.updates)]
    return Group(*parts)
