"""The PyTorch adapter, which gives a session its monitors, step hooks and replayer."""

from typing import Any

import torch

from trainprobe.adapters.common.adapter import Adapter
from trainprobe.adapters.common.catalog import Catalog
from trainprobe.adapters.torch.device.reader import TorchReader
from trainprobe.adapters.torch.distributed.engines import outermost
from trainprobe.adapters.torch.distributed.hooks import EngineHooks
from trainprobe.adapters.torch.distributed.sharded import ShardedOptimizer, ShardReader
from trainprobe.adapters.torch.framework import FRAMEWORK
from trainprobe.adapters.torch.monitors import MONITORS
from trainprobe.adapters.torch.platform import TorchPlatform
from trainprobe.adapters.torch.replay.replayer import TorchReplayer
from trainprobe.adapters.torch.step.hooks import TorchHooks
from trainprobe.adapters.torch.step.optimizer import TorchOptimizer
from trainprobe.adapters.torch.step.wrappers import unwrapped
from trainprobe.core.runtime.hooks import StepHooks


def _create_step_hooks(optimizer: Any, label: str, catalog: Catalog, exact: bool) -> list[StepHooks]:
    """Create the hooks that detect an optimizer's steps. In a distributed job they read this rank's shards."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [TorchHooks(TorchOptimizer(optimizer, label, catalog, TorchReader(exact)))]
    engines = [module for module in catalog.all_modules() if type(module).__module__.startswith("deepspeed.runtime")]
    if engines and (optimizer is None or optimizer is engines[0]):
        optimizer = getattr(engines[0], "optimizer", None)
    view = ShardedOptimizer(outermost(unwrapped(optimizer)), label, catalog, ShardReader(exact))
    return [TorchHooks(view) if view.engine is None else EngineHooks(view, view.engine)]


ADAPTER = Adapter(FRAMEWORK, MONITORS, _create_step_hooks, TorchReplayer, TorchPlatform())
