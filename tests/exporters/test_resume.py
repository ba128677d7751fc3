"""Restarts into one folder, and folders on shared disks. `tests/engines/soak.py` does the same with several ranks."""

import errno
import os
import shutil
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
import warm
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch_runs import mlp, record, script, train

import trainprobe
from trainprobe.exporters import files
from trainprobe.exporters.store import store


def momentum(parameters):
    return torch.optim.SGD(parameters, 0.01, momentum=0.9)


def launch(out, steps, kind=torch.optim.Adam, saved=None, saves_at=None, **settings):
    """Return the checkpoint. It goes through `torch.distributed.checkpoint`, which makes an idle step to load one."""
    optimizer, made = kind((model := mlp()).parameters()), None
    with trainprobe.attach(model, optimizer, out=out, strict=True, **settings):
        if saved:
            get_state_dict(model, optimizer)
            set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])
        for step in range(1, steps + 1):
            train(model, optimizer, 1)
            if step == saves_at:
                torch.save(get_state_dict(model, optimizer), "saved")
                made = torch.load("saved")
    return made


def history(out):
    return trainprobe.load(out).history().steps()[["attempt", "step"]].values.tolist()


@pytest.mark.parametrize("kind", [torch.optim.Adam, momentum])
@pytest.mark.parametrize("every", [1, 3])
def test_an_idle_step_and_a_checkpoint_between_recorded_steps(out, kind, every):
    saved = launch(out, 7, kind, saves_at=5, every=every)
    saved = launch(out, 6, kind, saved, saves_at=3, every=every)
    launch(out, 5, kind, saved, every=every)
    assert history(out) == [[(step >= 5) + (step >= 8), step] for step in range(0, 13, every)]


def test_a_return_to_an_older_checkpoint_drops_the_branch(out):
    early = launch(out, 6, saves_at=2)
    late = launch(out, 6, saved=early, saves_at=5)
    launch(out, 2, saved=early)
    launch(out, 2, saved=late)
    assert history(out) == [[(step >= 2) + 2 * (step >= 7), step] for step in range(9)]


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("saves_after", [1, 2])
def test_a_checkpoint_beside_a_skipped_step(out, every, saves_after):
    for steps in (range(4), range(saves_after + 1, 9)):
        optimizer, scaler = torch.optim.Adam((model := mlp()).parameters()), torch.amp.GradScaler("cpu")
        if steps[0]:
            model.load_state_dict(torch.load("saved")[0]), optimizer.load_state_dict(torch.load("saved")[1])
        with trainprobe.attach(model, optimizer, out=out, every=every, strict=True) as probe:
            for step in steps:
                optimizer.zero_grad()
                scaler.scale(model(torch.ones(6)).sum() * (torch.inf if step == 2 else 1)).backward()
                scaler.step(optimizer), scaler.update(), probe.log(own_step=step)
                if step == saves_after:
                    torch.save([model.state_dict(), optimizer.state_dict()], "saved")
    rows = trainprobe.load(out).history().steps()
    assert rows.step.tolist() == rows.own_step.tolist() == list(range(9))


def test_in_doubt_all_is_kept_and_it_is_said(out):
    weights, state = launch(out, 4, momentum, saves_at=2)
    launch(out, 2, momentum, ({name: weight + 1 for name, weight in weights.items()}, state))
    with pytest.warns(trainprobe.RecordingWarning, match="does not show which step"):
        assert history(out) == [[0, 0], [0, 1], [0, 2], [0, 3], [1, 4], [1, 5]]


def test_a_kill_just_after_a_checkpoint_has_written_its_step(out):
    program = script("""
        import os, torch, trainprobe
        from torch_runs import mlp, train
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01, momentum=0.9)
        if os.path.exists("saved"):
            model.load_state_dict(torch.load("saved")[0]), optimizer.load_state_dict(torch.load("saved")[1])
        trainprobe.attach(model, optimizer, out=sys.argv[1])
        train(model, optimizer, 4)
        torch.save([model.state_dict(), optimizer.state_dict()], "saved")
        os._exit(1)
    """)
    assert [warm.python(program, out).returncode for _ in range(2)] == [1, 1]
    assert history(out) == [[step // 4, step] for step in range(8)]


@pytest.mark.parametrize("form", ["parquet", "csv"])
@pytest.mark.parametrize("has_new_manifest", [True, False])
def test_an_earlier_copys_journal_takes_no_row_away(out, form, has_new_manifest):
    program = script(f"""
        import os, shutil, torch, trainprobe
        from torch_runs import mlp, train
        from trainprobe.exporters.store import store
        store.FIRST_PART_S = 1000
        optimizer = torch.optim.Adam((model := mlp()).parameters())
        probe = trainprobe.attach(model, optimizer, out="first", format={form!r})
        train(model, optimizer, 3), probe.flush(), shutil.copytree("first", sys.argv[1])
        train(model, optimizer, 9), probe.stop()
    """)
    assert warm.python(program, out).returncode == 0
    shutil.copytree(
        "first", out, dirs_exist_ok=True, ignore=None if has_new_manifest else shutil.ignore_patterns("*.json")
    )
    assert list(out.rglob("*.journal"))
    sealed = {path: path.read_bytes() for path in out.rglob(f"*.{form}")}
    for _ in range(2):
        pd.testing.assert_frame_equal(trainprobe.load(out).stats(), trainprobe.load("first").stats())
        assert trainprobe.load(out).steps().step.tolist() == list(range(12))
    assert {path: path.read_bytes() for path in sealed} == sealed


@pytest.mark.filterwarnings("ignore::trainprobe.RecordingWarning")
@pytest.mark.parametrize("is_removed", [True, False])
def test_a_stale_handle_starts_a_new_journal(out, monkeypatch, is_removed):
    optimizer, fstat = torch.optim.Adam((model := mlp()).parameters()), os.fstat

    def stale(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)") == str(journal) and not failures:
            failures.append(descriptor)
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return fstat(descriptor)

    monkeypatch.setattr(store, "FIRST_PART_S", 1000)
    with trainprobe.attach(model, optimizer, out=out) as probe:
        train(model, optimizer, 3), probe.flush()
        (journal,), failures = out.rglob("*.journal"), []
        monkeypatch.setattr(os, "fstat", stale)
        is_removed and shutil.rmtree(out)
        probe.flush(), train(model, optimizer, 3), probe.flush()
    run = trainprobe.load(out)
    assert (len(failures), run.steps().step.tolist()) == (1, list(range(3 * is_removed, 6)))
    assert run.gaps()[["first_step", "last_step"]].values.tolist() == [[0, 2]] * is_removed


def test_rows_are_synced_while_the_journal_is_open(out, monkeypatch):
    """NFS and mounted object stores show other machines only that."""
    synced, fsync = {}, os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), synced.update({os.fstat(file).st_ino: os.fstat(file)})))
    monkeypatch.setattr(store, "FIRST_PART_S", 1000)
    monkeypatch.setattr(store, "_SYNC_EVERY_S", 0)
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with trainprobe.attach(model, optimizer, out=out) as probe:
        train(model, optimizer, 3), probe.flush()
        (journal,), deadline = out.rglob("*.journal"), time.monotonic() + 60
        while getattr(synced.get(journal.stat().st_ino), "st_size", 0) != journal.stat().st_size:
            assert time.monotonic() < deadline
            probe.flush()


def test_an_incident_needs_no_rename_of_a_folder(out, monkeypatch):
    for name in ("rename", "replace"):

        def files_only(source, target, real=getattr(os, name), **options):  # noqa: B008
            assert not os.path.isdir(source)
            real(source, target, **options)

        monkeypatch.setattr(os, name, files_only)
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with trainprobe.attach(model, optimizer, out=out, bad_step="skip"):
        model(torch.full((8, 6), torch.nan)).sum().backward()
        optimizer.step()
    (incident,) = trainprobe.load(out).incidents()
    assert incident.batches[0][0].isnan().all()


@pytest.mark.filterwarnings("ignore::trainprobe.RecordingWarning")
def test_steps_that_wait_for_a_full_disk_are_a_gap_meanwhile(out, monkeypatch):
    """The process may be ended before it can say more."""
    optimizer, write = torch.optim.Adam((model := mlp()).parameters()), files.RawFile.write

    def full(file, data):
        if ".journal" in str(file.path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, data)

    with trainprobe.attach(model, optimizer, out=out) as probe:
        train(model, optimizer, 2), probe.flush()
        with monkeypatch.context() as patch:
            patch.setattr(files.RawFile, "write", full)
            train(model, optimizer, 3), probe.flush()
            assert trainprobe.load(out).gaps()[["first_step", "last_step"]].values.tolist() == [[2, 4]]
    assert (len(trainprobe.load(out).gaps()), len(trainprobe.load(out).steps())) == (0, 5)


def test_launches_with_the_same_variables_get_folders_of_their_own():
    job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    for launches in (1, 2):
        program = script(f"""
            import os, time, torch, trainprobe
            from torch_runs import mlp
            with trainprobe.attach(model := mlp(), optimizer := torch.optim.Adam(model.parameters())):
                open(f"{launches}.{{os.environ['RANK']}}", "w").close()
                while not (os.path.exists("{launches}.0") and os.path.exists("{launches}.1")):
                    time.sleep(0.01)
        """)
        ranks = [warm.Process([program], "log", "log", env=job | {"RANK": rank}) for rank in "01"]
        assert [rank.wait() for rank in ranks] == [0, 0], Path("log").read_text()
        manifests = [[path.name for path in sorted(run.glob("attempts/*/*.json"))] for run in Path("runs").iterdir()]
        assert manifests == [["rank=0.json", "rank=1.json"]] * launches


def test_a_restart_reads_no_other_ranks_folder_nor_old_attempts(out, monkeypatch):
    for _ in range(12):
        record(out, 1)
    shutil.copytree(out / "steps/rank=0", out / "steps/rank=1")
    seen, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: (seen.append(str(path)), scandir(path))[1])
    launch(out, 1)
    assert any("steps/rank=0" in path for path in seen)
    assert [path for path in seen if "rank=1" in path or "attempts/0001" in path] == []
