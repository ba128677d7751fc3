"""Runs the Python blocks of the docs."""

import re
import runpy
from pathlib import Path

import trainprobe

ROOT = Path(__file__).parents[2]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def recipes(needs):
    """The blocks that need "mindspore", "trainers" or only "torch"."""

    def need(block):
        return (
            "mindspore" if "mindspore" in block else "trainers" if re.search("Callback|accelerator", block) else "torch"
        )

    found = [block for block in blocks("docs/recipes.md") if need(block) == needs]
    assert found
    return found


def run_block(block, **names):
    Path("block.py").write_text(block)
    return runpy.run_path("block.py", {"trainprobe": trainprobe, **names}, "__main__")


def assert_recorded(steps):
    run = trainprobe.load("runs/a")
    assert run.steps(optimizer=run.steps().optimizer[0]).step.tolist() == list(range(steps))
    assert {"param_pre", "grad", "param_post"} <= set(run.stats(steps=steps - 1).scope)
