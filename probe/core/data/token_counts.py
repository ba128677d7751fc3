"""Counting what a language model's batch holds, and what of it the loss is about."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trainprobe.core.arrays import Flags, Int64s
from trainprobe.core.data.language import Language
from trainprobe.core.data.tokens import DECODER_TOKENS, LABELS, LOSS_MASK, MASK, POSITIONS, SHIFTED, TOKENS, TokenCall
from trainprobe.core.lazy import Lazy, now
from trainprobe.core.schema.language import FROM_ARGUMENT, FROM_GRADIENT, FROM_LOSS, TokenRow

_NONE = -1  # for a token that is not known
_LEAST_COMPARED = 16


class _Targets(NamedTuple):
    """Each position has the token that it is taught, and a flag for whether that counts."""

    source: str
    tokens: Int64s
    counts: Flags
    shift: int | None


def token_row(number: int, vpp_stage: int, call: TokenCall, pools: bool) -> TokenRow:
    """A model that `pools` a sequence into one vector has no next token to predict."""
    arrays = {role: np.asarray(now(values)).reshape(shape) for role, (shape, values) in call.arrays.items()}
    call.reader.is_time_first = call.reader.is_time_first or (call.is_close_look and _is_time_first(call, arrays))
    if call.reader.is_time_first:
        call, arrays = _transposed(call), {role: values.T for role, values in arrays.items()}
    ids, language, mask = arrays[TOKENS], call.reader.language, arrays.get(MASK)
    mask = mask if mask is not None and mask.shape == ids.shape else None
    padding = _padding_id(ids, mask, language)
    in_front, behind = _runs(ids == padding)
    in_front &= in_front.sum(1, keepdims=True) > (padding == language.start)
    behind[:, 0] = False
    if padding in language.ends:  # the first of them ends the text
        behind[:, 1:] &= behind[:, :-1]
    real = ~(in_front | behind) if mask is None or mask.all() else mask != 0
    columns: dict[str, Any] = {"seen": int(real.sum()), "padded": int((~real).any(1).sum())}
    columns |= _of_input(ids, real, language, padding) | _of_documents(call, arrays, real)
    attended = in_front if mask is None else in_front & (mask != 0)
    columns["padding_in_view"] = 0 if call.has_unread_mask else int(attended.any(1).sum())
    has_decoder = language.has_decoder or DECODER_TOKENS in arrays
    targets = _targets(call, arrays)
    if targets is not None and (targets.shift == 1 or language.shifts_labels or has_decoder or not pools):
        columns |= {"source": targets.source, "shift": targets.shift, "counted": int(targets.counts.sum())}
        is_next_token = targets.shift == 1 or (targets.source == FROM_GRADIENT and targets.shift is None)
        is_next_token |= language.shifts_labels and targets.shift is None and columns["counted"] < 2
        if is_next_token or has_decoder:  # else they may be tags, or the tokens behind a mask
            columns |= _of_targets(targets, language, padding)
        if is_next_token and not has_decoder:
            columns |= _beside_input(ids, targets, language)
    name = DECODER_TOKENS if DECODER_TOKENS in arrays and columns.get("source") == FROM_LOSS else call.name
    return TokenRow(number, vpp_stage, name, ids.shape[0], ids.shape[1], **columns)


def _is_time_first(call: TokenCall, arrays: dict[str, Any]) -> bool:
    """The targets or the padding show it: they fit the columns, and not the rows."""
    ids = arrays[TOKENS]
    targets = arrays.get(LABELS) if call.loss_target is None else np.asarray(now(call.loss_target[0]))
    if targets is not None and targets.size == ids.size:
        targets = targets.reshape(ids.shape)
        counts = (targets >= 0) & (targets != call.reader.language.padding)
        if _shift(ids, targets, counts) is not None:
            return False
        if counts.sum() >= 2 * _LEAST_COMPARED and _shift(ids.T, targets.T, counts.T) == 1:
            return True
    pads = ids == call.reader.language.padding
    fits_rows, fits_columns = ((np.logical_or(*_runs(own)) == own).all() for own in (pads, pads.T))
    return bool(pads.sum() >= 4 and fits_columns and not fits_rows and not pads[0].any())


def _transposed(call: TokenCall) -> TokenCall:
    def turned(values: Lazy[Any]) -> Any:
        return np.asarray(now(values)).reshape(-1, call.shape[1]).T

    target, pulls = call.loss_target, call.pulls
    target = (turned(target[0]), target[1]) if target and not np.asarray(now(target[0])).size % call.shape[1] else None
    if pulls is not None:
        (length, sequences, *rest), values = pulls
        pulls = ((sequences, length, *rest), [*map(turned, values)]) if sequences == call.shape[1] else None
    return replace(call, shape=call.shape[::-1], loss_target=target, pulls=pulls)


def _runs(flags: Flags) -> tuple[Flags, Flags]:
    """Return the flags of the run that opens each row, and those of the run that closes it."""
    return np.logical_and.accumulate(flags, 1), np.logical_and.accumulate(flags[:, ::-1], 1)[:, ::-1]


def _padding_id(ids: Int64s, mask: Any, language: Language) -> int:
    """Padding that no mask or setting names shows in that most rows close with runs of one token, of any length."""
    if mask is not None and (hidden := ids[mask == 0]).size:
        return _commonest(hidden)[0]
    last, count = _commonest(ids[:, -1])
    lengths = _runs(ids == last)[1].sum(1)
    is_shown = 2 * count >= len(ids) > 2 and lengths.max() > 2 and len(set(lengths.tolist())) > 2
    if is_shown and (last in language.ends or (ids == last).sum() < 1.2 * lengths.sum()):
        return last
    return _NONE if language.padding is None else language.padding


def _commonest(values: Int64s) -> tuple[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), int(counts.max())


def _is_end(ids: Int64s, language: Language) -> Flags:
    return ids == language.ends[0] if len(language.ends) == 1 else np.isin(ids, language.ends)


def _of_input(ids: Int64s, real: Flags, language: Language, padding: int) -> dict[str, Any]:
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
    is_borne_out = bool((first == language.start).all()) or (padding == language.padding and not real.all())
    columns = {
        "doubled_starts": int(((first == start) & (second == start)).sum()) if start != padding else 0,
        "unknown": int((real & (ids == language.unknown)).sum()) if language.unknown not in (padding, start) else 0,
        "knows_end": bool(language.ends) and (language.has_tokenizer or is_borne_out),
        "has_tokenizer": language.has_tokenizer,
        "end_is_padding": padding in language.ends,
    }
    if not len(ids) % 2:
        columns["equal_pairs"] = int(np.equal(*np.split(ids, 2)).all(1).sum())
    if language.ends:
        columns["cut"] = int((real.all(1) & ~_is_end(ids[:, -2:], language).any(1)).sum())
    return columns


def _of_documents(call: TokenCall, arrays: dict[str, Any], real: Flags) -> dict[str, Any]:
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


def _targets(call: TokenCall, arrays: dict[str, Any]) -> _Targets | None:
    """What the loss or its gradient shows comes before what the arguments say."""
    ids, reader = arrays[TOKENS], call.reader
    said = _from_arguments(arrays, reader.language)
    if call.loss_target is not None and (DECODER_TOKENS in arrays or not reader.language.has_decoder):
        ids = arrays.get(DECODER_TOKENS, ids)
        tokens = np.asarray(now(call.loss_target[0])).reshape(len(ids), -1)
        counts = tokens != call.loss_target[1]
        shown = _Targets(FROM_LOSS, tokens, counts, _shift(ids, tokens, counts))
    elif (
        call.pulls is not None
        and not (reader.language.has_decoder or DECODER_TOKENS in arrays)
        and (pulled := _from_gradient(ids, *call.pulls))
    ):
        shown = pulled
    else:
        return said if reader.trusts_labels else None
    if said is not None and shown.counts.any():
        reader.trusts_labels &= abs(int(shown.counts.sum()) - int(said.counts.sum())) <= len(ids)
    return shown


def _from_arguments(arrays: dict[str, Any], language: Language) -> _Targets | None:
    ids, labels, loss_mask = arrays[TOKENS], arrays.get(SHIFTED, arrays.get(LABELS)), arrays.get(LOSS_MASK)
    if labels is None or len(labels) != len(ids) or labels.dtype.kind != "i":
        return None
    counts = labels >= 0
    if loss_mask is not None and loss_mask.shape == labels.shape:
        counts &= loss_mask != 0
    if language.has_decoder or labels.shape != ids.shape:
        return _Targets(FROM_ARGUMENT, labels, counts, None) if language.has_decoder else None
    if SHIFTED not in arrays and (language.shifts_labels or _shift(ids, labels, counts) == 0):
        labels, counts = labels[:, 1:], counts[:, 1:]
    return _Targets(FROM_ARGUMENT, labels, counts, _shift(ids, labels, counts))


def _from_gradient(ids: Int64s, shape: tuple[int, ...], pulls: Any) -> _Targets | None:
    """A position counts if its logits have a gradient. The lowest element of that is at the token that it is taught."""
    lowest, tokens, highest = (np.asarray(now(values)).reshape(shape[:2]) for values in pulls)
    size = np.maximum(-lowest, highest)
    if shape[0] != len(ids) or shape[1] > ids.shape[1] or 2 * shape[2] <= ids.max() or not np.isfinite(size).all():
        return None
    before = ((0, 0), (ids.shape[1] - shape[1], 0))  # a model may keep only its last logits
    size, tokens, is_taught = (np.pad(values, before) for values in (size, tokens, -lowest >= highest))
    shift = _shift(ids, tokens, is_taught & (size > 0.05 * size.max()))
    if shift in (None, 1):
        tokens = np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=_NONE)
    return _Targets(FROM_GRADIENT, tokens, size > 0, shift)


def _shift(ids: Int64s, tokens: Int64s, counts: Flags) -> int | None:
    """Text that repeats itself fits several, and gets the benefit of the doubt. A denoiser changes a few tokens."""
    for shift, share, least in ((1, 0.98, 2), (0, 1.0, _LEAST_COMPARED), (2, 0.98, _LEAST_COMPARED)):
        length = min(tokens.shape[1], ids.shape[1] - shift)
        same = (tokens[:, :length] == ids[:, shift : shift + length])[counts[:, :length]]
        if len(same) >= least and np.count_nonzero(same) >= share * len(same):
            return shift
    return None


def _of_targets(targets: _Targets, language: Language, padding: int) -> dict[str, Any]:
    tokens, counts = targets.tokens, targets.counts
    in_front, behind = _runs((tokens == padding) | ~counts | (tokens == _NONE))
    pads = (in_front | behind) & counts & (tokens == padding)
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


def _beside_input(ids: Int64s, targets: _Targets, language: Language) -> dict[str, Any]:
    """Each position is taught the next token, so the input shows what has been left out of the loss."""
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
        (one, other), shared = np.split(first, 2), _runs(np.equal(*np.split(following, 2)))[0].sum(1)
        is_uneven = (np.minimum(one, other) + 1 < shared) & (np.abs(one - other) > 1)
        is_late = (shared > 1) & (one == shared + 1) & (other == one) & (targets.source == FROM_GRADIENT)
        both = np.logical_and(*np.split(has_any, 2))
        columns |= {"uneven_pairs": int((is_uneven & both).sum()), "late_pairs": int((is_late & both).sum())}
    return columns
