"""The callback for Lightning's `Trainer`, under either of the names that Lightning is installed by."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trainprobe.adapters.torch import _compat, patches
from trainprobe.api.callback import TrainerCallback

__all__ = ["ProbeCallback"]
_TRAINER_SETTINGS = "precision", "accumulate_grad_batches", "gradient_clip_val", "max_epochs", "max_steps"


def _bases() -> tuple[type, ...]:
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not names:
        names = ["lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"]
    return tuple(importlib.import_module(name).Callback for name in names)


class _Reduction:
    """One name's values over the batches of a step."""

    def __init__(self, reduce_fx: Any = "mean") -> None:
        self._kind = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
        self._total: Any = None
        self._count = 0

    def add(self, value: Any) -> None:
        if not self._count:
            self._total = value
        elif self._kind in ("min", "max"):
            self._total = getattr(self._total, f"{self._kind}imum")(value)
        else:
            self._total = self._total + value
        self._count += 1

    @property
    def value(self) -> Any:
        return self._total if self._count == 1 or self._kind in ("min", "max", "sum") else self._total / self._count


class _ManualLosses:
    """What was sent backward under manual optimization, summed by the optimizers whose gradients it reached."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._sums: dict[frozenset[int], Any] = {}
        self._stepped: set[int] = set()  # since the last backward pass

    def _gradient_versions(self) -> list[list[tuple[int, int]]]:
        held = ([p.grad for group in one.param_groups for p in group["params"]] for one in self._optimizers)
        return [[(id(grad), _compat.version(grad)) for grad in some if grad is not None] for some in held]

    @contextlib.contextmanager
    def backward(self, loss: Any) -> Iterator[None]:
        value, before = loss.detach().reshape(()).clone(), self._gradient_versions() if self._optimizers[1:] else None
        yield
        reached = frozenset([0])
        if before is not None:
            reached = frozenset(i for i, now in enumerate(self._gradient_versions()) if now != before[i])
        # A GAN's generator loss also reaches the discriminator, which is cleared before its own.
        self._sums = {key: total for key, total in self._sums.items() if key.isdisjoint(self._stepped)}
        self._sums[reached] = self._sums[reached] + value if reached in self._sums else value
        self._stepped.clear()

    def of_step(self, index: int) -> dict[str, Any]:
        self._stepped.add(index)
        losses = [total for key, total in self._sums.items() if index in key]
        return {"loss": sum(losses)} if losses else {}


class _Pending:
    """What the module has logged that no step has taken yet."""

    def __init__(self, optimizers: Sequence[Any] = ()) -> None:
        self.steps_ended = 0
        self.loss: _Reduction | None = None  # as `training_step` returned it
        self.logged: dict[str, _Reduction] = {}
        self.by_epoch: dict[bool, set[str]] = {}  # in training and not, the names that get a value only at the end
        self.training_names = {"loss"}
        self.manual = _ManualLosses(optimizers)
        self.after_step = False  # whether a step has ended, and no work on the next has begun


class ProbeCallback(TrainerCallback, *_bases()):  # type: ignore[misc]
    """Records into `default_root_dir/trainprobe` unless `out` is given."""

    _pending = _Pending()  # for the hooks of a sanity check, which come before training starts

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_pending"}

    def on_train_start(self, trainer: Any, module: Any) -> None:
        session = self._start(
            module,
            list(trainer.optimizers) or None,
            out=Path(trainer.default_root_dir, "trainprobe"),
            # With several optimizers, `global_step` counts the steps of them all.
            first_step=trainer.global_step if len(trainer.optimizers) == 1 else None,
        )
        pending = self._pending = _Pending(trainer.optimizers)
        if session is None:
            return
        for logger in trainer.loggers:
            if any(kind.__name__ == "MLFlowLogger" for kind in type(logger).__mro__) and trainer.is_global_zero:
                self._use_mlflow_run(logger.run_id, logger.experiment)
        own = {name: getattr(trainer, name, None) for name in _TRAINER_SETTINGS}
        session.describe_trainer({**own, "strategy": type(trainer.strategy).__name__, "hparams": module.hparams})

        def around_log(call: Callable[..., Any], results: Any, hook: str, name: str, value: Any, **named: Any) -> None:
            call(results, hook, name, value, **named)
            if results is _compat.lightning_results(trainer):
                self._on_log(bool(trainer.training), name, value, named.get("reduce_fx"))

        def around_backward(call: Callable[..., Any], strategy: Any, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_ours = strategy is trainer.strategy and loss.numel() == 1
            with pending.manual.backward(loss) if is_ours else contextlib.nullcontext():
                return call(strategy, loss, *args, **kwargs)

        self._until_stop(session, patches.LIGHTNING_LOG.apply(torch.compiler.disable(around_log), trainer))
        if not module.automatic_optimization:
            self._until_stop(session, patches.LIGHTNING_BACKWARD.apply(around_backward, trainer))
            session.supply(lambda label: pending.manual.of_step(int(label)))

    def _on_log(self, training: bool, name: str, value: Any, reduce_fx: Any) -> None:
        pending, value = self._pending, _compat.last_batch_value(value)
        if training:
            pending.training_names.add(name)
        if value is None or not training:
            pending.by_epoch.setdefault(training, set()).add(name)
        elif pending.after_step:
            self._report(None, {"trainer_loss" if name == "loss" else name: value})
        elif hasattr(value, "detach"):
            pending.logged.setdefault(name, _Reduction(reduce_fx)).add(value.detach())

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._report_epoch(trainer, training=True)
        self._pending.after_step = False

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._pending.after_step = False

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        pending, loss = self._pending, outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None and self._session is not None:
            pending.loss = pending.loss or _Reduction()
            pending.loss.add(loss.detach() if hasattr(loss, "detach") else loss)
        # Not by `global_step`, which stands still if the module steps its optimizers without Lightning's wrappers.
        if self._session is None or pending.steps_ended == self._session.steps_ended:
            return
        values = {name: reduction.value for name, reduction in pending.logged.items()}
        if pending.loss is not None:
            if "loss" in values:
                values["trainer_loss"] = values["loss"]
            # Lightning has divided each loss by the length of a full window.
            values["loss"] = pending.loss.value * trainer.accumulate_grad_batches
        pending.steps_ended, pending.loss, pending.logged, pending.after_step = (
            self._session.steps_ended,
            None,
            {},
            True,
        )
        self._report(trainer.global_step, values)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._report_epoch(trainer, training=False)

    def _report_epoch(self, trainer: Any, training: bool) -> None:
        if names := self._pending.by_epoch.pop(training, None):
            found = _compat.lightning_metrics(trainer).items()
            ours = {key: value for key, value in found if {key, re.sub(r"/dataloader_idx_\d+$", "", key)} & names}
            taken, prefix = ({"loss"}, "trainer_") if training else (self._pending.training_names, "eval_")
            self._report(None, {prefix * (key in taken) + key: value for key, value in ours.items()})

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._report_epoch(trainer, training=True)
        self._stop()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._stop()
