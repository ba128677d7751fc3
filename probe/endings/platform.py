"""What a framework can tell of the machine and of a failure, beyond its optimizers' tensors."""

from collections.abc import Sequence
from typing import Any

from trainprobe.core.data.batch_note import NotedField
from trainprobe.core.source import Source


class Platform:
    def facts(self) -> dict[str, dict[str, Any]]:
        """Return the `devices`, and the settings that bear on `numerics`. No device is started for it."""
        return {}

    def bytes_of(self, tensor: Any) -> int:
        """Return the size of this rank's part."""
        raise NotImplementedError

    def device_memory(self, sources: Sequence[Source]) -> tuple[int, int] | None:
        """Return the bytes that tensors have on the device, and those that its allocator holds. None for the CPU."""
        return None

    def integers(self, name: str, value: Any) -> NotedField | None:
        """Describe a tensor of integers that is on the host."""
        return None

    def unfinished_collective(self) -> str | None:
        """Return the name of the oldest collective that this rank has begun and not ended."""
        return None
