"""Optimizer state that is stored scaled or in few bits, and the values that it stands for."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.tensors import Unreadable, is_wrapper, local_part, values_of
from trainprobe.core.parameters import Encoded, TensorGroup
from trainprobe.core.schema import EXP_AVG, EXP_AVG_SQ, RAW

MOST_DECODED_WEIGHTS = 1 << 26
_MASTER = "master_param"
# These stand for real numbers, so integers or 8-bit floats in them are codes. The last two are bitsandbytes' moments.
_REAL_VALUED_KEYS = {EXP_AVG, EXP_AVG_SQ, "max_exp_avg_sq", "momentum_buffer", _MASTER, "state1", "state2"}
_UNENCODED_DTYPES = {torch.float32, torch.bfloat16, torch.float64}
_dtype = attrgetter("dtype")


def decoded(state: TensorGroup, optimizers: Sequence[Any], parameters: Sequence[Any]) -> list[TensorGroup]:
    """Return a group of optimizer state, with each tensor of a known encoding wrapped as `Encoded`.

    Tensors of an unknown encoding go in a second group, whose scope is marked as raw.
    """
    if set(map(type, state.tensors)) <= {torch.Tensor} and set(map(_dtype, state.tensors)) <= _UNENCODED_DTYPES:
        return [state]
    scales = [
        optimizer_scales
        for optimizer in optimizers
        if isinstance(optimizer_scales := _compat.state_scales(optimizer), Mapping)
    ]
    tensors = [
        _with_decoder(tensor, state.scope, parameters[place] if place < len(parameters) else None, scales)
        for place, tensor in zip(state.places.tolist(), state.tensors, strict=True)
    ]
    is_raw = np.array([state.scope in _REAL_VALUED_KEYS and _is_code(tensor) for tensor in tensors], bool)
    values = TensorGroup(state.scope, state.places, tensors).where(~is_raw)
    return [values, TensorGroup(RAW + state.scope, state.places, tensors).where(is_raw)] if is_raw.any() else [values]


def within_decoding_limit(weights: Sequence[Any]) -> Sequence[Any]:
    """Return the weights, with quantised ones beyond `MOST_DECODED_WEIGHTS` elements replaced by `Unreadable`.

    Decoding all of a quantised model twice a step would cost the memory that quantising it has saved.
    """
    if set(map(type, weights)) <= {torch.Tensor, torch.nn.Parameter}:
        return weights
    sizes = np.array([local.numel() * is_wrapper(local) for local in map(local_part, weights)])
    reason = f"only the first {MOST_DECODED_WEIGHTS:,} quantised weights are decoded"
    beyond = (sizes > 0) & (sizes.cumsum() > MOST_DECODED_WEIGHTS)
    return [Unreadable(reason) if over else weight for weight, over in zip(weights, beyond, strict=True)]


def _is_code(tensor: Any) -> bool:
    """Return whether a state tensor holds undecoded quantisation codes, judging by its 8-bit or integer dtype."""
    return not isinstance(tensor, Encoded) and (tensor.itemsize == 1 or tensor.dtype in (torch.int16, torch.int32))


def _with_decoder(tensor: Any, key: str, parameter: Any, scales: Sequence[Mapping[Any, Any]]) -> Any:
    """Return a state tensor as `Encoded`, with its decoder, if its encoding is known, and otherwise unchanged."""
    local = local_part(tensor)
    if is_wrapper(local):  # torchao's, and TransformerEngine's fp8
        return Encoded(local.numel(), lambda: local)
    if parameter is None:
        return tensor
    if tensor.dtype == torch.float16:
        for scale_by_key in (
            scale_by_key
            for optimizer_scales in scales
            if isinstance(scale_by_key := optimizer_scales.get(parameter), Mapping) and key in scale_by_key
        ):
            return Encoded(local.numel(), partial(_rescaled, local, scale_by_key[key]))
    if (key, tensor.dtype, parameter.dtype) == (_MASTER, torch.int16, torch.bfloat16):
        return Encoded(local.numel(), partial(_with_remainder, parameter, local))
    return tensor


def _rescaled(stored: Any, scale: Any) -> torch.Tensor:
    """Decode TransformerEngine's fp16 state to float32, by multiplying it by the scale that it was divided by."""
    return values_of(stored).float().mul_(values_of(scale).reshape(()))


def _with_remainder(weight: Any, remainder: Any) -> torch.Tensor:
    """Rebuild an fp32 master weight from the bf16 weight and TransformerEngine's remainder.

    The remainder is the signed difference between the two weights' bits.
    """
    return values_of(weight).float().view(torch.int32).add_(values_of(remainder)).view(torch.float32)
