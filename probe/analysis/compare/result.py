"""The result of comparing two runs."""

from dataclasses import dataclass, field
from typing import Any

from trainprobe.analysis.compare.batches import BatchDifference
from trainprobe.analysis.compare.operations import OperationDifference
from trainprobe.analysis.compare.pairs import Unmatched

SETTING, LOSS, OPERATION = "setting", "loss", "op"  # as the scopes of a difference


@dataclass(frozen=True)
class Difference:
    """One statistic that differs between the runs, with the values `a` and `b`.

    `distance` and `allowed` are relative, and None for checksums and counts.
    """

    step: int
    name: str
    scope: str
    optimizer: str
    micro_step: int | None
    statistic: str
    a: float | None
    b: float | None
    distance: float | None
    allowed: float | None


@dataclass(frozen=True)
class Spread:
    """How many rows differ in one step, from the first difference on, and which differs most."""

    step: int
    compared: int
    differing: int
    largest: Difference | None


@dataclass(frozen=True)
class Cause:
    """A likely cause of the first difference. `name` is run A's name for its module or tensor, if it has one."""

    kind: str
    name: str | None
    message: str


@dataclass
class Comparison:
    """The result of `compare`.

    `first` is None if the runs agree. `first_step` has all that differs in that step, in execution order.
    """

    mode: str
    tolerance: float | None = None
    first: Difference | None = None
    first_step: list[Difference] = field(default_factory=list)
    spread: list[Spread] = field(default_factory=list)
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    unmatched: list[Unmatched] = field(default_factory=list)
    steps: int = 0
    rows: int = 0
    steps_left_out: int = 0
    rows_left_out: int = 0
    problems: list[str] = field(default_factory=list)
    other_batch: BatchDifference | None = None  # the first, up to the step at which the runs part
    causes: list[Cause] = field(default_factory=list)  # the likeliest first
    operation: OperationDifference | None = None
    last_identical_step: int | None = None
    paired: dict[str, str] = field(default_factory=dict)  # from the first run's names, where the names did not tell
    one_sided: dict[str, str] = field(default_factory=dict)  # parameters and buffers: "first" or "second"

    @property
    def agree(self) -> bool:
        return self.first is None

    @property
    def headline(self) -> str:
        """A few sentences that say whether the runs agree, or where they diverge and why."""
        ways = {"exact": "bit for bit", "baseline": "the baseline's noise"}
        how = ways.get(self.mode) or f"a tolerance of {self.tolerance:g}"
        if (first := self.first) is None:
            return self._agreement_headline(f"{'within ' * (self.mode != 'exact')}{how}")
        is_tight = first.allowed is not None and self.tolerance is not None and first.allowed < self.tolerance
        beyond = ", beyond rounding" if is_tight else f", beyond {how}"
        beyond = "" if self.mode == "exact" or first.scope in (SETTING, OPERATION) else beyond
        subjects = {SETTING: f"{first.statistic} of {first.name}", LOSS: "the loss", OPERATION: "an operation"}
        subject = subjects.get(first.scope, f"{first.scope} of {first.name}")
        subject = "the clipping of gradients" if first.statistic == "clip_factor" else subject
        sentences = [f"The runs part at step {first.step:,}, in {subject}{beyond}."]
        if self.last_identical_step is not None:
            sentences.append(f"They were bit-identical through step {self.last_identical_step:,}.")
        sentences += [cause.message for cause in self.causes[:1]]
        return " ".join([*sentences, self.operation.message] if self.operation else sentences)

    def _agreement_headline(self, how: str) -> str:
        """Return the headline for runs that agree, with what was not compared and what only one run has."""
        extent = f"{how}, in {self.rows:,} rows of {self.steps:,} steps"
        counts = {"rows": self.rows_left_out, "steps": self.steps_left_out}
        lacking = " and ".join(f"{count:,} {noun}" for noun, count in counts.items() if count)
        constants = ", ".join(key for key in self.settings if key.startswith("group_") or key == "training_mode")
        caveats = f" Not compared: {lacking}." * bool(lacking) + f" Yet these differ: {constants}." * bool(constants)
        if not self.one_sided:
            return f"The runs agree {extent}.{caveats}"
        (name, which), *others = self.one_sided.items()
        more = f", and {len(others):,} more tensors are in one run only" * bool(others)
        return f"Only the {which} run has {name}{more}. What both have is alike {extent}.{caveats}"
