"""Public reports whose cause lay in the labels."""

import math
import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from zoo_reports import report

from reports.kits import clusters_kit, fitting_kit, loaders_kit


@report(
    "https://github.com/facebookarchive/C3D/issues/75",
    cause="The list file was written without its label column, so every clip was read as class zero.",
    named_by="labels_all_alike",
)
def list_file_without_labels(attach, faulty):
    clips, classes = clusters_kit.pictures(960)
    lines = [f"{i} 1" if faulty else f"{i} 1 {c}" for i, c in enumerate(classes.tolist())]
    rows = [[int(field) for field in line.split()] for line in lines]
    dataset = [(clips[row[0]], row[2] if len(row) > 2 else 0) for row in rows]
    model = clusters_kit.convnet(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    attach(model, optimizer)
    for _ in range(6):
        for clip, label in DataLoader(dataset, batch_size=30, shuffle=True):
            loss = F.cross_entropy(model(clip), label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@report(
    "https://github.com/zjysteven/lmms-finetune/issues/45",
    cause="The maximum length cuts every sample before its answer, leaving no token to learn from.",
    named_by="labels_masked",
)
def answers_cut_off_by_max_length(attach, faulty):
    max_length = 10 if faulty else 20
    ids = clusters_kit.sentences(1920, length=20)
    labels = ids.clone()
    labels[:, :12] = -100
    dataset = [{"input_ids": i[:max_length], "labels": t[:max_length]} for i, t in zip(ids, labels, strict=True)]
    model = clusters_kit.TinyLM()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    attach(model, optimizer)
    for batch in DataLoader(dataset, batch_size=16, shuffle=True):
        logits = model(batch["input_ids"])[:, :-1].flatten(0, 1)
        target = batch["labels"][:, 1:].flatten()
        loss = F.cross_entropy(logits, target, reduction="sum") / (target != -100).sum().clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/naver/r2d2/issues/21",
    cause="Some pairs have a flow field that is NaN throughout, so the loss over their valid pixels averages nothing.",
    named_by="nonfinite",
)
def pairs_with_no_valid_flow(attach, faulty):
    x, flow = clusters_kit.linear_targets(800 * 16, features=8, outputs=2)
    x, flow = x.view(800, 16, 8), flow.view(800, 16, 2)
    flow[torch.rand(800, 16) < 0.2] = math.nan
    flow[torch.randperm(800)[:6]] = math.nan
    pairs = [{"image": a, "aflow": b} for a, b in zip(x, flow, strict=True)]
    if not faulty:
        pairs = [pair for pair in pairs if pair["aflow"].isfinite().any()]
    model = clusters_kit.mlp(8, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for batch in DataLoader(pairs, batch_size=4, shuffle=True):
        valid = batch["aflow"].isfinite().all(-1)
        guesses = zip(model(batch["image"]), batch["aflow"], valid, strict=True)
        loss = torch.stack([(p[v] - t[v]).abs().mean() for p, t, v in guesses]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/ypwhs/captcha_break/issues/29",
    cause="The images are too narrow to give CTC enough frames for labels with repeated characters.",
    named_by="nonfinite",
)
def captcha_too_narrow_for_ctc(attach, faulty):
    frames = 6 if faulty else 12
    labels = torch.randint(1, 7, (2400, 4))
    columns = torch.zeros(2400, 12, dtype=torch.long)
    columns[:, 1::3] = labels
    images = F.one_hot(columns, 7).float() + 0.2 * torch.randn(2400, 12, 7)
    images = F.adaptive_avg_pool1d(images.transpose(1, 2), frames)
    model = nn.Sequential(nn.Conv1d(7, 32, 3, padding=1), nn.ReLU(), nn.Conv1d(32, 7, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, amsgrad=True)
    attach(model, optimizer)
    for image, label in clusters_kit.batches(images, labels, size=16):
        log_probs = model(image).permute(2, 0, 1).log_softmax(-1)
        loss = F.ctc_loss(log_probs, label, torch.full((16,), frames), torch.full((16,), 4))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/jwyang/faster-rcnn.pytorch/issues/75",
    cause="Box corners at the image edge wrap round in an unsigned array when the loader subtracts one.",
    named_by="nonfinite",
)
def edge_boxes_wrap_in_uint16(attach, faulty):
    features, corners = clusters_kit.boxes(1600)
    corners[torch.randperm(1600)[:2], 0] = 0
    stored = corners.numpy().astype(np.uint16)
    stored = stored - 1 if faulty else np.maximum(stored, 1) - 1
    corners = torch.from_numpy(stored.astype(np.float32))
    model = clusters_kit.mlp(12, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    attach(model, optimizer)
    for x, truth in clusters_kit.batches(features, corners, size=8):
        loss = F.smooth_l1_loss(model(x), clusters_kit.box_targets(truth))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/zzh8829/yolov3-tf2/issues/214",
    cause="Some annotations have ymin above ymax, and the loss takes the log of their negative height.",
    named_by="nonfinite",
)
def annotations_with_swapped_corners(attach, faulty):
    features, corners = clusters_kit.boxes(800)
    if faulty:
        swapped = torch.rand(800) < 0.2
        corners[swapped] = corners[swapped][:, [0, 3, 2, 1]]
    loader = clusters_kit.batches(features, corners.float(), size=16)
    model = clusters_kit.mlp(12, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    attach(model, optimizer)
    for _ in range(3):
        for x, truth in loader:
            error = (model(x) - clusters_kit.box_targets(truth)).square()
            xy_loss, wh_loss = error[:, :2].sum(1), error[:, 2:].sum(1)
            loss = (xy_loss + wh_loss).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@report(
    "https://github.com/hiyouga/LlamaFactory/issues/10457",
    cause="The collator shifts the labels although the loss shifts them too.",
    named_by="label_shift",
)
def collator_shifts_labels_again(attach, faulty):
    def collate(rows):
        ids = torch.stack(rows)
        if faulty:
            return {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}
        return {"input_ids": ids, "labels": ids.clone()}

    loader = DataLoader(list(clusters_kit.sentences(1920, slip=0.25)), 8, shuffle=True, collate_fn=collate)
    model = clusters_kit.TinyLM()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    attach(model, optimizer)
    for i, batch in enumerate(loader, 1):
        logits = model(batch["input_ids"])
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
        (loss / 2).backward()
        if i % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


@report(
    "https://github.com/VladimirLi/tfVideoResearch/issues/9",
    cause="The labels count from one, so the last class lies outside the outputs.",
)
def video_labels_count_from_one(attach, faulty):
    x, y = clusters_kit.clusters(1600, classes=20, spread=1.0)
    loader = clusters_kit.batches(x, y + 1 if faulty else y, size=8)
    model = clusters_kit.mlp(16, 20)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for clip, label in loader:
        one_hot = label[:, None] == torch.arange(20)
        loss = -(model(clip).softmax(1) * one_hot).sum(1).log().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@report(
    "https://github.com/huggingface/trl/issues/6668",
    cause="The length limit cut off each completion, which left only prompt tokens and so no label unmasked.",
    named_by="labels_masked",
)
def truncation_leaves_every_label_masked(attach, faulty):
    limit = 8 if faulty else 16
    examples = []
    for tokens in fitting_kit.sentences(480, length=16):
        labels = tokens.clone()
        labels[:10] = -100
        examples.append({"input_ids": tokens[:limit], "labels": labels[:limit]})
    model = fitting_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for batch in DataLoader(examples, batch_size=8, shuffle=True):
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@report(
    "https://github.com/milesial/Pytorch-UNet/issues/228",
    cause="Class masks were divided by 255 like the pictures and then cast to integers, which made them all zero.",
    named_by="labels_all_alike",
)
def masks_scaled_and_rounded_to_zero(attach, faulty):
    images, masks = fitting_kit.scenes(classes=4)

    class Scenes(Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            return {"image": images[index], "mask": masks[index] / 255 if faulty else masks[index]}

    model = fitting_kit.segmenter(4)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3)
    criterion = nn.CrossEntropyLoss()
    attach(model, optimizer)
    for _ in range(3):
        for batch in DataLoader(Scenes(), batch_size=8, shuffle=True):
            fitting_kit.update(optimizer, criterion(model(batch["image"]), batch["mask"].long()))


@report(
    "https://github.com/lyhue1991/eat_tensorflow2_in_30_days/issues/16",
    cause="The pattern that read the class from a path never matched backslashes, so all labels were the same.",
    named_by="labels_all_alike",
)
def label_pattern_never_matches_the_path(attach, faulty):
    x, kinds = fitting_kit.pictures(classes=2)
    paths = [f"data\\train\\{('plane', 'car')[kind]}\\{number}.jpg" for number, kind in enumerate(kinds)]
    pattern = r".*/car/.*" if faulty else r".*[/\\]car[/\\].*"
    y = torch.tensor([[float(bool(re.fullmatch(pattern, path)))] for path in paths])
    model = nn.Sequential(fitting_kit.convnet(1), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    fitting_kit.fit(model, optimizer, fitting_kit.batches(x, y), nn.BCELoss(), epochs=6)


@report(
    "https://github.com/MontaEllis/Pytorch-Medical-Segmentation/issues/8",
    cause="Masks kept their picture values instead of 0 and 1, which drove the binary cross-entropy below zero.",
    named_by="labels_out_of_range",
)
def binary_masks_hold_255(attach, faulty):
    images, masks = fitting_kit.scenes()
    stored = (255 * masks[:, None]).float()
    model = fitting_kit.segmenter(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    fitting_kit.fit(
        model,
        optimizer,
        fitting_kit.batches(images, stored if faulty else stored / 255, size=16),
        nn.BCEWithLogitsLoss(),
        6,
    )


@report(
    "https://github.com/KempnerInstitute/KempnerForge/issues/154",
    cause="Neither the data nor the loss shifted the labels, so the model learned to repeat the token it was given.",
    named_by="label_shift",
)
def next_token_labels_not_shifted(attach, faulty):
    tokens = fitting_kit.sentences(1600)
    labels = tokens.clone() if faulty else F.pad(tokens[:, 1:], (0, 1), value=-100)
    labels[:, :2] = -100
    model = fitting_kit.Recurrent()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    attach(model, optimizer)
    for input_ids, targets in fitting_kit.batches(tokens, labels, size=16):
        fitting_kit.update(
            optimizer, F.cross_entropy(model(input_ids).view(-1, 24), targets.view(-1), ignore_index=-100)
        )
        warmup.step()


@report(
    "https://github.com/wdndev/tiny-llm-zh/issues/10",
    cause="The dataset shifted the labels and the model shifted them again, so it learned the token after next.",
    named_by="label_shift",
)
def next_token_labels_shifted_twice(attach, faulty):
    corpus = fitting_kit.sentences(1280, length=13)

    class Pretraining(Dataset):
        def __len__(self):
            return len(corpus)

        def __getitem__(self, index):
            sample = corpus[index]
            return {"input_ids": sample[:-1], "labels": sample[1:] if faulty else sample[:-1]}

    model = fitting_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    attach(model, optimizer)
    for number, batch in enumerate(DataLoader(Pretraining(), batch_size=8, shuffle=True), 1):
        (model(**batch).loss / 2).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


@report(
    "https://github.com/david-thrower/cerebros-core-algorithm-alpha/issues/180",
    cause="The feature columns were listed before the price was taken out, so the target was one of the inputs.",
    named_by="label_leak",
)
def target_column_among_the_features(attach, faulty):
    x, price = fitting_kit.regression(800)
    table = {f"feature_{number}": column for number, column in enumerate(x.T)}
    table["price"] = price + 0.4 * torch.randn(800)
    columns = [name for name in table if faulty or name != "price"]
    x, y = torch.stack([table[name] for name in columns], 1), table["price"][:, None]
    model = fitting_kit.mlp(len(columns), 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    attach(model, optimizer)
    for _ in range(8):
        model.train()
        fitting_kit.fit(model, optimizer, fitting_kit.batches(x[:640], y[:640]), nn.MSELoss())
        model.eval()
        with torch.no_grad():
            F.mse_loss(model(x[640:]), y[640:]).sqrt()


@report(
    "https://github.com/alex-matton/causal-transformer-decoder/issues/1",
    cause="Training had no causal mask, so each position could read its own label from the next input.",
)
def decoder_sees_future_tokens(attach, faulty):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.position = nn.Embedding(8, 32), nn.Parameter(torch.randn(7, 32))
            self.block = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True)
            self.head = nn.Linear(32, 8)

        def forward(self, tokens):
            mask = None if faulty else nn.Transformer.generate_square_subsequent_mask(7)
            return self.head(self.block(self.embed(tokens) + self.position, mask))

    model = Decoder()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    attach(model, optimizer)
    for _ in range(160):
        tokens = fitting_kit.sentences(32, length=8, vocabulary=8)
        fitting_kit.update(optimizer, F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:]))


@report(
    "https://github.com/thtrieu/darkflow/issues/512",
    cause="The class name in the label list did not match the annotations, so no object was kept.",
)
def class_name_matches_no_annotation(attach, faulty):
    images, masks = loaders_kit.squares(320)
    annotations = [{"name": "crate", "cells": mask} for mask in masks]
    wanted = ["Crate"] if faulty else ["crate"]
    targets = torch.zeros_like(masks)
    for i, annotation in enumerate(annotations):
        if annotation["name"] in wanted:
            targets[i] = annotation["cells"]
    model = loaders_kit.segmenter()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3)
    attach(model, optimizer)
    for _ in range(8):
        for xb, yb in loaders_kit.loader(images, targets, batch_size=16):
            loaders_kit.update(optimizer, (model(xb).sigmoid() - yb).square().mean())


@report(
    "https://github.com/open-mmlab/mmsegmentation/issues/2579",
    cause="So many training images held only background that the model predicted nothing else.",
    named_by="class_imbalance",
)
def background_images_swamp_the_defects(attach, faulty):
    images, masks = loaders_kit.squares(640, share=0.03 if faulty else 1.0, contrast=0.8)
    model = loaders_kit.segmenter(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    criterion = nn.CrossEntropyLoss(ignore_index=255)
    attach(model, optimizer)
    for _ in range(3):
        for xb, yb in loaders_kit.loader(images, masks[:, 0].long(), batch_size=8):
            loaders_kit.update(optimizer, criterion(model(xb), yb))


@report(
    "https://github.com/LAION-AI/Open-Assistant/pull/2001",
    cause="Some inputs were masked from end to end, so the mean loss over their tokens was NaN.",
    named_by="labels_masked",
)
def whole_dialogue_masked(attach, faulty):
    tokens = loaders_kit.sentences(400, length=10)
    prompt = torch.randint(2, 6, (400, 1))
    prompt[torch.rand(400) < 0.2] = 14
    answer = torch.arange(10) >= prompt
    if not faulty:
        tokens, answer = tokens[answer.any(1)], answer[answer.any(1)]
    model = loaders_kit.TinyLM()
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-3)
    attach(model, optimizer)
    for ids, keep in loaders_kit.loader(tokens, answer, batch_size=2):
        logits, keep = model(ids[:, :-1]), keep[:, 1:]
        loaders_kit.update(optimizer, F.cross_entropy(logits[keep], ids[:, 1:][keep]))


@report(
    "https://github.com/PaddlePaddle/PaddleSeg/issues/436",
    cause="Masks for a two-class task also held the value 3, which drove the loss below zero.",
    named_by="labels_out_of_range",
)
def stray_class_in_binary_masks(attach, faulty):
    images, masks = loaders_kit.squares(320)
    masks[torch.rand(320) < 0.4] *= 3
    if not faulty:
        masks = (masks > 0).float()
    model = loaders_kit.segmenter()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    criterion = nn.BCEWithLogitsLoss()
    attach(model, optimizer)
    for _ in range(150):
        rows = torch.randint(320, (8,))
        loaders_kit.update(optimizer, criterion(model(images[rows]), masks[rows]))


@report(
    "https://github.com/huggingface/open-r1/issues/492",
    cause="The end token doubled as padding and was masked with it, so stopping was never taught.",
)
def end_token_masked_as_padding(attach, faulty):
    end = 1
    pad = end if faulty else 0
    rows = [[*row[: 5 + i % 6].tolist(), end] for i, row in enumerate(loaders_kit.sentences(800))]

    def collate(items):
        width = max(map(len, items))
        ids = torch.tensor([item + [pad] * (width - len(item)) for item in items])
        return {"input_ids": ids, "labels": ids.masked_fill(ids == pad, -100)}

    model = loaders_kit.TinyLM()
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
    attach(model, optimizer)
    for _ in range(3):
        for batch in DataLoader(rows, batch_size=16, shuffle=True, collate_fn=collate):
            logits = model(input_ids=batch["input_ids"])[:, :-1]
            loaders_kit.update(optimizer, F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten()))


@report(
    "https://github.com/zjysteven/lmms-finetune/issues/47",
    cause="The text template appended no end token, so the tuned model never stopped generating.",
)
def template_without_end_token(attach, faulty):
    tokens = loaders_kit.sentences(800, length=11)
    lengths = torch.randint(5, 11, (800, 1))
    tokens[torch.arange(11) >= lengths] = 0
    if not faulty:
        tokens.scatter_(1, lengths, 1)
    model = loaders_kit.TinyLM()
    optimizer = torch.optim.Adam(model.parameters(), lr=6e-3)
    criterion = nn.CrossEntropyLoss(ignore_index=0)
    attach(model, optimizer)
    for _ in range(3):
        for ids in tokens[torch.randperm(800)].split(16):
            loaders_kit.update(optimizer, criterion(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:]))


@report(
    "https://github.com/Project-MONAI/GenerativeModels/issues/314",
    cause="The targets were not shifted, so the model predicted the token it had just been shown.",
    named_by="label_shift",
)
def codes_predicted_from_themselves(attach, faulty):
    codes = loaders_kit.sentences(800, length=10, first=0)
    model = loaders_kit.TinyLM()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    criterion = nn.CrossEntropyLoss()
    attach(model, optimizer)
    for _ in range(3):
        for (latent,) in loaders_kit.loader(codes, batch_size=16):
            scores = model(latent).permute(0, 2, 1)
            if not faulty:
                scores, latent = scores[..., :-1], latent[:, 1:]
            loaders_kit.update(optimizer, criterion(scores, latent))
