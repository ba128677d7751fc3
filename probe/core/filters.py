"""Checks that `include` and `exclude` fit the parameters and modules that there are."""

from collections.abc import Sequence

from trainprobe.core.errors import SettingsError, nearest, warn
from trainprobe.core.launch import current_launch
from trainprobe.core.protocols import Source
from trainprobe.core.settings import PASS_MONITORS, Settings, matches


def check_filters(settings: Settings, sources: Sequence[Source], may_raise: bool = True) -> None:
    """Raise if nothing is left to record, and warn of a pattern that includes nothing."""
    # Among ranks, the parameters that a pattern is for may be another pipeline stage's.
    if not sources or not (settings.include or settings.exclude) or not current_launch().alone:
        return
    slots = [slot for source in sources for slot in source.roster().slots]
    if not PASS_MONITORS.isdisjoint(settings.monitors):
        slots += [slot for source in sources for slot in source.modules()]
    names = [name for slot in slots for name in (slot.name, *slot.aliases)]
    unused = [pattern for pattern in settings.include if not matches(names, [pattern])]
    message = f"setting 'include': {unused[0]!r} matches no parameter. {nearest(unused[0], names)}" if unused else ""
    if not any(settings.selects(slot.name, *slot.aliases) for slot in slots):
        message = message or "setting 'exclude' leaves no parameter to record"
        if may_raise:
            raise SettingsError(message)
    if message:
        warn(message)
