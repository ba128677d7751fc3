"""The package as users get it: built, and installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[2]


def call(*arguments, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_package(tmp_path, origin):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"))
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # by way of the sdist
        (target,) = tmp_path.glob("*.whl")
    else:
        for action in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
        ):
            call("git", *action, cwd=source)
        target = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", "venv")
    programs = tmp_path / "venv" / "bin"
    # The wheel gets its dependencies as a user's would, and so is the test with no framework.
    call(programs / "pip", "install", "--no-compile", *(["--no-deps"] if origin == "git" else []), target)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert not any((packages / name).exists() for name in ("torch", "mindspore", "adapters", "exporters", "probe"))
    if origin == "wheel":
        stored = ROOT / "tests" / "stored" / "format1" / "parquet"
        reader = f"import sys, trainprobe; print(len(trainprobe.load({str(stored)!r}).steps()), 'numba' in sys.modules)"
        assert call(programs / "python", "-c", reader) == "3 False\n"
        assert "3 steps" in call(programs / "trainprobe", "summary", stored)
        refused = subprocess.run([programs / "trainprobe", "demo"], capture_output=True, text=True)
        assert (refused.returncode, "[torch] extra" in refused.stderr) == (2, True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert call(programs / "python", "-c", "import trainprobe; print(trainprobe.__file__)").startswith(str(packages))
    installed = {path.name for path in (packages / "trainprobe").rglob("*")}
    written = {path.name for part in ("probe", "adapters", "exporters") for path in (source / part).rglob("*")}
    assert written <= installed
    if origin == "wheel":  # once is enough: it compiles the kernels anew
        assert "20 steps of 27 tensors" in call(programs / "trainprobe", "demo", "--out", "demo", "--steps", 20)
