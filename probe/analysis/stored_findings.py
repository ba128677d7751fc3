"""The findings that a run stored while it trained. Unlike `diagnose`, this reads none of the large tables."""

from collections.abc import Iterable
from operator import attrgetter

import pyarrow as pa

from trainprobe.core.schema.findings import Finding, finding_from
from trainprobe.rules.engine import without_withdrawn


def findings_in(chunks: Iterable[pa.Table]) -> list[Finding]:
    """Turn chunks of the table `findings` into `Finding` objects."""
    return [finding_from(row) for chunk in chunks for row in chunk.to_pylist()]


def first_of_each_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Return the earliest finding of each rule and optimizer that has not been withdrawn, with the `info`s last."""
    causes: dict[tuple[bool, str, str], Finding] = {}
    for finding in sorted(without_withdrawn(findings), key=attrgetter("attempt", "step", "rank")):
        causes.setdefault((finding.severity == "info", finding.rule, finding.optimizer), finding)
    return sorted(causes.values(), key=lambda finding: finding.severity == "info")
