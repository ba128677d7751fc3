"""A few rounds of the soak. `make soak` plays 200."""

from pathlib import Path

from ranks import environment
from warm import Process


def test_a_job_survives_kills_signals_resizes_and_copies():
    soak = Process([Path(__file__).with_name("soak.py"), 3, 4], "log", "log", env=environment())
    assert (soak.wait(), "4 of 4 rounds held" in Path("log").read_text()) == (0, True), Path("log").read_text()
