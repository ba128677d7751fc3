"""The PyTorch monitors. They load on first use, since `trainprobe run` imports this early."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainprobe.adapters.torch.monitors import (
        TorchActivationMonitor,
        TorchAttentionMonitor,
        TorchCollectiveMonitor,
        TorchCopiesMonitor,
        TorchDataMonitor,
        TorchGradMonitor,
        TorchHistogramMonitor,
        TorchLocalGradMonitor,
        TorchLossMonitor,
        TorchOpMonitor,
        TorchOptimizerMonitor,
        TorchParamMonitor,
        TorchRouterMonitor,
        TorchSlicesMonitor,
        TorchSpectralMonitor,
    )

__all__ = [
    "TorchActivationMonitor",
    "TorchAttentionMonitor",
    "TorchCollectiveMonitor",
    "TorchCopiesMonitor",
    "TorchDataMonitor",
    "TorchGradMonitor",
    "TorchHistogramMonitor",
    "TorchLocalGradMonitor",
    "TorchLossMonitor",
    "TorchOpMonitor",
    "TorchOptimizerMonitor",
    "TorchParamMonitor",
    "TorchRouterMonitor",
    "TorchSlicesMonitor",
    "TorchSpectralMonitor",
]


def __getattr__(name: str) -> Any:
    """Import the monitors on first use, and return the monitor class called `name`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.monitors"), name)
