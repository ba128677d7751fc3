"""Tiny language models and their batches."""

import torch
from torch import nn

import trainprobe

PAD, BOS, EOS, UNK, VOCABULARY = 0, 1, 2, 3, 32
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}


def llama(layers=1, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **SIZES | changes))


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(4, VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), words, strict=False))
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special)


def words(count):
    return torch.randint(4, VOCABULARY, (count,)).tolist()


def batch(rows=6, prompt=3, length=None, ending=(EOS,), opening=(BOS,), pad=PAD, on_left=False):
    """Return the arguments for answers of 3 to 9 words, whose prompts and padding are masked."""
    texts = [[*opening, *words(prompt + int(torch.randint(3, 10, ()))), *ending][:length] for _ in range(rows)]
    width = max(map(len, texts))

    def padded(lists, value):
        fills = [[value] * (width - len(own)) for own in lists]
        return torch.tensor([fill + own if on_left else own + fill for own, fill in zip(lists, fills, strict=True)])

    hidden = len(opening) + prompt if prompt else 0
    labels = [[-100] * min(hidden, len(text)) + text[hidden:] for text in texts]
    mask = [[1] * len(text) for text in texts]
    return {"input_ids": padded(texts, pad), "attention_mask": padded(mask, 0), "labels": padded(labels, -100)}


class Opaque(torch.autograd.Function):
    """A fused loss: its graph shows neither logits nor labels."""

    @staticmethod
    def forward(context, hidden, labels):
        context.save_for_backward(hidden)
        return hidden.square().mean()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def with_fused_loss(model):
    model.loss_function = lambda logits, labels, **_: Opaque.apply(logits, labels)
    model.register_forward_hook(lambda module, args, result: type(result)(loss=result.loss))
    return model


def log_probabilities(model, ids, **arguments):
    return model(ids, **arguments).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


def fit(out, model, loss_of, steps=6, after_step=lambda: None, lr=1e-2, **settings):
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr)
    with trainprobe.attach(model, optimizer, out=out, strict=True, **settings):
        for _ in range(steps):
            loss_of().backward()
            optimizer.step(), optimizer.zero_grad(), after_step()
    return trainprobe.load(out)


def warned(run):
    return run.findings().query("severity != 'info'").rule.tolist()


def regressor():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))
    return model, lambda: nn.functional.mse_loss(model(x := torch.randn(32, 8)), x[:, :4])
