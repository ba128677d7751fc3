"""`python soak.py FIRST COUNT`: seeded rounds of a job that is killed, signalled, resized, copied and resumed.

No launch may hang. The job must end with the weights of a twin that has no probe and meets no trouble, and each of its
steps must be in `history()` once, with the twin's loss, or be a gap. Ranks are forks of this process, which saves their
imports, and so it does all else in forks too.
"""

import contextlib
import datetime
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from itertools import groupby
from pathlib import Path

import torch
import torch._dynamo
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import trainprobe

STEPS, STEP_S, CHECKPOINT_EVERY = 70, 0.012, 13
PATIENCE_S = 45  # for a launch to end. The job's own timeout is longer, and so cannot be what ends it
TROUBLES = ["kill one", "kill all", "terminate", "handler raises", "handler stops", "dies before attach"]


class Preempted(Exception):
    pass


def plan_of(seed):
    choose = random.Random(seed)
    is_sharded = choose.random() < 0.25
    return {
        "is_sharded": is_sharded,
        "uses_sgd": not is_sharded and choose.random() < 0.4,
        "uses_dcp": is_sharded or choose.random() < 0.4,
        "bad_step": choose.choice([False, False, "explain", "skip", "skip"]),
        "every": choose.choice([1, 1, 3]),
        "format": choose.choice(["parquet", "parquet", "csv"]),
        "bad_steps": choose.sample(range(25, STEPS), 2),
    }


def checkpoints(folder):
    """Return the whole ones, each as its folder and the launch and number of ranks of each step before it."""
    found = [(path.parent, json.loads(path.read_text())) for path in folder.glob("*/sizes.json")]
    return sorted(found, key=lambda pair: len(pair[1]))


class Rank:
    def __init__(self, plan, folder, resumed):
        torch.manual_seed(0)
        self.plan, self.folder, self.rank = plan, folder, distributed.get_rank()
        self.net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))
        self.model = fully_shard(self.net) if plan["is_sharded"] else nn.parallel.DistributedDataParallel(self.net)
        kind, options = (torch.optim.SGD, {"momentum": 0.9}) if plan["uses_sgd"] else (torch.optim.AdamW, {})
        self.optimizer, (self.resumed, self.sizes) = kind(self.net.parameters(), 0.003, **options), resumed

    def load(self):
        if self.resumed and self.plan["uses_dcp"]:
            state = dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))
            checkpoint.load(state, checkpoint_id=self.resumed)
            set_state_dict(self.model, self.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        elif self.resumed:
            weights, state = torch.load(self.resumed / "state.pt")
            self.net.load_state_dict(weights), self.optimizer.load_state_dict(state)

    def save(self, name):
        (folder := self.folder / name).mkdir(exist_ok=True)
        if self.plan["uses_dcp"]:
            state = dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))
            checkpoint.save(state, checkpoint_id=folder)
        elif not self.rank:
            torch.save((self.net.state_dict(), self.optimizer.state_dict()), folder / "state.pt")
        if not self.rank:
            (folder / "draft").write_text(json.dumps(self.sizes))
            (folder / "draft").rename(folder / "sizes.json")

    def step(self, launch=None):
        """Return the loss. The twin, which has no `launch`, leaves out by hand what `bad_step` is to leave out."""
        step, action = len(self.sizes), self.plan["bad_step"]
        x = torch.rand(16, 6, generator=torch.Generator().manual_seed(10 * step + self.rank))
        is_bad = action and step in self.plan["bad_steps"]
        if is_bad and self.rank == 1:
            x[2] = torch.nan if action == "skip" else 300
        self.optimizer.zero_grad()
        (loss := (self.model(x) - x[:, :3] - 2).square().mean()).backward()
        if not (launch is None and is_bad and action == "skip"):
            self.optimizer.step()
        self.sizes.append([launch, distributed.get_world_size()])
        return loss.item()

    def save_weights(self):
        whole = [p.full_tensor() if self.plan["is_sharded"] else p for p in self.net.parameters()]
        (self.folder / f"weights{self.rank}").write_bytes(b"".join(p.detach().numpy().tobytes() for p in whole))


def recorded(plan, folder, resumed, out, trouble, launch, progress):
    def handler(*_):
        if trouble == "handler raises":
            raise Preempted
        probe.stop()
        sys.exit(3)

    own = Rank(plan, folder, resumed)
    if trouble == "dies before attach" and own.rank == 1:
        os._exit(1)
    if launch % 2:
        own.load()
    settings = {key: plan[key] for key in ("bad_step", "every", "format")}
    with trainprobe.attach(own.model, own.optimizer, out=out, **settings) as probe:
        signal.signal(signal.SIGUSR1, handler)
        if not launch % 2:
            own.load()
        while (step := len(own.sizes)) < STEPS:
            probe.log(own_loss=own.step(launch), own_step=step)
            if not own.rank:
                progress.value = step
            if not (step + 1) % CHECKPOINT_EVERY:
                own.save(f"{launch}-{step}")
            time.sleep(STEP_S)
        own.save("last"), own.save_weights()
        distributed.barrier()


def twin(plan, folder, resumed, count):
    own = Rank(plan, folder, resumed)
    own.load()
    losses = {len(own.sizes): own.step() for _ in range(count)}
    (folder / f"losses-{own.rank}-{min(losses)}.json").write_text(json.dumps(losses))
    own.save(str(len(own.sizes))), own.save_weights()
    distributed.barrier()


def fork(log, work, *arguments):
    def run():
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        try:
            work(*arguments)
        except Preempted:
            os._exit(3)
        except Exception:  # noqa: BLE001 - as when another rank has died
            traceback.print_exc()
            os._exit(1)

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    return process


def start(top, size, work, *arguments):
    meeting = Path(tempfile.mkdtemp(dir=top), "store")

    def rank(number):
        distributed.init_process_group("gloo", f"file://{meeting}", datetime.timedelta(seconds=600), size, number)
        work(*arguments)

    return [fork(top / "log", rank, number) for number in range(size)]


def exit_codes(processes):
    deadline = time.monotonic() + PATIENCE_S
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert None not in codes, f"a rank hangs: {codes}"
    return codes


def copy(source, target):
    subprocess.run(["cp", "-a", f"{source}/.", target], capture_output=True)  # files may vanish meanwhile


def disturb(choose, trouble, processes, progress, first, meanwhile):
    """Wait for a step that is chosen at random, and for a part of the next."""
    for step, action in zip(sorted(choose.choices(range(first, STEPS - 8), k=2)), (meanwhile, None), strict=True):
        while progress.value < step and all(process.is_alive() for process in processes):
            time.sleep(0.002)
        time.sleep(choose.random() * STEP_S * 2)
        action and action()
    number = {"kill one": 9, "kill all": 9, "terminate": signal.SIGTERM}.get(trouble, signal.SIGUSR1)
    is_for_one = trouble == "kill one" or (trouble != "kill all" and choose.random() < 0.5)
    for process in [choose.choice(processes)] if is_for_one else processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def check(plan, top, out, sizes):
    warnings.simplefilter("ignore")
    run = trainprobe.load(out)
    history, gaps = run.history(), run.gaps()
    steps, stats = history.steps(), history.stats("param_post")
    assert not steps.duplicated(["rank", "step"]).any()
    assert not stats.duplicated(["rank", "step", "name"]).any()
    assert set(steps.step[steps.own_step.notna() & (steps.own_step != steps.step)]) == set(), run.problems
    for rank in range(max(sizes)):
        files = (top / "twin").glob(f"losses-{rank}-*")
        losses = {int(step): loss for path in files for step, loss in json.loads(path.read_text()).items()}
        own, lost = steps[steps["rank"] == rank], gaps[(gaps["rank"] == rank) & gaps.name.isna()]
        missing = {step for gap in lost.itertuples() for step in range(gap.first_step, gap.last_step + 1)}
        wanted = {step for step in losses if not step % plan["every"]}
        assert wanted - missing - set(own.step) == set(), (rank, wanted - missing - set(own.step), sizes, run.problems)
        assert set(stats.step[stats["rank"] == rank]) >= wanted & set(own.step) - missing
        for row in own[own.own_loss.notna()].itertuples():
            assert str(row.own_loss) == str(losses[row.step]), (rank, row.attempt, row.step)


def play(seed, top, counts):
    choose, plan = random.Random(-seed - 1), plan_of(seed)
    (job := top / "job").mkdir(), (top / "twin").mkdir()
    out, troubles = top / "run", [*choose.choices(TROUBLES, k=choose.randint(1, 3)), None]
    for launch, trouble in enumerate(troubles):
        known = [pair for pair in checkpoints(job) if len(pair[1]) < STEPS - 8]
        resumed = (None, []) if not known else choose.choice(known) if choose.random() < 0.2 else known[-1]
        size, progress = choose.randint(2, 3), multiprocessing.Value("i", -1, lock=False)
        mirror = top / f"copy{launch}" if trouble and choose.random() < 0.4 else None
        with (top / "log").open("a") as log:
            print(f"launch {launch}: {size} ranks from step {len(resumed[1])}, {trouble}, copy: {mirror}", file=log)
        processes = start(top, size, recorded, plan, job, resumed, out, trouble, launch, progress)
        if trouble not in (None, "dies before attach"):
            disturb(choose, trouble, processes, progress, len(resumed[1]), mirror and (lambda: copy(out, mirror)))  # noqa: B023
        codes = exit_codes(processes)
        assert trouble or set(codes) == {0}, codes
        if mirror and out.exists():
            copy(out, mirror)
            out = mirror
        if trouble and out.exists() and choose.random() < 0.3:
            exit_codes([fork(top / "log", trainprobe.load, out)])
        counts.update([trouble or "finished", *["copied"] * bool(mirror)])
    origins = json.loads((job / "last/sizes.json").read_text())
    sizes = [size for _, size in origins]
    for (_, size), same in groupby(origins):  # DDP adds up in another order in its first step
        resumed = (checkpoints(top / "twin") or [(None, [])])[-1]
        assert set(exit_codes(start(top, size, twin, plan, top / "twin", resumed, len([*same])))) == {0}
    counts["resized"] += len(set(sizes)) > 1
    for rank in range(sizes[-1]):
        assert (job / f"weights{rank}").read_bytes() == (top / f"twin/weights{rank}").read_bytes()
    assert exit_codes([fork(top / "log", check, plan, top, out, sizes)]) == [0]


def main(first, count):
    torch.set_num_threads(1)
    import trainprobe.adapters.torch.adapter
    import trainprobe.api.recording  # noqa: F401
    from trainprobe.kernels.cpu.compiling import COMPILER

    COMPILER.compile_here()
    counts, failed = Counter(), []
    for seed in range(first, first + count):
        top = Path(tempfile.mkdtemp(prefix=f"soak{seed}-"))
        try:
            play(seed, top, counts)
        except AssertionError:
            failed.append(seed)
            lines = (top / "log").read_text().splitlines()
            print(f"round {seed} has failed, in {top}: {plan_of(seed)}", traceback.format_exc(), sep="\n")
            print(*(line for line in lines if line.startswith("launch")), *lines[-4:], sep="\n", flush=True)
        else:
            subprocess.run(["rm", "-rf", top], check=True)
    print(f"{count - len(failed)} of {count} rounds held; launches: {dict(counts)}")
    return bool(failed)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.exit(main(*map(int, sys.argv[1:])))
