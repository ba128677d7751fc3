"""The tables of the monitors that are off by default."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from trainprobe.core.schema.table import INT32, Name, Stage, table

_UNDERFLOW_MEANING = "The share of elements that are not 0, and that a cast to this type would round to 0."
_OVERFLOW_MEANING = "The share that are finite, and that a cast to this type would round out of range."
FORWARD, BACKWARD = "forward", "backward"  # the phases of an operation


@table("histograms", "vpp_stage", "name", "scope")
class HistogramRow(NamedTuple):
    vpp_stage: Stage
    name: Name
    scope: Annotated[str, "`param_post`, `grad`, `adam_update` (m̂ / (√v̂ + ε)) or `adam_ratio` (m̂ / √v̂)."]
    numel: Annotated[int, "The count of elements. A complex one counts as its two parts."]
    zeros: Annotated[int, "The count of zeros."]
    nans: Annotated[int, "The count of NaN."]
    infs: Annotated[int, "The count of Inf."]
    first_exponent: Annotated[int, "That of the first bin. The bins -150 and 128 take all beyond them too.", INT32]
    positive: Annotated[Sequence[int], "Entry i counts the elements from 2^(`first_exponent` + i) up to twice that."]
    negative: Annotated[Sequence[int], "The same for the magnitudes of negative elements."]
    fp16_underflow: Annotated[float | None, _UNDERFLOW_MEANING]
    fp16_overflow: Annotated[float | None, _OVERFLOW_MEANING]
    e4m3_underflow: Annotated[float | None, _UNDERFLOW_MEANING]
    e4m3_overflow: Annotated[float | None, _OVERFLOW_MEANING]
    e5m2_underflow: Annotated[float | None, _UNDERFLOW_MEANING]
    e5m2_overflow: Annotated[float | None, _OVERFLOW_MEANING]


@table("spectra", "vpp_stage", "name")
class SpectrumRow(NamedTuple):
    vpp_stage: Stage
    name: Name
    top_singular_value: Annotated[float | None, "By Lanczos iteration, to a residual of 0.1%."]
    stable_rank: Annotated[float | None, "The squared Frobenius norm over the square of that value."]


@table("attention", "micro_step", "vpp_stage", "name", "call", is_for_rules=True)
class AttentionRow(NamedTuple):
    micro_step: Annotated[int, "The backward pass within the step, from 0.", INT32]
    vpp_stage: Stage
    name: Annotated[str, "The innermost module around the attention."]
    call: Annotated[int, "Which of that module's attentions in the micro-step.", INT32]
    queries: Annotated[int, "The queries, of all examples and heads, that see some key."]
    keys: Annotated[int, "The keys of one query."]
    max_logit: Annotated[float | None, "The largest scaled and masked logit."]
    entropy: Annotated[float | None, "The queries' mean entropy, in nats."]


@table("units", "vpp_stage", "name", "scope", "call", "item", "units", is_for_rules=True)
class UnitsRow(NamedTuple):
    vpp_stage: Stage
    name: Name
    scope: Annotated[str, "`input` or `output`."]
    call: Annotated[int, "Which call of the module in a micro-step.", INT32]
    item: Annotated[str, "The tensor's path in that call's arguments or result."]
    units: Annotated[int, "The count of features or channels."]
    silent: Annotated[int, "Those that gave only 0 in this step; under 0.001 for a smooth rectifier."]
    dead: Annotated[int, "Those that were silent in the last 10 steps."]


@table("slices", "vpp_stage", "name", "scope", "slice", is_for_rules=True)
class SliceRow(NamedTuple):
    vpp_stage: Stage
    name: Name
    scope: Annotated[str, "`grad` or `param_post`."]
    unit: Annotated[str, "`expert` or `head`."]
    slice: Annotated[int, "Which slice of the whole tensor. A fused QKV matrix has three for each head.", INT32]
    numel: Annotated[int, "The count of its elements on this rank."]
    norm: Annotated[float | None, "The L2 norm of the finite ones."]
    zeros: Annotated[int, "The count of zeros."]
    nans: Annotated[int, "The count of NaN."]
    infs: Annotated[int, "The count of Inf."]


@table("routers", "micro_step", "vpp_stage", "name", "call", is_for_rules=True)
class RouterRow(NamedTuple):
    micro_step: Annotated[int, "The backward pass within the step, from 0.", INT32]
    vpp_stage: Stage
    name: Annotated[str, "The router's module."]
    call: Annotated[int, "Which call of it in the micro-step.", INT32]
    experts: Annotated[int, "How many it chooses among.", INT32]
    tokens: Annotated[int, "Those that `load` is over, padding too."]
    top_k: Annotated[int | None, "The experts that each token goes to, if the modules show that.", INT32]
    load: Annotated[
        Sequence[float] | None, "Each expert's share of the choices. With no `top_k`, its mean probability."
    ]
    load_entropy: Annotated[float | None, "The entropy of `load`, in nats. An even load has ln `experts`."]
    entropy: Annotated[float | None, "The mean entropy of a token's softmax over the experts, in nats."]
    estimated: Annotated[bool, "Whether `load` is worked out from the logits, since no module shows the choices."]


@table("ops", "call", "scope", "item")
class OperationRow(NamedTuple):
    micro_step: Annotated[int, "The backward pass within the step, from 0.", INT32]
    call: Annotated[int, "Which operation of the step, from 0.", INT32]
    phase: Annotated[str, "`forward` or `backward`."]
    operation: Annotated[str, "Such as `aten.addmm`."]
    arguments: Annotated[str, "Those that are no tensors, such as `[32], 1e-05`."]
    node: Annotated[str | None, "The autograd node that runs it, such as `GeluBackward0`. Null in a forward pass."]
    vpp_stage: Stage
    name: Annotated[str | None, "The innermost module around it, or around its forward operation. Null outside all."]
    site: Annotated[str | None, "The program's file and line, which for a backward operation are its forward one's."]
    scope: Annotated[str, "`input` or `output`."]
    item: Annotated[int, "Which of its inputs or outputs, from 0.", INT32]
    shape: Annotated[Sequence[int], "The tensor's."]
    dtype: Annotated[str, "Such as `float32`."]
    numel: Annotated[int, "As in `stats`, as are the next eight."]
    min: Annotated[float | None, "The least finite element."]
    max: Annotated[float | None, "The greatest finite element."]
    mean: Annotated[float | None, "Of the finite elements."]
    norm: Annotated[float | None, "Their L2 norm."]
    nans: Annotated[int, "The count of NaN."]
    infs: Annotated[int, "The count of Inf."]
    zeros: Annotated[int, "The count of zeros."]
    checksum: Annotated[int, "Equal for equal tensors."]


@table("collectives", "call")
class CollectiveRow(NamedTuple):
    optimizer: str
    step: int
    call: Annotated[int, "Which collective of the step, from 0.", INT32]
    kind: Annotated[str, "Such as `all_reduce`."]
    process_group: Annotated[str, "The group's name."]
    ranks: Annotated[str, "The group's ranks, as a list or as `start:stop:step`."]
    detail: Annotated[str | None, "The operation, root or peer."]
    numel: Annotated[int, "Of what is sent, or for `recv` and `scatter` of what is received."]
    dtype: Annotated[str | None, "The type of the same."]
    called_s: Annotated[float, "Seconds since the last step ended."]
    site: Annotated[str | None, "The program's file and line."]
