import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from doc_blocks import ROOT
from generated import generate, name_of
from torch_passes import DEEP
from torch_runs import command, mlp, record, train

import trainprobe
from trainprobe.analysis import memory
from trainprobe.exporters.store import pushdown

QUERIES = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/queries.md").read_text(encoding="utf-8"), re.S)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its folder's name is a trap for globs, quotes and Hive partitions. Its last step has NaN."""
    model, out = mlp(), tmp_path_factory.mktemp("runs") / "step=9" / "it's [1]*"
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, monitors=DEEP) as probe:
        train(model, optimizer, 4, probe)
        probe.log(accuracy=0.5)
        model[3].bias.data[0] = torch.nan
        train(model, optimizer, 1, probe)
    return trainprobe.load(out)


@pytest.mark.parametrize("query", QUERIES, ids=range(10))
def test_the_ten_queries(run, query):
    assert len(run.sql(query))


def test_the_query_on_rounding_passes_over_weights_that_are_not_meant_to_move(out):
    model = mlp()
    model[0].requires_grad_(False)
    (query,) = (query for query in QUERIES if "unmoved" in query)
    assert set(record(out, model=model).sql(query)["name"]) == {"3.weight", "3.bias"}


def test_views_have_the_tables_rows_from_any_kind_of_file(run, tmp_path):
    model = mlp()
    live = trainprobe.attach(model, optimizer := torch.optim.Adam(model.parameters()), out=tmp_path / "live")
    for _ in range(2):
        train(model, optimizer, 1, live), live.flush()
    for one in (
        run,
        trainprobe.load(live.out),
        record(tmp_path / "csv", format="csv"),
        trainprobe.load(generate(tmp_path / "ranks", 3, 2, 3)),
    ):
        columns = ["rank", "step", "name", "scope", "checksum"]
        assert sorted(one.sql(f"select {', '.join(columns)} from stats").to_numpy().tolist()) == sorted(
            one.stats()[columns].to_numpy().tolist()
        )
        assert one.sql("select count(*) n from steps").n[0] == len(one.steps())


def test_a_history_and_an_old_format(out):
    record(out, 5), record(out, 2)
    assert [
        one.sql("select count(*) n from steps").n[0] for one in (trainprobe.load(out), trainprobe.load(out).history())
    ] == [7, 2]
    stored = trainprobe.load(next((ROOT / "tests/stored/format1").rglob("manifest.json")).parent)
    assert stored.sql("select count(*) n, count(call) c from stats").to_numpy().tolist() == [[len(stored.stats()), 0]]


def test_the_command(run):
    done = command("sql", run.path, "select sum(nans) n, max(norm) / 0 m from stats", "--json")
    assert json.loads(done.stdout)[0]["n"] == run.stats().nans.sum()
    assert json.loads(command("sql", run.path, "select 1 a, 2 a", "--json").stdout) == [{"a": 1, "a_1": 2}]
    assert "\\x1b[2J" in command("sql", run.path, "select chr(27) || '[2J'").stdout
    done = command("sql", run.path, "select * from stat")
    assert (done.returncode, "signals, slices, spectra, stats" in done.stderr) == (2, True)


def test_a_frame_too_large_for_memory_is_refused_with_advice(out, monkeypatch):
    run = trainprobe.load(generate(out, 100, 500))
    monkeypatch.setattr(memory, "free_bytes", lambda: 30e6)
    for ask in (run.stats, lambda: run.stats(name="*"), lambda: run.sql("select * from stats")):
        with pytest.raises(trainprobe.RunError, match=r"GB is free\. Narrow it"):
            ask()
    assert len(run.stats(name=name_of(3))) == 500


def test_plots_and_the_notebooks_summary(run, out):
    figure = run.plot("0.weight", "exp_avg", "max", range(4))
    assert list(figure.data[0].y) == run.stats("exp_avg", "0.weight", range(4))["max"].tolist()
    assert list(run.plot("loss").data[1].x) == [4]
    heat = trainprobe.load(generate(out, 5, 12, nan=(3, 2))).plot(value="rms")
    assert (heat.data[0].z.shape, heat.data[1].z[2, 3]) == ((12, 5), 1)
    assert len(run.plot("*.weight", value="update_ratio").data) == 2
    with pytest.raises(trainprobe.RunError, match=r"nearest is '0\.weight'"):
        run.plot("0.wieght")
    with pytest.raises(trainprobe.RunError, match=r"scope 'gard'\. There are .*param_pre"):
        run.plot("0.weight", "gard")
    with pytest.raises(trainprobe.RunError, match="no step is in range"):
        run.plot("loss", steps=range(90, 99))
    assert "5 steps of 4 tensors" in run._repr_html_()
    assert "it&#x27;s" in run._repr_html_()


def test_watch_follows_a_run_to_its_end(out):
    model = mlp()
    with trainprobe.attach(model, optimizer := torch.optim.Adam(model.parameters()), out=out) as probe:
        train(model, optimizer, 2, probe), probe.flush()
        arguments = [sys.executable, "-u", "-m", "trainprobe", "watch", out, "--interval", "0.1"]
        watcher = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True)
        assert "last step" in watcher.stdout.readline()
        model[0].bias.data[0] = torch.nan
        train(model, optimizer, 2, probe)
    said = watcher.communicate(timeout=60)[0]
    assert (watcher.returncode, "finished" in said, "[nonfinite] step 2, 0.bias" in said, "!!" in said) == (
        0,
        True,
        True,
        True,
    )


def test_a_dask_cluster_gives_the_same_result(out):
    from distributed import LocalCluster

    generate(out, 40, 4, ranks=3, spike=(30, 1))
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        ways = [], ["--dask", cluster.scheduler_address]
        verdicts = [command("diagnose", out, "--json", *way).stdout for way in ways]
        for index, way in enumerate(ways):
            assert command("report", out, "--out", f"{index}.html", *way).returncode == 0
        assert cluster.scheduler.n_tasks == 9
    assert verdicts[0] == verdicts[1]
    assert [(one["rule"], one["figures"]["ranks"]) for one in json.loads(verdicts[0])["findings"]] == [
        ("grad_spike", 3)
    ]
    assert Path("0.html").read_bytes() == Path("1.html").read_bytes()


def test_a_few_names_are_picked_from_a_large_file_and_damage_is_not_missed(out, monkeypatch):
    names = ["a_b", "axb", "it's", "w[0]", "w0", "100%", "back\\slash", "权重.x"]
    run = trainprobe.load(generate(out, 300, 8, 3, name_of=names.__getitem__))
    asked = [*names, "a_*", "a?b", "*%", "*\\*", "[aw]*", "权?.*", ["axb", "w*"], "none"]
    whole = [run.stats("grad", name) for name in asked]
    monkeypatch.setattr(pushdown, "_LEAST_BYTES", 0)
    (path,) = out.glob("stats/rank=1/*")
    assert pushdown.pick([path], {"name": ["a_b"]}, None)[path].num_rows == 1500
    for name, expected in zip(asked, whole, strict=True):
        pd.testing.assert_frame_equal(run.stats("grad", name), expected)
    assert len(run.plot("axb").data[0].y) == 300

    column = pq.read_metadata(path).row_group(0).column(pq.read_schema(path).names.index("checksum"))
    data = bytearray(path.read_bytes())
    data[column.data_page_offset + 1000] ^= 1
    path.write_bytes(data)
    for ask in (lambda run: run.stats(name="axb"), lambda run: run.sql("select rank, checksum from stats")):
        with pytest.warns(trainprobe.RecordingWarning, match="12000 rows of steps 0 to 299 are damaged"):
            assert set(ask(trainprobe.load(out))["rank"]) == {0, 2}
