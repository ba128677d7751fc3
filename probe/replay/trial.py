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
_ENOUGH_S = 60.0  # after this long, a slow run goes on only until the audit is complete


class Trial:
    """Counts the steps of a script under `trainprobe check`, and shows that command their progress through files."""

    def __init__(self, folder: Path, steps: int, rank: int) -> None:
        self._folder, self._steps, self._rank = folder, steps, rank
        self._began, self._counts = time.monotonic(), Counter[str]()
        (folder / PROGRESS.format(rank)).touch()

    def step_ended(self, optimizer: str) -> bool:
        """Count a step, and return whether the trial is over. An optimizer that seldom steps is not waited for."""
        self._counts[optimizer] += 1
        with (self._folder / PROGRESS.format(self._rank)).open("a") as file:
            file.write(".")
        is_late = time.monotonic() - self._began > _ENOUGH_S and current_launch().alone  # ranks must stop together
        steps, counts = min(self._steps, AUDITED_STEPS) if is_late else self._steps, self._counts.values()
        return min(counts) >= steps or max(counts) >= 5 * steps

    def finish(self) -> None:
        """Mark this rank as finished, and block until `trainprobe check` ends the process, or exit after ten minutes.

        The script must not go on to save checkpoints or report results.
        """
        (self._folder / FINISHED.format(self._rank)).touch()
        time.sleep(600)
        os._exit(0)


def trial_of_this_process(rank: int) -> Trial | None:
    """Return the trial if `trainprobe check` has started this process, else None."""
    folder, steps = json.loads(os.environ.get(ENVIRONMENT, "[null, 0]"))
    return None if folder is None else Trial(Path(folder), steps, rank)
