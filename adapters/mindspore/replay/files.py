"""Saving MindSpore's weights, optimizer state and random state in an incident, and restoring them."""

from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from safetensors.numpy import load, save_file

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.common.replay import check_saved_tensors_match, named_modules, named_weights, view_of
from trainprobe.adapters.mindspore.framework import FRAMEWORK
from trainprobe.adapters.mindspore.replay.operations import put, set_random_state
from trainprobe.replay.passes import TensorFiles


def _optimizer_state(optimizer: Any) -> list[Any]:
    """Return the optimizer's state parameters, without the weights that it trains.

    They are matched by position: their names contain the weights', which depend on the cells around the model.
    """
    weight_ids = set(map(id, optimizer.parameters))
    return [parameter for _, parameter in optimizer.parameters_and_names() if id(parameter) not in weight_ids]


def state_of(view: CatalogView, optimizer: Any, earlier: dict[int, Any], random: dict[str, Any]) -> dict[str, Any]:
    """Return the state to save in an incident. `earlier` has the buffers' values from before the step, by id."""
    return {
        "weights": {name: earlier.get(id(weight), weight) for name, weight in named_weights(view).items()},
        "in_eval_mode": [prefix for prefix, cell in named_modules(view).items() if not cell.training],
        "optimizer": _optimizer_state(optimizer),
        "random": random,
    }


class _MindSporeFiles(TensorFiles):
    name, tensor_type = "mindspore", ms.Tensor

    def size_of(self, tensor: Any) -> int:
        return int(tensor.nbytes)

    def on_host(self, tensors: dict[str, Any], keeps: bool) -> dict[str, Any]:
        """Return the tensors as NumPy arrays, or none unless `keeps`. NumPy lacks bfloat16, so it becomes float32."""
        ready = {name: tensor.init_data() if tensor.has_init else tensor for name, tensor in tensors.items() if keeps}
        wide = {name: tensor.float() if tensor.dtype == ms.bfloat16 else tensor for name, tensor in ready.items()}
        return {name: np.array(tensor.asnumpy(), order="C") for name, tensor in wide.items()}

    def write(self, path: Path, tensors: dict[str, Any]) -> None:
        save_file(tensors, path)

    def read(self, path: Path) -> dict[str, Any]:
        return {name: ms.Tensor(values) for name, values in load(path.read_bytes()).items()}

    def restore(self, state: dict[str, Any], model: Any, optimizer: Any) -> None:
        """Load a saved state into the model, the optimizer and the random generators.

        Raise ValueError if it does not fit.
        """
        view = view_of(FRAMEWORK, model, [] if optimizer is None else [list(optimizer.parameters)])
        check_saved_tensors_match(state["weights"], weights := named_weights(view))
        pairs = [(weight, state["weights"][name]) for name, weight in weights.items()]
        if optimizer is not None:
            if [tensor.shape for tensor in _optimizer_state(optimizer)] != [
                tensor.shape for tensor in state["optimizer"]
            ]:
                raise ValueError("the optimizer keeps other state than the one that was saved")
            pairs += zip(_optimizer_state(optimizer), state["optimizer"], strict=True)
        for parameter, values in pairs:
            put(parameter, values.astype(parameter.dtype))
        for prefix, cell in named_modules(view).items():
            cell.set_train(prefix not in state["in_eval_mode"])
        set_random_state(state["random"])


FILES = _MindSporeFiles()
