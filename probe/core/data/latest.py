"""The batch of the forward pass under way, which the `data` monitor holds for the `loss` monitor."""

import threading
from collections.abc import Sequence

from trainprobe.core.data.access import Field
from trainprobe.core.data.draws import Draw
from trainprobe.core.data.entries import Entry
from trainprobe.core.data.tokens import TokenCall
from trainprobe.core.lazy import Lazy


class LatestBatch(threading.local):
    """This thread's latest training batch.

    Its small fields are held until the backward pass, but only if that pass's labels will be compared with them.
    """

    entry: Entry | None = None
    fields: Sequence[Field] = ()
    draw: Lazy[Draw | None] = None
    has_nonfinite = False  # as far as is known without waiting for a device
    wants_fields = False
    tokens: TokenCall | None = None

    def set(self, entry: Entry, fields: Sequence[Field], draw: Lazy[Draw | None], has_nonfinite: bool) -> None:
        """Replace the latest batch."""
        self.entry, self.fields, self.draw, self.has_nonfinite = entry, fields, draw, has_nonfinite

    def clear(self) -> None:
        self.entry, self.fields, self.draw, self.has_nonfinite, self.tokens = None, (), None, False, None
