"""The error that says why a pass could not be replayed."""

from trainprobe.core.errors import describe


class ReplayError(Exception):
    """The pass cannot be run again. The message ends the sentence "It was not run again: "."""


def reason_of(error: Exception) -> str:
    """Return the clause that explains why a replay did not run, for a `ReplayError` or any other exception."""
    return str(error) if isinstance(error, ReplayError) else f"that raised {describe(error)}"
