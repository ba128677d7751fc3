"""Preference tuning, reward models and reinforcement learning."""

import copy
import tempfile

import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import LlamaModel
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from zoo_reports import report

from reports.language_2.parts import (
    BOS,
    EOS,
    FIRST_WORD,
    PAD,
    adamw,
    clipped_policy_loss,
    counting,
    group_advantages,
    llama,
    llama_config,
    low_word_reward,
    low_word_share,
    make_tokenizer,
    padded,
    pick,
    preference_dataset,
    preference_pair,
    pretrained,
    prompt_batch,
    prompt_dataset,
    run_trainer,
    sample,
    token_logps,
    update,
    with_lora,
)

ANSWER = 5  # tokens in a sampled completion


@report(
    "https://github.com/huggingface/trl/issues/1627",
    cause="DPO's beta is zero, which makes the loss a constant with no gradient.",
    named_by="constant_loss",
)
def dpo_beta_of_zero(attach, faulty):
    model = llama()
    parts = {
        "model": model,
        "ref_model": copy.deepcopy(model),
        "train_dataset": preference_dataset(),
        "processing_class": make_tokenizer(),
    }
    run_trainer(attach, parts, DPOTrainer, DPOConfig, beta=0.0 if faulty else 0.1, max_steps=40)


@report(
    "https://github.com/fw-ai/cookbook/pull/388",
    cause="The shifted log-probabilities are sliced one place late, so DPO never sees the first token of an answer.",
    named_by="prompt_mask_misplaced",
)
def dpo_skips_first_answer_token(attach, faulty):
    model = llama()
    reference = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    answer_start = 4
    first_column = answer_start if faulty else answer_start - 1
    for _ in range(50):
        pairs = [preference_pair(answer_length=1) for _ in range(16)]
        chosen = [[BOS, *prompt, *good, EOS] for prompt, good, _ in pairs]
        rejected = [[BOS, *prompt, *bad, EOS] for prompt, _, bad in pairs]
        ids = torch.tensor(chosen + rejected)
        log_ratios = (token_logps(model, ids) - token_logps(reference, ids))[:, first_column:].sum(1)
        good, bad = (0.1 * log_ratios).chunk(2)
        loss = -F.logsigmoid(good - bad).mean()
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), margin=(good - bad).mean().item(), accuracy=(good > bad).float().mean().item())


@report(
    "https://github.com/RLHFlow/RLHF-Reward-Modeling/issues/49",
    cause="The pad token is the end-of-turn token, so the reward is read at the end of the prompt and both answers "
    "score the same.",
    named_by="constant_loss",
)
def reward_read_before_the_answer(attach, faulty):
    pad = EOS if faulty else PAD

    class RewardModel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = LlamaModel(llama_config(pad_token_id=pad))
            self.score = torch.nn.Linear(self.model.config.hidden_size, 1, bias=False)

        def forward(self, input_ids, attention_mask):
            scores = self.score(self.model(input_ids, attention_mask).last_hidden_state).squeeze(-1)
            before_first_pad = ((input_ids == pad).int().argmax(1) - 1) % input_ids.shape[1]
            return scores[torch.arange(len(scores)), before_first_pad]

    def answer(lowest):
        return [FIRST_WORD + pick(lowest, lowest + 16) for _ in range(pick(3, 7))]

    model = RewardModel()
    optimizer = adamw(model, lr=1e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        prompts = [[BOS, *counting(4), EOS] for _ in range(12)]
        batch = padded([[*prompt, *answer(lowest), EOS] for lowest in (0, 8) for prompt in prompts])
        mask = batch["attention_mask"]
        chosen, rejected = model(batch["input_ids"].masked_fill(mask == 0, pad), mask).chunk(2)
        loss = -F.logsigmoid(chosen - rejected).mean()
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), accuracy=(chosen > rejected).float().mean().item())


def train_against_reference(attach, sampling, scoring_temperature=1.0, kl_weight=0.05):
    """Clipped policy gradient with the KL penalty folded into the reward, two passes over each rollout."""
    model = pretrained(steps=20)
    reference = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = adamw(model, lr=2e-3)
    probe = attach(model, optimizer)

    def answer_logps(network, ids):
        return token_logps(network, ids, temperature=scoring_temperature)[:, -ANSWER:]

    for _ in range(30):
        ids, _ = sample(model, prompt_batch(8).repeat_interleave(4, 0), ANSWER, **sampling)
        with torch.no_grad():
            old_logps = answer_logps(model, ids)
            kl = (old_logps - answer_logps(reference, ids)).sum(1)
        scores = low_word_share(ids[:, -ANSWER:])
        advantages = group_advantages(scores - kl_weight * kl, 4)[:, None]
        for _ in range(2):
            loss = clipped_policy_loss(answer_logps(model, ids), old_logps, advantages)
            update(model, optimizer, loss)
            probe.log(policy_loss=loss.item(), reward=scores.mean().item(), kl=kl.mean().item())


@report(
    "https://github.com/OpenRLHF/OpenRLHF/pull/853",
    cause="Rollouts are sampled at a temperature that the log-probabilities for the loss and the KL leave out.",
    named_by="audit_generation",
)
def logprobs_ignore_sampling_temperature(attach, faulty):
    train_against_reference(attach, {"temperature": 0.6}, scoring_temperature=1.0 if faulty else 0.6)


@report(
    "https://github.com/huggingface/trl/issues/235",
    cause="Rollouts use top-k sampling but are scored as draws from the full policy, which biases the KL penalty.",
)
def truncated_sampling_biases_the_kl_penalty(attach, faulty):
    train_against_reference(attach, {"top_k": 3 if faulty else None}, kl_weight=0.2)


@report(
    "https://github.com/verl-project/verl/issues/7495",
    cause="The weight sync leaves the LoRA tensors out, so rollouts keep coming from the initial policy.",
    named_by="policy_mismatch copy_stale",
)
def rollout_engine_never_gets_the_adapter(attach, faulty):
    model = with_lora(pretrained(steps=20))
    engine = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = adamw(model, lr=5e-3)
    probe = attach(model, optimizer)
    for _ in range(40):
        payload = {name: value for name, value in model.state_dict().items() if not (faulty and "lora_" in name)}
        engine.load_state_dict(payload, strict=False)
        ids, rollout_logps = sample(engine, prompt_batch(6).repeat_interleave(6, 0), ANSWER)
        rewards = low_word_share(ids[:, -ANSWER:])
        logps = token_logps(model, ids)[:, -ANSWER:]
        loss = clipped_policy_loss(logps, logps.detach(), group_advantages(rewards, 6)[:, None])
        probe.log(
            **{
                "actor/grad_norm": update(model, optimizer, loss),
                "actor/pg_loss": loss.item(),
                "critic/rewards/mean": rewards.mean().item(),
                "rollout_corr/kl": (rollout_logps - logps).mean().item(),
            }
        )


@report(
    "https://github.com/THUDM/slime/issues/1414",
    cause="With uneven groups the rewards are normalised over the whole batch, so advantages reflect how easy the "
    "prompt is.",
)
def uneven_groups_share_one_baseline(attach, faulty):
    model = llama()
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(40):
        sizes = [pick(3, 6) for _ in range(6)]  # some rollouts were aborted
        ids, _ = sample(model, prompt_batch(6).repeat_interleave(torch.tensor(sizes), 0), ANSWER)
        easy_prompt = (ids[:, 1] % 2).float()
        rewards = easy_prompt + low_word_share(ids[:, -ANSWER:])
        groups = [rewards] if faulty else rewards.split(sizes)
        advantages = torch.cat([group_advantages(group, len(group)) for group in groups])
        logps = token_logps(model, ids)[:, -ANSWER:]
        loss = clipped_policy_loss(logps, logps.detach(), advantages[:, None])
        probe.log(loss=loss.item(), reward=rewards.mean().item(), grad_norm=update(model, optimizer, loss))


@report(
    "https://github.com/huggingface/trl/issues/6700",
    cause="The adapter is loaded without is_trainable=True, so GRPO runs with nothing to optimise.",
)
def grpo_continues_from_a_frozen_adapter(attach, faulty):
    base = pretrained(steps=20)
    with tempfile.TemporaryDirectory() as folder:
        with_lora(copy.deepcopy(base)).save_pretrained(folder, save_embedding_layers=False)
        model = PeftModel.from_pretrained(base, folder, is_trainable=not faulty)
    parts = {
        "model": model,
        "reward_funcs": low_word_reward,
        "train_dataset": prompt_dataset(),
        "processing_class": make_tokenizer(),
    }
    run_trainer(
        attach,
        parts,
        GRPOTrainer,
        GRPOConfig,
        max_steps=20,
        beta=0.01,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=ANSWER,
        learning_rate=1e-2,
        gradient_checkpointing=True,
    )


@report(
    "https://github.com/jsboige/CoursIA/issues/10603",
    cause="With two generations per prompt and a rare binary reward, most groups tie and give no gradient.",
)
def grpo_groups_of_two(attach, faulty):
    def solved(completion_ids, **_):
        return [float(share >= 0.6) for share in low_word_reward(completion_ids)]

    parts = {
        "model": llama(),
        "reward_funcs": solved,
        "train_dataset": prompt_dataset(),
        "processing_class": make_tokenizer(),
    }
    group = 2 if faulty else 8
    run_trainer(
        attach,
        parts,
        GRPOTrainer,
        GRPOConfig,
        max_steps=45,
        per_device_train_batch_size=group,
        num_generations=group,
        max_completion_length=ANSWER,
    )
