"""Describes which part of a sharded tensor a rank holds, and converts sets of ranks to and from short text."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

IRREGULAR = "coordinate"  # starts the `shard` column if the part is no simple slice; such checksums do not add up
Position = tuple[int, int, int, int]
# the position of a tensor that is not sharded
WHOLE_TENSOR_POSITION: Position = (0, 1 << 56, 0, 0)


@dataclass(frozen=True)
class Shard:
    """A rank's part of a tensor: a box within the whole tensor, or the range `span` of that box once flattened."""

    placement: str | None
    full_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    span: tuple[int, int] | None = None
    coordinate: tuple[int, ...] | None = None  # in place of `offsets`, where the box is made of scattered slices
    model_part: str | None = None

    @staticmethod
    def whole(shape: Iterable[int], placement: str | None = None) -> "Shard":
        """Return the shard that covers all of a tensor of this shape."""
        sizes = tuple(shape)
        return Shard(placement, sizes, (0,) * len(sizes), sizes)

    def cut(self, start: int, numel: int, placement: str) -> "Shard":
        """Return the shard that holds `numel` elements of this one's flattened box, from `start` on."""
        span = None if numel == math.prod(self.sizes) else (start, start + numel)
        return replace(
            self, span=span, placement=f"{placement}, {self.placement}" if self._is_partial_box else placement
        )

    @property
    def _is_partial_box(self) -> bool:
        """Whether the box is smaller than the whole tensor."""
        return self.sizes != self.full_shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the part that the rank holds."""
        return self.sizes if self.span is None else (self.span[1] - self.span[0],)

    @property
    def text(self) -> str | None:
        """The NumPy index, as text, that takes this shard from the whole tensor. None if the shard is all of it."""
        flat = "" if self.span is None else f".flatten()[{self.span[0]}:{self.span[1]}]"
        if not self._is_partial_box:
            return flat or None
        axes = zip(self.offsets, self.sizes, self.full_shape, strict=True)
        box = f"[{', '.join(':' if size == full else f'{offset}:{offset + size}' for offset, size, full in axes)}]"
        return f"{IRREGULAR} {self.coordinate or self.offsets}{flat}" if self.position is None else box + flat

    @property
    def position(self) -> Position | None:
        """The numbers (first, run, stride, skip) that locate this shard's elements in the flattened whole tensor.

        Element i is at first + q * stride + r, where q and r are divmod(i + skip, run). None if the shard is too
        irregular for that formula.
        """
        skip = 0 if self.span is None else self.span[0]
        if not self._is_partial_box:
            return *WHOLE_TENSOR_POSITION[:3], skip
        inner = max(axis for axis, size in enumerate(self.sizes) if size != self.full_shape[axis])
        outer = next((axis for axis in range(inner) if self.sizes[axis] > 1), inner)
        if self.coordinate is not None or self.sizes[outer + 1 : inner] != self.full_shape[outer + 1 : inner]:
            return None
        first = sum(offset * math.prod(self.full_shape[axis + 1 :]) for axis, offset in enumerate(self.offsets))
        return first, max(math.prod(self.sizes[inner:]), 1), math.prod(self.full_shape[inner:]), skip


def ranks_text(ranks: Iterable[int]) -> str:
    """Encode ranks as `start:stop:step` if three or more are evenly spaced, and otherwise as a list with commas."""
    ordered = sorted(ranks)
    if len(ordered) > 2 and ordered == list(even := range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0])):
        return f"{even.start}:{even.stop}:{even.step}"
    return ",".join(map(str, ordered))


def ranks_in(text: str) -> list[int]:
    """Parse the text that `ranks_text` writes back into a list of ranks."""
    return list(range(*map(int, text.split(":"))) if ":" in text else map(int, filter(None, text.split(","))))


def ranks_phrase(ranks: Iterable[int]) -> str:
    """Return ranks as a phrase for a message, such as `rank 3`, `ranks 0, 1` or `64 ranks (0, 1, 2, ...)`."""
    ordered = sorted(ranks)
    if len(ordered) > 6:
        return f"{len(ordered):,} ranks ({', '.join(map(str, ordered[:3]))}, ...)"
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered))}"
