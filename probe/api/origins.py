"""`trace_nonfinite`, which finds the operations that make a NaN or Inf."""

import contextlib
import importlib
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from trainprobe.core.errors import SettingsError, Unsupported, printable, warn
from trainprobe.core.frameworks import FRAMEWORKS
from trainprobe.replay import trace

_MOST_ORIGINS = 20


@dataclass(frozen=True)
class Origin:
    """An operation at which a NaN or Inf began, with the numbers of `nans` and `infs` in its result.

    `phase` is "forward" or "backward". A backward operation has the `file` and `line` of its forward one. `message` is
    the text that was printed.
    """

    operation: str
    phase: str
    file: str | None
    line: int | None
    nans: int
    infs: int
    message: str

    def __str__(self) -> str:
        return self.message


class _ReportingTrace(trace.Trace):
    """A trace that reports each place where a NaN or Inf begins, once."""

    def __init__(self, raises: bool) -> None:
        super().__init__()
        self.origins: list[Origin] = []
        self.tell, self._raises, self._reported_sites = self._report_origin, raises, set[trace.Site]()

    def _report_origin(self, origin: trace.Origin) -> None:
        """Add an origin to `origins`, and print or raise it. Skip masks, intended values and repeated places."""
        site, result = origin.site, origin.result
        predates_the_pass = origin.holder is not None and bool(self.origins)
        if origin.is_mask or origin.how == trace.AS_ASKED or predates_the_pass or site in self._reported_sites:
            return
        if len(self.origins) >= _MOST_ORIGINS:
            return
        self._reported_sites.add(site)
        how = origin.how or f"from inputs that came with {origin.made}"
        headline = f"{site.operation} made {result.nans:,} NaN and {result.infs:,} Inf {how}, in the {site.phase} pass"
        source_lines = [
            f"  {file}:{line}: {linecache.getline(file, line).strip()}" for file, line in reversed(site.lines)
        ]
        message = "\n".join(map(printable, [headline, *source_lines]))
        file, line = site.lines[-1] if site.lines else (None, None)
        self.origins.append(Origin(site.operation, site.phase, file, line, result.nans, result.infs, message))
        if self._raises:
            raise FloatingPointError(message)
        with contextlib.suppress(OSError, ValueError):  # stderr is closed
            print(f"trainprobe: {message}", file=sys.stderr)


@contextlib.contextmanager
def trace_nonfinite(raises: bool = False) -> Iterator[list[Origin]]:
    """Find the operations that make a NaN or Inf inside a `with` block, in the forward and the backward pass.

    The block yields a list. Each origin is printed to stderr and added to that list, once for each place in the code
    and up to 20 in all. An origin has `operation`, `phase` ("forward" or "backward"), `file`, `line`, `nans` and
    `infs`. An Inf that the program writes itself, as for a mask, is no origin. With `raises=True`, the first origin
    raises `FloatingPointError` instead of being printed.

    No probe is needed, but torch or mindspore must be imported, or `SettingsError` is raised. Every operation is
    checked, which is slow. Operations in other threads and in MindSpore graphs are not seen.
    """
    frameworks = [name for name in FRAMEWORKS if name in sys.modules]
    if not frameworks:
        raise SettingsError("trace_nonfinite: import torch or mindspore first")
    tracer = _ReportingTrace(raises)
    with contextlib.ExitStack() as modes:
        for name in frameworks:
            try:
                modes.enter_context(
                    importlib.import_module(f"trainprobe.adapters.{name}.replay.tracing").TraceMode(tracer)
                )
            except Unsupported as error:
                warn(f"trace_nonfinite cannot see the operations of {name}: {error}")
        yield tracer.origins
    if not tracer.count:
        warn("trace_nonfinite saw no operation: it cannot look into a MindSpore graph, or into another thread")
