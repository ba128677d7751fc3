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
        """A webhook's URL is a secret, also where it has been given for another setting or as a key."""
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
    """`text` with control characters spelled out, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def warn(message: str) -> None:
    """Warn without ever raising, even under `-W error`: the caller may be inside a training step."""
    message = printable(message)
    try:
        # With no source line: the one that Python would show is ours, and says nothing to the user.
        warnings.warn_explicit(message, RecordingWarning, "trainprobe", 0)
    except Exception:  # noqa: BLE001 - the filter's own error, or a closed stderr
        logging.getLogger("trainprobe").warning("trainprobe: %s", message)


def say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # stderr is closed
        print(f"trainprobe: {line}".rstrip(), file=sys.stderr)


def is_out_of_memory(error: BaseException) -> bool:
    words = "out of memory|can(no|')t allocate memory|memory (is )?not enough|ALLOC_FAILED|bad_alloc"
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and bool(re.search(words, str(error), re.I)))


def describe(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to the closest valid one."""
    folded = {choice.lower(): choice for choice in choices}
    best = difflib.get_close_matches(word.lower()[:200], folded, n=1, cutoff=0)
    return f"The nearest is {folded[best[0]]!r}." if best else ""


def raised_at(error: BaseException) -> str:
    """The end of a sentence, with the outermost line of the traceback that is not ours."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not str(frame.f_globals.get("__name__")).startswith("trainprobe."):
            return f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""
