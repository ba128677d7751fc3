"""Sound programs with unusual habits in preference tuning and RL."""

import copy

import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig
from torch import nn
from transformers import (
    LlamaForSequenceClassification,
)
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer
from zoo_reports import healthy

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@healthy
def identity_preference_loss_with_adapters(attach):
    """IPO, whose loss starts at 25, with RMSprop and the adapter-free model as the reference."""
    pairs = [walks_kit.preference_pair() for _ in range(400)]
    dataset = Dataset.from_list(
        [
            {
                "prompt": walks_kit.spell(prompt),
                "chosen": f" {walks_kit.spell(chosen[:-1])} ",
                "rejected": f" {walks_kit.spell(rejected[:-1])} ",
            }
            for prompt, chosen, rejected in pairs
        ]
    )
    settings = {
        "loss_type": "ipo",
        "optim": "rmsprop",
        "max_steps": 40,
        "per_device_train_batch_size": 8,
        "warmup_steps": 5,
    }
    with walks_kit.arguments(DPOConfig, **settings) as args:
        DPOTrainer(
            model=walks_kit.pretrained(),
            args=args,
            train_dataset=dataset,
            processing_class=walks_kit.make_tokenizer(),
            peft_config=LoraConfig(r=8, target_modules="all-linear"),
            callbacks=[attach.callback()],
        ).train()


@healthy
def rollouts_reused_with_a_moving_reference(attach):
    """Each rollout serves two steps, advantages are leave-one-out, and the reference is reset to the policy."""
    policy = walks_kit.pretrained(steps=15).eval()
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=7e-4, weight_decay=0.0)
    probe = attach(policy, optimizer)
    for round_number in range(24):
        if round_number % 8 == 0:
            reference.load_state_dict(policy.state_dict())
        ids, old_logps, rewards = walks_kit.rollout(policy)
        advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 7).view(-1, 1)
        reference_logps = walks_kit.token_logps(reference, ids)[:, -6:]
        for _ in range(2):
            logps = walks_kit.token_logps(policy, ids)[:, -6:]
            gap = reference_logps - logps
            kl = (gap.exp() - gap - 1).mean()
            loss, clip_ratio = walks_kit.clipped_loss(logps, old_logps, advantages)
            walks_kit.update(policy, optimizer, loss + 0.02 * kl)
            probe.log(loss=loss.item(), kl=kl.item(), clip_ratio=clip_ratio, reward=rewards.mean().item())


@healthy
def dpo_with_a_reference_that_follows(attach):
    """TR-DPO: the reference is pulled towards the policy, so margins drop and the loss jumps now and then."""
    model = counting_kit.llama()
    parts = {
        "model": model,
        "ref_model": copy.deepcopy(model),
        "train_dataset": counting_kit.preference_dataset(),
        "processing_class": counting_kit.make_tokenizer(),
    }
    counting_kit.run_trainer(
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
        return [10 * (share - 1) - 1 for share in counting_kit.low_word_reward(completion_ids)]

    def is_not_empty(completion_ids, **_):
        return [float(len(ids) > 0) for ids in completion_ids]

    parts = {
        "model": counting_kit.llama(),
        "reward_funcs": [cost, is_not_empty],
        "train_dataset": counting_kit.prompt_dataset(),
        "processing_class": counting_kit.make_tokenizer(),
    }
    counting_kit.run_trainer(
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
def dpo_with_moving_reference(attach):
    """TR-DPO: the reference follows the policy, so the implicit rewards fall back at every synchronisation."""
    model = tiny_gpt_kit.pretrained(tiny_gpt_kit.llama(), steps=8)
    settings = {
        "max_steps": 40,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 8,
        "sync_ref_model": True,
        "ref_model_sync_steps": 10,
        "ref_model_mixup_alpha": 0.6,
    }
    tiny_gpt_kit.run_trainer(
        attach,
        DPOTrainer,
        DPOConfig,
        settings,
        model=model,
        ref_model=copy.deepcopy(model),
        train_dataset=tiny_gpt_kit.preference_dataset(320),
        processing_class=tiny_gpt_kit.make_tokenizer(),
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
    tiny_gpt_kit.run_trainer(
        attach,
        GRPOTrainer,
        GRPOConfig,
        settings,
        model=tiny_gpt_kit.llama(),
        reward_funcs=[tiny_gpt_kit.high_word_reward, characters],
        train_dataset=tiny_gpt_kit.prompt_dataset(),
        processing_class=tiny_gpt_kit.make_tokenizer(),
    )


@healthy
def dpo_with_a_moving_reference(attach):
    """As in TR-DPO: the reference is pulled towards the policy now and then, so the margins fall back."""
    model = successors_kit.pretrained_llama(15)
    with successors_kit.settings(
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
            train_dataset=successors_kit.preference_pairs(),
            processing_class=successors_kit.tokenizer(),
            callbacks=[attach.callback()],
        ).train()


@healthy
def grpo_with_a_reward_kept_for_watching(attach):
    """Dr. GRPO with rollouts used twice, unscaled rewards, and a second reward that is logged at weight zero."""

    def liked(completion_ids, **_):
        return [successors_kit.liked_share(torch.tensor([ids])).item() for ids in completion_ids]

    def length(completion_ids, **_):
        return [float(len(ids)) for ids in completion_ids]

    prompts = Dataset.from_dict(
        {"prompt": [successors_kit.text([successors_kit.BOS, *successors_kit.sentence(3)]) for _ in range(64)]}
    )
    with successors_kit.settings(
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
            model=successors_kit.llama(),
            reward_funcs=[liked, length],
            args=args,
            train_dataset=prompts,
            processing_class=successors_kit.tokenizer(),
            callbacks=[attach.callback()],
        ).train()


@healthy
def policy_gradient_in_eval_mode_on_older_rollouts(attach):
    """Dropout is switched off with eval(), and the sampler lags by up to two steps, which the ratio corrects."""
    model = successors_kit.llama(attention_dropout=0.1).eval()
    sampler = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, eps=1e-15, weight_decay=0.0)
    probe = attach(model, optimizer)
    for step in range(36):
        if step % 3 == 0:
            sampler.load_state_dict(model.state_dict())
        ids, sampled_logps = successors_kit.roll_out(sampler, successors_kit.grouped_prompts())
        rewards = successors_kit.liked_share(ids[:, -5:])
        logps, entropy = successors_kit.answer_logps(model, ids)
        loss, clipped = successors_kit.clipped_loss(logps, sampled_logps, successors_kit.group_advantages(rewards))
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), reward=rewards.mean().item(), entropy=entropy, clipfrac=clipped, grad_norm=norm)


@healthy
def centred_reward_model_with_frozen_embeddings(attach):
    """The score head starts at zero, the lower half of the model is frozen, and rewards are pulled towards zero."""
    model = LlamaForSequenceClassification(actor_critic_kit.llama_config(num_labels=1))
    model.model.load_state_dict(actor_critic_kit.pretrained_llama().model.state_dict())
    nn.init.zeros_(model.score.weight)
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)

    def ranked(row):
        answers = [row["chosen"], row["rejected"]]
        answers.sort(key=lambda answer: sum(int(word[1:]) for word in answer.split()) / len(answer.split()))
        return {"chosen": answers[1], "rejected": answers[0]}

    with actor_critic_kit.settings(RewardConfig, max_steps=45, center_rewards_coefficient=0.01, warmup_steps=5) as args:
        RewardTrainer(
            model=model,
            args=args,
            train_dataset=actor_critic_kit.preference_pairs(720).map(ranked),
            processing_class=actor_critic_kit.tokenizer(),
            callbacks=[attach.callback()],
        ).train()


@healthy
def critic_warmed_up_before_the_policy_moves(attach):
    """PPO whose first fifteen steps train the value model alone."""
    model = actor_critic_kit.ActorCritic(actor_critic_kit.pretrained_llama(15))
    optimizer = actor_critic_kit.adamw(model, 2e-3)
    probe = attach(model, optimizer)
    for step in range(55):
        ids, old_logps = actor_critic_kit.roll_out(model.policy, actor_critic_kit.token_batch(24, 4))
        scores, values = actor_critic_kit.liked_share(ids[:, -5:]), model.values(ids)
        advantages = actor_critic_kit.gae(F.pad(scores[:, None], (4, 0)), values.detach())
        loss = value_loss = F.mse_loss(values, advantages + values.detach())
        figures = {"value_loss": value_loss.item(), "reward": scores.mean().item()}
        if step >= 15:
            logps, entropy = actor_critic_kit.answer_logps(model.policy, ids)
            whitened = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
            policy_loss, clipped = actor_critic_kit.clipped_loss(
                logps.view(-1, 1), old_logps.view(-1, 1), whitened.flatten()
            )
            loss = value_loss + policy_loss
            figures.update(policy_loss=policy_loss.item(), entropy=entropy, clip_fraction=clipped)
        probe.log(grad_norm=actor_critic_kit.update(model, optimizer, loss), **figures)


@healthy
def uniform_groups_dropped_as_the_bar_rises(attach):
    """As in DAPO: pass-or-fail rewards, no reference, groups without a contrast dropped, and a harder task half way."""
    model = actor_critic_kit.llama()
    optimizer = actor_critic_kit.adamw(model, 2e-3)
    probe = attach(model, optimizer)
    for step in range(50):
        ids, old_logps = actor_critic_kit.roll_out(model, actor_critic_kit.grouped_prompts(6))
        rewards = (actor_critic_kit.liked_share(ids[:, -5:]) > (0.5 if step < 25 else 0.9)).float()
        kept = (rewards.view(-1, 8).std(1) > 0).repeat_interleave(8)
        if not kept.any():
            continue
        logps, entropy = actor_critic_kit.answer_logps(model, ids[kept])
        loss, clipped = actor_critic_kit.clipped_loss(
            logps, old_logps[kept], actor_critic_kit.group_advantages(rewards[kept])
        )
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            grad_norm=norm,
            reward=rewards.mean().item(),
            entropy=entropy,
            clip_ratio=clipped,
            frac_reward_zero_std=1 - kept.float().mean().item(),
        )
