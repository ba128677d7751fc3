import gc
import os
import re
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import settings
from packaging.version import Version

if os.environ.get("TRAINPROBE_TEST_DEVICE", "") in ("", "cpu"):
    os.environ["TRITON_INTERPRET"] = "1"
pytest.register_assert_rewrite("oracle", "ranks", "torch_runs")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _compiled():
    """Fills the kernel cache once, so that child processes start quickly."""
    import torch

    from trainprobe.kernels.cpu.compiling import COMPILER

    torch.set_num_threads(1)
    COMPILER.compile_here()
    gc.freeze()  # or each collection walks through both frameworks
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """Keeps what frameworks drop in the working folder out of the checkout, and each test's probes to itself."""
    from trainprobe.core.runtime import process

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    process._stop_all()


@pytest.fixture(scope="module", params=["numba", "numpy"])
def host_kernels(request):
    """Runs a test on the compiled kernels, and on those that stand in for them."""
    from trainprobe.kernels.cpu.compiling import COMPILER
    from trainprobe.kernels.cpu.with_numpy import kernels as numpy_kernels

    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(COMPILER, "kernels", numpy_kernels)
        yield request.param


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def pytest_collection_modifyitems(items):
    _mark_slow(items)
    _skip_for_older_frameworks(items)


def _mark_slow(items):
    lines = (Path(__file__).parent / "slow.txt").read_text().splitlines()[1:]
    cases_left = {f"tests/{test}": int(count) for test, count in map(str.split, lines)}
    for item in (item for item in items if not item.get_closest_marker("slow")):
        if (test := item.nodeid.partition("[")[0]) in cases_left:
            cases_left[test] -= 1
            if cases_left[test] < 0:
                item.add_marker(pytest.mark.slow)


def _skip_for_older_frameworks(items):
    """Skips what a test itself cannot do with an older framework. Nothing is skipped with the pinned versions."""
    for line in (Path(__file__).parent / "versions/needs.txt").read_text().splitlines()[1:]:
        package, least, pattern, reason = (part.strip() for part in line.split(" ; "))
        found = next(
            (metadata.version(one) for one in (package, f"{package}-dev") if list(metadata.distributions(name=one))),
            None,
        )
        if found is not None and Version(found).release[:2] < Version(least).release:
            for item in (item for item in items if re.search(pattern, item.nodeid)):
                item.add_marker(pytest.mark.skip(f"{package} {found}: {reason}"))
