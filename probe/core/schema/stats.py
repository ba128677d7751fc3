"""The tables `stats` and `signals`. They are large, so their rows are never objects: see `StepBatch`."""

from typing import Annotated

from trainprobe.core.schema.table import INT32, Name, Stage, table


@table("stats", "vpp_stage", "name", "scope", "micro_step", "call", "item")
class StatsRow:
    micro_step: Annotated[
        int | None, "The backward pass within the step, from 0. Null for scopes that occur once a step.", INT32
    ]
    vpp_stage: Stage
    name: Name
    scope: Annotated[str, "Which of its tensors this is."]
    numel: Annotated[int, "The count of elements."]
    min: Annotated[float | None, "The least finite element, exactly. Null if there is none, as are the next three."]
    max: Annotated[float | None, "The greatest finite element, exactly."]
    mean: Annotated[float | None, "Of the finite elements, within 1e-5 of their RMS."]
    norm: Annotated[float | None, "The L2 norm of the finite elements, within a relative 1e-5."]
    nans: Annotated[int, "The count of NaN."]
    infs: Annotated[int, "The count of Inf."]
    zeros: Annotated[int, "The count of zeros."]
    checksum: Annotated[int, "[Of the bits](#the-checksum), in logical order."]
    call: Annotated[int | None, "Which call of a module in the micro-step, or of a collective in the step.", INT32]
    item: Annotated[str | None, "The tensor's path in that call's arguments or result."]


@table("signals", "vpp_stage", "name")
class SignalsRow:
    vpp_stage: Stage
    name: Name
    update_norm: Annotated[float | None, "‖Δw‖, scaled up from the sample. Needs `param`."]
    update_ratio: Annotated[float | None, "‖Δw‖ / ‖w‖ before the step; null if w was 0. Needs `param`."]
    unmoved: Annotated[float | None, "The share of elements that kept their bits. Needs `param`."]
    sign_agreement: Annotated[
        float | None,
        "The share of equal signs in g and the momentum before the step, where neither is 0. "
        "Needs `grad` and `optimizer`.",
    ]
    adam_update_rms: Annotated[float | None, "The RMS of m̂ / (√v̂ + ε). Needs `grad` and `optimizer`."]
    adam_grad_rms: Annotated[float | None, "The RMS of g / max(√v̂, ε). Needs `grad` and `optimizer`."]
    sampled: Annotated[int, "How many elements were looked at."]
