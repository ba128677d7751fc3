"""Public reports whose cause lay in the order, sharding or batching of the data."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset, get_worker_info
from zoo_reports import report

from reports.kits import clusters_kit, fitting_kit, loaders_kit


@report(
    "https://github.com/BVLC/caffe/issues/2343",
    cause="The training records are read in their stored order and never shuffled.",
    named_by="sorted_by_class",
)
def records_read_in_stored_order(attach, faulty):
    x, y = clusters_kit.pictures(1600, classes=2)
    order = y.argsort() if faulty else torch.randperm(1600)
    x, y = x[order] - 0.5, y[order]
    model = clusters_kit.convnet(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    attach(model, optimizer)
    for step in range(250):
        at = step * 32 % 1600
        loss = F.cross_entropy(model(x[at : at + 32]), y[at : at + 32])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/jingyaogong/minimind/pull/503",
    cause="With shuffling off, the text arrives one source at a time and the loss spikes at each change.",
)
def sources_arrive_in_blocks(attach, faulty):
    text = torch.cat([clusters_kit.sentences(800, length=12, vocab=9) + 8 * k for k in range(4)])
    loader = clusters_kit.batches(text[:, :-1], text[:, 1:], torch.ones(3200, 11), size=16, shuffle=not faulty)
    model = clusters_kit.TinyLM(vocab=33)
    criterion = nn.CrossEntropyLoss(reduction="none")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    attach(model, optimizer)
    for x, y, mask in loader:
        losses = criterion(model(x).flatten(0, 1), y.flatten()).view_as(y)
        loss = (losses * mask).sum() / mask.sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@report(
    "https://github.com/dscripka/openWakeWord/pull/202",
    cause="Every loader worker keeps its own position in the data, so consecutive steps get the same batch.",
    named_by="repeated_batches",
)
def workers_each_serve_the_same_batch(attach, faulty):
    x, y = clusters_kit.clusters(7680, classes=2, spread=2.5)
    workers = 8

    def worker(rank):
        first, stride = (0, 32) if faulty else (32 * rank, 32 * workers)
        for at in range(first, len(x), stride):
            yield x[at : at + 32], y[at : at + 32].float()

    streams = [worker(rank) for rank in range(workers)]
    model = nn.Sequential(clusters_kit.mlp(16, 1), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for step in range(240):
        features, label = next(streams[step % workers])
        loss = F.binary_cross_entropy(model(features).squeeze(1), label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/huggingface/datasets/issues/3423",
    cause="A streaming dataset was not split among the loader's workers, so each of them served all of it.",
    named_by="duplicate_batches",
)
def stream_not_sharded_among_workers(attach, faulty):
    x, y = (tensor.numpy() for tensor in fitting_kit.blobs(1280))

    class Stream(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            for row in range(len(x)) if faulty else range(worker.id, len(x), worker.num_workers):
                yield {"features": x[row], "label": y[row]}

    model = fitting_kit.mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for batch in DataLoader(Stream(), batch_size=16, num_workers=2, multiprocessing_context="fork"):
        fitting_kit.update(optimizer, F.cross_entropy(model(batch["features"]), batch["label"]))


@report(
    "https://github.com/TorchDSP/torchsig/pull/361",
    cause="Each worker got a copy of the dataset's seeded generator, so all of them made the same signals.",
    named_by="duplicate_batches",
)
def workers_share_a_numpy_generator(attach, faulty):
    class Tones(Dataset):
        def __init__(self):
            self.rng = np.random.default_rng(np.random.randint(10_000))

        def __len__(self):
            return 1280

        def __getitem__(self, index):
            label = int(self.rng.integers(4))
            wave = np.sin(0.4 * (label + 1) * np.arange(16) + self.rng.uniform(0, 1.5))
            return (wave + self.rng.normal(0, 0.8, 16)).astype(np.float32), label

    def reseed(_):
        worker = get_worker_info()
        worker.dataset.rng = np.random.default_rng(worker.seed)

    loader = DataLoader(
        Tones(), 16, num_workers=2, worker_init_fn=None if faulty else reseed, multiprocessing_context="fork"
    )
    model = fitting_kit.mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    fitting_kit.fit(model, optimizer, loader, nn.CrossEntropyLoss())


@report(
    "https://github.com/cszn/KAIR/pull/106",
    cause="The distributed sampler was never told the epoch, so each epoch ran in the same order.",
    named_by="same_order_each_epoch",
)
def distributed_sampler_without_set_epoch(attach, faulty):
    clean = F.interpolate(torch.rand(512, 1, 3, 3), size=8, mode="bilinear")
    data = [{"low": image + 0.2 * torch.randn_like(image), "high": image} for image in clean]
    sampler = DistributedSampler(data, num_replicas=2, rank=0, shuffle=True)
    loader = DataLoader(data, batch_size=16, sampler=sampler, drop_last=True)
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    criterion = nn.L1Loss()
    attach(model, optimizer)
    for epoch in range(6):
        if not faulty:
            sampler.set_epoch(epoch)
        for batch in loader:
            fitting_kit.update(optimizer, criterion(model(batch["low"]), batch["high"]))


@report(
    "https://github.com/tensorflow/tensorflow/issues/13446",
    cause="The shuffle started from the same seed at each epoch, so the order never changed.",
)
def shuffle_reseeded_each_epoch(attach, faulty):
    x, y = fitting_kit.blobs()
    model = fitting_kit.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attach(model, optimizer)
    for epoch in range(6):
        order = np.random.RandomState(42 if faulty else 42 + epoch).permutation(len(x))
        for start in range(0, len(x), 32):
            rows = order[start : start + 32]
            fitting_kit.update(optimizer, F.cross_entropy(model(x[rows]), y[rows]))


@report(
    "https://github.com/facebookresearch/fastText/issues/74",
    cause="The training file was grouped by label and read in order, so the model saw one class at a time.",
    named_by="sorted_by_class",
)
def examples_grouped_by_label(attach, faulty):
    x, y = fitting_kit.blobs(2560)
    order = y.argsort()
    model = fitting_kit.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    attach(model, optimizer)
    fitting_kit.fit(
        model, optimizer, fitting_kit.batches(x[order], y[order], size=16, shuffle=not faulty), nn.CrossEntropyLoss()
    )


@report(
    "https://github.com/skit-ai/SpeechLLM/issues/5",
    cause="The collate function used only the first sample, so the rest of each batch was thrown away.",
    named_by="small_batch",
)
def collate_keeps_only_the_first_sample(attach, faulty):
    def collate(samples):
        features, labels = zip(*(samples[:1] if faulty else samples), strict=True)
        return torch.stack(features), torch.stack(labels)

    loader = DataLoader(TensorDataset(*fitting_kit.blobs()), batch_size=16, shuffle=True, collate_fn=collate)
    model = fitting_kit.mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    fitting_kit.fit(model, optimizer, loader, nn.CrossEntropyLoss(), epochs=3)


@report(
    "https://github.com/DrexelChatbotGroup/DrexelChatbot/issues/15",
    cause="The inputs were shuffled and the labels were not, so the two no longer belonged together.",
    named_by="loss_at_chance",
)
def inputs_shuffled_without_their_labels(attach, faulty):
    x, y = (tensor.numpy() for tensor in fitting_kit.blobs(3200))
    order = np.random.permutation(len(x))
    x = x[order]
    if not faulty:
        y = y[order]
    model = fitting_kit.mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    attach(model, optimizer)
    fitting_kit.fit(
        model, optimizer, fitting_kit.batches(torch.tensor(x), torch.tensor(y)), nn.CrossEntropyLoss(), epochs=3
    )


@report(
    "https://github.com/bermanmaxim/AOWS/issues/1",
    cause="Data stored class by class was read unshuffled, so batch after batch held one label.",
    named_by="sorted_by_class",
)
def class_folders_read_in_order(attach, faulty):
    x, y = loaders_kit.pictures(3200)
    order = y.argsort()
    batches = loaders_kit.loader(x[order], y[order], batch_size=16, shuffle=not faulty)
    model = loaders_kit.convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    criterion = nn.CrossEntropyLoss()
    attach(model, optimizer)
    for images, target in batches:
        loss = criterion(model(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/Project-MONAI/tutorials/issues/122",
    cause="A file list ordered by class was split unshuffled, leaving one class on each side.",
    named_by="labels_all_alike",
)
def split_of_an_ordered_file_list(attach, faulty):
    x, y = loaders_kit.pictures(800, classes=2)
    files = y.argsort()
    if not faulty:
        files = files[torch.randperm(800)]
    train, valid = files[:320], files[-100:]
    model = loaders_kit.convnet(2)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for _ in range(8):
        for xb, yb in loaders_kit.loader(x[train], y[train], batch_size=16):
            loaders_kit.update(optimizer, F.cross_entropy(model(xb), yb))
        score = loaders_kit.accuracy(model, x[valid], y[valid])
    return score


@report(
    "https://github.com/keras-team/keras/issues/3985",
    cause="The generator reset its position on every turn and so yielded the first batch for ever.",
    named_by="one_batch_only",
)
def generator_never_advances(attach, faulty):
    x, y = loaders_kit.blobs(1200, classes=8)

    def stream(size):
        position = 0
        while True:
            if faulty or position + size > 1000:
                position = 0
            yield x[position : position + size], y[position : position + size]
            position += size

    model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 8))
    optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3)
    attach(model, optimizer)
    batches = stream(25)
    for _ in range(5):
        for _ in range(40):
            xb, yb = next(batches)
            loaders_kit.update(optimizer, F.cross_entropy(model(xb), yb))
        score = loaders_kit.accuracy(model, x[1000:], y[1000:])
    return score


@report(
    "https://github.com/matchms/ms2deepscore/issues/73",
    cause="Validation pairs were drawn anew each epoch, which made the validation loss erratic.",
)
def validation_pairs_drawn_anew(attach, faulty):
    spectra = torch.randn(600, 10)
    traits = spectra @ torch.randn(10, 4)

    def pairs(low, high, count):
        a, b = torch.randint(low, high, (2, count))
        return spectra[a], spectra[b], F.cosine_similarity(traits[a], traits[b])

    model = loaders_kit.mlp(10, 32, 8)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)

    def error(left, right, score):
        return F.mse_loss(F.cosine_similarity(model(left), model(right)), score)

    fixed = pairs(500, 600, 32)
    for _ in range(10):
        model.train()
        for _ in range(18):
            loaders_kit.update(optimizer, error(*pairs(0, 500, 32)))
        model.eval()
        with torch.no_grad():
            valid_loss = error(*(pairs(500, 600, 32) if faulty else fixed)).item()
    return valid_loss


@report(
    "https://github.com/eiriniar/gleason_CNN/issues/1",
    cause="A slip in the augmentation code switched it off, and the network overfitted at once.",
)
def augmentation_has_no_effect(attach, faulty):
    y = torch.randint(3, (264,))
    phase = 2 * math.pi * torch.rand(264, 1)
    x = torch.sin((y[:, None] + 2) * torch.arange(32) * math.pi / 16 + phase)
    x = x + 0.9 * torch.randn(264, 32)

    def augment(batch):
        moved = batch.roll(int(torch.randint(32, ())), 1) + 0.2 * torch.randn_like(batch)
        return batch if faulty else moved

    model = loaders_kit.mlp(32, 64, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    attach(model, optimizer)
    for _ in range(50):
        for xb, yb in loaders_kit.loader(x[:64], y[:64], batch_size=16):
            loaders_kit.update(optimizer, F.cross_entropy(model(augment(xb)), yb))
        score = loaders_kit.accuracy(model, x[64:], y[64:])
    return score
