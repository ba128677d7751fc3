"""Following the module calls and the operations of a replay, and changing what goes in and out of them."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from trainprobe.replay.audit.tensors import TensorOps
from trainprobe.replay.trace import Lines

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
CallKey = tuple[int, int]  # a module's id, and the number of its earlier calls
WITH_GRADIENTS, WITHOUT_GRADIENTS, IN_CUSTOM_FUNCTION = "with", "without", "custom"

_CHOICE = re.compile(
    "round|floor|ceil|trunc|sign|sgn|arg(max|min|sort)|top_?k|sort|one_?hot|bernoulli|multinomial|gumbel_softmax"
    "|bucketize|searchsorted|heaviside|.*quant.*|narrow_cast|flag_cast"
)
_CHOOSING_CLASS = re.compile("moe|expert|router|quanti|codebook|spik|fp8|float8", re.I)


class Operation(NamedTuple):
    """One tensor operation of a replay, as an observer sees it."""

    name: str  # PyTorch's name for it, without underscores around it
    inputs: list[Any]  # its tensors
    result: Any
    context: str
    lines: Callable[[], Lines]
    reduction: str | None = None  # of a loss function
    ignored: int | None = None  # the loss function's `ignore_index`


@dataclass(eq=False)
class ObservedCall:
    """One module call of a replay, as a node in the tree of calls."""

    module: Any
    key: CallKey
    parent: "ObservedCall | None"
    is_recomputed: bool  # whether activation checkpointing repeats it in the backward pass
    children: list["ObservedCall"] = field(default_factory=list)
    chooses: bool = False  # whether its own code makes a discrete choice, if operations are followed

    def within(self) -> Iterator["ObservedCall"]:
        """Yield this call and all calls nested in it."""
        yield self
        for child in self.children:
            yield from child.within()

    def with_callers(self) -> Iterator["ObservedCall"]:
        """Yield this call and then its callers, innermost first."""
        yield self
        yield from () if self.parent is None else self.parent.with_callers()

    @property
    def is_near_a_choice(self) -> bool:
        """Whether this call's result may jump with a discrete choice nearby, as of experts or a codebook entry."""
        callers = [call for call in self.with_callers() if call.parent is not None or call is self]
        nearby = (*callers, *callers[:2][-1].within())
        return any(call.chooses or _CHOOSING_CLASS.search(type(call.module).__name__) for call in nearby)


class Observer:
    """Watches the module calls and operations of a replay, and may replace their arguments and results.

    Subclasses override `enter`, `leave` and `see`. What they compute there is hidden from the pass.
    """

    follows_operations: ClassVar[bool] = False
    # The framework sets these for the run.
    ops: TensorOps
    tracked: Callable[[Any], Any]  # copies a tensor so that it has a gradient of its own, even if it had none
    custom_functions: Callable[[Any], list[str]]  # names the custom autograd functions behind a value, each node once

    def __init__(self) -> None:
        self.calls: list[ObservedCall] = []  # of the forward pass, in the order in which they ended
        self.outside = ObservedCall(None, (0, 0), None, False)  # stands for the code outside the modules
        self._stack: list[ObservedCall] = []
        self._counts, self._is_busy = Counter[tuple[int, bool]](), False

    @property
    def current(self) -> ObservedCall:
        """The innermost module call that is running, or `outside`."""
        return self._stack[-1] if self._stack else self.outside

    @contextlib.contextmanager
    def _hidden(self) -> Iterator[None]:
        """Hide the observer's own operations in the block from the pass and from the observer itself."""
        self._is_busy = True
        try:
            with self.ops.quietly():
                yield
        finally:
            self._is_busy = False

    def around(self, module: Any, function: Callable[..., Any], arguments: Arguments, is_recomputed: bool) -> Any:
        """Run one module call between `enter` and `leave`, and add it to the tree of calls."""
        call = ObservedCall(
            module, (id(module), self._counts[id(module), is_recomputed]), (None, *self._stack)[-1], is_recomputed
        )
        self._counts[id(module), is_recomputed] += 1
        self.current.children.append(call)
        with self._hidden():
            args, kwargs = self.enter(call, arguments)
        self._stack.append(call)
        try:
            result = function(*args, **kwargs)
        finally:
            self._stack.pop()
        self.calls += [] if is_recomputed else [call]
        with self._hidden():
            return self.leave(call, result)

    def operation(self, operation: Operation) -> Any:
        """Show an operation to `see`, and return its result or the replacement that `see` gives."""
        if self._is_busy:
            return operation.result
        self.current.chooses |= bool(_CHOICE.fullmatch(operation.name))
        with self._hidden():
            return self.see(operation)

    def enter(self, call: ObservedCall, arguments: Arguments) -> Arguments:
        """Return the arguments that a module call is to get. Subclasses may inspect or replace them."""
        return arguments

    def leave(self, call: ObservedCall, result: Any) -> Any:
        """Return the result that a module call is to give. Subclasses may inspect or replace it."""
        return result

    def see(self, operation: Operation) -> Any:
        """Return the result that an operation is to give. Subclasses may inspect or replace it."""
        return operation.result

    def loss_made(self, losses: list[Any]) -> None:
        """Take note that the forward pass has ended with these losses. The base class does nothing."""
