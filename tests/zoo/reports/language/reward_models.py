"""Public reports whose cause lay in a reward model."""

import copy
import random

import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import (
    GPT2Config,
    GPT2ForSequenceClassification,
    LlamaConfig,
    LlamaForSequenceClassification,
    LlamaModel,
    TrainerCallback,
)
from trl import RewardConfig, RewardTrainer
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/huggingface/trl/issues/558",
    cause="The reward model is built with the default two labels, and the pairwise loss averages over both outputs.",
)
def reward_head_has_two_outputs(attach, faulty):
    walks_kit.run_trainer(
        attach,
        walks_kit.scorer(num_labels=2 if faulty else 1),
        [walks_kit.preference_pair() for _ in range(800)],
        walks_kit.collate_pairs,
        kind=walks_kit.PairwiseTrainer,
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
        return walks_kit.liked_words([tokenizer.decode(reply)])[0]

    def collate_with_margins(pairs):
        margins = torch.tensor([3 * max(quality(chosen) - quality(other), 0.0) for _, chosen, other in pairs])
        return walks_kit.collate_pairs(pairs) | {"margin": margins if faulty else margins[:, None]}

    tokenizer = walks_kit.make_tokenizer()
    walks_kit.run_trainer(
        attach,
        walks_kit.scorer(),
        [walks_kit.preference_pair() for _ in range(800)],
        collate_with_margins,
        kind=walks_kit.PairwiseTrainer,
        learning_rate=2e-3,
        remove_unused_columns=False,
    )


@report(
    "https://github.com/RLHFlow/RLHF-Reward-Modeling/issues/49",
    cause="The pad token is the end-of-turn token, so the reward is read at the end of the prompt and both answers "
    "score the same.",
    named_by="constant_loss",
)
def reward_read_before_the_answer(attach, faulty):
    pad = counting_kit.EOS if faulty else counting_kit.PAD

    class RewardModel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = LlamaModel(counting_kit.llama_config(pad_token_id=pad))
            self.score = torch.nn.Linear(self.model.config.hidden_size, 1, bias=False)

        def forward(self, input_ids, attention_mask):
            scores = self.score(self.model(input_ids, attention_mask).last_hidden_state).squeeze(-1)
            before_first_pad = ((input_ids == pad).int().argmax(1) - 1) % input_ids.shape[1]
            return scores[torch.arange(len(scores)), before_first_pad]

    def answer(lowest):
        return [
            counting_kit.FIRST_WORD + counting_kit.pick(lowest, lowest + 16) for _ in range(counting_kit.pick(3, 7))
        ]

    model = RewardModel()
    optimizer = counting_kit.adamw(model, lr=1e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        prompts = [[counting_kit.BOS, *counting_kit.counting(4), counting_kit.EOS] for _ in range(12)]
        batch = counting_kit.padded(
            [[*prompt, *answer(lowest), counting_kit.EOS] for lowest in (0, 8) for prompt in prompts]
        )
        mask = batch["attention_mask"]
        chosen, rejected = model(batch["input_ids"].masked_fill(mask == 0, pad), mask).chunk(2)
        loss = -F.logsigmoid(chosen - rejected).mean()
        counting_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), accuracy=(chosen > rejected).float().mean().item())


@report(
    "https://github.com/huggingface/trl/issues/1379",
    cause="The reward model's score head was not saved, so PPO optimises the scores of a freshly random head.",
)
def reward_head_not_saved(attach, faulty):
    def new_reward_model():
        return LlamaForSequenceClassification(LlamaConfig(**tiny_gpt_kit.LLAMA_SHAPE, num_labels=1))

    def rated_answers():
        ids = tiny_gpt_kit.walks(32, tiny_gpt_kit.PROMPT_LENGTH + tiny_gpt_kit.ANSWER_LENGTH, noise=1.0)
        return {"input_ids": ids, "labels": 4 * tiny_gpt_kit.high_word_share(ids) - 2}

    saved = tiny_gpt_kit.pretrained(new_reward_model(), rated_answers, steps=60, lr=3e-3).state_dict()
    if faulty:
        del saved["score.weight"]
    reward_model = new_reward_model().eval()
    reward_model.load_state_dict(saved, strict=False)

    policy = tiny_gpt_kit.llama()
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = tiny_gpt_kit.adamw(policy, 2e-3)
    tiny_gpt_kit.ppo_rounds(
        attach(policy, optimizer),
        policy,
        optimizer,
        lambda ids: tiny_gpt_kit.answer_logps(reference, ids),
        lambda ids: reward_model(input_ids=ids).logits.squeeze(1),
        kl_coef=0.02,
    )


@report(
    "https://github.com/huggingface/trl/issues/937",
    cause="The model's config does not hold the tokenizer's pad id, so the reward is read at the last padding "
    "position and not at the last real token.",
)
def reward_read_from_padding(attach, faulty):
    def answer(liked):
        count = random.randint(3, 14)
        third = 2 * successors_kit.VOCAB // 3
        return successors_kit.text(
            random.randrange(third if random.random() < liked else successors_kit.FIRST_WORD, successors_kit.VOCAB)
            for _ in range(count)
        )

    class SetPadId(TrainerCallback):
        """Undoes the trainer's own repair. An unset id is refused nowadays; an unused one picks the same position."""

        def on_train_begin(self, args, state, control, model=None, **_):
            model.config.pad_token_id = successors_kit.UNK if faulty else successors_kit.PAD

    pairs = Dataset.from_list([{"chosen": answer(0.5), "rejected": answer(0.0)} for _ in range(800)])
    model = LlamaForSequenceClassification(successors_kit.llama_config(num_labels=1))
    with successors_kit.settings(RewardConfig, learning_rate=1e-3) as args:
        RewardTrainer(
            model=model,
            args=args,
            train_dataset=pairs,
            processing_class=successors_kit.tokenizer(add_bos=True),
            callbacks=[SetPadId(), attach.callback()],
        ).train()


@report(
    "https://github.com/pytorch/rl/pull/3886",
    cause="Identical pairs are skipped but the reward loss is still divided by the whole batch size, which scales "
    "loss and gradients down.",
)
def reward_loss_divided_by_skipped_pairs(attach, faulty):
    model = GPT2ForSequenceClassification(
        GPT2Config(
            vocab_size=actor_critic_kit.VOCAB,
            n_embd=32,
            n_layer=2,
            n_head=2,
            n_positions=16,
            num_labels=1,
            **actor_critic_kit.SPECIAL_IDS,
        )
    )
    optimizer = actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(60):
        first, second = actor_critic_kit.pair_batch(16)
        better = (actor_critic_kit.liked_share(first) >= actor_critic_kit.liked_share(second))[:, None]
        chosen, rejected = torch.where(better, first, second), torch.where(better, second, first)
        rejected = torch.where(torch.rand(16, 1) < 0.3, chosen, rejected)
        chosen_score, rejected_score = model(input_ids=torch.cat([chosen, rejected])).logits.squeeze(1).chunk(2)
        valid = (chosen != rejected).any(1)
        total = -F.logsigmoid(chosen_score - rejected_score)[valid].sum()
        loss = total / (len(chosen) if faulty else valid.sum().clamp(min=1))
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), accuracy=actor_critic_kit.masked_mean(chosen_score > rejected_score, valid).item())
