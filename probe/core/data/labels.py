"""Computes the label columns of `losses`: how the labels are distributed, and how they relate to the model's input."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Int64s
from trainprobe.core.data.access import MOST_FETCHED, DataAccess, Field
from trainprobe.core.data.entries import Entry
from trainprobe.core.data.term import LossTerm
from trainprobe.core.lazy import Lazy, then, then_all
from trainprobe.core.schema.data import BINARY, FEWEST_SHOWN, MSE, OVERLAP
from trainprobe.core.source import Kernels

Columns = dict[str, Any]  # some columns of a row of `losses`

_LEAST_COMPARED = 8


def label_columns(term: LossTerm, target: Field, access: DataAccess, kernels: Kernels) -> Lazy[Columns]:
    """Return the columns of `losses` that describe a loss's target, which holds class indices or numbers."""
    if target.is_float or not term.classes:
        stats = access.measure(target.tensor)
        is_suspect = target.is_float and (callable(stats) or stats[schema.NANS] or stats[schema.INFS])
        return then_all(
            partial(_numeric_label_columns, term), stats, access.first_nonfinite_row(target) if is_suspect else None
        )
    if (count := math.prod(target.shape)) > MOST_FETCHED and not access.is_on_host(target.tensor):
        return {"labels": count}
    return then(access.values(target.tensor), partial(_class_label_columns, term, target.shape, kernels))


def one_hot_columns(term: LossTerm, target: Field, access: DataAccess, kernels: Kernels) -> Lazy[Columns]:
    """Return the class columns of `losses` if the target's rows are one-hot, and otherwise no columns."""

    def columns_of_rows(values: Any) -> Columns:
        rows = values.reshape(target.shape)
        if np.count_nonzero(rows) != len(rows) or not (rows.max(axis=1) == 1).all():
            return {}
        columns = _class_label_columns(term, target.shape[:1], kernels, rows.argmax(axis=1))
        return {key: value for key, value in columns.items() if key != "labels"}

    is_table = len(target.shape) == 2 and target.shape[1] == term.classes != 1
    return (
        then(access.values(target.tensor), columns_of_rows)
        if is_table and 0 < math.prod(target.shape) <= MOST_FETCHED
        else {}
    )


def _class_label_columns(term: LossTerm, shape: tuple[int, ...], kernels: Kernels, labels: Any) -> Columns:
    """Return the columns of `losses` for class indices: counts, entropy, extremes and the first invalid row."""
    classes = term.classes or 1
    counted, distinct, top, most, entropy, low, high, bad = kernels.count_labels(labels, term.ignore_index, classes)
    columns: Columns = {
        "labels": len(labels),
        "counted": int(counted),
        "distinct": int(distinct),
        "chance": math.log(classes),
    }
    if bad >= 0 and shape:
        columns["bad_row"] = int(bad) * shape[0] // len(labels)
    if counted:
        columns["top_share"], columns["entropy"] = most / counted, entropy
    if counted >= FEWEST_SHOWN // 2:
        columns["top_label"], columns["label_min"], columns["label_max"] = int(top) if most else None, low, high
    return columns


def _numeric_label_columns(term: LossTerm, stats: Int64s, bad_row: int | None) -> Columns:
    """Return the columns of `losses` for a target of numbers, from its statistics.

    If the loss's kind needs rows that add up to 1 and the target's do not, return columns that clear the kind.
    """
    count, _, _, _, _, nans, infs, zeros, _ = stats.tolist()
    low, high, mean, norm = stats[schema.MIN : schema.NANS].view(np.float64).tolist()
    columns: Columns = {"labels": count, "counted": count, "nonfinite_labels": nans + infs}
    if term.needs_distribution:
        if term.classes != 1 and not (low >= 0 and abs(mean * (term.classes or 0) - 1) < 0.02):
            return {"kind": None, "classes": None, "softmax_over_classes": None}
        columns |= {"counted": count // (term.classes or 1), "chance": math.log(term.classes or 1)}
    if nans + infs:
        columns["bad_row"] = bad_row
    if term.kind in BINARY:
        columns["chance"] = math.log(2)
    if count - nans - infs < FEWEST_SHOWN:
        return columns
    columns["label_min"], columns["label_max"] = low, high
    if term.kind == MSE:
        columns["chance"] = max(norm * norm / (count - nans - infs) - mean * mean, 0.0)
    elif (
        term.kind in (*BINARY, OVERLAP)
        and low >= 0
        and high <= 1
        and abs(mean * count - (count - zeros)) < 1e-6 * count
    ):
        share = max(zeros, count - zeros) / count  # all labels are 0 or 1
        entropy = -share * math.log(share) - (1 - share) * math.log(1 - share) if share < 1 else 0.0
        columns |= {"distinct": 1 + (share < 1), "top_label": int(2 * zeros < count), "top_share": share}
        columns["entropy"] = entropy
    return columns


def beside_input(
    term: LossTerm, target: Field, entry: Entry, fields: Sequence[Field], access: DataAccess
) -> Lazy[Columns]:
    """Compare the labels with the model's input, and return the resulting columns of `losses`.

    They say whether the labels are the input's tokens, shifted, or have leaked into one of its columns.
    """
    count = math.prod(target.shape)
    if count < _LEAST_COMPARED or count > MOST_FETCHED:
        return {}
    if not target.is_float and (tokens := _token_field(entry, fields, term.classes or 0)) is not None:
        compare = partial(_shift_columns, tokens, term.ignore_index)
        return then_all(compare, access.values(tokens.tensor), access.values(target.tensor))
    for given in fields:
        if given.is_float and given.shape[:1] == (count,) and math.prod(given.shape) >= 3 * count:
            return then_all(partial(_leak_columns, given), access.values(given.tensor), access.values(target.tensor))
    return {}


def _token_field(entry: Entry, fields: Sequence[Field], classes: int) -> Field | None:
    """Return the input field whose tokens the labels may be shifted from, or None.

    That is the last field whose vocabulary is about as large as `classes`, since a decoder's comes last.
    """
    fitting = [name for name, rows in entry.vocabularies.items() if classes <= 2 * rows and rows <= 2 * classes]
    # a decoder makes its input from the labels
    makes_own_input = abs(entry.vocabularies.get(None, 0) - classes) < 0.1 * classes
    if entry.pools or makes_own_input:
        return None
    return next((given for given in reversed(fields) if given.name in fitting and len(given.shape) == 2), None)


def _shift_columns(field: Field, ignore_index: int | None, tokens: Any, labels: Any) -> Columns:
    """Return the columns of `losses` that say by how many positions the labels are the input's tokens, shifted."""
    rows, columns = field.shape
    tokens, pairs = tokens.reshape(rows, columns), []
    if len(labels) % rows == 0 and columns - 2 <= len(labels) // rows <= columns:
        pairs.append((tokens, labels.reshape(rows, -1)))
    if len(labels) % columns == 0 and rows - 2 <= len(labels) // columns <= rows:  # time comes first
        pairs.append((tokens.T, labels.reshape(-1, columns).T))
    for shift in (1, 0, 2):  # repetitive text fits several shifts, so the correct one is tried first
        for given, wanted in pairs:
            length = min(wanted.shape[1], given.shape[1] - shift)
            counted = wanted[:, :length] != ignore_index
            same = (wanted[:, :length] == given[:, shift : shift + length])[counted]
            if len(same) >= 2 * _LEAST_COMPARED and same.mean() >= (0.98 if shift else 1.0):  # a denoiser changes a few
                return {"input_field": field.name, "shift": shift}
    return {"input_field": field.name} if pairs else {}


def _leak_columns(field: Field, values: Any, labels: Any) -> Columns:
    """Return the columns of `losses` that name the input's column, if any, that is perfectly correlated with the
    labels.
    """
    with np.errstate(all="ignore"):
        table = values.reshape(len(labels), -1).astype(np.float64)
        table, target = table - table.mean(axis=0), labels - labels.mean(dtype=np.float64)
        correlation = np.nan_to_num(np.abs(target @ table) / np.linalg.norm(table, axis=0) / np.linalg.norm(target))
    *_, second, best = np.argsort(correlation)
    # In a window of a smooth series all columns correlate with the label, so only one may.
    is_leak = correlation[best] > 1 - 1e-7 and correlation[second] < 1 - 1e-4
    return {"input_field": field.name, "leak_column": int(best) if is_leak else None}
