"""Telling whether the process that writes a rank's files is still alive, from this machine or another."""

import contextlib
import os
import time
from enum import Enum
from pathlib import Path
from typing import Any

import psutil

from trainprobe.core.data.batch_note import note_path, words_in
from trainprobe.endings import record
from trainprobe.exporters import layout

HEARTBEAT_S = 5.0  # how often a writer touches its manifest
SILENT_S = 120.0  # a writer with no heartbeat for so long counts as silent; NFS may show a heartbeat a minute late
_TICK_S = 0.01  # the system rounds a process's start time down to this


class State(Enum):
    """The state of the process that writes a rank's files."""

    RUNNING = "running"
    FINISHED = "finished"
    KILLED = "killed"
    SILENT = "silent"  # it has no heartbeat, but is on another machine, where it may only be suspended


def _process_table() -> str | None:
    """Return an id of this boot and PID namespace, or None. Containers may share a host name, but not this id."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.stat('/proc/self/ns/pid').st_ino}"
    return None


def _seconds_from_boot_to_start(process: psutil.Process) -> int:
    """Return when a process started, in seconds since the boot."""
    return int(process.create_time() - psutil.boot_time())


def this_process() -> dict[str, Any]:
    """Return what identifies this process in a manifest: its PID namespace, its pid and its start time."""
    return {"table": _process_table(), "pid": os.getpid(), "started": _seconds_from_boot_to_start(psutil.Process())}


def start_of_this_process() -> float:
    """Return this process's start as Unix time.

    psutil's own figure is too coarse: it rests on the time of the boot, which Linux gives in whole seconds.
    """
    process = psutil.Process()
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return float(process.create_time())
    return float(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + process.create_time() - psutil.boot_time())


def state_of(root: Path, manifest: dict[str, Any], silent_s: float | None = None) -> State:
    """Return whether a manifest's writer is running, finished, killed or silent.

    A process on this machine is looked up by its pid. Any other is silent after `silent_s` without a sign of life.
    """
    if manifest.get("finished"):
        return State.FINISHED
    with contextlib.suppress(KeyError, TypeError, ValueError, psutil.AccessDenied):
        if manifest["process"]["table"] == (_process_table() or ""):
            return State.RUNNING if _is_local_process_alive(manifest["process"]) else State.KILLED
    return State.SILENT if time.time() - last_sign(root, manifest) > (silent_s or SILENT_S) else State.RUNNING


def is_alive(root: Path, manifest: dict[str, Any]) -> bool:
    """Return whether a manifest's process is still alive, even if it has finished recording."""
    return state_of(root, manifest | {"finished": False}) is State.RUNNING


def ending_of(root: Path, manifest: dict[str, Any]) -> str:
    """Return how a rank's attempt ended: "running", "finished", "exception", "signal" or "killed"."""
    state, ending = state_of(root, manifest), manifest.get("ending")
    if state is State.RUNNING:
        return record.RUNNING
    return str(ending["kind"]) if ending else record.FINISHED if state is State.FINISHED else record.KILLED


def last_batch(manifest: dict[str, Any]) -> str:
    """Return a description of the last batch that a manifest's process was given, or "".

    Unless the manifest has it, it is read from a temporary file, which only the process's own machine has.
    """
    with contextlib.suppress(OSError):
        if manifest.get("batch") is None and str(manifest["writer"]).isalnum():
            return words_in(note_path(manifest["writer"]).read_bytes())
    return str(manifest.get("batch") or "")


def forget_last_batch(manifest: dict[str, Any]) -> None:
    """Delete the temporary file that describes the last batch of a manifest's process."""
    with contextlib.suppress(OSError):
        if str(manifest["writer"]).isalnum():
            note_path(manifest["writer"]).unlink()


def ended_before_this_process(root: Path, manifest: dict[str, Any]) -> bool:
    """Return whether a manifest's writer has ended, and gave its last sign of life before this process started."""
    has_ended = state_of(root, manifest, 3 * HEARTBEAT_S) is not State.RUNNING
    return has_ended and last_sign(root, manifest) < start_of_this_process() + _TICK_S


def last_sign(root: Path, manifest: dict[str, Any]) -> float:
    """Return the Unix time of a writer's last sign of life: as stored, or its manifest's or journals' last change."""
    if "last_sign" in manifest:
        return float(manifest["last_sign"])
    attempt, rank, newest = manifest["attempt"], manifest["rank"], 0.0
    journals = (root / layout.JOURNAL / f"rank={rank}").glob(f"a{attempt:04d}-*")
    for path in (layout.rank_manifest(root, attempt, rank), *journals):
        with contextlib.suppress(OSError):
            newest = max(newest, path.stat().st_mtime)
    return newest


def _is_local_process_alive(writer: dict[str, Any]) -> bool:
    """Return whether the process that a manifest names is running here. The start time rules out a reused pid."""
    try:
        process = psutil.Process(writer["pid"])
        return bool(
            process.status() != psutil.STATUS_ZOMBIE
            and abs(_seconds_from_boot_to_start(process) - writer["started"]) < 60
        )
    except psutil.NoSuchProcess:
        return False
