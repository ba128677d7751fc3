"""One step as rules see it: an array for each statistic, indexed by tensor. A tensor's index is called its place."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.core import schema
from trainprobe.core.arrays import Flags, Floats, Int32s, Int64s
from trainprobe.core.earlier import EarlierRun
from trainprobe.core.monitors.registry import TENSOR_MONITORS
from trainprobe.core.schema.arrow import Encoder
from trainprobe.core.schema.batch import StepBatch, Vocabulary
from trainprobe.core.schema.data import BatchRow, LossRow
from trainprobe.core.schema.findings import Finding
from trainprobe.core.schema.steps import StepRow
from trainprobe.core.schema.tables import conform, with_rank
from trainprobe.core.schema.tensors import TensorRow
from trainprobe.rules.calls import model_calls
from trainprobe.rules.resting import CompletedBatch

if TYPE_CHECKING:
    import pandas as pd

_PRECISION = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_POSITIONAL_NAME = re.compile(r"group\d+\.param\d+")
_NAN_BITS = np.array(np.nan).view(np.int64)


def monitors_of(row: StepRow) -> tuple[str, ...]:
    """Return the names of the monitors that recorded a step, or the tensor monitors if its row does not say."""
    return TENSOR_MONITORS if row.monitors is None else tuple(row.monitors)


class Tensors:
    """The parameters seen in one optimizer's steps. Each keeps its index (place), and new ones are appended."""

    def __init__(self, vocabulary: Vocabulary, rows: Sequence[TensorRow] = ()) -> None:
        self.vocabulary = vocabulary
        self.rows = list({(row.vpp_stage, row.name): row for row in rows}.values())
        self.names = [row.name for row in self.rows]
        self.group = np.array([-1 if row.group is None else row.group for row in self.rows], np.int64)
        self.trainable = np.array([row.trainable for row in self.rows], bool)
        # `held` marks the parameters in the optimizer. With no optimizer, a manual step is assumed to update all
        # trainable ones.
        self.held: Flags = self.group >= 0 if (self.group >= 0).any() else self.trainable
        self.holds_only_frozen = bool((self.group >= 0).any() and not (self.held & self.trainable).any())
        shapes = [row.full_shape or row.shape for row in self.rows]
        self.matrix = np.array([sum(size > 1 for size in shape) > 1 or len(shape) == 2 for shape in shapes], bool)
        self.fan_in = np.array([max(math.prod(shape[1:]), 1) for shape in shapes], np.float64)
        self.precision = np.array([_PRECISION.get(row.dtype, np.nan) for row in self.rows], np.float64)
        # Parameters that are not the model's own are named by position. A master copy has such a name as its alias.
        self.unnamed = np.array(
            [any(map(_POSITIONAL_NAME.fullmatch, (row.name, *(row.aliases or ())))) for row in self.rows], bool
        )
        self._places = {(row.vpp_stage, vocabulary.names.code(row.name)): i for i, row in enumerate(self.rows)}
        self._located: dict[int, tuple[Int32s, dict[int, tuple[Any, Any]]]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def kinds(self) -> Int64s:
        """Return a group id for each tensor. Names that differ only in digits, as experts' or heads' do, share one."""
        return np.unique([re.sub(r"\d+", "#", name) for name in self.names], return_inverse=True)[1]

    @cached_property
    def layers(self) -> Int64s:
        """Return a layer id for each tensor. Parameters of the same module share one."""
        return np.unique([name.rpartition(".")[0] for name in self.names], return_inverse=True)[1]

    @cached_property
    def experts(self) -> Flags:
        """Return a mask of the tensors that have "expert" in their name."""
        return np.array(["expert" in name.lower() for name in self.names], bool)

    def place_of(self, vpp_stage: int, name: str) -> int | None:
        """Return the index of the named tensor in the per-tensor arrays, or None if it is unknown."""
        return self._places.get((vpp_stage, self.vocabulary.names.code(name)))

    def locate(self, keys: Int32s) -> dict[int, tuple[Any, Any]]:
        """Return, for each scope code in a step's row keys, the indices of its rows and the places of their tensors.

        A scope with all tensors in order gets a slice and None. The result is cached, since most steps repeat the keys.
        """
        cached = self._located.get(len(keys))
        if cached is None or not (cached[0] is keys or np.array_equal(cached[0], keys)):
            places = np.array([self._places.get(key, -1) for key in zip(*keys[:2].tolist(), strict=True)], np.int64)
            scopes = keys[2] if len(keys) > 2 else np.zeros(len(places), np.int32)
            by_scope: dict[int, tuple[Any, Any]] = {}
            for scope in dict.fromkeys(scopes.tolist()):
                rows = np.flatnonzero((scopes == scope) & (places >= 0))
                is_complete = len(rows) == len(self) > 0 and (places[rows] == rows - rows[0]).all()
                by_scope[scope] = (slice(rows[0], rows[-1] + 1), None) if is_complete else (rows, places[rows])
            cached = self._located[len(keys)] = keys, by_scope
        return cached[1]

    def scatter(self, values: NDArray[Any], where: tuple[Any, Any] | None, absent: Any) -> NDArray[Any]:
        """Rearrange per-row values into per-tensor order, given an entry of `locate`. Missing tensors get `absent`."""
        if where is not None and where[1] is None:
            return values[..., where[0]]
        result = np.empty((*values.shape[:-1], len(self)), values.dtype)
        result[:] = absent
        if where is not None:
            result[..., where[1]] = values[..., where[0]]
        return result


class Scope:
    """The statistics of one scope. A tensor that has no row has a `numel` of 0 and NaN for its floats."""

    ABSENT = np.array([[_NAN_BITS if schema.MIN <= row <= schema.NORM else 0] for row in range(9)], np.int64)

    def __init__(self, values: Int64s) -> None:
        self.numel: Int64s = values[schema.NUMEL]
        self.nans: Int64s = values[schema.NANS]
        self.infs: Int64s = values[schema.INFS]
        self.zeros: Int64s = values[schema.ZEROS]
        self.checksum: Int64s = values[schema.CHECKSUM]
        self.min: Floats = values[schema.MIN].view(np.float64)
        self.max: Floats = values[schema.MAX].view(np.float64)
        self.mean: Floats = values[schema.MEAN].view(np.float64)
        self.norm: Floats = values[schema.NORM].view(np.float64)

    @cached_property
    def present(self) -> Flags:
        """Return a mask of the tensors that have a row in this scope."""
        return self.numel > 0

    @cached_property
    def nonzero(self) -> Flags:
        """Return a mask of the tensors that have at least one nonzero element."""
        return self.zeros < self.numel

    @cached_property
    def rms(self) -> Floats:
        root: Floats = np.sqrt(self.numel)
        return self.norm / root

    @cached_property
    def used_rms(self) -> Floats:
        """Return each tensor's RMS over its nonzero elements, so that an embedding's unused rows do not count."""
        root: Floats = np.sqrt(self.numel - self.zeros)
        return self.norm / root

    @cached_property
    def largest(self) -> Floats:
        """Return each tensor's largest absolute value."""
        return np.maximum(self.max, -self.min)


@dataclass
class RunContext:
    """What rules know about the run beyond its steps."""

    attempt: int = 0
    rank: int = 0
    earlier: EarlierRun | None = None  # this rank's rows from earlier attempts
    world_size: int = 1
    has_ended: bool = True  # whether the run is over when the engine finishes
    has_several_optimizers: bool = False  # so far


class StepView:
    """One step, as a rule is given it. `previous` is the last recorded step before this one that was not skipped."""

    def __init__(self, batch: StepBatch, tensors: Tensors, previous: "StepView | None", run: RunContext) -> None:
        self.batch, self.tensors, self.previous, self.run = batch, tensors, previous, run
        self.batches: Sequence[BatchRow] = batch.details.get("batches", ())
        self.losses: Sequence[LossRow] = batch.details.get("losses", ())
        self.calls = model_calls(self.batches)
        self.step, self.optimizer = batch.row.step, batch.row.optimizer
        self.unrecorded = 0  # the number of unrecorded steps just before this one
        self.is_sampled = False  # whether any recent steps went unrecorded
        self._scopes: dict[str, Scope] = {}

    @property
    def row(self) -> StepRow:
        """Return the step's row of the `steps` table, with the values logged so far."""
        return self.batch.open_row.row

    @property
    def names(self) -> list[str]:
        """Return the parameters' names, in the order of every per-tensor array."""
        return self.tensors.names

    @cached_property
    def stats(self) -> "pd.DataFrame":
        """Return the step's rows of the `stats` table."""
        return self._frame("stats")

    @cached_property
    def signals(self) -> "pd.DataFrame":
        """Return the step's rows of the `signals` table."""
        return self._frame("signals")

    def _frame(self, name: str) -> "pd.DataFrame":
        """Return the step's measured rows of the named table as a DataFrame."""
        from trainprobe.core.schema.frames import to_frame  # pandas is loaded only by those who ask for it

        measured = self.batch.measured if isinstance(self.batch, CompletedBatch) else self.batch
        table = Encoder(self.tensors.vocabulary, self.run.attempt).table(name, [measured])
        return to_frame(with_rank(conform(table, name), self.run.rank), name)

    def scope(self, name: str) -> Scope:
        """Return the statistics of one scope, such as `grad`, as arrays indexed by tensor."""
        if name not in self._scopes:
            self._scopes[name] = Scope(self.tensors.scatter(self.batch.stats, self.rows_of(name), Scope.ABSENT))
        return self._scopes[name]

    def rows_of(self, scope: str) -> tuple[Any, Any] | None:
        """Return the indices of a scope's rows and the places of their tensors, or None if the step lacks the scope."""
        return self._located.get(self.tensors.vocabulary.scopes.code(scope))

    @cached_property
    def _located(self) -> dict[int, tuple[Any, Any]]:
        """Return the row indices and tensor places of each scope in the step, by scope code."""
        return self.tensors.locate(self.batch.stat_keys)

    @property
    def scope_names(self) -> list[str]:
        """Return the names of the scopes recorded in this step, except those of custom monitors."""
        names = (self.tensors.vocabulary.scopes.texts[code] for code in self._located)
        return [name for name in names if name not in (self.row.custom_scopes or ())]

    @property
    def pre(self) -> Scope:
        """Return the parameters' statistics before the update."""
        return self.scope(schema.PARAM_PRE)

    @property
    def post(self) -> Scope:
        """Return the parameters' statistics after the update."""
        return self.scope(schema.PARAM_POST)

    @property
    def grad(self) -> Scope:
        """Return the gradients' statistics."""
        return self.scope(schema.GRAD)

    @cached_property
    def signal_values(self) -> Floats:
        """Return the signals as an array of `schema.SIGNAL_VALUES` by tensors, with NaN for missing ones."""
        return self.tensors.scatter(self.batch.signals, self.tensors.locate(self.batch.signal_keys).get(0), np.nan)

    @cached_property
    def learning(self) -> Flags:
        """Return a mask of the parameters that the optimizer holds and that have a nonzero gradient."""
        return self.tensors.held & self.grad.nonzero

    @cached_property
    def lr(self) -> Floats:
        """Return each tensor's learning rate, or NaN if it has none."""
        return self.by_group(self.row.group_lrs)

    @property
    def second_moment_correction(self) -> Floats:
        """Return Adam's bias correction of the second moment, 1 - beta2 ** steps, for each tensor."""
        return self.by_group([b and 1 - b ** (self.row.optimizer_steps or np.inf) for b in self.row.group_beta2s or ()])

    def place_of(self, finding: Finding) -> int | None:
        """Return the index of the tensor that a finding names, or None if it names no known tensor."""
        return self.tensors.place_of(finding.vpp_stage or 0, finding.name or "")

    def is_of_a_shard(self, finding: Finding) -> bool:
        """Return whether a finding rests on only a shard of a gradient. A missing gradient is missing on all shards."""
        place = self.place_of(finding)
        return place is not None and self.tensors.rows[place].shard is not None and bool(self.grad.present[place])

    def last_read(self, place: int) -> int:
        """Return the last earlier step that read the weight at `place`, assuming the previous step was recorded."""
        row, batch = self.tensors.rows[place], self.batch
        indices, steps = batch.last_read if isinstance(batch, CompletedBatch) else ({}, np.empty(0))
        index = indices.get((row.vpp_stage, self.tensors.vocabulary.names.code(row.name)))
        return self.step - 1 if index is None else int(steps[index])

    def is_on(self, monitor: str) -> bool:
        """Return whether the named monitor recorded this step."""
        return monitor in monitors_of(self.row)

    @property
    def follows_previous(self) -> bool:
        """Return whether `previous` is the step right before this one, with none skipped or unrecorded between."""
        return self.previous is not None and self.previous.row.step + 1 == self.row.step

    def steps(self, count: Any) -> str:
        """Format a count for a message: "5 steps", or "5 recorded steps" if recent steps went unrecorded."""
        return f"{count} {'recorded ' * self.is_sampled}steps"

    @cached_property
    def moved_unseen(self) -> Flags:
        """Return a mask of the parameters that may have been updated in the unrecorded steps just before this one."""
        if self.previous is None or not self.unrecorded:
            return np.zeros(len(self.tensors), bool)
        moved: Flags = ~self.pre.present | (self.pre.checksum != self.previous.post.checksum)
        return moved

    @property
    def raw_grad_norm(self) -> float | None:
        """Return the global gradient norm before clipping, or the applied norm if no clipping was seen."""
        return self.row.raw_grad_norm

    def by_group(self, values: Sequence[float | None] | None) -> Floats:
        """Expand one value per parameter group into one per tensor, with NaN where there is none."""
        table: Floats = np.array([*(values or ()), None], np.float64)
        return table.take(np.minimum(self.tensors.group, len(table) - 1))


class RecordedStep:
    """One step, as a user's rule function is given it: its rows, with the columns of docs/tables.md."""

    def __init__(self, view: StepView) -> None:
        self._view, self.step, self.optimizer = view, view.step, view.optimizer

    @cached_property
    def row(self) -> dict[str, Any]:
        """Return the step's row of the `steps` table as a dict that includes the logged values."""
        columns = self._view.row._asdict()
        return {**columns.pop("logged"), **columns}

    @property
    def stats(self) -> "pd.DataFrame":
        """Return the step's rows of the `stats` table."""
        return self._view.stats

    @property
    def signals(self) -> "pd.DataFrame":
        """Return the step's rows of the `signals` table."""
        return self._view.signals
