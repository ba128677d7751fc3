"""Reported faults in preference training and reinforcement learning."""

import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import GPT2Config, GPT2ForSequenceClassification
from trl import GRPOConfig, GRPOTrainer
from zoo_reports import report

from reports.language_5.parts import (
    BOS,
    SPECIAL_IDS,
    VOCAB,
    ActorCritic,
    adamw,
    answer_logps,
    clipped_loss,
    frozen_copy,
    gae,
    group_advantages,
    grouped_prompts,
    kl_estimate,
    liked_share,
    llama,
    masked_mean,
    pair_batch,
    pretrained_llama,
    roll_out,
    sentence,
    settings,
    text,
    token_batch,
    tokenizer,
    update,
)


def pair_logps(model, pair):
    return answer_logps(model, torch.cat(pair), 6)[0].sum(1).chunk(2)


@report(
    "https://github.com/linkedin/Liger-Kernel/pull/387",
    cause="The fused DPO loss leaves out the reference model, so it optimises a reference-free objective.",
)
def dpo_without_its_reference(attach, faulty):
    model = pretrained_llama()
    reference, optimizer = frozen_copy(model), adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        pair = pair_batch(16)
        chosen, rejected = pair_logps(model, pair)
        chosen_before, rejected_before = (0.0, 0.0) if faulty else pair_logps(reference, pair)
        margins = 0.1 * ((chosen - chosen_before) - (rejected - rejected_before))
        loss = -F.logsigmoid(margins).mean()
        norm = update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            grad_norm=norm,
            **{
                "rewards/margins": margins.mean().item(),
                "rewards/accuracies": (margins > 0).float().mean().item(),
                "logps/chosen": chosen.mean().item(),
                "logps/rejected": rejected.mean().item(),
            },
        )


@report(
    "https://github.com/locuslab/open-unlearning/issues/30",
    cause="The DPO loss is computed and then overwritten, so only the likelihood of the preferred answer is trained.",
)
def dpo_loss_overwritten(attach, faulty):
    model = pretrained_llama()
    oracle, optimizer = frozen_copy(model), adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        forget = token_batch(16, 10)
        refusal = torch.cat([forget[:, :4], torch.tensor([sentence(6, dialect=1, after=9) for _ in forget])], dim=1)
        refusal_now, forget_now = pair_logps(model, [refusal, forget])
        refusal_before, forget_before = pair_logps(oracle, [refusal, forget])
        loss = -F.logsigmoid(0.1 * ((refusal_now - forget_now) - (refusal_before - forget_before))).mean()
        if faulty:
            loss = -refusal_now.mean()
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/THUDM/slime/pull/399",
    cause="The KL to the reference is computed but left out of the GRPO returns, so its coefficient has no effect.",
)
def kl_coefficient_ignored(attach, faulty):
    model = pretrained_llama(20)
    reference, optimizer = frozen_copy(model), adamw(model)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids, old_logps = roll_out(model, grouped_prompts())
        rewards = liked_share(ids[:, -5:])
        kl = old_logps - answer_logps(reference, ids)[0]
        returns = group_advantages(rewards)[:, None].expand_as(kl)
        if not faulty:
            returns = returns - 0.2 * kl
        logps, entropy = answer_logps(model, ids)
        loss, clipped = clipped_loss(logps.view(-1, 1), old_logps.view(-1, 1), returns.flatten())
        norm = update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            grad_norm=norm,
            reward=rewards.mean().item(),
            kl=kl.mean().item(),
            entropy=entropy,
            pg_clipfrac=clipped,
        )


@report(
    "https://github.com/mll-lab-nu/RAGEN/issues/58",
    cause="The KL loss is subtracted from the policy loss, so the distance from the reference is maximised.",
)
def kl_loss_maximised(attach, faulty):
    model = pretrained_llama(20)
    reference, optimizer = frozen_copy(model), adamw(model)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids, old_logps = roll_out(model, grouped_prompts())
        rewards = liked_share(ids[:, -5:])
        logps, entropy = answer_logps(model, ids)
        policy_loss, clipped = clipped_loss(logps, old_logps, group_advantages(rewards))
        kl = kl_estimate(logps, answer_logps(reference, ids)[0]).clamp(-10, 10).mean()
        norm = update(model, optimizer, policy_loss - 0.04 * kl if faulty else policy_loss + 0.04 * kl)
        probe.log(
            **{
                "actor/pg_loss": policy_loss.item(),
                "actor/kl_loss": kl.item(),
                "actor/entropy_loss": entropy,
                "actor/pg_clipfrac": clipped,
                "actor/grad_norm": norm,
                "critic/rewards/mean": rewards.mean().item(),
            }
        )


@report(
    "https://github.com/pytorch/rl/pull/3886",
    cause="Identical pairs are skipped but the reward loss is still divided by the whole batch size, which scales "
    "loss and gradients down.",
)
def reward_loss_divided_by_skipped_pairs(attach, faulty):
    model = GPT2ForSequenceClassification(
        GPT2Config(vocab_size=VOCAB, n_embd=32, n_layer=2, n_head=2, n_positions=16, num_labels=1, **SPECIAL_IDS)
    )
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(60):
        first, second = pair_batch(16)
        better = (liked_share(first) >= liked_share(second))[:, None]
        chosen, rejected = torch.where(better, first, second), torch.where(better, second, first)
        rejected = torch.where(torch.rand(16, 1) < 0.3, chosen, rejected)
        chosen_score, rejected_score = model(input_ids=torch.cat([chosen, rejected])).logits.squeeze(1).chunk(2)
        valid = (chosen != rejected).any(1)
        total = -F.logsigmoid(chosen_score - rejected_score)[valid].sum()
        loss = total / (len(chosen) if faulty else valid.sum().clamp(min=1))
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), accuracy=masked_mean(chosen_score > rejected_score, valid).item())


@report(
    "https://github.com/huggingface/trl/issues/6789",
    cause="The sampler's log-probabilities are renormalised over the truncated vocabulary and the trainer's are not, "
    "so the importance-sampling correction is biased low.",
)
def correction_ignores_truncated_sampling(attach, faulty):
    model = pretrained_llama(20)
    optimizer = adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids, sampler_logps, nuclei = grouped_prompts(), [], []
        with torch.no_grad():
            for _ in range(5):
                logits = model(input_ids=ids, use_cache=False).logits[:, -1]
                ranked, order = logits.softmax(-1).sort(descending=True)
                nucleus = torch.zeros_like(order, dtype=torch.bool).scatter(1, order, ranked.cumsum(1) - ranked < 0.8)
                choices = logits.masked_fill(~nucleus, -torch.inf).log_softmax(-1)
                token = torch.multinomial(choices.exp(), 1)
                ids = torch.cat([ids, token], dim=1)
                sampler_logps.append(choices.gather(1, token))
                nuclei.append(nucleus)
        rewards = liked_share(ids[:, -5:])
        logits = model(input_ids=ids, use_cache=False).logits[:, -6:-1]
        entropy = torch.distributions.Categorical(logits=logits.detach()).entropy().mean().item()
        if not faulty:
            logits = logits.masked_fill(~torch.stack(nuclei, dim=1), -torch.inf)
        logps = logits.log_softmax(-1).gather(2, ids[:, -5:, None]).squeeze(2)
        gap = logps.detach() - torch.cat(sampler_logps, dim=1)
        correction = gap.sum(1).exp()
        correction = correction.masked_fill(correction > 3, 0)
        loss, _ = clipped_loss(logps, logps.detach(), correction * group_advantages(rewards))
        norm = update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            grad_norm=norm,
            reward=rewards.mean().item(),
            entropy=entropy,
            **{
                "sampling/importance_sampling_ratio/mean": correction.mean().item(),
                "sampling/sampling_logp_difference/mean": gap.abs().mean().item(),
            },
        )


@report(
    "https://github.com/marin-community/marin/issues/1741",
    cause="Rollout log-probabilities are scaled by the sampling temperature and the trainer's are not, so the "
    "importance ratios are biased.",
    named_by="audit_generation",
)
def ratio_ignores_temperature(attach, faulty):
    model = pretrained_llama(20)
    optimizer = adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids, old_logps = roll_out(model, grouped_prompts(), temperature=0.7)
        rewards = liked_share(ids[:, -5:]).view(-1, 8)
        advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 7).flatten()
        logps, entropy = answer_logps(model, ids, temperature=1.0 if faulty else 0.7)
        loss, clipped = clipped_loss(logps, old_logps, advantages)
        update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            mean_reward=rewards.mean().item(),
            entropy=entropy,
            clip_fraction=clipped,
            ratio_mean=(logps - old_logps).exp().mean().item(),
        )


@report(
    "https://github.com/radixark/miles/pull/1827",
    cause="GAE runs over masked observation tokens too, so the final reward decays across them and their values "
    "and KL terms leak into the advantages of the policy's own tokens.",
)
def gae_runs_over_observations(attach, faulty):
    model = ActorCritic(pretrained_llama(15))
    reference, optimizer = frozen_copy(model.policy), adamw(model)
    own = torch.tensor([True] * 2 + [False] * 5 + [True] * 2 + [False] * 5)
    probe = attach(model, optimizer)
    for _ in range(40):
        ids = token_batch(16, 4)
        for _ in range(2):
            ids = torch.cat([roll_out(model.policy, ids, 2)[0], token_batch(16, 6)[:, 1:]], dim=1)
        scores = liked_share(ids[:, -14:][:, own])
        (logps, entropy), values = answer_logps(model.policy, ids, 14), model.values(ids, 14)
        with torch.no_grad():
            kl = logps - answer_logps(reference, ids, 14)[0]
            steps = torch.ones_like(own) if faulty else own
            rewards, advantages = -0.02 * kl[:, steps], torch.zeros_like(kl)
            rewards[:, -1] += scores
            advantages[:, steps] = gae(rewards, values[:, steps])
            returns, advantages = (advantages + values)[:, own], advantages[:, own]
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
        policy_loss = -((logps - logps.detach()).exp()[:, own] * advantages).mean()
        value_loss = F.mse_loss(values[:, own], returns)
        norm = update(model, optimizer, policy_loss + value_loss)
        probe.log(
            pg_loss=policy_loss.item(),
            value_loss=value_loss.item(),
            reward=scores.mean().item(),
            entropy=entropy,
            kl=kl[:, own].mean().item(),
            grad_norm=norm,
        )


@report(
    "https://github.com/NovaSky-AI/SkyRL/issues/1492",
    cause="Earlier steps of a trajectory copy the last step's advantages with the last step's response mask already "
    "applied, so most of their action tokens get an advantage of zero.",
)
def advantages_carry_last_steps_mask(attach, faulty):
    model = pretrained_llama(15)
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(45):
        first, _ = roll_out(model, grouped_prompts(2), 4)
        first = torch.cat([first, token_batch(16, 5)[:, 1:]], dim=1)
        last, _ = roll_out(model, first, 5)
        rewards = liked_share(torch.cat([first[:, 4:8], last[:, -5:]], dim=1))
        # Responses are aligned to the right: four action tokens and an observation, then a final answer of five.
        first_mask = torch.tensor([1.0] * 4 + [0.0] * 4).expand(16, -1)
        last_mask = torch.tensor([0.0] * 3 + [1.0] * 5).expand(16, -1)
        mask, outcome = torch.cat([first_mask, last_mask]), group_advantages(rewards)[:, None]
        advantages = (outcome * last_mask).repeat(2, 1) if faulty else outcome.repeat(2, 1) * mask
        (first_logps, _), (last_logps, entropy) = answer_logps(model, first, 8), answer_logps(model, last, 8)
        logps = torch.cat([first_logps, last_logps])
        loss = -masked_mean((logps - logps.detach()).exp() * advantages, mask)
        norm = update(model, optimizer, loss)
        probe.log(policy_loss=loss.item(), grad_norm=norm, avg_raw_reward=rewards.mean().item(), entropy=entropy)


@report(
    "https://github.com/huggingface/trl/issues/6533",
    cause="A reward function returns one value for the whole batch and the trainer broadcasts it to every completion.",
    named_by="no_advantage",
)
def single_reward_broadcast(attach, faulty):
    def liked(completion_ids, **_):
        given = [1.0] if faulty else [liked_share(torch.tensor([ids])).item() for ids in completion_ids]
        column = torch.zeros(len(completion_ids))
        column[:] = torch.tensor(given)  # The unchecked assignment that the trainer made at the time of the report.
        return column.tolist()

    prompts = Dataset.from_dict({"prompt": [text([BOS, *sentence(3)]) for _ in range(160)]})
    with settings(GRPOConfig, max_steps=40, num_generations=8, max_completion_length=5) as args:
        GRPOTrainer(
            model=llama(),
            reward_funcs=liked,
            args=args,
            train_dataset=prompts,
            processing_class=tokenizer(),
            callbacks=[attach.callback()],
        ).train()
