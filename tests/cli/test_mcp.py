"""`trainprobe mcp`, through the SDK's own client."""

import asyncio
import json
import sys

import pytest
from mcp import Client, StdioServerParameters
from sweeps import sweep
from torch_runs import record

from trainprobe.analysis.database import Database
from trainprobe.cli.agent_tools import MOST_CHARACTERS
from trainprobe.core.errors import RunError


def ask(folder, *calls):
    async def session():
        async with Client(
            StdioServerParameters(command=sys.executable, args=["-m", "trainprobe", "mcp", str(folder)])
        ) as client:
            tools = (await client.list_tools()).tools
            return tools, [await client.call_tool(name, arguments) for name, arguments in calls]

    tools, results = asyncio.run(session())
    assert all(len(result.content[0].text) <= MOST_CHARACTERS for result in results)
    return tools, [
        result.content[0].text if result.is_error else json.loads(result.content[0].text) for result in results
    ]


def test_an_agent_finds_the_broken_run_and_its_evidence(out):
    tools, (runs, verdict, rows, across, many, wide, summary, columns, compared, mistake) = ask(
        sweep(out / "a [b]"),
        ("runs", {}),
        ("diagnose", {"run": "broken"}),
        (
            "sql",
            {"run": "broken", "query": "select step, sum(nans) from stats where scope = 'grad' group by 1 order by 1"},
        ),
        ("sql", {"run": "w*", "query": "select count(distinct run) from steps join runs using (run) where width = 64"}),
        ("sql", {"run": "broken", "query": "select * from range(1000000000)"}),
        ("sql", {"run": "broken", "query": "select repeat('x', 100000), range(5000) from range(300)"}),
        ("summary", {"run": "broken"}),
        ("tables", {"table": "stats"}),
        ("compare", {"run": "w64/lr0.0001", "other": "w64/lr1e-05"}),
        ("sql", {"run": "broken", "query": "select nrom from stats"}),
    )
    assert all(tool.description and tool.annotations.read_only_hint for tool in tools)
    assert (runs["count"], runs["runs"][-1]["run"]) == (6, "broken")
    assert [(finding["rule"], finding["step"]) for finding in verdict["findings"]][:1] == [("nonfinite", 3)]
    assert (rows["rows"], across["rows"]) == ([[0, 0], [1, 0], [2, 0], [3, 256]], [[2]])
    assert (len(many["rows"]), "more rows" in many["note"], "left out" in wide["rows"][-1]) == (200, True, True)
    assert (summary["tags"]["width"], "nans" in columns, "part at step 0" in compared["headline"]) == (64, True, True)
    assert "nrom" in mistake


def test_it_reads_only_the_runs_under_its_folder_and_writes_nothing(tmp_path):
    served, private = tmp_path / "served", tmp_path / "private.csv"
    record(served / "own"), record(tmp_path / "outside"), private.write_text("secret\nhunter2\n")
    (served / "link").symlink_to(tmp_path / "outside")
    (served / "own" / "notes.txt").write_text("hunter2")
    own_file = next(served.glob("own/steps/*/*.parquet"))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    queries = [
        f"select * from '{private}'",
        f"select * from read_text('{served}/own/notes.txt')",
        f"select * from read_parquet('{tmp_path}/outside/steps/*/*.parquet')",
        f"select * from glob('{tmp_path}/*')",
        f"copy (select * from steps) to '{own_file}'",
        "set enable_external_access = true",
        f"select 1; attach '{tmp_path}/new.db'",
    ]
    others = [("diagnose", {"run": name}) for name in ("../outside", str(tmp_path / "outside"), "link")]
    _, (runs, *refusals) = ask(served, ("runs", {}), *(("sql", {"run": "own", "query": q}) for q in queries), *others)
    assert [row["run"] for row in runs["runs"]] == ["own"]
    assert [answer for answer in refusals if not isinstance(answer, str) or "hunter2" in answer] == []
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_an_endless_query_is_stopped(out):
    with Database(record(out)) as database:
        database.confine(0.2)
        with pytest.raises(RunError, match=r"took over 0\.2 s"):
            list(database.query("select sum(hash(range)) from range(1000000000000)"))
