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


class Seen(NamedTuple):
    memory: Hashable  # the same for its views
    peak: float  # NaN if it has one, else Inf if it has one, else -Inf if it has one, else its largest magnitude
    nans: int = 0
    infs: int = 0

    @staticmethod
    def of(memory: Hashable, least: float, most: float, count: Callable[[], tuple[int, int]]) -> "Seen":
        """Describe a tensor by its extremes. `count` gives its numbers of NaN and Inf, and is called only if needed."""
        peak = most if not most < math.inf else least if least == -math.inf else max(most, -least)
        return Seen(memory, peak) if math.isfinite(peak) else Seen(memory, peak, *count())


class Site(NamedTuple):
    """A backward operation has the module and the lines of its forward one."""

    operation: str
    phase: str
    module: QualifiedName | None
    lines: Lines


def nowhere(operation: str) -> Site:
    return Site(operation, FORWARD, None, ())


@dataclass(frozen=True)
class Origin:
    site: Site
    result: Seen
    order: int
    how: str = "from finite inputs"
    holder: str | None = None  # words for the tensor that had it before the pass. Then `site` is its first use
    is_mask: bool = False
    is_foreign: bool = False  # it came in a tensor that is not known, such as one from another rank

    @property
    def made(self) -> str:
        return "NaN" if math.isnan(self.result.peak) else "Inf"


class Trace:
    """A replay asks it for the origin of a result. `trace_nonfinite` has it `tell` of each origin at once."""

    tell: Callable[[Origin], None] | None = None

    def __init__(self, keeps_peaks: bool = False) -> None:
        self.peaks: list[tuple[Site, float]] = []
        self.sent: Origin | None = None  # of the first NaN or Inf that went to other ranks
        self._keeps_peaks, self.count = keeps_peaks, 0
        self._origins: dict[Hashable, Origin] = {}
        self._holders: dict[Hashable, str] = {}

    def know(self, memory: Hashable, words: str) -> None:
        """Of a tensor that is there before the pass."""
        self._holders[memory] = words

    def saw(
        self,
        site: Callable[[], Site],
        inputs: Callable[[], Iterable[Seen]],
        outputs: Sequence[Seen],
        arguments: Iterable[object] = (),
    ) -> Origin | None:
        """Follow one operation, and return the origin of any NaN or Inf in its results.

        Among its `arguments`, the program may itself have written NaN or Inf, as it does for a mask.
        """
        self.count += 1
        if self._keeps_peaks and outputs:
            self.peaks.append((site(), max((seen.peak for seen in outputs if math.isfinite(seen.peak)), default=0.0)))
        for output in (seen for seen in outputs if not math.isfinite(seen.peak)):
            literal = next(
                (value for value in arguments if isinstance(value, float) and not math.isfinite(value)), None
            )
            self._origins[output.memory] = self._origin(site(), list(inputs()), output, literal)
        return self.origin_of(outputs)

    def origin_of(self, results: Iterable[Seen]) -> Origin | None:
        found = (self._origins.get(one.memory) for one in results if not math.isfinite(one.peak))
        return min(filter(None, found), key=lambda origin: (origin.is_foreign, origin.order), default=None)

    def _origin(self, site: Site, inputs: list[Seen], output: Seen, literal: float | None) -> Origin:
        is_nan = math.isnan(output.peak)
        spoilt = [seen for seen in inputs if not math.isfinite(seen.peak)]
        spoilt = [seen for seen in spoilt if math.isnan(seen.peak)] or spoilt
        origins = [self._origins.get(seen.memory) or self._came(site, seen) for seen in spoilt]
        if causes := [origin for origin in origins if not origin.is_mask]:
            return min(causes, key=lambda origin: (origin.is_foreign, origin.order))
        if origins and not is_nan:
            return origins[0]
        if origins or (is_nan and literal is not None and math.isinf(literal)):
            return Origin(site, output, self.count, "from inputs with Inf, such as 0 * Inf or a row that is all masked")
        if literal is not None:
            return Origin(site, output, self.count, AS_ASKED, is_mask=not is_nan)
        return Origin(site, output, self.count)

    def _came(self, site: Site, given: Seen) -> Origin:
        holder = self._holders.get(given.memory)
        words = holder or "a tensor from outside the pass"
        return Origin(site, given, self.count, "", words, given.peak == -math.inf, holder is None)


def place_of(lines: Lines) -> str:
    """Return a clause that names the lines and quotes them, or nothing if there are none."""
    quoted = [f"{os.path.basename(file)}:{line}{quoted_source(linecache.getline(file, line))}" for file, line in lines]
    return f", at {', called at '.join(quoted)}" if quoted else ""
