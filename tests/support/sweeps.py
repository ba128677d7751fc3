"""A small sweep over the width, whose scaling is known."""

import math

import torch
from torch import nn

import trainprobe

WIDTHS = 16, 64, 256


def sweep(folder):
    """Weights start at 1/√width and move by the learning rate, so the update ratio goes as √width."""
    for width in WIDTHS:
        for lr in (1e-5, 1e-4)[: 1 + (width > 16)]:
            _train(folder / f"w{width}" / f"lr{lr}", width, lr)
    _train(folder / "broken", 64, 1e-4, nan_at=3)
    return folder


def _train(out, width, lr, nan_at=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, 4, bias=False))
    nn.init.constant_(model[0].weight, width**-0.5)
    optimizer, monitors = torch.optim.Adam(model.parameters(), lr), ["param", "grad", "optimizer", "loss", "activation"]
    with trainprobe.attach(model, optimizer, out=out, monitors=monitors, tags={"width": width, "lr": lr}):
        for step in range(12 if nan_at is None else nan_at + 1):
            model(torch.full((2, width), math.nan if step == nan_at else 1.0)).mean().backward()
            optimizer.step(), optimizer.zero_grad()
