"""Synthetic clusters, boxes and sentences, and small networks for them."""

import io

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def mlp(inputs, outputs, width=48):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def clusters(count, features=16, classes=5, spread=1.5):
    labels = torch.randint(classes, (count,))
    return torch.randn(classes, features)[labels] + spread * torch.randn(count, features), labels


def pictures(count, classes=4, noise=1.5):
    flat, labels = clusters(count, 64, classes, 2 * noise)
    return torch.sigmoid(flat / 2).view(count, 1, 8, 8), labels


def convnet(outputs):
    return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(6 * 64, outputs))


def linear_targets(count, features=12, outputs=1, noise=0.1):
    x = torch.randn(count, features)
    weights = torch.randn(features, outputs) / features**0.5
    return x, x @ weights + noise * torch.randn(count, outputs)


def sentences(count, length=16, vocab=24, slip=0.15):
    """Each token usually decides the next one; token 0 is never drawn."""
    follower = torch.cat([torch.zeros(1, dtype=torch.long), torch.randperm(vocab - 1) + 1])
    tokens = torch.randint(1, vocab, (count, length))
    for t in range(1, length):
        keep = torch.rand(count) > slip
        tokens[keep, t] = follower[tokens[keep, t - 1]]
    return tokens


class TinyLM(nn.Module):
    def __init__(self, vocab=24, width=24):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


def boxes(count):
    """Features, and the whole-pixel corners (x1, y1, x2, y2) that they describe."""
    low = torch.randint(1, 60, (count, 2))
    size = torch.randint(10, 60, (count, 2))
    facts = (torch.cat([low, size], 1) - 32) / 16
    features = facts @ torch.randn(4, 12) / 2 + 0.1 * torch.randn(count, 12)
    return features, torch.cat([low, low + size], 1)


def box_targets(corners):
    low, high = corners[:, :2], corners[:, 2:]
    return torch.cat([((low + high) / 2 - 48) / 32, torch.log((high - low) / 32)], 1)


def batches(*tensors, size=32, shuffle=True):
    return DataLoader(TensorDataset(*tensors), batch_size=size, shuffle=shuffle)


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)
