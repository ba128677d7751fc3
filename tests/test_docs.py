import copy
import json
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import reference
import torch
import warm
from doc_blocks import ROOT, assert_recorded, blocks, recipes, run_block
from torch_runs import command, mlp, script, train

import trainprobe
from trainprobe.core.config.settings import CHECKS
from trainprobe.core.schema.tables import SCHEMAS
from trainprobe.rules.catalogue import RULES


def a_loop():
    model = mlp()
    optimizer, data = torch.optim.Adam(model.parameters()), list(torch.randn(3, 8, 6))
    return {
        **{"torch": torch, "copy": copy, "model": model, "optimizer": optimizer, "data": data, "batch": data[0]},
        "loss_of": lambda batch: model(batch).square().mean(),
        "train_step": lambda batch: train(model, optimizer, 1)[0],
    }


@pytest.mark.parametrize("block", recipes("torch"), ids=lambda block: block[:24])
def test_recipes(block):
    run_block(block, **a_loop())
    assert_recorded(3)


def test_the_readme_the_guide_and_the_format_page():
    run_block(*blocks("README.md"), **a_loop())
    assert_recorded(3)
    assert len(run_block(*blocks("docs/format.md"))["stats"]) == 60
    assert run_block(*blocks("docs/guide.md"), **a_loop())["rows"].name.tolist() == ["0.weight", "3.weight"]


def test_every_setting_and_rule_is_described():
    def described(page):
        return set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text(encoding="utf-8")))

    assert set(CHECKS) <= described("settings.md")
    assert set(RULES) <= described("rules.md")
    assert {f.name for rule in RULES.values() for f in fields(rule)} <= described("rules.md")


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_tables_that_follow_from_the_code_are_current(page):
    assert page.read_text(encoding="utf-8") == reference.current(page), "run `make docs`"
    assert page.name != "tables.md" or all(f"<!-- columns of {name} -->" in reference.current(page) for name in SCHEMAS)


def test_the_reference_has_every_public_name():
    described = re.findall(r"(?:`|::: trainprobe\.)(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert set(trainprobe.__all__) <= set(described)
    members = {name: getattr(kind, name) for kind in (trainprobe.Run, trainprobe.Probe) for name in dir(kind)}
    assert [name for name, member in members.items() if not name.startswith("_") and not member.__doc__] == []


def test_the_tutorial_prints_what_it_shows():
    text, (program,) = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), blocks("docs/tutorial.md")
    programs = [program, program.replace(", nn.Softmax(dim=1)", "").replace("runs/first", "runs/second")]

    def words(output):
        return set(re.findall(r"[a-z_]{3,}", output))

    for line, shown in re.findall(r"^\$ (.*)\n((?:[^$`].*\n|\n)*)", text, re.M):
        done = warm.python(script(programs.pop(0))) if line == "python train.py" else command(*shlex.split(line)[1:])
        assert done.returncode == 0, done.stderr
        assert words(shown) <= words(done.stdout + done.stderr), line
    assert not programs


def test_the_page_on_many_runs():
    assert run_block(*blocks("docs/sweeps.md"), **a_loop())["runs"].table().width.tolist() == [64, 256]


def test_the_extension_page():
    monitor, filters, exporter, rule = blocks("docs/extending.md")
    assert run_block(monitor, **a_loop())["rows"].step.tolist() == [0, 0, 2, 2]
    names = a_loop()
    with run_block(filters, **names)["probe"]:
        train(names["model"], names["optimizer"], 2)
    assert trainprobe.load("runs/b").stats("output")[["step", "name"]].values.tolist() == [[0, "0"]]
    run_block(exporter, **a_loop())
    assert [json.loads(line)["step"] for line in Path("runs/a/steps-0.jsonl").read_text().splitlines()] == [0, 1, 2]
    assert run_block(rule, **a_loop())["findings"][["rule", "step"]].values.tolist() == [["too_large", 1]]


@pytest.mark.parametrize("block", blocks("docs/rules.md"), ids=["on_finding", "rules"])
def test_the_rules_page(block):
    names = a_loop()
    names["model"][0].weight.data[0] = 1e3 if "rules=" in block else torch.nan
    if "rules=" in block:
        with run_block(block, **names)["probe"] as probe:
            names["train_step"](None)
        assert trainprobe.load(probe.out).findings().rule.tolist() == ["large_weight"]
    else:
        run_block(block, **names)
        with pytest.raises(SystemExit):
            names["train_step"](None)
        assert Path("step-0.pt").exists()


def test_the_pages_on_looking_comparing_and_msprobe():
    Path("monitor_config.json").write_text('{"wg_distribution": true, "mv_distribution": true}')
    names = a_loop()
    with run_block(*blocks("docs/msprobe.md"), **names)["probe"] as probe:
        train(names["model"], names["optimizer"], 2, probe)
    assert len(run_block(*blocks("docs/analysis.md"))["run"].steps()) == 2
    assert run_block(*blocks("docs/compare.md"))["result"].agree


def test_links_lead_somewhere():
    """The build of the manual checks its own."""
    for page in ROOT.glob("*.md"):
        for path, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            content = (page.parent / path if path else page).read_bytes().decode(errors="ignore")
            headings = {re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in re.findall("# (.*)", content.lower())}
            assert not anchor or anchor in headings, (page.name, path, anchor)


def test_the_data_page():
    names = run_block(*blocks("docs/data.md"), **a_loop())
    assert names["inputs"].step.tolist() == names["losses"].step.tolist() == [0, 1, 2]


def test_the_deep_page():
    live, tracing = blocks("docs/deep.md")
    run_block(live, **a_loop())
    assert set(trainprobe.load("runs/a").stats(scope="output").step) == {2}
    assert run_block(tracing, **a_loop())["origins"][0].operation == "aten.log"


def test_the_page_on_bad_steps():
    recording, restoring = blocks("docs/bad_steps.md")
    names = a_loop()
    names["data"][1][3, 0] = torch.nan
    names["train_step"] = lambda batch: (names["loss_of"](batch).backward(), names["optimizer"].step())
    run_block(recording, **names)
    assert names["model"][0].weight.isfinite().all()
    run_block(restoring, **(names := a_loop()))
    assert names["model"][0].weight.grad.isnan().any()
