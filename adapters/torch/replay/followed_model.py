"""The parameters and modules of all the optimizers whose passes a replayer keeps."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.torch.replay.model_state import has_generator
from trainprobe.core.parameters import same_objects
from trainprobe.core.source import Source


class FollowedModel:
    """A cached view of the parameters, modules and devices of all recorded optimizers' models."""

    def __init__(self, sources: Callable[[], Sequence[Source]]) -> None:
        self._sources = sources
        self._lists: list[Any] = []
        self.parameters: list[Any] = []
        self.ids: set[int] = set()  # the parameters' ids
        self.modules: list[Any] = []  # replaced when the model changes
        self.sharded: Any = None  # one of its DTensors
        self.devices: tuple[str, ...] = ("cpu",)  # those with a random generator
        self.is_sequence_first = False

    @property
    def shards(self) -> bool:
        """Whether the model has sharded parameters, which are DTensors."""
        return self.sharded is not None

    def refresh(self) -> bool:
        """Update the cached parameters, modules and devices, and return whether the parameters have changed."""
        views = [cast(CatalogView, source.model) for source in self._sources()]
        lists = [view.latest or view.parameters() for view in views]
        if has_changed := not same_objects(lists, self._lists):
            self.parameters = [parameter for listed in lists for parameter in listed.parameters]
            self.ids = set(map(id, self.parameters))
            self.sharded = next((tensor for tensor in self.parameters if hasattr(tensor, "placements")), None)
            self.modules = [module for view in views for module in view.catalog.all_modules()]
            self.is_sequence_first = any(vars(module).get("batch_first") is False for module in self.modules)
            self._lists = lists
        if has_changed or (self.parameters and str(self.parameters[0].device) not in self.devices):  # it has moved
            devices = {"cpu", *(str(tensor.device) for tensor in self.parameters)}
            self.devices = tuple(filter(has_generator, sorted(devices)))
        return has_changed

    def last_with_gradient(self, labels: Collection[str]) -> Any:
        """Return the last parameter that has a gradient, or None. With `labels`, look only in those optimizers."""
        parameters, sources = self.parameters, self._sources()
        if labels and len(labels) < len(sources):
            groups = (group for source in sources if source.label in labels for group in source.optimizer.groups())
            parameters = [tensor for group in groups for tensor in group]
        return next((tensor for tensor in reversed(parameters) if tensor.is_leaf and tensor.grad is not None), None)

    def modules_of_others(self, labels: Collection[str], called: Iterable[Any]) -> set[int]:
        """Return the ids of the modules that only optimizers with other labels train, less those within `called`."""
        own_weights, other_weights = set[int](), set[int]()
        for source in self._sources():
            weight_ids = (id(tensor) for group in source.optimizer.groups() for tensor in group)
            (own_weights if source.label in labels else other_weights).update(weight_ids)
        foreign = set[int]()
        for module in self.modules if other_weights - own_weights else ():
            if (
                id(module) not in foreign
                and (ids := set(map(id, module.parameters()))) & other_weights
                and not ids & own_weights
            ):
                foreign.update(map(id, module.modules()))
        return foreign - {id(inner) for module in called for inner in module.modules()}
