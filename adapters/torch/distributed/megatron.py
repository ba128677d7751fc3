"""Where Megatron-core's optimizers keep each parameter's main copy."""

from collections.abc import Iterator
from typing import Any

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.distributed.engine import FlatSlice, TrainingEngine


def _chained_optimizers(optimizer: Any) -> list[Any]:
    """Return the Megatron optimizers in a `ChainedOptimizer`, or the given one alone if it is no chain.

    Stubs are left out. A rank has one in place of an optimizer for which it holds no parameters.
    """
    if "chained_optimizers" in vars(optimizer):
        return [link for member in optimizer.chained_optimizers for link in _chained_optimizers(member)]
    return [] if vars(optimizer).get("optimizer") is None else [optimizer]


class Megatron(TrainingEngine):
    """Describes Megatron-core's optimizers, whether chained, distributed or neither."""

    classes = ("megatron.core.optimizer.optimizer.MegatronOptimizer",)
    methods = ("step", "step_with_ready_grads")
    placement = "Megatron"

    def inner(self) -> list[Any]:
        """Return the ordinary optimizers that Megatron's optimizers step."""
        return [link.optimizer for link in _chained_optimizers(self.optimizer)]

    def loss_scale(self) -> Any:
        """Return the current loss scale, or None if the loss is not scaled."""
        return next(
            (link.get_loss_scale() for link in _chained_optimizers(self.optimizer) if vars(link).get("grad_scaler")),
            None,
        )

    def outcome(self, result: Any) -> tuple[bool, Any]:
        """Return whether the step that returned `result` was skipped, and the gradient norm before clipping."""
        has_updated, norm = result[:2] if isinstance(result, tuple) else (result, None)
        # Without clipping, the norm is the number 0. Testing a tensor for that would wait for its device.
        return not has_updated, None if isinstance(norm, int | float) and not norm else norm

    def slices(self) -> Iterator[FlatSlice]:
        """Yield where each parameter's main copy lies, with the groups numbered across the chained optimizers."""
        earlier_groups = 0
        for link in _chained_optimizers(self.optimizer):
            slices_of = self._sharded_slices if "gbuf_ranges" in vars(link) else self._unsharded_slices
            yield from (flat_slice._replace(group=earlier_groups + flat_slice.group) for flat_slice in slices_of(link))
            earlier_groups += len(link.optimizer.param_groups)

    def _unsharded_slices(self, link: Any) -> Iterator[FlatSlice]:
        """Yield each parameter with its whole main copy, for an optimizer that is not distributed."""
        parameter_by_main_copy = {id(p.main_param): p for group in vars(link).get("float16_groups", ()) for p in group}
        for index, group in enumerate(link.optimizer.param_groups):
            for holder in group["params"]:
                yield FlatSlice(parameter_by_main_copy.get(id(holder), holder), index, holder, 0, 0, holder.numel())

    def _sharded_slices(self, link: Any) -> Iterator[FlatSlice]:
        """Yield this rank's slice of each parameter of a distributed optimizer, or an empty one if it has none."""
        # `model_param_group_index_map` is of no use for the holder: a group's fp32 parameters are moved to its front.
        local_ids = set()
        for index, group in enumerate(link.optimizer.param_groups):
            parameters = *link.model_fp32_groups[index], *link.model_float16_groups[index]
            for parameter, holder in zip(parameters, group["params"], strict=True):
                span = _compat.megatron_range(link, parameter)
                local_ids.add(id(parameter))
                yield FlatSlice(parameter, index, holder, 0, span.start, span.size)
        yield from (FlatSlice(p, 0) for buffer in link.buffers for p in buffer.params if id(p) not in local_ids)
