"""What a run stores of its launch, and that no secret is among it."""

import subprocess
import sys

import pytest
import torch

import trainprobe
from trainprobe.core.secrets import safe_command, safe_settings, without_secrets
from trainprobe.endings import provenance


def short_run(out):
    model = torch.nn.Linear(2, 2)
    with trainprobe.attach(model, optimizer := torch.optim.SGD(model.parameters()), out=out):
        assert trainprobe.load(out).attempts().ending.tolist() == ["running"]
        model(torch.ones(1, 2)).sum().backward(), optimizer.step()
    return trainprobe.load(out)


def test_the_launch_is_stored_and_compared(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("pass")
    git = "git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"
    for words in (["init", "-q"], ["add", "train.py"], ["commit", "-qm", "a"]):
        subprocess.run([*git, *words], check=True)
    (tmp_path / "train.py").write_text("changed")
    monkeypatch.setattr(provenance, "script_folder", lambda: str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "0.1", "--hf-token", "plainword"])
    monkeypatch.setenv("WANDB_API_KEY", "anotherplainword")
    first = short_run(tmp_path / "a")
    (environment,) = first.attempts().environment
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert environment["git"] == {"commit": commit, "changed": True}
    assert environment["command"] == ["train.py", "--lr", "0.1", "--hf-token", "<hidden>"]
    assert environment["numerics"]["are_deterministic_algorithms_enabled"] is False
    assert not [path for path in first.path.rglob("*.json") if "plainword" in path.read_text()]
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    try:
        differing = trainprobe.compare(first, short_run(tmp_path / "b")).settings
    finally:
        torch.use_deterministic_algorithms(False)
    assert differing == {
        "variables.NCCL_ALGO": (None, "Ring"),
        "numerics.are_deterministic_algorithms_enabled": (False, True),
    }


@pytest.mark.parametrize(
    "arguments",
    [
        ["--password", "s3cret"],
        ["--password", "-s3cret"],
        ["--api_key=s3cret"],
        ["-p", "s3cret"],
        ["-ps3cret1"],
        ["s3cret"],
        ["wandb.key=s3cret"],
        ["--db", "postgres://me:s3cret@host/db"],
        ["--data", "https://host/file?signature=s3cret"],
        ["--report", "https://hooks.example/services/s3cret"],
        ["--extra", '{"auth_token": "s3cret"}'],
        ["--header", "Authorization: Bearer s3cret"],
        ["--x1", "hf_s3cretAbcdefghijklm"],
        ["--run", "s3cret9f8e7d6c5b4a39281706"],
    ],
)
def test_no_secret_stays_in_an_argument(arguments):
    assert "s3cret" not in " ".join(safe_command(["train.py", *arguments]))


def test_ordinary_arguments_stay():
    arguments = (
        "train.py fit --model meta-llama/Llama-3.1-8B-Instruct --max_tokens 512 --tokenizer gpt2 -b 8 optim.lr=3e-4"
    )
    assert safe_command(arguments.split()) == arguments.split()


def test_messages_and_settings(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "letmein")
    assert (
        without_secrets("401 for letmein, password='a b' at /data/x.bin")
        == "401 for <hidden>, password=<hidden> at /data/x.bin"
    )
    given = {
        "lr": 0.1,
        "hub_token": "abc",
        "pad_token": "<p>",
        "prompt": "a long text of the user's",
        "optim": {"betas": (0.9, 0.99)},
    }
    assert safe_settings(given) == {"lr": 0.1, "pad_token": "<p>", "optim.betas": [0.9, 0.99]}


def test_nothing_stays_installed(out):
    before = sys.excepthook, sys.exit
    assert short_run(out).attempts().ending.tolist() == ["finished"]
    assert (sys.excepthook, sys.exit) == before
