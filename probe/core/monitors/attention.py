"""The monitor `attention`."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trainprobe.core.lazy import now
from trainprobe.core.monitors.base import MonitorContext, PassMonitor
from trainprobe.core.parameters import QualifiedName
from trainprobe.core.passes.frames import Coverage, TrackedModule
from trainprobe.core.passes.rows import ModuleCall
from trainprobe.core.schema.details import AttentionRow
from trainprobe.core.selection import Selection
from trainprobe.core.source import Source

_ATTENTION_NAME = re.compile("attention|attn|mha", re.I)


class AttentionMonitor(PassMonitor):
    """Fills the table `attention`. A framework's subclass finds each attention, and gives its sums to `add`."""

    kind, table = "attention", "attention"
    tables = (table,)

    def install(self, context: MonitorContext, undo: ExitStack) -> None:
        super().install(context, undo)
        # the chosen modules whose class or name suggests attention
        self._attention_modules: set[TrackedModule] = set()
        self._last_seen = -1

    def choose(self, selection: Selection, sources: Sequence[Source]) -> None:
        super().choose(selection, sources)
        self._attention_modules = {
            module
            for module in self.modules
            if _ATTENTION_NAME.search(f"{module.kind} {module.fqn.name.rpartition('.')[2]}")
        }

    def attending(self, dimensions: int | None = None) -> ModuleCall | None:
        """Return the module call that the running attention belongs to, or None if it is not to be recorded.

        For a bare softmax, pass its tensor's number of `dimensions`, which helps to decide whether it is an attention.
        """
        frames = [frame for frame in self.tracker.frames[-2:] if "Softmax" not in frame.module.kind]
        if not frames or frames[-1].again or self.tracker.autograd.in_backward():
            return None
        module = frames[-1].module
        is_attention = dimensions is None or dimensions == 4 or (dimensions > 1 and module in self._attention_modules)
        if module not in self.modules or not is_attention:
            return None
        self._last_seen = self.tracker.steps
        return frames[-1].call

    def add(self, call: ModuleCall, keys: int, sums: Sequence[Any]) -> None:
        """Log one attention over `keys` keys. `sums` are tensors: the largest logit, total entropy and query count."""
        self.tracker.log.add_detail(self.table, _rows, call, keys, list(map(self.tracker.autograd.fetch, sums)))

    def check_seen(self, coverage: Coverage) -> None:
        """Record an omission if attention modules ran but no attention was seen in them, or if modules ran unseen."""
        if self._last_seen < coverage.since and any(
            module.seen >= coverage.since for module in self._attention_modules
        ):
            reason = "attention was not recorded: no softmax or scaled_dot_product_attention was seen in it"
            self.tracker.log.omit("*", reason)
        coverage.report_uncalled(self.kind, self.modules)


def _rows(entries: list[tuple[Any, ...]]) -> list[AttentionRow]:
    """Turn the logged attentions into rows of `attention`, with the mean entropy per query."""
    rows, counts = [], Counter[tuple[QualifiedName, int]]()
    for call, keys, sums in entries:
        largest, entropy, queries = (now(value).item() for value in sums)
        fqn, micro_step, queries = call.fqn, call.forward.micro_step, int(queries)
        values = (float(largest), float(entropy) / queries) if queries else (None, None)
        rows.append(AttentionRow(micro_step, fqn.vpp_stage, fqn.name, counts[fqn, micro_step], queries, keys, *values))
        counts[fqn, micro_step] += 1
    return rows
