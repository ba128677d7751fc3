"""The audit's operations on MindSpore's tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.adapters.mindspore import _compat, patches
from trainprobe.adapters.mindspore.autograd.nodes import is_stored
from trainprobe.adapters.mindspore.device.tensors import device_of
from trainprobe.adapters.mindspore.replay.operations import copy_of, put
from trainprobe.replay.audit.tensors import BUCKETS, Array, TensorOps

HALVES = ms.float16, ms.bfloat16


class MindSporeOps(TensorOps):
    tensor_type = ms.Tensor

    def type_name(self, value: Any) -> str:
        return str(value.dtype).lower() if is_stored(value) else ""

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """An older operator that a mode has taken over would wait for good for an operation that is still queued."""
        with _compat.without_dispatch_modes():
            yield
        _compat.executor.sync()

    def without_gradients(self) -> Any:
        return _compat.no_grad()

    def has_history(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad if isinstance(tensor, ms.Parameter) else _compat.requires_grad(tensor))

    def local(self, tensor: Any) -> Any:
        return tensor

    def copy(self, tensor: Any) -> Any:
        return copy_of(tensor)

    def values(self, tensor: Any) -> Any:
        with _compat.no_grad():
            return tensor.float() if tensor.dtype in HALVES else tensor * 1

    def fold(self, tensor: Any) -> Any:
        with _compat.no_grad():
            flat = (self.array(tensor) if device_of(tensor) == "CPU" else self.values(tensor)).reshape(-1)
            if (whole := flat.shape[0] - flat.shape[0] % BUCKETS) == 0:
                return flat
            sums = flat[:whole].reshape(-1, BUCKETS).sum(0)
            if whole < flat.shape[0]:
                sums[: flat.shape[0] - whole] += flat[whole:]
            return sums

    def array(self, tensor: Any) -> Array:
        if isinstance(tensor, np.ndarray):
            return tensor
        return np.array((self.values(tensor) if tensor.dtype in HALVES else tensor).asnumpy())

    def tensor(self, array: Array, like: Any) -> Any:
        return ms.Tensor(np.ascontiguousarray(array), like.dtype)

    def noise(self, like: Any, seed: int) -> Any:
        return ms.Tensor(np.random.default_rng(seed).standard_normal(like.shape, np.float32), like.dtype)

    def assign(self, weight: Any, values: Any) -> None:
        put(weight, values.astype(weight.dtype))

    def rounded(self, tensor: Any, type_name: str) -> Any:
        return ms.Tensor(self.array(ms.Tensor(self.array(tensor), getattr(ms, type_name))), tensor.dtype)

    def on_gradient(self, tensor: Any, take: Callable[[Any], None]) -> None:
        def hook(gradient: Any) -> None:
            take(gradient)

        if not isinstance(tensor, ms.Parameter) and _compat.requires_grad(tensor):
            patches.GRADIENT_HOOK.apply(tensor, hook)


OPS = MindSporeOps()
