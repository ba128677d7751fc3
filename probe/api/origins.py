"""`trace_nonfinite`."""

import contextlib
import importlib
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from trainprobe.core.errors import SettingsError, Unsupported, printable, warn
from trainprobe.replay import trace

_MOST_ORIGINS = 20


@dataclass(frozen=True)
class Origin:
    """`phase` is "forward" or "backward". A backward operation has the `file` and `line` of its forward one."""

    operation: str
    phase: str
    file: str | None
    line: int | None
    nans: int
    infs: int
    message: str

    def __str__(self) -> str:
        return self.message


class _Search(trace.Trace):
    """Prints each place where NaN or Inf begins, once."""

    def __init__(self, raises: bool) -> None:
        super().__init__()
        self.origins: list[Origin] = []
        self.tell, self._raises, self._told = self._print, raises, set[trace.Site]()

    def _print(self, origin: trace.Origin) -> None:
        site, result = origin.site, origin.result
        is_old = origin.holder is not None and bool(self.origins)
        if origin.is_mask or origin.how == trace.AS_ASKED or is_old or site in self._told:
            return
        if len(self.origins) >= _MOST_ORIGINS:
            return
        self._told.add(site)
        how = origin.how or f"from inputs that came with {origin.made}"
        headline = f"{site.operation} made {result.nans:,} NaN and {result.infs:,} Inf {how}, in the {site.phase} pass"
        shown = [f"  {file}:{line}: {linecache.getline(file, line).strip()}" for file, line in reversed(site.lines)]
        message = "\n".join(map(printable, [headline, *shown]))
        file, line = site.lines[-1] if site.lines else (None, None)
        self.origins.append(Origin(site.operation, site.phase, file, line, result.nans, result.infs, message))
        if self._raises:
            raise FloatingPointError(message)
        with contextlib.suppress(OSError, ValueError):  # stderr is closed
            print(f"trainprobe: {message}", file=sys.stderr)


@contextlib.contextmanager
def trace_nonfinite(raises: bool = False) -> Iterator[list[Origin]]:
    """Check each operation in the block, forward and backward, for the start of a NaN or Inf.

    Each origin is printed and added to the list that this yields. With `raises`, the first raises FloatingPointError.
    """
    loaded = [name for name in ("torch", "mindspore") if name in sys.modules]
    if not loaded:
        raise SettingsError("trace_nonfinite: import torch or mindspore first")
    search = _Search(raises)
    with contextlib.ExitStack() as modes:
        for name in loaded:
            try:
                modes.enter_context(
                    importlib.import_module(f"trainprobe.adapters.{name}.replay.tracing").TraceMode(search)
                )
            except Unsupported as error:
                warn(f"trace_nonfinite cannot see the operations of {name}: {error}")
        yield search.origins
    if not search.count:
        warn("trace_nonfinite saw no operation: it cannot look into a MindSpore graph, or into another thread")
