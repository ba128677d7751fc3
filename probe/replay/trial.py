"""The run of `trainprobe check`, within the script's process: how far it has come, and when it is stopped."""

import json
import os
import time
from collections import Counter
from pathlib import Path

from trainprobe.core.launch import current_launch
from trainprobe.replay.auditor import AUDITED_STEPS

ENVIRONMENT = "TRAINPROBE_CHECK"  # the variable that has the trial's folder and its steps
PROGRESS, FINISHED = "progress-{}", "finished-{}"  # files, by rank. The first grows by a byte with each step
_ENOUGH_S = 60.0  # after which slow steps go on only until the audit is complete


class Trial:
    def __init__(self, folder: Path, steps: int, rank: int) -> None:
        self._folder, self._steps, self._rank = folder, steps, rank
        self._began, self._counts = time.monotonic(), Counter[str]()
        (folder / PROGRESS.format(rank)).touch()

    def step_ended(self, optimizer: str) -> bool:
        """Return whether the trial is over. An optimizer that steps seldom is not waited for."""
        self._counts[optimizer] += 1
        with (self._folder / PROGRESS.format(self._rank)).open("a") as file:
            file.write(".")
        is_late = time.monotonic() - self._began > _ENOUGH_S and current_launch().alone  # ranks must end alike
        steps, counts = min(self._steps, AUDITED_STEPS) if is_late else self._steps, self._counts.values()
        return min(counts) >= steps or max(counts) >= 5 * steps

    def finish(self) -> None:
        """The script must not go on to save or to report, so it waits here until the command ends it."""
        (self._folder / FINISHED.format(self._rank)).touch()
        time.sleep(600)
        os._exit(0)


def trial_of_this_process(rank: int) -> Trial | None:
    folder, steps = json.loads(os.environ.get(ENVIRONMENT, "[null, 0]"))
    return None if folder is None else Trial(Path(folder), steps, rank)
