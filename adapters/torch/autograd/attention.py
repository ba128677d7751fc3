"""Finding attention in a PyTorch forward pass: `scaled_dot_product_attention`, or a softmax over logits.

A function mode sees those calls however they were imported, and leaves the functions themselves as they are.
"""

import math
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainprobe.adapters.torch import _compat, patches
from trainprobe.core.monitors.attention import AttentionMonitor
from trainprobe.core.passes.frames import Frame
from trainprobe.kernels.attention import BLOCK_LOGITS, Index, sums

_FUSED = _compat.SCALED_DOT_PRODUCT_ATTENTION
_SOFTMAXES = (functional.softmax, torch.softmax, torch.Tensor.softmax, torch.special.softmax)
_MULTI_HEAD = functional.multi_head_attention_forward
_WATCHED = {_FUSED, _MULTI_HEAD, *_SOFTMAXES}
_HAVE_FAST_PATHS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


class _AttentionMode(TorchFunctionMode):
    """A torch function mode that hands softmax and attention calls to an `AttentionWatch`."""

    def __init__(self, watch: "AttentionWatch") -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a watched function through the watch, and any other function directly."""
        if not _compat.is_compiling() and func in _WATCHED:
            return self.watch.run(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


_compat.never_compile(_AttentionMode.__torch_function__)


class AttentionWatch:
    """Intercepts attention in forward passes, and gives its largest logit and entropy to the attention monitor."""

    def __init__(self, monitor: AttentionMonitor) -> None:
        self._monitor, self._autograd, self._log = monitor, monitor.tracker.autograd, monitor.tracker.log
        self._mode = _AttentionMode(self)
        self.run = self._autograd.hook(self._run)
        # A mode is off inside the function that it is handling, so `multi_head_attention_forward` is copied, with
        # globals that send its softmax and fused attention to `_run`.
        replacements = {"softmax": partial(self._run, functional.softmax), _FUSED.__name__: partial(self._run, _FUSED)}
        self._multi_head = types.FunctionType(
            _MULTI_HEAD.__code__, vars(functional) | replacements, None, _MULTI_HEAD.__defaults__
        )

    def enter(self, frame: Frame) -> None:
        """Turn the function mode on for an outermost module call.

        It stays off inside a module whose fused fast path it would disable, since that would change results.
        """
        module = frame.module.module()
        may_use_fast_path = isinstance(module, _HAVE_FAST_PATHS) and not module.training
        may_use_fast_path = may_use_fast_path and not (
            torch.is_grad_enabled() and all(p.requires_grad for p in module.parameters())
        )
        if may_use_fast_path and frame.module in self._monitor.modules:
            self._log.omit(
                frame.module.fqn.name, "attention cannot be read: in eval mode with no gradients, it may run fused"
            )
        if may_use_fast_path and _compat.top_function_mode() is self._mode:
            _compat.pop_function_mode()
            frame.undo = partial(patches.ATTENTION_MODE.apply, self._mode)
        elif not may_use_fast_path and not frame.again and self._monitor.tracker.depth == 1:
            frame.undo = patches.ATTENTION_MODE.apply(self._mode)

    def _run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a softmax or attention function, record its attention statistics, and return its result."""
        if func is _MULTI_HEAD:
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
            are_plain = set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}
            return (self._multi_head if are_plain else func)(*args, **kwargs)
        result = func(*args, **kwargs)  # call it first, so that a wrong call raises as it normally would
        with self._log, self._autograd.quietly():
            (self._record_fused if func is _FUSED else self._record_softmax)(*args, **kwargs)
        return result

    def _record_softmax(self, input: Any, dim: int | None = None, *_: Any, **kwargs: Any) -> None:
        """Record attention statistics from the input of a softmax over the last axis, in a watched module."""
        if (
            kwargs.get("axis", dim) in (-1, input.ndim - 1)
            and (call := self._monitor.attending(input.ndim)) is not None
        ):
            logits = self._autograd.array(input)
            totals = sums(
                torch,
                logits.shape,
                lambda index: _at_least_float32(logits[index]),
                _mask_threshold(logits),
                _logits_per_block(logits),
            )
            self._monitor.add(call, logits.shape[-1], totals)

    def _record_fused(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        """Recompute a `scaled_dot_product_attention` call's logits in blocks, and record their statistics."""
        if (call := self._monitor.attending()) is None:
            return
        query, key = self._autograd.array(query), self._autograd.array(key)
        if _compat.is_causal_bias(attn_mask):  # it holds no values
            attn_mask, is_causal, offset = (
                None,
                True,
                (key.shape[-2] - query.shape[-2]) * (attn_mask.variant.name == "LOWER_RIGHT"),
            )
        else:
            offset = 0
        queries, keys = query.shape[-2], key.shape[-2]
        mask = None if attn_mask is None else self._autograd.array(attn_mask)
        if enable_gqa:
            heads = key.shape[-3], -1
            mask = None if mask is None else mask.expand(*query.shape[:-1], keys).unflatten(-3, heads)
            query, key = query.unflatten(-3, heads), key.unsqueeze(-3)
        batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], () if mask is None else mask.shape[:-2])
        query, key = query.expand(*batch, -1, -1), key.expand(*batch, -1, -1)
        mask = None if mask is None else mask.expand(*batch, queries, keys)
        factor = query.shape[-1] ** -0.5 if scale is None else scale

        def logits_of(index: Index) -> Any:
            """Return the scaled and masked attention logits of the block of queries at `index`."""
            rows = index[-1]
            visible_keys = max(min(rows.stop + offset, keys), 1) if is_causal else keys
            logits = (_at_least_float32(query[index]) * factor) @ _at_least_float32(
                key[index[:-1]][..., :visible_keys, :]
            ).mT
            if mask is not None:
                mask_block = mask[index][..., :visible_keys]
                logits = (
                    logits.masked_fill_(~mask_block, -math.inf)
                    if mask_block.dtype == torch.bool
                    else logits.add_(mask_block)
                )
            if is_causal:
                is_future = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).triu_(
                    rows.start + offset + 1
                )
                logits.masked_fill_(is_future, -math.inf)
            return logits

        threshold = _mask_threshold(query if mask is None or mask.dtype == torch.bool else mask)
        self._monitor.add(
            call, keys, sums(torch, (*batch, queries, keys), logits_of, threshold, _logits_per_block(query))
        )


def _at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as float32, unless it is float64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _mask_threshold(tensor: torch.Tensor) -> float:
    """Return the logit at or below which a position counts as masked.

    A mask often holds the dtype's lowest value in place of -Inf.
    """
    return max(torch.finfo(tensor.dtype).min / 2, -1e30)


def _logits_per_block(tensor: torch.Tensor) -> int:
    """Return how many logits to process at once on the tensor's device."""
    return BLOCK_LOGITS if tensor.is_cpu else 16 * BLOCK_LOGITS  # on a device, each kernel launch has a cost
