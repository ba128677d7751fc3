"""Finding the engine that an optimizer belongs to."""

from typing import Any

from trainprobe.adapters.common.heap import all_objects
from trainprobe.adapters.torch.distributed.deepspeed import HalfPrecision, Zero, Zero3
from trainprobe.adapters.torch.distributed.engine import TrainingEngine
from trainprobe.adapters.torch.distributed.megatron import Megatron

ENGINES: tuple[type[TrainingEngine], ...] = Zero, Zero3, HalfPrecision, Megatron


def engine_of(optimizer: Any) -> TrainingEngine | None:
    """Return the `TrainingEngine` for a DeepSpeed or Megatron optimizer, and None for any other."""
    return next(
        (engine_class(optimizer) for engine_class in ENGINES if isinstance(optimizer, engine_class.loaded_classes())),
        None,
    )


def outermost(optimizer: Any) -> Any:
    """Return the outermost DeepSpeed or Megatron optimizer that wraps `optimizer`, or else `optimizer` itself."""
    classes = tuple(optimizer_class for engine_class in ENGINES for optimizer_class in engine_class.loaded_classes())
    if optimizer is None or not classes or isinstance(optimizer, classes):
        return optimizer
    engines = (engine_of(other) for other in all_objects([optimizer]) if issubclass(type(other), classes))
    wrapping = [engine for engine in engines if engine and any(inner is optimizer for inner in engine.inner())]
    return max(wrapping, key=lambda engine: len(engine.inner())).optimizer if wrapping else optimizer
