"""Finds the causes of the first difference between two runs, and the differences that no row of `stats` shows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from trainprobe.analysis.compare import distance, model_causes
from trainprobe.analysis.compare.batches import first_other_batch
from trainprobe.analysis.compare.compared_run import BUFFER, PRECISIONS, ROOT
from trainprobe.analysis.compare.model_causes import Setting
from trainprobe.analysis.compare.operations import Limits, first_operation
from trainprobe.analysis.compare.pairs import Pair
from trainprobe.analysis.compare.result import LOSS, OPERATION, SETTING, Cause, Comparison, Difference
from trainprobe.analysis.compare.step_causes import StepCauses, first_losses
from trainprobe.core import schema
from trainprobe.core.schema.details import FORWARD

_FORWARD_SCOPES = (schema.INPUT, schema.OUTPUT)
_PASS_SCOPES = (*_FORWARD_SCOPES, BUFFER, schema.GRAD_INPUT, schema.GRAD_OUTPUT, schema.LOCAL_GRAD, schema.GRAD)
_FEWEST_UNMOVED_STEPS = 5
_ROUNDING_OF_SUMS = 2e-5  # in fp32


def explain(result: Comparison, pair: Pair, steps: Sequence[int], is_default: bool) -> None:
    """Add the likely causes of the first difference to `result`.

    Also look for differences that `stats` does not show: in the first loss, in operations, in module settings, and in
    weights that never move.
    """
    settings = model_causes.settings_that_differ(pair)
    result.settings |= {
        f"{setting.key} of {setting.module}": (setting.a, setting.b) for setting in settings if setting.is_decisive
    }
    if (
        is_default
        and (result.first is None or result.first.step > steps[0])
        and (loss := _small_loss_difference(result, pair, steps[0]))
    ):
        _set_first_difference(result, loss)
    _find_operation(result, pair, steps, is_default)
    decisive = [setting for setting in settings if setting.is_decisive]
    if result.first is None and is_default and decisive:
        _set_first_difference(result, _difference_at(pair, steps[0], decisive[0].module, SETTING, decisive[0].key))
    if result.first is None and is_default and (stuck := _stuck_weights(pair)):
        name, side = stuck[0]
        _set_first_difference(result, _difference_at(pair, steps[0], name, schema.PARAM_POST, "update_norm"))
        more = f", as do {len(stuck) - 1:,} more weights" * bool(stuck[1:])
        message = f"{name} stays as it is in the {side} run{more}, while it trains in the other."
        advice = " Its updates are too small for its type: keep it in fp32." * (pair.weight_precision > 2.0**-23)
        result.causes = [Cause("never_moves", name, message + advice)]
    elif (first := result.first) is not None:
        steps_so_far = [step for step in steps if step <= first.step]
        result.other_batch = first_other_batch(pair.a.run, pair.b.run, steps_so_far, first.optimizer)
        with np.errstate(all="ignore"):
            has_rows = pair.a.has_stats and pair.b.has_stats
            result.causes = list(dict.fromkeys(_causes(result, pair, first, settings) if has_rows else ()))


def _stuck_weights(pair: Pair) -> list[tuple[str, str]]:
    """Return the weights that move in only one run, each with the run in which it does not.

    Each step alone is within rounding, so no row shows this.
    """
    return [
        (name, "second" if moves_a else "first")
        for name, (steps, moves_a, moves_b) in pair.moves.items()
        if steps >= _FEWEST_UNMOVED_STEPS and not min(moves_a, moves_b) and 2 * max(moves_a, moves_b) > steps
    ]


def _difference_at(pair: Pair, step: int, name: str, scope: str, statistic: str, *values: float) -> Difference:
    """Return a `Difference` under the step's first optimizer. `values` are its `a`, `b`, `distance` and `allowed`."""
    optimizer = str(pair.a.steps.xs(step, level="step").index[0])
    return Difference(step, name, scope, optimizer, None, statistic, *(values or (None,) * 4))


def _set_first_difference(result: Comparison, first: Difference) -> None:
    result.first, result.first_step = first, [first]
    if result.last_identical_step is not None and result.last_identical_step >= first.step:
        result.last_identical_step = None


def _small_loss_difference(result: Comparison, pair: Pair, step: int) -> Difference | None:
    """Return the difference of the first losses if it is beyond rounding but within the tolerance, in fp32 on CPUs.

    A loss that is far off while the gradients agree only has an added constant or a scale.
    """
    if not pair.starts_alike or not pair.a.on_cpu or not pair.b.on_cpu or (losses := first_losses(pair, step)) is None:
        return None
    a, b = (row["value"] for row in losses)
    apart = abs(a - b) / max(abs(a), abs(b), 1.0)
    if pair.precision > 2.0**-23 or not _ROUNDING_OF_SUMS < apart < (result.tolerance or 0):
        return None
    return _difference_at(pair, step, ROOT, LOSS, "value", a, b, apart, _ROUNDING_OF_SUMS)


def _find_operation(result: Comparison, pair: Pair, steps: Sequence[int], is_default: bool) -> None:
    """Store in `result` the first operation that differs, if both runs have recorded `ops`.

    Runs of different frameworks are skipped, since those split their work into operations too differently.
    """
    if pair.a.is_of_mindspore != pair.b.is_of_mindspore:
        return
    steps_with_ops = (
        {step for rows in side.run._scan_encoded("ops", ()) for step in rows["step"].unique().to_pylist()}
        for side in (pair.a, pair.b)
    )
    has_only_ops, last = not result.rows, steps[-1] if result.first is None else result.first.step
    for step in sorted(
        step for step in next(steps_with_ops) & next(steps_with_ops) & set(steps) - pair.cut_unlike if step <= last
    ):
        is_diverging_step = result.first is not None and step == last
        if not (has_only_ops or is_diverging_step or (is_default and step == steps[0])):
            continue
        tables = [side.run.ops(steps=step) for side in (pair.a, pair.b)]
        ranks = sorted(set(tables[0]["rank"]) & set(tables[1]["rank"])) if pair.a.ranks == pair.b.ranks else []
        result.rows, result.steps = result.rows + has_only_ops * len(tables[0]), result.steps + has_only_ops
        for rank in ranks:
            a, b = (rows[rows["rank"] == rank] for rows in tables)
            limits = _operation_limits(result, pair, [a, b], step - steps[0], is_default)
            difference = first_operation(
                step, a, b, limits._replace(gradients_agree=not (has_only_ops or is_diverging_step))
            )
            may_be_backward = has_only_ops or (
                is_diverging_step and result.first and result.first.scope not in _FORWARD_SCOPES
            )
            if difference is not None and (may_be_backward or difference.phase == FORWARD):
                result.operation = difference
                if not is_diverging_step:
                    module = next(operation.module for operation in (difference.a, difference.b) if operation)
                    _set_first_difference(
                        result, _difference_at(pair, step, module or ROOT, OPERATION, difference.phase)
                    )
                return


def _operation_limits(
    result: Comparison, pair: Pair, tables: list[pd.DataFrame], steps_made: int, is_default: bool
) -> Limits:
    """Return the limits for comparing one step's operations, and set the result's tolerance if it has none."""
    precision = max(PRECISIONS.get(dtype, 0.0) for rows in tables for dtype in rows["dtype"].unique())
    if result.mode == "exact":
        return Limits(0.0, 0.0, precision, True)
    tolerance = distance.tolerance_for(precision) if is_default or result.tolerance is None else result.tolerance
    result.tolerance = result.tolerance or (tolerance if result.mode == "tolerance" else None)
    ordinary = float(distance.drifted(tolerance, steps_made))
    may_be_tight = pair.a.on_cpu and pair.b.on_cpu and precision <= 2.0**-23
    return Limits(ordinary, min(ordinary, _ROUNDING_OF_SUMS) if may_be_tight else ordinary, precision, False)


def _causes(result: Comparison, pair: Pair, first: Difference, settings: list[Setting]) -> Iterator[Cause]:
    """Yield the possible causes of the first difference, the likeliest first."""
    rows, is_start = pair.rows_again(first.step), first.step == pair.steps[0]
    in_passes = first.scope in (*_PASS_SCOPES, LOSS, OPERATION, SETTING)
    is_localised = first.scope in (*_FORWARD_SCOPES, BUFFER, SETTING)
    # If activations are recorded, a forward pass that agrees rules out the model's settings.
    settings_are_cleared = not is_localised and first.scope != OPERATION and rows["scope"].eq(schema.OUTPUT).any()
    if is_start and (first.scope == schema.PARAM_PRE or (in_passes and not settings_are_cleared)):
        yield from model_causes.of_weights(pair, rows, first, result.first_step)
    if (other_batch := result.other_batch) is not None:
        yield Cause(
            "other_batch",
            None,
            f"They were fed different batches: {other_batch.field!r} differs first at step {other_batch.step:,}.",
        )
    if in_passes and not settings_are_cleared:
        module = first.name.rpartition(".")[0] if first.scope == BUFFER and _forward_agrees(result) else first.name
        suspects = [setting for setting in settings if setting.is_decisive or setting.key == model_causes.KIND]
        if first.scope in (schema.OUTPUT, SETTING) or module != first.name:
            suspects = [
                setting
                for setting in settings
                if setting.module == module
                and (setting.key == "momentum") == (module != first.name or first.statistic == "momentum")
            ]
        elif first.scope == schema.INPUT:
            suspects = []
        keys = {setting[1:4] for setting in suspects}
        ordered = [*suspects, *(setting for setting in settings if setting[1:4] in keys and setting not in suspects)]
        yield from model_causes.of_settings(
            pair, sorted(ordered, key=lambda setting: (not setting.is_decisive, setting.key == "momentum"))
        )
        yield from model_causes.of_lone_parameters(pair, first)
    yield from model_causes.of_tying(pair)
    causes = StepCauses(pair, rows, first)
    if in_passes and not is_localised:
        yield from causes.of_gradients()
    yield from causes.of_optimizer()
    yield from model_causes.of_place(pair, rows, first)


def _forward_agrees(result: Comparison) -> bool:
    """Return whether no gradient differs in the first step that differs, which shows that the forward pass agrees."""
    return not any(difference.scope == schema.GRAD for difference in result.first_step)
