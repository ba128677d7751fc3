"""Which process of which job this is."""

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
_PATIENCE = timedelta(seconds=10)
_asked = weakref.WeakKeyDictionary[Any, Counter[str]]()  # by process group


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int | None = 1
    job: str = ""  # equal for the ranks of one launch, though two launches may share it

    @property
    def alone(self) -> bool:
        return self.world_size == 1

    def agree(self, question: str, answer: Callable[[], str]) -> str | None:
        """Return what the first rank to ask has answered, or None if the ranks have no store that works.

        No rank waits for another to come. It waits only, and briefly, for one that is working out the answer.
        """
        world = getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)
        if self.alone or world is None or not hasattr(world, "get_group_store"):
            return None
        times = _asked.setdefault(world, Counter())
        times[question] += 1
        key = f"trainprobe/{self.job}/{hashlib.sha256(os.fsencode(question)).hexdigest()}/{times[question]}"
        try:
            store = world.get_group_store()
            if store.add(f"{key}/asked", 1) == 1:
                own = ""
                try:
                    own = answer()
                finally:
                    store.set(key, own)
            store.wait([key], _PATIENCE)
            return str(store.get(key).decode()) or None
        except RuntimeError:
            return None


def current_launch() -> Launch:
    job = hashlib.sha256(repr([os.environ.get(name) for name in _JOB_VARIABLES]).encode()).hexdigest()[:16]
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Launch(distributed.get_rank(), distributed.get_world_size(), job)
    known = [(os.environ.get(rank, ""), os.environ.get(size, "")) for rank, size in _LAUNCHERS]
    for rank, size in known:
        if rank.isdecimal() and size.isdecimal():
            return Launch(int(rank), int(size), job)
    return next((Launch(int(rank), None, job) for rank, _ in known[:2] if rank.isdecimal()), Launch(job=job))
