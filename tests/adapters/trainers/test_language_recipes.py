"""The recipes of docs/language_models.md on the real libraries, and trainers' metrics under `trainprobe run`."""

import pytest
import torch
import warm
from doc_blocks import blocks, run_block
from language import SIZES, VOCABULARY, llama, tokenizer, warned, words
from torch_runs import script

import trainprobe

SFT, DPO, GRPO, EXPERTS, DIFFUSERS, _ = blocks("docs/language_models.md")
QUIET = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
COMMON = {"output_dir": "trainer", "max_steps": 5, "per_device_train_batch_size": 4, "logging_steps": 1, **QUIET}


def text(count):
    return " ".join(f"w{word}" for word in words(count)) + " "


def under_trl(block, config, row, **names):
    from datasets import Dataset

    data = Dataset.from_list([row(2 + index % 5) for index in range(40)])
    rows = run_block(block, model=llama(), args=config, data=data, tokenizer=tokenizer(), **names)["rows"]
    run = trainprobe.load("runs/a")
    assert (rows.step.tolist(), warned(run), len(run.gaps())) == (list(range(5)), [], 0)
    assert set(run.tokens().source) <= {"loss", "gradient", "argument"}
    assert set(run.tokens()["shift"]) == {1}
    return rows, run


def test_sft():
    from trl import SFTConfig

    rows, run = under_trl(SFT, SFTConfig(**COMMON), lambda count: {"prompt": text(3), "completion": text(count)})
    assert rows.seen.cumsum().tolist() == run.steps().num_tokens.tolist()
    assert ((rows.seen - rows.counted).tolist(), set(rows.ends_counted)) == ([4 * 3] * 5, {4})


def test_dpo():
    from trl import DPOConfig

    rows, run = under_trl(
        DPO, DPOConfig(**COMMON), lambda n: {"prompt": text(3), "chosen": text(n), "rejected": text(3)}
    )
    assert rows.notna().all(axis=None)
    assert set(run.batches().phase) == {"training", "reference"}


def test_grpo():
    from trl import GRPOConfig

    config = GRPOConfig(**COMMON, num_generations=4, max_completion_length=5, beta=0.1)
    reward = lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids]  # noqa: E731
    rows, run = under_trl(GRPO, config, lambda _: {"prompt": text(3)}, reward=reward)
    assert rows.notna().all(axis=None)
    assert set(run.batches().phase) <= {"training", "reference", "generation"}


def test_experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    model = MixtralForCausalLM(
        MixtralConfig(num_hidden_layers=1, num_local_experts=4, router_aux_loss_coef=0.5, **SIZES)
    )
    data = torch.randint(4, VOCABULARY, (3, 4, 10))
    first = model(data[0], labels=data[0], output_router_logits=True)
    rows = run_block(EXPERTS, model=model, optimizer=torch.optim.AdamW(model.parameters()), data=data)["rows"]
    assert rows.name.tolist() == ["loss", "aux_loss"] * 3
    balance = 0.5 * first.aux_loss.item()
    assert rows.value[:2].tolist() == pytest.approx([first.loss.item() - balance, balance])
    assert rows.reaches[0] == len(list(model.parameters())) > rows.reaches[1] > 0


def test_diffusers():
    from diffusers import UNet2DModel

    blocks_of = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=4, **blocks_of)
    names = {"torch": torch, "model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    rows = run_block(DIFFUSERS, data=torch.randn(5, 4, 1, 8, 8), **names)["rows"]
    assert rows[["step", "name", "role"]].values.tolist() == [
        [step, "ema.shadow_params", "ema"] for step in (0, 1, 2, 4)
    ]
    assert (rows.distance.iloc[-1] > 0, warned(trainprobe.load("runs/a"))) == (True, [])


def test_trainprobe_run_records_the_trainers_own_metrics(out):
    program = script(f"""
        import bad_steps, language, lightning, transformers
        data = [{{key: value[0] for key, value in language.batch(1, length=7).items()}} for _ in range(20)]
        trainer = transformers.Trainer(language.llama(), transformers.TrainingArguments(**{COMMON}), train_dataset=data)
        callbacks = list(trainer.callback_handler.callbacks)
        trainer.train()
        assert trainer.callback_handler.callbacks == callbacks
        del trainer, callbacks
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        batches = iter(bad_steps.batches_of(bad_steps.data(batches=3)))
        lightning.Trainer(max_epochs=1, **quiet).fit(bad_steps.lightning_module(), batches)
    """)
    done = warm.command("run", "--out", out, program)
    assert done.returncode == 0, done.stderr
    for label, count in (("0", 5), ("1", 3)):
        steps = trainprobe.load(out).steps(optimizer=label)
        assert steps.trainer_step.tolist() == list(range(1, count + 1))
        assert steps.trainer_loss.tolist() == pytest.approx(steps.loss.tolist(), rel=1e-3)
