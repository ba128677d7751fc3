"""Reading a manifest."""

import json
from pathlib import Path
from typing import Any

from trainprobe.core.schema import FORMAT_VERSION
from trainprobe.core.text import decode
from trainprobe.exporters.store.journal import NewerFormat

_MOST_BYTES = 16 << 20


def read_manifest(path: Path) -> dict[str, Any]:
    """Return a manifest file's content.

    Raise OSError if it cannot be read, ValueError if it is damaged, and `NewerFormat` if a later format was used.
    """
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES)
    try:
        content = json.loads(decode(data))
    except RecursionError:
        content = None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError("it has no format version")
    if version > FORMAT_VERSION:
        raise NewerFormat(version)
    return dict(content)
