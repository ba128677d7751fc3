"""The types of `attach`'s settings, for editors and type checkers. docs/settings.md says what they mean."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

from trainprobe.core.monitors.base import Monitor
from trainprobe.core.monitors.registry import MonitorName
from trainprobe.core.schema.findings import Finding
from trainprobe.exporters.base import Exporter
from trainprobe.rules.rule import Rule
from trainprobe.rules.view import RecordedStep

BadStepAction = Literal["explain", "skip", "stop"]
FormatName = Literal["parquet", "csv", "tensorboard", "wandb", "mlflow"]


class Escalation(TypedDict, total=False):
    """The setting `escalate` as a dict: the monitors that a finding switches on, and for how many steps."""

    monitors: MonitorName | Iterable[MonitorName]
    steps: int


class BadStepTable(TypedDict, total=False):
    """The setting `bad_step` as a dict."""

    action: BadStepAction
    incidents: int
    gigabytes: float
    in_a_row: int


class AuditTable(TypedDict, total=False):
    """The setting `audit` as a dict."""

    every: int
    skip: str | Iterable[str]


class LiveKeywords(TypedDict, total=False):
    """The settings that may change during a run, which `Probe.configure` takes."""

    monitors: MonitorName | Literal["all"] | Monitor | tuple[MonitorName | Monitor, ...] | list[Any] | None
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    start: int | None
    stop: int | None
    every: int | Literal["auto"] | None
    escalate: bool | Escalation | None


class Keywords(LiveKeywords, total=False):
    """All the settings that `attach` takes."""

    out: str | os.PathLike[str] | None
    format: FormatName | Exporter | tuple[FormatName | Exporter, ...] | list[Any] | None
    ranks: int | Iterable[int] | None
    first_step: int | None
    accumulation_steps: int | None
    exact: bool | None
    rules: bool | Mapping[str, bool | Mapping[str, float] | Rule | Callable[[RecordedStep], object]] | None
    on_finding: Callable[[Finding], object] | None
    strict: bool | None
    bad_step: BadStepAction | BadStepTable | Literal[False] | None
    side_pass: bool | None
    audit: bool | AuditTable | None
    stall_s: float | None
    notify: str | None
    tags: Mapping[str, str | float | bool | None] | None
