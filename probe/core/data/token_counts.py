"""Computes the rows of `tokens`: what a language model's batch holds, and which of its tokens count in the loss."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core.arrays import Flags, Int64s
from trainprobe.core.data.language import Language
from trainprobe.core.data.tokens import DECODER_TOKENS, LABELS, LOSS_MASK, MASK, POSITIONS, SHIFTED, TOKENS, TokenCall
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.schema.language import FROM_ARGUMENT, FROM_GRADIENT, FROM_LOSS, TokenRow

_NO_TOKEN = -1  # for a token that is not known
_LEAST_COMPARED = 16


class _Targets(NamedTuple):
    """Each position's target token, and a flag for whether it counts in the loss."""

    source: str
    tokens: Int64s
    counts: Flags
    shift: int | None


def token_row(number: int, vpp_stage: int, call: TokenCall, pools: bool) -> TokenRow:
    """Return the row of `tokens` for one call of a model.

    A model that `pools` a sequence into one vector has no next token to predict.
    """
    arrays = {role: np.asarray(now(values)).reshape(shape) for role, (shape, values) in call.arrays.items()}
    call.reader.is_time_first = call.reader.is_time_first or (call.is_close_look and _is_time_first(call, arrays))
    if call.reader.is_time_first:
        call, arrays = _transposed(call), {role: values.T for role, values in arrays.items()}
    ids, language, mask = arrays[TOKENS], call.reader.language, arrays.get(MASK)
    mask = mask if mask is not None and mask.shape == ids.shape else None
    padding = _padding_id(ids, mask, language)
    left_padding, right_padding = _edge_runs(ids == padding)
    left_padding &= left_padding.sum(1, keepdims=True) > (padding == language.start)
    right_padding[:, 0] = False
    if padding in language.ends:  # the first of them ends the text
        right_padding[:, 1:] &= right_padding[:, :-1]
    real = ~(left_padding | right_padding) if mask is None or mask.all() else mask != 0
    columns: dict[str, Any] = {"seen": int(real.sum()), "padded": int((~real).any(1).sum())}
    columns |= _input_columns(ids, real, language, padding) | _document_columns(call, arrays, real)
    attended = left_padding if mask is None else left_padding & (mask != 0)
    columns["padding_in_view"] = 0 if call.has_unread_mask else int(attended.any(1).sum())
    has_decoder = language.has_decoder or DECODER_TOKENS in arrays
    targets = _find_targets(call, arrays)
    if targets is not None and (targets.shift == 1 or language.shifts_labels or has_decoder or not pools):
        columns |= {"source": targets.source, "shift": targets.shift, "counted": int(targets.counts.sum())}
        is_next_token = targets.shift == 1 or (targets.source == FROM_GRADIENT and targets.shift is None)
        is_next_token |= language.shifts_labels and targets.shift is None and columns["counted"] < 2
        if is_next_token or has_decoder:  # else they may be tags, or the tokens behind a mask
            columns |= _target_columns(targets, language, padding)
        if is_next_token and not has_decoder:
            columns |= _masking_columns(ids, targets, language)
    name = DECODER_TOKENS if DECODER_TOKENS in arrays and columns.get("source") == FROM_LOSS else call.name
    return TokenRow(number, vpp_stage, name, ids.shape[0], ids.shape[1], **columns)


def _is_time_first(call: TokenCall, arrays: dict[str, Any]) -> bool:
    """Return whether a batch's sequences are its columns: its targets or padding fit the columns, and not the rows."""
    ids = arrays[TOKENS]
    targets = arrays.get(LABELS) if call.loss_target is None else np.asarray(now(call.loss_target[0]))
    if targets is not None and targets.size == ids.size:
        targets = targets.reshape(ids.shape)
        counts = (targets >= 0) & (targets != call.reader.language.padding)
        if _find_shift(ids, targets, counts) is not None:
            return False
        if counts.sum() >= 2 * _LEAST_COMPARED and _find_shift(ids.T, targets.T, counts.T) == 1:
            return True
    pads = ids == call.reader.language.padding
    fits_rows, fits_columns = ((np.logical_or(*_edge_runs(flags)) == flags).all() for flags in (pads, pads.T))
    return bool(pads.sum() >= 4 and fits_columns and not fits_rows and not pads[0].any())


def _transposed(call: TokenCall) -> TokenCall:
    """Return a copy of a time-first call with its shape, loss target and logits' gradient made batch-first."""

    def transpose(values: Lazy[Any]) -> Any:
        return np.asarray(now(values)).reshape(-1, call.shape[1]).T

    target, pulls = call.loss_target, call.pulls
    target = (
        (transpose(target[0]), target[1]) if target and not np.asarray(now(target[0])).size % call.shape[1] else None
    )
    if pulls is not None:
        (length, sequences, *rest), values = pulls
        pulls = ((sequences, length, *rest), [*map(transpose, values)]) if sequences == call.shape[1] else None
    return replace(call, shape=call.shape[::-1], loss_target=target, pulls=pulls)


def _edge_runs(flags: Flags) -> tuple[Flags, Flags]:
    """Return masks of the run of True that opens each row, and of the run that closes it."""
    return np.logical_and.accumulate(flags, 1), np.logical_and.accumulate(flags[:, ::-1], 1)[:, ::-1]


def _padding_id(ids: Int64s, mask: Any, language: Language) -> int:
    """Return the id of the batch's padding token, or `_NO_TOKEN`.

    The attention mask shows it best. Next comes a token whose runs, of varied length, close most rows, and last the
    model's setting.
    """
    if mask is not None and (hidden := ids[mask == 0]).size:
        return _commonest(hidden)[0]
    last, count = _commonest(ids[:, -1])
    lengths = _edge_runs(ids == last)[1].sum(1)
    is_shown = 2 * count >= len(ids) > 2 and lengths.max() > 2 and len(set(lengths.tolist())) > 2
    if is_shown and (last in language.ends or (ids == last).sum() < 1.2 * lengths.sum()):
        return last
    return _NO_TOKEN if language.padding is None else language.padding


def _commonest(values: Int64s) -> tuple[int, int]:
    """Return the most frequent value and its count."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), int(counts.max())


def _is_end(ids: Int64s, language: Language) -> Flags:
    return ids == language.ends[0] if len(language.ends) == 1 else np.isin(ids, language.ends)


def _input_columns(ids: Int64s, real: Flags, language: Language, padding: int) -> dict[str, Any]:
    """Return the columns of `tokens` that need only the input: doubled starts, unknown tokens, cut sequences and such.

    `real` marks the tokens that are no padding.
    """
    rows, starts = np.arange(len(ids)), real.argmax(1)
    first, second = (ids[rows, np.minimum(starts + place, ids.shape[1] - 1)] for place in range(2))
    start = language.start
    if (
        (first != start).all()
        and len(ids) > 2
        and (first == first[0]).all()
        and (ids == first[0]).sum() == 2 * len(ids)
    ):
        start = int(first[0])  # it opens every row twice, and is nowhere else
    is_confirmed_by_data = bool((first == language.start).all()) or (padding == language.padding and not real.all())
    columns = {
        "doubled_starts": int(((first == start) & (second == start)).sum()) if start != padding else 0,
        "unknown": int((real & (ids == language.unknown)).sum()) if language.unknown not in (padding, start) else 0,
        "knows_end": bool(language.ends) and (language.has_tokenizer or is_confirmed_by_data),
        "has_tokenizer": language.has_tokenizer,
        "end_is_padding": padding in language.ends,
    }
    if not len(ids) % 2:
        columns["equal_pairs"] = int(np.equal(*np.split(ids, 2)).all(1).sum())
    if language.ends:
        columns["cut"] = int((real.all(1) & ~_is_end(ids[:, -2:], language).any(1)).sum())
    return columns


def _document_columns(call: TokenCall, arrays: dict[str, Any], real: Flags) -> dict[str, Any]:
    """Return the columns of `tokens` on packed documents: their boundaries, and how many of those attention crosses."""
    ids, language, positions, mask = arrays[TOKENS], call.reader.language, arrays.get(POSITIONS), arrays.get(MASK)
    inside = real[:, 1:] & real[:, :-1]
    restarts = np.zeros_like(inside)
    if positions is not None and positions.shape[1] == ids.shape[1] and len(positions) in (1, len(ids)):
        restarts = inside & (positions[:, 1:] == 0) & (positions[:, :-1] > 0)
    joins = restarts | (
        inside & (ids[:, 1:] == language.start) & _is_end(ids[:, :-1], language) & (ids[:, :-1] != language.start)
    )
    if call.separates or (mask is not None and mask.max() > 1):  # such a mask numbers the documents
        attended = 0
    else:
        attended = int((joins if mask is not None and language.mask_joins_documents else joins & ~restarts).sum())
    return {"joins": int(joins.sum()), "joins_attended": attended, "positions_restart": bool(restarts.any())}


def _find_targets(call: TokenCall, arrays: dict[str, Any]) -> _Targets | None:
    """Return a call's targets, from its loss, else from the logits' gradient, else from its label arguments.

    If the loss or gradient contradicts the arguments, the reader stops trusting the arguments.
    """
    ids, reader = arrays[TOKENS], call.reader
    declared = _targets_from_arguments(arrays, reader.language)
    if call.loss_target is not None and (DECODER_TOKENS in arrays or not reader.language.has_decoder):
        ids = arrays.get(DECODER_TOKENS, ids)
        tokens = np.asarray(now(call.loss_target[0])).reshape(len(ids), -1)
        counts = tokens != call.loss_target[1]
        observed = _Targets(FROM_LOSS, tokens, counts, _find_shift(ids, tokens, counts))
    elif (
        call.pulls is not None
        and not (reader.language.has_decoder or DECODER_TOKENS in arrays)
        and (from_gradient := _targets_from_gradient(ids, *call.pulls))
    ):
        observed = from_gradient
    else:
        return declared if reader.trusts_labels else None
    if declared is not None and observed.counts.any():
        reader.trusts_labels &= abs(int(observed.counts.sum()) - int(declared.counts.sum())) <= len(ids)
    return observed


def _targets_from_arguments(arrays: dict[str, Any], language: Language) -> _Targets | None:
    """Return the targets that the model's label and loss mask arguments give, or None."""
    ids, labels, loss_mask = arrays[TOKENS], arrays.get(SHIFTED, arrays.get(LABELS)), arrays.get(LOSS_MASK)
    if labels is None or len(labels) != len(ids) or labels.dtype.kind != "i":
        return None
    counts = labels >= 0
    if loss_mask is not None and loss_mask.shape == labels.shape:
        counts &= loss_mask != 0
    if language.has_decoder or labels.shape != ids.shape:
        return _Targets(FROM_ARGUMENT, labels, counts, None) if language.has_decoder else None
    if SHIFTED not in arrays and (language.shifts_labels or _find_shift(ids, labels, counts) == 0):
        labels, counts = labels[:, 1:], counts[:, 1:]
    return _Targets(FROM_ARGUMENT, labels, counts, _find_shift(ids, labels, counts))


def _targets_from_gradient(ids: Int64s, shape: tuple[int, ...], pulls: Any) -> _Targets | None:
    """Return the targets that the gradient of the logits shows, or None if the logits do not fit the input.

    A position counts if its logits have a gradient. The gradient's lowest element is at the target token.
    """
    lowest, tokens, highest = (np.asarray(now(values)).reshape(shape[:2]) for values in pulls)
    size = np.maximum(-lowest, highest)
    if shape[0] != len(ids) or shape[1] > ids.shape[1] or 2 * shape[2] <= ids.max() or not np.isfinite(size).all():
        return None
    before = ((0, 0), (ids.shape[1] - shape[1], 0))  # a model may keep only its last logits
    size, tokens, is_taught = (np.pad(values, before) for values in (size, tokens, -lowest >= highest))
    shift = _find_shift(ids, tokens, is_taught & (size > 0.05 * size.max()))
    if shift in (None, 1):
        tokens = np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=_NO_TOKEN)
    return _Targets(FROM_GRADIENT, tokens, size > 0, shift)


def _find_shift(ids: Int64s, tokens: Int64s, counts: Flags) -> int | None:
    """Return by how many positions (1, 0 or 2) the target `tokens` are ahead of the input `ids`, or None.

    Repetitive text fits several shifts, so the correct one is tried first. A denoiser changes a few tokens.
    """
    for shift, share, least in ((1, 0.98, 2), (0, 1.0, _LEAST_COMPARED), (2, 0.98, _LEAST_COMPARED)):
        length = min(tokens.shape[1], ids.shape[1] - shift)
        same = (tokens[:, :length] == ids[:, shift : shift + length])[counts[:, :length]]
        if len(same) >= least and np.count_nonzero(same) >= share * len(same):
            return shift
    return None


def _target_columns(targets: _Targets, language: Language, padding: int) -> dict[str, Any]:
    """Return the columns of `tokens` that need only the targets: counted padding, end tokens and such."""
    tokens, counts = targets.tokens, targets.counts
    leading, trailing = _edge_runs((tokens == padding) | ~counts | (tokens == _NO_TOKEN))
    pads = (leading | trailing) & counts & (tokens == padding)
    if padding in language.ends or padding == language.start:  # one of them in each row is meant
        pads &= pads.cumsum(1) > 1
    counts = counts & ~pads
    ends = counts & _is_end(tokens, language)
    has_text = (counts & ~ends).any(1)
    last = tokens[has_text, tokens.shape[1] - 1 - counts[has_text, ::-1].argmax(1)]
    columns = {
        "padding_counted": int(pads.sum()),
        "unlabelled": int((~has_text).sum()),
        "ends_counted": int(ends.any(1).sum()) if language.ends else None,
        "closed_alike": _commonest(last)[1] if len(last) else 0,
    }
    untrained: Any = now(language.untrained)
    if untrained is not None:
        taught = tokens[counts]
        columns["untrained_targets"] = int(untrained[taught[(taught >= 0) & (taught < len(untrained))]].sum())
    return columns


def _masking_columns(ids: Int64s, targets: _Targets, language: Language) -> dict[str, Any]:
    """Return the columns of `tokens` on what the loss leaves out: prompts, end tokens and parts of preference pairs.

    Each position's target is the next token, so the input shows what has been masked.
    """
    counts = targets.counts[:, : ids.shape[1] - 1]
    following, has_any = ids[:, 1 : counts.shape[1] + 1], counts.any(1)
    first, last = counts.argmax(1), counts.shape[1] - 1 - counts[:, ::-1].argmax(1)
    opening = (ids != ids[:, :1]).argmax(1)  # after any padding in front
    columns = {"prompted": int((has_any & (first > opening)).sum())}
    if language.ends:
        is_end = _is_end(following, language)
        later = is_end & (np.arange(counts.shape[1]) > last[:, None])
        distance = (later.argmax(1) - last)[has_any & later.any(1) & ~(is_end & counts).any(1)]
        columns |= {"ends_masked": int((distance <= 2).sum()), "tails_masked": int((distance > 2).sum())}
    if not len(ids) % 2:
        (start_a, start_b), shared = np.split(first, 2), _edge_runs(np.equal(*np.split(following, 2)))[0].sum(1)
        is_uneven = (np.minimum(start_a, start_b) + 1 < shared) & (np.abs(start_a - start_b) > 1)
        is_late = (shared > 1) & (start_a == shared + 1) & (start_b == start_a) & (targets.source == FROM_GRADIENT)
        both = np.logical_and(*np.split(has_any, 2))
        columns |= {"uneven_pairs": int((is_uneven & both).sum()), "late_pairs": int((is_late & both).sum())}
    return columns
