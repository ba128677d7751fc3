"""What Triton's compilers make of the kernels. None of it runs here."""

import json
import os
from pathlib import Path

import pytest
from torch_runs import python

TRITON_ASCEND = Path(os.environ.get("TRITON_ASCEND", Path(__file__).parents[2] / ".venv/triton_ascend"))


@pytest.fixture
def compiled(tmp_path):
    def rows(target, *paths):
        search = os.pathsep.join([*map(str, paths), os.environ.get("PYTHONPATH", "")])
        changes = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": search}
        done = python(str(Path(__file__).with_name("compile_triton.py")), target, env=os.environ | changes)
        assert done.returncode == 0, done.stderr[-3000:]
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]

    return rows


def test_triton_makes_few_registers_and_instructions_for_cuda(compiled):
    rows = compiled("cuda")
    assert not any(row["flushes"] for row in rows)
    assert max(row["registers"] for row in rows) <= 64
    usual = [
        row["per element"] for row in rows if [row.get(key) for key in ("DIVIDES", "STRIDED", "NARROW")] == [0] * 3
    ]
    assert len(usual) == 3
    assert max(usual) < 15  # with the bookkeeping of the loop


def test_triton_spills_nothing_for_rocm(compiled):
    rows = compiled("hip")
    assert [row["wide loads"] for row in rows if "DTYPE" in row] == [True, True]
    assert not any(row["spills"] for row in rows)


def test_triton_ascend_lowers_each_variant_to_what_its_vector_units_have(compiled):
    assert TRITON_ASCEND.is_dir(), "run make .venv/triton_ascend/ready"
    rows = compiled("npu", TRITON_ASCEND)
    assert [(row["types"], row["while"], row["compared integer vectors"]) for row in rows] == [([], False, 0)] * 7
