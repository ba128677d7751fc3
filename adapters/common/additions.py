"""Seeing the program add one number of a loss to another."""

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

# For each method of a tensor: the sign of its argument, and whether that stands on the left.
OPERATORS = {
    "__add__": (1, False),
    "__radd__": (1, True),
    "__iadd__": (1, False),
    "__sub__": (-1, False),
    "__isub__": (-1, False),
}


class Additions:
    """One patch for all sessions. `is_loss_like` must be quick, since it is asked about every tensor that is added."""

    def __init__(self, patch: Patch, is_loss_like: Callable[[Any, Any], bool], hide: Callable[[Any], Any]) -> None:
        self._patch, self._is_loss_like = patch, is_loss_like
        self.watching = Subscribers[Sums](self._install)
        self._add = hide(self._add_and_note)

    def _install(self, undo: ExitStack) -> None:
        for name, (sign, is_reflected) in OPERATORS.items():
            undo.callback(self._patch.apply(partial(self.around, sign, is_reflected), name))

    def around(
        self, sign: int, is_reflected: bool, call: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs or not args or args[1:] or not self._is_loss_like(tensor, args[0]):
            return call(tensor, *args, **kwargs)
        return self._add(sign, is_reflected, call, tensor, args[0])

    def _add_and_note(self, sign: int, is_reflected: bool, call: Callable[..., Any], tensor: Any, other: Any) -> Any:
        try:
            noted = [(sums, (sums.operand(tensor), sums.operand(other, sign))) for sums in self.watching.all]
        except own_faults():  # the sum then counts as one term
            noted = []
        result = call(tensor, other)
        if result is not NotImplemented and noted:
            frame = sys._getframe(1)
            while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_BETWEEN):
                frame = frame.f_back
            if str(frame.f_globals.get("__name__")).startswith(_FRAMEWORK_LOSSES):
                return result
            place = Place(frame.f_code.co_filename, frame.f_lineno, (frame.f_code, frame.f_lasti))
            for sums, (own, given) in noted:
                sums.note(result, (given, own) if is_reflected else (own, given), place)
        return result


_BETWEEN = "trainprobe.core.patch", __name__, "trainprobe.adapters.torch._compat", COMPILER, "mindspore.common"
# A sum in here is part of one loss function, such as label smoothing in a cross entropy.
_FRAMEWORK_LOSSES = "mindspore.ops.", "mindspore.nn.loss.", "mindspore.mint.", "torch.nn.functional"
