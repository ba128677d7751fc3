"""Tells what a signal handler raises from our own faults. Python may raise it at any point of our code."""

import sys
from types import FrameType


class _NeverRaised(Exception):
    pass


raised: list[Exception] = []  # the latest one, until it is known to have reached the program


def own_faults() -> type[Exception]:
    """Return what an `except` clause is to catch: any `Exception`, unless the one in flight is a signal handler's."""
    return _NeverRaised if is_interrupt(sys.exc_info()[1]) else Exception


def is_interrupt(error: BaseException | None) -> bool:
    return not isinstance(error, Exception) or error in raised


def raise_swallowed() -> None:
    """Raise it again if a narrower clause of ours has caught it, or a finaliser that ran in our code has lost it."""
    if raised and raised[0] is not sys.exc_info()[1] and (last := (error := raised.pop()).__traceback__) is not None:
        frame: FrameType | None = last.tb_frame  # the outermost that it has passed
        if last.tb_frame.f_lasti == last.tb_lasti and not _is_running(last.tb_frame):  # nothing there has caught it
            while frame is not None and not _is_ours(frame) and not _is_running(frame):
                frame = frame.f_back
        if frame is not None and _is_ours(frame):
            raised.append(error)
            raise error


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("trainprobe.")


def _is_running(frame: FrameType) -> bool:
    running: FrameType | None = sys._getframe()
    while running is not None and running is not frame:
        running = running.f_back
    return running is not None
