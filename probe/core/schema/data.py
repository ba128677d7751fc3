"""The tables `batches`, `losses` and `terms`."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from trainprobe.core.schema.table import INT32, Stage, table

TRAINING, VALIDATION, REFERENCE, GENERATION = "training", "validation", "reference", "generation"
FEWEST_SHOWN = 8  # the extremes, mean and norm of fewer numbers would give the user's data away
CROSS_ENTROPY, NLL, KL_DIV, COMPILED = "cross_entropy", "nll", "kl_div", "compiled"
BCE, BCE_WITH_LOGITS, MSE, L1 = "binary_cross_entropy", "binary_cross_entropy_with_logits", "mse", "l1"
OVERLAP = "overlap"  # Dice, IoU and their kin
SOFTMAX_TWICE = "a softmax is taken of probabilities, which leaves them nearly even"
NORMALISED_ALONE = "a single weight is normalised by itself, which makes it 1 and its gradient 0"
BINARY = frozenset({BCE, BCE_WITH_LOGITS})
REGRESSION = frozenset({MSE, L1, "smooth_l1", "huber"})


@table("batches", "call", "field", is_for_rules=True)
class BatchRow(NamedTuple):
    call: Annotated[int, "Which call of the model since the last step, from 0.", INT32]
    vpp_stage: Stage
    name: Annotated[str, "The module that was called."]
    field: Annotated[str, "The argument, and the tensor's path in it, such as `batch.image`."]
    phase: Annotated[
        str, "`training`, or for a pass that gives no gradients `validation`, `generation` or `reference`."
    ]
    training_mode: Annotated[bool, "Whether the module was in training mode."]
    mode_matters: Annotated[bool, "Whether it has dropout or batch norm."]
    shape: Annotated[Sequence[int], "The tensor's."]
    dtype: Annotated[str, "Such as `float32`."]
    layer: Annotated[str | None, "The first layer that takes the tensor as it is, unless a norm follows that."]
    numel: Annotated[int | None, "As in `stats`, as are the next eight. All are null if it cannot be read."] = None
    min: Annotated[float | None, "Null also for fewer than 8 elements, as are the next three."] = None
    max: Annotated[float | None, "The largest finite element."] = None
    mean: Annotated[float | None, "Of the finite elements."] = None
    norm: Annotated[float | None, "Their L2 norm."] = None
    nans: Annotated[int | None, "The count of NaN."] = None
    infs: Annotated[int | None, "The count of Inf."] = None
    zeros: Annotated[int | None, "The count of zeros. Null for fewer than 8 elements."] = None
    checksum: Annotated[int | None, "Equal for equal tensors. Null if the elements could be worked out from it."] = None
    bad_row: Annotated[int | None, "The first index along the first axis that holds NaN or Inf."] = None
    bad_sample: Annotated[int | None, "That sample's index in the loader's data set, if that is certain."] = None
    loader: Annotated[int | None, "Which loader gave the batch, from 0. Null if none is known to have."] = None
    epoch: Annotated[int | None, "How often that loader had been started before."] = None
    position: Annotated[int | None, "Which of the epoch's batches it is, from 0."] = None
    loader_length: Annotated[int | None, "The batches of an epoch, if the loader says."] = None
    loader_batch_size: Annotated[int | None, "The batch size that the loader was given."] = None
    shuffled: Annotated[bool | None, "Whether its sampler shuffles. Null for a stream or an unknown sampler."] = None
    workers: Annotated[int | None, "Its worker processes."] = None
    samples: Annotated[
        Sequence[int] | None, "The indices that the loader drew. Only the call's first field has them."
    ] = None


@table("losses", "micro_step", is_for_rules=True)
class LossRow(NamedTuple):
    micro_step: Annotated[int, "The backward pass within the step, from 0.", INT32]
    value: Annotated[float | None, "What was sent backward, without the loss scale. Null if that is no known number."]
    kept: Annotated[
        bool | None, "Whether its gradient was part of the update. Null if it was stored before any step."
    ] = None
    kind: Annotated[str | None, "The [kind](data.md#kinds-of-loss) of its main term. Null if it is of none."] = None
    reduction: Annotated[str | None, "`mean` or `sum`."] = None
    weight: Annotated[
        float | None, "What the program multiplied that term by, such as 1/4. Null if there are other terms."
    ] = None
    per_label: Annotated[float | None, "The term's mean over the labels that count. Null if that is unknown."] = None
    chance: Annotated[
        float | None, "`per_label` for an even guess among the classes, or for `mse` a guess of the targets' mean."
    ] = None
    last_ops: Annotated[
        str | None, "The last layer and the activations after it, in order, such as `linear softmax log_softmax`."
    ] = None
    prediction_shape: Annotated[Sequence[int] | None, "As the loss was given it."] = None
    broadcast_shape: Annotated[Sequence[int] | None, "What it was broadcast to, if it was."] = None
    classes: Annotated[int | None, "How many the prediction scores."] = None
    softmax_size: Annotated[int | None, "The length of the axis that a softmax in `last_ops` ran over."] = None
    softmax_over_classes: Annotated[bool | None, "Whether that axis is the one of the classes."] = None
    labels: Annotated[int | None, "The elements of the target. Null if it cannot be seen."] = None
    counted: Annotated[int | None, "Those that are not the ignored index."] = None
    distinct: Annotated[int | None, "The different classes among those."] = None
    top_label: Annotated[int | None, "The commonest class. Null for fewer than 4 labels."] = None
    top_share: Annotated[float | None, "Its share of the labels that count."] = None
    entropy: Annotated[float | None, "Of the classes' shares, in nats."] = None
    label_min: Annotated[float | None, "The lowest label that counts. Null for fewer than 4 classes or 8 numbers."] = (
        None
    )
    label_max: Annotated[float | None, "The highest."] = None
    nonfinite_labels: Annotated[int | None, "The count of NaN and Inf in the target."] = None
    bad_row: Annotated[int | None, "The first sample in the batch whose label is not finite, or is no class."] = None
    bad_sample: Annotated[int | None, "That sample's index in the loader's data set, if that is certain."] = None
    input_field: Annotated[str | None, "The field that the labels were compared with. Null in most passes."] = None
    shift: Annotated[int | None, "The labels are that field's tokens, this many places on: 0, 1 or 2."] = None
    leak_column: Annotated[int | None, "The column of that field that is the target, up to scale and offset."] = None
    undefined: Annotated[
        str | None, "The operation of the loss that made it NaN or Inf, such as `the log of 0`. Only on PyTorch's CPU."
    ] = None


@table("terms", "micro_step", "term", is_for_rules=True)
class TermRow(NamedTuple):
    micro_step: Annotated[int, "The backward pass within the step, as in `losses`.", INT32]
    term: Annotated[int, "Its place in the sum, from 0.", INT32]
    name: Annotated[str | None, "What the program calls it where it is added, such as `aux_loss`."]
    line: Annotated[str | None, "The file and line of that addition. Null if the loss is no sum."]
    value: Annotated[float | None, "Its part of the loss, with its sign and all factors but the loss scale."]
    has_gradient: Annotated[bool, "False for a number or a tensor without a history."]
    reaches: Annotated[int | None, "How many parameters it depends on. Null in most passes."]
    parameters: Annotated[Sequence[str] | None, "Their names."]
    flaw: Annotated[str | None, "An operation on its way that cannot be meant, such as a second softmax."] = None
    flaw_after: Annotated[str | None, "The nearest weight before that operation."] = None
