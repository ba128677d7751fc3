"""The PyTorch monitors."""

from trainprobe.adapters.torch.monitors import TorchGradMonitor, TorchOptimizerMonitor, TorchParamMonitor

__all__ = ["TorchGradMonitor", "TorchOptimizerMonitor", "TorchParamMonitor"]
