"""Public reports whose cause lay in rewards, advantages and the KL term."""

import torch
import torch.nn.functional as F
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/hiyouga/EasyR1/issues/585",
    cause="The pass@k estimator rewrites only each group's best score and leaves raw rewards as the other advantages.",
)
def pass_at_k_keeps_raw_scores(attach, faulty):
    policy = walks_kit.pretrained(steps=15)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-3)
    probe = attach(policy, optimizer)
    for _ in range(40):
        ids, old_logps, rewards = walks_kit.rollout(policy, prompts=8, group=4)
        top = rewards.topk(2, dim=1)
        lead = (top.values[:, :1] - top.values[:, 1:]) / (rewards.std(1, keepdim=True) + 1e-6)
        advantages = (rewards if faulty else torch.zeros_like(rewards)).scatter(1, top.indices[:, :1], lead)
        loss, _ = walks_kit.clipped_loss(walks_kit.token_logps(policy, ids)[:, -6:], old_logps, advantages.view(-1, 1))
        norm = walks_kit.update(policy, optimizer, loss)
        probe.log(
            pg_loss=loss.item(), grad_norm=norm, reward=rewards.mean().item(), advantages_mean=advantages.mean().item()
        )


@report(
    "https://github.com/huggingface/trl/issues/6369",
    cause="Truncated replies are masked out of the loss but still counted in its denominator, which dilutes it.",
)
def truncated_replies_dilute_the_loss(attach, faulty):
    class CountingTrainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            counted = batch["completion_ids"] != walks_kit.PAD if faulty else batch["completion_mask"]
            batch["num_items_in_batch"] = counted.sum().clamp(min=1)
            return batch

    walks_kit.run_grpo(
        attach, walks_kit.pretrained(low=3, high=8), CountingTrainer, loss_type="dapo", mask_truncated_completions=True
    )


@report(
    "https://github.com/THUDM/slime/issues/1414",
    cause="With uneven groups the rewards are normalised over the whole batch, so advantages reflect how easy the "
    "prompt is.",
)
def uneven_groups_share_one_baseline(attach, faulty):
    model = counting_kit.llama()
    optimizer = counting_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(40):
        sizes = [counting_kit.pick(3, 6) for _ in range(6)]  # some rollouts were aborted
        ids, _ = counting_kit.sample(
            model, counting_kit.prompt_batch(6).repeat_interleave(torch.tensor(sizes), 0), counting_kit.ANSWER
        )
        easy_prompt = (ids[:, 1] % 2).float()
        rewards = easy_prompt + counting_kit.low_word_share(ids[:, -counting_kit.ANSWER :])
        groups = [rewards] if faulty else rewards.split(sizes)
        advantages = torch.cat([counting_kit.group_advantages(group, len(group)) for group in groups])
        logps = counting_kit.token_logps(model, ids)[:, -counting_kit.ANSWER :]
        loss = counting_kit.clipped_policy_loss(logps, logps.detach(), advantages[:, None])
        probe.log(loss=loss.item(), reward=rewards.mean().item(), grad_norm=counting_kit.update(model, optimizer, loss))


@report(
    "https://github.com/jsboige/CoursIA/issues/10603",
    cause="With two generations per prompt and a rare binary reward, most groups tie and give no gradient.",
)
def grpo_groups_of_two(attach, faulty):
    def solved(completion_ids, **_):
        return [float(share >= 0.6) for share in counting_kit.low_word_reward(completion_ids)]

    parts = {
        "model": counting_kit.llama(),
        "reward_funcs": solved,
        "train_dataset": counting_kit.prompt_dataset(),
        "processing_class": counting_kit.make_tokenizer(),
    }
    group = 2 if faulty else 8
    counting_kit.run_trainer(
        attach,
        parts,
        GRPOTrainer,
        GRPOConfig,
        max_steps=45,
        per_device_train_batch_size=group,
        num_generations=group,
        max_completion_length=counting_kit.ANSWER,
    )


@report(
    "https://github.com/huggingface/trl/pull/2777",
    cause="The reward is the distance from the wanted length, so the policy is paid for missing it.",
)
def reward_is_distance_from_target(attach, faulty):
    def near_eight_characters(completions, **_):
        distances = [abs(8 - len(text)) for text in completions]
        return [float(distance) if faulty else 1 / (1 + distance) for distance in distances]

    tiny_gpt_kit.run_grpo(
        attach, tiny_gpt_kit.llama(), near_eight_characters, max_completion_length=8, per_device_train_batch_size=32
    )


@report(
    "https://github.com/verl-project/verl/pull/6452",
    cause="Responses that rejection sampling masked out still count in their group's baseline and bias their siblings.",
)
def rejected_rollouts_skew_baseline(attach, faulty):
    policy = tiny_gpt_kit.llama()
    optimizer = tiny_gpt_kit.adamw(policy)
    probe = attach(policy, optimizer)
    for _ in range(40):
        ids = tiny_gpt_kit.rollouts(policy)
        logps = tiny_gpt_kit.answer_logps(policy, ids)
        engine_logps = logps.detach() + 0.1 * torch.randn_like(logps)  # the rollout engine's numerics differ
        kept = ((logps.detach() - engine_logps).sum(1).abs() < 0.22).float()
        rewards = tiny_gpt_kit.high_word_share(ids).view(-1, 8)
        counted = torch.ones_like(rewards) if faulty else kept.view(-1, 8)
        size = counted.sum(1, keepdim=True)
        centred = rewards - (rewards * counted).sum(1, keepdim=True) / size.clamp(min=1)
        spread = ((centred.square() * counted).sum(1, keepdim=True) / (size - 1).clamp(min=1)).sqrt()
        advantages = (centred / (spread + 1e-6)).view(-1, 1) * kept[:, None]
        loss = tiny_gpt_kit.clipped_surrogate((logps - logps.detach()).exp(), advantages).sum() / (
            kept.sum() * tiny_gpt_kit.ANSWER_LENGTH
        )
        norm = tiny_gpt_kit.update(loss, policy, optimizer)
        probe.log(
            pg_loss=loss.item(),
            grad_norm=norm,
            reward=rewards.mean().item(),
            advantages_mean=(advantages.sum() / kept.sum()).item(),
            masked_fraction=1 - kept.mean().item(),
        )


@report(
    "https://github.com/PrimeIntellect-ai/prime-rl/pull/2040",
    cause="The baseline is the mean of the raw rewards while the rewards are rescaled by length, "
    "so advantages are not centred and long correct answers are pushed down.",
)
def baseline_from_unshaped_rewards(attach, faulty):
    model = successors_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(35):
        ids, _ = successors_kit.roll_out(model, successors_kit.grouped_prompts())
        stops = (ids[:, -5:] == successors_kit.EOS).long()
        mask = stops.cumsum(1) - stops == 0
        lengths = mask.sum(1).float().view(-1, 8)
        correct = (successors_kit.liked_share(ids[:, -5:] * mask) >= 0.4).float().view(-1, 8)
        shaped = correct / (1 + 0.33 * lengths / lengths.mean(1, keepdim=True))
        advantages = (shaped - (correct if faulty else shaped).mean(1, keepdim=True)).flatten()
        logps, entropy = successors_kit.answer_logps(model, ids)
        ratio = (logps - logps.detach()).exp()
        loss = -(ratio * advantages[:, None] * mask).sum() / mask.sum()
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), reward=correct.mean().item(), entropy=entropy, grad_norm=norm)


@report(
    "https://github.com/ServiceNow/PipelineRL/pull/54",
    cause="Only the first rollout of each group enters the mean and deviation that normalise the advantages.",
)
def group_statistics_from_one_rollout(attach, faulty):
    model = successors_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(35):
        ids, old_logps = successors_kit.roll_out(model, successors_kit.grouped_prompts())
        rewards = successors_kit.liked_share(ids[:, -5:]).view(-1, 8)
        counted = rewards[:, :1] if faulty else rewards
        spread = counted.std(1, keepdim=True, correction=0)
        advantages = ((rewards - counted.mean(1, keepdim=True)) / (spread + 1e-4)).flatten()
        logps, entropy = successors_kit.answer_logps(model, ids)
        loss, _ = successors_kit.clipped_loss(logps, old_logps, advantages)
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            reward=rewards.mean().item(),
            advantage=advantages.mean().item(),
            entropy=entropy,
            grad_norm=norm,
        )


@report(
    "https://github.com/pytorch/torchtitan/pull/3575",
    cause="Gradients are cleared at the start of every micro-batch, so only the last one reaches the optimizer.",
    named_by="grads_discarded",
)
def only_last_micro_batch_counts(attach, faulty):
    model = successors_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(30):
        ids, old_logps = successors_kit.roll_out(model, successors_kit.grouped_prompts())
        rewards = successors_kit.liked_share(ids[:, -5:])
        total = 0.0
        for part, old, advantages in zip(
            ids.chunk(4), old_logps.chunk(4), successors_kit.group_advantages(rewards).chunk(4), strict=False
        ):
            if faulty:
                optimizer.zero_grad()
            loss = successors_kit.clipped_loss(successors_kit.answer_logps(model, part)[0], old, advantages)[0] / 4
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not faulty:
            optimizer.zero_grad()
        probe.log(loss=total, reward=rewards.mean().item(), grad_norm=norm.item())


@report(
    "https://github.com/THUDM/slime/pull/399",
    cause="The KL to the reference is computed but left out of the GRPO returns, so its coefficient has no effect.",
)
def kl_coefficient_ignored(attach, faulty):
    model = actor_critic_kit.pretrained_llama(20)
    reference, optimizer = actor_critic_kit.frozen_copy(model), actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids, old_logps = actor_critic_kit.roll_out(model, actor_critic_kit.grouped_prompts())
        rewards = actor_critic_kit.liked_share(ids[:, -5:])
        kl = old_logps - actor_critic_kit.answer_logps(reference, ids)[0]
        returns = actor_critic_kit.group_advantages(rewards)[:, None].expand_as(kl)
        if not faulty:
            returns = returns - 0.2 * kl
        logps, entropy = actor_critic_kit.answer_logps(model, ids)
        loss, clipped = actor_critic_kit.clipped_loss(logps.view(-1, 1), old_logps.view(-1, 1), returns.flatten())
        norm = actor_critic_kit.update(model, optimizer, loss)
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
    model = actor_critic_kit.pretrained_llama(20)
    reference, optimizer = actor_critic_kit.frozen_copy(model), actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids, old_logps = actor_critic_kit.roll_out(model, actor_critic_kit.grouped_prompts())
        rewards = actor_critic_kit.liked_share(ids[:, -5:])
        logps, entropy = actor_critic_kit.answer_logps(model, ids)
        policy_loss, clipped = actor_critic_kit.clipped_loss(
            logps, old_logps, actor_critic_kit.group_advantages(rewards)
        )
        kl = actor_critic_kit.kl_estimate(logps, actor_critic_kit.answer_logps(reference, ids)[0]).clamp(-10, 10).mean()
        norm = actor_critic_kit.update(model, optimizer, policy_loss - 0.04 * kl if faulty else policy_loss + 0.04 * kl)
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
    "https://github.com/radixark/miles/pull/1827",
    cause="GAE runs over masked observation tokens too, so the final reward decays across them and their values "
    "and KL terms leak into the advantages of the policy's own tokens.",
)
def gae_runs_over_observations(attach, faulty):
    model = actor_critic_kit.ActorCritic(actor_critic_kit.pretrained_llama(15))
    reference, optimizer = actor_critic_kit.frozen_copy(model.policy), actor_critic_kit.adamw(model)
    own = torch.tensor([True] * 2 + [False] * 5 + [True] * 2 + [False] * 5)
    probe = attach(model, optimizer)
    for _ in range(40):
        ids = actor_critic_kit.token_batch(16, 4)
        for _ in range(2):
            ids = torch.cat(
                [actor_critic_kit.roll_out(model.policy, ids, 2)[0], actor_critic_kit.token_batch(16, 6)[:, 1:]], dim=1
            )
        scores = actor_critic_kit.liked_share(ids[:, -14:][:, own])
        (logps, entropy), values = actor_critic_kit.answer_logps(model.policy, ids, 14), model.values(ids, 14)
        with torch.no_grad():
            kl = logps - actor_critic_kit.answer_logps(reference, ids, 14)[0]
            steps = torch.ones_like(own) if faulty else own
            rewards, advantages = -0.02 * kl[:, steps], torch.zeros_like(kl)
            rewards[:, -1] += scores
            advantages[:, steps] = actor_critic_kit.gae(rewards, values[:, steps])
            returns, advantages = (advantages + values)[:, own], advantages[:, own]
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
        policy_loss = -((logps - logps.detach()).exp()[:, own] * advantages).mean()
        value_loss = F.mse_loss(values[:, own], returns)
        norm = actor_critic_kit.update(model, optimizer, policy_loss + value_loss)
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
    model = actor_critic_kit.pretrained_llama(15)
    optimizer = actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(45):
        first, _ = actor_critic_kit.roll_out(model, actor_critic_kit.grouped_prompts(2), 4)
        first = torch.cat([first, actor_critic_kit.token_batch(16, 5)[:, 1:]], dim=1)
        last, _ = actor_critic_kit.roll_out(model, first, 5)
        rewards = actor_critic_kit.liked_share(torch.cat([first[:, 4:8], last[:, -5:]], dim=1))
        # Responses are aligned to the right: four action tokens and an observation, then a final answer of five.
        first_mask = torch.tensor([1.0] * 4 + [0.0] * 4).expand(16, -1)
        last_mask = torch.tensor([0.0] * 3 + [1.0] * 5).expand(16, -1)
        mask, outcome = torch.cat([first_mask, last_mask]), actor_critic_kit.group_advantages(rewards)[:, None]
        advantages = (outcome * last_mask).repeat(2, 1) if faulty else outcome.repeat(2, 1) * mask
        (first_logps, _), (last_logps, entropy) = (
            actor_critic_kit.answer_logps(model, first, 8),
            actor_critic_kit.answer_logps(model, last, 8),
        )
        logps = torch.cat([first_logps, last_logps])
        loss = -actor_critic_kit.masked_mean((logps - logps.detach()).exp() * advantages, mask)
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(policy_loss=loss.item(), grad_norm=norm, avg_raw_reward=rewards.mean().item(), entropy=entropy)


@report(
    "https://github.com/huggingface/trl/issues/6533",
    cause="A reward function returns one value for the whole batch and the trainer broadcasts it to every completion.",
    named_by="no_advantage",
)
def single_reward_broadcast(attach, faulty):
    def liked(completion_ids, **_):
        given = (
            [1.0] if faulty else [actor_critic_kit.liked_share(torch.tensor([ids])).item() for ids in completion_ids]
        )
        column = torch.zeros(len(completion_ids))
        column[:] = torch.tensor(given)  # The unchecked assignment that the trainer made at the time of the report.
        return column.tolist()

    prompts = Dataset.from_dict(
        {"prompt": [actor_critic_kit.text([actor_critic_kit.BOS, *actor_critic_kit.sentence(3)]) for _ in range(160)]}
    )
    with actor_critic_kit.settings(GRPOConfig, max_steps=40, num_generations=8, max_completion_length=5) as args:
        GRPOTrainer(
            model=actor_critic_kit.llama(),
            reward_funcs=liked,
            args=args,
            train_dataset=prompts,
            processing_class=actor_critic_kit.tokenizer(),
            callbacks=[attach.callback()],
        ).train()
