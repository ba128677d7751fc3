"""The offline verdict: the rules, run over the stored rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainprobe.analysis.replay import batches
from trainprobe.core.batch import Finding, Vocabulary
from trainprobe.core.errors import SettingsError, warn
from trainprobe.core.settings import OWN_RULE, Settings
from trainprobe.rules.catalogue import RULES, RuleSet
from trainprobe.rules.engine import Engine

if TYPE_CHECKING:
    from trainprobe.analysis.run import Run


@dataclass(frozen=True)
class Unchecked:
    attempt: int
    rank: int
    optimizer: str
    rule: str
    reason: str


@dataclass(frozen=True)
class Diagnosis:
    steps: int
    findings: list[Finding]
    unchecked: list[Unchecked]
    problems: list[str]


def diagnose(run: "Run", rules: Mapping[str, Any] | bool | None = None, latest: bool = False) -> Diagnosis:
    """`rules` takes the place of the setting that the run was recorded with. `latest` keeps to its last attempt."""
    chosen = None if rules is None else RuleSet(Settings.of(None, {"rules": rules}).rules)
    settings = {(row["attempt"], row["rank"]): row["settings"] for row in run.attempts().to_dict("records")}
    pieces = (piece for table in ("steps", "findings") for piece in run._scan(table) if piece.num_rows)
    seen = {(piece["attempt"][0].as_py(), piece["rank"][0].as_py()) for piece in pieces}
    findings, unchecked, count = [], [], 0
    for attempt, rank in sorted(key for key in seen if not latest or key[0] == max(seen)[0]):

        def scan(table: str, attempt: int = attempt, rank: int = rank) -> Any:
            return run._scan(table, rank=rank, attempt=attempt)

        stored = settings.get((attempt, rank), {})
        vocabulary, judged = Vocabulary(), set()
        in_force = chosen or _stored_rules(stored.get("rules", True))
        engine = Engine(in_force, stored.get("accumulation_steps"), vocabulary, attempt, rank, warn)
        found = []
        for batch in batches(scan, vocabulary):
            found += engine.step(batch)
            judged.add((batch.row.optimizer, batch.row.step))
        found += engine.finish()
        # What cannot be worked out again is taken as it was found live: the user's own rules, and steps since lost.
        again = {(finding.optimizer, finding.rule) for finding in found}
        for row in (row for piece in scan("findings") for row in piece.to_pylist()):
            lost = (row["optimizer"], row["step"]) not in judged and row["rule"] in in_force.thresholds
            if (row["optimizer"], row["rule"]) not in again and (lost or (chosen is None and row["rule"] not in RULES)):
                found.append(Finding(**row | {"figures": dict(row["figures"] or ()), "advice": row["advice"] or ""}))
        findings += found
        unchecked += [Unchecked(attempt, rank, *blind) for blind in engine.unchecked()]
        count += len(judged)
    findings.sort(key=lambda finding: (finding.attempt, finding.step))
    return Diagnosis(count, findings, unchecked, run.problems)


def _stored_rules(setting: Any) -> RuleSet:
    if isinstance(setting, dict):
        setting = {key: value for key, value in setting.items() if value != OWN_RULE}
    try:
        return RuleSet(setting)
    except (SettingsError, TypeError, ValueError) as error:
        warn(f"the run's own rules cannot be used, so the defaults are: {error}")
        return RuleSet(True)
