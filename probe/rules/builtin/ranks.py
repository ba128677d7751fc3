"""Rules that compare ranks. No rank can run them alone, so they run on the stored files."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.schema.findings import Finding
from trainprobe.core.shards import ranks_in, ranks_phrase
from trainprobe.rules.rule import SPIKES, Rule

_MOST_STEPS_READ = 50


@dataclass
class Series:
    """The per-step values of one optimizer on one rank that the rules compare. Missing values are NaN."""

    steps: Int64s
    duration_s: Floats
    compute_s: Floats
    loss: Floats
    local_norm: Floats
    batches: Int64s  # the checksum of the model's input; 0 if that was not seen, or is too uniform to identify
    weights: Int64s  # the checksum of all weights that this rank holds
    # By set of ranks: the checksum of the weights that exactly those ranks replicate; 0 if unrecorded.
    digests: dict[tuple[int, ...], Int64s]


@dataclass
class CollectiveCalls:
    """One rank's collective calls in one process group, in order."""

    ranks: str
    steps: Int64s
    numbers: Int64s
    forms: Int64s  # a hash of each call's signature, equal where two calls can match
    called_s: Floats


@dataclass
class Rank:
    """One rank's data for the comparison: its steps by optimizer, and its collectives by process group."""

    number: int
    model_part: tuple[str, ...]
    series: dict[str, Series] = field(default_factory=dict)
    calls: dict[str, CollectiveCalls] | None = None  # None if they were not all recorded
    sharded: bool = False
    fully_sharded: bool = False  # by FSDP alone
    silent: bool = False
    finished: bool = False


@dataclass(frozen=True)
class Job:
    """All ranks of one attempt, with callbacks that read more detail from the stored rows."""

    ranks: Sequence[Rank]
    replicas_at: Callable[[str, int], Iterator[tuple[int, str, str, dict[int, int]]]]  # stage, name, scope, checksums
    call_at: Callable[[int, int, int], dict[str, Any]]  # a row of `collectives`, by rank, step and number

    def aligned(self, optimizer: str, ranks: Sequence[Rank]) -> tuple[Int64s, Callable[[Any], Any]]:
        """Return the steps that all `ranks` recorded, and a function that stacks a chosen series as ranks by steps."""
        series = [rank.series[optimizer] for rank in ranks]
        steps = series[0].steps
        for rank_series in series[1:]:
            steps = np.intersect1d(steps, rank_series.steps, assume_unique=True)
        return steps, lambda pick: np.array(
            [pick(rank_series)[np.searchsorted(rank_series.steps, steps)] for rank_series in series]
        )

    def peers(self, optimizer: str) -> list[list[Rank]]:
        """Return the groups of two or more ranks that run this optimizer on the same part of the model."""
        parts: dict[tuple[str, ...], list[Rank]] = {}
        for rank in (rank for rank in self.ranks if optimizer in rank.series):
            parts.setdefault(rank.model_part, []).append(rank)
        return [ranks for ranks in parts.values() if len(ranks) > 1]


@dataclass
class RankRule(Rule):
    """A base for rules that compare the ranks of a job."""

    blind: ClassVar[str]  # why it could not have fired, if `can_see` is false

    def can_see(self, job: Job, optimizer: str) -> bool:
        """Return whether the job recorded the data that this rule needs in order to fire."""
        raise NotImplementedError

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        """Compare the ranks and yield findings, of which the earliest is reported."""
        raise NotImplementedError

    def rank_finding(self, optimizer: str, step: Any, rank: int, message: str, *tensor: Any, **figures: Any) -> Finding:
        """Build a finding about one rank at one step. `tensor` is its pipeline stage, name and scope, if it has any."""
        stage, name, scope = tensor or (None, None, None)
        values = {key: float(value) for key, value in figures.items()}
        return Finding(
            optimizer, int(step), stage, name, scope, self.id, self.severity, message, self.advice, values, rank=rank
        )


def _split_by_majority(values: dict[int, Any]) -> tuple[list[int], list[int]]:
    """Return the ranks that differ from the commonest value, and those that have it. The lowest rank breaks a tie."""
    usual = Counter(values[rank] for rank in sorted(values)).most_common(1)[0][0]
    return [r for r in sorted(values) if values[r] != usual], [r for r in sorted(values) if values[r] == usual]


def _median_of_others(values: Floats) -> Floats:
    """Return, for each row and column, the median of the other rows. A column with any NaN gives NaN."""
    ordered, middle = np.sort(values, axis=0), (len(values) - 2) // 2
    result = np.where(values <= ordered[middle], ordered[middle + 1], ordered[middle])
    return np.where(np.isnan(ordered[-1]), np.nan, result)


def _first_sustained(holds: Any, steps: int, share: float = 1.0) -> tuple[int, int] | None:
    """Return the first row and column where `holds` is true, and has been for `share` of the last `steps` columns."""
    sums = np.pad(holds.cumsum(axis=1), ((0, 0), (1, 0)))
    columns, rows = np.nonzero(((sums[:, steps:] - sums[:, :-steps] >= share * steps) & holds[:, steps - 1 :]).T)
    return (int(rows[0]), int(columns[0]) + steps - 1) if len(rows) else None


def _misnumbered_steps(series: Sequence[Series], holders: tuple[int, ...]) -> set[int]:
    """Return the steps from the first one that the ranks number differently, as after DDP's `Join` paused a rank.

    That shows when two ranks have the same weights under different step numbers.
    """
    first_steps = dict(zip(series[0].digests[holders].tolist(), series[0].steps.tolist(), strict=True))
    steps: set[int] = set()
    for rank_series in series[1:]:
        other_steps = dict(zip(rank_series.digests[holders].tolist(), rank_series.steps.tolist(), strict=True))
        steps.update(
            step
            for digest in (other_steps.keys() & first_steps.keys()) - {0}  # 0 stands for a step with no checksums
            if other_steps[digest] != first_steps[digest]
            for step in (other_steps[digest], first_steps[digest])
        )
    return set(range(min(steps), max(rank_series.steps[-1] for rank_series in series) + 1)) if steps else steps


@dataclass
class ReplicaDivergence(RankRule):
    id = "replica_divergence"
    order = 150
    severity = "error"
    advice = (
        "Seed or broadcast the weights alike, call the wrapped model, and clip alike on every rank. "
        "If one rank changed alone, suspect its memory."
    )
    blind = "no weight was recorded on two ranks"
    explains = SPIKES | {"changed_outside_step", "rank_outlier", "state_inconsistent"}

    def can_see(self, job: Job, optimizer: str) -> bool:
        """Return whether any weight that several ranks replicate was recorded."""
        series = (rank.series[optimizer] for rank in job.ranks if optimizer in rank.series)
        return any(digest.any() for rank_series in series for digest in rank_series.digests.values())

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        """Yield a finding for the first step in which the replicas of a weight differ between ranks."""
        ranks = {rank.number: rank for rank in job.ranks if optimizer in rank.series}
        suspect_steps: set[int] = set()
        for holders in {holders for rank in ranks.values() for holders in rank.series[optimizer].digests}:
            series = [ranks[number].series[optimizer] for number in holders if number in ranks]
            steps, digests = (
                np.concatenate(arrays)
                for arrays in zip(
                    *((rank_series.steps, rank_series.digests[holders]) for rank_series in series), strict=True
                )
            )
            order = np.flatnonzero(digests)[np.argsort(steps[digests != 0], kind="stable")]
            unequal = set(steps[order[1:]][(np.diff(steps[order]) == 0) & (np.diff(digests[order]) != 0)].tolist())
            suspect_steps |= unequal - _misnumbered_steps(series, holders) if unequal else unequal
        for step in sorted(suspect_steps)[:_MOST_STEPS_READ]:  # digests also differ where ranks had different filters
            differing = [row for row in job.replicas_at(optimizer, step) if len(set(row[3].values())) > 1]
            for scope in (schema.PARAM_PRE, schema.PARAM_POST):
                if in_scope := [row for row in differing if row[2] == scope]:
                    recorded = next(iter(ranks.values())).series[optimizer].steps.tolist()
                    last = max((other for other in recorded if other < step), default=step - 1)
                    yield self._divergence_finding(optimizer, step, in_scope, {row[:3] for row in differing}, last)
                    return

    def _divergence_finding(
        self, optimizer: str, step: int, replicas: list[Any], differing: set[Any], last: int
    ) -> Finding:
        """Build the finding that names the ranks whose replica differs. `last` is the recorded step before this one."""
        stage, name, scope, checksums = replicas[0]
        minority, majority = _split_by_majority(checksums)
        when = "before the update" if scope == schema.PARAM_PRE else "after the update, and did not before"
        when += f", and has since some step after {last}" * (scope == schema.PARAM_PRE and last < step - 1)
        why = ": so did its gradient" * (scope == schema.PARAM_POST and (stage, name, schema.GRAD) in differing)
        more = f" (and so for {len(replicas) - 1} more)" * (len(replicas) > 1)
        message = (
            f"its copy on {ranks_phrase(minority)} differs from that on {ranks_phrase(majority)} {when}{why}{more}"
        )
        return self.rank_finding(
            optimizer, step, minority[0], message, stage, name, scope, ranks=len(minority), tensors=len(replicas)
        )


@dataclass
class RankOutlier(RankRule):
    id = "rank_outlier"
    least_steps = 5
    order = 350
    advice = "Look at this rank's share of the data and its loss scaling. If those are sound, suspect its device."
    blind = "it needs the local_grad monitor or a logged loss, on two ranks that do the same work"
    explains = SPIKES

    factor: float = 5.0
    steps: int = 5

    def can_see(self, job: Job, optimizer: str) -> bool:
        """Return whether any rank with a peer recorded a local gradient norm or a loss."""
        series = (rank.series[optimizer] for ranks in job.peers(optimizer) for rank in ranks)
        return any((np.fmax(rank_series.local_norm, rank_series.loss) > 0).any() for rank_series in series)

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        """Yield findings for ranks whose local gradient norm or loss is far from that of their peers."""
        for ranks in job.peers(optimizer):
            steps, stack = job.aligned(optimizer, ranks)
            for scope, quantity, values in (
                (schema.LOCAL_GRAD, "local gradient norm", stack(lambda series: series.local_norm)),
                ("loss", "loss", stack(lambda series: series.loss)),
            ):
                values = np.where((values > 0) & (values < np.inf), values, np.nan)
                usual = _median_of_others(values)
                # With only two ranks, either could be the outlier, so the higher is named. Near convergence, any ratio
                # is noise.
                ratio = np.fmax(values / usual, usual / values) if len(ranks) > 2 else values / usual
                ratio *= np.fmax(values, usual) > 0.1 * np.fmax.accumulate(usual, axis=1)
                for outlier in (
                    _first_sustained(ratio > self.factor, self.steps),
                    _first_sustained(ratio > self.factor**3, 1),
                ):
                    if outlier is not None:
                        number, value, other = ranks[outlier[0]].number, values[outlier], usual[outlier]
                        message = f"the {quantity} of rank {number} is {value:.3g}, and that of its peers {other:.3g}"
                        yield self.rank_finding(
                            optimizer, steps[outlier[1]], number, message, None, None, scope, value=value, usual=other
                        )


@dataclass
class Straggler(RankRule):
    id = "straggler"
    least_steps = 10
    order = 990
    advice = "The others wait for this rank: look at its data loading, its share of the work, and its machine."
    blind = "it needs two ranks that do the same work, and if they hold shards the collective monitor"

    share: float = 0.25
    seconds: float = 0.02
    steps: int = 10

    def can_see(self, job: Job, optimizer: str) -> bool:
        """Return whether any rank with a peer recorded its collectives or, if unsharded, its compute time."""
        ranks = (rank for ranks in job.peers(optimizer) for rank in ranks)
        return any(rank.calls or (not rank.sharded and (rank.series[optimizer].compute_s > 0).any()) for rank in ranks)

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        """Yield findings for ranks that are consistently slower than their peers, and so make them wait."""
        for ranks in job.peers(optimizer):
            steps, stack = job.aligned(optimizer, ranks)
            # Ranks wait for each other, so their steps are equally long. The slow one is the last to reach each
            # collective.
            compute_s, duration = (
                stack(lambda series: series.compute_s),
                np.median(stack(lambda series: series.duration_s), axis=0),
            )
            late = np.fmax(compute_s - _median_of_others(compute_s), self._lateness(ranks, steps))
            if straggler := _first_sustained(late > np.maximum(self.share * duration, self.seconds), self.steps, 0.8):
                row, column = straggler
                window = slice(column + 1 - self.steps, column + 1)
                delay, step_s, number = np.nanmedian(late[row, window]), np.median(duration[window]), ranks[row].number
                message = f"rank {number} is {delay:.3g} s later than its peers, in steps of {step_s:.3g} s"
                yield self.rank_finding(optimizer, steps[column], number, message, late_s=delay, duration_s=step_s)

    def _lateness(self, ranks: Sequence[Rank], steps: Int64s) -> Floats:
        """Return, by rank and step, the most seconds by which the rank reached a collective after the other ranks."""
        late = np.full((len(ranks), len(steps)), np.nan)
        for group in {(group, calls.ranks) for rank in ranks for group, calls in (rank.calls or {}).items()}:
            calls_by_row = {
                row: rank.calls[group[0]] for row, rank in enumerate(ranks) if rank.calls and group[0] in rank.calls
            }
            calls_by_row = {row: calls for row, calls in calls_by_row.items() if calls.ranks == group[1]}
            if len(calls_by_row) > 1:
                count = min(len(calls.steps) for calls in calls_by_row.values())
                times, call_steps = (
                    np.array([getattr(calls, key)[:count] for calls in calls_by_row.values()])
                    for key in ("called_s", "steps")
                )
                comparable = np.isin(call_steps[0], steps) & (call_steps == call_steps[0]).all(axis=0)
                for row, delays in zip(calls_by_row, times - _median_of_others(times), strict=True):
                    np.fmax.at(late[row], np.searchsorted(steps, call_steps[0, comparable]), delays[comparable])
        return late


@dataclass
class CollectiveMismatch(RankRule):
    id = "collective_mismatch"
    independent = True
    order = 80
    severity = "error"
    advice = "Every rank must make the same collectives in the same order: look for one under an `if`, or uneven data."
    blind = "the collective monitor was off, or lost calls, on all ranks but one"
    of_process = True
    explains = frozenset({"replica_divergence", "straggler"})

    def can_see(self, job: Job, optimizer: str) -> bool:
        """Return whether at least two ranks recorded all of their collectives."""
        return sum(rank.calls is not None for rank in job.ranks) > 1

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        """Yield the first collective that the ranks call differently, or else the first that some never join."""
        ranks = {rank.number: rank for rank in job.ranks if rank.calls is not None}
        findings: list[Finding] = []
        for group, member_text in {
            (name, calls.ranks) for rank in ranks.values() for name, calls in (rank.calls or {}).items()
        }:
            members = {
                number: (ranks[number].calls or {}).get(group) for number in ranks_in(member_text) if number in ranks
            }
            findings += self._check_group(job, optimizer, ranks, members)
        # A rank that is stuck in one process group is also missing from the others, so a differing call comes first.
        findings.sort(
            key=lambda finding: (finding.figures["missing"], finding.step, finding.figures["call"], finding.rank)
        )
        yield from findings[:1]

    def _check_group(
        self, job: Job, optimizer: str, ranks: dict[int, Rank], members: dict[int, CollectiveCalls | None]
    ) -> Iterator[Finding]:
        """Yield a finding for a process group's first collective that its members disagree on or do not all join."""
        recorded = {number: calls for number, calls in members.items() if calls is not None}
        forms = {number: recorded[number].forms if number in recorded else np.empty(0, np.int64) for number in members}
        longest = max(forms.values(), key=len)
        index = min(
            int(np.append(rank_forms != longest[: len(rank_forms)], True).argmax()) for rank_forms in forms.values()
        )
        if index == len(longest):
            return
        rows = {
            number: (int(recorded[number].steps[index]), int(recorded[number].numbers[index]))
            for number in members
            if index < len(forms[number])
        }
        minority, majority = _split_by_majority({number: int(forms[number][index]) for number in rows})
        expected = job.call_at(majority[0], *rows[majority[0]])
        if minority:
            got = job.call_at(minority[0], *rows[minority[0]])
            message = (
                f"{ranks_phrase(minority)} called {_describe_collective(got)}, "
                f"where {ranks_phrase(majority)} called {_describe_collective(expected)}"
            )
            yield self.rank_finding(got["optimizer"], got["step"], minority[0], message, call=got["call"], missing=0)
            return
        absent = sorted(members.keys() - rows.keys())
        stuck = any(ranks[number].silent for number in majority)
        if stuck or all(ranks[number].finished for number in members):  # else a kill may have cut the record short
            message = (
                f"{ranks_phrase(absent)} never joined {ranks_phrase(majority)} in {_describe_collective(expected)}"
            )
            finding = self.rank_finding(
                expected["optimizer"], expected["step"], absent[0], message, call=expected["call"], missing=1
            )
            yield finding if stuck else replace(finding, severity="warning")  # the job may have been interrupted


def _describe_collective(row: dict[str, Any]) -> str:
    """Format a row of `collectives` for a message: its kind, size, dtype, detail and call site."""
    facts = [f"{row['numel']:,} {row['dtype']}" if row["dtype"] else None, row["detail"]]
    return f"{row['kind']}({', '.join(filter(None, facts))})" + (f" at {row['site']}" if row["site"] else "")
