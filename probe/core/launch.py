"""Which process of which job this is."""

import hashlib
import os
import sys
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int | None = 1
    job: str = ""  # equal for the ranks of one launch, though two launches may share it

    @property
    def alone(self) -> bool:
        return self.world_size == 1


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
