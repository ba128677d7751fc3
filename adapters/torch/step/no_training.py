"""Passes and updates that PyTorch's own tools make, and that are no part of the training."""

from collections.abc import Callable
from typing import Any

from trainprobe.adapters.common.patch import Subscribers
from trainprobe.adapters.torch import patches
from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.adapters.torch.step.optimizer import gradients_of
from trainprobe.adapters.torch.step.wrappers import own_groups
from trainprobe.core.pause import PAUSE


def _unrecorded(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `call` with recording paused."""
    with PAUSE():
        return call(*args, **kwargs)


HIDING_SHAPE_INFERENCE = Subscribers[object](lambda undo: undo.callback(patches.SHAPE_INFERENCE.apply(_unrecorded)))


def is_idle_update(optimizer: Any) -> bool:
    """Return whether the coming update has zero for all learning rates and gradients.

    `torch.distributed.checkpoint` makes such an update only to create the optimizer's state.
    """
    groups = own_groups(optimizer)
    if not groups or any(group.get("lr") != 0 for group in groups):
        return False
    gradients = [local_part(grad) for group in groups for grad in gradients_of(group["params"]) if grad is not None]
    return bool(gradients) and not any(gradient.any() for gradient in gradients)
