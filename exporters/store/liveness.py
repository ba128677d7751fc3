"""Whether the process that writes a rank's files is still there."""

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
SILENT_S = 120.0  # NFS may show that a minute late
_TICK_S = 0.01  # to which the start of a process is rounded down


class State(Enum):
    RUNNING = "running"
    FINISHED = "finished"
    KILLED = "killed"
    SILENT = "silent"  # on another machine, where it may only be suspended


def _process_table() -> str | None:
    """Names the list in which a process id counts. Containers may share a host name, and never this."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.stat('/proc/self/ns/pid').st_ino}"
    return None


def _start(process: psutil.Process) -> int:
    """When it started, in seconds since the boot."""
    return int(process.create_time() - psutil.boot_time())


def this_process() -> dict[str, Any]:
    return {"table": _process_table(), "pid": os.getpid(), "started": _start(psutil.Process())}


def start_of_this_process() -> float:
    """Return it as Unix time. psutil's own figure rests on the time of the boot, which Linux gives in whole seconds."""
    process = psutil.Process()
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return float(process.create_time())
    return float(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + process.create_time() - psutil.boot_time())


def state_of(root: Path, manifest: dict[str, Any], silent_s: float | None = None) -> State:
    if manifest.get("finished"):
        return State.FINISHED
    with contextlib.suppress(KeyError, TypeError, ValueError, psutil.AccessDenied):
        if manifest["process"]["table"] == (_process_table() or ""):
            return State.RUNNING if _is_alive(manifest["process"]) else State.KILLED
    return State.SILENT if time.time() - last_sign(root, manifest) > (silent_s or SILENT_S) else State.RUNNING


def is_alive(root: Path, manifest: dict[str, Any]) -> bool:
    """Return whether the process is still there, also after it has finished its run."""
    return state_of(root, manifest | {"finished": False}) is State.RUNNING


def ending_of(root: Path, manifest: dict[str, Any]) -> str:
    state, ending = state_of(root, manifest), manifest.get("ending")
    if state is State.RUNNING:
        return record.RUNNING
    return str(ending["kind"]) if ending else record.FINISHED if state is State.FINISHED else record.KILLED


def last_batch(manifest: dict[str, Any]) -> str:
    """Return words on the batch that a killed process was given last. Only its own machine has them."""
    with contextlib.suppress(OSError):
        if manifest.get("batch") is None and str(manifest["writer"]).isalnum():
            return words_in(note_path(manifest["writer"]).read_bytes())
    return str(manifest.get("batch") or "")


def forget_last_batch(manifest: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        if str(manifest["writer"]).isalnum():
            note_path(manifest["writer"]).unlink()


def ended_before_this_process(root: Path, manifest: dict[str, Any]) -> bool:
    has_ended = state_of(root, manifest, 3 * HEARTBEAT_S) is not State.RUNNING
    return has_ended and last_sign(root, manifest) < start_of_this_process() + _TICK_S


def last_sign(root: Path, manifest: dict[str, Any]) -> float:
    if "last_sign" in manifest:
        return float(manifest["last_sign"])
    attempt, rank, newest = manifest["attempt"], manifest["rank"], 0.0
    journals = (root / layout.JOURNAL / f"rank={rank}").glob(f"a{attempt:04d}-*")
    for path in (layout.rank_manifest(root, attempt, rank), *journals):
        with contextlib.suppress(OSError):
            newest = max(newest, path.stat().st_mtime)
    return newest


def _is_alive(writer: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(writer["pid"])
        return bool(process.status() != psutil.STATUS_ZOMBIE and abs(_start(process) - writer["started"]) < 60)
    except psutil.NoSuchProcess:
        return False
