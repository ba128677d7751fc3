"""Module calls that are under way, their listeners, and the check for calls that were missed."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from trainprobe.core.passes.autograd import Autograd
from trainprobe.core.passes.log import PassLog
from trainprobe.core.passes.rows import ModuleCall
from trainprobe.core.schema.batch import Vocabulary
from trainprobe.core.source import NamedModule, Source

_USED_WITHOUT_CALL = re.compile("Embedding|NonDynamicallyQuantizableLinear")  # their weights are often read directly


class TrackedModule:
    """A module whose calls are followed. All are, since a module that is not chosen may contain one that is."""

    def __init__(self, named: NamedModule, vocabulary: Vocabulary) -> None:
        self.fqn, self.module, self.root = named.fqn, named.module, named.root
        self.parameter_names, self.parameter_ids = named.parameter_names, named.parameter_ids
        self.kind, self.name = type(named.module()).__name__, vocabulary.names.code(named.fqn.name)
        self.seen = -1  # how many steps had ended at its last call


@dataclass(slots=True)
class Frame:
    """A module call that is under way."""

    module: TrackedModule
    call: ModuleCall
    again: bool  # whether this is an activation checkpoint's recomputation, in the backward pass
    notes: dict[str, Any] = field(default_factory=dict)  # for each listener's own use
    undo: Callable[[], Any] | None = None  # run first when the call returns


class Coverage:
    """Says which modules and passes were seen since one optimizer's last step.

    A module whose parameters have gradients must have run, whether its call was seen or not.
    """

    def __init__(
        self,
        autograd: Autograd,
        log: PassLog,
        modules: Collection[TrackedModule],
        source: Source,
        since: int,
        last_pass: int,
    ) -> None:
        self._autograd, self._log, self._modules, self._source = autograd, log, modules, source
        self.since, self.saw_backward = since, last_pass >= since
        self.compiled = autograd.compiled_code_ran(tracked.module() for tracked in modules)
        self._saw_no_call = all(module.seen < since for module in modules)
        self.is_doubtful = self.compiled or self._saw_no_call

    @cached_property
    def learning(self) -> set[int]:
        """The ids of the parameters that have a gradient."""
        return {
            id(parameter)
            for parameter in self._source.model.parameters().parameters
            if self._autograd.has_gradient(parameter)
        }

    def report_uncalled(self, monitor: str, chosen: Iterable[TrackedModule]) -> None:
        """Record an omission if modules must have run without `monitor` seeing them, as in compiled code."""
        if not self.is_doubtful or not self.learning:
            return
        opening = f"{monitor} cannot be recorded"
        unseen = [
            module
            for module in self._modules
            if module.seen < self.since and not _USED_WITHOUT_CALL.search(module.kind)
        ]
        unseen = [module for module in unseen if not self.learning.isdisjoint(module.parameter_ids)]
        if not self._modules:
            self._log.omit("*", f"{opening}: no module was given as the model")
        elif not self.compiled:
            self._log.omit("*", f"{opening}: no module was called after the probe joined")
        elif unseen and any(module.seen < self.since for module in chosen):
            advice = self._autograd.compiled_advice
            self._log.omit("*", f"{opening} in compiled code: {unseen[0].fqn.name!r} ran unseen. {advice}")


class PassListener:
    """Receives the events of passes. Each method is optional, and runs under `with log:`, which catches its errors."""

    scopes: ClassVar[tuple[str, ...]] = ()  # of the rows that it adds to `stats`
    tables: ClassVar[tuple[str, ...]] = ()  # the other tables that it fills
    sees_module_calls: ClassVar[bool] = True  # if so, it needs a side pass where modules are compiled

    def before_call(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Handle a module call that is about to begin."""

    def after_call(self, frame: Frame, result: Any) -> None:
        """Handle a module call that has ended. `result` is None if the call raised."""

    def end_pass(self) -> None:
        """Handle the end of a backward pass or of a step."""

    def check_seen(self, coverage: Coverage) -> None:
        """Record omissions, at the end of a step, for whatever must have run without being seen."""
