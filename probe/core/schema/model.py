"""The tables `modules` and `buffers`: what a model has beside its parameters."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

from trainprobe.core.schema.table import Name, Stage, table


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
