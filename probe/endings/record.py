"""The manifest's record of how a rank's run ended, and the text that describes it to the user."""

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
_LIBRARY_PATH = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3|^<frozen|^<string>$")
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_TRAINPROBE_FOLDERS = (
    _PACKAGE_FOLDER,
    *(os.path.join(os.path.dirname(_PACKAGE_FOLDER), name) for name in ("adapters", "exporters")),
)
_COLLECTIVE = re.compile(
    "all_(reduce|gather|to_all).*|reduce(_scatter.*)?|broadcast.*|(monitored_)?barrier|(gather|scatter)(_object.*)?|i?(send|recv).*"
)


class Frame(NamedTuple):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str

    @property
    def is_user_code(self) -> bool:
        """Whether the frame is in the user's own code, and not in Python, an installed package or trainprobe."""
        return not _LIBRARY_PATH.search(self.file) and not self.file.startswith(
            tuple(f"{own}{os.sep}" for own in _TRAINPROBE_FOLDERS)
        )


class Place(TypedDict):
    """Where in the program a run ended or stalled."""

    line: str  # the innermost line of the user's code, as `dataset.py:88`
    source: str  # that line, quoted
    doing: str | None  # what a library was doing below that line, such as "all_reduce", if that is known
    is_collective: bool


class Ending(TypedDict, total=False):
    """How, when and where a rank's run ended. A stall is stored in the same form."""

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
    seconds: float  # the length of a stall; this and the following fields are only for stalls
    # whether the stall counts as a hang if the run ends in it
    is_unusual: bool
    # whether the finding `stalled` has been reported
    is_told: bool
    # steps whose results still wait for the device
    waiting_steps: list[int]


def place_in(frames: Sequence[Frame], has_source: bool = True) -> Place:
    """Return the innermost line of user code in a stack, and what a library was doing below it.

    `frames` has the innermost first. With `has_source`, the line's text is read from its file.
    """
    user_frame = next(
        (frame for frame in frames if frame.is_user_code), frames[0] if frames else Frame("unknown", 0, "")
    )
    library_frames = frames[: frames.index(user_frame)] if frames else ()
    calls = (frame.function for frame in library_frames if re.search("distributed|communication", frame.file))
    collective = next(filter(_COLLECTIVE.fullmatch, reversed(list(calls))), None)
    source = quoted_source(without_secrets(linecache.getline(user_frame.file, user_frame.line))) if has_source else ""
    line = f"{os.path.basename(user_frame.file)}:{user_frame.line}"
    return Place(
        line=line,
        source=source,
        doing=collective or _library_activity(library_frames),
        is_collective=collective is not None,
    )


def _library_activity(frames: Iterable[Frame]) -> str | None:
    """Return what a library's frames do: a DataLoader wait, the backward pass or a device wait. None if unknown."""
    for frame in frames:
        if frame.function in ("_try_get_data", "_get_data") or (
            frame.function == "_get_next" and "dataset" in frame.file
        ):
            return "the wait for a loader's workers"
        if frame.function in ("backward", "synchronize"):
            return "the backward pass" if frame.function == "backward" else "a wait for the device"
    return None


def place_text(place: Any, with_source: bool = True) -> str:
    """Format a `Place` as its file and line, the quoted source, and what a library was doing there."""
    return f"{place['line']}{place['source'] * with_source}" + (f", in {place['doing']}" if place["doing"] else "")


def size_text(size: float) -> str:
    """Format a number of bytes in GB or MB."""
    return f"{size / 1e9:.3g} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def crash_text(ending: Ending) -> str:
    """Return a sentence on an exception, without its message, which may hold training data."""
    headline = (
        f"the run ran out of memory ({ending['type']})"
        if ending.get("is_out_of_memory")
        else f"{ending['type']} ended the run"
    )
    sentence = f"{headline} at {place_text(ending['place'])}" + (
        f", in {ending['module']}" if ending.get("module") else ""
    )
    if sizes := sorted((pair for pair in ending.get("memory", {}).items() if pair[1]), key=lambda pair: -pair[1]):
        sentence += ". Memory was held by " + ", ".join(f"{name}: {size_text(size)}" for name, size in sizes)
    return sentence
