"""Values as the page takes them."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainprobe.core.errors import printable

_LONGEST_TEXT, MOST_LISTED = 2000, 100


def text(value: Any) -> str:
    whole = printable(f"{value:.6g}" if isinstance(value, float) else "" if value is None else value)
    return whole if len(whole) <= _LONGEST_TEXT else f"{whole[: _LONGEST_TEXT // 2]}…{whole[-_LONGEST_TEXT // 2 :]}"


def packed(values: Any, to_24_bits: bool = False) -> list[str]:
    """The narrowest type that holds all the values, and their bytes."""
    wide = np.asarray(values, np.float64).ravel()
    for kind in ("u1", "u2", "f4", "f8"):
        with np.errstate(all="ignore"):
            narrow = wide.astype(f"<{kind}")
            if np.allclose(narrow, wide, 2.0**-24 * (to_24_bits and kind == "f4"), 0, equal_nan=True):
                break
    return [kind, base64.b64encode(narrow.tobytes()).decode()]


def packed_steps(steps: Any) -> list[int]:
    """A first step, a stride and a count for each even stretch."""
    steps = np.asarray(steps, np.int64)
    strides = np.diff(steps, append=steps[-1:] + 1)
    starts = np.flatnonzero(np.diff(strides, prepend=0))
    stretches: list[int] = (
        np.stack([steps[starts], strides[starts], np.diff(starts, append=len(steps))], 1).ravel().tolist()
    )
    return stretches


def listed(sentences: list[str]) -> list[str]:
    """Return the first sentences, and one more that counts the rest."""
    more = len(sentences) - MOST_LISTED
    return [*map(text, sentences[:MOST_LISTED]), *[f"and {more:,} more"] * (more > 0)]


def tabled(rows: Sequence[Sequence[Any]], most: int = MOST_LISTED) -> list[list[str]]:
    """Return the first rows as text, and one more that counts the rest."""
    more = len(rows) - most
    return [*(list(map(text, row)) for row in rows[:most]), *[[f"and {more:,} more"]] * (more > 0)]
