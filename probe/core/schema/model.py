"""The tables of a model's modules and buffers, and of the program's copies of its weights, such as an EMA."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

from trainprobe.core.schema.table import Name, Stage, table

EMA, REFERENCE, ROLLOUT, TIED = "ema", "reference", "rollout", "tied"


@table("modules", "vpp_stage", "name")
class ModuleRow(NamedTuple):
    vpp_stage: Stage
    name: Name
    kind: Annotated[str, "Its class, such as `torch.nn.modules.linear.Linear`."]
    is_root: Annotated[bool, "Whether it is the model itself, or one of the modules that were given as the model."]
    training: Annotated[bool | None, "Whether it was in training mode. Null if it does not depend on that."]
    settings: Annotated[
        Mapping[str, str], "Such as `eps`, `momentum` and `stride`, under PyTorch's names and with its meanings."
    ]


@table("buffers", "vpp_stage", "name")
class BufferRow(NamedTuple):
    vpp_stage: Stage
    name: Name
    numel: Annotated[int, "As in `stats`, as are the next eight."]
    min: Annotated[float | None, "The least finite element."]
    max: Annotated[float | None, "The greatest finite element."]
    mean: Annotated[float | None, "Of the finite elements."]
    norm: Annotated[float | None, "Their L2 norm."]
    nans: Annotated[int, "The count of NaN."]
    infs: Annotated[int, "The count of Inf."]
    zeros: Annotated[int, "The count of zeros."]
    checksum: Annotated[int, "Equal for equal tensors."]


@table("first_buffers", "vpp_stage", "name", is_for_rules=True)
class FirstBufferRow(NamedTuple):
    vpp_stage: Stage
    name: Name
    dtype: Annotated[str, "Such as `float32`."]
    numel: Annotated[int, "As in `buffers`, as are the next four."]
    min: Annotated[float | None, "The least finite element."]
    max: Annotated[float | None, "The greatest finite element."]
    nans: Annotated[int, "The count of NaN."]
    zeros: Annotated[int, "The count of zeros."]


@table("copies", "name", is_for_rules=True)
class CopyRow(NamedTuple):
    name: Annotated[str, "The variable or attribute that holds the copy, such as `trainer.ref_model`."]
    role: Annotated[str, "`ema`, `reference` or `rollout`, as that name says; `tied` for a weight that should be one."]
    weight: Annotated[str, "The first of the few weights that are compared."]
    dtype: Annotated[str, "That of the copy."]
    is_shared: Annotated[bool, "Whether it is the weights' own memory."]
    distance: Annotated[float, "From the weights before the step, over their norm, on a sample of the elements."]
    weights_moved: Annotated[float | None, "How far the weights have moved since the last row, in the same unit."]
    moved: Annotated[float | None, "How far the copy has."]
    unmoved: Annotated[
        float | None, "Among the elements in which the weights have moved, the share in which it has not."
    ]
