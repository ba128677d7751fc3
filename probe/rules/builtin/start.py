"""Rules on a run's starting point: weights and buffers that were never initialised, or that their dtype cannot hold."""

import re
from dataclasses import dataclass, replace

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.model import FirstBufferRow
from trainprobe.rules.rule import SYMPTOMS, Rule, and_others, first
from trainprobe.rules.view import StepView

_HUGE, _TINY = 1e10, 1e-20  # memory that was never written holds such numbers
_ROTARY = re.compile(r"(^|[._])(inv_freq|freqs|freqs_cis|theta)$")
_NOISE_SCHEDULE = re.compile(r"(^|[._])(alphas?_cumprod|alphas?_bars?|alphas)$")
_NEVER_ZERO = re.compile(r"(^|[._])(cos|cos_cached?|running_var|betas|sigmas|pe)$")


def _names_matching(step: StepView, pattern: str) -> Flags:
    """Return a mask of the parameters whose name matches a regular expression."""
    return np.array([bool(re.search(pattern, name)) for name in step.names], bool)


@dataclass
class Uninitialised(Rule):
    id = "uninitialised"
    order = 20
    severity = "error"
    advice = "After to_empty(), torch.empty or a load with missing keys, initialise it or load it: buffers too."
    needs = ("param",)
    explains = SYMPTOMS | {"constant_loss", "activation_growth", "dead_units"}
    sees_skipped = True

    def check(self, step: StepView) -> Finding | None:
        """Report, in the first step, a buffer or weight that holds uninitialised memory, or zeros that cannot train."""
        self.is_done = True
        for row in step.batch.details.get("first_buffers", ()):
            if symptom := _describe_buffer_fault(row):
                message = f"this buffer was never initialised or loaded: it {symptom}"
                return replace(self.finding(step, message, None, "buffer"), name=row.name, vpp_stage=row.vpp_stage)
        pre, tensors = step.pre, step.tensors
        weights = _names_matching(step, r"(weight|bias|gamma|embedding_table)$") | tensors.trainable
        stray = weights & pre.present & ((pre.largest > _HUGE) | (pre.nonzero & (pre.largest < _TINY)))
        if stray.any():
            symptom = f"its largest element is {pre.largest[first(stray)]:.2g}, as in memory that was never written"
            return self._uninitialised_finding(step, stray, symptom)
        return self._check_zero_weights(step, pre.present & ~pre.nonzero & np.isfinite(tensors.precision))

    def _check_zero_weights(self, step: StepView, zero: Flags) -> Finding | None:
        """Report all-zero weights that can never train. Many layers rightly start at zero, but those get a gradient."""
        tensors, is_adapter = step.tensors, _names_matching(step, r"(?i)lora|adapter")
        lora_down = zero & _names_matching(step, r"(?i)lora_?(A\b|down)") & tensors.trainable
        if lora_down.any() and not (step.grad.nonzero & is_adapter).any():
            message = (
                f"both of this adapter's LoRA factors start at zero, "
                f"so neither ever gets a gradient{and_others(lora_down)}"
            )
            finding = self.finding(step, message, first(lora_down), schema.PARAM_PRE, tensors=lora_down.sum())
            return replace(
                finding, advice="Initialise the first factor at random, after any step that resets the model."
            )
        frozen = zero & tensors.matrix & ~tensors.trainable & ~is_adapter & _names_matching(step, r"weight$")
        if frozen.any() and not tensors.rows[first(frozen)].shard:
            return self._uninitialised_finding(step, frozen, "it is frozen, and all zeros")
        matrices = tensors.matrix & tensors.held & step.grad.present & ~is_adapter
        scales = zero & _names_matching(step, r"(?i)(norm|ln_?\w?)\w*\.(weight|gamma)$")
        if matrices.sum() < 2 or (matrices & step.grad.nonzero).any():
            return None
        # A normalisation scale of zeros that has a gradient itself is what blocks all other gradients.
        if (scales & step.grad.nonzero).any():
            return self._uninitialised_finding(step, scales, "it is all zeros, and no matrix gets a gradient")
        if not zero[matrices].all():
            return None
        message = f"every matrix that trains starts at zero, so none ever gets a gradient{and_others(matrices)}"
        finding = self.finding(step, message, first(matrices), schema.PARAM_PRE, tensors=matrices.sum())
        return replace(finding, advice="Initialise them at random, or load them. Of two factors, only one may be zero.")

    def _uninitialised_finding(self, step: StepView, flagged: Flags, symptom: str) -> Finding:
        """Build the finding that the flagged weights were never initialised or loaded."""
        message = f"it was never initialised or loaded: {symptom}{and_others(flagged)}"
        return self.finding(step, message, first(flagged), schema.PARAM_PRE, tensors=flagged.sum())


def _describe_buffer_fault(row: FirstBufferRow) -> str | None:
    """Describe why a rotary, noise-schedule or similar buffer looks uninitialised, or return None if it looks fine."""
    is_rotary = _ROTARY.search(row.name) is not None
    if "float" not in row.dtype or not (is_rotary or _NOISE_SCHEDULE.search(row.name) or _NEVER_ZERO.search(row.name)):
        return None
    if row.zeros == row.numel > 1:
        return "is all zeros" + ", so positions are not encoded" * is_rotary
    largest = max(-(row.min or 0.0), row.max or 0.0)
    is_stray = row.nans or not _TINY < largest < _HUGE or (row.name.endswith("inv_freq") and (row.min or 0.0) < 0)
    return f"holds stray values, from {row.min or 0:.2g} to {row.max or 0:.2g}" if is_stray and row.numel > 1 else None


@dataclass
class PartlyLoaded(Rule):
    id = "partly_loaded"
    order = 310
    advice = "Load the checkpoint with strict=True, or read the missing keys that the load returns."
    needs = ("param", "model")

    def check(self, step: StepView) -> Finding | None:
        """Report, at step 0, layers that a checkpoint did not load.

        Training never leaves a normalisation scale at exactly 1 in one layer while it moves those of the others.
        """
        self.is_done, pre, tensors = True, step.pre, step.tensors
        scales = pre.present & ~tensors.matrix & (pre.numel >= 8) & (tensors.precision < 1e-4)
        scales &= _names_matching(step, r"(?i)\.\d+\..*(norm|ln)\w*\.(weight|gamma)$") & ~tensors.unnamed
        fresh = scales & (pre.min == 1) & (pre.max == 1)
        trained = np.bincount(tensors.kinds, scales & (pre.min < pre.max), len(tensors) + 1)[tensors.kinds] > 0
        if step.step or not (fresh := fresh & trained).any():
            return None
        message = f"it has its initial values, unlike that of other layers: it was not loaded{and_others(fresh)}"
        return self.finding(step, message, first(fresh), schema.PARAM_PRE, tensors=fresh.sum())


@dataclass
class AdapterStartsRandom(Rule):
    id = "adapter_starts_random"
    order = 320
    advice = "Start the second factor at zero, so that the adapter leaves the model as it is at first."
    needs = ("param", "model")

    def check(self, step: StepView) -> Finding | None:
        """Report, at step 0, LoRA B factors that have a default random initialisation in place of zeros.

        Such a factor is uniform up to its bound, while a trained one has tails.
        """
        self.is_done, pre = True, step.pre
        lora_up = _names_matching(step, r"(?i)lora_?(B\b|up)") & step.tensors.trainable & pre.present
        bound = step.tensors.fan_in**-0.5
        is_uniform = (np.abs(pre.largest / bound - 0.95) <= 0.0501) & (np.abs(pre.rms * 3**0.5 / bound - 1) < 0.2)
        if step.step or not lora_up.any() or is_uniform[lora_up].mean() < 0.8:
            return None
        message = (
            f"both LoRA factors start at random, "
            f"so the adapter changes the model before any training{and_others(lora_up)}"
        )
        return self.finding(step, message, first(lora_up), schema.PARAM_PRE, tensors=lora_up.sum())


@dataclass
class TypeTooNarrow(Rule):
    id = "type_too_narrow"
    order = 300
    advice = "Keep it in fp32: cast the weights alone, load with dtype=..., or train under autocast."
    needs = ("param",)

    length: int = 128  # the sequence length from which rounded rotary frequencies matter

    def __post_init__(self) -> None:
        self._has_begun = False

    def check(self, step: StepView) -> Finding | None:
        """Report buffers that 16 bits cannot hold, and normalisation scales that 16-bit rounding keeps at exactly 1."""
        if not self._has_begun:
            self._has_begun = True
            self.is_done = not (step.tensors.precision > 1e-3).any()
            return self._check_buffers(step)
        scales = (
            step.learning
            & ~step.tensors.matrix
            & (step.tensors.precision > 1e-3)
            & _names_matching(step, r"(?i)norm|ln")
        )
        stuck = scales & (step.pre.min == 1) & (step.pre.max == 1) & (step.post.checksum == step.pre.checksum)
        count = self.streak(bool(stuck.any() and (step.lr[stuck] > 0).all()))
        self.is_done = not stuck.any() or count >= 20
        if count < 20:
            return None
        dtype = step.tensors.rows[first(stuck)].dtype
        message = (
            f"it has stayed at exactly 1 for {step.steps(count)}: "
            f"{dtype} rounds a norm's updates away{and_others(stuck)}"
        )
        return self.finding(step, message, first(stuck), schema.PARAM_POST, "info", tensors=stuck.sum())

    def _check_buffers(self, step: StepView) -> Finding | None:
        """Report a noise schedule, rotary frequencies or positions cast to a 16-bit type too narrow for them."""
        longest = max((row.length for row in step.batch.details.get("tokens", ())), default=self.length)
        for row in step.batch.details.get("first_buffers", ()):
            if row.dtype not in ("bfloat16", "float16"):
                continue
            if _NOISE_SCHEDULE.search(row.name) and row.max == 1:
                message = f"the noise schedule was cast to {row.dtype}, which rounds its first values to 1: no noise"
            elif _ROTARY.search(row.name) and longest >= self.length * (8 if row.dtype == "float16" else 1):
                message = (
                    f"the rotary frequencies were cast to {row.dtype}, which cannot hold them: far positions are wrong"
                )
            elif re.search(r"position(s|_ids)$", row.name) and (row.max or 0) > (
                256 if row.dtype == "bfloat16" else 2048
            ):
                message = f"the positions were cast to {row.dtype}, in which the later ones run together"
            else:
                continue
            return replace(self.finding(step, message, None, "buffer"), name=row.name, vpp_stage=row.vpp_stage)
        return None
