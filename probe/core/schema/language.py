"""The table `tokens`. It holds counts, and no token."""

from typing import Annotated, NamedTuple

from trainprobe.core.schema.table import INT32, Stage, table

FROM_LOSS, FROM_GRADIENT, FROM_ARGUMENT = "loss", "gradient", "argument"
_Count = int | None


@table("tokens", "call", is_for_rules=True)
class TokenRow(NamedTuple):
    call: Annotated[int, "Which call of the model since the last step, as in `batches`.", INT32]
    vpp_stage: Stage
    field: Annotated[str, "The argument that has the tokens, such as `input_ids`."]
    sequences: Annotated[int, "The rows of the batch."]
    length: Annotated[int, "The length of each, with its padding."]
    seen: Annotated[int, "The tokens that are no padding."]
    padded: Annotated[int, "The sequences that have padding."]
    source: Annotated[
        str | None,
        "What shows the targets: the `loss`, the logits' `gradient`, or an `argument`. Null if nothing does.",
    ] = None
    counted: Annotated[_Count, "The targets that count in the loss."] = None
    shift: Annotated[_Count, "How many places after its position each target stands in the input: 0, 1 or 2."] = None
    padding_counted: Annotated[_Count, "The targets that count and are padding."] = None
    unlabelled: Annotated[_Count, "The sequences with no target that counts, or only the end token."] = None
    prompted: Annotated[_Count, "Those whose first tokens do not count, and whose later ones do."] = None
    ends_counted: Annotated[_Count, "Those with an end token among the targets that count."] = None
    ends_masked: Annotated[_Count, "Those whose end token follows the last target that counts."] = None
    tails_masked: Annotated[_Count, "Those whose end token comes over two tokens after that."] = None
    closed_alike: Annotated[_Count, "Those whose last target is the commonest last one."] = None
    cut: Annotated[_Count, "Those that fill the length, and do not end in an end token."] = None
    knows_end: Annotated[bool, "Whether a tokenizer or the data bears out the end token that the model names."] = False
    has_tokenizer: Annotated[bool, "Whether the program's tokenizer was found."] = False
    end_is_padding: Annotated[bool, "Whether the end token is also the padding."] = False
    doubled_starts: Annotated[int, "The sequences that begin with two start tokens."] = 0
    padding_in_view: Annotated[int, "Those with padding in front that no attention mask hides."] = 0
    joins: Annotated[int, "The places where another document begins within a sequence."] = 0
    joins_attended: Annotated[int, "Those across which nothing keeps attention from reaching."] = 0
    positions_restart: Annotated[bool, "Whether `position_ids` begin again within a sequence."] = False
    unknown: Annotated[int, "How often the tokenizer's unknown token occurs."] = 0
    untrained_targets: Annotated[int, "The targets that count, and whose frozen row was never trained."] = 0
    equal_pairs: Annotated[int, "The sequences of the first half that equal their partners in the second."] = 0
    uneven_pairs: Annotated[
        int, "Those that share a prompt with their partner, which counts in one of the two only."
    ] = 0
    late_pairs: Annotated[
        int, "Those whose loss begins one token after the first in which they differ from their partner."
    ] = 0
