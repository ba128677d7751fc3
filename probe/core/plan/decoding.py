"""Decodes raw step records into the rows that rules and exporters take. Similar steps are decoded as one array."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.interrupts import own_faults
from trainprobe.core.lazy import now
from trainprobe.core.plan.names import RowKeys
from trainprobe.core.plan.reading import Recipe
from trainprobe.core.plan.record import UNSTORED_GRAD, StepRecord, unreplaced_reads
from trainprobe.core.scalars import shorten
from trainprobe.core.schema.batch import NO_CALL_STATS, StepBatch
from trainprobe.core.schema.steps import StepRow
from trainprobe.core.source import Comparison, Signal

Failed = Callable[[StepRecord, str | None, Exception], None]  # is given the monitor, or None if the whole step is lost

_MOST_LAYOUTS = 128
_SIGNAL_ROWS = {
    Signal.UPDATE: slice(schema.UPDATE_NORM, schema.UNMOVED + 1, 2),
    Signal.AGREEMENT: slice(schema.SIGN_AGREEMENT, schema.SIGN_AGREEMENT + 1),
    Signal.ADAM: slice(schema.ADAM_UPDATE_RMS, None),
}


class _Layout:
    """The index arrays that map raw results to rows, shared by all records that read the same tensor lists."""

    def __init__(
        self, keys: RowKeys, blocks: list[tuple[str, Recipe]], comparisons: list[Comparison], rows: list[Recipe]
    ) -> None:
        empty, count = [np.empty(0, np.int64)], len(keys.params.fqns)
        places = np.concatenate(empty + [recipe.places for _, recipe in blocks])
        numel = np.concatenate(empty + [recipe.list.numel for _, recipe in blocks])
        scopes = np.array([scope for scope, _ in blocks], object).repeat([len(recipe.places) for _, recipe in blocks])
        self.width = len(places)
        self.before, self.after = (
            np.flatnonzero(scopes == scope) if scope in dict(blocks) else None
            for scope in (schema.PARAM_PRE, schema.PARAM_POST)
        )
        held = np.append(keys.held, np.zeros(count - len(keys.held), bool))
        gradients = [recipe for scope, recipe in blocks if scope in (schema.GRAD, UNSTORED_GRAD)]
        counted = ((scopes == schema.GRAD) | (scopes == UNSTORED_GRAD)) & held[places]
        is_complete = not any(held[place] for recipe in gradients for place in recipe.unreadable)
        self.gradients = np.flatnonzero(counted & (numel > 0)) if is_complete and counted.any() else None

        last_row_by_key = {
            key: row for row, key in enumerate(zip(scopes, places.tolist(), strict=True)) if key[0] != UNSTORED_GRAD
        }
        # of two rows with the same key, the later is stored
        stored = np.array(sorted(last_row_by_key.values()), np.int64)
        self.stored = None if len(stored) == self.width else stored
        self.stat_keys = np.vstack([keys.codes(places[stored]), keys.vocabulary.scopes.codes(scopes[stored])])

        sizes = np.full(count, -1)
        for recipe in rows:
            sizes[recipe.places] = recipe.list.numel
        signal_places = np.flatnonzero(sizes >= 0)
        self.signal_keys, sizes = keys.codes(signal_places), sizes[signal_places]
        self.sampled = sizes if keys.exact else np.minimum(sizes, schema.SAMPLE)
        self.upscale = np.sqrt(sizes / np.maximum(self.sampled, 1))  # from a sample's norm to the whole tensor's
        # Each comparison's rows and columns. A last column takes the results of tensors that have no row.
        columns = np.full(count, len(signal_places))
        columns[signal_places] = np.arange(len(signal_places))
        self.targets = [(_SIGNAL_ROWS[comparison.signal], columns[comparison.places]) for comparison in comparisons]
        weights = np.zeros(count, np.int64)  # any index will do for a tensor with no update
        weights[places[scopes == schema.PARAM_PRE]] = np.flatnonzero(scopes == schema.PARAM_PRE)
        self.weights = weights[signal_places]


def decode(records: Sequence[StepRecord], failed: Failed) -> list[StepBatch]:
    """Decode step records into batches of rows, in order. Report each error to `failed`.

    The records' results must already be on the host.
    """
    by_layout: dict[_Layout, list[tuple[int, StepRecord, Any]]] = {}
    batches: list[Any] = [None] * len(records)
    for index, record in enumerate(records):
        try:
            details = _decode_details(record, failed)
            if record.keys is None:
                record.row.open(StepRow(record.optimizer, record.step))
                batches[index] = StepBatch.of_passes(record.row, *details, record.is_last)
            else:
                by_layout.setdefault(_cached_layout(record, record.keys), []).append((index, record, details))
        except own_faults() as error:  # the step becomes a gap
            failed(record, None, error)
    for layout, members in by_layout.items():
        try:
            stats, signals = _decode_arrays(layout, [record for _, record, _ in members])
            for (index, record, details), step_stats, step_signals in zip(members, stats, signals, strict=True):
                record.row.open(StepRow(**record.columns))
                arrays = layout.stat_keys, step_stats, layout.signal_keys, step_signals, layout.sampled
                batches[index] = StepBatch(
                    record.row, record.tensors or (), *arrays, details[0], details[1], now(record.collective_stats)
                )
        except own_faults() as error:  # these steps become gaps
            for index, record, _ in members:
                batches[index] = None
                failed(record, None, error)
    return [batch for batch in batches if batch is not None]


def _decode_details(record: StepRecord, failed: Failed) -> tuple[Any, dict[str, Any]]:
    """Return a record's statistics of forward and backward passes, and its rows of the smaller tables by table.

    First fill in the record's deferred columns, and drop the results of gradient reads that a later read replaced.
    """
    record.settle()
    if len(record.gradient_reads) != 1 or record.gradient_reads[0].stats is not None or record.has_replaced_reads:
        valid_reads = {None, *unreplaced_reads(record.gradient_reads)}
        for results in record.results():
            results[:] = [result for result in results if result[0] in valid_reads]
    pass_stats, pass_tables = (NO_CALL_STATS, None) if record.passes is None else now(record.passes)
    tables = {table: list(rows) for table, rows in pass_tables.items()} if pass_tables else {}
    for _, table, rows, monitor in record.rows:
        try:
            for name, table_rows in now(rows).items() if table is None else [(table, now(rows))]:
                if table_rows:
                    tables[name] = [*tables.get(name, ()), *table_rows]
        except own_faults() as error:  # only this monitor's rows are lost
            failed(record, monitor, error)
    return pass_stats, tables


def _cached_layout(record: StepRecord, keys: RowKeys) -> _Layout:
    """Return the layout for the tensor lists that a record has read, building it on first use."""
    cache_key = (
        *[(scope, recipe.key) for _, scope, recipe, _ in record.stats],
        *[comparison.key for _, comparison, _ in record.signals],
        *[recipe.key for _, recipe in record.signal_rows],
    )
    if (layout := keys.layouts.get(cache_key)) is None:
        if len(keys.layouts) >= _MOST_LAYOUTS:
            keys.layouts.clear()
        blocks, rows = [block[1:3] for block in record.stats], [recipe for _, recipe in record.signal_rows]
        layout = keys.layouts[cache_key] = _Layout(
            keys, blocks, [comparison for _, comparison, _ in record.signals], rows
        )
    return layout


def _decode_arrays(layout: _Layout, records: list[StepRecord]) -> tuple[Int64s, Floats]:
    """Return the statistics and signals of records that share a layout, with a first axis for the steps.

    Also fill in each record's weight checksums and global gradient norm.
    """
    stats = np.empty((len(records), len(schema.STAT_VALUES), layout.width), np.int64)
    for record, step_stats in zip(records, stats, strict=True) if layout.width else ():
        np.concatenate([values() if callable(values) else values for _, _, _, values in record.stats], 1, step_stats)
    norms = stats[:, schema.NORM].view(np.float64)
    for side, (column, rows) in enumerate((("checksum_pre", layout.before), ("checksum_post", layout.after))):
        if rows is not None:
            sums = stats[:, schema.CHECKSUM, rows].sum(axis=1) + [record.resting_checksums[side] for record in records]
            for record, checksum in zip(records, sums.tolist(), strict=True):
                record.columns[column] = checksum
    if layout.gradients is not None:
        nans, infs = stats[:, schema.NANS : schema.ZEROS, layout.gradients].any(axis=2).T.tolist()
        for record, step_norms, has_nan, has_inf in zip(
            records, norms[:, layout.gradients].tolist(), nans, infs, strict=True
        ):
            record.columns["grad_norm"] = math.nan if has_nan else math.inf if has_inf else math.hypot(*step_norms)
    signals = np.full((len(records), len(schema.SIGNAL_VALUES), len(layout.sampled) + 1), np.nan)
    for results, (rows_of_signal, columns) in zip(
        zip(*[record.signals for record in records], strict=True), layout.targets, strict=True
    ):
        signals[:, rows_of_signal, columns] = [values() if callable(values) else values for _, _, values in results]
    signals = signals[..., :-1]
    # A fused optimizer skips a step on its device, which is known only now.
    signals[[bool(record.columns.get("skipped")) for record in records], schema.ADAM_UPDATE_RMS :] = np.nan
    if layout.before is not None and len(layout.before):
        with np.errstate(all="ignore"):
            signals[:, schema.UPDATE_NORM] *= layout.upscale
            weight_norms = norms[:, layout.weights]
            signals[:, schema.UPDATE_RATIO] = signals[:, schema.UPDATE_NORM] / np.where(
                weight_norms, weight_norms, np.nan
            )
    return stats if layout.stored is None else stats[..., layout.stored], shorten(signals)
