"""Sketching what PyTorch's modules compute, and seeing which tokens are sampled, in a step that is audited."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from trainprobe.adapters.torch import _compat, patches
from trainprobe.adapters.torch.autograd.calls import Watcher, watch
from trainprobe.adapters.torch.device.arrays import capturing
from trainprobe.adapters.torch.replay.audit.ops import OPS
from trainprobe.core.interrupts import own_faults
from trainprobe.core.pause import PAUSE
from trainprobe.replay.audit.witness import Draws, Sightings, Witness, first_elements

_MOST_DRAWS, _LIKELIEST = 256, 32


class _Thread(threading.local):
    """The outermost module call that is being sketched in this thread."""

    module: Any = None  # the module that the program has called, while it runs
    sightings: Sightings | None = None


class ModuleWitness:
    """Sketches the outputs of all modules and the gradients of the weights.

    The tape says when the program's call of a module begins and ends. This class sees the calls within that one.
    """

    def __init__(self, of_replays: bool = False) -> None:
        self._of_replays = of_replays
        self._witness, self._thread, self.is_on = Witness(OPS), _Thread(), False
        self.take_gradients = self._witness.take_gradients

    def install(self, undo: ExitStack, parameters: Iterable[Any]) -> None:
        """Hook module calls and the parameters' gradients, until `undo` closes."""
        undo.callback(watch(Watcher.of(self._watched, _enter, torch.compiler.disable(self._leave))))
        take = torch.compiler.disable(self._weight_gradient)
        for parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf and not hasattr(parameter, "placements"):
                undo.callback(_compat.drop_empty_hook_tables, parameter)
                undo.callback(patches.WITNESS_HOOK.apply(parameter, partial(take, id(parameter))))
        undo.callback(self.take_gradients)
        undo.callback(setattr, self, "is_on", False)
        self.is_on = True

    def _weight_gradient(self, owner: int, gradient: Any) -> None:
        """Sketch the gradient of the weight with the id `owner`, if it comes from the kind of pass being watched."""
        try:
            if PAUSE.is_on == self._of_replays and not capturing():
                self._witness.gradient(owner, gradient)
        except own_faults():  # such as a lack of memory. The audit then compares less
            return

    def begin(self, module: Any) -> Sightings:
        """Start sketching within an outermost module call, and return the `Sightings` that collects the sketches."""
        sightings = Sightings(weights=first_elements(OPS, [*module.parameters()]))
        self._thread.module, self._thread.sightings = module, sightings
        return sightings

    def end(self, result: Any) -> None:
        """Sketch the result of the outermost module call, and stop sketching."""
        self._leave(self._thread.module, result)
        self._thread.module = self._thread.sightings = None

    def _watched(self, module: Any) -> Any:
        """Return the module if it is called within the outermost call being sketched, else None."""
        return None if self._thread.sightings is None or module is self._thread.module else module

    def _leave(self, module: Any, result: Any) -> None:
        """Add sketches of a module's result to the current sightings."""
        try:
            if self._thread.sightings is not None and _compat.is_first_run():
                self._thread.sightings.outputs += self._witness.outputs(module, result)
        except own_faults():  # the audit then compares less
            return


def _enter(module: Any, args: Any, kwargs: Any) -> Any:
    """Return the module unchanged, so that the watcher passes it on to `_leave`."""
    return module


class DrawWitness:
    """Records which tokens `torch.multinomial` samples, and with what probabilities."""

    def __init__(self) -> None:
        self.draws: list[Draws] = []

    def install(self, undo: ExitStack) -> None:
        """Patch `torch.multinomial` to record its draws, until `undo` closes."""
        self._record_uncompiled = torch.compiler.disable(self._record_draw)
        undo.callback(patches.SAMPLING.apply(self._around_sampling))
        undo.callback(self.draws.clear)

    def _around_sampling(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Sample the tokens, and record the draw unless the call is being compiled."""
        tokens = call(*args, **kwargs)
        if args and not _compat.is_compiling():
            self._record_uncompiled(args[0], tokens)
        return tokens

    def _record_draw(self, weights: Any, tokens: Any) -> None:
        """Keep the sampled tokens with their probabilities, and the likeliest candidates of each row."""
        if PAUSE.is_on or len(self.draws) >= _MOST_DRAWS or capturing() or not _compat.is_first_run():
            return
        try:
            with OPS.quietly(), torch.no_grad():
                if len(rows := weights.reshape(-1, weights.shape[-1])) == tokens.numel():
                    probabilities, candidates = rows.topk(min(_LIKELIEST, rows.shape[1]))
                    drawn_probabilities = (
                        rows.gather(1, tokens.reshape(-1, 1)).squeeze(1) / rows.sum(1) * (rows.amin(1) > 0)
                    )
                    self.draws.append(Draws(tokens.clone(), candidates, probabilities, drawn_probabilities))
        except own_faults():  # the audit then compares less
            return
