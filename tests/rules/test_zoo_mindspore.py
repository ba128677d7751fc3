"""The zoo's MindSpore programs, with one seed."""

import json
from pathlib import Path

import pytest
import warm
from torch_runs import script

PROGRAM = f"""
    import json, warnings, mindspore, trainprobe
    sys.path.append({str(Path(__file__).parents[1] / "zoo")!r})
    from zoo_cases import load_cases, mistake, verdict
    warnings.simplefilter("error", trainprobe.RecordingWarning)
    mindspore.runtime.launch_blocking()
    cases = load_cases(["zoo_mindspore", "zoo_mindspore_held_out"])
    with open("mistakes.json", "w") as file:
        json.dump({{case.id: mistake(case, verdict(case, seed=0)) for case in cases}}, file)
"""


@pytest.mark.slow
def test_each_program_gets_the_right_verdict():
    """In a process of its own: blocking launches are far quicker on small tensors, and cannot be turned off again.

    The adapter's tests and `make zoo` keep MindSpore's asynchronous launches.
    """
    done = warm.python(script(PROGRAM))
    assert done.returncode == 0, done.stderr
    mistakes = json.loads(Path("mistakes.json").read_text())
    assert mistakes
    assert mistakes == dict.fromkeys(mistakes)
