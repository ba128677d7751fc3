"""The audit's operations on PyTorch's tensors."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch

from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.device.tensors import is_in_memory, is_wrapper, local_part
from trainprobe.replay.audit.tensors import BUCKETS, Array, TensorOps

_UNUSED_VERSIONS = itertools.count(1 << 30)


@contextlib.contextmanager
def versions_kept(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Restore the tensors' version counters when the block ends.

    A graph that the program has retained would refuse its backward pass after a change, even one that is undone.
    """
    versions = [(tensor, _compat.version(tensor)) for tensor in tensors if not tensor.is_inference()]
    for tensor, number in versions[:1]:
        _compat.set_version(tensor, number)  # if this version of PyTorch cannot, it raises before anything has changed
    try:
        yield
    finally:
        for tensor, number in versions:
            _compat.set_version(tensor, number)


def _wide_type(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype in which to compute on the tensor: float64 if it has that, else float32."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


class TorchOps(TensorOps):
    tensor_type = torch.Tensor

    def type_name(self, value: Any) -> str:
        """Return the dtype's name, or "" if the value is not a dense tensor with elements in memory."""
        if not isinstance(value, torch.Tensor) or is_wrapper(tensor := local_part(value)):
            return ""
        is_plain = tensor.layout == torch.strided and is_in_memory(tensor) and tensor.numel() > 0
        return str(tensor.dtype).removeprefix("torch.") if is_plain else ""

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Turn off function modes, dispatch modes and autocast within the block."""
        with _compat.without_function_modes(), _compat.without_dispatch_modes(), _compat.without_autocast():
            yield

    def without_gradients(self) -> Any:
        return torch.no_grad()

    def has_history(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def local(self, tensor: Any) -> Any:
        """Return this rank's shard of the tensor, detached and dense."""
        shard = local_part(tensor).detach()
        return shard.to_dense() if shard.is_sparse else shard

    def copy(self, tensor: Any) -> Any:
        return self.local(tensor).clone()

    def values(self, tensor: Any) -> Any:
        """Return this rank's shard of the tensor, detached and in at least float32."""
        return (shard := self.local(tensor)).to(_wide_type(shard))

    def fold(self, tensor: Any) -> Any:
        """Return `BUCKETS` sums, each of every `BUCKETS`-th element. A smaller tensor is only copied."""
        flat = self.local(tensor).reshape(-1)
        if (whole := len(flat) - len(flat) % BUCKETS) == 0:
            return flat.to(_wide_type(flat), copy=True)
        sums = flat[:whole].reshape(-1, BUCKETS).sum(0, dtype=_wide_type(flat))
        sums[: len(flat) - whole] += flat[whole:]
        return sums

    def array(self, tensor: Any) -> Array:
        """Return a NumPy copy of this rank's shard, with floats in at least float32."""
        shard = self.local(tensor)
        return cast(
            Array, shard.to("cpu", _wide_type(shard) if shard.is_floating_point() else shard.dtype, copy=True).numpy()
        )

    def tensor(self, array: Array, like: Any) -> Any:
        """Return the array as a tensor with the dtype and device of `like`."""
        return torch.from_numpy(array.copy()).to(like.device, like.dtype)

    def noise(self, like: Any, seed: int) -> Any:
        """Return normal random numbers in the shape of `like`, from a generator of their own."""
        generator = torch.Generator(like.device).manual_seed(seed)
        return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)

    def assign(self, weight: Any, values: Any) -> None:
        """Copy the values into this rank's shard of the weight.

        A cache may go by the weight's version counter, so the weight gets a version that training will never reach.
        """
        (shard := self.local(weight)).copy_(values)
        _compat.set_version(shard, next(_UNUSED_VERSIONS))

    @contextlib.contextmanager
    def kept(self, weight: Any) -> Iterator[Any]:
        """Yield a copy of the weight's shard, and restore its values and version counter when the block ends."""
        with versions_kept([shard := self.local(weight)]):
            saved = shard.clone()
            try:
                yield saved
            finally:
                shard.copy_(saved)

    def rounded(self, tensor: Any, type_name: str) -> Any:
        """Return the tensor rounded to the precision of `type_name`, but still in its own dtype."""
        return tensor.to(getattr(torch, type_name)).to(tensor.dtype)

    def on_gradient(self, tensor: Any, take: Callable[[Any], None]) -> None:
        """Register `take` to be called with the gradient of a tensor that is no leaf."""

        def hook(gradient: Any) -> None:
            if gradient is not None and not _compat.is_compiling():
                take(gradient)

        if tensor.grad_fn is not None:  # a hook on a leaf would outlast the pass
            _compat.never_compile(hook)
            patches.WITNESS_HOOK.apply(tensor, hook)


OPS = TorchOps()
