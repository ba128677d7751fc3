"""Following PyNative backward passes, and telling which of them reach the step.

MindSpore hands gradients to the program, which adds them up itself. So a few elements of each pass are kept,
and the optimizer's gradient is matched against their sums. Clipping and averaging change only its length.
"""

from typing import Any

import numpy as np

from trainprobe.adapters.source import call_site
from trainprobe.core.batch import Floats, StepRow

_ELEMENTS = 1024


def _sample(gradient: Any) -> Floats | None:
    if not hasattr(gradient, "asnumpy") or hasattr(gradient, "dense_shape"):
        return None
    values = gradient.asnumpy().reshape(-1)
    sample: Floats = values[:: max(len(values) // _ELEMENTS, 1)].astype(np.float64)
    return sample


def _is_made_of(target: Floats, *parts: Floats) -> bool:
    basis = np.array(parts).T
    if not np.isfinite(basis).all() or not np.isfinite(target).all() or not target.any():
        return False
    return bool(
        np.linalg.norm(target - basis @ np.linalg.lstsq(basis, target, rcond=None)[0]) < 1e-3 * np.linalg.norm(target)
    )


class BackwardWatch:
    def __init__(self) -> None:
        self.seen_any = False
        self._applied: Floats | None = None
        self.reset()

    def reset(self) -> None:
        self.count = self._count_at_mark = 0
        self._sum: Floats | None = None
        self._last: Floats | None = None
        self._sites: set[object] = set()
        self._outcome: tuple[int, int, bool] | None = None

    def add(self, gradient: Any) -> None:
        """`gradient` is that of the watched parameter, or None if the step is not recorded."""
        self.count += 1
        self.seen_any, self._last = True, _sample(gradient)
        if self._last is not None:
            self._sum = self._last if self._sum is None else self._sum + self._last
            self._sites.add(call_site(None))

    def before_update(self, gradient: Any) -> None:
        earlier, self._applied = self._applied, _sample(gradient)
        applied, total, last = self._applied, self._sum, self._last
        if applied is None or total is None or last is None or applied.shape != total.shape or len(total) < 4:
            return
        if _is_made_of(applied, total):
            self._outcome = self.count, 0, False
        elif _is_made_of(applied, last) and np.isfinite(total).all():  # an overflow is dropped on purpose
            self._outcome = 1, (self.count - 1) * (len(self._sites) == 1), False  # else it is SAM, or the like
        elif earlier is not None and _is_made_of(applied - earlier, total):
            self._outcome = self.count, 0, True

    def note(self, row: StepRow) -> None:
        row.backward_passes = self.count or None
        if self._outcome is not None:
            row.passes_kept, row.passes_discarded, row.grads_carried = self._outcome

    def mark(self) -> None:
        self._count_at_mark = self.count

    def busy(self) -> bool | None:
        return self.count > self._count_at_mark if self.seen_any else None
