"""The experiment `generation`: log-probabilities with a cache, and in real rollouts, agree with those of training."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from trainprobe.replay.audit.lab import Lab
from trainprobe.replay.audit.observer import Arguments, ObservedCall, Observer
from trainprobe.replay.audit.sequences import sequences_of
from trainprobe.replay.audit.subject import Mode, Run
from trainprobe.replay.audit.survey import OutputKey, ReadOutput, argument_names, named_arguments
from trainprobe.replay.audit.tensors import Array, distance
from trainprobe.replay.audit.verdicts import Failed, NotChecked

_DECODED = 4  # tokens
_LEAST_MATCHED, _MOST_COMPARED, _LIKELIEST = 3, 64, 32


def _cache_argument(module: Any) -> str | None:
    """Return the name under which a transformers-style model takes and returns its KV cache, or None."""
    names = argument_names(module)
    return next((name for name in ("past_key_values", "cache") if {name, "input_ids", "use_cache"} <= {*names}), None)


class _Decoding(Observer):
    """Runs one sequence whole and then token by token with the KV cache, just before the pass calls the model."""

    def __init__(self, model: Any, tokens: Array) -> None:
        super().__init__()
        self._model, self._tokens, self._has_begun = model, tokens[None], False
        self._collected: dict[tuple[int, int], list[Array]] | None = None
        self.whole: dict[tuple[int, int], list[Array]] = {}  # by module and result, the values at the last positions
        self.cached: dict[tuple[int, int], list[Array]] = {}
        self.modules: dict[int, ObservedCall] = {}

    def around(self, module: Any, function: Callable[..., Any], arguments: Arguments, is_recomputed: bool) -> Any:
        """Run a module call. Before the model's first call, also decode the sequence."""
        if module is self._model and not self._has_begun:
            self._has_begun = True
            with self.ops.without_gradients():
                self._decode(partial(self.ops.tensor, like=named_arguments(module, arguments)["input_ids"]))
        return super().around(module, function, arguments, is_recomputed)

    def _decode(self, to_tensor: Callable[[Array], Any]) -> None:
        """Run the model on the whole sequence, and then decode its last tokens one by one with the cache."""
        tokens, self._collected = self._tokens, self.whole
        self._model(input_ids=to_tensor(tokens), use_cache=False)
        self._collected, start, name = None, tokens.shape[1] - _DECODED, _cache_argument(self._model) or ""
        cache = self._model(input_ids=to_tensor(tokens[:, :start]), use_cache=True)[name]
        if cache is None or getattr(cache, "get_seq_length", lambda: start)() == 0:
            raise NotChecked("the model keeps nothing in its cache")
        self._collected = self.cached
        for end in range(start + 1, tokens.shape[1] + 1):
            inputs = {"input_ids": to_tensor(tokens[:, end - 1 : end]), "attention_mask": to_tensor(np.ones((1, end)))}
            cache = self._model(**inputs | {name: cache}, use_cache=True)[name]
        self._collected = None

    def leave(self, call: ObservedCall, result: Any) -> Any:
        """Keep the module's outputs at the last positions while the sequence is being decoded."""
        length = self._tokens.shape[1] if self._collected is self.whole else 1
        for index, tensor in enumerate(self.ops.floats_in(result)) if self._collected is not None else ():
            if self._collected is not None and tensor.ndim == 3 and tuple(tensor.shape[:2]) == (1, length):
                self.modules[id(call.module)] = call
                self._collected.setdefault((id(call.module), index), []).extend(self.ops.array(tensor[0, -_DECODED:]))
        return result


def the_cache_changes_nothing(lab: Lab) -> str:
    """Check that decoding with the KV cache gives the same module outputs as a pass over the whole sequence."""
    sequences, calls = sequences_of(lab), [call for root in lab.survey.outside.children for call in root.within()]
    model = next((call.module for call in calls if _cache_argument(call.module)), None)
    tokens = np.zeros(0)
    if (
        sequences is not None
        and sequences.is_causal
        and sequences.input.name == "input_ids"
        and not lab.notes.sees_the_future
    ):
        masks = (model_input.values for model_input in lab.survey.inputs if model_input.name == "attention_mask")
        is_real = next(
            (mask != 0 for mask in masks if mask.shape == sequences.values.shape), np.ones(sequences.values.shape, bool)
        )
        tokens = sequences.values[(row := is_real.sum(1).argmax())][is_real[row]]
    if not all(lab.share(model is not None and len(tokens) > _DECODED + 1)):
        raise NotChecked(
            "the model is no causal one that takes a cache as those of transformers do, or its sequences are too short"
        )
    lab.run_at_once(Run(mode=Mode.EVALUATION, observer=(decoding := _Decoding(model, tokens))))
    errors = {
        key: float(np.median(list(map(distance, rows, decoding.cached[key]))))
        for key, rows in decoding.whole.items()
        if len(decoding.cached.get(key, ())) == len(rows)
    }
    if not errors:
        raise NotChecked("the model has no result for each position")
    limit, last = 5 * lab.rounding if lab.is_coarse else lab.rounding, list(errors.values())[-1]
    first = next((key for key, error in errors.items() if error > limit), None)
    if first is None or last <= limit / 10:
        return f"in the last {_DECODED} of {len(tokens)} tokens, the cache changes the results by {last:.2g}"
    call = decoding.modules[first[0]]
    if any(surveyed.is_near_a_choice for surveyed in lab.survey.calls if surveyed.module is call.module):
        return f"{lab.words_for(call.module)} routes a single token otherwise than a batch, as expert capacity does"
    module = (
        call.module
        if call.children or call.parent is None or "Rotary" in type(call.module).__name__
        else call.parent.module
    )
    raise Failed(
        f"with the cache, {lab.words_for(module)} gives other results than in training, by {errors[first]:.2g} "
        f"of their norm. At the model's end they differ by {last:.2g}",
        "Check the positions and the mask of a decoded token, and what is written into the cache.",
        lab.name_of(module),
        difference=errors[first],
    )


class _LogitRows(Observer):
    """Keeps the chosen rows of one module output, the logits, and of its gradient."""

    def __init__(self, key: OutputKey, rows: Array) -> None:
        super().__init__()
        self._key, self._rows = key, rows.tolist()
        self.values = self.gradient = np.zeros(0)

    def leave(self, call: ObservedCall, result: Any) -> Any:
        """Keep the chosen rows of the logits if this call makes them, and hook their gradient."""
        if call.key == self._key[0]:
            self.values = self._rows_of(logits := self.ops.floats_in(result)[self._key[1]])
            self.ops.on_gradient(logits, lambda gradient: setattr(self, "gradient", self._rows_of(gradient)))
        return result

    def _rows_of(self, tensor: Any) -> Array:
        """Return the chosen rows of the tensor as a float64 array."""
        return self.ops.array(tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 2 else 1)[self._rows]).astype(
            np.float64
        )


def _fitted_slope(along: Array, values: Array, counts: Array) -> float:
    """Return the least-squares slope of `values` against `along` where `counts` is true, with an offset per row."""
    centred = [np.where(counts, rows - np.mean(rows, 1, where=counts, keepdims=True), 0) for rows in (along, values)]
    return float((centred[0] * centred[1]).sum() / max((centred[0] ** 2).sum(), 1e-300))


def _training_temperature(logits: _LogitRows) -> float:
    """Estimate the temperature that the loss applies to the logits, from their gradient.

    Away from the target, the gradient of a log-probability is the softmax at that temperature.
    """
    columns = np.argsort(-np.abs(logits.gradient), axis=1)[:, 1:_LIKELIEST]
    values, gradient_sizes = (np.take_along_axis(rows, columns, 1) for rows in (logits.values, np.abs(logits.gradient)))
    return 1 / _fitted_slope(values, np.log(gradient_sizes), gradient_sizes > 0)


def _match_draws(lab: Lab, targets: Array, counts: Array) -> list[tuple[int, int, int, int]]:
    """Match trained tokens to recorded samplings, and return the sequence, position, draw and row of some matches."""
    drawn = [lab.ops.array(draws.tokens).reshape(-1) for draws in lab.subject.draws]
    matches = []
    for sequence, flags in enumerate(counts):
        positions = np.flatnonzero(flags)
        tokens, fits = targets[sequence, positions], []
        for start in range(len(drawn) - _LEAST_MATCHED + 1) if len(tokens) >= _LEAST_MATCHED else ():
            rows = np.arange(len(drawn[start]))
            for token, draw in zip(tokens, drawn[start:], strict=False):
                if not len(rows := rows[draw[rows] == token] if len(draw) == len(drawn[start]) else rows[:0]):
                    break
            fits += [(start, row) for row in rows.tolist()]
        if len(fits) == 1:
            ((start, row),) = fits
            matches += [
                (sequence, position, start + i, row)
                for i, position in enumerate(positions[: len(drawn) - start].tolist())
            ]
    return matches[:: len(matches) // _MOST_COMPARED + 1]


def _trained_tokens(lab: Lab) -> tuple[ReadOutput, Array, Array]:
    """Return the logits or log-probabilities that the loss reads, and each position's target token and gradient."""
    sequences = sequences_of(lab)
    for read in lab.survey.reads if sequences is not None and sequences.are_tokens and sequences.axis == 1 else ():
        sequence_count, length = sequences.values.shape  # type: ignore[union-attr]
        if len(read.shape) == 3 and read.shape[0] == sequence_count and 1 < read.shape[1] <= length:
            return read, read.pulled.reshape(read.shape[:2]), read.pull.reshape(read.shape[:2])
        # A fused head gives one log-probability for each position.
        if len(read.shape) == 2 and read.shape[0] == sequence_count and 1 < read.shape[1] < length:
            lab.run(Run(observer=(scores := _LogitRows(read.key, np.arange(math.prod(read.shape)))), backward=True))
            return read, sequences.values[:, -read.shape[1] :], scores.gradient.reshape(read.shape)  # type: ignore[union-attr]
    raise NotChecked("the loss reads no logits of sequences")


def rollouts_match_training(lab: Lab) -> str:
    """Check that the rollouts were sampled from the policy being trained, at the temperature that the loss uses."""
    if not lab.subject.draws:
        raise NotChecked("no tokens were sampled with torch.multinomial in this process since the last step")
    read, targets, gradients = _trained_tokens(lab)
    if not (matches := _match_draws(lab, targets, gradients != 0)):
        raise NotChecked("the trained tokens are not those that were seen to be sampled")
    sequences, positions = np.array(matches)[:, :2].T
    if (gradients >= 0).all() or (gradients <= 0).all():
        raise NotChecked("the sampled tokens are imitated and not weighed by advantages, so any policy may draw them")
    rows, draw_rows = (
        sequences * read.shape[1] + positions,
        [(lab.subject.draws[draw], row) for *_, draw, row in matches],
    )
    lab.run(Run(mode=Mode.EVALUATION, observer=(steady := _LogitRows(read.key, rows))))
    if len(read.shape) == 2:
        sampled = np.array([lab.ops.array(draw.own_probabilities[row]) for draw, row in draw_rows], np.float64)
        if not sampled.any() or (steady.values > 0).any():
            raise NotChecked("the loss reads no logits, and its log-probabilities cannot be set beside cut-off ones")
        gap = float(np.median(np.abs(np.log(sampled) - steady.values[:, 0])[sampled > 0]))
        return _judge_gap(gap, 5 * lab.rounding + 0.02, len(matches), "policy, or at another temperature,")
    lab.run(Run(observer=(trained := _LogitRows(read.key, rows)), backward=True))
    candidates = np.array([lab.ops.array(draw.candidates[row]) for draw, row in draw_rows])
    sampled = np.array([lab.ops.array(draw.probabilities[row]) for draw, row in draw_rows], np.float64)
    logits, is_possible = np.take_along_axis(steady.values, candidates, 1), sampled > 0  # top-k and top-p cut the rest
    if not (has_a_choice := is_possible.sum(1) > 1).any():
        raise NotChecked("the sampler had only one token to choose from")
    sampling, training = 1 / _fitted_slope(logits, np.log(sampled), is_possible), _training_temperature(trained)
    gaps = np.where(is_possible, np.log(sampled) - logits / sampling, np.nan)
    limit = 5 * lab.rounding * max(1.0, float(np.abs(logits).mean()) / abs(sampling)) + 0.02
    words = _judge_gap(float(np.median(np.nanstd(gaps[has_a_choice], axis=1))), limit, len(matches), "policy")
    if not 0.95 < sampling / training < 1.05:
        raise Failed(
            f"the rollouts were sampled at temperature {sampling:.2g}, but the loss takes their log-probabilities at "
            f"temperature {training:.2g}",
            "Divide the logits by the sampling temperature in the loss too.",
            sampling=sampling,
            training=training,
        )
    return f"{words}, at temperature {sampling:.2g}"


def _judge_gap(gap: float, limit: float, tokens: int, other: str) -> str:
    """Raise Failed if sampled and trained log-probabilities differ by more than `limit`, else return passing words."""
    if gap > limit:
        raise Failed(
            f"the rollouts were sampled from another {other} than the one that is trained: over {tokens} tokens, "
            f"log-probabilities differ by {gap:.2g}, where rounding allows {limit:.2g}",
            "Check that the sampler has the trained weights and adapters, and the same positions, mask and dropout.",
            gap=gap,
        )
    return f"over {tokens} sampled tokens, log-probabilities agree within {gap:.2g}"
