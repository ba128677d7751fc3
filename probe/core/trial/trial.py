"""A trial run within the script's process: when its experiments run, and when it is stopped."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainprobe.core.errors import describe
from trainprobe.core.interrupts import own_faults
from trainprobe.core.launch import current_launch
from trainprobe.core.replay.passes import Replayer
from trainprobe.core.replay.state import ReplayError
from trainprobe.core.source import Source
from trainprobe.core.trial import experiments

ENVIRONMENT = "TRAINPROBE_CHECK"  # the variable that has the trial's folder and its steps
PASSED, FAILED, UNCHECKED = "passed", "failed", "unchecked"
APART, FUTURE = "Samples do not leak into each other", "A causal model does not see the future"
DETERMINISTIC, RESTORES = "Evaluation is deterministic", "The state_dicts restore the next step"
REGISTERED = "Every layer is registered"
RESULTS, FINISHED = "results-{}.jsonl", "finished-{}"  # by rank
_PATIENCE_S = 25.0
_SECOND_TRY = 3  # a layer that begins at 0 hides what lies before it, and an optimizer has no state at first


@dataclass(frozen=True)
class Result:
    title: str
    verdict: str
    words: str
    optimizer: str = "0"


class Trial:
    def __init__(self, folder: Path, steps: int, rank: int) -> None:
        self._folder, self._steps, self._rank = folder, steps, rank
        self._began = time.monotonic()
        self._starts: dict[str, object] = {}
        self._counts: dict[str, int] = {}
        (folder / RESULTS.format(rank)).touch()

    def before_update(self, replayer: Replayer, source: Source) -> None:
        count = self._counts.get(source.label, 0)
        if count not in (0, min(_SECOND_TRY, self._steps - 1)):
            return
        tries = {APART: experiments.samples_are_apart, FUTURE: experiments.future_is_hidden}
        tries[DETERMINISTIC] = experiments.evaluation_is_deterministic
        if count:
            tries[REGISTERED] = experiments.layers_are_registered
            tries[RESTORES] = partial(experiments.state_dicts_restore_the_step, start=self._starts.get(source.label))
        for title, experiment in tries.items():
            self._note(title, source.label, lambda: experiment(replayer.subject(source)))  # noqa: B023 - called at once
        if not count:
            self._note(RESTORES, source.label, partial(self._remember, replayer, source))

    def _remember(self, replayer: Replayer, source: Source) -> str:
        self._starts[source.label] = replayer.subject(source).remember_start()
        raise experiments.Unchecked(f"it needs {_SECOND_TRY + 1} steps")

    def _note(self, title: str, optimizer: str, experiment: Callable[[], str]) -> None:
        try:
            verdict, words = PASSED, experiment()
        except experiments.Failed as failure:
            verdict, words = FAILED, str(failure)
        except (experiments.Unchecked, ReplayError) as reason:
            verdict, words = UNCHECKED, str(reason)
        except own_faults() as error:  # the checklist says so
            verdict, words = UNCHECKED, f"the experiment raised {describe(error)}"
        with (self._folder / RESULTS.format(self._rank)).open("a", encoding="utf-8") as file:
            print(json.dumps(vars(Result(title, verdict, words, optimizer))), file=file)

    def step_ended(self, optimizer: str) -> bool:
        """Whether the trial is over. An optimizer that steps seldom is not waited for, and ranks go by steps alone."""
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        counts = self._counts.values()
        is_late = time.monotonic() - self._began > _PATIENCE_S and current_launch().alone
        return is_late or min(counts) >= self._steps or max(counts) >= 5 * self._steps

    def finish(self) -> None:
        """The script must not go on to save or to report, so it waits here until the command ends it."""
        (self._folder / FINISHED.format(self._rank)).touch()
        time.sleep(60)
        os._exit(0)


def trial_of_this_process(rank: int) -> Trial | None:
    folder, steps = json.loads(os.environ.get(ENVIRONMENT, "[null, 0]"))
    return None if folder is None else Trial(Path(folder), steps, rank)
