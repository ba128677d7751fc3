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
        """Return the dtype's name in lower case, or "" if the value is not a tensor with stored elements."""
        return str(value.dtype).lower() if is_stored(value) else ""

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Run the block without dispatch modes, and then wait for the queued operations.

        A legacy operator that a mode has taken over would wait forever for an operation that is still queued.
        """
        with _compat.without_dispatch_modes():
            yield
        _compat.executor.sync()

    def without_gradients(self) -> Any:
        return _compat.no_grad()

    def has_history(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad if isinstance(tensor, ms.Parameter) else _compat.requires_grad(tensor))

    def local(self, tensor: Any) -> Any:
        """Return the tensor itself, since MindSpore's tensors are not sharded here."""
        return tensor

    def copy(self, tensor: Any) -> Any:
        return copy_of(tensor)

    def values(self, tensor: Any) -> Any:
        """Return a detached copy of the tensor in at least 32 bits."""
        with _compat.no_grad():
            return tensor.float() if tensor.dtype in HALVES else tensor * 1

    def fold(self, tensor: Any) -> Any:
        """Return `BUCKETS` sums, each of every `BUCKETS`-th element. On the CPU, NumPy computes them."""
        with _compat.no_grad():
            flat = (self.array(tensor) if device_of(tensor) == "CPU" else self.values(tensor)).reshape(-1)
            if (whole := flat.shape[0] - flat.shape[0] % BUCKETS) == 0:
                return flat
            sums = flat[:whole].reshape(-1, BUCKETS).sum(0)
            if whole < flat.shape[0]:
                sums[: flat.shape[0] - whole] += flat[whole:]
            return sums

    def array(self, tensor: Any) -> Array:
        """Return the tensor as a NumPy array, with 16-bit floats widened to float32."""
        if isinstance(tensor, np.ndarray):
            return tensor
        return np.array((self.values(tensor) if tensor.dtype in HALVES else tensor).asnumpy())

    def tensor(self, array: Array, like: Any) -> Any:
        """Return the array as a tensor with the dtype of `like`."""
        return ms.Tensor(np.ascontiguousarray(array), like.dtype)

    def noise(self, like: Any, seed: int) -> Any:
        return ms.Tensor(np.random.default_rng(seed).standard_normal(like.shape, np.float32), like.dtype)

    def assign(self, weight: Any, values: Any) -> None:
        put(weight, values.astype(weight.dtype))

    def rounded(self, tensor: Any, type_name: str) -> Any:
        """Return the tensor rounded to the precision of `type_name`, but still in its own dtype."""
        return ms.Tensor(self.array(ms.Tensor(self.array(tensor), getattr(ms, type_name))), tensor.dtype)

    def on_gradient(self, tensor: Any, take: Callable[[Any], None]) -> None:
        """Register `take` to be called with the gradient of a tensor that is no parameter."""

        def hook(gradient: Any) -> None:
            take(gradient)

        if not isinstance(tensor, ms.Parameter) and _compat.requires_grad(tensor):
            patches.GRADIENT_HOOK.apply(tensor, hook)


OPS = MindSporeOps()
