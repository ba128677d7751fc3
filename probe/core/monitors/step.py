"""One step as one monitor sees it. Built-in monitors and users' own are given the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats
from trainprobe.core.lazy import Lazy
from trainprobe.core.parameters import TensorGroup, all_places
from trainprobe.core.plan.names import NamedState, NamedTensors, RowKeys
from trainprobe.core.plan.reading import Reading, Recipes
from trainprobe.core.plan.record import GradientRead, StepRecord
from trainprobe.core.selection import Selection, matches
from trainprobe.core.source import AdamConstants, Sampling, Signal, Source
from trainprobe.core.text import storable

_recipe, _samples = attrgetter("recipe"), attrgetter("samples")


@dataclass(frozen=True)
class Reporting:
    """The callbacks that take a step's logged values and omissions."""

    log: Callable[[StepRecord, Mapping[str, Any]], None]
    omit: Callable[[str, str], None]  # a name, and why its row is missing


class Moment:
    """The state that all monitors share at one point of a step. Each kind of tensor is looked up only if one asks."""

    record: StepRecord
    read: GradientRead | None = None  # the read of the gradients that the results belong to
    weights: TensorGroup | None = None
    gradients: TensorGroup | None = None
    state: list[TensorGroup] | None = None
    gradients_come_late = False  # whether they can be seen only once the update is over


class Step:
    """The argument of a monitor's methods. docs/extending.md describes the members above `read`.

    The object and its `memory` last for as long as the parameters and settings do. `scratch` lasts for one step.
    """

    step: int
    scratch: dict[str, Any]

    def __init__(
        self,
        monitor: Any,
        selection: Selection,
        source: Source,
        keys: RowKeys,
        recipes: Recipes,
        moment: Moment,
        reporting: Reporting,
    ) -> None:
        self.optimizer, self.source, self.keys, self.params = source.label, source, keys, keys.params
        self.selection, self.moment, self.reporting, self.reader = selection, moment, reporting, source.reader
        self.memory: dict[str, Any] = {}
        self.filters_names = selection.filters_names
        self._recipes, self._kind = recipes, monitor.kind
        # the built-in scopes that it may measure, as they are stored
        self._scopes = {scope: scope for scope in type(monitor).own_scopes}
        self._all_places = all_places(len(self.params.parameters))
        # their places, and which of them pass the filters
        self._places_by_names: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    @property
    def parameters(self) -> NamedTensors:
        return NamedTensors(self.weights(), self.keys, self.reader)

    @property
    def gradients(self) -> NamedTensors:
        return NamedTensors(self.gradient_group(), self.keys, self.reader)

    @property
    def state(self) -> NamedState:
        return NamedState([NamedTensors(group, self.keys, self.reader) for group in self.state_groups()])

    @property
    def skipped(self) -> bool:
        """Whether a loss scaler has skipped the update. On a device, reading this may wait for the device."""
        return bool(self.moment.record.settle().get("skipped"))

    def measure(
        self, scope: str, tensors: Mapping[str, Any] | TensorGroup, sample: Sampling = Sampling.NONE
    ) -> Reading:
        """Give each tensor a row in `stats`, under its name and this scope."""
        if type(tensors) is not TensorGroup:  # else the optimizer has named the scope
            scope = (
                self._scopes[scope]
                if type(scope) is str and scope in self._scopes
                else self._register_custom_scope(scope)
            )
            tensors = tensors.group if type(tensors) is NamedTensors else self._group_from_mapping(scope, tensors)  # type: ignore[arg-type]
        reading = self._recipes.read(tensors, True, sample)
        if reading.recipe.unreadable:
            self._omit_unreadable(reading, scope)
        self.moment.record.stats += ((self.moment.read, scope, reading.recipe, reading.stats),)
        return reading

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Store numbers in this step's row of `steps`, as `probe.log` does."""
        self.reporting.log(self.moment.record, {**(values or {}), **named})

    def read(self, scope: str, group: TensorGroup, stats: bool = True, sample: Sampling = Sampling.NONE) -> Reading:
        """Read tensors without giving them rows. Report those that cannot be read as omissions under this scope."""
        reading = self._recipes.read(group, stats, sample)
        if reading.recipe.unreadable and group.is_by_place:
            self._omit_unreadable(reading, scope)
        return reading

    def readable(self, scope: str, group: TensorGroup) -> TensorGroup:
        """Return the tensors that can be read, and report the others as omissions."""
        unreadable = self.read(scope, group, stats=False).recipe.unreadable
        return group.where(~np.isin(group.places, list(unreadable)))

    def compare(
        self,
        signal: Signal,
        readings: Sequence[Reading],
        rests_on: GradientRead | None = None,
        adam: AdamConstants | None = None,
        mend: Callable[[Any, Lazy[Floats]], Lazy[Floats]] | None = None,
    ) -> None:
        """Compute a signal from the samples of the tensors that all readings have, and add it to the step's record.

        `mend`, if given, takes the places and values and returns corrected values.
        """
        samples = [*map(_samples, readings)]
        for comparison in self._recipes.comparisons((signal, *map(_recipe, readings))):
            values = comparison(samples, adam)
            values = values if mend is None else mend(comparison.places, values)
            self.moment.record.signals += ((rests_on, comparison, values),)

    def add_rows(self, table: str, rows: Lazy[Sequence[Any]]) -> None:
        """Add rows to one of the smaller tables. If `rows` is a function, it is called once the results are on the
        host.
        """
        self.moment.record.rows += ((self.moment.read, table, rows, self._kind),)

    def add_tables(self, tables: Callable[[], Mapping[str, Sequence[Any]]]) -> None:
        """Add rows to several tables. `tables` returns them by table, once the step's results are on the host."""
        self.moment.record.rows += ((self.moment.read, None, tables, self._kind),)

    def weights(self) -> TensorGroup:
        """Return the weights that pass this monitor's filters."""
        if (group := self.moment.weights) is None:
            weights = self.source.optimizer.weights(self.params)
            group = self.moment.weights = TensorGroup(TensorGroup.WEIGHTS, self._all_places, weights)
        return self.chosen(group) if self.filters_names else group

    def gradient_group(self) -> TensorGroup:
        """Return the gradients that pass this monitor's filters."""
        if (group := self.moment.gradients) is None:
            group = self.moment.gradients = self.source.optimizer.gradients(self.params)
        return self.chosen(group) if self.filters_names else group

    def state_groups(self) -> list[TensorGroup]:
        """Return the optimizer state that this monitor's filters take, a group for each scope."""
        if (groups := self.moment.state) is None:
            groups = self.moment.state = self.source.optimizer.state(self.params)
        return [*map(self.chosen, groups)] if self.filters_names else groups

    def layout(self, place: int) -> dict[str, Any]:
        """Return the shape, dtype and other layout facts of the parameter at index `place`."""
        return self.reader.layout(self.params.parameters[place])

    def omit(self, place: int, reason: str) -> None:
        """Report that the parameter at index `place` has no row, and why."""
        self.reporting.omit(self.params.fqns[place].name, reason)

    @property
    def selected(self) -> Flags:
        """For each parameter's place, whether it passes this monitor's filters."""
        return self.keys.selected(self.selection)

    def chosen(self, group: TensorGroup) -> TensorGroup:
        """Return the part of a group that this monitor's filters take. Monitors with the same filters share it."""
        if group.chosen is None or group.chosen[0] != self.selection:
            group.chosen = self.selection, group.where(self.selected[group.places])
        return group.chosen[1]  # type: ignore[no-any-return]

    def _omit_unreadable(self, reading: Reading, scope: str) -> None:
        for place, reason in reading.recipe.unreadable.items():
            if self.selected[place] or place >= len(self.params.parameters):
                self.omit(place, f"{scope} cannot be read: {reason}")

    def _register_custom_scope(self, scope: object) -> str:
        """Validate a user's scope name, list it in the step's `custom_scopes`, and return it as it is stored.

        Without that list, the rules would take an unknown scope for optimizer state.
        """
        if not isinstance(scope, str) or not scope or scope in schema.BUILT_IN_SCOPES:
            raise ValueError(f"measure() needs the name of a scope of its own, and got {scope!r}")
        columns, scope = self.moment.record.columns, storable(scope)
        if scope not in (known := columns.get("custom_scopes", ())):
            columns["custom_scopes"] = *known, scope
        return scope

    def _group_from_mapping(self, scope: str, tensors: Mapping[str, Any]) -> TensorGroup:
        """Turn a dict of named tensors into a `TensorGroup` of those that pass the filters.

        A name that is no parameter's is the monitor's own choice, so only `exclude` applies to it.
        """
        if not isinstance(tensors, Mapping):
            raise TypeError(f"measure() takes a dict from names to tensors, not a {type(tensors).__name__}")
        names, values = tuple(tensors), list(tensors.values())
        for kind in set(map(type, values)):
            if not issubclass(kind, self.reader.tensor_type):
                name = names[list(map(type, values)).index(kind)]
                raise TypeError(f"measure() takes tensors, and {name!r} is a {kind.__name__}; log() takes numbers")
        if names not in self._places_by_names:
            if len(self._places_by_names) > len(self.params.fqns):
                self._places_by_names.clear()
            places = [self.keys.place_of(str(name)) for name in names]
            is_selected = [
                self.selected[place]
                if place < len(self._all_places)
                else not matches([str(name)], self.selection.exclude)
                for place, name in zip(places, names, strict=True)
            ]
            self._places_by_names[names] = np.array(places, np.int64), np.array(is_selected, bool)
        places, is_selected = self._places_by_names[names]
        return TensorGroup(scope, places, values).where(is_selected)
