"""Sound programs with unusual habits."""

import copy

import torch
import torch.nn.functional as F
from datasets import Dataset
from diffusers import DDPMScheduler
from diffusers.training_utils import EMAModel, compute_snr
from schedulefree import AdamWScheduleFree
from transformers import Qwen2MoeConfig, Qwen2MoeForCausalLM, get_cosine_with_hard_restarts_schedule_with_warmup
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from zoo_reports import healthy

from reports.language_2.parts import (
    SIZES,
    TOKEN_IDS,
    adamw,
    as_text,
    collate,
    counting,
    llama,
    low_word_reward,
    make_tokenizer,
    noised,
    pick,
    pictures,
    preference_dataset,
    pretrained,
    prompt_dataset,
    run_trainer,
    text_batch,
    token_dataset,
    unet,
    update,
    with_lora,
)


@healthy
def one_word_answers_to_long_prompts(attach):
    """Nearly all labels are masked, and padding uses the end token but is masked by position."""
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    runs = [counting(pick(25, 40), noise=0) for _ in range(480)]
    data = Dataset.from_list([{"prompt": as_text(run[:-1]), "completion": " " + as_text(run[-1:])} for run in runs])
    parts = {"model": llama(), "train_dataset": data, "processing_class": tokenizer}
    run_trainer(attach, parts, SFTTrainer, SFTConfig, max_steps=60, warmup_steps=5)


@healthy
def a_few_layers_at_a_time(attach):
    """As in LISA: the embeddings and head always train, and one block, drawn anew every ten steps, with them."""
    model = llama(num_hidden_layers=4)
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for step in range(60):
        if step % 10 == 0:
            model.model.layers.requires_grad_(False)
            model.model.layers[pick(0, 3)].requires_grad_(True)
        loss = model(**text_batch()).loss
        probe.log(loss=loss.item(), grad_norm=update(model, optimizer, loss))


@healthy
def adapters_merged_and_restarted(attach):
    """As in ReLoRA: the adapter is folded into the frozen weights, reset, and warmed up again."""
    model = with_lora(pretrained())
    adapted = [module for module in model.modules() if hasattr(module, "lora_A")]
    optimizer = adamw(model, lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step % 20 / 4))
    probe = attach(model, optimizer)
    for step in range(60):
        if step and step % 20 == 0:
            with torch.no_grad():
                for module in adapted:
                    module.base_layer.weight += module.get_delta_weight("default")
                    module.reset_lora_parameters("default", True)
            optimizer.state.clear()
        loss = model(**text_batch(stride=2)).loss
        update(model, optimizer, loss)
        schedule.step()
        probe.log(loss=loss.item(), lr=schedule.get_last_lr()[0])


@healthy
def muon_beside_adamw_with_growing_context(attach):
    """Two optimizers, output projections that start at zero, and sequences that grow during the run."""
    model = llama()
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
        torch.nn.init.zeros_(layer.mlp.down_proj.weight)
    matrices = {name: p for name, p in model.named_parameters() if ".layers." in name and p.ndim == 2}
    others = [p for name, p in model.named_parameters() if name not in matrices]
    optimizers = [torch.optim.Muon(list(matrices.values()), lr=0.01), torch.optim.AdamW(others, lr=5e-3)]
    probe = attach(model, optimizers)
    for step in range(48):
        length = 8 * 2 ** (step // 16)
        loss = model(**text_batch(256 // length, shortest=length, longest=length)).loss
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        probe.log(train_loss=loss.item(), seq_len=length)


@healthy
def summed_losses_with_schedule_free_optimizer(attach):
    """Gradients are divided by the token count after accumulation, and validation swaps the weights in place."""
    model, held_out = llama(), text_batch(32)
    optimizer = AdamWScheduleFree(model.parameters(), lr=1e-2, warmup_steps=5)
    probe = attach(model, optimizer)
    optimizer.train()
    for step in range(1, 51):
        total, tokens = 0.0, 0
        for _ in range(3):
            batch = text_batch(4)
            targets = batch.pop("labels")[:, 1:]
            loss = F.cross_entropy(model(**batch).logits[:, :-1].transpose(1, 2), targets, reduction="sum")
            loss.backward()
            total, tokens = total + loss.item(), tokens + int((targets != -100).sum())
        for weight in model.parameters():
            weight.grad /= tokens
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        probe.log(loss=total / tokens)
        if step % 10 == 0:
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                probe.log(val_loss=model(**held_out).loss.item())
            optimizer.train()
            model.train()


@healthy
def frozen_lora_a_with_noisy_embeddings(attach):
    """LoRA-FA under NEFTune, gradient checkpointing, tight clipping and a schedule that restarts."""
    model = with_lora(pretrained(), lora_dropout=0.05, use_rslora=True)
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.requires_grad_(False)
    optimizer = adamw(model, lr=5e-3)
    schedule = get_cosine_with_hard_restarts_schedule_with_warmup(optimizer, 4, 50, num_cycles=2)
    parts = {
        "model": model,
        "train_dataset": token_dataset(stride=2),
        "data_collator": collate,
        "optimizers": (optimizer, schedule),
    }
    run_trainer(attach, parts, neftune_noise_alpha=0.5, gradient_checkpointing=True, max_grad_norm=0.1)


@healthy
def dpo_with_a_reference_that_follows(attach):
    """TR-DPO: the reference is pulled towards the policy, so margins drop and the loss jumps now and then."""
    model = llama()
    parts = {
        "model": model,
        "ref_model": copy.deepcopy(model),
        "train_dataset": preference_dataset(),
        "processing_class": make_tokenizer(),
    }
    run_trainer(
        attach,
        parts,
        DPOTrainer,
        DPOConfig,
        max_steps=48,
        sync_ref_model=True,
        ref_model_sync_steps=16,
        ref_model_mixup_alpha=0.6,
    )


@healthy
def grpo_with_costs_and_reused_rollouts(attach):
    """Rewards are all negative and unscaled, one is only watched, and each rollout serves two updates."""

    def cost(completion_ids, **_):
        return [10 * (share - 1) - 1 for share in low_word_reward(completion_ids)]

    def is_not_empty(completion_ids, **_):
        return [float(len(ids) > 0) for ids in completion_ids]

    parts = {
        "model": llama(),
        "reward_funcs": [cost, is_not_empty],
        "train_dataset": prompt_dataset(),
        "processing_class": make_tokenizer(),
    }
    run_trainer(
        attach,
        parts,
        GRPOTrainer,
        GRPOConfig,
        max_steps=30,
        per_device_train_batch_size=24,
        num_generations=8,
        max_completion_length=6,
        num_iterations=2,
        reward_weights=[1.0, 0.0],
        scale_rewards="none",
        loss_type="dr_grpo",
        epsilon_high=0.28,
        beta=0.0,
        learning_rate=2e-3,
    )


@healthy
def experts_tuned_under_frozen_routers(attach):
    """The routers are frozen on purpose, there is no balancing loss, and batches are too small to reach each expert."""
    config = Qwen2MoeConfig(
        **TOKEN_IDS,
        **SIZES,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=32,
    )
    model = Qwen2MoeForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp.gate.requires_grad_(False)
    parts = {"model": model, "train_dataset": token_dataset(), "data_collator": collate}
    run_trainer(attach, parts, per_device_train_batch_size=2, max_steps=60, learning_rate=5e-3)


@healthy
def weighted_diffusion_with_dropped_labels(attach):
    """A zeroed last layer, offset noise, min-SNR weights, label dropout, and averaged weights lent to validation."""
    no_label = 8
    model, scheduler = unet(num_class_embeds=9), DDPMScheduler(beta_schedule="squaredcos_cap_v2")
    torch.nn.init.zeros_(model.conv_out.weight)
    torch.nn.init.zeros_(model.conv_out.bias)
    average, optimizer = EMAModel(model.parameters()), adamw(model)
    held_out, held_out_rows = pictures()
    val_noisy, val_noise, val_timesteps = noised(scheduler, held_out)
    probe = attach(model, optimizer)
    for step in range(1, 61):
        clean, rows = pictures(8)
        rows = rows.masked_fill(torch.rand(8) < 0.1, no_label)
        noise, timesteps = torch.randn_like(clean) + 0.1 * torch.randn(8, 1, 1, 1), torch.randint(1000, (8,))
        prediction = model(scheduler.add_noise(clean, noise, timesteps), timesteps, rows).sample
        snr = compute_snr(scheduler, timesteps)
        loss = ((prediction - noise).square().mean((1, 2, 3)) * snr.clamp(max=5) / snr).mean()
        update(model, optimizer, loss)
        average.step(model.parameters())
        probe.log(loss=loss.item(), ema_decay=average.cur_decay_value)
        if step % 20 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            model.eval()
            with torch.no_grad():
                probe.log(val_loss=F.mse_loss(model(val_noisy, val_timesteps, held_out_rows).sample, val_noise).item())
            model.train()
            average.restore(model.parameters())
