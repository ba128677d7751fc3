"""The table `findings`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from trainprobe.core.errors import printable
from trainprobe.core.schema.audits import AUDIT_RULES
from trainprobe.core.schema.table import INT32, table

BAD_STEP = "bad_step"  # in place of a rule's id
REPLAY_RULE_IDS = frozenset({BAD_STEP, *AUDIT_RULES.values()})  # these findings can be made only live


@table("findings", "rule", "severity")
@dataclass(frozen=True)
class Finding:
    optimizer: str
    step: int
    vpp_stage: Annotated[int | None, "The tensor's model chunk.", INT32]
    name: Annotated[str | None, "The tensor or module, where there is one."]
    scope: Annotated[str | None, "The scope in which it showed."]
    rule: Annotated[str, "The [rule's](rules.md) id."]
    severity: Annotated[str, "`error`, `warning` or `info`."]
    message: Annotated[str, "What happened."]
    advice: Annotated[str, "What to try."]
    figures: Annotated[dict[str, float], "The numbers behind it."]
    attempt: int = 0
    rank: int = 0
    withdraws: Annotated[
        int | None,
        "In an `info`, the step of the same rule's finding that it [withdraws](rules.md#withdrawn-findings).",
    ] = None

    @property
    def label(self) -> str:
        """The severity and the rule's id, such as `error [bad_step]`."""
        return printable(f"{self.severity} [{self.rule}]")

    @property
    def line(self) -> str:
        """The finding's location and message as one printable line."""
        return self.placed()

    def placed(self, optimizers: bool = False) -> str:
        """Return the finding's rank, optimizer, step and tensor, followed by its message, as one printable line.

        The first optimizer is named only with `optimizers=True`, which is for runs that have several.
        """
        location = [f"rank {self.rank}"] * (self.rank > 0)
        location += [f"optimizer {self.optimizer}"] * (optimizers or self.optimizer != "0")
        location += [
            f"step {self.step}",
            *[f"stage {self.vpp_stage}"] * bool(self.vpp_stage),
            *filter(None, [self.name]),
        ]
        return printable(f"{', '.join(location)}: {self.message}")

    def __str__(self) -> str:
        return f"{self.label} {self.line}"


def finding_from(row: dict[str, Any]) -> Finding:
    """Build a `Finding` from a row of the table `findings`, in which Arrow gives the figures as a list of pairs."""
    row = row | {"figures": dict(row["figures"] or ())}
    return Finding(**row)


def quoted_source(line: str) -> str:
    """Format a line of the user's code for a message. Its backticks are replaced, so that its end can be found."""
    return f" (`{text}`)" if (text := line.strip()[:160].replace("`", "'")) else ""


def without_source(message: str) -> str:
    """Return a message without the lines of the user's code that `quoted_source` put in it."""
    return re.sub(r"(?<=\d) \(`[^`]*`\)", "", message)
