"""The facts that an adapter finds out about a loss just before its backward pass."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class LossTerm:
    """The loss's main term, and the operations from there to the loss. Numbers may be tensors of one element."""

    kind: str | None = None
    reduction: str | None = None
    is_alone: bool = True  # whether the loss is this term, times the factors and over the divisors
    factors: list[Any] = field(default_factory=list)
    divisors: list[Any] = field(default_factory=list)
    value: Any = None  # the term's own value, where that is known in place of the factors and divisors
    averaged: int = 1  # how many elements the program's own means were over
    averages_labels: bool = False  # whether the term is itself a mean over the labels that count
    is_weighted: bool = False  # by class
    last_ops: list[str] = field(default_factory=list)
    prediction_shape: tuple[int, ...] | None = None
    broadcast_shape: tuple[int, ...] | None = None
    classes: int | None = None
    softmax_size: int | None = None
    softmax_over_classes: bool | None = None
    target: Any = None
    ignore_index: int | None = None
    needs_distribution: bool = False  # whether it is of its kind only if the target's rows add up to 1

    def note_softmax(self, shape: tuple[int, ...], axis: int, class_axis: int | None) -> None:
        """Note that a softmax ran over `axis` of a tensor of this shape, and whether that is the axis of the classes.

        The classes are on `class_axis` of the prediction.
        """
        if not shape or self.softmax_over_classes is False:
            return
        axis %= (axes := len(shape))
        self.softmax_size = shape[axis]
        if class_axis is None:
            self.softmax_over_classes = False if shape[axis] == 1 else None
        elif shape == self.prediction_shape:
            self.softmax_over_classes = axis == class_axis % axes
        elif self.classes in shape:  # else the program has taken some of the classes
            self.softmax_over_classes = shape[axis] == self.classes
