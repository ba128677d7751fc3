"""Where in the program a thread is."""

import sys
import threading
from types import FrameType


def call_site(thread: int | None) -> int:
    """Stands for the chain of calls that a thread is in. A GPU's backward pass runs in a thread of its own."""
    frame: FrameType | None = (
        sys._getframe() if thread in (None, threading.get_ident()) else sys._current_frames().get(thread or 0)
    )
    lines: list[object] = []
    while frame is not None:
        lines += frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return hash(tuple(lines))
