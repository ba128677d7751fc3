"""A hand-written GPT and mixture of experts, a tiny Llama, a denoiser, and pieces of their loops."""

import tempfile

import torch
import torch.nn.functional as F
from datasets import Dataset
from diffusers.training_utils import compute_snr
from peft import LoraConfig, inject_adapter_in_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)
from trl import GRPOConfig, GRPOTrainer

PAD, BOS, EOS, UNK = 0, 1, 2, 3
FIRST_WORD, VOCAB = 4, 32
WORDS = VOCAB - FIRST_WORD
IGNORE = -100
SPECIAL_IDS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
LLAMA_SHAPE = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    max_position_embeddings=64,
    **SPECIAL_IDS,
)


# Text


def make_tokenizer():
    names = ["<pad>", "<s>", "</s>", "<unk>"] + [f"w{i}" for i in range(FIRST_WORD, VOCAB)]
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


def spell(ids):
    return " ".join(f"w{int(i)}" for i in ids)


def walks(count, length, stride=1, noise=0.1):
    """Rows of words in which each word lies `stride` after the last, but for an occasional random jump."""
    columns = [torch.randint(WORDS, (count,))]
    for _ in range(length - 1):
        jump = torch.rand(count) < noise
        columns.append(torch.where(jump, torch.randint(WORDS, (count,)), (columns[-1] + stride) % WORDS))
    return torch.stack(columns, 1) + FIRST_WORD


def lm_batch(count=16, length=16, stride=1):
    ids = torch.cat([torch.full((count, 1), BOS), walks(count, length - 1, stride)], 1)
    return {"input_ids": ids, "labels": ids.clone()}


def lm_dataset(count=1024, length=16, stride=1):
    return Dataset.from_dict({key: rows.tolist() for key, rows in lm_batch(count, length, stride).items()})


def documents(count, shortest=4, longest=14, stride=1):
    lengths = torch.randint(shortest, longest + 1, (count,)).tolist()
    return [
        [BOS, *row[:length], EOS] for row, length in zip(walks(count, longest, stride).tolist(), lengths, strict=False)
    ]


def padded(rows, width=None, side="right", value=PAD):
    width = width or max(map(len, rows))
    ids = torch.full((len(rows), width), value)
    mask = torch.zeros_like(ids)
    for i, row in enumerate(rows):
        span = slice(0, len(row)) if side == "right" else slice(width - len(row), width)
        ids[i, span], mask[i, span] = torch.tensor(row), 1
    return ids, mask


def preference_dataset(count=384):
    """The chosen answer carries the prompt's walk on; the rejected one is a jumble."""
    good, bad = walks(count, 8, noise=0.0), walks(count, 5, noise=1.0)
    return Dataset.from_dict(
        {
            "prompt": [spell(row[:3]) for row in good],
            "chosen": [" " + spell(row[3:]) for row in good],
            "rejected": [" " + spell(row) for row in bad],
        }
    )


def prompt_dataset(count=128):
    return Dataset.from_dict({"prompt": [spell(row) for row in walks(count, 3)]})


# Language models


def llama(**changes):
    return LlamaForCausalLM(LlamaConfig(**{**LLAMA_SHAPE, **changes}))


def pretrained(model, batches=lm_batch, steps=40, lr=1e-2):
    """Stands in for downloading a checkpoint that an earlier run produced."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)
    for _ in range(steps):
        update(model(**batches()).loss, model, optimizer)
    return model


class Block(nn.Module):
    def __init__(self, width, feed_forward):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = feed_forward(width)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def dense_mlp(width):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class TinyGPT(nn.Module):
    def __init__(self, feed_forward=dense_mlp, width=32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, width), nn.Embedding(64, width)
        self.blocks = nn.Sequential(Block(width, feed_forward), Block(width, feed_forward))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCAB, bias=False)
        self.initialise()

    def initialise(self):
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=0.02)
            elif isinstance(module, nn.LayerNorm):
                nn.init.ones_(module.weight)
            if getattr(module, "bias", None) is not None:
                nn.init.zeros_(module.bias)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.head(self.norm(self.blocks(x)))


def next_token_loss(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1).float(), ids[:, 1:].flatten())


# Training


def update(loss, model, optimizer):
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def adamw(model, lr=3e-3, **options):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr, **options)


def run_trainer(attach, trainer_class, config_class, settings, prepare=None, **arguments):
    defaults = {
        "max_steps": 50,
        "learning_rate": 5e-3,
        "per_device_train_batch_size": 16,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "seed": torch.initial_seed() % 2**31,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = config_class(output_dir=folder, **{**defaults, **settings})
        trainer = trainer_class(args=config, callbacks=[attach.callback()], **arguments)
        if prepare:
            prepare(trainer)
        trainer.train()


# Reinforcement learning

PROMPT_LENGTH, ANSWER_LENGTH = 3, 5


@torch.no_grad()
def rollouts(model, prompts=4, group=8):
    ids = walks(prompts, PROMPT_LENGTH).repeat_interleave(group, 0)
    for _ in range(ANSWER_LENGTH):
        ids = torch.cat([ids, torch.multinomial(model(input_ids=ids).logits[:, -1].softmax(-1), 1)], 1)
    return ids


def answer_logps(model, ids):
    logits = model(input_ids=ids).logits[:, PROMPT_LENGTH - 1 : -1]
    return logits.log_softmax(-1).gather(-1, ids[:, PROMPT_LENGTH:, None]).squeeze(-1)


def high_word_share(ids):
    """The reward of the toy task: the share of the answer taken from the upper half of the vocabulary."""
    return (ids[:, PROMPT_LENGTH:] >= VOCAB // 2).float().mean(1)


def high_word_reward(completion_ids, **_):
    return [sum(token >= VOCAB // 2 for token in ids) / len(ids) for ids in completion_ids]


def group_advantages(rewards, group=8):
    rewards = rewards.view(-1, group)
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def clipped_surrogate(ratio, advantages):
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


# Diffusion


def pictures(count=32):
    """Flat 4x4 pictures of four kinds, with the kind of each."""
    kinds = torch.randint(4, (count,))
    patterns = torch.cos(torch.outer(kinds + 1.0, torch.arange(16.0)) * 0.7)
    return 0.8 * patterns + 0.05 * torch.randn(count, 16), kinds


class Denoiser(nn.Module):
    def __init__(self, width=64, context=32):
        super().__init__()
        self.pixels, self.time = nn.Linear(16, width), nn.Linear(16, width)
        self.context = nn.Linear(context, width) if context else None
        self.middle, self.out = nn.Linear(width, width), nn.Linear(width, 16)

    def forward(self, noisy, timesteps, context=None):
        angles = torch.outer(timesteps / 1000, torch.arange(1.0, 9.0))
        x = self.pixels(noisy) + self.time(torch.cat([angles.sin(), angles.cos()], 1))
        if self.context is not None:
            x = x + self.context(context)
        return self.out(x + F.silu(self.middle(F.silu(x))))


def noised(schedule, clean):
    noise = torch.randn_like(clean)
    timesteps = torch.randint(schedule.config.num_train_timesteps, (len(clean),))
    return schedule.add_noise(clean, noise, timesteps), noise, timesteps


EXPERTS, TOP_K = 6, 2


class Mixture(nn.Module):
    """Sends each token to the experts that `route` picks."""

    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, EXPERTS, bias=False)
        self.experts = nn.ModuleList(dense_mlp(width) for _ in range(EXPERTS))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, picks = self.route(self.gate(tokens))
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(picks == number)
            out = out.index_add(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return out.view_as(x)


def load_of(picks):
    return torch.bincount(picks.flatten(), minlength=EXPERTS) / picks.numel()


class CarryAuxLoss(torch.autograd.Function):
    """Passes a tensor through, and starts the backward pass of an auxiliary loss when its gradient arrives."""

    @staticmethod
    def forward(ctx, carrier, aux_loss):
        return carrier.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


def train_velocity(attach, schedule, weight_of):
    model = Denoiser(context=0)
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(80):
        clean, _ = pictures(64)
        noisy, noise, timesteps = noised(schedule, clean)
        errors = F.mse_loss(model(noisy, timesteps), schedule.get_velocity(clean, noise, timesteps), reduction="none")
        loss = (errors.mean(1) * weight_of(compute_snr(schedule, timesteps))).mean()
        update(loss, model, optimizer)
        probe.log(train_loss=loss.item())


class TextToPicture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, 32)
        self.text_encoder = nn.ModuleList(Block(32, dense_mlp) for _ in range(2))
        self.unet = Denoiser()
        self.checkpointing = None

    def forward(self, noisy, timesteps, captions):
        x = self.embedding(captions)
        for block in self.text_encoder:
            x = checkpoint(block, x, **self.checkpointing) if self.checkpointing else block(x)
        return self.unet(noisy, timesteps, x[:, -1])


def captioned_loss(model, schedule, new_subjects=True):
    clean, kinds = pictures()
    if new_subjects:
        clean, kinds = clean.roll(3, 1), kinds + 4
    captions = torch.stack([torch.full_like(kinds, BOS), walks(len(kinds), 1)[:, 0], FIRST_WORD + kinds], 1)
    noisy, noise, timesteps = noised(schedule, clean)
    return F.mse_loss(model(noisy, timesteps, captions), noise)


def text_to_picture_with_lora(schedule, targets):
    model = TextToPicture()
    optimizer = adamw(model, 5e-3)
    for _ in range(60):
        update(captioned_loss(model, schedule, new_subjects=False), model, optimizer)
    return inject_adapter_in_model(LoraConfig(r=4, lora_alpha=4, target_modules=targets), model)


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
