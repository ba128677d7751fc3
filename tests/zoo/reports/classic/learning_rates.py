"""Public reports whose cause lay in the learning rate or its schedule."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from zoo_reports import report

from reports.kits import clusters_kit, fitting_kit, loaders_kit


@report(
    "https://github.com/ultralytics/yolov3/issues/902",
    cause="The resumed scheduler learns its epoch only after it is built, so the first epoch "
    "back runs at the starting rate.",
    named_by="lr_jump_at_resume",
)
def scheduler_told_its_epoch_too_late(attach, faulty):
    loader = clusters_kit.batches(*clusters_kit.linear_targets(640, noise=0.03))
    saved = None
    for start, end in ((0, 9), (9, 12)):
        model = clusters_kit.mlp(12, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda e: 0.505 + 0.495 * math.cos(math.pi * e / 11), last_epoch=-1 if faulty else start - 1
        )
        scheduler.last_epoch = start
        probe = attach(model, optimizer)
        for _ in range(start, end):
            for x, y in loader:
                loss = F.l1_loss(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            scheduler.step()
        if not saved:
            saved = clusters_kit.through_disk({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
            probe.stop()


@report(
    "https://github.com/IBM/aihwkit/issues/446",
    cause="The example omits zero_grad, so the loss swings down and up again.",
    named_by="grads_not_cleared",
)
def single_layer_example_swings(attach, faulty):
    x, y = clusters_kit.linear_targets(64, features=4, outputs=2)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    attach(model, optimizer)
    for _ in range(100):
        if not faulty:
            optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()


@report(
    "https://github.com/LINCellularNeuroscience/VAME/issues/26",
    cause="Turning the scheduler off sets its gamma to zero instead of one, so the rate drops to nothing.",
    named_by="lr_zero",
)
def scheduler_off_means_gamma_zero(attach, faulty):
    loader = clusters_kit.batches(torch.randn(640, 6) @ torch.randn(6, 20) / 2)
    model = nn.Sequential(clusters_kit.mlp(20, 8), clusters_kit.mlp(8, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, amsgrad=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0 if faulty else 1)
    criterion = nn.MSELoss(reduction="sum")
    attach(model, optimizer)
    for _ in range(12):
        for (poses,) in loader:
            loss = criterion(model(poses), poses)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()


@report(
    "https://github.com/leftthomas/SRGAN/issues/94",
    cause="A scheduler meant to step once an epoch steps on every batch, and the rate soon vanishes.",
    named_by="lr_collapse",
)
def epoch_schedule_stepped_per_batch(attach, faulty):
    sharp = F.interpolate(torch.rand(400, 1, 3, 3), size=8, mode="bilinear")
    loader = clusters_kit.batches(F.avg_pool2d(sharp, 2), sharp, size=16)
    model = nn.Sequential(
        nn.Conv2d(1, 12, 3, padding=1), nn.PReLU(), nn.Conv2d(12, 4, 3, padding=1), nn.PixelShuffle(2)
    )
    epochs = 8
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=epochs // 2, gamma=0.1)
    attach(model, optimizer)
    for _ in range(epochs):
        for small, large in loader:
            loss = F.mse_loss(model(small), large)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if faulty:
                scheduler.step()
        if not faulty:
            scheduler.step()


@report(
    "https://github.com/ssnl/dataset-distillation/issues/11",
    cause="The default learning rate had been raised too far.",
    named_by="update_too_large lr_too_high",
)
def default_rate_raised_too_far(attach, faulty):
    loader = clusters_kit.batches(*clusters_kit.clusters(1280, classes=10))
    model = nn.Sequential(nn.Linear(16, 48), nn.LeakyReLU(0.2), nn.Linear(48, 32), nn.LeakyReLU(0.2), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5 if faulty else 0.03, momentum=0.9)
    attach(model, optimizer)
    for _ in range(6):
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@report(
    "https://github.com/ivadomed/ivadomed/pull/55",
    cause="A schedule counted in epochs was stepped after each batch, so the rate ran through it far too soon.",
    named_by="lr_collapse",
)
def epoch_schedule_stepped_each_batch(attach, faulty):
    images, masks = fitting_kit.scenes(192)
    model = fitting_kit.segmenter(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.3)
    attach(model, optimizer)
    for _ in range(7):
        for x, truth in fitting_kit.batches(images, masks[:, None].float(), size=8):
            p = model(x).sigmoid()
            fitting_kit.update(optimizer, 1 - (2 * (p * truth).sum() + 1) / (p.sum() + truth.sum() + 1))
            if faulty:
                scheduler.step()
        if not faulty:
            scheduler.step()


@report(
    "https://github.com/facebookresearch/maskrcnn-benchmark/issues/295",
    cause="A rate meant for a far larger batch was kept for a batch of two, and the loss became NaN in mid-run.",
    named_by="update_too_large lr_too_high",
)
def large_batch_rate_on_a_batch_of_two(attach, faulty):
    x, y = fitting_kit.blobs(500)
    boxes = x @ torch.randn(16, 4) / 4
    model = fitting_kit.mlp(outputs=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.064 if faulty else 0.004, momentum=0.9, weight_decay=1e-4)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100)
    attach(model, optimizer)
    for features, labels, corners in fitting_kit.batches(x, y, boxes, size=2):
        scores, offsets = model(features).split(4, dim=1)
        losses = {"classifier": F.cross_entropy(scores, labels), "box": F.mse_loss(offsets, corners)}
        fitting_kit.update(optimizer, sum(losses.values()))
        warmup.step()


@report(
    "https://discuss.pytorch.org/t/cross-entropy-loss-is-not-decreasing/43814/16",
    cause="Adam at too high a rate pushed the weights negative, the ReLUs went silent and the loss stayed at chance.",
    named_by="update_too_large lr_too_high",
)
def high_rate_kills_the_relus(attach, faulty):
    x, y = fitting_kit.pictures(960, classes=10)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), fitting_kit.mlp(48, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3 if faulty else 3e-3)
    attach(model, optimizer)
    fitting_kit.fit(model, optimizer, fitting_kit.batches(x, y), nn.CrossEntropyLoss(), epochs=7)


@report(
    "https://github.com/huggingface/lerobot/issues/2558",
    cause="The decay had a fixed length, so the rate was near zero for most of a longer run.",
)
def decay_ends_long_before_the_run(attach, faulty):
    states, actions = loaders_kit.smooth_targets(1000, outputs=6)
    steps = 240
    horizon = 60 if faulty else steps
    model = loaders_kit.mlp(8, 32, 6)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)

    def factor(step):
        return 0.025 + 0.975 * (1 + math.cos(math.pi * min(step / horizon, 1))) / 2

    scheduler = LambdaLR(optimizer, factor)
    attach(model, optimizer)
    for _ in range(steps):
        rows = torch.randint(1000, (32,))
        F.mse_loss(model(states[rows]), actions[rows], reduction="none").mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


@report(
    "https://github.com/abduallahmohamed/Social-STGCNN/issues/20",
    cause="The learning rate was too high for the likelihood loss, which turned to NaN.",
    named_by="update_too_large lr_too_high",
)
def trajectory_likelihood_at_a_high_rate(attach, faulty):
    past, future = loaders_kit.smooth_targets(640, outputs=2, noise=0.3)
    model = loaders_kit.mlp(8, 32, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.8 if faulty else 0.02)
    attach(model, optimizer)
    for _ in range(10):
        for xb, yb in loaders_kit.loader(past, future):
            mean, log_scale = model(xb).chunk(2, 1)
            surprise = ((yb - mean) / log_scale.exp()).square() / 2 + log_scale
            loaders_kit.update(optimizer, surprise.mean() + math.log(2 * math.pi) / 2)
