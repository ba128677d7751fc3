"""The HTML that a notebook shows for a `Run`."""

from html import escape

import pandas as pd

from trainprobe.analysis.summary import ENDING_WORDS, summarise
from trainprobe.analysis.tables import RunTables

_MOST_FINDINGS = 10


def as_html(run: RunTables) -> str:
    """Return a run's summary as HTML: its size, a table of each optimizer's curves, and its findings and problems."""
    data = summarise(run)
    facts = (
        f"{data.steps:,} steps of {data.tensors:,} tensors on {len(data.ranks):,} rank{'s' * (len(data.ranks) != 1)}"
    )
    parts = [f"<b>{escape(data.path)}</b><p>{facts}; {ENDING_WORDS[data.ending]}</p>"]
    for optimizer in data.optimizers:
        table = pd.DataFrame({key: vars(series) for key, series in optimizer.series.items()}).T
        parts.append(
            table.rename_axis(columns=f"optimizer {optimizer.optimizer}").to_html(float_format="{:.4g}".format)
        )
    notes = list(map(str, data.findings))
    if (first := data.first_nonfinite) is not None:
        notes.append(f"first NaN or Inf: step {first.step:,}, {first.scope} of {first.name}")
    parts += [f"<p>{escape(note)}</p>" for note in (notes + data.problems)[:_MOST_FINDINGS]]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
