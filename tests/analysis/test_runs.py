"""Many runs at once: tags, `load_runs`, `trainprobe runs`, and `summary`'s findings."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sweeps import sweep
from torch_runs import command, mlp, record, script, train

import trainprobe

NAMES = ["broken", "w16/lr1e-05", "w64/lr0.0001", "w64/lr1e-05", "w256/lr0.0001", "w256/lr1e-05"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("sweep"))


def test_the_table_has_each_runs_tags_last_loss_and_findings(folder):
    runs = trainprobe.load_runs(folder)
    table = runs.table()
    assert (table.run.tolist(), table.width.tolist()) == (NAMES, [64, 16, 64, 64, 256, 256])
    assert table.last_loss[1:].tolist() == [runs[name].steps().loss.iloc[-1] for name in NAMES[1:]]
    assert math.isnan(table.last_loss[0])
    assert table.loc[0, ["last_step", "ending", "errors", "first_finding"]].tolist() == [
        3,
        "finished",
        1,
        "nonfinite at step 3",
    ]
    assert list(trainprobe.load_runs(f"{folder}/w*/lr0.0001")) == ["w64/lr0.0001", "w256/lr0.0001"]
    assert list(trainprobe.load_runs(folder / "broken")) == ["broken"]
    assert set(runs.differences()) == {"run", "tags.width", "tags.lr", "highest_lr"}


def test_sql_has_a_run_column_and_the_tags(folder):
    runs = trainprobe.load_runs(folder)
    rows = runs.sql(
        "select run, width, max(numel) n from stats join runs using (run) where scope = 'grad' group by all"
    )
    assert (sorted(rows.run), rows.n.tolist()) == (sorted(NAMES), (4 * rows.width).tolist())
    assert json.loads(command("sql", folder, "select count(distinct run) n from steps", "--json").stdout) == [{"n": 6}]


def test_scaling_finds_the_known_exponents_though_the_grid_has_a_hole(folder):
    runs = trainprobe.load_runs(folder)
    by_width, by_rate = (runs.scaling(tag).groupby("measure").exponent.first() for tag in ("width", "lr"))
    assert [by_width.update_ratio, by_width.output_rms, by_rate.update_ratio] == pytest.approx([0.5, 0.5, 1], abs=0.02)
    with pytest.raises(trainprobe.RunError, match=r"no run has the tag 'widht'.*width"):
        runs.scaling("widht")


def test_the_command_lists_the_healthiest_first(folder):
    rows = json.loads(command("runs", folder, "--json").stdout)
    assert (rows[0]["run"], rows[-1]["run"], rows[-1]["last_loss"]) == ("w16/lr1e-05", "broken", "NaN")
    assert "nonfinite at step 3" in command("runs", folder).stdout
    assert "width=256" in command("runs", folder, "--scaling", "width").stdout
    Path("empty").mkdir()
    assert [command("runs", place).stderr.split()[-1] for place in ("empty", "nowhere")] == ["run", "exist"]


def test_odd_tags_a_live_run_a_resumed_one_and_a_damaged_one(out):
    record(out / "resumed", 5, tags={"Run": "a", "size": np.int64(3), "kept": True})
    record(out / "resumed", 2, first_step=5, tags={"size": 4})
    record(out / "empty", 0), record(out / "csv", 3, format="csv")
    shutil.copytree(out / "csv", out / "newer")
    (out / "newer/attempts/0000/rank=0.json").write_text('{"format_version": 99}')
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out / "live") as probe:
        train(model, optimizer, 4), probe.log(loss=7.0), probe.flush()
        with pytest.warns(trainprobe.RecordingWarning, match="upgrade trainprobe"):
            table = trainprobe.load_runs(out).table().set_index("run")
    assert table.loc["resumed", ["tags.Run", "size", "kept", "last_step"]].tolist() == ["a", 4, True, 6]
    assert table.loc["live", ["ending", "last_step", "last_loss"]].tolist() == ["running", 3, 7.0]
    assert (table.last_step["csv"], table.last_loss.isna()["empty"], table.ending["newer"]) == (2, True, "unreadable")


@pytest.mark.parametrize("tags", [["a"], {"a": [1]}, {1: 2}, {"a": math.nan}, {"a": "x" * 2000}, {"a": 2**70}])
def test_wrong_tags_are_refused(out, tags):
    with pytest.raises(trainprobe.SettingsError, match="setting 'tags'"):
        record(out, tags=tags)


def test_tags_on_the_command_line(out):
    program = script(
        "import torch; o = torch.optim.SGD([w := torch.ones(2, requires_grad=True)], 1); w.sum().backward(); o.step()"
    )
    assert (
        command("run", "--out", out, "--tag", "width=256", "--tag", "lr=3e-4", "--tag", "note=a=b", program).returncode
        == 0
    )
    assert trainprobe.load_runs(out).table().loc[0, ["width", "lr", "note"]].tolist() == [256, 3e-4, "a=b"]


def test_summary_shows_findings_and_every_logged_key_or_says_so(folder, out):
    assert "error [nonfinite] step 3" in command("summary", folder / "broken").stdout
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out) as probe:
        train(model, optimizer, 1), probe.log({f"key{index:03d}": index for index in range(150)})
    text = command("summary", out).stdout
    assert (text.count("key0") > 90, f"{150 - text.count('key0')} more logged keys are left out" in text) == (
        True,
        True,
    )


def test_sql_on_a_tag_of_several_types(out):
    record(out / "a", 1, tags={"flag": True}), record(out / "b", 1, tags={"flag": 0}), record(out / "c", 1)
    assert trainprobe.load_runs(out).sql("select flag from runs order by run").flag[:2].tolist() == ["True", "0"]
