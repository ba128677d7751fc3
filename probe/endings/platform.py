"""The interface through which a framework describes the machine and a failure."""

from collections.abc import Sequence
from typing import Any

from trainprobe.core.data.batch_note import NotedField
from trainprobe.core.source import Source


class Platform:
    def facts(self) -> dict[str, dict[str, Any]]:
        """Return the `devices` and `numerics` entries of the manifest's environment, without initialising a device."""
        return {}

    def bytes_of(self, tensor: Any) -> int:
        """Return the size in bytes of this rank's shard of a tensor."""
        raise NotImplementedError

    def device_memory(self, sources: Sequence[Source]) -> tuple[int, int] | None:
        """Return the device's allocated and reserved bytes, or None if the sources' tensors are on the CPU."""
        return None

    def integers(self, name: str, value: Any) -> NotedField | None:
        """Return a description of `value` if it is an integer tensor on the host, and otherwise None."""
        return None

    def unfinished_collective(self) -> str | None:
        """Return the name of the oldest collective that this rank has begun and not ended."""
        return None
