"""Where Megatron-core's optimizers keep each parameter's main copy."""

from collections.abc import Iterator
from typing import Any

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.distributed.engine import FlatSlice, TrainingEngine


def _links(optimizer: Any) -> list[Any]:
    """The optimizers of a chain. A stub stands in on a rank that has no parameters for one."""
    if "chained_optimizers" in vars(optimizer):
        return [link for one in optimizer.chained_optimizers for link in _links(one)]
    return [] if vars(optimizer).get("optimizer") is None else [optimizer]


class Megatron(TrainingEngine):
    classes = ("megatron.core.optimizer.optimizer.MegatronOptimizer",)
    methods = ("step", "step_with_ready_grads")
    placement = "Megatron"

    def inner(self) -> list[Any]:
        return [link.optimizer for link in _links(self.optimizer)]

    def loss_scale(self) -> Any:
        return next((link.get_loss_scale() for link in _links(self.optimizer) if vars(link).get("grad_scaler")), None)

    def outcome(self, result: Any) -> tuple[bool, Any]:
        has_updated, norm = result[:2] if isinstance(result, tuple) else (result, None)
        # Without clipping it is the number 0. To test a tensor would wait for its device.
        return not has_updated, None if isinstance(norm, int | float) and not norm else norm

    def slices(self) -> Iterator[FlatSlice]:
        before = 0
        for link in _links(self.optimizer):
            find = self._distributed if "gbuf_ranges" in vars(link) else self._whole
            yield from (flat_slice._replace(group=before + flat_slice.group) for flat_slice in find(link))
            before += len(link.optimizer.param_groups)

    def _whole(self, link: Any) -> Iterator[FlatSlice]:
        copied = {id(p.main_param): p for group in vars(link).get("float16_groups", ()) for p in group}
        for index, group in enumerate(link.optimizer.param_groups):
            for holder in group["params"]:
                yield FlatSlice(copied.get(id(holder), holder), index, holder, 0, 0, holder.numel())

    def _distributed(self, link: Any) -> Iterator[FlatSlice]:
        # `model_param_group_index_map` is of no use for the holder: a group's fp32 parameters are moved to its front.
        here = set()
        for index, group in enumerate(link.optimizer.param_groups):
            parameters = *link.model_fp32_groups[index], *link.model_float16_groups[index]
            for parameter, holder in zip(parameters, group["params"], strict=True):
                span = _compat.megatron_range(link, parameter)
                here.add(id(parameter))
                yield FlatSlice(parameter, index, holder, 0, span.start, span.size)
        yield from (FlatSlice(p, 0) for buffer in link.buffers for p in buffer.params if id(p) not in here)
