import csv
import io
import json
import os
import shutil
import warnings
from pathlib import Path

import duckdb
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch_runs import command, mlp, record, train

import trainprobe

TABLES = ["stats", "signals", "steps", "tensors"]
NAMES = [
    "a,b",
    'say "hi"',
    "two\nlines",
    "权重",
    "../../up",
    "\x1b[31m[red]",
    "=1+1",
    "'=x",
    "-1",
    " pad ",
    "null",
    "1",
]
STORED = Path(__file__).parents[1] / "stored"


def assert_same(run, other):
    for table in TABLES:
        assert_frame_equal(getattr(run, table)(), getattr(other, table)(), check_exact=True)


def split(out):
    """A run in both formats as two runs, each with one."""
    as_csv = shutil.copytree(out, out.with_name("as_csv"))
    shutil.rmtree(out / "csv")
    for table in [*TABLES, "findings"]:
        shutil.rmtree(as_csv / table)
    return out, as_csv


@pytest.fixture
def hostile(out):
    named = {name: torch.nn.Parameter(torch.tensor([1.5, -2e-30, 1e30])) for name in NAMES}
    named["1"].data[:] = torch.nan
    optimizer = torch.optim.Adam(named.values())
    with trainprobe.attach(named, {"=cmd()": optimizer}, out=out, format=["parquet", "csv"]) as probe:
        for step in range(2):
            sum(p.sum() for p in named.values()).backward()
            optimizer.step()
            probe.log(dict.fromkeys(NAMES, step), loss=[0.25, torch.nan][step])
    return split(out)


def test_names_stay_text(hostile, tmp_path):
    parquet, as_csv = map(trainprobe.load, hostile)
    assert_same(parquet, as_csv)
    assert (as_csv.tensors().name.tolist(), list(as_csv.steps())[-len(NAMES) :]) == (NAMES, NAMES)
    assert len(as_csv.stats(name="\x1b[31m[red]")) == 10
    for path in as_csv.path.rglob("*.csv"):
        with path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        assert not any(
            row.get(key, "").startswith(("=", "-", "+", "@")) for row in rows for key in ("name", "optimizer")
        )
    assert {path.name for path in tmp_path.iterdir()} == {"run", "as_csv"}
    shown = command("summary", as_csv.path).stdout
    assert "\x1b" not in shown
    assert "\\x1b[31m[red]" in shown


def rewritten(text, separator=",", change=lambda cell: cell, before=(), between=()):
    buffer = io.StringIO()
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    writer = csv.writer(buffer, delimiter=separator)
    writer.writerows([*before, [name.upper() for name in header]])
    for row in rows:
        writer.writerows([[change(cell) for cell in row], *between])
    return buffer.getvalue()


def decimal_comma(cell):
    return (
        cell.replace(".", ",")
        if cell.lstrip("-")[:1].isdigit()
        else cell.upper()
        if cell in ("true", "false")
        else cell
    )


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "crlf and capitals": lambda text: rewritten(text).encode(),
    "tabs": lambda text: rewritten(text, "\t").encode("utf-16"),
    "european": lambda text: ("sep=;\r\n" + rewritten(text, ";", decimal_comma)).encode(),
    "title and blanks": lambda text: rewritten(text, before=[["My run"], []], between=[[], [""] * 9]).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_csv_as_people_save_it(hostile, way):
    for path in hostile[1].rglob("*.csv"):
        path.write_bytes(SAVED[way](path.read_bytes().decode()))
    assert_same(*map(trainprobe.load, hostile))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (-4, "1.23457E+18", "a spreadsheet has rounded it"),
        (2, "x", "'x' is not a value for 'step'"),
        (2, "1,2", "values for"),
    ],
)
def test_a_csv_cell_that_is_wrong_names_the_file_and_line(out, column, value, message):
    run = record(out, format="csv")
    (path,) = out.glob("csv/stats/*/*.csv")
    rows = [line.split(",") for line in path.read_text().splitlines()]
    rows[3][column] = value
    path.write_text("".join(",".join(row) + "\n" for row in rows))
    with pytest.raises(trainprobe.RunError, match=f"{path.name}, line 4: .*{message}"):
        run.stats()


def test_other_readers_need_no_trainprobe(out):
    run = record(out, format=["csv", "parquet"])
    ours = run.stats()
    plain = pd.read_parquet(out / "stats")
    for other in (
        plain,
        duckdb.sql(f"select * from '{out}/stats/*/*.parquet'").df(),
        pd.read_csv(*out.glob("csv/stats/*/*")),
    ):
        assert (
            other[["step", "name", "scope", "checksum"]].values.tolist()
            == ours[["step", "name", "scope", "checksum"]].values.tolist()
        )
        assert set(other["rank"]) == {0}
    assert pd.read_parquet(out / "steps").loss.tolist() == run.steps().loss.tolist()
    assert duckdb.sql(f"select count(*) from '{out}/signals/*/*.parquet' where sign_agreement is null").fetchall() == [
        (4,)
    ]


@pytest.mark.parametrize("kind", ["parquet", "csv", "killed"])
def test_a_stored_run_of_format_1_opens_whole(kind):
    run = trainprobe.load(STORED / "format1" / kind)
    expected = json.loads((STORED / "format1" / "expected.json").read_text())
    assert run.findings().rule.tolist() == ["nonfinite"]
    for table in TABLES:
        frame = getattr(run, table)()
        for column, values in expected[table].items():
            assert frame[column].astype(object).where(frame[column].notna(), None).tolist() == values, (table, column)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_truncated_file_gives_all_that_is_sound(out, kind):
    record(out, format=kind)
    whole = record(out, format=kind).stats()
    path = max(out.rglob(f"stats/*/*.{kind}"))
    os.truncate(path, path.stat().st_size - 9)
    with pytest.warns(trainprobe.RecordingWarning, match=path.name):
        stats = trainprobe.load(out).stats()
    assert_frame_equal(stats, whole[: len(whole) // 2 if kind == "parquet" else -1])


def test_a_flipped_bit_is_never_a_wrong_value(out):
    whole = record(out, 20).stats()
    (path,) = out.glob("stats/*/*.parquet")
    data = bytearray(path.read_bytes())
    data[data.index(int(whole.checksum[101]).to_bytes(8, "little", signed=True))] ^= 1
    path.write_bytes(data)
    with pytest.warns(trainprobe.RecordingWarning, match="rows of steps 0 to 19 are damaged"):
        assert trainprobe.load(out).stats().empty


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda out: (out / "stats/rank=0/notes.txt").write_text("x"), "notes.txt is not a file of this run"),
        (
            lambda out: pd.DataFrame({"a": [1]}).to_parquet(out / "stats/rank=0/a0000-p00009.parquet"),
            "lacks the columns",
        ),
        (lambda out: (out / "manifest.json").unlink(), "manifest.json is missing"),
        (lambda out: (out / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (lambda out: shutil.rmtree(out / "attempts"), "rank 0 has no manifest"),
        (lambda out: shutil.rmtree(out / "signals"), "a0000-p00000.parquet is missing, with 12 rows"),
    ],
)
def test_what_is_foreign_or_missing_is_named(out, harm, message):
    whole = record(out).stats()
    harm(out)
    with pytest.warns(trainprobe.RecordingWarning, match=message):
        run = trainprobe.load(out)
    assert_frame_equal(run.stats(), whole)


def test_a_missing_rank_is_named(out, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for rank in "0202":
            monkeypatch.setenv("RANK", rank)
            run = record(out, 1)
    assert run.problems == [f"attempt {attempt}: rank 1 of 3 is missing" for attempt in (0, 1)]
    assert run.steps()[["attempt", "rank"]].values.tolist() == [[0, 0], [0, 2], [1, 0], [1, 2]]


def test_a_newer_format_is_refused_by_reader_and_writer(out):
    record(out)
    (out / "manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(trainprobe.RunError, match=r"format version 2.*upgrade trainprobe"):
        trainprobe.load(out)
    with pytest.raises(trainprobe.SettingsError, match="format version 2"):
        record(out)


def test_no_file_holds_a_secret(out, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cr3t")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "s3cr3t")
    monkeypatch.setattr("sys.argv", ["train.py", "--token=s3cr3t"])
    run = record(out, format="csv")
    assert not any(b"s3cr3t" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert run.manifest["environment"]["packages"]["torch"] == torch.__version__


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("restores", ["both", "weights", "nothing"])
def test_a_restart_continues_the_count(out, kind, restores):
    def start(steps):
        model = mlp()
        optimizer = kind(model.parameters(), lr=0.01)
        with trainprobe.attach(model, optimizer, out=out):
            if Path("saved").exists() and restores != "nothing":
                model.load_state_dict(torch.load("saved")[0])
                if restores == "both":
                    optimizer.load_state_dict(torch.load("saved")[1])
            train(model, optimizer, 3)
            torch.save([model.state_dict(), optimizer.state_dict()], "saved")
            train(model, optimizer, steps - 3)

    start(5)
    first = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    start(4)
    assert all(path.read_bytes() == data for path, data in first.items())
    run, resumed = trainprobe.load(out), 0 if restores == "nothing" else 3
    assert run.steps().step.tolist() == [*range(5), *range(resumed, resumed + 4)]
    line = run.history()
    assert line.steps().step.tolist() == line.stats("grad", "0.bias").step.tolist() == list(range(resumed + 4))
    assert line.steps().attempt.tolist() == [0] * resumed + [1] * 4


def test_a_restart_from_a_step_that_was_not_recorded_counts_the_skipped_ones(out):
    model = mlp()
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    for factors in ([torch.inf] * 3 + [1] * 3, [1]):
        with trainprobe.attach(model, optimizer, out=out, every=2):
            for factor in factors:
                optimizer.zero_grad()
                scaler.scale(model(torch.ones(6)).sum() * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        (out / "manifest.json").write_text("")  # no bar to a restart
    with pytest.warns(trainprobe.RecordingWarning, match="manifest"):
        assert trainprobe.load(out).history().steps().step.tolist() == [0, 2, 4, 6]
