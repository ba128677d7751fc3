"""The PyTorch monitors."""

from trainprobe.adapters.torch.monitors import (
    TorchActivationMonitor,
    TorchAttentionMonitor,
    TorchGradMonitor,
    TorchHistogramMonitor,
    TorchLocalGradMonitor,
    TorchOptimizerMonitor,
    TorchParamMonitor,
    TorchSpectralMonitor,
)

__all__ = [
    "TorchActivationMonitor",
    "TorchAttentionMonitor",
    "TorchGradMonitor",
    "TorchHistogramMonitor",
    "TorchLocalGradMonitor",
    "TorchOptimizerMonitor",
    "TorchParamMonitor",
    "TorchSpectralMonitor",
]
