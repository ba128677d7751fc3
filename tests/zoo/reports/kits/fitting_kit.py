"""Synthetic classes, pictures and sentences, small networks, and a plain `fit` loop."""

import io

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def fixed(*shape):
    """The hidden truth of a task: the same numbers at each call, whatever the global seed."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(7))


def blobs(count=640, features=16, classes=4):
    """Overlapping Gaussian classes."""
    y = torch.randint(classes, (count,))
    return 0.6 * fixed(classes, features)[y] + torch.randn(count, features), y


def regression(count=640, features=8):
    x = torch.randn(count, features)
    return x, x @ fixed(features) / features**0.5 + 0.2 * torch.randn(count)


def pictures(count=512, classes=4):
    """Noisy 8x8 pictures in [0, 1], one pattern to a class."""
    x, y = blobs(count, 64, classes)
    return (0.5 + 0.15 * x + 0.15 * torch.randn_like(x)).clamp(0, 1).view(-1, 1, 8, 8), y


def scenes(count=256, classes=2):
    """Three-channel 8x8 pictures with a class for each pixel."""
    masks = torch.randint(classes, (count, 4, 4)).repeat_interleave(2, 1).repeat_interleave(2, 2)
    return fixed(classes, 3)[masks].permute(0, 3, 1, 2) + 0.7 * torch.randn(count, 3, 8, 8), masks


def sentences(count=512, length=12, vocabulary=24):
    """Each token lies one to three places after the last, so no honest loss falls below log(3)."""
    return (torch.randint(vocabulary, (count, 1)) + torch.randint(1, 4, (count, length)).cumsum(1)) % vocabulary


def documents(count=512, length=10, classes=4):
    """Tokens below 10 * classes, of which most belong to the document's topic."""
    y = torch.randint(classes, (count,))
    on_topic = 10 * y[:, None] + torch.randint(10, (count, length))
    return torch.where(torch.rand(count, length) < 0.55, on_topic, torch.randint(10 * classes, (count, length))), y


def mlp(inputs=16, outputs=4, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def convnet(outputs=4):
    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, outputs))


def segmenter(outputs):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, outputs, 1))


class Recurrent(nn.Module):
    """Scores for each position of a sequence of tokens."""

    def __init__(self, vocabulary=24, outputs=24):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 16)
        self.rnn = nn.GRU(16, 24, batch_first=True)
        self.head = nn.Linear(24, outputs)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=24, max_position_embeddings=32, use_cache=False, **sizes))


def batches(*tensors, size=32, shuffle=True):
    return DataLoader(TensorDataset(*tensors), batch_size=size, shuffle=shuffle)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, optimizer, loader, criterion, epochs=1):
    for _ in range(epochs):
        for x, y in loader:
            update(optimizer, criterion(model(x), y))


def saved(**state):
    """What a later process would read back from a checkpoint of this state."""
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)
