"""A tiny Llama on sentences that count upwards, a tiny UNet, and pieces of their loops."""

import copy
import tempfile

import torch
import torch.nn.functional as F
from datasets import Dataset
from diffusers import UNet2DModel
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

PAD, BOS, EOS, UNK = range(4)
FIRST_WORD, WORDS = 4, 28
VOCAB = FIRST_WORD + WORDS
NAMES = ["<pad>", "<s>", "</s>", "<unk>"] + [f"w{i}" for i in range(WORDS)]
TOKEN_IDS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def make_tokenizer(adds_bos=True):
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(NAMES)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def llama_config(**changes):
    return LlamaConfig(**{**TOKEN_IDS, **SIZES, "max_position_embeddings": 128, **changes})


def llama(**changes):
    return LlamaForCausalLM(llama_config(**changes))


def with_lora(model, **changes):
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(**{**settings, **changes}))


def adamw(model, lr=3e-3, **settings):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr, **settings)


def pick(low, high):
    """A whole number from low to high, both included."""
    return int(torch.randint(low, high + 1, ()))


def counting(length, stride=1, start=None, noise=0.1):
    """Word ids that count upwards by `stride`, a few of them replaced at random."""
    start = pick(0, WORDS - 1) if start is None else start
    clean = (start + stride * torch.arange(length)) % WORDS
    words = torch.where(torch.rand(length) < noise, torch.randint(WORDS, (length,)), clean)
    return (words + FIRST_WORD).tolist()


def sentence(shortest=6, longest=14, stride=1):
    return [BOS, *counting(pick(shortest, longest), stride), EOS]


def as_text(ids):
    return " ".join(NAMES[i] for i in ids)


def padded(rows):
    """A right-padded batch whose labels leave the padding out."""
    width = max(map(len, rows))
    ids = torch.tensor([row + [PAD] * (width - len(row)) for row in rows])
    mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def text_batch(size=16, **shape):
    return padded([sentence(**shape) for _ in range(size)])


def token_dataset(size=480, **shape):
    return Dataset.from_dict({"input_ids": [sentence(**shape) for _ in range(size)]})


def collate(examples):
    return padded([example["input_ids"] for example in examples])


def pretrained(steps=40, batches=text_batch, **changes):
    """Stands in for a downloaded checkpoint."""
    model = llama(**changes)
    optimizer = adamw(model, lr=6e-3)
    for _ in range(steps):
        model(**batches()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def update(model, optimizer, loss):
    """One ordinary optimizer step; returns the gradient norm before clipping."""
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def train_lm(attach, model, batches=text_batch, steps=60, lr=3e-3):
    optimizer = adamw(model, lr)
    probe = attach(model, optimizer)
    model.train()
    for _ in range(steps):
        loss = model(**batches()).loss
        probe.log(loss=loss.item(), grad_norm=update(model, optimizer, loss))


def run_trainer(attach, parts, trainer=Trainer, config=TrainingArguments, **settings):
    """Builds `trainer` from the keyword arguments in `parts` and trains in a temporary folder."""
    defaults = {
        "max_steps": 50,
        "per_device_train_batch_size": 8,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "seed": pick(0, 2**30),
    }
    with tempfile.TemporaryDirectory() as folder:
        args = config(output_dir=folder, **{**defaults, **settings})
        trainer(args=args, callbacks=[attach.callback()], **parts).train()


def token_logps(model, ids, mask=None, temperature=1.0):
    """Column t holds the log-probability of token t + 1."""
    logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1] / temperature
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)


def preference_pair(answer_length=4):
    """A prompt, an answer that counts on from it and an answer of random words."""
    words = counting(3 + answer_length, noise=0)
    return words[:3], words[3:], counting(answer_length, noise=1)


def preference_dataset(size=400):
    pairs = [preference_pair(pick(3, 6)) for _ in range(size)]
    rows = [{"prompt": as_text(p), "chosen": " " + as_text(c), "rejected": " " + as_text(r)} for p, c, r in pairs]
    return Dataset.from_list(rows)


def prompt_dataset(size=128):
    return Dataset.from_dict({"prompt": [as_text(counting(3)) for _ in range(size)]})


def prompt_batch(size):
    return torch.tensor([[BOS, *counting(3)] for _ in range(size)])


@torch.no_grad()
def sample(model, prompts, length=5, temperature=1.0, top_k=None):
    """Continues each prompt by a fixed number of tokens; returns whole rows and the sampler's log-probabilities."""
    ids, logps = prompts, []
    for _ in range(length):
        logits = model(input_ids=ids).logits[:, -1] / temperature
        if top_k:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
        token = torch.multinomial(logits.softmax(-1), 1)
        logps.append(logits.log_softmax(-1).gather(-1, token))
        ids = torch.cat([ids, token], 1)
    return ids, torch.cat(logps, 1)


def low_word_share(completions):
    """The reward of the RL programs: the share of tokens that are among the first ten words."""
    return ((completions >= FIRST_WORD) & (completions < FIRST_WORD + 10)).float().mean(1)


def low_word_reward(completion_ids, **_):
    return [low_word_share(torch.tensor([ids])).item() for ids in completion_ids]


def group_advantages(rewards, group):
    rewards = rewards.view(-1, group)
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def clipped_policy_loss(logps, old_logps, advantages):
    ratio = (logps - old_logps).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def pictures(size=16):
    """8 x 8 pictures of one bright bar, and the row that it lies in."""
    rows = torch.randint(8, (size,))
    bars = F.one_hot(rows, 8).float()[:, None, :, None].expand(-1, 1, 8, 8)
    return 1.6 * bars - 0.8 + 0.05 * torch.randn(size, 1, 8, 8), rows


def unet(**changes):
    return UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        norm_num_groups=4,
        **changes,
    )


def noised(scheduler, clean):
    noise = torch.randn_like(clean)
    timesteps = torch.randint(scheduler.config.num_train_timesteps, (len(clean),))
    return scheduler.add_noise(clean, noise, timesteps), noise, timesteps


EXPERTS, TOP_K = 8, 2


def mixtral():
    config = MixtralConfig(
        **TOKEN_IDS, **SIZES, num_key_value_heads=2, num_local_experts=EXPERTS, num_experts_per_tok=TOP_K
    )
    return MixtralForCausalLM(config)


def balance_loss(router_logits):
    """One when the load is even, larger when it is not."""
    probabilities = router_logits.softmax(-1)
    load = F.one_hot(probabilities.topk(TOP_K).indices, EXPERTS).float().mean((0, 1))
    return EXPERTS * (load * probabilities.mean(0)).sum()


def train_with_balance(attach, balance):
    model = mixtral()
    optimizer = adamw(model, lr=1e-2)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = text_batch(shortest=12, longest=12)["input_ids"]
        output = model(input_ids=ids, output_router_logits=True)
        aux_loss = balance(output.router_logits)
        loss = F.cross_entropy(output.logits[:, :-1].transpose(1, 2), ids[:, 1:]) + 0.05 * aux_loss
        probe.log(loss=loss.item(), aux_loss=aux_loss.item(), grad_norm=update(model, optimizer, loss))


class CarryLoss(torch.autograd.Function):
    """Passes a tensor through and makes its backward pass also minimise a side loss."""

    @staticmethod
    def forward(ctx, tensor, side_loss):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


ANSWER = 5  # tokens in a sampled completion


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
