"""Lists the process's live objects, so that a wrapper can be found from the object that it wraps."""

import gc
import sys
from collections.abc import Iterable
from typing import Any


def all_objects(wrapped: Iterable[Any] = (sys.modules,)) -> list[Any]:
    """Return every garbage-collected object that is younger than one of `wrapped`, and usually all the others too.

    `gc.get_objects` leaves out what `gc.freeze` has set aside. Unfreezing and freezing again also freezes every object
    created since, so that is done only if one of `wrapped` is frozen. `gc.get_freeze_count` cannot tell whether
    anything is frozen: in Python 3.12 it is never 0.
    """
    objects = gc.get_objects()
    if not set(map(id, wrapped)).difference(map(id, objects)):
        return objects
    del objects
    gc.collect()  # garbage that is frozen would never be freed
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()
