"""Following a model's forward and backward passes, for the monitors `activation`, `local_grad` and `attention`."""

import re
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainprobe.adapters.autograd import Autograd
from trainprobe.adapters.catalog import Member
from trainprobe.adapters.gradients import EdgeGradients, Input, Listener
from trainprobe.adapters.units import UnitWatch
from trainprobe.core import schema
from trainprobe.core.errors import describe
from trainprobe.core.gathered import Call, Forward
from trainprobe.core.protocols import Slot
from trainprobe.core.settings import Settings
from trainprobe.core.trace import Trace

if TYPE_CHECKING:
    from trainprobe.adapters.source import HostSource

_ATTENDS = re.compile("attention|attn|mha", re.I)
_USED_UNCALLED = re.compile("Embedding|NonDynamicallyQuantizableLinear")  # their weights are often read directly


class Place:
    """A module of the model. All are followed, since one that is not chosen may be around one that is."""

    def __init__(self, member: Member, settings: Settings, trace: Trace) -> None:
        self.member, self.slot, self.kind = member, member.slot, type(member.module()).__name__
        self.name = trace.vocabulary.names.code(member.slot.name)
        chosen = settings.selects_module(member.slot.name, member.parameter_names)
        self.reads = chosen and settings.in_focus("activation", member.slot.name)
        self.attention = chosen and settings.in_focus("attention", member.slot.name)
        self.attends = bool(_ATTENDS.search(f"{self.kind} {member.slot.name.rpartition('.')[2]}"))
        self.seen = -1  # how many steps had ended at its last call


@dataclass(slots=True)
class Frame:
    """A call that is under way."""

    place: Place
    call: Call
    since: int
    again: bool  # it is a checkpoint's second run, in the backward pass
    inputs: list[Input] | None = None  # None if there are no gradients to follow
    undo: Callable[[], Any] | None = None  # for the framework's own use


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []


class Passes:
    def __init__(self, autograd: Autograd, trace: Trace) -> None:
        self.autograd, self.trace = autograd, trace
        self.places: dict[int, Place] = {}
        self.due = self.watches_attention = False
        self._wanted: list[str] = []
        self._chosen_by: tuple[Any, ...] = ()
        self._parameters: dict[int, tuple[Slot, int]] = {}
        self._stack = _Stack()
        self._gradients = EdgeGradients(autograd, trace, self._record_gradient)
        self._units = UnitWatch(autograd, trace)
        self._awaiting: dict[Place, list[tuple[int, Call]]] = {}  # calls that a checkpoint may run again
        self._in_pass = False
        self._steps, self._latest_pass, self._latest_attention = 0, -1, -1
        self._last_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._undo = ExitStack()
        autograd.install(self, self._undo)

    def arm(self, sources: Sequence["HostSource"], settings: Settings, due: bool) -> None:
        self.due = due
        if not due:
            return
        rosters = [source.model_roster() for source in sources]
        if len(self._chosen_by) != len(rosters) + 1 or any(
            old is not new for old, new in zip(self._chosen_by, (settings, *rosters), strict=True)
        ):
            self._chosen_by = settings, *rosters
            self._choose(sources, settings)
        if self._parameters:
            chosen = {id(p): p for roster in rosters for p in roster.parameters if id(p) in self._parameters}
            self.autograd.watch_parameters(self, [p for p in chosen.values() if p.requires_grad])

    def _choose(self, sources: Sequence["HostSource"], settings: Settings) -> None:
        members = {id(m.module()): m for source in reversed(sources) for m in source.catalog.members()}
        self.places = {key: Place(member, settings, self.trace) for key, member in members.items()}
        self.watches_attention = any(place.attention for place in self.places.values())
        self._wanted = [kind for kind in ("activation", "attention") if kind in settings.monitors]
        self._parameters = {
            id(parameter): (slot, self.trace.vocabulary.names.code(slot.name))
            for roster in (source.model_roster() for source in sources)
            for parameter, slot in zip(roster.parameters, roster.slots, strict=False)
            if settings.in_focus("local_grad", slot.name) and settings.selects(slot.name, *slot.aliases)
        }
        self.autograd.watch_parameters(self, [])

    def close(self) -> None:
        self.due, self.places = False, {}
        self._gradients.end_pass()
        self._undo.close()

    def place_of(self, module: Any) -> Place | None:
        place = self.places.get(id(module)) if self.due else None
        return place if place is not None and place.member.module() is module else None

    @property
    def depth(self) -> int:
        return len(self._stack.frames)

    def enter(self, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        """None if the call is not followed. Otherwise `leave` must be called, whatever happens."""
        place.seen, frame = self._steps, None
        with self.trace:
            frame = self._again(place) if self.autograd.in_backward() else self._first(place)
            if frame is not None:
                self._stack.frames.append(frame)
                if place.reads:
                    tensors = self.autograd.tensors_in(args) + (self.autograd.tensors_in(kwargs) if kwargs else [])
                    if not frame.again:
                        self._read(frame, schema.INPUT, tensors)
                    if self.autograd.recording():
                        frame.inputs = self._gradients.inputs(tensors)
                        frame.since = self.autograd.next_number()
        return frame

    def leave(self, frame: Frame, result: Any) -> None:
        frames = self._stack.frames
        frames.pop()
        with self.trace:
            self._units.after(frame.place.kind, result)
            if frame.place.reads and self.due:
                tensors = self.autograd.tensors_in(result)
                if not frame.again:
                    self._read(frame, schema.OUTPUT, tensors)
                if frame.inputs is not None:
                    self._gradients.follow(frame.call, frame.inputs, tensors, frame.since)
            if not frames:
                self._gradients.end_forward()

    def _first(self, place: Place) -> Frame | None:
        autograd, frames, recording = self.autograd, self._stack.frames, self.autograd.recording()
        if frames:
            forward = frames[-1].call.forward
        elif recording or autograd.may_be_recomputed():
            self.end_pass()  # one that raised has not been ended
            forward = self.trace.forward(place.slot.vpp_stage, recording and autograd.trains(place.member.root()))
        elif (root := place.member.root()) is not place.member.module() and getattr(root, "training", False):
            forward = self.trace.forward(place.slot.vpp_stage, False)  # such as a frozen backbone, or else validation
            forward.is_part = True
        else:
            return None
        frame = Frame(place, self.trace.call(place.slot, place.name, forward), autograd.next_number(), False)
        if not recording and autograd.may_be_recomputed():
            self._awaiting.setdefault(place, []).append((frame.since, frame.call))
        return frame

    def _again(self, place: Place) -> Frame | None:
        """Only a reentrant checkpoint's second run has gradients of its own. They belong to the first."""
        self.begin_pass()
        awaiting, running = self._awaiting.get(place), self.autograd.running_node()
        if not awaiting or not self.autograd.recording():
            return None
        later = [entry for entry in awaiting if running is not None and entry[0] > running]
        entry = later[0] if later else max(awaiting, key=lambda entry: entry[0])
        awaiting.remove(entry)
        self.trace.reach(entry[1])
        return Frame(place, entry[1], self.autograd.next_number(), True)

    def _read(self, frame: Frame, scope: str, tensors: list[tuple[str, Any]]) -> None:
        for item, tensor in tensors:
            if self._add([(frame.call, scope, item)], tensor, -1):
                self._units.look(frame.call, scope, item, tensor, frame.place.kind if scope == schema.OUTPUT else "")

    def _add(self, listeners: list[Listener], tensor: Any, micro_step: int) -> bool:
        trace, vocabulary = self.trace, self.trace.vocabulary
        try:
            stats = self.autograd.measure(tensor)
        except (TypeError, ValueError, RuntimeError) as error:
            for call, scope, _ in listeners:
                trace.omit(call.slot.name, f"{scope} cannot be read: {describe(error).partition(': ')[2]}")
            return False
        for call, scope, item in listeners:
            trace.add(
                call, micro_step, vocabulary.scopes.code(scope), vocabulary.items.code(item) if item else -1, stats
            )
        return True

    def _record_gradient(self, listeners: list[Listener], gradient: Any) -> None:
        if self.due:
            self.begin_pass()
            self._add(listeners, gradient, max(self.trace.reach(call) for call, _, _ in listeners))

    def local_gradient(self, parameter: int, gradient: Any) -> None:
        """`parameter` is its id."""
        with self.trace:
            if self.due and gradient is not None and parameter in self._parameters:
                slot, name = self._parameters[parameter]
                call = self.trace.call(slot, name, Forward(0, True))
                self._record_gradient([(call, schema.LOCAL_GRAD, "")], gradient)

    def attending(self, dimensions: int | None = None) -> Call | None:
        """The call that an attention belongs to, if it is watched. A bare softmax gives its tensor's `dimensions`."""
        frames = [frame for frame in self._stack.frames[-2:] if "Softmax" not in frame.place.kind]
        if not frames or frames[-1].again or self.autograd.in_backward():
            return None
        place = frames[-1].place
        if not place.attention or not (dimensions is None or dimensions == 4 or (dimensions > 1 and place.attends)):
            return None
        self._latest_attention = self._steps
        return frames[-1].call

    def begin_pass(self) -> None:
        self._latest_pass = self._steps
        if not self._in_pass:
            self._in_pass = True
            self.autograd.when_pass_ends(self.autograd.hook(self.end_pass))

    def end_pass(self) -> None:
        if self._in_pass:
            with self.trace:
                self._gradients.end_pass()
            self._in_pass = False
            self.trace.end_pass()

    def end_step(self, source: "HostSource | None") -> None:
        self.end_pass()
        self._gradients.end_pass()
        self._awaiting.clear()
        if source is not None:
            self._report_unseen(source, self._last_steps.get(source, 0))
            self._last_steps[source] = self._steps + 1
        self._steps += 1

    def _report_unseen(self, source: "HostSource", since: int) -> None:
        """What has learnt since the optimizer's last step must have run. If it was not seen to, that is a gap."""
        autograd, places, omit = self.autograd, self.places.values(), self.trace.omit
        compiled, idle = autograd.compiled_code_ran(), all(place.seen < since for place in places)
        if self._latest_attention < since and any(p.attention and p.attends and p.seen >= since for p in places):
            omit("*", "attention was not recorded: no softmax or scaled_dot_product_attention was seen in it")
        if not compiled and not idle:
            return
        learning = {id(parameter) for parameter in source.model_roster().parameters if autograd.has_gradient(parameter)}
        if learning & self._parameters.keys() and self._latest_pass < since:
            omit("*", f"local_grad was not recorded: no backward pass was seen. {autograd.compiled_advice * compiled}")
        if not self._wanted or not learning:
            return
        what = f"{' and '.join(self._wanted)} cannot be recorded"
        unseen = [place for place in places if place.seen < since and not _USED_UNCALLED.search(place.kind)]
        unseen = [place for place in unseen if not learning.isdisjoint(place.member.parameter_ids)]
        if not places:
            omit("*", f"{what}: no module was given as the model")
        elif idle and not compiled:
            omit("*", f"{what}: no module was called after the probe joined")
        elif unseen and any((place.reads or place.attention) and place.seen < since for place in places):
            omit("*", f"{what} in compiled code: {unseen[0].slot.name!r} ran unseen. {autograd.compiled_advice}")


def around_call(
    enter: Callable[..., Frame | None],
    leave: Callable[..., None],
    place: Place,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    frame, result = enter(place, args, kwargs), None
    try:
        result = call(*args, **kwargs)
        return result
    finally:
        if frame is not None:
            leave(frame, result)
