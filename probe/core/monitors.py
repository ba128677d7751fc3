"""The abstract monitors. A framework's subclass says where the tensors are, and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from trainprobe.core.batch import Floats
from trainprobe.core.errors import SettingsError
from trainprobe.core.filters import check_filters
from trainprobe.core.lazy import Lazy
from trainprobe.core.memory_sink import MemorySink
from trainprobe.core.protocols import Found, Roster, Source
from trainprobe.core.session import Session
from trainprobe.core.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

M = TypeVar("M", bound="Monitor")


class Monitor(ABC):
    """Finds one kind of tensor for a probe. It also works alone, and then keeps its rows in memory."""

    kind: ClassVar[str]
    _table: ClassVar[str] = "stats"

    def __init__(self, model: Any = None, optimizer: Any = None, **settings: Any) -> None:
        for name in sorted(settings.keys() & {"out", "format", "monitors", "ranks", "rules", "on_finding", "escalate"}):
            raise SettingsError(f"setting {name!r} belongs to attach(): a monitor alone keeps its rows in memory")
        self._model, self._optimizer = model, optimizer
        given = Settings.of(settings.pop("config", None), settings | {"monitors": self.kind})
        self._settings = replace(given, origin=None)
        self._sink = MemorySink()
        self._session: Session | None = None

    def start(self: M) -> M:
        """Record from the next step on. Does nothing if the monitor is running."""
        if self._session is None:
            sources = self._sources(self._model, self._optimizer, self._settings)
            for source in sources:
                source.monitors = {**source.monitors, self.kind: self}
            check_filters(self._settings, sources)
            session = Session(self._settings, self._sink)
            session.start(sources)
            self._session = session
        return self

    def collect(self) -> "pd.DataFrame":
        """Its rows since the last call."""
        if self._session is not None:
            self._session.flush()
        return self._sink.take(self._table)

    def stop(self) -> None:
        """Remove the monitor from the optimizer. Its rows can still be collected."""
        session, self._session = self._session, None
        if session is not None:
            session.stop()

    def __enter__(self: M) -> M:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @abstractmethod
    def _sources(self, model: Any, optimizer: Any, settings: Settings) -> list[Source]: ...


class ParamMonitor(Monitor):
    """Parameters before and after each step: the scopes `param_pre` and `param_post`."""

    kind = "param"

    @abstractmethod
    def parameters(self, source: Any, roster: Roster) -> list[Any]:
        """The values of the roster's parameters, in its order."""


class GradMonitor(Monitor):
    """Gradients as the optimizer uses them: the scope `grad`."""

    kind = "grad"

    @abstractmethod
    def gradients(self, source: Any, roster: Roster) -> Found:
        """The gradients that exist now, with the loss scale that is still in them as the divisor."""


class OptimizerMonitor(Monitor):
    """Optimizer state after each step: `exp_avg`, `exp_avg_sq`, and any other tensor under its own key."""

    kind = "optimizer"

    @abstractmethod
    def state(self, source: Any, roster: Roster) -> list[Found]: ...

    @abstractmethod
    def momentum(self, source: Any, roster: Roster) -> Found:
        """The running average of each gradient."""

    @abstractmethod
    def maximises(self, source: Any) -> list[bool]:
        """For each group, whether its momentum is that of the negated gradient."""

    @abstractmethod
    def adam_constants(self, source: Any, roster: Roster) -> Lazy[Floats]:
        """Rows of 1-beta1^t, 1-beta2^t and epsilon, with NaN for a parameter that Adam does not update."""


class ActivationMonitor(Monitor):
    """What goes into and comes out of each module: `input`, `output`, `grad_input` and `grad_output`."""

    kind = "activation"


class LocalGradMonitor(Monitor):
    """Each backward pass's own gradients, before accumulation and reduction: the scope `local_grad`."""

    kind = "local_grad"


class HistogramMonitor(Monitor):
    """The table `histograms`, of the tensors that the three default monitors find."""

    kind, _table = "histogram", "histograms"


class SpectralMonitor(Monitor):
    """The table `spectra`."""

    kind, _table = "spectral", "spectra"


class AttentionMonitor(Monitor):
    """The table `attention`."""

    kind, _table = "attention", "attention"
