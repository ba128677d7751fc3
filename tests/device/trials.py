"""Ordinary training on TRAINPROBE_TEST_DEVICE, as users write it. On a CPU, what needs no GPU is rehearsed."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from ranks import environment
from torch import nn
from torch.nn import functional as F
from torch_runs import command, script

import trainprobe

DEVICE = os.environ.get("TRAINPROBE_TEST_DEVICE", "cpu")
on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="it needs TRAINPROBE_TEST_DEVICE=cuda")
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"


def not_built(what):
    return pytest.mark.xfail(reason=f"{what} is not built")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 10)).to(DEVICE)


def examples(count, seed=0):
    inputs = torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :10].argmax(1)


def train(model, optimizer, steps, update=None):
    for step in range(steps):
        optimizer.zero_grad(set_to_none=update is None)
        inputs, labels = (tensor.to(DEVICE) for tensor in examples(64, step))
        F.cross_entropy(model(inputs), labels).backward()
        (update or optimizer.step)()


def llama(device=DEVICE):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)).to(device)


def tokens(seed, rows=8):
    starts = torch.randint(512, (rows, 1), generator=torch.Generator().manual_seed(seed))
    return (starts + 7 * torch.arange(64)) % 512


def train_llama(model, optimizer, steps, device=DEVICE, is_mixed=True):
    for step in range(steps):
        with torch.autocast(device, torch.bfloat16, is_mixed):
            loss = model(batch := tokens(step).to(device), labels=batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()


def healthy(steps, out="run"):
    run = trainprobe.load(out)
    assert run.findings().query("severity != 'info'").message.tolist() == []
    assert (run.gaps().reason.tolist(), len(run.steps())) == ([], steps)
    return run


def unharmed(program, steps, **settings):
    """`program(attach)` returns its model, which must have the same bits with the probe, and the last rows' norms."""
    probes = []
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        bare = program(lambda *_: None)
        model = program(lambda *given: probes.append(trainprobe.attach(*given, out="run", **settings)))
    finally:
        torch.use_deterministic_algorithms(False)
    probes[0].stop()
    assert all(map(torch.equal, bare.parameters(), model.parameters()))
    run = healthy(steps)
    norms = {name: getattr(p, "_local_tensor", p).double().norm().item() for name, p in model.named_parameters()}
    assert dict(run.stats("param_post", steps=steps - 1)[["name", "norm"]].values) == pytest.approx(norms, rel=1e-5)
    return run


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_llama_with_every_monitor(checkpoints):
    def program(attach):
        optimizer = torch.optim.AdamW((model := llama()).parameters(), 1e-3, fused=True)
        if checkpoints:
            model.gradient_checkpointing_enable()
        attach(model, optimizer)
        train_llama(model, optimizer, 6)
        return model

    run = unharmed(program, 6, monitors=["param", "grad", "activation", "data", "loss"] if checkpoints else "all")
    assert not run.stats("grad_output").empty
    assert set(run.losses().kind) == {"cross_entropy"}
    assert checkpoints or not any(run.table(name).empty for name in ("attention", "histograms", "spectra", "ops"))


@pytest.mark.parametrize("compiles_the_update", [False, True])
def test_the_compiler_with_cuda_graphs(compiles_the_update):
    def program(attach):
        torch.compiler.reset()
        model, compile_ = mlp(), lambda work: torch.compile(work, mode="reduce-overhead")
        options = {"lr": torch.tensor(1e-3), "capturable": DEVICE == "cuda"} if compiles_the_update else {"fused": True}
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        attach(called := model if compiles_the_update else compile_(model), optimizer)
        train(called, optimizer, 8, compile_(optimizer.step) if compiles_the_update else None)
        return model

    assert unharmed(program, 8).steps().loss.notna().all()


@on_cuda
@not_built("recording a graph's replays with no `probe.step()`")
def test_a_whole_step_in_a_graph():
    def program(attach):
        optimizer = torch.optim.AdamW((model := mlp()).parameters(), fused=True, capturable=True)
        attach(model, optimizer)
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            train(model, optimizer, 3)
        torch.cuda.synchronize(), optimizer.zero_grad()
        inputs, labels = (tensor.cuda() for tensor in examples(64))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            F.cross_entropy(model(inputs), labels).backward(), optimizer.step()
        for _ in range(10):
            graph.replay()
        return model

    unharmed(program, 13)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=on_cuda)])
def test_the_trainer_of_transformers(precision):
    from transformers import Trainer, TrainingArguments

    from trainprobe.adapters.transformers import ProbeCallback

    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    plan = {"max_steps": 12, "gradient_accumulation_steps": 2, "logging_steps": 1, "dataloader_num_workers": 2}
    rows = [{"input_ids": row, "labels": row} for row in tokens(0, 256)]
    arguments = TrainingArguments("trainer", learning_rate=1e-3, **quiet, **plan, **{precision: True})
    (trainer := Trainer(llama(), arguments, train_dataset=rows, callbacks=[ProbeCallback(out="run")])).train()
    run = healthy(12)
    for ours, theirs in zip(run.steps().itertuples(), trainer.state.log_history, strict=False):
        assert ours.loss == pytest.approx(theirs["loss"], rel=1e-3)
        assert ours.skipped or ours.grad_norm_before_clip == pytest.approx(theirs["grad_norm"], rel=1e-3)
    assert run.batches(field="input_ids").samples.notna().all()


def test_lightning_in_mixed_precision():
    import lightning

    from trainprobe.adapters.lightning import ProbeCallback

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    loader = torch.utils.data.DataLoader(list(zip(*examples(640), strict=True)), 32, True, pin_memory=DEVICE != "cpu")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"accelerator": DEVICE, "precision": "16-mixed", "gradient_clip_val": 1.0, "max_epochs": 2}
    lightning.Trainer(callbacks=[ProbeCallback(out="run")], **quiet, **options).fit(Classifier(), loader)
    assert healthy(40).steps().loss.between(0, 3).all()


@on_cuda
def test_fsdp2_with_its_shards_on_the_host(tmp_path):
    from torch.distributed import fsdp

    def program(attach):
        model, precision = llama(), fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mp_policy=precision, offload_policy=fsdp.CPUOffloadPolicy())
        attach(model, optimizer := torch.optim.AdamW(model.parameters(), 1e-3))
        train_llama(model, optimizer, 4, is_mixed=False)
        return model

    torch.distributed.init_process_group("cuda:nccl,cpu:gloo", f"file://{tmp_path}/store", None, 1, 0)
    try:
        unharmed(program, 4)
    finally:
        torch.distributed.destroy_process_group()


def test_a_bad_sample_is_skipped_and_named():
    optimizer, (inputs, labels) = torch.optim.AdamW((model := mlp()).parameters(), fused=True), examples(640)
    inputs[333, 5] = torch.inf
    with trainprobe.attach(model, optimizer, out="run", bad_step="skip"):
        for batch in torch.utils.data.DataLoader(list(zip(inputs, labels, strict=True)), 32):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = F.cross_entropy(model(batch[0].to(DEVICE, non_blocking=True)), batch[1].to(DEVICE))
            loss.backward(), optimizer.step()
    run = trainprobe.load("run")
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert (len(run.incidents()), "333" in " ".join(run.findings().message)) == (1, True)


def test_a_nan_of_the_backward_pass_has_its_line():
    class Root(nn.Linear):
        offset = 1.0

        def forward(self, inputs):
            return ((inputs.relu() + self.offset) * self.bias.exp()).sqrt()

    optimizer = torch.optim.AdamW((model := mlp().append(Root(10, 10, device=DEVICE))).parameters())
    with trainprobe.attach(model, optimizer, out="run", bad_step="skip"):
        train(model, optimizer, 3)
        model[-1].offset = 0.0
        train(model, optimizer, 1)
    said = " ".join(trainprobe.load("run").findings().message)
    assert all(word in said for word in ("Sqrt", "trials.py", "It repeats")), said


def test_a_softmax_before_the_cross_entropy_is_named():
    optimizer = torch.optim.AdamW((model := mlp().append(nn.Softmax(1))).parameters())
    with trainprobe.attach(model, optimizer, out="run"):
        train(model, optimizer, 10)
    assert "activation_twice" in set(trainprobe.load("run").findings().rule)


@pytest.mark.parametrize("change", [None, "epsilon", pytest.param("tf32", marks=[on_cuda, not_built("naming TF32")])])
def test_the_device_against_the_cpu(change):
    for out, device in (("a", "cpu"), ("b", DEVICE)):
        optimizer = torch.optim.AdamW((model := llama(device)).parameters(), 1e-3)
        if (out, change) == ("b", "epsilon"):
            model.model.layers[1].input_layernorm.variance_epsilon = 1e-3
        torch.set_float32_matmul_precision("high" if (out, change) == ("b", "tf32") else "highest")
        with trainprobe.attach(model, optimizer, out=out, monitors="all"):
            train_llama(model, optimizer, 10, device, is_mixed=False)
    torch.set_float32_matmul_precision("highest")
    result = trainprobe.compare("a", "b")
    assert {None: "", "epsilon": "layers.1.input_layernorm", "tf32": "tf32"}[change] in str(result).lower()
    assert change == "tf32" or result.agree == (change is None), result.headline


@on_cuda
def test_over_two_billion_elements():
    weight = nn.Parameter(torch.ones(2**31 + 12_345, dtype=torch.bfloat16, device=DEVICE))
    weight.data[-1], weight.grad = 3, torch.zeros_like(weight)
    with trainprobe.attach({"w": weight}, optimizer := torch.optim.SGD([weight], 0.1), out="run", rules=False):
        optimizer.step()
    row = healthy(1).stats("param_post").iloc[0]
    assert (row["min"], row["max"], row.numel) == (1, 3, weight.numel())
    assert row["norm"] ** 2 == pytest.approx(weight.numel(), rel=1e-5)


@on_cuda
def test_a_program_with_30_mib_to_spare_still_fits():
    layers = (nn.Conv2d(512, 512, 3, padding=1) for _ in range(24))
    model, images = (
        nn.Sequential(*layers).cuda().to(memory_format=torch.channels_last),
        torch.randn(2, 512, 4, 4).cuda(),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def steps():
        for _ in range(4):
            optimizer.zero_grad(), model(images).square().mean().backward(), optimizer.step()

    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats(), steps()
    allowed = torch.cuda.max_memory_reserved() + (30 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        with trainprobe.attach(model, optimizer, out="run", rules=False):
            steps()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    healthy(4)


LOOP = f"""
import sys, time, torch
sys.path.append({str(Path(__file__).parent)!r})
from trials import *
optimizer = torch.optim.AdamW((model := mlp()).parameters(), fused=True)
ATTACH
train(model, optimizer, 30)
"""
ENDINGS = {
    "label": "F.cross_entropy(model(torch.ones(1, 64).cuda()), torch.tensor([10]).cuda()).item()",
    "memory": "torch.empty(200 << 30, dtype=torch.uint8, device=DEVICE)",
    "": "open('hangs', 'w').close(), time.sleep(60)",
}


def ended(cause, number=None):
    program = LOOP.replace("ATTACH", "trainprobe.attach(model, optimizer, out='run')") + ENDINGS[cause]
    with subprocess.Popen([sys.executable, script(program)], env=environment()) as process:
        while number and process.poll() is None and not Path("hangs").exists():
            time.sleep(0.1)
        if number:
            time.sleep(3), process.send_signal(number)
    run = trainprobe.load("run")
    assert len(run.steps()) == 30
    return " ".join(run.findings().message)


@pytest.mark.filterwarnings("ignore::trainprobe.RecordingWarning")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_hang_and_then_a_signal_loses_no_step(number):
    ended("", number)


@on_cuda
@not_built("a finding for how a run has ended")
@pytest.mark.parametrize("cause", ["label", "memory"])
def test_a_crash_on_the_device_is_explained(cause):
    assert cause in ended(cause)


def test_the_commands():
    script(LOOP.replace("ATTACH", ""))
    for line in ("check train.py", "run --out run train.py", "diagnose run", "report run --out run.html"):
        done = command(*line.split(), env=environment())
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    healthy(30)
