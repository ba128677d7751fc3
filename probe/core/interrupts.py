"""Tells exceptions raised by the program's signal handlers from trainprobe's own errors.

Python may run a handler at any point of trainprobe's code, and the handler's exception must reach the program.
"""

import sys
from types import FrameType


class _NeverRaised(Exception):
    pass


# the latest exception from a signal handler, until it is known to have reached the program
raised: list[Exception] = []


def own_faults() -> type[Exception]:
    """Return the class for an `except` clause that catches any `Exception` but one raised by a signal handler."""
    return _NeverRaised if is_interrupt(sys.exc_info()[1]) else Exception


def is_interrupt(error: BaseException | None) -> bool:
    """Return whether `error` came from a signal handler, or is not an `Exception` (such as `KeyboardInterrupt`)."""
    return not isinstance(error, Exception) or error in raised


def raise_swallowed() -> None:
    """Re-raise a signal handler's exception if an `except` clause or a finaliser within trainprobe swallowed it."""
    if raised and raised[0] is not sys.exc_info()[1] and (last := (error := raised.pop()).__traceback__) is not None:
        frame: FrameType | None = last.tb_frame  # the outermost frame that the exception reached
        # that frame did not catch the exception
        if last.tb_frame.f_lasti == last.tb_lasti and not _is_on_call_stack(last.tb_frame):
            while frame is not None and not _is_trainprobe_frame(frame) and not _is_on_call_stack(frame):
                frame = frame.f_back
        if frame is not None and _is_trainprobe_frame(frame):
            raised.append(error)
            raise error


def _is_trainprobe_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("trainprobe.")


def _is_on_call_stack(frame: FrameType) -> bool:
    running: FrameType | None = sys._getframe()
    while running is not None and running is not frame:
        running = running.f_back
    return running is not None
