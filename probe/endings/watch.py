"""Watching one session for its end. No step makes a call for it: a thread looks at the session's counters."""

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
from trainprobe.endings.stacks import DeadMansTimer, StackFile
from trainprobe.endings.stalls import Patience

_LOOK_EVERY_S = 1.0
_STEPS_AFTER_A_SIGNAL = 100  # after which the program has shown that it goes on


class EndingStore(Protocol):
    rank: int

    @property
    def attempt(self) -> int: ...

    @property
    def identity(self) -> str: ...

    @property
    def stacks_path(self) -> Path: ...

    def remember(self, **state: Any) -> None:
        """Put it into the manifest soon, also after the run has been closed."""

    def describe(self, facts: Mapping[str, Any]) -> None:
        """Add to the manifest's environment."""

    def tell_last(self, finding: Finding) -> None:
        """Store and post a finding before the process ends."""

    def found(self, finding: Finding) -> None: ...


class EndWatch:
    def __init__(self, store: EndingStore, platform: Platform, stall_s: float | None, is_first_rank: bool) -> None:
        self._store, self._platform, self._is_first_rank = store, platform, is_first_rank
        self._patience, self._look_every_s = Patience(stall_s), min(_LOOK_EVERY_S, (stall_s or 4.0) / 4)
        self._undo, self._stopped = ExitStack(), threading.Event()
        self._ending: Ending | None = None
        self._stall: Ending | None = None
        self._error_id: int | None = None  # of the exception that `_ending` describes
        self._stacks: StackFile | None = None
        self._steps_at_signal, self._signs_at_error = 0, (0, 0, 0)

    def start(self, session: Session) -> None:
        self._session, self._thread, self._folder = session, threading.get_ident(), provenance.script_folder()
        self._store.remember(thread=self._thread)
        with contextlib.suppress(OSError):  # the writer warns of a folder that cannot be written
            self._stacks = StackFile(self._store.stacks_path, self._undo)
        session.batch_note.keep_in(path := note_path(self._store.identity))
        self._undo.callback(path.unlink, missing_ok=True)
        process.add(self)
        self._watcher = threading.Thread(target=self._watch, name="trainprobe-stalls", daemon=True)
        self._watcher.start()

    # What the session and the process tell.

    def stopping(self) -> None:
        """An exception that is on its way may be the last, or may be caught further out."""
        if self._stopped.is_set():
            return
        self._stopped.set()
        if (error := sys.exc_info()[1]) is not None:
            self._note(error)
        self._describe_framework()
        if threading.current_thread() is not self._watcher:
            self._watcher.join(3.0)
        if self._ending is None:
            self._end_stall()
        self._undo.close()
        if self._ending is None or self._ending["kind"] != EXCEPTION or self._ending["is_uncaught"]:
            process.remove(self)

    def terminated(self) -> None:
        if self._ending is None and not self._stopped.is_set():
            self._steps_at_signal = self._session.steps_ended
            self._ending = self._moment() | Ending(kind=SIGNAL, signal="SIGTERM", place=self._place(self._frames()))
            self._store.remember(ending=self._ending, batch=self._session.batch_note.words())
            note_path(self._store.identity).unlink(missing_ok=True)

    def uncaught(self, error: BaseException, thread: int | None = None) -> None:
        trains_there = (
            any(hooks.recorder.thread == thread for hooks in self._session.followed) or thread == self._thread
        )
        if thread is not None and not trains_there:
            return
        if not self._stopped.is_set():
            self._note(error)
        ending = self._ending
        if ending is None or ending["kind"] != EXCEPTION or ending["is_uncaught"]:
            return
        if not any(id(link) == self._error_id for link in _chain(error)):
            return
        self._ending = ending = ending | Ending(is_uncaught=True)
        self._store.remember(ending=ending)
        rule = OUT_OF_MEMORY if ending["is_out_of_memory"] else CRASHED
        self._store.tell_last(self._finding(ending, rule, crash_text(ending)))

    def process_ends(self) -> None:
        if self._ending is not None and self._ending["kind"] == EXCEPTION and not self._ending["is_uncaught"]:
            self._store.remember(ending=None)

    def forked(self) -> None:
        self._stopped.set()
        self._undo.pop_all()
        if self._stacks is not None:
            self._stacks.let_go()

    def _note(self, error: BaseException) -> None:
        is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0)
        if is_clean_exit or isinstance(error, GeneratorExit) or id(error) == self._error_id:
            return
        if self._ending is not None and (self._ending["kind"] == SIGNAL or isinstance(error, SystemExit)):
            return  # the program ends as a signal has asked it to, or passes an exception's end on
        try:
            ending = self._moment() | describe_exception(error, self._session.sources(), self._platform)
        except Exception as failure:  # noqa: BLE001 - nothing may take the place of the program's own exception
            say(f"the exception that ends the run could not be described: {describe(failure)}")
            return
        ending["batch"] = "; ".join(filter(None, [self._session.batch_note.words(), ending.get("batch")]))
        ending["is_uncaught"] = False
        if isinstance(error, KeyboardInterrupt):
            ending = self._moment() | Ending(kind=SIGNAL, signal="SIGINT", place=ending["place"])
        self._signs_at_error = self._signs()
        self._ending, self._error_id = ending, id(error)
        self._store.remember(ending=ending)

    def _moment(self) -> Ending:
        recorders = [hooks.recorder for hooks in self._session.followed]
        recorder = max(recorders, key=lambda own: (own.in_step, own.last_gradient), default=None)
        label, step = ("0", 0) if recorder is None else (recorder.source.label, recorder.next_step or 0)
        return Ending(time=time.time(), optimizer=label, step=step)

    def _finding(self, ending: Ending, rule: str, message: str) -> Finding:
        where = ending["optimizer"], ending["step"], None, ending.get("module"), None
        return Finding(*where, rule, "error", message, ADVICE[rule], {}, self._store.attempt, self._store.rank)

    # The watching thread.

    def _watch(self) -> None:
        with ExitStack() as undo:
            timer = None if self._stacks is None else DeadMansTimer(self._stacks.descriptor, undo)
            if timer is not None:
                timer.wind(self._patience.limit_s + 2 * self._look_every_s)
            if self._is_first_rank:
                self._store.describe({"git": provenance.git_facts(self._folder)})
            signs, since, looked = self._signs(), time.monotonic(), time.monotonic()
            while not self._stopped.wait(self._look_every_s):
                now, was_held_up, looked = (
                    time.monotonic(),
                    time.monotonic() - looked > self._patience.limit_s,
                    time.monotonic(),
                )
                if timer is not None:
                    timer.wind(self._patience.limit_s + 2 * self._look_every_s)
                if (present := self._signs()) != signs or was_held_up:  # the whole process may have been suspended
                    self._life_goes_on(now - since, signs[0], was_held_up)
                    signs, since = present, now
                elif now - since >= self._patience.limit_s:
                    self._stalls(now - since)

    def _signs(self) -> tuple[int, int, int]:
        session = self._session
        return (
            session.steps_ended,
            sum(hooks.recorder.passes_begun for hooks in session.followed),
            session.batch_note.calls,
        )

    def _life_goes_on(self, pause_s: float, earlier_steps: int, was_held_up: bool) -> None:
        if earlier_steps:
            self._patience.pause_ended(pause_s)
        elif self._session.steps_ended:
            self._describe_framework()
        if was_held_up and self._stacks is not None:
            self._stacks.clear()
        self._end_stall()
        is_past_a_signal = self._session.steps_ended > self._steps_at_signal + _STEPS_AFTER_A_SIGNAL
        is_past_an_error = self._signs() != self._signs_at_error  # the steps since the last look may be from before it
        if self._ending is not None and (is_past_an_error if self._ending["kind"] == EXCEPTION else is_past_a_signal):
            self._ending = None
            self._store.remember(ending=None)

    def _describe_framework(self) -> None:
        with contextlib.suppress(Exception):  # a device that has failed answers no question
            self._store.describe(self._platform.facts())

    def _frames(self) -> list[Frame]:
        threads = (hooks.recorder.thread for hooks in self._session.followed)
        frame = sys._current_frames().get(next(filter(None, threads), self._thread))
        walked = () if frame is None else traceback.walk_stack(frame)
        return [Frame(own.f_code.co_filename, line, own.f_code.co_name) for own, line in walked]

    def _place(self, frames: list[Frame]) -> Any:
        place = place_in(frames)
        if not place["is_collective"] and place["doing"] is not None:
            with contextlib.suppress(Exception):  # the same
                if collective := self._platform.unfinished_collective():
                    place.update({"doing": collective, "is_collective": True})
        return place

    def _stalls(self, seconds: float) -> None:
        frames, earlier = self._frames(), self._stall
        is_unusual, is_told = self._patience.judge(seconds, frames)
        if (
            earlier is not None
            and (is_unusual, is_told) <= (earlier["is_unusual"], earlier["is_told"])
            and seconds < 1.5 * earlier["seconds"]
        ):
            return
        if self._stacks is not None:
            self._stacks.dump()
        is_news = is_told and not (earlier and earlier["is_told"])
        if not any(frame.file.endswith("graphs.py") for frame in frames):  # a question would spoil a graph's capture
            saver = threading.Thread(target=self._session.flush_arrived, args=(True, False), daemon=True)
            saver.start()
            saver.join(1.0)
        stall = self._moment() | Ending(
            place=self._place(frames), seconds=seconds, batch=self._session.batch_note.words()
        )
        waiting = sorted(step for _, step in list(self._session.records.owed) if step != stall["step"])
        stall |= Ending(
            is_unusual=is_unusual, is_told=is_told or bool(earlier and earlier["is_told"]), waiting_steps=waiting
        )
        self._stall = stall
        self._store.remember(stall=stall)
        if is_news:
            finding = self._finding(
                stall, STALLED, f"no step has ended for {seconds:.0f} s, at {place_text(stall['place'])}"
            )
            self._store.found(finding)
            say(f"{finding}. {printable(finding.advice)}")

    def _end_stall(self) -> None:
        if (stall := self._stall) is not None:
            self._stall = None
            self._store.remember(stall=None, **{"past_stall": stall} if stall["is_told"] else {})
            if self._stacks is not None:
                self._stacks.clear()


def _chain(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and len(links) < 100:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links
