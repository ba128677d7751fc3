"""Agreeing among ranks on whether a step is bad.

That goes over a Gloo group of our own, on the host: it adds no wait for a device, and nothing to the program's groups.
"""

import contextlib
import ctypes
import json
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from trainprobe.adapters.torch import _compat
from trainprobe.core.errors import describe
from trainprobe.core.interrupts import own_faults
from trainprobe.core.shards import ranks_text
from trainprobe.replay.ranks import IN_AN_INCIDENT, Ranks, Terms

MEETING_PATIENCE_S = 30.0
_CONNECTING_PATIENCE_S = 120.0
_SAVING_PATIENCE_S = 1800.0
_FIRST_POLL_S, _LONGEST_POLL_S = 0.2, 2.0  # the time between checks of whether a rank has left
_OBSTACLES = {b"some": "not every rank has this setting", b"unlike": "the ranks' bad_step, side_pass or audit differ"}
_meetings = Counter[str]()
_retired = deque[Any](maxlen=16)  # old groups stay open: closing one would break a sum that a rank still receives


class _GlooRanks(Ranks):
    """Ranks that talk over a Gloo group of their own.

    Each collective is a numbered round. A rank that leaves notes in the store the first round that it will miss.
    """

    def __init__(self, store: Any, index: int, size: int, timeout_s: float, warn: Callable[[str], None]) -> None:
        super().__init__()
        self.index, self.size, self._warn = index, size, warn
        self._store, self._timeout_s, self._longest_s = store, timeout_s, max(timeout_s, _SAVING_PATIENCE_S)
        self._group: Any = None
        self._round, self._pending = 0, None

    def connect(self) -> None:
        """Create the Gloo group. If that fails, this rank goes on alone."""
        connecting = timedelta(seconds=min(_CONNECTING_PATIENCE_S, self._timeout_s / 3))
        try:
            self._group = _compat.gloo_group(
                self._store, self.index, self.size, connecting, timedelta(seconds=2 * self._longest_s)
            )
        except own_faults() as error:  # `leave` warns of it
            self.leave(f"the ranks could not connect: {describe(error)}")

    def sum(self, values: Sequence[float], patience: float = IN_AN_INCIDENT) -> list[float]:
        """All-reduce the values over the ranks. If the round fails, return this rank's own."""
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        return total.tolist() if self._run_round(lambda: self._group.allreduce([total]), patience) else list(values)

    def share(self, value: Any) -> list[Any]:
        """All-gather a JSON-serialisable value, and return each rank's. If the round fails, return only this rank's."""
        text = json.dumps(value).encode()
        lengths = self.sum([len(text) * (index == self.index) for index in range(self.size)])
        payload = torch.tensor(list(text.ljust(int(max(lengths)))), dtype=torch.uint8, device="cpu")
        payloads = [torch.empty_like(payload) for _ in range(self.size)]
        if not self._run_round(lambda: self._group.allgather([payloads], [payload]), IN_AN_INCIDENT):
            return [value]
        return [json.loads(bytes(received.tolist())) for received in payloads]

    def _run_round(self, start: Callable[[], Any], patience: float) -> bool:
        """Start a collective and wait for it, and return whether all ranks took part. If not, leave the group."""
        if self._group is None:
            return False
        try:
            with _compat.without_dispatch_modes():
                self._pending = start()
            if obstacle := self._wait(self._pending, min(patience * self._timeout_s, self._longest_s)):
                self.leave(obstacle)
            self._round, self._pending = self._round + 1, None
        except own_faults() as error:  # `leave` warns of it
            self.leave(f"another rank has stopped answering: {describe(error)}")
        return self._group is not None

    def _wait(self, work: Any, patience_s: float) -> str | None:
        """Wait for a collective, and return None, or the reason for giving up.

        It polls, so that signal handlers can run.
        """
        deadline, poll_s = time.monotonic() + patience_s, _FIRST_POLL_S
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # it has not ended yet, or the last line raises this again
                work.wait(timedelta(seconds=poll_s))
                return None
            if not work.is_completed() and self._store.check([f"left/{self._round}"]):
                return "another rank has stopped its probe, or has failed"
            if not work.is_completed() and time.monotonic() > deadline:
                return f"another rank has not answered for {patience_s:.3g} s"
            poll_s = min(2 * poll_s, _LONGEST_POLL_S)
        work.wait()
        return None

    def leave(self, reason: str | None = None) -> None:
        """Go on as a single rank, tell the others through the store not to wait, and warn if there is a `reason`."""
        if self.obstacle is not None:
            return
        group, pending, self._group = self._group, self._pending, None
        self.size, self.index, self.in_lockstep, self.shards, self.has_strangers = 1, 0, False, False, True
        self.obstacle = reason or "this rank has stopped its probe"
        _retired.append(group)
        if pending is not None:  # the group's destructor would wait for it, also as the interpreter ends
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((group, pending)))
        with contextlib.suppress(RuntimeError):  # the store has ended with its rank, which the others notice too
            # A round that has begun here may still end for the others.
            for missed in range(self._round, self._round + 1 + (pending is not None)):
                if distributed.is_initialized():
                    self._store.set(f"left/{missed}", "")
        if reason is not None:
            self._warn(f"each rank is on its own from here on, and bad_step only explains, since {reason}")


def ranks_of(data_parallel: Any, sharded: Any, synchronises: bool, terms: Terms, warn: Callable[[str], None]) -> Ranks:
    """Connect to the other ranks of the model's DDP wrapper or of its DTensor `sharded`.

    Return a rank that decides alone where that is impossible or unsafe. `synchronises` says that the model has
    SyncBatchNorm.
    """
    if not (distributed.is_available() and distributed.is_initialized()) or distributed.get_world_size() == 1:
        return Ranks()
    shards = sharded is not None
    group = distributed.group.WORLD if shards or data_parallel is None else data_parallel.process_group
    members, timeout_s = distributed.get_process_group_ranks(group), _compat.group_timeout(group).total_seconds()
    name = f"trainprobe/{ranks_text(members)}"
    _meetings[name] += 1
    store = _compat.store_under(f"{name}/{_meetings[name]}")
    if obstacle := _OBSTACLES.get(_rendezvous(store, len(members), terms, min(MEETING_PATIENCE_S, timeout_s / 3))):
        warn(f"no update is left out, and no sharded pass runs again, since {obstacle}")
        return Ranks(has_strangers=True, obstacle=obstacle)
    if len(members) < distributed.get_world_size() and not (terms.action or synchronises):
        return Ranks(has_strangers=True)  # a collective of a replay could wait for a rank outside the group
    # Under `Join`, a rank that has run out of data makes no more steps. Without a wrapper, that may be so too.
    if not shards and (data_parallel is None or _compat.allows_uneven_inputs(data_parallel)):
        return Ranks(has_strangers=True)
    ranks = _GlooRanks(store, members.index(distributed.get_rank()), len(members), timeout_s, warn)
    ranks.in_lockstep, ranks.shards = shards or synchronises, shards
    for axis, placement in enumerate(sharded.placements if shards else ()):
        ranks.replicas *= sharded.device_mesh.size(axis) if placement.is_replicate() else 1
    ranks.connect()
    return ranks


def _rendezvous(store: Any, size: int, terms: Terms, patience_s: float) -> bytes:
    """Wait in the store for all ranks, and return b"all", b"some" if one is missing, or b"unlike"
    if their terms differ.

    The first rank to reach a verdict decides for all.
    """
    if store.compare_set("terms", "", own_terms := json.dumps(terms)) != own_terms.encode():
        store.compare_set("verdict", "", "unlike")
    count, deadline = store.add("count", 1), time.monotonic() + patience_s
    while count < size and time.monotonic() < deadline and not store.check(["verdict"]):
        time.sleep(0.01)
        count = store.add("count", 0)
    return bytes(store.compare_set("verdict", "", "all" if count >= size else "some"))
