"""Warnings for a query's filter that matches nothing in the run, which would otherwise pass for an empty result."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from trainprobe.core.errors import nearest
from trainprobe.core.selection import matches


def messages(
    column: str, patterns: Sequence[str], in_result: Iterable[str], chunks: Iterable[pa.Table]
) -> Iterator[str]:
    """Yield a message, with the nearest value, for each pattern that matches nothing in a column of the run.

    `in_result` has the column's values in the query's result. The run's `chunks` are read only until each pattern has a
    match.
    """
    known = set(in_result)
    missing = [pattern for pattern in patterns if not matches(list(known), [pattern])]
    for chunk in chunks if missing else ():
        new = [text for text in pc.unique(chunk[column]).to_pylist() if text is not None and text not in known]
        known.update(new)
        if not (missing := [pattern for pattern in missing if not matches(new, [pattern])]):
            break
    for pattern in missing:
        yield f"no {column} matches {pattern!r}. {nearest(pattern, sorted(known)) or 'The table has no rows.'}"
