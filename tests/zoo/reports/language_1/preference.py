"""Faults of preference tuning, reward modelling and reinforcement learning."""

import copy

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import GPT2Config, GPT2LMHeadModel, Trainer
from trl import GRPOConfig, GRPOTrainer
from zoo_reports import report

from reports.language_1.parts import (
    BOS,
    EOS,
    PAD,
    VOCAB,
    arguments,
    clipped_loss,
    dpo_loss,
    group_advantages,
    liked_words,
    make_tokenizer,
    pair_batch,
    preference_pair,
    pretrained,
    prompt_dataset,
    reply_logps,
    rollout,
    run_trainer,
    scorer,
    token_logps,
    update,
)


@report(
    "https://github.com/OpenRLHF/OpenRLHF/issues/294",
    cause="Prompt lengths cover only the chosen half of the batch, so rejected rows keep their prompts in the loss.",
    named_by="prompt_mask_misplaced",
)
def rejected_prompts_not_masked(attach, faulty):
    policy = pretrained()
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    probe = attach(policy, optimizer)
    for _ in range(50):
        pairs = [preference_pair() for _ in range(8)]
        batch = pair_batch(pairs)
        lengths = [len(prompt) for prompt, _, _ in pairs] * (1 if faulty else 2)
        loss, metrics = dpo_loss(reply_logps(policy, batch, lengths), reply_logps(reference, batch, lengths))
        update(policy, optimizer, loss)
        probe.log(**metrics)


@report(
    "https://github.com/huggingface/trl/issues/1962",
    cause="Precomputed reference scores are skipped by a wrong condition, so the live policy is its own reference.",
    named_by="constant_loss",
)
def precomputed_reference_ignored(attach, faulty):
    policy = pretrained()
    rpo_alpha = None
    prepared = []
    with torch.no_grad():
        for _ in range(50):
            pairs = [preference_pair() for _ in range(8)]
            batch, lengths = pair_batch(pairs), [len(prompt) for prompt, _, _ in pairs] * 2
            prepared.append((batch, lengths, reply_logps(policy, batch, lengths)))
    use_stored = rpo_alpha is not None if faulty else True
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    probe = attach(policy, optimizer)
    for batch, lengths, stored in prepared:
        policy_logps = reply_logps(policy, batch, lengths)
        with torch.no_grad():
            reference_logps = stored if use_stored else reply_logps(policy, batch, lengths)
        loss, metrics = dpo_loss(policy_logps, reference_logps)
        update(policy, optimizer, loss)
        probe.log(**metrics)


class PairwiseTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        chosen, rejected = outputs.logits.chunk(2)
        loss = -F.logsigmoid(chosen - rejected - inputs.get("margin", 0.0)).mean()
        return (loss, outputs) if return_outputs else loss


def collate_pairs(pairs):
    batch = pair_batch(pairs)
    del batch["labels"]
    return batch


@report(
    "https://github.com/huggingface/trl/issues/558",
    cause="The reward model is built with the default two labels, and the pairwise loss averages over both outputs.",
)
def reward_head_has_two_outputs(attach, faulty):
    run_trainer(
        attach,
        scorer(num_labels=2 if faulty else 1),
        [preference_pair() for _ in range(800)],
        collate_pairs,
        kind=PairwiseTrainer,
        learning_rate=1e-3,
        remove_unused_columns=False,
    )


@report(
    "https://github.com/modelscope/ms-swift/pull/9927",
    cause="Margins of shape (B,) are subtracted from rewards of shape (B, 1), so every pair meets every margin.",
    named_by="loss_broadcast",
)
def margins_broadcast_across_pairs(attach, faulty):
    def quality(reply):
        return liked_words([tokenizer.decode(reply)])[0]

    def collate_with_margins(pairs):
        margins = torch.tensor([3 * max(quality(chosen) - quality(other), 0.0) for _, chosen, other in pairs])
        return collate_pairs(pairs) | {"margin": margins if faulty else margins[:, None]}

    tokenizer = make_tokenizer()
    run_trainer(
        attach,
        scorer(),
        [preference_pair() for _ in range(800)],
        collate_with_margins,
        kind=PairwiseTrainer,
        learning_rate=2e-3,
        remove_unused_columns=False,
    )


@report(
    "https://github.com/hiyouga/EasyR1/issues/585",
    cause="The pass@k estimator rewrites only each group's best score and leaves raw rewards as the other advantages.",
)
def pass_at_k_keeps_raw_scores(attach, faulty):
    policy = pretrained(steps=15)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-3)
    probe = attach(policy, optimizer)
    for _ in range(40):
        ids, old_logps, rewards = rollout(policy, prompts=8, group=4)
        top = rewards.topk(2, dim=1)
        lead = (top.values[:, :1] - top.values[:, 1:]) / (rewards.std(1, keepdim=True) + 1e-6)
        advantages = (rewards if faulty else torch.zeros_like(rewards)).scatter(1, top.indices[:, :1], lead)
        loss, _ = clipped_loss(token_logps(policy, ids)[:, -6:], old_logps, advantages.view(-1, 1))
        norm = update(policy, optimizer, loss)
        probe.log(
            pg_loss=loss.item(), grad_norm=norm, reward=rewards.mean().item(), advantages_mean=advantages.mean().item()
        )


@report(
    "https://github.com/modelscope/ms-swift/pull/8427",
    cause="The sampler divides logits by the temperature and the training pass does not, so the ratios are off.",
    named_by="audit_generation",
)
def training_logits_ignore_temperature(attach, faulty):
    temperature = 0.6
    policy = pretrained(steps=25)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    probe = attach(policy, optimizer)
    for _ in range(35):
        ids, sampler_logps, rewards = rollout(policy, temperature=temperature)
        logps = token_logps(policy, ids, temperature=1.0 if faulty else temperature)[:, -6:]
        importance = (logps.detach() - sampler_logps).exp().clamp(max=2.0)
        loss, _ = clipped_loss(logps, logps.detach(), importance * group_advantages(rewards))
        norm = update(policy, optimizer, loss)
        probe.log(
            loss=loss.item(), grad_norm=norm, reward=rewards.mean().item(), reward_std=rewards.std(1).mean().item()
        )


@report(
    "https://github.com/modelscope/ms-swift/issues/9855",
    cause="The rollout engine receives the adapter but does not apply it, so replies always come from the base model.",
    named_by="audit_generation",
)
def rollouts_ignore_the_adapter(attach, faulty):
    policy = get_peft_model(pretrained(steps=15), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    engine = copy.deepcopy(policy).eval()
    if faulty:
        engine.base_model.disable_adapter_layers()
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], lr=3e-3)
    probe = attach(policy, optimizer)
    for _ in range(30):
        set_peft_model_state_dict(engine, get_peft_model_state_dict(policy, save_embedding_layers=False))
        ids, _, rewards = rollout(engine)
        logps = token_logps(policy, ids)[:, -6:]
        loss, _ = clipped_loss(logps, logps.detach(), group_advantages(rewards))
        norm = update(policy, optimizer, loss)
        probe.log(
            loss=loss.item(), grad_norm=norm, reward=rewards.mean().item(), reward_std=rewards.std(1).mean().item()
        )


def run_grpo(attach, model, kind=GRPOTrainer, **changes):
    settings = {
        "max_steps": 24,
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": 8,
        "learning_rate": 2e-3,
    }
    with arguments(GRPOConfig, **settings | changes) as args:
        kind(
            model=model,
            args=args,
            reward_funcs=liked_words,
            train_dataset=prompt_dataset(),
            processing_class=make_tokenizer(),
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/huggingface/trl/pull/3234",
    cause="Dropout stays on during GRPO, so log-probabilities do not repeat and ratios are not one when on policy.",
    named_by="policy_mismatch",
)
def dropout_left_on_in_grpo(attach, faulty):
    config = GPT2Config(
        vocab_size=VOCAB,
        n_positions=64,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=BOS,
        eos_token_id=EOS,
        pad_token_id=PAD,
    )
    run_grpo(
        attach,
        pretrained(GPT2LMHeadModel(config), steps=30),
        disable_dropout=not faulty,
        num_iterations=2,
        max_steps=30,
    )


@report(
    "https://github.com/huggingface/trl/issues/6369",
    cause="Truncated replies are masked out of the loss but still counted in its denominator, which dilutes it.",
)
def truncated_replies_dilute_the_loss(attach, faulty):
    class CountingTrainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            counted = batch["completion_ids"] != PAD if faulty else batch["completion_mask"]
            batch["num_items_in_batch"] = counted.sum().clamp(min=1)
            return batch

    run_grpo(attach, pretrained(low=3, high=8), CountingTrainer, loss_type="dapo", mask_truncated_completions=True)
