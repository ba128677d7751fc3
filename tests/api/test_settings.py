import codecs
import json
import re
from pathlib import Path

import pytest
from torch_runs import loss_of, mlp, record

import trainprobe
from trainprobe.core.config.settings import Settings
from trainprobe.kernels.cpu.host import HostPart

TOML = 'every = 2\ninclude = ["*.权重", "a#[b"]  # note\n\nformat = "csv"\n'
EXPECTED = Settings(every=2, include=("*.权重", "a#[b"), format=("csv",))
JSON = json.dumps({"every": 2, "include": ["*.权重", "a#[b"], "format": "csv"}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evry": 2}, "unknown setting 'evry'. The nearest is 'every'"),
        (
            {"format": "parqet"},
            "'format': 'parqet' is not one of parquet, csv, tensorboard, wandb, mlflow. The nearest is 'parquet'",
        ),
        ({"monitors": ["grads"]}, "'monitors'.*The nearest is 'grad'"),
        ({"monitors": []}, "'monitors': the list is empty"),
        ({"every": 0}, "'every': expected a whole number of 1 or more"),
        ({"start": True}, "'start'"),
        ({"start": "5"}, "'start'"),
        ({"start": 5, "stop": 5}, "'stop'"),
        ({"exact": "no"}, "'exact': expected true or false"),
        ({"ranks": [1]}, "'ranks': this job has no rank 1"),
        ({"include": "0.wieght"}, "'0.wieght' matches no parameter. The nearest is '0.weight'"),
        ({"exclude": "*"}, "'exclude' leaves no parameter"),
        ({"out": "s3://bucket/run"}, "'out'.*URL"),
        ({"config": "missing.toml"}, "missing.toml cannot be read"),
        ({"config": {"strikt": True}}, "config: unknown setting 'strikt'"),
    ],
)
def test_a_bad_setting_fails_at_attach(tmp_path, settings, message):
    with pytest.raises(trainprobe.SettingsError, match=message):
        trainprobe.attach(mlp(), **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", TOML),
        ("a.JSON", JSON),
        ("a.txt", f"\n\n{JSON}"),
        ("a.toml", f"[trainprobe]\n{TOML.replace('every', 'Every').replace('csv', 'CSV')}"),
    ],
    ids=["toml", "json", "unnamed", "cased"],
)
def test_a_config_file_however_it_was_saved(name, text, newline, encoding):
    Path(name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert Settings.of(name) == EXPECTED
    assert Settings.of(name, {"every": 7}).every == 7


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.toml", b"# evry = 1\nstart = 1\nevry = 2\n", "a.toml, line 3: unknown setting 'evry'"),
        ("a.toml", b"start = 1\nevery = \n", "a.toml, line 2: "),
        ("a.toml", b"every = 1\nEvery = 2\n", "line 2: setting 'every' is given twice"),
        ("a.toml", b"\nout = 'caf\xe9'\n", "a.toml, line 2: the text is not UTF-8"),
        ("a.json", codecs.BOM_UTF8 + b'{\n"every": 1\n"start": 2}', "a.json, line 3: not valid JSON"),
        ("a.json", b'{"every": 1,\n"every": 2}', "line 2: 'every' is given twice"),
        ("a.json", b"[1]", "expected a table of settings"),
        ("a.json", b"[" * 100_000, "nested deeper than the limit of 16"),
        ("a.toml", b"a." * 100_000 + b"a = 1", "nested deeper than the limit of 16"),
        ("a.toml", b" " * 300_000, "larger than the limit of 256 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_file_names_the_line_and_cause(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(trainprobe.SettingsError, match=re.escape(message)):
        Settings.of(name)


def test_the_schedule_and_filters(out):
    run = record(out, 12, start=2, stop=9, every=3, include=["*.weight", "3.*"], exclude="3.weight", monitors=["grad"])
    stats = run.stats()
    assert (set(stats.step), set(stats.name), set(stats.scope)) == ({2, 5, 8}, {"0.weight", "3.bias"}, {"grad"})
    whole = record(out / "whole", 12)
    assert run.steps().grad_norm.dropna().tolist() == whole.steps([2, 5, 8]).grad_norm.tolist()
    assert run.steps().loss.tolist() == whole.steps(range(2, 9)).loss.tolist()


def test_a_step_that_the_schedule_leaves_out_reads_only_what_is_logged(out, monkeypatch):
    import torch

    model = mlp()
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    reads = []

    class Loss:
        def item(self):
            reads.append("loss")
            return 1

    with trainprobe.attach(model, optimizer, out=out, every=3, strict=True) as probe:
        real = HostPart.read
        monkeypatch.setattr(HostPart, "read", lambda *given: (reads.append("kernel"), real(*given))[1])
        for step in range(6):
            reads.clear()
            scaler.scale(loss_of(model)).backward()
            probe.log(before=Loss())
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            probe.log(after=Loss())
            assert set(reads) == ({"kernel", "loss"} if step % 3 == 0 else {"loss"})


def test_first_step_and_ranks(out, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        with trainprobe.attach(mlp(), out=out, first_step=40, ranks=[0, 2]) as probe, probe.step():
            probe.log(index=int(rank))
    steps = trainprobe.load(out).steps()
    assert steps[["attempt", "rank", "step", "index"]].values.tolist() == [[0, 0, 40, 0], [0, 2, 40, 2]]
