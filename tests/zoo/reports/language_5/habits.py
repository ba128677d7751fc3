"""Sound programs with unusual habits."""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, DiTTransformer2DModel
from torch import nn
from torch.nn.utils import parametrize
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, LlamaForSequenceClassification
from trl import RewardConfig, RewardTrainer
from zoo_reports import healthy

from reports.language_5.parts import (
    IGNORE,
    SIZES,
    SPECIAL_IDS,
    UNK,
    VOCAB,
    ActorCritic,
    adamw,
    answer_logps,
    clipped_loss,
    frozen_copy,
    gae,
    group_advantages,
    grouped_prompts,
    liked_share,
    llama,
    llama_config,
    noised,
    pictures,
    preference_pairs,
    pretrained_llama,
    roll_out,
    settings,
    token_batch,
    token_loss,
    tokenizer,
    update,
)


@healthy
def masked_diffusion_language_model(attach):
    """As in LLaDA: attention looks both ways, labels are not shifted, and the loss is weighted by one over the rate."""
    model = llama()
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(80):
        ids = token_batch(32, 12)
        rate = 0.05 + 0.95 * torch.rand(32, 1)
        hidden = torch.rand(ids.shape) < rate
        logits = model(input_ids=ids.masked_fill(hidden, UNK), attention_mask=torch.zeros(32, 1, 12, 12)).logits
        loss = (F.cross_entropy(logits.transpose(1, 2), ids, reduction="none") * hidden / rate).mean()
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def prompt_read_in_both_directions(attach):
    """As in PaliGemma: the prompt attends to all of itself, and only the causal answer carries a loss."""
    model = llama()
    optimizer = adamw(model, 5e-3)
    visible = torch.ones(16, 16, dtype=torch.bool).tril()
    visible[:8, :8] = True
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        labels = F.pad(ids[:, 8:], (8, 0), value=IGNORE)
        loss = model(input_ids=ids, attention_mask=visible.expand(16, 1, -1, -1), labels=labels).loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def zero_heads_that_look_ahead(attach):
    """Output heads start at zero, logits are capped, and a head for the token after next fades out part of the way."""

    class LookAhead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = llama().model
            self.heads = nn.ModuleList(nn.Linear(32, VOCAB, bias=False) for _ in range(2))
            for head in self.heads:
                nn.init.zeros_(head.weight)

        def forward(self, input_ids):
            states = self.body(input_ids=input_ids).last_hidden_state
            return [15 * (head(states) / 15).tanh() for head in self.heads]

    model = LookAhead()
    optimizer = adamw(model, 6e-3)
    probe = attach(model, optimizer)
    for step in range(70):
        ids = token_batch()
        near, far = model(ids)
        main, ahead = token_loss(near[:, :-1], ids[:, 1:]), token_loss(far[:, :-2], ids[:, 2:])
        loss = main + 0.3 * max(0.0, 1 - step / 45) * ahead + 1e-4 * near.logsumexp(-1).square().mean()
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), mtp_loss=ahead.item(), grad_norm=norm)


@healthy
def ternary_weights_trained_straight_through(attach):
    """As in BitNet: the forward pass rounds weights, and both rate and weight decay drop half way."""

    class Ternary(nn.Module):
        def forward(self, weight):
            scale = weight.abs().mean()
            return weight + ((weight / scale).round().clamp(-1, 1) * scale - weight).detach()

    model = llama()
    for layer in list(model.model.layers.modules()):
        if isinstance(layer, nn.Linear):
            parametrize.register_parametrization(layer, "weight", Ternary())
    optimizer = adamw(model, 8e-3, weight_decay=0.1, betas=(0.9, 0.95))
    probe = attach(model, optimizer)
    for step in range(70):
        if step == 35:
            optimizer.param_groups[0].update(lr=2e-3, weight_decay=0.0)
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm, lr=optimizer.param_groups[0]["lr"])


@healthy
def pruned_student_distilled_from_its_parent(attach):
    """A third of the feed-forward units are held at zero, and the student follows its parent's eight best tokens."""
    model = pretrained_llama(50)
    teacher = frozen_copy(model)
    with torch.no_grad():
        for layer in model.model.layers:
            dropped = layer.mlp.down_proj.weight.norm(dim=0).argsort()[:22]
            layer.mlp.gate_proj.weight[dropped] = layer.mlp.up_proj.weight[dropped] = 0
            layer.mlp.down_proj.weight[:, dropped] = 0
    optimizer = adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        wanted, best = (teacher(input_ids=ids).logits / 2).softmax(-1).topk(8)
        given = (model(input_ids=ids).logits / 2).softmax(-1).gather(2, best)
        wanted, given = (torch.cat([side, 1 - side.sum(2, keepdim=True)], dim=2) for side in (wanted, given))
        loss = 4 * (wanted * (wanted.log() - given.log())).sum(2).mean()
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def centred_reward_model_with_frozen_embeddings(attach):
    """The score head starts at zero, the lower half of the model is frozen, and rewards are pulled towards zero."""
    model = LlamaForSequenceClassification(llama_config(num_labels=1))
    model.model.load_state_dict(pretrained_llama().model.state_dict())
    nn.init.zeros_(model.score.weight)
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)

    def ranked(row):
        answers = [row["chosen"], row["rejected"]]
        answers.sort(key=lambda answer: sum(int(word[1:]) for word in answer.split()) / len(answer.split()))
        return {"chosen": answers[1], "rejected": answers[0]}

    with settings(RewardConfig, max_steps=45, center_rewards_coefficient=0.01, warmup_steps=5) as args:
        RewardTrainer(
            model=model,
            args=args,
            train_dataset=preference_pairs(720).map(ranked),
            processing_class=tokenizer(),
            callbacks=[attach.callback()],
        ).train()


@healthy
def critic_warmed_up_before_the_policy_moves(attach):
    """PPO whose first fifteen steps train the value model alone."""
    model = ActorCritic(pretrained_llama(15))
    optimizer = adamw(model, 2e-3)
    probe = attach(model, optimizer)
    for step in range(55):
        ids, old_logps = roll_out(model.policy, token_batch(24, 4))
        scores, values = liked_share(ids[:, -5:]), model.values(ids)
        advantages = gae(F.pad(scores[:, None], (4, 0)), values.detach())
        loss = value_loss = F.mse_loss(values, advantages + values.detach())
        figures = {"value_loss": value_loss.item(), "reward": scores.mean().item()}
        if step >= 15:
            logps, entropy = answer_logps(model.policy, ids)
            whitened = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
            policy_loss, clipped = clipped_loss(logps.view(-1, 1), old_logps.view(-1, 1), whitened.flatten())
            loss = value_loss + policy_loss
            figures.update(policy_loss=policy_loss.item(), entropy=entropy, clip_fraction=clipped)
        probe.log(grad_norm=update(model, optimizer, loss), **figures)


@healthy
def uniform_groups_dropped_as_the_bar_rises(attach):
    """As in DAPO: pass-or-fail rewards, no reference, groups without a contrast dropped, and a harder task half way."""
    model = llama()
    optimizer = adamw(model, 2e-3)
    probe = attach(model, optimizer)
    for step in range(50):
        ids, old_logps = roll_out(model, grouped_prompts(6))
        rewards = (liked_share(ids[:, -5:]) > (0.5 if step < 25 else 0.9)).float()
        kept = (rewards.view(-1, 8).std(1) > 0).repeat_interleave(8)
        if not kept.any():
            continue
        logps, entropy = answer_logps(model, ids[kept])
        loss, clipped = clipped_loss(logps, old_logps[kept], group_advantages(rewards[kept]))
        norm = update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            grad_norm=norm,
            reward=rewards.mean().item(),
            entropy=entropy,
            clip_ratio=clipped,
            frac_reward_zero_std=1 - kept.float().mean().item(),
        )


@healthy
def experts_balanced_by_a_bias_alone(attach):
    """As in DeepSeek-V3: no auxiliary loss; a bias outside the optimizer is nudged against each expert's load."""
    model = DeepseekV3ForCausalLM(
        DeepseekV3Config(
            **SIZES,
            **SPECIAL_IDS,
            moe_intermediate_size=16,
            n_routed_experts=8,
            num_experts_per_tok=2,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=1,
            q_lora_rank=16,
            kv_lora_rank=16,
            qk_rope_head_dim=8,
            qk_nope_head_dim=8,
            v_head_dim=16,
        )
    )
    router, loads = model.model.layers[1].mlp.gate, []
    router.register_forward_hook(lambda _, __, output: loads.append(output[2].flatten().bincount(minlength=8).float()))
    optimizer = adamw(model, 4e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        norm = update(model, optimizer, loss)
        load = loads.pop()
        router.e_score_correction_bias += 0.01 * (load.mean() - load).sign()
        probe.log(loss=loss.item(), grad_norm=norm, max_violation=(load.max() / load.mean() - 1).item())


@healthy
def diffusion_transformer_with_zeroed_gates(attach):
    """As in DiT: the gates and the output layer start at zero, so the blocks get no gradient in the first steps."""
    model = DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=1,
        out_channels=1,
        num_layers=2,
        sample_size=8,
        patch_size=2,
        num_embeds_ada_norm=2,
    )
    for layer in [model.proj_out_1, model.proj_out_2, *(block.norm1.linear for block in model.transformer_blocks)]:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    schedule, optimizer = DDPMScheduler(), adamw(model, 4e-3, weight_decay=0.0)
    probe = attach(model, optimizer)
    for _ in range(70):
        classes = torch.randint(2, (16,))
        noisy, noise, times = noised(schedule, pictures(16) * (2 * classes - 1).view(-1, 1, 1, 1))
        loss = F.mse_loss(model(noisy, times, classes).sample, noise)
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)
