"""The data that rules need a run to record, so that rules which could not have fired can be listed with a reason."""

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import methodcaller

import numpy as np

from trainprobe.core import schema
from trainprobe.core.architecture import EXPERT, HEAD
from trainprobe.core.monitors.registry import DEFAULT_MONITORS, MONITORS
from trainprobe.core.schema.data import COMPILED, GENERATION
from trainprobe.core.schema.language import TokenRow
from trainprobe.rules.logged import known_metrics
from trainprobe.rules.view import StepView

_WEIGHT_AND_GRAD_SCOPES = {schema.PARAM_PRE, schema.GRAD, schema.PARAM_POST}


def _has_slices(step: StepView, unit: str) -> bool:
    """Return whether the step has rows of `slices` for this kind of unit: experts or attention heads."""
    return any(row.unit == unit for row in step.batch.details.get("slices", ()))


def _token_rows(step: StepView) -> Sequence[TokenRow]:
    rows: Sequence[TokenRow] = step.batch.details.get("tokens", ())
    return rows


# For each need: a test of whether a step meets it, and the reason to show if no step does.
EVIDENCE: dict[str, tuple[Callable[[StepView], object], str]] = {
    "param": (lambda step: step.pre.present.any(), "no parameters were recorded: the param monitor is off"),
    "grad": (lambda step: step.grad.present.any(), "no gradients were recorded"),
    "state": (lambda step: set(step.scope_names) - _WEIGHT_AND_GRAD_SCOPES, "no optimizer state was recorded"),
    "adam": (
        lambda step: not np.isnan(step.signal_values[schema.ADAM_GRAD_RMS]).all(),
        "the optimizer is not Adam, or the grad or optimizer monitor is off",
    ),
    "loss": (lambda step: step.row.loss is not None, "no loss was seen or logged: call probe.log(loss=loss)"),
    "lr": (lambda step: step.row.lr is not None, "no learning rate is known"),
    "scaler": (lambda step: step.row.loss_scale is not None, "no loss scaler was seen"),
    "passes": (
        lambda step: step.row.passes_kept is not None,
        "backward passes could not be followed, as in a MindSpore graph or with gradients set by hand",
    ),
    "consecutive": (lambda step: step.follows_previous, "no two steps in a row were recorded"),
    "between": (
        lambda step: step.follows_previous or step.pre.present.any(),
        "steps were left out, and only the param monitor shows what they did",
    ),
    "model": (lambda step: not step.tensors.unnamed.all(), "no model was given"),
    "activation": (
        lambda step: len(step.batch.pass_stats) and step.is_on("activation"),
        "the activation monitor is off",
    ),
    "units": (lambda step: "units" in step.batch.details, "the activation monitor is off, or saw no rectifier"),
    "attention": (lambda step: "attention" in step.batch.details, "the attention monitor is off, or saw no attention"),
    "routers": (lambda step: "routers" in step.batch.details, "the router monitor is off, or found no router"),
    "experts": (
        lambda step: "routers" in step.batch.details or _has_slices(step, EXPERT),
        "the router and slices monitors are off, or found no expert",
    ),
    "heads": (lambda step: _has_slices(step, HEAD), "the slices monitor is off, or found no attention head"),
    "batches": (
        lambda step: step.batches,
        "no batch was seen: the data monitor is off, or the model is called only from compiled code or a graph",
    ),
    "layers": (
        lambda step: any(row.layer for row in step.batches),
        "no layer was seen to take an input as it is: the model changes it first, or is compiled",
    ),
    "loader": (
        lambda step: any(row.loader is not None for row in step.batches),
        "no batch could be traced to a loader",
    ),
    "losses": (
        lambda step: any(row.value is not None for row in step.losses),
        "no loss was seen to be sent backward: the loss monitor is off, or that happens in a graph or an engine",
    ),
    "kind": (
        lambda step: any(row.kind not in (None, COMPILED) for row in step.losses),
        "the loss is compiled, or of no known kind",
    ),
    "labels": (
        lambda step: (
            any(row.counted is not None for row in step.losses) or any(row.source for row in _token_rows(step))
        ),
        "the loss does not show its labels: it is written by hand, compiled, or inside a checkpoint",
    ),
    "compared": (
        lambda step: any(row.input_field for row in step.losses) or any(row.source for row in _token_rows(step)),
        "no input has the shape to be compared with the labels",
    ),
    "tokens": (_token_rows, "the model was not seen to take tokens"),
    "targets": (
        lambda step: any(row.padding_counted is not None for row in _token_rows(step)),
        "neither the model's arguments, the loss nor the logits show that it is taught the next token",
    ),
    "rl": (
        lambda step: known_metrics(step.row.logged),
        "no reward, KL or other value of RL is logged under a known name",
    ),
    "sampling": (
        lambda step: not known_metrics(step.row.logged).keys().isdisjoint({"ratio", "drift", "clipped", "sampler_gap"}),
        "no probability ratio or gap between policy and sampler is logged under a known name",
    ),
    "generation": (lambda step: any(row.phase == GENERATION for row in step.batches), "the model generates nothing"),
    "resume": (lambda step: step.run.earlier is not None, "the folder has no earlier attempt"),
    "accumulation": (lambda step: False, "accumulation_steps was not given"),
}
# A monitor's own name is a need too, which any step that it has recorded meets.
EVIDENCE |= {kind: (methodcaller("is_on", kind), f"the {kind} monitor is off") for kind in MONITORS.keys() - EVIDENCE}
# The needs that only monitors can meet. A rule is not run on a step that one of its monitors has not recorded.
_MONITORS_BY_NEED = {
    **{kind: {kind} for kind in MONITORS.keys() - {"loss"}},  # a loss may also be logged
    "state": {"optimizer"},
    "adam": {"grad", "optimizer"},
    "units": {"activation"},
    "routers": {"router"},
    "heads": {"slices"},
    **{need: {"data"} for need in ("batches", "layers", "loader", "tokens", "targets", "generation")},
    **{need: {"loss"} for need in ("losses", "kind", "labels", "compared")},
}
# The needs that forward and backward passes can meet without an optimizer step.
NEEDS_MET_BY_PASSES = {need for need, monitors in _MONITORS_BY_NEED.items() if monitors <= {"data", "loss"}}


def monitors_needed(needs: Iterable[str]) -> frozenset[str]:
    """Return the monitors that must have recorded a step for a rule with these `needs` to check it."""
    needs = [needs] if isinstance(needs, str) else needs
    return frozenset(
        monitor for need in needs for monitor in _MONITORS_BY_NEED.get(need, () if need in EVIDENCE else [need])
    )


# A run that lacks one of these does not use the feature, or has not asked for it, so no fault can hide there.
_OPTIONAL_NEEDS = {
    "adam",
    "state",
    "scaler",
    "resume",
    "accumulation",
    "layers",
    "loader",
    "compared",
    "tokens",
    "units",
    "heads",
}


def could_matter(need: str, unmet: Collection[str], last: StepView | None) -> bool:
    """Return whether a fault could hide behind a need that is not met, in a run whose last step is given."""
    if need in ("routers", "experts"):
        return last is not None and bool(last.tensors.experts.any())
    if need in ("rl", "sampling"):
        return "generation" not in unmet and "labels" in unmet
    if need in ("kind", "labels"):  # the rules on tokens stand in
        return "targets" in unmet and "kind" in unmet
    if need in ("adam", "state") and last is not None and not last.is_on("optimizer"):
        return True
    return need not in _OPTIONAL_NEEDS and (need in DEFAULT_MONITORS or need not in MONITORS)
