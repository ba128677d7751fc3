"""The table `tensors`."""

from dataclasses import dataclass, field
from typing import Annotated

from trainprobe.core.schema.table import INT32, Name, Stage, table


@table("tensors", "vpp_stage", "name")
@dataclass(frozen=True)
class TensorRow:
    """It holds from `step` on."""

    optimizer: str
    step: int = field(compare=False)
    vpp_stage: Stage
    name: Name
    shape: Annotated[tuple[int, ...], "Of the tensor that this rank holds, as are the next three."]
    strides: Annotated[tuple[int, ...] | None, "In elements."]
    dtype: Annotated[str, "Such as `bfloat16`."]
    device: Annotated[str, "Such as `cuda:0`."]
    trainable: Annotated[bool, "Whether it requires a gradient."]
    group: Annotated[int | None, "Its optimizer group; null if the optimizer does not hold it.", INT32] = None
    aliases: Annotated[
        tuple[str, ...], "Its other names, if it is tied. A master copy has its place, such as `group0.param3`."
    ] = ()
    placement: Annotated[
        str | None, "A DTensor's placements, the engine that has cut it, or `Replicate()`. Null if nothing says."
    ] = None
    full_shape: Annotated[tuple[int, ...] | None, "Of the whole tensor. Null outside a distributed job."] = None
    shard: Annotated[
        str | None,
        "The index that takes this rank's part from the whole, such as `[0:64, :]` or `.flatten()[10:90]`. Null if it "
        "has all. One that is no simple slice starts with `coordinate`, and its checksums do not add up.",
    ] = None
    model_part: Annotated[str | None, "The pipeline stage, experts or ranks within which the name is unique."] = None
    position: Annotated[
        int | None, "Its place in the model's order when the row was written. Null if the model lacks it.", INT32
    ] = field(default=None, compare=False)
