"""Encoding texts and arrays compactly for the report's page."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainprobe.core.errors import printable

_LONGEST_TEXT, MOST_LISTED = 2000, 100


def text(value: Any) -> str:
    """Return a value as text for the page. Floats get 6 digits, None is empty, and long text loses its middle."""
    whole = printable(f"{value:.6g}" if isinstance(value, float) else "" if value is None else value)
    return whole if len(whole) <= _LONGEST_TEXT else f"{whole[: _LONGEST_TEXT // 2]}…{whole[-_LONGEST_TEXT // 2 :]}"


def packed(values: Any, to_24_bits: bool = False) -> list[str]:
    """Return the narrowest dtype that holds the numbers exactly, and their bytes in it as base64.

    With `to_24_bits`, rounding to float32 is allowed.
    """
    wide = np.asarray(values, np.float64).ravel()
    for dtype in ("u1", "u2", "f4", "f8"):
        with np.errstate(all="ignore"):
            narrow = wide.astype(f"<{dtype}")
            if np.allclose(narrow, wide, 2.0**-24 * (to_24_bits and dtype == "f4"), 0, equal_nan=True):
                break
    return [dtype, base64.b64encode(narrow.tobytes()).decode()]


def packed_steps(steps: Any) -> list[int]:
    """Run-length encode step numbers, as a flat list with a first step, a stride and a count for each even stretch."""
    steps = np.asarray(steps, np.int64)
    strides = np.diff(steps, append=steps[-1:] + 1)
    starts = np.flatnonzero(np.diff(strides, prepend=0))
    stretches: list[int] = (
        np.stack([steps[starts], strides[starts], np.diff(starts, append=len(steps))], 1).ravel().tolist()
    )
    return stretches


def listed(sentences: list[str]) -> list[str]:
    """Return the first `MOST_LISTED` sentences as text for the page, with "and N more" if there are others."""
    more = len(sentences) - MOST_LISTED
    return [*map(text, sentences[:MOST_LISTED]), *[f"and {more:,} more"] * (more > 0)]


def tabled(rows: Sequence[Sequence[Any]], most: int = MOST_LISTED) -> list[list[str]]:
    """Return the first `most` rows with their cells as text, and a row "and N more" if there are others."""
    more = len(rows) - most
    return [*(list(map(text, row)) for row in rows[:most]), *[[f"and {more:,} more"]] * (more > 0)]
