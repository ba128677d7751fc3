"""What a manifest holds on the end of a rank's run, and the words for that."""

import linecache
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

from trainprobe.core.schema.findings import quoted_source
from trainprobe.core.secrets import without_secrets

RUNNING, FINISHED, EXCEPTION, SIGNAL, KILLED = "running", "finished", "exception", "signal", "killed"
CRASHED, OUT_OF_MEMORY, STALLED = RULES_OF_ENDINGS = "crashed", "out_of_memory", "stalled"
ADVICE = {
    CRASHED: "The run's last steps and findings may show what led there.",
    OUT_OF_MEMORY: "Shorten or split the batch if activations hold most, and shard the model if its own tensors do.",
    STALLED: "The folder stacks/ of the run has the stack of each thread.",
}
_OF_A_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3|^<frozen|^<string>$")
_OURS = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_OUR_FOLDERS = _OURS, *(os.path.join(os.path.dirname(_OURS), name) for name in ("adapters", "exporters"))
_COLLECTIVE = re.compile(
    "all_(reduce|gather|to_all).*|reduce(_scatter.*)?|broadcast.*|(monitored_)?barrier|(gather|scatter)(_object.*)?|i?(send|recv).*"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_the_users(self) -> bool:
        return not _OF_A_LIBRARY.search(self.file) and not self.file.startswith(
            tuple(f"{own}{os.sep}" for own in _OUR_FOLDERS)
        )


class Place(TypedDict):
    line: str  # the innermost of the user's code, as `dataset.py:88`
    source: str  # that line, quoted
    doing: str | None  # what a library does there, if that shows
    is_collective: bool


class Ending(TypedDict, total=False):
    """It is also the form of a stall."""

    kind: str
    time: float
    optimizer: str
    step: int
    place: Place
    signal: str
    type: str
    message: str
    module: str | None
    batch: str
    is_uncaught: bool  # False until that is known, since an exception may leave the probe's block and then be caught
    is_out_of_memory: bool
    is_of_communication: bool
    memory: dict[str, int]
    seconds: float  # of a stall, as are the rest
    is_unusual: bool
    is_told: bool
    waiting_steps: list[int]


def place_in(frames: Sequence[Frame], has_source: bool = True) -> Place:
    """`frames` has the innermost first."""
    own = next((frame for frame in frames if frame.is_the_users), frames[0] if frames else Frame("unknown", 0, ""))
    inner = frames[: frames.index(own)] if frames else ()
    calls = (frame.function for frame in inner if re.search("distributed|communication", frame.file))
    collective = next(filter(_COLLECTIVE.fullmatch, reversed(list(calls))), None)
    source = quoted_source(without_secrets(linecache.getline(own.file, own.line))) if has_source else ""
    line = f"{os.path.basename(own.file)}:{own.line}"
    return Place(line=line, source=source, doing=collective or _doing(inner), is_collective=collective is not None)


def _doing(frames: Iterable[Frame]) -> str | None:
    for frame in frames:
        if frame.function in ("_try_get_data", "_get_data") or (
            frame.function == "_get_next" and "dataset" in frame.file
        ):
            return "the wait for a loader's workers"
        if frame.function in ("backward", "synchronize"):
            return "the backward pass" if frame.function == "backward" else "a wait for the device"
    return None


def place_text(place: Any, with_source: bool = True) -> str:
    return f"{place['line']}{place['source'] * with_source}" + (f", in {place['doing']}" if place["doing"] else "")


def size_text(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def crash_text(ending: Ending) -> str:
    """Return a sentence on an exception, without its message, which may hold training data."""
    what = (
        f"the run ran out of memory ({ending['type']})"
        if ending.get("is_out_of_memory")
        else f"{ending['type']} ended the run"
    )
    words = f"{what} at {place_text(ending['place'])}" + (f", in {ending['module']}" if ending.get("module") else "")
    if held := sorted((pair for pair in ending.get("memory", {}).items() if pair[1]), key=lambda pair: -pair[1]):
        words += ". Memory was held by " + ", ".join(f"{name}: {size_text(size)}" for name, size in held)
    return words
