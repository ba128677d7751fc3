"""Preference tuning and reinforcement learning."""

import copy

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForSequenceClassification
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from zoo_reports import report

from reports.language_3.parts import (
    ANSWER_LENGTH,
    EOS,
    IGNORE,
    LLAMA_SHAPE,
    PROMPT_LENGTH,
    SPECIAL_IDS,
    VOCAB,
    adamw,
    answer_logps,
    clipped_surrogate,
    group_advantages,
    high_word_reward,
    high_word_share,
    llama,
    lm_batch,
    make_tokenizer,
    preference_dataset,
    pretrained,
    prompt_dataset,
    rollouts,
    run_trainer,
    update,
    walks,
)

GRPO_SETTINGS = {"max_steps": 24, "num_generations": 8, "max_completion_length": 6, "lr_scheduler_type": "constant"}


def run_grpo(attach, model, reward, prepare=None, **settings):
    run_trainer(
        attach,
        GRPOTrainer,
        GRPOConfig,
        {**GRPO_SETTINGS, **settings},
        prepare,
        model=model,
        reward_funcs=reward,
        train_dataset=prompt_dataset(),
        processing_class=make_tokenizer(),
    )


def ppo_rounds(probe, policy, optimizer, reference_logps, score, kl_coef):
    """Critic-free PPO with the KL penalty folded into the reward and two passes over each batch of rollouts."""
    for _ in range(20):
        ids = rollouts(policy)
        with torch.no_grad():
            old = answer_logps(policy, ids)
            kl, scores = (old - reference_logps(ids)).sum(1), score(ids)
        advantages = group_advantages(scores - kl_coef * kl)[:, None]
        for _ in range(2):
            ratio = (answer_logps(policy, ids) - old).exp()
            loss = clipped_surrogate(ratio, advantages).mean()
            update(loss, policy, optimizer)
            probe.log(
                loss=loss.item(),
                reward=scores.mean().item(),
                kl=kl.mean().item(),
                clipfrac=((ratio - 1).abs() > 0.2).float().mean().item(),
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
    run_grpo(attach, pretrained(llama(), steps=12), high_word_reward, sample_cooler, temperature=scoring_temperature)


@report(
    "https://github.com/greyhaven-ai/autocontext/pull/1067",
    cause="The completion limit cuts every rollout off before its answer, so all rewards and advantages are zero.",
    named_by="no_advantage",
)
def completions_cut_before_answer(attach, faulty):
    working = [4, 5, 6, 7, 8, 9, 10]  # the last of these announces the answer

    def worked_examples():
        prompts = walks(16, PROMPT_LENGTH)
        guesses = torch.randint(28, 32, (16, 1))
        ids = torch.cat([prompts, torch.tensor(working).expand(16, -1), guesses, torch.full((16, 1), EOS)], 1)
        labels = ids.clone()
        labels[:, :PROMPT_LENGTH] = IGNORE
        return {"input_ids": ids, "labels": labels}

    def exact_answer(completions, **_):
        return [float(text.split()[-3:] == ["w9", "w10", "w31"]) for text in completions]

    model = pretrained(llama(), worked_examples, steps=150, lr=4e-3)
    limit = 4 if faulty else 12
    run_grpo(
        attach,
        model,
        exact_answer,
        max_completion_length=limit,
        learning_rate=1e-3,
        per_device_train_batch_size=32,
    )


@report(
    "https://github.com/huggingface/trl/pull/2777",
    cause="The reward is the distance from the wanted length, so the policy is paid for missing it.",
)
def reward_is_distance_from_target(attach, faulty):
    def near_eight_characters(completions, **_):
        distances = [abs(8 - len(text)) for text in completions]
        return [float(distance) if faulty else 1 / (1 + distance) for distance in distances]

    run_grpo(attach, llama(), near_eight_characters, max_completion_length=8, per_device_train_batch_size=32)


@report(
    "https://github.com/huggingface/trl/pull/1961",
    cause="Precomputed reference log-probabilities are skipped, so the live policy serves as its own reference.",
    named_by="copy_is_the_model",
)
def precomputed_reference_ignored(attach, faulty):
    def skip_precomputed(trainer):
        if faulty:
            trainer.precompute_ref_logps = False
            trainer.ref_model = trainer.model

    model = pretrained(llama(), steps=8)
    settings = {
        "max_steps": 40,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 8,
        "precompute_ref_log_probs": True,
    }
    run_trainer(
        attach,
        DPOTrainer,
        DPOConfig,
        settings,
        skip_precomputed,
        model=model,
        ref_model=copy.deepcopy(model),
        train_dataset=preference_dataset(320),
        processing_class=make_tokenizer(),
    )


@report(
    "https://github.com/verl-project/verl/pull/6452",
    cause="Responses that rejection sampling masked out still count in their group's baseline and bias their siblings.",
)
def rejected_rollouts_skew_baseline(attach, faulty):
    policy = llama()
    optimizer = adamw(policy)
    probe = attach(policy, optimizer)
    for _ in range(40):
        ids = rollouts(policy)
        logps = answer_logps(policy, ids)
        engine_logps = logps.detach() + 0.1 * torch.randn_like(logps)  # the rollout engine's numerics differ
        kept = ((logps.detach() - engine_logps).sum(1).abs() < 0.22).float()
        rewards = high_word_share(ids).view(-1, 8)
        counted = torch.ones_like(rewards) if faulty else kept.view(-1, 8)
        size = counted.sum(1, keepdim=True)
        centred = rewards - (rewards * counted).sum(1, keepdim=True) / size.clamp(min=1)
        spread = ((centred.square() * counted).sum(1, keepdim=True) / (size - 1).clamp(min=1)).sqrt()
        advantages = (centred / (spread + 1e-6)).view(-1, 1) * kept[:, None]
        loss = clipped_surrogate((logps - logps.detach()).exp(), advantages).sum() / (kept.sum() * ANSWER_LENGTH)
        norm = update(loss, policy, optimizer)
        probe.log(
            pg_loss=loss.item(),
            grad_norm=norm,
            reward=rewards.mean().item(),
            advantages_mean=(advantages.sum() / kept.sum()).item(),
            masked_fraction=1 - kept.mean().item(),
        )


@report(
    "https://github.com/huggingface/trl/issues/1340",
    cause="The reference is the policy with adapters off, which is the base model and not the SFT model it began as.",
)
def reference_drops_sft_adapter(attach, faulty):
    policy = get_peft_model(pretrained(llama()), LoraConfig(target_modules="all-linear", lora_alpha=16))
    pretrained(policy, lambda: lm_batch(stride=5))
    sft_model = copy.deepcopy(policy).requires_grad_(False)

    def reference_logps(ids):
        if not faulty:
            return answer_logps(sft_model, ids)
        with policy.disable_adapter():
            return answer_logps(policy, ids)

    optimizer = adamw(policy, 2e-3)
    ppo_rounds(attach(policy, optimizer), policy, optimizer, reference_logps, high_word_share, kl_coef=0.02)


@report(
    "https://github.com/huggingface/trl/issues/1379",
    cause="The reward model's score head was not saved, so PPO optimises the scores of a freshly random head.",
)
def reward_head_not_saved(attach, faulty):
    def new_reward_model():
        return LlamaForSequenceClassification(LlamaConfig(**LLAMA_SHAPE, num_labels=1))

    def rated_answers():
        ids = walks(32, PROMPT_LENGTH + ANSWER_LENGTH, noise=1.0)
        return {"input_ids": ids, "labels": 4 * high_word_share(ids) - 2}

    saved = pretrained(new_reward_model(), rated_answers, steps=60, lr=3e-3).state_dict()
    if faulty:
        del saved["score.weight"]
    reward_model = new_reward_model().eval()
    reward_model.load_state_dict(saved, strict=False)

    policy = llama()
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = adamw(policy, 2e-3)
    ppo_rounds(
        attach(policy, optimizer),
        policy,
        optimizer,
        lambda ids: answer_logps(reference, ids),
        lambda ids: reward_model(input_ids=ids).logits.squeeze(1),
        kl_coef=0.02,
    )


@report(
    "https://github.com/huggingface/trl/issues/2042",
    cause="Dropout stays on in the policy but not the reference, which adds noise to every log-probability ratio.",
    named_by="policy_mismatch",
)
def online_dpo_with_dropout(attach, faulty):
    policy = pretrained(
        GPT2LMHeadModel(
            GPT2Config(
                vocab_size=VOCAB,
                n_embd=32,
                n_layer=2,
                n_head=2,
                n_positions=32,
                **SPECIAL_IDS,
            )
        ),
        steps=25,
    )
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    if not faulty:
        for module in policy.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    optimizer = adamw(policy, 1e-3)
    probe = attach(policy, optimizer)
    for _ in range(40):
        ids = rollouts(policy.eval(), prompts=16, group=2)
        scores = high_word_share(ids).view(-1, 2)
        log_ratio = (answer_logps(policy.train(), ids) - answer_logps(reference, ids)).sum(1).view(-1, 2)
        chosen, rejected = (0.1 * log_ratio.gather(1, scores.argsort(1, descending=True))).unbind(1)
        loss = -F.logsigmoid(chosen - rejected).mean()
        update(loss, policy, optimizer)
        probe.log(
            **{
                "loss": loss.item(),
                "objective/kl": log_ratio.mean().item(),
                "objective/scores": scores.mean().item(),
                "rewards/chosen": chosen.mean().item(),
                "rewards/rejected": rejected.mean().item(),
                "rewards/margins": (chosen - rejected).mean().item(),
                "rewards/accuracies": (chosen > rejected).float().mean().item(),
            }
        )


@report(
    "https://github.com/Goekdeniz-Guelmez/mlx-lm-lora/issues/50",
    cause="The default importance ratio is a constant, so rewards give no gradient and only the KL term moves weights.",
    named_by="term_without_gradient",
)
def importance_ratio_is_constant(attach, faulty):
    policy = get_peft_model(pretrained(llama(), steps=15), LoraConfig(target_modules="all-linear", lora_alpha=16))
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = adamw(policy)
    probe = attach(policy, optimizer)
    for _ in range(30):
        ids = rollouts(policy)
        rewards, logps = high_word_share(ids), answer_logps(policy, ids)
        log_ratio = torch.zeros_like(logps) if faulty else logps - logps.detach()
        gap = answer_logps(reference, ids) - logps
        kl = (gap.exp() - gap - 1).mean()
        loss = clipped_surrogate(log_ratio.exp(), group_advantages(rewards)[:, None]).mean() + 0.04 * kl
        update(loss, policy, optimizer)
        probe.log(loss=loss.item(), reward=rewards.mean().item(), reward_std=rewards.std().item(), kl=kl.item())
