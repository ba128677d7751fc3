"""The experiment `update`: the step follows the optimizer's formula in float64, on a sample of each tensor."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainprobe.core.parameters import QualifiedName
from trainprobe.replay.audit.tensors import ROUNDOFF, Array, TensorOps
from trainprobe.replay.audit.verdicts import Failed, NotChecked

ADAM, SGD, RMSPROP, ADAGRAD = "Adam", "SGD", "RMSprop", "Adagrad"
_SAMPLE, _TAIL = 512, 16  # elements. The tail is sampled too, since blocked kernels go wrong at the end


@dataclass
class Update:
    """The inputs of one weight's optimizer update. Settings and state have the names that PyTorch gives them."""

    name: QualifiedName
    weight: Any
    gradient: Any
    optimizer: str  # its class
    formula: str
    settings: Mapping[str, Any]  # with `step`, the updates so far. `decoupled` is None where either way is right
    state: Mapping[str, Any]
    divisor: float = 1.0  # of the gradient
    is_wrapped: bool = False  # whether a hook or a wrapper may change the weights too


_Values = Mapping[str, Array]


def _adam(weight: Array, gradient: Array, state: _Values, settings: Mapping[str, Any]) -> Iterator[Array]:
    """Yield the new weights under each accepted variant of Adam.

    Libraries differ in where epsilon stands, and in whether the weight decay comes before the update.
    """
    (beta1, beta2), step, rate, decay = (
        settings["betas"],
        settings["step"] + 1,
        settings["lr"],
        settings["weight_decay"],
    )
    for decoupled in (True, False) if settings["decoupled"] is None else [settings["decoupled"]]:
        effective_gradient = gradient if decoupled else gradient + decay * weight
        first_moment = beta1 * state.get("exp_avg", 0) + (1 - beta1) * effective_gradient
        second_moment = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * effective_gradient**2
        second_moment = (
            np.maximum(second_moment, state.get("max_exp_avg_sq", 0)) if settings.get("amsgrad") else second_moment
        )
        first_moment = (
            beta1 * first_moment + (1 - beta1) * effective_gradient if settings.get("nesterov") else first_moment
        )
        debias1, debias2 = (1 - beta1**step, 1 - beta2**step) if settings.get("bias_correction", True) else (1, 1)
        root, epsilon, shrink = np.sqrt(second_moment / debias2), settings["eps"], rate * decay * decoupled
        for denominator in (root + epsilon, root + epsilon / np.sqrt(debias2), np.sqrt(root**2 + epsilon)):
            change = rate * first_moment / debias1 / denominator
            yield from (weight * (1 - shrink) - change, (weight - change) * (1 - shrink))


def _sgd(weight: Array, gradient: Array, state: _Values, settings: Mapping[str, Any]) -> Iterator[Array]:
    """Yield the new weights after one step of SGD."""
    effective_gradient, momentum = gradient + settings["weight_decay"] * weight, settings.get("momentum", 0)
    velocity = effective_gradient
    if momentum and "momentum_buffer" in state:
        velocity = momentum * state["momentum_buffer"] + (1 - settings.get("dampening", 0)) * effective_gradient
    yield weight - settings["lr"] * (effective_gradient + momentum * velocity if settings.get("nesterov") else velocity)


def _rmsprop(weight: Array, gradient: Array, state: _Values, settings: Mapping[str, Any]) -> Iterator[Array]:
    """Yield the new weights after one step of RMSprop."""
    effective_gradient, alpha = gradient + settings["weight_decay"] * weight, settings["alpha"]
    squares = alpha * state.get("square_avg", 0) + (1 - alpha) * effective_gradient**2
    mean = alpha * state.get("grad_avg", 0) + (1 - alpha) * effective_gradient if settings.get("centered") else 0
    change = effective_gradient / (np.sqrt(squares - mean**2) + settings["eps"])
    yield weight - settings["lr"] * (settings.get("momentum", 0) * state.get("momentum_buffer", 0) + change)


def _adagrad(weight: Array, gradient: Array, state: _Values, settings: Mapping[str, Any]) -> Iterator[Array]:
    """Yield the new weights after one step of Adagrad."""
    effective_gradient, rate = gradient + settings["weight_decay"] * weight, settings["lr"]
    squares = state.get("sum", settings["initial_accumulator_value"]) + effective_gradient**2
    yield weight - rate / (1 + settings["step"] * settings["lr_decay"]) * effective_gradient / (
        np.sqrt(squares) + settings["eps"]
    )


_FORMULAS: dict[str, Callable[..., Iterator[Array]]] = {ADAM: _adam, SGD: _sgd, RMSPROP: _rmsprop, ADAGRAD: _adagrad}
_MISTAKES: dict[str, dict[str, Any]] = {
    "leaves out the bias correction": {"bias_correction": False},
    "leaves out the weight decay": {"weight_decay": 0.0},
    "adds the weight decay to the gradient": {"decoupled": False},
    "leaves out Nesterov's momentum": {"nesterov": False},
    "leaves the weights as they were": {"lr": 0.0},
}


class UpdateCheck:
    """Checks an optimizer's update against its formula. It is created just before the update, and called after it."""

    def __init__(self, ops: TensorOps, updates: list[Update]) -> None:
        self._ops = ops
        checkable = [update for update in updates if update.formula == SGD or ops.type_name(update.weight) != "float16"]
        if not checkable:
            raise NotChecked("in float16 the squares of the gradient underflow, and no formula holds")
        self._before = [(update, self._sample_inputs(update)) for update in checkable]

    def _sample(self, tensor: Any) -> Array:
        """Return evenly spaced elements of the tensor and its last few, in float64."""
        flat = self._ops.local(tensor).reshape(-1)
        parts = flat[:: len(flat) // _SAMPLE | 1], flat[-min(_TAIL, len(flat)) :]
        return np.concatenate([self._ops.array(part) for part in parts]).astype(np.float64)

    def _sample_inputs(self, update: Update) -> tuple[Array, Array, _Values]:
        """Return samples of the weight, of the gradient as the formula takes it, and of the optimizer state."""
        sign = -1 if update.settings.get("maximize") else 1
        state = {key: self._sample(tensor) for key, tensor in update.state.items()}
        return self._sample(update.weight), sign * self._sample(update.gradient) / update.divisor, state

    def __call__(self) -> str:
        """Compare the updated weights with the formula's. Return words if they agree, and raise Failed if not."""
        worst, checked = 0.0, 0
        for update, (weight, gradient, state) in self._before:
            after = self._sample(update.weight)
            expected, wrong = self._nearest_variant(update, after, weight, gradient, state, update.settings)
            if not np.isfinite(expected).all() or not (size := float(np.abs(expected - weight).max())):
                continue
            error, checked = float(np.abs(after - expected).max()) / size, checked + 1
            if wrong.any() and update.is_wrapped:
                raise NotChecked(
                    f"the update of {update.name.name} is not the formula's, but a hook or a wrapper may change it"
                )
            if wrong.any():
                raise self._failure(update, after, wrong, error, (weight, gradient, state))
            worst = max(worst, error)
        if not checked:
            raise NotChecked("no weight was to move in this step")
        formulas = " and ".join(dict.fromkeys(update.formula for update, _ in self._before))
        return f"{checked} tensors moved as the formula of {formulas} says, within {worst:.2g} of their largest move"

    def _nearest_variant(
        self, update: Update, after: Array, weight: Array, gradient: Array, state: _Values, settings: Mapping[str, Any]
    ) -> tuple[Array, Array]:
        """Return the weights from the formula's best-fitting variant, and flags for those off by more than rounding."""
        types = [self._ops.type_name(tensor) for tensor in (update.weight, *update.state.values())]
        roundoff, candidates = max(ROUNDOFF[name] for name in types), []
        formula = _FORMULAS[update.formula]
        # Where the gradient cancels the decay or the momentum, its rounding decides the result.
        slack = 8 * roundoff * (np.abs(gradient) + settings["weight_decay"] * np.abs(weight)) + 1e-18
        variants = (formula(weight, gradient + side * slack, state, settings) for side in (0, 1, -1))
        for expected, above, below in zip(*variants, strict=True):
            move = np.abs(expected - weight)
            allowed = 4 * ROUNDOFF[types[0]] * np.maximum(np.abs(weight), np.abs(expected)) + np.abs(above - below)
            allowed += max(2e-3, 16 * roundoff) * (move + move.mean())
            candidates.append((expected, ~(np.abs(after - expected) <= np.nan_to_num(allowed, nan=np.inf))))
        return min(candidates, key=lambda pair: (pair[1].sum(), np.abs(after - pair[0]).sum()))

    def _failure(
        self, update: Update, after: Array, wrong: Array, error: float, before: tuple[Array, Array, _Values]
    ) -> Failed:
        """Return the failure for a wrong update, naming a common mistake if one reproduces the weights."""
        steps = {"counts one step too many": {"step": update.settings["step"] + 1}}
        fitting = (
            f". It {words}"
            for words, changed in itertools.chain(_MISTAKES.items(), steps.items())
            if not self._nearest_variant(update, after, *before, {**update.settings, **changed})[1].any()
        )
        return Failed(
            f"{update.optimizer} does not move {update.name.name} as the formula of {update.formula} says: "
            f"{wrong.sum()} of {len(wrong)} sampled elements are off, by up to {error:.2g} of the largest move"
            f"{next(fitting, '')}",
            "Unless it is meant as a variant, use the framework's own optimizer or turn its fused kernel off.",
            update.name,
            error=error,
        )
