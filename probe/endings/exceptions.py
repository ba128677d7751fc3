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

_OF_COMMUNICATION = re.compile(
    "connection (closed|reset)|broken pipe|gloo|NCCL|HCCL|communicator|timed out waiting", re.I
)
_OF_AN_INDEX = re.compile("index|target|bounds|range|assert", re.I)
_MOST_TENSORS = 4


def _text_of(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).partition(": ")[2].strip()


def describe_exception(error: BaseException, sources: Sequence[Source], platform: Platform) -> Ending:
    walked = list(traceback.walk_tb(error.__traceback__))[::-1]
    frames = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]
    text = _text_of(error)
    if "Original Traceback" in text:  # a loader's worker sends its own as text
        found = re.findall(r'File "(.+)", line (\d+), in (\S+)', text)[::-1]
        frames, text = [Frame(file, int(line), name) for file, line, name in found] + frames, text.splitlines()[-1]
    place = place_in(frames)
    ending = Ending(
        kind=EXCEPTION, type=type(error).__name__, message=without_secrets(text.partition("\n")[0]), place=place
    )
    ending["is_out_of_memory"] = is_out_of_memory(error)
    ending["is_of_communication"] = type(error).__name__.startswith("Dist") or (
        isinstance(error, RuntimeError) and bool(_OF_COMMUNICATION.search(text))
    )
    with contextlib.suppress(Exception):  # a device that has failed answers no question
        ending["module"] = _module_in([frame for frame, _ in walked], sources)
        if _OF_AN_INDEX.search(f"{type(error).__name__} {text}"):
            ending["batch"] = _integers_in([frame for frame, _ in walked], platform)
        if ending["is_out_of_memory"]:
            ending["memory"] = _memory(sources, platform)
    return ending


def _module_in(frames: list[FrameType], sources: Sequence[Source]) -> str | None:
    names = {id(named.module()): named.fqn.name for source in sources for named in source.model.modules()}
    owners = (id(frame.f_locals["self"]) for frame in frames if frame.f_locals.get("self") is not None)
    return next((names[owner] for owner in owners if owner in names), None)


def _integers_in(frames: list[FrameType], platform: Platform) -> str:
    """Return words on the tensors of integers in the innermost frame that has some, such as a loss's labels."""
    for frame in frames:
        if found := list(filter(None, (platform.integers(*pair) for pair in list(frame.f_locals.items())[:100]))):
            return f"{frame.f_code.co_name} had {', '.join(map(str, found[:_MOST_TENSORS]))}"
    return ""


def _memory(sources: Sequence[Source], platform: Platform) -> dict[str, int]:
    tensors: dict[str, dict[int, object]] = {"weights": {}, "gradients": {}, "optimizer state": {}}
    for source in sources:
        view = source.optimizer
        listed = view.recorded_parameters()
        state = [tensor for group in view.state(listed) for tensor in group.tensors]
        for kind, own in zip(tensors.values(), (listed.parameters, view.gradients(listed).tensors, state), strict=True):
            kind |= {id(tensor): tensor for tensor in own}
    held = {name: sum(map(platform.bytes_of, own.values())) for name, own in tensors.items()}
    if (device := platform.device_memory(sources)) is None:
        return held | {"activations and the rest of the process": max((host_memory() or 0) - sum(held.values()), 0)}
    allocated, reserved = device
    rest = max(allocated - sum(held.values()), 0)
    return held | {"activations and other tensors": rest, "the allocator's cache": reserved - allocated}
