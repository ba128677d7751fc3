"""Sound programs with unusual habits in batches, labels and schedules."""

import torch
import torch.nn.functional as F
from torch import nn
from zoo_reports import healthy

from reports.kits import loaders_kit


@healthy
def one_batch_overfitted_on_purpose(attach):
    images, labels = next(iter(loaders_kit.loader(*loaders_kit.pictures(256), batch_size=16)))
    model = loaders_kit.convnet()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for _ in range(150):
        loaders_kit.update(optimizer, F.cross_entropy(model(images), labels))


@healthy
def full_batch_descent(attach):
    x, y = loaders_kit.smooth_targets(400)
    model = loaders_kit.mlp(8, 24, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    criterion = nn.MSELoss()
    attach(model, optimizer)
    for _ in range(200):
        loaders_kit.update(optimizer, criterion(model(x), y))


@healthy
def small_set_in_the_same_order(attach):
    batches = loaders_kit.loader(*loaders_kit.blobs(96), batch_size=24, shuffle=False)
    model = loaders_kit.mlp(12, 16, 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    attach(model, optimizer)
    for _ in range(60):
        for xb, yb in batches:
            loaders_kit.update(optimizer, F.cross_entropy(model(xb), yb))


@healthy
def smoothed_labels(attach):
    x, y = loaders_kit.blobs(800, spread=0.6)
    model = loaders_kit.mlp(12, 32, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.2)
    attach(model, optimizer)
    for _ in range(10):
        for xb, yb in loaders_kit.loader(x[:640], y[:640]):
            loaders_kit.update(optimizer, criterion(model(xb), yb))
        score = loaders_kit.accuracy(model, x[640:], y[640:])
    return score


@healthy
def mixup_with_two_label_sets(attach):
    x, y = loaders_kit.pictures(640)
    model = loaders_kit.convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.04, momentum=0.9)
    shares = torch.distributions.Beta(0.4, 0.4)
    attach(model, optimizer)
    for _ in range(10):
        for xb, yb in loaders_kit.loader(x, y):
            share, other = shares.sample().item(), torch.randperm(len(xb))
            logits = model(share * xb + (1 - share) * xb[other])
            first, second = F.cross_entropy(logits, yb), F.cross_entropy(logits, yb[other])
            loaders_kit.update(optimizer, share * first + (1 - share) * second)


@healthy
def copy_task_with_teacher_forcing(attach):
    class Copier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(10, 16)
            self.encoder = nn.GRU(16, 32, batch_first=True)
            self.decoder = nn.GRU(16, 32, batch_first=True)
            self.head = nn.Linear(32, 10)

        def forward(self, source, previous):
            _, state = self.encoder(self.embed(source))
            return self.head(self.decoder(self.embed(previous), state)[0])

    model = Copier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    attach(model, optimizer)
    for _ in range(150):
        source = torch.randint(1, 10, (32, 4))
        previous = F.pad(source[:, :-1], (1, 0))
        loaders_kit.update(optimizer, F.cross_entropy(model(source, previous).mT, source))


@healthy
def resumed_in_mid_schedule(attach):
    batches = loaders_kit.loader(*loaders_kit.blobs(640))
    checkpoint = None
    for epochs in (4, 6):
        model = loaders_kit.mlp(12, 32, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=200)
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        if checkpoint:
            for name, part in parts.items():
                part.load_state_dict(checkpoint[name])
        probe = attach(model, optimizer)
        for _ in range(epochs):
            for xb, yb in batches:
                loaders_kit.update(optimizer, F.cross_entropy(model(xb), yb))
                scheduler.step()
        checkpoint = loaders_kit.saved(**parts)
        probe.stop()


@healthy
def warm_restarts(attach):
    batches = loaders_kit.loader(*loaders_kit.smooth_targets(640))
    model = loaders_kit.mlp(8, 32, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 40, T_mult=2)
    attach(model, optimizer)
    for _ in range(14):
        for xb, yb in batches:
            loaders_kit.update(optimizer, F.mse_loss(model(xb), yb))
            scheduler.step()


@healthy
def last_batch_of_two(attach):
    batches = loaders_kit.loader(*loaders_kit.blobs(514))
    model = loaders_kit.mlp(12, 32, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for _ in range(12):
        for xb, yb in batches:
            loaders_kit.update(optimizer, F.cross_entropy(model(xb), yb))


@healthy
def gaussian_likelihood_below_zero(attach):
    x, y = loaders_kit.smooth_targets(640)
    model = loaders_kit.mlp(8, 32, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    criterion = nn.GaussianNLLLoss()
    attach(model, optimizer)
    for _ in range(12):
        for xb, yb in loaders_kit.loader(x, y):
            mean, spread = model(xb).chunk(2, 1)
            loaders_kit.update(optimizer, criterion(mean, yb, F.softplus(spread) + 0.05))


@healthy
def raw_pixels_normalised_inside(attach):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = loaders_kit.convnet()

        def forward(self, pixels):
            return self.body((pixels - 127.5) / 90)

    x, y = loaders_kit.pictures(640)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for _ in range(8):
        for xb, yb in loaders_kit.loader((255 * x).to(torch.uint8), y):
            loaders_kit.update(optimizer, F.cross_entropy(model(xb.float()), yb))


@healthy
def one_positive_in_a_hundred(attach):
    y = (torch.rand(6400, 1) < 0.01).float()
    x = torch.randn(6400, 10) + 1.2 * y
    model = loaders_kit.mlp(10, 16, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([10.0]))
    attach(model, optimizer)
    for xb, yb in loaders_kit.loader(x, y):
        loaders_kit.update(optimizer, criterion(model(xb), yb))


@healthy
def overlapping_windows_in_time_order(attach):
    time = torch.arange(660.0)
    series = torch.sin(time / 5) + 0.5 * torch.sin(time / 13) + 0.1 * torch.randn(660)
    windows = series.unfold(0, 21, 1)
    model = loaders_kit.mlp(20, 32, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    attach(model, optimizer)
    for _ in range(10):
        for past, following in loaders_kit.loader(windows[:, :-1], windows[:, -1:], shuffle=False):
            loaders_kit.update(optimizer, F.mse_loss(model(past), following))


@healthy
def dropout_left_on_for_uncertainty(attach):
    x, y = loaders_kit.smooth_targets(740)
    model = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for _ in range(8):
        model.train()
        for xb, yb in loaders_kit.loader(x[:640], y[:640]):
            loaders_kit.update(optimizer, F.mse_loss(model(xb), yb))
        model.eval()
        model[2].train()
        with torch.no_grad():
            draws = torch.stack([model(x[640:]) for _ in range(10)])
            error = F.mse_loss(draws.mean(0), y[640:]).item()
    return error
