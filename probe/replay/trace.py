"""Following NaN and Inf through the operations of one pass, back from the result that has them.

The first operation to make one is often harmless: a mask, or the unused side of a `where`. So each tensor inherits
its origin from its inputs, and only the origin of the loss or of a gradient counts.
"""

import linecache
import math
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainprobe.core.parameters import QualifiedName
from trainprobe.core.schema.details import FORWARD
from trainprobe.core.schema.findings import quoted_source

Line = tuple[str, int]
Lines = tuple[Line, ...]  # innermost first: perhaps one in a library, and then the program's own
AS_ASKED = "as the program asked"


class TensorSummary(NamedTuple):
    """What the tracer knows of one tensor: its memory, its extreme value, and its counts of NaN and Inf."""

    memory: Hashable  # identifies the storage, so it is the same for all views
    peak: float  # NaN if it has one, else Inf if it has one, else -Inf if it has one, else its largest magnitude
    nans: int = 0
    infs: int = 0

    @staticmethod
    def of(memory: Hashable, least: float, most: float, count: Callable[[], tuple[int, int]]) -> "TensorSummary":
        """Summarise a tensor from its minimum and maximum.

        `count` counts its NaN and Inf, and is called only if needed.
        """
        peak = most if not most < math.inf else least if least == -math.inf else max(most, -least)
        return TensorSummary(memory, peak) if math.isfinite(peak) else TensorSummary(memory, peak, *count())


class Site(NamedTuple):
    """Where an operation ran. A backward operation has the module and the source lines of its forward one."""

    operation: str
    phase: str
    module: QualifiedName | None
    lines: Lines


def unknown_site(operation: str) -> Site:
    """Return the site of a forward operation whose module and source lines are unknown."""
    return Site(operation, FORWARD, None, ())


@dataclass(frozen=True)
class Origin:
    """The operation at which a NaN or Inf was made, or at which it entered the pass."""

    site: Site
    result: TensorSummary
    order: int
    how: str = "from finite inputs"
    holder: str | None = None  # words for the tensor that had it before the pass, whose first use is then `site`
    is_mask: bool = False
    is_foreign: bool = False  # it came in a tensor that is not known, such as one from another rank

    @property
    def made(self) -> str:
        """The word for the bad value: "NaN" or "Inf"."""
        return "NaN" if math.isnan(self.result.peak) else "Inf"


class Trace:
    """Tracks the origin of each NaN or Inf among the operations of a pass.

    A replay asks for the origin of a result afterwards. `trace_nonfinite` sets `tell`, to hear of each origin at once.
    """

    tell: Callable[[Origin], None] | None = None

    def __init__(self, keeps_peaks: bool = False) -> None:
        self.peaks: list[tuple[Site, float]] = []
        self.sent: Origin | None = None  # of the first NaN or Inf that went to other ranks
        self._keeps_peaks, self.count = keeps_peaks, 0
        self._origins: dict[Hashable, Origin] = {}
        self._holders: dict[Hashable, str] = {}

    def name_tensor(self, memory: Hashable, words: str) -> None:
        """Give words, such as "the batch", for a tensor that exists before the pass, in case it holds NaN or Inf."""
        self._holders[memory] = words

    def add_operation(
        self,
        site: Callable[[], Site],
        inputs: Callable[[], Iterable[TensorSummary]],
        outputs: Sequence[TensorSummary],
        arguments: Iterable[object] = (),
    ) -> Origin | None:
        """Follow one operation, and return the origin of any NaN or Inf in its results.

        Among its `arguments`, the program may itself have written NaN or Inf, as it does for a mask.
        """
        self.count += 1
        if self._keeps_peaks and outputs:
            self.peaks.append(
                (site(), max((summary.peak for summary in outputs if math.isfinite(summary.peak)), default=0.0))
            )
        for output in (summary for summary in outputs if not math.isfinite(summary.peak)):
            literal = next(
                (value for value in arguments if isinstance(value, float) and not math.isfinite(value)), None
            )
            self._origins[output.memory] = self._find_origin(site(), list(inputs()), output, literal)
        return self.origin_of(outputs)

    def origin_of(self, results: Iterable[TensorSummary]) -> Origin | None:
        """Return the earliest origin of NaN or Inf in the tensors, preferring one that is not foreign, or None."""
        origins = (self._origins.get(summary.memory) for summary in results if not math.isfinite(summary.peak))
        return min(filter(None, origins), key=lambda origin: (origin.is_foreign, origin.order), default=None)

    def _find_origin(
        self, site: Site, inputs: list[TensorSummary], output: TensorSummary, literal: float | None
    ) -> Origin:
        """Return the origin of an operation's non-finite output: inherited from an input, or the operation itself.

        `literal` is a NaN or Inf that the program passed as an argument.
        """
        is_nan = math.isnan(output.peak)
        nonfinite = [summary for summary in inputs if not math.isfinite(summary.peak)]
        nonfinite = [summary for summary in nonfinite if math.isnan(summary.peak)] or nonfinite
        origins = [self._origins.get(summary.memory) or self._origin_outside(site, summary) for summary in nonfinite]
        if causes := [origin for origin in origins if not origin.is_mask]:
            return min(causes, key=lambda origin: (origin.is_foreign, origin.order))
        if origins and not is_nan:
            return origins[0]
        if origins or (is_nan and literal is not None and math.isinf(literal)):
            return Origin(site, output, self.count, "from inputs with Inf, such as 0 * Inf or a row that is all masked")
        if literal is not None:
            return Origin(site, output, self.count, AS_ASKED, is_mask=not is_nan)
        return Origin(site, output, self.count)

    def _origin_outside(self, site: Site, summary: TensorSummary) -> Origin:
        """Return the origin for a non-finite input that no traced operation has made. -Inf is taken to be a mask."""
        holder = self._holders.get(summary.memory)
        words = holder or "a tensor from outside the pass"
        return Origin(site, summary, self.count, "", words, summary.peak == -math.inf, holder is None)


def place_of(lines: Lines) -> str:
    """Return a clause that names and quotes the source lines, or "" if there are none."""
    quoted = [f"{os.path.basename(file)}:{line}{quoted_source(linecache.getline(file, line))}" for file, line in lines]
    return f", at {', called at '.join(quoted)}" if quoted else ""
