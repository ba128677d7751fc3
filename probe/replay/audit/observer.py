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
CallKey = tuple[int, int]  # a module's id, and which call of it
WITH_GRADIENTS, WITHOUT_GRADIENTS, IN_CUSTOM_FUNCTION = "with", "without", "custom"

_CHOICE = re.compile(
    "round|floor|ceil|trunc|sign|sgn|arg(max|min|sort)|top_?k|sort|one_?hot|bernoulli|multinomial|gumbel_softmax"
    "|bucketize|searchsorted|heaviside|.*quant.*|narrow_cast|flag_cast"
)
_CHOOSING_CLASS = re.compile("moe|expert|router|quanti|codebook|spik|fp8|float8", re.I)


class Operation(NamedTuple):
    name: str  # in PyTorch's words, without underscores around it
    inputs: list[Any]  # its tensors
    result: Any
    context: str
    lines: Callable[[], Lines]
    reduction: str | None = None  # of a loss function
    ignored: int | None = None  # the label that it leaves out


@dataclass(eq=False)
class Call:
    module: Any
    key: CallKey
    parent: "Call | None"
    is_recomputed: bool  # whether a checkpoint makes it again, in the backward pass
    children: list["Call"] = field(default_factory=list)
    chooses: bool = False  # whether its own code makes a discrete choice, if operations are followed

    def within(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.within()

    def around(self) -> Iterator["Call"]:
        """Yield this call and then those that it is made in."""
        yield self
        yield from () if self.parent is None else self.parent.around()

    @property
    def is_near_a_choice(self) -> bool:
        """Whether its result may jump with a discrete choice, such as that of experts or of a code."""
        callers = [call for call in self.around() if call.parent is not None or call is self]
        nearby = (*callers, *callers[:2][-1].within())
        return any(call.chooses or _CHOOSING_CLASS.search(type(call.module).__name__) for call in nearby)


class Observer:
    """Subclasses override `enter`, `leave` and `see`. What they compute there is hidden from the pass."""

    follows_operations: ClassVar[bool] = False
    # The framework sets these for the run.
    ops: TensorOps
    tracked: Callable[[Any], Any]  # copies a tensor so that it has a gradient of its own, even if it had none
    custom_functions: Callable[[Any], list[str]]  # names those behind some tensors that it has not named before

    def __init__(self) -> None:
        self.calls: list[Call] = []  # of the forward pass, in the order in which they ended
        self.outside = Call(None, (0, 0), None, False)  # stands for the code outside the modules
        self._stack: list[Call] = []
        self._counts, self._is_busy = Counter[tuple[int, bool]](), False

    @property
    def current(self) -> Call:
        return self._stack[-1] if self._stack else self.outside

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            with self.ops.quietly():
                yield
        finally:
            self._is_busy = False

    def around(self, module: Any, function: Callable[..., Any], arguments: Arguments, is_recomputed: bool) -> Any:
        call = Call(
            module, (id(module), self._counts[id(module), is_recomputed]), (None, *self._stack)[-1], is_recomputed
        )
        self._counts[id(module), is_recomputed] += 1
        self.current.children.append(call)
        with self._busy():
            args, kwargs = self.enter(call, arguments)
        self._stack.append(call)
        try:
            result = function(*args, **kwargs)
        finally:
            self._stack.pop()
        self.calls += [] if is_recomputed else [call]
        with self._busy():
            return self.leave(call, result)

    def operation(self, operation: Operation) -> Any:
        """Return the operation's result, or what is to take its place."""
        if self._is_busy:
            return operation.result
        self.current.chooses |= bool(_CHOICE.fullmatch(operation.name))
        with self._busy():
            return self.see(operation)

    def enter(self, call: Call, arguments: Arguments) -> Arguments:
        return arguments

    def leave(self, call: Call, result: Any) -> Any:
        return result

    def see(self, operation: Operation) -> Any:
        return operation.result

    def loss_made(self, losses: list[Any]) -> None:
        """The forward pass has ended."""
