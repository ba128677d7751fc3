"""A tiny Llama on words that each have a successor, a sparse block, a tiny UNet, and pieces of their loops."""

import random
import tempfile
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from datasets import Dataset
from diffusers import UNet2DModel
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

NAMES = ["<pad>", "<bos>", "<eos>", "<unk>", "<sep>"] + [f"w{number}" for number in range(43)]
PAD, BOS, EOS, UNK, SEP, FIRST_WORD = range(6)
VOCAB = len(NAMES)
WORDS = VOCAB - FIRST_WORD
IGNORE = -100
SPECIAL_IDS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}


def tokenizer(add_bos=False, pad_token="<pad>"):
    core = Tokenizer(models.WordLevel({name: number for number, name in enumerate(NAMES)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if add_bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", unk_token="<unk>", pad_token=pad_token
    )


def llama_config(**changes):
    return LlamaConfig(**{**SIZES, **SPECIAL_IDS, **changes})


def llama(**changes):
    return LlamaForCausalLM(llama_config(**changes))


def pretrained_llama(steps=30, **changes):
    """Stands in for a downloaded checkpoint: a model that knows something of the base dialect."""
    model = llama(**changes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        ids = token_batch()
        update(model, optimizer, model(input_ids=ids, labels=ids).loss)
    return model


def with_lora(model, targets="all-linear", **changes):
    config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=targets, **changes)
    return get_peft_model(model, config)


def any_word():
    return random.randrange(FIRST_WORD, VOCAB)


def successor(word, dialect=0):
    return FIRST_WORD + (7 * word + 3 + dialect) % WORDS


def sentence(length, dialect=0, after=None, noise=0.15):
    """Words that mostly follow from the word before; each dialect has a rule of its own."""
    words, word = [], any_word() if after is None else after
    for _ in range(length):
        word = any_word() if random.random() < noise else successor(word, dialect)
        words.append(word)
    return words


def document(shortest=6, longest=16, dialect=0):
    return [BOS, *sentence(random.randint(shortest, longest), dialect), EOS]


def token_batch(size=16, length=16, dialect=0):
    return torch.tensor([[BOS, *sentence(length - 1, dialect)] for _ in range(size)])


def text(ids):
    return " ".join(NAMES[token] for token in ids)


def padded(rows, value=PAD):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def collate(rows):
    ids = padded([row["input_ids"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": ids.masked_fill(ids == PAD, IGNORE)}


def documents(count=800, **shape):
    return Dataset.from_list([{"input_ids": document(**shape)} for _ in range(count)])


def preference_pairs(count=400):
    """The chosen answer keeps to the base dialect more closely than the rejected one, on the whole."""
    rows = []
    for _ in range(count):
        prompt = sentence(4)
        chosen = sentence(random.randint(3, 8), after=prompt[-1], noise=0.15)
        rejected = sentence(random.randint(3, 8), after=prompt[-1], noise=0.7)
        rows.append({"prompt": text([BOS, *prompt]), "chosen": " " + text(chosen), "rejected": " " + text(rejected)})
    return Dataset.from_list(rows)


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORE)


def update(model, optimizer, loss):
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


@contextmanager
def settings(kind, **changes):
    """Trainer arguments for a short and quiet CPU run, in a folder that goes away afterwards."""
    usual = {
        "max_steps": 50,
        "per_device_train_batch_size": 16,
        "learning_rate": 5e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "gradient_checkpointing": False,
        "dataloader_pin_memory": False,
    }
    with tempfile.TemporaryDirectory() as folder:
        yield kind(output_dir=folder, **{**usual, **changes})


@torch.no_grad()
def roll_out(model, prompts, length=5, temperature=1.0):
    """Returns the prompts with sampled continuations, and the sampler's log-probability of each new token."""
    ids, logps = prompts, []
    for _ in range(length):
        choices = (model(input_ids=ids, use_cache=False).logits[:, -1] / temperature).log_softmax(-1)
        token = torch.multinomial(choices.exp(), 1)
        logps.append(choices.gather(1, token))
        ids = torch.cat([ids, token], dim=1)
    return ids, torch.cat(logps, dim=1)


def answer_logps(model, ids, length=5, temperature=1.0):
    """Returns the log-probabilities of the last tokens, and the mean entropy there."""
    choices = (model(input_ids=ids, use_cache=False).logits[:, -length - 1 : -1] / temperature).log_softmax(-1)
    entropy = -(choices.exp() * choices).sum(-1).mean().item()
    return choices.gather(2, ids[:, -length:, None]).squeeze(2), entropy


def grouped_prompts(groups=4, size=8):
    return token_batch(groups, 4).repeat_interleave(size, dim=0)


def liked_share(answers):
    """The reward: how much of each answer is drawn from the last third of the vocabulary."""
    return (answers >= 2 * VOCAB // 3).float().mean(1)


def group_advantages(rewards, size=8):
    groups = rewards.view(-1, size)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()


def clipped_loss(logps, old_logps, advantages):
    ratio, advantages = (logps - old_logps).exp(), advantages[:, None]
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    return loss, ((ratio - 1).abs() > 0.2).float().mean().item()


def pictures(count=8, channels=1):
    """Soft blobs on a dark ground, 8 by 8, between -1 and 1."""
    axis = torch.linspace(-1, 1, 8)
    x, y = torch.rand(2, count, channels, 1, 1) * 1.2 - 0.6
    return 2 * torch.exp(-((axis - x) ** 2 + (axis[:, None] - y) ** 2) / 0.4) - 1


def unet(in_channels=1, out_channels=1, **changes):
    return UNet2DModel(
        sample_size=8,
        in_channels=in_channels,
        out_channels=out_channels,
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        add_attention=False,
        **changes,
    )


def noised(schedule, clean):
    noise = torch.randn_like(clean)
    times = torch.randint(schedule.config.num_train_timesteps, (len(clean),))
    return schedule.add_noise(clean, noise, times), noise, times


class SparseBlock(nn.Module):
    """Experts behind a router; `route` turns the router's logits into a weight for each token and expert."""

    def __init__(self, route, count=4, width=32):
        super().__init__()
        self.route = route
        self.gate = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 32, bias=False), nn.GELU(), nn.Linear(32, width, bias=False))
            for _ in range(count)
        )

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        weights = self.route(self, self.gate(tokens))
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows = weights[:, number].nonzero().flatten()
            mixed = mixed.index_add(0, rows, expert(tokens[rows]) * weights[rows, number, None])
        return mixed.view_as(hidden)


def sparse_llama(route, count=4):
    model = llama()
    for layer in model.model.layers:
        layer.mlp = SparseBlock(route, count)
    return model, [layer.mlp for layer in model.model.layers]


def top_mask(scores, count):
    return torch.zeros_like(scores).scatter(1, scores.topk(count).indices, 1.0)


class PromptedDenoiser(nn.Module):
    """Guesses the clean picture from the prompt and the noisy picture, and returns the noise that implies."""

    def __init__(self, schedule, width=32):
        super().__init__()
        self.token_embedding = nn.Embedding(VOCAB + 1, width)
        self.body = nn.Sequential(nn.Linear(width + 64, 128), nn.SiLU(), nn.Linear(128, 64))
        self.register_buffer("kept", schedule.alphas_cumprod.view(-1, 1, 1, 1).clone())

    def forward(self, noisy, times, prompt):
        features = torch.cat([self.token_embedding(prompt).mean(1), 0.1 * noisy.flatten(1)], dim=1)
        clean, kept = self.body(features).view_as(noisy), self.kept[times]
        return (1 - kept).sqrt() * (noisy - kept.sqrt() * clean) / (1 - 0.9 * kept)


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


class EncoderLanguageModel(nn.Module):
    def __init__(self, width=32, length=8):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, width)
        self.positions = nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 2, 64, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, ids, mask=None):
        return self.head(self.encoder(self.embedding(ids) + self.positions.weight, mask=mask))
