"""Recording how a session ends, and detecting hangs. Steps have no overhead from it: a thread polls their counters."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from trainprobe.core.data.batch_note import note_path
from trainprobe.core.errors import describe, printable, say
from trainprobe.core.runtime.session import Session
from trainprobe.core.schema.findings import Finding
from trainprobe.endings import process, provenance
from trainprobe.endings.exceptions import describe_exception
from trainprobe.endings.platform import Platform
from trainprobe.endings.record import (
    ADVICE,
    CRASHED,
    EXCEPTION,
    OUT_OF_MEMORY,
    SIGNAL,
    STALLED,
    Ending,
    Frame,
    crash_text,
    place_in,
    place_text,
)
from trainprobe.endings.stacks import StackFile, WatchdogTimer
from trainprobe.endings.stalls import StallJudge

_POLL_INTERVAL_S = 1.0
_STEPS_AFTER_A_SIGNAL = 100  # after so many more steps, a signal is taken not to have ended the run


class EndingStore(Protocol):
    """The part of the run's writer through which an ending is stored."""

    rank: int

    @property
    def attempt(self) -> int: ...

    @property
    def identity(self) -> str: ...

    @property
    def stacks_path(self) -> Path: ...

    def remember(self, **state: Any) -> None:
        """Have these entries saved in the rank's manifest soon, even after the run has been closed."""

    def describe(self, facts: Mapping[str, Any]) -> None:
        """Add facts to the manifest's description of the environment."""

    def report_final_finding(self, finding: Finding) -> None:
        """Store the finding about a crash, and post it to `notify`, before the process ends."""

    def found(self, finding: Finding) -> None: ...


class EndWatch:
    """Watches one session for an exception, a signal or a stall, and records it in the manifest and as a finding."""

    def __init__(self, store: EndingStore, platform: Platform, stall_s: float | None, is_first_rank: bool) -> None:
        self._store, self._platform, self._is_first_rank = store, platform, is_first_rank
        self._stall_judge, self._poll_interval_s = StallJudge(stall_s), min(_POLL_INTERVAL_S, (stall_s or 4.0) / 4)
        self._undo, self._stopped = ExitStack(), threading.Event()
        self._ending: Ending | None = None
        self._stall: Ending | None = None
        self._error_id: int | None = None  # the id of the exception that `_ending` describes
        self._stacks: StackFile | None = None
        self._steps_at_signal, self._counters_at_error = 0, (0, 0, 0)

    def start(self, session: Session) -> None:
        """Open the stack file and the note of the last batch, hook uncaught exceptions, and start the stall thread."""
        self._session, self._thread_id, self._script_folder = (
            session,
            threading.get_ident(),
            provenance.script_folder(),
        )
        self._store.remember(thread=self._thread_id)
        with contextlib.suppress(OSError):  # the writer warns of a folder that cannot be written
            self._stacks = StackFile(self._store.stacks_path, self._undo)
        session.batch_note.keep_in(path := note_path(self._store.identity))
        self._undo.callback(path.unlink, missing_ok=True)
        process.add(self)
        self._watcher = threading.Thread(target=self._watch_for_stalls, name="trainprobe-stalls", daemon=True)
        self._watcher.start()

    # Called by the session, and by the process's hooks.

    def stopping(self) -> None:
        """Stop watching as the session stops, and record any exception that is propagating.

        That exception may end the process or be caught further out, so the process's hooks stay until that is known.
        """
        if self._stopped.is_set():
            return
        self._stopped.set()
        if (error := sys.exc_info()[1]) is not None:
            self._record_exception(error)
        self._describe_framework()
        if threading.current_thread() is not self._watcher:
            self._watcher.join(3.0)
        if self._ending is None:
            self._end_stall()
        self._undo.close()
        if self._ending is None or self._ending["kind"] != EXCEPTION or self._ending["is_uncaught"]:
            process.remove(self)

    def terminated(self) -> None:
        """Record SIGTERM as the ending, with the training thread's line and last batch, unless there is an ending."""
        if self._ending is None and not self._stopped.is_set():
            self._steps_at_signal = self._session.steps_ended
            self._ending = self._time_and_step() | Ending(
                kind=SIGNAL, signal="SIGTERM", place=self._place(self._training_stack())
            )
            self._store.remember(ending=self._ending, batch=self._session.batch_note.words())
            note_path(self._store.identity).unlink(missing_ok=True)

    def uncaught(self, error: BaseException, thread: int | None = None) -> None:
        """Mark the recorded exception as uncaught, and report the finding `crashed` or `out_of_memory`.

        An exception in a thread that does not train is ignored.
        """
        is_training_thread = (
            any(hooks.recorder.thread == thread for hooks in self._session.followed) or thread == self._thread_id
        )
        if thread is not None and not is_training_thread:
            return
        if not self._stopped.is_set():
            self._record_exception(error)
        ending = self._ending
        if ending is None or ending["kind"] != EXCEPTION or ending["is_uncaught"]:
            return
        if not any(id(link) == self._error_id for link in _exception_chain(error)):
            return
        self._ending = ending = ending | Ending(is_uncaught=True)
        self._store.remember(ending=ending)
        rule = OUT_OF_MEMORY if ending["is_out_of_memory"] else CRASHED
        self._store.report_final_finding(self._finding(ending, rule, crash_text(ending)))

    def process_ends(self) -> None:
        """Remove a recorded exception from the manifest at the process's exit, if the program caught it after all."""
        if self._ending is not None and self._ending["kind"] == EXCEPTION and not self._ending["is_uncaught"]:
            self._store.remember(ending=None)

    def forked(self) -> None:
        """Stop watching in a forked child, without closing or deleting the parent's files."""
        self._stopped.set()
        self._undo.pop_all()
        if self._stacks is not None:
            self._stacks.stop_catching_crashes()

    def _record_exception(self, error: BaseException) -> None:
        """Store an exception as the provisional ending, or a KeyboardInterrupt as SIGINT. Ignore a clean exit."""
        is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0)
        if is_clean_exit or isinstance(error, GeneratorExit) or id(error) == self._error_id:
            return
        if self._ending is not None and (self._ending["kind"] == SIGNAL or isinstance(error, SystemExit)):
            return  # the program is only exiting because of the signal or exception that is already recorded
        try:
            ending = self._time_and_step() | describe_exception(error, self._session.sources(), self._platform)
        except Exception as failure:  # noqa: BLE001 - nothing may take the place of the program's own exception
            say(f"the exception that ends the run could not be described: {describe(failure)}")
            return
        ending["batch"] = "; ".join(filter(None, [self._session.batch_note.words(), ending.get("batch")]))
        ending["is_uncaught"] = False
        if isinstance(error, KeyboardInterrupt):
            ending = self._time_and_step() | Ending(kind=SIGNAL, signal="SIGINT", place=ending["place"])
        self._counters_at_error = self._progress_counters()
        self._ending, self._error_id = ending, id(error)
        self._store.remember(ending=ending)

    def _time_and_step(self) -> Ending:
        """Return an `Ending` that has only the current time, and the most recently active optimizer with its step."""
        recorders = [hooks.recorder for hooks in self._session.followed]
        recorder = max(recorders, key=lambda candidate: (candidate.in_step, candidate.last_gradient), default=None)
        label, step = ("0", 0) if recorder is None else (recorder.source.label, recorder.next_step or 0)
        return Ending(time=time.time(), optimizer=label, step=step)

    def _finding(self, ending: Ending, rule: str, message: str) -> Finding:
        """Return an error finding of `rule` for the optimizer, step and module of an ending or a stall."""
        where = ending["optimizer"], ending["step"], None, ending.get("module"), None
        return Finding(*where, rule, "error", message, ADVICE[rule], {}, self._store.attempt, self._store.rank)

    # The thread that watches for stalls.

    def _watch_for_stalls(self) -> None:
        """Poll the session's progress until it stops, and record long pauses. The first rank also stores the git
        commit.
        """
        with ExitStack() as undo:
            timer = None if self._stacks is None else WatchdogTimer(self._stacks.descriptor, undo)
            if timer is not None:
                timer.restart(self._stall_judge.limit_s + 2 * self._poll_interval_s)
            if self._is_first_rank:
                self._store.describe({"git": provenance.git_facts(self._script_folder)})
            counters, last_progress, last_poll = self._progress_counters(), time.monotonic(), time.monotonic()
            while not self._stopped.wait(self._poll_interval_s):
                now, was_suspended, last_poll = (
                    time.monotonic(),
                    time.monotonic() - last_poll > self._stall_judge.limit_s,
                    time.monotonic(),
                )
                if timer is not None:
                    timer.restart(self._stall_judge.limit_s + 2 * self._poll_interval_s)
                if (
                    new_counters := self._progress_counters()
                ) != counters or was_suspended:  # the whole process may have been suspended
                    self._handle_progress(now - last_progress, counters[0], was_suspended)
                    counters, last_progress = new_counters, now
                elif now - last_progress >= self._stall_judge.limit_s:
                    self._record_stall(now - last_progress)

    def _progress_counters(self) -> tuple[int, int, int]:
        """Return the counts of steps, backward passes and model calls. A change in any of them is a sign of life."""
        session = self._session
        return (
            session.steps_ended,
            sum(hooks.recorder.passes_begun for hooks in session.followed),
            session.batch_note.calls,
        )

    def _handle_progress(self, pause_s: float, earlier_steps: int, was_suspended: bool) -> None:
        """Handle a sign of life: note the pause's length, end any stall, and drop an ending that the run survived."""
        if earlier_steps:
            self._stall_judge.pause_ended(pause_s)
        elif self._session.steps_ended:
            self._describe_framework()
        if was_suspended and self._stacks is not None:
            self._stacks.clear()
        self._end_stall()
        is_past_a_signal = self._session.steps_ended > self._steps_at_signal + _STEPS_AFTER_A_SIGNAL
        # the steps since the last poll may predate the exception
        is_past_an_error = self._progress_counters() != self._counters_at_error
        if self._ending is not None and (is_past_an_error if self._ending["kind"] == EXCEPTION else is_past_a_signal):
            self._ending = None
            self._store.remember(ending=None)

    def _describe_framework(self) -> None:
        """Add the framework's devices and numerical settings to the manifest's environment."""
        with contextlib.suppress(Exception):  # queries to a device that has failed may raise
            self._store.describe(self._platform.facts())

    def _training_stack(self) -> list[Frame]:
        """Return the training thread's current frames, innermost first."""
        threads = (hooks.recorder.thread for hooks in self._session.followed)
        frame = sys._current_frames().get(next(filter(None, threads), self._thread_id))
        walked = () if frame is None else traceback.walk_stack(frame)
        return [Frame(stack_frame.f_code.co_filename, line, stack_frame.f_code.co_name) for stack_frame, line in walked]

    def _place(self, frames: list[Frame]) -> Any:
        """Return the `Place` of a stack. If it waits in a library while a collective is unfinished, name the
        collective.
        """
        place = place_in(frames)
        if not place["is_collective"] and place["doing"] is not None:
            with contextlib.suppress(Exception):  # queries to a device that has failed may raise
                if collective := self._platform.unfinished_collective():
                    place.update({"doing": collective, "is_collective": True})
        return place

    def _record_stall(self, seconds: float) -> None:
        """Save the stacks, the finished steps and a long pause's details. Report `stalled` when it first is alarming.

        A stall that is already recorded is saved again only if its verdict is worse or it has lasted half as long
        again.
        """
        frames, previous = self._training_stack(), self._stall
        is_unusual, is_alarming = self._stall_judge.judge(seconds, frames)
        if (
            previous is not None
            and (is_unusual, is_alarming) <= (previous["is_unusual"], previous["is_told"])
            and seconds < 1.5 * previous["seconds"]
        ):
            return
        if self._stacks is not None:
            self._stacks.dump()
        is_first_alarm = is_alarming and not (previous and previous["is_told"])
        if not any(frame.file.endswith("graphs.py") for frame in frames):  # a device query would spoil a graph capture
            flusher = threading.Thread(target=self._session.flush_arrived, args=(True, False), daemon=True)
            flusher.start()
            flusher.join(1.0)
        stall = self._time_and_step() | Ending(
            place=self._place(frames), seconds=seconds, batch=self._session.batch_note.words()
        )
        waiting_steps = sorted(step for _, step in list(self._session.records.owed) if step != stall["step"])
        stall |= Ending(
            is_unusual=is_unusual,
            is_told=is_alarming or bool(previous and previous["is_told"]),
            waiting_steps=waiting_steps,
        )
        self._stall = stall
        self._store.remember(stall=stall)
        if is_first_alarm:
            finding = self._finding(
                stall, STALLED, f"no step has ended for {seconds:.0f} s, at {place_text(stall['place'])}"
            )
            self._store.found(finding)
            say(f"{finding}. {printable(finding.advice)}")

    def _end_stall(self) -> None:
        """Clear the current stall and its stacks. One that was reported stays in the manifest as `past_stall`."""
        if (stall := self._stall) is not None:
            self._stall = None
            self._store.remember(stall=None, **{"past_stall": stall} if stall["is_told"] else {})
            if self._stacks is not None:
                self._stacks.clear()


def _exception_chain(error: BaseException | None) -> list[BaseException]:
    """Return an exception followed by its causes or contexts, up to 100 in all."""
    links: list[BaseException] = []
    while error is not None and len(links) < 100:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links
