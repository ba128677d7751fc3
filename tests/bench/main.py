"""`make bench [ONLY=word]`: runs the cases whose section or label has that word, and prints Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from verdicts import Verdicts, targets_of

PEERS = ["torch ops", "msprobe", "wandb"]
SECTIONS = {
    "the host's work: a Llama of 32 tiny layers, with clipping": {
        "time": ("llama_cases.added_time",),
        "on the host": ("llama_cases.calls", "host"),
        "on the device path": ("llama_cases.calls", "triton"),
    },
    "speed: added CPU time, as a multiple of the floor": {
        "torch wide fp32": ("speed", "torch", "wide", "float32", 1, False, PEERS),
        "torch wide bf16": ("speed", "torch", "wide", "bfloat16", 1, False, PEERS),
        "torch deep fp32": ("speed", "torch", "deep", "float32", 1, False, PEERS),
        "mindspore wide fp32": ("speed", "mindspore", "wide", "float32", 1, False, PEERS[:1]),
        "mindspore deep fp32": ("speed", "mindspore", "deep", "float32", 1, False, PEERS[:1]),
    },
    "fixed costs": {
        "two-layer MLP": ("host_cases.small_model",),
        "20,000 tiny tensors": ("host_cases.tiny_tensors",),
        "100 small modules": ("host_cases.module_calls",),
        "first attach": ("host_cases.first_attach",),
        "until the kernels are compiled": ("host_cases.until_compiled",),
        "20,000 steps of the MLP": ("host_cases.long_diagnosis",),
    },
    "variants: the same with other settings": {
        "deep, csv": ("speed", "torch", "deep", "float32", 1, False, [], {"format": "csv"}),
        "wide, exact": ("speed", "torch", "wide", "float32", 1, False, [], {"exact": True}),
        "wide, clipped": ("speed", "torch", "wide", "float32", 1, True),
        "wide, 2 threads": ("speed", "torch", "wide", "float32", 2),
    },
    "activation: added CPU time, as a multiple of the floor": {
        "wide, 4,096 tokens": ("deep_cases.activation", "wide", (32, 128), 3),
        "narrow, 16,384 tokens": ("deep_cases.activation", "narrow", (128, 128), 10),
    },
    "variants of activation, whose tensors stay in the processor's cache": {
        "narrow, 2,048 tokens": ("deep_cases.activation", "narrow", (16, 128), 30),
        "wide, 256 tokens": ("deep_cases.activation", "wide", (2, 128), 10),
    },
    "other deep monitors: added CPU time": {"wide, 1,024 tokens": ("deep_cases.others", "wide", (8, 128))},
    "data and loss: added CPU time": {
        "batch of 32 by 64": ("feed_cases.added", 32, 64, False),
        "the same from a loader": ("feed_cases.added", 32, 64, True),
        "batch of 256 by 3,072": ("feed_cases.added", 256, 3072, False, 100),
    },
    "judging each step: added CPU time": {
        "narrow, 2,048 tokens": ("judge_cases.added", "narrow", (16, 128), True, {}, 20, 15),
        "deep, 4,096 tokens": ("judge_cases.added", "deep", (32, 128), True, {}, 6, 6),
        "wide, 4,096 tokens, steps not recorded": ("judge_cases.added", "wide", (32, 128), True, {"every": 999}, 4, 6),
    },
    "the audit: a Llama with padding, in wall time": {
        "float32": ("audit_cases.cost", False),
        "bfloat16 autocast": ("audit_cases.cost", True),
    },
    "the portable back end, on CPU tensors: the statistics and samples of a step": {
        "torch wide": ("portable_cases.of_a_step", "torch", "wide", True),
        "torch wide, as on Ascend": ("portable_cases.of_a_step", "torch", "wide", False),
        "torch deep": ("portable_cases.of_a_step", "torch", "deep", True),
        "mindspore wide": ("portable_cases.of_a_step", "mindspore", "wide", False),
    },
    "data: memory": {"a million batches with no step": ("feed_cases.many_batches",)},
    "ranks: the wide model": {
        f"{engine}, {size}": ("rank_cases.of_a_job", engine, size) for engine in ("ddp", "fsdp2") for size in (1, 2, 4)
    },
    "memory and disk": {size: ("memory", size) for size in ("wide", "deep")},
    "offline: wall time": {
        "10M rows": ("scale_cases.offline", 2_000, 1_000, 1),
        "100M rows": ("scale_cases.offline", 20_000, 1_000, 1),
        "256 ranks": ("scale_cases.offline", 200, 400, 256),
    },
    "the served report: 60 tensors, all in one journal": {
        "1,600 steps": ("report_cases.refresh", 1_600, 1),
        "18,000 steps, a part of 30 minutes": ("report_cases.refresh", 18_000, 5),
    },
    "many runs": {"200 runs of 2,000 steps": ("report_cases.table_of_runs", 200)},
    "a week of 512 ranks": {
        "one attempt": ("scale_cases.a_week", 512, 1),
        "56 attempts": ("scale_cases.a_week", 512, 56),
    },
    "long run": {"100,000 steps": ("long_run",)},
}
ON_A_DEVICE = ["mlp", "bert", "resnet50", "gpt2", "gpt2_compiled", "llama_1b", "lora_8b"]


def measure(case):
    threads = case[4] if case[0] == "speed" else 1
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--case", json.dumps(case)]
        environment = os.environ | ({} if case[0].startswith("scale") else {"OMP_NUM_THREADS": str(threads)})
        environment |= {"TRITON_INTERPRET": "1"} if case[-1] == "triton" else {}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{case} failed:\n{done.stderr[-3000:]}")
        result = Path(folder, "result.json").read_text()
        print(case[:4], result, file=sys.stderr, flush=True)
        return json.loads(result)


def main(word=""):
    verdicts = Verdicts()
    device = os.environ.get("DEVICE")
    on_device = {name: ("device_cases.on_a_device", device, name) for name in ON_A_DEVICE}
    sections = {f"on {device}": on_device} if device else SECTIONS
    for title, section in sections.items():
        rows = {label: measure(case) for label, case in section.items() if word in f"{title} {label}"}
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        if rows:
            print(f"\n### {title}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for label, row in rows.items():
            targets, prefix = targets_of(title, label, row), f"{title.partition(':')[0]}: {label}"
            cells = (
                verdicts.cell(f"{prefix}: {key}", row[key], targets.get(key)) if key in row else "" for key in columns
            )
            print(f"| {label} | {' | '.join(cells)} |", flush=True)
    print(f"\n{len(verdicts.missed) + len(verdicts.worse)} of {len(verdicts.measured)} figures miss their targets")
    if os.environ.get("RECORD"):
        verdicts.record()
    elif verdicts.worse:
        sys.exit(f"worse than recorded: {'; '.join(verdicts.worse)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        path, *arguments = json.loads(sys.argv[2])
        module, _, name = path.rpartition(".")
        case = getattr(import_module(module or "cases"), name)
        import_module("trainprobe.kernels.cpu.compiling").COMPILER.compile_here()
        Path("result.json").write_text(json.dumps(case(*arguments)))
    else:
        main(*sys.argv[1:])
