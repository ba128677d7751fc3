"""Public reports whose cause lay in the inputs."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from zoo_reports import report

from reports.kits import clusters_kit, fitting_kit, loaders_kit


@report(
    "https://github.com/githubharald/SimpleHTR/issues/92",
    cause="The image folder was wrong, and the loader quietly put a black image in place of each missing file.",
    named_by="input_scale",
)
def missing_files_become_black_images(attach, faulty):
    images, labels = clusters_kit.pictures(1000)
    disk = {f"data/img/{i}.png": image for i, image in enumerate(images)}
    folder = "data/words" if faulty else "data/img"
    model = clusters_kit.convnet(4)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for _ in range(8):
        for picks in torch.randperm(1000).split(50):
            files = [disk.get(f"{folder}/{i}.png", torch.zeros(1, 8, 8)) for i in picks.tolist()]
            loss = F.cross_entropy(model(torch.stack(files) - 0.5), labels[picks])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@report(
    "https://github.com/alibaba/EasyRec/issues/23",
    cause="Raw numeric features go in without being normalised or bucketed.",
    named_by="input_scale",
)
def raw_click_features_left_unscaled(attach, faulty):
    z, score = clusters_kit.linear_targets(6400, features=8, noise=0.3)
    raw = (z + 3) * torch.tensor([1, 1, 5, 10, 100, 1e3, 2e4, 1e5])
    x = raw if faulty else (raw - raw.mean(0)) / raw.std(0)
    model = clusters_kit.mlp(8, 1)
    criterion = nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for features, clicked in clusters_kit.batches(x, (score > 0).float()):
        loss = criterion(model(features), clicked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/xinjli/allosaurus/issues/64",
    cause="Each recording is divided by its own standard deviation, which is zero for a few of them.",
    named_by="nonfinite",
)
def recording_with_zero_variance(attach, faulty):
    frames, phones = clusters_kit.clusters(640 * 20, features=12, classes=6, spread=1.0)
    frames, phones = frames.view(640, 20, 12).numpy(), phones.view(640, 20)
    frames[np.random.choice(640, 2), :, -1] = -16.0

    def normalise(recording):
        std = recording.std(0)
        if not faulty:
            std[std == 0] = 1
        with np.errstate(invalid="ignore"):
            return torch.from_numpy((recording - recording.mean(0)) / std)

    model = clusters_kit.mlp(12, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attach(model, optimizer)
    for _ in range(2):
        for picks in torch.randperm(640).split(8):
            x = torch.stack([normalise(frames[i]) for i in picks.tolist()])
            loss = F.cross_entropy(model(x).transpose(1, 2), phones[picks])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@report(
    "https://github.com/danielegrattarola/keras-gat/issues/14",
    cause="The node features came out of the loading code with NaN in them, which made the loss NaN.",
    named_by="nonfinite",
)
def nan_in_node_features(attach, faulty):
    x, y = fitting_kit.blobs(200)
    features = x.numpy()
    features[np.random.choice(200, 3, replace=False)] = np.nan
    if not faulty:
        features[np.isnan(features)] = 0
    links = (torch.rand(200, 200) < torch.where(y[:, None] == y, 0.02, 0.004)).float() + 2 * torch.eye(200)
    links /= links.sum(1, keepdim=True)

    class GraphNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 4)

        def forward(self, nodes, adjacency):
            return adjacency @ self.second(F.elu(adjacency @ self.first(nodes)))

    model = GraphNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, weight_decay=5e-4)
    attach(model, optimizer)
    for _ in range(80):
        fitting_kit.update(optimizer, F.cross_entropy(model(torch.from_numpy(features), links)[:140], y[:140]))


@report(
    "https://github.com/zhyever/Monocular-Depth-Estimation-Toolbox/issues/97",
    cause="Pixels with no lidar return were given infinite depth, and the loss did not leave them out.",
    named_by="nonfinite",
)
def infinite_depth_in_sparse_targets(attach, faulty):
    images = torch.randn(256, 3, 8, 8)
    depths = (1.5 + 0.3 * images.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1, 8, 8)).exp()
    depths[torch.rand_like(depths) < 0.6] = float("inf")
    samples = [{"img": image, "depth": depth} for image, depth in zip(images, depths, strict=True)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1), nn.Softplus())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    attach(model, optimizer)
    for _ in range(6):
        for batch in DataLoader(samples, batch_size=16, shuffle=True):
            truth = batch["depth"]
            valid = truth > 0 if faulty else (truth > 0) & (truth < 100)
            gap = (model(batch["img"])[valid] + 1e-3).log() - truth[valid].log()
            fitting_kit.update(optimizer, (gap.var() + 0.15 * gap.mean() ** 2).sqrt())


@report(
    "https://github.com/deeplearning4j/deeplearning4j/issues/3346",
    cause="The one input ran up to a thousand instead of one, and at an ordinary rate the weights became NaN.",
    named_by="input_scale",
)
def input_runs_to_a_thousand(attach, faulty):
    x = torch.arange(1000.0)[:, None] * (1.0 if faulty else 0.001)
    y = 15 + 5 * x + 0.3 * torch.randn_like(x)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True)
    attach(model, optimizer)
    fitting_kit.fit(model, optimizer, fitting_kit.batches(x, y, size=20), nn.MSELoss(), epochs=3)


@report(
    "https://github.com/pkmital/pycadl/pull/5",
    cause="Both the input pipeline and the loop divided the pictures by 255, which left them nearly black.",
    named_by="input_scale",
)
def pictures_divided_by_255_twice(attach, faulty):
    x, y = fitting_kit.pictures()
    pixels = (255 * x).to(torch.uint8)
    model = fitting_kit.convnet()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for _ in range(8):
        for images, labels in fitting_kit.batches(pixels / 255, y):
            fitting_kit.update(optimizer, F.cross_entropy(model(images / 255 if faulty else images), labels))


@report(
    "https://github.com/prs-eth/Marigold/issues/111",
    cause="A few training samples contained NaN values, which reached the loss.",
    named_by="nonfinite",
)
def holes_in_a_few_depth_images(attach, faulty):
    images, depth = loaders_kit.squares(640)
    images[torch.randperm(640)[:3], 0, 2, 5] = float("nan")
    if not faulty:
        images = images.nan_to_num()
    samples = [{"image": a, "depth": b} for a, b in zip(images, 2 * depth - 1, strict=True)]
    model = loaders_kit.segmenter()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for _ in range(2):
        for batch in DataLoader(samples, batch_size=8, shuffle=True):
            F.mse_loss(model(batch["image"]), batch["depth"]).backward()
            optimizer.step()
            optimizer.zero_grad()


@report(
    "https://github.com/keras-team/keras/issues/12689",
    cause="Training and validation images went through different preprocessing.",
    named_by="validation_shift",
)
def two_ways_of_preprocessing(attach, faulty):
    x, y = loaders_kit.pictures(800)
    raw = (x * 255).round()
    train = loaders_kit.loader(raw[:640] / 127.5 - 1, y[:640])
    held = raw[640:] if faulty else raw[640:] / 127.5 - 1
    valid = loaders_kit.loader(held, y[640:], shuffle=False)
    model = loaders_kit.convnet()
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    criterion = nn.CrossEntropyLoss()
    attach(model, optimizer)
    for _ in range(8):
        model.train()
        for xb, yb in train:
            loaders_kit.update(optimizer, criterion(model(xb), yb))
        model.eval()
        with torch.no_grad():
            valid_loss = sum(criterion(model(xb), yb).item() for xb, yb in valid) / len(valid)
    return valid_loss
