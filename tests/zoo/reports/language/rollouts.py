"""Public reports whose cause lay in a mismatch between rollouts and training."""

import copy
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import GPT2Config, GPT2LMHeadModel
from trl import GRPOConfig, GRPOTrainer
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/modelscope/ms-swift/pull/8427",
    cause="The sampler divides logits by the temperature and the training pass does not, so the ratios are off.",
    named_by="audit_generation",
)
def training_logits_ignore_temperature(attach, faulty):
    temperature = 0.6
    policy = walks_kit.pretrained(steps=25)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    probe = attach(policy, optimizer)
    for _ in range(35):
        ids, sampler_logps, rewards = walks_kit.rollout(policy, temperature=temperature)
        logps = walks_kit.token_logps(policy, ids, temperature=1.0 if faulty else temperature)[:, -6:]
        importance = (logps.detach() - sampler_logps).exp().clamp(max=2.0)
        loss, _ = walks_kit.clipped_loss(logps, logps.detach(), importance * walks_kit.group_advantages(rewards))
        norm = walks_kit.update(policy, optimizer, loss)
        probe.log(
            loss=loss.item(), grad_norm=norm, reward=rewards.mean().item(), reward_std=rewards.std(1).mean().item()
        )


@report(
    "https://github.com/modelscope/ms-swift/issues/9855",
    cause="The rollout engine receives the adapter but does not apply it, so replies always come from the base model.",
    named_by="audit_generation",
)
def rollouts_ignore_the_adapter(attach, faulty):
    policy = get_peft_model(walks_kit.pretrained(steps=15), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    engine = copy.deepcopy(policy).eval()
    if faulty:
        engine.base_model.disable_adapter_layers()
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], lr=3e-3)
    probe = attach(policy, optimizer)
    for _ in range(30):
        set_peft_model_state_dict(engine, get_peft_model_state_dict(policy, save_embedding_layers=False))
        ids, _, rewards = walks_kit.rollout(engine)
        logps = walks_kit.token_logps(policy, ids)[:, -6:]
        loss, _ = walks_kit.clipped_loss(logps, logps.detach(), walks_kit.group_advantages(rewards))
        norm = walks_kit.update(policy, optimizer, loss)
        probe.log(
            loss=loss.item(), grad_norm=norm, reward=rewards.mean().item(), reward_std=rewards.std(1).mean().item()
        )


@report(
    "https://github.com/huggingface/trl/pull/3234",
    cause="Dropout stays on during GRPO, so log-probabilities do not repeat and ratios are not one when on policy.",
    named_by="policy_mismatch",
)
def dropout_left_on_in_grpo(attach, faulty):
    config = GPT2Config(
        vocab_size=walks_kit.VOCAB,
        n_positions=64,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=walks_kit.BOS,
        eos_token_id=walks_kit.EOS,
        pad_token_id=walks_kit.PAD,
    )
    walks_kit.run_grpo(
        attach,
        walks_kit.pretrained(GPT2LMHeadModel(config), steps=30),
        disable_dropout=not faulty,
        num_iterations=2,
        max_steps=30,
    )


@report(
    "https://github.com/OpenRLHF/OpenRLHF/pull/853",
    cause="Rollouts are sampled at a temperature that the log-probabilities for the loss and the KL leave out.",
    named_by="audit_generation",
)
def logprobs_ignore_sampling_temperature(attach, faulty):
    counting_kit.train_against_reference(attach, {"temperature": 0.6}, scoring_temperature=1.0 if faulty else 0.6)


@report(
    "https://github.com/huggingface/trl/issues/235",
    cause="Rollouts use top-k sampling but are scored as draws from the full policy, which biases the KL penalty.",
)
def truncated_sampling_biases_the_kl_penalty(attach, faulty):
    counting_kit.train_against_reference(attach, {"top_k": 3 if faulty else None}, kl_weight=0.2)


@report(
    "https://github.com/verl-project/verl/issues/7495",
    cause="The weight sync leaves the LoRA tensors out, so rollouts keep coming from the initial policy.",
    named_by="policy_mismatch copy_stale",
)
def rollout_engine_never_gets_the_adapter(attach, faulty):
    model = counting_kit.with_lora(counting_kit.pretrained(steps=20))
    engine = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = counting_kit.adamw(model, lr=5e-3)
    probe = attach(model, optimizer)
    for _ in range(40):
        payload = {name: value for name, value in model.state_dict().items() if not (faulty and "lora_" in name)}
        engine.load_state_dict(payload, strict=False)
        ids, rollout_logps = counting_kit.sample(
            engine, counting_kit.prompt_batch(6).repeat_interleave(6, 0), counting_kit.ANSWER
        )
        rewards = counting_kit.low_word_share(ids[:, -counting_kit.ANSWER :])
        logps = counting_kit.token_logps(model, ids)[:, -counting_kit.ANSWER :]
        loss = counting_kit.clipped_policy_loss(
            logps, logps.detach(), counting_kit.group_advantages(rewards, 6)[:, None]
        )
        probe.log(
            **{
                "actor/grad_norm": counting_kit.update(model, optimizer, loss),
                "actor/pg_loss": loss.item(),
                "critic/rewards/mean": rewards.mean().item(),
                "rollout_corr/kl": (rollout_logps - logps).mean().item(),
            }
        )


@report(
    "https://github.com/huggingface/trl/issues/6700",
    cause="The adapter is loaded without is_trainable=True, so GRPO runs with nothing to optimise.",
)
def grpo_continues_from_a_frozen_adapter(attach, faulty):
    base = counting_kit.pretrained(steps=20)
    with tempfile.TemporaryDirectory() as folder:
        counting_kit.with_lora(copy.deepcopy(base)).save_pretrained(folder, save_embedding_layers=False)
        model = PeftModel.from_pretrained(base, folder, is_trainable=not faulty)
    parts = {
        "model": model,
        "reward_funcs": counting_kit.low_word_reward,
        "train_dataset": counting_kit.prompt_dataset(),
        "processing_class": counting_kit.make_tokenizer(),
    }
    counting_kit.run_trainer(
        attach,
        parts,
        GRPOTrainer,
        GRPOConfig,
        max_steps=20,
        beta=0.01,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=counting_kit.ANSWER,
        learning_rate=1e-2,
        gradient_checkpointing=True,
    )


@report(
    "https://github.com/huggingface/trl/pull/3029",
    cause="Completions are sampled at a temperature but their log-probabilities are computed without it.",
    named_by="audit_generation",
)
def logprobs_ignore_temperature(attach, faulty):
    def sample_cooler(trainer):
        trainer.args.temperature = trainer.generation_config.temperature = 0.6

    # The trainer fixes the temperature of its log-probabilities when it is built.
    scoring_temperature = 1.0 if faulty else 0.6
    tiny_gpt_kit.run_grpo(
        attach,
        tiny_gpt_kit.pretrained(tiny_gpt_kit.llama(), steps=12),
        tiny_gpt_kit.high_word_reward,
        sample_cooler,
        temperature=scoring_temperature,
    )


@report(
    "https://github.com/greyhaven-ai/autocontext/pull/1067",
    cause="The completion limit cuts every rollout off before its answer, so all rewards and advantages are zero.",
    named_by="no_advantage",
)
def completions_cut_before_answer(attach, faulty):
    working = [4, 5, 6, 7, 8, 9, 10]  # the last of these announces the answer

    def worked_examples():
        prompts = tiny_gpt_kit.walks(16, tiny_gpt_kit.PROMPT_LENGTH)
        guesses = torch.randint(28, 32, (16, 1))
        ids = torch.cat(
            [prompts, torch.tensor(working).expand(16, -1), guesses, torch.full((16, 1), tiny_gpt_kit.EOS)], 1
        )
        labels = ids.clone()
        labels[:, : tiny_gpt_kit.PROMPT_LENGTH] = tiny_gpt_kit.IGNORE
        return {"input_ids": ids, "labels": labels}

    def exact_answer(completions, **_):
        return [float(text.split()[-3:] == ["w9", "w10", "w31"]) for text in completions]

    model = tiny_gpt_kit.pretrained(tiny_gpt_kit.llama(), worked_examples, steps=150, lr=4e-3)
    limit = 4 if faulty else 12
    tiny_gpt_kit.run_grpo(
        attach,
        model,
        exact_answer,
        max_completion_length=limit,
        learning_rate=1e-3,
        per_device_train_batch_size=32,
    )


@report(
    "https://github.com/Goekdeniz-Guelmez/mlx-lm-lora/issues/50",
    cause="The default importance ratio is a constant, so rewards give no gradient and only the KL term moves weights.",
    named_by="term_without_gradient",
)
def importance_ratio_is_constant(attach, faulty):
    policy = get_peft_model(
        tiny_gpt_kit.pretrained(tiny_gpt_kit.llama(), steps=15), LoraConfig(target_modules="all-linear", lora_alpha=16)
    )
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = tiny_gpt_kit.adamw(policy)
    probe = attach(policy, optimizer)
    for _ in range(30):
        ids = tiny_gpt_kit.rollouts(policy)
        rewards, logps = tiny_gpt_kit.high_word_share(ids), tiny_gpt_kit.answer_logps(policy, ids)
        log_ratio = torch.zeros_like(logps) if faulty else logps - logps.detach()
        gap = tiny_gpt_kit.answer_logps(reference, ids) - logps
        kl = (gap.exp() - gap - 1).mean()
        loss = (
            tiny_gpt_kit.clipped_surrogate(log_ratio.exp(), tiny_gpt_kit.group_advantages(rewards)[:, None]).mean()
            + 0.04 * kl
        )
        tiny_gpt_kit.update(loss, policy, optimizer)
        probe.log(loss=loss.item(), reward=rewards.mean().item(), reward_std=rewards.std().item(), kl=kl.item())


@report(
    "https://github.com/huggingface/trl/issues/3520",
    cause="GRPO encodes its prompts without special tokens, so a model that needs BOS generates rubbish.",
)
def prompts_lose_their_bos(attach, faulty):
    def copied(completion_ids, wanted, **_):
        return [
            sum(a == b for a, b in zip(ids, words, strict=False)) / 3
            for ids, words in zip(completion_ids, wanted, strict=False)
        ]

    rows = [
        {"prompt": successors_kit.text([*words, successors_kit.SEP]), "wanted": words}
        for words in (successors_kit.few_words() for _ in range(128))
    ]
    with successors_kit.settings(
        GRPOConfig,
        max_steps=35,
        per_device_train_batch_size=128,
        num_generations=8,
        max_completion_length=6,
        learning_rate=2e-3,
    ) as args:
        GRPOTrainer(
            model=successors_kit.half_trained_copier(),
            reward_funcs=copied,
            args=args,
            train_dataset=Dataset.from_list(rows),
            processing_class=successors_kit.tokenizer(add_bos=not faulty),
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/NVIDIA/NeMo-Aligner/issues/46",
    cause="Rollouts are sampled at a custom temperature but PPO's log-probabilities are computed without it, "
    "so the policy being optimised is not the one that made the data.",
    named_by="audit_generation",
)
def logprobs_ignore_sampling_temperature_in_nemo_aligner(attach, faulty):
    model = successors_kit.pretrained_llama()
    reference = copy.deepcopy(model).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    sampled_at = 0.6
    scored_at = 1.0 if faulty else sampled_at
    for _ in range(25):
        ids, _ = successors_kit.roll_out(model, successors_kit.grouped_prompts(), temperature=sampled_at)
        with torch.no_grad():
            old_logps, _ = successors_kit.answer_logps(model, ids, temperature=scored_at)
            kl = (old_logps - successors_kit.answer_logps(reference, ids, temperature=scored_at)[0]).sum(1)
        rewards = successors_kit.liked_share(ids[:, -5:])
        advantages = successors_kit.group_advantages(rewards - 0.02 * kl)
        for _ in range(2):
            logps, entropy = successors_kit.answer_logps(model, ids, temperature=scored_at)
            loss, clipped = successors_kit.clipped_loss(logps, old_logps, advantages)
            successors_kit.update(model, optimizer, loss)
            probe.log(
                loss=loss.item(), reward=rewards.mean().item(), kl=kl.mean().item(), entropy=entropy, clipfrac=clipped
            )


@report(
    "https://github.com/huggingface/trl/issues/5312",
    cause="Waking the sleeping inference engine reloads the first checkpoint over the synced weights, "
    "so all rollouts come from the starting policy.",
    named_by="policy_mismatch copy_stale",
)
def engine_wakes_with_first_weights(attach, faulty):
    model = successors_kit.llama()
    engine = copy.deepcopy(model).eval()
    on_disk = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(35):
        engine.load_state_dict(model.state_dict())
        if faulty:
            engine.load_state_dict(on_disk)
        ids, sampled_logps = successors_kit.roll_out(engine, successors_kit.grouped_prompts())
        rewards = successors_kit.liked_share(ids[:, -5:])
        logps, entropy = successors_kit.answer_logps(model, ids)
        gap = logps.detach() - sampled_logps
        weights = gap.exp().clamp(max=3.0) * successors_kit.group_advantages(rewards)[:, None]
        loss = -((logps - logps.detach()).exp() * weights).mean()
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), reward=rewards.mean().item(), entropy=entropy, grad_norm=norm)
        probe.log(**{"sampling/sampling_logp_difference/mean": gap.abs().mean().item()})


@report(
    "https://github.com/huggingface/trl/issues/6789",
    cause="The sampler's log-probabilities are renormalised over the truncated vocabulary and the trainer's are not, "
    "so the importance-sampling correction is biased low.",
)
def correction_ignores_truncated_sampling(attach, faulty):
    model = actor_critic_kit.pretrained_llama(20)
    optimizer = actor_critic_kit.adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids, sampler_logps, nuclei = actor_critic_kit.grouped_prompts(), [], []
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
        rewards = actor_critic_kit.liked_share(ids[:, -5:])
        logits = model(input_ids=ids, use_cache=False).logits[:, -6:-1]
        entropy = torch.distributions.Categorical(logits=logits.detach()).entropy().mean().item()
        if not faulty:
            logits = logits.masked_fill(~torch.stack(nuclei, dim=1), -torch.inf)
        logps = logits.log_softmax(-1).gather(2, ids[:, -5:, None]).squeeze(2)
        gap = logps.detach() - torch.cat(sampler_logps, dim=1)
        correction = gap.sum(1).exp()
        correction = correction.masked_fill(correction > 3, 0)
        loss, _ = actor_critic_kit.clipped_loss(
            logps, logps.detach(), correction * actor_critic_kit.group_advantages(rewards)
        )
        norm = actor_critic_kit.update(model, optimizer, loss)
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
    model = actor_critic_kit.pretrained_llama(20)
    optimizer = actor_critic_kit.adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids, old_logps = actor_critic_kit.roll_out(model, actor_critic_kit.grouped_prompts(), temperature=0.7)
        rewards = actor_critic_kit.liked_share(ids[:, -5:]).view(-1, 8)
        advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 7).flatten()
        logps, entropy = actor_critic_kit.answer_logps(model, ids, temperature=1.0 if faulty else 0.7)
        loss, clipped = actor_critic_kit.clipped_loss(logps, old_logps, advantages)
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            mean_reward=rewards.mean().item(),
            entropy=entropy,
            clip_fraction=clipped,
            ratio_mean=(logps - old_logps).exp().mean().item(),
        )
