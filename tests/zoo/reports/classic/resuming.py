"""Public reports whose cause lay in resuming from a checkpoint."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from zoo_reports import report

from reports.kits import clusters_kit, fitting_kit, loaders_kit


@report(
    "https://github.com/Media-Smart/vedadet/issues/27",
    cause="The resume kept the backbone-only prefix used for pretrained weights, so the saved "
    "weights were not restored.",
    named_by="weights_differ_at_resume",
)
def resume_keeps_the_pretrained_prefix(attach, faulty):
    loader = clusters_kit.batches(*clusters_kit.clusters(960, spread=1.2))
    saved = None
    for epochs in (5, 3):
        model = nn.Sequential()
        model.add_module("backbone", clusters_kit.mlp(16, 24))
        model.add_module("head", nn.Linear(24, 5))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        if saved:
            prefix = "backbone." if faulty else ""
            model.load_state_dict({prefix + k: v for k, v in saved["model"].items()}, strict=False)
            optimizer.load_state_dict(saved["optimizer"])
        probe = attach(model, optimizer)
        for _ in range(epochs):
            for x, y in loader:
                loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        if not saved:
            saved = clusters_kit.through_disk({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
            probe.stop()


@report(
    "https://github.com/AlfredXiangWu/LightCNN/issues/49",
    cause="The checkpoint holds no optimizer, so the resume loses its momentum and its decayed rate.",
)
def checkpoint_without_the_optimizer(attach, faulty):
    loader = clusters_kit.batches(*clusters_kit.clusters(640, classes=10, spread=1.6))
    criterion = nn.CrossEntropyLoss()
    saved = None
    for start, end in ((0, 10), (10, 14)):
        model = clusters_kit.mlp(16, 10, width=96)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.08, momentum=0.9, weight_decay=1e-4)
        if saved:
            model.load_state_dict(saved["model"])
            if "optimizer" in saved:
                optimizer.load_state_dict(saved["optimizer"])
        probe = attach(model, optimizer)
        for epoch in range(start, end):
            if epoch in (3, 5, 7):
                optimizer.param_groups[0]["lr"] *= 0.457
            for x, y in loader:
                loss = criterion(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        if not saved:
            extra = {} if faulty else {"optimizer": optimizer.state_dict()}
            saved = clusters_kit.through_disk({"model": model.state_dict(), **extra})
            probe.stop()


@report(
    "https://github.com/PrimeIntellect-ai/prime-diloco/issues/97",
    cause="The loader's position is not restored, so after a restart the shards begin again from the top.",
    named_by="batches_replayed",
)
def restart_rewinds_the_shards(attach, faulty):
    # The stream opens with noisier text than it goes on with.
    slip = torch.linspace(0.4, 0.0, 3200).clamp(min=0.1)
    text = clusters_kit.sentences(3200, length=12, slip=slip)
    saved = None
    for steps in (140, 60):
        model, position = clusters_kit.TinyLM(), 0
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            if not faulty:
                position = saved["position"]
        probe = attach(model, optimizer)
        for _ in range(steps):
            ids = text[position : position + 16]
            position += 16
            loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if not saved:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saved = clusters_kit.through_disk({**state, "position": position})
            probe.stop()


@report(
    "https://github.com/paiml/entrenar/issues/294",
    cause="The checkpoint left out the position in the data, so the resumed run read the first shards again.",
    named_by="batches_replayed",
)
def resume_restarts_at_the_first_shard(attach, faulty):
    corpus = fitting_kit.sentences(16 * 120).split(16)

    def run(checkpoint=None):
        model = fitting_kit.Recurrent()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        position = 0
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
            position = 0 if faulty else checkpoint["position"]
        probe = attach(model, optimizer)
        for tokens in corpus[position : position + 60]:
            fitting_kit.update(optimizer, F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()))
        return probe, fitting_kit.saved(
            model=model.state_dict(), optimizer=optimizer.state_dict(), position=position + 60
        )

    probe, checkpoint = run()
    probe.stop()
    run(checkpoint)


@report(
    "https://github.com/Unity-Technologies/ml-agents/pull/4463",
    cause="A resume initialized the observation normalizer again, so the weights met inputs scaled another way.",
    named_by="preprocessing_changed",
)
def normalizer_initialized_again_at_resume(attach, faulty):
    x, actions = fitting_kit.blobs(1280)
    observations = 0.2 * x + fitting_kit.fixed(16)

    def run(checkpoint=None):
        model = fitting_kit.mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        mean, std = observations.mean(0), observations.std(0)
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
            mean, std = (observations[0], torch.ones(16)) if faulty else checkpoint["normalizer"]
        probe = attach(model, optimizer)
        for _ in range(80):
            rows = torch.randint(len(x), (32,))
            fitting_kit.update(optimizer, F.cross_entropy(model((observations[rows] - mean) / std), actions[rows]))
        return probe, fitting_kit.saved(
            model=model.state_dict(), optimizer=optimizer.state_dict(), normalizer=(mean, std)
        )

    probe, checkpoint = run()
    probe.stop()
    run(checkpoint)


@report(
    "https://github.com/GLambard/SMILES-X/pull/6",
    cause="The vocabulary was numbered in the order of a set, so after a restart each token had another id.",
    named_by="preprocessing_changed",
)
def vocabulary_renumbered_at_resume(attach, faulty):
    molecules = torch.randint(20, (640, 8))
    values = fitting_kit.fixed(20)[molecules].sum(1, keepdim=True) / 8**0.5 + 0.1 * torch.randn(640, 1)

    def run(checkpoint=None):
        # A set of strings has a new order in each process; one process needs a shuffle to show the same.
        ids = torch.tensor(random.sample(range(20), 20) if faulty else range(20))
        model = nn.Sequential(nn.EmbeddingBag(20, 16), fitting_kit.mlp(16, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
        probe = attach(model, optimizer)
        fitting_kit.fit(model, optimizer, fitting_kit.batches(ids[molecules], values), nn.MSELoss(), epochs=4)
        return probe, fitting_kit.saved(model=model.state_dict(), optimizer=optimizer.state_dict())

    probe, checkpoint = run()
    probe.stop()
    run(checkpoint)


@report(
    "https://github.com/lightly-ai/lightly-train/pull/301",
    cause="The scheduler's state was not in the checkpoint, so a resume sent the rate back to the schedule's start.",
    named_by="lr_jump_at_resume",
)
def schedule_starts_over_at_resume(attach, faulty):
    x, y = fitting_kit.blobs(1280, classes=8)

    def run(steps, checkpoint=None):
        model = fitting_kit.mlp(outputs=8)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 8, (1 - n / 160) ** 0.9))
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
            if not faulty:
                scheduler.load_state_dict(checkpoint["scheduler"])
        probe = attach(model, optimizer)
        for _ in range(steps):
            rows = torch.randint(len(x), (32,))
            fitting_kit.update(optimizer, F.cross_entropy(model(x[rows]), y[rows]))
            scheduler.step()
        return probe, fitting_kit.saved(
            model=model.state_dict(), optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict()
        )

    probe, checkpoint = run(110)
    probe.stop()
    run(50, checkpoint)


@report(
    "https://github.com/subhc/unsup-parts/pull/12",
    cause="Weight names were looked up in the checkpoint's outer dictionary, so none matched and none were loaded.",
    named_by="weights_differ_at_resume",
)
def resume_matches_no_weight_names(attach, faulty):
    loader = fitting_kit.batches(*fitting_kit.pictures())

    def run(checkpoint=None):
        model = fitting_kit.convnet()
        if checkpoint:
            source = checkpoint if faulty else checkpoint["weights"]
            model.load_state_dict({name: source.get(name, value) for name, value in model.state_dict().items()})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
        if checkpoint and not faulty:
            optimizer.load_state_dict(checkpoint["optimizer"])
        probe = attach(model, optimizer)
        fitting_kit.fit(model, optimizer, loader, F.cross_entropy, epochs=5)
        return probe, fitting_kit.saved(step=80, weights=model.state_dict(), optimizer=optimizer.state_dict())

    probe, checkpoint = run()
    probe.stop()
    run(checkpoint)


@report(
    "https://github.com/atomistic-machine-learning/schnetpack/pull/785",
    cause="The checkpoint held the moving average as the model's weights, so training resumed from the average.",
    named_by="weights_differ_at_resume",
)
def resume_from_the_averaged_weights(attach, faulty):
    x, energy = fitting_kit.regression()
    loader = fitting_kit.batches(x, energy[:, None])

    def run(checkpoint=None):
        model = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        if checkpoint:
            model.load_state_dict(checkpoint["average" if faulty else "raw"])
            optimizer.load_state_dict(checkpoint["optimizer"])
        average = checkpoint["average"] if checkpoint else fitting_kit.saved(**model.state_dict())
        probe = attach(model, optimizer)
        for _ in range(4):
            for inputs, targets in loader:
                fitting_kit.update(optimizer, F.mse_loss(model(inputs), targets))
                for name, value in model.state_dict().items():
                    average[name].lerp_(value, 0.01)
        return probe, fitting_kit.saved(raw=model.state_dict(), average=average, optimizer=optimizer.state_dict())

    probe, checkpoint = run()
    probe.stop()
    run(checkpoint)


@report(
    "https://github.com/huggingface/sentence-transformers/pull/2648",
    cause="A resume replaced the model, but the loss object kept using the untrained original.",
)
def loss_keeps_the_untrained_model(attach, faulty):
    x, y = loaders_kit.blobs(640)

    class Objective(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, features, labels):
            return F.cross_entropy(self.model(features), labels)

    checkpoint = None
    for _ in range(2):
        model = loaders_kit.mlp(12, 32, 4)
        objective = Objective(model)
        if checkpoint:
            model = loaders_kit.mlp(12, 32, 4)
            model.load_state_dict(checkpoint["model"])
            if not faulty:
                objective.model = model
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        if checkpoint:
            optimizer.load_state_dict(checkpoint["optimizer"])
        probe = attach(model, optimizer)
        for _ in range(5):
            for xb, yb in loaders_kit.loader(x, y):
                loaders_kit.update(optimizer, objective(xb, yb))
        checkpoint = loaders_kit.saved(model=model, optimizer=optimizer)
        probe.stop()


@report(
    "https://github.com/open-mmlab/OpenPCDet/issues/1317",
    cause="Raising the epoch count on resume stretched the cosine schedule and lifted the rate.",
    named_by="lr_jump_at_resume",
)
def more_epochs_on_resume(attach, faulty):
    x, y = loaders_kit.smooth_targets(640)
    checkpoint = None
    for first, last, planned in [(0, 120, 130 if faulty else 240), (120, 240, 240)]:
        model = loaders_kit.mlp(8, 32, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
        probe = attach(model, optimizer)
        for step in range(first, last):
            optimizer.param_groups[0]["lr"] = 0.015 * (1 + math.cos(math.pi * step / planned))
            rows = torch.randint(640, (32,))
            loaders_kit.update(optimizer, F.smooth_l1_loss(model(x[rows]), y[rows]))
        checkpoint = loaders_kit.saved(model=model, optimizer=optimizer)
        probe.stop()


@report(
    "https://github.com/matterport/Mask_RCNN/issues/1726",
    cause="Only the weights were restored, so each restart began with a fresh optimizer.",
    named_by="optimizer_state_reset",
)
def restart_with_a_fresh_optimizer(attach, faulty):
    batches = loaders_kit.loader(*loaders_kit.smooth_targets(640, outputs=4))
    criterion = nn.SmoothL1Loss()
    checkpoint = None
    for _ in range(2):
        model = loaders_kit.mlp(8, 48, 4)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            if not faulty:
                optimizer.load_state_dict(checkpoint["optimizer"])
        probe = attach(model, optimizer)
        for _ in range(6):
            for xb, boxes in batches:
                loaders_kit.update(optimizer, criterion(model(xb), boxes))
        checkpoint = loaders_kit.saved(model=model, optimizer=optimizer)
        probe.stop()


@report(
    "https://github.com/hiyouga/LlamaFactory/issues/512",
    cause="The checkpoint was loaded without the trainer's state, so the schedule began again.",
    named_by="lr_jump_at_resume",
)
def schedule_begins_again(attach, faulty):
    tokens = loaders_kit.sentences(1600, length=8)
    checkpoint = None
    for part in (tokens[:1040], tokens[1040:]):
        model = loaders_kit.TinyLM()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.015)
        scheduler = CosineAnnealingLR(optimizer, 200)
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            if not faulty:
                optimizer.load_state_dict(checkpoint["optimizer"])
                scheduler.load_state_dict(checkpoint["scheduler"])
        probe = attach(model, optimizer)
        for ids in part.split(8):
            loaders_kit.update(optimizer, F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]))
            scheduler.step()
        checkpoint = loaders_kit.saved(model=model, optimizer=optimizer, scheduler=scheduler)
        probe.stop()
