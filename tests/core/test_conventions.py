"""What CONTRIBUTING.md says about where things go."""

import ast
import importlib
import os
import re
import shutil
import typing
from dataclasses import fields

import pytest
from doc_blocks import ROOT
from torch_runs import python, script

from trainprobe.api import keywords
from trainprobe.core import schema
from trainprobe.core.config.settings import CHECKS, LIVE
from trainprobe.core.monitors.registry import MONITORS, MonitorName
from trainprobe.core.schema.tables import SCHEMAS
from trainprobe.exporters.registry import EXPORTERS
from trainprobe.rules.catalogue import RULES

ADAPTERS = sorted(ROOT.glob("adapters/**/*.py"))
HARMLESS = {"_rank", "_parallel_", "_getframe", "_current_frames", "_asdict", "_replace", "_fields", "_make"}
INSTALLERS = r"intercept|register_\w*hook|Library"


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in HARMLESS and name != "_compat"


def private_names(tree):
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    own |= {
        n.attr
        for n in ast.walk(tree)
        if isinstance(n, ast.Attribute) and ast.unparse(n.value) in ("self", "cls", "super()")
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr not in own:
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value not in own:
            yield from node.value.split(".") if re.fullmatch(r"(torch|mindspore)[\w.]+", node.value) else [node.value]
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def test_private_names_are_only_in_compat():
    found = {
        f"{path.relative_to(ROOT)}: {name}"
        for path in ADAPTERS
        if path.name != "_compat.py"
        for name in filter(is_private, private_names(ast.parse(path.read_text(encoding="utf-8"))))
    }
    assert not found


def test_only_the_lists_of_patches_install_anything():
    paths = *ADAPTERS, *ROOT.glob("probe/core/**/*.py")
    installing = {path.name for path in paths if re.search(rf"\b({INSTALLERS})\(", path.read_text(encoding="utf-8"))}
    assert installing == {"patch.py", "patches.py", "signals.py", "demo.py"}  # the last has a fault of its own


def test_the_engine_knows_no_rule_by_name():
    for path in (
        *ROOT.glob("probe/core/**/*.py"),
        *(ROOT / f"probe/rules/{n}.py" for n in ("engine", "folding", "history")),
    ):
        assert not set(re.findall(r'"(\w+)"', path.read_text(encoding="utf-8"))) & RULES.keys(), path
    assert len({rule.order for rule in RULES.values()}) == len(RULES)
    assert all(field.default is not None for rule in RULES.values() for field in fields(rule))


def test_the_lists_agree():
    assert set(typing.get_args(MonitorName)) == MONITORS.keys()
    assert set(typing.get_args(keywords.FormatName)) == EXPORTERS.keys()
    assert (keywords.Keywords.__optional_keys__, keywords.LiveKeywords.__optional_keys__) == ({*CHECKS}, {*LIVE})
    assert tuple(SCHEMAS["stats"].names[7:16]) == schema.STAT_VALUES
    assert tuple(SCHEMAS["signals"].names[5:11]) == schema.SIGNAL_VALUES


@pytest.mark.parametrize("framework", ["torch", "mindspore"])
def test_each_framework_has_each_monitor(framework):
    package, classes = (importlib.import_module(f"trainprobe.adapters.{framework}{part}") for part in ("", ".monitors"))
    assert classes.MONITORS.keys() == MONITORS.keys()
    for kind, monitor in classes.MONITORS.items():
        assert issubclass(getattr(package, monitor.__name__, monitor), MONITORS[kind])
        assert monitor.framework == framework or not monitor.needs_framework


NEW_MONITOR = {
    "core/schema/details.py": """
@table("signs", "vpp_stage", "name", is_for_rules=True)
class SignRow(NamedTuple):
    vpp_stage: Stage
    name: Name
    positive: Annotated[float, "The share of positive elements."]
""",
    "core/monitors/sign.py": """
from trainprobe.core.monitors.base import Monitor
from trainprobe.core.schema.details import SignRow

class SignMonitor(Monitor):
    kind = "sign"

    def after_step(self, step):
        step.add_rows("signs", [SignRow(0, name, float((w > 0).float().mean())) for name, w in step.parameters.items()])
""",
    "core/monitors/registry.py": """
from trainprobe.core.monitors.sign import SignMonitor
MONITORS["sign"] = SignMonitor
""",
    "rules/builtin/signs.py": """
from dataclasses import dataclass
from trainprobe.rules.rule import Rule

@dataclass
class BothSigns(Rule):
    id, order, needs = "both_signs", 999, ("sign",)

    def check(self, step):
        return self.finding(step, "mixed") if 0 < step.batch.details["signs"][0].positive < 1 else None
""",
}


def test_a_monitor_with_a_table_and_a_rule_takes_four_files(tmp_path):
    package = shutil.copytree(ROOT / "probe", tmp_path / "site/trainprobe", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("adapters", "exporters"):
        (package / name).symlink_to(ROOT / name)
    for name, code in NEW_MONITOR.items():
        with (package / name).open("a") as file:
            file.write(code)
    program = """
    from torch_runs import record
    from trainprobe.analysis.diagnose.diagnosis import diagnose
    run, without = record("run", monitors=["param", "sign"], strict=True), record("without")
    print(len(run.table("signs", name="*.bias")), *run.findings().rule, len(run.sql("select * from signs")))
    print("the sign monitor is off" in str(diagnose(without, None)))
    """
    done = python(script(program), env=os.environ | {"PYTHONPATH": str(package.parent)})
    assert done.stdout.split() == ["6", "both_signs", "12", "True"], done.stderr


@pytest.mark.slow
def test_mypy_catches_a_wrong_setting(tmp_path):
    lines = [
        "import trainprobe",
        'trainprobe.attach(out="a", every=2, monitors=["grad", trainprobe.ParamMonitor(every=3)], format=["csv"])',
        "trainprobe.attach(evry=2)",
        'trainprobe.attach(every="2")',
        'trainprobe.attach(format="parqet")',
        'trainprobe.attach().configure(out="b")',
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    settings = f"[mypy]\nmypy_path = {tmp_path}/site\nfollow_imports = silent\nignore_missing_imports = True\n"
    (tmp_path / "mypy.ini").write_text(
        settings + "[mypy-torch.*,mindspore.*,pandas.*,numba.*]\nfollow_imports = skip\n"
    )
    (package := tmp_path / "site/trainprobe").mkdir(parents=True)
    for path in (*(ROOT / "probe").iterdir(), ROOT / "adapters", ROOT / "exporters"):
        (package / path.name).symlink_to(path)
    assert set(re.findall(r"user.py:(\d): error", python("-m", "mypy", "user.py").stdout)) == set("3456")
