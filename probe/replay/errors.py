"""Why a pass was not run again."""

from trainprobe.core.errors import describe


class ReplayError(Exception):
    """The pass cannot be run again. The message ends the sentence "It was not run again: "."""


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, ReplayError) else f"that raised {describe(error)}"
