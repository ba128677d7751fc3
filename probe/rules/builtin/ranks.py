"""Rules that compare ranks. No rank can run them alone, so they run on the files."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from trainprobe.core import schema
from trainprobe.core.arrays import Floats, Int64s
from trainprobe.core.schema.findings import Finding
from trainprobe.core.shards import ranks_in, spoken
from trainprobe.rules.rule import SPIKES, Rule

_MOST_LOOKS = 50


@dataclass
class Series:
    """What the comparison needs of one rank's steps of one optimizer. Missing values are NaN."""

    steps: Int64s
    duration_s: Floats
    compute_s: Floats
    loss: Floats
    local_norm: Floats
    batches: Int64s  # the checksum of what the model was given; 0 if that was not seen, or is too plain to tell
    weights: Int64s  # the checksum of all that this rank holds
    digests: dict[tuple[int, ...], Int64s]  # of the weights that just these ranks hold replicas of; 0 if unrecorded


@dataclass
class Calls:
    """One rank's collectives in one process group, in order."""

    ranks: str
    steps: Int64s
    numbers: Int64s
    forms: Int64s  # equal where two calls can match
    called_s: Floats


@dataclass
class Rank:
    number: int
    model_part: tuple[str, ...]
    series: dict[str, Series] = field(default_factory=dict)
    calls: dict[str, Calls] | None = None  # None if they were not all recorded
    sharded: bool = False
    fully_sharded: bool = False  # by FSDP alone
    silent: bool = False
    finished: bool = False


@dataclass(frozen=True)
class Job:
    ranks: Sequence[Rank]
    replicas_at: Callable[[str, int], Iterator[tuple[int, str, str, dict[int, int]]]]  # stage, name, scope, checksums
    call_at: Callable[[int, int, int], dict[str, Any]]  # a row of `collectives`, by rank, step and number

    def aligned(self, optimizer: str, ranks: Sequence[Rank]) -> tuple[Int64s, Callable[[Any], Any]]:
        """The steps that all of `ranks` have, and a function that stacks one of their series for those."""
        series = [rank.series[optimizer] for rank in ranks]
        steps = series[0].steps
        for one in series[1:]:
            steps = np.intersect1d(steps, one.steps, assume_unique=True)
        return steps, lambda pick: np.array([pick(one)[np.searchsorted(one.steps, steps)] for one in series])

    def peers(self, optimizer: str) -> list[list[Rank]]:
        """Ranks that do the same work."""
        parts: dict[tuple[str, ...], list[Rank]] = {}
        for rank in (rank for rank in self.ranks if optimizer in rank.series):
            parts.setdefault(rank.model_part, []).append(rank)
        return [ranks for ranks in parts.values() if len(ranks) > 1]


@dataclass
class RankRule(Rule):
    blind: ClassVar[str]  # why it could not have fired, if `can_see` is false

    def can_see(self, job: Job, optimizer: str) -> bool:
        raise NotImplementedError

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        """The earliest of these is reported."""
        raise NotImplementedError

    def at(self, optimizer: str, step: Any, rank: int, message: str, *tensor: Any, **figures: Any) -> Finding:
        stage, name, scope = tensor or (None, None, None)
        values = {key: float(value) for key, value in figures.items()}
        return Finding(
            optimizer, int(step), stage, name, scope, self.id, self.severity, message, self.advice, values, rank=rank
        )


def _odd_ones(values: dict[int, Any]) -> tuple[list[int], list[int]]:
    """The ranks that differ from the commonest value, and those that have it. In a tie it is the lowest rank's."""
    usual = Counter(values[rank] for rank in sorted(values)).most_common(1)[0][0]
    return [r for r in sorted(values) if values[r] != usual], [r for r in sorted(values) if values[r] == usual]


def _of_the_others(values: Floats) -> Floats:
    """For each row, a median of the other rows. NaN where any row has none."""
    ordered, middle = np.sort(values, axis=0), (len(values) - 2) // 2
    result = np.where(values <= ordered[middle], ordered[middle + 1], ordered[middle])
    return np.where(np.isnan(ordered[-1]), np.nan, result)


def _first_lasting(holds: Any, steps: int, share: float = 1.0) -> tuple[int, int] | None:
    """The row and column at which `holds` has first been true for that share of the last `steps` columns."""
    sums = np.pad(holds.cumsum(axis=1), ((0, 0), (1, 0)))
    columns, rows = np.nonzero(((sums[:, steps:] - sums[:, :-steps] >= share * steps) & holds[:, steps - 1 :]).T)
    return (int(rows[0]), int(columns[0]) + steps - 1) if len(rows) else None


def _out_of_line(series: Sequence[Series], holders: tuple[int, ...]) -> set[int]:
    """The steps whose update another rank has under another number, as after DDP's `Join` has let one rank pause."""
    first = dict(zip(series[0].digests[holders].tolist(), series[0].steps.tolist(), strict=True))
    steps: set[int] = set()
    for one in series[1:]:
        own = dict(zip(one.digests[holders].tolist(), one.steps.tolist(), strict=True))
        steps.update(
            step for key in own.keys() & first.keys() if own[key] != first[key] for step in (own[key], first[key])
        )
    return set(range(min(steps), max(one.steps[-1] for one in series) + 1)) if steps else steps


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
        series = (rank.series[optimizer] for rank in job.ranks if optimizer in rank.series)
        return any(digest.any() for one in series for digest in one.digests.values())

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        ranks = {rank.number: rank for rank in job.ranks if optimizer in rank.series}
        suspect: set[int] = set()
        for holders in {holders for rank in ranks.values() for holders in rank.series[optimizer].digests}:
            series = [ranks[number].series[optimizer] for number in holders if number in ranks]
            steps, digests = (
                np.concatenate(x) for x in zip(*((s.steps, s.digests[holders]) for s in series), strict=True)
            )
            order = np.flatnonzero(digests)[np.argsort(steps[digests != 0], kind="stable")]
            unequal = set(steps[order[1:]][(np.diff(steps[order]) == 0) & (np.diff(digests[order]) != 0)].tolist())
            suspect |= unequal - _out_of_line(series, holders) if unequal else unequal
        for step in sorted(suspect)[:_MOST_LOOKS]:  # digests also differ where ranks had different filters
            differing = [row for row in job.replicas_at(optimizer, step) if len(set(row[3].values())) > 1]
            for scope in (schema.PARAM_PRE, schema.PARAM_POST):
                if found := [row for row in differing if row[2] == scope]:
                    recorded = next(iter(ranks.values())).series[optimizer].steps.tolist()
                    last = max((other for other in recorded if other < step), default=step - 1)
                    yield self._report(optimizer, step, found, {row[:3] for row in differing}, last)
                    return

    def _report(self, optimizer: str, step: int, found: list[Any], differing: set[Any], last: int) -> Finding:
        """`last` is the recorded step before this one."""
        stage, name, scope, checksums = found[0]
        odd, usual = _odd_ones(checksums)
        when = "before the update" if scope == schema.PARAM_PRE else "after the update, and did not before"
        when += f", and has since some step after {last}" * (scope == schema.PARAM_PRE and last < step - 1)
        why = ": so did its gradient" * (scope == schema.PARAM_POST and (stage, name, schema.GRAD) in differing)
        more = f" (and so for {len(found) - 1} more)" * (len(found) > 1)
        message = f"its copy on {spoken(odd)} differs from that on {spoken(usual)} {when}{why}{more}"
        return self.at(optimizer, step, odd[0], message, stage, name, scope, ranks=len(odd), tensors=len(found))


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
        series = (rank.series[optimizer] for ranks in job.peers(optimizer) for rank in ranks)
        return any((np.fmax(one.local_norm, one.loss) > 0).any() for one in series)

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        for ranks in job.peers(optimizer):
            steps, stack = job.aligned(optimizer, ranks)
            for scope, what, values in (
                (schema.LOCAL_GRAD, "local gradient norm", stack(lambda one: one.local_norm)),
                ("loss", "loss", stack(lambda one: one.loss)),
            ):
                values = np.where((values > 0) & (values < np.inf), values, np.nan)
                usual = _of_the_others(values)
                # Of two ranks, the lower is as odd as the higher. Near convergence, any ratio is noise.
                ratio = np.fmax(values / usual, usual / values) if len(ranks) > 2 else values / usual
                ratio *= np.fmax(values, usual) > 0.1 * np.fmax.accumulate(usual, axis=1)
                for found in (
                    _first_lasting(ratio > self.factor, self.steps),
                    _first_lasting(ratio > self.factor**3, 1),
                ):
                    if found is not None:
                        number, value, other = ranks[found[0]].number, values[found], usual[found]
                        message = f"the {what} of rank {number} is {value:.3g}, and that of its peers {other:.3g}"
                        yield self.at(
                            optimizer, steps[found[1]], number, message, None, None, scope, value=value, usual=other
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
        ranks = (rank for ranks in job.peers(optimizer) for rank in ranks)
        return any(rank.calls or (not rank.sharded and (rank.series[optimizer].compute_s > 0).any()) for rank in ranks)

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        for ranks in job.peers(optimizer):
            steps, stack = job.aligned(optimizer, ranks)
            # Ranks wait for each other, so their steps are equally long. The slow one comes last to each meeting.
            own, duration = stack(lambda one: one.compute_s), np.median(stack(lambda one: one.duration_s), axis=0)
            late = np.fmax(own - _of_the_others(own), self._lateness(ranks, steps))
            if found := _first_lasting(late > np.maximum(self.share * duration, self.seconds), self.steps, 0.8):
                row, column = found
                window = slice(column + 1 - self.steps, column + 1)
                delay, whole, number = np.nanmedian(late[row, window]), np.median(duration[window]), ranks[row].number
                message = f"rank {number} is {delay:.3g} s later than its peers, in steps of {whole:.3g} s"
                yield self.at(optimizer, steps[column], number, message, late_s=delay, duration_s=whole)

    def _lateness(self, ranks: Sequence[Rank], steps: Int64s) -> Floats:
        """In each step, the most by which a rank came after the others to one collective."""
        late = np.full((len(ranks), len(steps)), np.nan)
        for group in {(group, calls.ranks) for rank in ranks for group, calls in (rank.calls or {}).items()}:
            held = {row: r.calls[group[0]] for row, r in enumerate(ranks) if r.calls and group[0] in r.calls}
            held = {row: calls for row, calls in held.items() if calls.ranks == group[1]}
            if len(held) > 1:
                count = min(len(calls.steps) for calls in held.values())
                times, at = (
                    np.array([getattr(c, key)[:count] for c in held.values()]) for key in ("called_s", "steps")
                )
                known = np.isin(at[0], steps) & (at == at[0]).all(axis=0)
                for row, delays in zip(held, times - _of_the_others(times), strict=True):
                    np.fmax.at(late[row], np.searchsorted(steps, at[0, known]), delays[known])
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
        return sum(rank.calls is not None for rank in job.ranks) > 1

    def compare(self, job: Job, optimizer: str) -> Iterator[Finding]:
        ranks = {rank.number: rank for rank in job.ranks if rank.calls is not None}
        found: list[Finding] = []
        for group, text in {(name, c.ranks) for rank in ranks.values() for name, c in (rank.calls or {}).items()}:
            members = {number: (ranks[number].calls or {}).get(group) for number in ranks_in(text) if number in ranks}
            found += self._in_group(job, optimizer, ranks, members)
        # A rank that is stuck in one group is missed in the others too, so a call that differs goes first.
        found.sort(
            key=lambda finding: (finding.figures["missing"], finding.step, finding.figures["call"], finding.rank)
        )
        yield from found[:1]

    def _in_group(
        self, job: Job, optimizer: str, ranks: dict[int, Rank], members: dict[int, Calls | None]
    ) -> Iterator[Finding]:
        made = {number: calls for number, calls in members.items() if calls is not None}
        forms = {number: made[number].forms if number in made else np.empty(0, np.int64) for number in members}
        longest = max(forms.values(), key=len)
        at = min(int(np.append(one != longest[: len(one)], True).argmax()) for one in forms.values())
        if at == len(longest):
            return
        rows = {n: (int(made[n].steps[at]), int(made[n].numbers[at])) for n in members if at < len(forms[n])}
        odd, usual = _odd_ones({number: int(forms[number][at]) for number in rows})
        expected = job.call_at(usual[0], *rows[usual[0]])
        if odd:
            got = job.call_at(odd[0], *rows[odd[0]])
            message = f"{spoken(odd)} called {_said(got)}, where {spoken(usual)} called {_said(expected)}"
            yield self.at(got["optimizer"], got["step"], odd[0], message, call=got["call"], missing=0)
            return
        absent = sorted(members.keys() - rows.keys())
        stuck = any(ranks[number].silent for number in usual)
        if stuck or all(ranks[number].finished for number in members):  # else a kill may have cut the record short
            message = f"{spoken(absent)} never joined {spoken(usual)} in {_said(expected)}"
            found = self.at(
                expected["optimizer"], expected["step"], absent[0], message, call=expected["call"], missing=1
            )
            yield found if stuck else replace(found, severity="warning")  # the job may have been interrupted


def _said(row: dict[str, Any]) -> str:
    facts = [f"{row['numel']:,} {row['dtype']}" if row["dtype"] else None, row["detail"]]
    return f"{row['kind']}({', '.join(filter(None, facts))})" + (f" at {row['site']}" if row["site"] else "")
