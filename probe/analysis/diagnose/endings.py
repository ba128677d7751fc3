"""Explaining how an attempt ended: the first rank to fail, or the rank that the others wait for."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from trainprobe.analysis.tables import RunTables
from trainprobe.core.schema.findings import Finding
from trainprobe.core.shards import ranks_phrase
from trainprobe.endings import record
from trainprobe.endings.record import ADVICE, CRASHED, OUT_OF_MEMORY, STALLED, Ending, place_in, place_text, size_text
from trainprobe.endings.stacks import read_stacks
from trainprobe.exporters import layout
from trainprobe.exporters.store import liveness

_NEAR_MEMORY_LIMIT_SHARE = 0.85
_MOST_GROUPS = 4


@dataclass
class _RankEnding:
    """How one rank ended, or where it stalled."""

    number: int
    manifest: dict[str, Any]
    kind: str  # of its ending
    ending: Ending  # a killed rank has only the time, and what a native crash has left
    stall: Ending | None

    @property
    def has_crashed(self) -> bool:
        """Whether the rank died of an uncaught exception or of a native crash, such as a segmentation fault."""
        if self.kind == record.KILLED:
            return "type" in self.ending
        return self.kind == record.EXCEPTION and self.ending["is_uncaught"]

    @property
    def place(self) -> Any:
        """Where in the program the rank stalled or ended, or None if that is unknown."""
        return (self.stall or self.ending).get("place")


@dataclass(frozen=True)
class Outcome:
    """The explanation of an attempt's ending: findings for a crash or hang, or else a headline."""

    headline: str | None  # for an early ending that is no finding, such as a pre-emption
    findings: list[Finding]


def _read_rank_ending(run: RunTables, manifest: dict[str, Any]) -> _RankEnding:
    """Return how a rank ended or stalled, from its manifest and its file of stack traces."""
    kind = liveness.ending_of(run.path, manifest)
    ending = cast(Ending, dict(manifest.get("ending") or {}))
    stall: Ending | None = manifest.get("stall")
    # Had the exception been caught, the process would have recorded that before it exited.
    if kind == record.EXCEPTION and not liveness.is_alive(run.path, manifest):
        ending["is_uncaught"] = True
    ending.setdefault("time", liveness.last_sign(run.path, manifest))
    with contextlib.suppress(OSError):
        path = layout.stacks(run.path, manifest["attempt"], manifest["rank"])
        fatal, frames = read_stacks(path, manifest.get("thread"))
        if fatal is not None and kind == record.KILLED:
            batch = liveness.last_batch(manifest)
            ending |= Ending(type=fatal, place=place_in(frames), time=path.stat().st_mtime, batch=batch)
        elif frames and stall is None and kind in (record.KILLED, record.RUNNING):
            place = place_in(frames)
            place["doing"] = place["doing"] or "native code that holds the GIL"
            stall = Ending(place=place, is_unusual=True, is_told=False, time=path.stat().st_mtime)
    return _RankEnding(manifest["rank"], manifest, kind, ending, stall)


class _AttemptEnding:
    """Works out why an attempt ended, from the endings of all its ranks."""

    def __init__(self, run: RunTables, attempt: int, ranks: list[_RankEnding]) -> None:
        self._run, self._attempt, self._ranks = run._without_filter_warnings(), attempt, ranks

    def _steps(self, rank: _RankEnding) -> Any:
        """Return a rank's rows of the table `steps` in this attempt."""
        return self._run.steps(rank=rank.number, attempt=self._attempt)

    def _make_finding(
        self, rank: _RankEnding, rule: str, message: str, event: Ending, severity: str = "error"
    ) -> Finding:
        """Return a finding on a rank, with the step, module and memory figures of an ending or stall."""
        step = event["step"] if "step" in event else self._next_step(rank)
        where = event.get("optimizer", "0"), step, None, event.get("module"), None
        figures = {name: float(size) for name, size in event.get("memory", {}).items()}
        return Finding(*where, rule, severity, message, ADVICE[rule], figures, self._attempt, rank.number)

    def _next_step(self, rank: _RankEnding) -> int:
        """Return the number of the step after a rank's last recorded one."""
        steps = self._steps(rank)["step"]
        return int(steps.max()) + 1 if len(steps) else 0

    def outcome(self, has_mismatch: bool) -> Outcome:
        """Return the finding on the first crash, lost rank or hang, or else a headline, and any earlier stall."""
        ranks = self._ranks
        crashed = sorted((rank for rank in ranks if rank.has_crashed), key=lambda rank: rank.ending["time"])
        left_waiting = [rank for rank in crashed if rank.ending.get("is_of_communication") and len(ranks) > 1]
        stalled = [
            rank
            for rank in ranks
            if rank.stall and rank.stall["is_told" if rank.kind == record.RUNNING else "is_unusual"]
        ]
        vanished = [
            rank for rank in ranks if rank.kind == record.KILLED and not rank.has_crashed and rank.stall is None
        ]
        past_stalls = [self._past_stall_finding(rank) for rank in ranks if rank.manifest.get("past_stall")][:1]
        if first_crashed := next((rank for rank in crashed if rank not in left_waiting), None):
            if has_mismatch and (first_crashed.place or {}).get("is_collective"):  # that finding has the cause
                return Outcome(None, past_stalls)
            return Outcome(None, [self._crash_finding(first_crashed, crashed), *past_stalls])
        witnesses = [*left_waiting, *stalled, *(rank for rank in ranks if rank.kind == record.SIGNAL)]
        if vanished and witnesses and self._died_first(vanished, witnesses):
            return Outcome(None, [self._vanished_finding(vanished), *past_stalls])
        if stalled or (left_waiting and len(left_waiting) < len(ranks)):
            return Outcome(None, [self._hang_finding(stalled, left_waiting), *past_stalls])
        return (
            Outcome(None, [self._crash_finding(crashed[0], crashed), *past_stalls])
            if crashed
            else Outcome(self._headline(), past_stalls)
        )

    def _died_first(self, vanished: list[_RankEnding], witnesses: list[_RankEnding]) -> bool:
        """Return whether a killed rank's last sign of life came before any other rank noticed trouble.

        A rank that only hangs shows signs of life until it is killed with the others.
        """
        noticed = min((rank.stall or rank.ending)["time"] for rank in witnesses)
        return min(rank.ending["time"] for rank in vanished) < noticed

    def _crash_finding(self, first: _RankEnding, crashed: list[_RankEnding]) -> Finding:
        """Return the finding for a crash or an out-of-memory error that began on the rank `first`."""
        ending, cause = first.ending, record.crash_text(first.ending)
        if first.kind == record.KILLED:
            cause = f"a native crash ({ending['type']}) ended the run at {place_text(ending['place'])}"
        origins = {
            rank.number for rank in crashed if (rank.ending["type"], rank.place) == (ending["type"], first.place)
        }
        sentences = [cause, f"Its message is: {ending['message'].rstrip('.')}" if ending.get("message") else ""]
        sentences += [ending.get("batch", "")[:1].upper() + ending.get("batch", "")[1:]]
        if ending.get("is_out_of_memory"):
            sentences += self._describe_memory_use(first)
        if others := [rank for rank in self._ranks if rank.number not in origins and rank.kind != record.FINISHED]:
            sentences.append(
                f"It began on {ranks_phrase(origins)}, which {_other_ranks_phrase(len(others))} could not go on without"
            )
        elif len(origins) > 1:
            sentences.append(f"It is the same on {ranks_phrase(origins)}")
        rule = OUT_OF_MEMORY if ending.get("is_out_of_memory") else CRASHED
        return self._make_finding(first, rule, ". ".join(filter(None, sentences)), ending)

    def _describe_memory_use(self, rank: _RankEnding) -> list[str]:
        """Return sentences on a rank that ran out of memory: whether usage had grown, and how large its batch was."""
        steps, sentences = self._steps(rank), []
        used = steps[
            "device_memory_bytes" if steps["device_memory_bytes"].notna().any() else "host_memory_bytes"
        ].dropna()
        if len(used := used.to_numpy(float)[2:]) >= 4:  # the first steps make the optimizer's state
            first, middle, last = (float(part.min()) for part in np.array_split(used, 3))
            grows = last > middle > first and last - first > max(0.02 * first, 8e6)
            rise = f"had been growing, from {size_text(first)} to {size_text(last)} in {len(used)} steps"
            sentences.append(f"Memory {rise if grows else 'had not been growing'}")
        rows = self._run.batches(rank=rank.number, attempt=self._attempt)
        sizes = rows.assign(size=rows["shape"].map(math.prod)).groupby(["step", "call"], sort=False)["size"].sum()
        if len(sizes) > 1 and sizes.index[-1][0] >= rank.ending["step"]:
            size, most_before = int(sizes.iloc[-1]), int(sizes.iloc[:-1].max())
            comparison = "the largest so far" if size > most_before else "not the largest so far"
            sentences.append(
                f"This batch was {comparison}: it has {size:,} elements, and earlier ones had up to {most_before:,}"
            )
        return sentences

    def _vanished_finding(self, vanished: list[_RankEnding]) -> Finding:
        """Return the finding for ranks that died first and left no trace, as after SIGKILL."""
        first = min(vanished, key=lambda rank: rank.ending["time"])
        message = f"{ranks_phrase({rank.number for rank in vanished})} died first and left no trace, as after SIGKILL"
        message += (
            f"{self._memory_limit_note(first)}. "
            f"{_other_ranks_phrase(len(self._ranks) - len(vanished)).capitalize()} could not go on"
        )
        return self._make_finding(first, CRASHED, message, first.ending)

    def _memory_limit_note(self, rank: _RankEnding) -> str:
        """Return text that suggests an out-of-memory kill if the rank's host memory was near the limit, or else ""."""
        used, limit = (
            self._steps(rank)["host_memory_bytes"].dropna(),
            rank.manifest.get("environment", {}).get("memory_limit"),
        )
        if not len(used) or not limit or used.iloc[-1] < _NEAR_MEMORY_LIMIT_SHARE * limit:
            return ""
        return (
            f". It had {size_text(used.iloc[-1])} of the machine's {size_text(limit)}, so it may have run out of memory"
        )

    def _hang_finding(self, stalled: list[_RankEnding], left_waiting: list[_RankEnding]) -> Finding:
        """Return the finding for a hang, which says where each rank is and blames the one that others wait for."""
        groups = defaultdict[tuple[str, str], list[_RankEnding]](list)
        for rank in self._ranks:
            if rank.kind == record.FINISHED or rank.place is None:
                groups["has", "finished" if rank.kind == record.FINISHED else "left no stack"].append(rank)
            elif (
                rank.place["is_collective"]
                or rank in left_waiting
                or (rank.place["doing"] == "the backward pass" and self._ranks[1:])
            ):
                groups["waits", f"in {rank.place['doing'] or 'a collective'}, at {rank.place['line']}"].append(rank)
            else:
                groups["is", f"in {place_text(rank.place)}"].append(rank)
        # The suspects are the ranks that wait for nobody, or else the smallest group.
        ordered = sorted(groups.items(), key=lambda pair: (pair[0][0] != "waits", -len(pair[1])))
        suspect, event = ordered[-1][1][0], (stalled[0].stall if stalled else None) or left_waiting[0].ending
        parts = [f"{_ranks_with_verb(ranks, verb)} {whereabouts}" for (verb, whereabouts), ranks in ordered]
        message = "; ".join(parts if len(parts) <= _MOST_GROUPS else [parts[0], "…", *parts[1 - _MOST_GROUPS :]])
        if len(self._ranks) == 1:
            message = f"the run hangs {ordered[0][0][1]}"
        if "seconds" in event:
            message += f". No step had ended for {event['seconds']:.3g} s"
        if waiting := (suspect.stall or event).get("waiting_steps"):
            message += f". The device had not finished step {waiting[0]}, nor the {len(waiting) - 1} after it"
        return self._make_finding(suspect, STALLED, message, suspect.stall or event)

    def _past_stall_finding(self, rank: _RankEnding) -> Finding:
        """Return an `info` finding for a stall from which the run recovered."""
        stall = rank.manifest["past_stall"]
        message = (
            f"no step ended for over {stall['seconds']:.3g} s, at {place_text(stall['place'])}. The run then went on"
        )
        return self._make_finding(rank, STALLED, message, stall, "info")

    def _headline(self) -> str | None:
        """Return a sentence on the signal, caught exception or kill that ended the attempt, or else None."""
        for rank in (rank for rank in self._ranks if rank.kind == record.SIGNAL):
            return f"{rank.ending['signal']} ended the run in step {rank.ending['step']}, at {place_text(rank.place)}."
        for rank in (rank for rank in self._ranks if rank.kind == record.EXCEPTION):
            return (
                f"{rank.ending['type']} ended the recording in step {rank.ending['step']}, at {place_text(rank.place)}."
            )
        if not all(rank.kind in (record.KILLED, record.FINISHED) for rank in self._ranks):
            return None
        for rank in (rank for rank in self._ranks if rank.kind == record.KILLED):
            where = "" if rank.place is None else f", at {place_text(rank.place)}"
            when = f"in step {self._next_step(rank)} or just after"
            return f"The run was killed, as by SIGKILL, {when}{where}{self._memory_limit_note(rank)}."
        return None


def _other_ranks_phrase(count: int) -> str:
    """Return a phrase such as "3 other ranks"."""
    return f"{count:,} other rank{'s' * (count != 1)}"


def _ranks_with_verb(ranks: list[_RankEnding], verb: str) -> str:
    """Return the start of a sentence about some ranks, such as "rank 2 is" or "7 ranks wait"."""
    if len(ranks) == 1:
        return f"rank {ranks[0].number} {verb}"
    plural = {"has": "have", "waits": "wait", "is": "are"}[verb]
    return (
        f"{len(ranks):,} ranks {plural}"
        if verb == "waits"
        else f"{ranks_phrase({rank.number for rank in ranks})} {plural}"
    )


def outcome_of(run: RunTables, attempt: int, manifests: Sequence[dict[str, Any]], has_mismatch: bool) -> Outcome:
    """Return the findings or the headline that explain how an attempt ended. A clean finish has neither.

    Manifests from versions that recorded no endings have no `thread`, and are ignored.
    """
    known = [manifest for manifest in manifests if "thread" in manifest]
    if all(
        manifest["finished"] and not manifest.get("ending") and not manifest.get("past_stall") for manifest in known
    ):
        return Outcome(None, [])
    return _AttemptEnding(run, attempt, [_read_rank_ending(run, manifest) for manifest in known]).outcome(has_mismatch)
