"""Describes the CSV files that msprobe 26.2 writes with its monitor's version 1 (`TrainerMon`) and version 2."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainprobe.core import schema

# Maps version 1's file prefixes, and the values of version 2's `scope` column, to trainprobe's scopes.
SCOPES = {
    "param_origin": schema.PARAM_PRE,
    "param_updated": schema.PARAM_POST,
    "grad_reduced": schema.GRAD,
    "reduced": schema.GRAD,
    "grad_unreduced": "grad_unreduced",
    "unreduced": "grad_unreduced",
    "exp_avg": schema.EXP_AVG,
    "exp_avg_sq": schema.EXP_AVG_SQ,
}
# Version 1 has one file for forward and one for backward, and ends each module's name with "input" or "output".
SIDES = {
    ("actv", "input"): schema.INPUT,
    ("actv", "output"): schema.OUTPUT,
    ("actv_grad", "input"): schema.GRAD_INPUT,
    ("actv_grad", "output"): schema.GRAD_OUTPUT,
}
# Version 1 reads these before the update, so its step n has the state that step n - 1 left.
READ_BEFORE_THE_STEP = (schema.EXP_AVG, schema.EXP_AVG_SQ)
_KINDS = {1: {*SCOPES, "actv", "actv_grad"}, 2: {"module", "param", "optimizer", "weight_grad"}}
_FILE = re.compile(r"(.+?)_(step)?(\d{1,9})-(\d{1,9})\.csv", re.I)
_RANK = re.compile(r"(?:^|-)rank_?(\d{1,9})(?:-|$)", re.I)


@dataclass(frozen=True)
class File:
    """A CSV file of msprobe's monitor, with what its name and its folder's name say about it."""

    path: Path
    version: int
    kind: str
    first_step: int
    rank: int

    @staticmethod
    def of(path: Path) -> "File | None":
        """Parse a path into a `File`. Return None if it has no tensor statistics (gradient directions, say)."""
        name, rank = _FILE.fullmatch(path.name), _RANK.search(path.absolute().parent.name)
        if name is None or name[1].lower() not in _KINDS[version := 2 if name[2] else 1]:
            return None
        return File(path, version, name[1].lower(), int(name[3]), int(rank[1]) if rank else 0)
