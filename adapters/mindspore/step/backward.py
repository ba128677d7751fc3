"""Following PyNative backward passes, and telling which of them reach the step.

MindSpore hands gradients to the program, which adds them up itself. So a few elements of each pass are kept,
and the optimizer's gradient is matched against their sums. Clipping and averaging change only its length.
"""

from functools import partial
from typing import Any, TypeAlias

import numpy as np

from trainprobe.adapters.common.call_stack import call_site
from trainprobe.core.arrays import Floats
from trainprobe.core.lazy import Lazy, now, then
from trainprobe.core.plan.record import StepRecord
from trainprobe.kernels.kernels import AllKernels

_ELEMENTS = 1024
_MOST_PASSES = 1024
Sample: TypeAlias = Lazy[Floats | None]


def _is_made_of(target: Floats, *parts: Floats) -> bool:
    basis = np.array(parts).T
    if not np.isfinite(basis).all() or not np.isfinite(target).all() or not target.any():
        return False
    return bool(
        np.linalg.norm(target - basis @ np.linalg.lstsq(basis, target, rcond=None)[0]) < 1e-3 * np.linalg.norm(target)
    )


def _outcome(passes: list[Sample], one_site: bool, earlier: Sample, latest: Sample) -> dict[str, Any]:
    samples, before, applied = [now(one) for one in passes], now(earlier), now(latest)
    if applied is None or not samples or any(one is None or one.shape != applied.shape for one in samples):
        return {}
    total, count = np.sum(samples, axis=0), len(samples)  # type: ignore[arg-type]
    if len(total) < 4:
        return {}
    if _is_made_of(applied, total):
        outcome = count, 0, False
    elif (
        _is_made_of(applied, np.asarray(samples[-1])) and np.isfinite(total).all()
    ):  # an overflow is dropped on purpose
        outcome = 1, (count - 1) * one_site, False  # else it is SAM, or the like
    elif before is not None and _is_made_of(applied - before, total):
        outcome = count, 0, True
    else:
        return {}
    return dict(zip(("passes_kept", "passes_discarded", "grads_carried"), outcome, strict=True))


class BackwardWatch:
    def __init__(self, kernels: AllKernels) -> None:
        self._kernels = kernels
        self.seen_any = False
        self._applied: Sample = None
        self.reset()

    def reset(self) -> None:
        self.count = self._count_at_mark = 0
        self._passes: list[Sample] = []
        self._sites: set[object] = set()
        self._outcome: Lazy[dict[str, Any]] = {}

    def _sample(self, gradient: Any) -> Sample:
        if not hasattr(gradient, "asnumpy") or hasattr(gradient, "dense_shape"):
            return None
        stride = max(gradient.size // _ELEMENTS, 1)
        if self._kernels.fetcher(gradient) is None:
            return np.array(gradient.asnumpy().reshape(-1)[::stride], np.float64)
        return then(self._kernels.fetch(gradient.reshape(-1)[::stride]), lambda values: np.array(values, np.float64))

    def add(self, gradient: Any) -> None:
        """`gradient` is that of the watched parameter, or None if the step is not recorded."""
        self.count += 1
        self.seen_any = True
        if self.count <= _MOST_PASSES:
            self._passes.append(self._sample(gradient))
            self._sites.add(None if gradient is None else call_site(None))

    def before_update(self, gradient: Any) -> None:
        earlier, self._applied = self._applied, self._sample(gradient)
        if self.count <= _MOST_PASSES:
            self._outcome = partial(_outcome, self._passes[:], len(self._sites) == 1, earlier, self._applied)

    def describe(self, record: StepRecord) -> None:
        record.columns["backward_passes"] = self.count or None
        record.later += ((dict, self._outcome),)

    def mark(self) -> None:
        self._count_at_mark = self.count

    def busy(self) -> bool | None:
        return self.count > self._count_at_mark if self.seen_any else None
