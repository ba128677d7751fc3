"""MindSpore's side of an incident."""

from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from safetensors.numpy import load, save_file

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.common.replay import check_fit, named_modules, named_weights, view_of
from trainprobe.adapters.mindspore.framework import FRAMEWORK
from trainprobe.adapters.mindspore.replay.operations import put, set_random_state
from trainprobe.replay.passes import TensorFiles


def _own_state(optimizer: Any) -> list[Any]:
    """By position: the names have those of the weights in them, which depend on the cells around the model."""
    held = set(map(id, optimizer.parameters))
    return [one for _, one in optimizer.parameters_and_names() if id(one) not in held]


def state_of(view: CatalogView, optimizer: Any, earlier: dict[int, Any], random: dict[str, Any]) -> dict[str, Any]:
    return {
        "weights": {name: earlier.get(id(weight), weight) for name, weight in named_weights(view).items()},
        "in_eval_mode": [prefix for prefix, cell in named_modules(view).items() if not cell.training],
        "optimizer": _own_state(optimizer),
        "random": random,
    }


class _MindSporeFiles(TensorFiles):
    name, tensor_type = "mindspore", ms.Tensor

    def size_of(self, tensor: Any) -> int:
        return int(tensor.nbytes)

    def on_host(self, tensors: dict[str, Any], keeps: bool) -> dict[str, Any]:
        """NumPy has no bf16, and float32 holds all its values."""
        ready = {name: one.init_data() if one.has_init else one for name, one in tensors.items() if keeps}
        wide = {name: one.float() if one.dtype == ms.bfloat16 else one for name, one in ready.items()}
        return {name: np.array(one.asnumpy(), order="C") for name, one in wide.items()}

    def write(self, path: Path, tensors: dict[str, Any]) -> None:
        save_file(tensors, path)

    def read(self, path: Path) -> dict[str, Any]:
        return {name: ms.Tensor(values) for name, values in load(path.read_bytes()).items()}

    def restore(self, state: dict[str, Any], model: Any, optimizer: Any) -> None:
        view = view_of(FRAMEWORK, model, [] if optimizer is None else [list(optimizer.parameters)])
        check_fit(state["weights"], weights := named_weights(view))
        pairs = [(weight, state["weights"][name]) for name, weight in weights.items()]
        if optimizer is not None:
            if [one.shape for one in _own_state(optimizer)] != [one.shape for one in state["optimizer"]]:
                raise ValueError("the optimizer keeps other state than the one that was saved")
            pairs += zip(_own_state(optimizer), state["optimizer"], strict=True)
        for parameter, values in pairs:
            put(parameter, values.astype(parameter.dtype))
        for prefix, cell in named_modules(view).items():
            cell.set_train(prefix not in state["in_eval_mode"])
        set_random_state(state["random"])


FILES = _MindSporeFiles()
