"""The Plotly figures of `Run.plot`."""

import html
from typing import Any

import numpy as np
import plotly.graph_objects as go

from trainprobe.analysis import overview
from trainprobe.analysis.scanner import Numbers, Texts
from trainprobe.analysis.tables import RunTables
from trainprobe.core import schema
from trainprobe.core.errors import RunError, nearest

_MOST_LINES, _MOST_POINTS, _MOST_CELLS = 8, 3000, 500_000
_STATS = (*schema.STAT_VALUES[:-1], "rms")


def plot(run: RunTables, name: Texts, scope: str, value: str, steps: Numbers) -> Any:
    """Return a figure of a column of `steps`, or of the tensors that match `name`: lines for a few, else a heat map."""
    history = run.history()
    table, figure = history.steps(steps), go.Figure(layout={"template": "plotly_white", "xaxis_title": "step"})
    curves = [column for column in table if table[column].dtype.kind in "fi" and table[column].notna().any()]
    if table.empty:
        raise RunError("nothing to plot: " + ("the run has no step" if steps is None else f"no step is in {steps!r}"))
    if isinstance(name, str) and name in curves:
        for (rank, optimizer), rows in table.dropna(subset=[name]).sort_values("step").groupby(["rank", "optimizer"]):
            _add_line(
                figure,
                _escape_markup(f"rank {rank}, optimizer {optimizer}"),
                rows["step"].to_numpy(),
                rows[name].to_numpy(float),
            )
        return figure.update_layout(yaxis_title=_escape_markup(name))
    if value not in (*_STATS, *schema.SIGNAL_VALUES):
        raise RunError(f"value: there is no column {value!r}. {nearest(value, (*_STATS, *schema.SIGNAL_VALUES))}")
    is_signal = value in schema.SIGNAL_VALUES
    tensors = _matching_tensors(history, name, None if is_signal else scope, steps, curves)
    labels = [_escape_markup(overview.label(tensor, table["optimizer"].nunique() > 1)) for tensor in tensors]
    buckets = overview.Buckets.of(table["step"], min(_MOST_POINTS, max(_MOST_CELLS // len(tensors), 10)))
    row_by_tensor = {tensor: row for row, tensor in enumerate(tensors)}
    layer = overview.Layer("signals", value) if is_signal else overview.Layer("stats", value, scope)
    sign, names = (
        -1 if value == "min" else 1,
        [tensor[2] for tensor in tensors] if len(tensors) <= _MOST_LINES else None,
    )
    grid = overview.grid_of(overview.Request(history, row_by_tensor, buckets, [layer], steps, names=names, sign=sign))
    maxima, title = grid.values[0], _escape_markup(value if is_signal else f"{value} of {scope}")
    extreme = np.where(np.isinf(maxima), maxima, sign * maxima)
    if len(tensors) <= _MOST_LINES:
        for label, line_steps, values in zip(labels, grid.steps[0], extreme, strict=True):
            _add_line(figure, label, line_steps[~np.isnan(values)], values[~np.isnan(values)])
        return figure.update_layout(yaxis_title=title, showlegend=True)
    with np.errstate(all="ignore"):
        logs = np.where(np.isfinite(extreme) & (extreme != 0), np.log10(np.abs(extreme)), np.nan)
    figure.add_heatmap(x=buckets.firsts, y=labels, z=logs, colorscale="Viridis", colorbar_title="log10")
    nonfinite_cells = np.where(np.isinf(maxima), 1, np.nan)
    figure.add_heatmap(
        x=buckets.firsts,
        y=labels,
        z=nonfinite_cells,
        colorscale=["red", "red"],
        showscale=False,
        name="NaN or Inf",
        hoverongaps=False,
    )
    return figure.update_layout(title=title, yaxis={"autorange": "reversed", "type": "category"})


def _matching_tensors(
    run: RunTables, name: Texts, scope: str | None, steps: Numbers, curves: list[Any]
) -> list[overview.Tensor]:
    """Return the tensors that match `name` in `stats`, or in `signals` if there is no `scope`.

    If none does, raise RunError with a hint.
    """
    keys = ["optimizer", "vpp_stage", "name"]
    chunks = (
        run._scan_encoded("stats", keys, steps, name=name, scope=scope)
        if scope
        else run._scan_encoded("signals", keys, steps, name=name)
    )
    if not (tensors := overview.tensors_among(chunks)):
        chunk = next((chunk for chunk in run._scan("stats", steps, name=name) if chunk.num_rows), None)
        if chunk is None and name is not None:
            hint = nearest(name, [*run.tensors()["name"], *curves]) if isinstance(name, str) else ""
            raise RunError(f"nothing to plot: no row has the name {name!r}. {hint}".strip())
        hint = f" There are {', '.join(chunk['scope'].unique().to_pylist())}." if chunk and scope else ""
        raise RunError(
            f"nothing to plot: no such row {f'has the scope {scope!r}' if scope else 'is in signals'}.{hint}"
        )
    return tensors


def _escape_markup(text: str) -> str:
    """Escape text for a label, in which Plotly would read HTML tags."""
    return html.escape(text, quote=False)


def _add_line(figure: Any, label: str, steps: Any, values: Any) -> None:
    """Add a downsampled curve to a figure, with red crosses at the steps where it is NaN or Inf."""
    steps, values = overview.thinned(steps, values, _MOST_POINTS)
    finite = np.isfinite(values)
    figure.add_scatter(
        x=steps, y=np.where(finite, values, np.nan), name=label, mode="lines" if len(steps) > 30 else "lines+markers"
    )
    if not finite.all():
        top = np.full((~finite).sum(), values[finite].max() if finite.any() else 0)
        figure.add_scatter(
            x=steps[~finite], y=top, name=f"{label}: NaN or Inf", mode="markers", marker={"color": "red", "symbol": "x"}
        )
