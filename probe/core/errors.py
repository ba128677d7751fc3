"""The errors and the warning that trainprobe raises, and the wording that they share."""

import contextlib
import difflib
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterable


class SettingsError(ValueError):
    """A setting or config file is wrong. Raised before anything is installed."""

    def __init__(self, message: str) -> None:
        """Replace each URL in the message, since a secret webhook URL may have been given as any setting or key."""
        super().__init__(re.sub(r"(?i)https?:/+[^\s'\"]+", "<URL>", message))


class RecordingError(RuntimeError):
    """Something could not be recorded. Raised into a training loop only with `strict=True`."""


class Unsupported(RuntimeError):
    """This version of a framework lacks what a feature needs."""


class BadStep(RuntimeError):
    """The setting `bad_step` has stopped training. The weights are as they were before the step."""


class RunError(ValueError):
    """A folder cannot be read as a run, or a query of it is wrong."""


class RecordingWarning(UserWarning):
    """Something was not recorded, or could not be read back."""


def printable(text: object) -> str:
    """Return `text` with control characters escaped, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def warn(message: str) -> None:
    """Warn without ever raising, even under `-W error`: the caller may be inside a training step."""
    message = printable(message)
    try:
        # Show no source line: Python would show one of trainprobe's, which tells the user nothing.
        warnings.warn_explicit(message, RecordingWarning, "trainprobe", 0)
    except Exception:  # noqa: BLE001 - the filter's own error, or a closed stderr
        logging.getLogger("trainprobe").warning("trainprobe: %s", message)


def say(line: str) -> None:
    """Print a line to stderr after the prefix `trainprobe:`. Do nothing if stderr is closed."""
    with contextlib.suppress(OSError, ValueError):  # stderr is closed
        print(f"trainprobe: {line}".rstrip(), file=sys.stderr)


def is_out_of_memory(error: BaseException) -> bool:
    message_pattern = "out of memory|can(no|')t allocate memory|memory (is )?not enough|ALLOC_FAILED|bad_alloc"
    has_memory_error_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return has_memory_error_type or (
        isinstance(error, RuntimeError) and bool(re.search(message_pattern, str(error), re.I))
    )


def describe(error: BaseException) -> str:
    """Return an exception's type and the first line of its message, cut to 300 characters."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to a mistyped word, or an empty string if there is none."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    best = difflib.get_close_matches(word.lower()[:200], by_lower_case, n=1, cutoff=0)
    return f"The nearest is {by_lower_case[best[0]]!r}." if best else ""


def raised_at(error: BaseException) -> str:
    """Return ` at file.py:12` for the traceback's outermost frame outside trainprobe, or an empty string."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not str(frame.f_globals.get("__name__")).startswith("trainprobe."):
            return f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""
