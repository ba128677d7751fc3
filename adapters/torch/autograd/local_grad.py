"""Hooks that give each backward pass's own gradient of a parameter."""

from functools import partial
from typing import Any

import torch

from trainprobe.adapters.common.patch import Undo
from trainprobe.adapters.torch import _compat, patches
from trainprobe.core.monitors.local_grad import LocalGradMonitor


class GradientHooks:
    """Keeps a hook on each chosen parameter, which gives the `local_grad` monitor each pass's gradient."""

    def __init__(self, monitor: LocalGradMonitor) -> None:
        self._monitor = monitor
        self._hooked: dict[int, tuple[Any, Undo]] = {}  # by the id of the parameter that the model shows

    def watch(self, parameters: list[Any]) -> None:
        """Hook exactly these parameters: add the missing hooks, and remove those on any others."""
        tracker = self._monitor.tracker
        wanted = {id(p): p for p in parameters if not torch.nn.parameter.is_lazy(p)}
        # FSDP2 runs its passes on unsharded copies of the parameters
        if any(hasattr(p, "placements") for p in parameters):
            pairs = (pair for tracked in tracker.modules.values() for pair in _compat.fsdp2_unsharded(tracked.module()))
            wanted |= {id(sharded): unsharded for sharded, unsharded in pairs if id(sharded) in wanted}
        for key in [key for key, (tensor, _) in self._hooked.items() if wanted.get(key) is not tensor]:
            self._hooked.pop(key)[1]()
        for key in wanted.keys() - self._hooked.keys():
            hook = tracker.autograd.hook(partial(self._monitor.on_gradient, key))
            self._hooked[key] = wanted[key], patches.LOCAL_GRAD_HOOK.apply(wanted[key], hook)
