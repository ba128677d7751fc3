"""Telling whoever wants to know how far long work has come."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int], contextlib.AbstractContextManager[Advance]]  # for a title and a total

display: ContextVar[Display | None] = ContextVar("display", default=None)
_rows_read: ContextVar[Advance | None] = ContextVar("rows_read", default=None)


@contextlib.contextmanager
def stage(title: str, total: int) -> Iterator[Advance]:
    shown = display.get()
    with contextlib.nullcontext(lambda _: None) if shown is None else shown(title, total) as advance:
        yield advance


@contextlib.contextmanager
def reading(title: str, rows: int) -> Iterator[None]:
    """A stage that moves on as rows of `stats` are read."""
    with stage(title, rows) as advance:
        token = _rows_read.set(advance)
        try:
            yield
        finally:
            _rows_read.reset(token)


def read(rows: int) -> None:
    if (advance := _rows_read.get()) is not None:
        advance(rows)
