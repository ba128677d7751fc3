"""Tells what a signal handler raises from our own faults. Python may raise it at any point of our code."""

import sys


class _NeverRaised(Exception):
    pass


raised: list[Exception] = []  # the latest one, until it is known to have reached the program


def own_faults() -> type[Exception]:
    """Return what an `except` clause is to catch: any `Exception`, unless the one in flight is a signal handler's."""
    return _NeverRaised if is_interrupt(sys.exc_info()[1]) else Exception


def is_interrupt(error: BaseException | None) -> bool:
    return not isinstance(error, Exception) or error in raised


def raise_swallowed() -> None:
    """Raise it again if a narrower clause of ours has caught it, or a finaliser that we ran has lost it."""
    if raised and raised[0] is not sys.exc_info()[1] and (error := raised.pop()).__traceback__ is not None:
        catcher = error.__traceback__.tb_frame
        frame = catcher.f_back if catcher.f_code.co_name == "__del__" else catcher
        if frame is not None and str(frame.f_globals.get("__name__")).startswith("trainprobe."):
            raised.append(error)
            raise error
