"""Validates the values of settings. msgspec checks the types; this module normalises how values are written."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, get_args

import msgspec
import numpy as np

from trainprobe.core.errors import nearest

Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**62, description="a whole number of 0 or more")]
Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**62, description="a whole number of 1 or more")]
Flag = Annotated[bool, msgspec.Meta(description="true or false")]
Glob = Annotated[str, msgspec.Meta(min_length=1, description="a glob such as '*.mlp.*'")]
Check = Callable[[Any], Any]  # returns the value as it is stored, or raises ValueError


def of_type(hint: Any) -> Check:
    """Return a validator for an annotated type. It also accepts NumPy scalars, and whole floats for integers."""

    def check(value: Any) -> Any:
        plain = value.item() if isinstance(value, np.generic) else value
        try:
            return msgspec.convert(int(plain) if isinstance(plain, float) and plain.is_integer() else plain, hint)
        except msgspec.ValidationError:
            raise ValueError(f"expected {get_args(hint)[1].description}, got {value!r}") from None

    return check


def one_of(choices: Collection[str]) -> Check:
    """Return a validator that accepts one of the strings in `choices`, ignoring case and surrounding spaces."""

    def check(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}. {nearest(str(value), choices)}")
        return value.strip().lower()

    return check


def some(check_item: Check, may_be_empty: bool = False) -> Check:
    """Return a validator that takes a list or a single value, checks each item, and gives a tuple without repeats."""

    def check(value: Any) -> tuple[Any, ...]:
        is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        checked = map(check_item, value if is_list else [value])
        values = tuple({item if isinstance(item, str | int) else (id(item),): item for item in checked}.values())
        if not values and not may_be_empty:
            raise ValueError("the list is empty, so nothing would be recorded")
        return values

    return check
