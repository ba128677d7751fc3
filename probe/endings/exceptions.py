"""Describing the exception that ends a run, while the model and the frames are still there."""

import contextlib
import re
import traceback
from collections.abc import Sequence
from types import FrameType

from trainprobe.core.errors import is_out_of_memory
from trainprobe.core.runtime.memory import host_memory
from trainprobe.core.secrets import without_secrets
from trainprobe.core.source import Source
from trainprobe.endings.platform import Platform
from trainprobe.endings.record import EXCEPTION, Ending, Frame, place_in

_COMMUNICATION_ERROR = re.compile(
    "connection (closed|reset)|broken pipe|gloo|NCCL|HCCL|communicator|timed out waiting", re.I
)
_INDEX_ERROR = re.compile("index|target|bounds|range|assert", re.I)
_MOST_TENSORS = 4


def _message_of(error: BaseException) -> str:
    """Return an exception's message as a traceback shows it, without the name of its type."""
    return "".join(traceback.format_exception_only(error)).partition(": ")[2].strip()


def describe_exception(error: BaseException, sources: Sequence[Source], platform: Platform) -> Ending:
    """Return the `Ending` for an exception: its type, message, line of user code and module of the model.

    An index error also gets the integer tensors in its frames, and an out-of-memory error what held the memory.
    """
    live_frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    frames = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in live_frames]
    text = _message_of(error)
    if "Original Traceback" in text:  # a DataLoader's worker sends its traceback as text
        worker_frames = re.findall(r'File "(.+)", line (\d+), in (\S+)', text)[::-1]
        frames, text = (
            [Frame(file, int(line), name) for file, line, name in worker_frames] + frames,
            text.splitlines()[-1],
        )
    place = place_in(frames)
    ending = Ending(
        kind=EXCEPTION, type=type(error).__name__, message=without_secrets(text.partition("\n")[0]), place=place
    )
    ending["is_out_of_memory"] = is_out_of_memory(error)
    ending["is_of_communication"] = type(error).__name__.startswith("Dist") or (
        isinstance(error, RuntimeError) and bool(_COMMUNICATION_ERROR.search(text))
    )
    with contextlib.suppress(Exception):  # queries to a device that has failed may raise
        ending["module"] = _innermost_module_name([frame for frame, _ in live_frames], sources)
        if _INDEX_ERROR.search(f"{type(error).__name__} {text}"):
            ending["batch"] = _describe_integer_tensors([frame for frame, _ in live_frames], platform)
        if ending["is_out_of_memory"]:
            ending["memory"] = _memory_by_use(sources, platform)
    return ending


def _innermost_module_name(frames: list[FrameType], sources: Sequence[Source]) -> str | None:
    """Return the name of the model's innermost module that has a method among the frames, or None."""
    names = {id(named.module()): named.fqn.name for source in sources for named in source.model.modules()}
    self_ids = (id(frame.f_locals["self"]) for frame in frames if frame.f_locals.get("self") is not None)
    return next((names[self_id] for self_id in self_ids if self_id in names), None)


def _describe_integer_tensors(frames: list[FrameType], platform: Platform) -> str:
    """Describe the integer tensors, such as a loss's labels, among the locals of the innermost frame that has some."""
    for frame in frames:
        if descriptions := list(
            filter(None, (platform.integers(*pair) for pair in list(frame.f_locals.items())[:100]))
        ):
            return f"{frame.f_code.co_name} had {', '.join(map(str, descriptions[:_MOST_TENSORS]))}"
    return ""


def _memory_by_use(sources: Sequence[Source], platform: Platform) -> dict[str, int]:
    """Return the bytes held by weights, gradients, optimizer state, activations and, on a device, the allocator's
    cache.
    """
    tensors: dict[str, dict[int, object]] = {"weights": {}, "gradients": {}, "optimizer state": {}}
    for source in sources:
        view = source.optimizer
        listed = view.recorded_parameters()
        state = [tensor for group in view.state(listed) for tensor in group.tensors]
        for by_id, kind_tensors in zip(
            tensors.values(), (listed.parameters, view.gradients(listed).tensors, state), strict=True
        ):
            by_id |= {id(tensor): tensor for tensor in kind_tensors}
    sizes = {name: sum(map(platform.bytes_of, by_id.values())) for name, by_id in tensors.items()}
    if (device := platform.device_memory(sources)) is None:
        return sizes | {"activations and the rest of the process": max((host_memory() or 0) - sum(sizes.values()), 0)}
    allocated, reserved = device
    other_bytes = max(allocated - sum(sizes.values()), 0)
    return sizes | {"activations and other tensors": other_bytes, "the allocator's cache": reserved - allocated}
