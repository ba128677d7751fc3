"""Identifies the place in the program that a thread has reached."""

import sys
import threading
from types import FrameType


def call_site(thread: int | None) -> int:
    """Return a hash of the files and lines on a thread's call stack. None means the current thread.

    The thread is an argument because a GPU's backward pass runs in a thread of its own.
    """
    frame: FrameType | None = (
        sys._getframe() if thread in (None, threading.get_ident()) else sys._current_frames().get(thread or 0)
    )
    files_and_lines: list[object] = []
    while frame is not None:
        files_and_lines += frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return hash(tuple(files_and_lines))
