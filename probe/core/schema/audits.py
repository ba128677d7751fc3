"""The table `audits`."""

from typing import Annotated, NamedTuple

from trainprobe.core.schema.table import table

# when several parts are combined, the earliest in this list wins
FAILED, PASSED, NOT_CHECKED = OUTCOMES = "failed", "passed", "not checked"
EXPERIMENTS = (
    *("again", "slope", "precision", "compiled", "isolation", "splitting", "generation", "update"),
    *("evaluation", "state_dict", "registration"),
)
AUDIT_RULES = {experiment: f"audit_{experiment}" for experiment in EXPERIMENTS}  # the ids of their findings


@table("audits", "experiment", "part")
class AuditRow(NamedTuple):
    optimizer: str
    step: int
    experiment: Annotated[str, "The [experiment](audit.md#the-experiments), such as `slope`."]
    part: Annotated[str, "What must hold, as a sentence. An experiment may have several."]
    outcome: Annotated[str, "`passed`, `failed` or `not checked`."]
    reason: Annotated[str, "What was measured, or why the experiment was left out."]
