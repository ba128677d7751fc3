"""Finds the causes of a difference that lie after the model: in the loss, the gradients and the optimizer."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from trainprobe.analysis.compare.compared_run import AFTER, GRADIENT, ROOT, STATE, ComparedRun
from trainprobe.analysis.compare.pairs import Pair
from trainprobe.analysis.compare.result import Cause, Difference
from trainprobe.core import schema

_ALIKE = 0.02
_HYPERPARAMETERS = {
    "group_lrs": ("learning_rate", "learning rate"),
    "group_beta2s": ("beta2", "β₂"),
    "group_weight_decays": ("weight_decay", "weight decay"),
    "group_epsilons": ("epsilon", "optimizer's ε"),
}


def first_losses(pair: Pair, step: int) -> tuple[Any, Any] | None:
    """Return each run's first row of `losses` in a step, with its value and count of labels summed over the step.

    Return None if either run has no loss, or if their numbers of ranks differ.
    """
    tables = [side.of_step("losses", step).dropna(subset=["value"]) for side in (pair.a, pair.b)]
    if not all(map(len, tables)) or pair.a.ranks != pair.b.ranks:
        return None
    # The sum is Python's, since pandas makes a NaN in a nullable column a missing value.
    a, b = (
        {**rows.iloc[0].to_dict(), "value": sum(rows["value"].tolist()), "counted": rows["counted"].sum(min_count=1)}
        for rows in tables
    )
    return a, b


def _has_uncleared_gradients(row: Any) -> bool:
    return row is not None and bool(pd.notna(row["grads_carried"]) and row["grads_carried"])


class StepCauses:
    """Finds causes in the step at which two runs diverge. `rows` are that step's paired rows."""

    def __init__(self, pair: Pair, rows: pd.DataFrame, first: Difference) -> None:
        self._pair, self._first = pair, first
        self._rows = rows[rows["optimizer"] == self._first.optimizer]
        self._step_rows = [
            self._step_row(side, column) for side, column in ((pair.a, "optimizer_a"), (pair.b, "optimizer_b"))
        ]

    def _step_row(self, side: ComparedRun, column: str) -> Any:
        """Return a run's row of `steps` for the diverging step, or None. `column` holds that run's optimizer label."""
        key: Any = next(iter(self._rows[column].dropna()), None), self._first.step
        return side.steps.loc[key] if key in side.steps.index else None

    def _rows_of_scope(self, scope: str) -> pd.DataFrame:
        return self._rows[self._rows["scope"] == scope].drop_duplicates("name").set_index("name")

    def _ratios(self, scope: str, column: str = "norm") -> Any:
        """Return each tensor's value in run B divided by its value in run A."""
        rows = self._rows_of_scope(scope)
        return (rows[f"{column}_b"] / rows[f"{column}_a"]).replace([0, np.inf], np.nan).dropna()

    def of_gradients(self) -> Iterator[Cause]:
        """Yield why the gradients differ: clipping, no `zero_grad`, a missing gradient, a common factor or the loss."""
        first, factor = self._first, _common_value(self._ratios(schema.GRAD))
        if first.statistic == "clip_factor":
            assert first.a is not None
            assert first.b is not None
            yield Cause(
                "clipping", None, f"Clipping scales the gradients by {first.a:.3g} in A and {first.b:.3g} in B."
            )
        elif sum(carried := [_has_uncleared_gradients(row) for row in self._step_rows]) == 1:
            which = "A" if carried[0] else "B"
            yield Cause("grads_not_cleared", None, f"{which} adds its gradients to those of the step before.")
        elif first.statistic == "numel" and first.scope == schema.GRAD:
            yield Cause("no_gradient", first.name, f"{first.name} gets no gradient in {'B' if first.a else 'A'}.")
        else:
            loss_causes, is_factor = list(self._loss_causes()), factor is not None and abs(factor - 1) > _ALIKE
            is_exact = _common_value(self._ratios(schema.GRAD), self._pair.precision**0.5) is not None
            factor_causes = (
                [self._gradient_factor_cause(factor)] if factor and is_factor and (is_exact or not loss_causes) else []
            )
            yield from factor_causes or loss_causes

    def _gradient_factor_cause(self, factor: float) -> Cause:
        """Return the cause for gradients that are all `factor` times as large in run B, such as a sum for a mean."""
        larger, times = ("B", factor) if factor > 1 else ("A", 1 / factor)
        opening, step = f"All gradients are {times:.4g} times as large in {larger}", self._first.step
        for side, row in zip((self._pair.a, self._pair.b), self._step_rows, strict=True):
            counts: dict[str, Any] = {}
            losses, batches = side.of_step("losses", step), side.of_step("batches", step)
            shapes = [shape for shape in batches["shape"][:1] if len(shape)]
            counts |= {"labels": losses["counted"].max()} if losses["counted"].notna().any() else {}
            counts |= {"samples": shapes[0][0]} if shapes else {}
            counts |= {"classes": losses["classes"].max()} if losses["classes"].notna().any() else {}
            counts |= {"ranks": side.ranks} if side.ranks > 1 else {}
            passes = None if row is None else row["backward_passes"]
            counts |= {"backward passes": passes} if pd.notna(passes) and passes > 1 else {}
            for noun, count in counts.items():
                if abs(times / count - 1) < 0.005:
                    message = f"{opening}: it takes a sum for the other's mean over the {count:,} {noun}."
                    return Cause("sum_for_mean", None, message)
        return Cause("gradient_factor", None, f"{opening}: see to the loss's weight, its division and the loss scale.")

    def _loss_causes(self) -> Iterator[Cause]:
        """Yield a cause if the losses differ: in the loss function, the labels or the forward pass."""
        losses, outputs = first_losses(self._pair, self._first.step), self._rows_of_scope(schema.OUTPUT)
        if losses is None or abs(losses[0]["value"] - losses[1]["value"]) <= 1e-5 * self._pair.precision * 2**23 * abs(
            losses[0]["value"]
        ):
            return
        (a, b), values = losses, f"The loss is {losses[0]['value']:.6g} in A and {losses[1]['value']:.6g} in B"
        words = {"kind": "kind", "reduction": "reduction", "counted": "count of labels"}
        known = [key for key in words if pd.notna(a[key]) and pd.notna(b[key]) and a[key] != b[key]]
        if known:
            yield Cause(
                "loss_function", None, f"{values}, and its {words[known[0]]} is {a[known[0]]} and {b[known[0]]}."
            )
        elif ROOT in outputs.index:
            yield Cause(
                "loss_function", None, f"{values}, from the same output: the loss function or the labels differ."
            )
        elif not len(outputs):
            is_cut = self._first.step in self._pair.cut_unlike
            advice = "give both the same micro-batches" if is_cut else "record with --monitors all"
            yield Cause("forward", None, f"{values}, so the forward pass differs: {advice} to see where.")

    def of_optimizer(self) -> Iterator[Cause]:
        """Yield the causes in the optimizer, if the first difference is in its state or in the updated weights."""
        phases = self._rows.loc[self._rows["scope"] == self._first.scope, "phase"]
        if any(row is None for row in self._step_rows) or not phases.isin([STATE, AFTER]).any():
            return
        in_state = self._first.scope != schema.PARAM_POST
        hyperparameter_causes = list(self._hyperparameter_causes())
        causes = [*self._state_causes()] if in_state else [*self._update_causes(bool(hyperparameter_causes))]
        yield from (
            (*causes, *hyperparameter_causes)
            if in_state or (causes and causes[0].kind == "bias_correction")
            else (*hyperparameter_causes, *causes)
        )

    def _hyperparameter(self, key: str, name: str) -> list[float | None]:
        """Return each run's hyperparameter `key`, such as `group_lrs`, for the group of the named parameter."""
        name_b = next((in_b for in_b, in_a in self._pair.names.items() if in_a == name), name)
        values: list[float | None] = []
        for side, row, own_name in zip((self._pair.a, self._pair.b), self._step_rows, (name, name_b), strict=True):
            groups, by_group = (
                side.shard_map.table.loc[lambda t: t["name"] == own_name, "group"].dropna(),  # noqa: B023
                row[key] or (),
            )
            values.append(by_group[int(groups.iloc[0])] if len(groups) and groups.iloc[0] < len(by_group) else None)
        return values

    def _hyperparameter_causes(self) -> Iterator[Cause]:
        """Yield a cause for each of learning rate, β₂, weight decay and ε that differs for the first bad tensor."""
        name = self._first.name
        for key, (kind, words) in _HYPERPARAMETERS.items():
            a, b = self._hyperparameter(key, name)
            if a is not None and b is not None and not math.isclose(a, b, rel_tol=1e-4):
                whose = f" of {name}" * any(len(row[key] or ()) > 1 for row in self._step_rows)
                late = self._schedule_lag_text() if key == "group_lrs" else ""
                yield Cause(
                    kind, name if whose else None, f"The {words}{whose} is {a:.6g} in A and {b:.6g} in B.{late}"
                )

    def _schedule_lag_text(self) -> str:
        """Return a sentence if run B's learning rate schedule is one step behind or ahead of A's, and otherwise ""."""
        a, b = (side.steps["lr"].droplevel("optimizer").astype(float) for side in (self._pair.a, self._pair.b))
        for shift, word in ((1, "behind"), (-1, "ahead")) if a.index.is_unique and b.index.is_unique else ():
            both = pd.concat([a.set_axis(a.index + shift), b], axis=1).dropna().to_numpy()
            if len(both) > 1 and np.allclose(both[:, 0], both[:, 1], rtol=1e-4, atol=0):
                return f" B's schedule is one step {word}."
        return ""

    def _state_to_gradient_ratios(self, scope: str) -> list[float | None]:
        """Return each run's ratio of the state's norm to the gradient's, or None unless nearly all tensors share it.

        They do after a first update, where the ratio shows a constant such as 1 - β₁.
        """
        state, gradients = self._rows_of_scope(scope), self._rows_of_scope(schema.GRAD)
        ratios = (state[f"norm_{side}"] / gradients[f"norm_{side}"] / gradients[f"clip_factor_{side}"] for side in "ab")
        return [_common_value(run_ratios.replace(np.inf, np.nan).dropna(), 1e-4) for run_ratios in ratios]

    def _state_causes(self) -> Iterator[Cause]:
        """Yield why the optimizer's state differs: coupled weight decay, another β₁, or another momentum."""
        scope, factor = self._first.scope, _common_value(self._ratios(self._first.scope))
        (a, b), decays = (
            self._state_to_gradient_ratios(scope),
            self._hyperparameter("group_weight_decays", self._first.name),
        )
        if (a is None) != (b is None) and decays[b is None] and scope != schema.EXP_AVG_SQ:
            coupled, other = ("A", "B") if a is None else ("B", "A")
            message = f"{coupled} adds weight decay to the gradient, as Adam and SGD do, and {other} does not"
            yield Cause(
                "coupled_weight_decay",
                None,
                f"{message}{': it decays apart, as AdamW does' * bool(decays[a is None])}.",
            )
        elif a is not None and b is not None and scope == schema.EXP_AVG:
            yield Cause("beta1", None, f"β₁ is {1 - a:.4g} in A and {1 - b:.4g} in B.")
        elif factor is not None and scope != schema.EXP_AVG_SQ:
            yield Cause(
                "momentum", None, f"B's {scope} is {factor:.4g} times A's: see to the momentum and its dampening."
            )

    def _update_causes(self, is_explained: bool) -> Iterator[Cause]:
        """Yield why the updates differ though the state agrees: no bias correction, the place of ε, or a common factor.

        If a hyperparameter already explains the difference, only bias correction is checked.
        """
        ratios, count = self._ratios(schema.PARAM_POST, "update_norm"), self._step_rows[0]["optimizer_steps"]
        factor, beta2 = _common_value(ratios, 0.05), self._hyperparameter("group_beta2s", self._first.name)[0]
        rates = self._hyperparameter("group_lrs", self._first.name)
        is_adam, share = (
            len(self._rows_of_scope(schema.EXP_AVG_SQ)) > 0,
            self._state_to_gradient_ratios(schema.EXP_AVG)[0],
        )
        if is_adam and beta2 and pd.notna(count) and count and len(ratios) and all(rates):
            beta1 = 1 - share if count == 1 and share else 0.9
            uncorrected = (1 - beta1**count) / math.sqrt(1 - beta2**count)
            observed = float(ratios.median() * rates[0] / rates[1])
            for side, expected in (("B", uncorrected), ("A", 1 / uncorrected)):
                if abs(observed / expected - 1) < min(0.05, abs(uncorrected - 1) / 4):
                    message = f"{side}'s Adam has no bias correction: its updates are {uncorrected:.3g} times as large."
                    yield Cause("bias_correction", None, message)
                    return
        if is_explained or not len(ratios):
            return
        if is_adam and _common_value(ratios, 1e-3) is None and self._small_gradients_differ_most(ratios):
            side = "B" if ratios.median() < 1 else "A"
            message = f"The moments agree, and {side} damps the updates of small gradients more"
            yield Cause("epsilon_place", None, f"{message}: ε is under the root, or added before the bias correction.")
        elif factor is not None and abs(factor - 1) > _ALIKE:
            suspect = "a rate that is scaled inside the optimizer" if is_adam else "Nesterov momentum and dampening"
            yield Cause(
                "update_factor",
                None,
                f"From the same gradients, B's updates are {factor:.4g} times A's: see to {suspect}.",
            )

    def _small_gradients_differ_most(self, ratios: Any) -> bool:
        """Return whether the update `ratios` nearly all lean one way, and are furthest from 1 where gradients are
        small.
        """
        gradients = self._rows[self._rows["phase"] == GRADIENT].drop_duplicates("name").set_index("name")
        sizes = (gradients["norm_a"] / np.sqrt(gradients["numel_a"])).reindex(ratios.index)
        is_one_way = max((ratios < 1 + 1e-4).mean(), (ratios > 1 - 1e-4).mean()) > 0.9
        return bool(len(ratios) > 2 and is_one_way and np.log(ratios).abs().rank().corr(sizes.rank()) < -0.3)


def _common_value(ratios: Any, within: float = _ALIKE) -> float | None:
    """Return the median of the ratios if nearly all are close to it, and otherwise None."""
    middle = float(ratios.median()) if len(ratios) else 0.0
    return middle if middle and ((ratios / middle - 1).abs() < within).mean() > 0.85 else None
