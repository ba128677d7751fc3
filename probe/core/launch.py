"""Finds this process's rank, the world size and the job, from `torch.distributed` or the launcher's variables."""

import hashlib
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

# In order of precedence: torchrun, msrun, Open MPI, MPICH, srun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("RANK_ID", "MS_WORKER_NUM"),
    ("RANK_ID", "RANK_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_PORT",
    "MS_SCHED_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)
_ANSWER_TIMEOUT = timedelta(seconds=10)
# for each process group, how often each question was asked
_question_counts = weakref.WeakKeyDictionary[Any, Counter[str]]()


@dataclass(frozen=True)
class Launch:
    """This process's rank within a distributed job. The default is a single process."""

    rank: int = 0
    world_size: int | None = 1
    job: str = ""  # equal for the ranks of one launch, though two launches may share it

    @property
    def alone(self) -> bool:
        """Whether the job has only one process."""
        return self.world_size == 1

    def agree(self, question: str, answer: Callable[[], str]) -> str | None:
        """Make all ranks agree on a value: the first rank to ask computes `answer()`, and every rank returns that.

        Return None if the ranks have no key-value store that works. No rank waits for another to arrive. A rank waits
        only, and briefly, for the one that is computing the answer.
        """
        world = getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)
        if self.alone or world is None or not hasattr(world, "get_group_store"):
            return None
        counts = _question_counts.setdefault(world, Counter())
        counts[question] += 1
        key = f"trainprobe/{self.job}/{hashlib.sha256(os.fsencode(question)).hexdigest()}/{counts[question]}"
        try:
            store = world.get_group_store()
            if store.add(f"{key}/asked", 1) == 1:
                answer_text = ""
                try:
                    answer_text = answer()
                finally:
                    store.set(key, answer_text)
            store.wait([key], _ANSWER_TIMEOUT)
            return str(store.get(key).decode()) or None
        except RuntimeError:
            return None


def current_launch() -> Launch:
    """Return this process's rank, world size and job, from `torch.distributed` or else from the environment."""
    job = hashlib.sha256(repr([os.environ.get(name) for name in _JOB_VARIABLES]).encode()).hexdigest()[:16]
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Launch(distributed.get_rank(), distributed.get_world_size(), job)
    ranks_and_sizes = [(os.environ.get(rank, ""), os.environ.get(size, "")) for rank, size in _LAUNCHERS]
    for rank, size in ranks_and_sizes:
        if rank.isdecimal() and size.isdecimal():
            return Launch(int(rank), int(size), job)
    return next((Launch(int(rank), None, job) for rank, _ in ranks_and_sizes[:2] if rank.isdecimal()), Launch(job=job))
