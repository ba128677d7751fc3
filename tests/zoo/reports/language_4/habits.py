"""Sound programs with unusual habits."""

import copy
import random

import schedulefree
import torch
import torch.nn.functional as F
from datasets import Dataset
from diffusers.training_utils import EMAModel
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from zoo_reports import healthy

from reports.language_4.parts import (
    BOS,
    FIRST_WORD,
    SEP,
    SIZES,
    SPECIAL_IDS,
    VOCAB,
    answer_logps,
    clipped_loss,
    collate,
    documents,
    group_advantages,
    grouped_prompts,
    liked_share,
    llama,
    pictures,
    preference_pairs,
    pretrained_llama,
    roll_out,
    sentence,
    settings,
    text,
    token_batch,
    tokenizer,
    unet,
    update,
    with_lora,
)


@healthy
def layers_trained_in_turn(attach):
    """As in LISA: the embeddings and head always train, and one block at a time is unfrozen beside them."""
    model = pretrained_llama(20, num_hidden_layers=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for step in range(60):
        if step % 10 == 0:
            model.model.layers.requires_grad_(False)
            random.choice(model.model.layers).requires_grad_(True)
        ids = token_batch(dialect=1)
        loss = model(input_ids=ids, labels=ids).loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def adapters_merged_and_restarted(attach):
    """As in ReLoRA: adapters are folded into the base and reset, with fresh moments and a short new warm-up."""
    model = with_lora(pretrained_llama())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step % 25 + 1) / 5))
    probe = attach(model, optimizer)
    for step in range(75):
        if step and step % 25 == 0:
            with torch.no_grad():
                for layer in model.modules():
                    if hasattr(layer, "lora_A"):
                        layer.base_layer.weight += layer.get_delta_weight("default")
                        layer.reset_lora_parameters("default", True)
            optimizer.state.clear()
        ids = token_batch(dialect=1)
        loss = model(input_ids=ids, labels=ids).loss
        update(model, optimizer, loss)
        schedule.step()
        probe.log(loss=loss.item(), lr=schedule.get_last_lr()[0])


@healthy
def muon_beside_adamw_with_growing_context(attach):
    """Speedrun habits: two optimizers, projections that start at zero, a summed loss and a growing context."""
    model = llama()
    for name, weight in model.named_parameters():
        if any(part in name for part in ("o_proj", "down_proj", "lm_head")):
            torch.nn.init.zeros_(weight)
    matrices = [weight for name, weight in model.named_parameters() if "_proj" in name]
    others = [weight for name, weight in model.named_parameters() if "_proj" not in name]
    optimizers = [torch.optim.Muon(matrices, lr=1e-2), torch.optim.AdamW(others, lr=1e-2, betas=(0.8, 0.95))]
    probe = attach(model, optimizers)
    for step in range(60):
        ids = token_batch(8, 8 * (1 + step // 20))
        logits = model(input_ids=ids[:, :-1]).logits
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        probe.log(train_loss=loss.item() / ids[:, 1:].numel())


@healthy
def schedule_free_with_evaluation_swaps(attach):
    """The optimizer swaps in its averaged weights for every evaluation, and swaps them out again."""
    model, held_out = llama(tie_word_embeddings=True), token_batch(32)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=1e-2, warmup_steps=5)
    probe = attach(model, optimizer)
    optimizer.train()
    for step in range(1, 71):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item())
        if step % 10 == 0:
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                probe.log(eval_loss=model(input_ids=held_out, labels=held_out).loss.item())
            model.train()
            optimizer.train()


@healthy
def one_word_verdicts_with_noisy_embeddings(attach):
    """Classification as generation: a long masked prompt, a one-word answer, NEFTune and pad equal to EOS."""

    def row():
        liked = random.random() < 0.5
        low, high = (20, VOCAB) if liked else (FIRST_WORD, 33)
        review = [random.randrange(low, high) for _ in range(random.randint(15, 40))]
        return {"prompt": text([BOS, *review, SEP]), "completion": " w1" if liked else " w0"}

    words = tokenizer(pad_token="<eos>")
    with settings(SFTConfig, neftune_noise_alpha=0.5, warmup_steps=5, lr_scheduler_type="cosine") as args:
        SFTTrainer(
            model=llama(pad_token_id=None),
            args=args,
            train_dataset=Dataset.from_list([row() for _ in range(600)]),
            processing_class=words,
            callbacks=[attach.callback()],
        ).train()


@healthy
def experts_tuned_behind_a_frozen_router(attach):
    """The routers of a trained mixture stay fixed on purpose while everything else is fine-tuned."""
    model = MixtralForCausalLM(MixtralConfig(num_local_experts=4, num_experts_per_tok=2, **SIZES, **SPECIAL_IDS))
    warm_up = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(20):
        ids = token_batch()
        update(model, warm_up, model(input_ids=ids, labels=ids, output_router_logits=True).loss)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.endswith(".gate.weight"))
    with settings(TrainingArguments, per_device_train_batch_size=8, gradient_accumulation_steps=2) as args:
        Trainer(
            model=model,
            args=args,
            train_dataset=documents(dialect=1),
            data_collator=collate,
            callbacks=[attach.callback()],
        ).train()


@healthy
def dpo_with_a_moving_reference(attach):
    """As in TR-DPO: the reference is pulled towards the policy now and then, so the margins fall back."""
    model = pretrained_llama(15)
    with settings(
        DPOConfig,
        learning_rate=1e-3,
        per_device_train_batch_size=8,
        beta=0.3,
        sync_ref_model=True,
        ref_model_sync_steps=16,
        ref_model_mixup_alpha=0.6,
        optim="rmsprop",
        warmup_steps=10,
    ) as args:
        DPOTrainer(
            model=model,
            ref_model=copy.deepcopy(model),
            args=args,
            train_dataset=preference_pairs(),
            processing_class=tokenizer(),
            callbacks=[attach.callback()],
        ).train()


@healthy
def grpo_with_a_reward_kept_for_watching(attach):
    """Dr. GRPO with rollouts used twice, unscaled rewards, and a second reward that is logged at weight zero."""

    def liked(completion_ids, **_):
        return [liked_share(torch.tensor([ids])).item() for ids in completion_ids]

    def length(completion_ids, **_):
        return [float(len(ids)) for ids in completion_ids]

    prompts = Dataset.from_dict({"prompt": [text([BOS, *sentence(3)]) for _ in range(64)]})
    with settings(
        GRPOConfig,
        max_steps=30,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=6,
        num_iterations=2,
        loss_type="dr_grpo",
        scale_rewards="none",
        reward_weights=[1.0, 0.0],
        epsilon_high=0.28,
    ) as args:
        GRPOTrainer(
            model=llama(),
            reward_funcs=[liked, length],
            args=args,
            train_dataset=prompts,
            processing_class=tokenizer(),
            callbacks=[attach.callback()],
        ).train()


@healthy
def policy_gradient_in_eval_mode_on_older_rollouts(attach):
    """Dropout is switched off with eval(), and the sampler lags by up to two steps, which the ratio corrects."""
    model = llama(attention_dropout=0.1).eval()
    sampler = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, eps=1e-15, weight_decay=0.0)
    probe = attach(model, optimizer)
    for step in range(36):
        if step % 3 == 0:
            sampler.load_state_dict(model.state_dict())
        ids, sampled_logps = roll_out(sampler, grouped_prompts())
        rewards = liked_share(ids[:, -5:])
        logps, entropy = answer_logps(model, ids)
        loss, clipped = clipped_loss(logps, sampled_logps, group_advantages(rewards))
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), reward=rewards.mean().item(), entropy=entropy, clipfrac=clipped, grad_norm=norm)


@healthy
def flow_matching_with_swapped_in_average(attach):
    """The output layer starts at zero, times are floats, and validation borrows the model for the EMA weights."""
    model = unet()
    torch.nn.init.zeros_(model.conv_out.weight)
    torch.nn.init.zeros_(model.conv_out.bias)
    average = EMAModel(model.parameters(), decay=0.9)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def draw():
        clean = pictures()
        return clean, torch.randn_like(clean), torch.randn(len(clean)).sigmoid()

    def flow_loss(clean, noise, times):
        mixed = torch.lerp(clean, noise, times.view(-1, 1, 1, 1))
        return F.mse_loss(model(mixed, 1000 * times).sample, noise - clean)

    held_out = draw()
    probe = attach(model, optimizer)
    for step in range(1, 61):
        loss = flow_loss(*draw())
        update(model, optimizer, loss)
        average.step(model.parameters())
        probe.log(loss=loss.item(), ema_decay=average.cur_decay_value)
        if step % 15 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                probe.log(val_loss=flow_loss(*held_out).item())
            average.restore(model.parameters())
