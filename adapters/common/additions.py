"""Intercepts `+` and `-` of single-element tensors, so that a loss can be split into its terms."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from trainprobe.adapters.common._compat import COMPILER
from trainprobe.adapters.common.patch import Patch, Subscribers
from trainprobe.core.data.source_names import Place
from trainprobe.core.data.sums import Sums
from trainprobe.core.interrupts import own_faults

# For each tensor method: the sign of its argument, and whether that argument is the left operand.
OPERATORS = {
    "__add__": (1, False),
    "__radd__": (1, True),
    "__iadd__": (1, False),
    "__sub__": (-1, False),
    "__isub__": (-1, False),
}


class Additions:
    """The patch of tensor addition and subtraction, which all sessions share.

    `is_loss_like` must be quick, since it is called for every tensor that is added.
    """

    def __init__(self, patch: Patch, is_loss_like: Callable[[Any, Any], bool], hide: Callable[[Any], Any]) -> None:
        self._patch, self._is_loss_like = patch, is_loss_like
        self.watching = Subscribers[Sums](self._install)
        self._add = hide(self._add_and_record)

    def _install(self, undo: ExitStack) -> None:
        """Patch each of the tensor's addition and subtraction methods."""
        for name, (sign, is_reflected) in OPERATORS.items():
            undo.callback(self._patch.apply(partial(self.around, sign, is_reflected), name))

    def around(
        self, sign: int, is_reflected: bool, call: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run an intercepted tensor `+` or `-`, and record it if its operands look like terms of a loss."""
        if kwargs or not args or args[1:] or not self._is_loss_like(tensor, args[0]):
            return call(tensor, *args, **kwargs)
        return self._add(sign, is_reflected, call, tensor, args[0])

    def _add_and_record(self, sign: int, is_reflected: bool, call: Callable[..., Any], tensor: Any, other: Any) -> Any:
        """Do the addition, and report its operands, result and source line to each subscribed `Sums`."""
        try:
            operands_by_subscriber = [
                (sums, (sums.operand(tensor), sums.operand(other, sign))) for sums in self.watching.all
            ]
        except own_faults():  # the result then counts as a single term of the loss
            operands_by_subscriber = []
        result = call(tensor, other)
        if result is not NotImplemented and operands_by_subscriber:
            frame = sys._getframe(1)
            while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_INTERCEPTING_MODULES):
                frame = frame.f_back
            if str(frame.f_globals.get("__name__")).startswith(_FRAMEWORK_LOSSES):
                return result
            place = Place(frame.f_code.co_filename, frame.f_lineno, (frame.f_code, frame.f_lasti))
            for sums, (tensor_operand, other_operand) in operands_by_subscriber:
                sums.note(
                    result, (other_operand, tensor_operand) if is_reflected else (tensor_operand, other_operand), place
                )
        return result


# Frames of these modules lie between the program's `+` and the interceptor.
_INTERCEPTING_MODULES = (
    "trainprobe.core.patch",
    __name__,
    "trainprobe.adapters.torch._compat",
    COMPILER,
    "mindspore.common",
)
# An addition in these modules is part of one loss function, such as label smoothing in a cross entropy.
_FRAMEWORK_LOSSES = "mindspore.ops.", "mindspore.nn.loss.", "mindspore.mint.", "torch.nn.functional"
