"""Where DeepSpeed keeps each parameter's fp32 master weights."""

from collections.abc import Iterator
from typing import Any

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.distributed.engine import FlatSlice, TrainingEngine
from trainprobe.adapters.torch.distributed.placement import part_of_group


class _DeepSpeed(TrainingEngine):
    """What all of DeepSpeed's optimizer wrappers have in common."""

    def inner(self) -> list[Any]:
        """Return the ordinary optimizers that DeepSpeed's wrapper steps."""
        return [
            optimizer for name in ("optimizer", "backup_optimizer") if (optimizer := vars(self.optimizer).get(name))
        ]

    def loss_scale(self) -> Any:
        """Return the current loss scale, or None if the loss is not scaled."""
        scale = getattr(self.optimizer, "loss_scale", 1)
        return scale if scale != 1 or getattr(self.optimizer, "dynamic_loss_scale", False) else None

    def outcome(self, result: Any) -> tuple[bool, Any]:
        """Return whether the step was skipped for an overflow, and the gradient norm before clipping."""
        skipped = getattr(self.optimizer, "overflow", False)  # BF16_Optimizer skips nothing up to 0.19.5
        return bool(skipped), _compat.deepspeed_grad_norm(self.optimizer)


class Zero(_DeepSpeed):
    """ZeRO stages 1 and 2, and the bf16 optimizer: each group is one flat buffer, split evenly among the ranks."""

    classes = (
        "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer",
        "deepspeed.runtime.bf16_optimizer.BF16_Optimizer",
    )
    placement = "ZeRO"

    def slices(self) -> Iterator[FlatSlice]:
        """Yield for each parameter where this rank's part of it lies in the fp32 partition, if it has a part."""
        attributes = vars(self.optimizer)
        groups = attributes.get("bit16_groups") or attributes["bf16_groups"]
        holders = attributes.get("single_partition_of_fp32_groups") or attributes["fp32_groups_flat_partition"]
        for group, (parameters, holder) in enumerate(zip(groups, holders, strict=True)):
            part = part_of_group(attributes["real_dp_process_group"][group])
            for parameter in parameters:
                if (mapping := _compat.zero_mapping(parameter)) is None:
                    yield FlatSlice(parameter, group)
                else:
                    in_partition, in_parameter = mapping.hp_fragment_address, mapping.lp_fragment_address
                    yield FlatSlice(
                        parameter, group, holder, in_partition.start, in_parameter.start, in_partition.numel, part
                    )


class Zero3(_DeepSpeed):
    """ZeRO stage 3: each parameter is padded and split evenly, and a rank's parts lie end to end."""

    classes = ("deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3",)
    placement = "ZeRO-3"

    def slices(self) -> Iterator[FlatSlice]:
        """Yield for each parameter where this rank's part of it lies in its sub-group's flat fp32 buffer."""
        zero = self.optimizer
        for index, parameters in enumerate(zero.fp16_groups):
            ranks, group = _compat.zero3_process_group(zero, index), zero.sub_group_to_group_id[index]
            holder, part = zero.fp32_partitioned_groups_flat[index], part_of_group(ranks)
            for parameter in parameters:
                _, offset, length = zero.grad_position[zero.get_param_id(parameter)]
                start = ranks.rank() * length
                yield FlatSlice(parameter, group, holder, offset, start, min(length, parameter.ds_numel - start), part)


class HalfPrecision(_DeepSpeed):
    """DeepSpeed's fp16 optimizers without ZeRO, where each rank has all master weights."""

    classes = (
        "deepspeed.runtime.fp16.fused_optimizer.FP16_Optimizer",
        "deepspeed.runtime.fp16.unfused_optimizer.FP16_UnfusedOptimizer",
    )
    placement = "Replicate()"
    idle_updates = 1

    def outcome(self, result: Any) -> tuple[bool, Any]:
        """Return whether the step was skipped for an overflow, and the unscaled gradient norm before clipping."""
        skipped, norm = super().outcome(result)
        is_scaled = not hasattr(self.optimizer, "fp32_groups_flat")  # the unfused optimizer's norm is still scaled
        return skipped, norm / self._scaling.cur_scale if is_scaled else norm

    @property
    def _scaling(self) -> Any:
        """Return the object that holds the loss scale, which depends on DeepSpeed's version."""
        return getattr(self.optimizer, "loss_scale_config", self.optimizer)  # new in 0.18.6

    def loss_scale(self) -> Any:
        """Return the current loss scale, or None if the loss is not scaled."""
        scaling = self._scaling
        return scaling.cur_scale if scaling.cur_scale != 1 or scaling.dynamic_loss_scale else None

    def slices(self) -> Iterator[FlatSlice]:
        """Yield for each parameter where its fp32 master copy lies: in a flat buffer, or in a tensor of its own."""
        flat = vars(self.optimizer).get("fp32_groups_flat")
        for group, parameters in enumerate(self.optimizer.fp16_groups):
            offset = 0
            for index, parameter in enumerate(parameters):
                holder = flat[group] if flat else self.optimizer.fp32_groups[group][index]
                yield FlatSlice(parameter, group, holder, offset if flat else 0, 0, parameter.numel())
                offset += parameter.numel()
