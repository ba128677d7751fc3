"""How an attempt ended, from what its ranks have left: the first failure, or the rank that the others wait for."""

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

_NEAR_THE_LIMIT = 0.85
_MOST_GROUPS = 4


@dataclass
class _Rank:
    number: int
    manifest: dict[str, Any]
    kind: str  # of its ending
    ending: Ending  # for a rank that was killed, only its time and what a native crash has left
    stall: Ending | None

    @property
    def has_crashed(self) -> bool:
        if self.kind == record.KILLED:
            return "type" in self.ending
        return self.kind == record.EXCEPTION and self.ending["is_uncaught"]

    @property
    def place(self) -> Any:
        return (self.stall or self.ending).get("place")


@dataclass(frozen=True)
class Outcome:
    headline: str | None  # of an end that is no finding, such as a pre-emption
    findings: list[Finding]


def _rank_of(run: RunTables, manifest: dict[str, Any]) -> _Rank:
    kind = liveness.ending_of(run.path, manifest)
    ending = cast(Ending, dict(manifest.get("ending") or {}))
    stall: Ending | None = manifest.get("stall")
    if kind == record.EXCEPTION and not liveness.is_alive(run.path, manifest):  # it would have said that it was caught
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
    return _Rank(manifest["rank"], manifest, kind, ending, stall)


class _Attempt:
    def __init__(self, run: RunTables, attempt: int, ranks: list[_Rank]) -> None:
        self._run, self._attempt, self._ranks = run._quiet(), attempt, ranks

    def _steps(self, rank: _Rank) -> Any:
        return self._run.steps(rank=rank.number, attempt=self._attempt)

    def _finding(self, rank: _Rank, rule: str, message: str, about: Ending, severity: str = "error") -> Finding:
        step = about["step"] if "step" in about else self._next_step(rank)
        where = about.get("optimizer", "0"), step, None, about.get("module"), None
        figures = {name: float(size) for name, size in about.get("memory", {}).items()}
        return Finding(*where, rule, severity, message, ADVICE[rule], figures, self._attempt, rank.number)

    def _next_step(self, rank: _Rank) -> int:
        steps = self._steps(rank)["step"]
        return int(steps.max()) + 1 if len(steps) else 0

    def outcome(self) -> Outcome:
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
        past = [self._past_stall(rank) for rank in ranks if rank.manifest.get("past_stall")][:1]
        if first := next((rank for rank in crashed if rank not in left_waiting), None):
            return Outcome(None, [self._crash(first, crashed), *past])
        witnesses = [*left_waiting, *stalled, *(rank for rank in ranks if rank.kind == record.SIGNAL)]
        if vanished and witnesses and self._died_first(vanished, witnesses):
            return Outcome(None, [self._vanished(vanished), *past])
        if stalled or (left_waiting and len(left_waiting) < len(ranks)):
            return Outcome(None, [self._hang(stalled, left_waiting), *past])
        return Outcome(None, [self._crash(crashed[0], crashed), *past]) if crashed else Outcome(self._headline(), past)

    def _died_first(self, vanished: list[_Rank], witnesses: list[_Rank]) -> bool:
        """A rank that hangs shows life until it is killed with the others."""
        noticed = min((rank.stall or rank.ending)["time"] for rank in witnesses)
        return min(rank.ending["time"] for rank in vanished) < noticed

    def _crash(self, first: _Rank, crashed: list[_Rank]) -> Finding:
        ending, words = first.ending, record.crash_text(first.ending)
        if first.kind == record.KILLED:
            words = f"a native crash ({ending['type']}) ended the run at {place_text(ending['place'])}"
        alike = {rank.number for rank in crashed if (rank.ending["type"], rank.place) == (ending["type"], first.place)}
        sentences = [words, f"Its message is: {ending['message'].rstrip('.')}" if ending.get("message") else ""]
        sentences += [ending.get("batch", "")[:1].upper() + ending.get("batch", "")[1:]]
        if ending.get("is_out_of_memory"):
            sentences += self._before_the_lack(first)
        if others := [rank for rank in self._ranks if rank.number not in alike and rank.kind != record.FINISHED]:
            sentences.append(f"It began on {ranks_phrase(alike)}, which {_ranks(len(others))} could not go on without")
        elif len(alike) > 1:
            sentences.append(f"It is the same on {ranks_phrase(alike)}")
        rule = OUT_OF_MEMORY if ending.get("is_out_of_memory") else CRASHED
        return self._finding(first, rule, ". ".join(filter(None, sentences)), ending)

    def _before_the_lack(self, rank: _Rank) -> list[str]:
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
            own, most = int(sizes.iloc[-1]), int(sizes.iloc[:-1].max())
            rank_of_it = "the largest so far" if own > most else "not the largest so far"
            sentences.append(
                f"This batch was {rank_of_it}: it has {own:,} elements, and earlier ones had up to {most:,}"
            )
        return sentences

    def _vanished(self, vanished: list[_Rank]) -> Finding:
        first = min(vanished, key=lambda rank: rank.ending["time"])
        words = f"{ranks_phrase({rank.number for rank in vanished})} died first and left no trace, as after SIGKILL"
        words += (
            f"{self._near_the_limit(first)}. {_ranks(len(self._ranks) - len(vanished)).capitalize()} could not go on"
        )
        return self._finding(first, CRASHED, words, first.ending)

    def _near_the_limit(self, rank: _Rank) -> str:
        used, limit = (
            self._steps(rank)["host_memory_bytes"].dropna(),
            rank.manifest.get("environment", {}).get("memory_limit"),
        )
        if not len(used) or not limit or used.iloc[-1] < _NEAR_THE_LIMIT * limit:
            return ""
        return (
            f". It had {size_text(used.iloc[-1])} of the machine's {size_text(limit)}, so it may have run out of memory"
        )

    def _hang(self, stalled: list[_Rank], left_waiting: list[_Rank]) -> Finding:
        groups = defaultdict[tuple[str, str], list[_Rank]](list)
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
        # The odd ranks are those that wait for nobody, or else the fewest.
        ordered = sorted(groups.items(), key=lambda pair: (pair[0][0] != "waits", -len(pair[1])))
        odd, about = ordered[-1][1][0], (stalled[0].stall if stalled else None) or left_waiting[0].ending
        parts = [f"{_subject(ranks, verb)} {rest}" for (verb, rest), ranks in ordered]
        words = "; ".join(parts if len(parts) <= _MOST_GROUPS else [parts[0], "…", *parts[1 - _MOST_GROUPS :]])
        if len(self._ranks) == 1:
            words = f"the run hangs {ordered[0][0][1]}"
        if "seconds" in about:
            words += f". No step had ended for {about['seconds']:.3g} s"
        if waiting := (odd.stall or about).get("waiting_steps"):
            words += f". The device had not finished step {waiting[0]}, nor the {len(waiting) - 1} after it"
        return self._finding(odd, STALLED, words, odd.stall or about)

    def _past_stall(self, rank: _Rank) -> Finding:
        stall = rank.manifest["past_stall"]
        words = (
            f"no step ended for over {stall['seconds']:.3g} s, at {place_text(stall['place'])}. The run then went on"
        )
        return self._finding(rank, STALLED, words, stall, "info")

    def _headline(self) -> str | None:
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
            return f"The run was killed, as by SIGKILL, {when}{where}{self._near_the_limit(rank)}."
        return None


def _ranks(count: int) -> str:
    return f"{count:,} other rank{'s' * (count != 1)}"


def _subject(ranks: list[_Rank], verb: str) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0].number} {verb}"
    plural = {"has": "have", "waits": "wait", "is": "are"}[verb]
    return (
        f"{len(ranks):,} ranks {plural}"
        if verb == "waits"
        else f"{ranks_phrase({rank.number for rank in ranks})} {plural}"
    )


def outcome_of(run: RunTables, attempt: int, manifests: Sequence[dict[str, Any]]) -> Outcome:
    """A manifest from before endings were recorded has no `thread`, and gets no verdict."""
    known = [manifest for manifest in manifests if "thread" in manifest]
    if all(
        manifest["finished"] and not manifest.get("ending") and not manifest.get("past_stall") for manifest in known
    ):
        return Outcome(None, [])
    return _Attempt(run, attempt, [_rank_of(run, manifest) for manifest in known]).outcome()
