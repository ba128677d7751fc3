"""Fine-tunes the pretrained distilgpt2 with transformers' Trainer, sound and with faults. It downloads the model."""

import sys
import tempfile
from pydoc_data.topics import topics

import torch
import transformers

import trainprobe
from trainprobe.adapters.transformers import ProbeCallback

NAME = "distilbert/distilgpt2"


def stale_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    model.transformer.ln_f = torch.nn.LayerNorm(768)
    return optimizer


def detached_embedding(model):
    model.transformer.wpe.register_forward_hook(lambda module, x, y: y.detach())


def padding_only(model):
    calls = iter(range(1000))

    def hide(module, args, kwargs):
        if next(calls) == 3:
            kwargs["labels"].fill_(-100)
            kwargs["num_items_in_batch"] = torch.tensor(0)

    model.register_forward_pre_hook(hide, with_kwargs=True)


PROGRAMS = {
    None: (40, lambda model: None, {"warmup_steps": 5}),
    "not_in_optimizer": (4, stale_optimizer, {}),
    "no_gradient": (22, detached_embedding, {}),
    "nonfinite": (5, padding_only, {}),
    "update_too_large": (12, lambda model: None, {"learning_rate": 0.5, "lr_scheduler_type": "constant"}),
    "update_lost_to_rounding": (
        14,
        lambda model: model.bfloat16() and None,
        {"learning_rate": 1e-5, "lr_scheduler_type": "constant"},
    ),
}


def first_finding(steps, prepare, options):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(" ".join(" ".join(topics.values()).split())[:40_000])
    data = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens.input_ids[: 200 * 32]).view(200, 32)]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=2, **quiet, **options
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=(prepare(model), None))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(ProbeCallback())
        trainer.train()
        findings = trainprobe.load(f"{folder}/trainprobe").findings()
    return next(iter(findings.rule), None)


if __name__ == "__main__":
    results = {wanted: first_finding(*program) for wanted, program in PROGRAMS.items()}
    print(*(f"wanted {wanted}, got {got}" for wanted, got in results.items()), sep="\n")
    sys.exit(any(wanted != got for wanted, got in results.items()))
