"""Measures lists of tensors as a step does, through a framework's reader, with no training around it."""

import numpy as np
import pytest
import torch

from trainprobe.adapters.common.adapter import adapter_named
from trainprobe.core.lazy import now
from trainprobe.core.schema import STAT_VALUES
from trainprobe.core.source import AdamConstants, Sampling, Signal


class Meter:
    """It is given PyTorch's tensors on the CPU, and moves them to its framework and device."""

    def __init__(self, framework="torch", way="host", device="cpu", exact=False):
        self.framework, self.device = framework, device
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRAINPROBE_BACKEND", way)
            (hooks,) = adapter_named(framework).follow({"w": self.put(torch.ones(1))}, None, exact)
        self.reader = hooks.source.reader
        self.kernels = self.reader.kernels

    def put(self, tensor):
        if self.framework == "torch":
            return tensor.to(self.device)
        import mindspore as ms

        if tensor.dtype == torch.bfloat16:
            return ms.Tensor(tensor.contiguous().view(torch.int16).numpy()).view(ms.bfloat16)
        return ms.Tensor(tensor.contiguous().numpy())

    @property
    def backend(self):
        return self.reader.devices.backend(self.put(torch.ones(1)))

    def read(self, tensors, divisor=1.0, shards=None, sampling=Sampling.NONE):
        """Return the located tensors, their statistics and their samples."""
        found = self.reader.locate(self.reader.plain(list(map(self.put, tensors)), divisor), shards)
        assert not found.unreadable
        return found, *found.plan.read(found.tensors, found.addresses, divisor, True, sampling)

    def rows(self, *tensors, divisor=1.0, shards=None):
        values = now(self.read(tensors, divisor, shards)[1])
        columns = [(row.view(np.float64) if 1 <= index <= 4 else row).tolist() for index, row in enumerate(values)]
        return [dict(zip(STAT_VALUES, row, strict=True)) for row in zip(*columns, strict=True)]

    def signal(self, signal, *lists, adam=(0.9, 0.99, 1e-8, 3), divisor=1.0):
        """`adam` has both betas, epsilon and the count of updates. `divisor` is for the first list."""
        count, places = len(lists[0]), np.arange(len(lists[0]))
        readings = [self.read(lists[0], divisor, sampling=Sampling.KEPT)]
        readings += [self.read(tensors, sampling=Sampling.FOR_NOW) for tensors in lists[1:]]
        constants = AdamConstants(np.array([[*adam[:3], 0]] * count).T.copy(), np.array(adam[3:], float))
        plans, out = [found.plan for found, _, _ in readings], np.full((2, count), np.nan)
        for comparison in plans[0].comparisons(signal, plans, np.array([places] * len(lists)), places):
            values = comparison([samples for *_, samples in readings], constants if signal is Signal.ADAM else None)
            out[:, comparison.places] = now(values)
        return out[:1] if signal is Signal.AGREEMENT else out
