"""Sound programs with unusual habits in self-supervised and generative losses."""

import torch
import torch.nn.functional as F
from torch import nn
from zoo_reports import healthy

from reports.kits import loaders_kit


@healthy
def dense_autoencoder(attach):
    data = loaders_kit.low_rank(640)
    model = nn.Sequential(loaders_kit.mlp(24, 32, 4), loaders_kit.mlp(4, 32, 24))
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    criterion = nn.MSELoss()
    attach(model, optimizer)
    for _ in range(10):
        for (xb,) in loaders_kit.loader(data):
            loaders_kit.update(optimizer, criterion(model(xb), xb))


@healthy
def denoising_autoencoder(attach):
    images, _ = loaders_kit.pictures(640)
    model = nn.Sequential(nn.Flatten(), loaders_kit.mlp(64, 48, 64), nn.Sigmoid(), nn.Unflatten(1, (1, 8, 8)))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for _ in range(10):
        for (clean,) in loaders_kit.loader(images):
            noisy = (clean + 0.15 * torch.randn_like(clean)).clamp(0, 1)
            loaders_kit.update(optimizer, F.binary_cross_entropy(model(noisy), clean))


@healthy
def token_sequence_autoencoder(attach):
    tokens = loaders_kit.sentences(960, length=6)
    model = nn.Sequential(
        nn.Embedding(24, 12), nn.Flatten(), nn.Linear(72, 24), nn.Tanh(), nn.Linear(24, 144), nn.Unflatten(1, (6, 24))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=6e-3)
    attach(model, optimizer)
    for _ in range(6):
        for (ids,) in loaders_kit.loader(tokens):
            loaders_kit.update(optimizer, F.cross_entropy(model(ids).reshape(-1, 24), ids.reshape(-1)))


@healthy
def vae_with_summed_reconstruction(attach):
    class Vae(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = loaders_kit.mlp(64, 32, 8), loaders_kit.mlp(4, 32, 64)

        def forward(self, x):
            mean, log_var = self.encoder(x).chunk(2, 1)
            z = mean + torch.randn_like(mean) * (log_var / 2).exp()
            return self.decoder(z).sigmoid(), mean, log_var

    data = (loaders_kit.pictures(640)[0].flatten(1) > 0.5).float()
    model = Vae()
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    attach(model, optimizer)
    for _ in range(10):
        for (xb,) in loaders_kit.loader(data):
            rebuilt, mean, log_var = model(xb)
            divergence = (mean.square() + log_var.exp() - log_var - 1).sum() / 2
            loaders_kit.update(optimizer, F.binary_cross_entropy(rebuilt, xb, reduction="sum") + divergence)


@healthy
def distillation_at_a_temperature(attach):
    x, y = loaders_kit.blobs(640)
    teacher = loaders_kit.mlp(12, 64, 4)
    earlier = torch.optim.Adam(teacher.parameters(), lr=0.01)
    for _ in range(40):
        loaders_kit.update(earlier, F.cross_entropy(teacher(x), y))
    teacher.eval().requires_grad_(False)
    student = loaders_kit.mlp(12, 16, 4)
    optimizer = torch.optim.Adam(student.parameters(), lr=4e-3)
    divergence = nn.KLDivLoss(reduction="batchmean")
    attach(student, optimizer)
    for _ in range(10):
        for xb, yb in loaders_kit.loader(x, y):
            logits = student(xb)
            soft = divergence((logits / 4).log_softmax(1), (teacher(xb) / 4).softmax(1))
            loaders_kit.update(optimizer, 0.9 * 16 * soft + 0.1 * F.cross_entropy(logits, yb))


@healthy
def simclr_two_views(attach):
    data = loaders_kit.low_rank(640, rank=8)
    model = loaders_kit.mlp(24, 48, 16)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    partner, itself = torch.arange(64).roll(32), torch.eye(64, dtype=torch.bool)
    attach(model, optimizer)
    for _ in range(9):
        for (xb,) in loaders_kit.loader(data):
            z = F.normalize(model(xb.repeat(2, 1) + 0.6 * torch.randn(64, 24)))
            logits = (z @ z.T / 0.2).masked_fill(itself, float("-inf"))
            loaders_kit.update(optimizer, F.cross_entropy(logits, partner))


@healthy
def moco_with_every_label_zero(attach):
    data = loaders_kit.low_rank(1280, rank=8)
    model, keys = loaders_kit.mlp(24, 48, 16), loaders_kit.mlp(24, 48, 16).requires_grad_(False)
    keys.load_state_dict(model.state_dict())
    queue = F.normalize(keys(data[:128] + 0.5 * torch.randn(128, 24)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    criterion = nn.CrossEntropyLoss()
    attach(model, optimizer)
    for _ in range(5):
        for (xb,) in loaders_kit.loader(data):
            q = F.normalize(model(xb + 0.5 * torch.randn_like(xb)))
            with torch.no_grad():
                for slow, fast in zip(keys.parameters(), model.parameters(), strict=True):
                    slow.lerp_(fast, 0.03)
                k = F.normalize(keys(xb + 0.5 * torch.randn_like(xb)))
            logits = torch.cat([(q * k).sum(1, keepdim=True), q @ queue.T], 1) / 0.2
            loaders_kit.update(optimizer, criterion(logits, torch.zeros(32, dtype=torch.long)))
            queue = torch.cat([k, queue[:-32]])


@healthy
def clip_with_diagonal_labels(attach):
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.text = loaders_kit.mlp(24, 32, 12), loaders_kit.mlp(16, 32, 12)
            self.log_scale = nn.Parameter(torch.tensor(2.0))

        def forward(self, images, texts):
            cosines = F.normalize(self.image(images)) @ F.normalize(self.text(texts)).T
            return self.log_scale.exp() * cosines

    both = loaders_kit.low_rank(640, features=40, rank=6)
    model = Towers()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    attach(model, optimizer)
    for _ in range(9):
        for images, texts in loaders_kit.loader(both[:, :24], both[:, 24:]):
            logits, own = model(images, texts), torch.arange(len(images))
            loaders_kit.update(optimizer, (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2)


@healthy
def masked_language_labels(attach):
    tokens = loaders_kit.sentences(1600, length=10)
    model = loaders_kit.TinyLM(bidirectional=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-3)
    attach(model, optimizer)
    for _ in range(3):
        for (ids,) in loaders_kit.loader(tokens):
            chosen = torch.rand(ids.shape) < 0.15
            shown = ids.masked_fill(chosen & (torch.rand(ids.shape) < 0.9), 2)
            labels = ids.masked_fill(~chosen, -100)
            loaders_kit.update(optimizer, F.cross_entropy(model(shown).flatten(0, 1), labels.flatten()))


@healthy
def diffusion_with_float_timesteps(attach):
    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", torch.logspace(-3, -1, 4))
            self.body = loaders_kit.mlp(16, 64, 8)

        def forward(self, x, t):
            angles = t[:, None] * self.rates
            return self.body(torch.cat([x, angles.sin(), angles.cos()], 1))

    data = loaders_kit.low_rank(1280, features=8, rank=2)
    model = Denoiser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    attach(model, optimizer)
    for _ in range(6):
        for (clean,) in loaders_kit.loader(data):
            t, noise = 1000 * torch.rand(len(clean)), torch.randn_like(clean)
            angle = t[:, None] * torch.pi / 2000
            noisy = angle.cos() * clean + angle.sin() * noise
            loaders_kit.update(optimizer, F.mse_loss(model(noisy, t), noise))


@healthy
def confident_pseudo_labels(attach):
    x, y = loaders_kit.blobs(1400)
    model = loaders_kit.mlp(12, 32, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for _ in range(200):
        known, pool = torch.randint(120, (16,)), x[torch.randint(120, 1200, (48,))]
        with torch.no_grad():
            confidence, guess = model(pool).softmax(1).max(1)
        each = F.cross_entropy(model(pool + 0.4 * torch.randn_like(pool)), guess, reduction="none")
        supervised = F.cross_entropy(model(x[known]), y[known])
        loaders_kit.update(optimizer, supervised + (each * (confidence > 0.9)).mean())
    return loaders_kit.accuracy(model, x[1200:], y[1200:])
