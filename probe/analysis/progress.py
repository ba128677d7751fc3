"""Progress reports for long reads. They are shown only if a `display` is set, as the commands do."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int], contextlib.AbstractContextManager[Advance]]  # takes a title and a total

display: ContextVar[Display | None] = ContextVar("display", default=None)
_advance_rows_read: ContextVar[Advance | None] = ContextVar("rows_read", default=None)


@contextlib.contextmanager
def stage(title: str, total: int) -> Iterator[Advance]:
    """Show the progress of a piece of work, if a display is set, and yield a function that advances it by an amount."""
    open_display = display.get()
    with contextlib.nullcontext(lambda _: None) if open_display is None else open_display(title, total) as advance:
        yield advance


@contextlib.contextmanager
def reading(title: str, rows: int) -> Iterator[None]:
    """Show a progress bar that advances as rows of `stats` are read, up to a total of `rows`."""
    with stage(title, rows) as advance:
        token = _advance_rows_read.set(advance)
        try:
            yield
        finally:
            _advance_rows_read.reset(token)


def read(rows: int) -> None:
    """Advance the current `reading` progress bar, if there is one, by a number of rows."""
    if (advance := _advance_rows_read.get()) is not None:
        advance(rows)
