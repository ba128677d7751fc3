"""Converts logged values to numbers and adds them to a step's row, without waiting for a device."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

from trainprobe.core.lazy import Backlog, Lazy
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.scalars import number_or_none
from trainprobe.core.schema.steps import OpenRow
from trainprobe.core.source import Kernels
from trainprobe.core.text import storable

Values = dict[str, Lazy[float]]


class ValueLogger:
    """Adds logged values to step rows, deferring those that are still on a device."""

    def __init__(self, backlog: Backlog, policy: FailurePolicy) -> None:
        self._backlog, self._policy = backlog, policy

    def put(self, row: OpenRow, values: Values) -> None:
        """Add values to a step's row once they reach the host. If the row was waiting for a value, have it stored."""
        if values:
            if (store := row.store) is not None:
                row.store = None
                store(row)
            self._backlog.add(
                lambda: row.log({key: value() if callable(value) else value for key, value in values.items()})
            )

    def numbers(self, values: Mapping[Any, Any], kernels: Kernels | None) -> Values:
        """Return the values that are single real numbers, as floats that may be lazy. Warn of any other but None."""
        result: Values = {}
        for key, value in values.items():
            if (number := _number(value, kernels)) is not None:
                result[storable(key)] = number
            elif value is not None:
                shape = f" of shape {tuple(value.shape)}" if hasattr(type(value), "shape") else ""
                description = f"a {type(value).__name__}{shape}, not one real number"
                self._policy.report(("log", str(key)), f"logged value {key!r} is {description}, and is not stored")
        if kernels is not None and any(map(callable, result.values())):
            with contextlib.suppress(RuntimeError):  # the device has failed, which the program's next call will show
                self._backlog.add(lambda: None, kernels.seal())
        return result


def _number(value: Any, kernels: Kernels | None) -> Lazy[float] | None:
    """Return a number or single-element tensor as a float, lazily if it is on a device; otherwise None."""
    if type(value) in (int, float) or kernels is None:
        return number_or_none(value)
    try:
        return cast("Lazy[float] | None", kernels.number(value))
    except RuntimeError:  # the device has failed, which the program's next call will show
        return None
