"""Reported faults in preference training, reward models and reinforcement learning."""

import copy
import random

import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, LlamaForSequenceClassification, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer
from zoo_reports import report

from reports.language_4.parts import (
    BOS,
    EOS,
    FIRST_WORD,
    IGNORE,
    PAD,
    SEP,
    SPECIAL_IDS,
    UNK,
    VOCAB,
    answer_logps,
    clipped_loss,
    group_advantages,
    grouped_prompts,
    liked_share,
    llama,
    llama_config,
    preference_pairs,
    pretrained_llama,
    roll_out,
    settings,
    text,
    tokenizer,
    update,
)


@report(
    "https://github.com/modelscope/ms-swift/pull/10167",
    cause="The configured loss type is never handed to the loss function, so an IPO run trains with sigmoid DPO.",
)
def configured_loss_type_ignored(attach, faulty):
    model = pretrained_llama(15)
    with settings(DPOConfig, loss_type=["ipo"], beta=0.5, learning_rate=1e-3, per_device_train_batch_size=8) as args:
        trainer = DPOTrainer(
            model=model,
            ref_model=copy.deepcopy(model),
            args=args,
            train_dataset=preference_pairs(),
            processing_class=tokenizer(),
            callbacks=[attach.callback()],
        )
        if faulty:
            trainer.loss_types = ["sigmoid"]
        trainer.train()


@report(
    "https://github.com/YiyangZhou/POVID/issues/11",
    cause="With no separate reference model the reference log-probabilities come from the policy being trained, "
    "so the DPO loss never moves and nothing anchors the policy.",
    named_by="copy_is_the_model",
)
def policy_is_its_own_reference(attach, faulty):
    model = pretrained_llama(15)
    with settings(DPOConfig, learning_rate=1e-3, per_device_train_batch_size=8) as args:
        trainer = DPOTrainer(
            model=model,
            ref_model=copy.deepcopy(model),
            args=args,
            train_dataset=preference_pairs(),
            processing_class=tokenizer(),
            callbacks=[attach.callback()],
        )
        if faulty:
            trainer.ref_model = trainer.model
        trainer.train()


@report(
    "https://github.com/huggingface/trl/issues/937",
    cause="The model's config does not hold the tokenizer's pad id, so the reward is read at the last padding "
    "position and not at the last real token.",
)
def reward_read_from_padding(attach, faulty):
    def answer(liked):
        count = random.randint(3, 14)
        third = 2 * VOCAB // 3
        return text(random.randrange(third if random.random() < liked else FIRST_WORD, VOCAB) for _ in range(count))

    class SetPadId(TrainerCallback):
        """Undoes the trainer's own repair. An unset id is refused nowadays; an unused one picks the same position."""

        def on_train_begin(self, args, state, control, model=None, **_):
            model.config.pad_token_id = UNK if faulty else PAD

    pairs = Dataset.from_list([{"chosen": answer(0.5), "rejected": answer(0.0)} for _ in range(800)])
    model = LlamaForSequenceClassification(llama_config(num_labels=1))
    with settings(RewardConfig, learning_rate=1e-3) as args:
        RewardTrainer(
            model=model,
            args=args,
            train_dataset=pairs,
            processing_class=tokenizer(add_bos=True),
            callbacks=[SetPadId(), attach.callback()],
        ).train()


def few_words():
    return [random.randrange(FIRST_WORD, FIRST_WORD + 8) for _ in range(3)]


def half_trained_copier():
    """A model that has always seen BOS first and has begun to learn to repeat its prompt."""
    config = GPT2Config(
        vocab_size=VOCAB,
        n_positions=16,
        n_embd=32,
        n_layer=1,
        n_head=4,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        **SPECIAL_IDS,
    )
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(200):
        ids = torch.tensor([[BOS, *words, SEP, *words, EOS] for words in (few_words() for _ in range(32))])
        labels = ids.clone()
        labels[:, :5] = IGNORE
        loss = model(input_ids=ids, labels=labels).loss
        update(model, optimizer, loss)
        if loss < 0.5:
            break
    return model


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

    rows = [{"prompt": text([*words, SEP]), "wanted": words} for words in (few_words() for _ in range(128))]
    with settings(
        GRPOConfig,
        max_steps=35,
        per_device_train_batch_size=128,
        num_generations=8,
        max_completion_length=6,
        learning_rate=2e-3,
    ) as args:
        GRPOTrainer(
            model=half_trained_copier(),
            reward_funcs=copied,
            args=args,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer(add_bos=not faulty),
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/PrimeIntellect-ai/prime-rl/pull/2040",
    cause="The baseline is the mean of the raw rewards while the rewards are rescaled by length, "
    "so advantages are not centred and long correct answers are pushed down.",
)
def baseline_from_unshaped_rewards(attach, faulty):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(35):
        ids, _ = roll_out(model, grouped_prompts())
        stops = (ids[:, -5:] == EOS).long()
        mask = stops.cumsum(1) - stops == 0
        lengths = mask.sum(1).float().view(-1, 8)
        correct = (liked_share(ids[:, -5:] * mask) >= 0.4).float().view(-1, 8)
        shaped = correct / (1 + 0.33 * lengths / lengths.mean(1, keepdim=True))
        advantages = (shaped - (correct if faulty else shaped).mean(1, keepdim=True)).flatten()
        logps, entropy = answer_logps(model, ids)
        ratio = (logps - logps.detach()).exp()
        loss = -(ratio * advantages[:, None] * mask).sum() / mask.sum()
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), reward=correct.mean().item(), entropy=entropy, grad_norm=norm)


@report(
    "https://github.com/ServiceNow/PipelineRL/pull/54",
    cause="Only the first rollout of each group enters the mean and deviation that normalise the advantages.",
)
def group_statistics_from_one_rollout(attach, faulty):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(35):
        ids, old_logps = roll_out(model, grouped_prompts())
        rewards = liked_share(ids[:, -5:]).view(-1, 8)
        counted = rewards[:, :1] if faulty else rewards
        spread = counted.std(1, keepdim=True, correction=0)
        advantages = ((rewards - counted.mean(1, keepdim=True)) / (spread + 1e-4)).flatten()
        logps, entropy = answer_logps(model, ids)
        loss, _ = clipped_loss(logps, old_logps, advantages)
        norm = update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            reward=rewards.mean().item(),
            advantage=advantages.mean().item(),
            entropy=entropy,
            grad_norm=norm,
        )


@report(
    "https://github.com/NVIDIA/NeMo-Aligner/issues/46",
    cause="Rollouts are sampled at a custom temperature but PPO's log-probabilities are computed without it, "
    "so the policy being optimised is not the one that made the data.",
    named_by="audit_generation",
)
def logprobs_ignore_sampling_temperature(attach, faulty):
    model = pretrained_llama()
    reference = copy.deepcopy(model).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    sampled_at = 0.6
    scored_at = 1.0 if faulty else sampled_at
    for _ in range(25):
        ids, _ = roll_out(model, grouped_prompts(), temperature=sampled_at)
        with torch.no_grad():
            old_logps, _ = answer_logps(model, ids, temperature=scored_at)
            kl = (old_logps - answer_logps(reference, ids, temperature=scored_at)[0]).sum(1)
        rewards = liked_share(ids[:, -5:])
        advantages = group_advantages(rewards - 0.02 * kl)
        for _ in range(2):
            logps, entropy = answer_logps(model, ids, temperature=scored_at)
            loss, clipped = clipped_loss(logps, old_logps, advantages)
            update(model, optimizer, loss)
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
    model = llama()
    engine = copy.deepcopy(model).eval()
    on_disk = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(35):
        engine.load_state_dict(model.state_dict())
        if faulty:
            engine.load_state_dict(on_disk)
        ids, sampled_logps = roll_out(engine, grouped_prompts())
        rewards = liked_share(ids[:, -5:])
        logps, entropy = answer_logps(model, ids)
        gap = logps.detach() - sampled_logps
        weights = gap.exp().clamp(max=3.0) * group_advantages(rewards)[:, None]
        loss = -((logps - logps.detach()).exp() * weights).mean()
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), reward=rewards.mean().item(), entropy=entropy, grad_norm=norm)
        probe.log(**{"sampling/sampling_logp_difference/mean": gap.abs().mean().item()})


@report(
    "https://github.com/pytorch/torchtitan/pull/3575",
    cause="Gradients are cleared at the start of every micro-batch, so only the last one reaches the optimizer.",
    named_by="grads_discarded",
)
def only_last_micro_batch_counts(attach, faulty):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(30):
        ids, old_logps = roll_out(model, grouped_prompts())
        rewards = liked_share(ids[:, -5:])
        total = 0.0
        for part, old, advantages in zip(
            ids.chunk(4), old_logps.chunk(4), group_advantages(rewards).chunk(4), strict=False
        ):
            if faulty:
                optimizer.zero_grad()
            loss = clipped_loss(answer_logps(model, part)[0], old, advantages)[0] / 4
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not faulty:
            optimizer.zero_grad()
        probe.log(loss=total, reward=rewards.mean().item(), grad_norm=norm.item())
