"""A tiny Llama and Mixtral on random walks over 26 words, a tiny UNet, and pieces of their loops."""

import tempfile
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from datasets import Dataset
from diffusers import UNet2DModel
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    MixtralConfig,
    MixtralForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)
from trl import GRPOConfig, GRPOTrainer

PAD, BOS, EOS, UNK, ANSWER, STOP, FIRST_WORD = range(7)
WORDS = 26
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "answer", "."] + [f"w{i}" for i in range(WORDS)]
VOCAB = len(TOKENS)
IGNORE = -100
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


# Language models and their data


def make_tokenizer(adds_bos=False, pad_token="<pad>"):
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(TOKENS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token=pad_token,
        model_input_names=["input_ids", "attention_mask"],
    )


def llama(**changes):
    return LlamaForCausalLM(LlamaConfig(**SIZES | changes))


def scorer(num_labels=1):
    return LlamaForSequenceClassification(LlamaConfig(**SIZES, num_labels=num_labels))


def mixtral(**changes):
    return MixtralForCausalLM(MixtralConfig(**SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2} | changes))


def between(low, high):
    return int(torch.randint(low, high + 1, ()))


def walks(rows, length, stride=1):
    """Rows of words in which each word is mostly `stride` places after the one before."""
    moves = torch.where(torch.rand(rows, length) < 0.8, stride, torch.randint(WORDS, (rows, length)))
    return (torch.randint(WORDS, (rows, 1)) + moves.cumsum(1)) % WORDS + FIRST_WORD


def phrase(low, high, stride=1):
    return walks(1, between(low, high), stride)[0].tolist()


def sentence(low=4, high=12, stride=1):
    return [BOS, *phrase(low, high, stride), STOP, EOS]


def spell(ids):
    return " ".join(TOKENS[i] for i in ids)


def pad(rows, value=PAD):
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])


def collate(rows):
    return {
        "input_ids": pad(rows),
        "attention_mask": pad([[1] * len(row) for row in rows], 0),
        "labels": pad(rows, IGNORE),
    }


def collate_examples(examples):
    return collate([example["input_ids"] for example in examples])


def sentence_batch(size=16, **options):
    return collate([sentence(**options) for _ in range(size)])


def sentence_dataset(size=800, **options):
    return Dataset.from_dict({"input_ids": [sentence(**options) for _ in range(size)]})


def update(model, optimizer, loss, max_norm=1.0):
    """One ordinary optimizer step; returns the gradient norm before clipping."""
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def pretrained(model=None, steps=40, **options):
    """Stands in for a downloaded checkpoint."""
    model = llama() if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
    for _ in range(steps):
        update(model, optimizer, model(**sentence_batch(**options)).loss)
    return model


def fit_language_model(attach, model, next_batch, steps=60, lr=3e-3):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    probe = attach(model, optimizer)
    for _ in range(steps):
        loss = model(**next_batch()).loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@contextmanager
def arguments(kind=TrainingArguments, **changes):
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": 50,
            "per_device_train_batch_size": 16,
            "learning_rate": 4e-3,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "disable_tqdm": True,
            "seed": torch.initial_seed() % 2**31,
        }
        yield kind(**settings | changes)


def run_trainer(attach, model, dataset, collator=collate_examples, kind=Trainer, **changes):
    with arguments(**changes) as args:
        kind(
            model=model, args=args, train_dataset=dataset, data_collator=collator, callbacks=[attach.callback()]
        ).train()


# Preferences and reinforcement learning


def preference_pair():
    """A prompt and two replies: the chosen one mostly uses the first half of the words."""

    def reply(liked_share):
        length = between(3, 6)
        disliked = torch.rand(length) > liked_share
        return [*(FIRST_WORD + torch.randint(WORDS // 2, (length,)) + disliked * (WORDS // 2)).tolist(), STOP, EOS]

    return [BOS, *phrase(3, 6)], reply(0.75), reply(0.25)


def pair_batch(pairs):
    """All chosen rows, then all rejected rows."""
    return collate([prompt + chosen for prompt, chosen, _ in pairs] + [prompt + other for prompt, _, other in pairs])


def token_logps(model, input_ids, attention_mask=None, temperature=1.0):
    logits = model(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1] / temperature
    return logits.log_softmax(-1).gather(-1, input_ids[:, 1:, None]).squeeze(-1)


def reply_logps(model, batch, prompt_lengths):
    mask = batch["attention_mask"].clone()
    for row, length in zip(mask, prompt_lengths, strict=False):
        row[:length] = 0
    return (token_logps(model, batch["input_ids"], batch["attention_mask"]) * mask[:, 1:]).sum(1)


def dpo_loss(policy_logps, reference_logps, beta=0.1):
    chosen, rejected = (beta * (policy_logps - reference_logps)).chunk(2)
    loss = -F.logsigmoid(chosen - rejected).mean()
    return loss, {
        "loss": loss.item(),
        "rewards/chosen": chosen.mean().item(),
        "rewards/rejected": rejected.mean().item(),
        "rewards/margins": (chosen - rejected).mean().item(),
        "rewards/accuracies": (chosen > rejected).float().mean().item(),
    }


@torch.no_grad()
def rollout(model, prompts=4, group=8, length=6, temperature=1.0):
    """Samples replies; returns the rows, the sampler's log-probabilities and rewards of shape (prompts, group)."""
    ids = torch.cat([torch.full((prompts, 1), BOS), walks(prompts, 3)], 1).repeat_interleave(group, 0)
    logps = []
    for _ in range(length):
        scores = (model(input_ids=ids).logits[:, -1] / temperature).log_softmax(-1)
        token = torch.multinomial(scores.exp(), 1)
        logps.append(scores.gather(1, token))
        ids = torch.cat([ids, token], 1)
    reply = ids[:, -length:]
    liked = (reply >= FIRST_WORD) & (reply < FIRST_WORD + WORDS // 2)
    return ids, torch.cat(logps, 1), liked.float().mean(1).view(prompts, group)


def group_advantages(rewards):
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)


def clipped_loss(logps, old_logps, advantages, epsilon=0.2):
    ratio = (logps - old_logps).exp()
    plain, clipped = -ratio * advantages, -ratio.clamp(1 - epsilon, 1 + epsilon) * advantages
    return torch.maximum(plain, clipped).mean(), (clipped > plain).float().mean().item()


def liked_words(completions, **_):
    liked = set(TOKENS[FIRST_WORD : FIRST_WORD + WORDS // 2])
    return [sum(word in liked for word in text.split()) / max(len(text.split()), 1) for text in completions]


def prompt_dataset(size=200):
    return Dataset.from_dict({"prompt": [spell([BOS, *phrase(2, 4)]) for _ in range(size)]})


# Diffusion


def pictures(count, kinds=None):
    """Striped 8x8 pictures in [-1, 1]; `kinds` (0 to 3) picks the stripes."""
    line = torch.arange(8.0)
    wide, narrow = torch.sin(line * 0.8).expand(8, 8), torch.cos(line * 1.6).expand(8, 8)
    kinds = torch.randint(4, (count,)) if kinds is None else kinds
    return torch.stack([wide, wide.T, narrow, narrow.T])[kinds, None] * (0.6 + 0.4 * torch.rand(count, 1, 1, 1))


def unet():
    return UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16,),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        add_attention=False,
    )


def noised(scheduler, clean):
    noise = torch.randn_like(clean)
    timesteps = torch.randint(scheduler.config.num_train_timesteps, (len(clean),))
    return scheduler.add_noise(clean, noise, timesteps), noise, timesteps


class Denoiser(nn.Module):
    """Predicts the clean picture from a noisy one, its timestep and an optional context vector."""

    def __init__(self, width=64, context=0):
        super().__init__()
        self.enter = nn.Linear(64 + 1 + context, width)
        self.middle = nn.Linear(width, width)
        self.leave = nn.Linear(width, 64)

    def forward(self, noisy, timesteps, *context):
        hidden = F.silu(self.enter(torch.cat([noisy.flatten(1), timesteps[:, None] / 1000, *context], 1)))
        return self.leave(hidden + F.silu(self.middle(hidden))).view_as(noisy)


def balance_loss(router_logits, top_k):
    probabilities = router_logits.softmax(-1)
    experts = probabilities.shape[-1]
    share = F.one_hot(probabilities.topk(top_k).indices, experts).float().mean((0, 1))
    return experts * (share * probabilities.mean(0)).sum()


class TopOneExperts(nn.Module):
    def __init__(self, renormalize, width=32, experts=4):
        super().__init__()
        self.renormalize = renormalize
        self.gate = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)) for _ in range(experts)
        )

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        logits = self.gate(tokens)
        weight, choice = logits.softmax(-1).topk(1)
        if self.renormalize:
            weight = weight / (weight.sum(-1, keepdim=True) + 1e-20)
        self.aux_loss = balance_loss(logits, top_k=1)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            routed = choice[:, 0] == number
            mixed[routed] = weight[routed] * expert(tokens[routed])
        return mixed.view_as(hidden)


def pretrained_denoiser(scheduler, kinds, contexts=None):
    """A denoiser that knows the first `kinds` kinds of picture."""
    model = Denoiser(context=0 if contexts is None else contexts.shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(200):
        drawn = torch.randint(kinds, (32,))
        clean = pictures(32, drawn)
        noisy, _, timesteps = noised(scheduler, clean)
        context = [] if contexts is None else [contexts[drawn]]
        update(model, optimizer, F.mse_loss(model(noisy, timesteps, *context), clean))
    return model.requires_grad_(False)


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


def materialized(checkpoint, **changes):
    """Builds on the meta device, allocates (as zeroed memory, to be repeatable) and loads the checkpoint."""
    with torch.device("meta"):
        model = llama(**changes)
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.zero_()
    model.load_state_dict(checkpoint)
    return model


def restore_rotary_table(model):
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
