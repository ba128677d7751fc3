"""Findings that reach people: `notify`, `watch --until-finding`, and the real clients of two trackers."""

import contextlib
import gzip
import json
import math
import queue
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import warm
from ranks import launch
from torch_runs import command, mlp, record, script, train

import trainprobe
from trainprobe.exporters import notify

SECRET = "hunter2"


@contextlib.contextmanager
def receiver(statuses=(), gate=None, answer=b"", retry_after=None):
    posts, statuses = queue.Queue(), list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert gate is None or gate.wait(60)
            self.send_response(status := statuses.pop(0) if statuses else 200)
            self.send_header("Location", "/elsewhere")
            if retry_after is not None:
                self.send_header("Retry-After", retry_after)
            if status == 200:
                posts.put(body | {"path": self.path, "login": self.headers["Authorization"]})
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{SECRET}", posts
        server.shutdown()


def go_nan(out, then=lambda: None, **settings):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, **settings):
        train(model, optimizer, 3)
        model[0].weight.register_hook(lambda gradient: gradient * math.nan)
        train(model, optimizer, 3)
        then()


def assert_secret_kept(out, *texts):
    assert not [path for path in out.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert SECRET not in repr([*texts, trainprobe.load(out).gaps().values, trainprobe.load(out).attempts().values])


def test_a_finding_is_posted_though_the_receiver_stalls_and_fails_once(out, capfd):
    with receiver([503], gate := threading.Event()) as (url, posts):
        go_nan(out, gate.set, notify=url.replace("//", "//me:pass%40word@"))
    post = posts.get_nowait()
    assert [post[key] for key in ("rule", "severity", "step", "path", "login")] == [
        "nonfinite",
        "error",
        3,
        f"/{SECRET}",
        "Basic bWU6cGFzc0B3b3Jk",
    ]
    assert (post["message"] in post["text"], posts.empty()) == (True, True)
    assert_secret_kept(out, capfd.readouterr())


@pytest.mark.parametrize("status", [302, 404, None])
def test_one_that_cannot_be_delivered_is_warned_of(out, status):
    with contextlib.ExitStack() as server, pytest.warns(trainprobe.RecordingWarning, match="the receiver") as caught:  # noqa: PT031
        url, _ = server.enter_context(receiver([status]))
        if status is None:
            server.close()
        go_nan(out, notify=url)
    assert_secret_kept(out, [str(one.message) for one in caught])


def test_a_finding_outlasts_an_outage(out, monkeypatch):
    monkeypatch.setattr(notify, "_FIRST_RETRY_S", 0.1)
    with receiver([503] * 4) as (url, posts), pytest.warns(trainprobe.RecordingWarning, match="nonfinite of step 3"):
        go_nan(out, lambda: posts.put(posts.get(timeout=60)), notify=url)
    assert (posts.get_nowait()["rule"], len(trainprobe.load(out).gaps())) == ("nonfinite", 0)


@pytest.mark.parametrize(
    ("path", "text_in"),
    [
        ("/open-apis/bot/v2/hook/abc", lambda body: body["msg_type"] == "text" and body["content"]["text"]),
        ("/robot/send?access_token=abc", lambda body: body["msgtype"] == "text" and body["text"]["content"]),
        ("/api/webhooks/123/abc", lambda body: body["allowed_mentions"] == {"parse": []} and body["content"]),
        ("/workflows/abc/triggers/manual/paths/invoke", lambda body: str(body["attachments"][0]["content"]["body"])),
        ("/plain", lambda body: body["rule"] and body["text"]),
    ],
)
def test_each_chat_gets_the_body_that_it_takes(out, path, text_in):
    with receiver(answer=b'{"code": 0, "errcode": 0}') as (url, posts):
        go_nan(out, notify=url + path)
    assert "error [nonfinite] step 3" in text_in(posts.get_nowait())


@pytest.mark.parametrize(("path", "key"), [("/open-apis/bot/v2/hook/abc", "code"), ("/robot/send", "errcode")])
def test_a_refusal_inside_a_200_is_warned_of(out, path, key):
    with (
        receiver(answer=json.dumps({key: 19002, "msg": SECRET}).encode()) as (url, _),
        pytest.warns(trainprobe.RecordingWarning, match="refused it with code 19002") as caught,
    ):
        go_nan(out, notify=url + path)
    assert_secret_kept(out, [str(warning.message) for warning in caught])


def test_any_service_of_apprise_and_its_url_is_never_logged(out, caplog):
    caplog.set_level("DEBUG")
    with receiver() as (url, posts):
        go_nan(out, notify=url.replace("http", "json"))
    assert "error [nonfinite] step 3" in posts.get_nowait()["message"]
    assert_secret_kept(out, caplog.text)


def test_a_last_finding_waits_as_long_as_the_receiver_asks(out):
    began = time.monotonic()
    with receiver([429], retry_after="2") as (url, posts):
        go_nan(out, notify=url)
    assert (posts.get_nowait()["rule"], time.monotonic() - began >= 2) == ("nonfinite", True)


def test_a_last_finding_outlasts_timeouts_in_connecting(out, monkeypatch):
    connect, failures = socket.create_connection, [TimeoutError()] * 3

    def slow_to_connect(*args, **kwargs):
        if failures:
            raise failures.pop()
        return connect(*args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", slow_to_connect)
    monkeypatch.setattr(notify, "_QUICK_PAUSE_S", 0.01)
    with receiver() as (url, posts), pytest.warns(trainprobe.RecordingWarning, match="not posted yet"):
        go_nan(out, notify=url)
    assert posts.get_nowait()["rule"] == "nonfinite"


@pytest.mark.parametrize("url", [f"ftp://x/{SECRET}", f"http://x:{SECRET}", f"http://x/{SECRET} y", [SECRET], SECRET])
def test_a_wrong_url_is_refused_and_not_shown(out, url):
    with pytest.raises(trainprobe.SettingsError, match="expected a URL") as caught:
        go_nan(out, notify=url)
    assert SECRET not in str(caught.value)


def test_notify_in_a_config_file_of_trainprobe_run(out):
    program = script("""
        import torch
        optimizer = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)], 0.1)
        (weight / 0).sum().backward()
        optimizer.step()
    """)
    with receiver() as (url, posts):
        Path("probe.toml").write_text(f'notify = "{url}"')
        done = command("run", "--out", out, "--config", "probe.toml", program)
    assert posts.get_nowait()["rule"] == "nonfinite"
    assert_secret_kept(out, done.stdout, done.stderr)


def test_watch_until_a_finding(tmp_path):
    assert command("watch", record(tmp_path / "sound").path, "--until-finding").returncode == 0
    ends = []
    go_nan(out := tmp_path / "live", lambda: ends.append(command("watch", out, "--until-finding", "--interval", "0.2")))
    assert (ends[0].returncode, "error [nonfinite]" in ends[0].stdout) == (1, True)


def test_a_live_job_hears_that_its_replicas_have_parted(tmp_path, monkeypatch):
    with receiver() as (url, posts):
        monkeypatch.setenv("RECEIVER", url)
        job = threading.Thread(target=launch, args=(tmp_path, 2, "torch_programs", "parting_until_told"))
        job.start()
        try:
            post = posts.get(timeout=120)
            done = command("watch", tmp_path / "parting_until_told", "--until-finding")
        finally:
            (tmp_path / "told").touch(), job.join()
    assert (post["rule"], post["step"], post["rank"], posts.empty()) == ("replica_divergence", 5, 1, True)
    assert (done.returncode, "replica_divergence" in done.stdout, "finished" in done.stdout) == (1, True, False)


TRAINING = """
import math, sys, torch, trainprobe
from torch_runs import mlp, train
optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
def steps(log=lambda step: None):
    for step in range(6):
        if step == 4:
            model[0].weight.register_hook(lambda gradient: gradient * math.nan)
        train(model, optimizer, 1), log(step)
"""


def wandb_records(kind):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, body, found = next(Path("wandb").glob("offline-*/*.wandb")).read_bytes(), 7, b"", []
    while at + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, with records that may span them
        at += (left := 32768 - at % 32768) * (left < 7)
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        body, is_whole, at = body + data[at + 7 : end], data[at + 6] in (1, 4), end
        if is_whole:
            found, body = [*found, Record.FromString(body)], b""
    return [getattr(one, kind) for one in found if one.HasField(kind)]


@pytest.fixture
def offline_wandb(monkeypatch):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "DIR": ".",
        "CONFIG_DIR": ".",
        "CACHE_DIR": ".",
        "DATA_DIR": ".",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


@pytest.mark.usefixtures("offline_wandb")
@pytest.mark.parametrize("options", ["", "reinit='create_new'"])
def test_leaving_a_block_of_wandb_sends_the_rows_and_the_last_alert(out, options):
    done = warm.python(
        script(f"""{TRAINING}
import wandb
with trainprobe.attach(model, optimizer, out={str(out)!r}, format="wandb", strict=True) as probe, wandb.init({options}):
    train(model, optimizer, 4), probe.flush()
    model[0].weight.register_hook(lambda gradient: gradient * math.nan)
    train(model, optimizer, 1)""")
    )
    assert done.returncode == 0, done.stderr
    assert len(wandb_records("history")) >= 4
    assert [alert.title for alert in wandb_records("alert")] == ["trainprobe: nonfinite"]


@pytest.mark.usefixtures("offline_wandb")
@pytest.mark.parametrize("logs", [True, False])
def test_wandb_gets_curves_and_findings_and_keeps_the_programs_steps(out, logs):
    done = warm.python(
        script(f"""{TRAINING}
import wandb
with trainprobe.attach(model, optimizer, out={str(out)!r}, format="wandb", strict=True) as probe:
    wandb.init()
    steps(lambda step: (probe._session.flush(), {logs} and wandb.log({{"own": step}}, step=step)))
wandb.finish()""")
    )
    assert done.returncode == 0, done.stderr
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in one.item}
        for one in wandb_records("history")
    ]
    assert [(row["_step"], row["own"]) for row in rows if "own" in row] == [(step, step) for step in range(6 * logs)]
    sent = {row["trainprobe/step"]: row["trainprobe/loss"] for row in rows if "trainprobe/step" in row}
    losses = trainprobe.load(out).steps().loss
    assert [sent[step] for step in range(4)] == losses[:4].tolist()
    assert [(one.title, one.level) for one in wandb_records("alert")] == [("trainprobe: nonfinite", "ERROR")]


@pytest.mark.usefixtures("offline_wandb")
def test_a_shared_wandb_run_gets_a_row_for_each_step_at_once(out, monkeypatch):
    rows = queue.Queue()

    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
            for line in (body.get("files") or {}).get("wandb-history.jsonl", {}).get("content", ()):
                rows.put(json.loads(line))
            run = {"id": "a", "name": "a", "displayName": "a", "project": {"name": "p", "entity": {"name": "e"}}}
            viewer = {"id": "a", "entity": "e", "username": "e", "teams": {"edges": []}}
            self.send_response(200), self.end_headers()
            files = {"runID": "a", "uploadHeaders": [], "files": []}
            answer = {"viewer": viewer, "upsertBucket": {"bucket": run}, "createRunFiles": files}
            self.wfile.write(json.dumps({"data": answer}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        for name, value in {
            "MODE": "shared",
            "BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "API_KEY": "a" * 40,
        }.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        done = warm.python(
            script(f"""{TRAINING}
import wandb
with wandb.init(), trainprobe.attach(model, optimizer, out={str(out)!r}, format="wandb", strict=True):
    train(model, optimizer, 6)""")
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert [row["trainprobe/step"] for row in rows.queue if "trainprobe/lr" in row] == list(range(6))


def test_mlflow_gets_curves_and_findings_in_each_run_that_starts_later(out, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    done = warm.python(
        script(f"""{TRAINING}
import json, mlflow
mlflow.set_tracking_uri("sqlite:///mlflow.db")
with trainprobe.attach(model, optimizer, out={str(out)!r}, format=["csv", "mlflow"], strict=True):
    with mlflow.start_run() as first:
        train(model, optimizer, 2)
    with mlflow.start_run() as second:
        steps()
run = second.info.run_id
client = mlflow.MlflowClient()
tags = [value for key, value in client.get_run(run).data.tags.items() if key.startswith("trainprobe")]
curve = [(one.step, one.value) for some in (first, second)
    for one in client.get_metric_history(some.info.run_id, "trainprobe/loss")]
files, runs = client.list_artifacts(run, "trainprobe"), client.search_runs(["0"])
print(json.dumps([sorted(curve)[:5], tags, len(files), len(runs)]))""")
    )
    assert done.returncode == 0, done.stderr
    curve, tags, files, runs = json.loads(done.stdout)
    assert curve == [list(pair) for pair in enumerate(trainprobe.load(out).steps().loss[:5])]
    assert (len(tags), tags[0].startswith("error [nonfinite] step 6"), files, runs) == (1, True, 1, 2)


def test_mlflow_through_lightnings_logger_whose_artifact_store_refuses(out, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    Path("artifacts").touch()
    done = warm.python(
        script(f"""
import json, lightning, torch
from trainprobe.adapters.lightning import ProbeCallback
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        self.trainer.callbacks[0].probe.flush()
        return self.layer(batch).sum() / (index != 2)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
logger = lightning.pytorch.loggers.MLFlowLogger(tracking_uri="sqlite:///mlflow.db", artifact_location="artifacts")
trainer = lightning.Trainer(max_epochs=1, logger=logger, enable_progress_bar=False, enable_checkpointing=False,
    enable_model_summary=False, callbacks=[ProbeCallback(out={str(out)!r}, format="mlflow")])
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(12, 2), 2))
steps = [point.step for point in logger.experiment.get_metric_history(logger.run_id, "trainprobe/lr")]
tags = logger.experiment.get_run(logger.run_id).data.tags
print(json.dumps([sorted(steps), [key for key in tags if "nonfinite" in key]]))""")
    )
    assert json.loads(done.stdout.splitlines()[-1]) == [list(range(6)), ["trainprobe.nonfinite.step2"]], done.stderr
    assert ("exporter 'mlflow' raised" in done.stderr, len(trainprobe.load(out).gaps())) == (True, 0)


def test_a_tracker_with_no_run_is_warned_of(out):
    with pytest.warns(trainprobe.RecordingWarning, match="had no wandb run"):
        go_nan(out, format="wandb")


def test_a_post_has_no_source_line_and_calls_nobody(tmp_path):
    class Divider(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) / 0  # a private remark

    optimizer, out = torch.optim.Adam((model := Divider(4, 1)).parameters()), tmp_path / "@channel"
    with receiver() as (url, posts), trainprobe.attach(model, optimizer, out=out, bad_step="skip", notify=url):
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
    (post,) = (post for post in posts.queue if post["rule"] == "bad_step")
    assert "test_telling.py:" in post["text"]
    assert ("private" in repr(post), "@channel" in post["text"]) == (False, False)
    assert "a private remark" in "".join(trainprobe.load(out).findings().message)
