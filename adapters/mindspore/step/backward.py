"""Counts PyNative backward passes, and works out which of them contribute to the step.

MindSpore returns gradients to the program, which accumulates them itself. So a few elements of each pass's gradient are
kept, and the optimizer's gradient is matched against their sums. Clipping and averaging change only its length.
"""

from functools import partial
from typing import Any, TypeAlias

import numpy as np

from trainprobe.adapters.common.call_stack import call_site
from trainprobe.core.arrays import Floats
from trainprobe.core.lazy import Lazy, now, then
from trainprobe.core.plan.record import StepRecord
from trainprobe.kernels.kernels import AllKernels

_SAMPLE_SIZE = 1024
_MAX_PASSES = 1024
Sample: TypeAlias = Lazy[Floats | None]


def _is_linear_combination(target: Floats, *parts: Floats) -> bool:
    """Return whether the nonzero, finite vector `target` is a linear combination of `parts`, to within 0.1%."""
    basis = np.array(parts).T
    if not np.isfinite(basis).all() or not np.isfinite(target).all() or not target.any():
        return False
    return bool(
        np.linalg.norm(target - basis @ np.linalg.lstsq(basis, target, rcond=None)[0]) < 1e-3 * np.linalg.norm(target)
    )


def _accumulation_columns(
    passes: list[Sample], same_call_site: bool, earlier: Sample, latest: Sample
) -> dict[str, Any]:
    """Work out how many backward passes were kept and discarded, and whether the last step's gradient was carried over.

    `latest` and `earlier` sample the gradients that the optimizer got in this step and the one before. Return {} if no
    explanation fits.
    """
    samples, previous, applied = [now(sample) for sample in passes], now(earlier), now(latest)
    if applied is None or not samples or any(sample is None or sample.shape != applied.shape for sample in samples):
        return {}
    total, count = np.sum(samples, axis=0), len(samples)  # type: ignore[arg-type]
    if len(total) < 4:
        return {}
    if _is_linear_combination(applied, total):
        outcome = count, 0, False
    elif (
        _is_linear_combination(applied, np.asarray(samples[-1])) and np.isfinite(total).all()
    ):  # a pass that overflowed is dropped on purpose
        outcome = 1, (count - 1) * same_call_site, False  # passes from several call sites are SAM, or the like
    elif previous is not None and _is_linear_combination(applied - previous, total):
        outcome = count, 0, True
    else:
        return {}
    return dict(zip(("passes_kept", "passes_discarded", "grads_carried"), outcome, strict=True))


class BackwardWatch:
    """Counts a step's backward passes, and samples one gradient of each to tell how they were accumulated."""

    def __init__(self, kernels: AllKernels) -> None:
        self._kernels = kernels
        self.seen_any = False
        self._applied_sample: Sample = None
        self.reset()

    def reset(self) -> None:
        """Forget the backward passes of the step that has ended."""
        self.count = self._count_at_mark = 0
        self._pass_samples: list[Sample] = []
        self._call_sites: set[object] = set()
        self._outcome: Lazy[dict[str, Any]] = {}

    def _sample(self, gradient: Any) -> Sample:
        """Return about 1024 evenly spaced elements of a gradient as float64, or None unless it is a dense tensor."""
        if not hasattr(gradient, "asnumpy") or hasattr(gradient, "dense_shape"):
            return None
        stride = max(gradient.size // _SAMPLE_SIZE, 1)
        if self._kernels.fetcher(gradient) is None:
            return np.array(gradient.asnumpy().reshape(-1)[::stride], np.float64)
        return then(self._kernels.fetch(gradient.reshape(-1)[::stride]), lambda values: np.array(values, np.float64))

    def add(self, gradient: Any) -> None:
        """Count a backward pass, and keep its call site and a sample of the watched parameter's gradient.

        `gradient` is None if the step is not recorded.
        """
        self.count += 1
        self.seen_any = True
        if self.count <= _MAX_PASSES:
            self._pass_samples.append(self._sample(gradient))
            self._call_sites.add(None if gradient is None else call_site(None))

    def before_update(self, gradient: Any) -> None:
        """Sample the gradient that the optimizer is about to apply, to compare it with the step's backward passes."""
        earlier, self._applied_sample = self._applied_sample, self._sample(gradient)
        if self.count <= _MAX_PASSES:
            self._outcome = partial(
                _accumulation_columns, self._pass_samples[:], len(self._call_sites) == 1, earlier, self._applied_sample
            )

    def describe(self, record: StepRecord) -> None:
        """Add the number of backward passes, and how they were accumulated, to the step's record."""
        record.columns["backward_passes"] = self.count or None
        record.later += ((dict, self._outcome),)

    def mark(self) -> None:
        """Remember the present count of backward passes, for `busy` to compare with."""
        self._count_at_mark = self.count

    def busy(self) -> bool | None:
        """Return whether a backward pass has run since `mark`, or None if none has ever been seen."""
        return self.count > self._count_at_mark if self.seen_any else None
