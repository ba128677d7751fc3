"""The portable back end on CPU tensors, against the same floor as the host kernel."""

import os
import statistics

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS, cpu_seconds, floor_seconds

from trainprobe.adapters.common.adapter import adapter_named
from trainprobe.adapters.torch import _compat
from trainprobe.core.lazy import now
from trainprobe.core.source import Sampling
from trainprobe.kernels.device.arrays import Arrays


class _Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


def of_a_step(framework, size, as_on_the_cpu):
    """On Ascend, matrices are larger, and the checksum's product is in floats."""
    os.environ["TRAINPROBE_BACKEND"] = "portable"
    if not as_on_the_cpu:
        _compat.has_int8_product = lambda device: False
    workload = WORKLOADS[framework](size)
    (hooks,) = adapter_named(framework).follow(workload.model, workload.optimizer, False)
    reader, weights = hooks.source.reader, workload.parameters
    arrays = reader.devices.backend(weights[0]).arrays
    arrays.matrix_size = arrays.matrix_size if as_on_the_cpu else Arrays.matrix_size

    found = reader.locate(weights)

    def read():
        return found.plan.read(found.tensors, found.addresses, 1.0, True, Sampling.KEPT)

    now(read()[0])
    seconds = statistics.median(cpu_seconds(lambda: now(read()[0])) for _ in range(5))
    row = {
        f"{framework}, floors": 5 * seconds / floor_seconds(workload),
        "GB/s": sum(w.nbytes for w in weights) / seconds / 1e9,
    }
    if framework == "torch":
        _compat.without_dispatch_modes = torch.no_grad
        with _Launches() as launches:
            read()
        with torch.profiler.profile(profile_memory=True) as profile:
            read()
        changes = sorted(
            (e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
        )
        peak = torch.tensor([change for _, change in changes]).cumsum(0).max().item()
        row |= {"launches for a list": launches.count, "tensors": len(weights), "MiB of temporaries": peak / 2**20}
    return row
