"""Synthetic regression, squares and sentences, small networks, and a DataLoader for them."""

import io
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def blobs(n, features=12, classes=4, spread=1.3):
    """Overlapping clusters in random order, of about unit variance."""
    centres = torch.randn(classes, features)
    y = torch.randint(classes, (n,))
    x = centres[y] + spread * torch.randn(n, features)
    return (x - x.mean(0)) / x.std(0), y


def smooth_targets(n, features=8, outputs=1, noise=0.1):
    x = torch.randn(n, features)
    y = 1.5 * torch.tanh(x @ torch.randn(features, outputs) / features**0.5)
    return x, y + noise * torch.randn(n, outputs)


def low_rank(n, features=24, rank=4):
    x = torch.randn(n, rank) @ torch.randn(rank, features) / rank**0.5
    return x + 0.1 * torch.randn(n, features)


def pictures(n, classes=4):
    """Noisy 8 by 8 patterns with pixels between 0 and 1."""
    y = torch.randint(classes, (n,))
    x = torch.rand(classes, 1, 8, 8)[y] + 0.35 * torch.randn(n, 1, 8, 8)
    return x.clamp(0, 1), y


def squares(n, share=1.0, contrast=1.5):
    """Noisy images, a share of them with one bright square, and their masks."""
    masks = torch.zeros(n, 1, 10, 10)
    for i in range(n):
        if torch.rand(()) < share:
            top, left = torch.randint(7, (2,)).tolist()
            masks[i, 0, top : top + 4, left : left + 4] = 1
    return contrast * masks + 0.6 * torch.randn_like(masks), masks


def sentences(n, length=12, vocab=24, first=3):
    """Rows of a noisy chain of tokens; ids below `first` are left for special tokens."""
    words = vocab - first
    follows = torch.randperm(words)
    columns = [torch.randint(words, (n,))]
    for _ in range(length - 1):
        stray = torch.rand(n) < 0.15
        columns.append(torch.where(stray, torch.randint(words, (n,)), follows[columns[-1]]))
    return torch.stack(columns, 1) + first


def mlp(*sizes):
    layers = []
    for a, b in pairwise(sizes):
        layers += [nn.Linear(a, b), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def convnet(classes=4):
    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(54, classes))


def segmenter(channels=1):
    return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, channels, 3, padding=1))


class TinyLM(nn.Module):
    def __init__(self, vocab=24, width=24, bidirectional=False):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.rnn = nn.GRU(width, width, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(width * (1 + bidirectional), vocab)

    def forward(self, input_ids):
        return self.head(self.rnn(self.embed(input_ids))[0])


def loader(*tensors, batch_size=32, shuffle=True, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, shuffle=shuffle, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def accuracy(model, x, y):
    model.eval()
    share = (model(x).argmax(1) == y).float().mean().item()
    model.train()
    return share


def saved(**parts):
    """The states of the parts, as they come back from a checkpoint file."""
    file = io.BytesIO()
    torch.save({name: part.state_dict() for name, part in parts.items()}, file)
    file.seek(0)
    return torch.load(file)
