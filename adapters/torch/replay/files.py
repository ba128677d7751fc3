"""Saving PyTorch's weights, optimizer state and random state in an incident, and restoring them."""

from pathlib import Path
from typing import Any

import torch

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.common.replay import check_saved_tensors_match, named_modules, named_weights, view_of
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.framework import FRAMEWORK
from trainprobe.adapters.torch.replay.model_state import ModelState, RandomState
from trainprobe.adapters.torch.step.wrappers import own_groups, unwrapped
from trainprobe.core.pause import PAUSE
from trainprobe.replay.passes import TensorFiles


def state_of(view: CatalogView, optimizer: Any, before: ModelState, random: RandomState) -> dict[str, Any]:
    """Return the state to save in an incident: weights, buffers, eval flags, optimizer state and random state.

    Tensors that the step's passes may have changed are taken from `before`.
    """
    modules = named_modules(view)
    buffers = {
        prefix + name: tensor
        for prefix, module in modules.items()
        for name, tensor in _compat.buffers_of(module).items()
    }
    earlier = before.earlier()
    try:
        optimizer_state = optimizer.state_dict()
    except (AttributeError, RuntimeError):  # ZeRO's raises until the ranks have consolidated it
        optimizer_state = _Unsaved()
    return {
        "weights": {name: earlier.get(id(tensor), tensor) for name, tensor in named_weights(view).items()},
        "buffers": {name: earlier.get(id(tensor), tensor) for name, tensor in buffers.items() if tensor is not None},
        "in_eval_mode": [prefix for prefix, module in modules.items() if not module.training],
        "optimizer": optimizer_state,
        "random": vars(random),
    }


class _Unsaved:
    """A placeholder for optimizer state that `state_dict()` would not give."""


def _sharded_like(values: Any, like: Any) -> Any:
    """Return this rank's shard of a whole saved tensor if `like` is a DTensor of its shape, else `values` unchanged."""
    if not hasattr(like, "placements") or not isinstance(values, torch.Tensor) or values.shape != like.shape:
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None)


class _TorchFiles(TensorFiles):
    name, tensor_type = "torch", torch.Tensor

    def size_of(self, tensor: Any) -> int:
        return int(tensor.numel() * tensor.itemsize)

    def on_host(self, tensors: dict[str, Any], keeps: bool) -> dict[str, Any]:
        """Gather sharded tensors, and return dense CPU copies of all, or none unless `keeps`."""
        copies, failure = {}, None
        with torch.no_grad(), PAUSE():
            for name, tensor in tensors.items():
                whole = tensor.full_tensor() if hasattr(tensor, "placements") else tensor
                try:
                    if keeps and failure is None:
                        copies[name] = (
                            whole.detach().to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
                        )
                except (RuntimeError, MemoryError) as error:  # the other ranks wait for the gathers that are left
                    copies, failure = {}, error
        if failure is not None:
            raise failure
        return copies

    def write(self, path: Path, tensors: dict[str, Any]) -> None:
        from safetensors.torch import save_file

        save_file(tensors, path)

    def read(self, path: Path) -> dict[str, Any]:
        from safetensors.torch import load

        return load(path.read_bytes())

    def restore(self, state: dict[str, Any], model: Any, optimizer: Any) -> None:
        """Load a saved state into the model, the optimizer and the random generators.

        Raise ValueError if it does not fit.
        """
        optimizer = unwrapped(optimizer)
        groups = [group["params"] for group in own_groups(optimizer)]
        view, saved = view_of(FRAMEWORK, model, groups), state["optimizer"]
        check_saved_tensors_match(state["weights"], weights := named_weights(view))
        if optimizer is not None and saved is not None:
            parameters = [parameter for group in groups for parameter in group]
            for index, entry in saved.get("state", {}).items() if isinstance(saved, dict) else ():
                if isinstance(index, int) and index < len(parameters) and isinstance(entry, dict):
                    entry.update({key: _sharded_like(value, parameters[index]) for key, value in entry.items()})
            optimizer.load_state_dict(saved)
        with torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(_sharded_like(state["weights"][name], weight))
            for prefix, module in named_modules(view).items():
                module.training = prefix not in state["in_eval_mode"]
                for name, buffer in list((owner := _compat.buffers_of(module)).items()):
                    if (values := state["buffers"].get(prefix + name)) is None:
                        continue
                    if buffer is not None and buffer.shape == values.shape:
                        buffer.copy_(_sharded_like(values, buffer))
                    else:
                        owner[name] = values if buffer is None else values.to(buffer.device)
        RandomState(**state["random"]).set()


FILES = _TorchFiles()
