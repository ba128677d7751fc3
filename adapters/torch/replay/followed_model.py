"""The parameters and modules of all the optimizers whose passes a replayer keeps."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

from trainprobe.adapters.common.catalog import CatalogView
from trainprobe.adapters.torch.replay.model_state import has_generator
from trainprobe.core.parameters import same_objects
from trainprobe.core.source import Source


class FollowedModel:
    def __init__(self, sources: Callable[[], Sequence[Source]]) -> None:
        self._sources = sources
        self._lists: list[Any] = []
        self.parameters: list[Any] = []
        self.ids: set[int] = set()  # of those
        self.modules: list[Any] = []  # replaced when the model changes
        self.sharded: Any = None  # one of its DTensors
        self.devices: tuple[str, ...] = ("cpu",)  # those with a random generator
        self.is_sequence_first = False

    @property
    def shards(self) -> bool:
        return self.sharded is not None

    def refresh(self) -> bool:
        """Return whether the parameters are other ones than before."""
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
        """Return a parameter that has one, of the optimizers with those labels if there are several."""
        parameters, sources = self.parameters, self._sources()
        if labels and len(labels) < len(sources):
            groups = (group for source in sources if source.label in labels for group in source.optimizer.groups())
            parameters = [tensor for group in groups for tensor in group]
        return next((tensor for tensor in reversed(parameters) if tensor.is_leaf and tensor.grad is not None), None)

    def modules_of_others(self, labels: Collection[str], called: Iterable[Any]) -> set[int]:
        """Return the ids of the modules that only optimizers with other labels train, less those within `called`."""
        ours, theirs = set[int](), set[int]()
        for source in self._sources():
            held = (id(tensor) for group in source.optimizer.groups() for tensor in group)
            (ours if source.label in labels else theirs).update(held)
        foreign = set[int]()
        for module in self.modules if theirs - ours else ():
            if id(module) not in foreign and (ids := set(map(id, module.parameters()))) & theirs and not ids & ours:
                foreign.update(map(id, module.modules()))
        return foreign - {id(inner) for module in called for inner in module.modules()}
