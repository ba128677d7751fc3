"""Sound programs with unusual habits."""

import copy

import torch
import torch.nn.functional as F
from datasets import Dataset
from diffusers import DDPMScheduler
from diffusers.training_utils import EMAModel
from peft import LoraConfig
from schedulefree import AdamWScheduleFree
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from zoo_reports import healthy

from reports.language_3.parts import (
    IGNORE,
    LLAMA_SHAPE,
    Denoiser,
    TinyGPT,
    adamw,
    documents,
    high_word_reward,
    llama,
    lm_batch,
    lm_dataset,
    make_tokenizer,
    next_token_loss,
    noised,
    padded,
    pictures,
    preference_dataset,
    pretrained,
    prompt_dataset,
    run_trainer,
    spell,
    update,
    walks,
)


@healthy
def one_word_answers_with_frozen_a_matrices(attach):
    """LoRA-FA on completions alone: nearly all labels are masked and half of each adapter is frozen."""

    def freeze_a_matrices(trainer):
        for name, parameter in trainer.model.named_parameters():
            if "lora_A" in name:
                parameter.requires_grad_(False)

    rows = walks(800, 14, stride=2, noise=0.0)
    data = Dataset.from_dict(
        {
            "prompt": [spell(row[:-1]) for row in rows],
            "completion": [" " + spell(row[-1:]) for row in rows],
        }
    )
    run_trainer(
        attach,
        SFTTrainer,
        SFTConfig,
        {"learning_rate": 1e-2, "warmup_steps": 5},
        freeze_a_matrices,
        model=pretrained(llama()),
        train_dataset=data,
        processing_class=make_tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
    )


@healthy
def summed_loss_normalised_after_accumulating(attach):
    """A growing number of micro-batches is summed, and the gradients are divided by the token count afterwards."""
    model = llama()
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for step in range(45):
        total, tokens = 0.0, 0
        for _ in range(1 + step // 15):
            ids, mask = padded(documents(8))
            targets = ids.masked_fill(mask == 0, IGNORE)[:, 1:]
            logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1]
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            loss.backward()
            total, tokens = total + loss.item(), tokens + int((targets != IGNORE).sum())
        for parameter in model.parameters():
            parameter.grad /= tokens
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        probe.log(loss=total / tokens, tokens=tokens)


@healthy
def muon_beside_adam_with_length_curriculum(attach):
    """Two optimizers, output projections that start at zero, and sequences that lengthen as the run goes on."""
    model = TinyGPT()
    for layer in [model.head, *(block.out for block in model.blocks), *(block.mlp[-1] for block in model.blocks)]:
        torch.nn.init.zeros_(layer.weight)
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [torch.optim.Muon(matrices, lr=0.01, weight_decay=0.0), torch.optim.Adam(others, lr=5e-3)]
    probe = attach(model, optimizers)
    for step in range(60):
        loss = next_token_loss(model, walks(16, 9 + 8 * (step // 20)))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        probe.log(train_loss=loss.item())


@healthy
def schedule_free_with_weight_swaps(attach):
    """Each validation swaps the averaged weights in and out, outside any optimizer step."""
    model = llama()
    optimizer = AdamWScheduleFree(model.parameters(), lr=1e-2, warmup_steps=5)
    held_out = lm_batch(32)
    probe = attach(model, optimizer)
    optimizer.train()
    for step in range(1, 61):
        loss = model(**lm_batch()).loss
        update(loss, model, optimizer)
        probe.log(loss=loss.item())
        if step % 10 == 0:
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                probe.log(eval_loss=model(**held_out).loss.item())
            model.train()
            optimizer.train()


@healthy
def noisy_embeddings_smoothing_and_restarts(attach):
    """NEFTune noise, smoothed labels, a vocabulary padded with unused rows and a rate that restarts on purpose."""
    settings = {
        "max_steps": 60,
        "neftune_noise_alpha": 0.5,
        "label_smoothing_factor": 0.1,
        "warmup_steps": 3,
        "lr_scheduler_type": "cosine_with_restarts",
        "lr_scheduler_kwargs": {"num_cycles": 3},
    }
    run_trainer(attach, Trainer, TrainingArguments, settings, model=llama(vocab_size=128), train_dataset=lm_dataset())


@healthy
def dpo_with_moving_reference(attach):
    """TR-DPO: the reference follows the policy, so the implicit rewards fall back at every synchronisation."""
    model = pretrained(llama(), steps=8)
    settings = {
        "max_steps": 40,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 8,
        "sync_ref_model": True,
        "ref_model_sync_steps": 10,
        "ref_model_mixup_alpha": 0.6,
    }
    run_trainer(
        attach,
        DPOTrainer,
        DPOConfig,
        settings,
        model=model,
        ref_model=copy.deepcopy(model),
        train_dataset=preference_dataset(320),
        processing_class=make_tokenizer(),
    )


@healthy
def grpo_reusing_rollouts_with_a_logged_only_reward(attach):
    """Dr. GRPO without KL, two passes per batch, answers of a fixed budget and a reward that is only watched."""

    def characters(completions, **_):
        return [float(len(text)) for text in completions]

    settings = {
        "max_steps": 30,
        "num_generations": 8,
        "max_completion_length": 6,
        "num_iterations": 2,
        "beta": 0.0,
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
        "epsilon_high": 0.28,
        "reward_weights": [1.0, 0.0],
        "learning_rate": 3e-3,
    }
    run_trainer(
        attach,
        GRPOTrainer,
        GRPOConfig,
        settings,
        model=llama(),
        reward_funcs=[high_word_reward, characters],
        train_dataset=prompt_dataset(),
        processing_class=make_tokenizer(),
    )


@healthy
def experts_tuned_behind_frozen_routers(attach):
    """Fine-tuning a mixture with its routers frozen and its balancing loss off."""
    model = pretrained(MixtralForCausalLM(MixtralConfig(**LLAMA_SHAPE, num_local_experts=4, num_experts_per_tok=2)))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("gate.weight"))
    run_trainer(attach, Trainer, TrainingArguments, {"max_steps": 40}, model=model, train_dataset=lm_dataset(stride=3))


@healthy
def diffusion_validated_on_swapped_in_average(attach):
    """A zeroed output layer, offset noise, and EMA weights copied into the model for each validation."""
    schedule, model = DDPMScheduler(), Denoiser(context=0)
    torch.nn.init.zeros_(model.out.weight)
    optimizer = adamw(model, 5e-3)
    average = EMAModel(model.parameters(), decay=0.95)
    held_noisy, held_noise, held_timesteps = noised(schedule, pictures(64)[0])
    probe = attach(model, optimizer)
    for step in range(1, 81):
        clean, _ = pictures()
        noise = torch.randn_like(clean) + 0.1 * torch.randn(len(clean), 1)
        timesteps = torch.randint(1000, (len(clean),))
        loss = F.mse_loss(model(schedule.add_noise(clean, noise, timesteps), timesteps), noise)
        update(loss, model, optimizer)
        average.step(model.parameters())
        probe.log(train_loss=loss.item())
        if step % 20 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                probe.log(val_loss=F.mse_loss(model.eval()(held_noisy, held_timesteps), held_noise).item())
            average.restore(model.parameters())
            model.train()


@healthy
def new_token_rows_first_then_everything(attach):
    """Added tokens are warmed up alone through a gradient mask before the rest of the model is released."""
    model = pretrained(llama())
    old_size = model.config.vocab_size
    model.resize_token_embeddings(old_size + 2, mean_resizing=False)
    is_new = (torch.arange(old_size + 2) >= old_size)[:, None]
    model.requires_grad_(False)
    tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    masks = [table.requires_grad_().register_hook(lambda gradient: gradient * is_new) for table in tables]
    optimizer = adamw(model, 1e-2, weight_decay=0.0)
    probe = attach(model, optimizer)
    for step in range(60):
        if step == 20:
            for mask in masks:
                mask.remove()
            released = [p.requires_grad_() for p in model.parameters() if not p.requires_grad]
            optimizer.param_groups[0]["lr"] = 2e-3
            optimizer.add_param_group({"params": released, "lr": 1e-3})
        ids = lm_batch()["input_ids"]
        ids[:, 1], ids[:, -1] = old_size, old_size + 1
        loss = model(input_ids=ids, labels=ids).loss
        norm = update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)
